"""Elementwise work, gathers and layout changes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from relax_fuse.ir.index import Axis, Index, Role
from relax_fuse.ir.stage import Stage
from relax_fuse.ir.value import Reduce, Tensor, Value, factors

from .gemm import GemmKernel
from .kernel import Alignment, Draft, Kernel, Store
from .row import RowKernel


class PointwiseKernel(Kernel):
    """It has any number of axes. Its reductions are short, and run within a thread.

    Every draft starts as one, and becomes a row kernel or a GEMM at its first long reduction.
    """

    name = "pointwise"
    joins_any = True
    may_update = True

    @classmethod
    def filling(cls, tensor: Tensor, element: Callable[[Index], Value]) -> PointwiseKernel:
        """The kernel that stores `element` of each flat offset of `tensor`."""
        axis = Axis.of(Role.ELEMENT, tensor.size)
        return cls((axis,), (Store(tensor, axis, element(axis)),), ())

    @classmethod
    def obstacle(cls, draft: Draft, stage: Stage, instances: Sequence[Reduce]) -> str | None:
        axes, first, finer = draft.split_axes(instances[0])
        refined = list(map(finer, instances))
        if factors(stage.reduction) and factors(first):
            return GemmKernel.obstacle_to_becoming(draft, stage, axes, refined)
        return RowKernel.obstacle_to_becoming(axes, refined)

    @classmethod
    def alignment(cls, host: Draft, guest: Draft, tensor: Tensor) -> Alignment | None:
        if (in_order := super().alignment(host, guest, tensor)) is not None:
            return in_order
        is_same_nest = [a.extent for a in host.axes] == [a.extent for a in guest.axes]
        if guest.kind is cls and is_same_nest:
            return dict(zip(guest.axes, host.axes, strict=True))
        return None

    @property
    def kind(self) -> str:
        return RowKernel.name if self.reductions else self.name
