"""Scans. A team of threads takes a row tile by tile, and carries its total from each to the next.

Where rows are too few to fill the GPU they are cut into parts, and a first launch totals each part.
No block waits for another, so the order of the sums is fixed. Where a long row does not start on a
vector, the tiles cover its aligned middle, and its ends are scanned before and after them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from relax_fuse.emit.emitter import Emitter, Given
from relax_fuse.emit.launch import Launch, when
from relax_fuse.emit.spelling import Parameters, c_type, index_type
from relax_fuse.emit.tiling import Lanes, Position, position
from relax_fuse.emit.vectors import lane_count
from relax_fuse.ir.axes import estimate, power_of_two_at_least, power_of_two_at_most
from relax_fuse.ir.index import ONE, ZERO, Index, as_index, ceil_div, clamped
from relax_fuse.ir.node import Rewriter, substitute
from relax_fuse.ir.ordering import Prefix
from relax_fuse.ir.value import FALSE, TRUE, Tensor, Value, identity, less, load, op
from relax_fuse.kinds.kernel import Store
from relax_fuse.kinds.ordering import ScanKernel
from relax_fuse.target.hardware import Hardware
from relax_fuse.target.options import Options

from ..row.layout import column_lanes, row_start, runs_across
from .calls import parts_of_rows

_THREADS, _FEWEST_THREADS = 256, 128
#: What a thread takes of each tile, and the fewest consecutive ones that repay its shuffles.
_ELEMENTS, _SHORTEST_RUN = 16, 4
_BLOCKS_PER_SM = 8
#: Fewer tiles than this are scanned in turn sooner than a second launch starts.
_FEWEST_PARTS = 4
#: A symbolic row up to this long is left to one warp.
_SHORT_ROW = 1024


@dataclass(frozen=True)
class _Layout:
    """A block is `teams` teams. A member takes `runs` runs of `run` terms, of `row_lanes` rows."""

    team: int
    teams: int
    runs: int
    run: int
    row_lanes: int = 1
    is_across: bool = False

    @property
    def tile(self) -> int:
        return self.team * self.runs * self.run


def schedule_scan(kernel: ScanKernel, options: Options) -> list[Launch]:
    hardware, length = options.hardware, kernel.length
    if runs_across(kernel, kernel.ordered[0].axis):
        launches = _launches(kernel, _across(kernel, hardware), hardware)
    elif length.constant:
        launches = _launches(kernel, _along(kernel, length.constant, hardware), hardware)
    else:
        is_long, run = less(as_index(_SHORT_ROW), length), _along(kernel, math.inf, hardware).run
        short = _Layout(hardware.warp_size, _FEWEST_THREADS // hardware.warp_size, 1, run)
        launches = [
            *when(op("logical_not", is_long), [_Writer(kernel, short, ONE, hardware).scanning()]),
            *when(is_long, _launches(kernel, _along(kernel, math.inf, hardware), hardware)),
        ]
    return when(less(ZERO, length), launches)


def _along(kernel: ScanKernel, length: float, hardware: Hardware) -> _Layout:
    column = kernel.ordered[0].axis
    is_peeled = row_start(kernel, column) is not None
    lanes = (
        column_lanes(kernel, column) if is_peeled else lane_count(kernel.accesses, kernel.length)
    )
    run = max(lanes, _SHORTEST_RUN)
    runs, most = min(length / run, _THREADS * _ELEMENTS), max(_ELEMENTS // run, 1)
    # Warps need no barrier, so each has a row to itself while that leaves few tiles for it.
    is_many = estimate(kernel.axes[0].extent) >= 32 * hardware.sm_count
    widest = hardware.warp_size if is_many and length < math.inf else _THREADS
    team = min(power_of_two_at_least(runs), widest)
    teams = 1 if team > hardware.warp_size else _FEWEST_THREADS // team
    return _Layout(team, teams, min(math.ceil(runs / team), most), run)


def _across(kernel: ScanKernel, hardware: Hardware) -> _Layout:
    rows = kernel.axes[0].extent
    lanes = min(lane_count(kernel.accesses, rows), _ELEMENTS // _SHORTEST_RUN)
    run, vectors = min(_ELEMENTS // lanes, 8), max(estimate(rows) / lanes, 1)
    spare = _BLOCKS_PER_SM * hardware.sm_count * _FEWEST_THREADS / vectors
    team = power_of_two_at_most(min(spare, estimate(kernel.length) / run, _THREADS))
    if team == 1:
        return _Layout(1, _FEWEST_THREADS, 1, run, lanes, is_across=True)
    teams = min(power_of_two_at_least(vectors), hardware.warp_size)
    team = max(min(team, _THREADS // teams), hardware.warp_size // teams)
    return _Layout(team, teams, 1, run, lanes, is_across=True)


def _launches(kernel: ScanKernel, layout: _Layout, hardware: Hardware) -> list[Launch]:
    rows, most = kernel.axes[0].extent, _BLOCKS_PER_SM * hardware.sm_count
    per_block = layout.teams * layout.row_lanes
    parts = parts_of_rows(ceil_div(rows, per_block), ceil_div(kernel.length, layout.tile), most)
    is_cut = less(as_index(_FEWEST_PARTS - 1), parts)
    launches = []
    if is_cut is not TRUE:
        whole = _Writer(kernel, layout, ONE, hardware).scanning()
        launches += when(op("logical_not", is_cut), [whole])
    if is_cut is not FALSE:
        totals = Tensor("totals", (rows * parts,), kernel.ordered[0].dtype)
        first = _Writer(kernel, layout, parts, hardware, [totals]).totalling(totals)
        launches += when(is_cut, [first, _Writer(kernel, layout, parts, hardware).scanning(totals)])
    return launches


class _Writer:
    """Writes one launch."""

    def __init__(
        self,
        kernel: ScanKernel,
        layout: _Layout,
        parts: Index,
        hardware: Hardware,
        written: Sequence[Tensor] = (),
    ) -> None:
        (prefix,), (row,) = kernel.ordered, kernel.axes
        assert isinstance(prefix, Prefix)
        self._kernel, self._layout, self._parts, self._prefix = kernel, layout, parts, prefix
        self._emitter = emitter = Emitter(Parameters(list(written or kernel.outputs)))
        self._threads = layout.team * layout.teams
        self._blocks = ceil_div(row.extent // layout.row_lanes, layout.teams) * parts
        block, thread = emitter.place(self._blocks, self._threads)
        self._part, self._u = block % parts, emitter.unroll("u", layout.runs)
        start = None if layout.is_across else row_start(kernel, prefix.axis)
        #: What the tiles cover. So many runs lie inside a peeled row, wherever it starts.
        self._middle = kernel.length
        if start:
            self._middle = (kernel.length - (layout.run - 1)) // layout.run * layout.run
        if layout.is_across:
            self._member, team = thread // layout.teams, thread % layout.teams
            self._run = Lanes(emitter.unroll("part", layout.run), ZERO, 1, layout.run)
        else:
            self._member, team = thread % layout.team, thread // layout.team
            self._run = Lanes.unroll(emitter, layout.run, self._middle)
        self._row_lane = emitter.unroll("row_lane", layout.row_lanes, lanes=True)
        vector = block // parts * layout.teams + team
        self._row = position(vector, self._row_lane, layout.row_lanes, row.extent)
        start = substitute(start or ZERO, {row: self._row.index})
        self._head = ceil_div(start, layout.run) * layout.run - start

        combine = {"add": "Sum", "mul": "Product"}[prefix.combine]
        shape = f"{layout.team}, {layout.teams if layout.is_across else 1}, {self._threads}"
        emitter.line(f"using Scan = TeamScan<{combine}, {shape}, {hardware.warp_size}>;")
        carries = ", ".join([emitter.text(self._identity)] * layout.row_lanes)
        emitter.line(f"{c_type(prefix.dtype)} carries[] = {{{carries}}};")

    def totalling(self, totals: Tensor) -> Launch:
        self._pass(())
        total = Given(totals.dtype, self._row_lane.free)
        self._emitter.provide(total, "carries", (), self._row_lane)
        is_mine = op("logical_and", self._row.live, less(self._member, ONE))
        self._emitter.store(totals, self._total_at(self._part), total, is_mine)
        return replace(self._launch("totals of parts"), scratch=(totals,))

    def scanning(self, totals: Tensor | None = None) -> Launch:
        if totals:
            self._carry_in(totals)
        self._pass(self._kernel.stores)
        direction = "across" if self._layout.is_across else "along"
        return self._launch(f"teams of {self._layout.team}, {direction} memory")

    @property
    def _identity(self) -> Value:
        return identity(self._prefix.combine, self._prefix.dtype)

    def _total_at(self, part: Index) -> Index:
        if self._layout.is_across:
            return part * self._kernel.axes[0].extent + self._row.index
        return self._row.index * self._parts + part

    def _carry_in(self, totals: Tensor) -> None:
        layout, run = self._layout, self._run
        with self._loop("earlier", ceil_div(self._parts, layout.team * layout.run)) as step:
            part = (step * layout.team + self._member) * layout.run + run.index
            total = load(totals, [self._total_at(clamped(part, self._parts))])
            self._scan(total, less(part, self._part), ZERO, run.index)

    def _pass(self, stores: Sequence[Store]) -> None:
        """Scans the block's part of its rows, and makes `stores` on the way."""
        layout, emitter, ends = self._layout, self._emitter, self._ends()
        emitter.fetch(self._placed(at)(self._prefix.term) for at in ends)
        for head in ends[:1]:
            with emitter.block("{"):
                self._tile(stores, head, ZERO, ZERO)
        steps = ceil_div(ceil_div(self._middle, layout.tile), self._parts)
        with self._loop("step", steps) as step:
            run = ((self._part * steps + step) * layout.runs + self._u) * layout.team + self._member
            at = self._run.of(run, self._middle)
            self._tile(stores, replace(at, index=self._head + at.index), self._u, self._run.index)
        for tail in ends[1:]:
            with emitter.block("{"):
                self._tile(stores, tail, ZERO, ZERO)

    def _ends(self) -> list[Position]:
        """This thread's terms before the tiles and after them, if the row is peeled."""
        length, member = self._kernel.length, self._member
        if self._middle is length:
            return []
        last = self._head + self._middle + member
        is_head = op("logical_and", less(self._part, ONE), less(member, self._head))
        is_tail = op("logical_and", less(self._parts - 2, self._part), less(last, length))
        return [Position(member, is_head), Position(last % length, is_tail)]

    def _placed(self, at: Position) -> Rewriter:
        return Rewriter({self._kernel.axes[0]: self._row.index, self._prefix.axis: at.index})

    def _tile(self, stores: Sequence[Store], at: Position, u: Index, within_run: Index) -> None:
        place, prefix = self._placed(at), self._prefix
        place.done[prefix] = self._scan(place(prefix.term), at.live, u, within_run)
        self._emitter.compute(*(place(store.value) for store in stores))
        live = op("logical_and", self._row.live, at.live)
        for store in stores:
            self._emitter.store(store.tensor, place(store.offset), place(store.value), live)

    def _scan(self, term: Value, live: Value, u: Index, within_run: Index) -> Given:
        emitter, layout = self._emitter, self._layout
        runs, run = int(u.hi) + 1, int(within_run.hi) + 1
        at = (self._row_lane * runs + u) * run + within_run
        terms, padded = Given(term.dtype, at.free), op("select", live, term, self._identity)
        emitter.compute(padded)
        emitter.line(f"{c_type(term.dtype)} terms[{layout.row_lanes * runs * run}];")
        emitter.provide(terms, "terms", (), at)
        emitter.line(f"{emitter.each(terms)}{emitter.text(terms)} = {emitter.text(padded)};")
        is_exclusive = str(self._prefix.is_exclusive).lower()
        emitter.line(f"Scan::tile<{runs}, {run}, {is_exclusive}>(terms, carries);")
        return terms

    @contextmanager
    def _loop(self, name: str, count: Index) -> Iterator[Index]:
        emitter = self._emitter
        emitter.compute(count, self._row.index, self._part)
        header = (
            f"for ({index_type(count)} {name} = 0; {name} < {emitter.text(count)}; ++{name}) {{"
        )
        with emitter.block("{" if count is ONE else header):
            yield ZERO if count is ONE else emitter.argument(name, count)

    def _launch(self, schedule: str) -> Launch:
        emitter, headers = self._emitter, ("ordering/scan.cuh",)
        return Launch(
            schedule,
            emitter.parameters,
            emitter.lines,
            self._blocks,
            self._threads,
            headers=headers,
        )
