"""Sizes that are compiled in. `int` of one adds a guard, so PyTorch recompiles if it changes."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.fx import Graph, Node

from ..aten.attention import OVERLOADS
from ..aten.op import name_of
from ..aten.token_attention import EFFICIENT, FLASH, VARIABLE_LENGTH
from .results import example_of, is_tensor

#: The axis of the heads in each attention op. `flex_attention` makes its own static.
_HEADS = dict.fromkeys(OVERLOADS, -3) | dict.fromkeys((EFFICIENT, FLASH, VARIABLE_LENGTH), -2)


def fix_heads(graph: Graph) -> None:
    """One kernel needs a static size of head, and a static number of heads that share keys."""
    for node in graph.nodes:
        if node.op == "call_function" and (axis := _HEADS.get(name_of(node))):
            query, key, value = map(example_of, node.args[:3])
            for x in (query, key, value):
                int(x.shape[-1])
            if min(query.ndim, key.ndim) > 2 and query.shape[axis] != key.shape[axis]:
                for x in (query, key, value):
                    int(x.shape[axis])


def fix_loose_integers(placeholders: Sequence[Node]) -> None:
    """Kernels learn sizes from their tensors, and so no integer that is not an extent."""
    shapes = (example_of(node).shape for node in placeholders if is_tensor(node))
    extents = {n.node.expr for shape in shapes for n in shape if isinstance(n, torch.SymInt)}
    for node in placeholders:
        value = example_of(node)
        if isinstance(value, torch.SymInt) and node.users and value.node.expr not in extents:
            int(value)
