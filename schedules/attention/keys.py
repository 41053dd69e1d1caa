"""Keeps what a thread holds for each of its keys to 32 bits, however many keys there may be.

A symbolic length has 64, and a position of that width for each score would spill registers.
"""

from __future__ import annotations

from relax_fuse.emit.tiling import Position, position
from relax_fuse.ir.index import (
    ONE,
    ZERO,
    Index,
    Var,
    as_index,
    ceil_div,
    clamped,
    extremum,
    polynomial,
)
from relax_fuse.ir.node import Node, Rewriter
from relax_fuse.ir.value import IsNegative, Value, less

_NARROW = 2**30


def key_at(step: Var, tile: int, vector: Index, lane: Index, lanes: int, keys: Index) -> Position:
    """The key that is `vector` and `lane` into a step of `tile` keys."""
    each = tile // lanes
    whole = position(step * each + vector, lane, lanes, keys)
    if keys.hi < _NARROW:
        return whole
    first = clamped(step, ceil_div(keys, tile)) * each
    left = extremum("max", extremum("min", keys // lanes - first, as_index(each)), ONE)
    return Position((first + clamped(vector, left)) * lanes + lane, whole.live)


def compared_in_32_bits(score: Value, own: frozenset[Var]) -> Value:
    """Of each comparison, the part that `own` does not move is cut to where it can matter."""

    def narrowed(node: Node) -> Node:
        if not isinstance(node, IsNegative):
            return node
        terms = node.index.terms.items()
        near = polynomial({x: c for x, c in terms if any(atom.free & own for atom in x)})
        far = node.index - near
        if not near.free or _is_narrow(far) or not _is_narrow(near):
            return node
        least, most = as_index(-int(near.hi) - 1), as_index(-int(near.lo))
        return less(near + extremum("max", extremum("min", far, most), least), ZERO)

    return Rewriter(visit=narrowed)(score)  # type: ignore[no-any-return]


def _is_narrow(index: Index) -> bool:
    return index.lo > -_NARROW and index.hi < _NARROW
