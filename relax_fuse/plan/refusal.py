"""A fusion that was not made, and why."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from relax_fuse.ir.stage import SourceOp
from relax_fuse.kinds.kernel import Kernel


@dataclass(frozen=True)
class Refusal:
    """`ops` is the producer, then the readers that it was not fused with."""

    ops: tuple[SourceOp, ...]
    reason: str


def still_apart(refusals: Iterable[Refusal], joined: Iterable[Kernel]) -> list[Refusal]:
    """Without those whose ops a later step of planning has put in one of the kernels `joined`."""
    holders: dict[SourceOp, list[Kernel]] = defaultdict(list)
    for kernel in joined:
        for op in kernel.ops:
            holders[op].append(kernel)
    return [r for r in refusals if not any({*r.ops} <= {*x.ops} for x in holders[r.ops[0]])]
