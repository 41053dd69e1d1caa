"""Walks over Relax and TIR."""

from __future__ import annotations

from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

#: How the names of users' ops begin.
USER_PREFIX = "user."


def calls_in(func: relax.Function) -> list[relax.Call]:
    exprs: list[Any] = []
    relax.analysis.post_order_visit(func, exprs.append)
    return [expr for expr in exprs if isinstance(expr, relax.Call)]


def op_name(expr: Any) -> str | None:
    """What the user would call the op of a binding; None if it is not an op."""
    if not isinstance(expr, relax.Call) or not isinstance(expr.op, tvm.ir.Op):
        return None
    if expr.op.name in ("relax.call_tir", "relax.call_tir_inplace"):
        return str(expr.args[0].name_hint)
    return str(expr.op.name).removeprefix("relax.")


def is_plumbing(binding: relax.Binding) -> bool:
    """Whether it only names, packs or unpacks values."""
    is_name = isinstance(binding.value, relax.Var | relax.Tuple | relax.TupleGetItem)
    return is_name and isinstance(binding, relax.VarBinding)


def has_user_ops(mod: tvm.IRModule) -> bool:
    functions = (func for func in mod.functions.values() if isinstance(func, relax.Function))
    return any((op_name(c) or "").startswith(USER_PREFIX) for f in functions for c in calls_in(f))


def written_buffers(stmt: Any) -> set[Any]:
    written: set[Any] = set()
    tvm_ffi.structural_walk(stmt, (tirx.BufferStore, lambda store: written.add(store.buffer)))
    return written


def loaded_buffers(root: Any) -> set[Any]:
    return {load.source for load in collect(tvm.ir.TensorLoad, root)}


def thread_kinds(stmt: Any) -> set[str]:
    """What its loops are bound to, without the axis: "blockIdx", "threadIdx" and so on."""
    bound = [x.thread_binding for x in collect(tirx.For, stmt) if x.thread_binding is not None]
    bound += [x.node for x in collect(tirx.AttrStmt, stmt) if x.attr_key == "thread_extent"]
    return {str(thread.thread_tag).partition(".")[0] for thread in bound}


def collect(kind: type, root: Any) -> list[Any]:
    found: list[Any] = []
    tvm_ffi.structural_walk(root, (kind, found.append))
    return found


def substitute(expr: Any, values: dict[Any, Any]) -> Any:
    return tvm_ffi.structural_map(expr, (tirx.Var, lambda var: values.get(var, var)))
