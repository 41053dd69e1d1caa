"""Reductions, norms and softmax."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from relax_fuse.ir.axes import size
from relax_fuse.ir.index import ONE, Role, Var
from relax_fuse.ir.stage import Stage
from relax_fuse.ir.value import Reduce, Tensor

from .kernel import Alignment, Draft, Kernel

#: A reduction up to this long is unrolled within one thread, in a kernel of any kind.
SHORT_REDUCTION = 9


def is_short(reduction: Reduce) -> bool:
    length = reduction.axis.extent.constant
    return length is not None and length <= SHORT_REDUCTION


class RowKernel(Kernel):
    """Its one axis is the row. Reductions and stores may also run over column axes."""

    name = "row"
    may_update = True

    @classmethod
    def obstacle(cls, draft: Draft, stage: Stage, instances: Sequence[Reduce]) -> str | None:
        return _against_reducing(instances, draft.axes, draft.axes)

    @classmethod
    def obstacle_to_becoming(cls, axes: list[Var], instances: Sequence[Reduce]) -> str | None:
        """For pointwise work over `axes`, which would get a row for each of the first instance."""
        first = instances[0]
        if not cls.can_lay_out(axes, first.free, first):
            return "its rows do not run along the reader's"
        return _against_reducing(instances, first.free, axes)

    @staticmethod
    def can_lay_out(axes: list[Var], rows: Collection[Var], reduction: Reduce) -> bool:
        columns = [axis for axis in axes if axis not in rows]
        is_reshaped = size(columns) not in (ONE, reduction.axis.extent)
        return not is_reshaped or columns == axes[len(axes) - len(columns) :]

    @classmethod
    def role_for(cls, draft: Draft, reduction: Reduce) -> Role | None:
        return Role.COLUMN if reduction.free <= set(draft.axes) else None

    @classmethod
    def alignment(cls, host: Draft, guest: Draft, tensor: Tensor) -> Alignment | None:
        if guest.kind is not cls:
            return super().alignment(host, guest, tensor)
        shared = (use for use in guest.uses[tensor] if use in host.uses[tensor])
        return (
            {} if host.axes == guest.axes and any(host.axes[0] in x.free for x in shared) else None
        )

    @property
    def kind(self) -> str:
        return self.name if self.reductions else "pointwise"


def _against_reducing(
    instances: Sequence[Reduce], rows: Collection[Var], axes: Collection[Var]
) -> str | None:
    for instance in instances:
        if not instance.free.issubset(rows) and not is_short(instance):
            return "the reader's kernel reduces along other rows"
        if any(axis not in axes and axis.role is not Role.COLUMN for axis in instance.free):
            return "it lies within another reduction"
    return None
