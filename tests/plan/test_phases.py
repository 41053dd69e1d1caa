"""A strided transposed convolution multiplies each phase of its result by its own taps alone."""

import numpy as np
import pytest
from support.graphs import bind, module, uniform
from support.layers import nn, op
from support.nvidia import NO_LOCAL_MEMORY, assert_holds_kernels, cuda_source
from support.targets import target_for

import relax_fuse
from relax_fuse.kinds.gemm import GemmKernel
from relax_fuse.plan import layouts, phases
from relax_fuse.testing import assert_fused
from relax_fuse.transform import plan_module

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    monkeypatch.setattr(layouts, "_FEWEST_TERMS", 1)


def f16(*shape):
    return shape, "float16"


def depth_of(mod):
    (gemm,) = (x for x in plan_module(mod)["main"].steps if isinstance(x, GemmKernel))
    return gemm.products[0].axis.extent.constant


def case(name, data, weights, depth, *marks, **settings):
    return pytest.param(data, weights, settings, depth, id=name, marks=marks)


@pytest.mark.parametrize(
    ("data", "weights", "settings", "depth"),
    [
        case("odd result", (2, 64, 5, 4), (64, 24, 3, 3), 4 * 64, strides=2, padding=1),
        case("equal phases", (2, 8, 5, 6), (8, 24, 4, 4), 4 * 8, slow, strides=2, padding=1),
        case("empty phases", (2, 8, 9), (8, 24, 2), 8, slow, strides=3, output_padding=2),
        case("one tap", (2, 8, 4, 5), (8, 24, 1, 1), 8, slow, strides=2),
        case("dilated", ("b", 16, 11), (16, 24, 5), 2 * 8, slow, strides=3, dilation=2, groups=2),
        case("any image", (2, 8, "h", "w"), (8, 24, 3, 3), 4 * 8, slow, strides=2),
        case("one axis", (1, 8, 3, 4, 5), (8, 24, 3, 3, 3), 18 * 8, slow, strides=(1, 2, 1)),
        case("many taps", (2, 8, 4, 5), (8, 24, 7, 10), 16 * 8, slow, strides=(2, 3)),
        case("three channels", (2, 3, 6, 5), (3, 24, 5, 5), 9 * 8, slow, strides=2, padding=2),
    ],
)
def test_k_holds_only_the_taps_of_a_phase(device, data, weights, settings, depth):
    convolve = getattr(nn, f"conv{len(data) - 2}d_transpose")
    mod = module(lambda x, w: nn.relu(convolve(x, w, **settings)), f16(*data), f16(*weights))
    assert depth_of(mod) == depth
    assert assert_fused(mod, device=device).kernels[-1].kind == "gemm"


def test_phases_of_one_term_stay_together():
    mod = module(lambda x, w: nn.conv1d_transpose(x, w, 2), f16(3, 1, 40), f16(1, 24, 2))
    assert depth_of(mod) == 2


@pytest.mark.parametrize("arch", ["sm_90a", pytest.param("sm_80", marks=slow)])
def test_a_gather_and_an_epilogue_fuse_around_chunks_of_phases(device, monkeypatch, arch):
    monkeypatch.setattr(phases, "_PLACES_PER_CHUNK", 256)

    def build(images, ids, w, skip):
        y = nn.conv2d_transpose(op.take(images, ids, 0), w, 2, 1, data_layout="NHWC")
        return (y := bind(y + skip)), nn.relu(y)

    mod = module(build, f16(3, 10, 11, 8), ((5,), "int32"), f16(8, 24, 3, 3), f16(5, 19, 21, 24))
    report = assert_fused(mod, device=device, target=target_for(arch, device))
    assert "dead steps of k skipped" in report.kernels[-1].schedules[-1]
    assert "computed" not in report.kernels[-1].schedules[-1]


@slow
@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_real_layers_do_not_spill(compile_cuda, arch):
    def layer(data, weights, **settings):
        convolve = getattr(nn, f"conv{len(data) - 2}d_transpose")
        return module(
            lambda x, w: nn.relu(convolve(x, w, 2, 1, **settings)), f16(*data), f16(*weights)
        )

    mods = [
        layer((32, 56, 56, 128), (128, 256, 3, 3), data_layout="NHWC"),
        layer((32, 128, 56, 56), (128, 128, 3, 3)),
        layer((64, 256, 32, 32), (256, 128, 4, 4)),
        layer((4, 64, 32, 32, 32), (64, 32, 3, 3, 3)),
    ]
    assert_holds_kernels(compile_cuda(cuda_source(mods, arch), arch, NO_LOCAL_MEMORY), len(mods))


def test_what_is_not_finite_reaches_only_the_results_that_it_is_a_term_of(device):
    x, w = uniform(1, 8, 20), uniform(8, 24, 3)
    x[0, 0, 7], w[0, 5, 1] = np.nan, np.inf
    y = relax_fuse.run(
        module(lambda x, w: nn.conv1d_transpose(x, w, 2), x, w), [x, w], device=device
    )
    is_spoilt = np.zeros((1, 24, 41), bool)
    is_spoilt[..., 14:17] = is_spoilt[0, 5, 1::2] = True
    np.testing.assert_array_equal(~np.isfinite(y), is_spoilt)
