"""What the planner asks of the schedules, which come after it and so are handed in."""

from __future__ import annotations

from dataclasses import dataclass

from relax_fuse.target.hardware import Hardware


@dataclass(frozen=True)
class Abilities:
    hardware: Hardware
    #: The side of a GEMM's largest square tile. It loads an operand again for each of the other's.
    gemm_tile: int
    #: The most features that a key or a value may have in a pass over keys.
    widest_head: int
