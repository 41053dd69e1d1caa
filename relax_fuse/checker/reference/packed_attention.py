"""Attention within sequences that lie end to end."""

from typing import Any

import numpy as np

from .attention import attend
from .bounds import Array, Bounded
from .reductions import accumulate
from .registry import Site
from .steps import Perform

PACKED_ATTENTION = "nn.attention_var_len"


def _visible(attrs: Any, query_offsets: Array, key_offsets: Array, shape: tuple[int, int]) -> Array:
    """A query that is in no sequence sees no key."""
    visible, keys = np.zeros(shape, bool), np.arange(shape[1])
    for row in range(shape[0]):
        begun = int(np.sum(query_offsets <= row))
        if begun in (0, len(query_offsets)):
            continue
        first_query, query_end = map(int, query_offsets[begun - 1 : begun + 1])
        first, end = map(int, key_offsets[begun - 1 : begun + 1])
        visible[row] = (first <= keys) & (keys < end)
        if attrs.causal_mask is not None:
            gap = abs(end - first - (query_end - first_query))
            age = row - first_query + gap * (attrs.causal_mask == "BottomRight") - (keys - first)
            window = np.inf if attrs.window_size is None else int(attrs.window_size)
            visible[row] &= (age >= 0) & (age < window)
    return visible


def attend_packed(perform: Perform, attrs: Any, operands: tuple[Bounded, ...]) -> Bounded:
    """The longest lengths, which follow the offsets, are only hints."""
    q, k, v, query_offsets, key_offsets = operands[:5]
    mask = _visible(attrs, query_offsets.value, key_offsets.value, (q.shape[1], k.shape[1]))
    return attend(perform, attrs, (q, k, v), Bounded.exactly(mask, "bool"))


@accumulate(PACKED_ATTENTION)
def _packed_attention(site: Site, *operands: Bounded) -> Bounded:
    return attend_packed(lambda inner, _: inner.compute(inner.operands), site.attrs, operands)
