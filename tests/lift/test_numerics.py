"""Rounding is the graph's, whatever TVM's fast math or simplifier would make of it."""

import math

import numpy as np
import pytest
from support.graphs import bind, module, uniform
from support.layers import nn, op, scalar
from tvm import relax
from tvm.target import Target

import relax_fuse
from relax_fuse.checker.reference import enclose
from relax_fuse.errors import UsageError
from relax_fuse.testing import assert_fused

SPECIAL = np.array([0.0, -0.0, 1e-40, -1.5, 3e38, np.inf, -np.inf, np.nan], "float32")


def run(build, *inputs, device, **options):
    return relax_fuse.run(module(build, *inputs), list(inputs), device=device, **options)


def assert_same_bits(actual, expected):
    is_nan = np.isnan(expected.astype("f8"))
    np.testing.assert_array_equal(np.isnan(actual.astype("f8")), is_nan)
    bits = f"uint{8 * expected.itemsize}"
    np.testing.assert_array_equal(actual.view(bits)[~is_nan], expected.view(bits)[~is_nan])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_a_product_is_rounded_before_it_is_added(device, dtype):
    a, b, c = (uniform(512, dtype=dtype, seed=seed) for seed in range(3))
    assert_same_bits(
        run(lambda a, b, c: op.add(op.multiply(a, b), c), a, b, c, device=device), a * b + c
    )


def test_no_float_algebra_is_applied(device):
    def build(x, y):
        zero = scalar(0, x)
        return (
            op.multiply(x, zero),
            op.add(x, zero),
            op.subtract(x, x),
            op.subtract(op.add(x, y), y),
            op.greater(x, zero),
        )

    x, y = SPECIAL, np.full(8, 1e8, "float32")
    *floats, is_positive = run(build, x, y, device=device)
    with np.errstate(all="ignore"):
        for actual, expected in zip(floats, (x * 0, x + 0, x - x, x + y - y), strict=True):
            assert_same_bits(actual, expected)
    np.testing.assert_array_equal(is_positive, x > 0)


def test_power_sine_and_cosine_are_the_full_routines(device):
    x = np.array([-3, -0.5, 2, 1e4, -12345.678, 3e7], "float32")
    results = run(lambda x: (op.power(x, scalar(5, x)), op.sin(x), op.cos(x)), x, device=device)
    wide = x.astype("f8")
    np.testing.assert_allclose(results, (wide**5, np.sin(wide), np.cos(wide)), rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_quick_functions_are_good_to_the_last_place_of_every_half(device, dtype):
    x = np.arange(2**16, dtype="uint16").view(dtype)
    functions = op.exp, op.sigmoid, op.tanh, op.erf, lambda x: op.divide(scalar(3, x), x)
    results = run(lambda x: tuple(f(x) for f in functions), x, device=device)
    with np.errstate(all="ignore"):
        wide = x.astype("f8")
        exact = (
            np.exp(wide),
            1 / (1 + np.exp(-wide)),
            np.tanh(wide),
            np.vectorize(math.erf)(wide),
            3 / wide,
        )
        for actual, expected in zip(results, exact, strict=True):
            np.testing.assert_array_equal(np.isnan(actual.astype("f8")), np.isnan(expected))
            steps = actual.view("uint16").astype(int) - expected.astype(dtype).view("uint16")
            assert np.abs(steps[~np.isnan(expected)]).max() <= 1


@pytest.mark.parametrize("arch", ["sm_90a", "sm_75"])
@pytest.mark.parametrize(
    ("dtype", "largest"), [("float8_e4m3fn", 448), ("float8_e5m2", 57344), ("bfloat16", np.inf)]
)
def test_casts_round_to_even_and_fp8_saturates(device, arch, dtype, largest):
    halves = np.arange(2**16, dtype="uint16").view("float16").astype("float32")
    x = halves[~np.isinf(halves)]

    def build(x):
        return (narrow := op.astype(x, dtype)), op.astype(narrow, "float32")

    narrow, wide = run(build, x, device=device, target=Target({"kind": "cuda", "arch": arch}))
    with np.errstate(invalid="ignore"):
        expected = np.clip(x, -largest, largest).astype(dtype)
    assert_same_bits(narrow, expected)
    assert_same_bits(wide, expected.astype("float32"))


def test_half_precision_reductions_neither_overflow_nor_start_from_a_finite_number(device):
    x = np.stack([np.full(70000, 100), np.full(70000, -np.inf)]).astype("float16")
    mean, most = run(lambda x: (op.mean(x, 1), op.max(x, 1)), x, device=device)
    np.testing.assert_array_equal([mean, most], [[100, -np.inf]] * 2)


def test_norms_in_float64(device):
    def norms(x, gain, shift):
        return (
            nn.layer_norm(x, gain, shift, 1),
            nn.group_norm(x, gain, shift, 2, 1, [2]),
            nn.instance_norm(x, gain, shift, 1, [2]),
        )

    x, gain, shift = map(np.random.default_rng(0).standard_normal, [(3, 6, 5), 6, 6])
    results = relax_fuse.run(module(norms, x, gain, shift), [x, gain, shift], device=device)
    views = [(x, 1), (x.reshape(3, 2, -1), 2), (x, 2)]
    for actual, (rows, axis) in zip(results, views, strict=True):
        centred = rows - rows.mean(axis, keepdims=True)
        normed = (centred / np.sqrt(rows.var(axis, keepdims=True) + 1e-5)).reshape(x.shape)
        np.testing.assert_allclose(actual, normed * gain[:, None] + shift[:, None], 0, 1e-12)


def test_a_large_mean_does_not_cancel_the_variance(device):
    def norms(x, gain, shift):
        return (
            nn.layer_norm(x, gain, shift, [1], center=False, scale=False),
            nn.group_norm(x, gain, shift, 1, 1, [2], center=False, scale=False),
            nn.instance_norm(x, gain, shift, 1, [2], center=False, scale=False),
            nn.batch_norm(x, gain, shift, shift, gain, 1, center=False, scale=False),
        )

    x, gain = uniform(2, 8, 16) + 4096, uniform(8)
    *results, (batch, _, _) = run(norms, x, gain, gain, device=device)
    for actual, axes in zip([*results, batch], [1, (1, 2), 2, (0, 2)], strict=True):
        over = {"axis": axes, "dtype": "f8", "keepdims": True}
        expected = (x - x.mean(**over)) / np.sqrt(x.var(**over) + 1e-5)
        np.testing.assert_allclose(actual, expected, atol=0.01)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_floored_division_of_floats_is_numpys(device, dtype):
    with np.errstate(all="ignore"):
        numbers = np.array([0, 0.1, 1, 7, 6e4, 1e9, 3e38, np.inf, np.nan]).astype(dtype)
        b = np.concatenate([numbers, -numbers, uniform(14, dtype=dtype)])
        a = b[:, None].copy()
        expected = a // b, a % b
    results = run(lambda a, b: (op.floor_divide(a, b), op.floor_mod(a, b)), a, b, device=device)
    for actual, wanted in zip(results, expected, strict=True):
        assert_same_bits(actual, wanted)


def test_attention_in_half_precision_keeps_its_scores_in_float32(device):
    def attend(large, small, values):
        return (
            nn.attention(large, large, values),
            nn.attention(small, op.negative(small), values, causal_mask="TopLeft"),
        )

    # All scores are alike, at 73728 before they are scaled and at -102 after.
    large, small = (np.full((1, 4, 1, 128), number, "float16") for number in (24, 3))
    values = uniform(1, 4, 1, 128, dtype="float16")
    whole, causal = run(attend, large, small, values, device=device)
    means = values.astype("f8").cumsum(1) / np.arange(1, 5)[:, None, None]
    np.testing.assert_allclose(causal, means, atol=1e-3)
    np.testing.assert_allclose(whole, means[:, [3] * 4], atol=1e-3)


def test_grouped_query_attention_is_one_kernel_on_tensor_cores():
    q, kv = ((2, 256, 8, 64), "bfloat16"), ((2, 256, 2, 64), "bfloat16")
    mod = module(lambda *qkv: nn.attention(*qkv, causal_mask="BottomRight"), q, kv, kv)
    (kernel,) = relax_fuse.explain(mod, "nvidia/nvidia-h100").kernels
    assert kernel.kind == "attention" and "wgmma" in kernel.schedules[0]


def test_layer_norm_and_power_in_bfloat16(device):
    x, gain = uniform(4, 32, dtype="bfloat16"), uniform(32, dtype="bfloat16")
    normed, power = run(
        lambda x, g: (nn.layer_norm(x, g, g, -1), op.power(op.abs(x), g)), x, gain, device=device
    )
    x, gain = x.astype("f8"), gain.astype("f8")
    standard = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(normed.astype("f8"), standard * gain + gain, rtol=2**-8, atol=1e-6)
    np.testing.assert_allclose(power.astype("f8"), np.abs(x) ** gain, rtol=2**-8)


@pytest.mark.parametrize("dtype", ["uint8", "uint64"])
def test_sign_and_negative_of_unsigned_integers(dtype, device):
    x = np.array([0, 1, 200], dtype)
    signs, negatives = relax_fuse.run(
        module(lambda x: (op.sign(x), op.negative(x)), x), [x], device=device
    )
    assert signs.tolist() == [0, 1, 1]
    assert negatives.tolist() == (-x).tolist()


def test_an_infinity_may_pass_through_several_e5m2_ops(device):
    def build(x, ids, updates):
        scattered = bind(op.scatter_elements(x, ids, updates))
        return op.maximum(scattered, scattered)

    inputs = [np.ones(2, "float8_e5m2"), np.array([1]), np.array([np.inf], "float8_e5m2")]
    assert_fused(module(build, *inputs), inputs, device=device)


def test_a_cast_to_e5m2_saturates_even_what_came_from_e5m2(device):
    x = np.array([np.inf, -np.inf, 1.5], "float8_e5m2")
    mod = module(lambda x: op.astype(op.astype(x, "float32"), "float8_e5m2"), x)
    assert relax_fuse.run(mod, [x], device=device).tolist() == [57344, -57344, 1.5]


def test_a_power_of_one_half_is_not_a_square_root(device):
    x = np.array([-np.inf, -0.0, 4], "float16")
    mod = module(lambda x: op.power(x, relax.const(0.5, "float16")), x)
    assert_fused(mod, [x], device=device)
    assert relax_fuse.run(mod, [x], device=device).tolist() == [np.inf, 0, 2]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_nan_anywhere_in_a_window_wins_max_pooling(dtype, device):
    x = np.where(np.eye(4, 3), np.nan, 1).astype(dtype)[None]
    mod = module(lambda x: op.nn.max_pool1d(x, 3), x)
    assert np.isnan(enclose(mod, [x]).value).ravel().tolist() == [True, True, True, False]
    assert_fused(mod, [x], device=device)


@pytest.mark.parametrize("dtype", ["bfloat16", "int32"])
def test_a_multiply_add_compiles_though_tvm_has_no_tir_for_it(device, dtype):
    mod = module(lambda a, b, c: op.abs(op.ewise_fma(a, b, c)), *[((3, 5), dtype)] * 3)
    assert_fused(mod, kernels=["pointwise"], device=device)


@pytest.mark.parametrize(
    ("function", "arity", "dtype", "kind"),
    [
        (op.atan2, 2, "int32", "floats"),
        (op.log_add_exp, 2, "int32", "floats"),
        (op.std, 1, "uint64", "floats"),
        (nn.cross_entropy_with_logits, 2, "uint8", "floats"),
        (op.mean, 1, "bool", "numbers"),
        (op.negative, 1, "bool", "numbers"),
        (op.left_shift, 2, "float16", "integers"),
        (op.bitwise_not, 1, "float32", "integers or booleans"),
    ],
)
def test_an_op_refuses_a_type_for_which_it_has_no_meaning(device, function, arity, dtype, kind):
    mod = module(function, *[((3,), dtype)] * arity)
    with pytest.raises(UsageError, match=f"{function.__name__} takes {kind}, not {dtype}"):
        relax_fuse.explain(mod)
    with pytest.raises(UsageError, match=function.__name__):
        relax_fuse.check(mod, device=device)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32"])
def test_moments_of_integers_do_not_wrap_on_the_way(device, dtype):
    most = np.iinfo(dtype).max
    x = np.tile(np.array([most, most - 6], dtype), (2, 150))
    mod = module(lambda x: (op.mean(x, 1), op.variance(x, 1)), x)
    mean, variance = relax_fuse.run(mod, [x], device=device)
    assert (mean.tolist(), variance.tolist()) == ([most - 3] * 2, [9] * 2)
    assert_fused(mod, device=device)


def test_a_scattered_mean_wraps_at_64_bits(device):
    x = np.full(2, 2**63 + 4, "uint64")
    mod = module(lambda x: op.scatter_elements(x, relax.const([0, 1]), x, reduction="mean"), x)
    assert enclose(mod, [x]).value.tolist() == [4, 4]
    assert_fused(mod, [x], device=device)


def test_a_negative_power_of_an_integer_is_truncated(device):
    base, exponent = np.array([[2, 1, -1, -1, 0, -2], [-1, -5, -3, -2, -1, 3]], "int32")
    mod, expected = module(op.power, base, exponent), [0, 1, -1, 1, 0, -8]
    assert relax_fuse.run(mod, [base, exponent], device=device).tolist() == expected
    assert enclose(mod, [base, exponent]).value.tolist() == expected
