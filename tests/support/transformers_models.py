"""Tiny Hugging Face models whose masks differ in kind, with random weights."""

import pytest

from .pytorch_helpers import torch

transformers = pytest.importorskip("transformers")

LAYERS = 2
_ENCODER = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": LAYERS}
_ENCODER |= {"intermediate_size": 64}
_TEXT = {**_ENCODER, "vocab_size": 96, "max_position_embeddings": 2048, "pad_token_id": 0}
_DECODER = {**_TEXT, "num_key_value_heads": 1, "head_dim": 32, "use_cache": False}
_WINDOWED = {**_DECODER, "sliding_window": 100}
_SETTINGS = {
    "bert": _TEXT,
    "gpt2": {**_TEXT, "use_cache": False},
    "llama": _DECODER,
    "qwen3": _DECODER,
    "mistral": _WINDOWED,
    "gemma2": _WINDOWED,
    "t5": {"d_model": 64, "d_kv": 32, "d_ff": 64, "num_heads": 2, "num_layers": LAYERS},
    "vit": {**_ENCODER, "image_size": 36, "patch_size": 2},
    "whisper": {"d_model": 64, "encoder_layers": LAYERS, "encoder_attention_heads": 2}
    | {"decoder_layers": 0, "num_mel_bins": 8, "encoder_ffn_dim": 64, "max_source_positions": 300},
}
_IMAGES = {"vit": (3, 36, 36), "whisper": (8, 600)}


class Hidden(torch.nn.Module):
    """The last hidden state of a model, or of its encoder."""

    def __init__(self, name, attention, dtype=torch.float16):
        super().__init__()
        config = transformers.AutoConfig.for_model(name, **_SETTINGS[name])
        model = transformers.AutoModel.from_config(config, attn_implementation=attention)
        self.name, self.model = name, model.encoder if name in ("t5", "whisper") else model
        self.to(dtype).eval().requires_grad_(False)

    def forward(self, x, mask=None):
        return self.model(x, **({} if mask is None else {"attention_mask": mask}))[0]

    def inputs(self, length, *, padded):
        if self.name in _IMAGES:
            return (torch.randn(2, *_IMAGES[self.name], dtype=self.model.dtype),)
        is_token = torch.arange(length) < torch.tensor([[length], [length // 3]])
        return (torch.randint(96, (2, length)), is_token.long())[: 1 + padded]
