"""From the value of an index back to its variables."""

from __future__ import annotations

from collections.abc import Iterator

from .axes import estimate, stride
from .index import ONE, ZERO, Index, Remainder, polynomial, total, within
from .node import Node
from .value import IndexValue, Lookup


def solutions(index: Index, value: Index) -> Iterator[dict[Node, Index]]:
    """Substitutions that undo `index`, wherever it is `value`. They may leave variables behind."""
    yield _shifted(index, value)
    digits = digits_of(index, value)
    for low in [atom for atom in digits if isinstance(atom, Remainder)]:
        if (high := low.numerator // low.divisor) in digits:
            digits[low.numerator] = digits.pop(high) * low.divisor + digits.pop(low)
    yield {x: at for atom in digits for x, at in _shifted(_position(atom), digits[atom]).items()}


def _shifted(index: Index, value: Index) -> dict[Node, Index]:
    steps = [axis for axis in index.free if stride(index, axis) is ONE]
    return {x: value - (index - x) for x in sorted(steps, key=lambda axis: axis.serial)[-1:]}


def digits_of(index: Index, value: Index) -> dict[Index, Index]:
    """What each varying atom is where `index` is `value`. Empty unless they are its digits."""
    weights: dict[Index, Index] = {}
    for monomial, factor in index.terms.items():
        for varying in [x for x in monomial if x.free][:1]:
            rest = polynomial({tuple(x for x in monomial if x is not varying): factor})
            weights[varying] = weights.get(varying, ZERO) + rest
    lower = total(atom * weight for atom, weight in weights.items())
    if (index - lower).free or any(weight.free or weight.lo < 0 for weight in weights.values()):
        return {}
    digits, value = {}, value - (index - lower)
    for atom, weight in sorted(weights.items(), key=lambda item: -estimate(item[1])):
        if not within(lower := lower - atom * weight, weight):
            return {}
        digits[atom], value = value // weight, value % weight
    return digits


def _position(atom: Index) -> Index:
    """A checked lookup of a position is that position, or else the run stops."""
    is_checked = isinstance(atom, Lookup) and atom.op and isinstance(atom.value, IndexValue)
    position = atom.children[0].children[0] if is_checked else atom
    return position if isinstance(position, Index) and position.lo >= 0 else atom
