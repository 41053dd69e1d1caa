"""Kernels in which a team of threads shares a row: reductions, norms and softmax.

A row that fits is loaded once and stays in registers through all of its reductions and stores,
be they those of a block or of a cluster. A longer one is streamed once for each round of reductions
that depend on one another. A peak and what is measured against it, as in softmax and argmax, are
one round.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from relax_fuse.emit.emitter import Emitter, Given
from relax_fuse.emit.launch import Launch
from relax_fuse.emit.overwriting import leave_to_owners
from relax_fuse.emit.spelling import Parameters, c_type, index_type, literal
from relax_fuse.emit.tiling import Position, position
from relax_fuse.ir import dtypes
from relax_fuse.ir.axes import estimate, power_of_two_at_least, power_of_two_at_most
from relax_fuse.ir.index import ONE, ZERO, Axis, Index, Role, Var, as_index, ceil_div
from relax_fuse.ir.node import Node, Rewriter, find, substitute
from relax_fuse.ir.peaks import AgainstPeak
from relax_fuse.ir.value import TRUE, Op, Reduce, Value, before_widening, const, identity, less, op
from relax_fuse.kinds.kernel import Kernel, Store
from relax_fuse.target.options import Options

from .layout import (
    Layout,
    choose_layout,
    column_lanes,
    held_vectors,
    registers_per_element,
    row_start,
    runs_across,
)
from .rounds import followers_of_peaks, rounds_of

#: Symbolic rows up to these lengths get a kernel that keeps them in registers.
_SYMBOLIC_LENGTHS = (256, 1024, 4096)


def schedule_row(kernel: Kernel, options: Options, *, is_main: bool = True) -> list[Launch]:
    """One launch, or for a symbolic row length one for each range of it."""
    columns = _columns_of(kernel)
    symbolic = [column.extent for column in columns if column.extent.constant is None]
    is_across = runs_across(kernel, columns[0])
    lengths = _SYMBOLIC_LENGTHS if is_main else _SYMBOLIC_LENGTHS[1:2]
    launches = []
    remaining: Value = TRUE
    for longest in (*(lengths if len(symbolic) == 1 and not is_across else ()), None):
        layout = choose_layout(kernel, columns[0], longest, options)
        fits: Value = TRUE
        if longest:
            fits = op(
                "logical_and", less(ZERO, symbolic[0]), less(symbolic[0], as_index(longest + 1))
            )
        launch = _launch(kernel, layout, options)
        launches.append(replace(launch, condition=op("logical_and", remaining, fits)))
        remaining = op("logical_and", remaining, op("logical_not", fits))
    return launches


def emit_in_one_block(
    emitter: Emitter, kernel: Kernel, thread: Var, rows: int, options: Options
) -> None:
    """All of `kernel`, which has at most `rows` rows, within the block of another."""
    teams = power_of_two_at_least(rows)
    layout = Layout(int(thread.extent.hi) // teams, teams, row_lanes=1, is_across=False)
    _RowWriter(emitter, kernel, layout, ZERO, thread, options).write()


class RowShares:
    """`kernel` in shares of so many `points`, or rows, each for a block of another kernel's."""

    def __init__(self, kernel: Kernel, threads: int, options: Options) -> None:
        column = _columns_of(kernel)[0]
        vectors = power_of_two_at_most(column.extent.hi / column_lanes(kernel, column))
        self._kernel, self._options, self._team = kernel, options, math.gcd(vectors, threads)
        self.points = threads // self._team

    @staticmethod
    def can_cut(kernel: Kernel) -> bool:
        return not runs_across(kernel, _columns_of(kernel)[0])

    def emit(
        self, emitter: Emitter, share: Index, thread: Var, first: Callable[[Sequence[Node]], None]
    ) -> None:
        """`first` is given what the share will hold in registers, before any of that is loaded."""
        layout = Layout(self._team, self.points, row_lanes=1, is_across=False)
        writer = _RowWriter(emitter, self._kernel, layout, share, thread, self._options)
        first(writer.placed_loads() if writer.holds_rows else [])
        writer.write()


def _columns_of(kernel: Kernel) -> list[Axis]:
    """The longest first."""
    columns = [axis for axis in find(Axis, kernel.roots) if axis.role is Role.COLUMN]
    return sorted(columns, key=lambda c: -estimate(c.extent)) or [Axis.of(Role.COLUMN, ONE)]


def _launch(kernel: Kernel, layout: Layout, options: Options) -> Launch:
    emitter, threads = Emitter(Parameters(kernel.outputs)), layout.threads
    blocks = ceil_div(kernel.axes[0].extent // layout.row_lanes, layout.teams) * layout.blocks
    block, thread = emitter.place(blocks, threads)
    in_cluster = block % layout.blocks * threads + thread
    writer = _RowWriter(emitter, kernel, layout, block // layout.blocks, in_cluster, options)
    writer.write()
    schedule = (
        f"teams of {layout.team}, {'across' if layout.is_across else 'along'} memory, "
        f"{'held in registers' if writer.holds_rows else 'streamed'}"
    )
    is_cluster = layout.blocks > 1
    return Launch(
        schedule + f" by clusters of {layout.blocks}" * is_cluster,
        emitter.parameters,
        emitter.lines,
        blocks,
        threads,
        headers=("row/cluster_team.cuh" if is_cluster else "cuda/reduce.cuh",),
        cluster=layout.blocks,
    )


@dataclass(frozen=True)
class _Columns:
    """How a team covers a column axis: `unroll` vectors a thread, in each of `steps` passes."""

    at: Position
    unrolled: tuple[Index, ...]
    step: Var | None
    #: What lies either side of the vectors, in a row that does not start on one.
    ends: _Columns | None = None


class _RowWriter:
    def __init__(
        self,
        emitter: Emitter,
        kernel: Kernel,
        layout: Layout,
        block: Index,
        thread: Index,
        options: Options,
    ) -> None:
        self._kernel, self._layout, self._options = kernel, layout, options
        self._emitter, columns = emitter, _columns_of(kernel)
        (row,) = kernel.axes
        self._threads = layout.threads
        #: Numbers the reductions that a cluster shares.
        self._shared = itertools.count()
        if layout.is_across:
            self._member, team = thread // layout.teams, thread % layout.teams
        else:
            self._member, team = thread % layout.team, thread // layout.team
        # Values pair up along the variable unrolled last, which should be the contiguous one.
        if not layout.is_across:
            self._row_lane = emitter.unroll("row_lane", layout.row_lanes, lanes=True)
        first = position(block * layout.teams + team, ZERO, 1, row.extent).index
        self._columns: dict[Var, _Columns] = {
            x: self._cover(x, at, first) for at, x in enumerate(columns)
        }
        if layout.is_across:
            self._row_lane = emitter.unroll("row_lane", layout.row_lanes, lanes=True)
        self._row = position(
            block * layout.teams + team, self._row_lane, layout.row_lanes, row.extent
        )
        mapping = {column: cover.at.index for column, cover in self._columns.items()}
        self._place = Rewriter({row: self._row.index, **mapping})
        ends = {column: x.ends.at.index for column, x in self._columns.items() if x.ends}
        self._place_ends = Rewriter({row: self._row.index, **ends})
        leave_to_owners(self._place, kernel.stores, lambda s: self._is_mine(self._cover_of(s)))

    @property
    def holds_rows(self) -> bool:
        return all(cover.step is None for cover in self._columns.values())

    def placed_loads(self) -> list[Value]:
        """Those along the row and its columns alone, whose addresses need no reduction."""
        axes = {*self._kernel.axes, *self._columns}
        loads = (x for x in self._kernel.loads if x.free <= axes and not find(Reduce, [x]))
        return list(map(self._place, loads))

    def write(self) -> None:
        if (blocks := self._layout.blocks) > 1:
            count = sum(x.axis.role is Role.COLUMN for x in self._kernel.reductions)
            self._emitter.line(f"const ClusterTeam<{blocks}, {self._threads}, {count}> team;")
        with self._emitter.checks_last():
            streamed = [column for column, cover in self._columns.items() if cover.step]
            followers = followers_of_peaks(self._kernel, streamed)
            for reductions in rounds_of(self._kernel, followers):
                self._reduce(reductions, [x for x in followers if x.peak in reductions])
            for cover in (*self._columns.values(), None):
                if stores := [s for s in self._kernel.stores if self._cover_of(s) is cover]:
                    self._store(stores, cover)

    def _cover(self, column: Var, number: int, row: Index) -> _Columns:
        layout, emitter, extent = self._layout, self._emitter, column.extent
        lanes = 1 if layout.is_across else column_lanes(self._kernel, column)
        if start := None if layout.is_across else row_start(self._kernel, column):
            # So many vectors lie inside the row wherever it starts.
            extent = (extent - (lanes - 1)) // lanes * lanes
        length = extent.constant or layout.longest
        # The largest blocks have half the registers for each thread.
        most = held_vectors(lanes * layout.row_lanes * (2 if self._threads > 512 else 1))
        most = min(most, layout.room or most)
        unroll = math.ceil(length / (lanes * layout.team)) if length else most + 1
        step = None
        if unroll > most:
            is_heavy = registers_per_element(self._kernel, column) > 2
            unroll = max(held_vectors(lanes * layout.row_lanes) // (4 if is_heavy else 2), 1)
            if extent.constant:  # A shorter step may leave fewer threads idle in the last.
                each = math.ceil(extent.constant / (lanes * layout.team))
                unroll = min(range(unroll, unroll // 2, -1), key=lambda n: math.ceil(each / n) * n)
            step = Var(f"step{number}", ceil_div(extent // lanes, unroll * layout.team))
        u = emitter.unroll(f"u{number}", unroll)
        lane = emitter.unroll(f"lane{number}", lanes, lanes=True)
        vector = ((step or ZERO) * unroll + u) * layout.team + self._member
        at = position(vector, lane, lanes, extent)
        if start is None:
            return _Columns(at, (u, lane), step)
        start = substitute(start, {self._kernel.axes[0]: row})
        head, rest = ceil_div(start, lanes) * lanes - start, column.extent - extent
        end = emitter.unroll("end", math.ceil(rest.hi / layout.team))
        past = position(end * layout.team + self._member, ZERO, 1, rest)
        ends = replace(past, index=(head + extent + past.index) % column.extent)
        middle = replace(at, index=head + at.index)
        return _Columns(middle, (u, lane), step, _Columns(ends, (end, ZERO), None))

    def _pieces(self, cover: _Columns | None) -> list[tuple[Any, Rewriter]]:
        """The covers that make up a column axis, each with what places an expression on it."""
        ends = [(cover.ends, self._place_ends)] if cover and cover.ends else []
        return [*ends, (cover, self._place)]

    def _cover_of(self, store: Store) -> _Columns | None:
        return next((x for column, x in self._columns.items() if column in store.free), None)

    @contextmanager
    def _sweep(self, cover: _Columns | None, roots: Sequence[Node]) -> Iterator[None]:
        """Runs what is emitted inside over the whole of a column axis."""
        emitter = self._emitter
        if cover is None or cover.step is None:
            emitter.compute(*roots)
            yield
            return
        step = cover.step
        emitter.hoist([*roots, step.extent], [step])
        count = emitter.text(step.extent)
        name = step.name
        with emitter.block(
            f"for ({index_type(step.extent)} {name} = 0; {name} < {count}; ++{name}) {{"
        ):
            emitter.name(step)
            emitter.compute(*roots)
            yield

    def _reduce(self, reductions: Sequence[Reduce], followers: Sequence[AgainstPeak]) -> None:
        """Reductions over one column axis, none of which needs another's result, and those that
        keep up with a peak among them."""
        emitter = self._emitter
        everything = [*reductions, *(follower.reduction for follower in followers)]
        totals: dict[Value, Value] = {
            x: emitter.accumulator(x, self._row_lane.free) for x in everything
        }
        for cover, place in self._pieces(self._columns[reductions[0].axis]):
            terms = [place(reduction.body) for reduction in reductions]
            with self._sweep(cover, terms):
                for reduction, term in zip(reductions, terms, strict=True):
                    if following := [x for x in followers if x.peak is reduction]:
                        self._keep_up(reduction, following, totals, cover, place)
                    elif reduction.combine == "add" and (halves := self._half_factors(term, cover)):
                        self._dot_on_tensor_cores(totals[reduction], *halves, cover)
                    else:
                        over = cover.unrolled, cover.at.live
                        emitter.accumulate(totals[reduction], reduction.combine, term, *over)
        own = {x: self._copy(x.base(totals[x.peak])) for x in followers}
        for reduction in reductions:
            self._share(reduction, totals[reduction])
        for follower in followers:
            total = totals[follower.reduction]
            self._assign(total, follower.rebased(total, own[follower], totals[follower.peak]))
            self._share(follower.reduction, total)

    def _keep_up(
        self,
        peak: Reduce,
        followers: Sequence[AgainstPeak],
        totals: Mapping[Value, Value],
        cover: _Columns,
        place: Rewriter,
    ) -> None:
        """Raises this thread's peak by its next scores, and measures them against that."""
        emitter, score, over = self._emitter, place(peak.body), (cover.unrolled, cover.at.live)
        old, new = self._copy(totals[peak]), self._copy(totals[peak])
        emitter.accumulate(new, peak.combine, score, *over)
        for follower in followers:
            total, base = self._copy(totals[follower.reduction]), follower.base(new)
            self._assign(total, follower.rebased(total, follower.base(old), base))
            term = place(follower.term(follower.score, base))
            emitter.accumulate(total, follower.reduction.combine, term, *over)
            self._assign(totals[follower.reduction], total)
        self._assign(totals[peak], new)

    def _copy(self, value: Value) -> Value:
        """A variable of its own, since the emitter takes what it has computed to stay as it was."""
        copy = Given(value.dtype, self._row_lane.free)
        self._emitter.declare(copy, c_type(copy.dtype))
        self._assign(copy, value)
        return copy

    def _assign(self, variable: Value, value: Value) -> None:
        emitter = self._emitter
        emitter.compute(value)
        emitter.line(f"{emitter.each(variable)}{emitter.text(variable)} = {emitter.text(value)};")

    def _share(self, reduction: Reduce, total: Value) -> None:
        """Combines the members' totals, which then stand for `reduction`."""
        layout, t = self._layout, c_type(total.dtype)
        combine = f"[]({t} a, {t} b) {{ return {reduction.combine}(a, b); }}"
        if layout.blocks > 1:
            start = literal(identity(reduction.combine, total.dtype))
            arguments = f"{self._emitter.array(total)}, {start}, {combine}"
            self._emitter.line(f"team.reduce<{next(self._shared)}, {t}>({arguments});")
        elif layout.team > 1:
            stride = layout.teams if layout.is_across else 1
            shape = f"{layout.team}, {stride}, {self._threads}, {self._options.hardware.warp_size}"
            self._emitter.line(f"all_reduce<{shape}>({self._emitter.array(total)}, {combine});")
        self._place.done[reduction] = self._place_ends.done[reduction] = total

    def _half_factors(self, term: Value, cover: _Columns) -> tuple[Value, Value] | None:
        """The rows and their common vector, where several rows of halves are dotted with one."""
        lanes = cover.unrolled[1].hi + 1
        fits = self._layout.row_lanes % 2 == 0 and self._layout.team >= 4 and lanes % 4 == 0
        if not (
            fits and self._options.hardware.has_mma and isinstance(term, Op) and term.name == "mul"
        ):
            return None
        vector, rows = sorted(
            map(before_widening, term.args), key=lambda x: self._row_lane in x.free
        )
        if (
            rows.dtype != vector.dtype
            or rows.dtype not in dtypes.HALVES
            or self._row_lane in vector.free
        ):
            return None
        zero = const(0, rows.dtype)
        return op("select", cover.at.live, rows, zero), op("select", cover.at.live, vector, zero)

    def _dot_on_tensor_cores(
        self, total: Value, rows: Value, vector: Value, cover: _Columns
    ) -> None:
        """Widening and multiplying each element would cost as much as unpacking it did."""
        emitter, row, (u, lane) = self._emitter, self._row_lane, cover.unrolled
        assert isinstance(row, Var) and isinstance(lane, Var)

        def four(value: Value, offset: int) -> str:
            places = ({row: f"(r + {offset})", lane: f"(4 * i + {n})"} for n in range(4))
            return "{" + ", ".join(emitter.text_at(value, place) for place in places) + "}"

        emitter.compute(rows, vector)
        with emitter.block(f"RF_EACH_PAIR(r, {self._layout.row_lanes}) {{"):
            emitter.line(f"TwoDots<{c_type(rows.dtype)}> dots;")
            loops = f"{emitter.each(u)}RF_EACH(i, {(int(lane.hi) + 1) // 4}) "
            emitter.line(f"{loops}dots.add({four(rows, 0)}, {four(rows, 1)}, {four(vector, 0)});")
            sums = emitter.text_at(total, {row: "r + i"})
            emitter.line(f"RF_EACH(i, 2) {sums} = add({sums}, dots.share(i));")

    def _is_mine(self, cover: _Columns | None) -> Value:
        """Whether this thread stores its place in `cover`, or else what its row has one of."""
        is_mine = cover.at.live if cover else less(self._member, ONE)
        return op("logical_and", self._row.live, is_mine)

    def _store(self, stores: Sequence[Store], whole: _Columns | None) -> None:
        for cover, place in self._pieces(whole):
            placed = [(s.tensor, place(s.offset), place(s.value)) for s in stores]
            with self._sweep(cover, [node for store in placed for node in store[1:]]):
                for tensor, offset, value in placed:
                    self._emitter.store(tensor, offset, value, self._is_mine(cover))
