"""Views cost nothing, so they are folded into their readers before anything is decided."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from relax_fuse.ir.axes import stride
from relax_fuse.ir.index import ZERO, at_most
from relax_fuse.ir.node import find
from relax_fuse.ir.stage import SourceOp, Stage, inline
from relax_fuse.ir.value import TRUE, Const, Load, Lookup, Tensor, factors

from .cost import DEEPEST_INDEX
from .layouts import is_large_product
from .reductions import slides


def fold_views(
    stages: Sequence[Stage], needed: Collection[Tensor], pinned: Collection[Tensor]
) -> tuple[list[Stage], dict[Tensor, Tensor]]:
    """Returns the stages that still need computing, and the needed tensors that are only another
    shape for a buffer that exists anyway."""
    foldable: dict[Tensor, Stage] = {}
    folded: list[Stage] = []
    aliases: dict[Tensor, Tensor] = {}
    # A slice of what is overwritten may have to be saved first.
    computed = {stage.base for stage in stages if stage.base}
    makers: dict[Tensor, SourceOp] = {}
    for stage in stages:
        for view in _scrambled_operands(stage, foldable, computed):
            computed.add(foldable.pop(view).tensor)
        views = [foldable[use.tensor] for use in stage.loads if use.tensor in foldable]
        if views:
            ops = dict.fromkeys([*stage.ops, *(op for view in views for op in view.ops)])
            stage = replace(stage, body=inline(stage.body, foldable), ops=tuple(ops))
        if _is_view(stage, computed):
            # An op that ends by reshaping its own result is not also part of its readers.
            own = {makers.get(use.tensor) for use in stage.loads}
            foldable[stage.tensor] = replace(stage, ops=tuple(o for o in stage.ops if o not in own))
        else:
            computed.add(stage.tensor)
            makers[stage.result] = stage.ops[0]
        may_alias = stage.tensor in needed and stage.tensor not in pinned
        if may_alias and (source := _reshaped_tensor(stage)) and source not in pinned:
            aliases[stage.tensor] = source
        else:
            folded.append(stage)
    return live_stages(folded, {*needed, *aliases.values()}), aliases


def _is_view(stage: Stage, computed: Collection[Tensor]) -> bool:
    body = stage.body
    if stage.tensor.padded_runs:
        return False
    if not isinstance(body, Load):
        return isinstance(body, Const)
    # A slice of something computed stays a stage: it may be the cheapest thing to store.
    selects = body.tensor in computed and not at_most(body.tensor.size, stage.tensor.size)
    is_simple = body.nesting <= DEEPEST_INDEX // 2 and not find(Lookup, [body])
    return body.mask is TRUE and not selects and is_simple


def _scrambled_operands(
    stage: Stage, foldable: Mapping[Tensor, Stage], computed: Collection[Tensor]
) -> set[Tensor]:
    """Operands of a product that rearrange something computed, as merging attention's heads does.

    The producer can store them in order for nothing, and TMA can then load them. So it can the
    weights of a convolution, whose channels need an axis of their own to be moved last.
    """
    if (total := stage.reduction) is None:
        return set()
    k = total.axis
    is_windowed = any(slides(x, k) for use in stage.loads for x in use.indices)

    def is_scrambled(use: Load, source: Load) -> bool:
        if stride(source.offset, k) is None:
            return factors(total) is not None
        return is_windowed and len(source.indices) < len(use.indices) and is_large_product(stage)

    return {
        use.tensor
        for use in stage.loads
        if use.tensor in foldable
        and isinstance(source := foldable[use.tensor].at(use), Load)
        and source.tensor in computed
        and source.tensor.size is use.tensor.size
        and is_scrambled(use, source)
    }


def _reshaped_tensor(stage: Stage) -> Tensor | None:
    body = stage.body
    if not isinstance(body, Load) or body.mask is not TRUE or stage.tensor.size is ZERO:
        return None
    is_same_buffer = body.offset is stage.offset and body.tensor.size is stage.tensor.size
    return body.tensor if is_same_buffer else None


def live_stages(stages: list[Stage], wanted: set[Tensor]) -> list[Stage]:
    for stage in reversed(stages):
        if stage.result in wanted:
            wanted.update(stage.operands)
    return [stage for stage in stages if stage.result in wanted]
