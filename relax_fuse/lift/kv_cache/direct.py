"""A step of decoding that uses the cache's pages itself, with sizes that never change.

The runtime keeps all of a step's tables in one array of `words`, at offsets that move as sequences
grow. One kernel turns those into a few numbers for each sequence, and the others need only these.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from relax_fuse.ir.index import ONE, Axis, Index, Role, as_index
from relax_fuse.ir.stage import SourceOp
from relax_fuse.ir.value import (
    FALSE,
    TRUE,
    Tensor,
    Value,
    const,
    index_value,
    less,
    load,
    lookup,
    op,
)
from relax_fuse.kinds.kernel import Kernel, Store
from relax_fuse.kinds.pointwise import PointwiseKernel

from .passes import Heads, Keys, element, position


class Level(NamedTuple):
    """Where three tables start among the words. A sequence's pages are those of its first level,
    which it may share with others, and then those of its second."""

    indptr: Index
    pages: Index
    last_lengths: Index


@dataclass(frozen=True)
class Sequences:
    """For each: its page i is listed at the word `first` + i if i < `split`, else `second` + i.

    It has `length` keys, the last of which is its new token's and goes to `slot`.
    """

    first: Tensor
    split: Tensor
    second: Tensor
    length: Tensor
    slot: Tensor

    @classmethod
    def of(cls, count: Index) -> Sequences:
        return cls(*(Tensor(name, (count,), "int32") for name in cls.__dataclass_fields__))

    @property
    def tensors(self) -> list[Tensor]:
        return list(vars(self).values())


def locate(
    words: Tensor,
    levels: Sequence[Level],
    count: Index,
    page_size: int,
    found: Sequences,
    source: SourceOp,
) -> Kernel:
    """Of the two `levels`, only the first `count` are in use."""
    sequence = Axis.of(Role.ELEMENT, found.length.size)

    def word(offset: Value) -> Value:
        return load(words, [lookup(offset, words.size, FALSE)])

    def run_of(level: Level) -> tuple[Value, Value, Value]:
        start, end = (word(index_value(level.indptr + sequence + step)) for step in (0, 1))
        last = word(index_value(level.last_lengths + sequence))
        return op("add", position(level.pages), start), op("sub", end, start), last

    (first, split, last), (second, more, last_of_more) = map(run_of, levels)
    has_more = op("logical_and", less(ONE, count), op("lt", _number(0), more))
    full = op("sub", op("select", has_more, op("add", split, more), split), _number(1))
    second, last = op("sub", second, split), op("select", has_more, last_of_more, last)
    page = word(op("add", op("select", has_more, second, first), full))
    length = op("add", op("mul", full, _number(page_size)), last)
    slot = op("add", op("mul", page, _number(page_size)), op("sub", last, _number(1)))
    values = first, split, second, length, slot
    stores = (Store(x, sequence, value) for x, value in zip(found.tensors, values, strict=True))
    return PointwiseKernel((sequence,), tuple(stores), (source,))


def attend(
    queries: Tensor,
    pages: Tensor,
    words: Tensor,
    found: Sequences,
    window: int,
    scale: float,
    output: Tensor,
    source: SourceOp,
) -> Kernel:
    """Each sequence's one query attends to its last `window` keys, or with 0 to all."""
    lse = Tensor("lse", queries.shape[:2], "float32")
    heads = Heads(queries, output, lse, pages.shape[2], const(scale, "float32"))
    batch, page_size = heads.batch_axis(queries.shape[0]), pages.shape[3]
    sequence = batch // heads.of_keys
    first, split, second, length = (load(x, [sequence]) for x in found.tensors[:4])
    last = op("floor_div", op("sub", length, _number(1)), position(page_size))

    def read(which: int, key: Index, head: Index, feature: Index) -> Value:
        nth = op("min", position(key // page_size), last)
        listed = op("add", op("select", op("lt", nth, split), first, second), nth)
        page = lookup(load(words, [lookup(listed, words.size)]), pages.shape[0])
        return element(pages, page, as_index(which), head, key % page_size, feature)

    def is_visible(key: Index) -> Value:
        is_near = op("le", op("sub", length, _number(window)), position(key)) if window else TRUE
        return op("logical_and", op("lt", position(key), length), is_near)

    keys = Keys(words.size * page_size, read, is_visible)
    kernel = heads.attend(batch, heads.row_axis(1), sequence, TRUE, keys, source)
    return replace(kernel, stores=tuple(x for x in kernel.stores if x.tensor is output))


def _number(number: int) -> Value:
    return const(number, "int32")
