"""Drawing a token, as Relax and PyTorch programs spell it."""

import numpy as np
import pytest
from support.graphs import bind, module
from support.layers import op, scalar
from tvm.relax.frontend import nn

import relax_fuse
from relax_fuse.runner import build
from relax_fuse.testing import assert_fused

ROWS = 6


def request(vocabulary):
    """Logits, and for each row a temperature, a top-p, a top-k and a uniform number."""
    rng = np.random.default_rng(0)
    logits = (3 * rng.standard_normal((ROWS, vocabulary))).astype("f4")
    temperature, level = rng.uniform(0.5, 1.5, (ROWS, 1)), rng.random((ROWS, 1))
    top_p = np.float32([[0.01], [0.5], [0.9], [0.9], [2], [2]])
    top_k = np.int32([[50], [50], [3], [vocabulary], [1], [vocabulary + 1]])
    return logits, temperature.astype("f4"), top_p, top_k, level.astype("f4")


def nucleus(logits, temperature, top_p, top_k):
    """The tokens from the likeliest down, and their probabilities once the others are dropped."""
    order = np.argsort(-logits, 1, kind="stable")
    chances = np.exp(np.take_along_axis(logits, order, 1).astype("f8") / temperature)
    chances /= chances.sum(1, keepdims=True)
    chances *= (chances.cumsum(1) - chances < top_p) & (np.arange(logits.shape[1]) < top_k)
    return order, chances / chances.sum(1, keepdims=True)


def drawn(chances, level):
    return (chances.cumsum(1) <= level).sum(1, keepdims=True)


def in_sorted_order(logits, temperature, top_p, top_k, level):
    order, chances = nucleus(logits, temperature, top_p, top_k)
    return np.take_along_axis(order, drawn(chances, level), 1)


def in_token_order(logits, temperature, top_p, top_k, level):
    order, chances = nucleus(logits, temperature, top_p, top_k)
    return drawn(np.take_along_axis(chances, order.argsort(1), 1), level)


class FromSorted(nn.Module):
    def main(self, logits, temperature, top_p, top_k, level):
        chances = nn.op.softmax(logits / temperature)
        ranked = nn.op.sort(chances, descending=True), nn.op.argsort(chances, descending=True)
        return nn.op.sample_top_p_top_k_from_sorted_prob(*ranked, top_p, top_k, level)


class Renormalised(nn.Module):
    def main(self, logits, temperature, top_p, top_k, level):
        chances = nn.op.softmax(logits / temperature)
        ranked = nn.op.sort(chances, descending=True)
        kept = nn.op.renormalize_top_p_top_k_prob(chances, ranked, top_p, top_k)
        return nn.op.multinomial_from_uniform(kept, level)


def exported(sampler, given):
    names = "logits", "temperature", "top_p", "top_k", "level"
    specs = (nn.spec.Tensor(x.shape, x.dtype.name) for x in given)
    return sampler().export_tvm({"main": dict(zip(names, specs, strict=True))})[0]


SAMPLERS = pytest.mark.parametrize(
    ("sampler", "right", "last"),
    [(FromSorted, in_sorted_order, "row"), (Renormalised, in_token_order, "draw")],
)


@SAMPLERS
def test_tvms_samplers_draw_what_numpy_does(device, sampler, right, last):
    given = request(2500)
    mod = exported(sampler, given)
    np.testing.assert_array_equal(relax_fuse.run(mod, given, device=device), right(*given))
    kinds = [kernel.kind for kernel in relax_fuse.explain(mod).kernels]
    assert kinds == ["row", "sort", "scan", "row", last]


@pytest.mark.slow
@SAMPLERS
def test_tvms_samplers_pass_the_check(device, sampler, right, last):
    assert_fused(exported(sampler, request(40)), kernels=5, device=device)


def test_plain_ops_draw_among_the_top_k(device):
    def graph(logits, temperature, top_p, level):
        scores, tokens = bind(op.topk(logits / temperature, 50))
        chances = bind(op.nn.softmax(scores))
        is_kept = op.cumsum(chances, 1, exclusive=True) < top_p
        sums = bind(op.cumsum(op.where(is_kept, chances, scalar(0, chances)), 1))
        passed = op.astype(sums <= level * op.max(sums, 1, keepdims=True), "int32")
        return op.gather_elements(tokens, op.sum(passed, 1, keepdims=True), 1)

    logits, temperature, top_p, _, level = request(9000)
    given, cut = (logits, temperature, top_p, level), np.sort(logits)[:, -50, None]
    right = in_sorted_order(np.where(logits < cut, -np.inf, logits), temperature, top_p, 50, level)
    mod = module(graph, *given)
    np.testing.assert_array_equal(relax_fuse.run(mod, given, device=device), right)
    kinds = [kernel.kind for kernel in relax_fuse.explain(mod).kernels]
    assert kinds == ["topk", "row", "scan", "scan", "row"]


def test_a_token_without_a_chance_is_never_drawn(device):
    specs = ((3, "n"), "float32"), (("draws", 1), "float32"), (("draws", 1), "int32")
    program = build(module(op.multinomial_from_uniform, *specs), device=device)
    levels = np.float32([0, 0.25, 0.49, 0.5, 0.99, 1, 0, 0.9, 0.5])[:, None]
    rows = np.int32([0] * 6 + [1, 1, 2])[:, None]
    for length in (9, 2048, 2049, 7000):
        chances, (a, b, c) = np.zeros((3, length), "f4"), (1, length // 2, length - 3)
        chances[0, [a, b, c]] = 0.25, 0.25, 0.5
        chances[1, [0, a, b]] = np.nan, -1, 0.5
        tokens = program(chances, levels, rows)[:, 0]
        assert tokens.tolist() == [a, b, b, c, c, c, b, b, length - 1]


@pytest.mark.slow
def test_hugging_faces_warpers_draw_what_they_do_eagerly(device):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    from relax_fuse.frontend.pytorch import from_torch

    class Sampler(torch.nn.Module):
        def forward(self, logits, noise):
            logits = transformers.TemperatureLogitsWarper(0.8)(None, logits)
            logits = transformers.TopKLogitsWarper(20)(None, logits)
            logits = transformers.TopPLogitsWarper(0.9)(None, logits)
            return (logits.softmax(-1) / noise).argmax(-1), logits.isfinite()

    given = request(700)[0], np.random.default_rng(1).exponential(size=(ROWS, 700)).astype("f4")
    tensors = tuple(map(torch.from_numpy, given))
    mod = from_torch(Sampler(), tensors)
    for result, right in zip(
        relax_fuse.run(mod, given, device=device), Sampler()(*tensors), strict=True
    ):
        np.testing.assert_array_equal(result, right)
    kinds = [kernel.kind for kernel in relax_fuse.explain(mod).kernels]
    assert "tvm" not in kinds and len(kinds) <= 8
