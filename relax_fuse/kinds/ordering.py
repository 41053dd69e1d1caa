"""Scans, sorts and draws: kernels that pass over each row in order."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from relax_fuse.ir.axes import linear, size
from relax_fuse.ir.index import Index, Role, Var
from relax_fuse.ir.node import find
from relax_fuse.ir.ordering import Drawn, InOrder, Prefix, Ranked
from relax_fuse.ir.value import Tensor, Value, before_widening

from .kernel import Alignment, Draft, Kernel


class OrderingKernel(Kernel):
    """Its one axis is the row. Terms run over a column axis, and so do the stores.

    Elementwise producers and gathers are computed as it loads.
    """

    has_own_elements = False
    can_read_peers = False

    @staticmethod
    def of(ordered: InOrder) -> type[OrderingKernel]:
        return {Prefix: ScanKernel, Ranked: SortKernel, Drawn: DrawKernel}[type(ordered)]

    @staticmethod
    def roles(axes: Sequence[Var], ordered: InOrder) -> dict[Role, list[Var]]:
        columns = [axis for axis in axes if axis in ordered.position.free]
        return {Role.ROW: [axis for axis in axes if axis not in columns], Role.COLUMN: columns}

    @cached_property
    def ordered(self) -> list[InOrder]:
        """What it finds of each row. These are all of one term."""
        return find(InOrder, self.roots)

    @property
    def length(self) -> Index:
        return self.ordered[0].axis.extent

    @property
    def count(self) -> Index:
        """How many results each row has."""
        return size(self.ordered[0].position.free)

    @property
    def term(self) -> Value:
        return self.ordered[0].term


class ScanKernel(OrderingKernel):
    """It also takes any elementwise epilogue that visits the results in their order."""

    name = "scan"

    @classmethod
    def can_lay_out(cls, axes: Sequence[Var], prefix: InOrder) -> bool:
        columns = cls.roles(axes, prefix)[Role.COLUMN]
        is_in_order = linear(columns) is prefix.position and size(columns) is prefix.axis.extent
        return is_in_order and prefix.term.free.isdisjoint(columns)


class SortKernel(OrderingKernel):
    """It stores the first `count` of each sorted row: the values, their places or both."""

    name = "sort"
    shows_its_threads = False

    @classmethod
    def alignment(cls, host: Draft, guest: Draft, tensor: Tensor) -> Alignment | None:
        if guest.kind is not cls or host.axes != guest.axes:
            return None
        ranked = [x for draft in (host, guest) for x in draft.ordered if isinstance(x, Ranked)]
        sorts = {(x.axis, x.term, x.is_descending, x.position) for x in ranked}
        return {} if len(sorts) == 1 else None

    @property
    def term(self) -> Value:
        """Widening keeps the order, and would only add digits."""
        return before_widening(super().term)

    @property
    def is_descending(self) -> bool:
        return any(isinstance(x, Ranked) and x.is_descending for x in self.ordered)

    @property
    def stores_places(self) -> bool:
        return any(isinstance(x, Ranked) and x.is_place for x in self.ordered)

    @property
    def kind(self) -> str:
        return self.name if self.count is self.length else "topk"


class DrawKernel(OrderingKernel):
    name = "draw"
    shows_its_threads = False
