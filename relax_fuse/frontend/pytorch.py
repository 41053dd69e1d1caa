"""Exports a PyTorch model, and hands its graph to the importer."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tvm

from relax_fuse.bridge.updates import with_updates
from relax_fuse.errors import UsageError

from .extras import require
from .failures import one_line


def from_torch(
    model: Any,
    args: tuple[Any, ...] | None = None,
    dynamic_shapes: Any = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    keep_params_as_input: bool = False,
) -> tvm.IRModule:
    """Convert a `torch.nn.Module` or a `torch.export.ExportedProgram` to a Relax module.

    A model is exported with the example inputs `args` and `kwargs`, and with `dynamic_shapes`, as
    `torch.export.export` takes them. `main` takes the model's inputs and returns one tensor, or a
    flat tuple of several. The weights are constants; with `keep_params_as_input` they follow the
    inputs instead, and `tvm.relax.frontend.detach_params` gives their values.

    What the model writes to, `main` updates in place. Such buffers are inputs too, after the
    model's own, and new values that the model does not return follow its results.
    """
    torch = require("torch", "from_torch")
    from .aten import decompositions, flex_spelled_out, import_graph
    from .aten.aliases import buffers_for_aliases
    from .aten.assumptions import agrees_at_one
    from .aten.constants import to_tvm

    model = _model_on_cpu(model)
    with torch.no_grad():
        exported, branches = _export(model, args, kwargs, dynamic_shapes)
        with buffers_for_aliases(exported), flex_spelled_out(exported.graph_module):
            program = exported.run_decompositions(decompositions())
    signature, graph = program.graph_signature, program.graph
    nodes = {node.name: node for node in graph.nodes}
    state = {**program.state_dict, **program.constants}
    weights = {nodes[name]: state[key] for name, key in signature.inputs_to_parameters.items()}
    others = {**signature.inputs_to_buffers, **signature.inputs_to_lifted_tensor_constants}
    buffers = {nodes[name]: state[key] for name, key in others.items()}
    inputs = [n for n in graph.find_nodes(op="placeholder") if _is_tensor(n)]
    inputs = [node for node in inputs if node not in weights and node not in buffers]
    outputs, new_values = _results(program, nodes)
    inputs += [node for node in (*weights, *buffers) if node in new_values]
    weights, buffers = ({n: x[n] for n in x if n not in new_values} for x in (weights, buffers))
    outputs += [new_values[x] for x in inputs if x in new_values and new_values[x] not in outputs]
    if not outputs or not all(map(_is_tensor, outputs)):
        raise UsageError("the model must return tensors, and nothing else but None")

    convert = functools.partial(
        import_graph,
        program.graph_module,
        buffers=buffers,
        ranges=program.range_constraints,
        never_one=[sizes for sizes in branches if not agrees_at_one(model, exported, sizes)],
    )
    if keep_params_as_input:
        mod = convert([*inputs, *weights], outputs)
        values = [to_tvm(weight.cpu()) for weight in weights.values()]
        mod["main"] = mod["main"].with_attrs({"num_input": len(inputs), "params": values})
    else:
        mod = convert(inputs, outputs, weights=weights)
    if new_values:
        updates = {outputs.index(value): inputs.index(x) for x, value in new_values.items()}
        mod["main"] = with_updates(mod["main"], updates)
    return mod


def _results(program: Any, nodes: Mapping[str, Any]) -> tuple[list[Any], dict[Any, Any]]:
    """What the model returns, and the new value of each placeholder that it writes to."""
    signature, outputs, new_values = program.graph_signature, [], {}
    held = {spec.target: spec.arg.name for spec in signature.input_specs}
    for spec, result in zip(
        signature.output_specs, program.graph.output_node().args[0], strict=True
    ):
        if spec.kind.name.endswith("_MUTATION"):
            is_input = spec.kind.name == "USER_INPUT_MUTATION"
            new_values[nodes[spec.target if is_input else held[spec.target]]] = result
        elif result is not None:
            outputs.append(result)
    return outputs, new_values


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


def _export(model: Any, args: Any, kwargs: Any, dynamic_shapes: Any) -> tuple[Any, set[Any]]:
    """The program, and what `watch_branches` found while it was traced."""
    import torch

    from .aten.assumptions import replay_guards, watch_branches

    if isinstance(model, torch.export.ExportedProgram):
        if args is not None or kwargs is not None or dynamic_shapes is not None:
            raise UsageError("an ExportedProgram has its shapes: pass no args or dynamic_shapes")
        replay_guards(model)
        return model, set()
    if not isinstance(model, torch.nn.Module):
        raise UsageError(
            f"from_torch takes a torch.nn.Module or an ExportedProgram, not {type(model).__name__}"
        )
    if not isinstance(kwargs, Mapping | None):
        raise UsageError(f"kwargs must be a dict of example inputs, not {type(kwargs).__name__}")
    args = () if args is None and kwargs else args
    if not isinstance(args, tuple | list):
        raise UsageError("from_torch needs example inputs as a tuple: from_torch(model, (x,))")
    given = tuple(args), dict(kwargs or {})
    given = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, given)
    with _gathered_experts(model), watch_branches() as branches:
        return torch.export.export(model, *given, dynamic_shapes=dynamic_shapes), branches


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
