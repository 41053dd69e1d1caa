"""Sums, products and matrix products."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from . import functions
from .arithmetic import cast, divide, square, subtract
from .blas import on_one_thread
from .bounds import (
    FLOAT32_MAX,
    FLOAT32_TINY,
    Array,
    Bounded,
    epsilon,
    float_info,
    is_float,
    wide_epsilon,
)
from .movement import axes_of, axis_of
from .registry import Kind, Site, rule

accumulate = partial(rule, Kind.ACCUMULATE)
Axes = tuple[int, ...] | None
Reduction = Callable[[Bounded, Axes, bool], Bounded]

# A kernel is expected to split a sum before one accumulator takes more terms than this.
LONGEST_CHAIN = 8192
# Hopper's tensor cores keep 13 bits of a sum of fp8 products, over up to 128 of them. This is the
# error that leaves, relative to the sum of the products' magnitudes.
FP8_SUM_ERROR = 2.0**-10
# Operands of up to this many elements take one thread a few milliseconds at most.
_LARGEST_UNSHARED = 2**18


def _with_rounding(total: Bounded, size: Array, terms: Any, eps: float) -> Bounded:
    """Widens a sum of `terms` terms, whose magnitudes add up to `size`, for any order of adding.

    Each addition errs by half a unit of its partial sum. Those drift towards the total, and wander
    by about size / sqrt(terms) on the way. The textbook bound, terms * size, would hide a half
    precision accumulator in a long sum.
    """
    drift = np.minimum(terms, LONGEST_CHAIN) / 2 * total.magnitude
    error = np.minimum(drift + 2 * np.sqrt(terms) * size, terms * size) + 2 * size
    if total.dtype == "float64":
        return total.widened(error * eps / 2)
    flushed = np.where(size > 0, terms * FLOAT32_TINY, 0.0)
    return total.widened(error * eps / 2 + flushed).anything_where(size > FLOAT32_MAX)


def count(x: Bounded, axes: Axes) -> int:
    return x.value.size if axes is None else math.prod(x.shape[a] for a in axes)


def add_up(fold: Callable[[Array], Any], x: Bounded, terms: Any, eps: float = 0.0) -> Bounded:
    if is_float(x.dtype):
        return _with_rounding(x.map(fold), fold(x.magnitude), terms, eps or wide_epsilon(x.dtype))
    total = x.map(lambda v: np.asarray(fold(v)).astype(x.dtype))
    if x.is_exact or x.dtype == "bool":
        return total
    wraps = fold(cast(x, "float64").magnitude) > np.iinfo(x.dtype).max
    return total.anything_where(wraps & (fold(x.uncertain) > 0))


def total(x: Bounded, axes: Axes, keepdims: bool = True) -> Bounded:
    return add_up(lambda v: np.sum(v, axes, keepdims=keepdims), x, count(x, axes))


def step(x: Bounded) -> Bounded:
    """A step inside an op, which may or may not be rounded to the op's dtype."""
    if not is_float(x.dtype):
        return x
    return x.widened(functions.underflow(x.dtype), max(epsilon(x.dtype), wide_epsilon(x.dtype)) / 2)


def mean_of(x: Bounded, axes: Axes, keepdims: bool = True) -> Bounded:
    return divide(total(x, axes, keepdims), Bounded.exactly(count(x, axes), x.dtype))


def not_negative(x: Bounded) -> Bounded:
    return replace(x, lo=np.where(x.unbounded, x.lo, np.maximum(x.lo, 0)))


def less_itself(x: Bounded) -> Bounded:
    """A lone element is its own mean and its own maximum, however uncertain it is."""
    may_overflow = x.uncertain & (np.isinf(x.lo) | np.isinf(x.hi))
    return Bounded.exactly(x.value - x.value, x.dtype).anything_where(may_overflow)


def variance_of(x: Bounded, axes: Axes, keepdims: bool = True) -> Bounded:
    if is_float(x.dtype) and count(x, axes) == 1:
        return less_itself(x).map(lambda v: np.sum(v, axes, keepdims=keepdims))
    deviation = step(subtract(x, step(step(mean_of(x, axes)))))
    variance = step(mean_of(step(square(deviation)), axes, keepdims))
    return not_negative(variance) if is_float(x.dtype) else variance


def _multiply_up(fold: Callable[[Array], Any], x: Bounded, terms: Any, eps: float) -> Bounded:
    product = Bounded.exactly(fold(x.value), x.dtype)
    if not is_float(x.dtype):
        return product.anything_where(fold(~x.uncertain) == 0)
    # A factor that may only shrink moves the product no further than if it grew by as much.
    reach = np.abs(x.value) + x.radius
    size = fold(np.where(np.isfinite(reach), reach, x.magnitude))
    error = np.abs(size - np.abs(product.value)) + size * np.expm1(terms * eps)
    # Some order of the factors may leave the accumulator's range on the way.
    peak = fold(np.maximum(x.magnitude, 1))
    scan = eps > wide_epsilon(x.dtype)
    error = error + peak * (terms * functions.underflow(x.dtype) if scan else FLOAT32_TINY)
    unsure = ~np.isfinite(product.value) & (fold(~x.uncertain) == 0)
    # Or it may reach zero before it meets an infinity.
    trough = fold(np.minimum(np.abs(x.value), 1))
    least = float(float_info(x.dtype).tiny) if scan else FLOAT32_TINY
    unsure |= (fold(np.isfinite(x.value)) == 0) & (trough < least) & (fold(x.value == x.value) > 0)
    return product.widened(error).anything_where(
        (peak > FLOAT32_MAX) | unsure | (fold(~x.unbounded) == 0)
    )


def _product(x: Bounded, axes: Axes, keepdims: bool) -> Bounded:
    eps = wide_epsilon(x.dtype)
    return _multiply_up(lambda v: np.prod(v, axes, keepdims=keepdims), x, count(x, axes), eps)


def _standard_deviation(x: Bounded, axes: Axes, keepdims: bool) -> Bounded:
    return step(functions.sqrt(variance_of(x, axes, keepdims)))


def _in_64_bits(moment: Reduction) -> Reduction:
    def compute(x: Bounded, axes: Axes, keepdims: bool) -> Bounded:
        if is_float(x.dtype) or x.dtype == "uint64":
            return moment(x, axes, keepdims)
        return cast(moment(cast(x, "int64"), axes, keepdims), x.dtype)

    return compute


def _register(name: str, reduce: Reduction) -> None:
    @accumulate(name)
    def compute(site: Site, x: Bounded) -> Bounded:
        return reduce(x, axes_of(site.attrs.axis), bool(site.attrs.keepdims))


_register("sum", total)
_register("prod", _product)
_register("mean", _in_64_bits(lambda *operands: step(mean_of(*operands))))
_register("variance", _in_64_bits(variance_of))
_register("std", _standard_deviation)


@accumulate("collapse_sum_to", "collapse_sum_like")
def _collapse_sum(site: Site, x: Bounded, like: Any) -> Bounded:
    shape = like.shape if isinstance(like, Bounded) else like
    padded = (1,) * (x.value.ndim - len(shape)) + tuple(shape)
    axes = tuple(a for a, extent in enumerate(padded) if extent == 1)
    return total(x, axes).map(lambda v: v.reshape(shape))


def _scan(site: Site, x: Bounded, combine: Any, fold_up: Callable[..., Bounded]) -> Bounded:
    x, axis = cast(x, site.dtype).rounded(), axis_of(site.attrs.axis)
    if axis is None:
        x, axis = x.map(np.ravel), 0

    def fold(v: Array) -> Array:
        if site.attrs.exclusive and v.size:
            v = np.roll(v, 1, axis)
            np.moveaxis(v, axis, 0)[0] = combine.identity
        return combine.accumulate(v, axis)

    terms = np.cumsum(np.ones(x.shape), axis)
    return fold_up(fold, x, terms, wide_epsilon(x.dtype) if is_float(x.dtype) else 0.0)


@accumulate("cumsum")
def _cumsum(site: Site, x: Bounded) -> Bounded:
    return _scan(site, x, np.add, add_up)


@accumulate("cumprod")
def _cumprod(site: Site, x: Bounded) -> Bounded:
    return _scan(site, x, np.multiply, _multiply_up)


def sum_of_products(
    contract: Callable[[Array, Array], Any], a: Bounded, b: Bounded, terms: int
) -> Bounded:
    """A sum of `terms` products of an element of `a` and one of `b`."""
    is_small = max(a.value.size, b.value.size) <= _LARGEST_UNSHARED
    with on_one_thread() if is_small else nullcontext():
        return _sum_of_products(contract, a, b, terms)


def _sum_of_products(
    contract: Callable[[Array, Array], Any], a: Bounded, b: Bounded, terms: int
) -> Bounded:
    result = Bounded.exactly(contract(a.value, b.value), a.dtype)
    exact = a.is_exact and b.is_exact
    if not is_float(a.dtype):
        if exact:
            return result
        ones_a, ones_b = np.ones(a.shape), np.ones(b.shape)
        unsure = contract(a.uncertain * ones_a, ones_b) + contract(ones_a, b.uncertain * ones_b)
        return result.anything_where(unsure > 0)
    size_a, size_b = map(_size_as_factor, (a, b))
    if not exact:
        radius = 0.0 if a.is_exact else contract(a.radius, size_b)
        radius = radius + (0.0 if b.is_exact else contract(size_a, b.radius))
        unsure = ~np.isfinite(radius) | (np.isinf(result.value) & (radius > 0))
        if (is_nan := np.isnan(result.value)).any():
            unsure |= is_nan & _may_not_be_nan(contract, a, b)
        result = result.widened(radius).anything_where(unsure)
    return _with_rounding(result, contract(size_a, size_b), terms, wide_epsilon(a.dtype))


def _size_as_factor(x: Bounded) -> Array:
    """An infinite element counts as 1, so that doubt about its partner shows in the radius."""
    is_infinite = np.isinf(x.value)
    return np.where(is_infinite, 1.0, x.magnitude) if is_infinite.any() else x.magnitude


def _may_not_be_nan(contract: Callable[[Array, Array], Any], a: Bounded, b: Bounded) -> Array:
    """Where an infinity meets a factor that may or may not be zero, and no NaN is met."""

    def meet(x: Array, y: Array) -> Array:
        return np.asarray(contract(x.astype("float64"), y.astype("float64")) > 0)

    doubt_a, doubt_b = (x.uncertain & (x.lo <= 0) & (x.hi >= 0) for x in (a, b))
    is_open = meet(doubt_a, np.isinf(b.value)) | meet(np.isinf(a.value), doubt_b)
    if not is_open.any():
        return is_open
    return is_open & ~np.isnan(contract(*(np.where(np.isnan(x.lo), np.nan, 0.0) for x in (a, b))))


def product_at(
    site: Site, contract: Callable[[Array, Array], Any], a: Bounded, b: Bounded
) -> Bounded:
    result = sum_of_products(contract, a, b, a.shape[-1])
    if not site.has_fp8_operands or not is_float(a.dtype):
        return result
    return result.widened(FP8_SUM_ERROR * contract(a.magnitude, b.magnitude))


def _as_factor(x: Bounded, dtype: str) -> Bounded:
    """Widening a weight changes nothing, and rounding it would take longer than the product."""
    if x.dtype in ("float16", "bfloat16") and dtype == "float32":
        return replace(x, dtype=dtype)
    return x if x.dtype == dtype else cast(x, dtype).rounded()


@accumulate("matmul")
def _matmul(site: Site, a: Bounded, b: Bounded) -> Bounded:
    return product_at(site, np.matmul, _as_factor(a, site.dtype), _as_factor(b, site.dtype))
