"""A thread's share of a kernel's stores, and the operands that a schedule may supply itself."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from relax_fuse.ir.node import Node, Rewriter, postorder
from relax_fuse.ir.value import Conditional, Op, Value
from relax_fuse.kinds.kernel import Store

from .emitter import Emitter
from .overwriting import leave_to_owners


def operands(roots: Iterable[Value], is_whole: Callable[[Value], bool]) -> list[Value]:
    """What the arithmetic of `roots` starts from. It does not look into what `is_whole`.

    Nor does it look into an address, so the guard still sees what steers each access when these
    are replaced.
    """
    found: dict[Value, None] = {}

    def is_operand(node: Node) -> bool:
        assert isinstance(node, Value)
        if is_whole(node) or not isinstance(node, Op | Conditional):
            found[node] = None
        return node in found

    postorder(roots, is_operand)
    return list(found)


def store_all(emitter: Emitter, stores: Sequence[Store], place: Rewriter, live: Value) -> None:
    """Makes `stores` where `place` puts their axes, in the threads that are `live`."""
    leave_to_owners(place, stores, lambda _: live)
    placed = [(place(store.offset), place(store.value)) for store in stores]
    emitter.compute(*(node for pair in placed for node in pair))
    for store, (offset, value) in zip(stores, placed, strict=True):
        emitter.store(store.tensor, offset, value, live, adds=store.onto is not None)
