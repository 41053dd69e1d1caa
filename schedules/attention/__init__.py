"""The pass over keys: a main loop for each GPU generation, and hooks that both share."""

from __future__ import annotations

import math
from dataclasses import replace

from relax_fuse.emit.launch import Launch, when
from relax_fuse.ir.axes import estimate, size, spread
from relax_fuse.ir.index import ONE, ZERO, Axis, Role, as_index
from relax_fuse.ir.node import Rewriter
from relax_fuse.ir.value import FALSE, identity, less, op
from relax_fuse.kinds.attention import AttentionKernel
from relax_fuse.kinds.row import RowKernel
from relax_fuse.target.hardware import Hardware
from relax_fuse.target.options import Options

from ..gemm.checks_ahead import split_checks
from ..row import schedule_row
from . import ampere, hopper
from .problem import Problem, read_problem
from .split import part_count, split_keys

_WIDEST_HEAD = 256
#: A symbolic number of queries gets a kernel for decoding up to this many, and one for more.
_FEW_QUERIES = 16
#: A group's heads are packed into rows if that saves this share of the tiles.
_PACKING_GAIN = 0.15


def widest_head(hardware: Hardware) -> int:
    return _WIDEST_HEAD if hardware.has_mma else 0


def schedule_attention(kernel: AttentionKernel, options: Options) -> list[Launch]:
    options = replace(options, tf32=False)
    has_keys = less(ZERO, kernel.running.key.extent)
    launches = when(has_keys, _checked(kernel, options))
    if (is_empty := op("logical_not", has_keys)) is not FALSE:
        launches += when(is_empty, schedule_row(_without_keys(kernel), options))
    return launches


def _without_keys(kernel: AttentionKernel) -> RowKernel:
    *outer, n = kernel.axes
    row = Axis.of(Role.ROW, size(outer))
    nothing = {state: identity(state.combine, state.dtype) for state in kernel.running.states}
    places = {**spread(row, outer), n: Axis.of(Role.COLUMN, n.extent)}
    empty = RowKernel((row,), kernel.stores, kernel.ops).rewritten(Rewriter(nothing))
    return empty.rewritten(Rewriter(places))


def _checked(kernel: AttentionKernel, options: Options) -> list[Launch]:
    """An index is checked whether or not its tile is skipped."""
    checks, rest = split_checks(kernel, options)
    return [*when(less(ZERO, size(rest.axes)), checks), *_by_queries(rest, options)]


def _by_queries(kernel: AttentionKernel, options: Options) -> list[Launch]:
    groups, queries = (axis.extent for axis in kernel.axes[1:3])
    if queries.constant is not None:
        apart = estimate(groups) * math.ceil(queries.constant / 128)
        together = math.ceil(estimate(groups) * queries.constant / 128)
        problem = read_problem(kernel, options, is_packed=together < (1 - _PACKING_GAIN) * apart)
        return _in_parts(problem, estimate(problem.m.extent), options)
    is_few = less(queries, as_index(_FEW_QUERIES + 1))
    few, many = (read_problem(kernel, options, is_packed=x) for x in (True, False))
    return [
        *when(is_few, _in_parts(few, 1, options)),
        *when(op("logical_not", is_few), _in_parts(many, math.inf, options, may_split=False)),
    ]


def _in_parts(
    problem: Problem, rows: float, options: Options, *, may_split: bool = True
) -> list[Launch]:
    """`rows` is the number to tune for."""
    hardware = options.hardware
    is_hopper = hardware.has_wgmma and problem.dtype != "float32"
    main_loop = hopper.schedule_hopper if is_hopper else ampere.schedule_ampere
    tile = hopper.tile_for(problem, rows, hardware) if is_hopper else ampere.tile_for(problem, rows)
    parts = part_count(problem, tile, hardware) if may_split else ONE
    is_split = less(ONE, parts)
    launches = []
    if is_split is not FALSE:
        partial, merge = split_keys(problem, parts, hardware.sm_count * tile[0])
        first = replace(main_loop(partial, tile, options), scratch=tuple(partial.kernel.outputs))
        launches += when(is_split, [first, *schedule_row(merge, options)])
    if (is_whole := op("logical_not", is_split)) is not FALSE:
        launches += when(is_whole, [main_loop(problem, tile, options)])
    return launches
