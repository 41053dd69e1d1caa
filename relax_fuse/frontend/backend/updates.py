"""A graph's writes to its inputs, which AOTAutograd spells as a `copy_` of the whole new value."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.fx import Graph


def take_updates(graph: Graph) -> dict[int, int]:
    """Makes each new value an output, after the others. Gives its input's place by its own."""
    places = {node: at for at, node in enumerate(graph.find_nodes(op="placeholder"))}
    copies = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    targets = [copy.args[0] for copy in copies]
    values = [copy.args[1] for copy in copies]
    # Anything else is no result of functionalisation, and stays with PyTorch.
    is_functional = (
        len({*targets, *values}) == 2 * len(copies)
        and all(target in places for target in targets)
        and all(value.op == "call_function" for value in values)
    )
    if not is_functional:
        return {}
    for copy, value in zip(copies, values, strict=True):
        copy.replace_all_uses_with(value)
        graph.erase_node(copy)
    outputs = list(graph.output_node().args[0])
    graph.output_node().args = ([*outputs, *values],)
    return {at: places[target] for at, target in enumerate(targets, start=len(outputs))}


def overlapping(tensors: Sequence[torch.Tensor]) -> set[int]:
    """The places of the contiguous tensors that share memory with another."""
    found: set[int] = set()
    reach, reacher = 0, 0
    for start, at in sorted([(x.data_ptr(), at) for at, x in enumerate(tensors)]):
        if start < reach:
            found.update((at, reacher))
        if (end := start + tensors[at].nbytes) > reach:
            reach, reacher = end, at
    return found
