"""`grid_sample` of images and volumes.

PyTorch's decomposition reads the first pixel in place of padding, and multiplies it by zero.
"""

from __future__ import annotations

from typing import Any

import torch

from .registry import aten, spells

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_CUBIC_ALPHA = -0.75


@spells(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def _grid_sample(x: Any, grid: Any, method: int, padding: int, align_corners: bool) -> Any:
    dtype, rank = torch.promote_types(x.dtype, torch.float32), x.ndim - 2
    # Each output pixel has a window, with an axis of neighbours for each axis of the image.
    places = [torch.arange(x.shape[0], device=x.device).view(-1, *[1] * 2 * rank)]
    exists, weight = True, 1
    for axis, extent in enumerate(x.shape[2:]):
        share = grid[..., rank - 1 - axis, None].to(dtype)
        at, weights = _neighbours(share, extent, method, padding, align_corners)
        window = [1] * axis + [-1] + [1] * (rank - 1 - axis)
        at, weight = at.unflatten(-1, window), weight * weights.unflatten(-1, window)
        exists = exists & (at >= 0) & (at < extent)
        places.append(at.long().clamp(0, extent - 1))
    pixels = x.movedim(1, 0)[(slice(None), *places)].to(dtype)
    result = (pixels.where(exists, 0) * weight).sum(list(range(-rank, 0)))
    return result.to(x.dtype).movedim(0, 1).contiguous()


def _neighbours(
    share: Any, extent: Any, method: int, padding: int, align_corners: bool
) -> tuple[Any, Any]:
    """Their places along one axis, which for zero padding may lie outside, and their weights."""
    span = extent - 1 if align_corners else extent
    place = (share + 1) * span / 2 - (0 if align_corners else 0.5)

    def padded(at: Any) -> Any:
        if padding == _ZEROS:
            return at
        if padding == _REFLECTION:
            edge = 0 if align_corners else -0.5
            folded = (at - edge).abs().fmod(2 * span)
            at = torch.minimum(folded, 2 * span - folded) + edge
        return at.nan_to_num().clamp(0, extent - 1)

    if method == _NEAREST:
        return padded(place).round(), torch.ones_like(place)
    if method == _LINEAR:
        # CUDA's kernel takes a place that is not finite for padding, and the CPU's gives NaN.
        place = padded(place).nan_to_num(-2) if place.is_cuda else padded(place)
    reach = 1 if method == _LINEAR else 2
    steps = torch.arange(1 - reach, 1 + reach, dtype=place.dtype, device=place.device)
    at, gap, a = place.floor() + steps, (place - place.floor() - steps).abs(), _CUBIC_ALPHA
    if method == _LINEAR:
        return at, 1 - gap
    near, far = ((a + 2) * gap - (a + 3)) * gap * gap + 1, a * (((gap - 5) * gap + 8) * gap - 4)
    return padded(at), near.where(gap <= 1, far)
