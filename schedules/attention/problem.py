"""Reads an attention kernel as two products over one batch axis and one axis of rows."""

from __future__ import annotations

from dataclasses import dataclass, replace

from relax_fuse.ir.index import ONE, ZERO, Axis, Index, Role, Var
from relax_fuse.ir.node import Rewriter
from relax_fuse.ir.value import cast, const
from relax_fuse.kinds.attention import AttentionKernel
from relax_fuse.target.options import Options

from ..gemm.operands import Operand, Route, route_of
from ..gemm.problem import tensor_core_dtype


@dataclass(frozen=True)
class Problem:
    """The kernel's axes are batch, m and n here: its groups have joined the batch or the rows."""

    kernel: AttentionKernel
    queries: Operand
    keys: Operand
    values: Operand
    #: How many groups take turns along the rows.
    packing: Index
    #: With more than one part of the keys, the kernel's stores also depend on this.
    part: Var | None = None

    @property
    def dtype(self) -> str:
        return self.queries.value.dtype

    @property
    def is_quick(self) -> bool:
        """Whether its terms are rounded to halves, which hides the errors of quick forms."""
        return self.dtype != "float32" and self.kernel.running.mixed is not None

    @property
    def batch(self) -> Var:
        return self.kernel.axes[0]

    @property
    def m(self) -> Var:
        return self.kernel.axes[1]

    @property
    def n(self) -> Var:
        return self.kernel.axes[2]

    @property
    def key(self) -> Var:
        return self.keys.rows

    @property
    def depth(self) -> int:
        """The features of a key, in whole instructions."""
        return _rounded_up(self.keys.k.extent, 16)

    @property
    def width(self) -> int:
        return _rounded_up(self.n.extent, 16)

    @property
    def columns(self) -> int:
        """The features of a value, in the pieces that the epilogue takes."""
        return _rounded_up(self.n.extent, 64)

    @property
    def parts(self) -> Index:
        return self.part.extent if self.part else ONE

    def route(self, operand: Operand, *, has_tma: bool) -> Route:
        is_paged = has_tma and operand.across is self.key and operand.in_runs
        return Route.MAPPED if is_paged else route_of(operand, has_tma=has_tma)


def read_problem(kernel: AttentionKernel, options: Options, *, is_packed: bool) -> Problem:
    batch, group, m, n = kernel.axes
    packing = group.extent if is_packed else ONE
    groups = ONE if is_packed else group.extent
    batches = Axis.of(Role.BATCH, batch.extent * groups)
    rows = Axis.of(Role.M, m.extent * packing)
    at, row = (ZERO if axis.extent is ONE else axis for axis in (batches, rows))
    places = {batch: at // groups, m: row // packing, group: row % packing + at % groups}
    # Granules of rows do not tell a packed tile what each of its groups holds.
    summaries = (x for x in kernel.summaries if not (is_packed and group in x.offset.free))
    kernel = replace(kernel, axes=(), summaries=tuple(summaries)).rewritten(Rewriter(places))
    kernel = replace(kernel, axes=(batches, rows, n))

    running = kernel.running
    dtype = _dtype(kernel, options)
    query, key, value = (cast(x, dtype) for x in running.operands)
    value = value if running.mixed else const(0, dtype)
    k = running.dot.axis
    operands = [
        Operand.of(query, rows, k),
        Operand.of(key, running.key, k),
        Operand.of(value, n, running.key),
    ]
    if dtype == "float32":
        operands = [replace(x, is_k_major=x.k is k) for x in operands]
    return Problem(kernel, operands[0], operands[1], operands[2], packing)


def _dtype(kernel: AttentionKernel, options: Options) -> str:
    """A half, if the weights and all three operands are exactly that."""
    running = kernel.running
    second = [running.mixed.weight, running.mixed.value] if running.mixed else []
    return tensor_core_dtype([*running.operands[:2], *second], options) or "float32"


def _rounded_up(extent: Index, step: int) -> int:
    return -(-int(extent.hi) // step) * step
