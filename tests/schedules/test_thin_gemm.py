"""Products of few rows: their kernel, their siblings, their norm and their early loads."""

from dataclasses import replace

import numpy as np
import pytest
from support.graphs import bind, module, uniform
from support.layers import cut, linear, nn, op, silu
from support.targets import target_for
from support.updates import kernels_of, put, updating
from tvm import relax

import relax_fuse
from relax_fuse import runner
from relax_fuse.plan import function, pieces
from relax_fuse.schedules import dispatch
from relax_fuse.target.options import make_options
from relax_fuse.testing import assert_fused

H100 = "nvidia/nvidia-h100"


def f16(*shape):
    return shape, "float16"


def bf16(*shape):
    return shape, "bfloat16"


def only_schedule(mod, device, arch="sm_90a"):
    (kernel,) = assert_fused(mod, device=device, target=target_for(arch, device)).kernels
    (schedule,) = kernel.schedules
    return schedule


@pytest.mark.parametrize(
    ("rows", "columns", "depth"), [(1, 259, 520), (2, 37, 1160), (7, 40, 1027), (13, 48, 2304)]
)
def test_each_size_of_team_over_ragged_extents(device, rows, columns, depth):
    mod = module(linear, bf16(rows, depth), bf16(columns, depth), bf16(columns))
    assert only_schedule(mod, device).startswith("thin mma.sync")


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_weights_that_run_along_n_share_k_out_in_a_cluster_if_there_are_any(device, arch):
    mod = module(op.matmul, f16(5, 4200), f16(4200, 72))
    slices = 64 if arch == "sm_90a" else 16
    assert only_schedule(mod, device, arch).endswith(f"k in {slices} slices")


@pytest.mark.parametrize(
    ("dtype", "out_dtype", "loop"), [("float32", None, "plain"), ("int8", "int32", "mma.sync")]
)
def test_other_types_are_exact(device, dtype, out_dtype, loop):
    def build(x, w):
        return op.matmul(x, op.permute_dims(w), out_dtype)

    mod = module(build, ((11, 300), dtype), ((20, 300), dtype))
    assert only_schedule(mod, device).startswith(f"thin {loop}")


def test_int8_weights_that_are_stored_wider(device):
    def build(x, w):
        return op.matmul(x, op.permute_dims(op.astype(w, "int8")), "int32")

    mod = module(build, ((12, 24), "int8"), ((40, 24), "int32"))
    assert only_schedule(mod, device).startswith("thin mma.sync")


@pytest.mark.parametrize(("rows", "along_k"), [(40, True), (3, False)])
def test_int4_weights_in_either_layout(device, rows, along_k):
    def build(x, packed, scales):
        if not along_k:
            packed, scales = op.permute_dims(packed), op.permute_dims(scales)
        shifted = op.right_shift(op.expand_dims(packed, -1), relax.const(4 * np.arange(8), "int32"))
        levels = op.astype(op.bitwise_and(shifted, relax.const(15, "int32")), "float16")
        levels = op.reshape(op.subtract(levels, relax.const(8, "float16")), (72, 4, 64))
        return linear(x, op.reshape(op.multiply(levels, op.expand_dims(scales, -1)), (72, 256)))

    order = 1 if along_k else -1
    packed = np.random.default_rng(0).integers(-(2**31), 2**31, (72, 32)[::order], "int32")
    inputs = [uniform(rows, 256, dtype="f2"), packed, uniform(*(72, 4)[::order], dtype="f2")]
    (kernel,) = assert_fused(module(build, *inputs), inputs, device=device).kernels
    assert kernel.schedules[0].startswith("thin mma.sync")


@pytest.mark.parametrize("is_low_first", [True, False])
def test_int4_weights_that_are_stacked_from_their_halves_load_as_vectors(device, is_low_first):
    def build(x, packed):
        halves = (
            op.bitwise_and(packed, relax.const(15, "uint8")),
            op.right_shift(packed, relax.const(4, "uint8")),
        )
        halves = [op.astype(half, "bfloat16") for half in halves[:: 1 if is_low_first else -1]]
        return linear(x, op.reshape(op.stack(halves, -1), (24, 256)))

    mod = module(build, bf16(3, 256), ((24, 128), "uint8"))
    inputs = [uniform(3, 256, dtype="bfloat16"), np.arange(24 * 128).reshape(24, 128).astype("u1")]
    assert_fused(mod, inputs, kernels=["gemm"], device=device)
    kernel = runner.build(mod, device=device).cuda_source.rsplit("// thin", 1)[1]
    assert "load_once<16, 16>" in kernel and ("from_nibbles<" in kernel) == is_low_first


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_every_byte_becomes_a_half_exactly(device, half):
    signed = np.arange(-128, 128, dtype="int8")
    inputs = [signed, signed.view("uint8")]
    mod = module(lambda a, b: (op.astype(a, half), op.astype(b, half)), *inputs)
    program = runner.build(mod, device=device)
    assert "from_bytes<" in program.cuda_source.rsplit("namespace rf {", 1)[1]
    for got, integers in zip(program(*inputs), inputs, strict=True):
        np.testing.assert_array_equal(got.astype("f4").view("u4"), integers.astype("f4").view("u4"))


def test_one_token_takes_one_launch_where_the_weights_run_along_n(device):
    schedule = only_schedule(module(op.matmul, f16(1, 1024), f16(1024, 512)), device)
    assert schedule.startswith("thin")


def test_each_token_looks_up_weights_of_its_own(device):
    def as_products(x, experts, ids):
        return op.matmul(x, op.permute_dims(op.take(experts, ids, 0), [0, 2, 1]))

    mod = module(as_products, f16(2, 1, 256), f16(3, 256, 256), ((2,), "int32"))
    assert_fused(mod, device=device)


def rotated(heads, cos, sin):
    half = int(heads.ty.shape[-1]) // 2
    turned = op.concat([op.negative(cut(heads, 2, half, 2 * half)), cut(heads, 2, 0, half)], 2)
    return op.add(op.multiply(heads, cos), op.multiply(turned, sin))


def projections(rows):
    def build(x, gain, q, k, v, cos, sin):
        n = bind(nn.rms_norm(x, gain, -1))
        q, k = (bind(op.reshape(linear(n, w), (rows, -1, 16))) for w in (q, k))
        return rotated(q, cos, sin), rotated(k, cos, sin), linear(n, v)

    weights = f16(64, 96), f16(32, 96), f16(24, 96)
    return module(build, f16(rows, 96), f16(96), *weights, f16(rows, 1, 16), f16(rows, 1, 16))


@pytest.mark.parametrize("rows", [1, 6])
def test_a_norm_three_products_and_their_rotations_are_one_launch(device, rows):
    schedule = only_schedule(projections(rows), device)
    assert "3 products in one launch, each block makes the left operand" in schedule


@pytest.mark.parametrize("rows", [1, 3])
def test_writes_at_a_position_that_is_computed_late_stay_in_that_launch(device, rows):
    def build(keys, values, start, x, gain, k, v, cos, sin):
        n = bind(nn.rms_norm(x, gain, -1))
        k, v = (bind(op.reshape(linear(n, w), (rows, 2, 16))) for w in (k, v))
        k, at = bind(rotated(k, cos, sin)), bind(op.add(op.arange(rows), start))
        return put(keys, at, k), put(values, at, v)

    shapes = [(rows, 96), (96,), (32, 96), (32, 96), (rows, 1, 16), (rows, 1, 16)]
    caches = [uniform(9, 2, 16, dtype="f2", seed=seed) for seed in (0, 1)]
    others = [uniform(*shape, dtype="f2", seed=seed) for seed, shape in enumerate(shapes)]
    inputs = [*caches, np.array(4), *others]
    mod = updating(build, *inputs, updates={0: 0, 1: 1})
    assert_fused(mod, inputs, kernels=["gemm"], device=device)


def test_a_norm_that_is_written_out_for_each_product_is_made_once():
    def build(x, gain, first, second):
        return tuple(linear(nn.rms_norm(x, gain, -1), w) for w in (first, second))

    mod = module(build, f16(300, 512), f16(512), f16(1024, 512), f16(512, 512))
    assert [kernel.kind for kernel in relax_fuse.explain(mod, H100).kernels] == ["row", "gemm"]


def normed_products(x, gain, first, second):
    n = bind(nn.rms_norm(x, gain, -1))
    return linear(n, first), op.matmul(n, second)


def test_siblings_of_a_symbolic_m_run_at_any(device):
    mod = module(normed_products, f16("m", 64), f16(64), f16(72, 64), f16(64, 40))
    program = runner.build(mod, device=device)
    gain, first, second = (
        np.ones(64, "f2"),
        uniform(72, 64, dtype="f2"),
        uniform(64, 40, dtype="f2"),
    )
    for rows in (0, 1, 16, 17, 70):
        x = uniform(rows, 64, dtype="f2").astype("f4")
        n = x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-5)
        for got, weights in zip(
            program(x.astype("f2"), gain, first, second), (first.T, second), strict=True
        ):
            np.testing.assert_allclose(
                got, n.astype("f2").astype("f4") @ weights, rtol=2e-3, atol=4e-3
            )
        assert device == "cuda" or (len(program.launches) == 1) == (0 < rows <= 16)


@pytest.mark.parametrize(
    ("build", "kinds"),
    [
        (lambda x, g, a, b: linear(x, a, op.sum(linear(x, b), 0)), ["gemm", "row", "gemm"]),
        (lambda x, g, a, b: (n := bind(nn.rms_norm(x, g, -1)), linear(n, a)), ["row", "gemm"]),
    ],
    ids=["one needs the other", "the norm is a result too"],
)
def test_what_cannot_be_one_launch_stays_apart(build, kinds):
    mod = module(build, f16(12, 64), f16(64), f16(40, 64), f16(40, 64))
    assert [kernel.kind for kernel in relax_fuse.explain(mod, H100).kernels] == kinds


@pytest.mark.parametrize(("arch", "kinds"), [("sm_75", ["gemm"]), ("sm_61", ["row", "gemm"])])
def test_a_norm_is_made_in_each_block_only_where_shared_memory_holds_it(arch, kinds):
    specs = ((shape, "float32") for shape in [(2, 4096), (4096,), (512, 4096)])
    mod = module(lambda x, gain, w: linear(nn.rms_norm(x, gain, -1), w), *specs)
    report = relax_fuse.explain(mod, target_for(arch, "emulator"))
    assert [kernel.kind for kernel in report.kernels] == kinds


@pytest.mark.parametrize(
    ("rows", "width", "is_repeated"),
    [(1, 8192, True), (2, 4096, True), (3, 2560, False), (4, 4096, False), (8, 896, False)],
)
def test_a_norm_is_repeated_only_while_it_is_light_for_each_thread(rows, width, is_repeated):
    specs = f16(rows, width), f16(width), f16(1152, width)
    mod = module(lambda x, gain, w: linear(nn.rms_norm(x, gain, -1), w), *specs)
    assert len(relax_fuse.explain(mod, H100).kernels) == 2 - is_repeated


def test_shared_memory_just_under_the_default_limit_is_asked_for():
    specs = ((shape, "float32") for shape in [(8, 960), (960,), (960, 512)])
    mod = module(lambda x, gain, w: op.matmul(nn.rms_norm(x, gain, -1), w), *specs)
    (kernel,) = kernels_of(mod, target=H100)
    (launch,) = dispatch.schedule(kernel, make_options(H100))
    assert launch.shared_bytes == 48 << 10


def test_a_norm_that_a_later_launch_reads_is_stored(monkeypatch, device):
    def build(x, gain, w):
        n = bind(nn.rms_norm(x, gain, -1))
        return op.max(op.multiply(linear(n, w), cut(n, 1, 0, 1)), -1)

    monkeypatch.setattr(pieces, "CACHED_ELEMENTS_PER_SM", 1)
    inputs = [uniform(*shape, dtype="f2") for shape in [(3, 64), (64,), (200, 64)]]
    report = assert_fused(module(build, f16("m", 64), *inputs[1:]), inputs, device=device)
    assert any("reduced in pieces" in kernel.schedules for kernel in report.kernels)


def chain(x, first, second):
    return linear(silu(linear(x, first)), second)


def is_early(mod):
    kernels = relax_fuse.explain(mod, H100).kernels
    return ["weights load early" in kernel.schedules[0] for kernel in kernels]


def test_given_weights_load_early_once_a_kernel_of_ours_has_run(device):
    mod = module(chain, f16(4, 64), f16(80, 64), f16(24, 80))
    assert is_early(mod) == [False, True]
    assert_fused(mod, device=device)


def test_a_kernel_that_may_not_be_launched_settles_nothing():
    def build(x, w, other):
        return bind(nn.softmax(other)), linear(x, w)

    assert is_early(module(build, f16(4, 64), f16(80, 64), f16("n", 8))) == [False, False]
    assert is_early(module(build, f16(4, 64), f16(80, 64), f16(3, 8))) == [False, True]


def test_weights_that_the_previous_kernel_makes_wait_for_it(monkeypatch):
    mod = module(lambda x, w: linear(x, nn.softmax(w)), f16(4, 64), f16(80, 64))
    assert is_early(mod) == [False, False]

    def settle_all(steps, *_):
        return [
            replace(x, settled=frozenset(x.inputs)) if hasattr(x, "settled") else x for x in steps
        ]

    monkeypatch.setattr(function, "mark_settled", settle_all)
    result = relax_fuse.check(mod, device="emulator", target=H100, isolate=False, quiet=True)
    assert not result.ok and "before griddepcontrol.wait" in str(result)
