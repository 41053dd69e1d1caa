"""What the cache's runtime asks of each attention function, given that function's arguments.

Queries and results are (token, head, feature), with sequences end to end between the offsets in
an `indptr`. Pages are (page, key or value, head, slot, feature).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from relax_fuse.ir.index import ZERO, Axis, Index, Role, Symbol, as_index
from relax_fuse.ir.stage import SourceOp
from relax_fuse.ir.value import (
    TRUE,
    Tensor,
    Value,
    cast,
    const,
    index_value,
    less,
    load,
    lookup,
    op,
)
from relax_fuse.kinds.kernel import Kernel, Store
from relax_fuse.kinds.pointwise import PointwiseKernel

from .passes import Heads, Keys, element, entry, position
from .tiles import Tiles


def ragged_prefill(arguments: Sequence[Any], source: SourceOp) -> list[Kernel]:
    """Each sequence's queries attend to its new keys, which are packed as they are."""
    q, q_indptr, k, v, kv_indptr, _, _, output, lse, causal, *_, scale = arguments
    heads = Heads(q, output, lse, k.shape[1], scale)
    tiles = Tiles(q_indptr, heads)
    first, end = (entry(kv_indptr, tiles.sequence + step) for step in (0, 1))

    def is_visible(key: Index) -> Value:
        is_own = op("logical_and", tiles.is_from(key, first), tiles.is_before(key, end))
        return op("logical_and", is_own, tiles.is_causal(key, end, _is_set(causal)))

    def read(which: int, key: Index, head: Index, feature: Index) -> Value:
        return element((k, v)[which], key, head, feature)

    return tiles.kernels(Keys(k.shape[0], read, is_visible), source)


def paged_prefill(arguments: Sequence[Any], source: SourceOp, window: int = 0) -> list[Kernel]:
    """Each sequence's queries attend to the keys in its pages.

    With a `window`, `causal` says that those precede the queries, and that the window hides some.
    """
    q, q_indptr, pages, indptr, table, lengths, _, _, output, lse, causal, *_, scale = arguments
    heads = Heads(q, output, lse, pages.shape[2], scale)
    tiles = Tiles(q_indptr, heads)
    paged = _Paged(pages, indptr, table, lengths, tiles.sequence)

    def is_visible(key: Index) -> Value:
        if window:
            is_near = tiles.is_in_window(key, paged.length, window, _is_set(causal))
        else:
            is_near = tiles.is_causal(key, paged.length, _is_set(causal))
        return op("logical_and", tiles.is_before(key, paged.length), is_near)

    def read(which: int, key: Index, head: Index, feature: Index) -> Value:
        return paged.read([*map(tiles.kept, paged.layout)], which, key, head, feature)

    return tiles.kernels(Keys(paged.capacity, read, is_visible), source)


def paged_decode(arguments: Sequence[Any], source: SourceOp) -> list[Kernel]:
    """Each sequence's one query attends to all the keys in its pages."""
    q, pages, indptr, table, lengths, _, _, output, lse, *_, scale = arguments
    heads = Heads(q, output, lse, pages.shape[2], scale)
    batch = heads.batch_axis(q.shape[0])
    sequence = batch // heads.of_keys
    paged = _Paged(pages, indptr, table, lengths, sequence)
    keys = Keys(
        paged.capacity,
        lambda *at: paged.read(paged.layout, *at),
        lambda key: op("lt", position(key), cast(paged.length, "int32")),
    )
    return [heads.attend(batch, heads.row_axis(1), sequence, TRUE, keys, source)]


def merge(arguments: Sequence[Any], source: SourceOp) -> list[Kernel]:
    """Folds the attention over other keys into a result and its `lse`. The last two arguments are
    those again, as they are written.

    TVM's one kernel overwrites `lse` while other threads may have yet to read it.
    """
    output, lse, other_output, other_lse, new_output, new_lse = arguments

    def weights(row: Index) -> tuple[Value, Value, Value]:
        logs = [load(x, [row]) for x in (lse, other_lse)]
        peak = op("max", *logs)
        own, other = (op("exp2", op("sub", x, peak)) for x in logs)
        return own, other, peak

    at, row = (Axis.of(Role.ELEMENT, x.size) for x in (output, lse))
    own, other, _ = weights(at // output.shape[2])
    parts = (
        op("mul", cast(load(x, [at]), "float32"), op("div", weight, op("add", own, other)))
        for x, weight in ((output, own), (other_output, other))
    )
    mixed = Store(new_output, at, cast(op("add", *parts), output.dtype))
    own, other, peak = weights(row)
    total = Store(new_lse, row, op("add", op("log2", op("add", own, other)), peak))
    return [PointwiseKernel((axis,), (x,), (source,)) for axis, x in ((at, mixed), (row, total))]


def _is_set(flag: Symbol) -> Value:
    return less(ZERO, flag)


class _Paged:
    """One sequence's keys. `lengths` has how full its last page is.

    Under a sliding window it has two more rows: the first `sink` keys are followed by those from
    the slot `offset` on.
    """

    def __init__(
        self, pages: Tensor, indptr: Tensor, table: Tensor, lengths: Tensor, sequence: Index
    ) -> None:
        self._pages, self._table, self._page_size = pages, table, pages.shape[3]
        self.capacity = table.size * self._page_size
        first, end = (entry(indptr, sequence + step) for step in (0, 1))
        sequences = indptr.size - 1
        full = op("sub", op("sub", end, first), const(1, "int64"))
        length = op("add", op("mul", full, index_value(self._page_size)), entry(lengths, sequence))
        #: The numbers of the sequence that `read` needs.
        self.layout = [first]
        if lengths.size is not sequences:
            offset, sink = (entry(lengths, sequences * row + sequence) for row in (1, 2))
            self.layout += [sink, gap := op("sub", offset, sink)]
            length = op("sub", length, gap)
        self.length = op("select", op("eq", first, end), const(0, "int64"), length)

    def read(
        self, layout: Sequence[Value], which: int, key: Index, head: Index, feature: Index
    ) -> Value:
        first, *window = (cast(number, "int64") for number in layout)
        if window:
            (sink, gap), place = window, index_value(key)
            moved = op("select", op("lt", place, sink), place, op("add", place, gap))
            key = lookup(moved, self.capacity)
        listed = lookup(op("add", first, index_value(key // self._page_size)), self._table.size)
        page = lookup(element(self._table, listed, ZERO), self._pages.shape[0])
        return element(self._pages, page, as_index(which), head, key % self._page_size, feature)
