"""The memory traffic that fusing spares, against a program with one kernel for each op."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from relax_fuse.bridge.sizes import spell_extent, to_tir
from relax_fuse.ir.index import total
from relax_fuse.ir.stage import SourceOp, Stage
from relax_fuse.ir.value import Load
from relax_fuse.kinds.kernel import Kernel


def with_bytes_saved(stages: Sequence[Stage], kernels: Sequence[Kernel]) -> list[Kernel]:
    """A kernel saves a read and a write of every result of its ops that is never stored.

    A reshape was free anyway, and of the kernels that repeat an op only the first spares its write.
    """
    results = {stage.ops[0]: stage for stage in stages}
    stored = {tensor for kernel in kernels for tensor in kernel.outputs}
    stored |= {tensor.rearranges[0] for tensor in stored if tensor.rearranges}
    # A stored reshape is the buffer of what it reshapes.
    for stage in reversed(stages):
        if stage.tensor in stored and _is_reshape(stage):
            stored.add(stage.loads[0].tensor)
    spared = {
        op: stage.tensor.size * stage.tensor.itemsize
        for op, stage in results.items()
        if stage.tensor not in stored and not _is_reshape(stage)
    }
    seen: set[SourceOp] = set()
    counted = []
    for kernel in kernels:
        size = total(spared[op] * (1 if op in seen else 2) for op in kernel.ops if op in spared)
        seen.update(kernel.ops)
        saved = spell_extent(to_tir(size)) if size.constant is None else size.constant
        counted.append(replace(kernel, bytes_saved=saved))
    return counted


def _is_reshape(stage: Stage) -> bool:
    body, tensor = stage.body, stage.tensor
    return (
        isinstance(body, Load)
        and body.offset is stage.offset
        and (body.tensor.size, body.tensor.dtype) == (tensor.size, tensor.dtype)
    )
