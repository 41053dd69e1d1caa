"""Offers dlight the reductions that we cannot lift, and takes a schedule that the guard passes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import tvm
from tvm import s_tir, tirx
from tvm.ir.transform import Pass
from tvm.s_tir import dlight
from tvm.target import Target
from tvm_ffi import structural_equal

from relax_fuse.bridge.attributes import SCHEDULES_ATTRIBUTE
from relax_fuse.bridge.data_dependence import DataDependence
from relax_fuse.bridge.walks import collect, thread_kinds, written_buffers
from relax_fuse.guard.tir.scheduled import inspect_function
from relax_fuse.guard.tir.trials import Call
from relax_fuse.schedules.dlight.serial import needs_threads

from .call_sites import CallSites

#: Its `Fallback` gives a reduction no more threads than `Serial` does.
_RULES = (dlight.gpu.Matmul, dlight.gpu.GEMV, dlight.gpu.Reduction, dlight.gpu.GeneralReduction)
_FAILURES = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


def GuardedDlight(target: Target) -> Pass:
    """A function that it leaves says which rules were turned down, and why."""

    def transform(mod: tvm.IRModule, _: Any) -> tvm.IRModule:
        sites, result = functools.cache(lambda: CallSites(mod)), mod.clone()
        for var, func in mod.functions_items():
            if isinstance(func, tirx.PrimFunc) and _suits_dlight(func):
                calls = sites().calls(var, func.params)
                result[var] = _scheduled(str(var.name_hint), func, target, calls)
        return result

    return tvm.transform.module_pass(transform, opt_level=0, name="relax_fuse.GuardedDlight")


def _scheduled(
    name: str, func: tirx.PrimFunc, target: Target, calls: Sequence[Call | None]
) -> tirx.PrimFunc:
    notes = []
    for rule in _RULES:
        title = f"dlight's {rule.__name__}"
        try:
            schedule = rule().apply(func, target, False)
            if schedule is None or "threadIdx" not in thread_kinds(schedule.mod["main"].body):
                continue
            # This also lowers its reductions across threads, which only some combiners allow.
            findings = inspect_function(name, func, scheduled := schedule.mod["main"], calls)
        except _FAILURES as error:
            notes.append(f"{title} raised {type(error).__name__}")
            continue
        if not (faults := [finding for finding in findings if finding.is_fault]):
            attrs = {SCHEDULES_ATTRIBUTE: [*notes, title], "tirx.is_scheduled": True}
            return scheduled.with_attrs(attrs)
        notes.append(f"the guard refused {title}: {faults[0].message}")
    return func.with_attr(SCHEDULES_ATTRIBUTE, notes)


def _suits_dlight(func: tirx.PrimFunc) -> bool:
    """dlight trusts what blocks declare, and the guard does not see all that it can get wrong.

    So each block must fill its own buffer, and others must read that whole. An index from data
    needs a check, which dlight's vectors have no room for.
    """
    if func.attrs.get("tirx.is_scheduled") or not needs_threads(func):
        return False
    blocks = [x for x in collect(s_tir.SBlock, func.body) if not collect(s_tir.SBlock, x.body)]
    filled = [written_buffers(block.body) for block in blocks]
    written, from_data = written_buffers(func.body), DataDependence(func.body)
    return (
        any(block.init is not None for block in blocks)
        and sum(map(len, filled)) == len(written)
        and not any(from_data(load.indices) for load in collect(tvm.ir.TensorLoad, func.body))
        and all(_is_regular(block, written) for block in blocks)
    )


def _is_regular(block: s_tir.SBlock, written: set[Any]) -> bool:
    extents = {axis.var: axis.dom.extent for axis in block.iter_vars}
    long = [axis for axis in block.iter_vars if getattr(axis.dom.extent, "value", 0) != 1]
    spatial = {axis.var for axis in long if axis.iter_type == axis.DataPar}
    if (block.init is None) != (len(spatial) == len(long)):
        return False  # In a reduction of one term, dlight runs the epilogue twice.

    def is_whole(buffer: Any, indices: Any) -> bool:
        analyzer = tvm.sym.Analyzer()
        lengths = (extents.get(x, 1 if getattr(x, "value", 1) == 0 else -1) for x in indices)
        pairs = zip(buffer.shape, lengths, strict=True)
        return all(analyzer.can_prove(extent == length) for extent, length in pairs)

    stores = {store.buffer: store.indices for store in collect(tirx.BufferStore, block.body)}
    loads = [x for x in collect(tvm.ir.TensorLoad, block.body) if x.source in written]
    for buffer, indices in stores.items():
        if not is_whole(buffer, indices) or spatial != {x.var for x in long} & set(indices):
            return False
    return all(
        structural_equal(x.indices, stores[x.source])
        if x.source in stores
        else is_whole(x.source, x.indices)
        for x in loads
    )
