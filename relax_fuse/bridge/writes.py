"""Finds the tensors that may be written in place, whose storage must stay their own.

Every op gives a new tensor, a reshape too. Only names, tuples, calls and explicit views share one.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import tvm
from tvm import relax, tirx

from .walks import written_buffers

#: Impure, but they only read.
_OBSERVERS = ("relax.print", "relax.assert_op")
#: Pure ops whose result may be, or hold, an operand.
_VIEWS = (
    "relax.builtin.stop_lift_params",
    "relax.call_pure_packed",
    "relax.grad.end_checkpoint",
    "relax.grad.no_grad",
    "relax.grad.start_checkpoint",
    "relax.hint_on_device",
    "relax.make_closure",
    "relax.memory.ensure_zero_offset",
    "relax.memory.view",
    "relax.to_vdevice",
)


class Writes:
    """`x in writes` says that the storage of a variable or a constant may be written at some time.

    It errs towards yes: it knows no order, and does not tell the fields of a tuple apart.
    """

    def __init__(self, mod: tvm.IRModule) -> None:
        self._mod = mod
        self._stored_params = functools.cache(lambda name: _stored_params(mod[name]))
        #: For each value, those whose storage it may be. A function stands for its results.
        self._sources: dict[Any, list[Any]] = defaultdict(list)
        self._targets: list[Any] = []
        functions = {var: f for var, f in mod.functions_items() if isinstance(f, relax.Function)}
        for var, func in functions.items():
            self._sources[var] += self._storage(func)
        origins = _reachable(self._targets, self._sources)
        public = {var: f for var, f in functions.items() if "global_symbol" in f.attrs}
        if any(param in origins for func in public.values() for param in func.params):
            # The module's user may hand any result back to the function that writes.
            origins |= _reachable(public, self._sources)
        sharers = defaultdict(list)
        for value, sources in self._sources.items():
            for source in sources:
                sharers[source].append(value)
        self._written = _reachable(origins, sharers)

    def __contains__(self, expr: Any) -> bool:
        return any(value in self._written for value in _values(expr))

    @property
    def constants(self) -> set[Any]:
        return {value for value in self._written if isinstance(value, tvm.ir.GenericConst)}

    def has_effects(self, expr: relax.Expr) -> bool:
        if not isinstance(expr, relax.Call):
            return isinstance(expr, relax.If)
        return _is_opaque(expr) or bool(self._overwritten(expr))

    def may_retain(self, binding: relax.Binding) -> bool:
        """False if all that it does to its operands is to read them, or write those it declares."""
        call = binding.value
        if not isinstance(binding, relax.VarBinding) or not isinstance(call, relax.Call):
            return True
        if _is_opaque(call) or call.op.name in _VIEWS:
            return True
        if call.op.name == "relax.reshape":
            return not isinstance(call.ty.shape, relax.ShapeExpr)
        return len(self._overwritten(call)) > len(declared_operands(call))

    def may_lie_in(self, expr: relax.Expr, variables: Iterable[relax.Var]) -> bool:
        """Whether `expr` may be, or hold, the storage of one of `variables`."""
        return not _reachable(_values(expr), self._sources).isdisjoint(variables)

    def _storage(self, expr: Any) -> list[Any]:
        """The values whose storage `expr` may give. Notes what it binds and writes on the way."""
        if isinstance(expr, relax.Function):
            return self._storage(expr.body)
        if isinstance(expr, relax.If):
            return [*self._storage(expr.true_branch), *self._storage(expr.false_branch)]
        if isinstance(expr, relax.SeqExpr):
            for binding in (binding for block in expr.blocks for binding in block.bindings):
                self._sources[binding.var] += self._storage(binding.value)
            return self._storage(expr.body)
        return self._call(expr) if isinstance(expr, relax.Call) else list(_values(expr))

    def _call(self, call: relax.Call) -> list[Any]:
        callee = self._mod[call.op] if isinstance(call.op, tvm.ir.GlobalVar) else None
        if isinstance(callee, relax.Function):
            for param, argument in zip(callee.params, call.args, strict=True):
                self._sources[param] += _values(argument)
            return [call.op]
        name = call.op.name if isinstance(call.op, tvm.ir.Op) else None
        if name in _VIEWS:
            return list(_values(*call.args))
        if _is_opaque(call) and name not in _OBSERVERS:
            # Weights that a library is handed are not worth a copy at every call.
            values = _values(call.op, *call.args)
            written = [value for value in values if not isinstance(value, tvm.ir.GenericConst)]
        else:
            written = list(_values(*self._overwritten(call)))
        self._targets += written
        return written

    def _overwritten(self, call: relax.Call) -> list[relax.Expr]:
        """The operands that an op declares that it writes, or that its PrimFunc stores to."""
        if call.op.name == "relax.call_inplace_packed":
            return [call.args[1 + int(at)] for at in call.attrs.inplace_indices if at >= 0]
        if not call.op.name.startswith("relax.call_tir"):
            return []
        declared = map(int, getattr(call.attrs, "inplace_indices", ()))
        places = {*declared, *self._stored_params(call.args[0])}
        return [operand for at, operand in enumerate(call.args[1].fields) if at in places]


def declared_operands(expr: Any) -> dict[int, relax.Expr]:
    """For a `call_tir_inplace`, the operand that each result written in place is."""
    if not isinstance(expr, relax.Call) or expr.op != tvm.ir.Op.get("relax.call_tir_inplace"):
        return {}
    places = enumerate(map(int, expr.attrs.inplace_indices))
    return {result: expr.args[1].fields[at] for result, at in places if at >= 0}


def _is_opaque(call: relax.Call) -> bool:
    if not isinstance(call.op, tvm.ir.Op) or call.op.name == "relax.invoke_pure_closure":
        return True
    return bool(relax.analysis.contains_impure_call(call))


def _stored_params(func: Any) -> list[int]:
    if not isinstance(func, tirx.PrimFunc):
        return []
    stored = written_buffers(func.body)
    return [at for at, param in enumerate(func.params) if param in stored]


def _values(*exprs: Any) -> Iterator[Any]:
    """The variables, constants and functions in `exprs` that may hold tensors."""
    for expr in exprs:
        if isinstance(expr, relax.Tuple):
            yield from _values(*expr.fields)
        elif isinstance(expr, relax.TupleGetItem):
            yield from _values(expr.tuple_value)
        elif isinstance(expr, tvm.ir.Var | tvm.ir.GlobalVar | tvm.ir.GenericConst):
            yield from [] if isinstance(expr.ty, tvm.ir.PrimType | relax.ShapeType) else [expr]


def _reachable(starts: Iterable[Any], edges: Mapping[Any, list[Any]]) -> set[Any]:
    found = set(queue := list(starts))
    for value in queue:
        fresh = [other for other in edges.get(value, ()) if other not in found]
        found.update(fresh)
        queue += fresh
    return found
