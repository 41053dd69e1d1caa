"""Finds the weights that a kernel may load while the kernel ahead of it still runs.

A kernel lets the next one start only after it has itself waited. So once one of ours has been
launched, all that came before it has ended, and what the function was given can no longer change.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import tvm
from tvm import relax

from relax_fuse.ir.axes import size
from relax_fuse.ir.index import Index, product
from relax_fuse.ir.value import Tensor
from relax_fuse.kinds.kernel import Kernel

from .steps import Outside, Step


def mark_settled(
    steps: Sequence[Step], sources: Mapping[Tensor, relax.Expr], params: Sequence[relax.Var]
) -> list[Step]:
    kernels = [step for step in steps if isinstance(step, Kernel)]
    written = {sources.get(tensor) for kernel in kernels for tensor in kernel.overwritten}
    given = set(params)
    weights = {x for x, expr in sources.items() if expr not in written and _is_given(expr, given)}
    # For each kernel since the last fence, the sizes that must not be zero for it to be launched.
    launched: set[frozenset[Index]] = set()
    marked: list[Step] = []
    for step in steps:
        if isinstance(step, Outside) and step.is_fence:
            launched.clear()
        elif isinstance(step, Kernel) and step.axes:
            if any(sizes <= _factors(size(step.axes)) for sizes in launched):
                step = replace(step, settled=frozenset(weights.intersection(step.inputs)))
            launched.add(_factors(size(step.axes) * product(x.size for x in step.outputs)))
        marked.append(step)
    return marked


def _is_given(expr: relax.Expr, params: set[relax.Var]) -> bool:
    while isinstance(expr, relax.TupleGetItem):
        expr = expr.tuple_value
    return isinstance(expr, tvm.ir.GenericConst) or expr in params


def _factors(count: Index) -> frozenset[Index]:
    """Those that may be zero."""
    return frozenset(*count.terms) if len(count.terms) == 1 else frozenset([count])
