"""What all kinds of kernel have in common."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Protocol, Self, TypeVar

from relax_fuse.ir.axes import linear, size, spread
from relax_fuse.ir.conditions import Conditions, conditions_of_use
from relax_fuse.ir.index import Index, Role, Var
from relax_fuse.ir.node import Node, Rewriter, find
from relax_fuse.ir.ordering import InOrder
from relax_fuse.ir.printer import Printer
from relax_fuse.ir.stage import SourceOp, Stage
from relax_fuse.ir.value import TRUE, Conditional, Const, Load, Lookup, Reduce, Tensor, Value, load

V = TypeVar("V", bound=Value)
#: One group's axes in terms of another's.
Alignment = dict[Var, Index]


@dataclass(frozen=True)
class Store:
    tensor: Tensor
    offset: Index
    value: Value
    #: If set, the tensor is first filled with this, and values are added to it atomically.
    onto: Const | None = None

    @property
    def mask(self) -> Value:
        return self.value.mask if isinstance(self.value, Conditional) else TRUE

    @property
    def free(self) -> frozenset[Var]:
        """The axes along which it is made."""
        return self.offset.free | self.mask.free

    def rewritten(self, rewrite: Rewriter) -> Store:
        return replace(self, offset=rewrite(self.offset), value=rewrite(self.value))


def are_own_elements(loads: Sequence[Load], stored: Sequence[tuple[Tensor, Index]]) -> bool:
    """Whether each of `loads` is at one of the offsets `stored`, none of which can repeat."""
    offsets = [offset for _, offset in stored]
    # A lookup may have been folded away, as one into an axis of one element is.
    may_repeat = any(x.has_rivals for x, _ in stored) or any(x.free for x in find(Lookup, offsets))
    return all(use.offset in offsets and not may_repeat for use in loads)


class Draft(Protocol):
    """A kernel in the making, as its kind's rules see it. The planner's groups are these."""

    kind: type[Kernel]
    axes: list[Var]
    #: The loads that are not yet decided.
    uses: dict[Tensor, list[Load]]

    @property
    def reductions(self) -> list[Reduce]: ...

    @property
    def ordered(self) -> list[InOrder]: ...

    def covering_use(self, tensor: Tensor) -> Load | None: ...

    def split_axes(self, value: V) -> tuple[list[Var], V, Rewriter]: ...


@dataclass(frozen=True)
class Kernel:
    """Stores in terms of the kernel's inputs alone. Every load has a flat offset."""

    axes: tuple[Var, ...]
    stores: tuple[Store, ...]
    ops: tuple[SourceOp, ...]
    #: The rows of a GEMM whose products are used, and whether the others' results must be stored.
    live: Value = TRUE
    fills_padding: bool = True
    #: For the report. With symbolic sizes it is a formula.
    bytes_saved: int | str = 0
    #: Inputs that it may read while the kernel ahead of it still runs.
    settled: frozenset[Tensor] = frozenset()

    name: ClassVar[str]
    #: A limit on its registers and its compile time.
    most_stages: ClassVar[int] = 256
    #: Whether each point of its axes has results of its own, so that more can be stored there.
    has_own_elements: ClassVar[bool] = True
    #: Whether its work can be done at the points of another kernel's axes.
    joins_any: ClassVar[bool] = False
    #: Whether its schedules can load an element that they overwrite.
    may_update: ClassVar[bool] = False
    #: Whether it can read what peers have sent where that lands, at an address found as it runs.
    can_read_peers: ClassVar[bool] = True
    #: Whether the emitter's `block` and `thread` say who stores what, so that the guard can tell.
    shows_its_threads: ClassVar[bool] = True

    # What it may fuse. Any kind takes elementwise producers.

    @classmethod
    def obstacle(cls, draft: Draft, stage: Stage, instances: Sequence[Reduce]) -> str | None:
        """Why `draft` cannot compute these `instances` of a stage's reduction; None if it can."""
        return f"a {cls.name} takes only elementwise producers"

    @classmethod
    def points_of(cls, draft: Draft, use: Load) -> list[Var]:
        """Those of the kernel's axes along which it would compute what `use` reads."""
        return draft.axes if cls.has_own_elements else []

    @classmethod
    def role_for(cls, draft: Draft, reduction: Reduce) -> Role | None:
        """The axis that the kernel's threads share for `reduction`. None leaves it to a thread."""
        return None

    @classmethod
    def alignment(cls, host: Draft, guest: Draft, tensor: Tensor) -> Alignment | None:
        """How `guest` could run within `host`, which is of this kind, sharing reads of `tensor`."""
        if not guest.kind.joins_any:
            return None
        theirs = guest.uses[tensor]
        in_order = any(use.offset is linear(guest.axes) and use.mask is TRUE for use in theirs)
        if in_order and size(guest.axes) is tensor.size and (ours := host.covering_use(tensor)):
            return spread(ours.offset, guest.axes)
        return None

    # What it computes.

    @property
    def kind(self) -> str:
        """What the report calls it."""
        return self.name

    @property
    def roots(self) -> list[Node]:
        stored: list[Node] = [node for store in self.stores for node in (store.offset, store.value)]
        return stored if self.live is TRUE else [*stored, self.live]

    @cached_property
    def loads(self) -> list[Load]:
        return find(Load, self.roots)

    @cached_property
    def reductions(self) -> list[Reduce]:
        return find(Reduce, self.roots)

    @cached_property
    def checks(self) -> list[Lookup]:
        return [index for index in find(Lookup, self.roots) if index.op]

    @cached_property
    def conditions_of_use(self) -> dict[Node, Conditions]:
        """For each node, what holds wherever it reaches a result."""
        stored = Conditions() if self.fills_padding else Conditions([self.live])
        return conditions_of_use({**dict.fromkeys(self.roots, stored), self.live: Conditions()})

    @property
    def inputs(self) -> list[Tensor]:
        return list(dict.fromkeys([*(load.tensor for load in self.loads), *self.overwritten]))

    @property
    def overwritten(self) -> list[Tensor]:
        """The inputs whose storage its outputs take. Whatever reads them must come first."""
        return [tensor.overwrites for tensor in self.outputs if tensor.overwrites]

    def can_update(self, old: Tensor) -> bool:
        """Whether what it loads of `old` matters only to the thread that overwrites it."""
        loads = [use for use in self.loads if use.tensor is old]
        stored = [(x.tensor, x.offset) for x in self.stores if x.tensor.overwrites is old]
        # Along its columns, a row's threads share out a reduction as they do the stores.
        shared = [x for x in loads if not any(axis.role is Role.COLUMN for axis in x.free)]
        spread = [s.value for s in self.stores if any(axis.role is Role.COLUMN for axis in s.free)]
        return (
            self.may_update
            and are_own_elements(loads, stored)
            and {*shared}.isdisjoint(find(Load, [*self.reductions, *spread]))
            and {*loads}.isdisjoint(find(Load, find(Lookup, self.roots)))
        )

    @property
    def outputs(self) -> list[Tensor]:
        return list(dict.fromkeys(store.tensor for store in self.stores))

    @property
    def accesses(self) -> list[Load | Store]:
        return [*self.loads, *self.stores]

    def __str__(self) -> str:
        if not self.stores:
            outputs, inputs = (", ".join(x.name for x in xs) for xs in (self.outputs, self.inputs))
            return f"{outputs} = {self.name}({inputs})"
        printer = Printer([*self.axes, *self.roots])
        stores = [
            f"{printer.element(s.tensor, [s.offset])} {'+=' if s.onto else '='} {printer(s.value)}"
            for s in self.stores
        ]
        heading = f"{self.name} kernel, for {printer.over(self.axes) or 'one point'}:"
        return "\n  ".join([heading, *printer.lines, *stores])

    def reading(self, others: Mapping[Tensor, Tensor]) -> Self:
        """With each of these tensors read from another that holds the same."""

        def visit(node: Node) -> Node:
            if isinstance(node, Load) and node.tensor in others:
                return load(others[node.tensor], node.indices, node.mask)
            return node

        return self.rewritten(Rewriter(visit=visit))

    def rewritten(self, rewrite: Rewriter) -> Self:
        stores = (store.rewritten(rewrite) for store in self.stores)
        axes = tuple(map(rewrite, self.axes))
        return replace(self, axes=axes, stores=tuple(stores), live=rewrite(self.live))
