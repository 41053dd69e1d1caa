"""A scatter whose sums repeat bit for bit, however many updates meet in one place.

Entries are sorted by destination, and each thread totals a piece of them. A piece's first total
may belong with the piece before, so those are the entries of the next launch, until one is left.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from relax_fuse.emit.emitter import Emitter
from relax_fuse.emit.launch import Launch, when
from relax_fuse.emit.spelling import INT32_LIMIT, Parameters, c_type, index_type
from relax_fuse.emit.tiling import position
from relax_fuse.ir import dtypes
from relax_fuse.ir.axes import size, spread
from relax_fuse.ir.index import ONE, ZERO, Axis, Index, Role, as_index, ceil_div
from relax_fuse.ir.node import substitute
from relax_fuse.ir.ordering import Ranked
from relax_fuse.ir.value import FALSE, Tensor, Value, cast, index_value, less, load, lookup, op
from relax_fuse.kinds.kernel import Store
from relax_fuse.kinds.ordering import SortKernel
from relax_fuse.kinds.scatter import ScatterKernel
from relax_fuse.target.options import Options

from ..ordering.sort import schedule_sort
from .combining import THREADS, combiner, fill_run, update_lanes

_PIECE, _BATCH = 32, 8


def in_order(kernel: ScatterKernel, options: Options) -> list[Launch]:
    entries = _Entries.of(kernel)
    scratch = entries.keys, entries.order
    sorting = schedule_sort(entries.sort(), options)
    launches = [replace(x, scratch=(*x.scratch, *scratch)) for x in sorting]
    count, spacing, totals = entries.keys.size, 1, None
    while spacing < min(count.hi, INT32_LIMIT):
        pieces = ceil_div(count, spacing * _PIECE)
        deferred = Tensor("totals", (pieces * size(kernel.slices),), kernel.scatter.dtype)
        is_needed = less(as_index(spacing if totals else 0), count)
        is_needed = op("logical_and", is_needed, less(ZERO, kernel.outputs[0].size))
        launches += when(is_needed, [_totalling(entries, spacing, totals, deferred)])
        spacing, totals = spacing * _PIECE, deferred
    return launches


@dataclass(frozen=True)
class _Entries:
    """An entry's slice of updates goes to `start`, which is its key times `step`."""

    kernel: ScatterKernel
    start: Index
    step: int
    keys: Tensor
    #: The entry that has each of the sorted keys.
    order: Tensor

    @classmethod
    def of(cls, kernel: ScatterKernel) -> _Entries:
        start = substitute(kernel.scatter.offset, dict.fromkeys(kernel.slices, ZERO))
        step, count = max(start.factor, 1), size(kernel.entries)
        # Each byte of a key is a pass of the sort.
        fitting = (
            x
            for x in ("uint8", "uint16", "int32")
            if (start // step).hi <= dtypes.finite_range(x)[1]
        )
        keys = Tensor("keys", (count,), next(fitting, "int64"))
        return cls(kernel, start, step, keys, Tensor("order", (count,), "int32"))

    def sort(self) -> SortKernel:
        column = Axis.of(Role.COLUMN, self.keys.size)
        key = substitute(self.start // self.step, spread(column, self.kernel.entries))
        term = cast(index_value(key), self.keys.dtype)
        stores = (
            Store(tensor, column, Ranked.intern(tensor is self.order, False, column, term, column))
            for tensor in (self.keys, self.order)
        )
        return SortKernel((Axis.of(Role.ROW, ONE),), tuple(stores), self.kernel.ops)

    def update(self, rank: Index, within: Index) -> Value:
        kernel, entry = self.kernel, lookup(load(self.order, [rank]), self.keys.size, FALSE)
        at = {**spread(entry, kernel.entries), **spread(within, kernel.slices)}
        return substitute(kernel.scatter.update, at)


def _totalling(entries: _Entries, spacing: int, totals: Tensor | None, deferred: Tensor) -> Launch:
    """Totals the updates, or else the `totals` of the last launch, which lie `spacing` apart."""
    kernel, lanes, t = entries.kernel, update_lanes(entries.kernel), c_type(deferred.dtype)
    (result,), width = kernel.outputs, size(kernel.slices)
    count, blocks = ceil_div(entries.keys.size, spacing), ceil_div(deferred.size // lanes, THREADS)
    emitter = Emitter(Parameters([result, deferred]))
    block, thread = emitter.place(blocks, THREADS)
    at = position(block * THREADS + thread, ZERO, lanes, deferred.size)
    first, within = at.index // width * _PIECE, at.index % width
    shift = substitute(kernel.scatter.offset - entries.start, spread(within, kernel.slices))
    lane = emitter.unroll("lane", lanes, lanes=True)
    emitter.compute(at.live, at.index, first, count, shift)

    with emitter.block(f"const auto where = [=]({index_type(count)} rank) {{", "};"):
        emitter.compute(key := load(entries.keys, [emitter.argument("rank", count) * spacing]))
        emitter.line(f"return {emitter.text(key)};")
    with emitter.block(f"const auto fetch = [=]({index_type(count)} rank, {t}* run) {{", "};"):
        rank, own = emitter.argument("rank", count), within + lane
        update = load(totals, [rank * width + own]) if totals else entries.update(rank, own)
        emitter.compute(update)
        fill_run(emitter, lane, update)
    closing = f"[=](i64 key, const {t} (&run)[{lanes}]) {{"
    with emitter.block(f"const auto apply = {closing}", "};"):
        place = f"{emitter.address(result, shift)} + key * {entries.step}"
        emitter.line(f"combine_run<{combiner(kernel)}>({place}, run);")
    with emitter.block(f"const auto defer = {closing}", "};"):
        keep = f"store<{lanes}, {lanes}>({emitter.address(deferred, at.index)}, run)"
        emitter.line(f"{emitter.text(count)} > {_PIECE} ? {keep} : apply(key, run);")
    span = f"{emitter.text(first)}, min<i64>({emitter.text(first + _PIECE)}, {emitter.text(count)})"
    function = f"total_piece<{combiner(kernel)}, {t}, {lanes}, {_BATCH}>"
    emitter.line(f"if ({emitter.text(at.live)}) {function}({span}, where, fetch, apply, defer);")
    return Launch(
        "summed in order",
        emitter.parameters,
        emitter.lines,
        blocks,
        THREADS,
        headers=("scatter/combining.cuh",),
        scratch=(deferred,),
    )
