"""Assertions for tests of graphs that should fuse."""

from collections.abc import Sequence
from typing import Any

import tvm

from .checker import check
from .report import Report
from .runner.explanation import explain


def assert_fused(
    mod: tvm.IRModule,
    inputs: Sequence[Any] | None = None,
    *,
    pipeline: Any = "fused",
    kernels: int | Sequence[str] | None = None,
    device: str = "auto",
    target: tvm.target.Target | str | None = None,
    out_of_range: str = "trap",
    aim: float = 1 / 16,
) -> Report:
    """Asserts that `mod` gives the right values when fused, and that it fuses as `kernels` says.

    `kernels` is a count, or the kinds of the kernels in launch order. `pipeline` may be a pass of
    your own, which ours then follow. `aim` is less than `check`'s, since a suite makes many such
    calls. Returns the report.
    """
    __tracebackhide__ = True
    result = check(
        mod,
        inputs,
        pipeline=pipeline,
        device=device,
        target=target,
        isolate=False,
        quiet=True,
        out_of_range=out_of_range,
        aim=aim,
    )
    if not result.ok:
        details = [finding.details for finding in result.findings if finding.kind != "compile"]
        raise AssertionError("\n".join([str(result), *details]).rstrip())
    report = result.report or explain(mod, target, pipeline=pipeline)
    made = [kernel.kind for kernel in report.kernels]
    if kernels is not None and (
        len(made) != kernels if isinstance(kernels, int) else made != list(kernels)
    ):
        raise AssertionError(f"expected kernels {kernels}, got {len(made)}: {made}\n{report}")
    return report
