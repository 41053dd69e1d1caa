"""Views, gathers, scatters and new tensors. Symbolic shapes are taken from PyTorch's trace."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax

from ..extents import are_equal, shape_of, wide
from .op import Op, Unsupported, converts, dtype_of

R = relax.op


def _is_shaped(x: relax.Expr, shape: Sequence[Any]) -> bool:
    return x.ty.ndim == len(shape) and all(map(are_equal, shape_of(x), shape))


@converts("view.default", "_unsafe_view.default", "squeeze.dim", "squeeze.dims")
def _view(op: Op, x: Any, *_: Any) -> relax.Expr:
    return x if _is_shaped(x, op.shape) else R.reshape(x, relax.ShapeExpr(op.shape))


@converts("expand.default")
def _expand(op: Op, x: Any, *_: Any, **__: Any) -> relax.Expr:
    return x if _is_shaped(x, op.shape) else R.broadcast_to(x, op.shape)


@converts("copy.default")
def _copy(op: Op, _: Any, source: Any, non_blocking: bool = False) -> relax.Expr:
    return _expand(op, op.cast(source, op.dtype))


@converts("cat.default")
def _concat(op: Op, parts: Sequence[Any], dim: int = 0) -> relax.Expr:
    # PyTorch lets an empty vector stand in for a tensor of any rank.
    parts = [op.cast(part, op.dtype) for part in parts if part.ty.ndim == len(op.shape)]
    return parts[0] if len(parts) == 1 else R.concat(parts, dim)


def _from_start(index: Any, extent: Any) -> Any:
    if isinstance(index, int):
        return extent + index if index < 0 else index
    analyzer = tvm.sym.Analyzer()
    negation = analyzer.simplify(wide(0) - index)
    return extent - negation if isinstance(negation, tvm.ir.Var) else index


def _cut(x: relax.Expr, dim: int, start: Any, length: Any, step: Any = 1) -> relax.Expr:
    end = start + (length - 1) * step + 1
    return R.strided_slice(x, [dim], [wide(start)], [wide(end)], [step], assume_inbound=True)


@converts("slice.Tensor")
def _slice(
    op: Op, x: Any, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> relax.Expr:
    dim %= x.ty.ndim
    extent, length = shape_of(x)[dim], op.shape[dim]
    if are_equal(extent, length):
        return x
    if are_equal(length, 0):
        return R.zeros(op.shape, op.dtype)
    start = _from_start(0 if start is None else start, extent)
    if all(isinstance(size, int) for size in (start, length, extent)):
        return _cut(x, dim, max(start, 0), length, step)
    if step == 1 and isinstance(start, int) and are_equal(start + length, extent):
        return _cut(x, dim, start, length)
    # Unlike a slice, a take stays inside its tensor at every size.
    counts = R.arange(wide(0), wide(length), dtype="int64")
    first = R.maximum(op.cast(start, "int64"), op.cast(0, "int64"))
    return R.take(x, R.add(R.multiply(counts, op.cast(step, "int64")), first), dim, mode="clip")


@converts("select.int")
def _select(op: Op, x: Any, dim: int, index: Any) -> relax.Expr:
    dim %= x.ty.ndim
    extent = shape_of(x)[dim]
    if isinstance(extent, int) and isinstance(index, int):
        return R.squeeze(_cut(x, dim, index % extent, 1), dim)
    return R.take(x, op.cast(_from_start(index, extent), "int64"), dim, mode="clip")


@converts("split_with_sizes.default")
def _split(op: Op, x: Any, lengths: Sequence[Any], dim: int = 0) -> list[relax.Expr]:
    dim %= x.ty.ndim
    return [op.emit(_cut(x, dim, sum(lengths[:at]), n)) for at, n in enumerate(lengths)]


@converts("constant_pad_nd.default")
def _pad(op: Op, x: Any, widths: Sequence[Any], value: Any = 0) -> Any:
    if all(isinstance(number, int | float) for number in (*widths, value)):
        return NotImplemented
    fill = op.cast(value, op.dtype)
    for from_end, before in enumerate(widths[::2]):
        axis = x.ty.ndim - 1 - from_end
        counts = R.arange(wide(0), wide(op.shape[axis]), dtype="int64")
        places = op.emit(R.subtract(counts, op.cast(before, "int64")))
        zero, extent = (op.cast(end, "int64") for end in (0, shape_of(x)[axis]))
        is_inside = R.logical_and(R.less_equal(zero, places), R.less(places, extent))
        is_inside = R.reshape(is_inside, [op.shape[axis], *[1] * from_end])
        x = op.emit(R.where(is_inside, R.take(x, places, axis, mode="clip"), fill))
    return x


@converts("unfold.default")
def _unfold(op: Op, x: Any, dim: int, size: Any, step: Any) -> relax.Expr:
    rank = x.ty.ndim
    dim %= rank
    starts, within = (R.arange(wide(0), wide(n), dtype="int64") for n in (op.shape[dim], size))
    places = R.add(R.expand_dims(R.multiply(starts, op.cast(step, "int64")), 1), within)
    windows = op.emit(R.take(x, places, dim))
    return _permute(op, windows, [*range(dim + 1), *range(dim + 2, rank + 1), dim + 1])


@converts("index_select.default")
def _index_select(op: Op, x: Any, dim: int, index: Any) -> relax.Expr:
    return R.take(x, index if index.ty.ndim else R.reshape(index, [1]), dim)


@converts("embedding.default")
def _embedding(op: Op, table: Any, ids: Any, *_: Any) -> relax.Expr:
    return R.take(table, ids, 0)


def _indexed_axes(indices: Sequence[Any]) -> list[int]:
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    if any(dtype_of(indices[axis]) in ("bool", "uint8") for axis in axes):
        raise Unsupported("a boolean index gives a shape that depends on data")
    return axes


def _to_front(rank: int, axes: Sequence[int]) -> list[int]:
    return [*axes, *(axis for axis in range(rank) if axis not in axes)]


def _are_adjacent(axes: Sequence[int]) -> bool:
    return axes[-1] - axes[0] == len(axes) - 1


def _permute(op: Op, x: relax.Expr, order: Sequence[int]) -> relax.Expr:
    return x if list(order) == sorted(order) else op.emit(R.permute_dims(x, order))


def _broadcast_indices(op: Op, indices: Sequence[Any]) -> list[relax.Expr]:
    indices = [op.cast(index, "int64") for index in indices]
    shape = shape_of(op.builder.normalize(functools.reduce(R.add, indices)))
    return [i if _is_shaped(i, shape) else op.emit(R.broadcast_to(i, shape)) for i in indices]


@converts("index.Tensor")
def _index(op: Op, x: Any, indices: Sequence[Any]) -> relax.Expr:
    axes = _indexed_axes(indices)
    if len(axes) == 1:
        return R.take(x, indices[axes[0]], axes[0])
    chosen = _broadcast_indices(op, [indices[axis] for axis in axes])
    result = op.emit(R.index_tensor(_permute(op, x, _to_front(x.ty.ndim, axes)), chosen))
    # As in NumPy, the new axes take the place of adjacent indexed ones, and otherwise come first.
    rank, before = chosen[0].ty.ndim, axes[0] if _are_adjacent(axes) else 0
    return _permute(op, result, _to_front(result.ty.ndim, range(rank, rank + before)))


@converts("index_put.default")
def _index_put(
    op: Op, x: Any, indices: Sequence[Any], values: Any, accumulate: bool = False
) -> relax.Expr:
    values = op.cast(values, op.dtype)
    if len(indices) == 1 and dtype_of(indices[0]) == "bool" and values.ty.ndim == 0:
        mask = R.expand_dims(indices[0], list(range(indices[0].ty.ndim, x.ty.ndim)))
        return R.where(mask, R.add(x, values) if accumulate else values, x)

    axes = _indexed_axes(indices)
    chosen = _broadcast_indices(op, [indices[axis] for axis in axes])
    order = _to_front(x.ty.ndim, axes)
    x = _permute(op, x, order)
    entries, rest = shape_of(chosen[0]), shape_of(x)[len(axes) :]
    before = axes[0] if _are_adjacent(axes) else 0
    values = op.emit(R.broadcast_to(values, [*rest[:before], *entries, *rest[before:]]))
    values = _permute(op, values, _to_front(values.ty.ndim, range(before, before + len(entries))))
    places = R.concat([R.expand_dims(index, -1) for index in chosen], -1)
    result = op.emit(R.scatter_nd(x, places, values, "add" if accumulate else "update"))
    return _permute(op, result, [order.index(axis) for axis in range(len(order))])


@converts("scatter.src", "scatter_add.default")
def _scatter(op: Op, x: Any, dim: int, index: Any, source: Any) -> relax.Expr:
    for axis, (length, extent) in enumerate(zip(shape_of(index), shape_of(source), strict=True)):
        if not are_equal(length, extent):
            source = op.emit(_cut(source, axis, 0, length))
    reduction = "add" if op.node.target.__name__ == "scatter_add.default" else "update"
    return R.scatter_elements(x, index, source, dim % x.ty.ndim, reduction)


@converts("as_strided.default")
def _as_strided(op: Op, x: Any, shape: Any, strides: Any, offset: Any = None) -> relax.Expr:
    base = op.node.args[0].meta["val"]
    if not base.is_contiguous() or base.storage_offset() != 0:
        raise Unsupported("its strides refer to memory, so its operand must be contiguous")
    places = op.cast(0 if offset is None else offset, "int64")
    for extent, stride in zip(shape, strides, strict=True):
        steps = R.multiply(R.arange(wide(0), wide(extent), dtype="int64"), op.cast(stride, "int64"))
        places = R.add(R.expand_dims(places, -1), steps)
    return R.take(R.reshape(x, [-1]), places, 0)


@converts("arange.start_step")
def _arange(op: Op, start: Any, end: Any, step: Any = 1, **_: Any) -> relax.Expr:
    counts = R.arange(wide(0), wide(op.shape[0]), dtype="int64")
    dtype = "float64" if isinstance(start, float) or isinstance(step, float) else "int64"
    if not isinstance(step, int) or step != 1:
        counts = R.multiply(op.cast(counts, dtype), op.cast(step, dtype))
    is_from_zero = isinstance(start, int) and start == 0
    return counts if is_from_zero else R.add(op.cast(counts, dtype), op.cast(start, dtype))


@converts("full.default", "full_like.default")
def _full(op: Op, _: Any, value: Any, **__: Any) -> relax.Expr:
    return _expand(op, op.cast(value, op.dtype))


@converts("scalar_tensor.default")
def _scalar(op: Op, value: Any, **_: Any) -> relax.Expr:
    return op.cast(value, op.dtype)


@converts("empty.memory_format", "empty_permuted.default", "empty_strided.default")
def _empty(op: Op, *_: Any, **__: Any) -> relax.Expr:
    return _expand(op, op.cast(0, op.dtype))
