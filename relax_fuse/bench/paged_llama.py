"""A Llama in `relax.frontend.nn` with a `PagedKVCache`, in fp16 or with int4 weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax, te, tirx
from tvm.relax.frontend import nn
from tvm.relax.frontend.nn import op
from tvm.relax.frontend.nn.llm.kv_cache import PagedKVCache, TIRPagedKVCache

from .decoders import Decoder

#: How `create_cache` takes its limits.
CACHE_SPEC = {
    **dict.fromkeys(("batch", "total", "chunk", "page"), int),
    "$": {"param_mode": "none", "effect_mode": "none"},
}
_PER_WORD, PER_SCALE, ZERO_LEVEL = 8, 32, 7
ROPE_THETA, EPSILON = 10000, 1e-5


def new_cache(
    limits: Sequence[Any],
    target: tvm.target.Target,
    layers: int,
    heads: int,
    kv_heads: int,
    depth: int,
    **changes: Any,
) -> PagedKVCache:
    names = "max_batch_size", "max_total_seq_len", "prefill_chunk_size", "page_size"
    arguments = {
        **dict(zip(names, limits, strict=True)),
        "attn_kind": "mha",
        "support_sliding_window": 0,
        "layer_partition": relax.ShapeExpr([0, layers]),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        **dict.fromkeys(("qk_head_dim", "v_head_dim", "rotary_dim"), depth),
        **dict.fromkeys(("mla_original_qk_head_dim", "mla_original_v_head_dim"), 0),
        "rope_mode": 1,
        "rope_scale": 1,
        "rope_theta": ROPE_THETA,
        "rope_scaling": {},
        "rope_ext_factors": tirx.IntImm("int64", 0),
        "dtype": "float16",
        "target": target,
        "enable_disaggregation": False,
    }
    return TIRPagedKVCache(**(arguments | changes))


def _unpacked(words: te.Tensor, scales: te.Tensor) -> te.Tensor:
    def element(row: Any, column: Any) -> Any:
        shift = (column % _PER_WORD * 4).astype("uint32")
        nibble = words[row, column // _PER_WORD] >> shift & tirx.const(15, "uint32")
        level = nibble.astype("float16") - tirx.const(ZERO_LEVEL, "float16")
        return level * scales[row, column // PER_SCALE]

    return te.compute((words.shape[0], words.shape[1] * _PER_WORD), element, name="dequantize")


class _Int4Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        self.words = nn.Parameter((outputs, inputs // _PER_WORD), "uint32")
        self.scales = nn.Parameter((outputs, inputs // PER_SCALE), "float16")

    def forward(self, x: nn.Tensor) -> nn.Tensor:
        weights = op.tensor_expr_op(_unpacked, "dequantize", [self.words, self.scales])
        return op.matmul(x, op.permute_dims(weights))


def _linear(sizes: Decoder, inputs: int, outputs: int) -> nn.Module:
    if sizes.is_int4:
        return _Int4Linear(inputs, outputs)
    return nn.Linear(inputs, outputs, bias=False, dtype="float16")


def _norm(sizes: Decoder) -> nn.Module:
    return nn.RMSNorm(sizes.width, -1, EPSILON, bias=False, dtype="float16")


class _Layer(nn.Module):
    def __init__(self, sizes: Decoder) -> None:
        self.sizes, self.all_heads, width = sizes, sizes.heads + 2 * sizes.kv_heads, sizes.width
        self.first_norm, self.second_norm = _norm(sizes), _norm(sizes)
        self.qkv = _linear(sizes, width, self.all_heads * sizes.head_size)
        self.out = _linear(sizes, width, width)
        self.up = _linear(sizes, width, 2 * sizes.hidden)
        self.down = _linear(sizes, sizes.hidden, width)

    def forward(self, x: nn.Tensor, cache: PagedKVCache, layer: int) -> nn.Tensor:
        heads, depth = self.sizes.heads, self.sizes.head_size
        qkv = self.qkv(self.first_norm(x)).reshape(*x.shape[:2], self.all_heads, depth)
        mixed = cache.attention_with_fused_qkv(layer, qkv, heads, sm_scale=depth**-0.5)
        x = x + self.out(mixed.reshape(*x.shape))
        gate, up = op.split(self.up(self.second_norm(x)), 2, axis=-1)
        return x + self.down(op.silu(gate) * up)


class _Llama(nn.Module):
    def __init__(self, sizes: Decoder, target: tvm.target.Target) -> None:
        self.sizes, self.target = sizes, target
        self.layers = nn.ModuleList([_Layer(sizes) for _ in range(sizes.layers)])
        self.norm, self.head = _norm(sizes), _linear(sizes, sizes.width, sizes.vocabulary)

    def prefill(self, x: nn.Tensor, cache: PagedKVCache) -> nn.Tensor:
        def last(all_: te.Tensor) -> te.Tensor:
            batch, tokens, width = all_.shape
            return te.compute(
                (batch, 1, width), lambda b, _, c: all_[b, tokens - 1, c], name="last"
            )

        for number, layer in enumerate(self.layers):
            x = layer(x, cache, number)
        return self.head(self.norm(op.tensor_expr_op(last, "last", [x]))).astype("float32")

    def decode(self, x: nn.Tensor, cache: PagedKVCache) -> nn.Tensor:
        return self.prefill(x, cache)

    def batch_decode(self, x: nn.Tensor, cache: PagedKVCache) -> nn.Tensor:
        return self.prefill(x, cache)

    def create_cache(self, batch: Any, total: Any, chunk: Any, page: Any) -> PagedKVCache:
        sizes = self.sizes
        shape = sizes.layers, sizes.heads, sizes.kv_heads, sizes.head_size
        return new_cache((batch, total, chunk, page), self.target, *shape)


def with_a_graph_for_each_batch(func: relax.Function, most: int) -> relax.Function:
    """As mlc-llm marks its functions that decode."""
    captured = "relax.rewrite_cuda_graph.capture_symbolic_vars"
    return func.with_attrs({"tir_var_upper_bound": {"batch": most}, captured: ["batch"]})


def paged_llama(sizes: Decoder, target: tvm.target.Target) -> tuple[tvm.IRModule, list[Any]]:
    """The module and its named parameters. Its steps take embeddings, and give the last logits."""

    def step(*shape: int | str) -> dict[str, Any]:
        return {
            "x": nn.spec.Tensor([*shape, sizes.width], "float16"),
            "cache": nn.spec.Object(object_type=PagedKVCache),
            "$": {"param_mode": "packed", "effect_mode": "none"},
        }

    steps = {"prefill": step(1, "tokens"), "decode": step(1, 1), "batch_decode": step("batch", 1)}
    mod, parameters = _Llama(sizes, target).export_tvm({**steps, "create_cache": dict(CACHE_SPEC)})
    mod["batch_decode"] = with_a_graph_for_each_batch(mod["batch_decode"], sizes.batch)
    return mod, parameters
