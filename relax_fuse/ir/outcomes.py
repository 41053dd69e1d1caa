"""What a score comes to where a mask holds, whatever the query and the key are.

Everything but the constants is taken to be finite, and to be no match for a mask that is added.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from . import dtypes
from .node import Node, Rewriter, postorder
from .value import Const, Op, Value, const

#: A score at or below this counts only if all of its row are. It is about the least float16.
FAINT = -65000.0
#: In a wider type, only a term at or below this is trusted to outweigh the score that it joins.
OUTWEIGHING = -9e8

_EXACT: dict[str, Callable[..., float | None]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "cast": float,
    "log": {0: -math.inf, 1: 0.0}.get,
}


def folded(score: Value, kept: Value) -> Value:
    """`score` with its arithmetic on constants done, but for that in `kept`. No bit changes."""
    known: dict[Node, Node] = {kept: kept}
    for node in ops_of(score):
        args = [known.get(arg, arg) for arg in node.args]
        numbers = [arg.number for arg in args if isinstance(arg, Const)]
        is_known = node.name in _EXACT and len(numbers) == len(args)
        number = _EXACT[node.name](*numbers) if is_known and node.dtype in dtypes.FLOATS else None
        if number is not None:
            known[node] = const(dtypes.rounded(number, node.dtype), node.dtype)
    return Rewriter(known)(score)  # type: ignore[no-any-return]


def is_zero(score: Value) -> bool:
    return _bounds(score) == (0, 0)


def ceiling(score: Value) -> float:
    return _bounds(score)[1]


def ops_of(score: Value) -> list[Op]:
    """Its own arithmetic, operands first: none from within a load or a product."""
    return [x for x in postorder([score], lambda x: not isinstance(x, Op)) if isinstance(x, Op)]


_Bounds = tuple[float, float]
_ANY = (-math.inf, math.inf)


def _bounds(score: Value) -> _Bounds:
    known: dict[Node, _Bounds] = {}

    def of(node: Value) -> _Bounds:
        is_number = isinstance(node, Const) and node.dtype in dtypes.FLOATS
        if isinstance(node, Const) and is_number and not math.isnan(node.number):
            return node.number, node.number
        return known.get(node, _ANY)

    for node in ops_of(score):
        if node.dtype in (*dtypes.HALVES, "float32"):
            low, high = _through(node.name.removesuffix("_approx"), list(map(of, node.args)))
            known[node] = dtypes.rounded(low, node.dtype), dtypes.rounded(high, node.dtype)
    return of(score)


def _through(name: str, args: list[_Bounds]) -> _Bounds:
    a, b = args[0], args[-1]
    if name == "cast":
        return a
    if name == "select":
        return min(args[1][0], b[0]), max(args[1][1], b[1])
    if name == "max":
        return max(a[0], b[0]), max(a[1], b[1])
    if name in ("exp", "sigmoid") and a[1] == -math.inf:
        return 0.0, 0.0
    if name in ("add", "sub"):
        return _sum(a, b if name == "add" else (-b[1], -b[0]))
    if name == "div" and b[0] == b[1] != 0:
        return _product(a, (1 / b[0], 1 / b[0]))
    return _product(a, b) if name == "mul" else _ANY


def _sum(a: _Bounds, b: _Bounds) -> _Bounds:
    for mask, rest in ((a, b), (b, a)):
        # PyTorch masks for cuDNN with the least float16, which is -65,536 in bfloat16.
        is_least_half = -(2**16) <= mask[1] <= FAINT
        if rest == _ANY and (mask[1] <= OUTWEIGHING or is_least_half):
            return -math.inf, mask[1]
    low, high = a[0] + b[0], a[1] + b[1]
    return _ANY if math.isnan(low) or math.isnan(high) else (low, high)


def _product(a: _Bounds, b: _Bounds) -> _Bounds:
    if {a, b} == {(0, 0), _ANY}:
        return 0.0, 0.0
    corners = [x * y for x in a for y in b]
    return _ANY if any(map(math.isnan, corners)) else (min(corners), max(corners))
