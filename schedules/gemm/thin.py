"""Products with few rows, which run at the speed at which their weights can be read.

One launch may hold several products, each on blocks of its own, and a prologue: a small row kernel
that makes their left operand, and that every block repeats in its shared memory.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from relax_fuse.emit.emitter import Emitter, Given
from relax_fuse.emit.launch import Frame, Launch, with_room_for_static
from relax_fuse.emit.overwriting import leave_to_owners
from relax_fuse.emit.padding import check_only_where
from relax_fuse.emit.spelling import Parameters, c_type
from relax_fuse.emit.tiling import Lanes, position
from relax_fuse.ir.axes import estimate
from relax_fuse.ir.index import ONE, ZERO, Index, Var, as_index, ceil_div, clamped, total
from relax_fuse.ir.node import Rewriter, find
from relax_fuse.ir.value import Load, Tensor, Value, cast, const, less, op
from relax_fuse.kinds.kernel import Kernel
from relax_fuse.target.hardware import VECTOR_BYTES
from relax_fuse.target.options import Options

from ..row import emit_in_one_block
from . import thin_tiles
from .problem import Problem
from .thin_tiles import ThinTiling, is_on_tensor_cores, sum_dtype, weight_loads


@dataclass(frozen=True)
class Prologue:
    kernel: Kernel
    rows: int

    @property
    def shared_bytes(self) -> int:
        (tensor,), (row,) = self.kernel.outputs, self.kernel.axes
        size = self.rows * estimate(tensor.size // row.extent) * tensor.itemsize
        return math.ceil(size / VECTOR_BYTES) * VECTOR_BYTES


def schedule_thin(
    problems: Sequence[Problem],
    rows: int,
    settled: Collection[Tensor],
    options: Options,
    prologue: Kernel | None = None,
) -> Launch:
    """M is at most `rows`. Weights among `settled` load before the previous kernel ends."""
    hardware = options.hardware
    tilings = thin_tiles.choose(problems, rows, hardware, has_prologue=prologue is not None)
    ahead = Prologue(prologue, rows) if prologue else None
    stored = [x.kernel for x in problems] + ([prologue] if prologue else [])
    emitter = Emitter(
        Parameters(list(dict.fromkeys(x for kernel in stored for x in kernel.outputs)))
    )
    counts = [_blocks(*pair) for pair in zip(problems, tilings, strict=True)]
    block, thread = emitter.place(total(counts), tilings[0].threads)
    start, is_early = ZERO, hardware.overlaps_launches and bool(settled)
    is_early &= all(x.tensor in settled for p in problems for x in _right_loads(p))
    for problem, tiling, count in zip(problems, tilings, counts, strict=True):
        with _blocks_from(emitter, block, start, count) as own:
            _Writer(emitter, _Place(problem, tiling, own, thread)).write(is_early, ahead, options)
        start += count

    pairs = list(zip(problems, tilings, strict=True))
    notes = [
        f"thin {'mma.sync' if is_on_tensor_cores(problems[0]) else 'plain'} {tilings[0]}",
        *[f"{len(problems)} products in one launch"] * (len(problems) > 1),
        *["each block makes the left operand"] * bool(prologue),
        *["weights load early"] * is_early,
    ]
    staged = prologue.outputs if prologue else []
    sums = max(tiling.shared_bytes(problem) for problem, tiling in pairs)
    return Launch(
        ", ".join(notes),
        emitter.parameters,
        emitter.lines,
        block.extent,
        tilings[0].threads,
        headers=("gemm/thin.cuh",),
        shared_bytes=with_room_for_static(ahead.shared_bytes + sums) if ahead else sums,
        blocks_per_sm=min(thin_tiles.blocks_per_sm(*pair) for pair in pairs),
        cluster=tilings[0].cluster,
        has_prologue=True,
        frame=Frame(
            ["  extern __shared__ __align__(1024) u8 shared[];"],
            {x: f"reinterpret_cast<{c_type(x.dtype)}*>(shared)" for x in staged},
        ),
        few_rows=rows,
    )


def _right_loads(problem: Problem) -> list[Load]:
    return find(Load, [right.value for right in problem.rights])


def _tiles(problem: Problem, tiling: ThinTiling) -> tuple[Index, Index]:
    _, m, n, _ = problem.extents
    return ceil_div(m, tiling.rows), ceil_div(n, tiling.columns)


def _blocks(problem: Problem, tiling: ThinTiling) -> Index:
    down, across = _tiles(problem, tiling)
    return problem.extents[0] * down * across * tiling.cluster


@contextmanager
def _blocks_from(emitter: Emitter, block: Var, start: Index, count: Index) -> Iterator[Var]:
    """What is emitted inside runs on these blocks, numbered from zero."""
    if count is block.extent:
        yield block
        return
    emitter.compute(own := block - start, count)
    test = f"own_block >= 0 && own_block < {emitter.text(count)}"
    with emitter.block(f"if (const int own_block = {emitter.text(own)}; {test}) {{"):
        yield emitter.argument("own_block", count)


class _Place:
    """A block's tile, and a thread's part in it."""

    def __init__(self, problem: Problem, tiling: ThinTiling, block: Var, thread: Var) -> None:
        self.problem, self.tiling, self.thread = problem, tiling, thread
        batch, (down, across) = problem.kernel.axes[0], _tiles(problem, tiling)
        tile, self.rank = block // tiling.cluster, block % tiling.cluster
        self.batch = {batch: ZERO if batch.extent is ONE else tile // (down * across)}
        self.first_row = tile % down * tiling.rows
        self.first_column = tile // down % across * tiling.columns
        warp, team_size = thread // 32, 32 // tiling.teams
        self.team, self.member = thread % 32 // team_size, thread % team_size
        self.slice = warp % tiling.slices
        #: Within the tile.
        self.own_columns = (warp // tiling.slices * tiling.teams + self.team) * tiling.own


class _Writer:
    """One product's blocks."""

    def __init__(self, emitter: Emitter, place: _Place) -> None:
        self._emitter, self._place = emitter, place
        self._problem, self._tiling = problem, tiling = place.problem, place.tiling
        _, m, n = problem.kernel.axes
        self._group = emitter.unroll("group", tiling.groups)
        self._columns = Lanes.unroll(emitter, tiling.own, n.extent, "own_")
        self._vector = emitter.unroll("vector", tiling.vectors)
        self._terms = Lanes.unroll(emitter, tiling.lanes, problem.left.k.extent)
        row = self._group * tiling.rows_per_group + place.team % tiling.rows_per_group
        first = (place.first_column + place.own_columns) // tiling.own
        self._axes = {
            **place.batch,
            m: clamped(place.first_row + row, m.extent),
            n: self._columns.of(first, n.extent).index,
        }
        self._first_step = place.rank * tiling.slices + place.slice
        emitter.read_once.update(x.tensor for x in weight_loads(problem) if n in x.free)

    def write(self, is_early: bool, prologue: Prologue | None, options: Options) -> None:
        emitter, problem, tiling = self._emitter, self._problem, self._tiling
        kind = "TensorCoreSums" if is_on_tensor_cores(problem) else "PlainSums"
        shape = f"{tiling.teams}, {len(problem.rights) * tiling.own}, {tiling.groups}"
        emitter.line(f"gemm::{kind}<{c_type(problem.dtype)}, {shape}> sums;")
        first = self._operands(self._first_step)
        if not is_early:
            emitter.line("await_previous();")
        emitter.fetch(first[1:])
        if is_early:
            emitter.line("await_previous();")
        if prologue:
            emit_in_one_block(emitter, prologue.kernel, self._place.thread, prologue.rows, options)
            emitter.line("__syncthreads();")
        emitter.fetch(first[:1])
        epilogue = _Epilogue(emitter, self._place)
        self._multiply(first)
        self._other_steps()
        epilogue.write(prologue.shared_bytes if prologue else 0)

    def _operands(self, step: Index) -> list[Value]:
        """The left one and the right ones. Both sides are zero past the end, lest one be NaN."""
        tiling, k = self._tiling, self._problem.left.k
        vector = (step * tiling.vectors + self._vector) * (32 // tiling.teams) + self._place.member
        term = self._terms.of(vector, k.extent)
        place, zero = Rewriter({**self._axes, k: term.index}), const(0, self._problem.dtype)
        return [op("select", term.live, place(x.value), zero) for x in self._problem.operands]

    def _other_steps(self) -> None:
        emitter, tiling = self._emitter, self._tiling
        slices = tiling.slices * tiling.cluster
        rounds = math.ceil(estimate(self._problem.extents[3]) / (tiling.depth * slices))
        if rounds < 2:
            return
        later = Var("round", rounds - 1)
        step = (later + 1) * slices + self._first_step
        operands = self._operands(step)
        is_inside = less(step * tiling.depth, self._problem.extents[3])
        emitter.hoist([*operands, is_inside], [later])
        emitter.line('_Pragma("unroll 1")')
        with emitter.block(f"for (int round = 0; round < {rounds - 1}; ++round) {{"):
            emitter.name(later)
            emitter.compute(is_inside)
            emitter.line(f"if (!{emitter.text(is_inside)}) break;")
            emitter.fetch(operands[::-1])
            self._multiply(operands)

    def _multiply(self, operands: Sequence[Value]) -> None:
        emitter, tiling, (left, *rights) = self._emitter, self._tiling, operands
        term = self._vector * tiling.lanes + self._terms.index
        terms, own = tiling.vectors * tiling.lanes, len(rights) * tiling.own
        rows = [("left", self._group, left)]
        rows += [
            ("weights", self._columns.index + at * tiling.own, x) for at, x in enumerate(rights)
        ]
        with emitter.block("{"):
            emitter.compute(*operands)
            arrays = f"left[{tiling.groups}][{terms}], weights[{own}][{terms}]"
            emitter.line(f"{c_type(left.dtype)} {arrays};")
            for name, row, value in rows:
                element = f"{name}[{emitter.text(row)}][{emitter.text(term)}]"
                emitter.line(f"{emitter.each(row, term)}{element} = {emitter.text(value)};")
            emitter.line("sums.add(weights, left);")


class _Epilogue:
    """The threads of a cluster deal out a tile's results, and add up the slices of each."""

    def __init__(self, emitter: Emitter, place: _Place) -> None:
        self._emitter, self._place = emitter, place
        problem, tiling = place.problem, place.tiling
        threads = tiling.threads * tiling.cluster
        _, m, n = problem.kernel.axes
        results = int(min(tiling.rows, m.extent.hi)) * tiling.columns
        u = emitter.unroll("result", math.ceil(results / threads))
        result = u * threads + place.rank * tiling.threads + place.thread
        at = position(result, ZERO, 1, as_index(results))
        self._row, self._column = at.index // tiling.columns, at.index % tiling.columns
        row = position(place.first_row + self._row, ZERO, 1, m.extent)
        column = position(place.first_column + self._column, ZERO, 1, n.extent)
        self._live = op("logical_and", at.live, op("logical_and", row.live, column.live))
        self._sums = [Given(sum_dtype(problem), at.index.free) for _ in problem.products]
        placed = Rewriter({**place.batch, m: row.index, n: column.index})
        for product, given in zip(problem.products, self._sums, strict=True):
            placed.done[product] = cast(given, product.dtype)
        leave_to_owners(placed, problem.kernel.stores, lambda _: self._live)
        check_only_where(placed, problem.kernel.roots, problem.products, self._live)
        self._stores = [(s, placed(s.offset), placed(s.value)) for s in problem.kernel.stores]
        self._roots = [node for store in self._stores for node in store[1:]]
        if results <= 2 * threads:
            # These few loads then wait under the main loop.
            emitter.fetch(self._roots, without=self._sums)

    def write(self, start: int) -> None:
        emitter, place = self._emitter, self._place
        problem, tiling = place.problem, place.tiling
        emitter.fetch(self._roots, without=self._sums)
        emitter.compute(place.slice, place.own_columns, self._row, self._column, self._live)
        element = c_type(sum_dtype(problem))
        shape = (tiling.rows, len(self._sums), tiling.columns, tiling.slices, tiling.cluster)
        config = ", ".join(map(str, (element, *shape, tiling.shared_bytes(problem))))
        emitter.line(f"const gemm::SharedSums<{config}> slices{{shared + {start}}};")
        where = f"{emitter.text(place.slice)}, {emitter.text(place.own_columns)}"
        emitter.line(f"slices.gather<{tiling.own}>(sums, {where});")
        for part, given in enumerate(self._sums):
            emitter.declare(given, element)
            read = f"slices.total({emitter.text(self._row)}, {part}, {emitter.text(self._column)})"
            emitter.line(f"{emitter.each(given)}{emitter.text(given)} = {read};")
        for store, offset, value in self._stores:
            emitter.store(store.tensor, offset, value, self._live, adds=store.onto is not None)
        emitter.line("slices.close();")
