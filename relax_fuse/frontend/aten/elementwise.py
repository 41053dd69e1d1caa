"""Elementwise ops, with PyTorch's promotion of types and its treatment of Python's numbers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import tvm
from tvm import relax

from .op import (
    CONVERTERS,
    FOR_TRAINING,
    AtenOp,
    Converter,
    arguments_of,
    converts,
    dtype_name,
    dtype_of,
    example_of,
    widened,
)

R = relax.op

_FUNCTIONS = [
    *("acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "cosh", "erf", "exp", "log"),
    *("rsqrt", "sigmoid", "sin", "sinh", "sqrt", "tan", "tanh"),
    *("logical_and", "logical_not", "logical_or", "logical_xor"),
]
_COMPARISONS = {
    "eq": R.equal,
    "ne": R.not_equal,
    "lt": R.less,
    "le": R.less_equal,
    "gt": R.greater,
    "ge": R.greater_equal,
}
_NUMBERS = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}


def _operands(op: AtenOp, *values: Any) -> list[relax.Expr]:
    """In the result's type, or in float32 if a half would not hold one of the numbers."""

    def survives(value: Any) -> bool:
        if isinstance(value, bool | int | float):
            with np.errstate(over="ignore"):
                return float(np.asarray(value).astype(op.dtype)) == value
        return isinstance(value.ty, relax.TensorType) and str(value.ty.dtype) == op.dtype

    dtype = op.dtype if all(map(survives, values)) else widened(op.dtype)
    return [op.cast(value, dtype) for value in values]


def _plain(function: Callable[..., relax.Expr], on_booleans: Any = None) -> Converter:
    def convert(op: AtenOp, *values: Any) -> relax.Expr:
        chosen = on_booleans if on_booleans and op.dtype == "bool" else function
        return chosen(*_operands(op, *values))

    return convert


def _compare(function: Callable[..., relax.Expr], op: AtenOp, *values: Any) -> relax.Expr:
    examples = map(example_of, op.node.args)
    common = torch.result_type(*(_NUMBERS.get(type(x), x) for x in examples))
    dtype = "uint8" if common == torch.bool else dtype_name(common)
    return function(*(op.cast(value, dtype) for value in values))


def _with_alpha(op: AtenOp, function: Any, x: Any, y: Any, alpha: float) -> relax.Expr:
    if isinstance(alpha, int | float) and alpha == 1:
        return function(*_operands(op, x, y))
    x, y, factor = (op.cast(value, widened(op.dtype)) for value in (x, y, alpha))
    return function(x, (R.logical_and if op.dtype == "bool" else R.multiply)(y, factor))


@converts("add.Tensor", "add.Scalar")
def _add(op: AtenOp, x: Any, y: Any, alpha: float = 1) -> relax.Expr:
    return _with_alpha(op, R.logical_or if op.dtype == "bool" else R.add, x, y, alpha)


@converts("sub.Tensor", "sub.Scalar")
def _subtract(op: AtenOp, x: Any, y: Any, alpha: float = 1) -> relax.Expr:
    return _with_alpha(op, R.subtract, x, y, alpha)


@converts("fmod.Tensor", "fmod.Scalar")
def _fmod(op: AtenOp, x: Any, y: Any) -> relax.Expr:
    """Here, and in `remainder`, PyTorch does round a number to a half."""
    return R.mod(op.cast(x, op.dtype), op.cast(y, op.dtype))


@converts("remainder.Tensor", "remainder.Scalar", "remainder.Scalar_Tensor")
def _remainder(op: AtenOp, x: Any, y: Any) -> relax.Expr:
    return R.floor_mod(op.cast(x, op.dtype), op.cast(y, op.dtype))


@converts("div.Tensor", "div.Scalar", "div.Tensor_mode", "div.Scalar_mode", "true_divide.Tensor")
def _divide(op: AtenOp, x: Any, y: Any, rounding_mode: str | None = None) -> relax.Expr:
    x, y = _operands(op, x, y)
    if rounding_mode == "floor":
        return R.floor_divide(x, y)
    if rounding_mode == "trunc" and op.example.is_floating_point():
        return R.trunc(R.divide(x, y))
    return R.divide(x, y)


@converts("pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar")
def _power(op: AtenOp, x: Any, exponent: Any) -> relax.Expr:
    if op.dtype == "bool":
        return R.logical_or(op.cast(x, "bool"), R.logical_not(op.cast(exponent, "bool")))
    if isinstance(exponent, float) and abs(exponent) == 0.5:
        # PyTorch takes a root, which unlike a power is NaN at minus infinity.
        return (R.sqrt if exponent > 0 else R.rsqrt)(op.cast(x, widened(op.dtype)))
    if isinstance(exponent, int | float) and exponent in (2, 3):
        x = op.cast(x, widened(op.dtype))
        return functools.reduce(R.multiply, [x] * int(exponent))
    return R.power(*_operands(op, x, exponent))


def _logarithm(base: int, op: AtenOp, x: Any) -> relax.Expr:
    x, unit = (op.cast(value, widened(op.dtype)) for value in (x, math.log(base)))
    return R.divide(R.log(x), unit)


@converts("reciprocal.default")
def _reciprocal(op: AtenOp, x: Any) -> relax.Expr:
    return R.divide(*_operands(op, 1, x))


@converts("expm1.default")
def _expm1(op: AtenOp, x: Any) -> relax.Expr:
    """TVM's exp(x) - 1 loses a small x."""
    x, half, one = (op.cast(value, widened(op.dtype)) for value in (x, 0.5, 1))
    return R.multiply(R.tanh(R.multiply(x, half)), R.add(R.exp(x), one))


@converts("log1p.default")
def _log1p(op: AtenOp, x: Any) -> relax.Expr:
    """Kahan's form, which takes back the rounding of 1 + x."""
    x, one = (op.cast(value, widened(op.dtype)) for value in (x, 1))
    total = op.emit(R.add(x, one))
    mended = R.multiply(R.log(total), R.divide(x, R.subtract(total, one)))
    is_itself = R.logical_or(R.equal(total, one), R.equal(x, op.cast(math.inf, widened(op.dtype))))
    return R.where(is_itself, x, mended)


@converts("clamp.default", "clamp.Tensor")
def _clamp(op: AtenOp, x: Any, min: Any = None, max: Any = None) -> relax.Expr:
    dtype = "uint8" if op.dtype == "bool" else op.dtype
    if any(map(tvm.ir.is_prim_expr, (min, max))) and not op.example.is_floating_point():
        dtype = "int64"  # A size may outgrow a narrow integer.
    x = op.cast(x, dtype)
    for bound, limit in [(min, R.maximum), (max, R.minimum)]:
        if bound is not None:
            x = limit(x, op.cast(bound if tvm.ir.is_prim_expr(bound) else op.scalar(bound), dtype))
    return x


@converts("hardtanh.default")
def _hardtanh(op: AtenOp, x: Any, min_val: Any = -1, max_val: Any = 1) -> relax.Expr:
    return _clamp(op, x, min_val, max_val)


@converts("leaky_relu.default")
def _leaky_relu(op: AtenOp, x: Any, negative_slope: Any = 0.01) -> relax.Expr:
    x, slope, zero = (op.cast(value, widened(op.dtype)) for value in (x, negative_slope, 0))
    return R.where(R.greater(x, zero), x, R.multiply(x, slope))


@converts("gelu.default")
def _gelu(op: AtenOp, x: Any, approximate: str = "none") -> relax.Expr:
    return {"none": R.nn.gelu, "tanh": R.nn.gelu_tanh}[approximate](x)


@converts("silu.default")
def _silu(op: AtenOp, x: Any) -> relax.Expr:
    return R.nn.silu(x)


@converts("relu.default")
def _relu(op: AtenOp, x: Any) -> relax.Expr:
    return R.nn.relu(x) if op.example.is_floating_point() else _clamp(op, x, 0)


@converts("abs.default")
def _absolute(op: AtenOp, x: Any) -> relax.Expr:
    return R.abs(x) if op.example.dtype.is_signed else x


@converts("sign.default")
def _sign(op: AtenOp, x: Any) -> relax.Expr:
    """That of NaN is 0."""
    if not op.example.dtype.is_signed:
        return op.cast(x, "bool")
    zero = op.cast(0, op.dtype)
    return R.subtract(*(op.cast(is_so(x, zero), op.dtype) for is_so in (R.greater, R.less)))


def _to_whole(function: Callable[..., relax.Expr], op: AtenOp, x: Any) -> relax.Expr:
    return function(x) if op.example.is_floating_point() else x


@converts("round.decimals")
def _round(op: AtenOp, x: Any, decimals: int) -> relax.Expr:
    if not decimals:
        return _to_whole(R.round, op, x)
    x, unit = (op.cast(value, widened(op.dtype)) for value in (x, 10.0 ** abs(decimals)))
    shift, restore = (R.multiply, R.divide) if decimals > 0 else (R.divide, R.multiply)
    return restore(R.round(shift(x, unit)), unit)


def _classify(function: Callable[..., relax.Expr], op: AtenOp, x: Any) -> relax.Expr:
    if "float" not in dtype_of(x):
        return R.broadcast_to(op.cast(False, "bool"), op.shape)
    return function(x if dtype_of(x) == "float64" else op.cast(x, "float32"))


@converts("where.self")
def _where(op: AtenOp, condition: Any, x: Any, y: Any) -> relax.Expr:
    return R.where(op.cast(condition, "bool"), op.cast(x, op.dtype), op.cast(y, op.dtype))


def _drops_out(node: Any) -> str | None:
    given = arguments_of(node)
    return FOR_TRAINING if given["p"] and given["train"] is not False else None


@converts("dropout.default", "native_dropout.default", unless=_drops_out)
def _dropout(op: AtenOp, x: Any, p: float, train: bool | None) -> Any:
    is_alone = isinstance(op.node.meta["val"], torch.Tensor)
    return x if is_alone else [x, R.broadcast_to(op.cast(True, "bool"), op.shape)]


def _register() -> None:
    for name in _FUNCTIONS:
        CONVERTERS[f"{name}.default"] = _plain(getattr(R, name))
    for name in ("ceil", "floor", "round", "trunc"):
        CONVERTERS[f"{name}.default"] = functools.partial(_to_whole, getattr(R, name))
    for name in ("isinf", "isnan"):
        CONVERTERS[f"{name}.default"] = functools.partial(_classify, getattr(R, name))
    for base in (2, 10):
        CONVERTERS[f"log{base}.default"] = functools.partial(_logarithm, base)
    CONVERTERS["neg.default"] = _plain(R.negative)
    CONVERTERS["atan2.default"] = _plain(R.atan2)
    CONVERTERS["maximum.default"] = _plain(R.maximum, R.logical_or)
    CONVERTERS["minimum.default"] = _plain(R.minimum, R.logical_and)
    CONVERTERS["bitwise_not.default"] = _plain(R.bitwise_not, R.logical_not)
    for name in ("left_shift", "right_shift"):
        overloads = (f"bitwise_{name}.{x}" for x in ("Tensor", "Tensor_Scalar", "Scalar_Tensor"))
        converts(*overloads)(_plain(getattr(R, name)))
    for name in ("and", "or", "xor"):
        overloads = (f"bitwise_{name}.{x}" for x in ("Tensor", "Scalar", "Scalar_Tensor"))
        converts(*overloads)(_plain(getattr(R, f"bitwise_{name}"), getattr(R, f"logical_{name}")))
    binary: dict[str, Converter] = {
        "mul": _plain(R.multiply, R.logical_and),
        "__lshift__": _plain(R.left_shift),
        "__rshift__": _plain(R.right_shift),
        **{name: functools.partial(_compare, compare) for name, compare in _COMPARISONS.items()},
    }
    for name, converter in binary.items():
        converts(f"{name}.Tensor", f"{name}.Scalar")(converter)


_register()
