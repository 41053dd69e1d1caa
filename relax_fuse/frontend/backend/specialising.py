"""Sizes that are compiled in. `int` of one adds a guard, so PyTorch recompiles if it changes."""

from __future__ import annotations

import torch
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import free_symbols

from ..aten.attention import OVERLOADS
from ..aten.op import name_of
from ..aten.refusals import objection_to
from ..aten.sizes import is_expressible
from ..aten.token_attention import EFFICIENT, FLASH, VARIABLE_LENGTH
from .numbers import example_of, is_tensor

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


def fix_loose_integers(graph: Graph) -> None:
    """One that is no extent is passed as if it were, unless it is negative or an op objects."""
    placeholders = graph.find_nodes(op="placeholder")
    shapes = (tuple(example_of(node).shape) for node in placeholders if is_tensor(node))
    extents = {symbol for shape in shapes for symbol in free_symbols(shape)}

    integers = (example_of(node) for node in placeholders if node.users)
    loose = {x.node.expr: x for x in integers if isinstance(x, torch.SymInt)}
    loose = {symbol: x for symbol, x in loose.items() if symbol not in extents}
    fixed = {symbol for symbol, integer in loose.items() if integer < 0}
    for node in graph.nodes if loose else ():
        has_objection = node.op == "call_function" and objection_to(node)
        for size in map(example_of, node.all_input_nodes):
            if isinstance(size, torch.SymInt) and (has_objection or not is_expressible(size)):
                fixed |= size.node.expr.free_symbols
    for symbol in fixed.intersection(loose):
        int(loose[symbol])
