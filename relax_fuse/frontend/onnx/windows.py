"""The pools and convolutions whose windows TVM puts in the wrong place."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tvm import relax

from ..extents import shape_of
from ..limits import Limit
from .node import Converter, Node
from .patches import places_of_maxima

R = relax.op

_SAME = ("SAME_UPPER", "SAME_LOWER")


def _windows(node: Node, kernel: Any) -> list[tuple[Any, int, int]]:
    """For each spatial axis: its extent, the stride, and the span of the dilated kernel."""
    strides, dilations = (node.attrs.get(n, [1] * len(kernel)) for n in ("strides", "dilations"))
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    return list(zip(shape_of(node.inputs[0])[2:], strides, spans, strict=True))


def _static(size: Any, cause: str) -> int:
    if not isinstance(size, int):
        raise ValueError(f"its {cause} needs static spatial sizes")
    return size


def _shared_out(node: Node, totals: list[int]) -> list[int]:
    """The pads before each axis, and then those after."""
    halves = [n // 2 for n in totals], [n - n // 2 for n in totals]
    before, after = halves if node.text("auto_pad", "") == "SAME_UPPER" else halves[::-1]
    return before + after


def _with_pads(node: Node) -> Node:
    """TVM's automatic pads overlook the dilation, or round the number of windows down."""
    if node.text("auto_pad", "") not in _SAME:
        return node
    totals = []
    kernel = node.attrs.get("kernel_shape") or shape_of(node.inputs[1])[2:]
    for extent, stride, span in _windows(node, kernel):
        spare = 0 if stride == 1 else (_static(extent, "auto_pad") - 1) % stride
        totals.append(max(span - spare - 1, 0))
    explicit = {"auto_pad": b"NOTSET", "pads": _shared_out(node, totals), "ceil_mode": 0}
    return replace(node, attrs=node.attrs | explicit)


def _evenly_padded(node: Node) -> relax.Expr:
    return _with_pads(node).stock()


def _max_pool(node: Node) -> relax.Expr:
    node = _with_pads(node)
    maxima = node.builder.normalize(node.stock())
    if node.output_count == 1:
        return maxima
    maxima = node.builder.emit(maxima)
    return relax.Tuple([maxima, places_of_maxima(node, maxima)])


def _lp_pool(node: Node) -> relax.Expr | None:
    """TVM scales a mean by the whole kernel, though under `ceil_mode` a window may be cut short."""
    if not node.attrs.get("ceil_mode") or node.text("auto_pad", "") in _SAME:
        return _evenly_padded(node)
    windows = _windows(node, node.attrs["kernel_shape"])
    pads = list(node.attrs.get("pads", [0, 0] * len(windows)))
    for axis, (extent, stride, span) in enumerate(windows):
        end = extent + pads[axis]
        room = end + pads[axis + len(windows)] - span
        if not isinstance(room, int):
            reason = "as the windows of a pool under ceil_mode must fit a symbolic size"
            node.limits.append(Limit(room % stride, None, 0, reason))
        elif room + (overhang := -room % stride) < end:
            pads[axis + len(windows)] += overhang
    return node.stock(pads=pads, ceil_mode=0)


def _conv_transpose(node: Node) -> relax.Expr | None:
    """TVM ignores `output_shape`, and comes short if a kernel is narrower than its stride."""
    wanted = node.attrs.get("output_shape")
    if wanted is None and node.text("auto_pad", "") not in _SAME:
        return None
    windows = _windows(node, shape_of(node.inputs[1])[2:])
    rank = len(windows)
    extras, totals = node.attrs.get("output_padding", [0] * rank), []
    for axis, (extent, stride, span) in enumerate(windows):
        beyond = wanted[axis - rank] - _static(extent, "output_shape") * stride if wanted else 0
        totals.append(span + extras[axis] - stride - beyond)
    pads = _shared_out(node, totals)
    # Relax has no negative pads, but can add less than a stride at the end.
    extras = [extra + max(-pad, 0) for extra, pad in zip(extras, pads[rank:], strict=True)]
    if min(pads[:rank]) < 0 or any(n >= w[1] for n, w in zip(extras, windows, strict=True)):
        raise ValueError("its output_shape or auto_pad asks for more than its windows cover")
    return node.stock(auto_pad=b"NOTSET", pads=[max(n, 0) for n in pads], output_padding=extras)


def _roi_align(node: Node) -> relax.Expr | None:
    """TVM takes off the half pixel before it scales the regions, and ONNX after."""
    default = "half_pixel" if node.opset >= 16 else "output_half_pixel"
    scale = node.attrs.get("spatial_scale", 1)
    if node.text("coordinate_transformation_mode", default) != "half_pixel" or scale == 1:
        return None
    x, regions = node.inputs[:2]
    return node.stock(x, R.add(regions, relax.const(0.5 - 0.5 / scale, node.dtype)))


def _max_roi_pool(node: Node) -> relax.Expr:
    """TVM rounds a negative half up, and ONNX Runtime away from zero."""
    x, regions = node.inputs
    scales = relax.const([1] + [node.attrs.get("spatial_scale", 1)] * 4, node.dtype)
    corners = regions * scales
    rounded = R.sign(corners) * R.floor(R.abs(corners) + relax.const(0.5, node.dtype))
    return node.stock(x, rounded, spatial_scale=1.0)


CONVERTERS: dict[str, Converter] = {
    "AveragePool": _evenly_padded,
    "Conv": _evenly_padded,
    "ConvTranspose": _conv_transpose,
    "LpPool": _lp_pool,
    "MaxPool": _max_pool,
    "MaxRoiPool": _max_roi_pool,
    "RoiAlign": _roi_align,
}
