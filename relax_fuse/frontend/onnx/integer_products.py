"""Products and convolutions of quantised operands, which are summed exactly in int32."""

from __future__ import annotations

from typing import Any

from tvm import relax

from relax_fuse.ir import dtypes

from ..extents import shape_of
from .node import Converter, Node

R = relax.op


def _column(x: relax.Expr, dtype: str, trailing: int) -> relax.Expr:
    """A vector has an element for each row or filter, and so gets `trailing` axes of 1."""
    if x.ty.ndim != 1:
        return R.astype(x, dtype)
    (count,) = shape_of(x)
    return R.reshape(R.astype(x, dtype), [] if shape_of(x) == [1] else [count] + [1] * trailing)


def _convolved(node: Node, x: Any, weights: Any, x_origin: Any, weights_origin: Any) -> relax.Expr:
    def centred(codes: relax.Expr, origin: relax.Expr | None) -> relax.Expr:
        whole = R.astype(codes, "int32")
        return whole if origin is None else whole - _column(origin, "int32", codes.ty.ndim - 1)

    return node.apply("Conv", centred(x, x_origin), centred(weights, weights_origin), **node.attrs)


def _conv_integer(node: Node) -> relax.Expr:
    return _convolved(node, *(node.inputs[at] if node.has(at) else None for at in range(4)))


def _requantised(node: Node, sums: relax.Expr, scale: relax.Expr) -> relax.Expr:
    """`scale` is the product of the operands' scales."""
    result_scale, origin = (_column(x, "float32", 1) for x in node.inputs[6:8])
    dtype = str(node.inputs[7].ty.dtype)
    codes = R.round(R.astype(sums, "float32") * (scale / result_scale)) + origin
    return R.astype(R.clip(codes, *dtypes.finite_range(dtype)), dtype)


def _linear_matmul(node: Node) -> relax.Expr:
    a, a_scale, a_origin, b, b_scale, b_origin, _, origin = node.inputs
    if any(str(x.ty.dtype) not in dtypes.INTEGERS for x in (a, b, origin)):
        raise ValueError("it is supported for integers only")
    sums = node.apply("MatMulInteger", a, b, a_origin, b_origin)
    return _requantised(node, sums, _column(a_scale, "float32", 1) * _column(b_scale, "float32", 0))


def _linear_conv(node: Node) -> relax.Expr:
    x, x_scale, x_origin, weights, weights_scale, weights_origin = node.inputs[:6]
    sums, spatial = _convolved(node, x, weights, x_origin, weights_origin), x.ty.ndim - 2
    sums = sums + _column(node.inputs[8], "int32", spatial) if node.has(8) else sums
    scale = _column(x_scale, "float32", 0) * _column(weights_scale, "float32", spatial)
    return _requantised(node, sums, scale)


CONVERTERS: dict[str, Converter] = {
    "ConvInteger": _conv_integer,
    "QLinearConv": _linear_conv,
    "QLinearMatMul": _linear_matmul,
}
