"""The passes, put together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax
from tvm.ir.transform import Pass
from tvm.relax.backend.cuda import pipeline as stock
from tvm.s_tir.dlight.base import ScheduleRule
from tvm.target import Target

from .errors import UsageError
from .target.options import resolve_target
from .threads import compiling
from .transform import (
    ApplyRules,
    FuseKernels,
    GroupGatheredWeights,
    Guard,
    Normalize,
    ScheduleRemaining,
    ServeKVCache,
)
from .transform.cached import Recipe, run_cached
from .transform.cuda_graphs import CaptureGraphs, is_asked_for
from .transform.graph_staging import StageForGraphs
from .transform.kv_cache.direct_steps import AddDirectSteps
from .transform.kv_cache.dispatch import DispatchSteps
from .transform.repairs.arithmetic import RepairArithmetic
from .transform.repairs.branch_storage import ScopeBranchStorage
from .transform.repairs.size_classes import RoundUpStorage
from .transform.repairs.unstated_bounds import HideUnstatedBounds
from .transform.require_shapes import RequireShapes
from .transform.simplify_sorts import SimplifySorts


def legalize_passes(
    target: Target | str | None,
    *,
    fuse: bool = True,
    rules: Sequence[ScheduleRule] = (),
    **options: Any,
) -> list[Pass]:
    """Stands in for `tvm.relax.backend.cuda.pipeline.legalize_passes`.

    After these, every op is a call of a scheduled PrimFunc. The options are `get_pipeline`'s.
    """
    target = resolve_target(target)
    remaining = ScheduleRemaining(target, **options)
    return [
        Normalize(),
        *([ApplyRules(target, rules, **options)] if rules else []),
        *([SimplifySorts(), GroupGatheredWeights()] if fuse else []),
        FuseKernels(target, fuse=fuse, **options),
        ServeKVCache(target, fuse=fuse, **options),
        Guard(remaining) if options.get("guard", True) else remaining,
        RepairArithmetic(),
        HideUnstatedBounds(),
    ]


def lowering_passes(target: Target, *, cuda_graph: bool = False) -> list[Pass]:
    """From calls of scheduled PrimFuncs to the VM's form."""
    captures, rewrite_calls = cuda_graph or is_asked_for(), relax.transform.CallTIRRewrite()
    passes = [
        RequireShapes(),
        relax.transform.ToNonDataflow(),
        relax.transform.RemovePurityChecking(),
        StageForGraphs(rewrite_calls) if captures else rewrite_calls,
    ]
    for finalize in stock.finalize_passes(target):
        name = finalize.info.name
        is_replaced = captures and name == "RewriteCUDAGraph"
        passes += [CaptureGraphs(), DispatchSteps()] if is_replaced else [finalize]
        passes += [ScopeBranchStorage()] * (name == "StaticPlanBlockMemory")
        passes += [RoundUpStorage()] * (name == "LowerAllocTensor")
    return passes


def get_pipeline(target: Target | str | None, *, cuda_graph: bool = False, **options: Any) -> Pass:
    """The whole pipeline, for `tvm.compile(mod, target, relax_pipeline=...)`.

    Options:
        fuse: False keeps one op to a kernel, which is the program that `check` compares with.
        out_of_range: what an index does that is outside its axis even after a negative one has
            wrapped: "trap" (the default) makes it an error, and "clamp" takes the nearest end.
        tf32: True lets float32 matmuls use tensor cores, with operands cut to 10 mantissa bits.
        deterministic: True has scatters add their floats in a fixed order, so that runs agree.
        sm_count: how many SMs kernels plan for. The default is all that the GPU has.
        guard: False skips the static guard, which raises `GuardError` for a kernel that no longer
            reads or writes what its definition does.
        rules: dlight rules, which are offered each op and PrimFunc before anything is fused.
        cuda_graph: True captures kernels at a function's first call, and replays them after.
    """
    if not isinstance(cuda_graph, bool):
        raise UsageError(f"cuda_graph must be True or False, not {cuda_graph!r}")
    resolved = resolve_target(target)
    passes = legalize_passes(resolved, **options)

    def transform(mod: tvm.IRModule, _: Any) -> tvm.IRModule:
        with compiling(), resolved:
            if cuda_graph or is_asked_for():
                mod = AddDirectSteps(resolved, **options)(mod)
            planned = run_cached(passes, Recipe(lambda: mod), resolved, **options)
            lowering = lowering_passes(resolved, cuda_graph=cuda_graph)
            return tvm.transform.Sequential(lowering)(planned)

    return tvm.transform.module_pass(transform, opt_level=0, name="relax_fuse.pipeline")
