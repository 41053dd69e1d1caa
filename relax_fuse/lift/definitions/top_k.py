"""Top-k of a short row as stages, from which the general passes make one row kernel."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from relax_fuse.ir import dtypes
from relax_fuse.ir.index import ONE, Index, Var, as_index
from relax_fuse.ir.value import Tensor, Value, cast, const, index_value, less, load, op, reduce

from .definition import Definition, Indices

# Top-k takes one pass over the row, in registers, for each of the k.
_MOST_CHOICES, _LONGEST_ROW = 16, 4096


def is_few(dtype: str, count: Index, length: Index) -> bool:
    """Whether `top_few` finds `count` elements in rows of this length."""
    fits = dtypes.widened(dtype) == "float32" or dtypes.holds("int32", dtype)
    return fits and count.hi <= min(_MOST_CHOICES, length.lo) and length.hi <= _LONGEST_ROW


def top_few(call: Definition, axis: int, is_largest: bool) -> list[Callable[[Indices], Value]]:
    """The bodies of the values and of their places.

    Packs each element with its place into one key, so that a round is a plain maximum. Ties go to
    the first place. NaN counts as the largest number, and -0 as less than 0.
    """
    x = call.args[0]
    length, count = x.shape[axis], int(call.result.shape[axis].hi)
    i32, i64 = partial(const, dtype="int32"), partial(const, dtype="int64")
    is_float = x.dtype in dtypes.FLOATS

    def ordered(bits: Value) -> Value:
        """Between a float's bits and an integer that sorts as it does; its own inverse."""
        sign = op("bit_and", op("shift_right", bits, i32(31)), i32(2**31 - 1))
        return op("bit_xor", bits, sign)

    def key(at: Indices, place: Index) -> Value:
        element = cast(
            load(x, (*at[:axis], place, *at[axis + 1 :])), "float32" if is_float else "int32"
        )
        if is_float:
            bits = ordered(op("reinterpret", element, i32(0)))
            element = op("select", op("ne", element, element), i32(2**31 - 1), bits)
        rank = cast(element if is_largest else op("bit_not", element), "int64")
        return op("bit_or", op("shift_left", rank, i64(32)), index_value(length - place))

    def next_best(earlier: list[Tensor], at: Indices) -> Value:
        candidate = key(at, k := Var("k", length))
        for best in earlier[-1:]:
            candidate = op("select", op("lt", candidate, load(best, at)), candidate, i64(-(2**63)))
        return reduce("max", k, candidate)

    def chosen(at: Indices) -> Value:
        row = (*at[:axis], as_index(0), *at[axis + 1 :])
        value = load(rounds[0], row)
        for number in range(1, len(rounds)):
            value = op("select", less(at[axis], as_index(number)), value, load(rounds[number], row))
        return value

    def value(at: Indices) -> Value:
        rank = cast(op("shift_right", load(keys, at), i64(32)), "int32")
        rank = rank if is_largest else op("bit_not", rank)
        return op("reinterpret", ordered(rank), const(0, "float32")) if is_float else rank

    def place(at: Indices) -> Value:
        return op("sub", index_value(length), op("bit_and", load(keys, at), i64(2**32 - 1)))

    rounds: list[Tensor] = []
    for _ in range(count):
        shape = (*x.shape[:axis], ONE, *x.shape[axis + 1 :])
        rounds.append(call.temporary(shape, "int64", partial(next_best, rounds)))
    keys = call.temporary(call.result.shape, "int64", chosen)
    return [value, place]
