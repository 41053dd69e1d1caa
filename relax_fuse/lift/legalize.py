"""Asks TVM what one op means, as TIR.

Each call is legalised on its own, with variables for all its tensors. TVM would otherwise fold
constants into the TIR and simplify there: `x * 0` to `0`, which is wrong for a NaN.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from relax_fuse.bridge.sizes import to_tir
from relax_fuse.ir import dtypes
from relax_fuse.ir.value import Tensor


class Legalizer:
    """Remembers its answers, as the layers of a model ask the same questions."""

    def __init__(self) -> None:
        self._answers: dict[Hashable, tvm.IRModule] = {}

    def legalize(self, call: relax.Call, args: Sequence[Any]) -> tvm.IRModule:
        """A module whose `main` takes the tensors among `args`, and does `call` in TIR."""
        key = (call.op.name, _structure(call.attrs), *map(_describe, args))
        if key not in self._answers:
            self._answers[key] = _legalize(call, args)
        return self._answers[key]


def computes_widened(call: relax.Call) -> bool:
    """Whether narrow floats are legalised as float32, so that only the op's result is rounded."""
    return not any(hasattr(call.attrs, name) for name in ("dtype", "out_dtype"))


def _structure(node: Any) -> Hashable:
    return None if node is None else tvm_ffi.StructuralKey(node)


def _describe(arg: Any) -> Hashable:
    if isinstance(arg, Tensor):
        return arg.shape, arg.dtype
    return tuple(map(_describe, arg)) if isinstance(arg, tuple) else _structure(arg)


def _legalize(call: relax.Call, args: Sequence[Any]) -> tvm.IRModule:
    params: list[relax.Var] = []

    def stand_in(arg: Any) -> Any:
        if isinstance(arg, tuple):
            return relax.Tuple([stand_in(field) for field in arg])
        if not isinstance(arg, Tensor):
            is_narrow = str(arg.ty) in dtypes.NARROW_FLOATS
            return arg.astype("float32") if is_narrow and computes_widened(call) else arg
        dtype = dtypes.widened(arg.dtype) if computes_widened(call) else arg.dtype
        if dtype == "bool" and call.op.name in ("relax.max", "relax.min"):
            dtype = "uint8"
        if dtype in dtypes.INTEGERS and call.op.name in ("relax.mean", "relax.variance"):
            # The sum would wrap, where its quotient does not.
            dtype = "uint64" if dtype == "uint64" else "int64"
        params.append(relax.Var("x", relax.TensorType(list(map(to_tir, arg.shape)), dtype)))
        return params[-1]

    alone = relax.Call(call.op, [stand_in(arg) for arg in args], call.attrs, call.ty_args)
    builder = relax.BlockBuilder()
    with builder.function("main", params):
        builder.emit_func_output(builder.emit(alone))
    return relax.transform.LegalizeOps()(builder.get())
