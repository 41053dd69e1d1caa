"""Gives one spelling to the extents that an op needs equal.

A UNet joins `n` rows to `2 * ((n + 1) // 2)`. The trace has a guard that those are equal, while
TVM cannot prove it, and would leave the op without a shape.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from tvm import relax, tirx

from relax_fuse.bridge.walks import op_name

from ..extents import are_equal, shape_of, wide
from .attention import OVERLOADS
from .op import AtenOp, name_of
from .views import cut

#: What each axis of an operand stands for. Axes count from the end, as in broadcasting.
Meanings = Mapping[int, Hashable]

_ATTENTION: Sequence[Meanings] = (
    {-4: "batch", -3: "heads", -2: "queries", -1: "features"},
    {-4: "batch", -3: "shared heads", -2: "keys", -1: "features"},
    {-4: "batch", -3: "shared heads", -2: "keys"},
    {-4: "batch", -3: "heads", -2: "queries", -1: "keys"},
)


def in_agreement(op: AtenOp, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
    """The arguments of `op`. An extent is static if any operand has it so."""
    if op.sizes.are_static:
        return args, kwargs
    rank, name = getattr(op.node.meta.get("val"), "ndim", 0), name_of(op.node)
    alike = {axis: axis for axis in range(-rank, 0)}
    if name == "cat.default":
        del alike[(args[1] if len(args) > 1 else kwargs.get("dim", 0)) % rank - rank]
        return [_agreeing(op, args[0], [alike] * len(args[0]), least=1), *args[1:]], kwargs
    if name == "bmm.default":
        return _agreeing(op, args, [{-3: "batch"}] * 2), kwargs
    if name in OVERLOADS and "attn_mask" in kwargs:
        *operands, mask = _agreeing(op, [*args[:3], kwargs["attn_mask"]], _ATTENTION)
        return [*operands, *args[3:]], {**kwargs, "attn_mask": mask}
    if name in OVERLOADS:
        return [*_agreeing(op, args[:4], _ATTENTION), *args[4:]], kwargs
    if torch.Tag.pointwise in getattr(op.node.target, "tags", ()):
        return _agreeing(op, args, [alike] * len(args)), kwargs
    return args, kwargs


def with_shape(op: AtenOp, result: relax.Expr) -> relax.Expr:
    """`result`, made again where its converter broadcast extents that only the trace equates."""

    @functools.cache
    def mended(value: Any) -> Any:
        if isinstance(value, relax.Tuple):
            return relax.Tuple(list(map(mended, value.fields)))
        call = op.builder.lookup_binding(value) if _lacks_shape(value) else None
        if not isinstance(call, relax.Call) or not (name := op_name(call)):
            return value
        args = list(map(mended, call.args))
        if (name == "where" or hasattr(relax.op.binary, name)) and not any(map(_lacks_shape, args)):
            alike = {axis: axis for axis in range(-call.ty.ndim, 0)}
            args = _agreeing(op, args, [alike] * len(args))
        return op.emit(relax.Call(call.op, args, call.attrs, call.ty_args))

    return mended(result) if _lacks_shape(result) else result


def _lacks_shape(value: Any) -> bool:
    return isinstance(value.ty, relax.TensorType) and value.ty.shape is None


def _agreeing(
    op: AtenOp, operands: Sequence[Any], meanings: Sequence[Meanings], least: int = 2
) -> list[Any]:
    """A static extent under `least` binds nothing: a 1 is broadcast, and a 0 joins anything."""
    uses = [
        (at, x.ty.ndim + axis, meaning, extent)
        for at, x in enumerate(operands)
        if isinstance(getattr(x, "ty", None), relax.TensorType)
        for axis, meaning in meanings[at].items()
        if -axis <= x.ty.ndim
        if not isinstance(extent := shape_of(x)[axis], int) or extent >= least
    ]
    results, agreed = list(operands), dict[Hashable, Any]()
    for at, axis, meaning, extent in sorted(uses, key=lambda use: not isinstance(use[-1], int)):
        first = agreed.setdefault(meaning, extent)
        if first is not extent and not are_equal(first, extent):
            op.require(tirx.EQ(wide(first), wide(extent)))
            results[at] = op.emit(cut(results[at], axis, 0, first))
    return results
