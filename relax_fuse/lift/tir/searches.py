"""A search: a loop that stores to one element wherever a condition holds.

The last such store is the one that stays, so a maximum finds its place, and a gather its value.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from relax_fuse.ir.axes import size, spread
from relax_fuse.ir.index import Index, Var
from relax_fuse.ir.node import substitute
from relax_fuse.ir.stage import SourceOp, Stage
from relax_fuse.ir.value import (
    FALSE,
    TRUE,
    Tensor,
    Value,
    branch,
    cast,
    const,
    index_value,
    load,
    lookup,
    op,
    reduce,
)

from .expressions import Expressions


def guarded_stores(stmt: Any) -> list[Any]:
    """The statements at the ends of a tree of `if`s."""
    if not isinstance(stmt, tirx.IfThenElse):
        return [] if stmt is None else [stmt]
    return [*guarded_stores(stmt.then_case), *guarded_stores(stmt.else_case)]


@dataclass(frozen=True)
class Search:
    """At each point of the loops, whether the element is stored to, and with what."""

    stores: Value
    value: Value

    @classmethod
    def of(cls, stmt: Any, scope: Expressions, dtype: str) -> Search:
        if stmt is None:
            return cls(FALSE, const(0, dtype))
        if not isinstance(stmt, tirx.IfThenElse):
            return cls(TRUE, cast(scope.value(stmt.value), dtype))
        condition = cast(scope.value(stmt.condition), "bool")
        then, otherwise = (cls.of(x, scope, dtype) for x in (stmt.then_case, stmt.else_case))
        return cls(
            branch(condition, then.stores, otherwise.stores),
            branch(condition, then.value, otherwise.value),
        )

    def last(
        self, result: Tensor, indices: tuple[Index, ...], over: Sequence[Var], source: SourceOp
    ) -> tuple[Stage, Value]:
        """The stage that finds the last store along `over`, and what that stores: else zero."""
        k = Var("k", size(over))
        dtype = "int32" if k.extent.hi < 2**31 else "int64"
        place, nowhere = Tensor(f"{result.name}_place", result.shape, dtype), const(-1, dtype)
        stores = substitute(self.stores, spread(k, over))
        latest = reduce("max", k, op("select", stores, cast(index_value(k), dtype), nowhere))
        found = load(place, indices)
        value = substitute(self.value, spread(lookup(found, k.extent, FALSE), over))
        value = branch(op("lt", nowhere, found), value, const(0, value.dtype))
        return Stage(place, indices, latest, (source,)), value
