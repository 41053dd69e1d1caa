"""A long reduction with few results cannot fill the GPU, so it is done in two steps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from relax_fuse.ir.axes import estimate, power_of_two_at_least, power_of_two_at_most, stride
from relax_fuse.ir.index import ONE, Index, Var, as_index, ceil_div
from relax_fuse.ir.node import substitute
from relax_fuse.ir.stage import Stage, loop_indices
from relax_fuse.ir.value import (
    Reduce,
    Tensor,
    branch,
    factors,
    identity,
    less,
    load,
    reduce,
)
from relax_fuse.kinds.matrix_vector import is_matrix_vector
from relax_fuse.target.hardware import Hardware

_BLOCKS_PER_SM = 4
_FEWEST_PARTS = 4
_FEW_ROWS = 4
_FEWEST_ELEMENTS = 1 << 18
# The least that a block should reduce, along memory and across it.
_ELEMENTS_PER_BLOCK = 8192
_ROWS_PER_BLOCK, _COLUMNS_PER_BLOCK = 128, 128
_SHORTEST_LAYER, _DEEPEST_LAYER = 512, 16
# Parts start at multiples of this, which keeps vector accesses aligned.
_PART_ALIGNMENT = 64


def split_long_reductions(
    stages: Sequence[Stage], hardware: Hardware
) -> tuple[list[Stage], set[Tensor]]:
    """Returns the new stages, and the tensors of partial results among them."""
    last_of_size = {stage.tensor.size: at for at, stage in enumerate(stages)}
    result: list[Stage] = []
    partials: set[Tensor] = set()
    for at, stage in enumerate(stages):
        reduction = stage.reduction
        if reduction and not (factors(reduction) or stage.running or _is_layer(stage, hardware)):
            is_normaliser = last_of_size.get(stage.tensor.size * reduction.axis.extent, -1) > at
            parts = _parts(stage, reduction, hardware, is_normaliser)
        else:
            parts = 1  # A product's schedule splits it, if that pays.
        if reduction and parts >= _FEWEST_PARTS:
            partial, stage = _split(stage, reduction, parts)
            result.append(partial)
            partials.add(partial.tensor)
        result.append(stage)
    return result, partials


def _is_layer(stage: Stage, hardware: Hardware) -> bool:
    """Whether this is one token's product with weights, whose k a cluster can share out."""
    assert stage.reduction is not None
    sides = stage.tensor.size.constant or 0, stage.reduction.axis.extent.constant or 0
    is_wide = min(sides) >= _SHORTEST_LAYER and sides[1] <= _DEEPEST_LAYER * sides[0]
    return hardware.has_clusters and is_wide and is_matrix_vector(stage.reduction)


def starves_gpu(count: Index, extent: Index, hardware: Hardware) -> bool:
    """Whether one block for each of these rows would leave most of the GPU idle for long."""
    rows, length = _likely_rows(count, extent), estimate(extent)
    is_long = length >= _FEWEST_PARTS * _ELEMENTS_PER_BLOCK
    return rows < hardware.sm_count and is_long and rows * length >= _FEWEST_ELEMENTS


def _likely_rows(count: Index, extent: Index) -> float:
    """A symbolic number of huge rows, such as a batch of images, is small."""
    if count.constant is None and (extent.constant or 0) >= _FEWEST_ELEMENTS:
        return min(estimate(count), _FEW_ROWS * count.factor)
    return estimate(count)


def _parts(stage: Stage, reduction: Reduce, hardware: Hardware, is_normaliser: bool) -> int:
    results = _likely_rows(stage.tensor.size, reduction.axis.extent)
    length: float | None = reduction.axis.extent.constant
    if length is None:
        # A symbolic length is presumed long, unless a row kernel has the whole row to hand.
        is_one_kernel = is_normaliser and not starves_gpu(
            stage.tensor.size, reduction.axis.extent, hardware
        )
        if is_one_kernel or stage.tensor.size.constant is None:
            return 1
        length = math.inf
    if _runs_across_memory(stage, reduction):
        blocks, most = math.ceil(results / _COLUMNS_PER_BLOCK), length / _ROWS_PER_BLOCK
    else:
        blocks, most = math.ceil(results), length / _ELEMENTS_PER_BLOCK
    if not 0 < blocks < hardware.sm_count or results * length < _FEWEST_ELEMENTS:
        return 1
    # A power of two usually divides the length, and then no part needs a mask.
    wanted = power_of_two_at_least(_BLOCKS_PER_SM * hardware.sm_count / blocks)
    return power_of_two_at_most(min(wanted, most))


def _runs_across_memory(stage: Stage, reduction: Reduce) -> bool:
    streamed = [use for use in stage.loads if reduction.axis in use.free]
    largest = max(streamed, key=lambda use: estimate(use.tensor.size), default=None)
    return largest is not None and any(stride(largest.offset, a) is ONE for a in stage.axes)


def _split(stage: Stage, reduction: Reduce, parts: int) -> tuple[Stage, Stage]:
    length = reduction.axis.extent
    chunk = ceil_div(length, parts * _PART_ALIGNMENT) * _PART_ALIGNMENT
    count = as_index(parts) if length.constant is None else ceil_div(length, chunk)
    tensor = Tensor(f"{stage.tensor.name}_parts", (count, *stage.tensor.shape), reduction.dtype)
    part, *rest = indices = loop_indices(tensor.shape)
    within_part = Var("k", chunk)
    position = part * chunk + within_part
    moved = {old: new for old, new in zip(stage.indices, rest, strict=True) if old.free}
    term = substitute(reduction.body, {**moved, reduction.axis: position})
    term = branch(less(position, length), term, identity(reduction.combine, reduction.dtype))
    partial = Stage(tensor, indices, reduce(reduction.combine, within_part, term), stage.ops)

    across = Var("k", count)
    whole = reduce(reduction.combine, across, load(tensor, (across, *stage.indices)))
    return partial, replace(stage, body=substitute(stage.body, {reduction: whole}))
