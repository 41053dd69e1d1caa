"""Gathers and scatters. An index stays as it is, so that one out of range is an error."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from tvm import relax

from ..extents import are_equal, shape_of, wide
from .op import AtenOp, converts, dtype_name, example_of, name_of
from .views import cut, is_shaped, permute

R = relax.op


@converts("index_select.default")
def _index_select(op: AtenOp, x: Any, dim: int, index: Any) -> relax.Expr:
    return R.take(op.with_axis(x), op.with_axis(index), dim)


@converts("embedding.default")
def _embedding(op: AtenOp, table: Any, ids: Any, *_: Any) -> relax.Expr:
    return R.take(table, ids, 0)


def _indexed_axes(indices: Sequence[Any]) -> list[int]:
    return [axis for axis, index in enumerate(indices) if index is not None]


def _has_boolean_index(node: Any) -> str | None:
    if {torch.bool, torch.uint8}.isdisjoint(x and example_of(x).dtype for x in node.args[1]):
        return None
    return "a boolean index gives a shape that depends on data"


def to_front(rank: int, axes: Sequence[int]) -> list[int]:
    return [*axes, *(axis for axis in range(rank) if axis not in axes)]


def _are_adjacent(axes: Sequence[int]) -> bool:
    return axes[-1] - axes[0] == len(axes) - 1


def _broadcast(op: AtenOp, parts: Sequence[Any]) -> list[relax.Expr]:
    total = functools.reduce(R.add, [op.cast(part, "int64") for part in parts])
    shape = shape_of(op.builder.normalize(total))
    return [x if is_shaped(x, shape) else op.emit(R.broadcast_to(x, shape)) for x in parts]


@converts("index.Tensor", unless=_has_boolean_index)
def _index(op: AtenOp, x: Any, indices: Sequence[Any]) -> relax.Expr:
    axes = _indexed_axes(indices)
    if len(axes) == 1:
        return R.take(x, indices[axes[0]], axes[0])
    chosen = _broadcast(op, [op.cast(indices[axis], "int64") for axis in axes])
    result = op.emit(R.index_tensor(permute(op, x, to_front(x.ty.ndim, axes)), chosen))
    # As in NumPy, the new axes take the place of adjacent indexed ones, and otherwise come first.
    rank, before = chosen[0].ty.ndim, axes[0] if _are_adjacent(axes) else 0
    return permute(op, result, to_front(result.ty.ndim, range(rank, rank + before)))


@converts("index_put.default", unless=_has_boolean_index)
def _index_put(
    op: AtenOp, x: Any, indices: Sequence[Any], values: Any, accumulate: bool = False
) -> relax.Expr:
    values = op.cast(values, op.dtype)
    if accumulate:
        x, values = _summable(op, x), _summable(op, values)
    axes = _indexed_axes(indices)
    chosen = _broadcast(op, [op.cast(indices[axis], "int64") for axis in axes])
    order = to_front(x.ty.ndim, axes)
    x = permute(op, x, order)
    entries, rest = shape_of(chosen[0]), shape_of(x)[len(axes) :]
    before = axes[0] if _are_adjacent(axes) else 0
    shape = [*rest[:before], *entries, *rest[before:]]
    if (spare := values.ty.ndim - len(shape)) > 0:
        values = R.squeeze(values, list(range(spare)))
    values = op.emit(R.broadcast_to(values, shape))
    values = permute(op, values, to_front(values.ty.ndim, range(before, before + len(entries))))
    places = R.concat([R.expand_dims(index, -1) for index in chosen], -1)
    result = op.emit(R.scatter_nd(x, places, values, "add" if accumulate else "update"))
    return permute(op, result, [order.index(axis) for axis in range(len(order))])


def _summable(op: AtenOp, x: relax.Expr) -> relax.Expr:
    return op.cast(x, "int32" if op.dtype == "bool" else op.dtype)


def _require_within(op: AtenOp, index: relax.Expr, x: relax.Expr, but: int | None = None) -> None:
    for axis, (length, extent) in enumerate(zip(shape_of(index), shape_of(x), strict=True)):
        if axis != but:
            op.require(wide(length) <= extent)


@converts("gather.default")
def _gather(op: AtenOp, x: Any, dim: int, index: Any, sparse_grad: bool = False) -> relax.Expr:
    x, index = op.with_axis(x), op.with_axis(index)
    _require_within(op, index, x, but=dim % x.ty.ndim)
    return R.gather_elements(x, index, dim % x.ty.ndim)


def along_axis(op: AtenOp, x: Any, dim: int, index: Any, source: Any) -> tuple[Any, int, Any, Any]:
    """A scatter's operands, each with an axis, and the source cut to the shape of the index."""
    x, index, source = map(op.with_axis, (x, index, source))
    dim %= x.ty.ndim
    _require_within(op, index, x, but=dim)
    _require_within(op, index, source)
    for axis, (length, extent) in enumerate(zip(shape_of(index), shape_of(source), strict=True)):
        if not are_equal(length, extent):
            source = op.emit(cut(source, axis, 0, length))
    return x, dim, index, source


@converts("scatter.src", "scatter.value", "scatter_add.default")
def _scatter(op: AtenOp, x: Any, dim: int, index: Any, source: Any) -> relax.Expr:
    if 0 in shape_of(index):
        return x
    if name_of(op.node) == "scatter.value":
        source = op.emit(R.broadcast_to(op.scalar(source), shape_of(op.with_axis(index))))
    x, dim, index, source = along_axis(op, x, dim, index, source)
    if name_of(op.node) == "scatter_add.default":
        return R.scatter_elements(_summable(op, x), index, _summable(op, source), dim, "add")
    return R.scatter_elements(x, index, source, dim, "update")


@converts("masked_select.default")
def _masked_select(op: AtenOp, x: Any, mask: Any) -> relax.Expr:
    x, mask = (op.emit(R.reshape(part, [-1])) for part in _broadcast(op, [x, mask]))
    op.sizes.declare(op.example.shape[0], f"{op.node.name}_count")
    places = op.builder.match_cast(R.nonzero(mask), relax.TensorType([1, *op.shape], "int64"))
    return R.take(x, R.squeeze(places, 0), 0)


@converts("bucketize.Tensor")
def _bucketize(
    op: AtenOp, x: Any, boundaries: Any, out_int32: bool = False, right: bool = False
) -> relax.Expr:
    if 0 in shape_of(boundaries):
        return R.zeros(op.shape, op.dtype)
    common = dtype_name(torch.result_type(*map(example_of, op.node.args[:2])))
    x, boundaries = op.cast(op.with_axis(x), common), op.cast(boundaries, common)
    return R.bucketize(x, boundaries, out_int32, right)
