"""Gives one spelling to the extents that an op needs equal.

A UNet joins `n` rows to `2 * ((n + 1) // 2)`. The trace has a guard that those are equal, while
TVM cannot prove it, and would leave the op without a shape.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from tvm import relax, tirx

from ..extents import are_equal, shape_of, wide
from .op import AtenOp, name_of
from .views import cut


def in_agreement(op: AtenOp, args: Sequence[Any]) -> Sequence[Any]:
    """The arguments of `op`. Each extent is spelled as in the first operand that has it."""
    if (name := name_of(op.node)) == "cat.default":
        rank = op.example.ndim
        joined = (args[1] if len(args) > 1 else op.node.kwargs.get("dim", 0)) % rank - rank
        return [_agreeing(op, args[0], [x for x in range(-rank, 0) if x != joined]), *args[1:]]
    if name == "bmm.default":
        return _agreeing(op, args, [-3])
    if torch.Tag.pointwise in getattr(op.node.target, "tags", ()):
        return _agreeing(op, args, range(-op.example.ndim, 0))
    return args


def _agreeing(op: AtenOp, operands: Sequence[Any], axes: Sequence[int]) -> list[Any]:
    """`axes` count from the end, as in broadcasting."""
    agreed: dict[int, Any] = {}

    def respelled(x: Any) -> Any:
        if not isinstance(getattr(x, "ty", None), relax.TensorType):
            return x
        for axis in (axis for axis in axes if -axis <= x.ty.ndim):
            extent = shape_of(x)[axis]
            # An empty vector may stand in a concatenation of any rank.
            if isinstance(extent, int) and extent <= 1:
                continue
            first = agreed.setdefault(axis, extent)
            if first is not extent and not are_equal(first, extent):
                op.require(tirx.EQ(wide(first), wide(extent)))
                x = op.emit(cut(x, x.ty.ndim + axis, 0, first))
        return x

    return list(map(respelled, operands))
