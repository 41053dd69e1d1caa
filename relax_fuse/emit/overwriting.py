"""Loads of the elements that a kernel overwrites."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from relax_fuse.ir.node import Rewriter, find
from relax_fuse.ir.value import Load, Value, masked
from relax_fuse.kinds.kernel import Store


def leave_to_owners(
    place: Rewriter, stores: Sequence[Store], is_owner: Callable[[Store], Value]
) -> None:
    """Has `place` give each such load only to the thread that stores its element.

    A thread past the end would otherwise read the last vector while its owner is storing it.
    """
    overwriting = {(s.tensor.overwrites, s.offset): s for s in stores if s.tensor.overwrites}
    for use in find(Load, [store.value for store in stores]) if overwriting else ():
        if store := overwriting.get((use.tensor, use.offset)):
            place.done[use] = masked(place(use), is_owner(store))
