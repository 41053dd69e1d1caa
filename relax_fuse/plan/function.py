"""Plans a whole function: lifts its bindings, groups the stages, and places the exchanges."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import tvm
from tvm import relax

from relax_fuse.bridge.walks import op_name
from relax_fuse.bridge.writes import Writes, declared_operands
from relax_fuse.ir import verifier
from relax_fuse.ir.exchange import Exchange
from relax_fuse.ir.ordering import Ranked
from relax_fuse.ir.stage import SourceOp, Stage
from relax_fuse.ir.value import Tensor
from relax_fuse.kinds.kernel import Kernel
from relax_fuse.kinds.siblings import SiblingKernel
from relax_fuse.lift.bindings import Lifted, leaves
from relax_fuse.lift.collectives import CollectiveLifter, is_collective
from relax_fuse.lift.legalize import Legalizer
from relax_fuse.lift.tir.expressions import NotLiftable, Symbols
from relax_fuse.target.options import Options

from .abilities import Abilities
from .capacities import Capacities
from .overwrites import save_old_values
from .placement import place_exchanges
from .planner import group_stages
from .refusal import Refusal, still_apart
from .settled import mark_settled
from .siblings import join_siblings
from .steps import Branch, Kept, Named, Plan, Step
from .storage import lift_bindings, plan_storage
from .traffic import with_bytes_saved
from .verifier import verify_plan


@dataclass(frozen=True)
class Context:
    """What the functions of a module are planned with."""

    mod: tvm.IRModule
    options: Options
    abilities: Abilities
    #: Whether a kernel may hold more than one op.
    fuse: bool
    ranks: int
    #: Why the ranks cannot reach each other's memory, if they cannot.
    peer_obstacle: str | None
    writes: Writes
    #: If given, all other ops stay as they are.
    only: Collection[str] | None = None
    legalizer: Legalizer = field(default_factory=Legalizer)


def plan_function(func: relax.Function, context: Context) -> Plan:
    """`func` must have no dataflow blocks."""
    symbols = Symbols()
    for param in func.params:
        symbols.declare_extents(relax.analysis.tir_vars_in_type(param.ty))
    return _Sequence(context, symbols, Capacities(func)).plan(func.body, func.params)


class _Sequence:
    """One straight line of bindings.

    Lifted ops wait in `_pending`. When a binding that stays needs some of them, those and their
    producers become kernels; the rest keep waiting for later consumers to fuse with. An exchange
    with other ranks needs its source likewise, and joins its neighbours once all are planned.
    """

    def __init__(self, context: Context, symbols: Symbols, capacities: Capacities) -> None:
        self._context, self._symbols, self._capacities = context, symbols, capacities
        self._lifter = CollectiveLifter(
            context.mod, symbols, context.legalizer, context.ranks, capacities.largest
        )
        self._refusals: list[Refusal] = []
        self._steps: list[Step] = []
        self._aliases: dict[Tensor, Tensor] = {}
        self._pending: dict[Tensor, Stage] = {}
        self._readers: dict[Tensor, list[Stage]] = {}
        self._exposed: set[Tensor] = set()
        #: Tensors that may be written in place.
        self._written: set[Tensor] = set()
        #: The version of a parameter that each of these is.
        self._homes: Mapping[Tensor, Tensor] = {}
        #: The in-place calls that stay, but change nothing that is seen except as their results.
        self._tame: Collection[relax.Var] = ()
        self._rebound: set[relax.Var] = set()
        #: What collectives compute themselves, since the last exchange.
        self._due: list[Tensor] = []

    def plan(self, body: relax.SeqExpr, params: Sequence[relax.Var] = ()) -> Plan:
        context = self._context
        steps, self._tame = lift_bindings(body, params, context.writes, self._try_lift)
        storage = plan_storage(
            steps,
            body.body,
            params,
            self._lifter,
            context.writes,
            fuse=context.fuse,
            trap=context.options.trap,
        )
        steps, self._homes, self._written = storage.steps, storage.homes, set(storage.pinned)
        for part in (part for _, lifted in steps if lifted for part in lifted.parts):
            if isinstance(part, Stage):
                for operand in part.operands:
                    self._readers.setdefault(operand, []).append(part)
            else:
                self._exposed.update(part.inputs)
        for expr in [*(binding.value for binding, lifted in steps if lifted is None), body.body]:
            self._exposed.update(
                t for value in self._lifted_uses(expr).values() for t in leaves(value)
            )
        made = [(b.var, lifted.value) for b, lifted in steps if lifted and op_name(b.value)]
        for name, value in [*made, *((x, t) for t, x in self._lifter.sources.items())]:
            self._written.update(leaves(value) if name in self._context.writes else [])
        for binding, lifted in steps:
            if lifted is None:
                self._keep(binding)
            elif is_collective(binding.value) or lifted.stages != lifted.parts:
                self._add_parts(lifted)
            elif self._context.fuse:
                self._pending |= {stage.result: stage for stage in lifted.stages}
            else:
                needed = [
                    x
                    for x in leaves(lifted.value)
                    if x not in self._homes or self._is_read(x, lifted)
                ]
                self._emit(lifted.stages, needed)
        updated = [version for version in self._homes.values() if version.overwrites]
        self._provide(body.body, updated)
        stages = [stage for _, lifted in steps if lifted for stage in lifted.stages]
        ordered, refusals = save_old_values(self._steps, self._lifter.twins)
        placed = place_exchanges(ordered, self._aliases, self._is_fused)
        sources, refusals = self._lifter.sources, [*self._refusals, *refusals]
        if context.fuse:
            placed = join_siblings(placed, self._aliases | self._lifter.twins, context.abilities)
            placed = mark_settled(placed, sources, params)
            refusals = still_apart(refusals, (x for x in placed if isinstance(x, SiblingKernel)))
        plan = Plan(stages, placed, sources, self._aliases, refusals, body.body, updated)
        if verifier.is_on:
            verify_plan(plan)
        return plan

    def _is_read(self, tensor: Tensor, maker: Lifted) -> bool:
        return any(reader not in maker.stages for reader in self._readers.get(tensor, ()))

    def _try_lift(self, binding: relax.Binding, position: int) -> Lifted | None:
        name, only = op_name(binding.value), self._context.only
        is_plumbing = isinstance(binding.value, relax.Var | relax.Tuple | relax.TupleGetItem)
        if (
            not (name or is_plumbing)
            or (only is not None and name not in only)
            or not _holds_tensors(binding.var.ty)
        ):
            return None
        source = SourceOp(position, name or "", binding.var.name)
        try:
            return self._lifter.lift(binding, source)
        except NotLiftable as obstacle:
            if name:
                self._refusals.append(Refusal((source,), str(obstacle)))
            return None

    def _add_parts(self, lifted: Lifted) -> None:
        for part in lifted.parts:
            if isinstance(part, Kernel):
                self._flush(part.inputs)
                self._steps.append(part)
            elif isinstance(part, Exchange):
                # A sum over what peers sent cannot wait beyond the next exchange.
                self._flush([*self._due, part.source])
                self._due = []
                self._steps.append(part)
            elif self._context.fuse:
                self._pending[part.tensor] = part
                self._due.append(part.tensor)
            else:
                self._emit([part], [part.tensor])

    def _is_fused(self, exchange: Exchange) -> bool:
        context = self._context
        hardware, obstacle = context.options.hardware, context.peer_obstacle
        if reason := context.fuse and self._capacities.objection(exchange, hardware, obstacle):
            refusal = Refusal((exchange.op,), f"it runs through the process group, as {reason}")
            self._refusals += [refusal] if refusal not in self._refusals else []
        return context.fuse and not reason

    def _lifted_uses(self, expr: relax.Expr) -> dict[relax.Var, Any]:
        values = self._lifter.values
        used = (var for var in relax.analysis.free_vars(expr) if var in values)
        return {var: self._at_home(values[var]) for var in used}

    def _at_home(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self._at_home, value))
        return self._homes.get(value, value) if isinstance(value, Tensor) else value

    def _keep(self, binding: relax.Binding) -> None:
        value, writes = binding.value, self._context.writes
        is_fence = writes.has_effects(value)
        if binding.var in self._tame:
            self._flush(self._pending_readers(declared_operands(value).values()))
        elif is_fence:
            # It may write to any tensor, so no read can move past it.
            self._flush(list(self._pending))
        self._provide(value)
        if isinstance(value, relax.If):
            then, otherwise = (
                _Sequence(self._context, self._symbols, self._capacities).plan(side)
                for side in (value.true_branch, value.false_branch)
            )
            self._refusals += [*then.refusals, *otherwise.refusals]
            self._steps.append(Branch([], is_fence, binding.var, value.cond, then, otherwise))
        else:
            is_copied = _is_shaped_view(binding) and (
                binding.var in writes or value.args[0] in writes
            )
            self._steps.append(Kept([], is_fence, binding, is_copied))

    def _pending_readers(self, operands: Iterable[relax.Expr]) -> list[Tensor]:
        lifter, variables = self._lifter, relax.analysis.free_vars(relax.Tuple(list(operands)))
        tensors = {tensor for var in variables for tensor in lifter.tensors_of(var)}
        tensors |= {
            *map(self._at_home, tensors),
            *(x for x in lifter.twins if lifter.twins[x] in tensors),
        }
        return [stage.result for tensor in tensors for stage in self._readers.get(tensor, ())]

    def _provide(self, expr: relax.Expr, besides: Sequence[Tensor] = ()) -> None:
        """Binds the lifted variables that `expr` uses."""
        uses = {
            var: value for var, value in self._lifted_uses(expr).items() if var not in self._rebound
        }
        self._flush([*leaves(tuple(uses.values())), *besides])
        self._steps += [Named(leaves(value), False, var, value) for var, value in uses.items()]
        self._rebound.update(uses)

    def _flush(self, tensors: list[Tensor]) -> None:
        """Emits kernels for `tensors` and all that they are made from."""
        wanted = {tensor for tensor in tensors if tensor in self._pending}
        if not wanted:
            return
        overwritten: set[Tensor] = set()
        for stage in reversed(self._pending.values()):
            if stage.result in wanted or not overwritten.isdisjoint(stage.operands):
                wanted.update([stage.result, *stage.operands])
                overwritten.update([stage.base] if stage.base else [])
        # A sort's values and its places come from one kernel, whichever is needed first.
        sorts = [x for x in self._pending.values() if isinstance(x.ordered, Ranked) and not x.base]
        sorted_now = {frozenset(x.operands) for x in sorts if x.result in wanted}
        wanted.update(x.result for x in sorts if frozenset(x.operands) in sorted_now)
        stages = [self._pending.pop(t) for t in list(self._pending) if t in wanted]
        batch = set(stages)
        needed = [
            stage.tensor
            for stage in stages
            if stage.tensor in self._exposed
            or not batch.issuperset(self._readers.get(stage.tensor, ()))
        ]
        self._emit(stages, needed)

    def _emit(self, stages: list[Stage], needed: list[Tensor]) -> None:
        context = self._context
        planned = group_stages(
            stages, set(needed), context.abilities, trap=context.options.trap, pinned=self._written
        )
        self._refusals += planned.refusals
        self._steps += with_bytes_saved(stages, planned.kernels)
        self._aliases |= planned.aliases


def _is_shaped_view(binding: relax.Binding) -> bool:
    """A reshape that is not lifted runs as a view of its operand."""
    value = binding.value
    is_reshape = isinstance(value, relax.Call) and value.op == tvm.ir.Op.get("relax.reshape")
    return is_reshape and isinstance(value.ty.shape, relax.ShapeExpr)


def _holds_tensors(ty: Any) -> bool:
    if isinstance(ty, relax.TupleType):
        return len(ty.fields) > 0 and all(map(_holds_tensors, ty.fields))
    return isinstance(ty, relax.TensorType)
