"""Takes away the structure that would hide a producer from its consumer."""

from __future__ import annotations

from typing import Any

import tvm
from tvm import relax
from tvm.ir.transform import Pass
from tvm.relax.expr_functor import PyExprMutator, mutator

from .inline_functions import InlineFunctions
from .repairs.empty_constants import RepairEmptyConstants
from .repairs.slices import RepairSlices
from .repairs.types import RepairTypes
from .repairs.written_constants import RepairWrites


def Normalize() -> Pass:
    """Inlines private functions, `Primitive` ones among them, and drops dead ops."""
    passes = [
        RepairWrites(),
        RepairEmptyConstants(),
        InlineFunctions(),
        RepairTypes(),
        RepairSlices(),
        relax.transform.function_pass(_name_matches, opt_level=0, name="relax_fuse.NameMatches"),
        relax.transform.ConvertToDataflow(min_size=1),
        relax.transform.CanonicalizeBindings(),
        relax.transform.DeadCodeElimination(),
    ]
    return tvm.transform.Sequential(passes, name="relax_fuse.Normalize")


def _name_matches(func: relax.Function, mod: tvm.IRModule, _: Any) -> relax.Function:
    """An op within a match_cast gets a binding of its own, so that it can fuse past the cast."""
    bindings = (binding for block in func.body.blocks for binding in block.bindings)
    return _MatchNamer(mod).visit_expr(func) if any(map(_matches_call, bindings)) else func


def _matches_call(binding: relax.Binding) -> bool:
    return isinstance(binding, relax.MatchCast) and isinstance(binding.value, relax.Call)


@mutator
class _MatchNamer(PyExprMutator):
    def visit_match_cast_(self, binding: relax.MatchCast) -> None:
        value = self.visit_expr(binding.value)
        if _matches_call(binding):
            value = self.builder_.emit(value)
        self.builder_.emit_normalized(relax.MatchCast(binding.var, value, binding.ty))
