"""The points of a loop nest among which witnesses are sought."""

from __future__ import annotations

import functools
import math

import numpy as np

_LONGEST_LINE = 1024


class Unknown(Exception):
    """An expression depends on data, or on something else that points do not give."""


@functools.lru_cache(maxsize=64)
def sample(extents: tuple[int, ...], budget: int) -> tuple[np.ndarray, bool]:
    """Points, one a column, and whether they are the whole nest in its own order.

    Of a nest larger than `budget` it takes the corners, where tails are, and the edges that meet
    at the origin, along which a dropped index repeats.
    """
    counts = [max(extent, 0) for extent in extents]
    if math.prod(counts) <= budget:
        # Beside an empty axis, another may be too long to count along.
        counts = counts if all(counts) else [0] * len(counts)
        return np.indices(counts).reshape(len(counts), math.prod(counts)), True
    while math.prod(counts) > budget:
        widest = counts.index(max(counts))
        counts[widest] = (counts[widest] + 1) // 2
    corners = np.indices(counts).reshape(len(counts), -1)
    parts = [corners]
    for axis, (count, extent) in enumerate(zip(counts, extents, strict=True)):
        corners[axis] += np.where(corners[axis] >= (count + 1) // 2, extent - count, 0)
        edge = np.zeros((len(extents), min(extent, _LONGEST_LINE, budget)), np.int64)
        edge[axis] = np.arange(edge.shape[1])
        parts.append(edge)
    return np.concatenate(parts, axis=1), False


def first_alike(elements: np.ndarray) -> np.ndarray:
    """For each position, the first one that holds the same element."""
    _, first, group = np.unique(elements, return_index=True, return_inverse=True)
    return first[group]


def first_true(flags: np.ndarray) -> int | None:
    return int(flags.argmax()) if flags.any() else None
