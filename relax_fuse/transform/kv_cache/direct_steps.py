"""Gives each function that decodes through a cache a twin that takes the cache's pages instead.

The cache's runtime launches its kernels with new sizes and offsets at each step, so no CUDA graph
can hold them. The twin is an ordinary function that updates its parameters: its rotation and its
writes fuse, and its layers are one graph. `dispatch.py` chooses between the two at each call.
"""

from __future__ import annotations

import functools
import logging
from typing import Any

import tvm
from tvm import relax, tirx
from tvm.ir.transform import Pass
from tvm.target import Target

from relax_fuse.bridge.updates import result_types, updates_of, with_updates
from relax_fuse.ir.index import Symbol
from relax_fuse.ir.node import repeatable
from relax_fuse.ir.stage import SourceOp
from relax_fuse.ir.value import Tensor
from relax_fuse.kinds.kernel import Kernel
from relax_fuse.lift.kv_cache import direct
from relax_fuse.lift.tir.expressions import Symbols
from relax_fuse.lower.kernel_calls import call_kernel
from relax_fuse.ops.kv_cache import append
from relax_fuse.schedules.dispatch import schedule_kernel
from relax_fuse.target.options import Options, make_options

from ..graph_staging import bindings_of
from ..normalize import Normalize
from . import creation
from .eligibility import (
    ATTEND,
    POSITIONS,
    Cache,
    Ineligible,
    attentions_of,
    cache_of,
    callee_of,
    require_decoding,
)
from .questions import LAYOUT

#: On a twin: the function that it stands in for, the place of the cache among its own parameters,
#: the layers whose pages are its last ones, and a layer that has no window.
TWIN_ATTRIBUTE = "relax_fuse.twin_of"
#: How many parameters it has ahead of that function's.
AHEAD = 2
_log = logging.getLogger("relax_fuse")


def AddDirectSteps(target: Target | str, *, fuse: bool = True, **options: Any) -> Pass:
    """Comes before all other passes. The options are `get_pipeline`'s."""
    options.pop("rules", None)
    settings = make_options(target, **options)

    @repeatable()
    def transform(mod: tvm.IRModule, _: Any) -> tvm.IRModule:
        if not fuse or not creation.own_caches(mod):
            return mod
        builder = relax.BlockBuilder(mod := relax.transform.ToNonDataflow()(Normalize()(mod)))
        the_cache = functools.cache(lambda: cache_of(mod, settings.hardware))
        for var, func in mod.functions_items():
            is_public = isinstance(func, relax.Function) and "global_symbol" in func.attrs
            if not (is_public and attentions_of(func)):
                continue
            try:
                require_decoding(func, cache := the_cache())
            except Ineligible as reason:
                _log.info(
                    f"{var.name_hint} has a CUDA graph between each two attentions: {reason}."
                )
            else:
                twin = _Twin(relax.utils.copy_with_new_vars(func), cache, builder, settings)
                twin.add(str(var.name_hint))
        return builder.get()

    return tvm.transform.module_pass(transform, opt_level=0, name="relax_fuse.AddDirectSteps")


class _Twin:
    """Its parameters: the layout, the positions, the function's own, the words and the pages."""

    def __init__(
        self, func: relax.Function, cache: Cache, builder: relax.BlockBuilder, options: Options
    ) -> None:
        self._func, self._cache, self._builder, self._options = func, cache, builder, options
        calls = attentions_of(func)
        self._given, self._rows = calls[0][0], calls[0][-1].ty.shape[0]
        words, pages = (tirx.Var(f"cache_{name}", "int64") for name in ("words", "pages"))
        self._symbols = Symbols()
        self._symbols.names[words] = Symbol(words, is_extent=True, most=creation.MOST_IN_A_STEP)
        offsets = [tirx.Var(f"cache_{name}", "int64") for name in LAYOUT]
        self._layout = relax.Var("layout", relax.ShapeType(offsets))
        self._positions = relax.Var("positions", relax.TensorType([self._rows], "int32"))
        # As a column, it gets no variants for its alignment.
        self._words = relax.Var("words", relax.TensorType([words, 1], "int32"))
        self._pages = {
            layer: relax.Var(f"pages{layer}", relax.TensorType([pages, *cache.page], cache.dtype))
            for layer in sorted({int(call[1].value) for call in calls})
        }
        self._latest = dict(self._pages)
        self._exprs: dict[Tensor, relax.Expr] = {}

    def add(self, name: str) -> None:
        func, builder = self._func, self._builder
        ahead = [self._layout, self._positions]
        params = [*ahead, *func.params, self._words, *self._pages.values()]
        builder.begin_scope(params)
        builder._begin_binding_block()
        self._sequences = self._locate()
        for binding in bindings_of(func):
            if callee_of(binding.value) == ATTEND:
                binding = relax.VarBinding(
                    binding.var, self._attend(*binding.value.args[1].fields[1:])
                )
            elif callee_of(binding.value) == POSITIONS and binding.value.args[1].same_as(
                self._given
            ):
                binding = relax.MatchCast(binding.var, self._positions, binding.var.ty)
            builder.emit_normalized(binding)
        whole, own = func.body.body, len(result_types(func))
        fields = list(whole.fields) if isinstance(whole, relax.Tuple) else [whole]
        if isinstance(whole.ty, relax.TupleType) and not isinstance(whole, relax.Tuple):
            fields = [builder.emit(relax.TupleGetItem(whole, at)) for at in range(own)]
        results = builder.emit(relax.Tuple([*fields, *self._latest.values()]))
        body = builder.normalize(relax.SeqExpr([builder._end_block()], results))
        builder.end_scope()

        updates = {result: len(ahead) + at for result, at in updates_of(func).items()}
        updates |= {own + at: len(params) - len(self._pages) + at for at in range(len(self._pages))}
        twin = relax.Function(params, body, None, func.is_pure, func.attrs)
        cache_at = next(at for at, x in enumerate(params) if x.same_as(self._given))
        twin = twin.with_attrs(
            {
                "global_symbol": (own_name := f"{name}_in_one_graph"),
                "num_input": len(ahead) + int(func.attrs.get("num_input", len(func.params))),
                TWIN_ATTRIBUTE: [name, cache_at, list(self._pages), self._cache.windows.index(0)],
            }
        )
        builder.add_func(with_updates(twin, updates), own_name)

    def _locate(self) -> direct.Sequences:
        count, *offsets = self._symbols.shape(self._layout.ty.values)
        levels = [direct.Level(*offsets[:3]), direct.Level(*offsets[3:])]
        found, source = (
            direct.Sequences.of(*self._symbols.shape([self._rows])),
            SourceOp(0, "kv_cache.locate", ""),
        )
        self._run(
            direct.locate(
                self._tensor(self._words), levels, count, self._cache.page[2], found, source
            )
        )
        return found

    def _attend(self, layer: Any, scale: Any, qkv: relax.Var) -> relax.Expr:
        cache, builder, at = self._cache, self._builder, int(layer.value)
        shapes = (list(map(int, result.shape[1:])) for result in cache.rotation.params[2:])
        types = [relax.TensorType([self._rows, *shape], cache.dtype) for shape in shapes]
        rotate = builder.add_func(cache.rotation, "rotate")
        parts = builder.emit(relax.call_tir(rotate, [qkv, self._positions], types))
        q, new = (builder.emit(relax.TupleGetItem(parts, number)) for number in range(2))
        slots = self._exprs[self._sequences.slot]
        self._latest[at] = pages = builder.emit(append(self._latest[at], slots, new), "pages")
        queries, held, words = map(self._tensor, (q, pages, self._words))
        output = Tensor("attended", queries.shape, cache.dtype)
        keys = held, words, self._sequences, cache.windows[at]
        self._run(
            direct.attend(queries, *keys, scale.value, output, SourceOp(0, "kv_cache.attend", ""))
        )
        return self._exprs[output]

    def _tensor(self, var: relax.Var) -> Tensor:
        tensor = Tensor(var.name, self._symbols.shape(var.ty.shape.values), str(var.ty.dtype))
        self._exprs[tensor] = var
        return tensor

    def _run(self, kernel: Kernel) -> None:
        inputs = {tensor: self._exprs[tensor] for tensor in kernel.inputs}
        scheduled = schedule_kernel(kernel, self._options)
        call, outputs = call_kernel(self._builder, scheduled, inputs, kernel.outputs)
        result = self._builder.emit(call)
        for at, tensor in enumerate(kernel.outputs):
            field = relax.TupleGetItem(result, at) if len(outputs) > 1 else result
            self._exprs[tensor] = self._builder.emit(field, tensor.name)
