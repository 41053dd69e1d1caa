"""Says where a function's lifted tensors lie, if any is written in place."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tvm import relax

from relax_fuse.bridge.ownership import Ownership
from relax_fuse.bridge.walks import is_plumbing
from relax_fuse.bridge.writes import Writes, declared_operands
from relax_fuse.ir.stage import Stage
from relax_fuse.ir.value import Tensor
from relax_fuse.lift.bindings import BindingLifter, Lifted

from .updates import Surroundings, write_in_place
from .views import live_stages

#: A binding, and None if it stays as it is.
Lifting = tuple[relax.Binding, Lifted | None]

_GIVE_FRESH_TENSORS = ("relax.call_tir", "relax.call_dps_packed")


@dataclass(frozen=True)
class Storage:
    steps: Sequence[Lifting]
    #: The version of a parameter that each of these is.
    homes: Mapping[Tensor, Tensor] = field(default_factory=dict)
    #: These share their storage with no view.
    pinned: Collection[Tensor] = ()


def lift_bindings(
    body: relax.SeqExpr,
    params: Sequence[relax.Var],
    writes: Writes,
    lift: Callable[[relax.Binding, int], Lifted | None],
) -> tuple[Sequence[Lifting], set[relax.Var]]:
    """Lifts all that has no effects, and the *tame* in-place calls: those that are the last to use
    what they overwrite. Also returns the variables of the tame calls."""
    bindings = [binding for block in body.blocks for binding in block.bindings]
    has_writes = any(declared_operands(binding.value) for binding in bindings)
    ownership, tame = Ownership(params, body, writes) if has_writes else None, set()
    steps = []
    for position, binding in enumerate(bindings):
        if ownership and declared_operands(binding.value) and ownership.pass_on(binding, position):
            tame.add(binding.var)
        is_free = binding.var in tame or not writes.has_effects(binding.value)
        steps.append((binding, lift(binding, position) if is_free else None))
    return steps, tame


def plan_storage(
    steps: Sequence[Lifting],
    result: relax.Expr,
    params: Sequence[relax.Var],
    lifter: BindingLifter,
    writes: Writes,
    *,
    fuse: bool,
    trap: bool,
) -> Storage:
    stages = [stage for _, lifted in steps if lifted for stage in lifted.stages]
    # What an in-place call that stays has written may be a parameter too.
    kept = [x.var for x, lifted in steps if params and not lifted and declared_operands(x.value)]
    finals = _finals(steps, {x for var in (*params, *kept) for x in lifter.tensors_of(var)})
    if not finals and not any(stage.update for stage in stages):
        return Storage(steps)
    # A tuple of results that holds more than tensors stays, but hands them to no op.
    is_packing = bool(steps) and is_plumbing(last := steps[-1][0]) and last.var.same_as(result)
    handed = _handed(steps[:-1] if is_packing else steps, lifter, writes)
    returned = set(_tensors_in(last.value if is_packing else result, lifter))
    fresh = {
        tensor
        for binding, lifted in steps
        if not lifted
        and not writes.may_retain(binding)
        and binding.value.op.name in _GIVE_FRESH_TENSORS
        for tensor in lifter.tensors_of(binding.var)
    }
    around = Surroundings(finals, handed, returned, fresh)
    writing = write_in_place(stages, around, fuse=fuse, trap=trap)
    if not writing.stages and not finals:
        return Storage(steps)
    stages = [new for stage in stages for new in writing.stages.get(stage, [stage])]
    wanted = {writing.homes.get(tensor, tensor) for tensor in (*returned, *finals)}
    live = set(live_stages(stages, {*wanted, *handed}))

    def rewritten(lifted: Lifted) -> Lifted:
        parts = (
            new
            for x in lifted.parts
            for new in (writing.stages.get(x, [x]) if isinstance(x, Stage) else [x])
        )
        return replace(lifted, parts=[x for x in parts if not isinstance(x, Stage) or x in live])

    pinned = {stage.base for stage in live if stage.base}
    # What outlives the call, or meets an op that may write, must not be a view of a parameter.
    pinned |= {version for tensor, version in writing.homes.items() if tensor in handed}
    if finals:
        pinned |= {*returned, *(tensor for tensor in handed if handed[tensor] == math.inf)}
    return Storage(
        [(x, lifted and rewritten(lifted)) for x, lifted in steps], writing.homes, pinned
    )


def _finals(steps: Sequence[Lifting], params: Collection[Tensor]) -> dict[Tensor, Tensor]:
    """The last result of each chain of in-place calls that starts at a parameter, with that."""
    finals = {param: param for param in params}
    for _, lifted in steps:
        for new, old in lifted.replaced.items() if lifted else ():
            if old in finals:
                finals[new] = finals.pop(old)
    return {final: param for final, param in finals.items() if final is not param}


def _handed(steps: Sequence[Lifting], lifter: BindingLifter, writes: Writes) -> dict[Tensor, float]:
    handed: dict[Tensor, float] = {}
    for position, (binding, lifted) in enumerate(steps):
        if lifted:
            # A collective may read its source as late as its result's reader.
            tensors = [
                x for part in lifted.parts if not isinstance(part, Stage) for x in part.inputs
            ]
            last = math.inf
        else:
            tensors = _tensors_in(binding.value, lifter)
            last = (
                math.inf
                if writes.may_retain(binding) or writes.has_effects(binding.value)
                else position
            )
        handed |= {tensor: max(handed.get(tensor, 0), last) for tensor in tensors}
    return handed


def _tensors_in(expr: relax.Expr, lifter: BindingLifter) -> list[Tensor]:
    return [tensor for var in relax.analysis.free_vars(expr) for tensor in lifter.tensors_of(var)]
