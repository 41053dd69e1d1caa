"""Forty architectures of `transformers`, `diffusers` and `timm`, tiny and with random weights.

Each gives a model and the keywords of two calls. The second has another batch, and another length
or resolution where the model takes one.
"""

import functools

import pytest

from .pytorch_helpers import torch

VOCABULARY = 96
_LAYERS = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
#: For a model whose layers are of two kinds.
_TWO_LAYERS = {"num_hidden_layers": 2}
_ENCODER = {**_LAYERS, "intermediate_size": 48}
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_TEXT = {**_ENCODER, **_TOKENS, "max_position_embeddings": 64}
_DECODER = {**_TEXT, "num_key_value_heads": 1, "head_dim": 16}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_STATE_SPACE = {**_TOKENS, "hidden_size": 32, "num_hidden_layers": 1, "state_size": 8}
_TWO_STACKS = {**_TOKENS, "d_model": 32} | {
    f"{stack}_{name}": value
    for stack in ("encoder", "decoder")
    for name, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 48}.items()
}
_PATCHES = {"image_size": 16, "patch_size": 4}


def _text(batch, length):
    """Each row has more padding than the one before."""
    is_token = torch.arange(length) < length - 2 * torch.arange(batch)[:, None]
    ids = torch.randint(3, VOCABULARY, (batch, length))
    return {"input_ids": ids, "attention_mask": is_token.long()}


def _texts():
    return [_text(2, 12), _text(3, 19)]


def _with_targets(calls):
    targets = (_text(2, 5), _text(3, 7))
    pairs = zip(calls, targets, strict=True)
    return [{**call, "decoder_input_ids": target["input_ids"]} for call, target in pairs]


def _noise(name, first, second):
    return [{name: torch.randn(2, *first)}, {name: torch.randn(3, *second)}]


def _images(first, second):
    return _noise("pixel_values", (3, first, first), (3, second, second))


def _transformers(head, name, settings, calls=_texts):
    def make():
        transformers = pytest.importorskip("transformers")
        config = transformers.AutoConfig.for_model(name, **settings)
        return getattr(transformers, f"AutoModel{head}").from_config(config), calls()

    return {name: make}


_causal = functools.partial(_transformers, "ForCausalLM")

TRANSFORMERS = {
    **_causal("llama", _DECODER),
    **_causal("gpt2", {**_LAYERS, **_TOKENS, "max_position_embeddings": 64}),
    **_causal("gemma2", {**_DECODER, **_TWO_LAYERS, "sliding_window": 8}),
    **_causal("qwen3", _DECODER),
    **_causal("phi3", {**_TEXT, "original_max_position_embeddings": 64}),
    **_causal("gpt_neox", _TEXT),
    **_causal("falcon", {**_LAYERS, **_TOKENS}),
    **_causal("bloom", {**_LAYERS, **_TOKENS}),
    **_causal("mixtral", {**_DECODER, **_EXPERTS}),
    **_causal("gpt_oss", {**_DECODER, **_TWO_LAYERS, **_EXPERTS, "sliding_window": 8}),
    **_causal(
        "deepseek_v3",
        {**_TEXT, **_TWO_LAYERS, "num_key_value_heads": 2, "first_k_dense_replace": 1}
        | {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1}
        | {"moe_intermediate_size": 16, "kv_lora_rank": 16, "q_lora_rank": 16}
        | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16},
    ),
    **_causal("mamba", _STATE_SPACE),
    **_causal(
        "mamba2", {**_STATE_SPACE, "num_heads": 4, "head_dim": 16, "n_groups": 1, "chunk_size": 8}
    ),
    **_transformers("ForMaskedLM", "bert", _TEXT),
    **_transformers(
        "",
        "deberta-v2",
        {**_TEXT, "relative_attention": True, "position_buckets": 8}
        | {"pos_att_type": ["p2c", "c2p"]},
    ),
    **_transformers(
        "",
        "modernbert",
        {**_TEXT, **_TWO_LAYERS, "local_attention": 8} | {"cls_token_id": 1, "sep_token_id": 2},
    ),
    **_transformers(
        "ForSeq2SeqLM",
        "t5",
        {**_TOKENS, "d_model": 32, "d_kv": 16, "d_ff": 48, "num_heads": 2, "num_layers": 1},
        lambda: _with_targets(_texts()),
    ),
    **_transformers("ForSeq2SeqLM", "bart", _TWO_STACKS, lambda: _with_targets(_texts())),
    **_transformers(
        "ForImageClassification",
        "vit",
        {**_ENCODER, **_PATCHES},
        lambda: [{**call, "interpolate_pos_encoding": True} for call in _images(16, 24)],
    ),
    **_transformers(
        "",
        "swin",
        {"image_size": 32, "patch_size": 2, "embed_dim": 16, "window_size": 4}
        | {"depths": [2, 1], "num_heads": [1, 2]},
        lambda: _images(32, 40),
    ),
    **_transformers(
        "ForSemanticSegmentation",
        "segformer",
        {"num_encoder_blocks": 2, "depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [16, 32]}
        | {"patch_sizes": [7, 3], "strides": [4, 2], "num_attention_heads": [1, 2]}
        | {"mlp_ratios": [2, 2], "decoder_hidden_size": 16},
        lambda: _images(32, 48),
    ),
    **_transformers(
        "",
        "clip",
        {"text_config": _TEXT, "vision_config": {**_ENCODER, **_PATCHES}, "projection_dim": 16},
        lambda: [text | image for text, image in zip(_texts(), _images(16, 16), strict=True)],
    ),
    **_transformers(
        "ForSpeechSeq2Seq",
        "whisper",
        {**_TWO_STACKS, "num_mel_bins": 8, "max_source_positions": 20, "decoder_start_token_id": 1},
        lambda: _with_targets(_noise("input_features", (8, 40), (8, 40))),
    ),
    **_transformers(
        "ForCTC",
        "wav2vec2",
        {**_ENCODER, **_TOKENS, "conv_dim": [16, 16], "conv_stride": [5, 2], "conv_kernel": [10, 3]}
        | {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2},
        lambda: _noise("input_values", (200,), (330,)),
    ),
}


def _diffusers(name, settings, call):
    """`call` takes the batch, the side of the image, and the length of the prompt."""

    def make():
        model = getattr(pytest.importorskip("diffusers"), name)(**settings)
        return model, [call(2, 8, 5), call(3, 12, 7)]

    return {name: make}


def _steps(batch):
    return torch.randint(100, (batch,))


def _flux_call(batch, side, length):
    places = torch.cartesian_prod(torch.arange(1), *[torch.arange(side // 2)] * 2).float()
    return {
        "hidden_states": torch.randn(batch, len(places), 4),
        "encoder_hidden_states": torch.randn(batch, length, 16),
        "pooled_projections": torch.randn(batch, 16),
        "timestep": _steps(batch) / 1000,
        "img_ids": places,
        "txt_ids": torch.zeros(length, 3),
    }


_LEVELS = {"block_out_channels": (16, 32), "layers_per_block": 1, "norm_num_groups": 4}
_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "in_channels": 4}
_PROMPTED = {**_HEADS, "joint_attention_dim": 16, "pooled_projection_dim": 16}

DIFFUSERS = {
    **_diffusers(
        "UNet2DModel",
        {**_LEVELS, "down_block_types": ("DownBlock2D", "AttnDownBlock2D")}
        | {"up_block_types": ("AttnUpBlock2D", "UpBlock2D")},
        lambda batch, side, _: {
            "sample": torch.randn(batch, 3, side, side),
            "timestep": _steps(batch),
        },
    ),
    **_diffusers(
        "UNet2DConditionModel",
        {**_LEVELS, "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D")}
        | {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D")}
        | {"cross_attention_dim": 16, "attention_head_dim": 2},
        lambda batch, side, length: {
            "sample": torch.randn(batch, 4, side, side),
            "timestep": _steps(batch),
            "encoder_hidden_states": torch.randn(batch, length, 16),
        },
    ),
    **_diffusers(
        "AutoencoderKL",
        {**_LEVELS, "down_block_types": ("DownEncoderBlock2D",) * 2}
        | {"up_block_types": ("UpDecoderBlock2D",) * 2},
        lambda batch, side, _: {"sample": torch.randn(batch, 3, side, side)},
    ),
    **_diffusers(
        "DiTTransformer2DModel",
        {**_HEADS, "num_layers": 1, "sample_size": 8, "num_embeds_ada_norm": 100},
        lambda batch, side, _: {
            "hidden_states": torch.randn(batch, 4, side, side),
            "timestep": _steps(batch),
            "class_labels": _steps(batch),
        },
    ),
    **_diffusers(
        "SD3Transformer2DModel",
        {**_PROMPTED, "num_layers": 2, "sample_size": 8, "caption_projection_dim": 32}
        | {"out_channels": 4, "pos_embed_max_size": 8},
        lambda batch, side, length: {
            "hidden_states": torch.randn(batch, 4, side, side),
            "encoder_hidden_states": torch.randn(batch, length, 16),
            "pooled_projections": torch.randn(batch, 16),
            "timestep": _steps(batch),
        },
    ),
    **_diffusers(
        "FluxTransformer2DModel",
        {**_PROMPTED, "num_layers": 1, "num_single_layers": 1, "axes_dims_rope": (4, 6, 6)},
        _flux_call,
    ),
}


def _timm(name, sides=(32, 48), **settings):
    def make():
        model = pytest.importorskip("timm").create_model(name, num_classes=10, **settings)
        return model, _noise("x", *((3, side, side) for side in sides))

    return {name: make}


def _timm_by_class(name, build, sides):
    """For a family whose named models take no smaller depths."""

    def make():
        model = build(pytest.importorskip("timm").models)
        return model, _noise("x", *((3, side, side) for side in sides))

    return {name: make}


def _maxvit(models):
    stages = {"embed_dim": (32, 32), "depths": (1, 1), "block_type": ("M", "M"), "stem_width": 16}
    attention = models.maxxvit.MaxxVitTransformerCfg(window_size=(2, 2), grid_size=(2, 2))
    config = models.maxxvit.MaxxVitCfg(**stages, transformer_cfg=attention)
    return models.MaxxVit(config, img_size=32, num_classes=10)


def _mobilevit(models):
    block = models.mobilevit._mobilevit_block(
        d=1, c=24, s=2, transformer_dim=32, transformer_depth=1, patch_size=2, br=2.0
    )
    stages = (models.mobilevit._inverted_residual_block(d=1, c=16, s=1, br=2.0), block)
    config = models.ByoModelCfg(
        stages, stem_chs=16, stem_type="3x3", stem_pool="", downsample="", act_layer="silu"
    )
    return models.ByobNet(config, num_classes=10)


def _mobilenet(models):
    stages = [["ds_r1_k3_s2_e1_c16_se0.25_nre"], ["ir_r2_k5_s2_e4_c24_se0.25"], ["cn_r1_k1_s1_c48"]]
    return models.MobileNetV3(
        models._efficientnet_builder.decode_arch_def(stages),
        num_classes=10,
        num_features=32,
        act_layer=torch.nn.Hardswish,
        se_layer=functools.partial(
            models._efficientnet_blocks.SqueezeExcite, gate_layer="hard_sigmoid"
        ),
    )


TIMM = {
    **_timm("test_resnet", (64, 96)),
    **_timm("test_efficientnet", (64, 96)),
    **_timm("test_convnext", (64, 96)),
    **_timm("test_nfnet", (64, 96)),
    **_timm("densenet121", growth_rate=8, block_config=(2, 2)),
    **_timm_by_class("mobilenetv3", _mobilenet, (32, 48)),
    **_timm_by_class("maxvit", _maxvit, (32, 48)),
    **_timm_by_class("mobilevit", _mobilevit, (32, 48)),
    **_timm_by_class(
        "mlp_mixer",
        lambda models: models.MlpMixer(10, 32, patch_size=8, num_blocks=1, embed_dim=32),
        (32, 32),
    ),
    **_timm(
        "eva02_tiny_patch14_224",
        (28, 42),
        img_size=28,
        embed_dim=48,
        depth=1,
        dynamic_img_size=True,
    ),
}

ARCHITECTURES = TRANSFORMERS | DIFFUSERS | TIMM


def make(name, device):
    """No weight is left at the zero or one it starts from, behind which a fault could hide."""
    torch.manual_seed(0)
    model, calls = ARCHITECTURES[name]()
    model.eval().requires_grad_(False)
    for weight in model.parameters():
        fan_in = weight[0].numel() if weight.ndim > 1 else 25
        weight += torch.randn_like(weight) * 0.5 * fan_in**-0.5
    for label, buffer in model.named_buffers():
        if label.endswith(("running_mean", "running_var")):
            buffer += torch.rand_like(buffer) * 0.2
    moved = torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.to(device), calls)
    return model.to(device), moved
