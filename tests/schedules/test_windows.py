"""Depthwise convolutions and pools, in which a thread's results share their inputs."""

import random

import pytest
from support.graphs import module
from support.layers import cut, nn, op
from support.nvidia import NO_LOCAL_MEMORY, assert_holds_kernels, cuda_source

from relax_fuse import explain
from relax_fuse.schedules.windows.patches import Patches
from relax_fuse.testing import assert_fused

LAST = {"data_layout": "NHWC", "kernel_layout": "OIHW"}


def f16(*shape):
    return shape, "float16"


def depthwise(shape, taps, multiplier=1, **settings):
    channels = shape[-1] if settings.get("data_layout", "").endswith("C") else shape[1]
    convolve = getattr(nn, f"conv{len(taps)}d")

    def build(x, weight):
        return nn.relu(convolve(x, weight, groups=channels, **settings))

    return module(build, f16(*shape), f16(channels * multiplier, 1, *taps))


def causal(tokens, length, channels):
    """Mamba's: it reads along channels, and writes along time."""

    def build(x, weight):
        mixed = nn.conv1d(op.permute_dims(x, [0, 2, 1]), weight, padding=3, groups=channels)
        return nn.silu(cut(mixed, 2, 0, length))

    return module(build, f16(tokens, length, channels), f16(channels, 1, 4))


def gathered(table, ids, weight):
    rows = op.take(table, ids, axis=0)
    return nn.conv1d(rows, weight, groups=8, data_layout="NWC")


def two_branches(x, wide, narrow):
    return nn.conv2d(x, wide, padding=2, groups=3) + nn.conv2d(x, narrow, padding=1, groups=3)


GRAPHS = {
    "7x7": lambda: depthwise((2, 3, 13, 12), (7, 7), padding=3),
    "unpadded and odd": lambda: depthwise((1, 2, 13, 15), (3, 3)),
    "strided": lambda: depthwise((2, 2, 17, 32), (5, 5), padding=2, strides=2),
    "dilated": lambda: depthwise((1, 2, 15, 24), (3, 3), padding=2, dilation=2),
    "multiplier": lambda: depthwise((2, 3, 9, 8), (5, 5), 2, padding=1),
    "small groups": lambda: module(
        lambda x, w: nn.conv2d(x, w, padding=1, groups=3, **LAST),
        f16(1, 7, 9, 12),
        f16(12, 4, 3, 3),
    ),
    "96 taps": lambda: depthwise((1, 4, 512), (96,), padding=48),
    "channels last": lambda: depthwise(("n", 9, 11, 72), (3, 3), padding=1, strides=2, **LAST),
    "odd channels last": lambda: depthwise((1, 9, 11, 5), (5, 5), **LAST),
    "3-D": lambda: depthwise((1, 2, 5, 7, 8), (3, 3, 3), padding=1),
    "symbolic length": lambda: depthwise((2, 3, "t"), (31,), padding=15),
    "causal": lambda: causal(2, 40, 16),
    "transposed": lambda: module(
        lambda x, w: nn.conv1d_transpose(x, w, groups=3), f16(2, 3, 21), f16(3, 1, 5)
    ),
    "gathered": lambda: module(gathered, f16(11, 8), ((2, 19), "int64"), f16(8, 1, 3)),
    "two branches": lambda: module(
        two_branches, f16(1, 3, 9, 12), f16(3, 1, 5, 5), f16(3, 1, 3, 3)
    ),
    "max": lambda: module(lambda x: nn.max_pool2d(op.abs(x), 3, 2, 1), f16(2, 3, 18, 16)),
    "max of integers": lambda: module(lambda x: nn.max_pool2d(x, 2, 2), ((1, 3, 6, 32), "int8")),
    "mean": lambda: module(
        lambda x: nn.avg_pool2d(x, 3, 2, 1, ceil_mode=True, layout="NHWC"), f16(1, 10, 12, 8)
    ),
}


def schedules_of(report):
    return [schedule for kernel in report.kernels for schedule in kernel.schedules]


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
@pytest.mark.parametrize("name", GRAPHS)
def test_any_patch_gives_the_same_results(device, monkeypatch, name, seed):
    """Small graphs would be given small patches, so one is drawn from all that fit."""
    ranked = Patches.ranked
    monkeypatch.setattr(Patches, "ranked", lambda x: [random.Random(seed).choice(ranked(x))])
    monkeypatch.setenv("RELAX_FUSE_CACHE_MB", "0")
    report = assert_fused(GRAPHS[name](), kernels=1, device=device)
    assert all(schedule.startswith("windows") for schedule in schedules_of(report))


@pytest.mark.parametrize(
    "build",
    [
        lambda x: op.sum(x, 3),
        lambda x: nn.adaptive_avg_pool2d(x, 1),
        # Nine results, of 900 terms each.
        lambda x: nn.avg_pool2d(cut(cut(x, 0, 0, 1), 1, 0, 1), 30),
    ],
)
def test_rows_and_few_long_windows_are_left_to_teams(build):
    (schedule,) = schedules_of(explain(module(build, f16(2, 4, 32, 32))))
    assert schedule.startswith("teams")


def test_weights_are_staged_only_where_neighbouring_threads_differ_in_them():
    first, last = (explain(GRAPHS[name]()) for name in ("7x7", "channels last"))
    assert "shared memory" not in schedules_of(first)[0]
    assert "shared memory" in schedules_of(last)[0]


@pytest.mark.parametrize(
    "shape, axes",
    [((65536, 1024), 0), ((4096, 48, 256), 1), ((512, 32, 8, 64), [1, 2]), ((65536, 128), 1)],
)
def test_a_plain_reduction_is_no_window(shape, axes):
    report = explain(module(lambda x: op.sum(x, axes), f16(*shape)))
    assert not [x for kernel in report.kernels for x in kernel.schedules if "windows" in x]


def test_full_sized_patches_stay_in_registers(compile_cuda):
    mods = [
        depthwise((64, 192, 28, 28), (7, 7), padding=3),
        depthwise((64, 28, 28, 192), (7, 7), padding=3, **LAST),
        depthwise((64, 96, 57, 57), (3, 3), padding=1),
        depthwise((64, 56, 56, 144), (5, 5), padding=2, strides=2, **LAST),
        depthwise((32, 512, "t"), (31,), padding=15),
        causal(8, 2048, 2048),
    ]
    cubin = compile_cuda(cuda_source(mods, "sm_90a"), "sm_90a", NO_LOCAL_MEMORY)
    assert_holds_kernels(cubin, len(mods))
