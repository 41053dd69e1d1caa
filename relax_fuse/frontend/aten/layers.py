"""Normalisation and pooling."""

from __future__ import annotations

import math
from typing import Any

import torch
from tvm import relax

from ..extents import shape_of, wide
from .constants import to_tvm
from .op import (
    AtenOp,
    arguments_of,
    converts,
    counting,
    dtype_of,
    dynamic,
    example_of,
    name_of,
    widened,
)
from .views import cut

R = relax.op


@converts("native_layer_norm.default")
def _layer_norm(op: AtenOp, x: Any, shape: Any, weight: Any, bias: Any, eps: float) -> list[Any]:
    dtypes = {dtype_of(tensor) for tensor in (x, weight, bias) if tensor is not None}
    dtype = op.dtype if len(dtypes) == 1 else widened(op.dtype)
    weight, bias = (
        R.full(shape, op.cast(neutral, dtype)) if given is None else op.cast(given, dtype)
        for given, neutral in [(weight, 1), (bias, 0)]
    )
    axes = list(range(-len(shape), 0))
    result = R.nn.layer_norm(op.cast(x, dtype), weight, bias, axes, eps)
    return [result, *_standardised(op, op.widen(x), axes, eps)[1:]]


def _standardised(op: AtenOp, x: relax.Expr, axes: list[int], eps: Any) -> list[relax.Expr]:
    """With the mean and the reciprocal of the deviation, which a backward pass reads.

    The variance comes from deviations. A mean of squares would lose it under a large mean.
    """
    mean = op.emit(R.mean(x, axes, keepdims=True))
    centred = op.emit(R.subtract(x, mean))
    variance = R.mean(R.multiply(centred, centred), axes, keepdims=True)
    scale = op.emit(R.rsqrt(R.add(variance, op.cast(eps, widened(op.dtype)))))
    shape = relax.ShapeExpr(op.sizes.shape(op.node.meta["val"][1].shape))
    return [R.multiply(centred, scale), R.reshape(mean, shape), R.reshape(scale, shape)]


def _by_channel(op: AtenOp, vector: relax.Expr) -> relax.Expr:
    shape = relax.ShapeExpr([op.shape[1], *[1] * (len(op.shape) - 2)])
    return R.reshape(op.cast(vector, widened(op.dtype)), shape)


def _scale_and_shift(op: AtenOp, x: relax.Expr, weight: Any, bias: Any) -> relax.Expr:
    x = x if weight is None else R.multiply(x, _by_channel(op, weight))
    return x if bias is None else R.add(x, _by_channel(op, bias))


@converts("native_group_norm.default")
def _group_norm(op: AtenOp, x: Any, weight: Any, bias: Any, *rest: Any) -> list[Any]:
    batch, channels, area, groups, eps = rest
    rows = R.reshape(op.widen(x), relax.ShapeExpr([batch, groups, channels // groups * area]))
    normed, *statistics = _standardised(op, op.emit(rows), [2], eps)
    normed = R.reshape(normed, relax.ShapeExpr(op.shape))
    return [_scale_and_shift(op, normed, weight, bias), *statistics]


@converts("_native_batch_norm_legit.no_stats")
def _norm_by_own_statistics(
    op: AtenOp, x: Any, weight: Any, bias: Any, training: bool, momentum: float, eps: float
) -> list[Any]:
    """Instance norm too, which PyTorch spells as a batch of one."""
    normed, *statistics = _standardised(op, op.widen(x), [0, *range(2, x.ty.ndim)], eps)
    return [_scale_and_shift(op, normed, weight, bias), *statistics]


@converts("_native_batch_norm_legit_no_training.default")
def _batch_norm(
    op: AtenOp, x: Any, weight: Any, bias: Any, mean: Any, variance: Any, _: float, eps: float
) -> list[Any]:
    dtype = widened(op.dtype)
    if (known := op.constants.value(op.node.args[4])) is None:
        scale = R.rsqrt(R.add(op.cast(variance, dtype), op.cast(eps, dtype)))
    else:  # This spares a kernel for each norm.
        scale = relax.const(to_tvm((known.double() + eps).rsqrt().to(getattr(torch, dtype))))
    centred = R.subtract(op.cast(x, dtype), _by_channel(op, mean))
    result = _scale_and_shift(op, R.multiply(centred, _by_channel(op, scale)), weight, bias)
    return [result, mean, scale]


def _rank_of(op: AtenOp) -> int:
    return 2 if "2d" in name_of(op.node) else 3


def _pool(op: AtenOp, kind: str, x: Any, **settings: Any) -> relax.Expr:
    """PyTorch's batch is optional, and one number may stand for every axis."""
    rank = _rank_of(op)
    for extent in (*shape_of(x)[-rank:], *op.shape[-rank:]):
        op.require(wide(extent) > 0)
    for name, sizes in settings.items():
        if isinstance(sizes, list | tuple) and len(sizes) <= rank:
            settings[name] = list(sizes) * (rank // len(sizes))
    pool = getattr(R.nn, f"{kind}_pool{rank}d")
    if x.ty.ndim == rank + 2:
        return pool(x, **settings)
    return R.squeeze(pool(R.expand_dims(x, 0), **settings), 0)


@converts("max_pool2d_with_indices.default", "max_pool3d_with_indices.default")
def _max_pool(
    op: AtenOp,
    x: Any,
    window: Any,
    stride: Any = (),
    padding: Any = (0,),
    dilation: Any = (1,),
    ceil_mode: bool = False,
) -> list[Any]:
    settings = {"padding": padding, "dilation": dilation, "ceil_mode": ceil_mode}
    peaks = op.emit(_pool(op, "max", x, pool_size=window, strides=stride or window, **settings))
    if not any(part.users and part.args[1] == 1 for part in op.node.users):
        return [peaks]
    return [peaks, _places_of(op, peaks, x, window, stride or window, padding, dilation)]


def _places_of(op: AtenOp, peaks: relax.Expr, x: relax.Expr, *settings: Any) -> relax.Expr:
    """Where in its plane each peak lies: the first of equal ones, or the last NaN."""
    rank = _rank_of(op)
    first = x.ty.ndim - rank
    extents, windows = shape_of(x)[first:], x
    places, is_inside = op.cast(0, "int64"), op.cast(True, "bool")
    per_axis = zip(*(list(sizes) * (rank // len(sizes)) for sizes in settings), strict=True)
    for at, (size, *numbers) in enumerate(per_axis):
        stride, padding, dilation, extent = (op.cast(n, "int64") for n in (*numbers, extents[at]))
        starts = R.subtract(R.multiply(counting(op.shape[first + at]), stride), padding)
        steps = op.emit(R.add(R.expand_dims(starts, 1), R.multiply(counting(size), dilation)))
        windows = op.emit(R.take(windows, steps, first + 2 * at, mode="clip"))
        fits = R.logical_and(R.less_equal(op.cast(0, "int64"), steps), R.less(steps, extent))
        places = R.add(R.multiply(R.expand_dims(places, [-2, -1]), extent), steps)
        is_inside = R.logical_and(R.expand_dims(is_inside, [-2, -1]), fits)
    within = [first + 2 * at + 1 for at in range(rank)]
    places, is_inside = op.emit(places), op.emit(is_inside)
    is_peak = R.logical_and(is_inside, R.equal(windows, R.expand_dims(peaks, within)))
    is_nan = R.logical_and(is_inside, R.not_equal(windows, windows))
    earliest = R.min(R.where(is_peak, places, op.cast(math.prod(extents), "int64")), within)
    latest = R.max(R.where(is_nan, places, op.cast(-1, "int64")), within)
    return R.where(R.equal(peaks, peaks), earliest, latest)


@converts("max_pool2d_with_indices_backward.default", "max_pool3d_with_indices_backward.default")
@converts("adaptive_max_pool2d_backward.default", "adaptive_max_pool3d_backward.default")
@converts("fractional_max_pool2d_backward.default", "fractional_max_pool3d_backward.default")
def _max_pool_gradient(op: AtenOp, gradient: Any, *rest: Any) -> relax.Expr:
    kept = gradient.ty.ndim - _rank_of(op)

    def flat(shape: list[Any]) -> relax.ShapeExpr:
        return relax.ShapeExpr([*shape[:kept], math.prod(shape[kept:])])

    places, terms = (R.reshape(x, flat(shape_of(gradient))) for x in (rest[-1], gradient))
    planes = R.scatter_elements(R.zeros(flat(op.shape), op.dtype), places, terms, kept, "add")
    return R.reshape(planes, relax.ShapeExpr(op.shape))


def _has_divisor(node: Any) -> str | None:
    is_of_integers = not example_of(node).is_floating_point()
    if is_of_integers and arguments_of(node).get("divisor_override") is not None:
        return "divisor_override takes floats"
    return dynamic("divisor_override")(node)


@converts("avg_pool2d.default", "avg_pool3d.default", unless=_has_divisor)
def _average_pool(
    op: AtenOp,
    x: Any,
    window: Any,
    stride: Any = (),
    padding: Any = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> relax.Expr:
    settings = {"pool_size": window, "strides": stride or window, "padding": padding}
    if divisor_override is None:
        settings |= {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
        return _pool(op, "avg", x, **settings)
    # With enough padding at the far end each window is whole, and its sum follows from its mean.
    rank = _rank_of(op)
    window, steps, before = (list(n) * (rank // len(n)) for n in settings.values())
    after = [pad + (step - 1) * ceil_mode for pad, step in zip(before, steps, strict=True)]
    settings |= {"padding": (*before, *after), "count_include_pad": True}
    means = op.emit(_pool(op, "avg", op.widen(x), **settings))
    for axis in range(x.ty.ndim - rank, x.ty.ndim):
        means = op.emit(cut(means, axis, 0, op.shape[axis]))
    return R.multiply(means, op.cast(math.prod(window) / divisor_override, dtype_of(means)))


@converts("_adaptive_avg_pool2d.default", "_adaptive_avg_pool3d.default")
def _adaptive_average_pool(op: AtenOp, x: Any, output_size: Any) -> relax.Expr:
    return _pool(op, "adaptive_avg", x, output_size=output_size)


@converts("torchvision.roi_align.default", unless=dynamic("pooled_height", "pooled_width"))
def _roi_align(op: AtenOp, x: Any, boxes: Any, scale: float, *rest: Any) -> relax.Expr:
    height, width, samples, aligned = rest
    if aligned:
        # Relax's op leaves out the shift by half a pixel, which follows the scaling.
        shift = relax.const([0, *[0.5 / scale] * 4], dtype_of(boxes))
        boxes = op.emit(R.subtract(boxes, shift))
    return R.vision.roi_align(x, boxes, (height, width), scale, samples, aligned)
