"""Parts of tensors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .bounds import Array, Bounded

#: For each axis, the places that are selected, in rising order; None for all of them.
Selection = tuple[Array | None, ...]


def whole(x: Bounded | Array) -> Selection:
    return (None,) * len(x.shape)


def is_whole(selection: Selection) -> bool:
    return all(places is None for places in selection)


def selected(places: Any, extent: int) -> Array | None:
    """Some places on an axis, as a selection has them."""
    is_taken = np.zeros(extent, bool)
    is_taken[places] = True
    return None if is_taken.all() else np.flatnonzero(is_taken)


def extents_of(selection: Selection, shape: Sequence[int]) -> list[int]:
    return [n if at is None else at.size for at, n in zip(selection, shape, strict=True)]


def size_of(selection: Selection, shape: Sequence[int]) -> int:
    return math.prod(extents_of(selection, shape))


def union(a: Selection, b: Selection) -> Selection:
    pairs = zip(a, b, strict=True)
    return tuple(None if x is None or y is None else np.union1d(x, y) for x, y in pairs)


def covers(outer: Selection, inner: Selection) -> bool:
    pairs = zip(outer, inner, strict=True)
    return all(x is None or (y is not None and np.isin(y, x).all()) for x, y in pairs)


def pick(array: Array, selection: Selection) -> Array:
    axes = [(axis, at) for axis, at in enumerate(selection) if at is not None]
    for axis, at in sorted(axes, key=lambda pair: pair[1].size / array.shape[pair[0]]):
        # Indexing would make the axis outermost in memory, but `take` first copies a strided array.
        is_dense = array.flags.c_contiguous
        array = array.take(at, axis) if is_dense else array[(slice(None),) * axis + (at,)]
    return array


def position_of(places: Any, among: Array | None) -> Any:
    if among is None:
        return places
    positions = np.zeros(among.max(initial=0) + 1, "int64")
    positions[among] = np.arange(among.size)
    return positions[places]


@dataclass(frozen=True)
class Part:
    """The bounds of the elements that `selection` picks from a tensor of `shape`."""

    bounds: Bounded
    selection: Selection
    shape: tuple[int, ...]

    @staticmethod
    def all_of(x: Bounded) -> "Part":
        return Part(x, whole(x), x.shape)

    def within(self, selection: Selection) -> Bounded:
        """The bounds at a selection that this one covers."""
        inner = tuple(
            None
            if at is None or (own is not None and own.size == at.size)
            else position_of(at, own)
            for at, own in zip(selection, self.selection, strict=True)
        )
        if is_whole(inner):
            return self.bounds
        samples = tuple(pick(sample, inner) for sample in self.bounds.samples)
        return replace(self.bounds.map(lambda v: pick(v, inner)), samples=samples)
