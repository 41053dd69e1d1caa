"""Ops that the standard defines as a graph of other ops."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from . import STANDARD_DOMAINS
from .node import has_shape


def _schema(node: Any, opset: int) -> Any:
    is_standard = node.domain in STANDARD_DOMAINS and onnx.defs.has(node.op_type, opset)
    return onnx.defs.get_schema(node.op_type, opset) if is_standard else None


def _versions(schema: Any) -> list[int]:
    return [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]


def is_function(node: Any, opset: int) -> bool:
    return (schema := _schema(node, opset)) is not None and bool(_versions(schema))


def body_of(node: Any, inputs: Sequence[Any], opset: int) -> tuple[Any, int]:
    """The function with this call's attributes filled in, and the opset that it is written in."""
    schema = _schema(node, opset)
    version = max((n for n in _versions(schema) if n <= opset), default=min(_versions(schema)))
    if version in schema.function_opset_versions:
        text = schema.get_function_with_opset_version(version)
    else:
        types = [_type_of(x).SerializeToString() for x in inputs]
        call = version, node.SerializeToString(), types
        text = schema.get_context_dependent_function_with_opset_version(*call)
    function = onnx.FunctionProto.FromString(text)
    if not function.node:
        raise ValueError("ONNX does not define it for these inputs")
    defaults = {name: x.default_value for name, x in schema.attributes.items()}
    given = {name: x for name, x in defaults.items() if x.type} | {
        x.name: x for x in node.attribute
    }
    _fill_in(function.node, given)
    written_in = (x.version for x in function.opset_import if x.domain in STANDARD_DOMAINS)
    return function, next(written_in, version)


def _type_of(x: Any) -> Any:
    if not has_shape(x):
        return onnx.TypeProto()
    code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(str(x.ty.dtype)))
    extents = [getattr(n, "value", None) for n in x.ty.shape.values]
    return onnx.helper.make_tensor_type_proto(
        code, [n if type(n) is int else None for n in extents]
    )


def _fill_in(nodes: Any, given: Mapping[str, Any]) -> None:
    for node in nested(nodes):
        for attribute in [x for x in node.attribute if x.ref_attr_name]:
            if (value := given.get(attribute.ref_attr_name)) is None:
                node.attribute.remove(attribute)
            else:
                name = attribute.name
                attribute.CopyFrom(value)
                attribute.name = name


def nested(nodes: Any) -> Iterator[Any]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from nested(attribute.g.node)
