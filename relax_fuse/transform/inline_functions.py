"""TVM's inliner leaves a callee's symbolic extents unbound wherever its ops name them."""

from __future__ import annotations

from typing import Any

import tvm
from tvm import relax
from tvm.ir.transform import Pass


def InlineFunctions() -> Pass:
    """Inlines private functions, `Primitive` ones among them.

    Each first matches its parameters against their own types. Once inlined, that is what binds its
    symbols, and canonicalising puts the caller's extents in their place.
    """

    def match_parameters(mod: tvm.IRModule, _: Any) -> tvm.IRModule:
        mod = mod.clone()
        for name, func in mod.functions_items():
            if isinstance(func, relax.Function) and "global_symbol" not in func.attrs:
                mod[name] = _matching_parameters(func)
        return mod

    passes = [
        tvm.transform.module_pass(match_parameters, opt_level=0, name="relax_fuse.MatchParameters"),
        relax.transform.InlinePrivateFunctions(),
        relax.transform.CanonicalizeBindings(),
    ]
    return tvm.transform.Sequential(passes, name="relax_fuse.InlineFunctions")


def _matching_parameters(func: relax.Function) -> relax.Function:
    """The body reads the matched variables, so that all of its types speak of the same symbols."""
    given = {
        param: relax.Var(param.name, param.ty)
        for param in func.params
        if relax.analysis.definable_tir_vars_in_type(param.ty)
    }
    if not given:
        return func
    matches = [relax.MatchCast(param, new, param.ty) for param, new in given.items()]
    params = [given.get(param, param) for param in func.params]
    body = relax.SeqExpr([relax.BindingBlock(matches), *func.body.blocks], func.body.body)
    return relax.Function(params, body, func.ret_ty, func.is_pure, func.attrs, func.span)
