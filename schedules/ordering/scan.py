"""Scans. A team of threads takes a row tile by tile, and carries its total from each to the next.

Where rows are too few to fill the GPU they are cut into parts, and a first launch totals each part.
No block waits for another, so the order of the sums is fixed.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from relax_fuse.emit.emitter import Emitter, Given
from relax_fuse.emit.launch import Launch, when
from relax_fuse.emit.spelling import Parameters, c_type, index_type
from relax_fuse.emit.tiling import Lanes, position
from relax_fuse.emit.vectors import lane_count
from relax_fuse.ir.axes import estimate, power_of_two_at_least, power_of_two_at_most
from relax_fuse.ir.index import ONE, ZERO, Index, as_index, ceil_div, clamped
from relax_fuse.ir.node import Rewriter
from relax_fuse.ir.ordering import Prefix
from relax_fuse.ir.value import FALSE, TRUE, Tensor, Value, identity, less, load, op
from relax_fuse.kinds.ordering import ScanKernel
from relax_fuse.target.hardware import Hardware
from relax_fuse.target.options import Options

from ..row.layout import runs_across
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
    run = max(lane_count(kernel.accesses, kernel.length), _SHORTEST_RUN)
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
        if layout.is_across:
            self._member, team = thread // layout.teams, thread % layout.teams
            self._run = Lanes(emitter.unroll("part", layout.run), ZERO, 1, layout.run)
        else:
            self._member, team = thread % layout.team, thread // layout.team
            self._run = Lanes.unroll(emitter, layout.run, kernel.length)
        self._row_lane = emitter.unroll("row_lane", layout.row_lanes, lanes=True)
        vector = block // parts * layout.teams + team
        self._row = position(vector, self._row_lane, layout.row_lanes, row.extent)

        combine = {"add": "Sum", "mul": "Product"}[prefix.combine]
        shape = f"{layout.team}, {layout.teams if layout.is_across else 1}, {self._threads}"
        emitter.line(f"using Scan = TeamScan<{combine}, {shape}, {hardware.warp_size}>;")
        carries = ", ".join([emitter.text(self._identity)] * layout.row_lanes)
        emitter.line(f"{c_type(prefix.dtype)} carries[] = {{{carries}}};")

    def totalling(self, totals: Tensor) -> Launch:
        with self._tiles():
            pass
        total = Given(totals.dtype, self._row_lane.free)
        self._emitter.provide(total, "carries", (), self._row_lane)
        is_mine = op("logical_and", self._row.live, less(self._member, ONE))
        self._emitter.store(totals, self._total_at(self._part), total, is_mine)
        return replace(self._launch("totals of parts"), scratch=(totals,))

    def scanning(self, totals: Tensor | None = None) -> Launch:
        if totals:
            self._carry_in(totals)
        with self._tiles() as (place, live):
            stores = self._kernel.rewritten(place).stores
            self._emitter.compute(*(store.value for store in stores))
            for store in stores:
                self._emitter.store(store.tensor, store.offset, store.value, live)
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
            self._scan(total, less(part, self._part), ZERO, 1)

    @contextmanager
    def _tiles(self) -> Iterator[tuple[Rewriter, Value]]:
        """Scans each tile of the block's part. Yields what places an expression there."""
        kernel, layout, prefix = self._kernel, self._layout, self._prefix
        steps = ceil_div(ceil_div(kernel.length, layout.tile), self._parts)
        with self._loop("step", steps) as step:
            run = ((self._part * steps + step) * layout.runs + self._u) * layout.team + self._member
            at = self._run.of(run, kernel.length)
            place = Rewriter({kernel.axes[0]: self._row.index, prefix.axis: at.index})
            place.done[prefix] = self._scan(place(prefix.term), at.live, self._u, layout.runs)
            yield place, op("logical_and", self._row.live, at.live)

    def _scan(self, term: Value, live: Value, u: Index, runs: int) -> Given:
        emitter, layout = self._emitter, self._layout
        at = (self._row_lane * runs + u) * layout.run + self._run.index
        terms, padded = Given(term.dtype, at.free), op("select", live, term, self._identity)
        emitter.compute(padded)
        emitter.line(f"{c_type(term.dtype)} terms[{layout.row_lanes * runs * layout.run}];")
        emitter.provide(terms, "terms", (), at)
        emitter.line(f"{emitter.each(terms)}{emitter.text(terms)} = {emitter.text(padded)};")
        is_exclusive = str(self._prefix.is_exclusive).lower()
        emitter.line(f"Scan::tile<{runs}, {layout.run}, {is_exclusive}>(terms, carries);")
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
