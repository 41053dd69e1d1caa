"""Hands TVM's `PagedKVCache` our attention kernels in the place of its own, which use no tensor
cores. A function is replaced only if it is, node for node, the one that TVM's builder makes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.ir.transform import Pass
from tvm.target import Target

from relax_fuse.bridge.attributes import DECLINED_ATTRIBUTE, OPS_ATTRIBUTE
from relax_fuse.bridge.walks import calls_in, collect
from relax_fuse.ir import dtypes
from relax_fuse.ir.index import ONE, Symbol
from relax_fuse.ir.node import repeatable
from relax_fuse.ir.stage import SourceOp
from relax_fuse.ir.value import Tensor
from relax_fuse.kinds.kernel import Kernel
from relax_fuse.lift.kv_cache import contracts
from relax_fuse.lift.tir.expressions import Symbols
from relax_fuse.lower.kernel_calls import prim_func, refusing
from relax_fuse.lower.launches import sequence
from relax_fuse.schedules.attention import widest_head
from relax_fuse.schedules.dispatch import schedule_together
from relax_fuse.target.options import Options, make_options, resolve_target

from .creation import (
    DECODE,
    HEADS,
    MERGES,
    MOST_IN_A_STEP,
    PREFILL,
    RAGGED,
    ROTARY_MODE,
    SLIDING_DECODE,
    SLIDING_PREFILL,
    WIDTH,
    arguments_of,
    builders,
    function_at,
    is_same_function,
    may_slide,
    own_caches,
    rotates_inline,
    window_of,
    windows_of,
)
from .windows import told_of_level, told_of_window, with_marked_scales

_PAGES_RANK = 5
_ROTATES = "it must rotate each key as it attends"
_FOREIGN = "it is not the function that TVM builds for these heads"


class _Left(Exception):
    """Says why a function stays as it was given."""


@dataclass(frozen=True)
class _Role:
    kind: str
    contract: Callable[[Sequence[Any], SourceOp], list[Kernel]]
    #: TVM's function for the same sizes.
    stock: tirx.PrimFunc
    #: The parameters that it reads and then writes.
    updated: tuple[int, ...] = ()
    #: Gives the generated function the flag that its contract takes, if it takes one.
    tell: Callable[[tirx.PrimFunc], tirx.PrimFunc] = lambda func: func


def ServeKVCache(target: Target | str, *, fuse: bool = True, **options: Any) -> Pass:
    """Follows `FuseKernels`, to whose refusals it adds. The options are `get_pipeline`'s.

    With `fuse=False` it replaces only the merge, in which TVM's threads race.
    """
    resolved, settings = resolve_target(target), make_options(target, **options)

    @repeatable()
    def transform(mod: tvm.IRModule, _: Any) -> tvm.IRModule:
        graphs = {var: f for var, f in mod.functions_items() if isinstance(f, relax.Function)}
        creators = [var for var, func in graphs.items() if any(map(arguments_of, calls_in(func)))]
        if not creators:
            return mod
        builder = relax.BlockBuilder(mod := relax.transform.ToNonDataflow()(mod))
        for var in creators:
            server = _Server(mod, builder, resolved, settings, fuse)
            builder.update_func(var, server.serve(mod[var]))
        if fuse and any(any(windows_of(arguments)) for arguments in own_caches(mod)):
            for var in graphs.keys() - creators:
                builder.update_func(var, with_marked_scales(mod[var]))
        # A public function that has been replaced stays, for whoever calls it by name.
        tidy = [
            relax.transform.ConvertToDataflow(min_size=1),
            relax.transform.DeadCodeElimination(),
        ]
        return tvm.transform.Sequential(tidy)(relax.transform.Normalize()(builder.get()))

    return tvm.transform.module_pass(transform, opt_level=0, name="relax_fuse.ServeKVCache")


@dataclass
class _Server:
    mod: tvm.IRModule
    builder: relax.BlockBuilder
    target: Target
    options: Options
    fuse: bool

    def serve(self, func: relax.Function) -> relax.Function:
        self._declined = list(func.attrs.get(DECLINED_ATTRIBUTE, []))
        func = tvm_ffi.structural_map(func, (relax.Call, self._rewritten))
        return func.with_attr(DECLINED_ATTRIBUTE, self._declined)

    def _rewritten(self, call: relax.Call) -> relax.Expr:
        if not (arguments := arguments_of(call)):
            return call
        if isinstance(is_inline := rotates_inline(arguments), bool) or not self.fuse:
            return self._served(call, _ROTATES * (is_inline is True))
        kept = self._served(call, f"{_ROTATES}, if it is created with support_sliding_window")
        return relax.If(is_inline, kept, self._served(call, ""))

    def _served(self, call: relax.Call, objection: str) -> relax.Call:
        """With an `objection`, only the merge is replaced."""
        arguments, places = arguments_of(call), [RAGGED, PREFILL, DECODE, MERGES]
        places += [SLIDING_PREFILL, SLIDING_DECODE] * may_slide(arguments)
        for place in places if self.fuse else [MERGES]:
            if (given := function_at(arguments, place)) is None:
                continue
            try:
                if objection and place != MERGES:
                    raise _Left(objection)
                func = self._replacement(given, place, arguments)
            except _Left as reason:
                self._declined.append([f"the cache keeps it, as {reason}", given.name_hint])
            else:
                new = self.builder.add_func(func, f"fused_{given.name_hint}")
                fields = (
                    new if field.same_as(given) else field for field in arguments[place].fields
                )
                arguments[place] = relax.Tuple(list(fields))
        arguments[:0] = call.args[: len(call.args) - len(arguments)]
        return tvm.ir.Call(call.op, arguments, ty_args=call.ty_args, ret_ty=call.ty)

    def _replacement(self, var: Any, place: int, arguments: list[Any]) -> tirx.PrimFunc:
        given = self.mod[var]
        buffers = [x for x in getattr(given, "params", ()) if tirx.is_buffer_var(x)]
        floats = [x for x in buffers if str(x.dtype) in dtypes.FLOATS]
        if place == MERGES:
            role = self._merge(floats, arguments)
        else:
            role, given = self._attention(floats, place, arguments), _unrotated(given)
        stock = role.stock if place == MERGES else _unrotated(role.stock)
        if not is_same_function(given, stock):
            raise _Left(_FOREIGN)
        return role.tell(_generate(role, SourceOp(0, var.name_hint, ""), self.options))

    def _merge(self, floats: list[Any], arguments: list[Any]) -> _Role:
        heads, width = (getattr(arguments[at], "value", 0) for at in (HEADS, WIDTH))
        if not (floats and heads and width):
            raise _Left(_FOREIGN)
        stock = builders()._merge_state_inplace(heads, width, str(floats[0].dtype), self.target)
        return _Role("pointwise", contracts.merge, stock, updated=(0, 1))

    def _attention(self, floats: list[Any], place: int, arguments: list[Any]) -> _Role:
        sizes = [[getattr(n, "value", 0) for n in x.shape[1:]] for x in floats]
        ranks = [2, 2, 2, 2, 1] if place == RAGGED else [2, 4, 2, 1]
        if list(map(len, sizes)) != ranks or not all(map(all, sizes)):
            raise _Left(_FOREIGN)
        (heads, depth), (_, width), dtype = sizes[0], sizes[-2], str(floats[0].dtype)
        shared = sizes[1][0 if place == RAGGED else 1]
        if dtype not in dtypes.HALVES or max(depth, width) > widest_head(self.options.hardware):
            raise _Left(f"heads of {max(depth, width)} {dtype} get no tensor cores on this GPU")
        if heads % shared:
            raise _Left(f"{heads} query heads cannot share {shared} heads of keys evenly")
        # With such layers, the runtime lets no sequence slide.
        layers_window = max(windows_of(arguments), default=0)
        if place == RAGGED:
            build = builders()._attention_prefill_ragged
            stock = build(shared, heads, depth, width, dtype, {}, self.target)
            role = _Role(
                "attention", partial(contracts.ragged_prefill, window=layers_window), stock
            )
            return (
                replace(role, tell=partial(told_of_window, windows=windows_of(arguments)))
                if layers_window
                else role
            )
        slides = place in (SLIDING_PREFILL, SLIDING_DECODE)
        common: Any = shared, heads, depth, dtype, slides, {}, self.target, sizes[1][2]
        if place in (DECODE, SLIDING_DECODE):
            stock = builders()._attention_decode(*common)
            contract = partial(contracts.paged_decode, window=layers_window * slides)
            return _Role("attention", contract, stock)
        if (window := window_of(arguments) if slides else 0) is None:
            raise _Left("the size of its window is not known")
        stock = builders()._attention_prefill(*common, window)
        role = _Role(
            "attention", partial(contracts.paged_prefill, window=layers_window * slides), stock
        )
        return replace(role, tell=told_of_level) if layers_window and slides else role


def _unrotated(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """As it is when it rotates nothing, which leaves out how the model scales its frequencies."""
    mode = func.params[ROTARY_MODE]

    def choose(call: tvm.ir.Call) -> Any:
        if not getattr(call.op, "name", "").endswith(".if_then_else"):
            return call
        test = call.args[0]
        is_mode = isinstance(test, tirx.EQ) and test.a.same_as(mode)
        return call.args[2] if is_mode and getattr(test.b, "value", None) == 1 else call

    return tirx.PrimFunc(func.params, tvm_ffi.structural_map(func.body, (tvm.ir.Call, choose)))


def _generate(role: _Role, source: SourceOp, options: Options) -> tirx.PrimFunc:
    symbols, params = Symbols(), role.stock.params
    shapes = [x.shape for x in params if tirx.is_buffer_var(x) and len(x.shape) != _PAGES_RANK]
    counts = list(dict.fromkeys(collect(tirx.Var, shapes))) if role.kind == "attention" else []
    symbols.names |= {x: Symbol(x, is_extent=True, most=MOST_IN_A_STEP) for x in counts}
    tensors = {}
    for param in filter(tirx.is_buffer_var, params):
        shape, dtype = symbols.shape(param.shape), str(param.dtype)
        # Tables are only ever looked up in. As columns, they get no variant for their alignment.
        tensors[param] = Tensor(param.name, (*shape, *[ONE] * (dtype == "int32")), dtype)
    old = {params[at]: tensors[params[at]] for at in role.updated}
    updated = {replace(tensor, overwrites=tensor): param for param, tensor in old.items()}
    arguments = [*(tensors.get(param) or symbols.scalar(param) for param in params), *updated]
    names = {tensor: param for param, tensor in tensors.items()} | updated
    scheduled = schedule_together(role.kind, role.contract(arguments, source), names, options)
    func = prim_func(scheduled, params, names)
    message = f"{source.name} takes at most {MOST_IN_A_STEP:,} tokens, sequences or pages at once"
    limits = [refusing(count <= MOST_IN_A_STEP, message) for count in counts]
    attrs = {OPS_ATTRIBUTE: [source.name], "s_tir": True}
    return func.with_body(sequence([*limits, func.body])).with_attrs(attrs)
