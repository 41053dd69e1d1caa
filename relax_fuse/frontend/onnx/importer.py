"""TVM's importer, with shapes worked out ahead of it. Importing this module imports ONNX."""

from __future__ import annotations

from typing import Any

import numpy as np
import tvm
from tvm import relax
from tvm.relax.expr_functor import PyExprMutator, mutator
from tvm.relax.frontend.onnx import onnx_frontend as stock

from ..extents import as_tensor
from ..failures import one_line
from ..limits import Limit, with_limits
from . import converters, corrections, folding, refusals, resizing, windows
from .node import Node

_CONVERTERS = (
    converters.CONVERTERS | corrections.CONVERTERS | resizing.CONVERTERS | windows.CONVERTERS
)


def import_graph(
    graph: Any, opset: int, shapes: dict[str, list[int]], keep_params_as_input: bool
) -> tvm.IRModule:
    importer = _Importer(shapes, keep_params_as_input)
    mod = importer.from_onnx(graph, opset)
    refusals.check_outputs(graph, mod["main"])
    mod["main"] = _ShapesOnDevice(mod).visit_expr(mod["main"])
    return with_limits(relax.transform.DeadCodeElimination()(mod), importer.limits)


class _Importer(stock.ONNXGraphImporter):
    """A symbolic value is bound as a tensor too, for ops that want it as data. Most are dropped."""

    def __init__(self, shapes: dict[str, list[int]], keep_params_as_input: bool) -> None:
        super().__init__(shapes, None, keep_params_as_input)
        self.limits: list[Limit] = []
        self._symbolic: dict[relax.Var, np.ndarray] = {}

    def _convert_operator(self, op_name: str, inputs: Any, attrs: Any, opset: int) -> Any:
        try:
            result = self._convert(op_name, inputs, attrs, opset)
            if isinstance(result, relax.ShapeExpr):
                return self._bind(folding.vector(result.values))
            return result
        except Exception as error:
            raise refusals.refusal(op_name, attrs["tvm_custom"]["name"], one_line(error)) from None

    def _convert(self, op: str, inputs: Any, attrs: Any, opset: int) -> Any:
        values = list(map(self._value, inputs))
        stored = list(map(self._stored, inputs))
        node = Node(op, opset, list(inputs), values, stored, attrs, self.limits, self._stock)
        refusals.check_node(node)
        are_known = (x is None or v is not None for x, v in zip(inputs, values, strict=True))
        if op in folding.OPS and all(are_known):
            own = {name: value for name, value in attrs.items() if name != "tvm_custom"}
            if (value := folding.fold(op, values, own, opset)) is not None:
                return self._bind(value)
        # TVM folds these on weights too, and some of its converters need the result constant.
        is_folded = op in ("Gather", "Reshape") and all(map(_is_constant, inputs))
        if op in _CONVERTERS and not is_folded and (result := _CONVERTERS[op](node)) is not None:
            return self.bb.normalize(result)
        return self._stock(node)

    def _stock(self, node: Node) -> relax.Expr:
        # TVM's converters read their inputs' types, which a new call does not have yet.
        inputs = [self.bb.normalize(x) if isinstance(x, relax.Call) else x for x in node.inputs]
        return super()._convert_operator(node.op, stock.onnx_input(inputs), node.attrs, node.opset)

    def _stored(self, expr: Any) -> Any:
        if isinstance(expr, relax.Var) and expr.name in self._params:
            return self._params[expr.name][1]
        return expr.value if _is_constant(expr) else None

    def _value(self, expr: Any) -> np.ndarray | None:
        if _is_constant(expr):
            tensor = expr.value
        elif not isinstance(expr, relax.Var):
            return None
        elif expr.name in self._params and str(expr.ty.dtype) == "int64" and expr.ty.ndim <= 1:
            # Among the weights that are kept as inputs are the graph's shapes and axes.
            tensor = self._params[expr.name][1]
        else:
            return self._symbolic.get(expr)
        is_small = tensor.numel() <= folding.LARGEST and str(tensor.dtype) in folding.DTYPES
        return tensor.numpy() if is_small else None

    def _bind(self, value: np.ndarray) -> relax.Expr:
        if value.dtype != object:
            return relax.const(value, value.dtype.name)
        var = self.bb.emit(_as_tensor(value))
        self._symbolic[var] = value
        return var


def _is_constant(expr: Any) -> bool:
    return isinstance(expr, tvm.ir.GenericConst)


def _as_tensor(value: np.ndarray) -> relax.Expr:
    if value.dtype != object:
        return relax.const(value, value.dtype.name)
    parts = [relax.op.reshape(as_tensor(size), [1]) for size in value.flat]
    return relax.op.reshape(relax.op.concat(parts), relax.ShapeExpr(value.shape))


@mutator
class _ShapesOnDevice(PyExprMutator):
    """TVM's converters wrap indices by `shape_to_tensor`, whose result no kernel can read."""

    def visit_call_(self, call: relax.Call) -> relax.Expr:
        call = self.visit_expr_post_order(call)
        if call.op == tvm.ir.Op.get("relax.shape_to_tensor") and call.args[0].ty.values is not None:
            return _as_tensor(folding.vector(call.args[0].ty.values))
        return call
