"""Tells our kernels what the cache's runtime leaves out for a layer with a sliding window.

It calls one function for the new tokens of all layers, with no window. And it windows a prefix that
sequences share as if that ended at the query.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx

from relax_fuse.bridge.walks import op_name, substitute

from .creation import ROTARY_MODE, padded, with_wide_scale

_ATTENDING = [
    f"vm.builtin.attention_kv_cache_{name}"
    for name in ("attention_with_fused_qkv", "attention_with_shared_kv", "self_attention")
]
#: A scale reaches the kernel as a float64. Rounding it to float32 drops these bits, and the mark.
_SPARE_BITS, _MARK, _MOST_LAYERS = (1 << 29) - 1, 0x51DE_000, 1 << 12


def with_marked_scales(func: relax.Function) -> relax.Function:
    """Each scale names its layer, in bits that no other kernel sees."""

    def marked(call: relax.Call) -> relax.Call:
        if (
            op_name(call) != "call_dps_packed"
            or getattr(call.args[0], "global_symbol", "") not in _ATTENDING
        ):
            return call
        cache, layer, scale, *rest = call.args[1].fields
        if not isinstance(layer, tirx.IntImm) or not isinstance(scale, tirx.FloatImm):
            return call
        bits = np.float64(np.float32(scale.value)).view("int64")
        bits |= _MARK + layer.value % _MOST_LAYERS
        scale = tirx.FloatImm("float64", float(bits.view("float64")))
        arguments = [call.args[0], relax.Tuple([cache, layer, scale, *rest])]
        return tvm.ir.Call(call.op, arguments, ty_args=call.ty_args, ret_ty=call.ty)

    return tvm_ffi.structural_map(func, (relax.Call, marked))


def told_of_window(ragged: tirx.PrimFunc, windows: Sequence[int]) -> tirx.PrimFunc:
    ragged = with_wide_scale(ragged)
    layer = (tirx.reinterpret("int64", ragged.params[-1]) & _SPARE_BITS) - _MARK
    return _told(ragged, tirx.any(*(layer == at for at, window in enumerate(windows) if window)))


def told_of_level(prefill: tirx.PrimFunc) -> tirx.PrimFunc:
    """The first level's offsets of queries come straight after their positions."""
    indptr, positions = prefill.params[1], prefill.params[7]
    return _told(prefill, indptr.elem_offset == positions.elem_offset + padded(positions.shape[0]))


def _told(func: tirx.PrimFunc, flag: Any) -> tirx.PrimFunc:
    """Our kernels rotate nothing, so `contracts` takes the flag in that parameter's place."""
    param = func.params[ROTARY_MODE]
    return func.with_body(
        substitute(
            func.body, {param: tirx.Select(flag, *(tirx.const(n, str(param.ty)) for n in (1, 0)))}
        )
    )
