"""A reduction with several states, which one pass over its keys computes together.

    peak  = max(score)
    total = sum(term)                term = exp(score - peak), or the score where there is no peak
    mixed = sum(term * value)        with the term rounded to the value's type, if that is a half

Each is an ordinary reduction over the same axis, so a kernel that holds them is still a formula.
Sums made under an earlier, lower peak are repaired by one factor. That serves both a loop over
tiles of keys and the merging of parts.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from . import dtypes
from .index import Role, Var
from .node import Node, find
from .value import Op, Reduce, Value, cast, const, op, reduce

_LOWEST = const(dtypes.finite_range("float32")[0], "float32")


class Mixed(Reduce):
    """The sum of weights times values, in that order."""

    def __init__(self, combine: str, axis: Var, body: Op) -> None:
        super().__init__(combine, axis, body)
        self.weight, self.value = body.args

    def rebuild(self, children: Sequence[Any]) -> Value:
        return Mixed.intern(self.combine, children[1], children[0])


def peak_of(score: Value, key: Var) -> Reduce:
    return Reduce.intern("max", key, score)


def below(score: Value, peak: Value) -> Value:
    """exp(score - peak), which is 0 and not NaN where both are minus infinity."""
    return op("exp", op("sub", score, op("max", peak, _LOWEST)))


def mixed(weight: Value, value: Value, key: Var) -> Mixed:
    return Mixed.intern("add", key, op("mul", weight, value))


def is_state(node: Node) -> bool:
    return isinstance(node, Reduce) and node.axis.role is Role.KEY


@dataclass(frozen=True)
class Running:
    """The score holds one product, `dot`, of a query and a key."""

    score: Value
    peak: Reduce | None
    total: Reduce | None
    mixed: Mixed | None

    @classmethod
    def among(cls, roots: Iterable[Node]) -> Running | None:
        """None unless `roots` hold states, all of one score."""
        states = [node for node in find(Reduce, roots) if is_state(node)]
        mixes = [state for state in states if isinstance(state, Mixed)]
        peaks = [state for state in states if state.combine == "max"]
        totals = [state for state in states if state not in (*mixes, *peaks)]
        if not states or max(len(mixes), len(peaks), len(totals)) > 1:
            return None
        weights = [mix.weight for mix in mixes]
        score: Any = [*(state.body for state in (*peaks, *totals)), *weights][0]
        term = below(score, peaks[0]) if peaks else score
        roundings = [term, *(cast(cast(term, half), "float32") for half in dtypes.HALVES)]
        if any(x.body is not term for x in totals) or any(x not in roundings for x in weights):
            return None
        return cls(
            score, next(iter(peaks), None), next(iter(totals), None), next(iter(mixes), None)
        )

    @property
    def states(self) -> list[Reduce]:
        return [state for state in (self.peak, self.total, self.mixed) if state]

    @property
    def key(self) -> Var:
        return self.states[0].axis

    @property
    def dot(self) -> Reduce:
        return next(node for node in find(Reduce, [self.score]) if node.axis.role is Role.K)

    @property
    def operands(self) -> tuple[Value, Value, Value]:
        """The query, the key and the value. With nothing to mix, the value is zero."""
        sides: Any = self.dot.body.children
        query, key = sorted(sides, key=lambda side: self.key in side.free)
        return query, key, self.mixed.value if self.mixed else const(0, key.dtype)

    def merged(self, part: Var, stored: Mapping[Reduce, Value]) -> dict[Reduce, Value]:
        """Each state, from what it came to on each `part` of the keys."""
        if self.peak is None:
            return {state: reduce("add", part, stored[state]) for state in self.states}
        peak = reduce("max", part, stored[self.peak])
        repair = below(stored[self.peak], peak)
        sums = (state for state in self.states if state is not self.peak)
        repaired = {x: reduce("add", part, op("mul", stored[x], repair)) for x in sums}
        return {self.peak: peak, **repaired}
