"""Views by strides, which address the storage of their operand."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from tvm import relax, tirx

from ..extents import simplified, wide
from .op import AtenOp, arguments_of, converts, counting, example_of, name_of
from .views import in_memory, overwritten

R = relax.op

READ, WRITE = "as_strided.default", "as_strided_scatter.default"


def views_under(node: Node) -> list[Node]:
    """The chain of views from `node` back to the tensor that they began with."""
    chain = [node]
    while node.op == "call_function":
        maker = node.args[0] if name_of(node) == "getitem" else node
        if not getattr(maker.target, "is_view", False):
            break
        node = maker.args[0]
        chain += [maker, node]
    return list(dict.fromkeys(chain))


def _base_of(call: Node) -> Node:
    return views_under(call)[-1] if name_of(call) == READ else call.args[0]


def read_by_strides(graph: Graph) -> set[Node]:
    """The tensors whose place in their storage matters to an op."""
    calls = (node for node in graph.nodes if node.op == "call_function")
    return {_base_of(call) for call in calls if name_of(call) in (READ, WRITE)}


def as_sampled(size: Any) -> int:
    """Its value in the example. Unlike `int`, this does not make the size static."""
    return (size.node.hint or 2) if isinstance(size, torch.SymInt) else size


def order_in_storage(base: torch.Tensor) -> list[int]:
    return sorted(range(base.ndim), key=lambda axis: -as_sampled(base.stride(axis)))


def _ends(call: Node) -> tuple[Any, Any]:
    """The places in the base of the first and the last element of the view."""
    given: Any = torch.fx.node.map_arg(arguments_of(call), example_of)
    shape, strides, offset = given["size"], given["stride"], given.get("storage_offset")
    first = example_of(call.args[0]).storage_offset() if offset is None else offset
    first -= example_of(_base_of(call)).storage_offset()
    return first, first + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))


def _reaches_beyond(call: Node) -> str | None:
    node, stride = _base_of(call), 1
    base = example_of(node)
    if base.dtype != example_of(call).dtype:
        return f"it needs the memory of {node.name}, which has another dtype"
    for axis in reversed(order_in_storage(base)):
        if not statically_known_true((base.shape[axis] == 1) | (base.stride(axis) == stride)):
            return f"it needs the memory of {node.name}, which has gaps or overlaps"
        stride *= base.shape[axis]
    first, last = _ends(call)
    is_empty = statically_known_true(example_of(call).numel() == 0)
    if not is_empty and statically_known_true((first < 0) | (last >= base.numel())):
        return f"it needs memory beyond {node.name}, which is itself a view"
    return None


def _places(op: AtenOp, shape: Any, strides: Any, _: Any = None) -> tuple[list[int], relax.Expr]:
    """The order of the axes of the base in its storage, and the places of the view in that."""
    base = example_of(_base_of(op.node))
    first, last, span = map(wide, op.sizes.shape([*_ends(op.node), base.numel()]))
    op.require(tirx.any(wide(math.prod(shape)) <= 0, tirx.all(first >= 0, last < span)))
    places = op.cast(simplified(first), "int64")
    for extent, stride in zip(shape, strides, strict=True):
        steps = R.multiply(counting(extent), op.cast(stride, "int64"))
        places = R.add(R.expand_dims(places, -1), steps)
    return order_in_storage(base), places


@converts(READ, unless=_reaches_beyond)
def _as_strided(op: AtenOp, _: Any, *view: Any) -> relax.Expr:
    """The strides and the offset are in the storage, of which the operand may be any part."""
    order, places = _places(op, *view)
    return R.take(in_memory(op, op.value_of(_base_of(op.node)), order), places, 0)


@converts(WRITE, unless=_reaches_beyond)
def _as_strided_scatter(op: AtenOp, x: Any, source: Any, *view: Any) -> relax.Expr:
    """This is how PyTorch spells a write to one of several inputs that share their storage."""
    order, places = _places(op, *view)
    places, source = (op.emit(R.flatten(y)) for y in (places, op.cast(source, op.dtype)))
    return overwritten(op, x, order, 0, places, source)
