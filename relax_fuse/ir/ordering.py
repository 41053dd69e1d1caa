"""Values that depend on the order within a whole row: running totals, ranks and draws."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .index import ZERO, Index, Var
from .value import Value


class InOrder(Value):
    """Element `position` of what a pass makes of the row that `term` has along `axis`."""

    def __init__(self, dtype: str, axis: Var, term: Value, position: Index, *rest: Value) -> None:
        super().__init__(dtype, axis, term, position, *rest)
        self.axis, self.term, self.position = axis, term, position
        # In a kernel, one variable may stand for both the term's place and the result's.
        self.free = self.free - {axis} | position.free

    @property
    def name(self) -> str:
        raise NotImplementedError


class Prefix(InOrder):
    """The terms up to `position`, combined by "add" or "mul" in any fixed order."""

    def __init__(
        self, combine: str, is_exclusive: bool, axis: Var, term: Value, position: Index
    ) -> None:
        super().__init__(term.dtype, axis, term, position)
        self.combine, self.is_exclusive = combine, is_exclusive

    @property
    def name(self) -> str:
        return "exclusive_" * self.is_exclusive + {"add": "cumsum", "mul": "cumprod"}[self.combine]

    def rebuild(self, children: Sequence[Any]) -> Value:
        return Prefix.intern(self.combine, self.is_exclusive, *children)


class Ranked(InOrder):
    """The term that a stable sort puts at `position`, or the place that it came from.

    NaN is the largest number, and the zeros are equal. Past the row's end, its last is repeated.
    """

    def __init__(
        self, is_place: bool, is_descending: bool, axis: Var, term: Value, position: Index
    ) -> None:
        super().__init__("int32" if is_place else term.dtype, axis, term, position)
        self.is_place, self.is_descending = is_place, is_descending

    @property
    def name(self) -> str:
        return "arg" * self.is_place + "sort" + "_descending" * self.is_descending

    def rebuild(self, children: Sequence[Any]) -> Value:
        return Ranked.intern(self.is_place, self.is_descending, *children)


class Drawn(InOrder):
    """The first place at which the sum of the positive terms passes `level`.

    If it never does, the last place with a positive term, and failing that the last of all.
    """

    def __init__(self, axis: Var, term: Value, level: Value) -> None:
        super().__init__("int32", axis, term, ZERO, level)
        self.level = level

    @property
    def name(self) -> str:
        return "draw"

    def rebuild(self, children: Sequence[Any]) -> Value:
        axis, term, _, level = children
        return Drawn.intern(axis, term, level)
