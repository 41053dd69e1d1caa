"""Spells out the fused op that `nn.TransformerEncoderLayer` chooses under `torch.compile`."""

from __future__ import annotations

from typing import Any

from torch.nn import functional

from .registry import aten, spells

_KEY_PADDING = 1


@spells(aten._transformer_encoder_layer_fwd.default)
def _encoder_layer(x: Any, width: int, heads: int, *rest: Any) -> Any:
    qkv, out, (use_gelu, norm_first, eps), norms = rest[:2], rest[2:4], rest[4:7], rest[7:11]
    up, down, (mask, mask_type, *_) = rest[11:13], rest[13:15], (*rest[15:], None, None)
    if mask is not None:
        # The op hides whatever is not zero, even in a mask of floats.
        mask = (mask[:, None, None] if mask_type == _KEY_PADDING else mask) == 0

    def attend(x: Any) -> Any:
        q, k, v = functional.linear(x, *qkv).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, mask)
        return functional.linear(mixed.transpose(1, 2).flatten(2), *out)

    def feed_forward(x: Any) -> Any:
        activation = functional.gelu if use_gelu else functional.relu
        return functional.linear(activation(functional.linear(x, *up)), *down)

    for block, affine in ((attend, norms[:2]), (feed_forward, norms[2:])):
        if norm_first:
            x = x + block(functional.layer_norm(x, (width,), *affine, eps))
        else:
            x = functional.layer_norm(x + block(x), (width,), *affine, eps)
    return x
