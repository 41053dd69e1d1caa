"""What a definition is given, and how it answers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tvm import tirx

from relax_fuse.errors import UsageError
from relax_fuse.ir.index import (
    ZERO,
    Index,
)
from relax_fuse.ir.stage import SourceOp, Stage, Update, define
from relax_fuse.ir.value import (
    Tensor,
    Value,
    const,
    index_value,
    load,
)

from ..tir.expressions import Symbols

Indices = tuple[Index, ...]


@dataclass
class Definition:
    """One call being defined. `args` are tensors, tuples of them, or TVM's own scalars."""

    args: Sequence[Any]
    attrs: Any
    results: Sequence[Tensor]
    source: SourceOp
    symbols: Symbols
    stages: list[Stage] = field(default_factory=list)

    @property
    def result(self) -> Tensor:
        return self.results[0]

    def returns(self, *bodies: Callable[[Indices], Value]) -> None:
        for result, body in zip(self.results, bodies, strict=True):
            self.stages.append(define(result, body, self.source))

    def returned_as(self, update: Update) -> None:
        """Says that the result, already defined, is an operand with only some elements changed."""
        self.stages[-1] = replace(self.stages[-1], update=update)

    def refusal(self, cause: str) -> UsageError:
        return UsageError(f"{self.source.result} = {self.source.name} {cause}")

    def temporary(self, shape: Indices, dtype: str, body: Callable[[Indices], Value]) -> Tensor:
        tensor = Tensor(f"{self.result.name}_step", shape, dtype)
        self.stages.append(define(tensor, body, self.source))
        return tensor

    def scalar(self, expr: Any) -> Value:
        if isinstance(expr, tirx.FloatImm):
            return const(expr.value, "float64")
        number = self.symbols.scalar(expr)
        return index_value(number) if isinstance(number, Index) else number


def broadcast_load(tensor: Tensor, at: Indices) -> Value:
    trailing = at[len(at) - len(tensor.shape) :]
    pairs = zip(trailing, tensor.shape, strict=True)
    return load(tensor, [ZERO if extent.constant == 1 else index for index, extent in pairs])
