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
from .node import Node, Rewriter, find, postorder
from .running import Running
from .value import Const, Load, Op, Value, before_widening, cast, const, op

#: A score at or below this is a mask. It is about the least finite float16.
FAINT = -65000.0


@dataclass(frozen=True)
class Masks:
    """The score is `score` where `visible` holds. Elsewhere it gives a weight of exactly zero."""

    visible: Value
    score: Value
    #: Where this fails the score is finite but faint, so that it counts only if all its row's are.
    strong: Value
    #: Where this holds too, the score is `plain_score`, which has no mask left in it.
    plain: Value
    plain_score: Value

    @classmethod
    def of(cls, running: Running) -> Masks:
        score, dead = running.score, -math.inf if running.peak else 0.0
        visible: list[Value] = []
        strong: list[Value] = []
        plain_score = score
        for condition in _conditions(running):
            for is_live in (True, False):
                outcome = _outcome(_taking(running.score, condition, not is_live))
                live = condition if is_live else op("logical_not", condition)
                if outcome == dead:
                    visible.append(live)
                    score = _taking(score, condition, is_live)
                elif running.peak and outcome is not None and outcome <= FAINT:
                    strong.append(live)
                else:
                    continue
                plain_score = _taking(plain_score, condition, is_live)
                break
        plain = list(strong)
        for addend in _loaded_masks(plain_score, running) if running.peak else []:
            wide = cast(addend, "float32")
            strong.append(op("logical_not", op("le", wide, const(FAINT, "float32"))))
            plain.append(op("eq", wide, const(0, "float32")))
            plain_score = Rewriter({addend: const(0, addend.dtype)})(plain_score)
        return cls(all_of(visible), score, all_of(strong), all_of(plain), plain_score)

    @property
    def live(self) -> Value:
        return op("logical_and", self.visible, self.strong)


def _conditions(running: Running) -> list[Value]:
    selects = _selects(running.score)
    return list(dict.fromkeys(c for x in selects if running.dot not in postorder([c := x.args[0]])))


def _selects(score: Value) -> list[Op]:
    ops = postorder([score], lambda node: not isinstance(node, Op))
    return [node for node in ops if isinstance(node, Op) and node.name == "select"]


def _taking(score: Value, condition: Value, holds: bool) -> Value:
    """Loads keep their masks, since a tile may compute a score that it then selects away."""
    sides = {x: x.args[1 if holds else 2] for x in _selects(score) if x.args[0] is condition}
    return Rewriter(definitions=sides)(score)  # type: ignore[no-any-return]


def _outcome(score: Value) -> float | None:
    """What `score` comes to if a constant in it outweighs the rest."""
    known: dict[Node, float | None] = {}
    for node in postorder([score], lambda n: not isinstance(n, Op | Const)):
        if isinstance(node, Const):
            known[node] = node.number if node.dtype in dtypes.FLOATS else None
        elif isinstance(node, Op):
            number = _settled(node.name, [known.get(arg) for arg in node.args])
            is_float = number is not None and node.dtype in dtypes.FLOATS
            known[node] = dtypes.rounded(number or 0.0, node.dtype) if is_float else None
    return known.get(score)


def _settled(name: str, args: list[float | None]) -> float | None:
    first, last = args[0], args[-1]
    if name == "cast":
        return first
    if name == "add":
        faint = [x for x in args if x is not None and x <= FAINT]
        return min(faint, default=None)
    if name == "sub":
        return first if first is not None and first <= FAINT else None
    if name == "select":
        return None if args[1] is None or last is None else max(args[1], last)
    if name == "mul" and 0 in args:
        return 0.0
    if first is None or last is None:
        return None
    if name.removesuffix("_approx") in ("exp", "sigmoid"):
        return 0.0 if first == -math.inf else None
    if name.removesuffix("_approx") == "div":
        return first / last if last else None
    return {"mul": first * last, "max": max(first, last)}.get(name)


def _loaded_masks(score: Value, running: Running) -> list[Value]:
    """Terms of the score that come from data and may well be masks of zeros and huge negatives."""
    masks, rest = [], [score]
    while rest:
        term = rest.pop()
        if running.dot not in postorder([term]):
            if running.key in term.free and _may_be_mask(before_widening(term), running.key):
                masks.append(before_widening(term))
        elif isinstance(term, Op) and term.name in ("add", "cast"):
            rest += term.args
    return masks


def _may_be_mask(term: Value, key: Var) -> bool:
    constants = (x for x in find(Const, [term]) if x.dtype in dtypes.FLOATS)
    if any(x.number <= FAINT for x in constants):
        return bool(find(Load, [term]))
    while isinstance(term, Op) and term.name == "cast":
        term = term.args[0]
    # A table that is read at the difference of two positions is a bias.
    is_along_keys = isinstance(term, Load) and stride(term.offset, key) is ONE
    return is_along_keys and isinstance(term, Load) and term.tensor.shape[-1] is key.extent
