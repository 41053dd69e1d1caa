"""`torch.compile` with our backend behaves as the model does."""

import importlib.metadata

import pytest
from pytorch_helpers import torch

from relax_fuse.bench.models import make_model
from relax_fuse.frontend import backend
from relax_fuse.runner import resolve_device

WHERE = "cuda" if resolve_device("auto") == "cuda" else "cpu"


@pytest.fixture(autouse=True)
def afresh():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad(), torch.device(WHERE):
        yield


@pytest.fixture
def builds(monkeypatch):
    """Holds each program that the backend has compiled."""
    programs, build = [], backend.runner.build

    def record(*args, **options):
        programs.append(build(*args, **options))
        return programs[-1]

    monkeypatch.setattr(backend.runner, "build", record)
    return programs


def compiled(function, **options):
    return torch.compile(function, backend=backend.compile_graph, fullgraph=True, **options)


def test_the_entry_point_names_the_backend(builds):
    try:
        importlib.metadata.distribution("relax-fuse")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("entry points need the package installed")
    x = torch.randn(5)
    torch.testing.assert_close(torch.compile(lambda x: x * 2, backend="relax_fuse")(x), x * 2)
    assert len(builds) == 1


def test_one_program_serves_every_length_and_sees_new_weights(builds):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 24, activation=torch.tanh).eval()
    fast = compiled(layer, dynamic=True)
    for length in (5, 11):
        x = torch.randn(length, 3, 16)
        torch.testing.assert_close(fast(x), layer(x), rtol=1e-4, atol=1e-5)
        layer.linear1.weight.mul_(2)
    assert len(builds) == 1


def test_strided_and_unaligned_inputs():
    x, y = torch.randn(6, 4).T, torch.randn(25)[1:].view(4, 6)
    result = compiled(lambda x, y: x * 2 + y)(x, y)
    torch.testing.assert_close(result, x * 2 + y, check_stride=True)


def test_contiguous_tensors_are_not_copied(builds, monkeypatch):
    seen = []
    call = backend._Compiled.__call__

    def watch(self, args):
        main = self._main
        self._main = lambda *given: seen.extend([*given, main(*given)]) or seen[-1]
        return call(self, args)

    monkeypatch.setattr(backend._Compiled, "__call__", watch)
    x = torch.randn(4, 8)
    y = compiled(torch.nn.functional.silu)(x)
    assert [tensor.data_ptr() for tensor in seen] == [x.data_ptr(), y.data_ptr()]


def test_copies_views_and_writes_keep_their_meaning():
    def function(x, state):
        state.add_(1)
        y = x + state
        constant = torch.arange(3, device=x.device)
        return x.clone(), x[1:].T, y[:, 1], y[2].expand(2, 4), constant, x.shape[0] * 2

    fast = compiled(function, dynamic=True)
    x, ours, theirs = torch.randn(5, 4), torch.zeros(4), torch.zeros(4)
    for _ in range(2):
        results = fast(x, ours)
        torch.testing.assert_close(results, function(x, theirs), check_stride=True)
        assert results[0].data_ptr() != x.data_ptr()
        assert results[1].data_ptr() == x[1:].data_ptr()
        results[4].zero_()
    torch.testing.assert_close(ours, theirs)


def test_an_integer_argument_may_change():
    fast, x = compiled(lambda x, n: x + n), torch.randn(4)
    for n in (2, 3, -4):
        torch.testing.assert_close(fast(x, n), x + n)


def test_a_float_argument_may_change_without_compiling_again(builds):
    def function(x, temperature):
        return (x / temperature * x.shape[0] ** -0.5 + 1 / temperature).softmax(-1)

    fast = compiled(function, dynamic=True)
    for rows, temperature in ((3, 0.7), (6, 0.9)):
        x = torch.randn(rows, 5)
        torch.testing.assert_close(fast(x, temperature), function(x, temperature))
    assert len(builds) == 1


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_model_whose_settings_are_dynamic_floats(name):
    pytest.importorskip("transformers")
    model, ids = make_model(name, "float32", tiny=True, layers=1), torch.randint(96, (2, 7))
    actual = torch.compile(model, backend=backend.compile_graph, dynamic=True)(ids)
    torch.testing.assert_close(actual, model(ids), rtol=1e-4, atol=2e-5)


class TestFastPath:
    @pytest.fixture(autouse=True)
    def afresh(self):
        """PyTorch would not take it inside `with torch.device(...)`."""
        torch.manual_seed(0)
        torch.compiler.reset()
        with torch.no_grad():
            yield

    @pytest.mark.parametrize(
        ("activation", "norm_first", "mask"),
        [("relu", False, None), ("gelu", True, "src_key_padding_mask"), ("relu", True, "src_mask")],
    )
    def test_of_an_encoder_layer(self, activation, norm_first, mask):
        settings = {"activation": activation, "norm_first": norm_first, "batch_first": True}
        layer = torch.nn.TransformerEncoderLayer(16, 2, 24, **settings).eval()
        for parameter in layer.parameters():
            parameter.normal_(std=0.3)
        lengths = torch.arange(1, 6) if mask == "src_mask" else torch.tensor([5, 3])
        masks = {mask: torch.arange(5) >= lengths[:, None]} if mask else {}
        x = torch.randn(2, 5, 16)
        expected = layer(x, **masks)
        actual = compiled(layer.to(WHERE))(x.to(WHERE), **{k: masks[k].to(WHERE) for k in masks})
        torch.testing.assert_close(actual.cpu(), expected, rtol=1e-4, atol=1e-5)


def test_training_is_refused():
    with torch.enable_grad(), pytest.raises(Exception, match=r"inference only.*torch.no_grad"):
        compiled(torch.nn.Linear(4, 4))(torch.randn(2, 4))


def test_options_reach_the_pipeline():
    with pytest.raises(Exception, match="out_of_range is 'ignore'"):
        compiled(lambda x: x + 1, options={"out_of_range": "ignore"})(torch.randn(2))


@pytest.mark.gpu
def test_kernels_run_on_the_current_stream():
    fast, x = compiled(lambda x: x * 2), torch.zeros(1 << 20)
    fast(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        assert fast(x.fill_(1)).sum().item() == 2 << 20


@pytest.mark.gpu
@pytest.mark.parametrize("masked", [False, True])
def test_half_precision_attention(masked):
    def attend(x, mask):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, mask, is_causal=not masked)

    x, mask = torch.randn(2, 4, 100, 64).half(), torch.rand(100, 100) > 0.3 if masked else None
    torch.testing.assert_close(compiled(attend)(x, mask), attend(x, mask), rtol=4e-3, atol=4e-3)
