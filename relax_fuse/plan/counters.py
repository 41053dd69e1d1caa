"""Prepares for products with tails: a small kernel zeroes their counter, and checks their indices.

On tiles such a product can hold no check, so each would need a launch ahead of it. But most of a
model's indices are known from the start, and one launch then serves all of its layers.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile

from relax_fuse.ir.axes import size
from relax_fuse.ir.index import ONE, ZERO, Axis, Role, clamped
from relax_fuse.ir.node import Node, Rewriter, find, substitute
from relax_fuse.ir.stage import SourceOp
from relax_fuse.ir.value import (
    Load,
    Lookup,
    Tensor,
    Value,
    conditional,
    const,
    index_value,
    less,
    lookup,
    masked,
    op,
)
from relax_fuse.kinds.kernel import Kernel, Store
from relax_fuse.kinds.pointwise import PointwiseKernel
from relax_fuse.kinds.siblings import SiblingKernel

from .index_checks import is_separable, longest, on_one_axis, own_nest, without_checks
from .steps import Outside, Step

#: How many later kernels one launch checks for, which bounds its parameters and planning's time.
_FURTHEST = 256
#: More are weights, which are not worth reading twice.
_MOST_INDICES = 1 << 14

Storage = Callable[[Iterable[Tensor]], set[Tensor]]


def launches_spared(step: Step) -> int:
    """By its tails, at some number of rows."""
    if not isinstance(step, SiblingKernel):
        return 0
    steps = step.for_tiles
    return len(step.tails) + (len(steps.followers) if steps and steps.are_tails else 0)


def can_check_ahead(index: Lookup, made: Collection[Tensor]) -> bool:
    """Of a launch that stores the tensors `made`."""
    is_known = is_separable(index) and all(use.tensor not in made for use in find(Load, [index]))
    return is_known and size(own_nest(index)[1]).factor <= _MOST_INDICES


def _is_moved(step: SiblingKernel, index: Lookup) -> bool:
    return can_check_ahead(index, {x for part in step.planned for x in part.outputs})


def with_counters(steps: Sequence[Step], storage: Storage) -> list[Step]:
    """A counter is the call's own, so calls on other streams cannot disturb it."""
    prepared: list[Step] = []
    counter, checked = None, set[Lookup]()
    checks = [_checks(step) for step in steps]
    for at, step in enumerate(steps):
        if isinstance(step, Outside) and step.is_fence:
            checked.clear()  # It may have changed any index.
        if isinstance(step, SiblingKernel) and launches_spared(step):
            if not (counter and checked.issuperset(checks[at])):
                ahead = slice(at, at + _FURTHEST)
                due = [
                    x for x in _known_now(steps[ahead], checks[ahead], storage) if x not in checked
                ]
                prepared.append(preparing := _preparing(due))
                (counter,), checked = preparing.outputs, checked | {*due}
            step = replace(without_checks(step, partial(_is_moved, step)), counter=counter)
        prepared.append(step)
    return prepared


def _checks(step: Step) -> list[Lookup]:
    """In a form that is the same for all kernels. One with no rows checks nothing."""
    if not isinstance(step, SiblingKernel) or not launches_spared(step):
        return []
    runs = less(ZERO, step.rows)

    def visit(node: Node) -> Node:
        if isinstance(node, Lookup):
            return lookup(node.value, node.extent, op("logical_and", runs, node.active), node.op)
        return masked(node, runs) if isinstance(node, Load) else node

    only_if_it_runs = Rewriter(visit=visit)
    indices = (index for part in step.planned for index in part.checks if _is_moved(step, index))
    return [on_one_axis(only_if_it_runs(index)) for index in indices]


def _known_now(
    steps: Sequence[Step], checks: Sequence[Sequence[Lookup]], storage: Storage
) -> list[Lookup]:
    """Those of the steps' `checks` that could be made ahead of the first step."""
    known: dict[Lookup, None] = {}
    written: set[Tensor] = set()
    for step, own in zip(takewhile(lambda x: isinstance(x, Kernel), steps), checks, strict=False):
        for index in own:
            if written.isdisjoint(storage(use.tensor for use in find(Load, [index]))):
                known[index] = None
        written |= storage(step.outputs) if isinstance(step, Kernel) else set()
    return list(known)


def _preparing(checks: Sequence[Lookup]) -> Kernel:
    counter = Tensor("blocks_finished", (ONE,), "uint32")
    point = Axis.of(Role.ELEMENT, longest(index.free for index in checks))
    zero: Value = const(0, counter.dtype)
    for index in checks:
        placed = substitute(index, {axis: clamped(point, axis.extent) for axis in index.free})
        zero = op("after_lookup", index_value(placed), zero)
    store = Store(counter, ZERO, conditional(less(point, ONE), zero))
    return PointwiseKernel((point,), (store,), (SourceOp(-1, "zeros", counter.name),))
