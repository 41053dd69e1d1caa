"""Captures kernels in CUDA graphs, with TVM's `RewriteCUDAGraph`.

That leaves out each kernel that touches the caller's tensors, but for weights, which it takes to
stay where they were. Here a graph is looked up by the addresses that it holds. So weights may
move, and state that is updated in place can be captured as they are.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.ir.transform import Pass, PassContext

from relax_fuse.bridge.host_code import BYTE_OFFSET, DATA, HostCode
from relax_fuse.bridge.walks import collect

from .graph_staging import KEYED_ATTRIBUTE, bindings_of, with_bindings

_SWITCH = "relax.backend.use_cuda_graph"
_RUN = "vm.builtin.cuda_graph.run_or_capture"


def is_asked_for() -> bool:
    return bool(PassContext.current().config.get(_SWITCH, False))


def CaptureGraphs() -> Pass:
    """Follows `StaticPlanBlockMemory`, which follows `StageForGraphs`."""

    def transform(mod: tvm.IRModule, _: Any) -> tvm.IRModule:
        functions = {var: f for var, f in mod.functions_items() if isinstance(f, relax.Function)}
        mod, orders = mod.clone(), {}
        for var, func in functions.items():
            keyed = _keyed(func)
            orders[var] = order = sorted(range(len(func.params)), key=keyed.__contains__)
            moved = _with_params(func, [func.params[at] for at in order])
            mod[var] = moved.with_attr("num_input", len(order) - len(keyed))
        with PassContext(config={_SWITCH: True}):
            builder = relax.BlockBuilder(mod := relax.transform.RewriteCUDAGraph()(mod))
        for var, old in functions.items():
            params = [mod[var].params[orders[var].index(at)] for at in range(len(old.params))]
            func = _with_results_kept(_with_params(mod[var], params, old.attrs), builder)
            builder.update_func(var, _keying(func, [params[at] for at in _keyed(old)], builder))
        return builder.get()

    return tvm.transform.module_pass(transform, opt_level=0, name="relax_fuse.CaptureGraphs")


def _keyed(func: relax.Function) -> list[int]:
    weights = range(int(func.attrs.get("num_input", len(func.params))), len(func.params))
    return [*map(int, func.attrs.get(KEYED_ATTRIBUTE, ())), *weights]


def _with_params(func: relax.Function, params: Sequence[Any], attrs: Any = None) -> relax.Function:
    attrs = func.attrs if attrs is None else attrs
    return relax.Function(params, func.body, func.ret_ty, func.is_pure, attrs, func.span)


def _is_run(call: relax.Call) -> bool:
    return bool(call.args) and getattr(call.args[0], "global_symbol", None) == _RUN


def _with_results_kept(func: relax.Function, builder: relax.BlockBuilder) -> Any:
    """The VM gives a register only to a result that is not void, and a graph always returns one."""

    def kept(binding: relax.VarBinding) -> relax.VarBinding:
        call = binding.value
        is_void = isinstance(call.ty, relax.TupleType) and not call.ty.fields
        if not (is_void and isinstance(call, relax.Call) and _is_run(call)):
            return binding
        call = builder.normalize(relax.Call(call.op, call.args, None, [relax.AnyType()]))
        return relax.VarBinding(relax.Var("_", call.ty), call)

    return tvm_ffi.structural_map(func, (relax.VarBinding, kept))


def _keying(func: relax.Function, keyed: Sequence[Any], builder: relax.BlockBuilder) -> Any:
    """`func`, with the addresses in `keyed` added to the sizes by which its graphs are found."""
    if not any(map(_is_run, collect(relax.Call, func.body))):
        return func
    opening: list[relax.Binding] = []

    def bind(name: str, expr: Any) -> relax.Var:
        expr = builder.normalize(expr)
        opening.append(relax.VarBinding(var := relax.Var(name, expr.ty), expr))
        return var

    def tensors(var: relax.Var) -> Iterator[relax.Var]:
        for at in range(len(var.ty.fields) if isinstance(var.ty, relax.TupleType) else 0):
            yield from tensors(bind("field", relax.TupleGetItem(var, at)))
        yield from [var] if isinstance(var.ty, relax.TensorType) else []

    if not (held := [tensor for param in keyed for tensor in tensors(param)]):
        return func
    digest = bind("addresses", builder.add_func(_digest(len(held)), "digest_addresses")(*held))

    def with_key(call: relax.Call) -> relax.Call:
        if not _is_run(call):
            return call
        graph, arguments, index, *sizes = call.args[1].fields
        values = [digest, *(sizes[0].values if sizes else ())]
        key = bind(
            "key", relax.Call(relax.ExternFunc("ffi.Shape"), values, None, [relax.ShapeType()])
        )
        fields = relax.Tuple([graph, arguments, index, key])
        return tvm.ir.Call(call.op, [call.args[0], fields], ty_args=call.ty_args, ret_ty=call.ty)

    func = tvm_ffi.structural_map(func, (relax.Call, with_key))
    return builder.normalize(with_bindings(func, [*opening, *bindings_of(func)], func.body.body))


def _digest(count: int) -> tirx.PrimFunc:
    """A host function from so many tensors to a 64-bit hash of where they start."""
    tensors = [tirx.Var(f"tensor{at}", "handle") for at in range(count)]
    # In a variable, TVM would spell the state out wherever it is used, which doubles at each step.
    state = (code := HostCode()).words(code.slot(), 1)
    code.store(state, 0, 0)
    for tensor in tensors:
        words = code.words(tensor)
        start = (state[0] ^ (words[DATA] + words[BYTE_OFFSET])).astype("uint64")
        product = start * tirx.const(0x2545F4914F6CDD1D, "uint64")
        code.store(state, 0, product ^ (product >> tirx.const(32, "uint64")))
    return code.function(tensors, state[0])
