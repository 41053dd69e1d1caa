"""Gets what could not be fused onto the GPU."""

from __future__ import annotations

from typing import Any

import tvm
from tvm import relax
from tvm.ir.transform import Pass
from tvm.s_tir import dlight
from tvm.target import Target

from relax_fuse.schedules import Gemm, Pointwise, Row, Serial
from relax_fuse.target.options import make_options, resolve_target

from .guarded_dlight import GuardedDlight
from .repairs.stock_kernels import RepairStockKernels
from .require_lifted import RequireLifted


def ScheduleRemaining(target: Target | str, **options: Any) -> Pass:
    """Each op that is left is legalised and scheduled alone."""
    target = resolve_target(target)
    settings = make_options(target, **options)
    rules = [
        rule(
            trap=settings.trap,
            tf32=settings.tf32,
            sm_count=settings.hardware.sm_count,
            guard=settings.guard,
        )
        for rule in (Pointwise, Row, Gemm)
    ]
    passes = [
        RequireLifted(),
        RepairStockKernels(),
        # The reshapes that are left only rename a buffer.
        relax.transform.LegalizeOps(skip_ops=["relax.reshape"]),
        dlight.ApplyDefaultSchedule(*rules),
        GuardedDlight(target),
        dlight.ApplyDefaultSchedule(Serial(trap=settings.trap)),
    ]

    def transform(mod: tvm.IRModule, _: Any) -> tvm.IRModule:
        with target:
            return tvm.transform.Sequential(passes)(mod)

    return tvm.transform.module_pass(transform, opt_level=0, name="relax_fuse.ScheduleRemaining")
