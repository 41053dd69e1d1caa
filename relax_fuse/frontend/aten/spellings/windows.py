"""Pools and filters whose windows differ from place to place, as gathers along each axis."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._prims_common import suggest_memory_format
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from .registry import SPELLINGS, aten, counting, is_static, spells, widened

_ANTIALIAS_ALPHA = -0.5


def _laid_out_as(x: Any, result: Any) -> Any:
    return result.contiguous(memory_format=suggest_memory_format(x))


def _ceil_div(a: Any, b: Any) -> Any:
    return (a + b - 1) // b


def _adaptive_window(at: Any, old: Any, new: Any) -> tuple[Any, Any]:
    return at * old // new, _ceil_div((at + 1) * old, new)


def _most_windows(old: Any, new: Any) -> Any:
    """How many of `old` places one of `new` equal parts may touch."""
    return old // new if is_static(old, new) and old % new == 0 else _ceil_div(old, new) + 1


def _peaks(x: Any, taps: Sequence[Any]) -> Any:
    """`taps` hold the places in each window, for each pooled axis. Of equals the first wins."""
    rank = len(taps)
    places: Any = 0
    for axis, (extent, at) in enumerate(zip(x.shape[-rank:], taps, strict=True)):
        *planes, windows, size = at.shape
        shape = [n if other == axis else 1 for n in (windows, size) for other in range(rank)]
        places = places * extent + at.view(*planes, *shape)
    places = places.flatten(-rank)
    places = places.expand(*x.shape[:-rank], *places.shape[-rank - 1 :])
    terms = x.flatten(-rank).gather(-1, places.flatten(-rank - 1)).view(places.shape)
    peaks = terms.amax(-1)
    first = places.where(terms == peaks.unsqueeze(-1), math.prod(x.shape[-rank:])).amin(-1)
    return peaks, places.where(terms.isnan(), 0).amax(-1).where(peaks.isnan(), first)


@spells(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def _adaptive_max_pool(x: Any, size: Sequence[Any]) -> Any:
    if 0 in size:
        return NotImplemented
    taps = []
    for old, new in zip(x.shape[-len(size) :], size, strict=True):
        start, end = _adaptive_window(counting(new, x)[:, None], old, new)
        taps.append(torch.minimum(start + counting(_most_windows(old, new), x), end - 1))
    return tuple(_laid_out_as(x, y) if len(size) == 2 else y for y in _peaks(x, taps))


@spells(aten.fractional_max_pool2d.default, aten.fractional_max_pool3d.default)
def _fractional_max_pool(x: Any, window: Sequence[int], size: Sequence[int], draws: Any) -> Any:
    rank, taps = len(size), []
    draws = draws[: x.shape[0]] if x.ndim == rank + 2 else draws[0]
    # The CPU rounds each step to a half.
    draws = widened(draws) if x.is_cuda else draws
    for axis, (old, new, length) in enumerate(zip(x.shape[-rank:], size, window, strict=True)):
        draw, at = draws[..., 1 - axis if rank == 2 else axis, None], counting(new, x)
        step = draws.new_full((), old - length) / draws.new_full((), max(new - 1, 1))
        starts = ((at.to(draw.dtype) + draw) * step).long() - (draw * step).long()
        taps.append(starts.where(at < new - 1, old - length).unsqueeze(-1) + counting(length, x))
    return _peaks(x, taps)


def _filtered(x: Any, axis: int, places: Any, weights: Any) -> Any:
    """Each row of `places` and `weights` makes one element along `axis`, counted from the end."""
    terms = x[(..., places.clamp(0, x.shape[axis] - 1), *[slice(None)] * (-1 - axis))]
    weights = weights.view(*weights.shape, *[1] * (-1 - axis))
    return (terms * weights).where(weights != 0, 0).sum(axis)


@spells(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def _adaptive_average_pool(x: Any, size: Sequence[Any]) -> Any:
    """Relax's own pool needs a static size."""
    if all(map(is_concrete_int, size)):
        return NotImplemented
    result = widened(x)
    for axis, new in enumerate(size, -len(size)):
        start, end = _adaptive_window(counting(new, x)[:, None], x.shape[axis], new)
        places = start + counting(_most_windows(x.shape[axis], new), x)
        result = _filtered(result, axis, places, (places < end).to(result.dtype) / (end - start))
    return _laid_out_as(x, result.to(x.dtype))


@spells(aten._adaptive_avg_pool2d_backward.default, aten._adaptive_avg_pool3d_backward.default)
def _adaptive_average_gradient(gradient: Any, x: Any) -> Any:
    """An axis that was not pooled has kept its length, so the rank need not be known."""
    result = widened(gradient)
    for axis in range(-1, -x.ndim, -1):
        old, new = x.shape[axis], gradient.shape[axis]
        if old != new:
            at = counting(old, x)[:, None]
            windows = at * new // old + counting(_most_windows(new, old), x)
            start, end = _adaptive_window(windows, old, new)
            shares = (start <= at).to(result.dtype) / (end - start)
            result = _filtered(result, axis, windows, shares)
    return _laid_out_as(x, result.to(x.dtype, copy=True))


def _average_gradient(rank: int, gradient: Any, x: Any, *settings: Any) -> Any:
    window, stride, padding, _, counts_padding, divisor = settings
    per_axis = (list(n) * (rank // len(n)) for n in (window, stride or window, padding))
    result = widened(gradient)
    for axis, size, step, pad in zip(range(-rank, 0), *per_axis, strict=True):
        at = counting(x.shape[axis], x)[:, None]
        windows = (at + pad) // step - counting(_ceil_div(size, step), x)
        start, reach = windows * step - pad, pad if counts_padding else 0
        is_within = (windows >= 0) & (windows < gradient.shape[axis]) & (at < start + size)
        count = (start + size).clamp(max=x.shape[axis] + reach) - start.clamp(min=-reach)
        shares = is_within.to(result.dtype) / (1 if divisor else count.clamp(min=1))
        result = _filtered(result, axis, windows, shares)
    return _laid_out_as(x, (result / (divisor or 1)).to(x.dtype))


def _triangle(gap: Any) -> Any:
    return (1 - gap).clamp(min=0)


def _cubic(gap: Any) -> Any:
    a = _ANTIALIAS_ALPHA
    near, far = ((a + 2) * gap - (a + 3)) * gap * gap + 1, a * (((gap - 5) * gap + 8) * gap - 4)
    return near.where(gap < 1, far.where(gap < 2, 0))


def _antialiased(
    kernel: Callable[[Any], Any], reach: int, x: Any, size: Any, align_corners: bool, *scales: Any
) -> Any:
    """The kernel is stretched by as much as the image shrinks."""
    if not x.is_floating_point() or not is_static(*x.shape[2:], *size):
        return NotImplemented
    result = widened(x)
    for axis, scale in zip((-2, -1), (*scales, None, None), strict=False):
        old, new = x.shape[axis], size[axis]
        if old == new and scale not in (None, 1):
            return NotImplemented  # Whether that axis is filtered depends on the device.
        step = 1 / scale if scale else old / new
        step = (old - 1) / max(new - 1, 1) * (new > 1) if align_corners else step
        stretch = max(step, 1)
        centres = (counting(new, x)[:, None].to(result.dtype) + 0.5) * step
        first = (centres - reach * stretch + 0.5).long().clamp(min=0)
        places = first + counting(2 * math.ceil(reach * stretch) + 1, x)
        weights = kernel(((places - centres + 0.5) / stretch).abs()).where(places < old, 0)
        result = _filtered(result, axis, places, weights / weights.sum(-1, keepdim=True))
    return _laid_out_as(x, result.to(x.dtype))


SPELLINGS[aten.avg_pool2d_backward.default] = functools.partial(_average_gradient, 2)
SPELLINGS[aten.avg_pool3d_backward.default] = functools.partial(_average_gradient, 3)
SPELLINGS[aten._upsample_bilinear2d_aa.default] = functools.partial(_antialiased, _triangle, 1)
SPELLINGS[aten._upsample_bicubic2d_aa.default] = functools.partial(_antialiased, _cubic, 2)
