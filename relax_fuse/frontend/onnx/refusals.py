"""What TVM would import from ONNX, only to give wrong results or to fail later."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import onnx
from tvm import relax
from tvm.relax.frontend.onnx import onnx_frontend as stock

from relax_fuse.errors import UsageError
from relax_fuse.ir.dtypes import SUPPORTED

from ..extents import shape_of
from . import STANDARD_DOMAINS
from .attention import STANDARD_ATTENTION
from .catalogue import CONVERTERS
from .functions import is_function, nested
from .node import Node, has_shape

#: TVM's suppression of boxes reads GPU memory from the host.
_KNOWN_OPS = {*stock._get_convert_map(), *CONVERTERS, "If", "Loop", "Scan"} - {"AllClassNMS"}
#: TVM gives nothing, or a placeholder, for the other outputs of these.
_FIRST_OUTPUT_ONLY = ("Attention", "SkipLayerNormalization")
_STRING = onnx.TensorProto.STRING
#: If that input is data, TVM refuses these obscurely, or has kernels read a shape on the host.
_STEERED_BY_SECOND = ("AffineGrid", "Split", "Squeeze", "Unsqueeze")
#: Before opset 7, an `axis` says where in the first operand the second is broadcast.
_ALIGNED_BY_AXIS = (
    *("Add", "Div", "Mul", "Pow", "Sub"),
    *("And", "Equal", "Greater", "Less", "Or", "Xor"),
)


def has_converter(node: Any) -> bool:
    # Of two ops that share a name, TVM knows one.
    is_microsofts = node.domain == "com.microsoft" and node.op_type not in ("Pad", "Unique")
    return node.op_type in _KNOWN_OPS and (node.domain in STANDARD_DOMAINS or is_microsofts)


def check_ops(nodes: Any, opset: int) -> None:
    unknown = {
        node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"
        for node in nested(nodes)
        if not has_converter(node) and not is_function(node, opset)
    }
    if unknown:
        raise UsageError(f"these ONNX ops cannot be imported: {', '.join(sorted(unknown))}")


def check_graph(graph: Any, opset: int) -> None:
    check_ops(graph.node, opset)
    nodes = list(nested(graph.node))
    used = {name for node in nodes for name in node.input if name}
    used |= {value.name for part in _graphs(graph) for value in part.output}
    strings = {x.name for x in graph.input if x.type.tensor_type.elem_type == _STRING}
    strings |= {
        x.name for part in _graphs(graph) for x in part.initializer if x.data_type == _STRING
    }
    for node in nodes:
        if strings.intersection(node.input):
            raise refusal(node.op_type, node.name, "kernels cannot hold strings")
        if op_of(node) in _FIRST_OUTPUT_ONLY and used.intersection(node.output[1:]):
            raise refusal(node.op_type, node.name, "only its first output is computed")


def op_of(node: Any) -> str:
    is_standard_attention = node.op_type == "Attention" and node.domain != "com.microsoft"
    return STANDARD_ATTENTION if is_standard_attention else str(node.op_type)


def _graphs(graph: Any) -> Iterator[Any]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def check_node(node: Node) -> None:
    tensors = (x for x in node.inputs if has_shape(x) and x.ty.dtype is not None)
    for dtype in {str(x.ty.dtype) for x in tensors}.difference(SUPPORTED):
        raise ValueError(f"kernels cannot hold {dtype}")
    if node.op in _ALIGNED_BY_AXIS and "axis" in node.attrs:
        first, second = (x.ty.ndim for x in node.inputs)
        if second and node.attrs["axis"] % first != first - second:
            raise ValueError("it broadcasts by an axis, as before opset 7")
    if node.op == "BatchNormalization" and node.opset < 14 and node.output_count > 1:
        raise ValueError("it is in training mode, in the form of before opset 14")
    takes_argument = node.op in _STEERED_BY_SECOND or node.op.startswith("Reduce")
    if takes_argument and node.has(1) and shape_of(node.inputs[1]) != [0]:
        node.known(1)
    if node.op == "RoiAlign" and node.text("mode", "") == "max":
        raise ValueError("its mode max is not supported")


def check_outputs(graph: Any, main: relax.Function) -> None:
    """Only the dtypes are checked: the shapes that a graph declares are often stale."""
    results = main.ret_ty.fields if len(graph.output) > 1 else [main.ret_ty]
    for output, result in zip(graph.output, results, strict=True):
        code = output.type.tensor_type.elem_type
        if not code or not isinstance(result, relax.TensorType) or result.dtype is None:
            continue
        if (declared := onnx.helper.tensor_dtype_to_np_dtype(code).name) != str(result.dtype):
            maker = next((n.op_type for n in graph.node if output.name in n.output), "the graph")
            raise UsageError(
                f"the output {output.name} is declared as {declared}, "
                f"but {maker} gives {result.dtype}"
            )


def refusal(op: str, name: str, cause: str) -> UsageError:
    # TVM spells out an op's whole record where its name would do.
    cause = re.sub(r'ir\.Op\(.*? name="([\w.]+)".*?support_level=\d+\)', r"\1", cause)
    return UsageError(f"{op}{f' ({name})' if name else ''} cannot be imported: {cause}")
