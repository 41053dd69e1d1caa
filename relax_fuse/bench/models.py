"""Hugging Face models with random weights: two layers at real width, or tiny for tests."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from relax_fuse.frontend.extras import require


@dataclass(frozen=True)
class Model:
    """`full` and `tiny` are arguments of the configuration."""

    full: dict[str, Any]
    tiny: dict[str, Any]
    batch: int
    tokens: int


_TINY = {"hidden_size": 64, "num_attention_heads": 4, "vocab_size": 96, "initializer_range": 0.1}
_TINY_DECODER = {**_TINY, "intermediate_size": 160, "num_key_value_heads": 2}
_DECODER_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}

MODELS = {
    "bert": Model({}, {**_TINY, "intermediate_size": 160}, 32, 512),
    "llama": Model({**_DECODER_8B, "vocab_size": 128256}, _TINY_DECODER, 1, 2048),
    "gpt2": Model({}, {**_TINY, "bos_token_id": 0, "eos_token_id": 0}, 8, 1024),
    "t5": Model(
        {"d_model": 768, "d_ff": 3072, "num_heads": 12},
        {"d_model": 64, "d_ff": 160, "d_kv": 16, "num_heads": 4, "vocab_size": 96},
        16,
        512,
    ),
    # At the default range the routers amplify bfloat16's roundings to 5% of a row, in PyTorch too.
    "mixtral": Model(
        {**_DECODER_8B, "initializer_range": 0.01},
        {**_TINY_DECODER, "num_local_experts": 4},
        1,
        2048,
    ),
}


_IMAGE_BATCH, _IMAGE_SIZE = 32, 224
_RESNET = {"model_type": "resnet", "layer_type": "basic"}
#: The arguments of each configuration. Those with stages have two layers in each.
_IMAGE_MODELS: dict[str, dict[str, Any]] = {
    "resnet18": {**_RESNET, "hidden_sizes": [64, 128, 256, 512], "depths": [2] * 4},
    "vit": {"model_type": "vit", "num_hidden_layers": 2},
    "convnext": {"model_type": "convnext", "depths": [2] * 4, "layer_scale_init_value": 1.0},
    "swin": {"model_type": "swin", "depths": [2] * 4},
}
_TINY_RESNET = {**_RESNET, "embedding_size": 4, "hidden_sizes": [4, 8], "depths": [2] * 2}

#: What `bench` runs, and at which sizes. Neither peer can run Mixtral here: stock TVM would copy
#: an expert's weights for each token, and PyTorch waits for the GPU to learn the experts' loads.
BENCHMARKS = {
    **{
        name: f"layers=2 batch={model.batch} tokens={model.tokens}"
        for name, model in MODELS.items()
        if name != "mixtral"
    },
    **dict.fromkeys(_IMAGE_MODELS, f"batch={_IMAGE_BATCH} size={_IMAGE_SIZE}"),
}


def make_model(
    name: str, dtype: str, *, tiny: bool = False, layers: int = 2, **settings: Any
) -> Any:
    """A `torch.nn.Module`, on the default device, that returns the last hidden state."""
    torch, transformers = (require(package, name) for package in ("torch", "transformers"))
    if name in _IMAGE_MODELS:
        is_tiny = tiny and name == "resnet18"
        config = transformers.AutoConfig.for_model(
            **_TINY_RESNET if is_tiny else _IMAGE_MODELS[name]
        )
    else:
        sizes = MODELS[name].tiny if tiny else MODELS[name].full
        config = transformers.AutoConfig.for_model(name, **sizes, use_cache=False)
        config.num_hidden_layers = config.num_decoder_layers = layers

    class HiddenState(torch.nn.Module):  # type: ignore[name-defined]
        def __init__(self) -> None:
            super().__init__()
            self.model = transformers.AutoModel.from_config(
                config, dtype=getattr(torch, dtype), **settings
            )

        def forward(self, x: Any, mask: Any = None) -> Any:
            more = {} if mask is None else {"attention_mask": mask}
            more |= {"decoder_input_ids": x} if config.is_encoder_decoder else {}
            return self.model(x, **more).last_hidden_state

    return HiddenState().eval().requires_grad_(False)


def make_input(name: str, model: Any) -> Any:
    """Random token ids or images, at the benchmark's sizes."""
    torch = require("torch", name)
    if name in _IMAGE_MODELS:
        return torch.randn(_IMAGE_BATCH, 3, _IMAGE_SIZE, _IMAGE_SIZE, dtype=model.model.dtype)
    return torch.randint(model.model.config.vocab_size, (MODELS[name].batch, MODELS[name].tokens))
