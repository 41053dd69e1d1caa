"""`einsum`, as a batch of matrix products."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from .arithmetic import multiply
from .bounds import Array, Bounded, is_float, wide_epsilon
from .reductions import FP8_SUM_ERROR, accumulate, sum_of_products, total
from .registry import Site


@dataclass(frozen=True)
class Subscripts:
    """A label for each axis. The axes of an ellipsis have digits, counted from its end."""

    operands: list[list[str]]
    result: list[str]
    extents: dict[str, int]

    @staticmethod
    def of(text: str, shapes: Sequence[tuple[int, ...]]) -> "Subscripts":
        left, arrow, right = str(text).replace(" ", "").partition("->")
        operands = [
            _labels(term, len(shape) - len(term.replace("...", "")))
            for term, shape in zip(left.split(","), shapes, strict=True)
        ]
        extents: dict[str, int] = {}
        for labels, shape in zip(operands, shapes, strict=True):
            for label, extent in zip(labels, shape, strict=True):
                (extents[label],) = np.broadcast_shapes(extents.get(label, 1), extent)
        once = (letter for letter, uses in Counter(left).items() if uses == 1 and letter.isalpha())
        right = right if arrow else "..." + "".join(sorted(once))
        return Subscripts(operands, _labels(right, sum(map(str.isdigit, extents))), extents)

    @property
    def summed(self) -> list[str]:
        return [label for label in self.extents if label not in self.result]

    @property
    def terms(self) -> int:
        """How many products make one element."""
        return math.prod(self.extents[label] for label in self.summed)

    def aligned(self, x: Array, labels: list[str]) -> Array:
        """An operand with the result's axes and then the summed ones, of 1 where it has none."""
        order = [*self.result, *self.summed]
        own = [order.index(label) for label in labels]
        others = [axis for axis in range(len(order)) if axis not in own]
        return np.expand_dims(np.einsum(x, own, sorted(set(own))), others)


def _labels(term: str, hidden: int) -> list[str]:
    before, ellipsis, after = term.partition("...")
    return [*before, *map(str, reversed(range(hidden if ellipsis else 0))), *after]


def _contracted(a: Array, b: Array, rank: int) -> Array:
    """The sums of `a * b` over the axes from `rank` on.

    Every term is formed: with an infinity, a factor cannot be taken out of a sum.
    """
    shape = np.broadcast_shapes(a.shape, b.shape)
    rows = [axis for axis in range(rank) if b.shape[axis] == 1]
    columns = [axis for axis in range(rank) if a.shape[axis] == 1 != b.shape[axis]]
    batch = [axis for axis in range(rank) if axis not in (*rows, *columns)]
    summed = list(range(rank, len(shape)))

    def grouped(x: Array, *groups: list[int]) -> Array:
        x = np.broadcast_to(x, (*x.shape[:rank], *shape[rank:]))
        sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
        return x.transpose([axis for group in groups for axis in group]).reshape(sizes)

    product = grouped(a, batch, rows + columns, summed) @ grouped(b, batch, summed, rows + columns)
    order = [*batch, *rows, *columns]
    return product.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))


def _multiplied(a: Bounded, b: Bounded) -> Bounded:
    product = multiply(a, b)
    return product.widened(relative=wide_epsilon(a.dtype)) if is_float(a.dtype) else product


@accumulate("einsum")
def _einsum(site: Site, operands: tuple[Bounded, ...]) -> Bounded:
    labels = Subscripts.of(site.attrs.subscripts, [x.shape for x in operands])
    *leading, last = (
        x.map(lambda v, own=own: labels.aligned(v, own))  # type: ignore[misc]
        for x, own in zip(operands, labels.operands, strict=True)
    )
    rank = len(labels.result)
    if not leading:
        return total(last, tuple(range(rank, last.value.ndim)), False) if labels.summed else last

    def contract(a: Array, b: Array) -> Array:
        return _contracted(a, b, rank)

    first = reduce(_multiplied, leading)
    result = sum_of_products(contract, first, last, labels.terms)
    if not site.has_fp8_operands or not is_float(last.dtype):
        return result
    return result.widened(FP8_SUM_ERROR * contract(first.magnitude, last.magnitude))
