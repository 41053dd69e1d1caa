"""Ops that are defined here, because TVM's TIR for them is missing, wrong or needlessly knotted."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tvm import tirx

from relax_fuse.ir import dtypes
from relax_fuse.ir.index import (
    ONE,
    ZERO,
    Index,
    Var,
    as_index,
    at_most,
    ceil_div,
    extremum,
    product,
    ravel,
    total,
    unravel,
)
from relax_fuse.ir.stage import Update, loop_indices
from relax_fuse.ir.value import (
    FALSE,
    TRUE,
    Tensor,
    Value,
    branch,
    cast,
    const,
    gather,
    index_value,
    less,
    load,
    lookup,
    masked,
    op,
    reduce,
)

from .definition import Definition, Indices, broadcast_load

_WIDE_FLOATS = (*dtypes.HALVES, "float32", "float64")


def wide_load(tensor: Tensor, at: Sequence[Index]) -> Value:
    return cast(load(tensor, at), dtypes.widened(tensor.dtype))


def reduce_over(combine: str, extents: Sequence[Index], term: Callable[[Indices], Value]) -> Value:
    k = Var("k", product(extents))
    return reduce(combine, k, term(unravel(k, extents)))


def all_of(tests: Iterable[Value]) -> Value:
    return functools.reduce(functools.partial(op, "logical_and"), [TRUE, *tests])


def lies_within(at: Sequence[Index], shape: Sequence[Index]) -> Value:
    pairs = zip(at, shape, strict=True)
    return all_of(test for i, n in pairs for test in (less(as_index(-1), i), less(i, n)))


def as_number(index: Index, dtype: str) -> Value:
    known = index.constant
    return cast(index_value(index), dtype) if known is None else const(known, dtype)


def _reshape(call: Definition) -> None:
    x = call.args[0]
    call.returns(lambda at: load(x, unravel(ravel(at, call.result.shape), x.shape)))


def _astype(call: Definition) -> None:
    x = call.args[0]

    def body(at: Indices) -> Value:
        if call.result.dtype != "float8_e5m2" or x.dtype not in _WIDE_FLOATS:
            return load(x, at)
        # The cast saturates, but it cancels against an earlier widening, which keeps an infinity.
        wide = cast(load(x, at), dtypes.widened(x.dtype))
        least, greatest = (const(end, wide.dtype) for end in dtypes.finite_range("float8_e5m2"))
        return op("max", op("min", wide, greatest), least)

    call.returns(body)


def _concat(call: Definition) -> None:
    """Each part is masked by its own range, where TVM's nest would mask it by all the others'."""
    parts = call.args[0]
    axis = int(call.attrs.axis) % len(call.result.shape)

    def body(at: Indices) -> Value:
        value: Value | None = None
        for number, part in enumerate(parts):
            position = at[axis] - total(earlier.shape[axis] for earlier in parts[:number])
            has_begun = less(as_index(-1), position)
            is_inside = op("logical_and", has_begun, less(position, part.shape[axis]))
            element = masked(load(part, (*at[:axis], position, *at[axis + 1 :])), is_inside)
            value = element if value is None else op("select", has_begun, element, value)
        assert value is not None
        return value

    call.returns(body)


def _split(call: Definition) -> None:
    """TVM's cannot make an empty part."""
    x, cuts = call.args[0], call.attrs.indices_or_sections
    axis = int(call.attrs.axis) % len(x.shape)
    if isinstance(cuts, tirx.IntImm):
        starts = [ceil_div(x.shape[axis], int(cuts)) * n for n in range(int(cuts))]
    else:
        starts = [as_index(max(int(cut), 0)) for cut in (0, *cuts)]

    def part(start: Index) -> Callable[[Indices], Value]:
        return lambda at: load(x, (*at[:axis], at[axis] + start, *at[axis + 1 :]))

    call.returns(*map(part, starts))


def along_axis(ids: Tensor, at: Indices, shape: Indices, axis: int) -> Indices:
    """The element that `ids` names at `at`. Its own place must exist along the other axes."""
    named = (load(ids, at) if k == axis else index_value(place) for k, place in enumerate(at))
    return tuple(map(lookup, named, shape))


def _gather_elements(call: Definition) -> None:
    x, ids = call.args
    axis = int(call.attrs.axis) % len(x.shape)
    call.returns(lambda at: gather(x, along_axis(ids, at, x.shape, axis)))


def _take(call: Definition) -> None:
    x, ids = call.args
    axis = int(call.attrs.axis or 0) % len(x.shape)
    rank = len(ids.shape) if isinstance(ids, Tensor) else 0
    extent, mode = x.shape[axis], str(call.attrs.mode)
    zero, count = const(0, "int64"), index_value(extent)
    may_fail = {"fast": TRUE, "nan": FALSE}.get(mode, less(extent, ONE))

    def body(at: Indices) -> Value:
        index = load(ids, at[axis : axis + rank]) if isinstance(ids, Tensor) else call.scalar(ids)
        if mode == "wrap":
            wide = "uint64" if index.dtype == "uint64" else "int64"
            index = op("floor_mod", cast(index, wide), cast(count, wide))
        if index.dtype == "uint64":
            # One too large for an int64 must not turn negative.
            index = op("min", index, const(2**63 - 1, "uint64"))
        index = cast(index, "int64")
        if mode == "clip":
            index = op("max", op("min", index, index_value(extent - 1)), zero)
        element = gather(x, (*at[:axis], lookup(index, extent, may_fail), *at[axis + rank :]))
        if mode != "nan":
            return element
        is_inside = op("logical_and", op("le", zero, index), op("lt", index, count))
        return branch(
            is_inside, element, const(math.nan if x.dtype in dtypes.FLOATS else 0, x.dtype)
        )

    call.returns(body)


def _slice_scatter(call: Definition) -> None:
    """TVM's needs a static extent, and reads the source out of bounds where it does not use it."""
    x, source, *bounds = call.args
    axis = int(call.attrs.axis) % len(x.shape)
    start, _, step = map(call.symbols.extent, bounds)
    if not at_most(ZERO, start):
        start = lookup(index_value(start), x.shape[axis], FALSE)

    def body(at: Indices) -> Value:
        distance = at[axis] - start
        position = distance // step
        tests = (
            less(as_index(-1), distance),
            less(position, source.shape[axis]),
            less(distance % step, ONE),
        )
        update = load(source, (*at[:axis], position, *at[axis + 1 :]))
        return branch(all_of(tests), update, load(x, at))

    call.returns(body)
    if at_most(ONE, step):
        at = loop_indices((*x.shape[:axis], source.shape[axis], *x.shape[axis + 1 :]))
        place = (*at[:axis], start + at[axis] * step, *at[axis + 1 :])
        is_inside = less(place[axis], x.shape[axis])
        call.returned_as(Update(x, at, place, cast(load(source, at), x.dtype), is_inside))


def _reflected_pad(call: Definition) -> None:
    """TVM's reflects only once, and takes any mode that it does not know for a constant."""
    x, widths = call.args[0], [int(width) for width in call.attrs.pad_width]
    if call.attrs.pad_mode != "reflect":
        raise call.refusal(f"has no mode {str(call.attrs.pad_mode)!r}")

    def source(place: Index, extent: Index, before: int, after: int) -> Index:
        if max(before, after) <= 0:
            return place - before
        period = extremum("max", extent * 2 - 2, ONE)
        phase = (place - before) % period
        return extremum("min", phase, period - phase)

    call.returns(lambda at: load(x, [*map(source, at, x.shape, widths[::2], widths[1::2])]))


def _arg_extreme(combine: str) -> Callable[[Definition], None]:
    """Two plain reductions: the extreme, then the first place that holds it."""

    def definition(call: Definition) -> None:
        x, shape = call.args[0], call.result.shape
        axis = None if call.attrs.axis is None else int(call.attrs.axis) % len(x.shape)
        length = product(x.shape) if axis is None else x.shape[axis]
        dtype = "uint8" if x.dtype == "bool" else dtypes.widened(x.dtype)
        place_dtype = "int32" if length.hi < 2**31 else "int64"

        def element(at: Indices, k: Index) -> Value:
            if axis is None:
                return cast(load(x, unravel(k, x.shape)), dtype)
            return cast(load(x, (*at[:axis], k, *at[axis + (len(at) == len(x.shape)) :])), dtype)

        def extreme(at: Indices) -> Value:
            return reduce(combine, k := Var("k", length), element(at, k))

        def first_place(at: Indices) -> Value:
            value = element(at, k := Var("k", length))
            is_extreme = op("logical_or", op("eq", value, load(best, at)), op("ne", value, value))
            here, nowhere = (cast(index_value(place), place_dtype) for place in (k, length))
            return reduce("min", k, op("select", is_extreme, here, nowhere))

        best = call.temporary(shape, dtype, extreme)
        call.returns(first_place)

    return definition


def _log_add_exp(call: Definition) -> None:
    def body(at: Indices) -> Value:
        dtype = dtypes.widened(call.result.dtype)
        a, b = (cast(broadcast_load(x, at), dtype) for x in call.args)
        high, low = op("max", a, b), op("min", a, b)
        # Equal infinities have no difference.
        gap = op("select", op("eq", a, b), const(0, dtype), op("sub", low, high))
        return op("add", high, op("log1p", op("exp", gap)))

    call.returns(body)


def _multiply_add(call: Definition) -> None:
    def body(at: Indices) -> Value:
        dtype = dtypes.widened(call.result.dtype)
        a, b, c = (cast(load(x, at), dtype) for x in call.args)
        return op("fma", a, b, c) if dtype in dtypes.FLOATS else op("add", op("mul", a, b), c)

    call.returns(body)


def _pixel_shuffle(call: Definition) -> None:
    x, factor = call.args[0], int(call.attrs.upscale_factor)

    def body(at: Indices) -> Value:
        *batch, channel, row, column = at
        source = (channel * factor + row % factor) * factor + column % factor
        return load(x, (*batch, source, row // factor, column // factor))

    call.returns(body)


def _scalar_function(name: str) -> Callable[[Definition], None]:
    """The op that applies a function of cuda/scalar.cuh to its operands."""

    def definition(call: Definition) -> None:
        dtype = dtypes.widened(call.result.dtype)

        def operand(x: Any, at: Indices) -> Value:
            return cast(broadcast_load(x, at) if isinstance(x, Tensor) else call.scalar(x), dtype)

        call.returns(lambda at: op(name, *(operand(x, at) for x in call.args)))

    return definition


def _logical(name: str) -> Callable[[Definition], None]:
    """Any number but zero is true. TVM's exclusive or of integers is the bitwise one."""

    def definition(call: Definition) -> None:
        call.returns(lambda at: op(name, *(cast(broadcast_load(x, at), "bool") for x in call.args)))

    return definition


def _integer_clip(call: Definition) -> None:
    """A bound may lie outside the dtype, where TVM cannot spell it."""
    x, *bounds = call.args
    low, high = dtypes.finite_range(x.dtype)
    least, greatest = (const(min(max(bound.value, low), high), x.dtype) for bound in bounds)
    call.returns(lambda at: op("max", op("min", load(x, at), greatest), least))


def _unsigned_sign(call: Definition) -> None:
    call.returns(lambda at: cast(load(call.args[0], at), "bool"))


def _unsigned_negative(call: Definition) -> None:
    call.returns(lambda at: op("sub", const(0, call.result.dtype), load(call.args[0], at)))


DEFINITIONS = {
    "reshape": _reshape,
    "flatten": _reshape,
    "nn.batch_flatten": _reshape,
    "squeeze": _reshape,
    "expand_dims": _reshape,
    "astype": _astype,
    "concat": _concat,
    "split": _split,
    "take": _take,
    "gather_elements": _gather_elements,
    "slice_scatter": _slice_scatter,
    "nn.pad": _reflected_pad,
    "argmax": _arg_extreme("max"),
    "argmin": _arg_extreme("min"),
    "log_add_exp": _log_add_exp,
    "ewise_fma": _multiply_add,
    "nn.pixel_shuffle": _pixel_shuffle,
    "power": _scalar_function("pow"),
    "floor_divide": _scalar_function("floor_div"),
    "floor_mod": _scalar_function("floor_mod"),
    **{name: _logical(name) for name in ("logical_and", "logical_or", "logical_not")},
    "logical_xor": _logical("ne"),
    "clip": _integer_clip,
    "sign": _unsigned_sign,
    "negative": _unsigned_negative,
}
