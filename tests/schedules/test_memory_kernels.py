"""Pointwise and row kernels, in each of their layouts."""

import re

import numpy as np
import pytest
from support.graphs import bind, module, uniform
from support.layers import cut, nn, op, rms_norm, scalar, silu
from tvm.target import Target

from relax_fuse import runner
from relax_fuse.testing import assert_fused


def f16(*shape):
    return shape, "float16"


def f32(*shape):
    return shape, "float32"


def schedule_of(report):
    return "; ".join(report.kernels[0].schedules)


@pytest.mark.parametrize("shape", [(), (1,), (37, 3), (5, 1000), ("n", 24), ("n", "m")])
def test_elementwise_with_a_broadcast(device, shape):
    mod = module(lambda x, b: nn.gelu(op.add(x, b)), f16(*shape), f16(*shape[-1:]))
    assert_fused(mod, kernels=["pointwise"], device=device)


@pytest.mark.parametrize(
    ("shape", "axis", "schedule"),
    [
        ((37, 3), 1, "along"),
        ((9, 128), 1, "along memory, held"),
        ((3, 4099), 1, "along memory, held"),
        ((2, 2, 5000), 2, "along memory, held"),
        ((1, 40000), 1, "along memory"),
        ((50, 40), 0, "across memory, held"),
        ((2, 1500, 24), 1, "across memory, streamed"),
        (("n", "m"), 1, "streamed"),
        (("n", 8), 0, "across"),
    ],
)
def test_softmax_is_one_kernel_in_any_layout(device, shape, axis, schedule):
    mod = module(lambda x: nn.softmax(x, axis), f16(*shape))
    assert schedule in schedule_of(assert_fused(mod, kernels=["row"], device=device))


def test_a_symbolic_row_is_right_at_the_end_of_each_range(device):
    program = runner.build(module(lambda x: nn.softmax(x), f32(3, "n")), device=device)
    for length in (1, 255, 256, 260, 1023, 1024, 1025, 1028, 4096, 4100):
        x = uniform(3, length)
        expected = np.exp(x) / np.exp(x).sum(1, keepdims=True)
        np.testing.assert_allclose(program(x), expected, rtol=2e-6)


@pytest.mark.parametrize("reduce", [op.sum, op.max, op.mean, op.argmax, op.argmin, op.variance])
@pytest.mark.parametrize("axis", [None, 0, 2])
def test_reductions(device, reduce, axis):
    mod = module(lambda x: reduce(op.abs(x), axis), f16(12, 5, 40))
    assert_fused(mod, kernels=["row"], device=device)


@pytest.mark.parametrize(("shape", "axis"), [((300_001,), 0), ((2100, 128), 0), (("n",), 0)])
def test_a_long_reduction_with_few_results_takes_two_steps(device, shape, axis):
    mod = module(lambda x: op.sqrt(op.sum(op.square(x), axis)), f32(*shape))
    report = assert_fused(mod, kernels=["row", "row"], device=device)
    assert "two steps" in report.declined[0].reason


def test_residual_and_norm_come_from_one_kernel_that_reads_each_row_once(device):
    def build(x, residual, weight):
        return (total := bind(op.add(x, residual))), rms_norm(total, weight)

    mod = module(build, f16("n", 512), f16("n", 512), f16(512))
    assert_fused(mod, kernels=["row"], device=device)
    body = runner.build(mod, device=device).cuda_source.rpartition("RF_INLINE void kernel_")[2]
    assert len(re.findall(r"load<8, 8>", body)) == 3
    assert len(re.findall(r"store<8, 8>", body)) == 2


def test_group_maxima_with_values_and_scales_both_returned(device):
    def build(x):
        groups = bind(
            op.reshape(op.multiply(silu(cut(x, 1, 0, 256)), cut(x, 1, 256, 512)), (6, 2, 128))
        )
        most = bind(op.astype(op.max(op.abs(groups), 2, keepdims=True), "float32"))
        scaled = op.multiply(op.astype(groups, "float32"), op.divide(scalar(448, most), most))
        scales = op.reshape(op.divide(most, scalar(448, most)), (6, 2))
        return op.reshape(op.astype(scaled, "float8_e4m3fn"), (6, 256)), scales

    assert_fused(module(build, ((6, 512), "bfloat16")), kernels=["row"], device=device)


def test_a_norm_of_a_weighted_sum_of_gathered_rows(device):
    def build(y, slots, weights, gain):
        return rms_norm(
            op.sum(op.multiply(op.take(y, slots, 0), op.expand_dims(weights, 2)), 1), gain
        )

    mod = module(build, f16(40, 64), ((9, 4), "int32"), f16(9, 4), f16(64))
    assert_fused(mod, kernels=["row"], device=device)


def test_only_the_selected_rows_are_normalised(device):
    mod = module(
        lambda x, g, i: op.take(nn.layer_norm(x, g, g, -1), i, 0),
        f16(50, 64),
        f16(64),
        ((3,), "int64"),
    )
    assert_fused(mod, kernels=["row"], device=device)


def test_results_that_share_an_input_share_a_kernel(device):
    mod = module(lambda x: (op.sum(x, 1), op.max(x, 1), op.exp(x)), f32(20, 48))
    assert_fused(mod, kernels=["row"], device=device)


@pytest.mark.parametrize(("shape", "axes"), [((12,), [0]), ((3, 4), [0, -1]), ((3, 5, 4), [2, 0])])
def test_rms_norm_over_any_axes(shape, axes, device):
    weight = (tuple(shape[axis] for axis in axes), "float16")
    mod = module(lambda x, w: op.nn.rms_norm(x, w, axes), (shape, "float16"), weight)
    assert_fused(mod, kernels=["row"], device=device)


@pytest.mark.parametrize("shape", [(5, 300), (300, 24)])
def test_warp_size_comes_from_the_target(shape):
    wide = Target({"kind": "cuda", "arch": "sm_90a", "thread_warp_size": 64})
    mod = module(lambda x: nn.softmax(x, int(np.argmax(shape))), f32(*shape))
    assert_fused(mod, kernels=["row"], device="emulator", target=wide)


def test_an_extent_that_is_a_multiple_less_a_constant_implies_no_larger_size(device):
    def build(x):
        shorter = bind(op.strided_slice(x, [1], [1], [x.ty.shape[1]], None, True))
        return op.negative(op.reshape(shorter, (-1,)))

    built = runner.build(module(build, ((300, "n"), "float32")), device=device)
    for length in (1, 2, 5):
        x = uniform(300, length)
        np.testing.assert_array_equal(built(x), -x[:, 1:].ravel())
