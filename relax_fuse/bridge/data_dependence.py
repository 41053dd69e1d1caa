"""Which expressions of a PrimFunc depend on what its tensors hold."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from .walks import collect


class DataDependence:
    """Follows loads through bindings, the axes of blocks and the starts of loops."""

    def __init__(self, body: Any) -> None:
        self._sources: dict[Any, set[Any]] = defaultdict(set)

        def bind(var: Any, *values: Any) -> None:
            self._sources[var] |= self.buffers_behind(values)

        def bind_axes(realize: s_tir.SBlockRealize) -> None:
            for axis, value in zip(realize.block.iter_vars, realize.iter_values, strict=True):
                bind(axis.var, value)

        visits = [
            (tirx.Bind, lambda binding: bind(binding.var, binding.value)),
            (tirx.Let, lambda binding: bind(binding.var, binding.value)),
            (tirx.For, lambda loop: bind(loop.loop_var, loop.min, loop.extent)),
            (s_tir.SBlockRealize, bind_axes),
        ]
        tvm_ffi.structural_walk(body, visits, order="pre")

    def buffers_behind(self, expr: Any) -> set[Any]:
        """The buffers from whose elements `expr` is computed."""
        loaded = {load.source for load in collect(tvm.ir.TensorLoad, expr)}
        return loaded.union(*(self._sources.get(var, ()) for var in collect(tirx.Var, expr)))

    def __call__(self, expr: Any) -> bool:
        return bool(self.buffers_behind(expr))

    def overwrites(self, stmt: Any) -> list[tirx.BufferStore]:
        """The stores to places that data chooses, less those that add to what is there."""
        return [
            store
            for store in collect(tirx.BufferStore, stmt)
            if self(store.indices) and store.buffer not in self.buffers_behind(store.value)
        ]
