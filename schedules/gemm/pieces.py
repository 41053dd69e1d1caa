"""The epilogue of a product that is reduced piece by piece, and never stored.

On every main loop, eight neighbouring threads hold the 64 columns of a row's piece. A thin kernel
holds no whole piece, so it stores its sums, and a second launch runs the same epilogue on them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from relax_fuse.emit.emitter import Emitter, Given
from relax_fuse.emit.launch import Launch
from relax_fuse.emit.padding import check_only_where
from relax_fuse.emit.spelling import Parameters, c_type, literal
from relax_fuse.emit.tiling import Lanes, position
from relax_fuse.ir.axes import size
from relax_fuse.ir.conditions import all_of
from relax_fuse.ir.index import ONE, ZERO, Index, Var, as_index, ceil_div, clamped
from relax_fuse.ir.node import Node, Rewriter, find
from relax_fuse.ir.pieces import PIECE, OfPiece, RunnerUp, starts_piece
from relax_fuse.ir.positions import index_of
from relax_fuse.ir.value import TRUE, Op, Tensor, Value, cast, const, identity, less, load, op
from relax_fuse.kinds.gemm import GemmKernel
from relax_fuse.kinds.kernel import Store
from relax_fuse.target.options import Options

from .problem import Problem, read_problem

_ROWS, _ROW_STEP, _LANES = 4, 4, 8
_TEAM = PIECE // _LANES
_THREADS = 128


def emit_reducing(
    emitter: Emitter, problem: Problem, rows: Index, columns: Index, batch: Mapping[Var, Index]
) -> None:
    """The body of `epilogue(batch, m, n)`. `rows` and `columns` are M and N in whole tiles."""
    first_row = emitter.argument("m", rows - _ROW_STEP * (_ROWS - 1))
    vector, u = emitter.argument("n", columns // _LANES), emitter.unroll("u", _ROWS)
    work = _Work(emitter, problem.kernel, batch, first_row + u * _ROW_STEP, u, vector)
    arriving = [Given(problem.sum_dtype, u.free | work.own.free) for _ in problem.products]
    for product, given in zip(problem.products, arriving, strict=True):
        work.place.done[product] = cast(given, product.dtype)
    check_only_where(work.place, problem.kernel.roots, problem.products, work.live)
    emitter.fetch(work.roots, without=[*arriving, *work.totals.values()])
    with emitter.block("return [=](const auto& sums) {", "};"):
        for number, given in enumerate(arriving):
            emitter.provide(given, f"sums[{number}]", u.free, work.own)
        work.finish()


def through_scratch(
    problems: Sequence[Problem], most: int, options: Options
) -> tuple[list[Problem], list[Tensor], list[Launch]]:
    """For up to `most` rows: what the thin kernel computes, its scratch, and the launches after."""
    storing, scratch, after = list(problems), list[Tensor](), []
    for at, problem in enumerate(problems):
        if not (kernel := problem.kernel).reduces_pieces:
            continue
        batch, m, n = kernel.axes
        pitch = ceil_div(n.extent, _LANES) * _LANES
        offset = ((ZERO if batch.extent is ONE else batch) * most + m) * pitch + n
        shape = batch.extent, as_index(most), pitch
        tensors = {x: Tensor("sums", shape, problem.sum_dtype) for x in problem.products}
        stores = tuple(Store(x, offset, cast(sums, x.dtype)) for sums, x in tensors.items())
        loads = {sums: cast(load(x, [offset]), sums.dtype) for sums, x in tensors.items()}
        storing[at] = read_problem(replace(kernel, stores=stores), options)
        scratch += tensors.values()
        after.append(_on_its_own(kernel.rewritten(Rewriter(loads))))
    return storing, scratch, after


def _on_its_own(kernel: GemmKernel) -> Launch:
    batch, m, n = kernel.axes
    vectors, rows = ceil_div(n.extent, PIECE) * _TEAM, size([batch, m])
    emitter, across = Emitter(Parameters(kernel.outputs)), ceil_div(vectors, _THREADS)
    block, thread = emitter.place(rows * across, _THREADS)
    row, vector = block // across, block % across * _THREADS + thread
    batches = {batch: ZERO if batch.extent is ONE else row // m.extent}
    work = _Work(emitter, kernel, batches, row % m.extent, ZERO, vector)
    emitter.fetch(work.roots, without=work.totals.values())
    work.finish()
    return Launch(
        "reduced in pieces",
        emitter.parameters,
        emitter.lines,
        rows * across,
        _THREADS,
        headers=("cuda/reduce.cuh",),
    )


class _Work:
    """What a thread does with one vector of columns in each of the rows that `u` runs through."""

    def __init__(
        self,
        emitter: Emitter,
        kernel: GemmKernel,
        batch: Mapping[Var, Index],
        row: Index,
        u: Index,
        vector: Index,
    ) -> None:
        _, m, n = kernel.axes
        self._emitter, self._kernel, self._u, self._vector = emitter, kernel, u, vector
        lanes = Lanes.unroll(emitter, _LANES, n.extent)
        self.own = lanes.index
        self._row, self._column = position(row, ZERO, 1, m.extent), lanes.of(vector, n.extent)
        self.live = op("logical_and", self._row.live, self._column.live)
        self._piece = piece = position(vector // _TEAM, ZERO, 1, ceil_div(n.extent, PIECE))
        self.totals = {x: Given(x.dtype, u.free) for x in find(OfPiece, kernel.roots)}
        places: dict[Node, Node] = {
            m: self._row.index,
            n: self._column.index,
            n // PIECE: piece.index,
            starts_piece(n): op("logical_and", piece.live, less(vector % _TEAM, ONE)),
        }
        self.place = Rewriter({**batch, **places, **self.totals})

    @property
    def roots(self) -> list[Node]:
        return [*map(self.place, [*self._kernel.roots, *(x.body for x in self.totals)])]

    def finish(self) -> None:
        emitter, place, n = self._emitter, self.place, self._kernel.axes[2]
        for state, total in self.totals.items():
            name, t = emitter.declare(total, c_type(total.dtype)), c_type(total.dtype)
            start = literal(identity(state.combine, total.dtype))
            emitter.line(f"{emitter.each(total)}{emitter.text(total)} = {start};")
            term, live = place(state.body), self._column.live
            if isinstance(state, RunnerUp):
                # Less the winner, the terms below it wrap round to above the others.
                padded = op("select", live, term, const(0, term.dtype))
                term, live = op("sub", padded, place(state.winner)), TRUE
            emitter.accumulate(total, state.combine, term, [self.own], live)
            combine = f"[]({t} a, {t} b) {{ return {state.combine}(a, b); }}"
            emitter.line(f"all_reduce<{_TEAM}, 1, {_TEAM}, {_TEAM}>({name}, {combine});")
            if isinstance(state, RunnerUp):
                winner = emitter.text(place(state.winner))
                emitter.line(f"{emitter.each(total)}{emitter.text(total)} += {winner};")
        picks = [store for store in self._kernel.stores if store.mask is not starts_piece(n)]
        for tensor in self._kernel.outputs:
            if states := [x for x in self._kernel.stores if x.tensor is tensor and x not in picks]:
                self._store_side_by_side(states)
        if picks:
            self._pick(picks)

    def _store_side_by_side(self, states: Sequence[Store]) -> None:
        """Each member of the team stores one, so that they reach memory together."""
        first, member = states[0], self._vector % _TEAM
        assert len(states) <= _TEAM
        assert all(state.offset is first.offset + at for at, state in enumerate(states))
        value, *others = (self.place(state.value).value for state in states)
        for at, other in enumerate(others, 1):
            value = op("select", less(member, as_index(at)), value, other)
        live = all_of([self._row.live, self._piece.live, less(member, as_index(len(states)))])
        offset = self.place(first.offset) + clamped(member, as_index(len(states)))
        self._emitter.store(first.tensor, offset, value, live)

    def _pick(self, picks: Sequence[Store]) -> None:
        """Few threads hold a picked element, so one branch spares the others a test of each."""
        emitter, place, first = self._emitter, self.place, self._vector * _LANES
        holds_any = Given("bool", ())
        emitter.line(f"{emitter.declare(holds_any, 'bool')} = false;")
        for store in picks:
            column = place(_picked_column(store.mask))
            holds = op("logical_and", less(first, column + 1), less(column, first + _LANES))
            emitter.accumulate(holds_any, "logical_or", holds, [self._u])
        with emitter.block(f"if ({emitter.text(holds_any)}) {{"):
            for store in picks:
                emitter.store(store.tensor, place(store.offset), place(store.value), self.live)


def _picked_column(mask: Value) -> Index:
    assert isinstance(mask, Op) and mask.name == "eq"
    column = index_of(mask.args[1])
    assert column is not None
    return column
