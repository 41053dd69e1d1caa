"""Imports ONNX models through TVM's importer, fixing what would be wrong, unfused or fail."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import tvm

from relax_fuse.errors import UsageError
from relax_fuse.threads import compiling

from ..extras import require
from ..failures import one_line, release_quietly

#: The attribute of `main` that maps a renamed parameter to the name that the model gives it.
SOURCE_NAMES = "relax_fuse.source_names"
STANDARD_DOMAINS = ("", "ai.onnx")


@compiling()
def from_onnx(
    model: Any,
    shapes: Mapping[str, Sequence[int]] | None = None,
    *,
    keep_params_as_input: bool = False,
) -> tvm.IRModule:
    """Convert an `onnx.ModelProto`, or the file that holds one, to a Relax module.

    Named dimensions stay symbolic, except in the inputs whose `shapes` are given. The weights
    are constants unless `keep_params_as_input`, as in `from_torch`.
    """
    onnx = require("onnx", "from_onnx")
    from onnx import inliner

    from .importer import import_graph
    from .refusals import check_graph

    if isinstance(model, str | os.PathLike):
        try:
            model = onnx.load(model, format="protobuf")
        except Exception as error:
            raise UsageError(f"ONNX cannot load the model: {one_line(error)}") from error
    if not isinstance(model, onnx.ModelProto):
        raise UsageError(f"from_onnx takes a ModelProto or a path, not {type(model).__name__}")
    versions = [entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS]
    if not versions or not model.graph.output:
        raise UsageError("the ONNX model has no opset or no outputs")
    names = [value.name for value in model.graph.input]
    if unknown := sorted(set(shapes or {}) - set(names)):
        raise UsageError(f"the model has no input {unknown[0]}; its inputs are {', '.join(names)}")
    if model.functions:
        model = inliner.inline_local_functions(model)
    check_graph(model.graph, versions[0])

    try:
        given = {name: list(shape) for name, shape in (shapes or {}).items()}
        return import_graph(model.graph, versions[0], given, keep_params_as_input)
    except Exception as error:
        is_ours = isinstance(error, UsageError)
        message = str(error) if is_ours else f"TVM cannot import the model: {one_line(error)}"
        release_quietly(error)
        raise UsageError(message) from None
