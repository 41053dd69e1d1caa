"""Gives TIR that is not lifted the scalar functions of our kernels.

TVM's are CUDA's fast ones: a power of a negative number is NaN, a maximum drops a NaN, and a cast
to a narrow integer wraps.
"""

from __future__ import annotations

from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.ir.transform import Pass

from relax_fuse.bridge.attributes import KIND_ATTRIBUTE
from relax_fuse.bridge.walks import calls_in, collect
from relax_fuse.emit.spelling import c_type
from relax_fuse.ir import dtypes
from relax_fuse.lower.scalar_calls import scalar_call

from ..collective_limits import relax_functions

_ROUGH_FUNCTIONS = ("pow", "sin", "cos", "tan", "tanh", "log", "log2", "log10")
_CALLS_OF_TIR = ("relax.call_tir", "relax.call_tir_inplace")


def RepairArithmetic() -> Pass:
    """For the scheduled functions that `call_tir` names. Those of a paged cache stay TVM's."""

    def transform(mod: tvm.IRModule, _: Any) -> tvm.IRModule:
        calls = (call for func in relax_functions(mod) for call in calls_in(func))
        callees = [x.args[0] for x in calls if getattr(x.op, "name", "") in _CALLS_OF_TIR]
        mod = mod.clone()
        for var in dict.fromkeys(callees):
            if isinstance(func := mod[var], tirx.PrimFunc) and KIND_ATTRIBUTE not in func.attrs:
                func = _with_combiners(func)
                mod[var] = func.with_body(_repaired(func.body))
        return mod

    return tvm.transform.module_pass(transform, opt_level=0, name="relax_fuse.RepairArithmetic")


def _with_combiners(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM knows a maximum across threads by the form of its update, so it must see that first."""
    reducing = [x.body for x in collect(s_tir.SBlock, func.body) if x.init is not None]
    updates = [store.value for store in collect(tirx.BufferStore, reducing)]
    if not any(isinstance(x, tirx.Max | tirx.Min) and str(x.ty) in dtypes.FLOATS for x in updates):
        return func
    with tvm.transform.PassContext():
        lowered = s_tir.transform.CanonicalizeLoop()(tvm.IRModule({"kernel": func}))
        return s_tir.transform.LowerCrossThreadReduction()(lowered)["kernel"]


def _repaired(body: Any) -> Any:
    """What the host works out, the extents of launches among it, is left alone."""
    launches = [x for x in collect(tirx.For, body) if x.thread_binding is not None]
    launches += [x for x in collect(tirx.AttrStmt, body) if x.attr_key == "thread_extent"]
    on_device = {*collect(tirx.BufferStore, launches), *collect(tirx.Bind, launches)}
    on_device |= {x.condition for x in collect(tirx.IfThenElse, launches)}

    def store(node: Any) -> Any:
        return _ours(node) if node in on_device else node

    def choice(node: tirx.IfThenElse) -> tirx.IfThenElse:
        condition = _ours(node.condition) if node.condition in on_device else node.condition
        return tirx.IfThenElse(condition, node.then_case, node.else_case)

    def scope(node: tirx.AttrStmt) -> tirx.AttrStmt:
        if node.attr_key != "reduce_scope":
            return node
        old = node.node
        results = [_ours(x) for x in old.result]
        combiner = type(old)(old.lhs, old.rhs, results, old.identity_element)
        return tirx.AttrStmt(combiner, node.attr_key, node.value, node.body)

    rewrites = [
        ((tirx.BufferStore, tirx.Bind), store),
        (tirx.IfThenElse, choice),
        (tirx.AttrStmt, scope),
    ]
    return tvm_ffi.structural_map(body, rewrites)


def _ours(root: Any) -> Any:
    def extreme(node: Any) -> Any:
        name, dtype = type(node).__name__.lower(), str(node.ty)
        return _applied(name, dtype, node.a, node.b) if dtype in dtypes.FLOATS else node

    def function(node: tvm.ir.Call) -> Any:
        name, dtype = getattr(node.op, "name", "").rpartition(".")[2], str(node.ty)
        is_rough = name in _ROUGH_FUNCTIONS and dtype in dtypes.FLOATS
        return _applied(name, dtype, *node.args) if is_rough else node

    def cast(node: tirx.Cast) -> Any:
        truncates = (dtype := str(node.ty)) in dtypes.INTEGERS and str(
            node.value.ty
        ) in dtypes.FLOATS
        return _applied(f"cast<{c_type(dtype)}>", dtype, node.value) if truncates else node

    rewrites = [((tirx.Max, tirx.Min), extreme), (tvm.ir.Call, function), (tirx.Cast, cast)]
    return tvm_ffi.structural_map(root, rewrites)


def _applied(function: str, dtype: str, *operands: Any) -> Any:
    """A function of cuda/scalar.cuh, of operands that have one type."""
    given, result = dtypes.widened(str(operands[0].ty)), dtypes.widened(dtype)
    name = f"{function.partition('<')[0]}_{given}_{result}"
    named = {each: x.astype(given) for each, x in zip("ab", operands, strict=False)}
    return scalar_call(name, f"{function}({', '.join(named)})", result, named).astype(dtype)
