"""Live ranges: what a condition comes to on a whole tile.

Comparisons of indices are decided by interval arithmetic. One on data is decided where it is
monotone along the tile: an index against a length, or the sign of a map whose padding comes last.
It is also decided where the least and the most of its data are known. Any other may hold anywhere
and fail anywhere.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeVar

from . import dtypes
from .index import (
    ONE,
    ZERO,
    Extremum,
    Index,
    Quotient,
    Ranged,
    Var,
    as_index,
    ceil_div,
    extremum,
    polynomial,
    product,
)
from .node import Node, postorder
from .positions import index_of
from .value import (
    COMPARISONS,
    TRUE,
    IsNegative,
    Load,
    Op,
    Value,
    before_widening,
    cast,
    const,
    index_value,
    less,
    load,
    lookup,
    op,
)

T = TypeVar("T")
_CONNECTIVES = ("logical_not", "logical_and", "logical_or", "select")
#: The first and the last value of each variable that runs within a tile. Both are in its extent.
Tile = Mapping[Var, tuple[Index, Index]]

#: The least and the most that some values from data are on a tile.
Known = Mapping[Value, tuple[Value, Value]]


class Coverage(NamedTuple):
    """A condition holds on none of a tile unless `may_hold`, and on all unless `may_fail`."""

    may_hold: Value
    may_fail: Value


class Range(NamedTuple):
    """From `first` up to `end`. It may be empty, and may reach beyond its axis."""

    first: Index
    end: Index


def whole(axes: Iterable[Var]) -> Tile:
    return {axis: (ZERO, axis.extent - 1) for axis in axes}


def coverage(condition: Value, tile: Tile, known: Known | None = None) -> Coverage:
    """The answers are in terms of the tile's ends, and of the variables that it holds fixed."""
    return Coverage(
        *_decide(
            condition,
            lambda part: _cover(part, tile, known or {}),
            lambda a, b: op("logical_and", a, b),
            lambda a, b: op("logical_or", a, b),
        )
    )


def live_range(condition: Value, axis: Var, tile: Tile) -> Range:
    """A range of `axis` outside which `condition` holds on none of `tile`."""
    everywhere = Range(ZERO, axis.extent)

    def only_if(is_live: Value) -> Range:
        end = lookup(cast(is_live, "int64"), as_index(2)) * axis.extent
        return Range(axis.extent - end, end)

    def solve(part: Value) -> tuple[Range, Range]:
        if axis not in part.free:
            may_hold, may_fail = _cover(part, tile, {})
            return only_if(may_hold), only_if(may_fail)
        if (gap := _gap(part) or _gap_to_length(part, {*tile, axis})) is None:
            return everywhere, everywhere
        return _where_negative(gap, axis, tile), _where_negative(gap * -1 - 1, axis, tile)

    def intersection(a: Range, b: Range) -> Range:
        if everywhere in (a, b):
            return b if a == everywhere else a
        return Range(extremum("max", a.first, b.first), extremum("min", a.end, b.end))

    def hull(a: Range, b: Range) -> Range:
        if everywhere in (a, b):
            return everywhere
        return Range(extremum("min", a.first, b.first), extremum("max", a.end, b.end))

    return _decide(condition, solve, intersection, hull)[0]


def undecided(condition: Value, tile: Tile) -> list[Value]:
    """The comparisons in `condition` of which nothing can be said on a tile."""
    connectives = postorder([condition], _is_part)
    parts = dict.fromkeys([condition, *(part for node in connectives for part in node.children)])
    compared = (part for part in parts if isinstance(part, Value) and _is_part(part))
    return [part for part in compared if _cover(part, tile, {}) == (TRUE, TRUE)]


def _is_part(node: Node) -> bool:
    return not (isinstance(node, Op) and node.dtype == "bool" and node.name in _CONNECTIVES)


def _decide(
    condition: Value,
    decide_part: Callable[[Value], tuple[T, T]],
    both: Callable[[T, T], T],
    either: Callable[[T, T], T],
) -> tuple[T, T]:
    """Where `condition` may hold and where it may fail, from the same of each comparison in it."""
    known: dict[Node, tuple[T, T]] = {}
    for node in postorder([condition], _is_part):
        assert isinstance(node, Op)
        holds, fails = zip(*(known.get(arg) or decide_part(arg) for arg in node.args), strict=True)
        if node.name == "logical_not":
            known[node] = fails[0], holds[0]
        elif node.name == "logical_and":
            known[node] = both(*holds), either(*fails)
        elif node.name == "logical_or":
            known[node] = either(*holds), both(*fails)
        else:
            known[node] = (
                either(both(holds[0], holds[1]), both(fails[0], holds[2])),
                either(both(holds[0], fails[1]), both(fails[0], fails[2])),
            )
    return known.get(condition) or decide_part(condition)


def _cover(part: Value, tile: Tile, known: Known) -> tuple[Value, Value]:
    if part.free.isdisjoint(tile):
        return part, op("logical_not", part)
    if part in known:
        always, sometimes = known[part]
        return sometimes, op("logical_not", always)
    if (gap := _gap(part)) and (ends := _bounds(gap, tile)):
        return less(ends[0], ZERO), less(as_index(-1), ends[1])
    if not isinstance(part, Op) or part.name not in COMPARISONS:
        return TRUE, TRUE
    is_sign_test = part.name == "le" and part.args[0] is const(0, part.args[0].dtype)
    left, right = (_value_bounds(side, tile, known) for side in part.args)
    right = right or (_sign_bounds(part.args[1], tile) if is_sign_test else None)
    if not left or not right:
        return TRUE, TRUE
    if part.name in ("lt", "le"):
        return op(part.name, left[0], right[1]), op("logical_not", op(part.name, left[1], right[0]))
    overlap = op("logical_and", op("le", left[0], right[1]), op("le", right[0], left[1]))
    differ = op("logical_or", op("lt", left[0], right[1]), op("lt", right[0], left[1]))
    return (overlap, differ) if part.name == "eq" else (differ, overlap)


def _where_negative(gap: Index, axis: Var, tile: Tile) -> Range:
    everywhere = Range(ZERO, axis.extent)
    moving = {term: c for term, c in gap.terms.items() if axis in product(term).free}
    rest = _bounds(gap - polynomial(moving), tile)
    if len(moving) != 1 or rest is None:
        return everywhere
    ((term, slope),) = moving.items()
    position = product(term)
    # The gap can be negative only below this if it rises, and only from this on if it falls.
    edge = ceil_div(rest[0] * -1, slope) if slope > 0 else rest[0] // -slope + 1
    if position is axis:
        return Range(ZERO, edge) if slope > 0 else Range(edge, axis.extent)
    if isinstance(position, Quotient) and position.divisor.constant:
        past_edge = position.numerator - edge * position.divisor
        return _where_negative(past_edge if slope > 0 else past_edge * -1 - 1, axis, tile)
    return everywhere


# Comparisons as indices.


def _gap(part: Value) -> Index | None:
    """An index that is negative just where `part` holds, if that compares indices."""
    if isinstance(part, IsNegative):
        return part.index
    if not isinstance(part, Op) or part.name not in ("lt", "le"):
        return None
    left, right = map(index_of, part.args)
    return left and right and left - right - int(part.name == "le")


def _gap_to_length(part: Value, running: set[Var]) -> Index | None:
    """As `_gap`, where one side is an integer from data that is the same for all of `running`."""
    if not isinstance(part, Op) or part.name not in ("lt", "le"):
        return None
    for sign, (position, length) in ((1, part.args), (-1, part.args[::-1])):
        index = index_of(position)
        ends = index and _bounds(index, whole(index.free))
        if (
            index
            and ends
            and running.isdisjoint(length.free)
            and dtypes.holds("int64", length.dtype)
        ):
            # Held to one past all that the index can be, it compares alike.
            low, high = ends[0] - 1, ends[1] + 1
            held = op("min", op("max", cast(length, "int64"), index_value(low)), index_value(high))
            bound = low + lookup(op("sub", held, index_value(low)), high - low + 1)
            return (index - bound) * sign - int(part.name == "le")
    return None


# Intervals. Each function gives the least and the most that its argument can be on a tile.


def _bounds(index: Index, tile: Tile) -> tuple[Index, Index] | None:
    least = most = ZERO
    for term, coefficient in index.terms.items():
        running = [atom for atom in term if not atom.free.isdisjoint(tile)]
        fixed = product(atom for atom in term if atom not in running) * coefficient
        ends = _atom_bounds(running[0], tile) if running else (ONE, ONE)
        if ends is None or len(running) > 1 or (running and fixed.lo < 0 < fixed.hi):
            return None
        low, high = ends if fixed.lo >= 0 else ends[::-1]
        least, most = least + low * fixed, most + high * fixed
    return least, most


def _atom_bounds(atom: Index, tile: Tile) -> tuple[Index, Index] | None:
    if isinstance(atom, Var):
        return tile[atom]
    if isinstance(atom, Quotient) and atom.divisor.free.isdisjoint(tile):
        ends = _bounds(atom.numerator, tile)
        return ends and (ends[0] // atom.divisor, ends[1] // atom.divisor)
    if isinstance(atom, Extremum):
        a, b = (_bounds(side, tile) for side in atom.children if isinstance(side, Index))
        return a and b and (extremum(atom.kind, a[0], b[0]), extremum(atom.kind, a[1], b[1]))
    if isinstance(atom, Ranged) and atom.extent.free.isdisjoint(tile):
        return ZERO, extremum("max", atom.extent - 1, ZERO)
    return None


def _value_bounds(value: Value, tile: Tile, known: Known) -> tuple[Value, Value] | None:
    if value.dtype not in dtypes.INTEGERS:
        return None
    if value.free.isdisjoint(tile):
        return value, value
    if value in known:
        return known[value]
    if (index := index_of(value)) and (ends := _bounds(index, tile)):
        return cast(index_value(ends[0]), value.dtype), cast(index_value(ends[1]), value.dtype)
    if not isinstance(value, Op) or value.name not in ("add", "sub"):
        return None
    # A position that is moved by a number from data.
    moving = [side for side in value.args if not side.free.isdisjoint(tile)]
    is_position = len(moving) == 1 and index_of(moving[0])
    if not (places := is_position and _value_bounds(moving[0], tile, known)):
        return None
    a, b = (op(value.name, *(end if x in moving else x for x in value.args)) for end in places)
    low, high = (b, a) if value.name == "sub" and moving[0] is value.args[1] else (a, b)
    least, most = (const(end, value.dtype) for end in dtypes.finite_range(value.dtype))
    wraps = op("lt", high, low)
    return op("select", wraps, least, low), op("select", wraps, most, high)


def _sign_bounds(value: Value, tile: Tile) -> tuple[Value, Value] | None:
    """Bounds on the sign alone, for a tile that lies within one run of a map."""
    read = before_widening(value)
    if not isinstance(read, Load) or read.mask is not TRUE or not (run := read.tensor.padded_runs):
        return None
    ends = _bounds(read.offset, tile)
    if ends is None or ends[0] // run is not ends[1] // run:
        return None
    first, last = (cast(load(read.tensor, [offset]), value.dtype) for offset in ends)
    return last, first
