"""The ops whose result is as long as their data says. Only that length is read back from the GPU.

TVM works them out in NumPy, and leaves the results on the host, where no kernel can read them.
"""

from __future__ import annotations

import math

from tvm import relax

from ..extents import as_tensor, shape_of, simplified
from .loops import element, unrolled
from .node import Converter, Node
from .slicing import positions

R = relax.op


def _flat(node: Node, x: relax.Expr) -> relax.Expr:
    return node.apply("Reshape", x, relax.const([-1], "int64"))


def _where_true(node: Node, mask: relax.Expr) -> relax.Expr:
    """Each place of a vector that holds goes to its rank, and the others to one spare place."""
    emit, count = node.builder.emit, node.signature.fresh_size("found")
    ones = emit(R.astype(mask := emit(mask), "int64"))
    total = emit(R.sum(ones, 0, keepdims=True))
    node.builder.match_cast(R.tensor_to_shape(total), relax.ShapeType([count]))
    ranks = R.where(mask, R.cumsum(ones, 0, exclusive=True), total)
    places = R.scatter_elements(R.zeros([count + 1], "int64"), ranks, positions(shape_of(mask)[0]))
    return emit(R.take(places, positions(count), 0, mode="clip"))


def _non_zero(node: Node) -> relax.Expr:
    shape = shape_of(node.inputs[0])
    flat = _where_true(node, R.not_equal(_flat(node, node.inputs[0]), relax.const(0, node.dtype)))
    if not shape:
        return R.zeros(relax.ShapeExpr([0, *shape_of(flat)]), "int64")
    if 0 in [n for n in shape if isinstance(n, int)]:
        return R.zeros(relax.ShapeExpr([len(shape), 0]), "int64")
    strides = [simplified(math.prod(shape[axis + 1 :])) for axis in range(len(shape))]
    pairs = zip(map(as_tensor, strides), map(as_tensor, shape), strict=True)
    return R.stack([R.floor_mod(R.floor_divide(flat, stride), extent) for stride, extent in pairs])


def _compress(node: Node) -> relax.Expr:
    x = node.inputs[0] if "axis" in node.attrs else _flat(node, node.inputs[0])
    return R.take(x, _where_true(node, node.inputs[1]), node.attrs.get("axis", 0))


def _unique(node: Node) -> relax.Expr:
    """The slices are sorted, stably and by their last element first, and then compared in pairs."""
    emit, axis = node.builder.emit, node.attrs.get("axis", 0)
    x = node.inputs[0] if "axis" in node.attrs else _flat(node, node.inputs[0])
    others = [at for at in range(x.ty.ndim) if at != axis % x.ty.ndim]
    rows = node.apply("Flatten", R.permute_dims(x, [axis, *others]), axis=1)
    rows = emit(R.astype(rows, "uint8")) if node.dtype == "bool" else rows
    length, width = shape_of(rows)
    order = places = emit(positions(length))
    for column in unrolled(width, "the size of its slices")[::-1]:
        keys = R.take(element(node, rows, column, 1), order, 0)
        order = emit(R.take(order, R.argsort(keys, 0, dtype="int64"), 0))
    ordered = emit(R.take(rows, order, 0))
    before = emit(R.take(ordered, places - as_tensor(1), 0, mode="clip"))
    is_number = R.logical_or(R.equal(ordered, ordered), R.equal(before, before))
    changes = R.sum(R.astype(R.logical_and(R.not_equal(ordered, before), is_number), "int64"), 1)
    is_new = emit(R.logical_or(R.greater(changes, as_tensor(0)), R.equal(places, as_tensor(0))))

    firsts = emit(R.take(order, _where_true(node, is_new), 0))
    groups = R.cumsum(R.astype(is_new, "int64"), 0) - as_tensor(1)
    inverse = emit(R.scatter_elements(R.zeros_like(order), order, groups))
    if not node.attrs.get("sorted", 1):
        by_appearance = emit(R.argsort(firsts, 0, dtype="int64"))
        firsts = emit(R.take(firsts, by_appearance, 0))
        inverse = emit(R.take(R.argsort(by_appearance, 0, dtype="int64"), inverse, 0))
    counts = R.scatter_elements(R.zeros_like(firsts), inverse, R.ones_like(inverse), 0, "add")
    return relax.Tuple([R.take(x, firsts, axis), firsts, inverse, counts])


CONVERTERS: dict[str, Converter] = {"Compress": _compress, "NonZero": _non_zero, "Unique": _unique}
