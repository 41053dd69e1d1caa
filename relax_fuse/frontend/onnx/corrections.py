"""The ONNX ops to which TVM gives a wrong value, dtype or shape, and their kin that it lacks."""

from __future__ import annotations

import math
from collections.abc import Callable

import tvm_ffi
from tvm import relax

from relax_fuse.ir.dtypes import widened

from ..extents import are_equal, shape_of
from .node import Converter, Node

R = relax.op


def _is_inf(node: Node) -> relax.Expr | None:
    """TVM detects both signs, whichever is asked for."""
    above, below = (node.attrs.get(f"detect_{sign}", 1) for sign in ("positive", "negative"))
    if above and below:
        return None
    if not above and not below:
        return R.zeros_like(node.inputs[0], "bool")
    return R.equal(node.inputs[0], relax.const(math.inf if above else -math.inf, node.dtype))


def _one_hot(node: Node) -> relax.Expr:
    """TVM makes the values 64 bits wide."""
    indices, _, values = node.inputs
    if (given := node.setting(1)) is None or not isinstance(given[0], int | float):
        raise ValueError("its depth is not a constant")
    depth, rank = int(given[0]), indices.ty.ndim + 1
    axis = node.attrs.get("axis", -1) % rank
    hot = R.expand_dims(R.astype(indices, "int64"), axis)
    hot = R.where(R.less(hot, relax.const(0, "int64")), hot + relax.const(depth, "int64"), hot)
    places = R.reshape(R.arange(depth, dtype="int64"), [depth] + [1] * (rank - axis - 1))
    off, on = (R.take(values, relax.const(at, "int64"), 0) for at in (0, 1))
    return R.where(R.equal(hot, places), on, off)


def _dropout(node: Node) -> relax.Expr:
    """TVM ignores the training mode, and gives the mask the dtype of the data."""
    if node.setting(2, [False]) != [False] and node.setting(1, [0.5]) != [0]:
        raise ValueError("its training_mode may be on, and random ops are not supported")
    x = node.inputs[0]
    if node.output_count == 1:
        return x
    return relax.Tuple([x, R.ones_like(x, "bool" if node.opset >= 10 else node.dtype)])


def _reduction(of_one_element: Callable[[relax.Expr], relax.Expr]) -> Converter:
    """Over no axes, TVM also skips what the op does to each element."""

    def convert(node: Node) -> relax.Expr | None:
        is_over_none = node.attrs.get("noop_with_empty_axes") and node.setting(1, []) == []
        return of_one_element(node.inputs[0]) if is_over_none else None

    return convert


def _log_sum_exp(node: Node) -> relax.Expr | None:
    """TVM's sum overflows in half precision, and an infinite maximum makes it NaN."""
    if (axes := node.setting(1, node.attrs.get("axes", []))) is None:
        return None
    if not axes and node.attrs.get("noop_with_empty_axes"):
        return node.inputs[0]
    axes = list(axes) or None
    dtype = widened(node.dtype) if "float" in node.dtype else "float64"
    x = R.astype(node.inputs[0], dtype)
    peak = R.max(x, axes, keepdims=True)
    peak = R.where(R.isfinite(peak), peak, relax.const(0, dtype))
    result = R.astype(R.log(R.sum(R.exp(x - peak), axes, keepdims=True)) + peak, node.dtype)
    return result if node.attrs.get("keepdims", 1) else R.squeeze(result, axes)


def _moments(node: Node, axes: list[int] | None) -> tuple[relax.Expr, relax.Expr, relax.Expr]:
    """The mean, the differences from it and the variance, in single precision at least."""
    x = R.astype(node.inputs[0], widened(node.dtype))
    mean = R.mean(x, axes, keepdims=True)
    centred = x - mean
    return mean, centred, R.mean(centred * centred, axes, keepdims=True)


def _mean_variance_norm(node: Node) -> relax.Expr:
    """TVM leaves out the epsilon."""
    _, centred, variance = _moments(node, list(node.attrs.get("axes", (0, 2, 3))) or None)
    epsilon = relax.const(node.attrs.get("epsilon", 1e-9), widened(node.dtype))
    return R.astype(centred / (R.sqrt(variance) + epsilon), node.dtype)


def _layer_norm(node: Node) -> relax.Expr | None:
    """TVM takes the axes from the scale, which may be broadcast, and computes one output only."""
    x, scale = node.inputs[:2]
    if x.ty.ndim < 0:
        return None
    axes = list(range(node.attrs.get("axis", -1) % x.ty.ndim, x.ty.ndim))
    is_broadcast = scale.ty.ndim != len(axes) or any(are_equal(n, 1) for n in shape_of(scale))
    is_broadcast |= node.has(2) and not tvm_ffi.structural_equal(scale.ty, node.inputs[2].ty)
    if node.output_count == 1 and not is_broadcast:
        return None
    mean, centred, variance = _moments(node, axes)
    inverse = R.rsqrt(variance + relax.const(node.attrs.get("epsilon", 1e-5), widened(node.dtype)))
    y = R.astype(centred * inverse, node.dtype) * scale
    y = y + node.inputs[2] if node.has(2) else y
    statistics = [R.astype(value, "float32") for value in (mean, inverse)]
    return y if node.output_count == 1 else relax.Tuple([y, *statistics])


def _lp_norm(node: Node) -> relax.Expr:
    if (order := node.attrs.get("p", 2)) not in (1, 2):
        raise ValueError(f"its p must be 1 or 2, not {order}")
    x, zero = node.inputs[0], relax.const(0, node.dtype)
    norm = node.apply(f"ReduceL{order}", x, relax.const([node.attrs.get("axis", -1)], "int64"))
    return R.where(R.equal(norm, zero), zero, x / norm)


def _local_response_norm(node: Node) -> relax.Expr:
    """TVM has it only in float32, for windows of odd sizes."""
    x, size = node.inputs[0], node.attrs["size"]
    shape = shape_of(x)
    squares = R.reshape(x * x, [shape[0], 1, shape[1], math.prod(shape[2:])])
    pads = [(size - 1) // 2, 0, size // 2, 0]
    means = R.nn.avg_pool2d(squares, (size, 1), padding=pads, count_include_pad=True)
    alpha, beta, bias = (
        relax.const(node.attrs.get(name, default), node.dtype)
        for name, default in (("alpha", 1e-4), ("beta", 0.75), ("bias", 1))
    )
    return x / R.power(bias + alpha * R.reshape(means, shape), beta)


def _cumulative(scan: Callable[..., relax.Expr]) -> Converter:
    def convert(node: Node) -> relax.Expr:
        (axis,), x = node.known(1), node.inputs[0]
        is_exclusive = bool(node.attrs.get("exclusive"))
        if not node.attrs.get("reverse"):
            return scan(x, axis, exclusive=is_exclusive)
        return R.flip(scan(R.flip(x, axis), axis, exclusive=is_exclusive), axis)

    return convert


def _batch_norm(node: Node) -> relax.Expr:
    """ONNX's momentum weighs the running statistics, and Relax's those of the batch."""
    return node.stock(momentum=1 - node.attrs.get("momentum", 0.9))


def _sequence_insert(node: Node) -> relax.Expr | None:
    """TVM puts the tensor one place too late if the position counts from the end."""
    (position,) = node.setting(2) or [None]
    if not isinstance(position, int) or position >= 0:
        return None
    sequence, tensor = node.inputs[:2]
    return node.stock(sequence, tensor, relax.const(len(sequence) + position, "int64"))


CONVERTERS: dict[str, Converter] = {
    "BatchNormalization": _batch_norm,
    "CumProd": _cumulative(R.cumprod),
    "CumSum": _cumulative(R.cumsum),
    "Dropout": _dropout,
    "IsInf": _is_inf,
    "LRN": _local_response_norm,
    "LayerNormalization": _layer_norm,
    "LpNormalization": _lp_norm,
    "MeanVarianceNormalization": _mean_variance_norm,
    "OneHot": _one_hot,
    "OptionalHasElement": lambda node: None if node.inputs else relax.const(False),
    "ReduceL1": _reduction(R.abs),
    "ReduceL2": _reduction(R.abs),
    "ReduceLogSum": _reduction(R.log),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceSumSquare": _reduction(R.square),
    "SequenceInsert": _sequence_insert,
}
