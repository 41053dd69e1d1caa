"""PyTorch's own interpolation of integers, as an op that no decomposition rounds differently."""

from collections.abc import Sequence

import torch
from torch._prims_common import suggest_memory_format

from ..op import OBJECTIONS


@torch.library.custom_op("relax_fuse::interpolate_integers", mutates_args=())
def in_fixed_point(
    x: torch.Tensor,
    mode: str,
    size: Sequence[int],
    align_corners: bool,
    scales: Sequence[float] | None,
) -> torch.Tensor:
    interpolate = getattr(torch._C._nn, f"upsample_{mode}2d")
    result: torch.Tensor = interpolate(x, None if scales else size, align_corners, scales)
    return result


@in_fixed_point.register_fake
def _fake(x: torch.Tensor, mode: str, size: Sequence[int], *_: object) -> torch.Tensor:
    result = x.new_empty((*x.shape[:2], *size))
    return result.contiguous(memory_format=suggest_memory_format(x))


OBJECTIONS["relax_fuse.interpolate_integers.default"] = lambda _: (
    "PyTorch interpolates uint8 in a fixed point of its own: convert to float"
)
