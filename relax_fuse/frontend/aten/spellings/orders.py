"""Statistics of order, histograms, and running extremes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from .registry import SPELLINGS, aten, counting, is_static, spells, widened

#: A running reduction takes this many terms at each level.
_RADIX = 16


def _running(reduce: Callable[..., Any], x: Any) -> Any:
    """Along the last axis. The least number of the dtype must be neutral to `reduce`."""
    length, least = x.shape[-1], -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    if length <= _RADIX:
        places = counting(length, x)
        return reduce(x.unsqueeze(-2).where(places <= places[:, None], least), -1)
    blocks = functional.pad(x, (0, -length % _RADIX)).unflatten(-1, (-1, _RADIX))
    earlier = functional.pad(_running(reduce, reduce(blocks, -1))[..., :-1], (1, 0), value=least)
    pairs = torch.broadcast_tensors(_running(reduce, blocks), earlier.unsqueeze(-1))
    return reduce(torch.stack(pairs, -1), -1).flatten(-2)[..., :length]


def _rows(x: Any, dim: int) -> Any:
    return torch.atleast_1d(x).movedim(dim, -1)


def _from_rows(rows: Any, x: Any, dim: int) -> Any:
    return rows.movedim(-1, dim).reshape(x.shape).contiguous()


def _running_extreme(is_largest: bool, x: Any, dim: int) -> Any:
    rows = _rows(x, dim)
    if not is_static(rows.shape[-1]):
        return NotImplemented
    if not rows.shape[-1]:
        return x.new_empty(x.shape), x.new_empty(x.shape, dtype=torch.int64)
    keys = rows if x.is_floating_point() else rows.long()
    keys = keys if is_largest else -keys if x.is_floating_point() else ~keys
    is_record = (keys == _running(torch.amax, keys)) | keys.isnan()
    places = _running(torch.amax, counting(rows.shape[-1], x).where(is_record, 0))
    return _from_rows(rows.gather(-1, places), x, dim), _from_rows(places, x, dim)


SPELLINGS[aten.cummax.default] = functools.partial(_running_extreme, True)
SPELLINGS[aten.cummin.default] = functools.partial(_running_extreme, False)


@spells(aten.logcumsumexp.default)
def _running_log_sum(x: Any, dim: int) -> Any:
    rows = _rows(x, dim)
    if x.is_complex() or not is_static(rows.shape[-1]):
        return NotImplemented
    return _from_rows(_running(torch.logsumexp, widened(rows)).to(x.dtype), x, dim)


def _ranked(x: Any, dim: int, keepdim: bool, rank_in: Callable[[Any], Any]) -> Any:
    """The element of each row, and its place, whose rank `rank_in` finds in the sorted row."""
    values, places = _rows(x, dim).sort(stable=True)
    ranks = rank_in(values).expand(*values.shape[:-1], 1)
    chosen = (part.gather(-1, ranks).movedim(-1, dim) for part in (values, places))
    return tuple((y if keepdim and x.ndim else y.squeeze(dim)).contiguous() for y in chosen)


@spells(aten.kthvalue.default)
def _kth_value(x: Any, k: Any, dim: int = -1, keepdim: bool = False) -> Any:
    return _ranked(x, dim, keepdim, lambda _: x.new_full((), k - 1, dtype=torch.int64))


@spells(aten.nanmedian.dim)
def _median_of_numbers(x: Any, dim: int, keepdim: bool = False) -> Any:
    def middle(row: Any) -> Any:
        return ((row == row).sum(-1, keepdim=True) - 1).clamp(min=0) // 2

    return _ranked(x, dim, keepdim, middle)


@spells(aten.nanmedian.default)
def _median_of_all_numbers(x: Any) -> Any:
    return _median_of_numbers(x.flatten(), 0)[0] if x.numel() else NotImplemented


@spells(aten.mode.default)
def _mode(x: Any, dim: int = -1, keepdim: bool = False) -> Any:
    def end_of_longest_run(row: Any) -> Any:
        places = counting(row.shape[-1], x)
        starts = _running(torch.amax, places.where(row != row.roll(1, -1), 0))
        return (places - starts).argmax(-1, keepdim=True)

    if not is_static(_rows(x, dim).shape[-1]):
        return NotImplemented
    return _ranked(x, dim, keepdim, end_of_longest_run)


@spells(aten.histc.default)
def _histogram(x: Any, bins: int = 100, min: float = 0, max: float = 0) -> Any:
    if min == max:
        return NotImplemented
    numbers = (x if x.is_floating_point() else x.double()).flatten()
    low, high = (numbers.new_full((), end) for end in (min, max))
    # Which bin gets a number near an edge depends on each rounding, so these are PyTorch's.
    place = ((numbers - low) * numbers.new_full((), bins) / (high - low)).int().clamp(max=bins - 1)
    is_member = (place == counting(bins, x)[:, None]) & (low <= numbers) & (numbers <= high)
    return is_member.sum(1, dtype=torch.int32).to(x.dtype)
