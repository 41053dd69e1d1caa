"""Finds the operands of a `call_tir` for which TIR does not define every value."""

from typing import Any, Literal

import tvm
from tvm import tirx

from relax_fuse.bridge.data_dependence import DataDependence
from relax_fuse.bridge.walks import collect, loaded_buffers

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


def tir_factors(step: Step) -> tuple[Bounded, Bounded] | None:
    """Where the function sums products of two tensors, the float operand behind each, in order."""
    assert step.prim_func is not None
    stores = collect(tirx.BufferStore, step.prim_func.body)
    given = zip(step.prim_func.params, step.operands, strict=False)
    floats = {param: x for param, x in given if isinstance(x, Bounded) and "float" in x.dtype}

    def behind(expr: Any) -> list[Any]:
        found = loaded_buffers(expr)
        while more := loaded_buffers([x.value for x in stores if x.buffer in found]) - found:
            found |= more
        return [param for param in floats if param in found]

    sums = (x.value for x in stores if x.buffer in loaded_buffers(x.value))
    for product in collect(tirx.Mul, [total for total in sums if isinstance(total, tirx.Add)]):
        sides = {*behind(product.a)}, {*behind(product.b)}
        if all(sides) and sides[0].isdisjoint(sides[1]):
            first, *_, last = behind(product)
            return floats[first], floats[last]
    return None


def _loaded(expr: Any) -> Any:
    """The buffer of which `expr` is an element, if it is one."""
    if isinstance(expr, tirx.Cast):
        return _loaded(expr.value)
    return expr.source if isinstance(expr, tvm.ir.TensorLoad) else None
