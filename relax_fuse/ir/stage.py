"""A stage defines one tensor. A lifted program is a list of stages, producers first."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .index import ONE, ZERO, Index, Var, ravel
from .node import Node, Rewriter, find, substitute
from .running import Running
from .value import Load, Reduce, Tensor, Value, cast, const, keeping_lookups, masked


@dataclass(frozen=True, order=True)
class SourceOp:
    """One of the user's ops: its place in the function, its name and the variable that it binds."""

    position: int
    name: str
    result: str


class Scatter(Value):
    """A whole stage: `initial` everywhere, then `update` combined in at the flat `offset`, for
    each point of `axes`."""

    def __init__(
        self, combine: str, axes: tuple[Var, ...], initial: Value, offset: Index, update: Value
    ) -> None:
        super().__init__(initial.dtype, initial, offset, update)
        self.combine, self.axes = combine, axes
        self.initial, self.offset, self.update = initial, offset, update

    def rebuild(self, children: Sequence[Any]) -> Value:
        return Scatter.intern(self.combine, self.axes, *children)


@dataclass(frozen=True, eq=False)
class Stage:
    """tensor[indices] = body. An index is a loop variable, or zero on an axis of extent 1.

    `ops` begins with the op that the stage belongs to; views folded into it follow.
    """

    tensor: Tensor
    indices: tuple[Index, ...]
    body: Value
    ops: tuple[SourceOp, ...]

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


def inline(value: Value, producers: Mapping[Tensor, Stage]) -> Value:
    """`value` with each load of one of `producers` replaced by what it would read."""

    def visit(node: Node) -> Node:
        if isinstance(node, Load) and node.tensor in producers:
            return producers[node.tensor].at(node)
        return node

    return Rewriter(visit=visit)(value)
