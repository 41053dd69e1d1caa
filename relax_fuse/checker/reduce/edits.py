"""Ways to make a graph smaller. Each keeps the inputs as near to what they were as it can."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx

from ..graph import Graph, Node, rewritten, substituted
from ..reference import evaluate


@dataclass(frozen=True)
class Case:
    graph: Graph
    inputs: Mapping[relax.Var, Any]

    def pruned(self) -> Case:
        graph = self.graph.pruned()
        return Case(graph, {param: self.inputs[param] for param in graph.params})

    @property
    def arguments(self) -> list[Any]:
        return [self.inputs[param] for param in self.graph.params]

    @property
    def tensors(self) -> list[relax.Var]:
        """What the ops compute, where the type is plain enough for an input to have it."""
        return [n.var for n in self.graph.nodes if _has_extents(n.var) and not n.is_match_cast]

    @cached_property
    def values(self) -> dict[relax.Var, np.ndarray]:
        """The reference's value of each of `tensors`."""
        outputs = [*self.tensors, *self.graph.outputs]
        values = evaluate(replace(self.graph, outputs=outputs).module(), self.arguments)
        return dict(zip(self.tensors, values, strict=False)) if self.tensors else {}


def _has_extents(var: relax.Var) -> bool:
    return isinstance(var.ty, relax.TensorType) and isinstance(var.ty.shape, relax.ShapeExpr)


def _runs(items: Sequence[Any]) -> Iterator[Sequence[Any]]:
    """Halves, then quarters, down to single items."""
    length = len(items)
    while length > 1:
        length = (length + 1) // 2
        yield from (items[start : start + length] for start in range(0, len(items), length))
    yield from [items] if len(items) == 1 else []


def with_static_shapes(case: Case) -> Iterator[Case]:
    sizes = {
        extent: tirx.IntImm("int64", size)
        for param in filter(_has_extents, case.graph.params)
        for extent, size in zip(param.ty.shape.values, case.inputs[param].shape, strict=True)
        if isinstance(extent, tvm.ir.Var)
    }
    if sizes:
        yield _retyped(case, case.inputs, sizes, lambda leaf: leaf)


def without_groups(case: Case) -> Iterator[Case]:
    if any(node.group for node in case.graph.nodes):
        nodes = [replace(node, group=None) for node in case.graph.nodes]
        yield replace(case, graph=replace(case.graph, nodes=nodes))


def with_fewer_outputs(case: Case) -> Iterator[Case]:
    outputs = case.graph.outputs
    for run in _runs(range(len(outputs))) if len(outputs) > 1 else ():
        kept = [output for at, output in enumerate(outputs) if at not in run]
        yield replace(case, graph=replace(case.graph, outputs=kept))


def ending_sooner(case: Case) -> Iterator[Case]:
    """Drops the last ops, and returns what they read."""
    nodes, tensors = case.graph.nodes, set(case.tensors)
    count = len(nodes)
    while count > 1:
        count = (count + 1) // 2
        read = [var for node in nodes[-count:] for var in node.operands]
        kept = tensors.intersection(node.var for node in nodes[:-count])
        if outputs := [var for var in dict.fromkeys([*case.graph.outputs, *read]) if var in kept]:
            graph = replace(case.graph, nodes=nodes[:-count], outputs=outputs)
            yield replace(case, graph=graph)


def with_ops_as_inputs(case: Case) -> Iterator[Case]:
    inner = [var for var in case.tensors if var not in set(case.graph.outputs)]
    for run in _runs(inner):
        inputs = {**case.inputs, **{var: case.values[var] for var in run}}
        yield Case(replace(_without(case.graph, set(run)), params=list(inputs)), inputs)


def with_ops_skipped(case: Case) -> Iterator[Case]:
    """An op's readers read one of its operands instead."""
    for node in case.graph.nodes:
        for operand in node.operands if node.op else ():
            if tvm_ffi.structural_equal(operand.ty, node.var.ty):
                graph, scope = _without(case.graph, {node.var}), {node.var: operand}
                nodes = [replace(n, expr=substituted(n.expr, scope)) for n in graph.nodes]
                outputs = [scope.get(var, var) for var in graph.outputs]
                yield replace(case, graph=replace(graph, nodes=nodes, outputs=outputs))


def with_smaller_extents(case: Case) -> Iterator[Case]:
    """Equal extents shrink together, since ops may need them equal."""
    arrays = [array for array in case.inputs.values() if isinstance(array, np.ndarray)]
    for old in sorted({extent for array in arrays for extent in array.shape}, reverse=True):
        for new in sorted({1, 2, 3, old // 8, old // 2}):
            if 0 < new < old:
                yield _resized(case, old, slice(0, new))
        # The element that matters may lie anywhere.
        yield from [_resized(case, old, slice(old // 2, old))] if old > 1 else []


def _without(graph: Graph, variables: Collection[relax.Var]) -> Graph:
    return replace(graph, nodes=[node for node in graph.nodes if node.var not in variables])


def _resized(case: Case, old: int, kept: slice) -> Case:
    new = kept.stop - kept.start

    def crop(array: Any) -> Any:
        if not isinstance(array, np.ndarray):
            return array
        array = np.asarray(array[tuple(kept if n == old else slice(None) for n in array.shape)])
        if array.dtype.kind not in "iu":
            return array.copy()
        # What may have been an index into the old extent becomes one into the new.
        wide = array.astype("int64")
        return np.where(
            (-old <= wide) & (wide < old), np.fmod(wide, new).astype(array.dtype), array
        )

    def leaf(expr: Any) -> Any:
        if isinstance(expr, tvm.ir.GenericConst) and expr.ty.ndim:
            return relax.const(tvm.runtime.tensor(crop(expr.value.numpy())))
        if not isinstance(expr, relax.ShapeExpr):
            return expr
        sizes = [n.value if isinstance(n, tirx.IntImm) else 0 for n in expr.values]
        # A reshape may have merged the extent with others.
        merged = next((n for n in sizes if n and n % old == 0), old) if old not in sizes else old
        pairs = zip(sizes, expr.values, strict=True)
        return relax.ShapeExpr([size // old * new if size == merged else n for size, n in pairs])

    return _retyped(case, {param: crop(x) for param, x in case.inputs.items()}, {}, leaf)


def _retyped(case: Case, inputs: Mapping[Any, Any], sizes: Mapping[Any, Any], leaf: Any) -> Case:
    """`case` with its parameters' static extents, and those in `sizes`, taken from `inputs`."""

    def retyped(param: relax.Var) -> relax.Var:
        if not _has_extents(param):
            return param
        pairs = zip(param.ty.shape.values, inputs[param].shape, strict=True)
        extents = [size if sizes or isinstance(n, tirx.IntImm) else n for n, size in pairs]
        return relax.Var(param.name, relax.TensorType(extents, param.ty.dtype))

    params = {param: retyped(param) for param in case.graph.params}
    scope = {**sizes, **params}
    nodes: list[Node] = [
        replace(node, expr=rewritten(substituted(node.expr, scope), leaf))
        for node in case.graph.nodes
    ]
    outputs = [scope.get(var, var) for var in case.graph.outputs]
    updates = {scope.get(x, x): scope.get(new, new) for x, new in case.graph.updates.items()}
    graph = replace(
        case.graph, params=list(params.values()), nodes=nodes, outputs=outputs, updates=updates
    )
    return Case(graph, {new: inputs[old] for old, new in params.items()})


#: The ones that take away most come first.
EDITS = (
    with_static_shapes,
    ending_sooner,
    with_fewer_outputs,
    with_ops_as_inputs,
    with_ops_skipped,
    without_groups,
    with_smaller_extents,
)
