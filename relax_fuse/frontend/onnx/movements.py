"""The ops that put elements in other places, or choose between them by place."""

from __future__ import annotations

from tvm import relax

from ..extents import as_tensor, shape_of, simplified, wide
from ..limits import Limit
from .agreement import matched
from .casts import dtype_named
from .node import Converter, Node
from .slicing import positions

R = relax.op


def _on_axis(vector: relax.Expr, axis: int, rank: int) -> relax.Expr:
    return R.expand_dims(vector, [at for at in range(rank) if at != axis])


def _diagonals(x: relax.Expr) -> relax.Expr:
    """The number of the diagonal on which each element of a matrix lies."""
    rows, columns = shape_of(x)[-2:]
    return R.subtract(positions(columns), R.expand_dims(positions(rows), 1))


def _eye(node: Node) -> relax.Expr:
    """TVM refuses a dtype other than the input's."""
    dtype = dtype_named(node.attrs["dtype"]) if "dtype" in node.attrs else node.dtype
    return R.astype(R.equal(_diagonals(node.inputs[0]), as_tensor(node.attrs.get("k", 0))), dtype)


def _triangle(node: Node) -> relax.Expr | None:
    """With a `k` that is data, TVM fails on an empty tensor."""
    if not node.has(1) or node.stored[1] is not None or node.shape is None:
        return None
    compare = R.greater_equal if node.attrs.get("upper", 1) else R.less_equal
    is_kept = compare(_diagonals(node.inputs[0]), R.reshape(node.inputs[1], []))
    return R.where(is_kept, node.inputs[0], relax.const(0, node.dtype))


def _pad(node: Node) -> relax.Expr | None:
    """TVM wraps before it crops, needs a constant value, and reflects past a short axis."""
    x, mode = node.inputs[0], node.text("mode", "constant")
    pads, axes = node.known(1, node.attrs.get("pads")), node.inputs[3:]
    if node.has(2) and node.stored[2] is None:
        padded = node.apply("Pad", x, node.inputs[1], None, *axes, **node.attrs)
        if mode != "constant":
            return padded
        is_inside = node.apply("Pad", R.ones_like(x, "bool"), node.inputs[1], None, *axes)
        return R.where(is_inside, padded, R.reshape(node.inputs[2], []))
    if mode == "wrap" and all(isinstance(n, int) for n in pads) and min(pads) < 0 < max(pads):
        crops, wraps = (relax.const([pick(n, 0) for n in pads], "int64") for pick in (min, max))
        return node.apply(
            "Pad", node.apply("Pad", x, crops, None, *axes), wraps, None, *axes, mode=b"wrap"
        )
    if mode == "reflect" and node.shape:
        half = len(pads) // 2
        padded_axes = node.known(3, range(len(node.shape)))
        for axis, before, after in zip(padded_axes, pads[:half], pads[half:], strict=True):
            if (most := max(before, after)) > 0:
                kept = wide(node.shape[axis] + min(before, 0) + min(after, 0))
                node.limits.append(Limit(kept, most + 1, None, f"for Pad to reflect {most}"))
    return None


def _space_to_depth(node: Node) -> relax.Expr:
    """TVM overlooks the mode."""
    x, size = node.inputs[0], node.attrs["blocksize"]
    batch, channels, *extents = shape_of(x)
    height, width = (simplified(n // size) for n in extents)
    x = matched(node, matched(node, x, 2, height * size), 3, width * size)
    blocks = R.reshape(x, [batch, channels, height, size, width, size])
    order = [0, 1, 3, 5, 2, 4] if node.text("mode", "DCR") == "CRD" else [0, 3, 5, 1, 2, 4]
    return R.reshape(R.permute_dims(blocks, order), [batch, channels * size**2, height, width])


def _reverse_sequence(node: Node) -> relax.Expr:
    x, shape = node.inputs[0], shape_of(node.inputs[0])
    batch, time = node.attrs.get("batch_axis", 1), node.attrs.get("time_axis", 0)
    lengths = _on_axis(matched(node, node.inputs[1], 0, shape[batch]), batch, len(shape))
    places = _on_axis(positions(shape[time]), time, len(shape))
    sources = R.where(R.less(places, lengths), lengths - places - as_tensor(1), places)
    return R.gather_elements(x, R.broadcast_to(sources, shape), time)


def _tensor_scatter(node: Node) -> relax.Expr:
    (cache, update), shape = node.inputs[:2], shape_of(node.inputs[0])
    axis = node.attrs.get("axis", -2) % len(shape)
    for other in sorted(set(range(len(shape))) - {axis}):
        update = matched(node, update, other, shape[other])
    places = _on_axis(positions(shape_of(update)[axis]), axis, len(shape))
    if node.has(2):
        places = places + _on_axis(matched(node, node.inputs[2], 0, shape[0]), 0, len(shape))
    if node.text("mode", "linear") == "circular":
        places = R.floor_mod(places, as_tensor(shape[axis]))
    return R.scatter_elements(cache, R.broadcast_to(places, shape_of(update)), update, axis)


CONVERTERS: dict[str, Converter] = {
    "EyeLike": _eye,
    "Pad": _pad,
    "ReverseSequence": _reverse_sequence,
    "SpaceToDepth": _space_to_depth,
    "TensorScatter": _tensor_scatter,
    "Trilu": _triangle,
}
