"""The ops behind `scaled_dot_product_attention`, whose operands end in (head, position, feature).

They differ in where a causal mask's diagonal lies, and in the log-sum-exp that they also return.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from tvm import relax

from ..extents import are_equal, shape_of
from ..scores import Scores
from .constants import without_repeats
from .op import FOR_TRAINING, AtenOp, arguments_of, converts, counting, name_of

R = relax.op


class _Dialect(NamedTuple):
    #: Whether the diagonal ends with the last query and key, or else begins with the first ones.
    is_lower_right: bool
    #: The log-sum-exp of a row that is masked throughout.
    when_blind: float


OVERLOADS = {
    "scaled_dot_product_attention.default": _Dialect(False, -math.inf),
    "_scaled_dot_product_cudnn_attention.default": _Dialect(False, -math.inf),
    "_scaled_dot_product_efficient_attention.default": _Dialect(False, 0.0),
    "_scaled_dot_product_flash_attention.default": _Dialect(True, math.inf),
    "_scaled_dot_product_flash_attention_for_cpu.default": _Dialect(False, 0.0),
    "_scaled_dot_product_fused_attention_overrideable.default": _Dialect(False, -math.inf),
    "relax_fuse.attention.default": _Dialect(False, -math.inf),
}
MATH = torch.ops.aten._scaled_dot_product_attention_math.default

torch.library.define(
    "relax_fuse::attention",
    "(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, bool is_causal, float? scale, "
    "SymInt[] shape) -> Tensor",
)
torch.library.register_fake("relax_fuse::attention", lambda query, *rest: query.new_empty(rest[-1]))


def in_place_of_math(*args: Any, **kwargs: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Where PyTorch has no kernel, it would widen the operands and scale each of them."""
    result, weights = MATH._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    given = dict(zip((x.name for x in MATH._schema.arguments), args, strict=False)) | kwargs
    mask = given.get("attn_mask")
    # This op adds even a boolean mask. `scaled_dot_product_attention` passes it none.
    if result.requires_grad or given.get("dropout_p") or (mask is not None and mask.itemsize == 1):
        return result, weights
    settings = mask, given.get("is_causal", False), given.get("scale"), result.shape
    return torch.ops.relax_fuse.attention(*args[:3], *settings), weights


def drops_out(node: Any) -> str | None:
    return FOR_TRAINING if arguments_of(node).get("dropout_p") else None


@converts(*OVERLOADS, results=2, unless=drops_out)
def _attention(op: AtenOp, *args: Any, **kwargs: Any) -> Any:
    names = (argument.name for argument in op.node.target._schema.arguments)
    options, dialect = dict(zip(names, args, strict=False)) | kwargs, OVERLOADS[name_of(op.node)]
    query, key, value = args[:3]
    scores = scores_of(op, query, key, options)
    if options.get("is_causal"):
        shift = scores.keys - scores.queries if dialect.is_lower_right else 0
        scores.keep_band(scores.rows(shift), None, 0)
    for name in ("attn_mask", "attn_bias"):
        if options.get(name) is not None and not _kept_as_band(op, scores, name):
            scores.mask(options[name])
    if isinstance(op.node.meta["val"], torch.Tensor):
        return scores.mix(value)
    return [scores.mix(value), padded(op, scores.log_sum_exp(dialect.when_blind))]


def scores_of(op: AtenOp, query: Any, key: Any, options: Mapping[str, Any]) -> Scores:
    scale = options.get("scale")
    is_number = isinstance(scale, float | None)
    return Scores.of(op.builder, query, key, scale if is_number else op.cast(scale, "float64"))


def padded(op: AtenOp, log_sum_exp: relax.Expr) -> relax.Expr:
    """In the shape that was traced, which may be empty, or filled up with infinities."""
    example = op.node.meta["val"][1]
    shape, queries = op.sizes.shape(example.shape), shape_of(log_sum_exp)[-1]
    if any(are_equal(extent, 0) for extent in shape):
        return R.zeros(shape, "float32")
    if len(shape) != log_sum_exp.ty.ndim or are_equal(shape[-1], queries):
        return R.reshape(log_sum_exp, relax.ShapeExpr(shape))
    places = op.emit(counting(shape[-1]))
    is_query = R.less(places, op.cast(queries, "int64"))
    filled = R.take(log_sum_exp, places, len(shape) - 1, mode="clip")
    return R.where(is_query, filled, op.cast(math.inf, "float32"))


def _kept_as_band(op: AtenOp, scores: Scores, argument: str) -> bool:
    """Applies a constant mask by positions, if it is a band of diagonals, as a causal one is."""
    mask = op.constants.value(arguments_of(op.node)[argument])
    if mask is None:
        return False
    mask = without_repeats(mask)
    if mask.is_floating_point():
        # Under `torch.compile`, PyTorch has made a boolean mask into these.
        if not ((mask == 0) | (mask == -math.inf)).all():
            return False
        mask = mask == 0
    allowed = np.from_dlpack(mask.contiguous())
    if allowed.all():
        return True
    extents = (scores.queries, scores.keys)
    if allowed.ndim < 2 or not all(map(are_equal, allowed.shape[-2:], extents)):
        return False
    first = allowed.reshape(-1, *extents)[0]
    edges = np.flatnonzero(np.concatenate([first[:0:-1, 0], first[0]])) - (scores.queries - 1)
    if not edges.size:
        return False
    low, high = int(edges[0]), int(edges[-1])
    if (allowed != (np.tri(*extents, high, bool) & ~np.tri(*extents, low - 1, bool))).any():
        return False
    before = -low if low > 1 - scores.queries else None
    scores.keep_band(scores.rows(), before, high if high < scores.keys - 1 else None)
    return True
