"""Calls to which TVM gives the wrong shape: a range that is empty or counts down in integers, and
a meshgrid with "xy" indexing."""

from __future__ import annotations

from typing import Any

from tvm import relax, tirx
from tvm.ir.transform import Pass

from relax_fuse.bridge.walks import op_name

from .retyping import retyping_pass


def RepairTypes() -> Pass:
    return retyping_pass("RepairTypes", _is_faulty, _repair)


def _is_negative(number: Any) -> bool:
    return isinstance(number, tirx.IntImm) and number.value < 0


def _counts_down(call: relax.Call) -> bool:
    return _is_negative(call.args[2]) and all("int" in str(number.ty) for number in call.args)


def _is_faulty(call: relax.Call) -> bool:
    if op_name(call) == "meshgrid":
        return call.attrs.indexing == "xy" and len(call.ty.fields) > 1
    return op_name(call) == "arange" and (_counts_down(call) or _is_negative(call.ty.shape[0]))


def _swapped(fields: relax.Expr) -> relax.Tuple:
    first, second, *rest = (relax.TupleGetItem(fields, n) for n in range(len(fields.ty.fields)))
    return relax.Tuple([second, first, *rest])


def _repair(call: relax.Call, builder: relax.BlockBuilder) -> relax.Expr:
    if op_name(call) == "meshgrid":
        return _swapped(builder.emit(relax.op.meshgrid(_swapped(call.args[0]), "ij")))
    if not _counts_down(call):
        return relax.op.zeros([0], call.ty.dtype)
    upwards = builder.normalize(relax.op.arange(*(0 - n for n in call.args), dtype="int64"))
    if _is_faulty(upwards):
        upwards = _repair(upwards, builder)
    return relax.op.astype(relax.op.negative(upwards), call.ty.dtype)
