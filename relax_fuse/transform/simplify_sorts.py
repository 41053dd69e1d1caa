"""Uses what is known of the places that sorts give: they are small, and a permutation.

That is how tokens are sorted by the experts that a top-k chose for them, and put back.
"""

from __future__ import annotations

from typing import Any

import tvm
from tvm import relax, tirx
from tvm.ir.transform import Pass
from tvm.relax import op
from tvm.relax.expr_functor import PyExprMutator, mutator

from relax_fuse.bridge.walks import calls_in
from relax_fuse.bridge.writes import Writes
from relax_fuse.ir import dtypes
from relax_fuse.ops.building import provable

_RESHAPES = ("reshape", "flatten", "squeeze", "expand_dims")
#: A radix sort takes a pass for each byte.
_KEY_TYPES = ("uint8", "uint16", "int32")


def SimplifySorts() -> Pass:
    """Sorts places in the narrowest type, and undoes a permutation by a gather."""

    def transform(func: relax.Function, mod: tvm.IRModule, _: Any) -> relax.Function:
        if not any(_name(call) in ("sort", "argsort") for call in calls_in(func)):
            return func
        return relax.analysis.remove_all_unused(_Simplifier(mod).visit_expr(func))

    return relax.transform.function_pass(transform, opt_level=0, name="relax_fuse.SimplifySorts")


@mutator
class _Simplifier(PyExprMutator):
    def __init__(self, mod: tvm.IRModule) -> None:
        super().__init__(mod)
        self._writes = Writes(mod)
        self._keys: dict[relax.Expr, relax.Var] = {}

    def visit_dataflow_block_(self, block: relax.DataflowBlock) -> relax.BindingBlock:
        self._keys = {}
        visited = super().visit_dataflow_block_(block)
        self._keys = {}
        return visited

    def visit_call_(self, call: relax.Call) -> relax.Expr:
        call, name = self.visit_expr_post_order(call), _name(call)
        if not self.builder_.current_block_is_dataflow():
            return call
        if name in ("sort", "argsort"):
            return self._sorted(call)
        return self._scattered(call) if name == "scatter_nd" else call

    def _sorted(self, call: relax.Call) -> relax.Expr:
        (x,), dtype = call.args, str(call.ty.dtype)
        if _name(call) == "argsort" and not call.attrs.descending and self._is_permutation(x):
            return op.astype(_inverse(x), dtype)
        if x not in self._keys and (narrow := self._key_type(x)):
            self._keys[x] = self.builder_.emit(op.astype(x, narrow))
        if x not in self._keys:
            return call
        return op.astype(relax.Call(call.op, [self._keys[x]], call.attrs), dtype)

    def _scattered(self, call: relax.Call) -> relax.Expr:
        base, places, rows = call.args
        if call.attrs.reduction != "update" or not all(map(_has_sizes, call.args)):
            return call
        order = self._origin(places)
        is_by_rows = places.ty.ndim == 2 and provable(places.ty.shape[1] == 1) and rows.ty.ndim > 1
        if not is_by_rows or not self._is_permutation(order):
            return call
        if not provable(base.ty.shape[0] == order.ty.shape[0]):
            return call
        # `order` may be a variable of an earlier block.
        return op.take(rows, _inverse(self.builder_.emit(op.squeeze(places, 1))), 0)

    def _value_of(self, x: Any) -> Any:
        is_settled = isinstance(x, relax.Var) and x not in self._writes
        return self.lookup_binding(x) if is_settled else None

    def _origin(self, x: Any) -> Any:
        """The first tensor to hold these integers in this order."""
        while True:
            value = self._value_of(x)
            name = _name(value)
            if name in _RESHAPES or (name == "astype" and _keeps_values(value)):
                x = value.args[0]
            elif name == "concat" and len(getattr(value.args[0], "fields", ())) == 1:
                x = value.args[0].fields[0]
            else:
                return x

    def _places_among(self, x: Any) -> tuple[relax.Call, Any] | None:
        """The op whose places `x` holds, and the length of its rows."""
        value = self._value_of(self._origin(x))
        if isinstance(value, relax.TupleGetItem) and value.index == 1:
            value, wanted = self._value_of(value.tuple_value), "both"
        else:
            wanted = "indices"
        name = _name(value)
        if name != "argsort" and (name != "topk" or value.attrs.ret_type != wanted):
            return None
        dtype, source = str(self._origin(x).ty.dtype), value.args[0]
        if dtype not in ("int32", "int64") or not _has_sizes(source) or not source.ty.ndim:
            return None
        return value, source.ty.shape[int(value.attrs.axis) % source.ty.ndim]

    def _is_permutation(self, x: Any) -> bool:
        found = self._places_among(x) if _has_sizes(x) and x.ty.ndim == 1 else None
        return found is not None and _name(found[0]) == "argsort" and found[0].ty.ndim == 1

    def _key_type(self, x: Any) -> str | None:
        _, length = self._places_among(x) or (None, None)
        if not isinstance(length, tirx.IntImm):
            return None
        width = dtypes.itemsize(str(x.ty.dtype))
        fits = (t for t in _KEY_TYPES if length.value - 1 <= dtypes.finite_range(t)[1])
        return next((t for t in fits if dtypes.itemsize(t) < width), None)


def _name(expr: Any) -> str:
    """Of the op itself: a PrimFunc that is called may have any name."""
    is_op = isinstance(expr, relax.Call) and isinstance(expr.op, tvm.ir.Op)
    return str(expr.op.name).removeprefix("relax.") if is_op else ""


def _has_sizes(x: Any) -> bool:
    return isinstance(getattr(x.ty, "shape", None), relax.ShapeExpr)


def _keeps_values(cast: relax.Call) -> bool:
    """For places, which are counted in int32."""
    return {str(cast.args[0].ty.dtype), str(cast.ty.dtype)} <= {"int32", "int64"}


def _inverse(order: relax.Expr) -> relax.Expr:
    positions = op.arange(0, order.ty.shape[0], 1, "int32")
    return op.scatter_elements(positions, order, positions)
