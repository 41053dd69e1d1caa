"""Fusion must pay, and each refusal says why in terms of the user's ops."""

import pytest
from support.graphs import bind, module
from support.layers import cut, linear, nn, op, rms_norm, rope, scalar, silu

import relax_fuse
from relax_fuse.testing import assert_fused


def f16(*shape):
    return shape, "float16"


def ids(count):
    return (count,), "int32"


def explain(build, *specs, **options):
    return relax_fuse.explain(module(build, *specs), **options)


@pytest.mark.parametrize(
    ("build", "specs", "ops", "reason"),
    [
        (lambda a, b: op.add(op.exp(a), b), [f16(64), f16(100, 64)], ("exp", "add"), "100 times"),
        (
            lambda x, i: op.take(nn.gelu(x), i, 0),
            [f16(8, 64), ids(400)],
            ("nn.gelu", "take"),
            "50 times",
        ),
        (
            lambda x, i: op.take(op.sum(x, 1), i, 0),
            [f16(8, 64), ids(400)],
            ("sum", "take"),
            "50 times",
        ),
        (
            lambda a, b, i: op.take(op.matmul(a, b), i, 0),
            [f16(8, 64), f16(64, 64), ids(400)],
            ("matmul", "take"),
            "50 times",
        ),
        (
            lambda a, b: op.matmul(op.tanh(a), b),
            [f16(64, 64), f16(64, 4096)],
            ("tanh", "matmul"),
            "loading threads",
        ),
    ],
)
def test_expensive_work_is_not_repeated(build, specs, ops, reason):
    report = explain(build, *specs)
    assert len(report.kernels) == 2
    (declined,) = report.declined
    assert declined.ops == ops
    assert reason in declined.reason


@pytest.mark.parametrize(("rest", "kernels"), [(48, 1), (240, 2)])
def test_a_fair_share_of_a_concatenation_is_computed_in_place(rest, kernels):
    report = explain(lambda a, b: op.concat([op.exp(a), b], 1), f16(100, 16), f16(100, rest))
    assert len(report.kernels) == kernels


def test_cheap_work_is():
    report = explain(lambda x, i: op.take(op.add(x, scalar(1, x)), i, 0), f16(8, 64), ids(400))
    assert (len(report.kernels), report.declined) == (1, [])


def test_a_chain_of_diamonds_is_one_kernel():
    def build(x):
        for _ in range(40):
            x = bind(op.multiply(op.tanh(x), op.abs(x)))
        return x

    assert len(explain(build, f16(64, 64)).kernels) == 1


def test_unfused_is_one_op_to_a_kernel():
    report = explain(lambda x: nn.softmax(nn.gelu(op.abs(x))), f16(8, 64), fuse=False)
    assert [kernel.ops for kernel in report.kernels] == [("abs",), ("nn.gelu",), ("nn.softmax",)]


def test_a_product_before_a_norm_keeps_its_epilogue():
    def build(x, w, bias, gain):
        return rms_norm(bind(op.add(linear(x, w, bias), x)), gain)

    gemm, row = explain(build, f16(512, 256), f16(256, 256), f16(256), f16(256)).kernels
    assert (gemm.kind, gemm.ops[-2:]) == ("gemm", ("add", "add"))
    assert (row.kind, row.ops[:2]) == ("row", ("astype", "power"))


def test_the_last_tokens_logits_cost_one_row():
    report = explain(
        lambda x, w: nn.softmax(cut(linear(x, w), 0, 511, 512)), f16(512, 256), f16(4096, 256)
    )
    assert [kernel.kind for kernel in report.kernels] == ["row", "row"]


def test_a_transformer_block():
    def build(x, cos, sin, gain, *weights):
        wq, wk, wo, gate, up, down = weights
        normed = bind(rms_norm(x, gain))
        q, k = (
            rope(op.permute_dims(op.reshape(linear(normed, w), (512, 4, 128)), [1, 0, 2]), cos, sin)
            for w in (wq, wk)
        )
        scores = nn.softmax(op.matmul(q, op.permute_dims(k := bind(k), [0, 2, 1])))
        mixed = op.reshape(op.permute_dims(op.matmul(scores, k), [1, 0, 2]), (512, 512))
        x = bind(op.add(x, linear(mixed, wo)))
        normed = bind(rms_norm(x, gain))
        return op.add(x, linear(op.multiply(silu(linear(normed, gate)), linear(normed, up)), down))

    report = explain(
        build, f16(512, 512), f16(512, 128), f16(512, 128), f16(512), *[f16(512, 512)] * 6
    )
    kinds = [kernel.kind for kernel in report.kernels]
    assert [kinds.count(kind) for kind in ("gemm", "attention", "row")] == [4, 1, 2]
    assert kinds.count("pointwise") <= 2
    gemms = [kernel.schedules[0] for kernel in report.kernels if kernel.kind == "gemm"]
    assert not any("copied" in schedule or "computed" in schedule for schedule in gemms)


def test_a_gathered_reduction_leaves_the_loads_of_its_indices_as_they_are(device):
    def build(x, w, scores, ids):
        picked = op.gather_elements(op.matmul(x, w), op.argmax(scores, -1), 2)
        return op.index_tensor(picked, [ids, ids])

    shapes = ("n", "m", 7), (7, 65), ("n", "m", 1, 65)
    mod = module(build, *((shape, "float32") for shape in shapes), ((4,), "int64"))
    assert_fused(mod, device=device)


def test_products_that_are_gathered_row_by_row_are_stored_as_halves(device):
    """As DeBERTa's relative positions are. Moved in front, such a gather leaves a batch as M."""

    def build(q, k, table, places):
        at = op.broadcast_to(places, (4, 128, 128))
        by_query, by_key = (op.gather_elements(op.matmul(x, table), at, 2) for x in (q, k))
        return by_query + op.permute_dims(by_key, (0, 2, 1))

    mod = module(build, f16(4, 128, 16), f16(4, 128, 16), f16(16, 128), ((128, 128), "int64"))
    *_, last = assert_fused(mod, kernels=["gemm", "gemm", "pointwise"], device=device).kernels
    assert "transposing 4 x 4" in last.schedules[0]


def test_a_few_picks_from_each_row_of_a_product_are_dot_products():
    def build(x, w, at):
        return op.gather_elements(op.matmul(x, w), at, 1)

    (kernel,) = explain(build, f16(256, 64), f16(64, 1024), ((256, 2), "int64")).kernels
    assert kernel.kind == "row"


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("activation", [lambda x: x, nn.silu], ids=["bare", "silu"])
def test_a_depthwise_filter_keeps_its_windows_and_its_epilogue_before_a_mean(
    device, stride, activation
):
    def build(x, w):
        y = bind(activation(nn.conv2d(x, w, strides=stride, padding=1, groups=8)))
        return y, op.mean(y, (2, 3))

    first, second = assert_fused(
        module(build, f16(2, 8, 14, 14), f16(8, 1, 3, 3)), device=device
    ).kernels
    assert "windows" in first.schedules[0] and list(second.ops) == ["mean"]


def test_a_pool_after_a_norm_keeps_its_windows(device):
    def build(x):
        centred = bind(x - op.mean(x, (1, 2, 3), keepdims=True))
        return nn.avg_pool2d(centred, 3, padding=1) - centred

    _, pool = assert_fused(module(build, f16(2, 8, 14, 14)), device=device).kernels
    assert "windows" in pool.schedules[0]


def test_a_product_that_must_be_stored_is_narrowed_first():
    def shifted(q, k):
        scores = op.astype(op.matmul(q, k, out_dtype="float32"), "float16")
        return cut(op.reshape(cut(op.reshape(scores, (96, 48)), 0, 1, 96), (48, 95)), 1, 0, 48)

    product, _ = explain(shifted, f16(48, 64), f16(64, 96)).kernels
    assert list(product.ops) == ["matmul", "astype"]
