"""Gives a graph's results the storage, strides and Python types that they have in eager mode.

Relax knows only values, while code that runs after the graph may write through any view.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, has_free_unbacked_symbols
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves
from torch.utils._sympy.printers import PythonPrinter

from relax_fuse.errors import UsageError

#: A number that may follow from the arguments of a call, and from the tensors that it computed.
Number = Callable[[Sequence[Any], Sequence[torch.Tensor]], Any]

_SYMBOLIC = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def example_of(value: Any) -> Any:
    return value.meta.get("val") if isinstance(value, Node) else value


def is_tensor(value: Any) -> bool:
    return isinstance(example_of(value), torch.Tensor)


class Results:
    """`computed` are the nodes that kernels must leave in memory. The rest are views or numbers."""

    def __init__(self, graph: Graph) -> None:
        self._placeholders = graph.find_nodes(op="placeholder")
        self._outputs = list(graph.output_node().args[0])
        self._bases = _bases_of(self._outputs)
        bases = dict.fromkeys(self._bases.values())
        self.computed = [base for base in bases if base.op != "placeholder"]
        self._given = {base: at for at, base in enumerate(self._placeholders) if base in bases}
        self._devices = {base: example_of(base).device for base in self.computed}
        self._symbols = self._spellings()
        self._layouts = {node: self._layout(node) for node in (*self._bases, *bases)}
        self._numbers = [None if is_tensor(x) else self._returned(x) for x in self._outputs]

    def as_in_eager(self, args: Sequence[Any], computed: Sequence[torch.Tensor]) -> list[Any]:
        tensors = {base: args[at] for base, at in self._given.items()}
        for (base, device), tensor in zip(self._devices.items(), computed, strict=False):
            _, strides, offset = self._layouts[base](args, computed)
            if tensor.device != device:
                tensor = tensor.to(device)
            tensors[base] = _lay_out(tensor, strides, offset)
        for node, base in self._bases.items():
            if node is not base:
                shape, strides, offset = self._layouts[node](args, computed)
                _, base_strides, base_offset = self._layouts[base](args, computed)
                whole, dtype = tensors[base], example_of(node).dtype
                if not _has_strides(whole, base_strides):
                    # An op that ran in PyTorch need not give the strides that were traced.
                    whole = tensors[base] = _lay_out(whole, base_strides, 0)
                moved = whole.storage_offset() - base_offset
                offset += moved * whole.itemsize // dtype.itemsize
                if dtype != whole.dtype:
                    whole = whole.new_empty(0, dtype=dtype).set_(whole.untyped_storage())
                tensors[node] = whole.as_strided(shape, strides, offset)
        pairs = zip(self._outputs, self._numbers, strict=True)
        return [number(args, computed) if number else tensors[output] for output, number in pairs]

    def _spellings(self) -> dict[Any, str]:
        """A symbol is an argument, or else an extent that depends on data."""
        places = {
            f"computed[{at}].shape[{axis}]": extent
            for at, node in enumerate(self.computed)
            for axis, extent in enumerate(example_of(node).shape)
        }
        places |= {f"args[{at}]": example_of(node) for at, node in enumerate(self._placeholders)}
        return {n.node.expr: place for place, n in places.items() if type(n) in _SYMBOLIC}

    def _returned(self, number: Any) -> Number:
        """A number that depends on data is left in a tensor, and read from there."""
        example = example_of(number)
        if type(example) not in _SYMBOLIC or not has_free_unbacked_symbols(example):
            return self._number(example)
        with number.graph.inserting_before(number.graph.output_node()):
            node = number.graph.call_function(torch.ops.aten.scalar_tensor.default, (number,))
        node.meta["val"] = torch.empty((), dtype=_SYMBOLIC[type(example)], device="meta")
        at = len(self.computed)
        self.computed.append(node)
        return lambda _, computed: computed[at].item()

    def _layout(self, node: Node) -> Number:
        example = example_of(node)
        return self._number((tuple(example.shape), example.stride(), example.storage_offset()))

    def _number(self, value: Any) -> Number:
        """`value` is a constant, one of PyTorch's symbolic numbers, or a nested tuple of those."""
        printer = _Printer(self._symbols)

        def spell(part: Any) -> str:
            if isinstance(part, tuple):
                return f"({''.join(f'{spell(field)}, ' for field in part)})"
            if type(part) in _SYMBOLIC:
                return f"{_SYMBOLIC[type(part)].__name__}({printer.doprint(part.node.expr)})"
            return str(int(part))

        if type(value) not in (tuple, *_SYMBOLIC):
            return lambda *_: value
        return eval(f"lambda args, computed: {spell(value)}", dict(SYMPY_INTERP))


class _Printer(PythonPrinter):
    def __init__(self, places: dict[Any, str]) -> None:
        super().__init__()
        self._places = places

    def _print_Symbol(self, symbol: Any) -> str:
        if symbol not in self._places:
            raise UsageError(f"a result depends on {symbol}, a number that is read from a tensor")
        return self._places[symbol]


def only_viewed(graph: Graph) -> set[Node]:
    """The views that no kernel needs, as they are made of a result afterwards."""
    output = graph.output_node()
    bases = _bases_of(output.args[0])
    needed, unneeded = set(bases.values()), {output}
    for node in reversed(graph.nodes):
        if is_tensor(node) and node not in needed and unneeded.issuperset(node.users):
            unneeded.add(node)
    return unneeded - {output}


def _bases_of(outputs: Sequence[Any]) -> dict[Node, Node]:
    owners = {node: _owner(node) for node in filter(is_tensor, outputs)}
    sharers = Counter(owners.values())
    # A lone view of an intermediate is cheaper to compute than all that it is a view of.
    return {
        node: owner if owner.op == "placeholder" or sharers[owner] > 1 else node
        for node, owner in owners.items()
    }


def _owner(view: Node) -> Node:
    """The node that made the storage of `view`. Inputs that share one now may not at every call."""
    storage, owner = StorageWeakRef(example_of(view).untyped_storage()), view

    def shares(node: Node) -> bool:
        parts = (x for x in tree_leaves(example_of(node)) if isinstance(x, torch.Tensor))
        return any(StorageWeakRef(part.untyped_storage()) == storage for part in parts)

    while source := next(filter(shares, view.all_input_nodes), None):
        view, owner = source, source if is_tensor(source) else owner
    return owner


def _has_strides(tensor: torch.Tensor, strides: tuple[int, ...]) -> bool:
    steps = zip(tensor.stride(), strides, tensor.shape, strict=True)
    return tensor.numel() == 0 or all(a == b or n == 1 for a, b, n in steps)


def _lay_out(tensor: torch.Tensor, strides: tuple[int, ...], offset: int) -> torch.Tensor:
    """Code that PyTorch has traced after this graph counts on the strides that it saw."""
    if tensor.stride() == strides and offset == 0:
        return tensor
    shape = tensor.shape
    if (_has_strides(tensor, strides) and offset == 0) or tensor.numel() == 0:
        return tensor.as_strided_(shape, strides)
    span = offset + 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
    result = tensor.new_empty(span).as_strided_(shape, strides, offset)
    once = tuple(slice(None if step else 1) for step in strides)
    result[once].copy_(tensor[once])
    return result
