"""A stage defines one tensor. A lifted program is a list of stages, producers first."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from .index import ONE, ZERO, Index, Var, ravel
from .node import N, Node, Rewriter, find, substitute
from .ordering import InOrder
from .running import Running
from .value import TRUE, Load, Reduce, Tensor, Value, cast, const, keeping_lookups, masked


@dataclass(frozen=True, order=True)
class SourceOp:
    """One of the user's ops: its place in the function, its name and the variable that it binds."""

    position: int
    name: str
    result: str


class Scatter(Value):
    """A whole stage: `initial` everywhere, then `update` combined in at the flat `offset`, for
    each point of `axes`. A tensor that overwrites another starts from that, not from `initial`."""

    def __init__(
        self, combine: str, axes: tuple[Var, ...], initial: Value, offset: Index, update: Value
    ) -> None:
        super().__init__(initial.dtype, initial, offset, update)
        self.combine, self.axes = combine, axes
        self.initial, self.offset, self.update = initial, offset, update

    def rebuild(self, children: Sequence[Any]) -> Value:
        return Scatter.intern(self.combine, self.axes, *children)


class Write(Value):
    """A whole stage: each of its elements, `value`, goes to the flat `offset` of `target`.

    The stage's own tensor is never stored. No two elements go to one place.
    """

    def __init__(self, target: Tensor, offset: Index, value: Value) -> None:
        super().__init__(value.dtype, offset, value)
        assert target.overwrites is not None
        self.target, self.base = target, target.overwrites
        self.offset, self.value = offset, value

    def rebuild(self, children: Sequence[Any]) -> Value:
        return Write.intern(self.target, *children)


@dataclass(frozen=True)
class Update:
    """`base`, but with `value` at `place` for each point of `indices` at which `mask` holds.

    Of the points that name one place, the last wins. With `combine`, all of them are combined into
    the old element, in the type of `value`.
    """

    base: Tensor
    indices: tuple[Index, ...]
    place: tuple[Index, ...]
    value: Value
    mask: Value = TRUE
    combine: str | None = None
    #: False if its maker vouches that no two points name one place.
    may_collide: bool = True

    @property
    def axes(self) -> list[Var]:
        return [index for index in self.indices if isinstance(index, Var)]

    def rewritten(self, rewrite: Rewriter) -> Update:
        place = tuple(map(rewrite, self.place))
        return replace(self, place=place, value=rewrite(self.value), mask=rewrite(self.mask))


@dataclass(frozen=True, eq=False)
class Stage:
    """tensor[indices] = body. An index is a loop variable, or zero on an axis of extent 1.

    `ops` begins with the op that the stage belongs to; views folded into it follow.
    """

    tensor: Tensor
    indices: tuple[Index, ...]
    body: Value
    ops: tuple[SourceOp, ...]
    #: The same tensor, said in a way that could be written in place.
    update: Update | None = None

    @property
    def result(self) -> Tensor:
        """What later stages load."""
        return self.body.target if isinstance(self.body, Write) else self.tensor

    @property
    def base(self) -> Tensor | None:
        """What it overwrites."""
        return self.result.overwrites

    @property
    def operands(self) -> list[Tensor]:
        """What must be there first."""
        return [*(use.tensor for use in self.loads), *filter(None, [self.base])]

    @property
    def axes(self) -> list[Var]:
        return [index for index in self.indices if isinstance(index, Var)]

    @cached_property
    def offset(self) -> Index:
        return ravel(self.indices, self.tensor.shape)

    @cached_property
    def loads(self) -> list[Load]:
        return find(Load, [self.body])

    @cached_property
    def reduction(self) -> Reduce | None:
        return next(iter(find(Reduce, [self.body])), None)

    @cached_property
    def running(self) -> Running | None:
        """The states of a pass over keys, if it holds any."""
        return Running.among([self.body]) if self.reduction else None

    @cached_property
    def ordered(self) -> InOrder | None:
        """Its scan, sort or draw, if it is one."""
        return next(iter(find(InOrder, [self.body])), None)

    def at(self, use: Load) -> Value:
        """What `use`, a load of this stage's tensor, reads. This substitution is all of fusion."""
        pairs = zip(self.indices, use.indices, strict=True)
        indices = {axis: index for axis, index in pairs if axis is not ZERO}
        read = substitute(masked(self.body, use.mask), {use.mask: use.mask, **indices})
        return keeping_lookups(read, use.indices)


def loop_indices(shape: Sequence[Index]) -> tuple[Index, ...]:
    return tuple(ZERO if extent is ONE else Var("i", extent) for extent in shape)


def define(tensor: Tensor, body: Callable[[tuple[Index, ...]], Value], source: SourceOp) -> Stage:
    indices = loop_indices(tensor.shape)
    value = const(0, tensor.dtype) if tensor.size is ZERO else cast(body(indices), tensor.dtype)
    return Stage(tensor, indices, value, (source,))


def inline(value: N, producers: Mapping[Tensor, Stage]) -> N:
    """`value` with each load of one of `producers` replaced by what it would read."""

    def visit(node: Node) -> Node:
        if isinstance(node, Load) and node.tensor in producers:
            return producers[node.tensor].at(node)
        return node

    return Rewriter(visit=visit)(value)
