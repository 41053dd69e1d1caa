"""Slices that TVM cannot lower: one that ends before it begins, which it gives a negative extent,
one that counts its axes from the end, and one whose end of -2^63 overflows a symbolic extent."""

from __future__ import annotations

from typing import Any

import tvm
from tvm import relax, tirx
from tvm.ir.transform import Pass

from .retyping import retyping_pass

#: Further back than any axis is long.
_BEFORE_ALL = -(1 << 40)


def RepairSlices() -> Pass:
    return retyping_pass("RepairSlices", _is_faulty, _repair)


def _is_negative(extent: Any) -> bool:
    return isinstance(extent, tirx.IntImm) and extent.value < 0


def _extents(call: relax.Call) -> list[Any]:
    return list(call.ty.shape.values) if isinstance(call.ty.shape, relax.ShapeExpr) else []


def _is_faulty(expr: relax.Call) -> bool:
    if expr.op != tvm.ir.Op.get("relax.strided_slice"):
        return False
    axes = expr.args[1].fields if isinstance(expr.args[1], relax.Tuple) else []
    ends = expr.args[3].fields if isinstance(expr.args[3], relax.Tuple) else []
    return any(map(_is_negative, [*_extents(expr), *axes])) or any(map(_overflows, ends))


def _overflows(end: Any) -> bool:
    return isinstance(end, tirx.IntImm) and end.value < _BEFORE_ALL


def _repair(call: relax.Call, builder: relax.BlockBuilder) -> relax.Expr:
    if any(map(_is_negative, _extents(call))):
        return relax.op.zeros([0 if _is_negative(n) else n for n in _extents(call)], call.ty.dtype)
    x, axes, *bounds = call.args
    axes = relax.Tuple([relax.prim_value(int(axis) % x.ty.ndim) for axis in axes.fields])
    if isinstance(bounds[1], relax.Tuple) and isinstance(x.ty.shape, relax.ShapeExpr):
        ends = zip(axes.fields, bounds[1].fields, strict=True)
        bounds[1] = relax.Tuple(
            [-1 - x.ty.shape[int(axis)] if _overflows(end) else end for axis, end in ends]
        )
    return relax.Call(call.op, [x, axes, *bounds], call.attrs)
