"""The ops that choose a greatest element again and again, with each choice unrolled."""

from __future__ import annotations

import math

from tvm import relax

from relax_fuse.ir.dtypes import finite_range, widened

from ..extents import as_tensor, shape_of
from .agreement import matched
from .loops import element, unrolled
from .node import Converter, Node
from .slicing import positions

R = relax.op


def _determinant(node: Node) -> relax.Expr:
    """Gaussian elimination with partial pivoting. Each step drops a row and a column."""
    emit, dtype = node.builder.emit, widened(node.dtype)
    *batch, size, _ = shape_of(node.inputs[0])
    steps, rank = unrolled(size, "the size of its matrices"), len(batch) + 2
    x = emit(R.astype(matched(node, node.inputs[0], -1, size), dtype))
    result, zero = R.ones(relax.ShapeExpr(batch), dtype), relax.const(0, dtype)
    for left in (size - step for step in steps):
        best = emit(R.argmax(R.abs(element(node, x, 0, -1)), -1, keepdims=True))
        rows = R.arange(left, dtype="int64")
        swapped = R.where(R.equal(rows, best), as_tensor(0), rows)
        order = R.where(R.equal(rows, as_tensor(0)), best, swapped)
        order = R.broadcast_to(R.expand_dims(order, -1), [*batch, left, left])
        x = emit(R.gather_elements(x, order, rank - 2))
        pivot = element(node, element(node, x, 0, -1), 0, -1)
        is_kept = R.equal(R.squeeze(best, [-1]), as_tensor(0))
        result = emit(R.multiply(result, R.where(is_kept, pivot, R.negative(pivot))))
        if left > 1:
            column, row, rest = (
                R.strided_slice(x, [rank - 2, rank - 1], *bounds)
                for bounds in (([1, 0], [left, 1]), ([0, 1], [1, left]), ([1, 1], [left, left]))
            )
            pivot = R.expand_dims(pivot, [-2, -1])
            x = emit(rest - R.where(R.equal(pivot, zero), zero, column / pivot) * row)
    return R.astype(result, node.dtype)


def _corners(node: Node, boxes: relax.Expr) -> list[relax.Expr]:
    """The lower corner of each box and the upper, on a last axis of two."""
    first, second = (R.strided_slice(boxes, [3], [at], [at + 2]) for at in (0, 2))
    if node.attrs.get("center_point_box"):
        reach = second * relax.const(0.5, node.dtype)
        first, second = first - reach, first + reach
    return [node.builder.emit(pick(first, second)) for pick in (R.minimum, R.maximum)]


def _suppression(node: Node) -> relax.Expr:
    """Each step takes every class's best remaining box, and removes those that overlap it."""
    emit, zero = node.builder.emit, relax.const(0, node.dtype)
    batch, count, _ = shape_of(boxes := matched(node, node.inputs[0], 2, 4))
    scores = matched(node, matched(node, node.inputs[1], 0, batch), 2, count)
    (most,), classes = node.known(2, [0]), shape_of(scores)[1]
    most = min(most, count) if isinstance(count, int) else most
    if not (steps := unrolled(most, "its max_output_boxes_per_class")):
        return R.zeros(relax.ShapeExpr([0, 3]), "int64")
    limit = R.reshape(node.inputs[3], []) if node.has(3) else zero
    lowest = relax.const(-math.inf, node.dtype)
    is_left = R.greater_equal(scores, lowest)
    is_left = emit(R.greater(scores, R.reshape(node.inputs[4], [])) if node.has(4) else is_left)
    # Any box that is left must rank above those that are not.
    scores = emit(R.maximum(scores, relax.const(finite_range(node.dtype)[0], node.dtype)))
    corners = _corners(node, R.broadcast_to(R.expand_dims(boxes, 1), [batch, classes, count, 4]))
    places, picks = emit(positions(count)), []

    def area(low: relax.Expr, high: relax.Expr) -> relax.Expr:
        sides = emit(R.maximum(high - low, zero))
        return emit(element(node, sides, 0, 3) * element(node, sides, 1, 3))

    for _ in steps:
        best = emit(R.argmax(R.where(is_left, scores, lowest), 2, keepdims=True))
        picks.append(emit(R.where(R.gather_elements(is_left, best, 2), best, as_tensor(-1))))
        pair = R.broadcast_to(R.expand_dims(best, 3), [batch, classes, 1, 2])
        low, high = (emit(R.gather_elements(corner, pair, 2)) for corner in corners)
        shared = area(R.maximum(low, corners[0]), R.minimum(high, corners[1]))
        overlaps = R.greater(shared / (area(low, high) + area(*corners) - shared), limit)
        is_removed = R.logical_or(overlaps, R.equal(places, best))
        is_left = emit(R.logical_and(is_left, R.logical_not(is_removed)))
    picked = emit(R.concat(picks, 2))
    found = R.permute_dims(node.apply("NonZero", R.greater_equal(picked, as_tensor(0))))
    chosen = R.expand_dims(R.gather_nd(picked, found), 1)
    return R.concat([R.strided_slice(found, [1], [0], [2]), chosen], 1)


CONVERTERS: dict[str, Converter] = {"Det": _determinant, "NonMaxSuppression": _suppression}
