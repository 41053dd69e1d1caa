"""Reductions, scans and sorts."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_symbols
from tvm import relax

from ..extents import are_equal, shape_of, wide
from .op import OBJECTIONS, AtenOp, arguments_of, converts, dtype_of, example_of, name_of
from .views import cut

R = relax.op


def _axes(x: relax.Expr, dim: Any) -> list[int]:
    """PyTorch's empty list means every axis, and a scalar has none to reduce."""
    if dim is None or dim == [] or not x.ty.ndim:
        return list(range(x.ty.ndim))
    return sorted(axis % x.ty.ndim for axis in ([dim] if isinstance(dim, int) else dim))


def _reduce(function: Any, x: relax.Expr, dim: Any, keepdim: bool) -> relax.Expr:
    return function(x, _axes(x, dim), keepdim) if x.ty.ndim else x


def _ordered(op: AtenOp, x: relax.Expr) -> relax.Expr:
    """`x` with an axis, and with numbers for truths."""
    return op.with_axis(op.cast(x, "uint8") if dtype_of(x) == "bool" else x)


def _candidates(op: AtenOp, x: relax.Expr, dim: Any) -> relax.Expr:
    """To choose one element along `dim`, there must be one."""
    for axis in _axes(x, dim):
        op.require(wide(shape_of(x)[axis]) > 0)
    return _ordered(op, x)


@converts("amax.default", "max.default")
def _largest(op: AtenOp, x: Any, dim: Any = None, keepdim: bool = False) -> relax.Expr:
    return _reduce(R.max, _candidates(op, x, dim), dim, keepdim)


@converts("amin.default", "min.default")
def _smallest(op: AtenOp, x: Any, dim: Any = None, keepdim: bool = False) -> relax.Expr:
    return _reduce(R.min, _candidates(op, x, dim), dim, keepdim)


@converts("argmax.default")
def _place_of_largest(op: AtenOp, x: Any, dim: Any = None, keepdim: bool = False) -> relax.Expr:
    return R.argmax(_candidates(op, x, dim), dim, keepdim)


@converts("argmin.default")
def _place_of_smallest(op: AtenOp, x: Any, dim: Any = None, keepdim: bool = False) -> relax.Expr:
    return R.argmin(_candidates(op, x, dim), dim, keepdim)


@converts("max.dim")
def _largest_and_place(op: AtenOp, *args: Any, **kwargs: Any) -> list[relax.Expr]:
    return [part(op, *args, **kwargs) for part in (_largest, _place_of_largest)]


@converts("min.dim")
def _smallest_and_place(op: AtenOp, *args: Any, **kwargs: Any) -> list[relax.Expr]:
    return [part(op, *args, **kwargs) for part in (_smallest, _place_of_smallest)]


@converts("median.default")
def _median(op: AtenOp, x: Any) -> relax.Expr:
    return _median_and_place(op, op.emit(R.reshape(x, [-1])), 0)[0]


@converts("median.dim")
def _median_and_place(op: AtenOp, x: Any, dim: int, keepdim: bool = False) -> list[relax.Expr]:
    x = _candidates(op, x, dim)
    both = op.emit(R.median(x, _axes(x, dim), keepdim))
    return [both[0], both[1]]


@converts("any.default", "any.dim", "any.dims")
def _any(op: AtenOp, x: Any, dim: Any = None, keepdim: bool = False) -> relax.Expr:
    truth = op.cast(x, "bool")
    return truth if dim == [] else _reduce(R.max, op.cast(truth, "uint8"), dim, keepdim)


def _terms(op: AtenOp, x: relax.Expr) -> relax.Expr:
    """PyTorch casts to the result's type first, so booleans and narrow integers sum as int64."""
    x = op.cast(x, op.dtype)
    return op.cast(x, "int64") if op.dtype == "bool" else x


@converts("sum.dim_IntList")
def _sum(op: AtenOp, x: Any, dim: Any = None, keepdim: bool = False, **_: Any) -> relax.Expr:
    return _reduce(R.sum, _terms(op, x), dim, keepdim)


def _count(x: relax.Expr, dim: Any) -> Any:
    return math.prod(shape_of(x)[axis] for axis in _axes(x, dim))


def _not_a_number(op: AtenOp) -> relax.Expr:
    """A moment of no elements, where TVM would divide by zero while compiling."""
    return R.broadcast_to(op.cast(math.nan, op.dtype), op.shape)


@converts("mean.default", "mean.dim")
def _mean(op: AtenOp, x: Any, dim: Any = None, keepdim: bool = False, **_: Any) -> relax.Expr:
    if are_equal(_count(x, dim), 0):
        return _not_a_number(op)
    return _reduce(R.mean, _terms(op, x), dim, keepdim)


@converts("prod.default", "prod.dim_int")
def _product(op: AtenOp, x: Any, dim: Any = None, keepdim: bool = False, **_: Any) -> relax.Expr:
    return _reduce(R.prod, _terms(op, x), dim, keepdim)


@converts("var.correction", "var_mean.correction")
def _variance(
    op: AtenOp, x: Any, dim: Any = None, correction: float | None = None, keepdim: bool = False
) -> Any:
    """TVM's correction needs a static count."""
    x = op.widen(op.with_axis(x))
    count, is_alone = _count(x, dim), name_of(op.node) == "var.correction"
    if are_equal(count, 0):
        return _not_a_number(op) if is_alone else [_not_a_number(op)] * 2
    count, lost, zero = (
        op.cast(number, dtype_of(x))
        for number in (count, 1 if correction is None else correction, 0)
    )
    variance = R.variance(x, _axes(x, dim), keepdim)
    if correction != 0:
        variance = R.multiply(variance, R.divide(count, R.maximum(R.subtract(count, lost), zero)))
    return variance if is_alone else [variance, R.mean(x, _axes(x, dim), keepdim)]


@converts("cumprod.default")
def _cumprod(op: AtenOp, x: Any, dim: int, dtype: Any = None) -> relax.Expr:
    return R.cumprod(op.widen(op.with_axis(_terms(op, x))), dim)


@converts("cumsum.default")
def _cumsum(op: AtenOp, x: Any, dim: int, dtype: Any = None) -> relax.Expr:
    return R.cumsum(op.widen(op.with_axis(_terms(op, x))), dim)


@converts("sort.default", "sort.stable")
def _sort(
    op: AtenOp, x: Any, dim: int = -1, descending: bool = False, **_: Any
) -> list[relax.Expr]:
    x = _ordered(op, x)
    return [R.sort(x, dim, descending), R.argsort(x, dim, descending, dtype="int64")]


def _is_k_loose(node: Any) -> str | None:
    """A `k` that is a plain argument is better compiled in, as the alternative is a sort."""
    inputs = map(example_of, node.graph.find_nodes(op="placeholder"))
    shapes = [x.shape for x in inputs if isinstance(x, torch.Tensor)]
    is_of_shapes = free_symbols(example_of(arguments_of(node)["k"])) <= free_symbols(shapes)
    return None if is_of_shapes else "k must be static, or follow from shapes"


@converts("topk.default", unless=_is_k_loose)
def _topk(
    op: AtenOp, x: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[relax.Expr]:
    x = _ordered(op, x)
    op.require(wide(shape_of(x)[dim]) >= k)
    if not isinstance(k, int):
        return [cut(op.emit(part), dim % x.ty.ndim, 0, k) for part in _sort(op, x, dim, largest)]
    both = op.emit(R.topk(x, k, dim, "both", largest, "int64"))
    return [both[0], both[1]]


OBJECTIONS["histc.default"] = lambda _: "give min and max"


@converts("_softmax.default")
def _softmax(op: AtenOp, x: Any, dim: int, half_to_float: bool) -> relax.Expr:
    return R.nn.softmax(op.with_axis(op.cast(x, op.dtype)), dim)


@converts("_log_softmax.default")
def _log_softmax(op: AtenOp, x: Any, dim: int, half_to_float: bool) -> relax.Expr:
    return R.nn.log_softmax(op.with_axis(op.cast(x, op.dtype)), dim)
