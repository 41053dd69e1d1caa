"""Shared, immutable expression nodes, and the walks over them.

Equal expressions are one object, so `is` compares them and a diamond costs nothing. No walk
recurses: a chain of thousands of ops is an ordinary input.
"""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Self, TypeVar

if TYPE_CHECKING:
    from .index import Var

_serials = itertools.count()
_interned: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
#: The number of the open `repeatable` block, and the nodes that it keeps alive.
_block: ContextVar[tuple[int, list[Node] | None]] = ContextVar("block", default=(0, None))


@contextlib.contextmanager
def repeatable() -> Iterator[None]:
    """Within it, the same work gives the same code, whatever the process has done before.

    Terms are ordered by age, so no node may be left from earlier work, or be made anew after the
    garbage collector has happened to run. A kernel must be planned and emitted in one block.
    """
    token = _block.set((next(_serials) + 1, []))
    try:
        yield
    finally:
        _block.reset(token)


def block_number() -> int:
    return _block.get()[0]


class Node:
    """An index or a value. `free` holds the loop variables that it depends on.

    `nesting` is how deep quotients, remainders and lookups of those lie within one another.
    """

    #: Whether a node of this class counts towards `nesting`.
    nests = False

    def __init__(self, *children: Node) -> None:
        self.serial = next(_serials)
        self.children = children
        self.free: frozenset[Var] = frozenset().union(*(child.free for child in children))
        self.nesting: int = max((child.nesting for child in children), default=0)
        self.nesting += self.nests and bool(self.free)

    @classmethod
    def intern(cls, *fields: Hashable) -> Self:
        """The one node with these fields. Constructors that simplify end here."""
        key = (cls, *fields)
        node = _interned.get(key)
        if node is None:
            node = _interned[key] = cls(*fields)  # type: ignore[arg-type]
            if (kept := _block.get()[1]) is not None:
                kept.append(node)
        return node

    def rebuild(self, children: Sequence[Any]) -> Node:
        """This node over other children, simplified again."""
        raise NotImplementedError


N = TypeVar("N", bound=Node)


def postorder(
    roots: Iterable[Node],
    stop: Callable[[Node], bool] | None = None,
    definitions: Mapping[Any, Any] | None = None,
) -> list[Node]:
    """Each reachable node once, children first.

    Nodes that `stop` accepts are left out whole. A key of `definitions` has its definition as
    its one child.
    """
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order.append(node)
        elif node not in seen and not (stop and stop(node)):
            seen.add(node)
            stack.append((node, True))
            children = [definitions[node]] if definitions and node in definitions else node.children
            stack.extend((child, False) for child in reversed(children))
    return order


def find(kind: type[N], roots: Iterable[Node]) -> list[N]:
    return [node for node in postorder(roots) if isinstance(node, kind)]


class Rewriter:
    """Rebuilds expressions from the leaves up, remembering every result in `done`.

    `replace` gives finished results, `definitions` gives stand-ins that are rewritten in their
    turn, and `visit` has the last word on each rebuilt node.
    """

    def __init__(
        self,
        replace: Mapping[Any, Any] | None = None,
        visit: Callable[[Any], Any] | None = None,
        definitions: Mapping[Any, Any] | None = None,
    ) -> None:
        self._definitions = definitions or {}
        self.done: dict[Node, Any] = dict(replace or {})
        self._visit = visit

    def __call__(self, root: Node) -> Any:
        done = self.done
        for node in postorder([root], done.__contains__, self._definitions):
            if node in self._definitions:
                done[node] = done[self._definitions[node]]
                continue
            children = tuple(done[child] for child in node.children)
            rebuilt = node if children == node.children else node.rebuild(children)
            done[node] = self._visit(rebuilt) if self._visit else rebuilt
        return done[root]


def substitute(root: Node, replace: Mapping[Any, Any]) -> Any:
    return Rewriter(replace)(root)
