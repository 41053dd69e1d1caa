"""Checks a plan's order: nothing reads a tensor after a write has taken its place."""

from __future__ import annotations

from collections.abc import Iterator

from relax_fuse.kinds.kernel import Kernel
from relax_fuse.plan.steps import Plan

from ..findings import GuardFinding, distinct, raise_on_faults


def guard_order(plan: Plan) -> None:
    raise_on_faults(distinct(_late_reads(plan)))


def _late_reads(plan: Plan) -> Iterator[GuardFinding]:
    # By source, since one variable may be lifted as several tensors.
    writers: dict[object, Kernel] = {}
    for step in plan.steps:
        for tensor in step.inputs if writers else ():
            while tensor in plan.aliases:
                tensor = plan.aliases[tensor]
            if writer := writers.get(plan.sources.get(tensor, tensor)):
                reader = _name(step) if isinstance(step, Kernel) else "a later step"
                message = f"it is read after {_name(writer)} has overwritten it"
                yield GuardFinding("overtaken", reader, tensor.name, tensor.name, message)
        if isinstance(step, Kernel):
            writers |= {plan.sources.get(tensor, tensor): step for tensor in step.overwritten}


def _name(kernel: Kernel) -> str:
    return f"the kernel of {', '.join(dict.fromkeys(op.name for op in kernel.ops))}"
