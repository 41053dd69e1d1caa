"""Real models match PyTorch: a few tiny ones anywhere, and on a GPU every variant at real width."""

import itertools
import warnings

import numpy as np
import pytest
from support.pytorch_helpers import Function, assert_as_accurate_as_pytorch, to_numpy, torch
from support.routes import Routes, WithRoutes, assert_as_accurate_along_routes

from relax_fuse import explain
from relax_fuse.bench.models import MODELS, make_model
from relax_fuse.checker.reference import enclose
from relax_fuse.frontend.onnx import from_onnx
from relax_fuse.frontend.pytorch import from_torch
from relax_fuse.runner import build, run

transformers = pytest.importorskip("transformers")

# Each model once, and each dtype, kind of attention and kind of shape at least twice.
ANYWHERE = [
    ("gpt2", "bfloat16", "eager", "static"),
    ("bert", "float16", "sdpa", "dynamic"),
    ("llama", "bfloat16", "eager", "dynamic"),
    ("t5", "float16", "sdpa", "static"),
    ("mixtral", "float16", "sdpa", "static"),
]
EVERY = itertools.product(MODELS, ["float16", "bfloat16"], ["sdpa", "eager"], ["static", "dynamic"])
VARIANTS = [pytest.param(*v, marks=[] if v in ANYWHERE else pytest.mark.gpu) for v in EVERY]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def padded_batch(batch, length, vocabulary=96):
    """Token ids, and a mask that leaves more of each row out than of the one before."""
    lengths = length - 2 * torch.arange(batch)
    return torch.randint(vocabulary, (batch, length)), (torch.arange(length) < lengths[:, None]) * 1


def assert_matches(model, name, batches, device):
    """One program runs all of `batches`."""
    dynamic = dict.fromkeys(range(2), torch.export.Dim.DYNAMIC)
    shapes = [dynamic] * len(batches[0]) if len(batches) > 1 else None
    exported, judge = model, assert_as_accurate_as_pytorch
    if name == "mixtral":
        exported, judge = WithRoutes(model), assert_as_accurate_along_routes
    program = build(from_torch(exported, batches[0], shapes), device=device)
    for batch in batches:
        judge(program(*map(to_numpy, batch)), model, *batch)


@pytest.mark.parametrize(("name", "dtype", "attention", "shapes"), VARIANTS)
def test_a_tiny_model(name, dtype, attention, shapes, device):
    layers = 1 if device == "emulator" else 2
    model = make_model(name, dtype, tiny=True, layers=layers, attn_implementation=attention)
    batches = [padded_batch(2, 12), *([padded_batch(3, 19)] if shapes == "dynamic" else [])]
    assert_matches(model, name, batches, device)


def test_mixtral_is_routed_once_with_no_sort_and_keeps_its_setting():
    model = make_model("mixtral", "float16", tiny=True, layers=1)
    chosen = model.model.config._experts_implementation
    kinds = [kernel.kind for kernel in explain(from_torch(model, padded_batch(2, 12))).kernels]
    assert (kinds.count("routing"), kinds.count("tvm")) == (1, 0)
    assert model.model.config._experts_implementation == chosen != "batched_mm"


@pytest.mark.gpu
def test_mixtral_as_exported_with_its_own_sort(device):
    settings = {"tiny": True, "layers": 1, "experts_implementation": "grouped_mm"}
    model, batch = make_model("mixtral", "float16", **settings), padded_batch(2, 12)
    mod = from_torch(torch.export.export(WithRoutes(model), batch))
    actual = run(mod, list(map(to_numpy, batch)), device=device)
    assert_as_accurate_along_routes(actual, model, *batch)


def test_a_wrong_route_is_not_excused():
    model, batch = make_model("mixtral", "float16", tiny=True, layers=1), padded_batch(2, 12)
    output, choices = WithRoutes(model)(*batch)
    assert_as_accurate_along_routes([to_numpy(output), to_numpy(choices)], model, *batch)
    choices[5] = (choices[5] + 1) % 4
    with Routes([choices]):
        results = [to_numpy(model(*batch)), to_numpy(choices)]
    with pytest.raises(AssertionError, match="an expert was chosen"):
        assert_as_accurate_along_routes(results, model, *batch)


def by_way_of_onnx(model, folder):
    pytest.importorskip("onnx")
    axes = {key: {0: "batch", 1: "length"} for key in ("ids", "mask")}
    options = {"input_names": list(axes), "dynamic_axes": axes, "dynamo": False}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.simplefilter("ignore", torch.jit.TracerWarning)
        torch.onnx.export(model, padded_batch(2, 12), folder / "model.onnx", **options)
    return from_onnx(folder / "model.onnx")


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_decoder_by_way_of_onnx(name, device, tmp_path):
    model = make_model(name, "float32", tiny=True, layers=1)
    mod, batch = by_way_of_onnx(model, tmp_path), padded_batch(3, 7)
    assert "tvm" not in [kernel.kind for kernel in explain(mod).kernels]
    # It is the import that is under test, so the reference may stand in for the slow emulator.
    inputs = list(map(to_numpy, batch))
    actual = run(mod, inputs) if device == "cuda" else enclose(mod, inputs).value
    np.testing.assert_allclose(actual, to_numpy(model(*batch)), atol=2e-5)


@pytest.mark.gpu
def test_minilm_at_real_width_by_way_of_onnx(tmp_path):
    """With random weights, for a GPU host that cannot download the model."""
    config = transformers.BertConfig(hidden_size=384, intermediate_size=1536, num_hidden_layers=6)
    model = Function(lambda ids, mask: model.bert(ids, mask).last_hidden_state)
    model.bert = transformers.BertModel(config).requires_grad_(False)
    mod, batch = by_way_of_onnx(model.eval(), tmp_path), padded_batch(3, 77, vocabulary=30000)
    actual = run(mod, list(map(to_numpy, batch)))
    np.testing.assert_allclose(actual, to_numpy(model(*batch)), atol=2e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "attention", "shapes"),
    [("float16", "sdpa", "static"), ("bfloat16", "eager", "dynamic")],
)
@pytest.mark.parametrize("name", MODELS)
def test_a_model_at_real_width(name, dtype, attention, shapes):
    sizes = [(2, 512)] if shapes == "static" else [(2, 256), (3, 77)]
    with torch.device("cuda"):
        model = make_model(name, dtype, attn_implementation=attention)
        batches = [padded_batch(*size, vocabulary=30000) for size in sizes]
    assert_matches(model, name, batches, "cuda")


@pytest.mark.gpu
def test_llama_is_nan_under_stock_tvm():
    from tvm.relax.frontend.torch import from_exported_program

    model, (ids, _) = make_model("llama", "float32", tiny=True), padded_batch(1, 12)
    norm = torch.export.export(model.model.norm, (x := model.model.embed_tokens(ids),))
    mod = from_exported_program(norm, unwrap_unit_return_tuple=True)
    assert np.isnan(run(mod, [to_numpy(x)], pipeline="stock", device="cuda")).any()
    np.testing.assert_allclose(run(mod, [to_numpy(x)]), to_numpy(model.model.norm(x)), rtol=1e-5)


@pytest.mark.slow
def test_resnet_18(device):
    is_full = device == "cuda"
    model = make_model("resnet18", "float32", tiny=not is_full)
    model.train()(torch.randn(4, 3, 32, 32))  # Gives the batch norms statistics.
    pooled = torch.nn.Sequential(model, Function(lambda x: x.mean((2, 3)))).eval().half()
    x = torch.randn(2, 3, *[224 if is_full else 24] * 2).half()
    actual = run(from_torch(pooled, (x,)), [x.numpy()], device=device)
    assert_as_accurate_as_pytorch(actual, pooled, x)


@pytest.mark.slow
def test_more_layers_add_launches_but_no_kernels():
    def kernels(layers):
        model = make_model("llama", "float16", tiny=True, layers=layers)
        return [k.name for k in explain(from_torch(model, padded_batch(1, 16)[:1])).kernels]

    # The first two layers may fuse differently, as their residual is still cheap to recompute.
    few, many = kernels(3), kernels(5)
    assert len(many) > len(few) and len(set(many)) == len(set(few))


def downloaded(load):
    try:
        return load()
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")


@pytest.mark.slow
def test_pretrained_distilgpt2_predicts_what_pytorch_does(device):
    name = "distilbert/distilgpt2"
    tokenizer = downloaded(lambda: transformers.AutoTokenizer.from_pretrained(name))
    network = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float16)
    ids = tokenizer("One, two, three, four,", return_tensors="pt").input_ids

    class NextToken(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network

        def forward(self, ids):
            return self.network(ids, use_cache=False).logits

    logits = run(from_torch(NextToken(), (ids,)), [ids.numpy()], device=device)
    # A row's error is mostly one shift of all its logits, so a single row would be a lottery.
    assert_as_accurate_as_pytorch(logits, NextToken(), ids)
    assert tokenizer.decode(logits[0, -1].argmax()) == " five"


@pytest.mark.slow
def test_pretrained_minilm_from_onnx_matches_pytorch(device):
    pytest.importorskip("onnx")
    hub = pytest.importorskip("huggingface_hub")
    path = downloaded(lambda: hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    ids, mask = padded_batch(2, 5, vocabulary=30000)
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
    # Symbolic sizes bring larger tiles, which take the emulator a minute.
    shapes = dict.fromkeys(inputs, ids.shape) if device == "emulator" else None
    actual = run(from_onnx(path, shapes), list(map(to_numpy, inputs.values())), device=device)
    np.testing.assert_allclose(actual, to_numpy(model(ids, mask).last_hidden_state), atol=2e-5)
