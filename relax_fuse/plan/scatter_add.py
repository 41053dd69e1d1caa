"""A product that is only scattered and added is added from its own epilogue."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from relax_fuse.ir.axes import linear, size, spread
from relax_fuse.ir.node import Rewriter, find
from relax_fuse.ir.value import TRUE, Const, Load, Tensor
from relax_fuse.kinds.gemm import GemmKernel
from relax_fuse.kinds.kernel import Kernel, Store
from relax_fuse.kinds.scatter import ScatterKernel


def join_scatter_adds(kernels: Sequence[Kernel], needed: Collection[Tensor]) -> list[Kernel]:
    joined = list(kernels)
    for scatter in (kernel for kernel in kernels if isinstance(kernel, ScatterKernel)):
        for product in (kernel for kernel in joined if isinstance(kernel, GemmKernel)):
            tensor, *others = product.outputs
            readers = [kernel for kernel in joined if tensor in kernel.inputs]
            is_private = not others and tensor not in needed and readers == [scatter]
            if is_private and (both := _join(product, scatter)):
                joined = [both if k is scatter else k for k in joined if k is not product]
                break
    return joined


def _join(product: GemmKernel, kernel: ScatterKernel) -> Kernel | None:
    (produced,), (store,) = product.stores, kernel.stores
    scatter = kernel.scatter
    in_order = Load.intern(produced.tensor, (linear(scatter.axes),), TRUE)
    loads = [load for load in find(Load, [scatter]) if load.tensor is produced.tensor]
    if (scatter.combine, scatter.dtype) != ("add", "float32") or produced.onto is not None:
        return None
    if not isinstance(scatter.initial, Const) or kernel.reductions or kernel.overwritten:
        return None
    if loads != [in_order] or size(scatter.axes) is not produced.tensor.size:
        return None
    place = Rewriter({**spread(produced.offset, scatter.axes), in_order: produced.value})
    added = Store(store.tensor, place(scatter.offset), place(scatter.update), scatter.initial)
    return replace(product, stores=(added,), ops=tuple(sorted({*product.ops, *kernel.ops})))
