"""The ONNX ops that TVM keeps from fusing, or cannot give a symbolic shape."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from tvm import relax, tirx

from relax_fuse.ir.dtypes import INTEGERS, widened

from ..extents import are_equal, is_provable, simplified, symbols_in, wide
from ..limits import Condition, Limit
from .agreement import broadcast_extent, fits_broadcast, matched, stretched
from .node import Converter, Node

R = relax.op

#: Up to here, float32 holds every whole number.
_WHOLE_IN_FLOAT32 = 2**24


def _power(node: Node) -> relax.Expr | None:
    """The exponent may have a type of its own, and a square needs no call of `pow`."""
    (x, exponent), known = node.inputs, node.numbers(1)
    if known == [2] and exponent.ty.ndim <= x.ty.ndim:
        return R.multiply(x, x)
    other = str(exponent.ty.dtype)
    if node.dtype in INTEGERS:
        dtype = "int64" if other in INTEGERS else "float64"
    elif other == node.dtype:
        return None
    else:
        # Rounded, a large whole exponent would turn even.
        is_small = known is not None and all(
            is_provable(n * n <= _WHOLE_IN_FLOAT32**2) for n in known
        )
        is_single = is_small if other in INTEGERS else other != "float64"
        dtype = widened(node.dtype) if is_single else "float64"
    return R.astype(R.power(R.astype(x, dtype), R.astype(exponent, dtype)), node.dtype)


def _gemm(node: Node) -> relax.Expr:
    """TVM scales an operand, which rounds it and takes a kernel; here the sum is scaled."""
    (left, right), attrs = node.inputs[:2], node.attrs
    alpha, beta = attrs.get("alpha", 1.0), attrs.get("beta", 1.0)
    summed = widened(node.dtype)
    is_fractional = node.dtype in INTEGERS and not (alpha.is_integer() and beta.is_integer())
    dtype = "float64" if is_fractional else "int64" if node.dtype in INTEGERS else summed

    def scaled(x: relax.Expr, factor: float) -> relax.Expr:
        x = R.astype(x, dtype)
        return x if factor == 1 else R.multiply(x, relax.const(factor, dtype))

    def transposed(x: relax.Expr) -> relax.Expr:
        return R.permute_dims(x, [*range(x.ty.ndim - 2), -1, -2])

    left = transposed(left) if attrs.get("transA") else left
    right = transposed(right) if attrs.get("transB") else right
    result = scaled(R.matmul(left, right, out_dtype=summed), alpha)
    # As in BLAS, a beta of 0 leaves even a NaN unread.
    if node.has(2) and beta != 0:
        result = R.add(result, scaled(node.inputs[2], beta))
    return R.astype(result, node.dtype)


def _constant_of_shape(node: Node) -> relax.Expr | None:
    if (shape := node.extents(0)) is None:
        return None
    given = node.attrs.get("value")
    value = np.zeros((), "float32") if given is None else onnx.numpy_helper.to_array(given)
    return R.broadcast_to(relax.const(value.reshape(()), value.dtype.name), shape)


def _expand(node: Node) -> relax.Expr | None:
    if (own := node.shape) is None or (wanted := node.extents(1)) is None:
        return None
    rank = max(len(own), len(wanted))
    x, shape = node.inputs[0], [1] * (rank - len(wanted)) + wanted
    for axis in range(-len(own), 0):
        asked, shape[axis] = shape[axis], broadcast_extent([own[axis], shape[axis]])
        x = stretched(node, x, axis, shape[axis])
        if not are_equal(asked, 1) and not are_equal(asked, shape[axis]):
            if isinstance(asked, int):
                raise ValueError(f"an axis of {own[axis]} cannot be expanded to {asked}")
            node.limits.append(fits_broadcast(node, asked, shape[axis]))
    return R.broadcast_to(x, shape)


def _tile(node: Node) -> relax.Expr | None:
    """TVM reads repeats that follow from shapes back from the GPU."""
    if (shape := node.shape) is None or (repeats := node.extents(1)) is None:
        return None
    if len(repeats) != len(shape):
        raise ValueError(f"it has {len(repeats)} repeats for {len(shape)} axes")
    pairs = list(zip(repeats, shape, strict=True))
    tiled = relax.ShapeExpr([simplified(count * extent) for count, extent in pairs])
    if any(are_equal(n, 0) for n in tiled.values):
        return R.zeros(tiled, node.dtype)
    spaced = R.expand_dims(node.inputs[0], list(range(0, 2 * len(shape), 2)))
    return R.reshape(R.broadcast_to(spaced, [n for pair in pairs for n in pair]), tiled)


def _squeeze(node: Node) -> relax.Expr | None:
    """TVM refuses a symbolic axis, and loses the shape if no axes are named."""
    axes, x = node.setting(1, node.attrs.get("axes", [])), node.inputs[0]
    if (shape := node.shape) is None or axes is None or all(isinstance(n, int) for n in shape):
        return None
    if not node.has(1) and not axes:
        reason = "as a Squeeze that names no axes would change its rank"
        node.limits.extend(Condition(tirx.NE(n, wide(1)), reason) for n in shape if symbols_in(n))
        axes = [axis for axis, n in enumerate(shape) if are_equal(n, 1)]
    for axis in axes:
        x = matched(node, x, axis, 1)
    return R.squeeze(x, list(axes))


def _unsqueeze(node: Node) -> relax.Expr | None:
    """TVM refuses a scalar, which ONNX's own definitions pass."""
    if node.has(1) and not node.inputs[1].ty.ndim:
        return R.expand_dims(node.inputs[0], node.known(1))
    return None


def _reshape(node: Node) -> relax.Expr | None:
    if (shape := node.numbers(1)) is None:
        raise ValueError("its shape depends on data")
    if (own := node.shape) is None:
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
    before, after = (simplified(math.prod(extents)) for extents in (own, shape))
    if not are_equal(before, after):
        node.limits.append(Limit(wide(before), after, after, "for Reshape to keep every element"))
    return R.reshape(node.inputs[0], relax.ShapeExpr(shape))


def _flatten(node: Node) -> relax.Expr | None:
    """TVM's -1 divides by an empty axis, and cancels no symbolic factor."""
    if (own := node.shape) is None or abs(axis := node.attrs.get("axis", 1)) > len(own):
        return None
    shape = [simplified(math.prod(part)) for part in (own[:axis], own[axis:])]
    if any(are_equal(n, 0) for n in shape):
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


def _variadic(function: Callable[..., relax.Expr]) -> Callable[[Node], relax.Expr]:
    """TVM stacks the operands and reduces them, which keeps elementwise work from fusing."""
    return lambda node: functools.reduce(function, node.inputs)


CONVERTERS: dict[str, Converter] = {
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gemm": _gemm,
    "Max": _variadic(R.maximum),
    "Min": _variadic(R.minimum),
    "Pow": _power,
    "Reshape": _reshape,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Unsqueeze": _unsqueeze,
}
