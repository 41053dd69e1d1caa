"""Ops that move elements to places that the shapes decide. Those are taken from the trace."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tvm import relax, tirx

from ..extents import are_equal, is_provable, shape_of, simplified, wide
from .casts import converted
from .op import AtenOp, converts, counting

R = relax.op


def is_shaped(x: relax.Expr, shape: Sequence[Any]) -> bool:
    return x.ty.ndim == len(shape) and all(map(are_equal, shape_of(x), shape))


def cut(x: relax.Expr, dim: int, start: Any, length: Any, step: Any = 1) -> relax.Expr:
    end = start + (length - 1) * step + 1
    return R.strided_slice(x, [dim], [wide(start)], [wide(end)], [step], assume_inbound=True)


@converts("view.default", "_unsafe_view.default")
def _view(op: AtenOp, x: Any, *_: Any) -> relax.Expr:
    return x if is_shaped(x, op.shape) else R.reshape(x, relax.ShapeExpr(op.shape))


@converts("unsqueeze.default")
def _unsqueeze(op: AtenOp, x: Any, dim: int) -> relax.Expr:
    return R.expand_dims(x, dim)


@converts("squeeze.dim", "squeeze.dims")
def _squeeze(op: AtenOp, x: Any, dim: Any) -> relax.Expr:
    for axis in [dim] if isinstance(dim, int) else dim:
        if x.ty.ndim and not are_equal(extent := shape_of(x)[axis], 1):
            op.require(tirx.NE(wide(extent), wide(1)))
    return _view(op, x)


@converts("permute.default")
def permute(op: AtenOp, x: relax.Expr, dims: Sequence[int]) -> relax.Expr:
    order = [axis % len(dims) for axis in dims]
    return x if order == sorted(order) else op.emit(R.permute_dims(x, order))


@converts("expand.default")
def expand(op: AtenOp, x: Any, *_: Any, **__: Any) -> relax.Expr:
    return x if is_shaped(x, op.shape) else R.broadcast_to(x, op.shape)


@converts("copy.default")
def _copy(op: AtenOp, _: Any, source: Any, non_blocking: bool = False) -> relax.Expr:
    return expand(op, op.cast(converted(op, source), op.dtype))


@converts("repeat.default")
def _repeat(op: AtenOp, x: Any, repeats: Sequence[Any]) -> relax.Expr:
    shape = [1] * (len(repeats) - x.ty.ndim) + shape_of(x)
    spaced = R.reshape(x, relax.ShapeExpr([n for extent in shape for n in (1, extent)]))
    copies = R.broadcast_to(spaced, [n for pair in zip(repeats, shape, strict=True) for n in pair])
    return R.reshape(copies, relax.ShapeExpr(op.shape))


@converts("flip.default")
def _flip(op: AtenOp, x: Any, dims: Sequence[int]) -> relax.Expr:
    for axis in dims if x.ty.ndim else ():
        x = op.emit(R.flip(x, axis % x.ty.ndim))
    return x


@converts("cat.default")
def _concat(op: AtenOp, parts: Sequence[Any], dim: int = 0) -> relax.Expr:
    # PyTorch lets an empty vector stand in for a tensor of any rank.
    parts = [op.cast(part, op.dtype) for part in parts if part.ty.ndim == len(op.shape)]
    return parts[0] if len(parts) == 1 else R.concat(parts, dim % len(op.shape))


def _from_start(index: Any, extent: Any) -> Any:
    """A negative index counts from the end."""
    if is_provable(index >= 0):
        return index
    if is_provable(index < 0):
        return extent + index
    return index + extent * tirx.min(tirx.max(wide(0) - index, wide(0)), wide(1))


def _slice_start(op: AtenOp, extent: Any, length: Any, start: Any, end: Any, step: Any) -> Any:
    """Where a slice begins. It must have the `length` that was traced."""

    def place(bound: Any) -> Any:
        if isinstance(bound, int) and abs(bound) >= 2**62:
            return wide(extent if bound > 0 else 0)
        return tirx.min(tirx.max(wide(_from_start(bound, extent)), wide(0)), wide(extent))

    first, last = place(0 if start is None else start), place(extent if end is None else end)
    count = (tirx.max(last - first, wide(0)) + step - 1) // step
    op.require(tirx.EQ(count, wide(length)))
    # A slice that is not empty begins within its axis.
    return start if start is not None and is_provable(start >= 0) else simplified(first)


@converts("slice.Tensor")
def _slice(
    op: AtenOp, x: Any, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> relax.Expr:
    dim %= x.ty.ndim
    extent, length = shape_of(x)[dim], op.shape[dim]
    start = _slice_start(op, extent, length, start, end, step)
    if are_equal(extent, length):
        return x
    if are_equal(length, 0):
        return R.zeros(op.shape, op.dtype)
    if all(isinstance(size, int) for size in (start, length, extent, step)):
        return cut(x, dim, start, length, step)
    is_at_an_end = isinstance(start, int) and (start == 0 or are_equal(start + length, extent))
    if are_equal(step, 1) and is_at_an_end:
        return cut(x, dim, start, length)
    steps = R.multiply(counting(length), op.cast(step, "int64"))
    return R.take(x, R.add(steps, op.cast(start, "int64")), dim)


@converts("slice_scatter.default")
def _slice_scatter(
    op: AtenOp, x: Any, source: Any, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> relax.Expr:
    dim %= x.ty.ndim
    extent, length = shape_of(x)[dim], shape_of(source)[dim]
    start, source = _slice_start(op, extent, length, start, end, step), op.cast(source, op.dtype)
    if are_equal(length, 0):
        return x
    if are_equal(length, extent):
        return source
    bounds = (start, start + (length - 1) * step + 1, step)
    return R.slice_scatter(x, source, *(relax.prim_value(wide(n)) for n in bounds), dim)


@converts("select.int")
def _select(op: AtenOp, x: Any, dim: int, index: Any) -> relax.Expr:
    dim %= x.ty.ndim
    extent = shape_of(x)[dim]
    op.require(tirx.all(wide(index) < extent, wide(index) + extent >= 0))
    if isinstance(extent, int) and isinstance(index, int):
        return R.squeeze(cut(x, dim, index % extent, 1), dim)
    place = _from_start(index, extent) if isinstance(index, int) else index
    return R.take(x, op.cast(place, "int64"), dim)


@converts("select_scatter.default")
def _select_scatter(op: AtenOp, x: Any, source: Any, dim: int, index: Any) -> relax.Expr:
    dim %= x.ty.ndim
    extent = shape_of(x)[dim]
    op.require(tirx.all(wide(index) < extent, wide(index) + extent >= 0))
    start, row = _from_start(index, extent), R.expand_dims(op.cast(source, op.dtype), dim)
    return R.slice_scatter(x, row, *(relax.prim_value(wide(n)) for n in (start, start + 1, 1)), dim)


@converts("split_with_sizes.default")
def _split(op: AtenOp, x: Any, lengths: Sequence[Any], dim: int = 0) -> list[relax.Expr]:
    dim %= x.ty.ndim
    op.require(tirx.all(*(wide(length) >= 0 for length in lengths)))
    op.require(tirx.EQ(wide(sum(lengths)), wide(shape_of(x)[dim])))
    return [op.emit(cut(x, dim, sum(lengths[:at]), n)) for at, n in enumerate(lengths)]


def in_memory(op: AtenOp, x: relax.Expr, order: Sequence[int], kept: int = 0) -> relax.Expr:
    """The axes of `x` in `order`, all but the first `kept` as one."""
    shape = [shape_of(x)[axis] for axis in order]
    flat = relax.ShapeExpr([*shape[:kept], math.prod(shape[kept:])])
    return op.emit(R.reshape(permute(op, x, order), flat))


def overwritten(
    op: AtenOp,
    x: relax.Expr,
    order: Sequence[int],
    kept: int,
    places: relax.Expr,
    source: relax.Expr,
) -> relax.Expr:
    """`x` with `source` at `places` along the last axis of `in_memory`."""
    places = R.broadcast_to(places, shape_of(source))
    flat = R.scatter_elements(in_memory(op, x, order, kept), places, source, kept)
    result = op.emit(R.reshape(flat, relax.ShapeExpr([shape_of(x)[axis] for axis in order])))
    return permute(op, result, [order.index(axis) for axis in range(len(order))])


def _diagonal_places(
    op: AtenOp, x: relax.Expr, length: Any, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> tuple[list[int], relax.Expr]:
    """An order of the axes that ends with the matrix, and the diagonal's places in that."""
    pair = [dim1 % x.ty.ndim, dim2 % x.ty.ndim]
    rows, columns = (shape_of(x)[axis] for axis in pair)
    row, column = max(-offset, 0), max(offset, 0)
    fits = tirx.max(tirx.min(wide(rows - row), wide(columns - column)), wide(0))
    op.require(tirx.EQ(fits, wide(length)))
    steps = R.multiply(counting(length), op.cast(columns + 1, "int64"))
    places = R.add(steps, op.cast(row * columns + column, "int64"))
    return [*(axis for axis in range(x.ty.ndim) if axis not in pair), *pair], places


@converts("diagonal.default")
def _diagonal(op: AtenOp, x: Any, *where: int, **named: int) -> relax.Expr:
    order, places = _diagonal_places(op, x, op.shape[-1], *where, **named)
    return R.take(in_memory(op, x, order, x.ty.ndim - 2), places, x.ty.ndim - 2)


@converts("diagonal_scatter.default")
def _diagonal_scatter(op: AtenOp, x: Any, source: Any, *where: int, **named: int) -> relax.Expr:
    order, places = _diagonal_places(op, x, shape_of(source)[-1], *where, **named)
    return overwritten(op, x, order, x.ty.ndim - 2, places, op.cast(source, op.dtype))


@converts("constant_pad_nd.default")
def _pad(op: AtenOp, x: Any, widths: Sequence[Any], value: Any = 0) -> Any:
    fill = op.scalar(value)
    for from_end, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True)):
        axis = x.ty.ndim - 1 - from_end
        extent = shape_of(x)[axis]
        if is_provable(tirx.all(wide(before) >= 0, wide(after) >= 0)):
            shapes = ([*shape_of(x)[:axis], n, *shape_of(x)[axis + 1 :]] for n in (before, after))
            head, tail = (
                [] if are_equal(shape[axis], 0) else [R.broadcast_to(fill, shape)]
                for shape in shapes
            )
            x = op.emit(R.concat([*head, x, *tail], axis)) if head or tail else x
            continue
        # A negative width cuts.
        op.require(extent + tirx.min(wide(before), wide(0)) + tirx.min(wide(after), wide(0)) >= 0)
        places = op.emit(R.subtract(counting(op.shape[axis]), op.cast(before, "int64")))
        zero, end = op.cast(0, "int64"), op.cast(extent, "int64")
        is_inside = R.logical_and(R.less_equal(zero, places), R.less(places, end))
        is_inside = R.reshape(is_inside, relax.ShapeExpr([op.shape[axis], *[1] * from_end]))
        x = op.emit(R.where(is_inside, R.take(x, places, axis, mode="clip"), fill))
    return x


@converts("unfold.default")
def _unfold(op: AtenOp, x: Any, dim: int, size: Any, step: Any) -> relax.Expr:
    if not (rank := x.ty.ndim):
        return expand(op, x)
    dim %= rank
    op.require(wide(size) <= shape_of(x)[dim])
    starts = R.multiply(counting(op.shape[dim]), op.cast(step, "int64"))
    windows = op.emit(R.take(x, R.add(R.expand_dims(starts, 1), counting(size)), dim))
    return permute(op, windows, [*range(dim + 1), *range(dim + 2, rank + 1), dim + 1])
