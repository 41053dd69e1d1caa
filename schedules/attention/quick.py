"""Cheaper float32 forms of a score whose exponential is rounded to a half.

A tensor core leaves about 16 instructions for each score. These forms err by a few float32 ulp,
and a tanh by as much of its range, which is far below the rounding of the weight. They stop at
any rounding or comparison of the graph's, so no condition changes.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass

from relax_fuse.ir.index import Var, polynomial
from relax_fuse.ir.node import Node, postorder
from relax_fuse.ir.value import Const, IndexValue, Op, Value, cast, const, index_value, op

_TWO_LOG2E = 2 * math.log2(math.e)
#: A tanh that is scaled by more than this keeps the full routine.
_WIDEST_CAP = 128.0
#: Constants fold while their product stays within this of 1, so that nothing new overflows.
_TAME = 2.0**24


@dataclass(frozen=True)
class Scaled:
    """factor * value"""

    factor: float
    value: Value

    def whole(self) -> Value:
        return self.value if self.factor == 1 else op("mul", self.value, _number(self.factor))


def quickened(score: Value, unrolled: Collection[Var]) -> Scaled:
    known: dict[Node, Scaled] = {}
    for node in postorder([score], _is_opaque):
        assert isinstance(node, Op)
        args = [known.get(arg) or Scaled(1, _counted(arg, unrolled)) for arg in node.args]
        known[node] = _through(node, args)
    return _uncapped(known.get(score) or Scaled(1, score))


def _is_opaque(node: Node) -> bool:
    names = ("add", "sub", "mul", "div", "tanh", "select")
    return not isinstance(node, Op) or node.dtype != "float32" or node.name not in names


def _through(node: Op, args: list[Scaled]) -> Scaled:
    if node.name in ("mul", "div"):
        for x, by in (args, args[::-1])[: 1 + (node.name == "mul")]:
            if isinstance(by.value, Const) and (number := by.factor * by.value.number):
                factor = x.factor * number if node.name == "mul" else x.factor / number
                if 1 / _TAME < abs(factor) < _TAME:
                    return Scaled(factor, x.value)
    if node.name == "tanh":
        return Scaled(1, op("tanh", args[0].whole()))
    args = list(map(_uncapped, args))
    if node.name == "add":
        return _sum(*args)
    if node.name == "sub":
        return _sum(args[0], Scaled(-args[1].factor, args[1].value))
    return Scaled(1, op(node.name, *(arg.whole() for arg in args)))


def _sum(a: Scaled, b: Scaled) -> Scaled:
    for x, y in ((a, b), (b, a)):
        if isinstance(y.value, Const) and y.value.number == 0:
            return x
    for x, y in ((a, b), (b, a)):
        if x.factor != 1:
            return Scaled(1, op("fma", x.value, _number(x.factor), y.whole()))
    return Scaled(1, op("add", a.value, b.value))


def _uncapped(x: Scaled) -> Scaled:
    """c * tanh(u) as c - 2c / (2^(u * 2 log2 e) + 1), once c is known."""
    if not isinstance(x.value, Op) or x.value.name != "tanh" or abs(x.factor) > _WIDEST_CAP:
        return x
    inner, slope = x.value.args[0], _TWO_LOG2E
    if isinstance(inner, Op) and inner.name == "mul" and isinstance(by := inner.args[1], Const):
        inner, slope = inner.args[0], slope * by.number
    power = op("exp2_normal", op("mul", inner, _number(slope)))
    share = op("reciprocal_normal", op("add", power, _number(1)))
    return Scaled(1, op("fma", share, _number(-2 * x.factor), _number(x.factor)))


def _counted(value: Value, unrolled: Collection[Var]) -> Value:
    """A position as a float: the tile's is converted once, and constants are added to that."""
    is_float = isinstance(value, Op) and value.name == "cast" and value.dtype == "float32"
    source = value.children[0] if is_float else None
    if not isinstance(source, IndexValue):
        return value
    terms = source.index.terms.items()
    steps = polynomial({term: c for term, c in terms if len(term) == 1 and term[0] in unrolled})
    parts = (cast(index_value(part), "float32") for part in (source.index - steps, steps))
    return op("add", *parts) if steps.free else value


def _number(number: float) -> Const:
    return const(number, "float32")
