"""Ops that search sorted numbers or number their segments, in terms of gathers and scatters."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from .registry import aten, counting, is_static, spells

_START = {"sum": 0, "mean": 0, "prod": 1, "max": -math.inf, "min": math.inf}


@spells(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def _search_sorted(
    rows: Any,
    values: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Any = None,
) -> Any:
    right = right or side == "right"
    if not isinstance(length := rows.shape[-1], int) and rows.ndim > 1:
        return NotImplemented
    if not isinstance(values, torch.Tensor):
        values = rows.new_full((), values, dtype=torch.result_type(rows, values))
    rows = rows if sorter is None else rows.gather(-1, sorter)
    if rows.ndim == 1:
        return torch.bucketize(values, rows, out_int32=out_int32, right=right)
    # PyTorch's own bisection, so that a NaN lands where it does there.
    low = torch.zeros(values.shape, dtype=torch.int64, device=values.device)
    high = low + length
    for _ in range(length.bit_length()):
        middle = (low + high) // 2
        found = rows.gather(-1, middle.clamp(max=length - 1))
        is_before = (found > values if right else found >= values) | (low == high)
        low, high = torch.where(is_before, low, middle + 1), torch.where(is_before, middle, high)
    return low.int() if out_int32 else low


def _check(lengths: Any, total: Any, name: str) -> None:
    is_valid = (lengths >= 0).all() & (lengths.sum(-1) == total).all()
    aten._assert_async.msg(is_valid, f"{name}'s lengths are negative, or have the wrong sum")


def _owners(lengths: Any, total: Any, name: str | None) -> Any:
    """The segment of each of `total` places. With the op's `name`, the lengths are checked."""
    if name:
        _check(lengths, total, name)
    places = torch.arange(total, device=lengths.device)
    return torch.bucketize(places, lengths.cumsum(0), right=True)


@spells(aten.repeat_interleave.Tensor)
def _repeat_interleave(repeats: Any, *, output_size: Any = None) -> Any:
    if output_size is None:
        return NotImplemented
    return _owners(repeats, output_size, "repeat_interleave").to(repeats.dtype)


@spells(aten.segment_reduce.default)
def _segment_reduce(
    x: Any,
    reduce: str,
    *,
    lengths: Any = None,
    indices: Any = None,
    offsets: Any = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: Any = None,
) -> Any:
    reduce = {"amax": "max", "amin": "min"}.get(reduce, reduce)
    if indices is not None:
        return NotImplemented
    if (lengths if offsets is None else offsets).ndim > 1:
        if offsets is None:
            offsets = functional.pad(lengths, (1, 0)).cumsum(-1)
            if not unsafe:
                _check(lengths, x.shape[axis], "segment_reduce")
        return _segments_of_rows(x, reduce, offsets, initial)
    # What lies in no segment goes to a spare row, which an index of -1 names too.
    if offsets is None:
        owners = _owners(lengths, x.shape[0], None if unsafe else "segment_reduce")
    else:
        places, lengths = torch.arange(x.shape[0], device=x.device), offsets[1:] - offsets[:-1]
        owners = torch.bucketize(places, offsets, right=True) - 1
    wide, count = x.to(torch.promote_types(x.dtype, torch.float32)), lengths.shape[0]
    start = wide.new_full((count + 1, *x.shape[1:]), _START[reduce] if initial is None else initial)
    if reduce in ("sum", "mean"):
        result = aten.index_put.default(start, [owners], wide, True)[:count]
    else:
        how = reduce if reduce == "prod" else f"a{reduce}"
        result = aten.index_reduce.default(start, 0, owners, wide, how)[:count]
    if reduce == "mean":
        terms = lengths if initial is None else lengths.clamp(min=1)
        result = result / terms.view(count, *[1] * (x.ndim - 1))
    return result.to(x.dtype)


def _segments_of_rows(x: Any, reduce: str, offsets: Any, initial: Any) -> Any:
    """The rows are laid end to end. What lies between two is a segment too, which is dropped."""
    axis, rows = offsets.ndim - 1, offsets.flatten(0, -2)
    ends = (rows + counting(rows.shape[0], x)[:, None] * x.shape[axis]).flatten()
    ends = torch.cat([ends, ends[-1:]])
    result = _segment_reduce(x.flatten(0, axis), reduce, offsets=ends, initial=initial)
    return result.unflatten(0, offsets.shape).narrow(axis, 0, rows.shape[1] - 1).contiguous()


@spells(aten.nonzero_static.default)
def _nonzero_static(x: Any, *, size: Any, fill_value: int = -1) -> Any:
    if not x.ndim or not x.numel():
        return x.new_full((size, x.ndim), fill_value, dtype=torch.int64)
    places = torch.bucketize(counting(size, x), (x != 0).flatten().cumsum(0), right=True)
    digits = [places // math.prod(x.shape[axis + 1 :]) % n for axis, n in enumerate(x.shape)]
    return torch.stack(digits, 1).where(places[:, None] < x.numel(), fill_value)


@spells(aten.index_put.default)
def _put_through_mask(x: Any, indices: Sequence[Any], values: Any, accumulate: bool = False) -> Any:
    """A select. Each chosen place counts those before it to find its value."""
    (axis, mask), *others = [(at, index) for at, index in enumerate(indices) if index is not None]
    if others or mask.dtype != torch.bool or not mask.ndim:
        return NotImplemented
    rank = x.ndim - mask.ndim + 1
    values = values.to(x).view(((1,) * rank + values.shape)[-rank:])
    if not is_static(count := values.shape[axis]) or not count:
        return NotImplemented
    if count == 1:
        values = values.unflatten(axis, [1] * mask.ndim)
    else:
        aten._assert_async.msg(
            mask.sum() == count, "a mask must choose as many as there are values"
        )
        places = (mask.flatten().cumsum(0) - 1).clamp(0, count - 1)
        values = values.index_select(axis, places).unflatten(axis, mask.shape)
    mask = mask.to(x.device).view(*mask.shape, *[1] * (rank - 1 - axis))
    result = torch.where(mask, x + values if accumulate else values, x)
    return aten.copy.default(torch.empty_like(x), result)


@spells(aten.masked_scatter.default)
def _masked_scatter(x: Any, mask: Any, source: Any) -> Any:
    if isinstance(size := source.numel(), int) and not size:
        return NotImplemented
    x, mask = torch.broadcast_tensors(x, mask)
    places = (mask.reshape(-1).cumsum(0) - 1).clamp(min=0)
    return torch.where(mask, source.reshape(-1)[places].view(x.shape), x).contiguous()


@spells(aten.take.default)
def _take(x: Any, index: Any) -> Any:
    """PyTorch's decomposition has the host read an index that has no axes."""
    return aten.index.Tensor(x.reshape(-1), [index]) if x.numel() else x.new_empty(index.shape)


@spells(aten.put.default)
def _put(x: Any, index: Any, source: Any, accumulate: bool = False) -> Any:
    places, values = index.reshape(-1), source.reshape(-1)
    written = aten.index_put.default(x.reshape(-1), [places], values, accumulate).view(x.shape)
    return aten.copy.default(torch.empty_like(x), written)


@spells(aten.scatter.reduce, aten.scatter.value_reduce)
def _scatter_by(x: Any, dim: int, index: Any, source: Any, *, reduce: str) -> Any:
    source = source if isinstance(source, torch.Tensor) else x.new_full(index.shape, source)
    return aten.scatter_reduce.two(x, dim, index, source, "sum" if reduce == "add" else "prod")
