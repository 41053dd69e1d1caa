"""Ops that search sorted numbers or number their segments, in terms of gathers and scatters.

Each gives NotImplemented for a use that it does not cover, which then stays the op that it was.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

aten = torch.ops.aten

_START = {"sum": 0, "mean": 0, "prod": 1, "max": -math.inf, "min": math.inf}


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


def _owners(lengths: Any, total: Any, name: str | None) -> Any:
    """The segment of each of `total` places. With the op's `name`, the lengths are checked."""
    if name:
        is_valid = (lengths >= 0).all() & (lengths.sum() == total)
        aten._assert_async.msg(is_valid, f"{name}'s lengths are negative, or have the wrong sum")
    places = torch.arange(total, device=lengths.device)
    return torch.bucketize(places, lengths.cumsum(0), right=True)


def _repeat_interleave(repeats: Any, *, output_size: Any = None) -> Any:
    if output_size is None:
        return NotImplemented
    return _owners(repeats, output_size, "repeat_interleave").to(repeats.dtype)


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
    if indices is not None or (lengths if offsets is None else offsets).ndim != 1:
        return NotImplemented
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


def _masked_scatter(x: Any, mask: Any, source: Any) -> Any:
    if isinstance(size := source.numel(), int) and not size:
        return NotImplemented
    x, mask = torch.broadcast_tensors(x, mask)
    places = (mask.reshape(-1).cumsum(0) - 1).clamp(min=0)
    return torch.where(mask, source.reshape(-1)[places].view(x.shape), x).contiguous()


def _put(x: Any, index: Any, source: Any, accumulate: bool = False) -> Any:
    places, values = index.reshape(-1), source.reshape(-1)
    written = aten.index_put.default(x.reshape(-1), [places], values, accumulate).view(x.shape)
    return aten.copy.default(torch.empty_like(x), written)


def _scatter_by(x: Any, dim: int, index: Any, source: Any, *, reduce: str) -> Any:
    source = source if isinstance(source, torch.Tensor) else x.new_full(index.shape, source)
    return aten.scatter_reduce.two(x, dim, index, source, "sum" if reduce == "add" else "prod")


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.searchsorted.Tensor: _search_sorted,
    aten.searchsorted.Scalar: _search_sorted,
    aten.repeat_interleave.Tensor: _repeat_interleave,
    aten.segment_reduce.default: _segment_reduce,
    aten.masked_scatter.default: _masked_scatter,
    aten.put.default: _put,
    aten.scatter.reduce: _scatter_by,
    aten.scatter.value_reduce: _scatter_by,
}
