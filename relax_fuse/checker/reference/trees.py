"""Relax values are tensors, numbers and nested tuples of them."""

from collections.abc import Callable, Iterable
from typing import Any

from .bounds import Bounded


def leaves(tree: Any) -> list[Bounded]:
    if isinstance(tree, tuple):
        return [leaf for branch in tree for leaf in leaves(branch)]
    return [tree] if isinstance(tree, Bounded) else []


def map_leaves(function: Callable[[Bounded], Any], tree: Any) -> Any:
    if isinstance(tree, tuple):
        return tuple(map_leaves(function, branch) for branch in tree)
    return function(tree) if isinstance(tree, Bounded) else tree


def with_leaves(tree: Any, others: Iterable[Any]) -> Any:
    """`tree` with `others` in place of its leaves, in order."""
    remaining = iter(others)
    return map_leaves(lambda _: next(remaining), tree)
