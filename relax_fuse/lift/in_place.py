"""When a PrimFunc that overwrites a buffer means what it would with a new one."""

from __future__ import annotations

from collections.abc import Sequence

from relax_fuse.ir.stage import Stage
from relax_fuse.ir.value import Tensor

from .tir.expressions import NotLiftable


def require_old_values(stages: Sequence[Stage], old: Tensor, new: Tensor) -> None:
    """Stages that load `old` see it as it was. The PrimFunc's loops must have done so too."""
    at, writing = next((at, stage) for at, stage in enumerate(stages) if stage.tensor is new)
    for position, stage in enumerate(stages):
        uses = [use for use in stage.loads if use.tensor is old]
        is_same_nest = stage is writing or not set(stage.axes).isdisjoint(writing.axes)
        is_in_step = all(use.indices == writing.indices for use in uses) and not writing.reduction
        if uses and (position > at or (is_same_nest and not is_in_step)):
            raise NotLiftable(f"it reads elements of {old.name} that it may have overwritten")
