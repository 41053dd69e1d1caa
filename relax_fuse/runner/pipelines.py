"""Makes a whole pipeline of what `pipeline=` is given: our passes do what a user's leave undone."""

from __future__ import annotations

import enum
from typing import Any

import tvm
from tvm import relax
from tvm.ir.transform import Pass
from tvm.target import Target

from relax_fuse.bridge.walks import calls_in
from relax_fuse.errors import UsageError
from relax_fuse.pipeline import get_pipeline, lowering_passes
from relax_fuse.transform import ScheduleRemaining
from relax_fuse.transform.collective_limits import relax_functions

from .own_passes import own_passes

OUR_PIPELINES = ("fused", "unfused")
PIPELINES = (*OUR_PIPELINES, "stock")

#: The names of the pass that holds a user's passes, and of the one that follows them.
WHOLE, FINISH = "relax_fuse.Whole", "relax_fuse.Finish"
# VMShapeLower checks each parameter of a function, and keeps its symbolic sizes on a heap.
_SHAPE_BUILTINS = ("vm.builtin.check_", "vm.builtin.alloc_shape_heap")


class Form(enum.IntEnum):
    """How far a module has been lowered."""

    GRAPH = enum.auto()  # Ops and `call_tir`.
    ALLOCATED = enum.auto()  # Kernels are given the tensors that they write.
    VM = enum.auto()  # Shapes too are computed by the VM's builtins.

    @staticmethod
    def of(mod: tvm.IRModule) -> Form:
        return max(
            (_form_of(call) for function in relax_functions(mod) for call in calls_in(function)),
            default=Form.GRAPH,
        )


def _form_of(call: relax.Call) -> Form:
    externs = (x for x in (call.op, *call.args[:1]) if isinstance(x, relax.ExternFunc))
    if any(extern.global_symbol.startswith(_SHAPE_BUILTINS) for extern in externs):
        return Form.VM
    name = call.op.name if isinstance(call.op, tvm.ir.Op) else ""
    allocates = name.startswith(("relax.builtin.alloc", "relax.memory.alloc", "relax.vm.alloc"))
    return Form.ALLOCATED if allocates else Form.GRAPH


def resolve_pipeline(
    pipeline: Any, target: Target, out_of_range: str = "trap", *, must_apply: bool = False
) -> Pass:
    """A pass that takes a module to the VM's form.

    With `must_apply`, it refuses to be one in which `out_of_range` has no say.
    """
    if pipeline in OUR_PIPELINES:
        return get_pipeline(target, fuse=pipeline == "fused", out_of_range=out_of_range)
    if isinstance(pipeline, str) and ":" not in pipeline and pipeline not in PIPELINES:
        raise UsageError(
            f"unknown pipeline {pipeline!r}: choose from {', '.join(PIPELINES)}, or name a Pass "
            "as FILE.py:NAME or MODULE:NAME"
        )
    given = relax.get_default_pipeline(target) if pipeline == "stock" else pipeline
    passes = own_passes(given, target, out_of_range)

    def transform(mod: tvm.IRModule, _: Any) -> tvm.IRModule:
        before = mod.clone()
        for each in passes:  # A Sequential would skip those above the context's opt_level.
            mod = each(mod)
        form = Form.of(mod)
        if must_apply and form is not Form.GRAPH:
            raise UsageError(
                "out_of_range is for the kernels that relax-fuse adds to a pipeline, and this one "
                "is whole; give it to get_pipeline instead"
            )
        if form is Form.GRAPH and (flaw := flaw_in(mod, before)):
            raise RuntimeError(flaw)
        return mod if form is Form.VM else Finish(target, out_of_range=out_of_range)(mod)

    return tvm.transform.module_pass(transform, opt_level=0, name=WHOLE)


def Finish(target: Target, *, fuse: bool = True, **options: Any) -> Pass:
    """The part of our pipeline that a module has yet to go through."""

    def transform(mod: tvm.IRModule, _: Any) -> tvm.IRModule:
        form = Form.of(mod)
        if form is Form.GRAPH:
            return get_pipeline(target, fuse=fuse, **options)(mod)
        if form is Form.VM:
            return relax.transform.AttachGlobalSymbol()(mod)
        rest = [ScheduleRemaining(target, **options), *lowering_passes(target)]
        with target:
            return tvm.transform.Sequential(rest)(mod)

    return tvm.transform.module_pass(transform, opt_level=0, name=FINISH)


def flaw_in(graph: tvm.IRModule, original: tvm.IRModule) -> str | None:
    """Why what has become of `original` cannot stand in for it, whatever it computes."""
    try:
        relax.analysis.well_formed(graph)
    except (RuntimeError, TypeError, ValueError) as error:
        if relax.analysis.check_well_formed(original):
            return f"the module is no longer well formed: {str(error).splitlines()[0]}"
    if "main" not in original:
        return None
    if "main" not in graph:
        return "the module no longer has a function named main"
    had, has = len(original["main"].params), len(graph["main"].params)
    return None if had == has else f"main now takes {has} parameter(s), where it took {had}"
