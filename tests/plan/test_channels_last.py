"""Convolutions read whole vectors of channels, and keep them last from layer to layer."""

import re

import pytest
import tvm
from support.graphs import bind, module
from support.layers import cut, nn, op
from support.targets import target_for
from tvm import relax

import relax_fuse
from relax_fuse import runner
from relax_fuse.plan import layouts
from relax_fuse.testing import assert_fused


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    monkeypatch.setattr(layouts, "_FEWEST_TERMS", 1)


def f16(*shape):
    return shape, "float16"


def fused(mod, device, arch="sm_90a"):
    kernels = assert_fused(mod, device=device, target=target_for(arch, device)).kernels
    products = [x.schedules[-1] for x in kernels if x.kind == "gemm"]
    assert products and not any("computed" in schedule for schedule in products)
    return [kernel.kind for kernel in kernels]


@pytest.mark.parametrize(
    ("convolve", "data", "weights"),
    [
        (lambda x, w: nn.conv2d(x, w, strides=2, padding=2), (2, 3, 11, 11), (24, 3, 5, 5)),
        (lambda x, w: nn.conv1d(x, w, dilation=2, groups=2), ("b", 16, 30), (48, 8, 3)),
        (lambda x, w: nn.conv3d(x, w, padding=1), (1, 8, 3, 4, 5), (24, 8, 3, 3, 3)),
        (lambda x, w: nn.conv2d_transpose(x, w, strides=2), (2, 8, 5, 4), (8, 24, 3, 3)),
    ],
    ids=["three channels", "grouped and dilated", "volumes", "transposed"],
)
def test_operands_from_outside_are_copied_with_channels_last(device, convolve, data, weights):
    assert fused(module(convolve, f16(*data), f16(*weights)), device)[-1] == "gemm"


@pytest.mark.parametrize(
    ("convolve", "weights"),
    [
        (lambda x, w: nn.conv2d(x, w, kernel_layout="HWIO"), (3, 3, 16, 24)),
        (lambda x, w: nn.conv2d_transpose(x, w, groups=2, kernel_layout="IHWO"), (16, 3, 3, 24)),
        (lambda x, w: nn.conv2d_transpose(x, w, strides=2), (16, 24, 3, 3)),
    ],
    ids=["outputs last", "transposed in groups", "in phases"],
)
class TestCopiedWeights:
    def test_are_a_matrix_that_tma_loads(self, convolve, weights):
        mod = module(convolve, f16(2, 16, 9, 9), f16(*weights))
        gemm = relax_fuse.explain(mod, target="nvidia/nvidia-h100").kernels[-1]
        assert "mapped" in gemm.schedules[0]

    @pytest.mark.slow
    def test_give_the_same_results(self, device, convolve, weights):
        fused(module(convolve, f16(2, 16, 9, 9), f16(*weights)), device)


def test_a_copy_that_is_not_padded_does_not_stand_for_one_that_is(device):
    def build(x, of_some, of_all):
        return bind(nn.conv2d(cut(x, 1, 0, 8), of_some)), nn.conv2d(x, of_all)

    assert_fused(
        module(build, f16(1, 12, 7, 7), f16(24, 8, 3, 3), f16(24, 12, 3, 3)), device=device
    )


def block(x, first, second, third, scale=1.0):
    x = bind(nn.max_pool2d(nn.relu(nn.conv2d(x, first)), 3, 2, 1))
    y = nn.relu(nn.conv2d(x, second, padding=1)) * relax.const(scale, "float16")
    return op.mean(nn.relu(nn.conv2d(y, third) + x), [2, 3])


BLOCK = f16(2, 8, 8, 8), f16(24, 8, 1, 1), f16(32, 24, 3, 3), f16(24, 32, 1, 1)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_nothing_is_transposed_between_layers(device, arch):
    kinds = fused(module(block, *BLOCK), device, arch)
    assert sorted(kinds) == ["gemm", "gemm", "gemm", "pointwise", "row", "row"]


def test_the_checker_follows_such_tensors_to_the_first_wrong_one(device):
    wrong = module(lambda *operands: block(*operands, scale=1.02), *BLOCK)

    ours = relax_fuse.get_pipeline(target := target_for("sm_90a", device))
    pipeline = tvm.transform.module_pass(lambda *_: ours(wrong), opt_level=0)
    options = {"device": device, "target": target, "isolate": False, "quiet": True}
    result = relax_fuse.check(module(block, *BLOCK), pipeline=pipeline, **options)
    assert not result.ok and "first wrong kernel: fused_conv2d_relu_multiply" in str(result)


def test_an_upsampled_image_is_stored_before_its_windows_are_read(device):
    def build(x, w, rows):
        return nn.conv2d(op.take(x, rows, 1), w, data_layout="NHWC", kernel_layout="OHWI")

    mod = module(build, f16(1, 6, 12, 8), f16(24, 3, 3, 8), ((12,), "int64"))
    assert fused(mod, device) == ["pointwise", "gemm"]


@pytest.mark.parametrize(("channels", "lanes"), [(10, 2), (16, 8), (3, 1)])
def test_a_group_norm_reads_channels_last_once_and_as_vectors(device, channels, lanes):
    def build(x):
        groups = op.reshape(op.permute_dims(x, (0, 2, 1)), (2, 4, channels * 64))
        centred = bind(groups - op.mean(groups, 2, keepdims=True))
        return op.mean(centred * centred, 2)

    mod = module(build, f16(2, 64, 4 * channels))
    assert_fused(mod, kernels=["row"], device=device)
    source = runner.build(
        mod, device="emulator", target=target_for("sm_90a", "emulator")
    ).cuda_source
    (read,) = (line for line in source.splitlines() if re.search(r"\bin0( \+|\[)", line))
    assert f"load<{lanes}, {lanes}>" in read if lanes > 1 else "lane" not in read


@pytest.mark.parametrize("side", [6, 7])
def test_images_that_are_not_whole_vectors_are_stored_in_shorter_runs(device, side):
    mod = module(nn.conv2d, f16(8, 16, side + 2, side + 2), f16(24, 16, 3, 3))
    fused(mod, device)
    source = runner.build(
        mod, device="emulator", target=target_for("sm_90a", "emulator")
    ).cuda_source
    assert f"gemm::in_runs<{4 if side == 6 else 1}>(" in source


@pytest.mark.parametrize("groups", [1, 2])
def test_weights_that_are_normalised_as_a_matrix_get_their_channels_last(device, groups):
    def build(x, w):
        rows = op.reshape(w, (1, 48, 144))
        return nn.conv2d(x, op.reshape(nn.softmax(rows), (48, 16, 3, 3)), groups=groups)

    assert fused(module(build, f16(2, 16 * groups, 9, 9), f16(48, 16, 3, 3)), device)[-1] == "gemm"
