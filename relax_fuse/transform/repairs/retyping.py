"""Builds a pass that replaces calls whose types are wrong."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi
from tvm import relax
from tvm.ir.transform import Pass
from tvm.relax.expr_functor import PyExprMutator, mutator

from relax_fuse.bridge.walks import calls_in

_IN_PLACE = tvm.ir.Op.get("relax.call_tir_inplace")


def typed_as_operands(call: relax.Call) -> relax.Call:
    """Gives each result that is written in place its operand's extents, to the letter.

    TVM refuses the call unless it can prove them equal, and a small change to either may stop that.
    """
    if call.op != _IN_PLACE:
        return call
    (results,), operands = call.ty_args, call.args[1].fields
    is_tuple = isinstance(results, relax.TupleType)
    pairs = zip(results.fields if is_tuple else [results], call.attrs.inplace_indices, strict=True)
    fields = [ty if at < 0 else operands[int(at)].ty for ty, at in pairs]
    typed = relax.TupleType(fields) if is_tuple else fields[0]
    if tvm_ffi.structural_equal(typed, results):
        return call
    return relax.Call(call.op, call.args, call.attrs, [typed], call.span)


def retyping_pass(
    name: str,
    is_faulty: Callable[[relax.Call], bool],
    repair: Callable[[relax.Call, relax.BlockBuilder], relax.Expr],
) -> Pass:
    """Puts `repair` of each faulty call in its place, and infers the types after it again."""

    @mutator
    class Repairer(PyExprMutator):
        def visit_call_(self, call: relax.Call) -> relax.Expr:
            call = self.builder_.normalize(typed_as_operands(self.visit_expr_post_order(call)))
            return repair(call, self.builder_) if is_faulty(call) else call

    def transform(func: relax.Function, mod: tvm.IRModule, _: Any) -> relax.Function:
        if not any(map(is_faulty, calls_in(func))):
            return func
        repaired = Repairer(mod).visit_expr(func)
        return relax.Function(repaired.params, repaired.body, None, func.is_pure, func.attrs)

    return relax.transform.function_pass(transform, opt_level=0, name=f"relax_fuse.{name}")
