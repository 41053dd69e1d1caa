"""What the cache's runtime asks of each attention function, given that function's arguments.

Queries and results are (token, head, feature), with sequences end to end between the offsets in
an `indptr`. Pages are (page, key or value, head, slot, feature).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from relax_fuse.ir.conditions import all_of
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

#: A start from which no query is too far.
_LATEST = 1 << 30


def ragged_prefill(arguments: Sequence[Any], source: SourceOp, window: int = 0) -> list[Kernel]:
    """Each sequence's queries attend to its new keys, which are packed as they are.

    With a `window`, the argument after `causal` says whether this layer has it.
    """
    q, q_indptr, k, v, kv_indptr, _, _, output, lse, causal, has_window, *_, scale = arguments
    heads = Heads(q, output, lse, k.shape[1], scale)
    tiles = Tiles(q_indptr, heads)
    first, end = (entry(kv_indptr, tiles.sequence + step) for step in (0, 1))

    def is_visible(key: Index) -> Value:
        is_own = op("logical_and", tiles.is_from(key, first), tiles.is_before(key, end))
        is_near = tiles.is_in_window(key, first, window, _is_set(has_window)) if window else TRUE
        return all_of([is_own, tiles.is_causal(key, end, _is_set(causal)), is_near])

    def read(which: int, key: Index, head: Index, feature: Index) -> Value:
        return element((k, v)[which], key, head, feature)

    return tiles.kernels(Keys(k.shape[0], read, is_visible), source)


def paged_prefill(arguments: Sequence[Any], source: SourceOp, window: int = 0) -> list[Kernel]:
    """Each sequence's queries attend to the keys in its pages.

    With a `window`, the argument after `causal` says whether these are the pages of the first
    level, whose keys start at the position in `starts`. A later level's end at the queries.
    """
    q, q_indptr, pages, indptr, table, lengths, starts, positions, *rest = arguments
    output, lse, causal, is_first, *_, scale = rest
    heads = Heads(q, output, lse, pages.shape[2], scale)
    tiles = Tiles(q_indptr, heads)
    paged = _Paged(pages, indptr, table, lengths, tiles.sequence)

    def is_visible(key: Index) -> Value:
        if window:
            is_later = op("logical_and", _is_set(causal), op("logical_not", _is_set(is_first)))
            start = op(
                "select", _is_set(is_first), entry(starts, tiles.sequence), const(_LATEST, "int64")
            )
            is_near = op(
                "logical_and",
                tiles.is_in_window(key, paged.length, window, is_later),
                _is_within(window, key, tiles.kept(start), load(positions, [tiles.token])),
            )
        else:
            is_near = tiles.is_causal(key, paged.length, _is_set(causal))
        return op("logical_and", tiles.is_before(key, paged.length), is_near)

    def read(which: int, key: Index, head: Index, feature: Index) -> Value:
        return paged.read([*map(tiles.kept, paged.layout)], which, key, head, feature)

    return tiles.kernels(Keys(paged.capacity, read, is_visible), source)


def paged_decode(arguments: Sequence[Any], source: SourceOp, window: int = 0) -> list[Kernel]:
    """Each sequence's one query attends to the keys in its pages, as far back as any `window`."""
    q, pages, indptr, table, lengths, starts, positions, output, lse, *_, scale = arguments
    heads = Heads(q, output, lse, pages.shape[2], scale)
    batch = heads.batch_axis(q.shape[0])
    sequence = batch // heads.of_keys
    paged = _Paged(pages, indptr, table, lengths, sequence)

    def is_visible(key: Index) -> Value:
        start, query = (load(x, [sequence]) for x in (starts, positions))
        is_near = _is_within(window, key, start, query) if window else TRUE
        return op("logical_and", op("lt", position(key), cast(paged.length, "int32")), is_near)

    keys = Keys(paged.capacity, lambda *at: paged.read(paged.layout, *at), is_visible)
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


def _is_within(window: int, key: Index, start: Value, query: Value) -> Value:
    """Whether the key so far past the position `start` is in the window of that of `query`."""
    return op("lt", op("sub", op("sub", query, start), const(window, "int32")), position(key))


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
