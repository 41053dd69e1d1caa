"""A GEMM whose symbolic M turns out to be 1 has nothing to reuse, so it runs as a row kernel."""

from __future__ import annotations

from dataclasses import replace

from relax_fuse.emit.launch import Launch
from relax_fuse.ir.index import ONE, ZERO, Axis, Role
from relax_fuse.ir.node import Rewriter
from relax_fuse.ir.value import TRUE
from relax_fuse.kinds.row import RowKernel
from relax_fuse.target.options import Options

from ..row import schedule_row
from .problem import Problem


def may_be_one_row(problem: Problem) -> bool:
    """Whether this is a layer of fixed size that may be given a single token.

    Its weights must run along k: across it, a row kernel fills the GPU only if k is split.
    """
    kernel = problem.kernel
    batch, m, n, k = problem.extents
    return (
        batch is ONE
        and m.constant is None
        and m.factor == 1
        and None not in (n.constant, k.constant)
        and problem.rights[0].is_k_major
        and kernel.live is TRUE
        and not kernel.reduces_pieces
        and all(store.onto is None for store in kernel.stores)
    )


def schedule_one_row(problem: Problem, options: Options) -> Launch:
    batch, m, n = problem.kernel.axes
    row, k = Axis.of(Role.ROW, n.extent), problem.left.k
    roles = {batch: ZERO, m: ZERO, n: row, k: Axis.of(Role.COLUMN, k.extent)}
    kernel = RowKernel((row,), problem.kernel.rewritten(Rewriter(roles)).stores, problem.kernel.ops)
    (launch,) = schedule_row(kernel, options)
    return replace(launch, schedule=f"for one row, {launch.schedule}")
