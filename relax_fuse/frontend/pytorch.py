"""Exports a PyTorch model, and hands its graph to the importer."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tvm

from relax_fuse.errors import UsageError

from .extras import require
from .failures import one_line


def from_torch(
    model: Any,
    args: tuple[Any, ...] | None = None,
    dynamic_shapes: Any = None,
    *,
    keep_params_as_input: bool = False,
) -> tvm.IRModule:
    """Convert a `torch.nn.Module` or a `torch.export.ExportedProgram` to a Relax module.

    A model is exported with the example inputs `args` and with `dynamic_shapes`, as
    `torch.export.export` takes them. `main` takes the model's inputs and returns one tensor, or a
    flat tuple of several. The weights are constants; with `keep_params_as_input` they follow the
    inputs instead, and `tvm.relax.frontend.detach_params` gives their values.
    """
    torch = require("torch", "from_torch")
    from .aten import decompositions, flex_spelled_out, import_graph
    from .aten.assumptions import agrees_at_one
    from .aten.constants import to_tvm

    model = _model_on_cpu(model)
    with torch.no_grad():
        exported, branches = _export(model, args, dynamic_shapes)
        with flex_spelled_out(exported.graph_module):
            program = exported.run_decompositions(decompositions())
    signature, graph = program.graph_signature, program.graph
    if changed := [
        *signature.buffers_to_mutate.values(),
        *signature.user_inputs_to_mutate.values(),
    ]:
        raise UsageError(
            f"the model writes to {', '.join(changed)}, but a Relax function keeps no state: "
            "call eval() on the model, and return new values instead of updating tensors in place"
        )
    nodes = {node.name: node for node in graph.nodes}
    state = {**program.state_dict, **program.constants}
    weights = {nodes[name]: state[key] for name, key in signature.inputs_to_parameters.items()}
    others = {**signature.inputs_to_buffers, **signature.inputs_to_lifted_tensor_constants}
    buffers = {nodes[name]: state[key] for name, key in others.items()}
    inputs = [n for n in graph.find_nodes(op="placeholder") if _is_tensor(n)]
    inputs = [node for node in inputs if node not in weights and node not in buffers]
    outputs = [result for result in graph.output_node().args[0] if result is not None]
    if not outputs or not all(map(_is_tensor, outputs)):
        raise UsageError("the model must return tensors, and nothing else but None")

    convert = functools.partial(
        import_graph,
        program.graph_module,
        buffers=buffers,
        ranges=program.range_constraints,
        never_one=[sizes for sizes in branches if not agrees_at_one(model, exported, sizes)],
    )
    if not keep_params_as_input:
        return convert(inputs, outputs, weights=weights)
    mod = convert([*inputs, *weights], outputs)
    values = [to_tvm(weight.cpu()) for weight in weights.values()]
    mod["main"] = mod["main"].with_attrs({"num_input": len(inputs), "params": values})
    return mod


def load_exported(path: Path) -> tvm.IRModule:
    """The module for a file that `torch.export.save` wrote."""
    torch = require("torch", "a .pt2 file")
    if not zipfile.is_zipfile(path):
        raise UsageError("this file was not written by torch.export.save")
    try:
        with path.open("rb") as file:
            program = torch.export.load(file)
    except Exception as error:
        raise UsageError(f"PyTorch cannot load this file: {one_line(error)}") from error
    return from_torch(program)


def _is_tensor(node: Any) -> bool:
    return hasattr(getattr(node, "meta", {}).get("val"), "shape")


def _export(model: Any, args: tuple[Any, ...] | None, dynamic_shapes: Any) -> tuple[Any, set[Any]]:
    """The program, and what `watch_branches` found while it was traced."""
    import torch

    from .aten.assumptions import replay_guards, watch_branches

    if isinstance(model, torch.export.ExportedProgram):
        if args is not None or dynamic_shapes is not None:
            raise UsageError("an ExportedProgram has its shapes: pass no args or dynamic_shapes")
        replay_guards(model)
        return model, set()
    if not isinstance(model, torch.nn.Module):
        raise UsageError(
            f"from_torch takes a torch.nn.Module or an ExportedProgram, not {type(model).__name__}"
        )
    if not isinstance(args, tuple | list):
        raise UsageError("from_torch needs example inputs as a tuple: from_torch(model, (x,))")
    args = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, tuple(args))
    with _gathered_experts(model), watch_branches() as branches:
        return torch.export.export(model, args, dynamic_shapes=dynamic_shapes), branches


@contextlib.contextmanager
def _gathered_experts(model: Any) -> Iterator[None]:
    """Hugging Face's default experts sort their tokens, which our own routing would do again."""
    with contextlib.ExitStack() as undo:
        for part in model.modules():
            if hasattr(part, "set_experts_implementation"):
                chosen = part.config._experts_implementation
                if chosen in ("grouped_mm", "auto"):
                    part.set_experts_implementation({"": "batched_mm"})
                    undo.callback(part.set_experts_implementation, {"": chosen})
        yield


def _model_on_cpu(model: Any) -> Any:
    """There no op decomposes to one of cuDNN's."""
    import torch

    if not isinstance(model, torch.nn.Module):
        return model
    moved = {
        id(tensor): torch.nn.Parameter(tensor.detach().cpu(), tensor.requires_grad)
        if isinstance(tensor, torch.nn.Parameter)
        else tensor.cpu()
        for tensor in itertools.chain(model.parameters(), model.buffers())
        if tensor.is_cuda
    }
    # As the copy's memo, `moved` stands in for the weights: the GPU never holds them twice.
    return copy.deepcopy(model, moved) if moved else model
