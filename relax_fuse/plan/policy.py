"""Whether fusing a stage into its readers' kernels pays, where their kinds allow it.

Every no comes with its reason.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Sequence

from relax_fuse.ir import dtypes
from relax_fuse.ir.axes import TYPICAL_EXTENT, estimate, is_contiguous, size, stride
from relax_fuse.ir.index import ONE, ZERO, Role, Var
from relax_fuse.ir.node import find
from relax_fuse.ir.ordering import Prefix
from relax_fuse.ir.running import Running
from relax_fuse.ir.stage import Scatter, Stage
from relax_fuse.ir.value import (
    TRUE,
    Load,
    Lookup,
    Reduce,
    Tensor,
    Value,
    as_masked_load,
    before_widening,
    cast,
    factors,
)
from relax_fuse.kinds.attention import AttentionKernel, is_per_key
from relax_fuse.kinds.gemm import GemmKernel, is_operand, products_among, sides_of
from relax_fuse.kinds.matrix_vector import is_matrix_vector
from relax_fuse.kinds.ordering import OrderingKernel, ScanKernel
from relax_fuse.kinds.pointwise import PointwiseKernel
from relax_fuse.kinds.row import RowKernel, is_short

from .abilities import Abilities
from .cost import DEEPEST_INDEX, FREE_INSTRUCTIONS, ROUND_TRIP_INSTRUCTIONS, Cost
from .group import Group
from .reductions import SPARSE_SHARE, is_window, needs_it_stored, sides
from .split import fits_cluster, starves_gpu

# Limits on one kernel. They bound its registers, its parameters and its compile time.
_MOST_TENSORS = 96
_MOST_COPIES = 16
#: A part of a concatenation is computed at all of its places, which pays down to one in so many.
_MOST_PARTS = 4
#: A product is stored first if its reader's tiles would make it this many times slower.
_MOST_SLOWING = 2


class Policy:
    def __init__(
        self,
        costs: dict[Tensor, Cost],
        ends: dict[Tensor, list[Stage]],
        norms: Collection[Tensor],
        abilities: Abilities,
    ) -> None:
        self._costs = costs
        self._ends, self._norms = ends, norms
        self._hardware, self._tile = abilities.hardware, abilities.gemm_tile

    def objection(self, stage: Stage, groups: Sequence[Group]) -> str | None:
        """Why `stage` should not be computed within each of `groups`; None if it should."""
        if isinstance(stage.body, Scatter):
            return "a scatter must finish before any of its result is read"
        if stage.tensor.padded_runs:
            return "a grouped product finds its tiles of padding in the stored map"
        if any(map(self.is_full, groups)):
            return "the reader's kernel has reached its size limit"
        deepest = max((use.nesting for g in groups for use in g.uses[stage.tensor]), default=0)
        if deepest and stage.body.nesting and deepest + stage.body.nesting > DEEPEST_INDEX:
            return "the index at which it is read has grown too long to build on"
        if stage.ordered:
            return _against_ordered(stage, groups)
        if len(groups) > 1 and (reason := self._against_copies(stage, groups)):
            return reason
        for group in groups:
            if stage.running:
                reason = _against_states(stage, group)
            elif stage.reduction:
                reason = self._against_reduction(stage, group)
            else:
                reason = self._against_epilogue(stage, group) or self._against_repeats(stage, group)
            if reason:
                return reason
        return None

    @staticmethod
    def is_full(group: Group) -> bool:
        tensors = len(group.uses) + len(group.outputs)
        return len(group.definitions) >= group.kind.most_stages or tensors > _MOST_TENSORS

    def _against_copies(self, stage: Stage, groups: Sequence[Group]) -> str | None:
        reason = f"{len(groups)} kernels read it, and storing it once beats recomputing it"
        cost = self._costs[stage.tensor]
        if stage.reduction or stage.tensor in self._ends or len(groups) > _MOST_COPIES:
            return reason
        passes = sum(min(_repeats(stage, group), 1) for group in groups)
        rereads = (passes - 1) * cost.bytes_read >= 2 * stage.tensor.itemsize
        return reason if rereads or _is_wasteful(cost, passes) else None

    def _against_repeats(self, stage: Stage, group: Group) -> str | None:
        cost = self._costs[stage.tensor]
        uses = group.uses[stage.tensor]
        if len(uses) > _MOST_COPIES and not isinstance(stage.body, Load):
            return f"it is read at {len(uses)} different positions for each result"
        is_attention = group.kind is AttentionKernel
        operands = list(filter(is_per_key if is_attention else is_operand, uses))
        against = self._against_streamed if is_attention else self._against_operand
        for use in operands:
            if reason := against(stage, group, use):
                return reason
        repeats = _repeats(stage, group, [use for use in uses if use not in operands])
        if stage.tensor in self._norms and repeats > 1 and _is_vector_in(group, uses):
            return "it is made once, with its row's statistics, for all of a product's columns"
        is_light = repeats <= _MOST_PARTS and cost.instructions <= ROUND_TRIP_INSTRUCTIONS
        if is_light and _is_part_of_a_concatenation(group, uses):
            return None
        if cost.own_instructions and _is_wasteful(cost, repeats):
            return f"it is expensive, and each element would be computed {_times(repeats)}"
        return None

    def _against_streamed(self, stage: Stage, group: Group, use: Load) -> str | None:
        cost, roles = self._costs[stage.tensor], {axis.role for axis in use.free}
        is_cheap = cost.instructions <= 2 and cost.bytes_read <= stage.tensor.itemsize
        if Role.KEY not in roles and is_cheap:
            return None  # A query is loaded once.
        if _is_copy(stage) and roles & {Role.K, Role.N}:
            return None
        return "a pass over keys would compute it again for each tile of queries"

    def _against_operand(self, stage: Stage, group: Group, use: Load) -> str | None:
        elements = estimate(size(use.free)) / max(estimate(stage.tensor.size), 1)
        if _is_copy(stage):
            # Overlapping windows would wait for an index again at each tap.
            is_tapped = elements > 2 and any(map(is_operand, find(Lookup, [stage.at(use)])))
            return f"each element would be looked up {_times(elements)}" if is_tapped else None
        cost = self._costs[stage.tensor]
        if not stage.loads and cost.instructions <= 2:
            return None
        others = size(axis for axis in group.axes[1:] if axis not in use.free)
        # A batch of sequences is as likely to be a few tokens as one sequence is.
        reloads = max((others.constant or min(estimate(others), TYPICAL_EXTENT)) / self._tile, 1)
        # Integers are still on their way to being widened.
        growth = 1 if stage.tensor.dtype in dtypes.INTEGERS else 0.6
        is_unpacking = cost.bytes_read <= growth * stage.tensor.itemsize
        # Stored as float32, the operand would be large and kept from the tensor cores.
        is_worth_reloads = reloads <= 8 or stage.tensor.dtype == "float32"
        if is_unpacking and is_worth_reloads and cost.instructions <= ROUND_TRIP_INSTRUCTIONS:
            return None
        if cost.instructions > FREE_INSTRUCTIONS:
            return "it is expensive, and only a GEMM's few loading threads would compute it"
        if reloads <= 2 and not _is_wasteful(cost, reloads * elements):
            return None
        return (
            f"the GEMM would compute each element {_times(max(reloads * elements, 2))} as it loads"
        )

    def _against_epilogue(self, stage: Stage, group: Group) -> str | None:
        products = self._ends.get(stage.tensor)
        if not products:
            return None
        uses = group.uses[stage.tensor]
        has_room = group.kind is PointwiseKernel or (
            not any(map(is_operand, uses)) and _could_pair(group, products)
        )
        is_plain = len(uses) <= 2 and not any(use.mask.free for use in uses)
        is_plain = is_plain and not needs_it_stored(products[0], uses)
        is_open = has_room and is_plain and _repeats(stage, group) <= 1
        if is_open and not self._strands(stage, products[0], group):
            return None
        return f"it runs in the epilogue of {products[0].ops[0].name}, which the reader cannot join"

    def _strands(self, stage: Stage, product: Stage, group: Group) -> bool:
        """Whether `stage` only narrows a product that would then be stored wide."""
        sums = [use for use in stage.loads if use.tensor is product.tensor]
        is_narrowing = len(sums) == 1 and stage.body is cast(sums[0], stage.tensor.dtype)
        if not is_narrowing or stage.tensor.itemsize >= product.tensor.itemsize or product.running:
            return False
        bodies = [stage.at(use) for use in group.uses[stage.tensor]]
        uses = [use for use in find(Load, bodies) if use.tensor is product.tensor]
        trial = copy.copy(group)
        trial.uses = {**group.uses, product.tensor: uses}
        return bool(uses) and self._against_reduction(product, trial) is not None

    def _against_reduction(self, stage: Stage, group: Group) -> str | None:
        uses = group.uses[stage.tensor]
        instances = [group.reduction_at(stage, use) for use in uses]
        if len(set(instances)) > 2:
            return f"it is read at {len(uses)} different positions for each result"
        loss = self._against_recomputing(stage, group, instances)
        return loss or group.kind.obstacle(group, stage, instances)

    def _against_recomputing(
        self, stage: Stage, group: Group, instances: list[Reduce]
    ) -> str | None:
        repeats = _repeats(stage, group)
        if factors(stage.reduction) and repeats > 1:
            return f"each element of the product would be computed {_times(repeats)}"
        if group.kind not in (PointwiseKernel, RowKernel):
            return None
        if group.has_windows and not (is_short(instances[0]) or is_window(stage)):
            return "the reader's windows overlap, and a row kernel would load each of them anew"
        axes, first, finer = group.split_axes(instances[0])
        if factors(stage.reduction):
            if group.kind is PointwiseKernel and factors(first):
                return self._against_tiles(stage, first, axes, repeats)
            if repeats > SPARSE_SHARE and not is_matrix_vector(first):
                return "the reader's kernel does not visit the product tile by tile"
        if group.kind is RowKernel:
            if is_window(stage) and not instances[0].free <= set(group.axes):
                return "its windows overlap, and a row kernel would load each of them anew"
            return self._against_rows(stage, instances, frozenset(group.axes))
        if self._starves(axes, first.free):
            return "its few rows are spread over too many results for one block each"
        return self._against_rows(stage, list(map(finer, instances)), first.free)

    def _against_tiles(
        self, stage: Stage, product: Reduce, axes: list[Var], repeats: float
    ) -> str | None:
        assert stage.reduction is not None
        if repeats * self._fill(stage.reduction) > _MOST_SLOWING * self._fill(product):
            return "the reader gathers from it row by row, which would leave the tiles nearly empty"
        left, right, inner = sides_of(product, axes)
        reloads = estimate(size(left.free - right.free)) / self._tile
        if repeats > 0.5 and reloads > 2 and _is_scrambled(right, (product.axis, inner), stage):
            return "the reader reorders its columns, so the GEMM would load them one by one"
        return None

    def _fill(self, product: Reduce) -> float:
        """The share of a tile that the shorter side of `product` takes."""
        return min(estimate(sides(product)[0]) / self._tile, 1)

    def wants_parts_apart(self, stage: Stage) -> bool:
        """Whether this may join parts that are too dear to compute and then select away."""
        cost = self._costs[stage.tensor]
        return not cost.own_instructions and cost.instructions > ROUND_TRIP_INSTRUCTIONS

    def wants_rows(self, statistic: Stage, reduction: Reduce, group: Group) -> bool:
        """Whether a pointwise group that broadcasts `statistic` should become a row kernel."""
        use = group.uses[statistic.tensor][0]
        axes, fine, _ = group.split_axes(use)
        rows = estimate(size(fine.free))
        return (
            not group.has_windows
            and fine.free < set(axes)
            and rows <= estimate(statistic.tensor.size)
            and RowKernel.can_lay_out(axes, fine.free, reduction)
            and not self._starves(axes, fine.free)
        )

    def _starves(self, axes: list[Var], rows: frozenset[Var]) -> bool:
        length = size(axis for axis in axes if axis not in rows)
        if rows == {*axes[: len(rows)]} and fits_cluster(length, self._hardware):
            return False
        return starves_gpu(size(rows), length, self._hardware)

    def _against_rows(
        self, stage: Stage, instances: list[Reduce], rows: frozenset[Var]
    ) -> str | None:
        for instance in instances:
            computed = (
                estimate(size(rows)) * estimate(size(instance.free - rows)) * len(set(instances))
            )
            repeats = computed / max(estimate(stage.tensor.size), 1)
            if _is_wasteful(self._costs[stage.tensor], repeats):
                return f"each reduction would be computed {_times(repeats)}"
        return None


def _against_states(stage: Stage, group: Group) -> str | None:
    uses = group.uses[stage.tensor]
    states = [state for use in uses for state in group.states_at(stage, use)]
    if group.kind is AttentionKernel:
        return AttentionKernel.obstacle(group, stage, states)
    if group.kind is not PointwiseKernel:
        return "the reader's kernel does not visit it tile by tile"
    if (running := Running.among(states)) is None:
        return f"it is read at {len(uses)} different positions for each result"
    if (repeats := _repeats(stage, group, uses[:1])) > 1:
        return f"each pass over keys would be made {_times(repeats)}"
    return AttentionKernel.obstacle_to_becoming(group, stage, running)


def _against_ordered(stage: Stage, groups: Sequence[Group]) -> str | None:
    assert stage.ordered
    if not isinstance(stage.ordered, Prefix):
        return f"a {OrderingKernel.of(stage.ordered).name} takes no epilogue"
    uses = [use for group in groups for use in group.uses[stage.tensor]]
    if (
        len(uses) == 1
        and groups[0].kind is PointwiseKernel
        and groups[0].covering_use(stage.tensor)
    ):
        axes, prefix, _ = groups[0].split_axes(*find(Prefix, [stage.at(uses[0])]))
        if ScanKernel.can_lay_out(axes, prefix):
            return None
    return "a scan's epilogue is elementwise, and reads each result once and in order"


def _is_copy(stage: Stage) -> bool:
    """Whether it only moves whole rows, which a loader does asynchronously."""
    source = as_masked_load(narrow := before_widening(stage.body))
    if not isinstance(source, Load):
        return False
    if narrow is not stage.body and source.mask is TRUE and not find(Lookup, [source]):
        return True  # However a view is strided, storing it wider helps no loader.
    return not stage.axes or stride(source.offset, stage.axes[-1]) is ONE


def _repeats(stage: Stage, group: Group, uses: Sequence[Load] | None = None) -> float:
    uses = group.uses[stage.tensor] if uses is None else uses
    return sum(map(group.evaluations, uses)) / max(estimate(stage.tensor.size), 1)


def _is_part_of_a_concatenation(group: Group, uses: Sequence[Load]) -> bool:
    """Whether each element is loaded once, and is idle arithmetic at the other parts' places."""
    if group.kind is not PointwiseKernel or len(uses) > 1 or not uses[0].mask.free:
        return False
    return all(stride(uses[0].offset, axis) not in (None, ZERO) for axis in group.axes)


def _is_wasteful(cost: Cost, repeats: float) -> bool:
    wasted = (repeats - 1) * cost.instructions
    return cost.instructions > FREE_INSTRUCTIONS and wasted > ROUND_TRIP_INSTRUCTIONS


def _times(repeats: float) -> str:
    return f"about {repeats:.3g} times" if repeats < 100 else f"about {repeats:,.0f} times"


def _is_scrambled(operand: Value, axes: Sequence[Var], product: Stage) -> bool:
    """Whether `product` alone reads this operand along memory, but neither of `axes` does."""
    source = before_widening(operand)
    if not isinstance(source, Load) or any(_runs_along(source, axis) for axis in axes):
        return False
    own = (use for use in product.loads if use.tensor is source.tensor)
    return any(stride(use.offset, product.axes[-1]) is ONE for use in own)


def _runs_along(use: Load, axis: Var) -> bool:
    return stride(use.offset, axis) in (ONE, None) and is_contiguous(use.offset, axis)


def _is_vector_in(group: Group, uses: Sequence[Load]) -> bool:
    dots = filter(is_matrix_vector, group.reductions) if group.kind is RowKernel else ()
    return any(use.free == {dot.axis} for dot in dots for use in uses)


def _could_pair(group: Group, products: list[Stage]) -> bool:
    if group.kind is RowKernel:
        held = list(filter(is_matrix_vector, group.reductions))
    else:
        held = products_among(group.reductions) if group.kind is GemmKernel else []
    tensors = {use.tensor for use in find(Load, held)}
    return len(held) == 1 and any(use.tensor in tensors for p in products for use in p.loads)
