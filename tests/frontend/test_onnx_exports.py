"""Decoders with past keys and values, as exporters write them, against ONNX's reference.

Optimum needs an older `transformers` than the other tests, and so an environment of its own.
"""

import numpy as np
import pytest
from support.onnx_models import ReferenceEvaluator, onnx

from relax_fuse import explain
from relax_fuse.frontend.onnx import from_onnx
from relax_fuse.runner import build

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

BATCH, HEADS, HEAD_SIZE, VOCABULARY = 2, 4, 8, 64


def tiny(architecture):
    torch.manual_seed(0)
    sizes = {"hidden_size": HEADS * HEAD_SIZE, "num_attention_heads": HEADS, "num_hidden_layers": 1}
    if architecture != "gpt2":
        sizes |= {"intermediate_size": 48, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(architecture, vocab_size=VOCABULARY, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def empty_past(model):
    heads = getattr(model.config, "num_key_value_heads", HEADS)
    return [np.zeros((BATCH, heads, 0, HEAD_SIZE), "float32")] * 2


def assert_decodes(path, past, device):
    """A prompt with no past, and then two steps, each from our own keys and values."""
    model, rng = onnx.load(path), np.random.default_rng(0)
    mod, names = from_onnx(model), [value.name for value in model.graph.input]
    kinds = [kernel.kind for kernel in explain(mod).kernels]
    assert "attention" in kinds and "tvm" not in kinds
    program = build(mod, device=device)
    for length in (5, 1, 2):
        seen = past[0].shape[2]
        given = {
            "input_ids": rng.integers(VOCABULARY, size=(BATCH, length)),
            "attention_mask": np.ones((BATCH, seen + length), "int64"),
            "position_ids": np.tile(np.arange(seen, seen + length), (BATCH, 1)),
        }
        given["attention_mask"][0, 2] = 0
        given |= zip((name for name in names if name not in given), past, strict=True)
        results = program(*(given[name] for name in names))
        expected = ReferenceEvaluator(model).run(None, {name: given[name] for name in names})
        for actual, exact in zip(results, expected, strict=True):
            np.testing.assert_allclose(actual, exact, atol=2e-5, strict=True)
        past = results[1:]


class WithPast(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, keys, values):
        cache = transformers.DynamicCache()
        cache.update(keys, values, 0)
        logits = self.model(input_ids, attention_mask=attention_mask, past_key_values=cache).logits
        return logits, cache.layers[0].keys, cache.layers[0].values


@pytest.mark.parametrize(("architecture", "opset"), [("llama", 18), ("gpt2", 23)])
def test_an_export_that_is_not_optimised(architecture, opset, device, tmp_path):
    pytest.importorskip("onnxscript")
    model, path = tiny(architecture), tmp_path / "model.onnx"
    past = empty_past(model)
    keys = torch.randn(BATCH, past[0].shape[1], 5, HEAD_SIZE)
    example = torch.ones(BATCH, 3).long(), torch.ones(BATCH, 8).long(), keys, keys + 1
    axes = [{0: "batch", 1: "length"}, {0: "batch", 1: "total"}, *[{0: "batch", 2: "past"}] * 2]
    options = {"optimize": False, "opset_version": opset, "dynamic_shapes": axes}
    torch.onnx.export(WithPast(model).eval(), example, path, **options)
    assert_decodes(path, past, device)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_an_export_of_optimum(architecture, device, tmp_path):
    exporter, model = pytest.importorskip("optimum.exporters.onnx"), tiny(architecture)
    task = "text-generation-with-past"
    exporter.onnx_export_from_model(model, tmp_path, task=task, do_validation=False)
    assert_decodes(tmp_path / "model.onnx", empty_past(model), device)
