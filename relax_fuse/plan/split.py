"""A long reduction with few results cannot fill the GPU, so it is done in two steps."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from relax_fuse.ir.axes import estimate, power_of_two_at_least, power_of_two_at_most, stride
from relax_fuse.ir.index import ONE, Index, Var, as_index, ceil_div
from relax_fuse.ir.node import find, postorder, substitute
from relax_fuse.ir.peaks import AgainstPeak
from relax_fuse.ir.stage import Stage, inline, loop_indices
from relax_fuse.ir.value import (
    TRUE,
    Load,
    Op,
    Reduce,
    Tensor,
    Value,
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
_FEWEST_ELEMENTS, _HUGE_ROW = 1 << 18, 1 << 16
_LONGEST_IN_A_BLOCK, _LONGEST_IN_A_CLUSTER = 1 << 14, 1 << 17
# The least that a block should reduce, along memory and across it.
_ELEMENTS_PER_BLOCK = 8192
_ROWS_PER_BLOCK, _COLUMNS_PER_BLOCK = 128, 128
_SHORTEST_LAYER, _DEEPEST_LAYER = 512, 16
# Parts start at multiples of this, which keeps vector accesses aligned.
_PART_ALIGNMENT = 64
#: In nodes. It keeps a long chain after a peak from being inlined again at each step.
_LONGEST_MEASURE = 64


def split_long_reductions(
    stages: Sequence[Stage], hardware: Hardware, unsplit: Collection[Tensor] = ()
) -> tuple[list[Stage], set[Tensor]]:
    """Returns the new stages, and the tensors of partial results among them.

    The stages of `unsplit` stay as they are.
    """
    last_of_size = {stage.tensor.size: at for at, stage in enumerate(stages)}
    result: list[Stage] = []
    partials: set[Tensor] = set()
    peaks = _Peaks()
    for at, stage in enumerate(stages):
        reduction = None if stage.tensor in unsplit else stage.reduction
        if not reduction or factors(reduction) or stage.running or _is_layer(stage, hardware):
            peaks.note_reader(stage)  # A product's schedule splits it, if that pays.
        elif follower := peaks.follower(stage, reduction):
            partial, stage = _split(stage, reduction, follower.peak.parts, follower)
            result.append(partial)
            # The peaks of the parts are left to be stored by this kernel, which has their scores.
            partials.discard(follower.peak.partial)
            partials.add(partial.tensor)
        else:
            is_normaliser = last_of_size.get(stage.tensor.size * reduction.axis.extent, -1) > at
            if (parts := _parts(stage, reduction, hardware, is_normaliser)) >= _FEWEST_PARTS:
                partial, whole = _split(stage, reduction, parts)
                peaks.note(_Peak(stage, parts, partial.tensor))
                result.append(partial)
                partials.add(partial.tensor)
                stage = whole
        result.append(stage)
    return result, partials


def _is_layer(stage: Stage, hardware: Hardware) -> bool:
    """Whether this is one token's product with weights, whose k a cluster can share out."""
    assert stage.reduction is not None
    sides = stage.tensor.size.constant or 0, stage.reduction.axis.extent.constant or 0
    is_wide = min(sides) >= _SHORTEST_LAYER and sides[1] <= _DEEPEST_LAYER * sides[0]
    return hardware.has_clusters and is_wide and is_matrix_vector(stage.reduction)


@dataclass(frozen=True)
class _Peak:
    """A maximum or a minimum as it was, and how it has been split."""

    stage: Stage
    parts: int
    partial: Tensor


@dataclass(frozen=True)
class _Follower:
    """A reduction whose parts can each be measured against their own peak."""

    measure: AgainstPeak
    peak: _Peak
    use: Load

    def peak_of(self, part: Index) -> Value:
        return self.measure.base(load(self.peak.partial, (part, *self.use.indices)))


class _Peaks:
    """The peaks that have been split, and the first elementwise steps after them."""

    def __init__(self) -> None:
        self._peaks: dict[Tensor, _Peak] = {}
        self._readers: dict[Tensor, Stage] = {}

    def note(self, peak: _Peak) -> None:
        if isinstance(body := peak.stage.body, Reduce) and body.combine in ("max", "min"):
            self._peaks[peak.stage.tensor] = peak

    def note_reader(self, stage: Stage) -> None:
        is_step = isinstance(stage.body, Op) and stage.body.name in ("sub", "exp", "exp_approx")
        if self._peaks and is_step and not stage.reduction:
            inlined = replace(stage, body=inline(stage.body, self._readers))
            is_near = len(postorder([inlined.body])) <= _LONGEST_MEASURE
            if is_near and any(use.tensor in self._peaks for use in inlined.loads):
                self._readers[stage.tensor] = inlined

    def follower(self, stage: Stage, reduction: Reduce) -> _Follower | None:
        whole = inline(reduction, self._readers) if self._peaks else reduction
        assert isinstance(whole, Reduce)
        for use in find(Load, [whole]):
            peak = self._peaks.get(use.tensor)
            if not peak or use.mask is not TRUE or use.tensor.size is not stage.tensor.size:
                continue
            found = peak.stage.at(use)
            is_alike = isinstance(found, Reduce) and found.axis.extent is whole.axis.extent
            if isinstance(found, Reduce) and is_alike and use.offset is stage.offset:
                score = substitute(found.body, {found.axis: whole.axis})
                if measure := AgainstPeak.match(whole, score, use, found.combine):
                    return _Follower(measure, peak, use)
        return None


def repays_a_cluster(length: Index, hardware: Hardware) -> bool:
    return hardware.has_clusters and (length.constant or 0) > _LONGEST_IN_A_BLOCK


def fits_cluster(length: Index, hardware: Hardware) -> bool:
    """Whether a cluster for each of a few such rows is quicker than parts and a second launch."""
    return repays_a_cluster(length, hardware) and length.hi <= _LONGEST_IN_A_CLUSTER


def starves_gpu(count: Index, extent: Index, hardware: Hardware) -> bool:
    """Whether one block for each of these rows would leave most of the GPU idle for long."""
    rows, length = likely_rows(count, extent), estimate(extent)
    is_long = length >= _FEWEST_PARTS * _ELEMENTS_PER_BLOCK
    return rows < hardware.sm_count and is_long and _repays_a_launch(rows, length)


def _repays_a_launch(rows: float, length: float) -> bool:
    return rows * length >= _FEWEST_ELEMENTS or length >= _HUGE_ROW


def likely_rows(count: Index, extent: Index) -> float:
    """A symbolic number of huge rows, such as images or a vocabulary's logits, is small."""
    if count.constant is None and (extent.constant or 0) >= _HUGE_ROW:
        return min(estimate(count), _FEW_ROWS * count.factor)
    return estimate(count)


def _parts(stage: Stage, reduction: Reduce, hardware: Hardware, is_normaliser: bool) -> int:
    results = likely_rows(stage.tensor.size, reduction.axis.extent)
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
    elif fits_cluster(reduction.axis.extent, hardware):
        return 1
    else:
        blocks, most = math.ceil(results), length / _ELEMENTS_PER_BLOCK
    if not 0 < blocks < hardware.sm_count or not _repays_a_launch(results, length):
        return 1
    # A power of two usually divides the length, and then no part needs a mask.
    wanted = power_of_two_at_least(_BLOCKS_PER_SM * hardware.sm_count / blocks)
    return power_of_two_at_most(min(wanted, most))


def _runs_across_memory(stage: Stage, reduction: Reduce) -> bool:
    streamed = [use for use in stage.loads if reduction.axis in use.free]
    largest = max(streamed, key=lambda use: estimate(use.tensor.size), default=None)
    return largest is not None and any(stride(largest.offset, a) is ONE for a in stage.axes)


def _split(
    stage: Stage, reduction: Reduce, parts: int, follower: _Follower | None = None
) -> tuple[Stage, Stage]:
    length = reduction.axis.extent
    chunk = ceil_div(length, parts * _PART_ALIGNMENT) * _PART_ALIGNMENT
    count = as_index(parts) if length.constant is None else ceil_div(length, chunk)
    tensor = Tensor(f"{stage.tensor.name}_parts", (count, *stage.tensor.shape), reduction.dtype)
    part, *rest = indices = loop_indices(tensor.shape)
    within_part = Var("k", chunk)
    position = part * chunk + within_part
    moved = {old: new for old, new in zip(stage.indices, rest, strict=True) if old.free}
    # The peak goes in last: it is the same for all of a part, and must not take its mask.
    peak = Value(follower.use.dtype if follower else "bool")
    term = follower.measure.term(follower.measure.score, peak) if follower else reduction.body
    term = substitute(term, {**moved, reduction.axis: position})
    term = branch(less(position, length), term, identity(reduction.combine, reduction.dtype))
    if follower:
        term = substitute(term, {peak: substitute(follower.peak_of(part), moved)})
    partial = Stage(tensor, indices, reduce(reduction.combine, within_part, term), stage.ops)

    across = Var("k", count)
    share = load(tensor, (across, *stage.indices))
    if follower:
        share = follower.measure.rebased(share, follower.peak_of(across), follower.use)
    whole = reduce(reduction.combine, across, share)
    return partial, replace(stage, body=substitute(stage.body, {reduction: whole}))
