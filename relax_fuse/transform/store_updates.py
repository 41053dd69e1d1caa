"""Spells a function's stated updates as in-place copies at its end, which planning then absorbs."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import tvm
from tvm import relax, tirx
from tvm.relax.expr_functor import PyExprMutator, mutator

from relax_fuse.bridge.updates import UPDATES_ATTRIBUTE, result_types, updates_of
from relax_fuse.bridge.writes import Writes, declared_operands
from relax_fuse.errors import UsageError

from .repairs.written_constants import copy_of


def store_updates(mod: tvm.IRModule) -> tvm.IRModule:
    """`mod` must have no dataflow blocks."""
    functions = {var: f for var, f in mod.functions_items() if isinstance(f, relax.Function)}
    updating = {var: updates for var, f in functions.items() if (updates := updates_of(f))}
    if not updating:
        return mod
    copier = _Copier(mod, updating)
    for var, func in functions.items():
        if not updating.keys().isdisjoint(relax.analysis.all_global_vars(func)):
            copier.builder_.update_func(var, copier.visit_expr(func))
    mod = copier.builder_.get()
    builder, writes = relax.BlockBuilder(mod), Writes(mod)
    for var in updating:
        builder.update_func(var, _Storing(mod[var], builder, writes).function())
    return builder.get()


@mutator
class _Copier(PyExprMutator):
    """To the module's other functions, one that updates is as pure as it is written."""

    def __init__(self, mod: tvm.IRModule, updating: Mapping[Any, Mapping[int, int]]) -> None:
        super().__init__(mod)
        self._updating = updating

    def visit_call_(self, call: relax.Call) -> relax.Expr:
        if call.op not in self._updating:
            return self.visit_expr_post_order(call)
        arguments = list(map(self.visit_expr, call.args))
        for at in self._updating[call.op].values():
            arguments[at] = self.builder_.emit(copy_of(arguments[at]))
        return relax.Call(call.op, arguments)

    def visit_global_var_(self, var: tvm.ir.GlobalVar) -> relax.Expr:
        if var in self._updating:
            raise UsageError(f"{var.name_hint} has {UPDATES_ATTRIBUTE}, so it cannot be a closure")
        return var


class _Storing:
    def __init__(self, func: relax.Function, builder: relax.BlockBuilder, writes: Writes) -> None:
        self._func, self._builder, self._writes = func, builder, writes
        self._bindings = [binding for block in func.body.blocks for binding in block.bindings]
        self._values = {x.var: x.value for x in self._bindings if isinstance(x, relax.VarBinding)}

    def function(self) -> relax.Function:
        func, whole = self._func, self._func.body.body
        is_tuple = isinstance(whole.ty, relax.TupleType)
        places = range(len(result_types(func)))
        results = [self._field(whole, at) for at in places] if is_tuple else [whole]
        homes = {at: func.params[param] for at, param in updates_of(func).items()}
        settled = {at for at, home in homes.items() if self._storage(results[at]).same_as(home)}
        for at in sorted({*places} - settled):
            results[at] = self._apart(results[at], homes.values())
        for at in sorted(homes.keys() - settled):
            results[at] = self._stored(results[at], homes[at])
        result = self._bind("results", relax.Tuple(results)) if is_tuple else results[0]
        body = relax.SeqExpr([relax.BindingBlock(self._bindings)], result)
        stored = relax.Function(func.params, body, func.ret_ty, func.is_pure, func.attrs, func.span)
        stored = self._builder.normalize(stored.without_attr(UPDATES_ATTRIBUTE))
        return relax.analysis.remove_all_unused(stored)

    def _apart(self, result: relax.Expr, homes: Collection[relax.Var]) -> relax.Expr:
        """`result`, copied if it may lie in one of `homes`, which is about to change."""
        if not self._writes.may_lie_in(result, homes):
            return result
        if isinstance(result.ty, relax.TupleType):
            fields = (self._field(result, at) for at in range(len(result.ty.fields)))
            return self._bind("fields", relax.Tuple([self._apart(x, homes) for x in fields]))
        is_tensor = isinstance(result.ty, relax.TensorType)
        return self._bind("old", copy_of(result)) if is_tensor else result

    def _stored(self, result: relax.Expr, home: relax.Var) -> relax.Var:
        copy = self._builder.add_func(_copying(home.ty), "update")
        call = relax.op.call_tir_inplace(copy, relax.Tuple([home, result]), [0], home.ty)
        return self._bind(home.name, call)

    def _field(self, whole: relax.Expr, at: int) -> relax.Expr:
        if isinstance(value := _definition(whole, self._values), relax.Tuple):
            return value.fields[at]
        return self._bind("field", relax.TupleGetItem(whole, at))

    def _storage(self, expr: relax.Expr) -> relax.Expr:
        """What the in-place calls that give `expr` started from."""
        while True:
            call, at = _definition(expr, self._values), 0
            if isinstance(call, relax.TupleGetItem):
                call, at = _definition(call.tuple_value, self._values), call.index
            if (operand := declared_operands(call).get(at)) is None:
                return _definition(expr, self._values)
            expr = operand

    def _bind(self, name: str, expr: relax.Expr) -> relax.Var:
        expr = self._builder.normalize(expr)
        self._bindings.append(relax.VarBinding(var := relax.Var(name, expr.ty), expr))
        self._values[var] = expr
        return var


def _definition(expr: Any, values: Mapping[relax.Var, relax.Expr]) -> Any:
    while expr in values:
        expr = values[expr]
    return expr


def _copying(ty: relax.TensorType) -> tirx.PrimFunc:
    extents, indices = ([tirx.Var(f"{x}{at}", "int64") for at in range(ty.ndim)] for x in "ni")
    home, new = (tirx.decl_buffer(extents, ty.dtype, x, layout=None) for x in ("home", "new"))
    body = tirx.BufferStore(home, new[tuple(indices)], indices)
    for index, extent in zip(indices[::-1], extents[::-1], strict=True):
        body = tirx.For(index, tirx.const(0, "int64"), extent, tirx.ForKind.SERIAL, body)
    return tirx.PrimFunc([home, new], body).with_attr("s_tir", True)
