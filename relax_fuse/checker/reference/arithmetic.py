"""Casts, arithmetic, comparisons and selection."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from .bounds import (
    Array,
    Bounded,
    anywhere,
    at_corners,
    between,
    epsilon,
    float_info,
    is_float,
    limits,
    rearrange,
    round_to,
    wide_epsilon,
    with_extreme,
)
from .registry import Kind, Site, rule

pointwise = partial(rule, Kind.POINTWISE)


def _truncate(x: Array, dtype: str) -> Array:
    least, greatest = limits(dtype)
    whole = np.trunc(np.where(np.isnan(x), 0.0, x))
    above = whole >= float(greatest)
    return np.where(above, greatest, np.where(above, 0, np.maximum(whole, least)).astype(dtype))


def cast(x: Bounded, dtype: str) -> Bounded:
    """`x` converted to `dtype`; a float result is not rounded yet."""
    if dtype == x.dtype:
        return x
    if dtype == "bool":
        return _not(_equal(x, Bounded.exactly(0, x.dtype)))
    if not is_float(dtype):
        if is_float(x.dtype):
            return at_corners(lambda v: _truncate(v, dtype), x, dtype=dtype)
        return _integer(lambda v: v, x, dtype=dtype)
    result = replace(x.map(lambda v: v.astype("float64", copy=False)), dtype=dtype)
    if x.dtype in ("int64", "uint64") and np.any(huge := result.magnitude > 2.0**53):
        result = result.widened(relative=huge * epsilon("float64"))
    if x.dtype in ("float64", "int32", "uint32", "int64", "uint64") and float_info(dtype).bits < 32:
        # Hardware converts these by way of float32, and so rounds twice.
        twice = result.map(lambda v: round_to(v, "float32"))
        result = result.including(twice.lo).including(twice.hi)
    return result


def scalar(value: Any, dtype: str) -> Bounded:
    """A Python number as a constant of `dtype`."""
    source = "float64" if isinstance(value, float) else "int64"
    return cast(Bounded.exactly(value, source), dtype).rounded()


def as_tensors(*operands: Any) -> list[Bounded]:
    """Scalars take the dtype of the tensor beside them."""
    dtype = next(x.dtype for x in operands if isinstance(x, Bounded))
    return [x if isinstance(x, Bounded) else scalar(x, dtype) for x in operands]


def _integer(function: Callable[..., Any], *operands: Bounded, dtype: str = "") -> Bounded:
    """`at_corners` for integers, which wrap."""
    result = at_corners(function, *operands, dtype=dtype)
    if result.is_exact:
        return result
    unwrapped = at_corners(function, *(cast(x, "float64") for x in operands))
    least, greatest = limits(result.dtype)
    wraps = (unwrapped.lo < float(least)) | (unwrapped.hi > float(greatest))
    return result.anything_where(wraps & anywhere(*(x.uncertain for x in operands)))


def _monotonic(function: Callable[..., Any], *operands: Bounded) -> Bounded:
    if is_float(operands[0].dtype) or operands[0].dtype == "bool":
        return at_corners(function, *operands)
    return _integer(function, *operands)


def _erratic(function: Callable[..., Any], *operands: Bounded) -> Bounded:
    """An integer function of which nothing is known unless its operands are."""
    result = Bounded.exactly(function(*(x.value for x in operands)), operands[0].dtype)
    return result.anything_where(anywhere(*(x.uncertain for x in operands)))


def add(a: Bounded, b: Bounded) -> Bounded:
    return _monotonic(np.add, a, b)


def subtract(a: Bounded, b: Bounded) -> Bounded:
    return _monotonic(np.not_equal if a.dtype == "bool" else np.subtract, a, b)


def square(x: Bounded) -> Bounded:
    return with_extreme(_monotonic(lambda v: v * v, x), x, 0, 0)


def multiply(a: Bounded, b: Bounded) -> Bounded:
    return square(a) if a is b else _monotonic(np.multiply, a, b)


def spans_zero(x: Bounded) -> Array:
    return (x.lo <= 0) & (x.hi >= 0) & x.uncertain


def divide(a: Bounded, b: Bounded) -> Bounded:
    if not is_float(a.dtype):
        return _erratic(lambda x, y: (x - np.fmod(x, y)) // y, a, b)
    quotient = at_corners(np.divide, a, b).widened(relative=2 * wide_epsilon(a.dtype))
    return quotient.anything_where(spans_zero(b))


def _with_itself(function: Callable[[Bounded, Bounded], Bounded], x: Bounded) -> Bounded:
    """A quotient or remainder of `x` by `x`, to which its doubt matters only at 0 and infinity."""
    pinned = Bounded.exactly(x.value, x.dtype)
    is_open = spans_zero(x) | (x.uncertain & (np.isinf(x.lo) | np.isinf(x.hi)))
    return function(pinned, pinned).anything_where(is_open)


def _compared(function: Any, a: Bounded, b: Bounded) -> Bounded:
    if a is b:
        return Bounded.exactly(function(a.value, a.value), "bool").anything_where(a.unbounded)
    return at_corners(function, a, b, dtype="bool")


def _remainder(whole: Callable[[Array], Array], exact: Any, a: Bounded, b: Bounded) -> Bounded:
    if a is b and not a.is_exact:
        return _with_itself(partial(_remainder, whole, exact), a)
    if not is_float(a.dtype):
        return _erratic(exact, a, b).anything_where(b.value == 0)
    result = Bounded.exactly(exact(a.value, b.value), a.dtype)
    if a.is_exact and b.is_exact:
        return result
    # Uncertain operands may put the quotient on either side of a whole number.
    product = multiply(at_corners(whole, divide(a, b)), b)
    computed = subtract(a, product.widened(relative=wide_epsilon("float64")))
    unsure = a.uncertain | b.uncertain
    for bound in (computed.lo, computed.hi):
        result = result.including(np.where(unsure, bound, result.value))
    return result.anything_where(unsure & computed.unbounded)


@pointwise("floor_divide")
def _floor_divide(site: Site, a: Bounded, b: Bounded) -> Bounded:
    a, b = as_tensors(a, b)
    if a is b and not a.is_exact:
        return _with_itself(partial(_floor_divide, site), a)
    if not is_float(a.dtype):
        return _erratic(np.floor_divide, a, b)
    quotient = at_corners(np.floor_divide, a, b)
    # A quotient is sure to be the right whole number only while its rounding is far below 1.
    slack = np.floor(4 * wide_epsilon(a.dtype) * quotient.magnitude)
    quotient = quotient.widened(slack) if slack.any() else quotient
    return quotient.anything_where(spans_zero(b))


def maximum(a: Bounded, b: Bounded) -> Bounded:
    return at_corners(np.maximum, a, b).either_zero()


def minimum(a: Bounded, b: Bounded) -> Bounded:
    return at_corners(np.minimum, a, b).either_zero()


def _shift(function: Any, a: Bounded, b: Bounded) -> Bounded:
    undefined = (b.value < 0) | (b.value >= 8 * a.value.itemsize)
    return _erratic(function, a, b).anything_where(undefined)


def _not(x: Bounded) -> Bounded:
    return at_corners(np.invert, x)


def _equal(a: Bounded, b: Bounded) -> Bounded:
    if a is b:
        return _compared(np.equal, a, b)
    overlap = (a.lo <= b.hi) & (b.lo <= a.hi) & (a.uncertain | b.uncertain)
    return Bounded.exactly(a.value == b.value, "bool").anything_where(overlap)


def _logical(function: Any, *operands: Bounded) -> Bounded:
    return at_corners(function, *(cast(x, "bool") for x in operands))


def _classify(function: Any, x: Bounded) -> Bounded:
    return at_corners(function, x, dtype="bool")


def _whole(function: Any, x: Bounded) -> Bounded:
    return at_corners(function, x) if is_float(x.dtype) else x


def _sign(x: Bounded) -> Bounded:
    return at_corners(np.sign, x).either_zero().anything_where(x.value != x.value)


def _multiply_add(a: Bounded, b: Bounded, c: Bounded) -> Bounded:
    """The product may or may not be rounded."""
    product = multiply(a, b)
    return add(product.widened(relative=epsilon(a.dtype)) if is_float(a.dtype) else product, c)


OPERATORS: dict[str, Callable[..., Bounded]] = {
    "add": add,
    "subtract": subtract,
    "multiply": multiply,
    "divide": divide,
    "square": square,
    "maximum": maximum,
    "minimum": minimum,
    "mod": partial(_remainder, np.trunc, np.fmod),
    "floor_mod": partial(_remainder, np.floor, np.mod),
    # TVM negates by multiplying with -1 or subtracting from 0, which differ at zero.
    "negative": lambda x: _monotonic(np.negative, x).either_zero(),
    "abs": lambda x: with_extreme(_monotonic(np.abs, x), x, 0, 0),
    "sign": _sign,
    "floor": partial(_whole, np.floor),
    "ceil": partial(_whole, np.ceil),
    "trunc": partial(_whole, np.trunc),
    "round": partial(_whole, np.rint),
    "nn.relu": lambda x: maximum(x, Bounded.exactly(0, x.dtype)),
    "equal": _equal,
    "not_equal": lambda a, b: _not(_equal(a, b)),
    "less": partial(_compared, np.less),
    "less_equal": partial(_compared, np.less_equal),
    "greater": partial(_compared, np.greater),
    "greater_equal": partial(_compared, np.greater_equal),
    "isnan": partial(_classify, np.isnan),
    "isinf": partial(_classify, np.isinf),
    "isfinite": partial(_classify, np.isfinite),
    "logical_and": partial(_logical, np.logical_and),
    "logical_or": partial(_logical, np.logical_or),
    "logical_xor": partial(_logical, np.logical_xor),
    "logical_not": partial(_logical, np.logical_not),
    "bitwise_and": partial(_erratic, np.bitwise_and),
    "bitwise_or": partial(_erratic, np.bitwise_or),
    "bitwise_xor": partial(_erratic, np.bitwise_xor),
    "bitwise_not": _not,
    "left_shift": partial(_shift, np.left_shift),
    "right_shift": partial(_shift, np.right_shift),
    "ewise_fma": _multiply_add,
    "outer": lambda a, b: multiply(a.map(lambda v: v[:, None]), b),
}


def _register(name: str, operator: Callable[..., Bounded]) -> None:
    @pointwise(name)
    def compute(site: Site, *operands: Any) -> Bounded:
        return cast(operator(*as_tensors(*operands)), site.dtype)


for _name, _operator in OPERATORS.items():
    _register(_name, _operator)


@pointwise("astype", "wrap_param")
def _astype(site: Site, x: Bounded) -> Bounded:
    return cast(x, site.dtype)


def _by_channel(site: Site, x: Bounded, *parameters: Bounded) -> list[Bounded]:
    """`x` and its parameters, as floats that broadcast against each other."""
    shape = np.ones(x.value.ndim, int)
    shape[int(site.attrs.axis) :][:1] = -1
    shaped = (parameter.map(lambda v: v.reshape(shape)) for parameter in parameters)
    return [cast(operand, "float32") for operand in (x, *shaped)]


@pointwise("quantize")
def _quantize(site: Site, *operands: Bounded) -> Bounded:
    x, scale, zero = _by_channel(site, *operands)
    scaled = divide(x, scale)
    if not is_float(site.dtype):
        return cast(add(at_corners(np.rint, scaled), zero), site.dtype)
    largest = float(float_info(site.dtype).max)
    shifted = add(scaled, zero).rounded()
    return cast(shifted.map(lambda v: v.clip(-largest, largest)), site.dtype)


@pointwise("dequantize")
def _dequantize(site: Site, *operands: Bounded) -> Bounded:
    x, scale, zero = _by_channel(site, *operands)
    return cast(multiply(subtract(x, zero).rounded(), scale).rounded(), site.dtype)


@pointwise("clip")
def _clip(site: Site, x: Bounded, least: Any, greatest: Any) -> Bounded:
    def bound(number: Any) -> Bounded:
        if is_float(x.dtype):
            return scalar(number, x.dtype)
        low, high = map(int, limits(x.dtype))
        return Bounded.exactly(min(max(number, low), high), x.dtype)

    return maximum(minimum(x, bound(greatest)), bound(least))


@rule(Kind.MOVE, "where")
def where(site: Site, condition: Bounded, a: Bounded, b: Bounded) -> Bounded:
    condition = cast(condition, "bool")
    chosen = rearrange(lambda x, y: np.where(condition.value, x, y), a, b)
    either = condition.uncertain
    if not either.any():
        return chosen
    lo = np.where(either, np.minimum(a.lo, b.lo), chosen.lo)
    hi = np.where(either, np.maximum(a.hi, b.hi), chosen.hi)
    return between(chosen.value, lo, hi, a.dtype).anything_where(either & (lo != lo))
