"""TVM's inliner leaves a callee's symbolic extents unbound wherever its ops name them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tvm
from tvm import relax
from tvm.ir.transform import Pass
from tvm.relax.expr_functor import PyExprMutator, mutator


def InlineFunctions() -> Pass:
    """Inlines private functions, `Primitive` ones among them, with their callers' extents."""

    def transform(mod: tvm.IRModule, _: Any) -> tvm.IRModule:
        recursive = {name for cycle in relax.analysis.detect_recursion(mod) for name in cycle}
        names = [name for name, func in mod.functions_items() if isinstance(func, relax.Function)]
        private = {name for name in names if "global_symbol" not in mod[name].attrs} - recursive
        if not private:
            return mod
        # A callee's blocks need not be dataflow, so they cannot lie within a caller's that is.
        mod = relax.transform.ToNonDataflow()(mod).clone()
        inliner = _Inliner(mod, {name: mod[name] for name in private})
        for name in names:
            if name not in private:
                mod[name] = inliner.visit_expr(mod[name])
        return relax.transform.DeadCodeElimination()(mod)

    passes = [
        tvm.transform.module_pass(transform, opt_level=0, name="relax_fuse.InlineCalls"),
        relax.transform.CanonicalizeBindings(),
    ]
    return tvm.transform.Sequential(passes, name="relax_fuse.InlineFunctions")


@mutator
class _Inliner(PyExprMutator):
    def __init__(
        self, mod: tvm.IRModule, callees: Mapping[tvm.ir.GlobalVar, relax.Function]
    ) -> None:
        super().__init__(mod)
        self._callees = callees

    def visit_call_(self, call: relax.Call) -> relax.Expr:
        call = self.builder_.normalize(self.visit_expr_post_order(call))
        if call.op not in self._callees:
            return call
        callee, args = _specialised(self._callees[call.op], call.args)
        for param, arg in zip(callee.params[1:], args, strict=True):
            self.builder_.emit_normalized(_binding(param, arg))
        for block in callee.body.blocks:
            for binding in block.bindings:
                self.visit_binding(binding)
        result = self.visit_expr(callee.body.body)
        if call.ty.is_base_of(result.ty):
            return result
        return self.builder_.match_cast(result, call.ty)


def _specialised(
    func: relax.Function, args: Sequence[relax.Expr]
) -> tuple[relax.Function, list[relax.Expr]]:
    """A copy of `func` with the scalars and extents of `args`, and the arguments that are left.

    Its first parameter is a new one, which only declares symbols.
    """
    func = relax.utils.copy_with_new_vars(func)
    others = dict(zip(func.params, args, strict=True))
    values = {x: others.pop(x) for x in func.params if x.ty == tvm.ir.PrimType("int64")}
    for param, arg in others.items():
        for symbol, extent in _paired_extents(param.ty, arg.ty):
            values.setdefault(symbol, extent)
    # TVM wants every symbol defined, and an extent such as 2 * n defines none.
    symbols = relax.analysis.tir_vars_in_type(relax.ShapeType([*values, *values.values()]))
    params = [relax.Var("symbols", relax.ShapeType(symbols)), *others]
    func = relax.Function(params, func.body, func.ret_ty, func.is_pure)
    return func.bind_symbolic_vars(values), list(others.values())


def _binding(param: relax.Var, arg: relax.Expr) -> relax.Binding:
    """What the argument's type leaves open is bound, or checked, when the program runs."""
    if param.ty.is_base_of(arg.ty):
        return relax.VarBinding(param, arg)
    return relax.MatchCast(param, arg, param.ty)


def _paired_extents(taken: Any, given: Any) -> Iterator[tuple[relax.Var, Any]]:
    """Each symbol that a parameter's type defines, with its value in the argument's type."""
    if isinstance(taken, relax.TupleType) and isinstance(given, relax.TupleType):
        for pair in zip(taken.fields, given.fields, strict=True):
            yield from _paired_extents(*pair)
    for symbol, extent in zip(_extents(taken), _extents(given), strict=False):
        if isinstance(symbol, relax.Var):
            yield symbol, extent


def _extents(ty: Any) -> list[Any]:
    if isinstance(ty, relax.TensorType) and ty.shape is not None:
        ty = ty.shape.ty
    return list(ty.values or ()) if isinstance(ty, relax.ShapeType) else []
