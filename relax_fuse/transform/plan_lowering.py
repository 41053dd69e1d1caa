"""Lowers a plan to Relax: each step becomes a binding."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import tvm
from tvm import relax

from relax_fuse.guard.generated.known_indices import refuse_known_bad_indices
from relax_fuse.guard.generated.overwrites import guard_order
from relax_fuse.ir.exchange import Exchange
from relax_fuse.ir.value import Tensor
from relax_fuse.kinds.kernel import Kernel
from relax_fuse.lower.kernel_calls import call_kernel, tensor_type
from relax_fuse.plan.capacities import Capacities
from relax_fuse.plan.steps import Branch, Kept, Linked, Named, Plan, Step
from relax_fuse.schedules.dispatch import schedule_kernel
from relax_fuse.target.options import Options

from .collective_calls import CollectiveCalls
from .repairs.written_constants import copy_of


@dataclass
class PlanLowering:
    plan: Plan
    mod: tvm.IRModule
    builder: relax.BlockBuilder
    options: Options
    capacities: Capacities
    #: A branch may never be taken, so a bad index in one waits for the run.
    is_branch: bool = False

    def body(self) -> relax.SeqExpr:
        self._exprs = dict(self.plan.sources)
        self._bindings: list[relax.Binding] = []
        if self.options.guard:
            guard_order(self.plan)
        for step in self.plan.steps:
            self._step(step)
        for version in self.plan.unreturned:
            # To TVM a write is pure, and would be dropped if nothing used its result.
            use = relax.ExternFunc("vm.builtin.copy")
            self._bind("kept", relax.Call(use, [self._fetch(version)], ty_args=[relax.AnyType()]))
        return relax.SeqExpr([relax.BindingBlock(self._bindings)], self.plan.result)

    @functools.cached_property
    def _collectives(self) -> CollectiveCalls:
        return CollectiveCalls(self.mod, self.plan.steps, self.capacities, self._bind, self._fetch)

    @functools.cached_property
    def _writes(self) -> bool:
        kept = (step.binding.value for step in self.plan.steps if isinstance(step, Kept))
        in_place = tvm.ir.Op.get("relax.call_tir_inplace")
        return any(isinstance(call, relax.Call) and call.op == in_place for call in kept)

    def _step(self, step: Step) -> None:
        if isinstance(step, Kernel | Linked) and not self.is_branch:
            refuse_known_bad_indices(step if isinstance(step, Kernel) else step.kernel)
        match step:
            case Kernel():
                inputs = {tensor: self._fetch(tensor) for tensor in step.inputs}
                scheduled = schedule_kernel(step, self.options)
                self._define(*call_kernel(self.builder, scheduled, inputs, step.outputs))
            case Linked():
                self._define(*self._collectives.call(self.builder, step, self.options))
            case Exchange():
                self._define(self._collectives.move(step), step.outputs)
            case Named():
                self._name(step.var, self._expr(step.value))
            case Branch():
                sides = (replace(self, plan=x, is_branch=True) for x in (step.then, step.otherwise))
                choice = relax.If(step.condition, *(side.body() for side in sides))
                self._bindings.append(relax.VarBinding(step.var, choice))
            case Kept(is_copied=True):
                copy = self.builder.normalize(copy_of(self._bind("view", step.binding.value)))
                self._bindings.append(relax.VarBinding(step.binding.var, copy))
            case Kept():
                self._bindings.append(step.binding)

    def _name(self, var: relax.Var, expr: relax.Expr) -> None:
        """We simplify extents, such as max(n, 0), that TVM cannot. An in-place call minds."""
        is_unproven = (
            self._writes and isinstance(expr, relax.Var) and not var.ty.is_base_of(expr.ty)
        )
        self._bindings.append(
            relax.MatchCast(var, expr, var.ty) if is_unproven else relax.VarBinding(var, expr)
        )

    def _define(self, call: relax.Expr, outputs: Sequence[Tensor]) -> None:
        result = self._bind(outputs[0].name, call)
        for at, tensor in enumerate(outputs):
            field = relax.TupleGetItem(result, at) if len(outputs) > 1 else result
            self._exprs[tensor] = self._variable(tensor.name, field)

    def _expr(self, value: Any) -> relax.Expr:
        if isinstance(value, tuple):
            return relax.Tuple([self._expr(field) for field in value])
        return self._fetch(value) if isinstance(value, Tensor) else value

    def _fetch(self, tensor: Tensor) -> relax.Expr:
        if tensor not in self._exprs:
            view = relax.op.reshape(
                self._fetch(self.plan.aliases[tensor]), tensor_type(tensor).shape
            )
            self._exprs[tensor] = self._bind(tensor.name, view)
        self._exprs[tensor] = self._variable(tensor.name, self._exprs[tensor])
        return self._exprs[tensor]

    def _variable(self, name: str, expr: relax.Expr) -> relax.Expr:
        """A field of a tuple needs one before it can be an argument."""
        if not isinstance(expr, relax.TupleGetItem):
            return expr
        whole = self._variable(name, expr.tuple_value)
        return self._bind(name, relax.TupleGetItem(whole, expr.index))

    def _bind(self, name: str, expr: relax.Expr) -> relax.Var:
        expr = self.builder.normalize(expr)
        self._bindings.append(relax.VarBinding(var := relax.Var(name, expr.ty), expr))
        return var
