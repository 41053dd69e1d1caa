"""Gathers and scatters: ops that move elements to places that a tensor names."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .bounds import Array, Bounded, anywhere, between, epsilon, float_info, is_float, rearrange
from .movement import axis_of, move
from .registry import Kind, Site, rule


def in_range(index: Array, extent: int, mode: str = "fast") -> Array:
    """Where an op leaves it undefined, a negative index wraps once and the rest are clamped."""
    if index.dtype == np.uint64:
        index = index % max(extent, 1) if mode == "wrap" else np.minimum(index, extent)
    index = index.astype("int64")
    if extent == 0 and index.size:
        raise ValueError("it indexes an axis of extent 0")
    if mode == "wrap":
        return index % max(extent, 1)
    if mode == "fast":
        index = np.where(index < 0, index + extent, index)
    return np.clip(index, 0, max(extent - 1, 0))


def _gather(x: Bounded, select: Callable[[Array], Array], unsure: Array) -> Bounded:
    """`select` of `x`. Where the index is `unsure`, any element of `x` is a right answer."""
    result = x.map(select)
    if not unsure.any():
        return result
    lo, hi = np.where(unsure, x.lo.min(), result.lo), np.where(unsure, x.hi.max(), result.hi)
    return between(result.value, lo, hi, x.dtype).anything_where(unsure & (lo != lo))


def _trailing(mask: Array, count: int) -> Array:
    return np.reshape(mask, np.shape(mask) + (1,) * count)


@move("take")
def _take(site: Site, x: Bounded, indices: Bounded | int) -> Bounded:
    ids = indices if isinstance(indices, Bounded) else Bounded.exactly(indices, "int64")
    axis, mode = axis_of(site.attrs.axis), str(site.attrs.mode)
    if axis is None:
        x, axis = x.map(np.ravel), 0
    extent, inner = x.shape[axis], x.value.ndim - 1 - axis % x.value.ndim
    index = in_range(ids.value, extent, mode)
    outside = _trailing((ids.value < 0) | (ids.value >= extent), inner)
    unsure = _trailing(ids.uncertain, inner)
    if mode != "nan":
        return _gather(x, lambda v: np.take(v, index, axis), unsure)
    if not is_float(x.dtype):
        return x.map(lambda v: np.take(v, index, axis)).anything_where(outside | unsure)
    result = x.map(lambda v: np.where(outside, np.nan, np.take(v, index, axis)))
    return result.anything_where(unsure)


def _along_axis(x: Bounded, indices: Bounded, axis: int) -> tuple[Array, ...]:
    places = list(np.indices(indices.shape, sparse=True))
    places[axis] = in_range(indices.value, x.shape[axis])
    return tuple(places)


def _leading(shape: Sequence[int], indices: Sequence[Array]) -> tuple[Array, ...]:
    return tuple(in_range(index, extent) for index, extent in zip(indices, shape, strict=False))


@move("gather_elements")
def _gather_elements(site: Site, x: Bounded, indices: Bounded) -> Bounded:
    places = _along_axis(x, indices, int(site.attrs.axis))
    return _gather(x, lambda v: v[places], indices.uncertain)


@move("gather_nd")
def _gather_nd(site: Site, x: Bounded, indices: Bounded) -> Bounded:
    batch = int(site.attrs.batch_dims)
    places = np.indices(indices.shape[:-1], sparse=True)[:batch]
    places += _leading(x.shape[batch:], list(np.moveaxis(indices.value, -1, 0)))
    unsure = _trailing(np.asarray(indices.uncertain.any(-1)), x.value.ndim - len(places))
    return _gather(x, lambda v: v[places], unsure)


@move("index_tensor")
def _index_tensor(site: Site, x: Bounded, indices: Sequence[Bounded]) -> Bounded:
    places = _leading(x.shape, [index.value for index in indices])
    unsure = anywhere(*(index.uncertain for index in indices))
    return _gather(x, lambda v: v[places], _trailing(unsure, x.value.ndim - len(places)))


def _scatter(x: Bounded, places: tuple[Array, ...], updates: Bounded, reduction: str) -> Bounded:
    def combined(combine: Any, data: Array, values: Array) -> Array:
        result = np.array(data)
        combine.at(result, places, values)
        return result

    def assigned(data: Array, values: Array) -> Array:
        result = np.array(data)
        result[places] = values
        return result

    hits = combined(np.add, np.zeros(x.shape, "int64"), np.asarray(1))
    if reduction == "update":
        last = rearrange(assigned, x, updates)
        if hits.max(initial=0) <= 1:
            return last
        # Of several writes to one place, any may be the last.
        lo, hi = (
            combined(np.minimum, last.lo, updates.lo),
            combined(np.maximum, last.hi, updates.hi),
        )
        return between(last.value, lo, hi, x.dtype).anything_where((hits > 1) & (lo != lo))
    if reduction in ("max", "min"):
        extreme = np.maximum if reduction == "max" else np.minimum
        result = rearrange(lambda d, u: combined(extreme, d, u), x, updates).either_zero()
        # Atomic extremes do not define what a NaN does.
        nan = combined(np.logical_or, x.unbounded, updates.unbounded)
        return result.anything_where(nan | ((hits > 0) & (result.value != result.value)))
    combine = np.multiply if reduction == "mul" else np.add
    if not is_float(x.dtype):
        if reduction == "mean":
            wide = "uint64" if x.dtype == "uint64" else "int64"
            sums = combined(np.add, x.value.astype(wide), updates.value.astype(wide))
            result = Bounded.exactly(sums // (hits + 1).astype(wide), x.dtype)
        else:
            result = Bounded.exactly(combined(combine, x.value, updates.value), x.dtype)
        return result.anything_where(combined(np.logical_or, x.uncertain, updates.uncertain))
    # Updates land one at a time in memory, so each is rounded to the dtype.
    size = combined(combine, x.magnitude, updates.magnitude)
    rounding = size * np.expm1(hits * epsilon(x.dtype))
    if reduction == "mul":
        result = Bounded.exactly(combined(combine, x.value, updates.value), x.dtype)
        # Some order of three or more factors may leave the accumulator's range on the way.
        info, operands = float_info("float64" if x.dtype == "float64" else "float32"), (x, updates)
        peak = combined(combine, *(np.maximum(v.magnitude, 1) for v in operands)) * (hits > 1)
        trough = combined(combine, *(np.minimum(np.abs(v.value), 1) for v in operands))
        is_infinite = np.isinf(result.value) & (hits > 1)
        strays = (peak > float(info.max)) | (is_infinite & (trough < float(info.tiny)))
        lost = np.where(trough < float(info.tiny), peak * float(info.tiny), 0) * (result.value != 0)
        result = result.widened(rounding + lost + np.abs(size - np.abs(result.value)))
        unbounded = combined(np.logical_or, x.unbounded, updates.unbounded)
        return result.anything_where(strays | unbounded)
    result = rearrange(lambda d, u: combined(np.add, d, u), x, updates).widened(rounding)
    return result.map(lambda v: v / (hits + 1)) if reduction == "mean" else result


@rule(Kind.POINTWISE, "scatter_elements")
def _scatter_elements(site: Site, x: Bounded, indices: Bounded, updates: Bounded) -> Bounded:
    places = _along_axis(x, indices, int(site.attrs.axis))
    used = updates.map(lambda v: v[tuple(slice(extent) for extent in indices.shape)])
    result = _scatter(x, places, used, str(site.attrs.reduction))
    return result.anything_where(indices.uncertain.any())


@rule(Kind.POINTWISE, "scatter_nd")
def _scatter_nd(site: Site, x: Bounded, indices: Bounded, updates: Bounded) -> Bounded:
    places = _leading(x.shape, list(np.moveaxis(indices.value, -1, 0)))
    result = _scatter(x, places, updates, str(site.attrs.reduction))
    return result.anything_where(indices.uncertain.any())


@rule(Kind.POINTWISE, "index_put")
def _index_put(site: Site, x: Bounded, indices: Any, updates: Bounded) -> Bounded:
    indices = [indices] if isinstance(indices, Bounded) else indices
    places = _leading(x.shape, [index.value for index in indices])
    result = _scatter(x, places, updates, "add" if site.attrs.accumulate else "update")
    return result.anything_where(any(index.uncertain.any() for index in indices))


@rule(Kind.POINTWISE, "grad.take_backward")
def _take_backward(site: Site, gradient: Bounded, x: Bounded, indices: Bounded) -> Bounded:
    axis = axis_of(site.attrs.axis)
    places = in_range(indices.value, x.value.size if axis is None else x.shape[axis])
    sources = np.arange(x.value.size).reshape(x.shape).take(places, axis)
    zeros = Bounded.exactly(np.zeros(x.value.size), x.dtype)
    result = _scatter(zeros, (sources,), gradient, "add")
    return result.map(lambda v: v.reshape(x.shape)).anything_where(indices.uncertain.any())
