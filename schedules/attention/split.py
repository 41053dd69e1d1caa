"""A few tiles of queries cannot fill the GPU, so each takes its keys in parts, merged in order."""

from __future__ import annotations

import math
from dataclasses import replace

from relax_fuse.ir.axes import spread
from relax_fuse.ir.index import ONE, ZERO, Axis, Index, Role, Var, as_index, ceil_div, extremum
from relax_fuse.ir.node import Rewriter, substitute
from relax_fuse.ir.value import Reduce, Tensor, Value, branch, identity, less, load
from relax_fuse.kinds.kernel import Store
from relax_fuse.kinds.row import RowKernel
from relax_fuse.target.hardware import Hardware

from .problem import Problem

#: The merge holds a vector of each part in registers.
_MOST_PARTS, _MOST_SYMBOLIC_PARTS = 32, 16
# In steps of the main loop: what an item costs besides its keys, and what the merge's launch does.
_ITEM_STEPS, _MERGE_STEPS = 1.5, 3
#: What a symbolic number of keys is taken to be. A part that gets none ends at once.
_TYPICAL_KEYS = 8192


def part_count(problem: Problem, tile: tuple[int, int], hardware: Hardware) -> Index:
    items = problem.batch.extent * ceil_div(problem.m.extent, tile[0])
    steps = math.ceil(min(problem.key.extent.constant or _TYPICAL_KEYS, 2**31) / tile[1])
    if items.constant is None:
        most = min(_MOST_SYMBOLIC_PARTS, steps // _MERGE_STEPS)
        filling = as_index(hardware.sm_count) // items
        return ONE if most < 2 else extremum("max", extremum("min", filling, as_index(most)), ONE)

    def time(parts: int) -> float:
        waves = math.ceil(parts * int(items.hi) / hardware.sm_count)
        return waves * (math.ceil(steps / parts) + _ITEM_STEPS) + _MERGE_STEPS * (parts > 1)

    # Scratch is written and read again, which only a small result can afford.
    most = min(_MOST_PARTS, steps, 4 * hardware.sm_count // max(int(items.hi), 1))
    return as_index(min(range(1, max(most, 1) + 1), key=time))


def split_keys(problem: Problem, parts: Index, most_rows: int) -> tuple[Problem, RowKernel]:
    """The problem that stores each part's states, and the kernel that merges them.

    Where sizes are symbolic, all parts together have at most `most_rows` rows.
    """
    kernel, running, n = problem.kernel, problem.kernel.running, problem.n
    rows = problem.batch.extent * problem.m.extent
    row = _at(problem.batch) * problem.m.extent + _at(problem.m)
    capacity = as_index((parts * rows).constant or most_rows)
    part, any_part = Var("key_part", parts), Var("key_part", int(parts.hi))
    stores = []
    stored: dict[Reduce, Value] = {}
    for state in running.states:
        width, column = (n.extent, _at(n)) if state is running.mixed else (ONE, ZERO)
        scratch = Tensor("parts", (capacity * width,), "float32")
        offset = (part * rows + row) * width + column
        stores.append(Store(scratch, offset, state))
        element = load(scratch, [substitute(offset, {part: any_part})])
        stored[state] = branch(less(any_part, parts), element, identity(state.combine, "float32"))

    merged = replace(kernel, summaries=()).rewritten(Rewriter(running.merged(any_part, stored)))
    merged_row, column = Axis.of(Role.ROW, rows), Axis.of(Role.COLUMN, n.extent)
    places = {**spread(_at(merged_row), kernel.axes[:2]), n: column}
    merge = RowKernel((merged_row,), merged.stores, kernel.ops).rewritten(Rewriter(places))
    return replace(problem, kernel=replace(kernel, stores=tuple(stores)), part=part), merge


def _at(axis: Var) -> Index:
    return ZERO if axis.extent is ONE else axis
