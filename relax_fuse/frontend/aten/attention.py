"""Attention, as two products around a softmax of float32 scores."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tvm import relax

from ..extents import are_equal, is_provable, shape_of
from .op import FOR_TRAINING, AtenOp, Unsupported, converts, counting, dtype_of, name_of
from .products import product, scaled
from .views import permute

R = relax.op

#: A causal mask's diagonal begins with the first query and key, or ends with the last ones.
#: The numbers are those of `custom_mask_type`.
_NOT_CAUSAL, _UPPER_LEFT, _LOWER_RIGHT = range(3)
#: What each op means by `is_causal`.
OVERLOADS = {
    "scaled_dot_product_attention.default": _UPPER_LEFT,
    "_scaled_dot_product_cudnn_attention.default": _UPPER_LEFT,
    "_scaled_dot_product_efficient_attention.default": _UPPER_LEFT,
    "_scaled_dot_product_flash_attention.default": _LOWER_RIGHT,
    "_scaled_dot_product_flash_attention_for_cpu.default": _UPPER_LEFT,
}


@converts(*OVERLOADS)
def _attention(op: AtenOp, query: Any, key: Any, value: Any, *_: Any, **__: Any) -> Any:
    options = _named_arguments(op)
    corner = OVERLOADS[name_of(op.node)] if options.get("is_causal") else _NOT_CAUSAL
    mask = options.get("attn_mask", options.get("attn_bias"))
    result = _attend(op, query, key, value, mask, corner, options)
    return result if isinstance(op.node.meta["val"], torch.Tensor) else [result]


@converts("_efficient_attention_forward.default")
def _attention_by_token(
    op: AtenOp, query: Any, key: Any, value: Any, *_: Any, **__: Any
) -> list[Any]:
    """`causal_lower_right` calls this where flash attention does not serve. Heads follow tokens."""
    options, swapped = _named_arguments(op), [0, 2, 1, 3]
    for name in ("cu_seqlens_q", "cu_seqlens_k", "seqlen_k", "window_size"):
        if options.get(name):
            raise Unsupported(f"{name} is not supported")
    query, key, value = (permute(op, x, swapped) for x in (query, key, value))
    result = _attend(op, query, key, value, options["bias"], options["custom_mask_type"], options)
    return [permute(op, result, swapped)]


def _named_arguments(op: AtenOp) -> dict[str, Any]:
    names = [argument.name for argument in op.node.target._schema.arguments]
    return {**dict(zip(names, op.node.args, strict=False)), **op.node.kwargs}


def _attend(
    op: AtenOp,
    query: Any,
    key: Any,
    value: Any,
    mask: torch.fx.Node | None,
    corner: int,
    options: Mapping[str, Any],
) -> relax.Expr:
    if options.get("dropout_p"):
        raise Unsupported(FOR_TRAINING)
    scale = torch.fx.node.map_arg(options.get("scale"), op.value_of)
    if scale is None:
        if not isinstance(width := shape_of(query)[-1], int):
            raise Unsupported("with a dynamic head size, give the scale")
        scale = 1 / math.sqrt(width)

    rank = key.ty.ndim
    key = R.permute_dims(_repeat_heads(op, key, query), [*range(rank - 2), rank - 1, rank - 2])
    scores = scaled(op, product(op, query, key), scale)

    queries, keys = shape_of(scores)[-2:]
    # Each query sees the keys up to its own place plus this.
    reaches = {_NOT_CAUSAL: [], _UPPER_LEFT: [0], _LOWER_RIGHT: [keys - queries]}[corner]
    if mask is not None and (pattern := _mask_pattern(op.constants.value(mask), shape_of(scores))):
        mask, reaches = None, [*reaches, 0] if pattern == "causal" else reaches
    for reach in reaches:
        rows = R.expand_dims(counting(queries), 1)
        rows = rows if are_equal(reach, 0) else R.add(rows, op.cast(reach, "int64"))
        scores = _masked(op, scores, op.emit(R.less_equal(counting(keys), rows)))
    if mask is not None:
        scores = _masked(op, scores, op.value_of(mask))

    sees_a_key = mask is None and all(is_provable(reach >= 0) for reach in reaches)
    weights = R.nn.softmax(scores) if sees_a_key else _softmax_or_zeros(op, scores)
    return product(op, op.cast(weights, op.dtype), _repeat_heads(op, value, query))


def _repeat_heads(op: AtenOp, x: relax.Expr, query: relax.Expr) -> relax.Expr:
    """For grouped-query attention."""
    if min(x.ty.ndim, query.ty.ndim) < 3:
        return x
    *batch, heads, length, width = shape_of(x)
    wanted = shape_of(query)[-3]
    if are_equal(heads, wanted) or are_equal(heads, 1) or are_equal(wanted, 1):
        return x
    copies = R.broadcast_to(R.expand_dims(x, -3), [*batch, heads, wanted // heads, length, width])
    return op.emit(R.reshape(copies, [*batch, wanted, length, width]))


def _mask_pattern(mask: torch.Tensor | None, shape: list[Any]) -> str | None:
    """Whether a constant mask is "open" or "causal", and so need not be loaded."""
    if mask is None or mask.dtype != torch.bool:
        return None
    allowed = np.from_dlpack(mask)
    if allowed.all():
        return "open"
    is_whole = allowed.ndim > 1 and all(map(are_equal, allowed.shape[-2:], shape[-2:]))
    return "causal" if is_whole and (allowed == np.tri(*allowed.shape[-2:])).all() else None


def _masked(op: AtenOp, scores: relax.Expr, mask: relax.Expr) -> relax.Var:
    if dtype_of(mask) == "bool":
        return op.emit(R.where(mask, scores, op.cast(-math.inf, dtype_of(scores))))
    return op.emit(R.add(scores, op.cast(mask, dtype_of(scores))))


def _softmax_or_zeros(op: AtenOp, scores: relax.Expr) -> relax.Expr:
    """As in PyTorch, a row that is masked throughout attends to nothing, and is not NaN."""
    dtype = dtype_of(scores)
    lowest, one = op.cast(float(np.finfo(dtype).min), dtype), op.cast(1, dtype)
    peak = R.maximum(R.max(scores, -1, keepdims=True), lowest)
    terms = op.emit(R.exp(R.subtract(scores, peak)))
    # Any other row sums to at least its peak's term, which is 1.
    return R.multiply(terms, R.divide(one, R.maximum(R.sum(terms, -1, keepdims=True), one)))
