"""Which kernels a pipeline makes of a module."""

from __future__ import annotations

from typing import Any

import tvm
from tvm.target import Target

from relax_fuse.errors import UsageError
from relax_fuse.pipeline import legalize_passes
from relax_fuse.report import Report, read_report
from relax_fuse.target.options import resolve_target, traps
from relax_fuse.threads import compiling

from .pass_trace import PassTrace
from .pipelines import OUR_PIPELINES, Form, resolve_pipeline


def explain(
    mod: tvm.IRModule,
    target: Target | str | None = None,
    *,
    pipeline: Any = "fused",
    **options: Any,
) -> Report:
    """The kernels that `mod` compiles to, and what was left unfused and why.

    `pipeline` is as for `run`. The options are `get_pipeline`'s.
    """
    return read_report(with_kernels(mod, target, pipeline, **options))


@compiling()
def with_kernels(
    mod: tvm.IRModule, target: Target | str | None, pipeline: Any, **options: Any
) -> tvm.IRModule:
    """`mod` once its kernels are made, and still as a graph unless the pipeline hides that step."""
    if not isinstance(mod, tvm.IRModule):
        raise UsageError(f"explain takes an IRModule, not a {type(mod).__name__}")
    if pipeline in OUR_PIPELINES:
        passes = legalize_passes(target, **{"fuse": pipeline == "fused", **options})
        return tvm.transform.Sequential(passes)(mod)
    out_of_range = options.pop("out_of_range", "trap")
    if options:
        raise UsageError(f"{next(iter(options))} is an option of the pipelines fused and unfused")
    resolved, trace = resolve_target(target), PassTrace()
    whole = resolve_pipeline(pipeline, resolved, out_of_range, must_apply=not traps(out_of_range))
    try:
        with resolved:
            lowered = trace.run(whole, mod)
    except Exception as error:
        if culprit := trace.culprit():
            error.add_note(f"in the pass {culprit}")
        raise
    graph = [each.result for each in trace.changes if Form.of(each.result) is Form.GRAPH][-1:]
    return graph[0] if graph and read_report(graph[0]) == read_report(lowered) else lowered
