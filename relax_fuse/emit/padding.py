"""Indices that are computed from the sums of a tile, some of which lie past the result's edge."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from relax_fuse.ir.node import Node, Rewriter, postorder
from relax_fuse.ir.value import Lookup, Value, lookup, op


def check_only_where(
    place: Rewriter, roots: Iterable[Node], sums: Collection[Value], live: Value
) -> None:
    """Has `place` check an index that follows from `sums` only where `live` holds.

    Past the edge, a load is clamped to a real element, but a sum may be anything.
    """
    following: set[Node] = {*sums}
    for node in postorder(roots, sums.__contains__):
        if not following.isdisjoint(node.children):
            following.add(node)
            if isinstance(node, Lookup) and node.op:
                active = op("logical_and", place(node.active), live)
                place.done[node] = lookup(place(node.value), place(node.extent), active, node.op)
