"""The attention ops whose heads follow their tokens. They take windows, and packed sequences."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tvm import relax

from ..extents import are_equal, is_provable, shape_of
from ..scores import Scores
from .attention import drops_out, padded, scores_of
from .op import AtenOp, arguments_of, converts, counting, example_of
from .views import permute

R = relax.op

FLASH, VARIABLE_LENGTH = "_flash_attention_forward.default", "torch_attn._varlen_attn.default"
EFFICIENT = "_efficient_attention_forward.default"
#: The values of `custom_mask_type`.
_NOT_CAUSAL, _UPPER_LEFT, _LOWER_RIGHT = range(3)
_BOTH_OFFSETS = "packed sequences need the offsets of both queries and keys"


@dataclass(frozen=True)
class _Packing:
    """Sequences that lie end to end. Offsets are int64, with one more than there are sequences."""

    op: AtenOp
    query_offsets: relax.Expr
    key_offsets: relax.Expr
    #: How many of its keys each sequence uses, if not all.
    used: relax.Expr | None

    def sequences(self, offsets: relax.Expr, count: Any) -> relax.Var:
        """The sequence of each token, as a column. Beyond the last, that one."""
        is_begun = R.less_equal(offsets, R.expand_dims(counting(count), 1))
        begun = R.sum(self.op.cast(is_begun, "int64"), 1, keepdims=True)
        one, most = (self.op.cast(n, "int64") for n in (1, shape_of(offsets)[0] - 1))
        return self.op.emit(R.subtract(R.minimum(R.maximum(begun, one), most), one))

    def span(self, offsets: relax.Expr, sequences: relax.Expr) -> tuple[relax.Expr, relax.Expr]:
        following = R.add(sequences, self.op.cast(1, "int64"))
        first, end = (self.op.emit(R.take(offsets, at, 0, "clip")) for at in (sequences, following))
        return first, end

    def key_span(self, sequences: relax.Expr) -> tuple[relax.Expr, relax.Expr]:
        first, end = self.span(self.key_offsets, sequences)
        if self.used is not None:
            end = self.op.emit(R.add(first, R.take(self.used, sequences, 0, "clip")))
        return first, end

    def confine(self, scores: Scores, *, is_lower_right: bool) -> relax.Expr:
        """Keeps each query to the keys of its sequence, and gives its diagonal."""
        sequences = self.sequences(self.query_offsets, scores.queries)
        queries, keys = self.span(self.query_offsets, sequences), self.key_span(sequences)
        scores.mask(R.less_equal(keys[0], scores.columns()))
        scores.mask(R.less(scores.columns(), keys[1]))
        shift = R.subtract(keys[is_lower_right], queries[is_lower_right])
        return scores.rows(self.op.emit(shift))

    def cleared(self, value: relax.Expr) -> relax.Expr:
        """A slot that is not used may hold NaN, which a weight of zero would not hide."""
        if self.used is None:
            return value
        count = shape_of(value)[-2]
        end = self.key_span(self.sequences(self.key_offsets, count))[1]
        is_used = R.less(R.expand_dims(counting(count), 1), end)
        return self.op.emit(R.where(is_used, value, self.op.cast(0, self.op.dtype)))


def _packing(op: AtenOp, queries: Any, keys: Any, used: Any) -> _Packing | None:
    if queries is None:
        return None
    offsets = op.cast(queries, "int64"), op.cast(keys, "int64")
    return _Packing(op, *offsets, None if used is None else op.cast(used, "int64"))


def _swapped(op: AtenOp, x: relax.Expr) -> relax.Expr:
    """Exchanges the tokens and the heads."""
    return permute(op, x, [*range(x.ty.ndim - 3), -2, -3, -1])


def _diagonal(scores: Scores, packing: _Packing | None, *, is_lower_right: bool) -> relax.Expr:
    if packing:
        return packing.confine(scores, is_lower_right=is_lower_right)
    return scores.rows(scores.keys - scores.queries if is_lower_right else 0)


def _against_efficient(node: Any) -> str | None:
    given = arguments_of(node)
    if (corner := given["custom_mask_type"]) not in (_NOT_CAUSAL, _UPPER_LEFT, _LOWER_RIGHT):
        return f"there is no custom_mask_type {corner}"
    if given.get("window_size") and corner == _NOT_CAUSAL:
        return "a window needs a causal mask"
    if (given["cu_seqlens_q"] is None) != (given["cu_seqlens_k"] is None):
        return _BOTH_OFFSETS
    if given["cu_seqlens_q"] is not None and given["bias"] is not None:
        return "packed sequences take no bias"
    return drops_out(node)


@converts(EFFICIENT, results=2, unless=_against_efficient)
def _efficient(op: AtenOp, query: Any, key: Any, value: Any, *_: Any, **__: Any) -> list[Any]:
    options = op.named_arguments()
    corner, window = options["custom_mask_type"], options.get("window_size") or None
    offsets = options["cu_seqlens_q"], options["cu_seqlens_k"]
    packing = _packing(op, *offsets, options.get("seqlen_k"))

    query, key, value = (_swapped(op, x) for x in (query, key, value))
    scores = scores_of(op, query, key, options)
    if options["bias"] is not None:
        scores.mask(options["bias"])
    diagonal = _diagonal(scores, packing, is_lower_right=corner == _LOWER_RIGHT)
    if corner != _NOT_CAUSAL:
        scores.keep_band(diagonal, window and window - 1, 0)
    result = _swapped(op, scores.mix(packing.cleared(value) if packing else value))
    log_sum_exp = scores.log_sum_exp(when_blind=0.0)
    return [result, _unpacked(op, log_sum_exp, packing) if packing else padded(op, log_sum_exp)]


def _unpacked(op: AtenOp, log_sum_exp: relax.Expr, packing: _Packing) -> relax.Expr:
    """From (1, head, token) to (sequence, head, position), filled up with infinities."""
    shape = op.sizes.shape(op.node.meta["val"][1].shape)
    if are_equal(shape[-1], 0):
        return R.zeros(shape, "float32")
    first, end = packing.span(packing.query_offsets, R.expand_dims(counting(shape[0]), 1))
    tokens = op.emit(R.add(first, counting(shape[-1])))
    found = R.take(R.squeeze(log_sum_exp, 0), tokens, 1, "clip")
    filled = R.where(R.less(tokens, end), found, op.cast(math.inf, "float32"))
    return R.permute_dims(filled, [1, 0, 2])


def _against_flash(node: Any) -> str | None:
    given = {name: x for name, x in arguments_of(node).items() if x is not None}
    has_queries, has_keys = (bool({f"cu_seq_{x}", f"cum_seq_{x}"} & {*given}) for x in "qk")
    if "block_table" in given and "seqused_k" not in given:
        return "a block_table needs seqused_k"
    if has_queries != (has_keys or "block_table" in given):
        return _BOTH_OFFSETS
    if "seqused_k" in given and not has_queries:
        return _BOTH_OFFSETS
    if "alibi_slopes" in given and has_queries and example_of(given["alibi_slopes"]).ndim > 1:
        return "packed sequences take one ALiBi slope for each head"
    if "alibi_slopes" in given and any(part.args[1] == 1 and part.users for part in node.users):
        # Under a causal mask, flash attention's is off by a number for each row.
        return "under ALiBi, its log-sum-exp is not computed"
    return drops_out(node)


@converts(VARIABLE_LENGTH, results=2, unless=_against_flash)
def _variable_length(op: AtenOp, query: Any, key: Any, value: Any, *_: Any, **__: Any) -> list[Any]:
    options = op.named_arguments()
    left, right = options.get("window_size") or (None, None)
    options |= {"window_size_left": left, "window_size_right": right}
    options |= {"cum_seq_q": options["cu_seq_q"], "cum_seq_k": options["cu_seq_k"]}
    return _flash_with(op, query, key, value, options)


@converts(FLASH, results=2, unless=_against_flash)
def _flash(op: AtenOp, query: Any, key: Any, value: Any, *_: Any, **__: Any) -> list[Any]:
    return _flash_with(op, query, key, value, op.named_arguments())


def _flash_with(
    op: AtenOp, query: Any, key: Any, value: Any, options: Mapping[str, Any]
) -> list[Any]:
    key_offsets = options["cum_seq_k"]
    if (table := options.get("block_table")) is not None:
        (sequences, pages), page = shape_of(table), shape_of(key)[1]
        key_offsets = R.multiply(counting(sequences + 1), op.cast(pages * page, "int64"))
        key, value = (_gathered_pages(op, pool, table) for pool in (key, value))
    packing = _packing(op, options["cum_seq_q"], key_offsets, options.get("seqused_k"))

    query, key, value = (_swapped(op, x) for x in (query, key, value))
    scores = scores_of(op, query, key, options)
    diagonal = _diagonal(scores, packing, is_lower_right=True)
    if (slopes := options.get("alibi_slopes")) is not None:
        distance = scores.number(R.abs(R.subtract(diagonal, scores.columns())))
        scores.mask(R.multiply(R.negative(R.expand_dims(slopes, [-2, -1])), distance))
    before, after = (_reach(op, options.get(f"window_size_{side}")) for side in ("left", "right"))
    scores.keep_band(diagonal, before, 0 if options.get("is_causal") else after)
    result = _swapped(op, scores.mix(packing.cleared(value) if packing else value))
    return [result, scores.log_sum_exp(when_blind=math.inf)]


def _reach(op: AtenOp, window: Any) -> Any:
    """A negative one has no limit."""
    if window is None or is_provable(window < 0):
        return None
    op.require(window >= 0)
    return window


def _gathered_pages(op: AtenOp, pool: relax.Expr, table: relax.Expr) -> relax.Expr:
    """An entry of the table that is not used may be anything."""
    (sequences, pages), (_, page, *rest) = shape_of(table), shape_of(pool)
    return op.emit(R.reshape(R.take(pool, table, 0, "clip"), [sequences * pages * page, *rest]))
