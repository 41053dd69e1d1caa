"""The conditions under which a value matters: where it is used, and where it may not be zero."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from . import dtypes
from .node import Node, postorder
from .ordering import InOrder
from .value import FALSE, TRUE, Const, Op, Reduce, Value, op

#: All of these hold.
Conditions = frozenset[Value]


def all_of(conditions: Iterable[Value]) -> Value:
    return _joined("logical_and", TRUE, conditions)


def any_of(conditions: Iterable[Value]) -> Value:
    return _joined("logical_or", FALSE, conditions)


def _joined(connective: str, neutral: Value, conditions: Iterable[Value]) -> Value:
    ordered = sorted(conditions, key=lambda condition: condition.serial)
    return functools.reduce(functools.partial(op, connective), ordered, neutral)


def conditions_of_use(roots: Mapping[Node, Conditions]) -> dict[Node, Conditions]:
    """For each node, what holds wherever it reaches a root. `roots` says so for those."""
    needed = dict(roots)
    for node in reversed(postorder(roots)):
        for child, conditions in zip(node.children, _passed_on(node, needed[node]), strict=True):
            needed[child] = needed.get(child, conditions) & conditions
    return needed


def _passed_on(node: Node, conditions: Conditions) -> Sequence[Conditions]:
    if isinstance(node, Op) and node.name == "select":
        sides = (conditions.union(conjuncts(node.args[0], holds)) for holds in (True, False))
        return [conditions, *sides]
    if isinstance(node, Reduce | InOrder):
        # Outside the reduction, its variable may stand for a column of the result.
        conditions = Conditions(c for c in conditions if node.axis not in c.free)
    return [conditions] * len(node.children)


def conjuncts(condition: Value, holds: bool = True) -> Iterator[Value]:
    name = condition.name if isinstance(condition, Op) else None
    if isinstance(condition, Op) and name == "logical_not":
        yield from conjuncts(condition.args[0], not holds)
    elif isinstance(condition, Op) and name == ("logical_and" if holds else "logical_or"):
        for part in condition.args:
            yield from conjuncts(part, holds)
    else:
        yield condition if holds else op("logical_not", condition)


class _MayBe(NamedTuple):
    nonzero: Value
    nonfinite: Value


def may_be_nonzero(value: Value) -> Value:
    """A condition that fails only where `value` is zero, whatever the data.

    Zero times NaN or infinity is NaN, so one masked factor is not enough: the other must be masked
    there too, or be finite by its type.
    """
    known: dict[Node, _MayBe] = {}

    def of(part: Value) -> _MayBe:
        if isinstance(part, Const):
            is_zero, is_finite = part.number == 0, math.isfinite(part.number)
            return _MayBe(FALSE if is_zero else TRUE, FALSE if is_finite else TRUE)
        if part.dtype == "bool":
            return _MayBe(part, FALSE)
        return known.get(part) or _MayBe(TRUE, TRUE if part.dtype in dtypes.FLOATS else FALSE)

    def is_opaque(node: Node) -> bool:
        return not isinstance(node, Op) or node.name not in ("cast", "select", "mul", "zero_unless")

    for node in postorder([value], is_opaque):
        assert isinstance(node, Op)
        nonzero, nonfinite = _through(node, *map(of, node.args))
        known[node] = _MayBe(nonzero, nonfinite if node.dtype in dtypes.FLOATS else FALSE)
    return of(value).nonzero


def _through(node: Op, first: _MayBe, *others: _MayBe) -> _MayBe:
    if node.name == "select":
        return _MayBe(*(_choice(node.args[0], *sides) for sides in zip(*others, strict=True)))
    if node.name == "zero_unless":
        return _MayBe(*(op("logical_and", node.args[0], side) for side in others[0]))
    if node.name == "mul":
        (second,) = others
        both = op("logical_and", first.nonzero, second.nonzero)
        nonzero = any_of([both, first.nonfinite, second.nonfinite])
        return _MayBe(nonzero, nonzero)  # It may overflow.
    (low, high), (least, most) = map(dtypes.finite_range, (node.dtype, node.args[0].dtype))
    return first if low <= least and most <= high else _MayBe(first.nonzero, first.nonzero)


def _choice(condition: Value, then: Value, otherwise: Value) -> Value:
    if then is otherwise:
        return then
    untaken = op("logical_and", op("logical_not", condition), otherwise)
    return op("logical_or", op("logical_and", condition, then), untaken)
