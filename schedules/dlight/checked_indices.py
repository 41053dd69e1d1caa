"""Gives TIR that is not lifted the same rule for indices from data as lifted kernels have."""

from __future__ import annotations

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from relax_fuse.emit.spelling import string_literal
from relax_fuse.lower.scalar_calls import scalar_call


def with_checked_indices(func: tirx.PrimFunc, name: str, *, trap: bool) -> tirx.PrimFunc:
    """Each such index wraps once, and one that is still outside stops the kernel or clamps."""
    from_data: set[Any] = set()

    def is_data(expr: Any) -> bool:
        found: list[bool] = []
        visits = [
            (tvm.ir.TensorLoad, lambda _: found.append(True)),
            (tirx.Var, lambda var: found.append(var in from_data)),
        ]
        tvm_ffi.structural_walk(expr, visits)
        return any(found)

    def note(binding: Any) -> None:
        from_data.update([binding.var] if is_data(binding.value) else [])

    def checked(buffer: Any, indices: Any) -> list[Any]:
        return [
            _checked(name, index, extent, trap) if is_data(index) else index
            for index, extent in zip(indices, buffer.ty.shape, strict=True)
        ]

    def load(node: Any) -> Any:
        return tirx.BufferLoad(node.source, checked(node.source, node.indices))

    def store(node: tirx.BufferStore) -> tirx.BufferStore:
        return tirx.BufferStore(node.buffer, node.value, checked(node.buffer, node.indices))

    tvm_ffi.structural_walk(func.body, [(tirx.Bind, note), (tirx.Let, note)], order="pre")
    rewrites = [(tvm.ir.TensorLoad, load), (tirx.BufferStore, store)]
    return func.with_body(tvm_ffi.structural_map(func.body, rewrites))


def _checked(name: str, index: Any, extent: Any, trap: bool) -> Any:
    function = f"index_{name.encode().hex()}_{int(trap)}"
    call = f"checked_index({string_literal(name)}, index, extent, {str(trap).lower()})"
    operands = {"index": index.astype("int64"), "extent": extent.astype("int64")}
    return scalar_call(function, call, "int64", operands).astype(str(index.ty))
