"""An op without a rule means what TVM's lowering of it means."""

from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from relax_fuse.errors import UsageError
from relax_fuse.threads import compiling

from .bounds import Bounded


@compiling()
def legalised(call: relax.Call, operands: tuple[Any, ...], name: str) -> tvm.IRModule:
    """A module whose `main` takes the tensors among `operands`, and calls the op's PrimFunc."""
    params: list[relax.Var] = []

    def concrete(ty: Any, value: Any, original: Any = None) -> Any:
        if isinstance(value, Bounded):
            params.append(relax.Var(name, relax.TensorType(value.shape, value.dtype)))
            return params[-1]
        if isinstance(ty, relax.TupleType):
            return relax.Tuple([concrete(*pair) for pair in zip(ty.fields, value, strict=True)])
        if isinstance(ty, relax.ShapeType):
            return relax.ShapeExpr(value)
        return tirx.const(value, ty) if isinstance(ty, tvm.ir.PrimType) else original

    if call.op.get_attr("FLegalize") is not None:
        args = [concrete(arg.ty, x, arg) for arg, x in zip(call.args, operands, strict=True)]
        builder = relax.BlockBuilder()
        with builder.function("main", params):
            builder.emit_func_output(builder.emit(relax.Call(call.op, args, call.attrs), name))
        try:
            lowered = relax.transform.LegalizeOps()(builder.get())
        except (AssertionError, RuntimeError, TypeError, ValueError) as error:
            raise UsageError(f"TVM cannot lower {name} = {call.op.name}: {error}") from error
        if not tvm_ffi.structural_equal(lowered, builder.get()):
            return lowered
    raise UsageError(f"the reference cannot evaluate {name} = {call.op.name}")
