"""Has a function that has a twin ask the cache about each step, and call the twin if it can."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.ir.transform import Pass

from relax_fuse.bridge.attributes import KIND_ATTRIBUTE
from relax_fuse.bridge.entry import renamed

from . import creation, questions
from .direct_steps import AHEAD, TWIN_ATTRIBUTE

_BUILTIN = "vm.builtin."


def DispatchSteps() -> Pass:
    """Follows `CaptureGraphs`, which would take its calls on the host for kernels."""

    def transform(mod: tvm.IRModule, _: Any) -> tvm.IRModule:
        mod = mod.clone()
        twins = [var for var, func in mod.functions_items() if TWIN_ATTRIBUTE in func.attrs]
        if not twins:
            return mod
        served = (x for x in creation.own_caches(mod) if _answerers(mod, x))
        if (arguments := next(served, None)) is None:
            for var in twins:
                mod[var] = mod[var].without_attr("global_symbol")
            return relax.transform.DeadCodeElimination()(mod)
        signature = _teach(mod, arguments)
        names = {str(var.name_hint): str(mod[var].attrs[TWIN_ATTRIBUTE][0]) for var in twins}
        mod = renamed(mod, {name: f"{name}_by_layers" for name in names.values()})
        builder, heads = relax.BlockBuilder(mod), arguments[creation.HEADS].value
        for twin, name in names.items():
            direct, by_layers = map(mod.get_global_var, (twin, f"{name}_by_layers"))
            _Dispatcher(builder, direct, by_layers, heads).add(name, signature)
        return builder.get()

    return tvm.transform.module_pass(transform, opt_level=0, name="relax_fuse.DispatchSteps")


def _answerers(mod: tvm.IRModule, arguments: list[Any]) -> list[Any]:
    """The functions that a question reaches. Empty unless all are ours, as a twin's kernels are."""
    places = [creation.DECODE, creation.MERGES]
    places += [creation.SLIDING_DECODE] * any(creation.windows_of(arguments))
    given = [creation.function_at(arguments, place) for place in places]
    return given if all(var and KIND_ATTRIBUTE in mod[var].attrs for var in given) else []


def _teach(mod: tvm.IRModule, arguments: list[Any]) -> int:
    """Lets them answer. They sign with the result, lest another module's cache pass for ours."""
    windows = creation.windows_of(arguments)
    rope = mod[creation.function_at(arguments, creation.ROPE)]
    signature = tvm_ffi.structural_hash([rope, arguments[creation.ROPE_MODE], windows]) % 2**62 + 1
    decode, merge, *sliding = _answerers(mod, arguments)
    for var in (decode, *sliding):
        mod[var] = questions.answering(mod[var], signature, has_tables=var is decode)
    mod[merge] = questions.idle_when_asked(mod[merge])
    return int(signature)


class _Dispatcher:
    def __init__(self, builder: relax.BlockBuilder, twin: Any, by_layers: Any, heads: int) -> None:
        self._builder, self._twin, self._by_layers, self._heads = builder, twin, by_layers, heads
        func = builder.get()[twin]
        _, cache_at, self._layers, self._full_layer = func.attrs[TWIN_ATTRIBUTE]
        params = list(relax.utils.copy_with_new_vars(func).params)
        self._params = params[AHEAD : -1 - len(self._layers)]
        self._inputs, self._cache = int(func.attrs["num_input"]) - AHEAD, params[cache_at]
        self._rows, self._pages = params[AHEAD - 1].ty.shape[0], params[-1].ty

    def add(self, name: str, signature: int) -> None:
        builder, count = self._builder, 1 + len(self._layers)
        builder.begin_scope(self._params)
        builder._begin_binding_block()
        tokens, (_, _, shared, _, depth) = tirx.Var("tokens", "int64"), self._pages.shape.values
        positions = self._builtin("attention_kv_cache_get_query_positions", self._cache)
        self._positions = builder.match_cast(positions, relax.TensorType([tokens], "int32"))
        self._queries, self._keys = (
            builder.emit(
                relax.op.builtin.alloc_tensor(
                    relax.ShapeExpr([tokens, n, depth]), str(self._pages.dtype), 0
                )
            )
            for n in (self._heads, shared)
        )
        size = relax.prim_value(questions.record_size(count))
        self._record = self._with_machine("alloc_shape_heap", size)
        self._question = self._on_host(questions.question(count), "question", self._record)
        self._ask(self._full_layer)
        arguments = self._record, positions, self._queries, self._rows
        is_plain = self._on_host(questions.verdict(signature), "is_plain_step", *arguments)
        sides = (
            self._side(self._in_one_graph),
            self._side(lambda: self._call(self._by_layers, self._params)),
        )
        result = builder.emit(relax.If(is_plain, *sides))
        body = builder.normalize(relax.SeqExpr([builder._end_block()], result))
        builder.end_scope()
        func = relax.Function(self._params, body, relax.AnyType(), is_pure=False)
        builder.add_func(func.with_attrs({"global_symbol": name, "num_input": self._inputs}), name)

    def _in_one_graph(self) -> relax.Expr:
        for layer in self._layers:
            self._ask(layer)
        words = self._builtin("reshape", self._positions, relax.ShapeExpr([0, 1]))
        none = relax.ShapeExpr([0, *self._pages.shape.values[1:]])
        pages = [self._builtin("reshape", self._keys, none) for _ in self._layers]
        self._on_host(questions.lending(len(pages)), "lend_pages", self._record, words, *pages)
        start = self._builtin("reshape", self._record, relax.ShapeExpr([len(questions.LAYOUT)]))
        layout = self._builtin("tensor_to_shape", start)
        results = self._call(self._twin, [layout, self._positions, *self._params, words, *pages])
        own = range(len(self._twin.ty.ret.fields) - len(pages))
        fields = [self._builtin("tuple_getitem", results, relax.prim_value(at)) for at in own]
        is_tuple = isinstance(self._by_layers.ty.ret, relax.TupleType)
        return self._builder.emit(relax.Tuple(fields)) if is_tuple else fields[0]

    def _ask(self, layer: int) -> None:
        scratch = self._queries, self._keys, self._keys, self._queries
        arguments = self._cache, relax.prim_value(int(layer)), self._question, *scratch
        self._builtin("attention_kv_cache_attention_with_shared_kv", *arguments)

    def _side(self, build: Any) -> relax.SeqExpr:
        self._builder._begin_binding_block()
        result = build()
        return relax.SeqExpr([self._builder._end_block()], result)

    def _builtin(self, name: str, *arguments: Any) -> relax.Var:
        callee = relax.ExternFunc(_BUILTIN + name)
        return self._builder.emit(relax.Call(callee, arguments, ty_args=[relax.AnyType()]))

    def _on_host(self, func: tirx.PrimFunc, name: str, *arguments: Any) -> relax.Var:
        return self._builder.emit(self._builder.add_func(func, name)(*arguments))

    def _call(self, callee: Any, arguments: Sequence[Any]) -> relax.Var:
        """As a closure, which leaves the arguments' types for it to check."""
        return self._with_machine("invoke_closure", callee, *arguments)

    def _with_machine(self, name: str, *arguments: Any) -> relax.Var:
        fields, result = relax.Tuple(list(arguments)), relax.AnyType()
        return self._builder.emit(
            relax.op.call_builtin_with_ctx(_BUILTIN + name, fields, ty_args=result)
        )
