"""What the planner asks of the schedules, which come after it and so are handed in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from relax_fuse.kinds.gemm import GemmKernel
from relax_fuse.kinds.kernel import Kernel
from relax_fuse.kinds.siblings import InTwoSteps
from relax_fuse.target.hardware import Hardware


@dataclass(frozen=True)
class Abilities:
    hardware: Hardware
    #: The side of a GEMM's largest square tile. It loads an operand again for each of the other's.
    gemm_tile: int
    #: The most features that a key or a value may have in a pass over keys.
    widest_head: int
    #: Whether these products, and a row kernel ahead of them if one is given, can be one launch.
    can_share_launch: Callable[[Sequence[GemmKernel], Kernel | None], bool]
    #: Whether, with few rows, these products can be one launch that replaces those two steps.
    can_join_steps: Callable[[Sequence[GemmKernel], InTwoSteps], bool]
    #: Whether, with few rows, the launch of these products can run these kernels after them.
    #: With True, it must be a launch of tiles.
    can_take_tails: Callable[[Sequence[GemmKernel], Sequence[Kernel], bool], bool]
    #: Whether a GEMM may add its results to memory, in whatever order its tiles end.
    adds_atomically: bool = True
