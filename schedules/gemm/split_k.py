"""A deep product with few tiles cannot fill the GPU, so parts of k become a batch of products."""

from __future__ import annotations

import math

from relax_fuse.ir.axes import estimate, linear, size, spread
from relax_fuse.ir.index import ONE, ZERO, Axis, Index, Role, Var, ceil_div
from relax_fuse.ir.node import Rewriter, substitute
from relax_fuse.ir.value import (
    TRUE,
    Reduce,
    Tensor,
    Value,
    before_widening,
    branch,
    cast,
    const,
    less,
    load,
    op,
    reduce,
)
from relax_fuse.kinds.gemm import GemmKernel
from relax_fuse.kinds.kernel import Kernel, Store
from relax_fuse.kinds.pointwise import PointwiseKernel
from relax_fuse.kinds.row import SHORT_REDUCTION, RowKernel
from relax_fuse.target.hardware import Hardware

from .operands import LINE_BYTES
from .problem import Problem
from .tile_sizes import tile_sides

_SHALLOWEST_SPLIT, _SHALLOWEST_PART = 8192, 512
#: Without tensor cores a term takes far longer, and an SM needs several blocks to keep busy.
_SHALLOWEST_PLAIN_SPLIT, _SHALLOWEST_PLAIN_PART, _PLAIN_BLOCKS_PER_SM = 1024, 256, 6
#: Parts start at multiples of this, which keeps vector accesses aligned.
_PART_ALIGNMENT = 64
#: A ragged last part takes the operands away from TMA, which pays only for this many parts, and
#: this many times more than could be equal.
_FEWEST_RAGGED_PARTS, _RAGGED_GAIN = 8, 4


def split_k(problem: Problem, hardware: Hardware, fewest: int) -> tuple[GemmKernel, Kernel] | None:
    """The kernel that stores each part's sums in scratch, and the one that adds them in order and
    runs the epilogue. None where splitting does not pay, or gives fewer than `fewest` parts."""
    if (parts := _parts(problem, hardware)) < fewest:
        return None
    kernel = problem.kernel
    batch, m, n = kernel.axes
    k = kernel.products[0].axis
    chunk = ceil_div(k.extent, parts * _PART_ALIGNMENT) * _PART_ALIGNMENT
    count = ceil_div(k.extent, chunk)
    batches, within = Axis.of(Role.BATCH, count * batch.extent), Axis.of(Role.K, chunk)
    position = batches // batch.extent * chunk + within
    in_part = Rewriter({batch: batches % batch.extent, k: position})

    def padded(side: Value) -> Value:
        """With each operand padded by zeros, the parts are still products."""
        narrow = before_widening(side)
        return cast(branch(less(position, k.extent), narrow, const(0, narrow.dtype)), side.dtype)

    axes, stores, scratch = (batches, m, n), [], {}
    for product in kernel.products:
        scratch[product] = Tensor("parts", (size(axes),), product.dtype)
        term = op("mul", *(padded(in_part(side)) for side in product.body.children))
        stores.append(Store(scratch[product], _offset(axes), reduce("add", within, term)))
    return GemmKernel(axes, tuple(stores), kernel.ops), _adding(kernel, scratch, count)


def _adding(kernel: GemmKernel, scratch: dict[Reduce, Tensor], count: Index) -> Kernel:
    is_short = count.hi <= SHORT_REDUCTION
    part = Var("part", count) if is_short else Axis.of(Role.COLUMN, count)
    offset = part * size(kernel.axes) + _offset(kernel.axes)
    totals = {x: reduce("add", part, load(parts, [offset])) for x, parts in scratch.items()}
    stores = kernel.rewritten(Rewriter(totals)).stores
    if is_short:
        return PointwiseKernel(kernel.axes, stores, kernel.ops)
    row = Axis.of(Role.ROW, size(kernel.axes))
    return RowKernel((row,), stores, kernel.ops).rewritten(Rewriter(spread(row, kernel.axes)))


def _offset(axes: tuple[Var, ...]) -> Index:
    return substitute(linear(axes), {axis: ZERO for axis in axes if axis.extent is ONE})


def _parts(problem: Problem, hardware: Hardware) -> int:
    """At best they are equal, and whole steps of the main loop long in any dtype."""
    kernel, depth = problem.kernel, problem.extents[3].constant
    is_plain = kernel.live is TRUE and all(store.onto is None for store in kernel.stores)
    if depth is None or not is_plain or kernel.reduces_pieces:
        return 1
    batch, *sides = (estimate(axis.extent) for axis in kernel.axes)
    tiles = batch * math.prod(math.ceil(side / min(tile_sides(hardware))) for side in sides)
    if depth < (_SHALLOWEST_SPLIT if problem.uses_tensor_cores else _SHALLOWEST_PLAIN_SPLIT):
        return 1
    if not problem.uses_tensor_cores:
        blocks = _PLAIN_BLOCKS_PER_SM * hardware.sm_count
        return int(min(blocks / max(tiles, 1), depth / _SHALLOWEST_PLAIN_PART))
    most = int(min(hardware.sm_count / max(tiles, 1), depth / _SHALLOWEST_PART))
    equal = next((n for n in range(most, 0, -1) if depth % (n * LINE_BYTES) == 0), 1)
    return equal if _RAGGED_GAIN * equal > most or most < _FEWEST_RAGGED_PARTS else most
