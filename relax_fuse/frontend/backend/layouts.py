"""Kernels take contiguous tensors. A strided one is a view of such a tensor, and views fuse.

The trace gives the layout. A tensor that turns out to hold its values elsewhere is copied.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..aten.strided import as_sampled, order_in_storage
from .numbers import example_of

aten = torch.ops.aten

#: In bytes. TVM's host code insists on it.
ALIGNMENT = 64
#: A tensor that lies elsewhere than was traced is copied into a new one of its parent's size.
_MOST_PARENT_RATIO = 8

Reader = Callable[[torch.Tensor], torch.Tensor]


def packed(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` as kernels can read it, which is nearly always as it is."""
    if tensor.is_contiguous() and not tensor.data_ptr() % ALIGNMENT:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def compact_strides(shape: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def is_compact(example: torch.Tensor) -> bool:
    """Whether it has, at every size, exactly the strides of a tensor that we allocate."""
    ours, theirs = (
        (*compact_strides(example.shape), 0),
        (*example.stride(), example.storage_offset()),
    )
    return all(statically_known_true(a == b) for a, b in zip(ours, theirs, strict=True))


def order_of(example: torch.Tensor) -> list[int] | None:
    """Its axes from the slowest to the fastest, unless they are in that order already."""
    moving = [axis for axis in order_in_storage(example) if _moves(example, axis)]
    if moving == sorted(moving):
        return None
    return [moving.pop(0) if _moves(example, axis) else axis for axis in range(example.ndim)]


def inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def permuted(node: Node, order: Sequence[int]) -> Node:
    """A node for a result in the order of its storage."""
    shape = [example_of(node).shape[axis] for axis in order]
    with node.graph.inserting_before(node.graph.output_node()):
        return _view(aten.permute.default, node, [list(order)], shape)


def read_in_place(node: Node, symbols: Collection[Any], *, is_written: bool) -> Reader | None:
    """Makes a placeholder stand for the tensor of which it was a view. The reader finds that.

    An extent may be left out of it only if it follows from `symbols`.
    """
    example, users = example_of(node), list(node.users)
    order = order_of(example) or list(range(example.ndim))
    repeated = [] if is_written else _repeated_axes(example, symbols)
    shape = [1 if axis in repeated else example.shape[axis] for axis in order]
    parent = None if is_written else _Parent.of(example, order, repeated)
    if not parent and not repeated and order == sorted(order):
        return None

    node.meta["val"] = example.new_empty(parent.shape if parent else shape)
    with node.graph.inserting_before(next(x for x in node.graph.nodes if x.op != "placeholder")):
        view = _view(aten.view.default, parent.cut(node), [shape], shape) if parent else node
        view = _view(aten.permute.default, view, [back := inverse(order)], [shape[a] for a in back])
        # The importer takes symbolic extents from the trace, and a graph may not hold them.
        static = [n if isinstance(n, int) else -1 for n in example.shape]
        view = _view(aten.expand.default, view, [static], example.shape)
    view.meta["val"] = example
    for user in users:
        user.replace_input_with(node, view)

    def read(tensor: torch.Tensor) -> torch.Tensor:
        for axis in repeated:
            tensor = tensor.narrow(axis, 0, min(tensor.shape[axis], 1))
        return parent.around(tensor) if parent else packed(tensor.permute(order))

    return read


def _moves(example: torch.Tensor, axis: int) -> bool:
    return as_sampled(example.shape[axis]) != 1 and as_sampled(example.stride(axis)) != 0


def _repeated_axes(example: torch.Tensor, symbols: Collection[Any]) -> list[int]:
    return [
        axis
        for axis, extent in enumerate(example.shape)
        if statically_known_true(example.stride(axis) == 0)
        and statically_known_true(extent > 1)
        and (isinstance(extent, int) or all(x in symbols for x in extent.node.expr.free_symbols))
    ]


def _view(target: Any, source: Node, args: Sequence[Any], shape: Sequence[Any]) -> Node:
    node = source.graph.call_function(target, (source, *args))
    node.meta["val"] = example_of(source).new_empty(shape)
    return node


class _Parent:
    """The contiguous tensor from which one with gaps was sliced."""

    def __init__(self, example: torch.Tensor, lengths: list[int], steps: list[int]) -> None:
        self.shape = [lengths[0], *(outer // inner for outer, inner in itertools.pairwise(steps))]
        self._lengths, self._steps, self._strides = lengths, steps, example.stride()
        offset = as_sampled(example.storage_offset())
        starts = (offset // step % n for step, n in zip(steps, self.shape, strict=True))
        self._starts = [
            start if start + length <= n else 0
            for start, length, n in zip(starts, lengths, self.shape, strict=True)
        ]
        self._shift = sum(start * step for start, step in zip(self._starts, steps, strict=True))

    @staticmethod
    def of(example: torch.Tensor, order: Sequence[int], repeated: Sequence[int]) -> _Parent | None:
        if not all(isinstance(n, int) for n in (*example.shape, *example.stride())):
            return None
        axes = [axis for axis in order if example.shape[axis] != 1 and axis not in repeated]
        lengths = [*(example.shape[axis] for axis in axes), 1]
        steps = [*(example.stride(axis) for axis in axes), 1]
        nests = all(
            inner and outer % inner == 0 and outer >= inner * length
            for (outer, inner), length in zip(itertools.pairwise(steps), lengths[1:], strict=True)
        )
        size = math.prod(lengths)
        is_worthwhile = size < lengths[0] * steps[0] <= _MOST_PARENT_RATIO * size
        return _Parent(example, lengths, steps) if nests and is_worthwhile else None

    def cut(self, node: Node) -> Node:
        for axis, (start, length) in enumerate(zip(self._starts, self._lengths, strict=True)):
            shape = [*self._lengths[: axis + 1], *self.shape[axis + 1 :]]
            node = _view(aten.slice.Tensor, node, [axis, start, start + length], shape)
        return node

    def around(self, tensor: torch.Tensor) -> torch.Tensor:
        first, width = tensor.storage_offset() - self._shift, tensor.itemsize
        end = first + self.shape[0] * self._steps[0]
        is_within = first >= 0 and end * width <= tensor.untyped_storage().nbytes()
        is_aligned = not (tensor.data_ptr() - self._shift * width) % ALIGNMENT
        if tensor.stride() == self._strides and is_within and is_aligned:
            return tensor.as_strided(self.shape, self._steps, first)
        parent = tensor.new_empty(self.shape)
        parent.as_strided(tensor.shape, self._strides, self._shift).copy_(tensor)
        return parent
