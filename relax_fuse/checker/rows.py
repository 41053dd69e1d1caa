"""Chooses the rows by which a large tensor is judged."""

import math
from collections.abc import Sequence

import numpy as np

from .reference.bounds import Array
from .reference.selections import Selection, selected

# A longer last axis is sampled too.
_LONGEST_ROW = 2**17
# Tiles begin and end at multiples of these.
_TILES = (128, 64, 256)
_CHUNK = 2**22


def _places(extent: int, count: int, first: Array) -> Array | None:
    """Both ends and `first`; then the edges of tiles, and places at random, by turns.

    Each of those is from a stretch of its own, so that no tile of two stretches is likely missed.
    """
    if count >= extent:
        return None
    edges = [
        start + side
        for tile in _TILES
        for start in ((extent - 1) // tile * tile, tile)
        for side in (0, -1)
        if 0 < start < extent
    ]
    rng, ends = np.random.default_rng(extent), np.arange(count + 1) * extent // count
    others = rng.permutation(rng.integers(ends[:-1], ends[1:]))
    mixed = [place for pair in zip(others, edges, strict=False) for place in pair]
    wanted = list(dict.fromkeys([0, extent - 1, *mixed, *others]))[:count]
    return selected([*wanted, *first], extent)


def some_rows(
    shape: tuple[int, ...], rows: int, columns: int | None = None, aims: Sequence[int] = ()
) -> Selection:
    """About `rows` rows, and those of the elements whose flat indices are `aims`."""
    if not shape:
        return ()
    counts = [min(extent, 2) for extent in shape[:-1]]
    while math.prod(counts) < rows and counts != list(shape[:-1]):
        # Longer axes get more places.
        open_axes = [axis for axis, count in enumerate(counts) if count < shape[axis]]
        axis = max(open_axes, key=lambda at: math.sqrt(shape[at]) / counts[at])
        counts[axis] = min(2 * counts[axis], shape[axis])
    aimed = np.unravel_index(np.array(aims, "int64"), shape)
    return tuple(map(_places, shape, [*counts, columns or _LONGEST_ROW], aimed))


def farthest(a: Array, b: Array) -> int:
    """The flat index at which two tensors differ most. A lone NaN is as far as can be."""
    place, greatest = 0, 0.0
    for start in range(0, a.size, _CHUNK):
        x, y = (np.ravel(each)[start : start + _CHUNK] for each in (a, b))
        (at,) = np.nonzero(x.view(f"u{x.itemsize}") != y.view(f"u{y.itemsize}"))
        x, y = x[at].astype("float32"), y[at].astype("float32")
        gap = np.where(np.isnan(x) != np.isnan(y), np.inf, np.nan_to_num(np.abs(x - y)))
        if gap.max(initial=0) > greatest:
            place, greatest = start + int(at[gap.argmax()]), float(gap.max())
    return place
