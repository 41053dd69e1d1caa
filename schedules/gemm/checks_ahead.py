"""Moves a product's checks of indices into a small launch ahead of it.

A failed check calls the driver, and ptxas serialises every wgmma of a kernel that holds a call.
"""

from __future__ import annotations

from typing import TypeVar

from relax_fuse.emit.emitter import Emitter
from relax_fuse.emit.launch import Launch
from relax_fuse.emit.spelling import Parameters
from relax_fuse.ir.axes import size, spread
from relax_fuse.ir.index import ceil_div, clamped
from relax_fuse.ir.node import substitute
from relax_fuse.ir.value import Lookup
from relax_fuse.kinds.kernel import Kernel
from relax_fuse.plan.index_checks import is_separable, longest, own_nest, without_checks
from relax_fuse.target.options import Options

_THREADS = 256

K = TypeVar("K", bound=Kernel)


def split_checks(kernel: K, options: Options) -> tuple[list[Launch], K]:
    """The launch that checks, if one is needed, and `kernel` without those checks.

    It must not run where the kernel's domain is empty.
    """
    if not (moved := list(filter(is_separable, kernel.checks))):
        return [], kernel
    return [_checking(moved, kernel, options)], without_checks(kernel, is_separable)


def _checking(indices: list[Lookup], kernel: Kernel, options: Options) -> Launch:
    nests = list(map(own_nest, indices))
    blocks = ceil_div(longest(axes for _, axes in nests), _THREADS)
    emitter = Emitter(Parameters(kernel.outputs))
    block, thread = emitter.place(blocks, _THREADS)
    point = block * _THREADS + thread
    emitter.compute(*(substitute(x, spread(clamped(point, size(axes)), axes)) for x, axes in nests))
    return Launch("indices checked", emitter.parameters, emitter.lines, blocks, _THREADS)
