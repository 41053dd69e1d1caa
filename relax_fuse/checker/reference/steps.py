"""One op of a run, and how its result is rounded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
from tvm import tirx

from relax_fuse.errors import UsageError

from .bounds import Array, Bounded, is_float
from .registry import Kind
from .trees import leaves, map_leaves


@dataclass(frozen=True, eq=False)
class Deferred(Bounded):
    """Stands for a tensor that is too large to hold as bounds. Only its shape and dtype are true.

    An input or a constant has its elements in `stored`.
    """

    stored: Array | None = None

    @staticmethod
    def of(shape: tuple[int, ...], dtype: str, stored: Array | None = None) -> "Deferred":
        zeros = np.broadcast_to(Bounded.exactly(0, dtype).value, shape)
        return Deferred(zeros, zeros, zeros, dtype, stored=stored)


@dataclass(frozen=True, eq=False)
class Step:
    """One op as it was evaluated."""

    op: str  # without "relax."; for a call_tir, the PrimFunc's name
    variable: str
    function: str  # the Relax function in which it stands
    attrs: Any
    kind: Kind
    operands: tuple[Any, ...]
    result: Any
    compute: Callable[[tuple[Any, ...]], Any]
    prim_func: tirx.PrimFunc | None = None
    #: A step inside an op. No variable holds its result, and `compute` has allowed for rounding.
    is_inner: bool = False

    @cached_property
    def tensors(self) -> list[Bounded]:
        """Those among the operands, in order."""
        return leaves(self.operands)

    @cached_property
    def is_deferred(self) -> bool:
        return any(isinstance(x, Deferred) for x in (*self.tensors, *leaves(self.result)))

    def rounded(self, unrounded: Any, contraction: bool) -> Any:
        """`contraction` lets a product stay unrounded, as in a fused multiply-add."""
        if self.kind is Kind.MOVE or self.is_inner:
            return unrounded
        result = map_leaves(Bounded.rounded, unrounded)
        if contraction and self.op in ("multiply", "square") and is_float(result.dtype):
            result = result.including(unrounded.lo).including(unrounded.hi)
        return result

    def refusal(self, error: Exception) -> UsageError:
        shapes = ", ".join(str(x.shape) for x in self.tensors)
        return UsageError(f"cannot evaluate {self.variable} = {self.op} of {shapes}: {error}")


#: Takes a step that has no result yet, and that result's shape. Gives the result.
Perform = Callable[[Step, tuple[int, ...]], Bounded]


def inner_step(
    perform: Perform,
    op: str,
    kind: Kind,
    function: Callable[..., Bounded],
    operands: tuple[Bounded, ...],
    shape: Sequence[int],
    **attrs: Any,
) -> Bounded:
    """`function` of `operands`. `op` and `attrs` are those of an op that reads them alike."""
    step = Step(
        op, "", "", SimpleNamespace(**attrs), kind, operands, None, lambda xs: function(*xs)
    )
    return perform(replace(step, is_inner=True), tuple(shape))
