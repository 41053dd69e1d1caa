"""Reads from a score the conditions under which its key gets no weight.

Any select counts whose one side decides the score, whatever the query and the key come to.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from . import dtypes
from .axes import stride
from .conditions import all_of
from .index import ONE, Var
from .node import Rewriter, find, postorder
from .outcomes import FAINT, OUTWEIGHING, ceiling, folded, is_zero, ops_of
from .running import Running
from .value import FALSE, TRUE, Const, Load, Op, Tensor, Value, before_widening, cast, const, op


@dataclass(frozen=True)
class Masks:
    """Three conditions, each of which matters only where those before it hold."""

    #: Where this fails the weight is exactly zero. Elsewhere the score is `score`.
    visible: Value
    score: Value
    #: Where this fails the score is finite but faint, so that it counts only if all its row's are.
    strong: Value
    #: Where this holds the score is `plain_score`, which has no mask left in it.
    plain: Value
    plain_score: Value

    @classmethod
    def of(cls, running: Running) -> Masks:
        visible: list[Value] = []
        strong: list[Value] = []
        score = plain_score = running.score
        for condition in _conditions(running):
            for is_live in (True, False):
                masked = _taking(running.score, condition, not is_live, running)
                live = condition if is_live else op("logical_not", condition)
                if ceiling(masked) == -math.inf if running.peak else is_zero(masked):
                    visible.append(live)
                    # The guard expects every tensor of the formula to be read.
                    simpler = _taking(score, condition, is_live, running)
                    score = simpler if _tensors(score) <= _tensors(simpler, *visible) else score
                elif running.peak and ceiling(masked) <= FAINT:
                    strong.append(live)
                else:
                    continue
                plain_score = _taking(plain_score, condition, is_live, running)
                break
        plain = list(strong)
        query, key, _ = running.operands
        for addend, sign in _loaded_masks(plain_score, running) if running.peak else []:
            wide = cast(addend, "float32")
            wide = wide if sign > 0 else op("mul", wide, const(-1, "float32"))
            limit = FAINT if addend.dtype == "float16" else OUTWEIGHING
            strong.append(op("logical_not", op("le", wide, const(limit, "float32"))))
            plain.append(op("eq", wide, const(0, "float32")))
            if addend.free.isdisjoint(query.free - key.free):
                visible.append(op("ne", wide, const(-math.inf, "float32")))
            nothing = {running.dot: running.dot, addend: const(0, addend.dtype)}
            plain_score = Rewriter(nothing)(plain_score)
        return cls(all_of(visible), score, all_of(strong), all_of(plain), plain_score)

    @property
    def live(self) -> Value:
        return op("logical_and", self.visible, self.strong)


def _conditions(running: Running) -> list[Value]:
    conditions = dict.fromkeys(node.args[0] for node in _choices(running.score))
    return [x for x in conditions if running.dot not in postorder([x])]


def _choices(score: Value) -> list[Op]:
    """The selects of `score`, and its conditions that are taken as numbers."""
    return [x for x in ops_of(score) if x.name in ("select", "cast") and x.args[0].dtype == "bool"]


def _taking(score: Value, condition: Value, holds: bool, running: Running) -> Value:
    """Loads keep their masks, since a tile may compute a score that it then selects away."""
    answer = TRUE if holds else FALSE
    sides = {
        x: cast(answer, x.dtype) if x.name == "cast" else x.args[1 if holds else 2]
        for x in _choices(score)
        if x.args[0] is condition
    }
    return folded(Rewriter({running.dot: running.dot}, definitions=sides)(score), running.dot)


def _tensors(*values: Value) -> set[Tensor]:
    return {load.tensor for load in find(Load, values)}


def _loaded_masks(score: Value, running: Running) -> list[tuple[Value, int]]:
    """Terms of the score, with their signs, that come from data and may well be masks."""
    masks, rest = [], [(score, 1)]
    while rest:
        term, sign = rest.pop()
        if running.dot not in postorder([term]):
            if running.key in term.free and _may_be_mask(before_widening(term), running.key):
                masks.append((before_widening(term), sign))
        elif isinstance(term, Op) and term.name in ("add", "sub", "cast"):
            signs = (sign, -sign if term.name == "sub" else sign)
            rest += zip(term.args, signs, strict=False)
    return masks


def _may_be_mask(term: Value, key: Var) -> bool:
    constants = (x for x in find(Const, [term]) if x.dtype in dtypes.FLOATS)
    if any(abs(x.number) >= -FAINT for x in constants):
        return bool(find(Load, [term]))
    while isinstance(term, Op) and term.name == "cast":
        term = term.args[0]
    # A table that is read at the difference of two positions is a bias.
    is_along_keys = isinstance(term, Load) and stride(term.offset, key) is ONE
    return is_along_keys and isinstance(term, Load) and term.tensor.shape[-1] is key.extent
