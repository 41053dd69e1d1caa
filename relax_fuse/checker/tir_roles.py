"""Finds the operands of a `call_tir` for which TIR does not define every value."""

from typing import Any, Literal

import tvm
from tvm import tirx

from relax_fuse.bridge.data_dependence import DataDependence
from relax_fuse.bridge.walks import collect

from .reference.bounds import Bounded
from .reference.steps import Step

_USERS = {
    "shift": (tirx.LShift, tirx.RShift),
    "divisor": (tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod),
}


def tir_operands(step: Step, role: Literal["destination", "divisor", "shift"]) -> list[Bounded]:
    """The integer tensors that say where a scatter overwrites, that divide, or that shift."""
    assert step.prim_func is not None
    body = step.prim_func.body
    if role == "destination":
        from_data = DataDependence(body)
        buffers = from_data.buffers_behind([store.indices for store in from_data.overwrites(body)])
    else:
        buffers = {_loaded(node.b) for kind in _USERS[role] for node in collect(kind, body)}
    given = zip(step.prim_func.params, step.operands, strict=False)
    return [x for param, x in given if param in buffers and "int" in x.dtype]


def _loaded(expr: Any) -> Any:
    """The buffer of which `expr` is an element, if it is one."""
    if isinstance(expr, tirx.Cast):
        return _loaded(expr.value)
    return expr.source if isinstance(expr, tvm.ir.TensorLoad) else None
