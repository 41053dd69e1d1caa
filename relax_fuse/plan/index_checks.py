"""Which indices from data a kernel checks, and where."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeVar

from relax_fuse.ir.axes import refine, size, spread
from relax_fuse.ir.index import ONE, Axis, Index, Role, Var, at_most, extremum
from relax_fuse.ir.node import Node, Rewriter, find, substitute
from relax_fuse.ir.ordering import InOrder
from relax_fuse.ir.stage import Stage
from relax_fuse.ir.value import FALSE, Load, Lookup, Op, Reduce, Value, before_widening, lookup, op
from relax_fuse.kinds.kernel import Kernel

K = TypeVar("K", bound=Kernel)


def with_checks(stage: Stage) -> Stage:
    """Has each lookup that may go wrong answer to the stage's op."""

    def visit(node: Node) -> Node:
        if not isinstance(node, Lookup) or node.active is FALSE or _is_known_valid(node):
            return node
        return lookup(node.value, node.extent, node.active, stage.ops[0].name)

    return replace(stage, body=Rewriter(visit=visit)(stage.body))


def _is_known_valid(index: Lookup) -> bool:
    source = before_widening(index.value)
    rows = source.tensor.rows_named if isinstance(source, Load) else None
    return rows is not None and at_most(rows, index.extent)


def without_unused_checks(kernel: Kernel) -> Kernel:
    """Leaves an index unchecked where a select throws away all that was read through it."""
    if not kernel.checks:
        return kernel
    needed = kernel.conditions_of_use
    narrowed = {}
    for index in kernel.checks:
        usable = (c for c in needed[index] if _is_known_with(c, index))
        conditions = sorted(usable, key=lambda condition: condition.serial)
        active = functools.reduce(functools.partial(op, "logical_and"), conditions, index.active)
        if active is not index.active:
            narrowed[index] = lookup(index.value, index.extent, active, index.op)
    return kernel.rewritten(Rewriter(definitions=narrowed))


def _is_known_with(condition: Value, index: Lookup) -> bool:
    """Whether `condition` is at hand wherever `index` is, and varies no faster than it."""
    if any(set(find(kind, [condition])) - set(find(kind, [index])) for kind in (Reduce, InOrder)):
        return False
    axes: list[Var] = sorted(condition.free | index.free, key=lambda axis: axis.serial)
    finer = Rewriter(refine(axes, [condition, index])[1])
    return bool(finer(condition).free <= finer(index).free)


def is_separable(index: Lookup) -> bool:
    """Whether an earlier launch could check it, which it cannot if it follows from a sum."""
    return not find(Reduce, [index])


def without_checks(kernel: K, is_moved: Callable[[Lookup], bool]) -> K:
    def unchecked(node: Node) -> Node:
        if isinstance(node, Lookup) and is_moved(node):
            return lookup(node.value, node.extent)
        if isinstance(node, Op) and node.name == "after_lookup":
            index, value = node.args
            is_done = all(map(is_moved, find(Lookup, [index])))
            # An operand of a product must keep its axes.
            return value if is_done and index.free <= value.free else node
        return node

    return kernel.rewritten(Rewriter(visit=unchecked))


def own_nest(index: Lookup) -> tuple[Lookup, list[Var]]:
    """`index` over just the axes that it varies along."""
    axes, finer = refine(sorted(index.free, key=lambda axis: axis.serial), [index])
    refined = substitute(index, finer)
    return refined, [axis for axis in axes if axis in refined.free]


def on_one_axis(index: Lookup) -> Lookup:
    refined, axes = own_nest(index)
    flat: Lookup = substitute(refined, spread(Axis.of(Role.ELEMENT, size(axes)), axes))
    return flat


def longest(nests: Iterable[Iterable[Var]]) -> Index:
    """It is at least one."""
    return functools.reduce(functools.partial(extremum, "max"), map(size, nests), ONE)
