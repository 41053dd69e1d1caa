"""Gives each function that decodes through a cache a twin that takes the cache's pages instead.

The cache's runtime launches its kernels with new sizes and offsets at each step, so no CUDA graph
can hold them. The twin is an ordinary function that updates its parameters: its rotation and its
writes fuse, and all of it is one graph. `dispatch.py` chooses between the two at each call.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.ir.transform import Pass
from tvm.target import Target

from relax_fuse.bridge.updates import result_types, updates_of, with_updates
from relax_fuse.bridge.walks import op_name
from relax_fuse.ir import dtypes
from relax_fuse.ir.index import Symbol
from relax_fuse.ir.node import repeatable
from relax_fuse.ir.stage import SourceOp
from relax_fuse.ir.value import Tensor
from relax_fuse.kinds.kernel import Kernel
from relax_fuse.lift.kv_cache import direct
from relax_fuse.lift.tir.expressions import Symbols
from relax_fuse.lower.kernel_calls import call_kernel
from relax_fuse.ops.kv_cache import append
from relax_fuse.schedules.attention import widest_head
from relax_fuse.schedules.dispatch import schedule_kernel
from relax_fuse.target.options import Options, make_options

from ..graph_staging import bindings_of, fits_a_graph
from ..normalize import Normalize
from . import creation
from .questions import LAYOUT
from .rotation import rotation

#: On a twin: the function that it stands in for, the place of the cache among its own parameters,
#: the layers whose pages are its last ones, and a layer that has no window.
TWIN_ATTRIBUTE = "relax_fuse.twin_of"
#: How many parameters it has ahead of that function's.
AHEAD = 2
_ATTEND = "vm.builtin.attention_kv_cache_attention_with_fused_qkv"
_POSITIONS = "vm.builtin.attention_kv_cache_get_query_positions"


def AddDirectSteps(target: Target | str, *, fuse: bool = True, **options: Any) -> Pass:
    """Comes before all other passes. The options are `get_pipeline`'s."""
    options.pop("rules", None)
    settings = make_options(target, **options)

    @repeatable()
    def transform(mod: tvm.IRModule, _: Any) -> tvm.IRModule:
        if not fuse or len(creation.own_caches(mod)) != 1:
            return mod
        builder = relax.BlockBuilder(mod := relax.transform.ToNonDataflow()(Normalize()(mod)))
        if not (cache := _Cache.of(mod, settings)):
            return mod
        for var, func in mod.functions_items():
            if isinstance(func, relax.Function) and cache.is_decoded_by(func):
                twin = _Twin(relax.utils.copy_with_new_vars(func), cache, builder, settings)
                twin.add(str(var.name_hint))
        return builder.get()

    return tvm.transform.module_pass(transform, opt_level=0, name="relax_fuse.AddDirectSteps")


def _callee(call: Any) -> str | None:
    is_packed = op_name(call) in ("call_dps_packed", "call_pure_packed")
    return getattr(call.args[0], "global_symbol", None) if is_packed else None


def _attentions(func: relax.Function) -> list[relax.Call]:
    return [x.value for x in bindings_of(func) if _callee(x.value) == _ATTEND]


@dataclass(frozen=True)
class _Cache:
    heads: int
    #: The shape of a page: key or value, head, slot, feature.
    page: tuple[int, ...]
    dtype: str
    #: For each layer; 0 if it has none.
    windows: Sequence[int]
    rotation: tirx.PrimFunc

    @classmethod
    def of(cls, mod: tvm.IRModule, options: Options) -> _Cache | None:
        """None unless its steps are local, and do what TVM's own functions would."""
        (arguments,) = creation.own_caches(mod)
        heads, sends_pages, rope_mode = (
            getattr(arguments[at], "value", -1)
            for at in (creation.HEADS, creation.SENDS_PAGES, creation.ROPE_MODE)
        )
        appending, rope = (
            creation.function_at(arguments, at) for at in (creation.APPEND, creation.ROPE)
        )
        windows = creation.windows_of(arguments)
        is_local = not sends_pages and creation.known(arguments[creation.STAGES]) == [
            0,
            len(windows),
        ]
        if not (
            is_local
            and appending
            and rope
            and 0 in windows
            and rope_mode in range(creation.ROPE_INLINE)
        ):
            return None
        pages = mod[appending].params[0]
        page, dtype = tuple(map(int, pages.shape[1:])), str(pages.dtype)
        stock = creation.builders()._kv_cache_transpose_append(page[1], page[3], dtype, page[2])
        rotate = rotation(mod[rope], rope_mode == creation.ROPE_NORMAL)
        is_served = (
            dtype in dtypes.HALVES
            and page[3] <= widest_head(options.hardware)
            and heads > 0
            and not heads % page[1]
        )
        if rotate is None or not is_served or not creation.is_same_function(mod[appending], stock):
            return None
        return cls(heads, page, dtype, windows, rotate)

    def is_decoded_by(self, func: relax.Function) -> bool:
        """Whether all that `func` does to a cache is to attend, with a token for each sequence."""
        if not (attentions := _attentions(func)) or "global_symbol" not in func.attrs:
            return False
        values = {binding.var: binding.value for binding in bindings_of(func)}
        cache, *_, first = attentions[0].args[1].fields
        names = {cache} | {
            var
            for var, x in values.items()
            if isinstance(x, relax.Tuple) and cache in set(x.fields)
        }
        users = [
            x
            for x in values.values()
            if not isinstance(x, relax.Tuple) and not names.isdisjoint(relax.analysis.free_vars(x))
        ]

        def is_plain(call: Any) -> bool:
            if _callee(call) != _ATTEND:
                return _callee(call) == _POSITIONS
            _, layer, scale, qkv = call.args[1].fields
            # TVM's frontend flattens (sequence, token, head, feature).
            source = values[qkv].args[0] if op_name(values.get(qkv)) == "reshape" else qkv
            return (
                getattr(layer, "value", None) in range(len(self.windows))
                and isinstance(scale, tirx.FloatImm)
                and tvm_ffi.structural_equal(qkv.ty, first.ty)
                and (source.ty.ndim != 4 or getattr(source.ty.shape[1], "value", None) == 1)
            )

        sizes = [getattr(n, "value", None) for n in getattr(first.ty.shape, "values", ())][1:]
        return (
            cache in set(func.params)
            and sizes == [self.heads + 2 * self.page[1], self.page[3]]
            and str(first.ty.dtype) == self.dtype
            and fits_a_graph(first, func)
            and sum(_callee(x) == _ATTEND for x in users) == len(attentions)
            and all(map(is_plain, users))
        )


class _Twin:
    """Its parameters: the layout, the positions, the function's own, the words and the pages."""

    def __init__(
        self, func: relax.Function, cache: _Cache, builder: relax.BlockBuilder, options: Options
    ) -> None:
        self._func, self._cache, self._builder, self._options = func, cache, builder, options
        calls = [call.args[1].fields for call in _attentions(func)]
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
            if _callee(binding.value) == _ATTEND:
                binding = relax.VarBinding(
                    binding.var, self._attend(*binding.value.args[1].fields[1:])
                )
            elif _callee(binding.value) == _POSITIONS and binding.value.args[1].same_as(
                self._given
            ):
                binding = relax.MatchCast(binding.var, self._positions, binding.var.ty)
            builder.emit_normalized(binding)
        whole, own = func.body.body, len(result_types(func))
        is_tuple = isinstance(whole.ty, relax.TupleType)
        fields = (
            [builder.emit(relax.TupleGetItem(whole, at)) for at in range(own)]
            if is_tuple
            else [whole]
        )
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
