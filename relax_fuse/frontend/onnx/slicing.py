"""Slice and Range, with symbolic bounds too."""

from __future__ import annotations

from typing import Any

from tvm import relax, tirx

from ..extents import are_equal, as_tensor, is_provable, shape_of, simplified, wide
from .node import Converter, Node

R = relax.op

#: Exporters spell "to the end" as the largest int32 or int64.
_BEYOND_ALL = 2**31 - 1


def _range(node: Node) -> relax.Expr | None:
    start, end, step = ((node.numbers(at) or [None])[0] for at in range(3))
    if "int" not in node.dtype or start is None or end is None or not isinstance(step, int):
        return None
    counts = _counts(_length(start, end, step), start, step)
    return counts if node.dtype == "int64" else R.astype(counts, node.dtype)


def _length(start: Any, end: Any, step: int) -> Any:
    if step == 0:
        raise ValueError("its step is 0")
    span = end - start if step > 0 else start - end
    return simplified(tirx.max(wide((span + abs(step) - 1) // abs(step)), wide(0)))


def positions(count: Any) -> relax.Expr:
    return R.arange(wide(0), wide(count), dtype="int64")


def _counts(length: Any, start: Any, step: int) -> relax.Expr:
    counts = positions(length)
    counts = counts if step == 1 else R.multiply(counts, as_tensor(step))
    return counts if are_equal(start, 0) else R.add(counts, as_tensor(start))


def _slice(node: Node) -> relax.Expr | None:
    """With symbolic bounds TVM reads past the end, and with a symbolic axis it cannot simplify."""
    if (shape := node.shape) is None:
        return None
    starts, ends = (node.setting(at, node.attrs.get(n)) for at, n in ((1, "starts"), (2, "ends")))
    axes = node.setting(3, node.attrs.get("axes", range(len(starts or []))))
    steps = node.setting(4, [1] * len(starts or []))
    if None in (starts, ends, axes, steps) or not all(isinstance(n, int) for n in [*axes, *steps]):
        return _slice_by_data(node, shape)
    x = node.inputs[0]
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        extent, axis = shape[axis], axis % len(shape)
        step = max(-_BEYOND_ALL, min(step, _BEYOND_ALL))
        # Going backwards from before the first element still gives that one, unlike in NumPy.
        least_end, most = (0, extent) if step > 0 else (-1, extent - 1)
        start, end = _place(start, extent, 0, most), _place(end, extent, least_end, most)
        length = _length(start, end, step)
        x = cut(x, axis, extent, start, length, step)
    return x


def cut(x: relax.Expr, axis: int, extent: Any, start: Any, length: Any, step: int = 1) -> Any:
    """`length` elements of an axis of `extent`, which must hold them."""
    if step == 1 and are_equal(length, extent):
        return x
    if step > 0 and all(isinstance(n, int) for n in (start, length, extent)) and length:
        end = start + (length - 1) * step + 1
        return R.strided_slice(x, [axis], [start], [end], [step], assume_inbound=True)
    return R.take(x, _counts(length, start, step), axis, mode="clip")


def _slice_by_data(node: Node, shape: list[Any]) -> relax.Expr:
    x, starts = node.inputs[0], R.astype(node.inputs[1], "int64")
    axes = node.inputs[3] if node.has(3) else R.arange(shape_of(node.inputs[1])[0], dtype="int64")
    extents = R.take(R.stack([as_tensor(extent) for extent in shape]), axes, 0)
    return node.stock(x, R.maximum(starts, R.negative(extents)))


def _place(bound: Any, extent: Any, least: int, most: Any) -> Any:
    """Where a slice's bound lies, counted from the start."""
    if isinstance(bound, int) and abs(bound) >= _BEYOND_ALL and not isinstance(extent, int):
        place = most if bound > 0 else least
    elif is_provable(bound >= 0):
        place = bound
    elif is_provable(bound < 0):
        place = bound + extent
    else:
        is_from_end = tirx.min(tirx.max(0 - bound, wide(0)), wide(1))
        place = bound + is_from_end * extent
    return simplified(tirx.min(tirx.max(wide(place), wide(least)), wide(most)))


CONVERTERS: dict[str, Converter] = {"Range": _range, "Slice": _slice}
