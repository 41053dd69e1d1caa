"""Puts channels last for the products that read windows, such as convolutions.

A sum may run in any order. With channels as the lowest digit of k, and as the last axis of both
operands, a window is a gather of whole vectors. Tensors that only this function sees are simply
stored that way, along with all that elementwise work and pools tie to them. Others are copied.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TypeVar

from relax_fuse.ir import dtypes
from relax_fuse.ir.axes import estimate, refine, size, spread, stride
from relax_fuse.ir.index import ONE, Index, Var, ceil_div, product
from relax_fuse.ir.node import Node, Rewriter, substitute
from relax_fuse.ir.stage import Scatter, Stage, Write, define, inline
from relax_fuse.ir.value import (
    TRUE,
    Load,
    Reduce,
    Tensor,
    Value,
    as_masked_load,
    before_widening,
    branch,
    const,
    factors,
    less,
    load,
    reduce,
)
from relax_fuse.target.hardware import VECTOR_BYTES, Hardware

#: A copy pays for its launch from this many terms in all.
_FEWEST_TERMS = 1 << 22

T = TypeVar("T")
#: A tensor, and one of its axes.
_Place = tuple[Tensor, int]


def channels_last(
    stages: Sequence[Stage], needed: Collection[Tensor], hardware: Hardware
) -> tuple[list[Stage], set[Tensor]]:
    """Returns the new stages, and the copies among them, which must be stored."""
    if not hardware.has_mma or not any(map(is_large_product, stages)):
        return list(stages), set()
    layouts = _Layouts(stages, needed)
    arranged = [new for stage in stages for new in layouts.arrange(stage)]
    return _with_axes_moved(arranged, layouts.last_axes), set(layouts.copies.values())


def is_large_product(stage: Stage) -> bool:
    total = stage.reduction
    if not total or stage.running or any(len(use.indices) < 3 for use in stage.loads):
        return False
    # Groups show as a product only once the output channels are split by them.
    is_product = factors(substitute(total, refine(stage.axes, [total])[1]))
    return bool(is_product) and estimate(stage.tensor.size * total.axis.extent) >= _FEWEST_TERMS


class _Layouts:
    def __init__(self, stages: Sequence[Stage], needed: Collection[Tensor]) -> None:
        self.last_axes: dict[Tensor, int] = {}
        #: By the axis that is last in each, and its width there.
        self.copies: dict[tuple[Tensor, int, Index], Tensor] = {}
        self._paddings: dict[Tensor, Stage] = {}
        for stage in filter(_is_padding, stages):
            self._paddings[stage.tensor] = self._with_paddings(stage)
        plain = [stage for stage in stages if not isinstance(stage.body, Scatter | Write)]
        flat = {x.tensor for s in stages for x in s.loads if len(x.indices) != len(x.tensor.shape)}
        self._movable = {s.tensor for s in plain if len(s.indices) > 2} - {*needed, *flat}
        self._ties: dict[_Place, list[_Place]] = defaultdict(list)
        for stage in plain:
            for use in stage.loads if not factors(stage.reduction) else ():
                for axis, index in enumerate(use.indices):
                    if index in stage.axes:
                        own = stage.tensor, stage.indices.index(index)
                        self._ties[own].append((use.tensor, axis))
                        self._ties[use.tensor, axis].append(own)

    def arrange(self, stage: Stage) -> list[Stage]:
        """`stage`, after any copies that it needs."""
        if not is_large_product(stage):
            return [stage]
        whole = self._with_paddings(stage)
        if (total := whole.reduction) is None:
            return [stage]
        digits, finer = refine([total.axis], [total.body])
        term = substitute(total.body, finer)
        reads = [as_masked_load(before_widening(side)) for side in term.children]
        operands = [x for x in reads if isinstance(x, Load) and x.dtype in dtypes.HALVES]
        channels = [x for x in digits if all(_axis_of(x, read) is not None for read in operands)]
        if len(operands) < 2 or not channels:
            return [stage]
        channel = max(reversed(channels), key=lambda digit: digit.extent.hi)
        if len(digits) == 1:
            for read, other in (operands, operands[::-1]):
                self._gather_rows(read, channel, read.free - other.free)
            return [stage]
        return self._reordered(whole, total, term, digits, channel, operands)

    def _with_paddings(self, stage: Stage) -> Stage:
        paddings = [self._paddings[x.tensor] for x in stage.loads if x.tensor in self._paddings]
        ops = tuple(dict.fromkeys(op for part in (stage, *paddings) for op in part.ops))
        return replace(stage, body=inline(stage.body, self._paddings), ops=ops)

    def _gather_rows(self, read: Load, channel: Var, rows: Collection[Var]) -> None:
        """With rows on both sides of its channels, an operand is no matrix."""
        axis = _axis_of(channel, read) or 0
        sides = read.indices[:axis], read.indices[axis + 1 :]
        if all(any(not index.free.isdisjoint(rows) for index in side) for side in sides):
            self._move((read.tensor, axis))

    def _reordered(
        self,
        stage: Stage,
        total: Reduce,
        term: Value,
        digits: list[Var],
        channel: Var,
        operands: list[Load],
    ) -> list[Stage]:
        lanes = VECTOR_BYTES // operands[0].tensor.itemsize
        padded = Var("k", ceil_div(channel.extent, lanes) * lanes)
        places = [(read.tensor, _axis_of(channel, read) or 0) for read in operands]
        is_ragged = padded.extent is not channel.extent
        is_whole_axis = all(tensor.shape[axis] is channel.extent for tensor, axis in places)
        is_in_order = channel is digits[-1] and all(map(_is_last, places))
        if is_in_order or (is_ragged and not is_whole_axis):
            return [stage]
        new_stages, copied = [], {}
        for tensor, axis in places:
            if is_ragged or not (_is_last((tensor, axis)) or self._move((tensor, axis))):
                width = padded.extent if is_ragged else tensor.shape[axis]
                if (tensor, axis, width) not in self.copies:
                    new_stages.append(copy := _copy(tensor, axis, width, stage))
                    self.copies[tensor, axis, width] = copy.tensor
                copied[tensor, axis] = self.copies[tensor, axis, width]

        def from_copies(node: Node) -> Node:
            if isinstance(node, Load):
                for axis, index in enumerate(node.indices):
                    if padded in index.free and (node.tensor, axis) in copied:
                        copy = copied[node.tensor, axis]
                        return load(copy, _moved(node.indices, axis), node.mask)
            return node

        order = [*(digit for digit in digits if digit is not channel), padded]
        k = Var("k", size(order))
        term = substitute(Rewriter({channel: padded}, from_copies)(term), spread(k, order))
        body = substitute(stage.body, {total: reduce("add", k, term)})
        return [*new_stages, replace(stage, body=body)]

    def _move(self, start: _Place) -> bool:
        """Makes this axis the last, in all that is tied to it, if it can be."""
        queue = [start]
        for tensor, axis in queue:
            if tensor in self._movable and tensor not in self.last_axes:
                self.last_axes[tensor] = axis
                queue += self._ties[tensor, axis]
        return self.last_axes.get(start[0]) == start[1]


def _is_padding(stage: Stage) -> bool:
    read = as_masked_load(stage.body)
    is_zeroed = isinstance(read, Load) and read is not stage.body and read.mask is not TRUE
    return is_zeroed and len(stage.loads) == 1


def _axis_of(digit: Var, read: Load) -> int | None:
    """The axis that `digit` runs along, in whole blocks: a window's taps overlap, or are masked."""
    axes = [axis for axis, index in enumerate(read.indices) if digit in index.free]
    extent = digit.extent.constant
    if len(axes) != 1 or not extent or digit in read.mask.free or len(read.indices) < 3:
        return None
    index = read.indices[axes[0]]
    return axes[0] if stride(index, digit) is ONE and (index - digit).factor % extent == 0 else None


def _is_last(place: _Place) -> bool:
    tensor, axis = place
    return product(tensor.shape[axis + 1 :]) is ONE


def _moved(items: Sequence[T], axis: int) -> tuple[T, ...]:
    return (*items[:axis], *items[axis + 1 :], items[axis])


def _copy(tensor: Tensor, axis: int, width: Index, reader: Stage) -> Stage:
    """With `axis` last, and filled with zeros up to `width`."""
    shape = (*_moved(tensor.shape, axis)[:-1], width)

    def element(at: Sequence[Index]) -> Value:
        source = load(tensor, (*at[:axis], at[-1], *at[axis:-1]))
        return branch(less(at[-1], tensor.shape[axis]), source, const(0, tensor.dtype))

    return define(Tensor(f"{tensor.name}_by_channels", shape, tensor.dtype), element, reader.ops[0])


def _with_axes_moved(stages: list[Stage], last_axes: dict[Tensor, int]) -> list[Stage]:
    moved = {
        x: replace(x, shape=_moved(x.shape, axis), rearranges=(x, axis))
        for x, axis in last_axes.items()
        if not _is_last((x, axis))
    }

    def visit(node: Node) -> Node:
        if isinstance(node, Load) and node.tensor in moved:
            return load(moved[node.tensor], _moved(node.indices, last_axes[node.tensor]), node.mask)
        return node

    def arranged(stage: Stage) -> Stage:
        stage = replace(stage, body=rewrite(stage.body))
        if stage.tensor not in moved:
            return stage
        indices = _moved(stage.indices, last_axes[stage.tensor])
        return replace(stage, tensor=moved[stage.tensor], indices=indices)

    rewrite = Rewriter(visit=visit)
    return list(map(arranged, stages)) if moved else stages
