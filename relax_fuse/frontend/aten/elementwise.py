"""Elementwise ops, with PyTorch's promotion of types and its treatment of Python's numbers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tvm import relax

from .op import (
    CONVERTERS,
    FOR_TRAINING,
    Converter,
    Op,
    Unsupported,
    converts,
    dtype_name,
    dtype_of,
    widened,
)

R = relax.op

_FUNCTIONS = [
    *("acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "cosh", "erf", "exp", "log"),
    *("rsqrt", "sigmoid", "sin", "sinh", "sqrt", "tan", "tanh"),
]
_COMPARISONS = {
    "eq": R.equal,
    "ne": R.not_equal,
    "lt": R.less,
    "le": R.less_equal,
    "gt": R.greater,
    "ge": R.greater_equal,
}
_NUMBERS = {torch.SymInt: 1, torch.SymFloat: 1.0}


def _operands(op: Op, *values: Any) -> list[relax.Expr]:
    """In the result's type, or in float32 if a half would not hold one of the numbers."""

    def survives(value: Any) -> bool:
        if isinstance(value, bool | int | float):
            with np.errstate(over="ignore"):
                return float(np.asarray(value).astype(op.dtype)) == value
        return isinstance(value.ty, relax.TensorType) and str(value.ty.dtype) == op.dtype

    dtype = op.dtype if all(map(survives, values)) else widened(op.dtype)
    return [op.cast(value, dtype) for value in values]


def _plain(function: Callable[..., relax.Expr], on_booleans: Any = None) -> Converter:
    def convert(op: Op, *values: Any) -> relax.Expr:
        chosen = on_booleans if on_booleans and op.dtype == "bool" else function
        return chosen(*_operands(op, *values))

    return convert


def _compare(function: Callable[..., relax.Expr], op: Op, *values: Any) -> relax.Expr:
    examples = [arg.meta["val"] if isinstance(arg, torch.fx.Node) else arg for arg in op.node.args]
    common = torch.result_type(*(_NUMBERS.get(type(x), x) for x in examples))
    dtype = "uint8" if common == torch.bool else dtype_name(common)
    return function(*(op.cast(value, dtype) for value in values))


def _with_alpha(op: Op, function: Any, x: Any, y: Any, alpha: float) -> relax.Expr:
    if alpha == 1:
        return function(*_operands(op, x, y))
    x, y, factor = (op.cast(value, widened(op.dtype)) for value in (x, y, alpha))
    return function(x, R.multiply(y, factor))


@converts("add.Tensor", "add.Scalar")
def _add(op: Op, x: Any, y: Any, alpha: float = 1) -> relax.Expr:
    return _with_alpha(op, R.logical_or if op.dtype == "bool" else R.add, x, y, alpha)


@converts("sub.Tensor", "sub.Scalar")
def _subtract(op: Op, x: Any, y: Any, alpha: float = 1) -> relax.Expr:
    return _with_alpha(op, R.subtract, x, y, alpha)


def _floored_remainder(op: Op, x: Any, y: Any) -> tuple[relax.Expr, relax.Expr]:
    """The exact remainder of floats, and whether flooring adds `y` to it.

    Relax's `floor_mod` rounds the quotient first, so that 1e8 % 3 is 0.
    """
    rest, zero = op.emit(R.mod(x, y)), op.cast(0, dtype_of(x))
    signs_differ = R.logical_xor(R.less(rest, zero), R.less(y, zero))
    return rest, op.emit(R.logical_and(R.not_equal(rest, zero), signs_differ))


@converts("fmod.Tensor", "fmod.Scalar")
def _fmod(op: Op, x: Any, y: Any) -> relax.Expr:
    """Here, and in `remainder`, PyTorch does round a number to a half."""
    return R.mod(op.cast(x, op.dtype), op.cast(y, op.dtype))


@converts("remainder.Tensor", "remainder.Scalar", "remainder.Scalar_Tensor")
def _remainder(op: Op, x: Any, y: Any) -> relax.Expr:
    x, y = op.cast(x, op.dtype), op.cast(y, op.dtype)
    if not op.example.is_floating_point():
        return R.floor_mod(x, y)
    rest, wraps = _floored_remainder(op, x, y)
    return R.where(wraps, R.add(rest, y), rest)


def _floored_quotient(op: Op, x: Any, y: Any) -> relax.Expr:
    x, y, zero = (op.cast(value, widened(op.dtype)) for value in (x, y, 0))
    rest, wraps = _floored_remainder(op, x, y)
    # This quotient is whole but for its rounding.
    whole = R.subtract(R.round(R.divide(R.subtract(x, rest), y)), op.cast(wraps, dtype_of(x)))
    return R.where(R.equal(y, zero), R.divide(x, y), whole)


@converts("div.Tensor", "div.Scalar", "div.Tensor_mode", "div.Scalar_mode", "true_divide.Tensor")
def _divide(op: Op, x: Any, y: Any, rounding_mode: str | None = None) -> relax.Expr:
    x, y = _operands(op, x, y)
    if rounding_mode == "floor":
        is_float = op.example.is_floating_point()
        return _floored_quotient(op, x, y) if is_float else R.floor_divide(x, y)
    if rounding_mode == "trunc" and op.example.is_floating_point():
        return R.trunc(R.divide(x, y))
    return R.divide(x, y)


@converts("pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar")
def _power(op: Op, x: Any, exponent: Any) -> relax.Expr:
    if isinstance(exponent, int | float) and exponent in (2, 3):
        x = op.cast(x, widened(op.dtype))
        return functools.reduce(R.multiply, [x] * int(exponent))
    return R.power(*_operands(op, x, exponent))


def _logarithm(base: int, op: Op, x: Any) -> relax.Expr:
    x, unit = (op.cast(value, widened(op.dtype)) for value in (x, math.log(base)))
    return R.divide(R.log(x), unit)


@converts("reciprocal.default")
def _reciprocal(op: Op, x: Any) -> relax.Expr:
    return R.divide(*_operands(op, 1, x))


@converts("expm1.default")
def _expm1(op: Op, x: Any) -> relax.Expr:
    """TVM's exp(x) - 1 loses a small x."""
    x, half, one = (op.cast(value, widened(op.dtype)) for value in (x, 0.5, 1))
    return R.multiply(R.tanh(R.multiply(x, half)), R.add(R.exp(x), one))


@converts("log1p.default")
def _log1p(op: Op, x: Any) -> relax.Expr:
    """Kahan's form, which takes back the rounding of 1 + x."""
    x, one = (op.cast(value, widened(op.dtype)) for value in (x, 1))
    total = op.emit(R.add(x, one))
    mended = R.multiply(R.log(total), R.divide(x, R.subtract(total, one)))
    is_itself = R.logical_or(R.equal(total, one), R.equal(x, op.cast(math.inf, widened(op.dtype))))
    return R.where(is_itself, x, mended)


@converts("clamp.default", "clamp.Tensor")
def _clamp(op: Op, x: Any, min: Any = None, max: Any = None) -> relax.Expr:
    x = op.cast(x, op.dtype)
    for bound, limit in [(min, R.maximum), (max, R.minimum)]:
        if bound is not None:
            x = limit(x, op.cast(bound, op.dtype))
    return x


@converts("where.self")
def _where(op: Op, condition: Any, x: Any, y: Any) -> relax.Expr:
    return R.where(op.cast(condition, "bool"), op.cast(x, op.dtype), op.cast(y, op.dtype))


@converts("_to_copy.default", "clone.default", "convert_element_type.default")
def _copy(op: Op, x: Any, *_: Any, **__: Any) -> relax.Expr:
    return op.cast(x, op.dtype)


@converts("dropout.default", "native_dropout.default")
def _dropout(op: Op, x: Any, p: float, train: bool | None) -> Any:
    if p and train is not False:
        raise Unsupported(FOR_TRAINING)
    return x if isinstance(op.node.meta["val"], torch.Tensor) else [x]


def _register() -> None:
    for name in _FUNCTIONS:
        CONVERTERS[f"{name}.default"] = _plain(getattr(R, name))
    for base in (2, 10):
        CONVERTERS[f"log{base}.default"] = functools.partial(_logarithm, base)
    CONVERTERS["atan2.default"] = _plain(R.atan2)
    CONVERTERS["maximum.default"] = _plain(R.maximum, R.logical_or)
    CONVERTERS["minimum.default"] = _plain(R.minimum, R.logical_and)
    CONVERTERS["bitwise_not.default"] = _plain(R.bitwise_not, R.logical_not)
    for name in ("left_shift", "right_shift"):
        overloads = (f"bitwise_{name}.{x}" for x in ("Tensor", "Tensor_Scalar", "Scalar_Tensor"))
        converts(*overloads)(_plain(getattr(R, name)))
    binary: dict[str, Converter] = {
        "mul": _plain(R.multiply, R.logical_and),
        "__lshift__": _plain(R.left_shift),
        "__rshift__": _plain(R.right_shift),
        "bitwise_and": _plain(R.bitwise_and, R.logical_and),
        "bitwise_or": _plain(R.bitwise_or, R.logical_or),
        "bitwise_xor": _plain(R.bitwise_xor, R.logical_xor),
        **{name: functools.partial(_compare, compare) for name, compare in _COMPARISONS.items()},
    }
    for name, converter in binary.items():
        converts(f"{name}.Tensor", f"{name}.Scalar")(converter)


_register()
