"""Writes the lambdas that fill the hooks of hooks.cuh, for any pass over keys."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from relax_fuse.emit.emitter import Emitter, Given
from relax_fuse.emit.launch import TensorMap
from relax_fuse.emit.padding import check_only_where
from relax_fuse.emit.spelling import c_type, literal
from relax_fuse.ir.index import ONE, ZERO, Index, Var, as_index, clamped
from relax_fuse.ir.node import Rewriter, find, postorder
from relax_fuse.ir.outcomes import FAINT
from relax_fuse.ir.value import Load, Op, Value, branch, const, less, op

from ..gemm.epilogue import emit_epilogue, staged_dtype
from ..gemm.operands import OperandHooks, Route, Tiled, route_of
from .keys import compared_in_32_bits, key_at
from .problem import Problem
from .quick import quickened
from .reach import Reach

#: How many tiles of a batch run together, sharing its keys: where all are equal, and where masks
#: make them unequal, so that the long ones should come early.
_EQUAL_BAND, _UNEQUAL_BAND = 256, 4
#: With no more batches than this, a wave holds several tiles of each in any order.
_FEW_BATCHES = 32
#: A score's own loads start ahead of its products if they fit in this many registers.
_EARLY_REGISTERS = 36
#: A row whose peak is this share of a finite mask, or more, is done again with nothing skipped.
_TRUSTED_SHARE = 1 / 16


class Hooks:
    """A block's tile of scores is `rows` by `keys`."""

    #: What `emit` defines, in the order in which every main loop takes it.
    NAMES = ("items", "reach", "q", "k", "values_of", "scoring")

    def __init__(
        self, emitter: Emitter, problem: Problem, rows: int, keys: int, *, has_tma: bool
    ) -> None:
        self.tensor_maps: list[TensorMap] = []
        self._emitter, self._problem, self._rows, self._keys = emitter, problem, rows, keys
        self._reach = Reach(problem, rows, keys)
        self._finished = _finished(problem)
        self.sum_dtype = staged_dtype(problem.kernel.stores, [self._finished])
        self.routes = [problem.route(x, has_tma=has_tma) for x in (problem.queries, problem.keys)]
        # Unused keys are cleared a line at a time.
        may_map = has_tma and not (self._reach.has_unused and problem.values.is_k_major)
        self.routes.append(problem.route(problem.values, has_tma=may_map))

    @property
    def item_count(self) -> Index:
        return self._problem.batch.extent * self._reach.tiles * self._problem.parts

    @property
    def shape(self) -> str:
        problem = self._problem
        sizes = self._rows, self._keys, problem.depth, problem.width
        kinds = problem.kernel.running.peak is not None, self._reach.may_redo, problem.is_quick
        fields = [c_type(problem.dtype), c_type(self.sum_dtype), *map(str, (*sizes, *kinds))]
        return f"attention::Shape<{', '.join(fields).lower()}>"

    def describe(self) -> str:
        problem = self._problem
        routes = dict.fromkeys(route.name.lower() for route in self.routes)
        notes = [f"{self._rows} x {self._keys} scores", f"operands {' and '.join(routes)}"]
        notes += ["a group's heads packed into rows"] * (problem.packing is not ONE)
        notes += [f"keys in {problem.parts.constant or 'several'} parts"] * bool(problem.part)
        return ", ".join([*notes, *self._reach.describe()])

    def emit(self, loaders: int) -> None:
        emitter, problem, reach = self._emitter, self._problem, self._reach
        counts = problem.batch.extent, reach.tiles, problem.parts
        emitter.compute(*counts)
        sizes = ", ".join(f"int({emitter.text(count)})" for count in counts)
        emitter.line(f"const attention::Items<{self._band()}> items{{{sizes}}};")
        reach.emit(emitter, self._batch, clears_unused=self.routes[2] is Route.MAPPED)
        self._operands(loaders)
        scale = self._scores()
        self._finish()
        self._epilogue()
        numbers = (literal(const(x, "float32")) for x in (scale, -FAINT * _TRUSTED_SHARE))
        hooks = ", ".join(["open", "finish", "epilogue", *numbers])
        emitter.line(f"const auto scoring = attention::scoring({hooks});")

    def _band(self) -> int:
        if not self._reach.skips:
            return _EQUAL_BAND
        is_sorted = not self._problem.kernel.summaries
        return 1 if is_sorted and self._problem.batch.extent.hi <= _FEW_BATCHES else _UNEQUAL_BAND

    def _batch(self) -> dict[Var, Index]:
        batch = self._problem.batch
        return {
            batch: ZERO if batch.extent is ONE else self._emitter.argument("batch", batch.extent)
        }

    def _operands(self, loaders: int) -> None:
        emitter, problem, reach = self._emitter, self._problem, self._reach
        hooks, line = OperandHooks(emitter, self._batch, loaders), problem.keys.depth
        blocks, steps = as_index(math.ceil(problem.depth / line)), reach.steps + 1
        hooks.emit("q", Tiled(problem.queries, self.routes[0], self._rows, reach.tiles, blocks))
        hooks.emit("k", Tiled(problem.keys, self.routes[1], self._keys, steps, blocks))
        with emitter.block("const auto values_of = [=](int m) {", "};"):
            values, route = problem.values, self.routes[2]
            if route is not Route.MAPPED:
                is_used = reach.is_used(emitter.argument("m", reach.tiles), problem.key)
                values = replace(
                    values, value=branch(is_used, values.value, const(0, problem.dtype))
                )
                route = route_of(values, has_tma=False)
            hooks.emit(
                "v", Tiled(values, route, problem.columns, ONE, steps * (self._keys // line))
            )
            emitter.line("return v;")
        self.tensor_maps = hooks.tensor_maps

    def _two_rows(self) -> tuple[Index, dict[Var, Index], Value]:
        """Which of a thread's rows, the kernel's axes there, and whether it has that row."""
        first = self._emitter.argument("row", self._reach.tiles * self._rows - 8)
        h, m = self._emitter.unroll("h", 2), self._problem.m
        row = first + h * 8
        return h, {**self._batch(), m: clamped(row, m.extent)}, less(row, m.extent)

    def _scores(self) -> float:
        """Returns the factor that is left to the exponential."""
        emitter, problem, keys = self._emitter, self._problem, self._keys
        running, masks, key = problem.kernel.running, problem.kernel.masks, problem.key
        with emitter.block("const auto open = [=](int batch, int row, int quad) {", "};"):
            quad = emitter.argument("quad", 4)
            h, places, has_row = self._two_rows()
            j, e = emitter.unroll("j", keys // 8), emitter.unroll("e", 2, lanes=True)
            unrolled = h.free | j.free | e.free
            dot, fragment = Given("float32", unrolled), j * 4 + h * 2 + e

            def at(step: Var, *, is_whole: bool) -> tuple[Rewriter, Value]:
                pair, lanes = j * 4 + quad, math.gcd(2, key.extent.factor)
                vector, lane = (pair, e) if lanes == 2 else (pair * 2 + e, ZERO)
                column = key_at(step, keys, vector, lane, lanes, key.extent)
                # Unclamped, a whole tile's loads share one address.
                index = step * keys + vector * lanes + lane if is_whole else column.index
                place = Rewriter({**places, key: index, running.dot: dot})
                live = op("logical_and", has_row, column.live)
                check_only_where(place, (masks.score, masks.plain_score), [running.dot], live)
                return place, column.live

            steps = Var("step", self._reach.steps + 1), Var("step", key.extent // keys)
            anywhere, exists = at(steps[0], is_whole=False)
            inside, _ = at(steps[1], is_whole=True)
            scale, (some, plain) = 1.0, (anywhere(masks.score), inside(masks.plain_score))
            if running.peak and problem.is_quick:
                scale, (some, plain) = _with_one_factor([some, plain], unrolled)
            dead = const(-math.inf if running.peak else 0, "float32")
            some = op("select", op("logical_and", anywhere(masks.visible), exists), some, dead)
            some, plain = (compared_in_32_bits(x, j.free | e.free) for x in (some, plain))
            emitter.hoist([some, plain], [*steps, dot, *j.free, *e.free])

            signature = f"bool is_partial, int step, f32 (&scores)[{keys // 2}], auto ready"
            with emitter.block(f"return [=]({signature}) {{", "};"):
                emitter.provide(dot, "scores", (), fragment)
                cases = [("if (is_partial)", some, steps[0]), ("else", plain, steps[1])]
                has_loads = [_loads_early(score, step, unrolled) for _, score, step in cases]
                if not has_loads[1]:
                    emitter.line("ready();")
                for (test, score, step), is_early in zip(cases, has_loads, strict=True):
                    with emitter.block(f"{test} {{"):
                        emitter.name(step)
                        if has_loads[1]:
                            emitter.fetch([score] * is_early, without=[dot])
                            emitter.line("ready();")
                        if step.extent is not ZERO:
                            emitter.compute(score)
                            element = f"scores[{emitter.text(fragment)}] = {emitter.text(score)};"
                            emitter.line(emitter.each(fragment) + element)
        return scale

    def _finish(self) -> None:
        emitter, problem, running = self._emitter, self._problem, self._problem.kernel.running
        signature = "int batch, int row, const f32* peak, const f32* total, f32* sums"
        with emitter.block(f"const auto finish = [=]({signature}) {{", "};"):
            if running.mixed is None:
                return
            h, places, has_row = self._two_rows()
            fragment = emitter.unroll("j", problem.width // 8) * 4 + h * 2 + emitter.unroll("e", 2)
            place = Rewriter(places)
            arrays = {running.peak: "peak", running.total: "total", running.mixed: "sums"}
            for state in running.states:
                where = fragment if state is running.mixed else h
                place.done[state] = given = Given("float32", where.free)
                emitter.provide(given, arrays[state], (), where)
            check_only_where(place, [self._finished], running.states, has_row)
            emitter.compute(finished := place(self._finished))
            element = f"sums[{emitter.text(fragment)}] = {emitter.text(finished)};"
            emitter.line(emitter.each(fragment) + element)

    def _epilogue(self) -> None:
        emitter, problem, running = self._emitter, self._problem, self._problem.kernel.running
        of_rows = {running.peak: "peak.of", running.total: "total.of"}
        with self._nested(
            "const auto epilogue = [=](int key_part, auto peak, auto total) {",
            "return [=](int batch, int m, int n) {",
        ):
            if problem.part:
                emitter.name(problem.part)
            emit_epilogue(
                emitter,
                problem.kernel.stores,
                {self._finished: self.sum_dtype},
                {problem.m: self._reach.tiles * self._rows, problem.n: as_index(problem.columns)},
                self._batch(),
                of_rows={state: name for state, name in of_rows.items() if state},
            )

    @contextmanager
    def _nested(self, outer: str, inner: str) -> Iterator[None]:
        with self._emitter.block(outer, "};"), self._emitter.block(inner, "};"):
            yield


def _finished(problem: Problem) -> Value:
    """As much of the results as follows from the sums and from what is the same along a row.

    That is computed on the fragments, so that halves, and not floats, pass through shared memory.
    """
    kernel = problem.kernel
    finished: Value = kernel.running.mixed or Given("float32", ())
    nodes = postorder(kernel.roots)
    while True:
        users = [node for node in nodes if finished in node.children]
        if len(users) != 1 or any(store.value is finished for store in kernel.stores):
            return finished
        (user,) = users
        others = (x for x in user.children if x is not finished)
        if not isinstance(user, Op) or user.dtype != "float32":
            return finished
        if any(problem.n in x.free for x in others):
            return finished
        finished = user


def _with_one_factor(
    scores: Sequence[Value], unrolled: frozenset[Var]
) -> tuple[float, list[Value]]:
    """Quick forms of these, less a factor if they have one in common."""
    forms = [quickened(score, unrolled) for score in scores]
    if len({form.factor for form in forms}) == 1 and 0 < forms[0].factor <= 1:
        return forms[0].factor, [form.value for form in forms]
    return 1.0, [form.whole() for form in forms]


def _loads_early(score: Value, step: Var, unrolled: frozenset[Var]) -> bool:
    """Whether `score` has loads of its own that can start ahead of its products."""
    loads = [load for load in find(Load, [score]) if step in load.free]
    registers = sum(_distinct(load, unrolled) * load.tensor.itemsize / 4 for load in loads)
    return step.extent is not ZERO and 0 < registers <= _EARLY_REGISTERS


def _distinct(node: Load, unrolled: frozenset[Var]) -> int:
    """Offsets that differ only by constants coincide along diagonals, and are loaded once."""
    terms = node.offset.terms
    axes = [axis for axis in unrolled if axis in node.free]
    if any(
        axis in atom.free for term in terms for atom in term for axis in axes if term != (axis,)
    ):
        return math.prod(int(axis.extent.hi) for axis in axes)
    offsets = {0}
    for axis in axes:
        step = terms.get((axis,), 0)
        offsets = {offset + step * n for offset in offsets for n in range(int(axis.extent.hi))}
    return len(offsets)
