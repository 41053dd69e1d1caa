"""Integer work on positions, such as a mask made from ranges, read as index arithmetic."""

from __future__ import annotations

import operator
from collections.abc import Callable

from . import dtypes
from .index import ZERO, Extremum, Index, Var, as_index, at_most, extremum, within
from .node import Node, Rewriter, postorder
from .value import (
    Const,
    IndexValue,
    Lookup,
    Op,
    Value,
    before_widening,
    cast,
    index_value,
    less,
    lookup,
    op,
)

#: A larger constant counts as data, so that no sum of indices overflows.
_LARGEST_CONSTANT = 2**31


def _times(a: Index, b: Index) -> Index | None:
    return None if a.constant is None and b.constant is None else a * b


def _by_constant(divide: Callable[[Index, Index], Index]) -> Callable[[Index, Index], Index | None]:
    return lambda a, b: divide(a, b) if (b.constant or 0) > 0 else None


def _truncating(divide: Callable[[Index, Index], Index]) -> Callable[[Index, Index], Index | None]:
    return lambda a, b: _by_constant(divide)(a, b) if a.lo >= 0 else None


_ARITHMETIC: dict[str, Callable[..., Index | None]] = {
    "cast": lambda a: a,
    "add": Index.__add__,
    "sub": Index.__sub__,
    "mul": _times,
    "floor_div": _by_constant(Index.__floordiv__),
    "floor_mod": _by_constant(Index.__mod__),
    "div": _truncating(Index.__floordiv__),
    "mod": _truncating(Index.__mod__),
    "min": lambda a, b: extremum("min", a, b),
    "max": lambda a, b: extremum("max", a, b),
    "abs": lambda a: extremum("max", a, a * -1),
}


def index_of(value: Value) -> Index | None:
    """`value`, if it is made of indices by arithmetic that cannot wrap."""
    known: dict[Node, Index] = {}
    for node in postorder([value], lambda n: not isinstance(n, IndexValue | Const | Op)):
        assert isinstance(node, Value)
        if node.dtype not in dtypes.INTEGERS:
            continue
        index = None
        if isinstance(node, IndexValue):
            index = node.index
        elif isinstance(node, Const) and abs(node.number) <= _LARGEST_CONSTANT:
            index = as_index(int(node.number))
        elif isinstance(node, Op) and node.name in _ARITHMETIC and known.keys() >= {*node.args}:
            index = _ARITHMETIC[node.name](*(known[arg] for arg in node.args))
        if index is not None and _fits(index, node.dtype):
            known[node] = index
    return known.get(value)


def _fits(index: Index, dtype: str) -> bool:
    low, high = dtypes.finite_range(dtype)
    # Every axis of a tiled kernel is shorter than 2^31.
    is_place = dtype == "int32" and isinstance(index, Var)
    return dtype == "int64" or is_place or low <= index.lo <= index.hi <= high


def with_positions(value: Value) -> Value:
    """`value`, with whatever it computes from positions alone as indices and their comparisons."""
    return Rewriter(visit=_as_position)(value)


def _as_position(node: Node) -> Node:
    if isinstance(node, Lookup) and (index := index_of(node.value)) is not None:
        if within(index, node.extent):
            return index
        is_valid = at_most(ZERO, index + node.extent) and at_most(index + 1, node.extent)
        return lookup(node.value, node.extent) if is_valid else node
    if not isinstance(node, Op):
        return node
    if (condition := _condition_tested(node)) is not None:
        return condition
    if (index := index_of(node) or _extremum_chosen(node)) is not None:
        return cast(index_value(index), node.dtype)
    sides = [index_of(arg) for arg in node.args] if node.dtype == "bool" else []
    if len(sides) != 2 or sides[0] is None or sides[1] is None:
        return node
    left, right = sides[0], sides[1]
    if node.name in ("lt", "le"):
        return _is_below(left, right, or_equal=node.name == "le")
    is_equal = op("logical_and", less(left, right + 1), less(right, left + 1))
    return is_equal if node.name == "eq" else op("logical_not", is_equal)


def _extremum_chosen(node: Op) -> Index | None:
    """For a select of the greater or the lesser of two indices, which is how TVM spells `abs`."""
    a, b = map(index_of, node.args[1:]) if node.name == "select" else (None, None)
    if a is None or b is None:
        return None
    for kind, low, high in (("min", a, b), ("max", b, a)):
        if node.args[0] in (less(low, high), less(low, high + 1)):
            return extremum(kind, a, b)
    return None


def _is_below(left: Index, right: Index, *, or_equal: bool) -> Value:
    """An extremum is compared side by side, so that a band is seen as its two edges."""
    for side, strictest in ((left, "max"), (right, "min")):
        if isinstance(side, Extremum) and side.free:
            parts = (x for x in side.children if isinstance(x, Index))
            pairs = ((x, right) if side is left else (left, x) for x in parts)
            tests = (_is_below(*pair, or_equal=or_equal) for pair in pairs)
            return op("logical_and" if side.kind == strictest else "logical_or", *tests)
    return less(left, right + int(or_equal))


def _condition_tested(node: Op) -> Value | None:
    """The condition of a select between constants, if `node` only asks which it took.

    `tril(ones) == 0` is such a test.
    """
    if node.name not in ("eq", "ne", "lt", "le", "cast") or node.dtype != "bool":
        return None
    args = list(map(before_widening, node.args))
    chosen = next((x for x in args if isinstance(x, Op) and x.name == "select"), None)
    if not isinstance(chosen, Op):
        return None
    answers = []
    for side in chosen.args[1:]:
        given = [side if x is chosen else x for x in args]
        numbers = [x.number for x in given if isinstance(x, Const)]
        if len(numbers) < len(args):
            return None
        answers.append((bool if node.name == "cast" else getattr(operator, node.name))(*numbers))
    if answers[0] == answers[1]:
        return None
    return chosen.args[0] if answers[0] else op("logical_not", chosen.args[0])
