"""Tensors that carry, beside each value, the range in which a right program may put it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

Array = np.ndarray
Error = Array | float

FLOAT32_TINY = 2.0**-126
FLOAT32_MAX = float(np.finfo("float32").max)


def is_float(dtype: str) -> bool:
    return "float" in dtype


@functools.cache
def float_info(dtype: str) -> Any:
    return ml_dtypes.finfo(np.dtype(dtype))


def epsilon(dtype: str) -> float:
    """The largest size of one unit in the last place, relative to the value."""
    return float(float_info(dtype).eps)


def wide_epsilon(dtype: str) -> float:
    """`epsilon` of the type in which a kernel computes and accumulates `dtype`."""
    # The reference is float64 too, so there it needs room for its own error.
    return 2 * epsilon(dtype) if dtype == "float64" else epsilon("float32")


def ulp(x: Array, dtype: str) -> Array:
    """The spacing of `dtype` at `x`."""
    info = float_info(dtype)
    _, exponent = np.frexp(np.maximum(np.abs(x), float(info.tiny)))
    return np.ldexp(1.0, exponent - 1 - info.nmant)


def round_to(x: Array, dtype: str) -> Array:
    """Rounds float64 to the nearest value of `dtype`, once. 8-bit floats saturate."""
    if dtype in ("float64", "float32"):
        return np.asarray(x).astype(dtype, copy=False).astype("float64", copy=False)
    info, spacing = float_info(dtype), ulp(x, dtype)
    nearest, largest = np.rint(x / spacing) * spacing, float(info.max)
    if info.bits <= 8:
        return np.clip(nearest, -largest, largest)
    return np.where(np.abs(nearest) > largest, np.copysign(np.inf, nearest), nearest)


def limits(dtype: str) -> tuple[Any, Any]:
    if is_float(dtype):
        return -np.inf, np.inf
    if dtype == "bool":
        return np.False_, np.True_
    info = np.iinfo(dtype)
    return info.dtype.type(info.min), info.dtype.type(info.max)


@dataclass(frozen=True, eq=False)
class Bounded:
    """A tensor's reference `value`, and the least and greatest right answer for each element.

    Floats are held as float64. NaN bounds mean that the element must be NaN, and [-inf, inf] that
    it may be anything, NaN included. -0.0 counts as less than 0.0.
    """

    value: Array
    lo: Array
    hi: Array
    dtype: str
    # What other right programs might have computed; see sampling.py.
    samples: Sequence[Array] = ()
    # Elements to which the op that made it gives no value, so that no fault can hide in them.
    unspecified: Array | None = None

    @staticmethod
    def exactly(value: Any, dtype: str) -> Bounded:
        array = np.asarray(value).astype("float64" if is_float(dtype) else dtype, copy=False)
        return Bounded(array, array, array, dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    @property
    def is_exact(self) -> bool:
        return self.lo is self.hi

    @property
    def uncertain(self) -> Array:
        return self.lo < self.hi

    @property
    def unbounded(self) -> Array:
        if self.is_exact or not is_float(self.dtype):
            return np.broadcast_to(False, self.shape)
        return (self.lo == -np.inf) & (self.hi == np.inf)

    @property
    def radius(self) -> Array:
        """How far from `value` a right answer may be."""
        value = self.value.astype("float64", copy=False)
        reach = np.maximum(self.hi - value, value - self.lo)
        return np.where(self.uncertain, np.where(np.isnan(reach), np.inf, reach), 0.0)

    @property
    def magnitude(self) -> Array:
        """The greatest finite size that an element may have."""
        size = np.abs(self.lo) if self.is_exact else np.maximum(np.abs(self.lo), np.abs(self.hi))
        is_finite = size.dtype == "float64" and np.isfinite(np.max(size, initial=0))
        return np.asarray(size) if is_finite else np.where(np.isfinite(size), size, 0.0)

    def numpy(self) -> Array:
        return self.value.astype(self.dtype)

    def map(self, move: Callable[[Array], Any]) -> Bounded:
        return rearrange(move, self)

    def widened(self, absolute: Error = 0.0, relative: Error = 0.0) -> Bounded:
        def moved(bound: Array, direction: int) -> Array:
            shifted = bound + direction * (absolute + relative * np.abs(bound))
            return np.where(np.isfinite(bound), shifted, bound)

        return between(self.value, moved(self.lo, -1), moved(self.hi, 1), self.dtype)

    def including(self, other: Error) -> Bounded:
        lo, hi = np.minimum(self.lo, other), np.maximum(self.hi, other)
        return between(self.value, lo, hi, self.dtype)

    def anything_where(self, mask: Any) -> Bounded:
        if not np.any(mask):
            return self
        least, greatest = limits(self.dtype)
        lo, hi = np.where(mask, least, self.lo), np.where(mask, greatest, self.hi)
        return Bounded(self.value, lo, hi, self.dtype)

    def either_zero(self) -> Bounded:
        """Allows both signs of zero, for ops such as `maximum` that do not define which."""
        if not is_float(self.dtype) or not np.any(self.value == 0):
            return self
        return between(self.value, self.lo, self.hi, self.dtype)

    def flushable(self) -> Bounded:
        """Allows zero for a subnormal of float32's range, which TVM's CUDA flags flush."""
        if self.dtype not in ("float32", "bfloat16"):
            return self
        down = (self.lo > 0) & (self.lo < FLOAT32_TINY)
        up = (self.hi < 0) & (self.hi > -FLOAT32_TINY)
        if not (down.any() or up.any()):
            return self
        lo, hi = np.where(down, 0.0, self.lo), np.where(up, -0.0, self.hi)
        return Bounded(self.value, lo, hi, self.dtype)

    def rounded(self) -> Bounded:
        """Rounding is monotonic, so bounds that lie between two values collapse to one."""
        if not is_float(self.dtype):
            return self.simplified()
        result = self.flushable().map(lambda x: round_to(x, self.dtype))
        if self.dtype == "float8_e5m2":
            # An infinity that is only passed along need not go through a cast, which saturates.
            for bound in filter(lambda bound: np.isinf(bound).any(), (self.lo, self.hi)):
                result = result.including(np.where(np.isinf(bound), bound, result.value))
        result = result.anything_where(self.unbounded).simplified()
        return result if self.unspecified is None else replace(result, unspecified=self.unspecified)

    def simplified(self) -> Bounded:
        """Notices that the bounds have met, which makes later ops cheaper."""
        if self.is_exact or self.uncertain.any():
            return self
        if is_float(self.dtype) and (np.signbit(self.lo) != np.signbit(self.hi)).any():
            return self
        return replace(self, lo=self.value, hi=self.value)


def between(value: Array, lo: Array, hi: Array, dtype: str) -> Bounded:
    """Computed bounds, made consistent: an element that may or may not be NaN is unbounded."""
    value, lo, hi = np.broadcast_arrays(value, lo, hi)
    if not is_float(dtype):
        return Bounded(value, lo, hi, dtype)
    result = Bounded(value, np.where(lo == 0, -0.0, lo), np.asarray(hi + 0.0), dtype)
    nan = np.isnan(value)
    return result.anything_where((np.isnan(lo) != nan) | (np.isnan(hi) != nan))


def rearrange(move: Callable[..., Any], *operands: Bounded) -> Bounded:
    """Applies a function that only moves elements, or is increasing in every one of them."""
    value = np.asarray(move(*(x.value for x in operands)))
    if all(x.is_exact for x in operands):
        return Bounded(value, value, value, operands[0].dtype)
    lo, hi = move(*(x.lo for x in operands)), move(*(x.hi for x in operands))
    return Bounded(value, np.asarray(lo), np.asarray(hi), operands[0].dtype)


def anywhere(*masks: Array) -> Array:
    return functools.reduce(np.logical_or, masks)


def at_corners(function: Callable[..., Any], *operands: Bounded, dtype: str = "") -> Bounded:
    """Applies an elementwise function whose extremes lie at the ends of its operands' ranges."""
    dtype = dtype or operands[0].dtype
    center = Bounded.exactly(function(*(x.value for x in operands)), dtype)
    if all(x.is_exact for x in operands):
        return center
    lo = hi = center.value
    nan = np.True_
    for corner in itertools.product(*([x.lo] if x.is_exact else [x.lo, x.hi] for x in operands)):
        result = np.asarray(function(*corner)).astype(lo.dtype, copy=False)
        lo, hi, nan = np.minimum(lo, result), np.maximum(hi, result), nan & (result != result)
    maybe_nan = anywhere((lo != lo) & ~nan, *(x.unbounded for x in operands))
    return between(center.value, lo, hi, dtype).anything_where(maybe_nan)


def with_extreme(result: Bounded, x: Bounded, position: float, extreme: float) -> Bounded:
    """Takes in a turning point of the function that gave `result`, where `x` may lie on it."""
    if x.is_exact:
        return result
    inside = (x.lo < position) & (position < x.hi) & ~result.unbounded
    taken = result.including(np.where(inside, extreme, result.value).astype(result.value.dtype))
    return taken.anything_where(result.unbounded)
