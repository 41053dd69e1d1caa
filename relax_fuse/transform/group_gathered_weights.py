"""A product in which every token gathers its own matrix becomes a grouped one, for many tokens.

Left alone it is a row kernel that reads each token's matrix in place, which is the best there is
only while few tokens share one.
"""

from __future__ import annotations

import math
from typing import Any

import tvm
from tvm import relax, tirx
from tvm.ir.transform import Pass
from tvm.relax import op
from tvm.relax.expr_functor import PyExprMutator, mutator

from relax_fuse.bridge.walks import calls_in, op_name
from relax_fuse.bridge.writes import Writes
from relax_fuse.ir.dtypes import FLOATS
from relax_fuse.kinds.routing import MOST_EXPERTS
from relax_fuse.ops import Routing, dispatch, grouped_matmul, route
from relax_fuse.ops.building import building_in, provable
from relax_fuse.ops.moe_layer import alignment_for

from .slots import Slotted, in_slots

_TAKE, _INDEX, _MATMUL, _PERMUTE = (
    tvm.ir.Op.get(f"relax.{name}") for name in ("take", "index_tensor", "matmul", "permute_dims")
)
#: Routing takes two more kernels, which fewer tokens than this do not repay.
_FEWEST_TOKENS = 16


def GroupGatheredWeights() -> Pass:
    """Rewrites `matmul(take(W, ids), x)` and `matmul(x, take(W, ids))`, with one row of x each."""

    def transform(func: relax.Function, mod: tvm.IRModule, _: Any) -> relax.Function:
        used = {call.op for call in calls_in(func)}
        if _MATMUL not in used or used.isdisjoint([_TAKE, _INDEX]):
            return func
        return relax.analysis.remove_all_unused(_Grouping(mod).visit_expr(func))

    return relax.transform.function_pass(
        transform, opt_level=0, name="relax_fuse.GroupGatheredWeights"
    )


@mutator
class _Grouping(PyExprMutator):
    def __init__(self, mod: tvm.IRModule) -> None:
        super().__init__(mod)
        self._writes = Writes(mod)
        self._routings: dict[Any, Routing] = {}
        self._slotted: dict[relax.Var, Slotted] = {}

    def visit_dataflow_block_(self, block: relax.DataflowBlock) -> relax.BindingBlock:
        # A routing is a variable of its own block.
        self._routings, self._slotted = {}, {}
        visited = super().visit_dataflow_block_(block)
        self._routings, self._slotted = {}, {}
        return visited

    def visit_call_(self, call: relax.Call) -> relax.Expr:
        call = self.visit_expr_post_order(call)
        if not self.builder_.current_block_is_dataflow():
            return call
        with building_in(self.builder_):
            if call.op == _MATMUL:
                slotted = self._product(call)
            else:
                slotted = in_slots(call, list(map(self._as_slots, call.args)))
            return self._by_tokens(slotted, call)

    def visit_tuple_getitem_(self, item: relax.TupleGetItem) -> relax.Expr:
        item = self.visit_expr_post_order(item)
        whole = item.tuple_value
        split: Any = self.lookup_binding(whole) if isinstance(whole, relax.Var) else None
        if op_name(split) != "split" or whole in self._writes:
            return item
        with building_in(self.builder_):
            slotted = self._as_slots(split.args[0])
            return self._by_tokens(slotted and slotted.part(split, item.index), item)

    def _by_tokens(self, slotted: Slotted | None, original: relax.Expr) -> relax.Expr:
        if slotted is None or _is_empty(original.ty):
            return original
        self._slotted[result := slotted.by_tokens(original.ty.shape)] = slotted
        return result

    def _as_slots(self, x: relax.Expr) -> Slotted | None:
        is_settled = self._slotted and isinstance(x, relax.Var) and x not in self._writes
        return self._slotted.get(self.lookup_binding(x)) if is_settled else None

    def _product(self, call: relax.Call) -> Slotted | None:
        for side, (weights, x) in enumerate((call.args, call.args[::-1])):
            take, is_swapped = self._producer(weights)
            if take is not None and _is_worth_grouping(take, x, -1 - side, call.ty):
                return self._grouped(take, x, is_swapped != bool(side), str(call.ty.dtype))
        return None

    def _producer(self, expr: relax.Expr) -> tuple[relax.Call | None, bool]:
        """The take that `expr` is, and whether the last two axes were swapped since."""
        value = self.lookup_binding(expr) if isinstance(expr, relax.Var) else None
        # Grouping reads the operands later than the take did.
        if not isinstance(value, relax.Call) or relax.Tuple([expr, *value.args]) in self._writes:
            return None, False
        if value.op == _INDEX:
            weights, indices = value.args
            indices = self.lookup_binding(indices) if isinstance(indices, relax.Var) else indices
            is_take = isinstance(indices, relax.Tuple) and len(indices.fields) == 1
            return (op.take(weights, indices.fields[0], 0) if is_take else None), False
        if value.op == _PERMUTE and _swaps_last_two(value.attrs.axes or ()):
            take, is_swapped = self._producer(value.args[0])
            return take, not is_swapped
        return (value if value.op == _TAKE else None), False

    def _grouped(self, take: relax.Call, x: relax.Expr, is_transposed: bool, dtype: str) -> Slotted:
        weights, ids = take.args
        tokens, experts = _tokens(ids.ty), int(weights.ty.shape[0])
        alignment = alignment_for(
            int(tokens) if isinstance(tokens, tirx.IntImm) else tokens, experts
        )
        key = ids, experts, str(take.attrs.mode)
        if key not in self._routings:
            # Taking from a range gives the ids the meaning that the take gave them.
            valid = op.take(op.arange(0, experts, 1, "int32"), ids, 0, take.attrs.mode)
            self._routings[key] = route(op.reshape(valid, (tokens, 1)), experts, alignment)
        routing = self._routings[key]
        weights = op.permute_dims(weights, [0, 2, 1]) if is_transposed else weights
        *_, height, width = x.ty.shape.values
        slotted = self._as_slots(x)
        if slotted and slotted.routing is routing and provable(_tokens(x.ty, -2) == tokens):
            rows = slotted.shaped([height * width])
        else:
            each = op.broadcast_to(x, (*ids.ty.shape.values, height, width))
            rows = dispatch(op.reshape(each, (tokens, height * width)), routing.token_of)
        return Slotted(grouped_matmul(rows, weights, routing.expert_of, alignment, dtype), routing)


def _swaps_last_two(axes: Any) -> bool:
    rank = len(axes)
    return [int(axis) % rank for axis in axes] == [*range(rank - 2), rank - 1, rank - 2]


def _is_empty(ty: Any) -> bool:
    """Such a tensor cannot be reshaped, as a 0 means the extent that was there."""
    return any(provable(extent == 0) for extent in ty.shape.values)


def _tokens(ty: Any, end: int | None = None) -> Any:
    return math.prod(list(ty.shape.values)[1:end], start=ty.shape[0])


def _is_worth_grouping(take: relax.Call, x: relax.Expr, unit_axis: int, result: Any) -> bool:
    types = [expr.ty for expr in (*take.args, x)]
    if not all(isinstance(getattr(ty, "shape", None), relax.ShapeExpr) for ty in types):
        return False
    weights, ids, rows = types
    if weights.ndim != 3 or not 0 < ids.ndim == rows.ndim - 2 or take.attrs.axis not in (0, -3):
        return False
    tokens, experts = _tokens(ids), weights.shape[0]
    leading = zip(rows.shape.values, ids.shape.values, strict=False)
    return (
        take.attrs.mode != "nan"
        and not any(map(_is_empty, types))
        and str(weights.dtype) in FLOATS
        and rows.dtype == weights.dtype
        and str(result.dtype) in (str(rows.dtype), "float32")
        and isinstance(experts, tirx.IntImm)
        and 0 < experts.value <= MOST_EXPERTS
        and provable(rows.shape[rows.ndim + unit_axis] == 1)
        and all(provable(have == want) or provable(have == 1) for have, want in leading)
        and not provable(tokens < max(_FEWEST_TOKENS, experts.value // 2))
    )
