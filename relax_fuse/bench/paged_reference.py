"""What `paged_llama` computes, in PyTorch and float32, with no cache."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import functional

from .decoders import Decoder
from .paged_llama import EPSILON, PER_SCALE, ROPE_THETA, ZERO_LEVEL


def last_logits(sizes: Decoder, weights: Mapping[str, Any], embeddings: Any) -> Any:
    """For one sequence's (token, feature). Words of int4 levels come as int32."""

    def linear(name: str, x: Any) -> Any:
        if not sizes.is_int4:
            return x @ weights[f"{name}.weight"].float().T
        shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=x.device)
        levels = (weights[f"{name}.words"][..., None] >> shifts & 15).flatten(1) - ZERO_LEVEL
        return x @ (levels * weights[f"{name}.scales"].float().repeat_interleave(PER_SCALE, 1)).T

    def norm(name: str, x: Any) -> Any:
        return functional.rms_norm(x, [sizes.width], weights[f"{name}.weight"].float(), EPSILON)

    x, depth = embeddings.float(), sizes.head_size
    rates = ROPE_THETA ** -(torch.arange(0, depth, 2, device=x.device) / depth)
    angles = torch.outer(torch.arange(len(x), device=x.device), rates).repeat(1, 2)

    def rotated(heads: Any) -> Any:
        low, high = heads.chunk(2, -1)
        return heads * angles.cos() + torch.cat([-high, low], -1) * angles.sin()

    for layer in (f"layers.{number}" for number in range(sizes.layers)):
        qkv = linear(f"{layer}.qkv", norm(f"{layer}.first_norm", x)).unflatten(1, (-1, depth))
        q, k, v = qkv.transpose(0, 1).split([sizes.heads, sizes.kv_heads, sizes.kv_heads])
        mixed = functional.scaled_dot_product_attention(
            rotated(q), rotated(k), v, is_causal=True, enable_gqa=True
        )
        x = x + linear(f"{layer}.out", mixed.transpose(0, 1).flatten(1))
        gate, up = linear(f"{layer}.up", norm(f"{layer}.second_norm", x)).chunk(2, -1)
        x = x + linear(f"{layer}.down", functional.silu(gate) * up)
    return linear("head", norm("norm", x[-1]))
