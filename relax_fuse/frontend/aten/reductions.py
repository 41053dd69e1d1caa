"""Reductions, scans and sorts."""

from __future__ import annotations

import math
from typing import Any

from tvm import relax

from ..extents import shape_of
from .op import Op, Unsupported, converts, dtype_of

R = relax.op


def _axes(dim: Any) -> Any:
    """PyTorch's empty list means every axis."""
    return None if dim is None or dim == [] else dim


@converts("amax.default")
def _largest(op: Op, x: Any, dim: Any = None, keepdim: bool = False) -> relax.Expr:
    return R.max(x, _axes(dim), keepdim)


@converts("amin.default")
def _smallest(op: Op, x: Any, dim: Any = None, keepdim: bool = False) -> relax.Expr:
    return R.min(x, _axes(dim), keepdim)


@converts("max.dim")
def _largest_and_place(op: Op, x: Any, dim: int, keepdim: bool = False) -> list[relax.Expr]:
    return [R.max(x, dim, keepdim), R.argmax(x, dim, keepdim)]


@converts("min.dim")
def _smallest_and_place(op: Op, x: Any, dim: int, keepdim: bool = False) -> list[relax.Expr]:
    return [R.min(x, dim, keepdim), R.argmin(x, dim, keepdim)]


@converts("any.default", "any.dim", "any.dims")
def _any(op: Op, x: Any, dim: Any = None, keepdim: bool = False) -> relax.Expr:
    truth = op.cast(x, "bool")
    return truth if dim == [] else R.max(op.cast(truth, "uint8"), dim, keepdim)


@converts("prod.default", "prod.dim_int")
def _product(op: Op, x: Any, dim: Any = None, keepdim: bool = False, **_: Any) -> relax.Expr:
    return R.prod(op.cast(x, op.dtype), dim, keepdim)


@converts("var.correction", "var_mean.correction")
def _variance(
    op: Op, x: Any, dim: Any = None, correction: float | None = None, keepdim: bool = False
) -> Any:
    """TVM's correction needs a static count."""
    x, shape = op.widen(x), shape_of(x)
    count = math.prod(shape[axis] for axis in dim or range(len(shape)))
    count, lost, zero = (
        op.cast(number, dtype_of(x))
        for number in (count, 1 if correction is None else correction, 0)
    )
    variance = R.variance(x, _axes(dim), keepdim)
    if correction != 0:
        variance = R.multiply(variance, R.divide(count, R.maximum(R.subtract(count, lost), zero)))
    is_alone = op.node.target.__name__ == "var.correction"
    return variance if is_alone else [variance, R.mean(x, _axes(dim), keepdim)]


@converts("cumprod.default")
def _cumprod(op: Op, x: Any, dim: int, dtype: Any = None) -> relax.Expr:
    return R.cumprod(op.widen(op.cast(x, op.dtype)), dim)


@converts("cumsum.default")
def _cumsum(op: Op, x: Any, dim: int, dtype: Any = None) -> relax.Expr:
    """PyTorch sums booleans and narrow integers as int64; Hugging Face's masks rely on it."""
    return R.cumsum(op.widen(op.cast(x, op.dtype)), dim)


@converts("sort.default", "sort.stable")
def _sort(op: Op, x: Any, dim: int = -1, descending: bool = False, **_: Any) -> list[relax.Expr]:
    places = op.emit(R.argsort(x, dim, descending, dtype="int64"))
    return [R.gather_elements(x, places, dim), places]


@converts("topk.default")
def _topk(
    op: Op, x: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[relax.Expr]:
    both = op.emit(R.topk(x, k, dim, "both", largest, "int64"))
    return [both[0], both[1]]


@converts("histc.default")
def _histogram(op: Op, x: Any, bins: int = 100, min: float = 0, max: float = 0) -> relax.Expr:
    if min == max:
        raise Unsupported("give min and max")
    dtype = "float64" if dtype_of(x) == "float64" else "float32"
    x = op.cast(R.reshape(x, [1, -1]), dtype)
    low, high, count, last = (op.cast(number, dtype) for number in (min, max, bins, bins - 1))
    place = R.floor(R.divide(R.multiply(R.subtract(x, low), count), op.cast(max - min, dtype)))
    numbers = R.reshape(op.cast(R.arange(bins, dtype="int64"), dtype), [bins, 1])
    is_member = R.logical_and(R.equal(R.minimum(place, last), numbers), R.less_equal(x, high))
    return R.sum(op.cast(is_member, "int32"), 1)


@converts("_softmax.default")
def _softmax(op: Op, x: Any, dim: int, half_to_float: bool) -> relax.Expr:
    return R.nn.softmax(op.cast(x, op.dtype), dim)
