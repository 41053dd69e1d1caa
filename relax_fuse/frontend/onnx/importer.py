"""TVM's importer, with shapes worked out ahead of it. Importing this module imports ONNX."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx
from tvm.relax.expr_functor import PyExprMutator, mutator
from tvm.relax.frontend.onnx import onnx_frontend as stock

from relax_fuse.errors import UsageError
from relax_fuse.ir.dtypes import HALVES, INTEGERS
from relax_fuse.transform.repairs.empty_constants import RepairEmptyConstants

from ..extents import are_equal, as_tensor, shape_of
from ..failures import one_line
from ..limits import Condition, Limit, with_limits
from . import SOURCE_NAMES, agreement, constants, folding, functions, indexing, loops, refusals
from .catalogue import CONVERTERS
from .node import Node, has_shape
from .signature import Signature

#: Each is several of Relax's ops, between which a half would overflow or lose its digits.
_COMPOSITES = (
    *("Elu", "FastGelu", "HardSigmoid", "HardSwish", "Mish", "Selu", "Shrink", "Softplus"),
    *("GlobalLpPool", "InstanceNormalization", "LRN", "LpPool", "Mean", "Softsign", "Sum"),
    *("LpNormalization", "ReduceL2", "ReduceLogSum", "ReduceSumSquare"),
)
#: These take integers, and compute with fractions.
_OF_REALS = ("ReduceL2", "ReduceLogSum", "Shrink")
#: In which one converter spells the ops that it builds on.
_OPSET_OF_CONVERTERS = 21
#: These give one output, which may be a tuple.
_SEQUENCE_MAKERS = (
    *("Identity", "Optional", "OptionalGetElement", "SplitToSequence"),
    *("SequenceConstruct", "SequenceEmpty", "SequenceErase", "SequenceInsert"),
)


def import_graph(
    graph: Any, opset: int, shapes: dict[str, list[int]], keep_params_as_input: bool
) -> tvm.IRModule:
    importer = _Importer(shapes, keep_params_as_input)
    mod = importer.from_onnx(graph, opset)
    refusals.check_outputs(graph, mod["main"])
    mod["main"] = _ShapesOnDevice(mod).visit_expr(mod["main"])
    if renamed := {x.name: name for name, x in importer.inputs.items() if x.name != name}:
        mod["main"] = mod["main"].with_attr(SOURCE_NAMES, renamed)
    mod = relax.transform.DeadCodeElimination()(RepairEmptyConstants()(mod))
    if importer.branch_checks:
        mod.update(importer.branch_checks)
        mod["main"] = mod["main"].with_attr("relax.force_pure", True)
    return with_limits(mod, importer.limits)


class _Importer(stock.ONNXGraphImporter):
    """A symbolic value is bound as a tensor too, for ops that want it as data. Most are dropped."""

    _nodes: dict[str, Any]
    opset: int

    def __init__(self, shapes: dict[str, list[int]], keep_params_as_input: bool) -> None:
        super().__init__({}, None, keep_params_as_input)
        self.inputs: dict[str, relax.Var] = self._inputs
        #: Of the graph or the branch that is being converted.
        self.limits: list[Limit | Condition] = []
        #: The functions that raise where the limits of a branch do not hold.
        self.branch_checks: dict[str, tirx.PrimFunc] = {}
        self._branch_depth = 0
        self._signature = Signature(shapes)
        self._symbolic: dict[relax.Var, np.ndarray] = {}
        self._weights: dict[relax.Var, Any] = {}

    def _check_for_unsupported_ops(self, graph: Any) -> None:
        """`refusals.check_graph` has, and knows of more ops."""

    def _parse_graph_input(self, graph: Any) -> None:
        self._nodes |= _sparse_weights(graph)
        for value in graph.input:
            if value.name not in self._nodes:  # Older models list their weights as inputs too.
                self.inputs[value.name] = self._signature.parameter(value)
        self._nodes.update(self.inputs)
        self._num_input = len(self.inputs)
        self._weights = dict(self._params.values())

    def _construct_nodes(self, graph: Any) -> None:
        for node in graph.node:
            inputs = [self._nodes[name] if name else None for name in node.input]
            if node.op_type == "Constant":
                results = [self._constant(node)]
            elif node.op_type == "If":
                attrs = self._parse_attr(node.attribute)
                results = self._if(inputs[0], attrs["then_branch"], attrs["else_branch"])
            elif node.op_type in ("Loop", "Scan"):
                results = self._unrolled(node, inputs)
            elif not refusals.has_converter(node):
                results = self._expanded(node, inputs)
            else:
                attrs = self._parse_attr(node.attribute)
                attrs["tvm_custom"] = {"name": node.name, "num_outputs": len(node.output)}
                result = self._convert_operator(refusals.op_of(node), inputs, attrs, self.opset)
                results = [result] if node.op_type in _SEQUENCE_MAKERS else self._fields(result)
            if any(node.output[len(results) :]):
                cause = f"only {len(results)} of its outputs can be computed"
                raise refusals.refusal(node.op_type, node.name, cause)
            self._nodes.update(zip(node.output, map(self._with_shape, results), strict=False))

    def _constant(self, node: Any) -> relax.Expr:
        try:
            value = constants.value_of(node)
        except ValueError as error:
            raise refusals.refusal(node.op_type, node.name, str(error)) from None
        return relax.const(value, value.dtype.name)

    def _expanded(self, node: Any, inputs: list[Any]) -> list[relax.Expr]:
        outer = self._nodes, self.opset
        try:
            function, self.opset = functions.body_of(node, inputs, self.opset)
            refusals.check_ops(function.node, self.opset)
            self._nodes = dict(itertools.zip_longest(function.input, inputs))
            self._construct_nodes(function)
            return [self._nodes.get(name) for name in function.output]
        except (UsageError, ValueError) as error:
            cause = f"in its definition, {error}"
            raise refusals.refusal(node.op_type, node.name, cause) from None
        finally:
            self._nodes, self.opset = outer

    def _unrolled(self, proto: Any, inputs: list[Any]) -> list[relax.Expr]:
        node = self._node(proto.op_type, inputs, self._parse_attr(proto.attribute), self.opset)
        body = functools.partial(self._inlined, node.attrs["body"])
        try:
            return (
                loops.scan(node, body) if node.op == "Scan" else loops.loop(node, body, self._value)
            )
        except (UsageError, ValueError) as error:
            raise refusals.refusal(node.op, proto.name, str(error)) from None

    def _fields(self, value: relax.Expr) -> list[relax.Expr]:
        if isinstance(value, relax.Tuple):
            return list(value.fields)
        if not isinstance(value.ty, relax.TupleType):
            return [value]
        return [self.bb.emit(relax.TupleGetItem(value, at)) for at in range(len(value.ty.fields))]

    def _if(self, condition: relax.Expr, then: Any, otherwise: Any) -> list[relax.Expr]:
        """TVM computes most of both branches ahead of the choice."""
        if (known := self._value(condition)) is not None:
            return self._inlined(then if known.item() else otherwise)
        condition = self.bb.emit(relax.op.reshape(condition, []))
        self._branch_depth += 1
        branches = self._branch(then), self._branch(otherwise)
        self._branch_depth -= 1
        results = self._fields(self.bb.emit(relax.If(condition, *branches)))
        return list(map(self._with_shape, results, *(branch.body.fields for branch in branches)))

    def _inlined(self, graph: Any, inputs: Sequence[relax.Expr] = ()) -> list[relax.Expr]:
        outer = self._nodes
        self._nodes = outer | {w.name: relax.const(self._parse_array(w)) for w in graph.initializer}
        self._nodes |= _sparse_weights(graph)
        self._nodes.update(zip((value.name for value in graph.input), inputs, strict=False))
        self._construct_nodes(graph)
        results, self._nodes = [self._nodes[output.name] for output in graph.output], outer
        return results

    def _branch(self, graph: Any) -> relax.SeqExpr:
        """It checks its own limits, which do not bind a call that takes the other branch."""
        outer, self.limits = self.limits, []
        self.bb.begin_scope(None)
        self.bb._begin_binding_block()
        results = self.bb.normalize(relax.Tuple(self._inlined(graph)))
        body = self.bb.normalize(relax.SeqExpr([self.bb._end_block()], results))
        self.bb.end_scope()
        function = relax.Function(list(self.inputs.values()), body)
        checked = with_limits(tvm.IRModule({"main": function}), self.limits)
        self.branch_checks |= {
            name.name_hint: f for name, f in checked.functions_items() if name.name_hint != "main"
        }
        self.limits = outer
        return checked["main"].body

    def _with_shape(self, result: Any, *candidates: Any) -> Any:
        """Names the extents that only a run tells: all but those that the `candidates` share."""
        ty = getattr(result, "ty", None)
        if not isinstance(ty, relax.TensorType) or ty.ndim < 0 or has_shape(result):
            return result
        shape = [self._signature.fresh_size("found") for _ in range(ty.ndim)]
        if candidates and all(map(has_shape, candidates)):
            choices = zip(*map(shape_of, candidates), shape, strict=True)
            shape = [a if are_equal(a, b) else fresh for a, b, fresh in choices]
        return self.bb.match_cast(result, relax.TensorType(shape, ty.dtype))

    def _convert_operator(self, op_name: str, inputs: Any, attrs: Any, opset: int) -> Any:
        try:
            result = self._convert(op_name, inputs, attrs, opset)
            if isinstance(result, relax.ShapeExpr):
                return self._bind(folding.vector(result.values))
            return result
        except Exception as error:
            raise refusals.refusal(op_name, attrs["tvm_custom"]["name"], one_line(error)) from None

    def _node(self, op: str, inputs: Any, attrs: Any, opset: int) -> Node:
        values = list(map(self._value, inputs))
        stored = list(map(self._stored, inputs))
        context = self.limits, self._signature, self.bb, self._stock, self._applied
        return Node(op, opset, inputs, values, stored, attrs, *context)

    def _applied(self, op: str, inputs: Sequence[Any], attrs: dict[str, Any]) -> relax.Expr:
        operands = [x if x is None else self.bb.normalize(x) for x in inputs]
        attrs = attrs | {"tvm_custom": {"name": "", "num_outputs": 1}}
        result = self.bb.normalize(self._convert(op, operands, attrs, _OPSET_OF_CONVERTERS))
        return self._with_shape(result)

    def _convert(self, op: str, inputs: Any, attrs: Any, opset: int) -> Any:
        node = self._node(op, inputs, attrs, opset)
        values = node.values
        refusals.check_node(node)
        if stray := indexing.stray_index(node):
            if not self._branch_depth:
                raise ValueError(stray)
            # A branch may never run, so the error is left to its kernel, and nothing is folded.
            return self.bb.normalize(CONVERTERS[op](node))
        if op == "Size" and node.shape is not None:
            return self._bind(folding.vector([math.prod(node.shape)]).reshape(()))
        are_known = (x is None or v is not None for x, v in zip(inputs, values, strict=True))
        may_fold = op in folding.OPS and all(are_known)
        if may_fold and (value := folding.fold(op, values, attrs, opset)) is not None:
            return self._bind(value)
        node = agreement.agreed(node)
        if op in _COMPOSITES and node.dtype in HALVES:
            return self._computed_in(node, "float32")
        if op in _OF_REALS and node.dtype in INTEGERS:
            return self._computed_in(node, "float64")
        # TVM folds these on weights too, and some of its converters need the result constant.
        is_folded = op in ("Gather", "Reshape") and all(map(_is_constant, inputs))
        if op in CONVERTERS and not is_folded and (result := CONVERTERS[op](node)) is not None:
            return self.bb.normalize(result)
        return self._stock(node)

    def _computed_in(self, node: Node, dtype: str) -> relax.Expr:
        count = 1 if node.op.startswith("Reduce") else sum(x is not None for x in node.inputs)
        data = [self.bb.emit(relax.op.astype(x, dtype)) for x in node.inputs[:count]]
        result = self._convert(node.op, [*data, *node.inputs[count:]], node.attrs, node.opset)
        return self.bb.normalize(relax.op.astype(result, node.dtype))

    def _stock(self, node: Node) -> relax.Expr:
        # TVM's converters read their inputs' types, which a new call does not have yet.
        inputs = [self.bb.normalize(x) if isinstance(x, relax.Call) else x for x in node.inputs]
        return super()._convert_operator(node.op, stock.onnx_input(inputs), node.attrs, node.opset)

    def _stored(self, expr: Any) -> Any:
        if isinstance(expr, relax.Var):
            return self._weights.get(expr)
        return expr.value if _is_constant(expr) else None

    def _value(self, expr: Any) -> np.ndarray | None:
        if _is_constant(expr):
            tensor = expr.value
        elif not isinstance(expr, relax.Var):
            return None
        elif expr in self._weights and str(expr.ty.dtype) == "int64" and expr.ty.ndim <= 1:
            # Among the weights that are kept as inputs are the graph's shapes and axes.
            tensor = self._weights[expr]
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


def _sparse_weights(graph: Any) -> dict[str, relax.Expr]:
    values = {x.values.name: constants.dense(x) for x in graph.sparse_initializer}
    return {name: relax.const(x, x.dtype.name) for name, x in values.items()}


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
