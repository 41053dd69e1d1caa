"""Scatters that combine what they send to one place."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from tvm import relax

from ..extents import shape_of
from .indexing import along_axis, to_front
from .op import AtenOp, converts, counting, dtype_of, widened
from .views import cut, permute

R = relax.op

#: Takes what is written to, what is sent, and how the two combine.
Scatter = Callable[[relax.Expr, relax.Expr, str], relax.Expr]

_COMBINES = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}
_BAG_MODES = ("sum", "mean", "amax")


def _neutral(reduce: str, dtype: str) -> Any:
    if reduce not in ("amax", "amin"):
        return int(reduce == "prod")
    if "float" in dtype:
        return -math.inf if reduce == "amax" else math.inf
    limits = torch.iinfo(getattr(torch, dtype))
    return limits.min if reduce == "amax" else limits.max


def _reduced(
    op: AtenOp,
    scatter: Scatter,
    x: relax.Expr,
    source: relax.Expr,
    counts: relax.Expr,
    reduce: str,
    include_self: bool,
) -> relax.Expr:
    """`counts` says how many terms each place is sent."""
    # A Relax scatter combines narrow floats in float32 itself, and can then update state by rows.
    dtype = widened(op.dtype) if reduce == "mean" else dtype_of(source)
    dtype = "int32" if dtype == "bool" else dtype
    x, source, one = op.cast(x, dtype), op.cast(source, dtype), op.cast(1, "int32")
    if not include_self:
        x = op.emit(R.where(R.less(counts, one), x, op.cast(_neutral(reduce, dtype), dtype)))
    result = op.emit(scatter(x, source, _COMBINES[reduce]))
    if reduce != "mean":
        return result
    terms = R.add(counts, one) if include_self else R.maximum(counts, one)
    if "float" in dtype:
        return R.divide(result, op.cast(terms, dtype))
    return R.floor_divide(op.cast(result, "int64"), op.cast(terms, "int64"))


@converts("scatter_reduce.two")
def _scatter_reduce(
    op: AtenOp, x: Any, dim: int, index: Any, source: Any, reduce: str, include_self: bool = True
) -> relax.Expr:
    if 0 in shape_of(index):
        return x
    x, dim, index, source = along_axis(op, x, dim, index, source)

    def scatter(into: relax.Expr, terms: relax.Expr, how: str) -> relax.Expr:
        return R.scatter_elements(into, index, terms, dim, how)

    counts = op.emit(
        scatter(R.zeros(shape_of(x), "int32"), R.ones(shape_of(index), "int32"), "add")
    )
    reduce = {"max": "amax", "min": "amin"}.get(reduce, reduce)
    return _reduced(op, scatter, x, source, counts, reduce, include_self)


def _rows_reduced(
    op: AtenOp, x: relax.Expr, index: relax.Expr, rows: relax.Expr, reduce: str, include_self: bool
) -> relax.Expr:
    places = op.emit(R.expand_dims(index, -1))

    def scatter(into: relax.Expr, terms: relax.Expr, how: str) -> relax.Expr:
        return R.scatter_nd(into, places, terms, how)

    counts = scatter(R.zeros(shape_of(x)[:1], "int32"), R.ones(shape_of(index), "int32"), "add")
    counts = op.emit(R.reshape(counts, relax.ShapeExpr([shape_of(x)[0], *[1] * (x.ty.ndim - 1)])))
    return op.emit(_reduced(op, scatter, x, rows, counts, reduce, include_self))


@converts("index_reduce.default")
def _index_reduce(
    op: AtenOp, x: Any, dim: int, index: Any, source: Any, reduce: str, include_self: bool = True
) -> relax.Expr:
    if 0 in shape_of(index):
        return x
    x, index, source = map(op.with_axis, (x, index, source))
    order = to_front(x.ty.ndim, [dim % x.ty.ndim])
    x, source = (permute(op, tensor, order) for tensor in (x, source))
    result = _rows_reduced(op, x, index, source, reduce, include_self)
    return permute(op, result, [order.index(axis) for axis in range(len(order))])


@converts("_embedding_bag.default", "_embedding_bag_forward_only.default")
def _embedding_bag(
    op: AtenOp,
    table: Any,
    indices: Any,
    offsets: Any,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Any = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> list[relax.Expr]:
    (bags, width), (count,) = op.shape, shape_of(indices)
    shapes = [op.sizes.shape(result.shape) for result in op.node.meta["val"]]
    results = [op.emit(R.zeros(shape, "int64")) for shape in shapes]
    if 0 in (bags, width, count):
        return results
    rows = op.widen(op.emit(R.take(table, indices, 0)))
    if per_sample_weights is not None:
        rows = op.emit(R.multiply(rows, R.expand_dims(op.widen(per_sample_weights), 1)))
    # Padding goes to a spare bag. An entry before the first offset goes out of range.
    begun = op.emit(R.bucketize(counting(count), op.cast(offsets, "int64"), False, True))
    one, spare = op.cast(1, "int64"), op.cast(bags, "int64")
    bag = owner = op.emit(R.where(R.less(begun, one), R.add(spare, one), R.subtract(begun, one)))
    if padding_idx >= 0:
        bag = R.where(R.equal(op.cast(indices, "int64"), op.cast(padding_idx, "int64")), spare, bag)
    empty = op.emit(R.zeros([bags + 1, width], op.dtype))
    reduce = _BAG_MODES[mode]
    bag = op.emit(bag)
    reduced = _rows_reduced(op, empty, bag, rows, reduce, include_self=reduce == "sum")
    # The rest are for a backward pass. Where that does not read one, its shape varies by device.
    places = op.emit(R.expand_dims(bag, -1))
    sizes = R.scatter_nd(R.zeros([bags + 1], "int32"), places, R.ones([count], "int32"), "add")
    results[:3] = cut(reduced, 0, 0, bags), owner, cut(sizes, 0, 0, shapes[2][0])
    if reduce == "amax":
        results[3] = cut(_rows_of_peaks(op, indices, rows, bag, reduced), 0, 0, bags)
    return results


def _rows_of_peaks(op: AtenOp, indices: Any, rows: Any, bag: Any, peaks: Any) -> relax.Expr:
    """The first row of the table that gave each peak. For an empty bag, CUDA's kernel has -1."""
    count = op.cast(shape_of(indices)[0], "int64")
    is_peak = R.logical_or(R.equal(rows, R.take(peaks, bag, 0)), R.not_equal(rows, rows))
    entries = R.where(is_peak, R.expand_dims(counting(shape_of(indices)[0]), 1), count)
    none = R.broadcast_to(count, shape_of(peaks))
    first = op.emit(R.scatter_nd(none, R.expand_dims(bag, -1), entries, "min"))
    found = R.take(op.cast(indices, "int64"), first, 0, mode="clip")
    return R.where(R.less(first, count), found, op.cast(-int(op.example.is_cuda), "int64"))
