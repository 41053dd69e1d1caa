"""A fusion that was not made, and why."""

from __future__ import annotations

from dataclasses import dataclass

from relax_fuse.ir.stage import SourceOp


@dataclass(frozen=True)
class Refusal:
    """`ops` is the producer, then the readers that it was not fused with."""

    ops: tuple[SourceOp, ...]
    reason: str
