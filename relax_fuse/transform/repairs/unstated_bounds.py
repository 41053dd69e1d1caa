"""TVM's memory planner allocates for whatever upper bound it can find in an extent, so a slice
that ends at `min(n, 2**31 - 1)` would take gigabytes at any `n`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.ir.transform import Pass
from tvm.relax.expr_functor import PyExprMutator, mutator

from relax_fuse.bridge.entry import stated_bounds
from relax_fuse.bridge.walks import calls_in, collect

from .retyping import typed_as_operands

_ALLOCATING = ("relax.call_tir", "relax.call_tir_inplace", "relax.call_dps_packed")
_UNBOUNDED = 2**63 - 1


def HideUnstatedBounds() -> Pass:
    """After legalising, leaves the planner only the bounds in `tir_var_upper_bound`."""

    def transform(func: relax.Function, mod: tvm.IRModule, _: Any) -> relax.Function:
        bounds = stated_bounds(func, "upper")
        symbols = relax.analysis.tir_vars_in_type(func.ty)
        hider = _Hider(mod, {s: bounds[s.name] for s in symbols if s.name in bounds})
        is_needed = any(not hider.hidden(call).same_as(call) for call in calls_in(func))
        return hider.visit_expr(func) if is_needed else func

    return relax.transform.function_pass(
        transform, opt_level=0, name="relax_fuse.HideUnstatedBounds"
    )


@mutator
class _Hider(PyExprMutator):
    def __init__(self, mod: tvm.IRModule, stated: Mapping[tirx.Var, int]) -> None:
        super().__init__(mod)
        self._stated = stated
        self._uninformed, self._planner = tvm.sym.Analyzer(), tvm.sym.Analyzer()
        for symbol, bound in stated.items():
            self._planner.bind(symbol, tvm.ir.Range(tirx.const(0, str(symbol.ty)), bound + 1))

    def visit_call_(self, call: relax.Call) -> relax.Expr:
        return typed_as_operands(self.hidden(self.visit_expr_post_order(call)))

    def hidden(self, call: relax.Call) -> relax.Call:
        if not isinstance(call.op, tvm.ir.Op) or call.op.name not in _ALLOCATING:
            return call
        (results,) = call.ty_args
        hidden = tvm_ffi.structural_map(results, (tvm.ir.Expr, self._without_bound))
        if tvm_ffi.structural_equal(hidden, results):
            return call
        return relax.Call(call.op, call.args, call.attrs, [hidden], call.span)

    def _without_bound(self, part: Any) -> Any:
        """Adds and takes away an unbounded symbol, which the planner does not see cancel."""
        if isinstance(part, tirx.IntImm | tirx.Var) or str(part.ty) != "int64":
            return part
        free = [var for var in collect(tirx.Var, part) if var not in self._stated]
        bound = self._uninformed.const_int_bound(part).max_value
        if not free or bound == _UNBOUNDED or self._planner.const_int_bound(part).max_value < bound:
            return part
        return tirx.Sub(tirx.Add(part, symbol := free[0].astype("int64")), symbol)
