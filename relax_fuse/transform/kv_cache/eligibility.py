"""Which caches, and which functions that use them, can have their steps in one graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from relax_fuse.bridge.walks import op_name
from relax_fuse.ir import dtypes
from relax_fuse.schedules.attention import widest_head
from relax_fuse.target.hardware import Hardware

from ..graph_staging import bindings_of, fits_a_graph, has_effects
from . import creation
from .rotation import rotation

ATTEND = "vm.builtin.attention_kv_cache_attention_with_fused_qkv"
POSITIONS = "vm.builtin.attention_kv_cache_get_query_positions"


class Ineligible(Exception):
    """Says why."""


def _require(condition: Any, otherwise: str) -> None:
    if not condition:
        raise Ineligible(otherwise)


def callee_of(call: Any) -> str | None:
    is_packed = op_name(call) in ("call_dps_packed", "call_pure_packed")
    return getattr(call.args[0], "global_symbol", None) if is_packed else None


def attentions_of(func: relax.Function) -> list[Sequence[Any]]:
    """For each, outside any `if`: the cache, the layer, the scale and `qkv`."""
    return [x.value.args[1].fields for x in bindings_of(func) if callee_of(x.value) == ATTEND]


@dataclass(frozen=True)
class Cache:
    heads: int
    #: The shape of a page: key or value, head, slot, feature.
    page: tuple[int, ...]
    dtype: str
    #: For each layer; 0 if it has none.
    windows: Sequence[int]
    rotation: tirx.PrimFunc


def cache_of(mod: tvm.IRModule, hardware: Hardware) -> Cache:
    caches = creation.own_caches(mod)
    _require(len(caches) == 1, "the module does not create just one cache with TVM's kernels")
    (arguments,) = caches
    numbers = [getattr(argument, "value", -1) for argument in arguments]
    windows, heads = creation.windows_of(arguments), numbers[creation.HEADS]
    _require(0 in windows, "the cache has no layer of plain attention with no window")
    has_all = creation.known(arguments[creation.STAGES]) == [0, len(windows)]
    _require(has_all and not numbers[creation.SENDS_PAGES], "the cache spans several machines")
    slides = (creation.known(arguments[creation.CONFIG]) or [1] * 5)[4] and not any(windows)
    _require(not slides, "the cache's sequences may slide")
    _require(creation.rotates_inline(arguments) is not True, "keys are rotated as they are read")

    append, rope = (creation.function_at(arguments, x) for x in (creation.APPEND, creation.ROPE))
    _require(append and rope, "the cache is given a library's functions")
    pages = mod[append].params[0]
    page, dtype = tuple(map(int, pages.shape[1:])), str(pages.dtype)
    stock = creation.builders()._kv_cache_transpose_append(page[1], page[3], dtype, page[2])
    rotate = rotation(mod[rope], numbers[creation.ROPE_MODE] == creation.ROPE_NORMAL)
    is_stock = rotate is not None and creation.is_same_function(mod[append], stock)
    _require(is_stock, "the cache rotates or appends otherwise than TVM's does")
    fits = dtype in dtypes.HALVES and page[3] <= widest_head(hardware)
    _require(fits and heads > 0 and not heads % page[1], "the cache's heads get no tensor cores")
    return Cache(heads, page, dtype, windows, rotate)


def require_decoding(func: relax.Function, cache: Cache) -> None:
    """All that it does to the cache must be to attend, with a token for each sequence."""
    calls, values = attentions_of(func), {x.var: x.value for x in bindings_of(func)}
    given, *_, first = calls[0]
    for *_, qkv in calls:
        # TVM's frontend flattens (sequence, token, head, feature).
        source = values[qkv].args[0] if op_name(values.get(qkv)) == "reshape" else qkv
        sizes = _sizes(source)
        _require(len(sizes) != 4 or sizes[1] == 1, "a sequence may have several tokens")
        is_alike = tvm_ffi.structural_equal(qkv.ty, first.ty) and str(qkv.ty.dtype) == cache.dtype
        is_sized = _sizes(qkv)[1:] == [cache.heads + 2 * cache.page[1], cache.page[3]]
        _require(is_alike and is_sized, "its heads are not the cache's")
    defined = {x for param in func.params for x in relax.analysis.tir_vars_in_type(param.ty)}
    is_given = defined.issuperset(relax.analysis.tir_vars_in_type(first.ty))
    is_captured = is_given and fits_a_graph(first, func)
    _require(is_captured, "its batch is not a parameter's size among its capture_symbolic_vars")

    layers = {getattr(layer, "value", None) for _, layer, *_ in calls}
    are_fixed = layers <= {*range(len(cache.windows))} and len(layers) == len(calls)
    _require(are_fixed, "its layers are not fixed, or one is attended to twice")
    _require(all(isinstance(x[2], tirx.FloatImm) for x in calls), "a scale is not a constant")
    _require(not has_effects(func), "it has an impure call, which a replay would leave out")
    tuples = {var: x for var, x in values.items() if isinstance(x, relax.Tuple)}
    names = {given} | {var for var, x in tuples.items() if given in set(x.fields)}
    users = [
        callee_of(value)
        for var, value in values.items()
        if var not in tuples and not names.isdisjoint(relax.analysis.free_vars(value))
    ]
    is_all = users.count(ATTEND) == len(calls) and {*users} <= {ATTEND, POSITIONS}
    _require(given in set(func.params) and is_all, "it uses a cache in some other way too")


def _sizes(tensor: Any) -> list[int | None]:
    return [getattr(size, "value", None) for size in getattr(tensor.ty.shape, "values", ())]
