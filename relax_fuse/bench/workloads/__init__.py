"""The benchmark's workloads by name, each at its full size and at a tiny one for tests."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from relax_fuse.errors import UsageError

from . import attention, gemm, images, memory, moe, ordering
from .workload import Workload

__all__ = ["CASES", "SUITES", "Workload", "get", "select"]


@dataclass(frozen=True)
class Case:
    """A workload's maker and its sizes. `arch` asks for an older GPU's kernels on any card."""

    make: Callable[..., Workload]
    full: dict[str, Any]
    tiny: dict[str, Any]
    arch: str | None = None


def _product(
    make: Callable[..., Workload], m: int, n: int, k: int, arch: str | None = None, **more: str
) -> Case:
    tiny = {"m": min(m, 72), "n": 128, "k": 256}
    return Case(make, {"m": m, "n": n, "k": k, **more}, {**tiny, **more}, arch)


_MEMORY = {
    "add_take": Case(
        memory.add_take,
        {"rows": 128256, "width": 4096, "tokens": 16384},
        {"rows": 37, "width": 64, "tokens": 11},
    ),
    "embed_layer_norm": Case(
        memory.embed_layer_norm,
        {"rows": 250000, "positions": 512, "width": 1024, "tokens": 65536},
        {"rows": 37, "positions": 5, "width": 64, "tokens": 11},
    ),
    "add_rms_norm": Case(
        memory.add_rms_norm, {"tokens": 16384, "width": 4096}, {"tokens": 11, "width": 256}
    ),
    "rope": Case(
        memory.rope,
        {"tokens": 16384, "heads": 32, "width": 128, "positions": 8192},
        {"tokens": 11, "heads": 3, "width": 32, "positions": 7},
    ),
    "swiglu_scale": Case(
        memory.swiglu_scale, {"tokens": 16384, "width": 8192}, {"tokens": 11, "width": 512}
    ),
    "weighted_combine": Case(
        memory.weighted_combine,
        {"tokens": 8192, "experts": 8, "width": 2048},
        {"tokens": 11, "experts": 4, "width": 64},
    ),
}

# The linear layers of Llama-3-8B, BERT-base and BERT-large: name, then M, N and K.
_LAYERS = {
    f"{name}_m{m}": _product(gemm.linear, m, n, k)
    for name, m, n, k in [
        ("llama_qkv", 128, 6144, 4096),
        ("llama_qkv", 2048, 6144, 4096),
        ("llama_out", 512, 4096, 4096),
        ("llama_out", 16384, 4096, 4096),
        ("llama_up", 1000, 14336, 4096),
        ("llama_up", 8192, 14336, 4096),
        ("llama_down", 256, 4096, 14336),
        ("llama_down", 3001, 4096, 14336),
        ("llama_head", 512, 128256, 4096),
        ("bert_qkv", 4096, 2304, 768),
        ("bert_up", 16384, 3072, 768),
        ("bert_down", 5000, 768, 3072),
        ("bert_large_out", 1024, 1024, 1024),
        ("bert_large_up", 8192, 4096, 1024),
    ]
}

_FUSED = {
    "bias_gelu": _product(gemm.bias_gelu, 16384, 4096, 1024),
    "swiglu_pair": _product(gemm.swiglu_pair, 4096, 14336, 4096),
    "linear_logprob": _product(gemm.linear_logprob, 4096, 128256, 2048),
    "take_bias_gelu": Case(
        gemm.take_bias_gelu,
        {"m": 16384, "n": 1024, "k": 4096, "rows": 128256},
        {"m": 72, "n": 128, "k": 256, "rows": 100},
    ),
}

_SKINNY = {
    "gemm_m8": _product(gemm.linear, 8, 4096, 4096),
    "gemm_m32_down": _product(gemm.linear, 32, 4096, 14336),
    "gemm_m64": _product(gemm.linear, 64, 6144, 4096),
    "int4_m16": _product(gemm.linear_int4, 16, 14336, 4096, word="uint8"),
    "swiglu_pair_m1": _product(gemm.swiglu_pair, 1, 14336, 4096),
    "swiglu_pair_m16": _product(gemm.swiglu_pair, 16, 14336, 4096),
    "int4_uint8_m1": _product(gemm.swiglu_pair_int4, 1, 14336, 4096, word="uint8"),
    "int4_uint32_m1": _product(gemm.swiglu_pair_int4, 1, 14336, 4096, word="uint32"),
}

_FP8 = {
    "fp8_per_tensor": _product(gemm.fp8_per_tensor, 4096, 7168, 7168),
    "fp8_per_block": _product(gemm.fp8_per_block, 4096, 7168, 7168),
}

_GEMM = {
    "cube": _product(gemm.linear, 4096, 4096, 4096),
    **_LAYERS,
    **_FUSED,
    **_SKINNY,
    **_FP8,
    "cube_sm80": _product(gemm.linear, 4096, 4096, 4096, arch="sm_80"),
}


def _moe_layer(tokens: int, hidden: int, width: int, experts: int, k: int, **more: bool) -> Case:
    full = {"tokens": tokens, "hidden": hidden, "width": width, "experts": experts, "k": k}
    tiny = {"tokens": min(tokens, 40), "hidden": 64, "width": 32, "experts": 4, "k": 2}
    return Case(moe.layer, {**full, **more}, {**tiny, **more})


_MOE = {
    "moe_fine": _moe_layer(24576, 1536, 256, 128, 8),
    "moe_fine_scatter": _moe_layer(24576, 1536, 256, 128, 8, repeatable=False),
    "moe_mixtral": _moe_layer(4096, 4096, 14336, 8, 2),
    "moe_mixtral_scatter": _moe_layer(4096, 4096, 14336, 8, 2, repeatable=False),
    "moe_fine_16": _moe_layer(16, 1536, 256, 128, 8),
    "moe_mixtral_16": _moe_layer(16, 4096, 14336, 8, 2),
    **{
        f"masked{'_fp8' * fp8}_m{m}": Case(
            moe.masked,
            {"experts": 8, "m": m, "n": 7168, "k": 2048, "fp8": fp8},
            {"experts": 2, "m": min(m, 72), "n": 128, "k": 256, "fp8": fp8},
        )
        for fp8 in (False, True)
        for m in (16, 64, 128, 256)
    },
    **{
        make.__name__: Case(make, {"slots": 32768, "width": 4096}, {"slots": 8, "width": 256})
        for make in (moe.swiglu_forward, moe.swiglu_backward)
    },
}


def _attention(*sizes: int, causal: bool = False) -> Case:
    full = dict(zip(("batch", "heads", "kv_heads", "queries", "keys", "width"), sizes, strict=True))
    tiny = {"batch": 1, "heads": 2 * full["heads"] // full["kv_heads"], "kv_heads": 2, "keys": 150}
    tiny["queries"] = min(full["queries"], tiny["keys"])
    return Case(attention.standard, {**full, "causal": causal}, {**full, **tiny, "causal": causal})


_ATTENTION = {
    "attn_d64": _attention(32, 12, 12, 512, 512, 64),
    "attn_d128": _attention(2, 16, 16, 4096, 4096, 128),
    "attn_d128_causal_gqa": _attention(1, 32, 8, 4096, 4096, 128, causal=True),
    "attn_d256_causal": _attention(2, 8, 8, 4096, 4096, 256, causal=True),
    "attn_decode_b32": _attention(32, 32, 8, 1, 4096, 128),
    "attn_decode_b1": _attention(1, 32, 8, 1, 32768, 128),
    **{
        f"attn_{name}": Case(
            attention.variant,
            {"name": name, "batch": 2, "heads": 16, "length": 8192, "width": 128},
            {"name": name, "batch": 1, "heads": 2, "length": 150, "width": 32},
        )
        for name in ("causal", "window", "documents", "softcap", "alibi", "relative_table")
    },
    "attn_paged": Case(
        attention.paged,
        {"batch": 32, "heads": 32, "kv_heads": 8, "page": 16, "pages": 256, "width": 128},
        {"batch": 2, "heads": 4, "kv_heads": 2, "page": 16, "pages": 9, "width": 32},
    ),
}


def _rows(make: Callable[..., Workload], rows: int, length: int, **more: int) -> Case:
    return Case(make, {"rows": rows, "length": length, **more}, {"rows": 3, "length": 600, **more})


_ORDERING = {
    "topk_vocab": _rows(ordering.top_k, 32, 128256, k=50),
    "topk_million": _rows(ordering.top_k, 1, 1 << 20, k=100),
    "sort_vocab": _rows(ordering.sort, 32, 128256),
    "sort_rows": _rows(ordering.sort, 8192, 1024),
    "cumsum_vocab": _rows(ordering.cumsum, 32, 128256),
    "cumsum_columns": _rows(ordering.cumsum, 4096, 4096, axis=0),
    "softmax_vocab": _rows(ordering.softmax, 2048, 50257),
    "sample_top_k": _rows(ordering.sample_top_k, 1, 128256, k=50),
}


def _image(make: Callable[..., Workload], *shape: int, **more: Any) -> Case:
    tiny = tuple(min(extent, 8 + extent % 8) for extent in shape)
    return Case(make, {"shape": shape, **more}, {"shape": tiny, **more})


_IMAGES = {
    "depthwise_7x7": _image(images.depthwise, 64, 192, 28, 28, taps=7),
    "depthwise_7x7_nhwc": _image(images.depthwise, 64, 192, 28, 28, taps=7, layout="NHWC"),
    "depthwise_3x3_nhwc": _image(images.depthwise, 64, 144, 56, 56, taps=3, layout="NHWC"),
    "causal_conv": _image(images.causal_convolution, 8, 2048, 2048, taps=4),
    "max_pool": _image(images.max_pool, 32, 64, 112, 112),
    "transpose_odd": _image(images.permute, 8191, 4097, axes=(1, 0)),
    "chw_to_hwc": _image(images.permute, 128, 3, 224, 224, axes=(0, 2, 3, 1)),
    "hwc_to_chw": _image(images.permute, 128, 224, 224, 3, axes=(0, 3, 1, 2)),
    "pixel_shuffle": _image(images.permute, 1024, 2, 2, 64, 64, axes=(0, 3, 1, 4, 2)),
}

CASES = {**_MEMORY, **_GEMM, **_MOE, **_ATTENTION, **_ORDERING, **_IMAGES}
SUITES = {
    "memory": list(_MEMORY),
    "gemm": list(_GEMM),
    "layers": list(_LAYERS),
    "fused": list(_FUSED),
    "skinny": list(_SKINNY),
    "fp8": list(_FP8),
    "moe": list(_MOE),
    "attention": list(_ATTENTION),
    "ordering": list(_ORDERING),
    "images": list(_IMAGES),
}


def get(name: str, dtype: str = "float16", *, tiny: bool = False, **sizes: Any) -> Workload:
    """Build the workload `name`; `sizes` replace its full or tiny ones."""
    case = CASES[name]
    return case.make(dtype, **{**(case.tiny if tiny else case.full), **sizes})


def select(names: Iterable[str]) -> list[str]:
    """Expand names of workloads and suites to those of workloads, in order and once each."""
    chosen: list[str] = []
    for name in names:
        if name not in SUITES and name not in CASES:
            raise UsageError(
                f"{name!r} is no suite ({', '.join(SUITES)}), workload (see --list) or file"
            )
        chosen += SUITES.get(name, [name])
    return list(dict.fromkeys(chosen))
