"""Spells indices, values and stages as formulas."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from . import dtypes
from .index import Clamped, Extremum, Index, Quotient, Remainder, Sum, Symbol, Var
from .node import Node, find, postorder
from .ordering import Drawn, InOrder
from .pieces import OfPiece, RunnerUp
from .stage import Scatter, Stage, Write
from .value import (
    TRUE,
    Conditional,
    Const,
    IndexValue,
    IsNegative,
    Load,
    Lookup,
    Op,
    Reduce,
    Tensor,
    Value,
)

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "eq": "==", "ne": "!=", "lt": "<"}
_INFIX |= {"le": "<=", "logical_and": "and", "logical_or": "or"}
#: A shared value with a longer formula gets a line of its own, so that no text grows as a tree.
_LONGEST_REPEATED = 24


class Printer:
    """`printer(node)` is the text of a node under `roots`. `lines` define the values they share."""

    def __init__(self, roots: Sequence[Node]) -> None:
        self.lines: list[str] = []
        self._texts: dict[Node, str] = {}
        nodes = postorder(roots)
        extents = [node.extent for node in nodes if isinstance(node, Var)]
        self._taken = {str(symbol.source.name) for symbol in find(Symbol, [*roots, *extents])}
        uses = Counter([*roots, *(child for node in nodes for child in node.children)])
        for node in nodes:
            text = self._texts[node] = self._spelled(node)
            is_shared = isinstance(node, Value) and uses[node] > 1
            if is_shared and len(text) > _LONGEST_REPEATED:
                self._texts[node] = f"%{len(self.lines)}"
                self.lines.append(f"{self._texts[node]} = {text}")

    def __call__(self, node: Node) -> str:
        return self._texts.get(node) or self._spelled(node)

    def over(self, axes: Iterable[Var]) -> str:
        return ", ".join(f"{self(axis)} < {show(axis.extent)}" for axis in axes)

    def element(self, tensor: Tensor, indices: Sequence[Index]) -> str:
        flat = ".flat" if len(indices) != len(tensor.shape) else ""
        return f"{tensor.name}{flat}[{', '.join(map(self, indices))}]"

    def _operand(self, node: Node) -> str:
        is_infix = isinstance(node, Op) and node.name in (*_INFIX, "select")
        is_sum = isinstance(node, Sum) and bool(node.children)
        is_compound = is_infix or is_sum or isinstance(node, Quotient | Remainder | IsNegative)
        return f"({self(node)})" if is_compound and self(node)[0] != "%" else self(node)

    def _spelled(self, node: Node) -> str:
        return self._index(node) if isinstance(node, Index) else self._value(node)

    def _index(self, node: Index) -> str:
        if isinstance(node, Sum):
            terms = (
                " * ".join([*map(self._operand, atoms), *[str(c)] * (c != 1 or not atoms)])
                for atoms, c in node.terms.items()
            )
            return " + ".join(terms).replace("+ -", "- ") or "0"
        if isinstance(node, Quotient | Remainder):
            sign = " // " if isinstance(node, Quotient) else " % "
            return sign.join(map(self._operand, node.children))
        if isinstance(node, Clamped):
            return f"min({self(node.position)}, {show(node.extent - 1)})"
        if isinstance(node, Extremum):
            return f"{node.kind}({', '.join(map(self, node.children))})"
        if isinstance(node, Lookup):
            return f"lookup({self(node.value)})"
        if isinstance(node, Symbol):
            return str(node.source.name)
        assert isinstance(node, Var)
        names = (node.name + "'" * count for count in range(len(self._taken) + 1))
        self._texts[node] = name = next(name for name in names if name not in self._taken)
        self._taken.add(name)
        return name

    def _value(self, node: Any) -> str:
        if isinstance(node, Const):
            return f"{node.number:.9g}" if node.dtype in dtypes.FLOATS else str(node.number)
        if isinstance(node, IndexValue):
            return self._operand(node.index)
        if isinstance(node, IsNegative):
            return f"{self(node.index)} < 0"
        if isinstance(node, Load):
            element = self.element(node.tensor, node.indices)
            return element if node.mask is TRUE else f"masked({element}, {self(node.mask)})"
        if isinstance(node, RunnerUp):
            below = f" below {self(node.winner)}" * bool(node.winner.free)
            return f"max({self(node.body)}{below} over the piece of {self(node.column)})"
        if isinstance(node, Reduce | OfPiece):
            name = {"add": "sum", "mul": "product"}.get(node.combine, node.combine)
            if isinstance(node, OfPiece):
                return f"{name}({self(node.body)} over the piece of {self(node.column)})"
            return f"{name}({self(node.body)} for {self.over([node.axis])})"
        if isinstance(node, InOrder):
            at = self(node.level if isinstance(node, Drawn) else node.position)
            return f"{node.name}({self(node.term)} for {self.over([node.axis])})[{at}]"
        if isinstance(node, Scatter):
            update = f"{node.combine} {self(node.update)} at {self(node.offset)}"
            return f"scatter({self(node.initial)}; {update} for {self.over(node.axes)})"
        if isinstance(node, Write):
            return f"write({self(node.value)} to {self.element(node.target, [node.offset])})"
        if isinstance(node, Conditional):
            return f"{self._operand(node.value)} only if {self(node.mask)}"
        if not isinstance(node, Op):
            return type(node).__name__.lower()
        if node.name == "select":
            return "{1} if {0} else {2}".format(*map(self._operand, node.args))
        if node.name in _INFIX:
            return f" {_INFIX[node.name]} ".join(map(self._operand, node.args))
        name = node.dtype if node.name == "cast" else node.name
        return f"{name}({', '.join(map(self, node.args))})"


def show(node: Node) -> str:
    """One index or value, on one line."""
    printer = Printer([node])
    return "; ".join([*printer.lines, printer(node)])


def show_tensor(tensor: Tensor) -> str:
    place = f", in place of {tensor.overwrites.name}" if tensor.overwrites else ""
    return f"{tensor.name}: {tensor.dtype}[{', '.join(map(show, tensor.shape))}]{place}"


def show_stage(stage: Stage) -> str:
    printer = Printer([*stage.indices, stage.body])
    formula = f"{printer.element(stage.tensor, stage.indices)} = {printer(stage.body)}"
    return "\n".join([*printer.lines, formula])
