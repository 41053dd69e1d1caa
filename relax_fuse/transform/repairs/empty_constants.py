"""TVM saves a tensor with no elements, but may fail to load it again."""

from __future__ import annotations

from typing import Any

import tvm
from tvm import relax
from tvm.ir.transform import Pass
from tvm.relax.expr_functor import PyExprMutator, mutator

from relax_fuse.bridge.walks import collect


def RepairEmptyConstants() -> Pass:
    """Makes each one at run time instead."""

    def transform(func: relax.Function, mod: tvm.IRModule, _: Any) -> relax.Function:
        has_any = any(map(_is_empty, collect(tvm.ir.GenericConst, func)))
        return _Repairer(mod).visit_expr(func) if has_any else func

    name = "relax_fuse.RepairEmptyConstants"
    return relax.transform.function_pass(transform, opt_level=0, name=name)


def _is_empty(constant: Any) -> bool:
    return isinstance(constant.ty, relax.TensorType) and not constant.value.numel()


@mutator
class _Repairer(PyExprMutator):
    def visit_generic_const_(self, constant: Any) -> relax.Expr:
        if not _is_empty(constant):
            return constant
        return self.builder_.emit(relax.op.zeros(constant.ty.shape, constant.ty.dtype))
