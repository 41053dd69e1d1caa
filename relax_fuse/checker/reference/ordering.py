"""Extremes, their places, sorts and draws. Where two elements may tie, either may come first."""

import functools
import math
from typing import Any

import numpy as np

from .arithmetic import cast, pointwise
from .bounds import Array, Bounded, is_float, limits, wide_epsilon
from .indexing import in_range
from .movement import axes_of, axis_of
from .reductions import add_up
from .registry import Site

#: TVM's own kernel also takes a sum that falls this far short of the level.
_DRAW_SHORTFALL = 1e-6


def _extreme(site: Site, x: Bounded, pick: Any, initial: Any) -> Bounded:
    axes, keepdims = axes_of(site.attrs.axis), bool(site.attrs.keepdims)
    result = x.map(lambda v: pick(v, axes, keepdims=keepdims, initial=initial))
    return result.either_zero().anything_where(x.unbounded.any(axes, keepdims=keepdims))


@pointwise("max")
def _max(site: Site, x: Bounded) -> Bounded:
    return _extreme(site, x, np.max, limits(x.dtype)[0])


@pointwise("min")
def _min(site: Site, x: Bounded) -> Bounded:
    return _extreme(site, x, np.min, limits(x.dtype)[1])


def _reversed(x: Bounded) -> Bounded:
    """`x` under a map that turns its order round."""
    flip = np.negative if is_float(x.dtype) else np.invert
    flipped = x.map(flip)
    return Bounded(flipped.value, flipped.hi, flipped.lo, x.dtype)


@pointwise("argmax")
def _argmax(site: Site, x: Bounded) -> Bounded:
    axis, keepdims = axis_of(site.attrs.axis), bool(site.attrs.keepdims)
    best = np.asarray(np.argmax(x.value, axis, keepdims=keepdims))
    if x.is_exact:
        return Bounded.exactly(best, site.dtype)
    # The first greatest element wins, so the one whose lower bound is greatest beats later ties.
    position = np.cumsum(np.ones(x.shape, "int64"), axis).reshape(x.shape) - 1
    floor, holder = x.lo.max(axis, keepdims=True), np.argmax(x.lo, axis, keepdims=True)
    may_win = (x.hi > floor) | ((x.hi == floor) & (position < holder)) | (position == holder)
    may_win |= x.unbounded
    first = np.where(may_win, position, x.value.size).min(axis, keepdims=keepdims)
    last = np.where(may_win, position, 0).max(axis, keepdims=keepdims)
    return cast(Bounded(best, np.asarray(first), np.asarray(last), "int64"), site.dtype)


@pointwise("argmin")
def _argmin(site: Site, x: Bounded) -> Bounded:
    return _argmax(site, _reversed(x))


def _keys(x: Bounded) -> Bounded:
    """Numbers in the order of `x`, in which NaN comes after infinity."""
    if not is_float(x.dtype):
        return x
    return x.map(lambda v: np.nan_to_num(v, nan=np.inf)).anything_where(x.unbounded)


def _sort(x: Bounded, axis: int, descending: bool) -> tuple[Bounded, Bounded]:
    """The sorted values, and where each came from."""
    x = x.map(lambda v: np.moveaxis(v, axis, -1))
    keys = _reversed(_keys(x)) if descending else _keys(x)
    order = np.argsort(keys.value, -1, kind="stable")
    ranked = keys.map(lambda v: np.take_along_axis(v, order, -1))
    # A run starts where everything before it is certainly smaller than everything after.
    before = np.maximum.accumulate(ranked.hi, -1)
    after = np.minimum.accumulate(ranked.lo[..., ::-1], -1)[..., ::-1]
    starts = np.ones(x.shape, bool)
    starts[..., 1:] = before[..., :-1] < after[..., 1:]

    def over_run(combine: np.ufunc) -> Array:
        runs = combine.reduceat(order.ravel(), np.flatnonzero(starts))
        return runs[np.cumsum(starts) - 1].reshape(x.shape)

    values = x.map(lambda v: np.sort(v, -1)[..., :: -1 if descending else 1])
    values = values.either_zero().anything_where(x.unbounded.any(-1, keepdims=True))
    sources = Bounded(order, over_run(np.minimum), over_run(np.maximum), "int64")
    return values.map(lambda v: np.moveaxis(v, -1, axis)), sources.map(
        lambda v: np.moveaxis(v, -1, axis)
    )


@pointwise("sort")
def _sort_values(site: Site, x: Bounded) -> Bounded:
    return _sort(x, int(site.attrs.axis), bool(site.attrs.descending))[0]


@pointwise("argsort")
def _argsort(site: Site, x: Bounded) -> Bounded:
    return cast(_sort(x, int(site.attrs.axis), bool(site.attrs.descending))[1], site.dtype)


@pointwise("topk")
def _topk(site: Site, x: Bounded) -> Any:
    axis, k = int(site.attrs.axis), int(site.attrs.k)
    kept = np.arange(x.shape[axis])[: k if k > 0 else None]
    values, sources = (
        part.map(lambda v: np.take(v, kept, axis))
        for part in _sort(x, axis, bool(site.attrs.largest))
    )
    sources = cast(sources, str(site.attrs.dtype))
    return {"values": values, "indices": sources}.get(str(site.attrs.ret_type), (values, sources))


@pointwise("median")
def _median(site: Site, x: Bounded) -> Any:
    """The lower of the two middle elements, or the first NaN. Over one axis, its place too."""
    named, rank = axes_of(site.attrs.axis), len(x.shape)
    axes = sorted(axis % rank for axis in named or range(rank))
    kept = [n for axis, n in enumerate(x.shape) if axis not in axes]
    length = math.prod(x.shape[axis] for axis in axes)
    rows = x.map(lambda v: np.moveaxis(v, axes, range(len(kept), rank)).reshape(*kept, length))
    padding = tuple(axes) if site.attrs.keepdims else ()
    numbers = np.sum(rows.value == rows.value, -1, keepdims=True)
    at = np.where(numbers < length, numbers, (length - 1) // 2)
    value, place = (
        part.map(lambda v: np.expand_dims(np.take_along_axis(v, at, -1)[..., 0], padding))
        for part in _sort(rows, -1, False)
    )
    return (value, place) if named and len(named) == 1 else value


@pointwise("bucketize")
def _bucketize(site: Site, x: Bounded, edges: Bounded) -> Bounded:
    """Any search passes the leading edges that are surely below, and stops at the trailing ones."""
    search: Any = functools.partial(np.searchsorted, side="right" if site.attrs.right else "left")
    x, edges = _keys(x), _keys(edges)
    first = search(np.maximum.accumulate(edges.hi), x.lo)
    last = search(np.minimum.accumulate(edges.lo[::-1])[::-1], x.hi)
    place = np.asarray(search(edges.value, x.value))
    return cast(Bounded(place, first, last, "int64"), site.dtype)


@pointwise("multinomial_from_uniform")
def _draw(site: Site, chances: Bounded, levels: Bounded, rows: Bounded) -> Bounded:
    """The first place with a chance at which the sum passes the level, else the last with one."""
    chances = chances.map(lambda v: np.fmax(v[in_range(rows.value[:, 0], len(v))], 0))
    places, last = np.arange(chances.shape[1]), chances.shape[1] - 1
    dtype = "float64" if "float64" in (chances.dtype, levels.dtype) else "float32"
    fold = functools.partial(np.cumsum, axis=1)
    sums = add_up(fold, chances, places + 1, wide_epsilon(dtype))

    def drawn(has_chance: Array, passes: Array, failing_that: Any) -> Array:
        first = np.where(has_chance & passes, places, last + 1).min(1, keepdims=True)
        return np.where(first > last, failing_that, first)

    def last_of(has_chance: Array, failing_that: Any) -> Array:
        found = np.where(has_chance, places, -1).max(1, keepdims=True)
        return np.where(found < 0, failing_that, found)

    may, does, must = (x > 0 for x in (chances.hi, chances.value, chances.lo))
    place = drawn(does, sums.value > levels.value, last_of(does, last))
    earliest = drawn(may, sums.hi >= levels.lo - _DRAW_SHORTFALL, last)
    earliest = np.minimum(earliest, last_of(must, np.where(may.any(1, keepdims=True), 0, last)))
    latest = drawn(must, sums.lo > levels.hi, last)
    is_vague = chances.unbounded.any(1, keepdims=True) | rows.uncertain | levels.unbounded
    bounds = np.where(is_vague, 0, earliest), np.where(is_vague, last, latest)
    return cast(Bounded(place, *bounds, "int64"), site.dtype)
