"""Orders the terms of a reduction over several axes as they lie in memory.

A group norm runs over channels and then pixels, and its input may be stored with channels last.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from relax_fuse.ir import dtypes
from relax_fuse.ir.axes import estimate, refine, spread, stride
from relax_fuse.ir.index import ONE, Var
from relax_fuse.ir.node import find, substitute
from relax_fuse.ir.stage import Scatter, Stage, Write
from relax_fuse.ir.value import Load, Tensor, Value, factors, reduce
from relax_fuse.kinds.row import is_short

#: In stages: how far a term is followed towards the tensor that holds it.
_FURTHEST_SOURCE = 6


def along_memory(stages: Sequence[Stage]) -> list[Stage]:
    likely_fused = {
        stage.tensor: stage
        for stage in stages
        if not (stage.reduction or stage.ordered or stage.tensor.rearranges)
        and not isinstance(stage.body, Scatter | Write)
    }
    return [_reordered(stage, likely_fused) for stage in stages]


def _reordered(stage: Stage, likely_fused: Mapping[Tensor, Stage]) -> Stage:
    total = stage.reduction
    if total is None or stage.running or factors(total) or is_short(total):
        return stage
    source = _largest_load(total.body, total.axis)
    for _ in range(_FURTHEST_SOURCE):
        if source and source.tensor in likely_fused:
            source = _largest_load(likely_fused[source.tensor].at(source), total.axis)
    if source is None:
        return stage
    digits, finer = refine([total.axis], [source.offset])
    offset = substitute(source.offset, finer)
    lowest = next((digit for digit in digits if stride(offset, digit) is ONE), digits[-1])
    if lowest is digits[-1] or digits[-1] not in offset.free:
        return stage
    order = sorted(digits, key=lambda digit: digit is lowest)
    term = substitute(substitute(total.body, finer), spread(total.axis, order))
    body = substitute(stage.body, {total: reduce(total.combine, total.axis, term)})
    return replace(stage, body=body)


def _largest_load(value: Value, axis: Var) -> Load | None:
    uses = (x for x in find(Load, [value]) if axis in x.free and x.dtype in dtypes.FLOATS)
    return max(uses, key=lambda use: estimate(use.tensor.size), default=None)
