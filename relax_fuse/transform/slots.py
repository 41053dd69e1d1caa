"""Keeps elementwise work on a grouped product's result in the routing's slots.

There it is the product's epilogue, and the next product on that routing reads it as it lies.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import relax
from tvm.relax import op

from relax_fuse.bridge.walks import op_name
from relax_fuse.ir.dtypes import FLOATS
from relax_fuse.ops import Routing, dispatch
from relax_fuse.ops.building import bind, provable

_RESHAPES = ("reshape", "squeeze", "expand_dims")
_ELEMENTWISE = (
    *("astype", "add", "subtract", "multiply", "divide", "negative", "square", "power", "abs"),
    *("maximum", "minimum", "clip", "where", "less", "less_equal", "greater", "greater_equal"),
    *("exp", "log", "sqrt", "rsqrt", "erf", "tanh", "sigmoid", "nn.softplus"),
    *("nn.relu", "nn.leakyrelu", "nn.silu", "nn.gelu", "nn.gelu_tanh"),
)


@dataclass(frozen=True)
class Slotted:
    """A tensor whose leading axes count tokens, held with a row for each slot instead."""

    rows: relax.Var
    routing: Routing

    def by_tokens(self, shape: Any) -> relax.Var:
        return bind(op.reshape(dispatch(self.rows, self.routing.slot_of), shape))

    def shaped(self, rest: Sequence[Any]) -> relax.Var:
        return bind(op.reshape(self.rows, (self.rows.ty.shape[0], *rest)))

    def part(self, split: relax.Call, index: int) -> Slotted | None:
        """That part of `split`, which is of this tensor. None if it parts tokens."""
        shape = list(split.args[0].ty.shape.values)
        leading, axis = _token_axes(shape, self.routing), int(split.attrs.axis) % len(shape)
        lengths = [part.shape[axis] for part in split.ty.fields]
        # Cuts that do not ascend give parts that overlap.
        if leading is None or axis < leading or not provable(sum(lengths) == shape[axis]):
            return None
        bounds = [sum(lengths[:index])], [sum(lengths[: index + 1])]
        rows, axes = self.shaped(shape[leading:]), [axis - leading + 1]
        return Slotted(
            bind(op.strided_slice(rows, axes, *bounds, assume_inbound=True)), self.routing
        )


def in_slots(call: relax.Call, operands: Sequence[Slotted | None]) -> Slotted | None:
    """`call`, applied to slots. None unless it treats each token alone, and makes it no larger."""
    known = [(arg, x) for arg, x in zip(call.args, operands, strict=True) if x]
    tensors = [arg for arg in (call, *call.args) if isinstance(arg.ty, relax.TensorType)]
    if not known or (name := op_name(call)) not in (*_RESHAPES, *_ELEMENTWISE, "strided_slice"):
        return None
    if not all(isinstance(x.ty.shape, relax.ShapeExpr) for x in tensors):
        return None
    (source, slotted), shape = known[0], list(call.ty.shape.values)
    routing = slotted.routing
    if (leading := _token_axes(shape, routing)) is None:
        return None
    if name in _RESHAPES:
        return Slotted(slotted.shaped(shape[leading:]), routing)
    if name == "strided_slice":
        sliced = getattr(call.args[1], "fields", ())
        axes = [int(axis) % len(shape) - leading + 1 for axis in sliced]
        if min(axes, default=0) < 1:
            return None
        rows = slotted.shaped(list(source.ty.shape.values)[leading:])
        args = [rows, relax.Tuple([relax.prim_value(axis) for axis in axes]), *call.args[2:]]
        return Slotted(bind(relax.Call(call.op, args, call.attrs)), routing)
    # Padding holds zeros, by which integers could not be divided.
    is_safe = str(call.ty.dtype) in (*FLOATS, "bool")
    is_whole = all(x.routing is routing and _has_shape(arg, shape) for arg, x in known)
    if not is_safe or not is_whole:
        return None
    args = [
        x.shaped(shape[leading:]) if x else _dispatched(arg, shape, leading, routing)
        for arg, x in zip(call.args, operands, strict=True)
    ]
    return Slotted(bind(relax.Call(call.op, args, call.attrs)), routing)


def _token_axes(shape: Sequence[Any], routing: Routing) -> int | None:
    tokens = routing.slot_of.ty.shape[0]
    counts = range(1, len(shape) + 1)
    return next((n for n in counts if provable(math.prod(shape[:n]) == tokens)), None)


def _has_shape(x: relax.Expr, shape: Sequence[Any]) -> bool:
    pairs = zip(x.ty.shape.values, shape, strict=False)
    return x.ty.ndim == len(shape) and all(provable(a == b) for a, b in pairs)


def _dispatched(x: relax.Expr, shape: Sequence[Any], leading: int, routing: Routing) -> relax.Expr:
    """An operand that is broadcast to `shape`, for slots."""
    trailing = len(shape) - leading
    if not isinstance(x.ty, relax.TensorType) or x.ty.ndim <= trailing:
        return x
    rest = list(x.ty.shape.values)[x.ty.ndim - trailing :]
    rows = op.broadcast_to(x, (*shape[:leading], *rest))
    return dispatch(op.reshape(rows, (routing.slot_of.ty.shape[0], *rest)), routing.token_of)
