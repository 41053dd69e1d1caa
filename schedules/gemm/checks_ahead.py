"""Moves a product's checks of indices into a small launch ahead of it.

A failed check calls the driver, and ptxas serialises every wgmma of a kernel that holds a call.
"""

from __future__ import annotations

import functools
from typing import TypeVar

from relax_fuse.emit.emitter import Emitter
from relax_fuse.emit.launch import Launch
from relax_fuse.emit.spelling import Parameters
from relax_fuse.ir.axes import refine, size, spread
from relax_fuse.ir.index import ONE, Index, Var, ceil_div, clamped, extremum
from relax_fuse.ir.node import Node, Rewriter, find, substitute
from relax_fuse.ir.value import Lookup, Op, Reduce, lookup
from relax_fuse.kinds.kernel import Kernel
from relax_fuse.target.options import Options

_THREADS = 256

K = TypeVar("K", bound=Kernel)


def split_checks(kernel: K, options: Options) -> tuple[list[Launch], K]:
    """The launch that checks, if one is needed, and `kernel` without those checks.

    It must not run where the kernel's domain is empty. An index that follows from a sum stays.
    """
    moved = [index for index in kernel.checks if not find(Reduce, [index])]
    if not moved:
        return [], kernel

    def unchecked(node: Node) -> Node:
        if isinstance(node, Lookup) and not find(Reduce, [node]):
            return lookup(node.value, node.extent)
        if isinstance(node, Op) and node.name == "after_lookup":
            index, value = node.args
            # An operand of a product must keep its axes.
            return value if index.free <= value.free and not find(Reduce, [index]) else node
        return node

    return [_checking(moved, kernel, options)], kernel.rewritten(Rewriter(visit=unchecked))


def _checking(indices: list[Lookup], kernel: Kernel, options: Options) -> Launch:
    nests = list(map(_own_nest, indices))
    longest = functools.reduce(
        functools.partial(extremum, "max"), (size(axes) for _, axes in nests), ONE
    )
    blocks = ceil_div(longest, _THREADS)
    emitter = Emitter(Parameters(kernel.outputs))
    block, thread = emitter.place(blocks, _THREADS)
    point = block * _THREADS + thread
    emitter.compute(*(substitute(x, spread(clamped(point, size(axes)), axes)) for x, axes in nests))
    return Launch("indices checked", emitter.parameters, emitter.lines, blocks, _THREADS)


def _own_nest(index: Lookup) -> tuple[Index, list[Var]]:
    """`index` over just the axes that it varies along."""
    axes, finer = refine(sorted(index.free, key=lambda axis: axis.serial), [index])
    refined = substitute(index, finer)
    return refined, [axis for axis in axes if axis in refined.free]
