"""The ops that gather from the places under a window, or scatter to them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

from tvm import relax

from relax_fuse.ir.dtypes import widened

from ..extents import as_tensor, shape_of, simplified
from .agreement import matched
from .node import Converter, Node
from .slicing import positions

R = relax.op


def _along(count: Any, axis: int, rank: int) -> relax.Expr:
    """0 to `count`, on one of `rank` axes."""
    shape = [count if at == axis else 1 for at in range(rank)]
    return R.reshape(positions(count), shape)


def _geometry(node: Node, rank: int) -> tuple[Sequence[int], Sequence[int], Sequence[int]]:
    strides, dilations = (node.attrs.get(name, [1] * rank) for name in ("strides", "dilations"))
    return strides, dilations, node.attrs.get("pads", [0, 0] * rank)


def _counts(node: Node, extents: Sequence[Any], kernel: Sequence[int]) -> list[Any]:
    """Of the windows along each axis."""
    strides, dilations, pads = _geometry(node, len(kernel))
    return [
        simplified(
            (n + sum(pads[at :: len(kernel)]) - dilations[at] * (k - 1) - 1) // strides[at] + 1
        )
        for at, (n, k) in enumerate(zip(extents, kernel, strict=True))
    ]


def _places(node: Node, kernel: Sequence[int], counts: Sequence[Any]) -> list[relax.Expr]:
    """For each axis, where each tap of each window lies, in the shape (*kernel, *counts)."""
    rank = len(kernel)
    strides, dilations, pads = _geometry(node, rank)
    return [
        node.builder.emit(
            _along(kernel[at], at, 2 * rank) * as_tensor(dilations[at])
            + _along(counts[at], rank + at, 2 * rank) * as_tensor(strides[at])
            - as_tensor(pads[at])
        )
        for at in range(rank)
    ]


def _flat(places: Sequence[relax.Expr], extents: Sequence[Any]) -> relax.Expr:
    flat = places[0]
    for place, extent in zip(places[1:], extents[1:], strict=True):
        flat = flat * as_tensor(extent) + place
    return flat


def _is_inside(places: Sequence[relax.Expr], extents: Sequence[Any]) -> relax.Expr:
    tests = [
        R.logical_and(R.greater_equal(place, as_tensor(0)), R.less(place, as_tensor(extent)))
        for place, extent in zip(places, extents, strict=True)
    ]
    return functools.reduce(R.logical_and, tests)


def places_of_maxima(node: Node, maxima: relax.Expr) -> relax.Expr:
    """A MaxPool's indices: the first of each window's greatest elements, counted in the whole."""
    batch, channels, *extents = shape_of(node.inputs[0])
    rank, area = len(extents), simplified(math.prod(extents))
    places = _places(node, node.attrs["kernel_shape"], shape_of(maxima)[2:])
    flat, taps = node.builder.emit(_flat(places, extents)), list(range(2, 2 + rank))
    seen = node.builder.emit(
        R.take(R.reshape(node.inputs[0], [batch, channels, area]), flat, 2, mode="clip")
    )
    is_peak = R.logical_or(R.equal(seen, R.expand_dims(maxima, taps)), R.not_equal(seen, seen))
    is_chosen = R.logical_and(is_peak, _is_inside(places, extents))
    first = node.builder.emit(R.min(R.where(is_chosen, flat, as_tensor(area)), taps))
    if node.attrs.get("storage_order"):
        digits = [
            R.floor_mod(
                R.floor_divide(first, as_tensor(math.prod(extents[at + 1 :]))), as_tensor(n)
            )
            for at, n in enumerate(extents)
        ]
        first = _flat(digits[::-1], extents[::-1])
    image = _flat([_along(batch, 0, rank + 2), _along(channels, 1, rank + 2)], [batch, channels])
    return image * as_tensor(area) + first


def _max_unpool(node: Node) -> relax.Expr:
    """TVM reads the pads as one pair for each axis, and fails on an `output_shape`."""
    (x, indices), kernel = node.inputs[:2], node.attrs["kernel_shape"]
    (batch, channels, *counts), (strides, _, pads) = shape_of(x), _geometry(node, len(kernel))
    extents = [
        (count - 1) * strides[at] + kernel[at] - sum(pads[at :: len(kernel)])
        for at, count in enumerate(counts)
    ]
    shape = node.known(2, [batch, channels, *extents])
    zeros = R.zeros([simplified(math.prod(shape))], node.dtype)
    return R.reshape(R.scatter_elements(zeros, R.flatten(indices), R.flatten(x), 0), shape)


def _col2im(node: Node) -> relax.Expr:
    """What falls on the pads is added to one spare place, and dropped."""
    extents, kernel = node.known(1), node.known(2)
    batch, height, _ = shape_of(node.inputs[0])
    counts, area = _counts(node, extents, kernel), simplified(math.prod(extents))
    taps, blocks = math.prod(kernel), simplified(math.prod(counts))
    channels = simplified(height // taps)
    x = matched(node, matched(node, node.inputs[0], 1, channels * taps), 2, blocks)
    places = _places(node, kernel, counts)
    flat = R.where(_is_inside(places, extents), _flat(places, extents), as_tensor(area))
    shape = [batch, channels, taps * blocks]
    targets = R.broadcast_to(R.reshape(flat, shape[2:]), shape)
    zeros = R.zeros([batch, channels, area + 1], node.dtype)
    sums = R.scatter_elements(zeros, targets, R.reshape(x, shape), 2, "add")
    image = R.take(sums, _along(area, 0, 1), 2, mode="clip")
    return R.reshape(image, [batch, channels, *extents])


def _deformable_convolution(node: Node) -> relax.Expr:
    """Each tap is interpolated between the corners of its cell, of which those outside are 0."""
    (x, weights), emit, dtype = node.inputs[:2], node.builder.emit, widened(node.dtype)
    filters, depth, *kernel = shape_of(weights)
    groups, shifts = node.attrs.get("group", 1), node.attrs.get("offset_group", 1)
    batch, channels, *extents = shape_of(x := matched(node, x, 1, groups * depth))
    rank, counts = len(kernel), _counts(node, extents, kernel)
    taps, blocks = math.prod(kernel), simplified(math.prod(counts))

    def by_taps(at: int, parts: int) -> relax.Expr:
        given = node.inputs[at]
        for axis, extent in enumerate([batch, shifts * taps * parts, *counts]):
            given = matched(node, given, axis, extent)
        return emit(R.reshape(R.astype(given, dtype), [batch, shifts, 1, *kernel, parts, *counts]))

    def part(given: relax.Expr, at: int) -> relax.Expr:
        return R.take(given, as_tensor(at), 3 + rank)

    offsets, lows, fractions = by_taps(2, rank), [], []
    for at, place in enumerate(_places(node, kernel, counts)):
        whole = emit(R.floor(offset := emit(part(offsets, at))))
        lows.append(emit(place + R.astype(R.clip(whole, -(2.0**31), 2.0**31), "int64")))
        fractions.append(emit(offset - whole))
    rows, area = [batch, shifts, channels // shifts], simplified(math.prod(extents))
    planes, terms = emit(R.reshape(x, [*rows, area])), []
    for corner in itertools.product((0, 1), repeat=rank):
        places = [emit(low + as_tensor(step)) for low, step in zip(lows, corner, strict=True)]
        is_inside = emit(_is_inside(places, extents))
        flat = R.where(is_inside, _flat(places, extents), as_tensor(0))
        flat = R.broadcast_to(
            R.reshape(flat, [batch, shifts, 1, taps * blocks]), [*rows, taps * blocks]
        )
        term = R.astype(
            R.reshape(R.gather_elements(planes, flat, 3), [*rows, *kernel, *counts]), dtype
        )
        for fraction, step in zip(fractions, corner, strict=True):
            term = term * (fraction if step else relax.const(1, dtype) - fraction)
        terms.append(R.where(is_inside, term, relax.const(0, dtype)))
    samples = functools.reduce(R.add, terms)
    samples = samples * part(by_taps(4, 1), 0) if node.has(4) else samples
    columns = R.reshape(R.astype(samples, node.dtype), [batch, groups, depth * taps, blocks])
    rows_of_weights = R.reshape(weights, [groups, filters // groups, depth * taps])
    y = R.reshape(R.matmul(rows_of_weights, columns, out_dtype=dtype), [batch, filters, *counts])
    if node.has(3):
        y = y + R.reshape(R.astype(node.inputs[3], dtype), [filters] + [1] * rank)
    return R.astype(y, node.dtype)


CONVERTERS: dict[str, Converter] = {
    "Col2Im": _col2im,
    "DeformConv": _deformable_convolution,
    "MaxUnpool": _max_unpool,
}
