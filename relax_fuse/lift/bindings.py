"""Lifts the bindings of a Relax function, one at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import starmap
from typing import Any

import tvm
from tvm import relax, tirx

from relax_fuse.bridge.walks import collect
from relax_fuse.ir import dtypes
from relax_fuse.ir.exchange import Exchange
from relax_fuse.ir.index import ONE, ZERO
from relax_fuse.ir.node import Node, Rewriter
from relax_fuse.ir.stage import SourceOp, Stage, define
from relax_fuse.ir.value import Const, Load, Tensor, cast, const, index_value, keeping_lookups, load
from relax_fuse.kinds.kernel import Kernel
from relax_fuse.kinds.routing import MAPS, RoutingKernel

from .definitions.catalogue import objection_to, own_definition
from .definitions.definition import Definition
from .legalize import Legalizer, computes_widened
from .tir.blocks import lift
from .tir.expressions import NotLiftable, Symbols, dtype_of

_LONGEST_RANGE = 1 << 16
#: Larger constants of integers are weights, and are not copied to be looked at.
_MOST_KNOWN_INDICES = 1 << 18


Part = Stage | Kernel | Exchange


@dataclass(frozen=True)
class Lifted:
    """`value` is a tensor, or a nested tuple of them. `parts` define the new ones, in order."""

    value: Any
    parts: Sequence[Part]
    #: For an in-place call, the operand that each of these results replaces.
    replaced: Mapping[Tensor, Tensor] = field(default_factory=dict)

    @property
    def stages(self) -> list[Stage]:
        return [part for part in self.parts if isinstance(part, Stage)]


def leaves(value: Any) -> list[Tensor]:
    if isinstance(value, tuple):
        return [leaf for field in value for leaf in leaves(field)]
    return [value] if isinstance(value, Tensor) else []


class BindingLifter:
    """`values` says what lifted variables hold; `sources` where the tensors from outside are."""

    def __init__(self, mod: tvm.IRModule, symbols: Symbols, legalizer: Legalizer) -> None:
        self.values: dict[relax.Var, Any] = {}
        self.sources: dict[Tensor, relax.Expr] = {}
        self._mod, self._symbols, self._legalizer = mod, symbols, legalizer
        self._outside: dict[Any, Any] = {}
        self._scalars: dict[Tensor, Const] = {}
        self._ranges: dict[Tensor, tuple[int, int]] = {}
        self._vouched_for: dict[tuple[Tensor, int], Tensor] = {}
        self._stages: list[Stage] = []
        self._replaced: dict[Tensor, Tensor] = {}

    @property
    def twins(self) -> dict[Tensor, Tensor]:
        """Tensors from outside that are another, of which more is known."""
        return {known: plain for (plain, _), known in self._vouched_for.items()}

    def tensors_of(self, var: relax.Var) -> list[Tensor]:
        """Those that it holds, as far as lifted ops have made or met them."""
        return leaves(self.values.get(var) or self._outside.get(var))

    def lift(self, binding: relax.VarBinding, source: SourceOp) -> Lifted:
        """Raises `NotLiftable` if the binding must stay as it is."""
        self._stages, self._replaced = [], {}
        if source.name == "moe.route":
            return self._routing(binding, source)
        value = self._bound_value(binding, self._mod, self.values, source)
        self.values[binding.var] = value
        return Lifted(
            value, [self._with_constants(stage) for stage in self._stages], self._replaced
        )

    def _routing(self, binding: relax.VarBinding, source: SourceOp) -> Lifted:
        """Its readers may know what its maps can hold."""
        ids, _, alignment, _ = (self._argument(arg, self.values) for arg in binding.value.args)
        fields = zip(MAPS, binding.var.ty.fields, strict=True)
        slot_of, expert_of, token_of, entry_of, start, *ends = starmap(self._tensors, fields)
        experts = replace(expert_of, rows_named=start.size, padded_runs=int(alignment))
        self.values[binding.var] = maps = (
            replace(slot_of, points_into=experts, rows_named=experts.size),
            experts,
            replace(token_of, rows_named=slot_of.shape[0]),
            replace(entry_of, rows_named=slot_of.size),
            start,
            *ends,
        )
        kernel = RoutingKernel((), (), (source,), ids=ids, maps=maps, block_rows=int(alignment))
        return Lifted(maps, [kernel])

    def _with_padded_runs(self, experts: Tensor, run: int, source: SourceOp) -> Tensor:
        """A grouped product vouches for the layout of a map that comes from no routing in sight."""
        if experts.padded_runs and experts.padded_runs % run == 0:
            return experts
        known = replace(experts, padded_runs=run)
        if experts in self.sources:
            known = self._vouched_for.setdefault((experts, run), known)
            self.sources[known] = self.sources[experts]
        else:
            self._stages.append(define(known, lambda at: load(experts, at), source))
        return known

    def _with_constants(self, stage: Stage) -> Stage:
        """Computes scalars and ranges of integers, rather than loading them."""

        def visit(node: Node) -> Node:
            if not isinstance(node, Load):
                return node
            if node.tensor in self._ranges:
                start, step = self._ranges[node.tensor]
                return cast(index_value(node.offset * step + start), node.dtype)
            return keeping_lookups(self._scalars.get(node.tensor, node), node.indices)

        rewrite = Rewriter(visit=visit)
        update = stage.update and stage.update.rewritten(rewrite)
        return replace(stage, body=rewrite(stage.body), update=update)

    def _bound_value(
        self,
        binding: Any,
        mod: tvm.IRModule,
        scope: dict[Any, Any],
        source: SourceOp,
        result: Any = None,
        approximate: bool = False,
    ) -> Any:
        """`result`, where given, holds the tensors that a call should define."""
        expr = binding.value
        if not isinstance(binding, relax.VarBinding):
            raise NotLiftable("its shape depends on data")
        if not isinstance(expr, relax.Call):
            return self._argument(expr, scope)
        if not isinstance(expr.op, tvm.ir.Op):
            raise NotLiftable("it calls a function")
        if result is None:
            result = self._tensors(source.result, binding.var.ty)
        if expr.op.name in ("relax.call_tir", "relax.call_tir_inplace"):
            self._call_tir(mod[expr.args[0]], expr, scope, result, source, approximate)
        elif scope is self.values:
            self._call_op(expr, result, source)
        else:
            raise NotLiftable("TVM has no TIR for it")
        return result

    def _call_tir(
        self, func: Any, call: Any, scope: Any, result: Any, source: SourceOp, approximate: bool
    ) -> None:
        arguments = [
            self._scalars.get(arg, arg) if isinstance(arg, Tensor) else self._number(arg)
            for arg in self._argument(call.args[1], scope)
        ]
        outputs = leaves(result)
        places = map(int, getattr(call.attrs, "inplace_indices", [-1] * len(outputs)))
        overwritten = {at: new for at, new in zip(places, outputs, strict=True) if at >= 0}
        arguments += [new for new in outputs if new not in overwritten.values()]
        stages = lift(
            func, arguments, outputs, source, approximate=approximate, overwritten=overwritten
        )
        for at, new in overwritten.items():
            self._replaced[new] = old = self._argument(call.args[1].fields[at], scope)
            is_shared = sum(argument is old for argument in arguments) > 1
            if is_shared and len(collect(tirx.BufferStore, func.body)) > 1:
                raise NotLiftable(f"it may read {old.name}, which it overwrites, by another name")
        self._stages += stages

    def _number(self, expr: Any) -> Any:
        if isinstance(expr, tuple) or not tvm.ir.is_prim_expr(expr):
            raise NotLiftable("an argument is neither a tensor nor a number")
        return self._symbols.scalar(expr)

    def _call_op(self, call: relax.Call, result: Any, source: SourceOp) -> None:
        if all(tensor.size is ZERO for tensor in leaves(result)):
            self._stages += [define(t, lambda _: const(0, "bool"), source) for t in leaves(result)]
            return
        args = [self._argument(arg, self.values) for arg in call.args]
        if source.name == "moe.grouped_matmul":
            args[2] = self._with_padded_runs(args[2], int(args[3]), source)
        defined = Definition(args, call.attrs, leaves(result), source, self._symbols, self._stages)
        if objection := objection_to(call, defined.result.dtype):
            raise defined.refusal(objection)
        if definition := own_definition(call):
            return definition(defined)

        try:
            legalized = self._legalizer.legalize(call, args)
        except (AssertionError, RuntimeError, TypeError, ValueError) as error:
            raise defined.refusal(f"is beyond TVM's lowering: {error}") from error
        main = legalized["main"]
        scope = dict(zip(main.params, leaves(tuple(args)), strict=True))
        is_narrow = all(tensor.dtype in dtypes.NARROW_FLOATS for tensor in leaves(result))
        approximate = is_narrow and computes_widened(call)
        bindings = [binding for block in main.body.blocks for binding in block.bindings]
        if not bindings or not isinstance(bindings[-1].value, relax.Call):
            raise NotLiftable("TVM has no TIR for it")
        for binding in bindings:
            wanted = result if binding.same_as(bindings[-1]) else None
            scope[binding.var] = self._bound_value(
                binding, legalized, scope, source, wanted, approximate
            )

    def _argument(self, expr: Any, scope: dict[Any, Any]) -> Any:
        if isinstance(expr, relax.Tuple):
            return tuple(self._argument(field, scope) for field in expr.fields)
        if isinstance(expr, relax.TupleGetItem):
            return self._argument(expr.tuple_value, scope)[expr.index]
        if isinstance(expr, relax.Var) and expr in scope:
            return scope[expr]
        if isinstance(expr.ty, relax.ShapeType) and expr.ty.values is not None:
            return relax.ShapeExpr(expr.ty.values)
        if not isinstance(expr.ty, relax.TensorType | relax.TupleType):
            return expr
        if expr not in self._outside:
            self._outside[expr] = self._tensors(getattr(expr, "name", "constant"), expr.ty, expr)
        return self._outside[expr]

    def _tensors(self, name: str, ty: Any, expr: relax.Expr | None = None) -> Any:
        """New tensors for a type. `expr` is where they come from, if from outside."""
        if isinstance(ty, relax.TupleType):
            return tuple(
                self._tensors(name, field, None if expr is None else relax.TupleGetItem(expr, at))
                for at, field in enumerate(ty.fields)
            )
        if not isinstance(ty, relax.TensorType) or ty.shape is None or ty.shape.ty.values is None:
            raise NotLiftable("a shape is not known until it runs")
        if ty.vdevice is not None:
            raise NotLiftable("a tensor is placed on a virtual device")
        tensor = Tensor(name, self._symbols.shape(ty.shape.ty.values), dtype_of(ty.dtype))
        if isinstance(expr, tvm.ir.GenericConst) and _may_hold_indices(tensor):
            tensor = replace(tensor, contents=expr.value.numpy())
        if expr is not None:
            self.sources[tensor] = expr
        if isinstance(expr, tvm.ir.GenericConst) and tensor.size is ONE:
            self._scalars[tensor] = const(expr.value.numpy().item(), tensor.dtype)
        elif isinstance(expr, tvm.ir.GenericConst) and (steps := _as_range(expr, tensor)):
            self._ranges[tensor] = steps
        return tensor


def _may_hold_indices(constant: Tensor) -> bool:
    return constant.dtype not in dtypes.FLOATS and constant.size.hi <= _MOST_KNOWN_INDICES


def _as_range(constant: Any, tensor: Tensor) -> tuple[int, int] | None:
    """The start and the step of a constant that counts evenly."""
    if tensor.dtype not in dtypes.INTEGERS or not 1 < tensor.size.hi <= _LONGEST_RANGE:
        return None
    start, *rest = numbers = constant.value.numpy().ravel().tolist()
    step = rest[0] - start
    is_even = numbers == [start + step * at for at in range(len(numbers))]
    return (start, step) if is_even and max(abs(start), abs(rest[-1])) < 2**31 else None
