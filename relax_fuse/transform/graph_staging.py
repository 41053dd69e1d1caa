"""Makes a function that updates its parameters fit in one CUDA graph.

Its state and its large inputs are captured where they lie. One launch copies the small inputs to
buffers that stay put, and another copies the results out.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax, tirx
from tvm.ir.transform import Pass

from relax_fuse.bridge.walks import calls_in, collect, op_name, substitute
from relax_fuse.bridge.writes import Writes
from relax_fuse.schedules.dlight.serial import bind_independent_loops

#: The positions of the inputs that a graph holds by their address, as it does weights.
KEYED_ATTRIBUTE = "relax_fuse.keyed_inputs"
#: TVM's: the symbolic sizes for each of whose values a graph may be captured.
_CAPTURED_SIZES = "relax.rewrite_cuda_graph.capture_symbolic_vars"
_MOST_COPIED_BYTES = 1 << 20


def StageForGraphs(rewrite_calls: Pass) -> Pass:
    """Runs `rewrite_calls`, which gives each result its allocation, and then adds the copies."""

    def transform(mod: tvm.IRModule, _: Any) -> tvm.IRModule:
        writes, states = Writes(_all_private(mod)), {}
        for var, func in mod.functions_items():
            if _is_public_and_updates(func) and not has_effects(func):
                states[var] = [
                    at for at, x in enumerate(func.params) if _is_data(x) and x in writes
                ]
        mod = rewrite_calls(mod)
        if not any(states.values()):
            return mod
        # State must be returned by its own name. As a graph's result it would never be freed.
        builder = relax.BlockBuilder(mod := relax.transform.CanonicalizeBindings()(mod))
        for var in (var for var, state in states.items() if state):
            builder.update_func(var, _Staging(mod[var], builder).function(states[var]))
        return builder.get()

    return tvm.transform.module_pass(transform, opt_level=0, name="relax_fuse.StageForGraphs")


def bindings_of(func: relax.Function) -> list[relax.Binding]:
    return [binding for block in func.body.blocks for binding in block.bindings]


def with_bindings(func: Any, bindings: Sequence[relax.Binding], result: Any) -> relax.Function:
    body = relax.SeqExpr([relax.BindingBlock(bindings)], result)
    return relax.Function(func.params, body, func.ret_ty, func.is_pure, func.attrs, func.span)


def fits_a_graph(var: Any, func: relax.Function) -> bool:
    """Whether a buffer of its shape can be one of a graph of `func`."""
    if not isinstance(var.ty, relax.TensorType) or not isinstance(var.ty.shape, relax.ShapeExpr):
        return False
    return _symbols(var.ty) <= {*map(str, func.attrs.get(_CAPTURED_SIZES, ()))}


def has_effects(func: relax.Function) -> bool:
    """Whether it prints, asserts or makes another call that a replay would leave out.

    It must still have its `call_dps_packed`s. TVM captures no call of a builtin.
    """
    return any(
        relax.analysis.contains_impure_call(call)
        and not str(getattr(call.op, "global_symbol", "")).startswith("vm.builtin.")
        for call in calls_in(func)
    )


def _all_private(mod: tvm.IRModule) -> tvm.IRModule:
    """Else an input that is only returned would count as written, as the caller may write to it."""
    functions = {var: func.without_attr("global_symbol") for var, func in mod.functions_items()}
    return tvm.IRModule(functions, mod.attrs, mod.global_infos)


def _is_public_and_updates(func: Any) -> bool:
    calls = calls_in(func) if isinstance(func, relax.Function) else []
    updates = any(getattr(call.op, "name", "") == "relax.call_tir_inplace" for call in calls)
    return updates and "global_symbol" in func.attrs


def _is_data(var: Any) -> bool:
    """Whether all that it holds has an address."""
    types = [var.ty]
    for ty in types:
        types += ty.fields if isinstance(ty, relax.TupleType) else []
    return all(isinstance(ty, relax.TupleType | relax.TensorType) for ty in types)


class _Staging:
    def __init__(self, func: relax.Function, builder: relax.BlockBuilder) -> None:
        self._func, self._builder = func, builder
        self._values = {binding.var: binding.value for binding in bindings_of(func)}
        self._bindings: list[relax.Binding] = []

    def function(self, state: Sequence[int]) -> relax.Function:
        func = self._func
        inputs = func.params[: int(func.attrs.get("num_input", len(func.params)))]
        small = [x for at, x in enumerate(inputs) if at not in state and self._is_small(x)]
        keyed = [
            at
            for at, x in enumerate(inputs)
            if at in state or (x not in set(small) and _is_data(x) and not _symbols(x.ty))
        ]
        staged = self._copied(small, "copy_inputs")
        self._bindings.extend(substitute(bindings_of(func), staged))
        result = self._spelled_out(func.body.body)
        made = [x for x in dict.fromkeys(_leaves(result)) if self._is_made_here(x)]
        if not made:
            # Any call ends a graph. TVM would else take the result's name into it, and lose that.
            no_op, first = relax.ExternFunc("vm.builtin.copy"), func.params[state[0]]
            self._bind("_", relax.Call(no_op, [first], ty_args=[relax.AnyType()]))
        result = self._bind("results", substitute(result, self._copied(made, "copy_results")))
        staged_func = with_bindings(func, self._bindings, result).with_attr(KEYED_ATTRIBUTE, keyed)
        return relax.analysis.remove_all_unused(self._builder.normalize(staged_func))

    def _is_small(self, var: Any) -> bool:
        if not fits_a_graph(var, self._func):
            return False
        count = math.prod(getattr(extent, "value", 1) for extent in var.ty.shape.values)
        return bool(count * tvm.DataType(str(var.ty.dtype)).itemsize <= _MOST_COPIED_BYTES)

    def _is_made_here(self, var: Any) -> bool:
        source: Any = self._values.get(var)
        while op_name(source) == "reshape":
            source = self._values.get(source.args[0])
        return op_name(source) == "builtin.alloc_tensor" and fits_a_graph(var, self._func)

    def _spelled_out(self, expr: Any) -> Any:
        if isinstance(value := self._values.get(expr, expr), relax.Tuple):
            return relax.Tuple([self._spelled_out(field) for field in value.fields])
        return expr

    def _copied(self, tensors: Sequence[Any], name: str) -> dict[Any, relax.Var]:
        copies = {
            x: self._bind(x.name, relax.op.builtin.alloc_tensor(x.ty.shape, str(x.ty.dtype), 0))
            for x in tensors
        }
        if copies:
            kernel = self._builder.add_func(_copying([x.ty for x in tensors]), name)
            self._bind("_", kernel(*copies, *copies.values()))
        return copies

    def _bind(self, name: str, expr: Any) -> relax.Var:
        expr = self._builder.normalize(expr)
        self._bindings.append(relax.VarBinding(var := relax.Var(name, expr.ty), expr))
        return var


def _symbols(ty: Any) -> set[str]:
    return {str(var.name) for var in relax.analysis.tir_vars_in_type(ty)}


def _leaves(expr: Any) -> list[Any]:
    is_tuple = isinstance(expr, relax.Tuple)
    return [leaf for field in expr.fields for leaf in _leaves(field)] if is_tuple else [expr]


def _copying(types: Sequence[relax.TensorType]) -> tirx.PrimFunc:
    """One launch from tensors of these types to as many others."""
    at, one = tirx.Var("element", "int64"), tirx.const(1, "int64")
    sources, copies, stores, sizes = [], [], [], []
    for ty in types:
        shape = [tirx.Var("n", "int64") if collect(tirx.Var, n) else n for n in ty.shape.values]
        source, copy = (tirx.decl_buffer(shape, ty.dtype, x, layout=None) for x in ("x", "copy"))
        indices: list[Any] = []
        size = one
        for extent in reversed(shape):
            indices.insert(0, at // tirx.max(size, one) % tirx.max(extent, one))
            size *= extent
        store = tirx.BufferStore(copy, tirx.BufferLoad(source, indices), indices)
        sources.append(source)
        copies.append(copy)
        stores.append(tirx.IfThenElse(at < size, store, None))
        sizes.append(size)
    body = tirx.SeqStmt(stores) if len(stores) > 1 else stores[0]
    blocks = tirx.IterVar(None, tirx.Var("b", "int64"), tirx.IterVar.ThreadIndex, "blockIdx.x")
    count = functools.reduce(tirx.max, sizes, one)
    loop = tirx.For(at, one - 1, count, tirx.ForKind.THREAD_BINDING, body, blocks)
    bound = bind_independent_loops(
        tirx.PrimFunc([*sources, *copies], loop).with_attr("s_tir", True)
    )
    assert bound is not None
    return bound.with_attr("tirx.is_scheduled", True)
