"""Checks that planning has left well-formed kernels, in an order that can run."""

from __future__ import annotations

from relax_fuse.ir.index import Role
from relax_fuse.ir.verifier import require, verify_value
from relax_fuse.kinds.kernel import Kernel
from relax_fuse.kinds.siblings import SiblingKernel

from .steps import Linked, Outside, Plan


def verify_kernel(kernel: Kernel) -> None:
    for member in (*kernel.members, *kernel.tails) if isinstance(kernel, SiblingKernel) else ():
        verify_kernel(member)
    where = f"the {kernel.name} kernel of {[tensor.name for tensor in kernel.outputs]}"
    require(set(kernel.inputs).isdisjoint(kernel.outputs), where, "it reads what it stores")
    require(all(len(use.indices) == 1 for use in kernel.loads), where, "an offset is not flat")
    for store in kernel.stores:
        columns = [axis for axis in store.free if axis.role is Role.COLUMN]
        axes = {*kernel.axes, *columns}
        require(store.offset.free <= axes, where, "an offset has a variable that is not its own")
        verify_value(store.value, store.tensor, axes, where)


def verify_plan(plan: Plan) -> None:
    """Each step reads only what comes from outside, or what an earlier step has stored."""
    ready = set(plan.sources)
    for number, step in enumerate(plan.steps):
        for tensor in step.inputs:
            while tensor not in ready and tensor in plan.aliases:
                tensor = plan.aliases[tensor]
            require(tensor in ready, f"step {number}", f"nothing has stored {tensor.name} yet")
        if isinstance(kernel := step.kernel if isinstance(step, Linked) else step, Kernel):
            verify_kernel(kernel)
        for tensor in () if isinstance(step, Outside) else step.outputs:
            require(tensor not in ready, f"step {number}", f"{tensor.name} is stored again")
            ready.add(tensor)
