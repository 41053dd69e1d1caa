"""Has the copy of a convolution's weights store them as the matrix that its GEMM reads.

With only their channels moved last, the weights of a transposed convolution, or those in HWIO,
would still be a gather.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from relax_fuse.ir.axes import estimate, linear, refine, size, spread, stride
from relax_fuse.ir.index import ONE, Axis, Role, Var
from relax_fuse.ir.inverses import digits_of
from relax_fuse.ir.node import Rewriter, substitute
from relax_fuse.ir.value import (
    Load,
    Tensor,
    Value,
    as_masked_load,
    before_widening,
    branch,
    const,
    factors,
    load,
    op,
)
from relax_fuse.kinds.gemm import GemmKernel
from relax_fuse.kinds.kernel import Kernel, Store
from relax_fuse.kinds.pointwise import PointwiseKernel

#: How much larger than the weights the matrix may be, with the zeros that even out its phases.
_MOST_GROWTH = 8


def weights_as_matrices(kernels: Sequence[Kernel], copies: Collection[Tensor]) -> list[Kernel]:
    if not copies:
        return list(kernels)
    reads = Counter(use.tensor for kernel in kernels for use in kernel.loads)
    copiers = {x.outputs[0]: x for x in kernels if _is_copy(x, copies) and reads[x.outputs[0]] == 1}
    replaced: dict[int, Kernel] = {}
    for gemm in kernels:
        if isinstance(gemm, GemmKernel):
            replaced |= _replacements(gemm, copiers)
    return [replaced.get(id(kernel), kernel) for kernel in kernels]


def _is_copy(kernel: Kernel, copies: Collection[Tensor]) -> bool:
    if type(kernel) is not PointwiseKernel or len(kernel.stores) != 1 or kernel.checks:
        return False
    (store,) = kernel.stores
    return store.tensor in copies and store.offset is linear(kernel.axes) and not kernel.reductions


def _replacements(gemm: GemmKernel, copiers: Mapping[Tensor, Kernel]) -> dict[int, Kernel]:
    """For `gemm` and for the kernel that copies its smaller operand, by their ids."""
    batch, m, n = gemm.axes
    rows, k = min(m, n, key=lambda axis: estimate(axis.extent)), gemm.products[0].axis
    sides = factors(gemm.products[0]) or ()
    if (weights := next((before_widening(x) for x in sides if rows in x.free), None)) is None:
        return {}
    read = as_masked_load(weights)
    if not isinstance(read, Load) or read.tensor not in copiers or rows in read.mask.free:
        return {}
    digits, finer = refine([batch], [read])
    axes = [rows, *(x for x in digits if x in substitute(read, finer).free), k]
    is_compact = size(axes).hi <= _MOST_GROWTH * read.tensor.size.lo
    if stride(read.offset, k) is ONE or not is_compact:
        return {}
    copier = copiers[read.tensor]
    copy = _storing(copier, substitute(read, finer), axes)
    offset = substitute(linear(axes), digits_of(finer[batch], batch))
    matrix = op("zero_unless", read.mask, load(copy.outputs[0], [offset]))
    return {id(gemm): gemm.rewritten(Rewriter({weights: matrix})), id(copier): copy}


def _storing(copier: Kernel, read: Load, axes: Sequence[Var]) -> Kernel:
    """Stores what `read` would find of the result of `copier`, and zeros where it is masked."""
    (old,) = copier.stores
    element: Value = substitute(old.value, spread(read.offset, copier.axes))
    element = branch(read.mask, element, const(0, element.dtype))
    own = [Axis.intern(Role.ELEMENT, axis.extent, at) for at, axis in enumerate(axes)]
    tensor = Tensor(old.tensor.name, tuple(axis.extent for axis in axes), element.dtype)
    store = Store(tensor, linear(own), substitute(element, dict(zip(axes, own, strict=True))))
    return replace(copier, axes=tuple(own), stores=(store,))
