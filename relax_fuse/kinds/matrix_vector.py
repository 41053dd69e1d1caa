"""A row kernel that multiplies a matrix by a vector is also a GEMM of one row."""

from __future__ import annotations

from relax_fuse.ir.axes import refine, size, spread
from relax_fuse.ir.index import ONE, ZERO, Axis, Role
from relax_fuse.ir.node import Rewriter, find
from relax_fuse.ir.value import Op, Reduce, Value

from .gemm import GemmKernel
from .kernel import Kernel
from .row import RowKernel


def is_matrix_vector(reduction: Reduce) -> bool:
    """Whether one side of a product is a single row, so that tiles would reuse nothing."""
    is_product = isinstance(reduction.body, Op) and reduction.body.name == "mul"
    return is_product and any(side.free <= {reduction.axis} for side in reduction.body.children)


def as_product(kernel: Kernel) -> GemmKernel | None:
    """`kernel` as a GEMM, if it is one or its only reductions are one or two such products."""
    if isinstance(kernel, GemmKernel):
        return kernel
    dots = [x for x in kernel.reductions if x.axis.role is Role.COLUMN]
    is_by_row = all(store.free | store.value.free <= {*kernel.axes} for store in kernel.stores)
    if not isinstance(kernel, RowKernel) or not is_by_row or not 1 <= len(dots) <= 2:
        return None
    axes, mapping = refine(kernel.axes, dots)
    finer = Rewriter(mapping)
    vectors = {_vector_of(finer(dot)) for dot in dots}
    if len(vectors) > 1 or (vector := vectors.pop()) is None:
        return None
    batches = [axis for axis in axes if axis in vector.free]
    columns = [axis for axis in axes if axis not in batches]
    batch, n = Axis.of(Role.BATCH, size(batches)), Axis.of(Role.N, size(columns))
    places = spread(ZERO if batch.extent is ONE else batch, batches) | spread(n, columns)
    places[dots[0].axis] = Axis.of(Role.K, dots[0].axis.extent)
    stores = kernel.rewritten(finer).rewritten(Rewriter(places)).stores
    return GemmKernel(
        (batch, Axis.of(Role.M, ONE), n),
        stores,
        kernel.ops,
        bytes_saved=kernel.bytes_saved,
        settled=kernel.settled,
    )


def _vector_of(dot: Reduce) -> Value | None:
    """The operand that many results share."""
    if dot.combine != "add" or not isinstance(dot.body, Op) or dot.body.name != "mul":
        return None
    vector, matrix = sorted(dot.body.args, key=lambda side: len(side.free))
    is_shared = dot.axis in vector.free and vector.free < matrix.free
    return vector if is_shared and not find(Reduce, [dot.body]) else None
