"""A buffer that a model reaches through another object, as Hugging Face's reach their cache."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram


@contextlib.contextmanager
def buffers_for_aliases(program: ExportedProgram) -> Iterator[None]:
    """An export takes it for a constant as well, and cannot then decompose a write to it."""
    signature, state = program.graph_signature, {**program.state_dict, **program.constants}
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    buffers = {_place(state[key]): nodes[name] for name, key in signature.inputs_to_buffers.items()}
    with contextlib.ExitStack() as undo:
        for name, key in signature.inputs_to_lifted_tensor_constants.items():
            if (place := _place(state[key])) is None or place not in buffers:
                continue
            for user in list(nodes[name].users):
                undo.callback(setattr, user, "args", user.args)
                undo.callback(setattr, user, "kwargs", user.kwargs)
                user.replace_input_with(nodes[name], buffers[place])
            for holder, entry in [(program.constants, key), (nodes[name].meta, "val")]:
                undo.callback(holder.__setitem__, entry, holder[entry])
                holder[entry] = torch.empty_like(holder[entry])
        yield


def _place(tensor: torch.Tensor) -> Any:
    if tensor.layout != torch.strided or not tensor.data_ptr():
        return None
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
