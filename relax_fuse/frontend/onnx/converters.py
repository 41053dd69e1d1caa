"""The ONNX ops that TVM keeps from fusing, or cannot give a symbolic shape."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from tvm import relax, tirx

from ...schedules.ir.dtypes import widened
from ..extents import are_equal, as_tensor, is_provable, simplified, wide
from ..limits import Limit
from .node import Converter, Node

R = relax.op

#: Exporters spell "to the end" as the largest int32 or int64.
_BEYOND_ALL = 2**31 - 1


def _gather(node: Node) -> relax.Expr | None:
    """TVM wraps negative indices in ops of their own. Our take wraps them anyway."""
    data, indices = node.inputs
    is_tensor = isinstance(data.ty, relax.TensorType)
    return R.take(data, indices, node.attrs.get("axis", 0)) if is_tensor else None


def _power(node: Node) -> relax.Expr | None:
    """The exponent may have a type of its own, and a square needs no call of `pow`."""
    x, exponent = node.inputs
    if node.numbers(1) == [2] and exponent.ty.ndim <= x.ty.ndim:
        return R.multiply(x, x)
    if exponent.ty.dtype == x.ty.dtype:
        return None
    dtype = "float64" if "float64" in (x.ty.dtype, exponent.ty.dtype) else "float32"
    return R.astype(R.power(R.astype(x, dtype), R.astype(exponent, dtype)), x.ty.dtype)


def _gemm(node: Node) -> relax.Expr:
    """TVM scales an operand, which rounds it and takes a kernel; here the sum is scaled."""
    (left, right), attrs = node.inputs[:2], node.attrs
    bias = node.inputs[2] if len(node.inputs) > 2 else None
    dtype = str(left.ty.dtype)
    summed = widened(dtype)

    def scaled(x: relax.Expr, name: str) -> relax.Expr:
        return x if attrs.get(name, 1) == 1 else R.multiply(x, relax.const(attrs[name], summed))

    left = R.permute_dims(left) if attrs.get("transA") else left
    right = R.permute_dims(right) if attrs.get("transB") else right
    result = scaled(R.matmul(left, right, out_dtype=summed), "alpha")
    if bias is not None:
        result = R.add(result, scaled(R.astype(bias, summed), "beta"))
    return R.astype(result, dtype)


def _constant_of_shape(node: Node) -> relax.Expr | None:
    if (shape := node.numbers(0)) is None:
        return None
    given = node.attrs.get("value")
    value = np.zeros((), "float32") if given is None else onnx.numpy_helper.to_array(given)
    return R.broadcast_to(relax.const(value.reshape(()), value.dtype.name), shape)


def _expand(node: Node) -> relax.Expr | None:
    if (own := node.shape) is None or (wanted := node.numbers(1)) is None:
        return None
    rank = max(len(own), len(wanted))
    pairs = zip(*([1] * (rank - len(shape)) + shape for shape in (own, wanted)), strict=True)
    return R.broadcast_to(
        node.inputs[0], [b if are_equal(a, 1) else _both(node, a, b) for a, b in pairs]
    )


def _both(node: Node, own: Any, wanted: Any) -> Any:
    """The extent of an axis that is not known to be 1, and so must not change."""
    if isinstance(wanted, int) and isinstance(own, int) and wanted not in (1, own):
        raise ValueError(f"an axis of {own} cannot be expanded to {wanted}")
    if not are_equal(wanted, 1) and not are_equal(own, wanted):
        size, other = (wanted, own) if isinstance(own, int) else (own, wanted)
        node.limits.append(Limit(size, other, other, "as one is expanded to the other"))
    return own


def _range(node: Node) -> relax.Expr | None:
    start, end, step = ((node.numbers(at) or [None])[0] for at in range(3))
    dtype = str(node.inputs[0].ty.dtype)
    if "int" not in dtype or start is None or end is None or not isinstance(step, int):
        return None
    counts = _counts(_length(start, end, step), start, step)
    return counts if dtype == "int64" else R.astype(counts, dtype)


def _length(start: Any, end: Any, step: int) -> Any:
    if step == 0:
        raise ValueError("its step is 0")
    span = end - start if step > 0 else start - end
    return simplified(tirx.max(wide((span + abs(step) - 1) // abs(step)), wide(0)))


def _counts(length: Any, start: Any, step: int) -> relax.Expr:
    counts = R.arange(wide(0), wide(length), dtype="int64")
    counts = counts if step == 1 else R.multiply(counts, as_tensor(step))
    return counts if are_equal(start, 0) else R.add(counts, as_tensor(start))


def _reshape(node: Node) -> relax.Expr | None:
    if (own := node.shape) is None or (shape := node.numbers(1)) is None:
        return None
    if not node.attrs.get("allowzero"):
        shape = [own[axis] if are_equal(n, 0) else n for axis, n in enumerate(shape)]
    stated = [n for n in shape if not are_equal(n, -1)]
    if len(stated) < len(shape):
        shape = [_quotient(own, stated) if are_equal(n, -1) else n for n in shape]
    if any(are_equal(n, 0) for n in shape):  # To Relax's reshape, 0 means the old extent.
        if all(isinstance(n, int) and n for n in own):
            raise ValueError("its shape has a 0, but its input is not empty")
        return R.zeros(relax.ShapeExpr(shape), node.dtype)
    return R.reshape(node.inputs[0], relax.ShapeExpr(shape))


def _quotient(above: list[Any], below: list[Any]) -> Any:
    """Of two products. TVM cancels no symbolic factor."""
    left, divisor = [factor for n in above for factor in _factors(n)], 1
    for factor in (factor for n in below for factor in _factors(n)):
        if (at := next((k for k, n in enumerate(left) if are_equal(n, factor)), None)) is None:
            divisor *= factor
        else:
            del left[at]
    return simplified(math.prod(left) // divisor)


def _factors(size: Any) -> list[Any]:
    is_product = isinstance(size, tirx.Mul)
    return [*_factors(size.a), *_factors(size.b)] if is_product else [simplified(size)]


def _slice(node: Node) -> relax.Expr | None:
    """With symbolic bounds TVM reads past the end, and with a symbolic axis it cannot simplify."""
    shape, starts, ends = node.shape, node.numbers(1), node.numbers(2)
    if shape is None or starts is None or ends is None:
        return None
    axes, steps = node.numbers(3, range(len(starts))), node.numbers(4, [1] * len(starts))
    if axes is None or steps is None or not all(isinstance(n, int) for n in [*axes, *steps]):
        return None
    x = node.inputs[0]
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        extent, axis = shape[axis], axis % len(shape)
        least, most = (0, extent) if step > 0 else (-1, extent - 1)
        start, end = (_place(node, bound, extent, least, most) for bound in (start, end))
        length = _length(start, end, step)
        if step == 1 and are_equal(length, extent):
            continue
        if step > 0 and all(isinstance(n, int) for n in (start, length, extent)) and length:
            x = R.strided_slice(x, [axis], [start], [end], [step], assume_inbound=True)
        else:
            x = R.take(x, _counts(length, start, step), axis, mode="clip")
    return x


def _place(node: Node, bound: Any, extent: Any, least: int, most: Any) -> Any:
    """Where a slice's bound lies, counted from the start."""
    if isinstance(bound, int):
        if abs(bound) >= _BEYOND_ALL:
            return most if bound > 0 else least
        place = wide(extent + bound if bound < 0 else bound)
        return simplified(tirx.max(wide(least), tirx.min(place, wide(most))))
    # Clamped, a table cut to a length would no longer match the tensors of that length.
    is_from_end = not is_provable(bound >= 0) and is_provable(bound <= 0)
    size = simplified(0 - bound) if is_from_end else bound
    reason = "as it bounds a slice of an axis that long"
    node.limits.append(Limit(size, 1 if is_from_end else None, most, reason))
    if not is_provable(size >= 0):
        node.limits.append(Limit(size, 0, None, "as it bounds a slice"))
    return simplified(extent - size) if is_from_end else size


def _variadic(function: Callable[..., relax.Expr]) -> Callable[[Node], relax.Expr]:
    """TVM stacks the operands and reduces them, which keeps elementwise work from fusing."""
    return lambda node: functools.reduce(function, node.inputs)


CONVERTERS: dict[str, Converter] = {
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "Gather": _gather,
    "Gemm": _gemm,
    "Max": _variadic(R.maximum),
    "Min": _variadic(R.minimum),
    "Pow": _power,
    "Range": _range,
    "Reshape": _reshape,
    "Slice": _slice,
}
