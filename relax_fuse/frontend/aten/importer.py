"""Walks a graph and calls each op's converter. Each result must have the type that was traced."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import tvm
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves, tree_map
from tvm import relax

from relax_fuse.errors import UsageError
from relax_fuse.threads import compiling

from ..extents import shape_of
from ..failures import one_line
from ..limits import with_limits
from . import (  # noqa: F401  They fill CONVERTERS.
    attention,
    bits,
    casts,
    elementwise,
    factories,
    flex,
    indexing,
    layers,
    products,
    reductions,
    scalars,
    scatters,
    strided,
    token_attention,
    views,
)
from .agreement import in_agreement, with_shape
from .assumptions import Symbols
from .constants import Constants, attribute, tensors_held, to_tvm
from .op import CONVERTERS, AtenOp, Unsupported, dtype_name, example_of, name_of
from .refusals import is_known, is_number, label_of, objection_to
from .sizes import Sizes, UnknownSize


@compiling()
def import_graph(
    module: GraphModule,
    inputs: Sequence[Node],
    outputs: Sequence[Node],
    *,
    weights: Mapping[Node, torch.Tensor] | None = None,
    buffers: Mapping[Node, torch.Tensor] | None = None,
    ranges: Mapping[Any, Any] | None = None,
    never_one: Sequence[Symbols] = (),
    opaque: Sequence[torch.SymInt] = (),
) -> tvm.IRModule:
    """A module whose `main` computes `outputs` from `inputs`.

    The other placeholders become constants. What follows from `buffers` alone is worked out now.
    `ranges` are an export's `range_constraints`. With them `main` checks what the trace assumed of
    its sizes, which under `torch.compile` is left to PyTorch's guards. It also checks that the
    sizes in each of `never_one` are not all 1. Each of `opaque` is an extent of some input.
    """
    with unset_fake_temporarily():
        held = tensors_held(module.graph)
        known = {node: value.cpu() for node, value in {**held, **(buffers or {})}.items()}
        importer = _Importer(Constants(module.graph, known))
        for size in opaque:
            importer.sizes.name(size)
        mod = importer.run(module, inputs, outputs, {**known, **(weights or {})})
        for symbols in never_one:
            importer.sizes.forbid_ones(symbols)
        assumed = [] if ranges is None else importer.sizes.limits(ranges)
        return with_limits(mod, [*assumed, *importer.sizes.asserted])


class _Importer:
    def __init__(self, constants: Constants) -> None:
        self._constants, self.sizes = constants, Sizes()
        self._builder = relax.BlockBuilder()
        self._values: dict[Node, Any] = {}
        self._shared: dict[relax.Expr, relax.Var] = {}

    def run(
        self,
        module: GraphModule,
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        tensors: Mapping[Node, torch.Tensor],
    ) -> tvm.IRModule:
        self._refuse_unknown_ops(module)
        params = {node: self._declare(node) for node in inputs}
        self._values.update(params)
        _refuse_unbound_sizes(list(params.values()))
        # Tied weights stay one constant.
        shared = {id(tensor): relax.const(to_tvm(tensor.cpu())) for tensor in tensors.values()}
        self._values.update({node: shared[id(tensor)] for node, tensor in tensors.items()})

        builder, names = self._builder, set(map(name_of, _calls(module)))
        is_pure = names.isdisjoint(scalars.IMPURE)
        is_dataflow = is_pure and "cond" not in names
        problem = None
        with builder.function("main", list(params.values()), pure=is_pure):
            with builder.dataflow() if is_dataflow else contextlib.nullcontext():
                try:
                    results = self._translate(module, outputs)
                except UsageError as error:
                    # A builder that is left unfinished complains when it is freed.
                    problem, results = error, []
                result = results[0] if len(results) == 1 else relax.Tuple(results)
                result = builder.emit_output(result) if is_dataflow else result
            builder.emit_func_output(result)
        if problem:
            raise problem
        return relax.transform.DeadCodeElimination()(builder.get())

    def _refuse_unknown_ops(self, module: GraphModule) -> None:
        unknown = {
            label_of(node)
            for node in _calls(module)
            if not is_known(node) and not self._constants.is_folded(node)
        }
        if unknown:
            raise UsageError(f"these PyTorch ops cannot be imported: {', '.join(sorted(unknown))}")

    def _declare(self, node: Node) -> relax.Var:
        example = node.meta["val"]
        for axis, size in enumerate(example.shape):
            self.sizes.declare(size, f"{node.name}_{axis}")
        if example.is_complex():
            raise UsageError(f"input {node.name} is complex, and Relax has no complex numbers")
        shape = self.sizes.shape(example.shape)
        return relax.Var(node.name, relax.TensorType(shape, dtype_name(example.dtype)))

    def _translate(self, module: GraphModule, outputs: Sequence[Node]) -> list[relax.Expr]:
        for node in module.graph.nodes:
            # Arithmetic on numbers waits for an op that needs it: most of it is only asserted.
            if node.op == "call_function" and (name_of(node) in CONVERTERS or not is_number(node)):
                self._value(node)
        return list(map(self._value, outputs))

    def _value(self, node: Node) -> Any:
        if node not in self._values:
            try:
                self._values[node] = self._convert(node)
            except UsageError:
                raise
            except Exception as error:
                is_ours = isinstance(error, Unsupported | UnknownSize)
                reason = str(error) if is_ours else f"{type(error).__name__}: {one_line(error)}"
                message = f"{node.target} ({node.name}) cannot be imported: {reason}"
                raise UsageError(message) from error
        return self._values[node]

    def _convert(self, node: Node) -> Any:
        example = node.meta.get("val")
        if node.op == "get_attr":
            return relax.const(to_tvm(attribute(node).cpu()))
        name = name_of(node) if node.op == "call_function" else None
        if isinstance(example, torch.SymInt) and name not in CONVERTERS:
            return self.sizes.extent(example)
        if node.op == "placeholder":
            if not isinstance(example, bool | int | float | str | None):
                raise Unsupported("an input is neither a tensor nor the size of one")
            return example
        if self._constants.is_folded(node):
            return self._builder.normalize(self._constants.folded(node))
        if name == "_assert_scalar.default":
            return self.sizes.check(example_of(node.args[0]))

        op = AtenOp(node, self._builder, self.sizes, self._constants, self._shared, self._value)
        if name == "cond":
            return self._conditional(op, *node.args)
        args, kwargs = map_arg((node.args, node.kwargs), self._value)
        if name == "getitem":
            if not node.users and args[1] >= len(args[0]):
                return None
            result = self._empty(example) if _is_empty(example) else args[0][args[1]]
        elif _is_empty(example) and name != "slice.Tensor":
            # Relax's reshape takes a 0 to mean the old extent. A slice has its length to check.
            result = tree_map(self._empty, example)
        elif reason := objection_to(node):
            raise Unsupported(reason)
        elif name in CONVERTERS:
            args, kwargs = in_agreement(op, args, kwargs)
            result = CONVERTERS[name](op, *args, **kwargs)
        else:
            result = scalars.arithmetic(op, *args)
        return _as_traced(op, result) if isinstance(example, torch.Tensor) else result

    def _empty(self, example: torch.Tensor) -> relax.Expr:
        return relax.op.zeros(self.sizes.shape(example.shape), dtype_name(example.dtype))

    def _conditional(
        self, op: AtenOp, predicate: Any, then: Node, otherwise: Node, operands: Sequence[Node]
    ) -> list[relax.Expr]:
        values = map_arg(operands, self._value)
        try:
            holds = test = self.sizes.condition(example_of(predicate))
        except UnknownSize:
            holds, test = None, op.emit(relax.op.reshape(self._value(predicate), []))
        branches = []
        for node, when in [(then, holds), (otherwise, None if holds is None else ~holds)]:
            with self.sizes.only_if(when):
                branches.append(self._branch(attribute(node), values))
        results = op.emit(relax.If(test, *branches))
        return [results[at] for at in range(len(op.node.meta["val"]))]

    def _branch(self, module: GraphModule, operands: Sequence[Any]) -> relax.SeqExpr:
        self._values.update(zip(module.graph.find_nodes(op="placeholder"), operands, strict=True))
        outer, self._shared = self._shared, dict(self._shared)
        self._builder._begin_binding_block()
        try:
            results = self._translate(module, module.graph.output_node().args[0])
        finally:
            block, self._shared = self._builder._end_block(), outer
            # Another call may share the branch.
            self._values = {n: x for n, x in self._values.items() if n.graph is not module.graph}
        return relax.SeqExpr([block], relax.Tuple(results))


def _refuse_unbound_sizes(params: Sequence[relax.Var]) -> None:
    bound = {n for param in params for n in relax.analysis.definable_tir_vars_in_type(param.ty)}
    for param in params:
        if not bound.issuperset(relax.analysis.tir_vars_in_type(param.ty)):
            raise UsageError(
                f"input {param.name} has an axis that is derived from a Dim, and no input has that "
                "Dim itself: use Dim.DYNAMIC for the axis"
            )


def _as_traced(op: AtenOp, result: relax.Expr) -> relax.Expr:
    result = with_shape(op, op.cast(result, op.dtype))
    if not isinstance(result.ty.shape, relax.ShapeExpr):
        return op.builder.match_cast(result, relax.TensorType(op.shape, op.dtype))
    ours, theirs = shape_of(result), list(op.example.shape)
    if ours == [1] and not theirs:  # See `AtenOp.with_axis`.
        return op.emit(relax.op.reshape(result, []))
    pairs = [pair for pair in zip(ours, theirs, strict=False) if set(map(type, pair)) == {int}]
    if len(ours) != len(theirs) or any(a != b for a, b in pairs):
        raise Unsupported(f"TVM gives it the shape {ours}, and PyTorch {theirs}")
    for extent in ours:
        op.require(extent >= 0)
    return result


def _is_empty(results: Any) -> bool:
    return all(
        isinstance(x, torch.Tensor) and any(isinstance(n, int) and n == 0 for n in x.shape)
        for x in tree_leaves(results)
    )


def _calls(module: GraphModule) -> Iterator[Node]:
    for part in module.modules():
        if isinstance(part, GraphModule):
            yield from (node for node in part.graph.nodes if node.op == "call_function")
