"""A kernel that computes one thing for several readers, as a repeated norm does, stores it once."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from relax_fuse.ir.value import Tensor
from relax_fuse.kinds.kernel import Kernel
from relax_fuse.kinds.row import RowKernel


def without_duplicate_stores(kernels: Sequence[Kernel], needed: Collection[Tensor]) -> list[Kernel]:
    originals: dict[Tensor, Tensor] = {}
    result = []
    for kernel in kernels:
        if not originals.keys().isdisjoint(kernel.inputs):
            kernel = kernel.reading(originals)
        firsts: dict[object, Tensor] = {}
        for tensor in kernel.outputs if isinstance(kernel, RowKernel) else ():
            if tensor not in needed and not tensor.rearranges:
                stores = tuple((x.offset, x.value) for x in kernel.stores if x.tensor is tensor)
                if (first := firsts.setdefault((tensor.shape, stores), tensor)) is not tensor:
                    originals[tensor] = first
        kept = tuple(store for store in kernel.stores if store.tensor not in originals)
        result.append(kernel if kept == kernel.stores else replace(kernel, stores=kept))
    return result
