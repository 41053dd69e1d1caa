"""Gathers and scatters.

TVM wraps a negative index in ops of its own. Our kernels wrap it too, so one that is out of range
would be wrapped twice, and land within it.
"""

from __future__ import annotations

import numpy as np
from tvm import relax

from ..extents import shape_of, wide
from ..limits import Limit
from .node import Converter, Node, has_shape

R = relax.op

_BY_COORDINATES = ("GatherND", "ScatterND")


def stray_index(node: Node) -> str | None:
    """A constant index that is out of range, in words."""
    if node.op not in CONVERTERS or node.shape is None or node.stored[1] is None:
        return None
    indices = node.stored[1].numpy()
    if node.op in _BY_COORDINATES:
        columns = dict(enumerate(np.moveaxis(indices, -1, 0), node.attrs.get("batch_dims", 0)))
    else:
        columns = {node.attrs.get("axis", 0): indices}
    for axis, column in columns.items():
        if isinstance(extent := node.shape[axis], int):
            for index in column[(column < -extent) | (column >= extent)]:
                return f"its index {index} is out of range for an axis of {extent}"
    return None


def _element_axis(node: Node) -> int:
    """Along the other axes, an index's own position says where in the data it points."""
    data, indices = node.inputs[:2]
    axis = node.attrs.get("axis", 0) % data.ty.ndim
    if has_shape(data) and has_shape(indices):
        for at, (most, size) in enumerate(zip(shape_of(data), shape_of(indices), strict=True)):
            if at != axis:
                node.limits.append(Limit(wide(size), None, most, f"for the indices of {node.op}"))
    return axis


def _gather_nd(node: Node) -> relax.Expr:
    data, indices = node.inputs
    return R.gather_nd(data, R.astype(indices, "int64"), node.attrs.get("batch_dims", 0))


def _reduction(node: Node) -> str:
    if (name := node.text("reduction", "none")) not in ("none", "add", "mul", "max", "min", "mean"):
        raise ValueError(f"its reduction {name} is not supported")
    return "update" if name == "none" else name


def _scatter_elements(node: Node) -> relax.Expr:
    return R.scatter_elements(*node.inputs, _element_axis(node), _reduction(node))


CONVERTERS: dict[str, Converter] = {
    "Gather": lambda node: R.take(*node.inputs, node.attrs.get("axis", 0)),
    "GatherElements": lambda node: R.gather_elements(*node.inputs, _element_axis(node)),
    "GatherND": _gather_nd,
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": lambda node: R.scatter_nd(*node.inputs, _reduction(node)),
}
