"""Provides the counter by which tails wait for their product."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from relax_fuse.ir.index import ONE
from relax_fuse.ir.stage import SourceOp
from relax_fuse.ir.value import Tensor, const
from relax_fuse.kinds.pointwise import PointwiseKernel
from relax_fuse.kinds.siblings import SiblingKernel

from .steps import Step


def launches_spared(step: Step) -> int:
    """By its tails, at some number of rows."""
    if not isinstance(step, SiblingKernel):
        return 0
    is_symbolic = step.members[0].axes[1].extent.constant is None
    return len(step.tails) + (
        len(step.for_tiles.followers) if step.for_tiles and is_symbolic else 0
    )


def with_counter(steps: Sequence[Step]) -> list[Step]:
    """One launch zeroes it for all. It is the call's own, so calls on other streams cannot mind."""
    counter = Tensor("blocks_finished", (ONE,), "uint32")
    zeroing = PointwiseKernel.filling(counter, lambda _: const(0, counter.dtype))
    return [
        replace(zeroing, ops=(SourceOp(-1, "zeros", counter.name),)),
        *(
            replace(x, counter=counter)
            if isinstance(x, SiblingKernel) and launches_spared(x)
            else x
            for x in steps
        ),
    ]
