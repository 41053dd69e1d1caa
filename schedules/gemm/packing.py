"""Copies an operand that TMA cannot load, such as a convolution's windows, to scratch that it can.

The few loading threads of a GEMM would gather it again for each tile of the other side.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from relax_fuse.emit.launch import Launch
from relax_fuse.emit.vectors import footprint
from relax_fuse.ir import dtypes
from relax_fuse.ir.axes import linear, size
from relax_fuse.ir.index import ONE, ZERO, Index, Var, as_index, ceil_div, clamped, extremum
from relax_fuse.ir.live import Range, live_range
from relax_fuse.ir.node import Rewriter, find, substitute
from relax_fuse.ir.value import TRUE, Load, Lookup, Tensor, Value, as_masked_load, cast, load
from relax_fuse.kinds.kernel import Store
from relax_fuse.kinds.pointwise import PointwiseKernel
from relax_fuse.target.options import Options

from ..pointwise import schedule_pointwise
from .operands import Operand, Route, route_of
from .problem import Problem, read_problem

#: Packing pays for its launch and its traffic from this many rows of the other side, and terms.
_FEWEST_USES, _FEWEST_TERMS = 256, 1 << 26
_MOST_BYTES = 1 << 30
#: Lines start at multiples of this many elements, which is a sector of memory.
_ALIGNMENT = 16


def pack_operands(problem: Problem, options: Options) -> tuple[list[Launch], Problem]:
    """The launches that pack, and the problem that reads what they wrote."""
    batch, m, n, k = (extent.constant or 0 for extent in problem.extents)
    is_large = (
        problem.uses_tensor_cores and not problem.scales and batch * m * n * k >= _FEWEST_TERMS
    )
    if not is_large or options.is_linked or skips_work(problem):
        return [], problem
    reused = (x for x in problem.operands if (n if x is problem.left else m) >= _FEWEST_USES)
    reads = {operand: read for operand in reused if (read := _scattered_load(operand))}
    return _packed(problem, reads, ONE, options)


def pack_weights(problem: Problem, least: int, options: Options) -> tuple[list[Launch], Problem]:
    """For a symbolic M that is above `least`. The planner fused their unpacking for few rows."""
    batch, m, n, k = problem.extents
    terms = least * (n.constant or 0) * (k.constant or 0)
    is_large = least >= _FEWEST_USES and terms >= _FEWEST_TERMS and batch is ONE
    if not is_large or problem.scales or options.is_linked or skips_work(problem):
        return [], problem
    reads = {
        right: max(loads, key=footprint)
        for right in problem.rights
        if route_of(right, has_tma=True) is Route.COMPUTED
        and (loads := find(Load, [right.value]))
        and not find(Lookup, loads)
    }
    return _packed(problem, reads, extremum("min", m // (least + 1), ONE), options)


def _packed(
    problem: Problem, reads: Mapping[Operand, Load], copies: Index, options: Options
) -> tuple[list[Launch], Problem]:
    """`reads` has the main load of each operand. `copies` is zero where the launches do not run."""
    launches, packed, wide = [], {}, problem.products[0].dtype
    for operand, read in reads.items():
        copying, packed_value = _packing(problem, operand, read, copies)
        (scratch,) = copying.outputs
        if scratch.size.hi * scratch.itemsize <= _MOST_BYTES:
            launch = schedule_pointwise(copying, options)
            name = f"{read.tensor.name} packed, {launch.schedule}"
            launches.append(replace(launch, schedule=name, scratch=(scratch,)))
            packed[cast(operand.value, wide)] = cast(packed_value, wide)
    if not launches:
        return [], problem
    return launches, read_problem(problem.kernel.rewritten(Rewriter(packed)), options)


def skips_work(problem: Problem) -> bool:
    k, sides = problem.left.k, problem.kernel.axes[1:]
    tile = {axis: (Var("first", axis.extent), Var("last", axis.extent)) for axis in sides}
    terms = live_range(problem.live_terms, k, tile)
    return problem.kernel.live is not TRUE or terms != Range(ZERO, k.extent)


def _scattered_load(operand: Operand) -> Load | None:
    """A fused producer or gather stays where the planner put it."""
    read = as_masked_load(operand.value)
    is_moved = isinstance(read, Load) and not find(Lookup, [read])
    is_slow = is_moved and route_of(operand, has_tma=True) is Route.COMPUTED
    return read if is_slow and isinstance(read, Load) else None


def _packing(
    problem: Problem, operand: Operand, read: Load, copies: Index
) -> tuple[PointwiseKernel, Value]:
    """The kernel that copies `operand`, and the operand as a load of the copy."""
    along, across = sorted((operand.k, operand.rows), key=lambda axis: _span(read.offset, axis))
    if problem.dtype not in dtypes.HALVES:
        along, across = operand.k, operand.rows
    outer = [axis for axis in (problem.kernel.axes[0],) if axis in read.free] + [across]
    pitch = ceil_div(along.extent, _ALIGNMENT) * _ALIGNMENT
    padded = Var("along", pitch)
    scratch = Tensor("packed", (size([*outer, padded]) * copies,), operand.value.dtype)
    offset = linear([*outer, padded])
    element = substitute(operand.value, {along: clamped(padded, along.extent)})
    copying = PointwiseKernel(
        (*outer, padded), (Store(scratch, offset, element),), problem.kernel.ops
    )
    return copying, load(scratch, [substitute(offset, {padded: along})])


def _span(offset: Index, axis: Var) -> float:
    """How far apart in memory the ends of a warp's worth of `axis` lie, for each element."""
    last = min(int(axis.hi), 255)
    ends = [
        substitute(offset, {**dict.fromkeys(offset.free, ZERO), axis: as_index(at)})
        for at in (0, last)
    ]
    distance = (ends[1] - ends[0]).constant
    return math.inf if distance is None or not last else abs(distance) / last
