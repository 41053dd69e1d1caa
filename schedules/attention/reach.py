"""Which tiles of keys a tile of queries reaches: the masks, evaluated on intervals."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable

from relax_fuse.emit.emitter import Emitter
from relax_fuse.ir.index import ONE, ZERO, Index, Var, ceil_div, clamped, extremum
from relax_fuse.ir.live import Coverage, Range, coverage, live_range
from relax_fuse.ir.node import Rewriter, find, postorder, substitute
from relax_fuse.ir.value import TRUE, Load, Value, cast, less, load, op
from relax_fuse.kinds.attention import GRANULE

from .problem import Problem

_Span = tuple[Index, Index]


class Reach:
    """For tiles of `rows` queries, and steps of `keys` keys."""

    def __init__(self, problem: Problem, rows: int, keys: int) -> None:
        self._problem, self._rows, self._keys = problem, rows, keys
        self.tiles = ceil_div(problem.m.extent, rows)
        self.steps = ceil_div(problem.key.extent, keys)
        masks = problem.kernel.masks
        tile, step = Var("m", self.tiles), Var("step", self.steps)
        # A part cannot tell whether another holds a key that outweighs those it would skip.
        self.may_redo = (
            not problem.part and self._cover(masks.strong, tile, step).may_hold is not TRUE
        )
        self._live = masks.live if self.may_redo else masks.visible
        self.skips = self._cover(self._live, tile, step).may_hold is not TRUE
        self.has_unused = self.is_used(tile, problem.key) is not TRUE

    def describe(self) -> list[str]:
        if not self.skips:
            return []
        read = " and ".join(sorted({use.tensor.name for use in find(Load, [self._live])}))
        parts = set(postorder([self._live]))
        is_summarised = any(x.value in parts for x in self._problem.kernel.summaries)
        source = f"a summary of {read}" if is_summarised else f"positions{read and ' and '}{read}"
        redo = ["a tile is redone if a row has only finite masks"] * self.may_redo
        return [f"masked tiles skipped by {source}", *redo]

    def is_used(self, tile: Index, key: Index) -> Value:
        """Fails only for a key that is hidden from every query of the tile."""
        problem = self._problem
        rows = {problem.m: _span(tile, self._rows, problem.m)}
        known = self._known({problem.m: (rows[problem.m], self._rows)})
        may_hold = coverage(problem.kernel.masks.visible, rows, known).may_hold
        return substitute(may_hold, {problem.key: key})  # type: ignore[no-any-return]

    def emit(
        self, emitter: Emitter, batch: Callable[[], dict[Var, Index]], *, clears_unused: bool
    ) -> None:
        problem, keys = self._problem, self._problem.key.extent

        def returns(form: str, *nodes: Index | Value) -> None:
            placed = list(map(Rewriter(batch()), nodes))
            emitter.compute(*placed)
            emitter.line(f"return {form.format(*map(emitter.text, placed))};")

        with emitter.block("const auto range = [=](int batch, int m) {", "};"):
            live = self._range(emitter.argument("m", self.tiles))
            first = extremum("min", extremum("max", live.first, ZERO) // self._keys, self.steps)
            end = extremum("min", ceil_div(extremum("max", live.end, ZERO), self._keys), self.steps)
            returns("attention::Steps{{int({}), int({})}}", first, end)
        with emitter.block("const auto covers = [=](int batch, int m, int step) {", "};"):
            tile, step = emitter.argument("m", self.tiles), emitter.argument("step", self.steps)
            masks = problem.kernel.masks
            may_fail = self._cover(
                op("logical_and", masks.visible, masks.plain), tile, step
            ).may_fail
            is_partial = op("logical_or", may_fail, less(keys, (step + 1) * self._keys))
            form = "!{} ? attention::kNone : {} ? attention::kSome : attention::kAll"
            returns(form, self._cover(self._live, tile, step).may_hold, is_partial)
        if clears_unused and self.has_unused:
            with emitter.block("const auto is_used = [=](int batch, int m, int key) {", "};"):
                key = emitter.argument("key", (self.steps + 1) * self._keys)
                is_used = self.is_used(emitter.argument("m", self.tiles), clamped(key, keys))
                returns("{}", op("logical_or", is_used, less(keys, key + 1)))
        else:
            emitter.line("const attention::Absent is_used{};")
        emitter.compute(self.steps)
        hooks = f"range, covers, is_used, int({emitter.text(self.steps)})"
        emitter.line(f"const auto reach = attention::reach({hooks});")

    def _range(self, tile: Index) -> Range:
        m = self._problem.m
        return live_range(self._live, self._problem.key, {m: _span(tile, self._rows, m)})

    def _cover(self, condition: Value, tile: Index, step: Index) -> Coverage:
        sides = {self._problem.m: (tile, self._rows), self._problem.key: (step, self._keys)}
        spans = {axis: (_span(at, side, axis), side) for axis, (at, side) in sides.items()}
        return coverage(condition, {x: span for x, (span, _) in spans.items()}, self._known(spans))

    def _known(self, spans: dict[Var, tuple[_Span, int]]) -> dict[Value, tuple[Value, Value]]:
        """What the summaries say of a tile, from one place in each granule that it touches."""
        places = []
        for axis, ((first, last), side) in spans.items():
            starts = (first + GRANULE * n for n in range(math.ceil(side / GRANULE)))
            is_aligned = axis is self._problem.key or self._problem.packing is ONE
            samples = [
                *(extremum("min", start, last) for start in starts),
                *[last] * (not is_aligned),
            ]
            places.append([{axis: sample} for sample in samples])
        points = [
            Rewriter({k: v for x in at for k, v in x.items()}) for at in itertools.product(*places)
        ]
        known = {}
        for summary in self._problem.kernel.summaries:
            offsets = dict.fromkeys(point(summary.offset) for point in points)
            least, most = (
                functools.reduce(functools.partial(op, pick), (load(stored, [x]) for x in offsets))
                for pick, stored in (("min", summary.least), ("max", summary.most))
            )
            known[summary.value] = cast(least, summary.value.dtype), cast(most, summary.value.dtype)
        return known


def _span(tile: Index, side: int, axis: Var) -> _Span:
    return tile * side, extremum("min", (tile + 1) * side, axis.extent) - 1
