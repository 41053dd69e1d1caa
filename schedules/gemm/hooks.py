"""Writes the lambdas that fill the hooks of hooks.cuh, for any main loop."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from relax_fuse.emit.emitter import Emitter
from relax_fuse.emit.launch import TensorMap
from relax_fuse.ir.index import ONE, ZERO, Index, Var, ceil_div, clamped, extremum, total
from relax_fuse.ir.live import Range, coverage, live_range
from relax_fuse.ir.node import Rewriter, substitute
from relax_fuse.ir.value import TRUE

from .epilogue import LANES, emit_epilogue, run_of_columns
from .operands import OperandHooks, Route, Tiled
from .pieces import emit_reducing
from .problem import Problem


class Hooks:
    """`tile_m` by `tile_n` is a block's tile of each product; `cluster` blocks share a column.

    `siblings` have the same left operand, and their columns follow `problem`'s.
    """

    #: What `emit` defines, in the order in which every main loop takes it.
    NAMES = ("tiles", "steps_of", "a", "b", "epilogue")

    def __init__(
        self,
        emitter: Emitter,
        problem: Problem,
        tile_m: int,
        tile_n: int,
        cluster: int = 1,
        siblings: Sequence[Problem] = (),
    ) -> None:
        self.tensor_maps: list[TensorMap] = []
        self._emitter, self._problem, self._members = emitter, problem, [problem, *siblings]
        self._tile_m, self._tile_n, self._cluster = tile_m, tile_n, cluster
        _, m, _, k = problem.extents
        self._down = ceil_div(m, tile_m * cluster) * cluster
        self._across = total(map(self._tiles_across, self._members))
        self._steps = ceil_div(k, problem.depth)
        self._has_ranges = False

    @property
    def tile_count(self) -> Index:
        return self._problem.extents[0] * self._down * self._across

    def emit(
        self,
        routes: tuple[Route, ...],
        loaders: int,
        band: int,
        left_rows: int | None = None,
        *,
        may_end_short: bool = False,
    ) -> None:
        """`left_rows` is how many rows a stage holds of the left operand, if not a whole tile."""
        emitter, problem, (batch, m, n, _) = self._emitter, self._problem, self._problem.extents
        n = n if len(self._members) == 1 else self._across * self._tile_n
        emitter.compute(*problem.extents, self._steps)
        sizes = ", ".join(f"int({emitter.text(extent)})" for extent in (batch, m, n))
        shape = f"{self._tile_m * self._cluster}, {self._tile_n}, {band}"
        self._tiles(f"gemm::DenseTiles<{shape}>{{{sizes}}}")
        self._steps_of()
        operands = OperandHooks(emitter, self._batch, loaders)
        tiled = functools.partial(Tiled, steps=self._steps, may_end_short=may_end_short)
        operands.emit("a", tiled(problem.left, routes[0], left_rows or self._tile_m, self._down))
        self._each("b", "beside", 1, functools.partial(self._rights, operands, tiled, routes[1:]))
        self.tensor_maps = operands.tensor_maps
        self._each("epilogue", "epilogues_beside", self._tile_n // 8, self._any_epilogue)

    def _tiles_across(self, member: Problem) -> Index:
        return ceil_div(member.extents[2], self._tile_n)

    def _each(
        self, name: str, joiner: str, per_tile: int, define: Callable[[Problem, str], None]
    ) -> None:
        """Defines a hook for each member, and `name` for them side by side."""
        if len(self._members) == 1:
            return define(self._problem, name)
        joined = ""
        for at, member in reversed(list(enumerate(self._members))):
            define(member, own := f"{name}_of_{at}")
            width = self._emitter.text(self._tiles_across(member) * per_tile)
            joined = f"gemm::{joiner}({own}, {width}, {joined})" if joined else own
        self._emitter.line(f"const auto {name} = {joined};")

    def _rights(
        self,
        operands: OperandHooks,
        tiled: Callable[..., Tiled],
        routes: Sequence[Route],
        member: Problem,
        name: str,
    ) -> None:
        names = [name] if len(routes) == 1 else [f"{name}0", f"{name}1"]
        across = self._tiles_across(member)
        for own, right, route in zip(names, member.rights, routes, strict=True):
            operands.emit(own, tiled(right, route, self._tile_n, across, sharers=self._cluster))
        if len(routes) == 2:
            self._emitter.line(f"const auto {name} = gemm::paired({', '.join(names)});")

    def describe(self, routes: tuple[Route, ...]) -> str:
        kernel = self._problem.kernel
        padding = ", padding zeroed" if kernel.fills_padding else ", padding skipped"
        operands = f"operands {' and '.join(route.name.lower() for route in routes)}"
        ranges = ", dead steps of k skipped" if self._has_ranges else ""
        members = f", {len(self._members)} products in one launch" * (len(self._members) > 1)
        pieces = ", reduced in pieces" * any(x.kernel.reduces_pieces for x in self._members)
        return operands + ("" if kernel.live is TRUE else padding) + ranges + members + pieces

    def _tiles(self, dense: str) -> None:
        emitter, kernel = self._emitter, self._problem.kernel
        if kernel.live is TRUE:
            emitter.line(f"const auto tiles = {dense};")
            return
        grouped = f"gemm::grouped<{str(kernel.fills_padding).lower()}>({dense}"
        opening = f"const auto tiles = {grouped}, [=](int batch, int first, int last) {{"
        with emitter.block(opening, "});"):
            m = kernel.axes[1]
            rows = emitter.argument("first", m.extent), emitter.argument("last", m.extent)
            live = substitute(coverage(kernel.live, {m: rows}).may_hold, self._batch())
            emitter.compute(live)
            emitter.line(f"return {emitter.text(live)};")

    def _steps_of(self) -> None:
        emitter, problem, steps = self._emitter, self._problem, self._steps
        (_, m, n), k = problem.kernel.axes, problem.left.k
        # The blocks of a cluster share what they load, so they have one range between them.
        down, across = Var("m", self._down // self._cluster), Var("n", self._across)
        tile = {
            axis: (at * side, extremum("min", (at + 1) * side, axis.extent) - 1)
            for axis, at, side in (
                (m, down, self._tile_m * self._cluster),
                (n, across, self._tile_n),
            )
        }
        terms = live_range(problem.live_terms, k, tile)
        self._has_ranges = terms != Range(ZERO, k.extent)
        if not self._has_ranges:
            emitter.line(f"const gemm::AllSteps steps_of{{int({emitter.text(steps)})}};")
            return
        first = extremum("min", extremum("max", terms.first, ZERO) // problem.depth, steps - 1)
        end = extremum("max", extremum("min", ceil_div(terms.end, problem.depth), steps), first + 1)
        with emitter.block("const auto steps_of = [=](gemm::Tile tile) {", "};"):
            emitter.line("const int batch = tile.batch, m = tile.m, n = tile.n;")
            emitter.name(down)
            emitter.name(across)
            ends = list(map(Rewriter(self._batch()), (first, end)))
            emitter.compute(*ends)
            fields = ", ".join(f"int({emitter.text(x)})" for x in ends)
            emitter.line(f"return gemm::Steps{{{fields}}};")

    def _batch(self) -> dict[Var, Index]:
        batch = self._problem.kernel.axes[0]
        return {
            batch: ZERO if batch.extent is ONE else self._emitter.argument("batch", batch.extent)
        }

    def emit_scales(self, blocks: int) -> None:
        """Defines `scales`, for a thread that holds `blocks` blocks of fragments."""
        emitter, problem = self._emitter, self._problem
        if not problem.scales:
            emitter.line("const gemm::Unscaled scales{};")
            return
        _, m, n = problem.kernel.axes
        with emitter.block("const auto scales = [=](int batch, int m, int tile, int quad) {", "};"):
            first_row = emitter.argument("m", self._down * self._tile_m - 64 * (blocks - 1) - 8)
            tile, quad = emitter.argument("tile", self._across), emitter.argument("quad", 4)
            step = Var("step", self._steps)
            i, h = emitter.unroll("i", blocks), emitter.unroll("h", 2)
            j, e = emitter.unroll("j", self._tile_n // 8), emitter.unroll("e", 2)
            places = {
                m: clamped(first_row + i * 64 + h * 8, m.extent),
                n: clamped(tile * self._tile_n + j * 8 + quad * 2 + e, n.extent),
                problem.left.k: step * problem.depth,
            }
            left, *rights = map(Rewriter({**self._batch(), **places}), problem.scales)
            varies = any(right.free & (j.free | e.free | quad.free) for right in rights)
            column = j * 2 + e if varies else ZERO
            emitter.hoist([left, *rights], [step])
            with emitter.block("return [=](int step) {", "};"):
                emitter.name(step)
                emitter.compute(left, *rights)
                emitter.line(f"gemm::Scales<{blocks}, {len(rights)}, {int(column.hi) + 1}> all;")
                rows = f"all.left[{emitter.text(i)}][{emitter.text(h)}]"
                emitter.line(f"{emitter.each(i, h)}{rows} = {emitter.text(left)};")
                for part, right in enumerate(rights):
                    columns = f"all.right[{part}][{emitter.text(column)}]"
                    emitter.line(f"{emitter.each(column)}{columns} = {emitter.text(right)};")
                emitter.line("return all;")

    def _any_epilogue(self, problem: Problem, name: str) -> None:
        if not problem.kernel.reduces_pieces:
            return self._epilogue(problem, name)
        padded = self._down * self._tile_m, self._tiles_across(problem) * self._tile_n
        with self._emitter.block(f"const auto {name} = [=](int batch, int m, int n) {{", "};"):
            emit_reducing(self._emitter, problem, *padded, self._batch())

    def _epilogue(self, problem: Problem, name: str) -> None:
        kernel = problem.kernel
        _, m, n = kernel.axes
        is_drained = problem.uses_tensor_cores and len(self._members) == 1
        run = run_of_columns(kernel.stores, n) if is_drained else LANES
        if run == 1 and kernel.live is not TRUE:
            run = LANES  # Padding is filled four rows at a time.
        opening, closing = ("", "};") if run == LANES else (f"gemm::in_runs<{run}>(", "});")
        hook = f"const auto {name} = {opening}[=](int batch, int m, int n) {{"
        with self._emitter.block(hook, closing):
            emit_epilogue(
                self._emitter,
                kernel.stores,
                dict.fromkeys(problem.products, problem.sum_dtype),
                {m: self._down * self._tile_m, n: self._tiles_across(problem) * self._tile_n},
                self._batch(),
                is_stored=TRUE if kernel.fills_padding else kernel.live,
                run=run,
            )
