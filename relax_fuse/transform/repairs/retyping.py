"""Builds a pass that replaces calls whose types are wrong."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax
from tvm.ir.transform import Pass
from tvm.relax.expr_functor import PyExprMutator, mutator

from relax_fuse.bridge.walks import calls_in


def retyping_pass(
    name: str,
    is_faulty: Callable[[relax.Call], bool],
    repair: Callable[[relax.Call, relax.BlockBuilder], relax.Expr],
) -> Pass:
    """Puts `repair` of each faulty call in its place, and infers the types after it again."""

    @mutator
    class Repairer(PyExprMutator):
        def visit_call_(self, call: relax.Call) -> relax.Expr:
            call = self.builder_.normalize(self.visit_expr_post_order(call))
            return repair(call, self.builder_) if is_faulty(call) else call

    def transform(func: relax.Function, mod: tvm.IRModule, _: Any) -> relax.Function:
        if not any(map(is_faulty, calls_in(func))):
            return func
        repaired = Repairer(mod).visit_expr(func)
        return relax.Function(repaired.params, repaired.body, None, func.is_pure, func.attrs)

    return relax.transform.function_pass(transform, opt_level=0, name=f"relax_fuse.{name}")
