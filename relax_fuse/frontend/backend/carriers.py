"""Kernels take only tensors, so a number that no input's shape gives is passed in one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols, statically_known_true
from torch.utils._pytree import tree_leaves

from ..aten.constants import attribute
from ..aten.opaque_sizes import opaque_parts
from .numbers import Number, Numbers, example_of, is_tensor

#: Makes a tensor from the arguments of a call, on a device.
Carrier = Callable[[Sequence[Any], torch.device], torch.Tensor]

_DTYPES = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}


def carry_numbers(graph: Graph) -> dict[Node, Carrier]:
    """Adds a placeholder for each such number, after the others."""
    placeholders = graph.find_nodes(op="placeholder")
    shapes = (example_of(node).shape for node in placeholders if is_tensor(node))
    known = {n.node.expr for shape in shapes for n in shape if isinstance(n, torch.SymInt)}
    typed = [x for x in graph.nodes if is_tensor(x) or (x.users and type(example_of(x)) in _DTYPES)]
    needed = {symbol for node in typed for symbol in _symbols_in(example_of(node))}
    body = next(node for node in graph.nodes if node.op != "placeholder")
    carriers: dict[Node, Carrier] = {}
    for at, node in enumerate(placeholders):
        number = example_of(node)
        if (dtype := _DTYPES.get(type(number))) is None:
            continue
        is_integer = dtype == torch.int64
        if not (number.node.expr in needed - known if is_integer else node.users):
            continue
        known.add(number.node.expr)
        with graph.inserting_after(next(reversed(carriers), placeholders[-1])):
            carrier = graph.placeholder(f"{node.name}_in_tensor")
        if is_integer and statically_known_true(number >= 0):
            carrier.meta["val"] = torch.empty((0, number), dtype=torch.float32, device="meta")
            carriers[carrier] = functools.partial(_in_shape, at)
            continue
        carrier.meta["val"] = torch.empty((), dtype=dtype, device="meta")
        carriers[carrier] = functools.partial(_in_element, at, dtype)
        with graph.inserting_before(body):
            item = graph.call_function(torch.ops.aten._local_scalar_dense.default, (carrier,))
        item.meta["val"] = number
        node.replace_all_uses_with(item)
    return carriers


def opaque_sizes(graph: Graph) -> list[torch.SymInt]:
    sizes = {size.node.expr: size for size in _sizes_in(graph)}
    parts = (part for size in sizes.values() for part in opaque_parts(size))
    return list({part.node.expr: part for part in parts}.values())


def carry_sizes(graph: Graph, sizes: Sequence[torch.SymInt], given: Numbers) -> dict[Node, Carrier]:
    """Adds a placeholder for each size, after the others."""
    carriers: dict[Node, Carrier] = {}
    for at, size in enumerate(sizes):
        with graph.inserting_before(next(x for x in graph.nodes if x.op != "placeholder")):
            carrier = graph.placeholder(f"size{at}_in_tensor")
        carrier.meta["val"] = torch.empty((0, size), dtype=torch.float32, device="meta")
        carriers[carrier] = functools.partial(_worked_out, given.function(size))
    return carriers


def _sizes_in(graph: Graph) -> Iterator[torch.SymInt]:
    for node in graph.nodes:
        if node.op == "get_attr" and isinstance(branch := attribute(node), GraphModule):
            yield from _sizes_in(branch.graph)
        for example in tree_leaves(example_of(node)):
            numbers = example.shape if isinstance(example, torch.Tensor) else [example]
            yield from (number for number in numbers if isinstance(number, torch.SymInt))


def _worked_out(size: Number, args: Sequence[Any], device: torch.device) -> torch.Tensor:
    return torch.empty((0, size(args, ())), dtype=torch.float32, device=device)


def _symbols_in(example: Any) -> Any:
    return free_symbols(tuple(example.shape) if isinstance(example, torch.Tensor) else example)


def _in_shape(at: int, args: Sequence[Any], device: torch.device) -> torch.Tensor:
    return torch.empty((0, args[at]), dtype=torch.float32, device=device)


def _in_element(
    at: int, dtype: torch.dtype, args: Sequence[Any], device: torch.device
) -> torch.Tensor:
    return torch.full((), args[at], dtype=dtype, device=device)
