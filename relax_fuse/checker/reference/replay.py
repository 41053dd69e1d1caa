"""Bounds the values of a recorded run anew, from others that are known, wholly or in part."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from .attention import has_quick_form, moved_roundings, quick_form, rounded_anywhere
from .bounds import Array, Bounded, epsilon, is_float
from .collectives import with_all_ranks
from .demands import Demand, demand_of
from .hidden_keys import Rule, hiding_rules
from .memo import Memo
from .registry import Kind
from .sampling import with_samples
from .selections import Part, Selection, covers, is_whole, pick, size_of, union, whole
from .steps import Deferred, Step
from .trees import leaves, with_leaves

#: Gives the bounds of any part of one value.
Source = Callable[[Selection], Bounded]
#: Values at which a replay starts. With None, a value is what it was in the recorded run.
Known = Mapping[Bounded, Source | None]

# Of the elements of a tensor that is bounded with samples, which take about 20 times as long.
_LARGEST_SAMPLED = 2**23
# Larger bounds are dropped after their last use, and not kept for the next question.
_LARGEST_KEPT = 2**20


def stored(array: Array) -> Source:
    return lambda selection: Bounded.exactly(pick(array, selection), str(array.dtype)).flushable()


def scale_of(x: Bounded) -> Array:
    """The size against which an element's error is large or small: its own, or its tensor's."""
    size = np.abs(np.where(np.isfinite(x.value), x.value, 0).astype("float64"))
    return np.maximum(size, size.mean() if size.size else 0.0)


def _is_wide(x: Bounded) -> bool:
    if x.is_exact or not x.value.size:
        return False
    fine = max(4 * epsilon(x.dtype), 1e-3) * scale_of(x) if is_float(x.dtype) else 0
    return bool(np.mean(x.radius > fine) > 0.1)


class Steps:
    """The steps of a run in order, and which values pass between them."""

    def __init__(self, contraction: bool) -> None:
        self.contraction = contraction
        self.order: dict[Step, int] = {}
        self.producers: dict[Bounded, Step] = {}
        self.readers: dict[Bounded, list[Step]] = defaultdict(list)
        #: The readers for which a value is the last operand to come. A weight has few.
        self.last_needed_by: dict[Bounded, list[Step]] = defaultdict(list)
        #: The values that depend on an input. Any kernel can work out the others.
        self.variables: set[Bounded] = set()
        self._collectives: list[Step] = []
        self._exchanged: dict[Step, Any] = {}
        self._moved: dict[Step, set[Bounded]] = {}

    def add(self, step: Step) -> None:
        operands = dict.fromkeys(step.tensors)
        results = [x for x in leaves(step.result) if x not in operands]
        self.order[step] = len(self.order)
        self.producers.update(dict.fromkeys(results, step))
        for x in operands:
            self.readers[x].append(step)
        if varying := [x for x in operands if x in self.variables]:
            self.variables.update(results)
        for x in [max(varying, key=self.place)] if varying else operands:
            self.last_needed_by[x].append(step)
        if _communicates(step):
            self._collectives.append(step)

    @property
    def communicates(self) -> bool:
        return bool(self._collectives)

    def place(self, x: Bounded) -> int:
        """Where in the order `x` is made; -1 for an input or a constant."""
        return self.order[self.producers[x]] if x in self.producers else -1

    def moved_roundings(self, step: Step) -> set[Bounded]:
        if step not in self._moved:
            self._moved[step] = moved_roundings(step, self.producers, self.readers)
        return self._moved[step]

    def all_ranks(self, step: Step, known: Known) -> Any:
        """Every rank's operands of a collective. Each rank sends each once, and in order."""
        while step not in self._exchanged:
            due = self._collectives[len(self._exchanged)]
            replay, own = Replay(self, known), due.operands[:-1]
            operands = with_leaves(own, (replay.narrowed(x) for x in leaves(own)))
            self._exchanged[due] = with_all_ranks(due.op, due.attrs, operands, dry=False)[-1]
        return self._exchanged[step]

    def finish_exchanges(self, known: Known) -> None:
        """Sends what the other ranks may still wait for. After it, exchanges start afresh."""
        if self._collectives:
            self.all_ranks(self._collectives[-1], known)
        self._exchanged = {}


def _shapes(tree: Any) -> list[tuple[int, ...]]:
    return [x.shape for x in leaves(tree)]


def _communicates(step: Step) -> bool:
    return step.op.startswith("ccl.") and step.prim_func is None


class Replay:
    """What a right program may make of `known`. Values that it has worked out are kept.

    `elsewhere` is what is known beyond that, for the operands that other ranks are sent. With
    `hiding`, attention leaves out the keys that its masks hide. Replays that share a `memo` bound
    a step once for the same operands.
    """

    def __init__(
        self,
        steps: Steps,
        known: Known,
        elsewhere: Known | None = None,
        *,
        sampling: bool = False,
        hiding: bool = False,
        memo: Memo | None = None,
    ) -> None:
        self._steps, self._known, self._elsewhere = steps, known, elsewhere or {}
        self._sampling, self._memo = sampling, None if hiding else memo
        self._parts: dict[Bounded, Part] = {}
        self._rounded_anywhere: set[Bounded] = set()
        #: Values that follow from a sum of uncertain terms, whose worst case is far too wide.
        self._compounded: set[Bounded] = set()
        self._sampler: Replay | None = None
        self._hiding, self._has_met_nan = hiding, False
        self._rules: dict[Step, Rule] = {}
        #: Following a large selection back through a move takes as long as bounding it.
        self._demands: dict[tuple[Any, ...], Demand] = {}

    def bounds(self, x: Bounded, selection: Selection | None = None) -> Bounded:
        """The worst-case bounds of `x`, or of a part of it."""
        selection = whole(x) if selection is None else selection
        with np.errstate(all="ignore"):
            plan = self._plan(x, selection)
            uses = Counter(y for value, _ in plan for y in self._operands(value))
            for value, demand in plan:
                if not self._has(value, demand.result):
                    self._compute(value, demand)
                for y in self._operands(value):
                    uses[y] -= 1
                    if not uses[y] and y in self._parts and self._is_bulky(y):
                        del self._parts[y]
            return self._fetch(x, selection)

    def narrowed(self, x: Bounded, selection: Selection | None = None) -> Bounded:
        """Like `bounds`, and narrowed as sampling.py describes where that helps."""
        selection = whole(x) if selection is None else selection
        return self.narrow(x, selection, self.bounds(x, selection))

    def narrow(self, x: Bounded, selection: Selection, bounds: Bounded) -> Bounded:
        """Gives `bounds`, which are this replay's, back unless it can do better."""
        with np.errstate(all="ignore"):
            if x not in self._compounded or not _is_wide(bounds):
                return bounds
        if self._sampler is None:
            self._sampler = Replay(
                self._steps,
                self._known,
                self._elsewhere,
                sampling=True,
                hiding=self._hiding,
                memo=self._memo,
            )
            self._sampler._demands = self._demands
        size = max(
            self._sampler.largest(x, selection), self._sampler.largest_operand(x, selection) // 2
        )
        is_affordable = size <= _LARGEST_SAMPLED
        return self._sampler.bounds(x, selection) if is_affordable else bounds

    def without_hidden_keys(self, x: Bounded, selection: Selection) -> Bounded | None:
        """The other bounds that a right program may meet, if `x` follows from masked attention."""
        if not self._has_met_nan:
            return None
        other = Replay(self._steps, self._known, self._elsewhere, hiding=True)
        other._plan(x, selection)
        return other.narrowed(x, selection) if other._rules else None

    def largest(self, x: Bounded, selection: Selection) -> int:
        """The most elements that some step other than a move must compute for this part of `x`."""
        computed = self._computed(x, selection)
        return max((size_of(demand.result, y.shape) for y, demand in computed), default=0)

    def largest_operand(self, x: Bounded, selection: Selection) -> int:
        """Like `largest`, for what a step must read. A row of a product reads a whole weight."""
        reads = (
            size_of(needed, y.shape)
            for value, demand in self._computed(x, selection)
            for y, needed in zip(self._operands(value), demand.operands, strict=False)
        )
        return max(reads, default=0)

    def _computed(self, x: Bounded, selection: Selection) -> Iterator[tuple[Bounded, Demand]]:
        """Of the plan, what takes time. A constant such as a mask was recorded with the run."""
        for y, demand in self._plan(x, selection):
            step = self._steps.producers[y]
            if step.kind is not Kind.MOVE and (step.is_deferred or y in self._steps.variables):
                yield y, demand

    def _is_bulky(self, x: Bounded) -> bool:
        bounds = self._parts[x].bounds
        return bounds.value.size * (1 + len(bounds.samples)) > _LARGEST_KEPT

    def _operands(self, x: Bounded) -> list[Bounded]:
        step = self._steps.producers[x]
        return [] if _communicates(step) else step.tensors

    def _has(self, x: Bounded, selection: Selection) -> bool:
        if x in self._known or x not in self._steps.producers:
            return True
        return x in self._parts and covers(self._parts[x].selection, selection)

    def _plan(self, x: Bounded, selection: Selection) -> list[tuple[Bounded, Demand]]:
        """The values to compute, in order, each at the places that all of its readers need."""
        wanted, plan = {x: selection}, []
        waiting = [(-self._steps.place(x), 0, x)]
        while waiting:
            *_, value = heapq.heappop(waiting)
            if self._has(value, wanted[value]):
                continue
            step = self._steps.producers[value]
            if self._admits_moved_roundings(step):
                return self._plan(x, selection)
            demand = self._demand(step, value, wanted[value] if step.is_deferred else whole(value))
            if self._hiding:
                steps = self._steps
                self._rules |= hiding_rules(
                    step, steps.producers, steps.readers, steps.order, self._known
                )
            if rule := self._rules.get(step):
                demand = replace(demand, compute=rule(demand.compute))
            plan.append((value, demand))
            for y, needed in zip(self._operands(value), demand.operands, strict=False):
                if y in wanted:
                    needed = union(wanted[y], needed)
                else:
                    heapq.heappush(waiting, (-self._steps.place(y), len(wanted), y))
                wanted[y] = needed
        return plan[::-1]

    def _demand(self, step: Step, x: Bounded, selection: Selection) -> Demand:
        key = x, *(at if at is None else at.tobytes() for at in selection)
        if key not in self._demands:
            self._demands[key] = demand_of(step, x, selection)
        return self._demands[key]

    def _admits_moved_roundings(self, step: Step) -> bool:
        """Whether `step` is newly found to share a kernel with its softmax."""
        moved = self._steps.moved_roundings(step)
        if moved <= self._rounded_anywhere:
            return False
        if any(x in moved and self._is_stored(x) for x in step.tensors):
            return False
        self._rounded_anywhere |= moved
        first = min(map(self._steps.place, moved))
        self._parts = {x: part for x, part in self._parts.items() if self._steps.place(x) < first}
        return True

    def _is_stored(self, x: Bounded) -> bool:
        """Whether `x` is known, or a view of something that is."""
        while x not in self._known:
            step = self._steps.producers.get(x)
            if step is None or step.kind is not Kind.MOVE or len(step.tensors) != 1:
                return False
            (x,) = step.tensors
        return True

    def _fetch(self, x: Bounded, selection: Selection) -> Bounded:
        if x in self._parts and covers(self._parts[x].selection, selection):
            return self._parts[x].within(selection)
        source = self._known.get(x)
        if source is None and isinstance(x, Deferred):
            assert x.stored is not None
            source = stored(x.stored)
        if source is None:
            return Part.all_of(x).within(selection)
        if self._memo and is_whole(selection) and not isinstance(x, Deferred):
            bounds = self._memo.get(source, partial(source, selection))
        else:
            bounds = source(selection)
        self._parts[x] = Part(bounds, selection, x.shape)
        return self._parts[x].bounds

    def _compute(self, x: Bounded, demand: Demand) -> None:
        step = self._steps.producers[x]
        results = leaves(step.result) if is_whole(demand.result) else [x]
        if _communicates(step):
            everyone = self._steps.all_ranks(step, {**self._elsewhere, **self._known})
            operands = (*step.operands[:-1], everyone)
        else:
            parts = map(self._fetch, step.tensors, demand.operands)
            operands = with_leaves(step.operands, parts)
        if not self._compounded.isdisjoint(step.tensors) or (
            step.kind.sums and any(not y.is_exact and y.uncertain.any() for y in leaves(operands))
        ):
            self._compounded.update(results)
        is_loose = x in self._rounded_anywhere and step.kind is not Kind.MOVE
        is_quick = has_quick_form(step, self._steps.readers)
        if is_quick := is_quick and not self._is_stored(step.operands[0]):
            demand = replace(demand, compute=quick_form(step, demand.compute))
        is_changed = step.is_deferred or is_loose or is_quick or step in self._rules
        is_as_recorded = not is_changed and leaves(operands) == step.tensors

        def work_out() -> Any:
            outcome = (
                step.result if is_as_recorded else self._bound(step, demand, operands, is_loose)
            )
            if not self._sampling:
                return outcome
            # Seeded by the step, so that its draws are unlike those of any step in the memo.
            rng = np.random.default_rng(self._steps.order[step])
            return with_samples(outcome, demand.compute, operands, step.kind, rng)

        if self._memo and not step.is_deferred:
            key = step, is_loose, is_quick, self._sampling, *leaves(operands)
            outcome = self._memo.get(key, work_out)
        else:
            outcome = work_out()
        if (step.kind.sums or step.op == "max") and not self._has_met_nan:
            self._has_met_nan = any(np.isnan(y.value).any() for y in leaves(outcome))
        self._keep(results, leaves(outcome), demand.result)

    def _bound(self, step: Step, demand: Demand, operands: Any, is_loose: bool) -> Any:
        try:
            unrounded = demand.compute(operands)
        except (ValueError, IndexError, TypeError) as error:
            raise step.refusal(error) from error
        if is_whole(demand.result) and _shapes(unrounded) != _shapes(step.result):
            unrounded = step.result  # Later steps were made for the shape that data gave it.
        outcome = step.rounded(unrounded, self._steps.contraction)
        return rounded_anywhere(outcome, unrounded) if is_loose else outcome

    def _keep(self, values: Iterable[Bounded], bounds: Iterable[Bounded], at: Selection) -> None:
        for x, own in zip(values, bounds, strict=True):
            if x not in self._known and x in self._steps.producers:
                self._parts[x] = Part(own, whole(x) if is_whole(at) else at, x.shape)
