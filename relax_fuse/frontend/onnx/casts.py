"""Casts and quantisation, by ONNX's tables for what does not fit."""

from __future__ import annotations

import math

import numpy as np
import onnx
from tvm import relax, topi

from relax_fuse.ir import dtypes

from ..extents import shape_of
from .node import Converter, Node

R = relax.op

_FP8 = ("float8_e4m3fn", "float8_e5m2")


def dtype_named(code: int) -> str:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(code).name
    if dtype not in dtypes.SUPPORTED:
        raise ValueError(f"kernels cannot hold {onnx.TensorProto.DataType.Name(code)}")
    return dtype


def _to_fp8(node: Node, x: relax.Expr, source: str, dtype: str) -> relax.Expr:
    exact = "float64" if source == "float64" else "float32"
    x, (least, most) = R.astype(x, exact), dtypes.finite_range(dtype)
    saturated = R.astype(R.clip(x, least, most), dtype)
    if node.attrs.get("saturate", 1):
        return saturated

    def number(value: float) -> relax.Expr:
        return relax.const(np.array(value, dtypes.numpy_dtype(dtype)), dtype)

    # Half a step above the greatest number, a tie rounds to even: down in e4m3, and up in e5m2.
    if dtype == "float8_e4m3fn":
        return R.where(R.abs(x) > relax.const(464, exact), number(math.nan), saturated)
    infinity = R.where(x > relax.const(0, exact), number(math.inf), number(-math.inf))
    return R.where(R.abs(x) >= relax.const(61440, exact), infinity, saturated)


def _cast(node: Node) -> relax.Expr | None:
    """TVM overlooks `saturate`, and cannot test an fp8 number on its way to an integer."""
    dtype = dtype_named(node.attrs["to"]) if node.op == "Cast" else str(node.inputs[1].ty.dtype)
    if dtype in _FP8:
        return _to_fp8(node, node.inputs[0], node.dtype, dtype)
    if node.op == "CastLike":  # A Cast is worked out while importing, if its input is known.
        code = onnx.helper.np_dtype_to_tensor_dtype(dtypes.numpy_dtype(dtype))
        return node.apply("Cast", node.inputs[0], to=code)
    if node.dtype in dtypes.NARROW_FLOATS and dtype in dtypes.INTEGERS:
        return node.stock(R.astype(node.inputs[0], "float32"))
    return None


def _bit_cast(node: Node) -> relax.Expr:
    x, dtype = node.inputs[0], dtype_named(node.attrs["to"])
    if dtypes.itemsize(dtype) != dtypes.itemsize(node.dtype):
        raise ValueError(f"{node.dtype} and {dtype} differ in width")
    # A boolean is a byte of 0 or 1.
    x = node.builder.emit(R.astype(x, "uint8")) if node.dtype == "bool" else x
    bits = "uint8" if dtype == "bool" else dtype
    x = x if x.ty.dtype == bits else node.builder.emit_te(topi.reinterpret, x, bits)
    return R.astype(x, dtype)


def _spread(node: Node, at: int, dtype: str) -> relax.Expr:
    """The scale or zero point of the whole tensor, of each slice or of each block."""
    x, value = node.inputs[0], R.astype(node.inputs[at], dtype)
    if shape_of(node.inputs[at]) in ([], [1]):
        return R.reshape(value, [])
    axis = node.attrs.get("axis", 1) % x.ty.ndim
    if block := node.attrs.get("block_size"):
        places = R.arange(shape_of(x)[axis], dtype="int64")
        return R.take(value, R.floor_divide(places, relax.const(block, "int64")), axis)
    return R.reshape(value, [shape_of(x)[axis]] + [1] * (x.ty.ndim - axis - 1))


def _quantize(node: Node) -> relax.Expr:
    """TVM adds the zero point before it rounds, and rounds to a whole number even for fp8."""
    dtype = str(node.inputs[2].ty.dtype) if node.has(2) else "uint8"
    dtype = dtype_named(code) if (code := node.attrs.get("output_dtype")) else dtype
    precision = str(node.inputs[1].ty.dtype)
    precision = dtype_named(code) if (code := node.attrs.get("precision")) else precision
    precision = precision if precision in dtypes.FLOATS else "float64"
    steps = R.astype(R.astype(node.inputs[0], precision) / _spread(node, 1, precision), "float32")
    steps = steps if dtype in _FP8 else R.round(steps)
    steps = steps + _spread(node, 2, "float32") if node.has(2) else steps
    if dtype in _FP8:
        return _to_fp8(node, steps, "float32", dtype)
    return R.astype(R.clip(steps, *dtypes.finite_range(dtype)), dtype)


def _dequantize(node: Node) -> relax.Expr:
    dtype = str(node.inputs[1].ty.dtype)
    dtype = dtype_named(code) if (code := node.attrs.get("output_dtype")) else dtype
    steps = R.astype(node.inputs[0], "float32")
    steps = steps - _spread(node, 2, "float32") if node.has(2) else steps
    return R.astype(steps * _spread(node, 1, "float32"), dtype)


def _dynamic_quantize(node: Node) -> relax.Expr:
    """TVM divides by a scale of 0 if all elements are 0."""
    x = node.inputs[0]
    zero, one, steps = (relax.const(n, node.dtype) for n in (0, 1, 255))
    least, most = R.minimum(R.min(x), zero), R.maximum(R.max(x), zero)
    scale = R.where(R.equal(least, most), one, (most - least) / steps)
    origin = R.round(R.clip(R.negative(least) / scale, 0, 255))
    codes = R.clip(R.round(x / scale) + origin, 0, 255)
    return relax.Tuple([R.astype(codes, "uint8"), scale, R.astype(origin, "uint8")])


CONVERTERS: dict[str, Converter] = {
    "BitCast": _bit_cast,
    "Cast": _cast,
    "CastLike": _cast,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _dynamic_quantize,
    "QuantizeLinear": _quantize,
}
