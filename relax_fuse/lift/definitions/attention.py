"""Attention, as two products around a softmax.

Scores and their softmax are float32. The weights are rounded to the values' type where that is a
half, so that the second product runs on tensor cores too.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from relax_fuse.ir import dtypes
from relax_fuse.ir.index import ZERO, Index, Var, extremum
from relax_fuse.ir.value import (
    TRUE,
    Tensor,
    Value,
    cast,
    const,
    index_value,
    less,
    load,
    lookup,
    op,
    reduce,
)

from .basic import as_number
from .definition import Definition, Indices, broadcast_load


def _attention(call: Definition) -> None:
    gap = call.args[1].shape[1] - call.args[0].shape[1]
    # Relax moves the diagonal to the right whichever sequence is the longer.
    shift = extremum("max", gap, gap * -1) if _alignment(call) == "BottomRight" else ZERO

    def is_visible(row: Index, column: Index) -> Value:
        return _is_in_band(call, lambda by: less(column, row + shift + by))

    _attend(call, call.args[3:], is_visible)


def _packed_attention(call: Definition) -> None:
    """Sequences lie end to end, between their offsets. A query in none attends to nothing."""
    query, _, _, query_offsets, key_offsets = call.args[:5]
    if query.shape[0].constant != 1:
        raise call.refusal("takes sequences that are packed into a batch of 1")
    if len(query_offsets.shape) != 1 or query_offsets.shape != key_offsets.shape:
        raise call.refusal("takes two vectors of offsets, of one length")
    if not {query_offsets.dtype, key_offsets.dtype} <= {*dtypes.INTEGERS}:
        raise call.refusal("takes offsets that are integers")
    queries, count = query.shape[1:2], query_offsets.shape[0]

    def offsets_passed(at: Indices) -> Value:
        k = Var("k", count)
        is_passed = op("le", cast(load(query_offsets, [k]), "int64"), index_value(at[0]))
        return reduce("add", k, cast(is_passed, "int64"))

    passed = call.temporary(queries, "int64", offsets_passed)

    def span(offsets: Tensor, at: Indices) -> list[Value]:
        """Before the first sequence and after the last, both ends are the same offset."""
        ends = op("sub", load(passed, at), const(1, "int64")), load(passed, at)
        held = (op("min", op("max", x, const(0, "int64")), index_value(count - 1)) for x in ends)
        return [cast(load(offsets, [lookup(x, count)]), "int64") for x in held]

    def diagonal(at: Indices) -> Value:
        (first_query, query_end), (first, end) = span(query_offsets, at), span(key_offsets, at)
        place = op("add", first, op("sub", index_value(at[0]), first_query))
        gap = op("abs", op("sub", op("sub", end, first), op("sub", query_end, first_query)))
        return op("add", place, gap) if _alignment(call) == "BottomRight" else place

    def is_visible(row: Index, column: Index) -> Value:
        key, (first, end) = index_value(column), span(key_offsets, (row,))
        is_own = op("logical_and", op("le", first, key), op("lt", key, end))
        is_near = _is_in_band(
            call, lambda by: op("lt", key, op("add", diagonal((row,)), const(by, "int64")))
        )
        return op("logical_and", is_own, is_near)

    _attend(call, [], is_visible)


def _attend(
    call: Definition, biases: Sequence[Tensor], is_visible: Callable[[Index, Index], Value]
) -> None:
    """Operands are (batch, position, head, feature). Keys and values may have fewer heads."""
    query, key, value = call.args[:3]
    (batches, queries, heads, width), keys = query.shape, key.shape[1]
    shape, dtype = (batches, heads, queries, keys), dtypes.widened(query.dtype)

    def element(x: Tensor, batch: Index, position: Index, head: Index, feature: Index) -> Value:
        shared = head if x.shape[2] is heads else head // (heads // x.shape[2])
        return cast(load(x, (batch, position, shared, feature)), dtype)

    def dot(at: Indices) -> Value:
        (batch, head, row, column), k = at, Var("k", width)
        factors = element(query, batch, row, head, k), element(key, batch, column, head, k)
        return reduce("add", k, op("mul", *factors))

    def score(at: Indices) -> Value:
        scaled = op("mul", load(dots, at), _scale(call, width, dtype))
        for bias in biases:
            scaled = op("add", scaled, cast(broadcast_load(bias, at), dtype))
        return op("select", is_visible(at[2], at[3]), scaled, const(-math.inf, dtype))

    def mix(at: Indices) -> Value:
        (batch, head, row, feature), k = at, Var("k", keys)
        weight = cast(load(weights, (batch, head, row, k)), dtype)
        return reduce("add", k, op("mul", weight, element(value, batch, k, head, feature)))

    dots = call.temporary(shape, dtype, dot)
    scores = call.temporary(shape, dtype, score)
    weights = _softmax(call, scores, query.dtype if query.dtype in dtypes.HALVES else dtype)
    mixed = call.temporary((*shape[:3], value.shape[3]), call.result.dtype, mix)
    call.returns(lambda at: load(mixed, (at[0], at[2], at[1], at[3])))


def _scale(call: Definition, width: Index, dtype: str) -> Value:
    if call.attrs.scale is not None:
        return const(call.attrs.scale.value, dtype)
    if width.constant:
        return const(width.constant**-0.5, dtype)
    return op("rsqrt", op("max", as_number(width, dtype), const(1, dtype)))


def _alignment(call: Definition) -> str | None:
    alignment, window = call.attrs.causal_mask, call.attrs.window_size
    if window is not None and (alignment is None or int(window) < 1):
        raise call.refusal("takes only a positive window_size, and only with a causal_mask")
    if alignment not in (None, "TopLeft", "BottomRight"):
        raise call.refusal(f"has no causal_mask {str(alignment)!r}")
    return None if alignment is None else str(alignment)


def _is_in_band(call: Definition, is_before: Callable[[int], Value]) -> Value:
    """A query sees the keys up to its diagonal, and under a window only the last few of those.

    `is_before(n)` tells whether the key comes before the diagonal plus n.
    """
    if _alignment(call) is None:
        return TRUE
    window = call.attrs.window_size
    is_recent = TRUE if window is None else op("logical_not", is_before(1 - int(window)))
    return op("logical_and", is_before(1), is_recent)


def _softmax(call: Definition, scores: Tensor, result_dtype: str) -> Tensor:
    """As in PyTorch, a row that is masked throughout attends to nothing, and is not NaN."""
    rows, dtype = scores.shape[:-1], scores.dtype
    lowest, one = const(dtypes.finite_range(dtype)[0], dtype), const(1, dtype)

    def over_keys(combine: str, x: Tensor) -> Tensor:
        k = Var("k", scores.shape[-1])
        return call.temporary(rows, dtype, lambda at: reduce(combine, k, load(x, (*at, k))))

    def term(at: Indices) -> Value:
        shifted = op("sub", load(scores, at), op("max", load(peaks, at[:-1]), lowest))
        return op("exp_approx" if result_dtype in dtypes.HALVES else "exp", shifted)

    peaks = over_keys("max", scores)
    terms = call.temporary(scores.shape, dtype, term)
    sums = over_keys("add", terms)
    # Any other row sums to at least its peak's term, which is 1.
    shares = call.temporary(rows, dtype, lambda at: op("div", one, op("max", load(sums, at), one)))
    return call.temporary(
        scores.shape, result_dtype, lambda at: op("mul", load(terms, at), load(shares, at[:-1]))
    )


ATTENTIONS = {
    "nn.attention": _attention,
    "nn.attention_bias": _attention,
    "nn.attention_var_len": _packed_attention,
}
