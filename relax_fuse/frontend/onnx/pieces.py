"""Split and TopK, whose sizes may follow from shapes."""

from __future__ import annotations

import itertools
from typing import Any

from tvm import relax, tirx

from ..extents import is_provable, shape_of, simplified, wide
from ..limits import Condition, Limit
from .agreement import matched
from .node import Converter, Node
from .slicing import cut

R = relax.op


def _require_natural(node: Node, size: Any) -> None:
    if is_provable(size < 0):
        raise ValueError(f"it cannot take {size} elements")
    if not is_provable(size >= 0):
        node.limits.append(Condition(size >= 0, f"for {node.op} to take no negative count"))


def _pieces(node: Node, x: relax.Expr, sizes: list[Any]) -> relax.Expr:
    axis = node.attrs.get("axis", 0) % x.ty.ndim
    starts = map(simplified, itertools.accumulate(sizes, initial=0))
    spans = zip(starts, sizes, strict=False)
    if node.values[0] is not None and all(isinstance(n, int) for n in sizes):
        # As slices, the pieces of a shape are known too.
        bounds = ([relax.const([n], "int64") for n in (at, at + size, axis)] for at, size in spans)
        return relax.Tuple([node.apply("Slice", x, *each) for each in bounds])
    return relax.Tuple([cut(x, axis, shape_of(x)[axis], *span) for span in spans])


def _split(node: Node) -> relax.Expr | None:
    """Relax's split cannot be compiled with an empty piece, and trusts the sizes to fit."""
    if node.shape is None or (sizes := node.setting(1, node.attrs.get("split", []))) is None:
        return None
    x, axis, count = node.inputs[0], node.attrs.get("axis", 0), node.output_count
    if sizes:
        for size in sizes:
            _require_natural(node, size)
        return _pieces(node, matched(node, x, axis, simplified(sum(sizes))), list(sizes))
    extent = wide(node.shape[axis])
    most = simplified((extent + (count - 1)) // count)
    left = (tirx.max(extent - at * most, wide(0)) for at in range(1, count))
    return _pieces(node, x, [most, *(simplified(tirx.min(wide(most), n)) for n in left)])


def _split_to_sequence(node: Node) -> relax.Expr | None:
    """TVM evens out the pieces, where only the last may be short."""
    if node.shape is None or not node.has(1) or node.inputs[1].ty.ndim or not node.setting(1):
        return None
    (size,), extent = node.setting(1), node.shape[node.attrs.get("axis", 0)]
    if not isinstance(extent, int) or not isinstance(size, int) or extent % size == 0:
        return None
    return _pieces(node, node.inputs[0], [size] * (extent // size) + [extent % size])


def _top_k(node: Node) -> relax.Expr:
    """To Relax, a count is static, and 0 means all. Where any order will do, so will the sorted."""
    x = node.inputs[0]
    (count,) = node.setting(1, [node.attrs.get("k")]) or [None]
    if count is None:
        raise ValueError("its k depends on data")
    _require_natural(node, count)
    axis = node.attrs.get("axis", -1) % x.ty.ndim
    extent, reason = shape_of(x)[axis], "for TopK to take that many"
    if isinstance(count, int) and count:
        node.limits.append(Limit(wide(extent), count, None, reason))
        return node.stock(sorted=1)
    if not is_provable(fits := wide(count) <= extent):
        node.limits.append(Condition(fits, reason))
    order = R.argsort(x, axis, bool(node.attrs.get("largest", 1)), dtype="int64")
    places = node.builder.emit(cut(order, axis, extent, 0, count))
    return relax.Tuple([R.gather_elements(x, places, axis), places])


CONVERTERS: dict[str, Converter] = {
    "Split": _split,
    "SplitToSequence": _split_to_sequence,
    "TopK": _top_k,
}
