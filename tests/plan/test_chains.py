"""Which chains of products become one pass over keys, and why the others do not."""

import numpy as np
import pytest
from support.attention import (
    CASES,
    attention,
    causal,
    documents,
    hidden,
    mix,
    normal,
    number,
    op,
    places,
    qkv,
    scores_of,
)
from support.graphs import bind, module
from tvm import relax

import relax_fuse
from relax_fuse import transform

H100 = "nvidia/nvidia-h100"


def kinds(build, *specs, target=H100):
    return [kernel.kind for kernel in relax_fuse.explain(module(build, *specs), target).kernels]


@pytest.mark.parametrize("name", CASES)
def test_each_spelling_is_one_kernel_and_says_what_it_skips(name):
    case = CASES[name]
    report = relax_fuse.explain(case.module, H100)
    assert tuple(kernel.kind for kernel in report.kernels) == case.kernels
    assert any(case.says in schedule for schedule in report.kernels[-1].schedules)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_no_buffer_grows_with_the_square_of_the_length(dtype):
    length = 1 << 17
    specs = [((1, 2, length, 64), dtype)] * 3
    mod = module(attention(documents), *specs, ((length,), "int32"))
    sizes = [buffer.size.constant for buffer in transform.plan_module(mod)["main"].buffers]
    assert sorted(sizes) == [length // 64, length // 64, 2 * length * 64]


def test_a_summary_that_skips_nothing_is_not_credited():
    def biased(scores, bias):
        return causal(bind(scores + bias))

    specs = [((1, 2, length, 64), "float16") for length in (2, 2000, 2000)]
    mod = module(attention(biased), *specs, ((2, 2000), "float32"))
    assert "skipped by positions" in str(relax_fuse.explain(mod, H100))


ONE, HUGE = relax.const(1.0), relax.const(1e9)


@pytest.mark.parametrize(
    "masked",
    [
        lambda s, seen, _: s + (ONE - seen) * op.negative(HUGE),
        lambda s, seen, _: s * seen - HUGE * (ONE - seen),
        lambda s, *_: s - op.astype(op.less(*places(s)), "float32") * HUGE,
        lambda s, seen, _: s + op.log(seen),
        lambda s, _, is_kept: s - (ONE - is_kept) * HUGE,
        lambda s, seen, _: s + hidden(relax.const(0.0), op.astype(seen, "bool"), -65536),
    ],
    ids=["added", "blended", "a cast", "a logarithm", "padding", "as for cuDNN"],
)
def test_a_mask_in_arithmetic_skips_tiles(masked):
    def change(scores, is_kept):
        return masked(scores, bind(op.tril(op.ones([1024, 1024], "float32"))), is_kept)

    mod = module(attention(change), *[((8, 16, 1024, 64), "float16")] * 3, ((1024,), "float32"))
    assert "skipped" in str(relax_fuse.explain(mod, H100))


def test_layers_share_the_summary_of_their_mask():
    def layers(q, k, v, ids):
        for _ in range(3):
            q = bind(attention(documents)(q, k, v, ids))
        return q

    assert kinds(layers, *qkv(400, 400), ((400,), "int64")) == ["row", *["attention"] * 3]


@pytest.mark.parametrize("length", [16, 200])
def test_projections_do_not_claim_the_scores(length):
    def layer(x, *weights):
        projected = (op.reshape(op.matmul(x, w), [1, length, 2, 32]) for w in weights)
        return attention()(*(op.permute_dims(y, [0, 2, 1, 3]) for y in projected))

    made = kinds(layer, normal(length, 64), *[normal(64, 64)] * 3)
    assert made == ["gemm"] * (len(made) - 1) + ["attention"]


def test_work_on_the_result_runs_in_the_epilogue_and_a_norm_after_it_does_not():
    def gated(q, k, v):
        return attention()(q, k, v) * op.sigmoid(q)

    def normed(q, k, v):
        return op.nn.softmax(attention()(q, k, v))

    assert kinds(gated, *qkv()) == ["attention"]
    assert kinds(normed, *qkv()) == ["attention", "row"]


def returning_weights(q, k, v):
    weights = bind(op.nn.softmax(scores_of(q, k)))
    return mix(weights, v), weights


def over_queries(q, k, v):
    return mix(op.nn.softmax(scores_of(q, k), axis=2), v)


def squared_weights(q, k, v):
    weights = bind(op.nn.softmax(scores_of(q, k)))
    return mix(op.square(weights), v)


def unbounded_weights(q, k, v):
    terms = bind(op.abs(scores_of(q, k)))
    return mix(terms / (op.sum(terms, -1, keepdims=True) + number(1, terms)), v)


def hidden_throughout(scores):
    i, j = places(scores)
    return hidden(scores, j > i + relax.const(400, "int64"))


@pytest.mark.parametrize(
    ("build", "inputs", "reason"),
    [
        (returning_weights, qkv(), "they are a result too"),
        (over_queries, qkv(), "along another axis"),
        (over_queries, qkv(300), "needs a whole row of scores"),
        (squared_weights, qkv(), "needs a whole row of scores"),
        (unbounded_weights, qkv(), "could overflow float16"),
        (attention(hidden_throughout), qkv(), "hides every key"),
        (attention(), qkv(width=264), "a fixed width from 2 to 256"),
    ],
)
def test_stored_scores_come_with_their_reason(build, inputs, reason):
    report = relax_fuse.explain(module(build, *inputs), H100)
    assert "attention" not in [kernel.kind for kernel in report.kernels]
    assert reason in " ".join(str(report).split())


def test_a_small_perceptron_stays_two_gemms():
    def perceptron(x, up, down):
        return op.matmul(op.nn.relu(op.matmul(x, up)), down)

    assert kinds(perceptron, normal(500, 64), normal(64, 256), normal(256, 64)) == ["gemm"] * 2
    wide = [(shape, "float32") for shape in ((8192, 256), (256, 2048), (2048, 256))]
    assert kinds(perceptron, *wide) == ["gemm"] * 2


def test_a_gpu_with_no_tensor_cores_stores_its_scores():
    made = kinds(attention(causal), *qkv(), target={"kind": "cuda", "arch": "sm_75"})
    assert made == ["gemm", "row", "gemm"]


def test_a_mask_of_positions_in_any_integer_type_is_seen_through():
    def narrow_places(scores):
        i, j = (op.arange(0, n, 1, "int32") for n in list(scores.ty.shape)[2:])
        is_hidden = op.greater(j, op.expand_dims(i, 1))
        return op.where(is_hidden, number(-np.inf, scores), scores)

    specs = [((1, 2, "n", 64), "float16")] * 3
    (kernel,) = relax_fuse.explain(module(attention(narrow_places), *specs), H100).kernels
    assert all("skipped" in schedule for schedule in kernel.schedules if "wgmma" in schedule)


def test_a_gate_that_is_broadcast_over_pixels_is_no_score():
    def excited(squeezed, expand, x, project):
        gate = op.reshape(op.sigmoid(op.matmul(squeezed, expand)), (8, 1, 144))
        return op.matmul(x * gate, project)

    shapes = (8, 16), (16, 144), (8, 900, 144), (144, 24)
    assert "attention" not in kinds(excited, *(normal(*shape) for shape in shapes))


def test_halves_that_are_widened_after_a_transpose_reach_the_tensor_cores():
    """PyTorch spells `baddbmm` so."""

    def widened(q, k, v):
        keys = op.astype(op.permute_dims(k, (0, 1, 3, 2)), "float32")
        weights = op.nn.softmax(op.matmul(op.astype(q, "float32"), keys))
        return op.matmul(op.astype(weights, "float16"), v)

    (kernel,) = relax_fuse.explain(module(widened, *[normal(2, 2, 200, 64)] * 3), H100).kernels
    assert kernel.schedules[0].startswith("wgmma")
