"""Replaces every op that can be lifted by calls of fused, scheduled kernels."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import tvm
from tvm import relax
from tvm.ir.transform import Pass
from tvm.target import Target

from relax_fuse import distributed
from relax_fuse.bridge.attributes import DECLINED_ATTRIBUTE
from relax_fuse.bridge.walks import calls_in, op_name
from relax_fuse.bridge.writes import Writes
from relax_fuse.ir.node import repeatable
from relax_fuse.plan.capacities import Capacities
from relax_fuse.plan.function import Context, plan_function
from relax_fuse.plan.steps import Plan
from relax_fuse.schedules.dispatch import abilities
from relax_fuse.target.options import Options, make_options

from .collective_limits import world_size
from .plan_lowering import PlanLowering
from .store_updates import store_updates


def FuseKernels(target: Target | str, *, fuse: bool = True, **options: Any) -> Pass:
    """With `fuse=False`, no kernel holds more than one op. The options are `get_pipeline`'s."""
    return _lowering("FuseKernels", make_options(target, **options), fuse, only=None)


def LowerRouting(target: Target | str, **options: Any) -> Pass:
    """Gives `route` its counting sort and leaves all other ops, for another pipeline to fuse."""
    return _lowering("LowerRouting", make_options(target, **options), False, only=["moe.route"])


def plan_module(
    mod: tvm.IRModule, target: Target | str | None = None, *, fuse: bool = True, **options: Any
) -> dict[str, Plan]:
    """What `FuseKernels` would make of each function, to be looked at."""
    mod = store_updates(relax.transform.ToNonDataflow()(mod))
    plans = _plans(mod, make_options(target, **options), fuse, only=None)
    return {str(var.name_hint): plan for var, plan in plans.items()}


def _plans(
    mod: tvm.IRModule, options: Options, fuse: bool, only: Collection[str] | None
) -> dict[tvm.ir.GlobalVar, Plan]:
    obstacle = world.obstacle if (world := distributed.current()) else None
    context = Context(
        mod,
        options,
        replace(abilities(options.hardware), adds_atomically=not options.deterministic),
        fuse,
        world_size(mod),
        obstacle,
        Writes(mod),
        only,
    )
    return {
        var: plan_function(func, context)
        for var, func in mod.functions_items()
        if isinstance(func, relax.Function)
        and "Codegen" not in func.attrs
        and (only is None or any(op_name(call) in only for call in calls_in(func)))
    }


def _lowering(name: str, options: Options, fuse: bool, only: Collection[str] | None) -> Pass:
    @repeatable()
    def transform(mod: tvm.IRModule, _: Any) -> tvm.IRModule:
        mod = relax.transform.ToNonDataflow()(mod)
        mod = store_updates(mod) if only is None else mod
        builder = relax.BlockBuilder(mod)
        for var, plan in _plans(mod, options, fuse, only).items():
            old = mod[var]
            body = PlanLowering(plan, mod, builder, options, Capacities(old)).body()
            new = relax.Function(old.params, body, old.ret_ty, old.is_pure, old.attrs, old.span)
            new = (
                new.with_attr("relax.force_pure", True) if plan.unreturned and old.is_pure else new
            )
            declined = [[r.reason, *(op.name for op in r.ops)] for r in plan.refusals]
            builder.update_func(var, new.with_attr(DECLINED_ATTRIBUTE, declined))
        tidy = [
            relax.transform.ConvertToDataflow(min_size=1),
            relax.transform.CanonicalizeBindings(),
            relax.transform.DeadCodeElimination(),
        ]
        return tvm.transform.Sequential(tidy)(relax.transform.Normalize()(builder.get()))

    return tvm.transform.module_pass(transform, opt_level=0, name=f"relax_fuse.{name}")
