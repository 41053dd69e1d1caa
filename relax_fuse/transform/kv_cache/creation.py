"""What TVM's cache is created with, and how it calls the functions among that."""

from __future__ import annotations

from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from relax_fuse.bridge.walks import calls_in, substitute

_CREATE = "vm.builtin.paged_attention_kv_cache_create"
# Places among its arguments; see TVM's paged_kv_cache.cc.
CONFIG, STAGES, HEADS, WIDTH, KINDS, SENDS_PAGES, ROPE_MODE = 0, 1, 2, 5, 6, 7, 8
APPEND, MERGES, ROPE = 13, 23, 24
RAGGED, PREFILL, DECODE, SLIDING_PREFILL, SLIDING_DECODE = range(15, 20)
ROPE_NORMAL, ROPE_INLINE = 1, 2
FULL_LAYER, SLIDING_LAYER = 0, 3
_DEFAULT_WINDOW = 1024
#: Each attention function ends with rotary_mode, rope_scale, rope_theta and sm_scale.
ROTARY_MODE = -4
#: With no more tokens, sequences or pages in use than this, masks need only 32 bits.
MOST_IN_A_STEP = 1 << 24


def arguments_of(call: relax.Call) -> list[Any]:
    """Those of a call that creates a cache; none for any other."""
    is_pure = getattr(call.op, "name", None) == "relax.call_pure_packed"
    callee, *arguments = call.args if is_pure else [call.op, *call.args]
    creates = isinstance(callee, relax.ExternFunc) and callee.global_symbol == _CREATE
    return arguments if creates and len(arguments) > ROPE else []


def function_at(arguments: list[Any], place: int) -> Any:
    """The module's function that is given in this place. None if it is absent, or a library's."""
    fields = list(getattr(arguments[place], "fields", [arguments[place]]))
    at = int(RAGGED <= place < MERGES)  # These follow the name of their backend.
    return fields[at] if len(fields) > at and isinstance(fields[at], tvm.ir.GlobalVar) else None


def own_caches(mod: tvm.IRModule) -> list[list[Any]]:
    """The arguments of each call that creates a cache which decodes with a function of `mod`."""
    functions = (func for func in mod.functions.values() if isinstance(func, relax.Function))
    found = (arguments_of(call) for func in functions for call in calls_in(func))
    return [arguments for arguments in found if arguments and function_at(arguments, DECODE)]


def is_same_function(given: tirx.PrimFunc, stock: tirx.PrimFunc) -> bool:
    """Whatever their attributes."""
    return bool(
        tvm_ffi.structural_equal(*(tirx.PrimFunc(f.params, f.body) for f in (given, stock)))
    )


def known(shape: Any) -> list[int | None] | None:
    values = getattr(shape.ty, "values", None)
    return None if values is None else [getattr(value, "value", None) for value in values]


def may_slide(arguments: list[Any]) -> bool:
    """Otherwise the cache never calls its functions for sliding windows."""
    config, kinds = known(arguments[CONFIG]), known(arguments[KINDS])
    if config is None or kinds is None:
        return True
    return config[4:5] != [0] or not {SLIDING_LAYER, None}.isdisjoint(kinds)


def rotates_inline(arguments: list[Any]) -> Any:
    """Whether keys are rotated as they are attended to: a bool, or a test of the call's sizes.

    The runtime does so for any cache that rotates and whose sequences may slide.
    """
    mode = getattr(arguments[ROPE_MODE], "value", ROPE_INLINE)
    config = getattr(arguments[CONFIG].ty, "values", None)
    if mode != ROPE_NORMAL or config is None:
        return bool(mode)
    return (
        bool(config[4].value)
        if isinstance(config[4], tirx.IntImm)
        else tirx.NE(config[4], tirx.const(0, "int64"))
    )


def window_of(arguments: list[Any]) -> int | None:
    config = known(arguments[CONFIG])
    return None if config is None else [*config[5:], _DEFAULT_WINDOW][0]


def windows_of(arguments: list[Any]) -> list[int]:
    """Of each layer, with 0 for none. Empty unless all are known, and attend to plain keys."""
    kinds, window = known(arguments[KINDS]) or [], window_of(arguments)
    if window is None or not {*kinds} <= {FULL_LAYER, SLIDING_LAYER}:
        return []
    return [window * (kind == SLIDING_LAYER) for kind in kinds]


def padded(words: Any) -> Any:
    """The runtime starts each of a step's tables on a multiple of 16 bytes."""
    return tirx.ceildiv(words, 4) * 4


def with_wide_scale(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """An attention function whose last parameter is the scale as the runtime passes it."""
    old, scale = func.params[-1], tirx.Var("sm_scale", "float64")
    body = substitute(func.body, {old: scale.astype(str(old.ty))})
    return tirx.PrimFunc([*func.params[:-1], scale], body, func.ret_type, func.attrs)


def builders() -> Any:
    """TVM's, of the cache's functions. Only a module with a cache waits for this import."""
    from tvm.relax.frontend.nn.llm import kv_cache

    return kv_cache
