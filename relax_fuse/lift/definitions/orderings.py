"""Scans, sorts, top-k, medians, searches and draws."""

from __future__ import annotations

from collections.abc import Callable

from relax_fuse.ir import dtypes
from relax_fuse.ir.index import ONE, ZERO, Index, Var, as_index, product, unravel
from relax_fuse.ir.ordering import Drawn, Prefix, Ranked
from relax_fuse.ir.value import (
    FALSE,
    Tensor,
    Value,
    cast,
    const,
    gather,
    identity,
    index_value,
    less,
    load,
    lookup,
    masked,
    op,
    reduce,
)

from .definition import Definition, Indices
from .top_k import is_few, top_few

#: Kernels count places in a row in int32.
_LONGEST_ROW = 2**31 - 1
#: No GPU holds more boundaries, so a search of a symbolic number of them starts at this.
_MOST_BOUNDARIES = 2**38 - 1

Body = Callable[[Indices], Value]


def _axis(call: Definition) -> int:
    axis, rank = int(call.attrs.axis), max(len(call.args[0].shape), 1)
    if not -rank <= axis < rank:
        raise call.refusal(f"has no axis {axis}")
    return axis % rank


def _row_axis(call: Definition, length: Index) -> Var:
    if length is ZERO or length.lo > _LONGEST_ROW:
        raise call.refusal(f"takes rows of 1 to {_LONGEST_ROW:,} elements, not {length.lo:,}")
    return Var("k", length)


def _along(x: Tensor, at: Indices, axis: int, place: Index) -> Value:
    return load(x, (*at[:axis], place, *at[axis + 1 :]))


def _scan(combine: str) -> Callable[[Definition], None]:
    """Terms take the result's type. Narrow ones are then combined in 32 bits, and rounded once."""

    def definition(call: Definition) -> None:
        x, dtype, is_exclusive = call.args[0], call.result.dtype, bool(call.attrs.exclusive)
        is_flat = call.attrs.axis is None or not x.shape
        axis = 0 if is_flat else _axis(call)
        length = x.size if is_flat else x.shape[axis]
        wide = dtypes.widened(dtype)
        wide = wide if dtypes.itemsize(wide) >= 4 else "int32"

        def body(at: Indices) -> Value:
            k = ZERO if length is ONE else Var("k", length)
            element = load(x, unravel(k, x.shape)) if is_flat else _along(x, at, axis, k)
            term = cast(cast(element, dtype), wide)
            if length is ONE:
                return identity(combine, wide) if is_exclusive else term
            return Prefix.intern(combine, is_exclusive, k, term, at[axis])

        call.returns(body)

    return definition


def _ranked(call: Definition, *, is_place: bool, is_descending: bool) -> Body:
    x, axis = call.args[0], _axis(call)

    def body(at: Indices) -> Value:
        if not x.shape or x.shape[axis] is ONE:
            return const(0, "int32") if is_place else load(x, _first(at, axis))
        k = _row_axis(call, x.shape[axis])
        return Ranked.intern(is_place, is_descending, k, _along(x, at, axis, k), at[axis])

    return body


def _first(at: Indices, axis: int) -> Indices:
    return tuple(ZERO if number == axis else index for number, index in enumerate(at))


def _sort(*, is_place: bool) -> Callable[[Definition], None]:
    return lambda call: call.returns(
        _ranked(call, is_place=is_place, is_descending=bool(call.attrs.descending))
    )


def _top_k(call: Definition) -> None:
    x, axis = call.args[0], _axis(call)
    parts = {"both": (False, True), "values": (False,), "indices": (True,)}
    are_places, is_largest = parts[str(call.attrs.ret_type)], bool(call.attrs.largest)
    if x.shape and is_few(x.dtype, call.result.shape[axis], x.shape[axis]):
        value, place = top_few(call, axis, is_largest)
        call.returns(*(place if is_place else value for is_place in are_places))
    else:
        call.returns(*(_ranked(call, is_place=p, is_descending=is_largest) for p in are_places))


def _is_nan(x: Value) -> Value:
    wide = cast(x, dtypes.widened(x.dtype))
    return op("ne", wide, wide) if x.dtype in dtypes.FLOATS else FALSE


def _median(call: Definition) -> None:
    """The lower of the two middle elements, or the first NaN. Over one axis, its place too."""
    x, rank = call.args[0], len(call.args[0].shape)
    reduced = sorted(int(axis) % rank for axis in call.attrs.axis or range(rank))
    kept = [axis for axis in range(rank) if axis not in reduced]
    rows, lengths = (tuple(x.shape[axis] for axis in axes) for axes in (kept, reduced))
    length = product(lengths)

    def indices(row: Indices, place: Index) -> Indices:
        named = dict(zip(kept + reduced, (*row, *unravel(place, lengths)), strict=True))
        return tuple(named[axis] for axis in range(rank))

    def sorted_place(at: Indices) -> Value:
        k = _row_axis(call, length)
        return Ranked.intern(True, False, k, load(x, indices(at[:-1], k)), at[-1])

    def place_of_nan(row: Indices) -> Value:
        k = Var("k", length)
        here, nowhere = cast(index_value(k), "int32"), identity("min", "int32")
        return reduce("min", k, op("select", _is_nan(load(x, indices(row, k))), here, nowhere))

    def row_of(at: Indices) -> Indices:
        return tuple(at[axis] for axis in kept) if len(at) == rank else at[: len(kept)]

    def place(at: Indices) -> Value:
        middle = lookup(index_value((length - 1) // 2), length)
        chosen = gather(order, (*row_of(at), middle))
        if first_nan is None:
            return chosen
        nan = load(first_nan, row_of(at))
        return op("select", op("eq", nan, identity("min", "int32")), chosen, nan)

    def value(at: Indices) -> Value:
        found = lookup(place(at), length, FALSE)
        return masked(load(x, indices(row_of(at), found)), has_elements)

    has_elements = less(ZERO, length)
    order = call.temporary((*rows, length), "int32", sorted_place)
    first_nan = call.temporary(rows, "int32", place_of_nan) if x.dtype in dtypes.FLOATS else None
    call.returns(*(value, place)[: len(call.results)])


def _bucketize(call: Definition) -> None:
    """A binary search, whose steps are the powers of two."""
    x, boundaries = call.args
    if len(boundaries.shape) != 1:
        raise call.refusal("takes boundaries with one axis")
    count, kinds = boundaries.size, (x.dtype, boundaries.dtype)
    if any(dtype in dtypes.FLOATS for dtype in kinds):
        common = "float64" if "float64" in kinds else "float32"
    else:
        common = x.dtype if x.dtype == boundaries.dtype else "int64"
    places = "int32" if count.hi < 2**30 else "int64"

    def is_below(edge: Value, element: Value) -> Value:
        if call.attrs.right:
            return op("logical_or", op("le", edge, element), _is_nan(element))
        is_number = op("logical_not", _is_nan(edge))
        return op("logical_and", op("logical_not", op("le", element, edge)), is_number)

    def body(at: Indices) -> Value:
        element, passed = cast(load(x, at), common), cast(index_value(ZERO), places)
        for bit in reversed(range(int(min(count.hi, _MOST_BOUNDARIES)).bit_length())):
            probe = op("add", passed, const(2**bit - 1, places))
            exists = op("lt", probe, cast(index_value(count), places))
            edge = load(
                boundaries, [lookup(probe, count, FALSE)], less(as_index(2**bit - 1), count)
            )
            goes_on = op("logical_and", exists, is_below(cast(edge, common), element))
            passed = op("select", goes_on, op("add", probe, const(1, places)), passed)
        return passed

    call.returns(body)


def _draw(call: Definition) -> None:
    chances, levels, rows = call.args
    wide = "float64" if "float64" in (chances.dtype, levels.dtype) else "float32"

    def body(at: Indices) -> Value:
        k, row = _row_axis(call, chances.shape[1]), lookup(load(rows, at), chances.shape[0])
        term = cast(gather(chances, (row, k)), wide)
        return Drawn.intern(k, term, cast(load(levels, at), wide))

    call.returns(body)


ORDERINGS = {
    "cumsum": _scan("add"),
    "cumprod": _scan("mul"),
    "sort": _sort(is_place=False),
    "argsort": _sort(is_place=True),
    "topk": _top_k,
    "median": _median,
    "bucketize": _bucketize,
    "multinomial_from_uniform": _draw,
}
