"""The GEMM's three main loops, through every hook."""

import numpy as np
import pytest
import tvm
from support.graphs import bind, module, uniform
from support.layers import cut, linear, nn, op, silu
from support.targets import target_for
from tvm import relax

import relax_fuse
from relax_fuse import runner
from relax_fuse.schedules.gemm import hopper_tiles, packing
from relax_fuse.schedules.gemm.hopper_tiles import Tiling
from relax_fuse.testing import assert_fused

ARCHITECTURES = {"wgmma": "sm_90a", "mma.sync": "sm_80", "plain": "sm_75"}


@pytest.fixture(params=ARCHITECTURES)
def one_gemm(request, device):
    """Asserts that a graph is one GEMM on this main loop, and returns how that is scheduled."""
    target = target_for(ARCHITECTURES[request.param], device)

    def assert_one_gemm(build, *specs):
        report = assert_fused(module(build, *specs), kernels=["gemm"], device=device, target=target)
        schedule = next(x for x in report.kernels[0].schedules if x != "indices checked")
        assert schedule.startswith(request.param)
        return schedule

    assert_one_gemm.loop = request.param
    return assert_one_gemm


def f16(*shape):
    return shape, "float16"


def bf16(*shape):
    return shape, "bfloat16"


@pytest.mark.parametrize(
    ("left", "right"), [("mk", "kn"), ("mk", "nk"), ("km", "kn"), ("km", "nk")]
)
def test_any_layout_needs_no_transpose(one_gemm, left, right):
    def build(a, b):
        return op.matmul(
            op.permute_dims(a) if left == "km" else a, op.permute_dims(b) if right == "nk" else b
        )

    extents = {"m": 136, "n": 200, "k": 152}
    schedule = one_gemm(build, f16(*map(extents.get, left)), f16(*map(extents.get, right)))
    assert "computed" not in schedule


def test_no_extent_need_be_aligned(one_gemm):
    one_gemm(lambda a, b, c: op.add(op.matmul(a, b), c), bf16(67, 75), bf16(75, 131), bf16(131))


def test_symbolic_extents(one_gemm):
    one_gemm(op.matmul, f16("m", "k"), f16("k", "n"))


def test_row_column_full_and_gathered_operands_and_two_results(one_gemm):
    def build(x, w, bias, scale, residual, table, ids):
        y = bind(nn.gelu(op.multiply(linear(x, w, bias), scale)))
        return y, op.astype(op.add(op.add(y, residual), op.take(table, ids, 0)), "float32")

    rest = bf16(96), bf16(70, 1), bf16(70, 96), bf16(9, 96), ((70,), "int32")
    one_gemm(build, bf16(70, 128), bf16(96, 128), *rest)


def test_gathered_rows(one_gemm):
    def build(x, ids, w, bias):
        return nn.relu(linear(op.take(x, ids, 0), w, bias))

    schedule = one_gemm(build, f16(50, 136), ((150,), "int64"), f16(72, 136), f16(72))
    assert ("copied" in schedule) == (one_gemm.loop != "plain")


def test_ids_that_outweigh_their_table_leave_it_to_be_copied():
    mod = module(
        lambda x, i, w: linear(op.take(x, i, 0), w), f16(4, 64), ((300,), "int64"), f16(72, 64)
    )
    assert (
        "operands copied" in relax_fuse.explain(mod, "nvidia/nvidia-h100").kernels[0].schedules[-1]
    )


def test_a_small_operand_of_symbolic_depth_gets_tma_when_aligned(device):
    mod = module(op.matmul, f16(2, 4, "keys"), f16(2, "keys", 128))
    (kernel,) = assert_fused(mod, device=device, target=target_for("sm_90a", device)).kernels
    assert "operands mapped and mapped" in kernel.schedules[0]


def test_a_take_of_the_result_moves_in_front(one_gemm):
    one_gemm(
        lambda x, w, i: op.take(linear(x, w), i, 0), f16(90, 64), f16(80, 64), ((19,), "int32")
    )


def test_heads_are_transposed_on_the_way_out(one_gemm):
    def build(x, w):
        heads = op.reshape(linear(op.reshape(x, (66, 64)), w), (2, 33, 3, 32))
        return op.permute_dims(heads, [0, 2, 1, 3])

    one_gemm(build, f16(2, 33, 64), f16(96, 64))


def test_batches_over_permuted_and_repeated_views(one_gemm):
    def build(q, k):
        keys = op.broadcast_to(
            op.expand_dims(op.permute_dims(k, [0, 2, 3, 1]), 2), (2, 2, 2, 32, 40)
        )
        return op.matmul(
            op.permute_dims(q, [0, 2, 1, 3]), op.reshape(keys, (2, 4, 32, 40)), "float32"
        )

    schedule = one_gemm(build, f16(2, 24, 4, 32), f16(2, 40, 2, 32))
    assert "computed" not in schedule


def test_a_gated_pair_of_two_weights(one_gemm):
    def build(x, gate, up):
        return op.multiply(
            silu(linear(op.reshape(x, (70, 64)), gate)), linear(op.reshape(x, (70, 64)), up)
        )

    one_gemm(build, bf16(2, 35, 64), bf16(136, 64), bf16(136, 64))


def test_a_gated_pair_of_halves(one_gemm):
    def build(x, w):
        both = bind(op.matmul(x, w))
        return op.multiply(silu(cut(both, 1, 0, 72)), cut(both, 1, 72, 144))

    one_gemm(build, f16(40, 64), f16(64, 144))


def test_weights_are_dequantised_as_they_load(one_gemm):
    def build(x, packed, scales):
        weights = op.multiply(op.reshape(op.astype(packed, "float16"), (80, 4, 32)), scales)
        return linear(x, op.reshape(weights, (80, 128)))

    one_gemm(build, f16(70, 128), ((80, 128), "int8"), f16(80, 4, 1))


def test_convolution_is_a_gemm_with_a_computed_operand(one_gemm):
    one_gemm(
        lambda x, w: nn.relu(nn.conv2d(x, w, padding=(1, 1))), f16(2, 5, 8, 8), f16(12, 5, 3, 3)
    )


@pytest.mark.parametrize(
    ("dtype", "out_dtype"),
    [("float32", None), ("float64", None), ("uint8", "int32"), ("int16", None)],
)
def test_other_types_are_exact_on_the_plain_loop(device, dtype, out_dtype):
    mod = module(lambda a, b: op.matmul(a, b, out_dtype), ((3, 70, 45), dtype), ((45, 66), dtype))
    assert "plain" in assert_fused(mod, kernels=["gemm"], device=device).kernels[0].schedules[0]


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_float32_uses_tensor_cores_only_when_asked(device, arch):
    a, b, target = uniform(70, 96), uniform(96, 72), target_for(arch, device)
    mod = module(op.matmul, a, b)
    assert "mma" in relax_fuse.explain(mod, target, tf32=True).kernels[0].schedules[0]
    pipeline = relax_fuse.get_pipeline(target, tf32=True)
    error = np.abs(
        relax_fuse.run(mod, [a, b], pipeline=pipeline, device=device, target=target) - a @ b
    )
    assert error.max() > 1e-5
    assert (error <= 2**-9 * (np.abs(a) @ np.abs(b))).all()


@pytest.mark.parametrize("weights", [(48, 200), (200, 48)])
def test_one_row_is_a_row_kernel(device, weights):
    def build(x, w):
        return nn.relu(op.matmul(x, w) if weights[0] == 200 else linear(x, w))

    assert_fused(module(build, f16(1, 200), f16(*weights)), kernels=["row"], device=device)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_int8_sums_are_exact_on_tensor_cores_beyond_what_a_float_holds(device, arch):
    a, b = (np.random.default_rng(n).integers(100, 128, (n, 1424), "int8") for n in (20, 67))
    b[::2] *= -1
    mod = module(lambda a, b: op.matmul(a, op.permute_dims(b), "int32"), a, b)
    target = target_for(arch, device)
    assert "mma" in relax_fuse.explain(mod, target).kernels[0].schedules[0]
    exact = a.astype("int32") @ b.astype("int32").T
    assert np.abs(exact).min() > 2**24
    np.testing.assert_array_equal(relax_fuse.run(mod, [a, b], device=device, target=target), exact)


def test_a_symbolic_m_picks_its_kernel_at_run_time(device):
    w = uniform(72, 64, dtype="float16")
    program = runner.build(module(linear, f16("m", 64), w), device=device)
    launched = set()
    for rows in (0, 1, 2, 64, 65, 512, 513):
        x = uniform(rows, 64, dtype="float16")
        np.testing.assert_allclose(
            program(x, w), x.astype("f4") @ w.astype("f4").T, rtol=2**-10, atol=1e-5
        )
        launched.update(program.launches or ())
    assert device == "cuda" or len(launched) == 4


@pytest.mark.parametrize("arch", ARCHITECTURES.values())
def test_one_token_of_a_symbolic_m_gets_a_thin_kernel(device, arch):
    def build(table, ids, gate, up):
        x = bind(op.take(table, ids, 0))
        return op.multiply(silu(linear(x, gate)), linear(x, up))

    mod = module(build, f16(9, 64), (("b", "s"), "int32"), f16(72, 64), f16(72, 64))
    table, gate, up = (uniform(n, 64, dtype="float16", seed=at) for at, n in enumerate([9, 72, 72]))
    inputs, target = [table, np.array([[7]], "int32"), gate, up], target_for(arch, device)
    (kernel,) = assert_fused(mod, inputs, kernels=["gemm"], device=device, target=target).kernels
    assert kernel.schedules[0].startswith("thin")
    assert "unread" not in kernel.undecided


def test_the_thin_kernel_of_a_symbolic_m_leaves_the_others_their_early_start():
    passes = relax_fuse.legalize_passes("nvidia/nvidia-h100")
    mod = tvm.transform.Sequential(passes)(module(linear, f16("m", 64), f16(72, 64)))
    (func,) = (func for func in mod.functions.values() if isinstance(func, tvm.tirx.PrimFunc))
    assert "tirx.kernel_launch_params" in func.attrs
    (thin,) = (s for s in func.body.seq if "// thin" in s.script(show_meta=True))
    assert "griddepcontrol.wait" in thin.script(show_meta=True)


def test_an_empty_sum_still_gets_its_epilogue(device):
    a, b, c = (
        uniform(5, 0, dtype="float16"),
        uniform(0, 8, dtype="float16"),
        uniform(8, dtype="float16"),
    )
    mod = module(lambda a, b, c: op.add(op.matmul(a, b), c), f16(5, "k"), f16("k", 8), c)
    np.testing.assert_array_equal(relax_fuse.run(mod, [a, b, c], device=device), np.tile(c, (5, 1)))


@pytest.mark.parametrize(
    "tiling",
    [
        Tiling(128, 256, ping_pong=False, cluster=2, band=2),
        Tiling(256, 128, ping_pong=False),
        Tiling(128, 192, ping_pong=False),
        Tiling(128, 128, ping_pong=True, cluster=2, band=2),
        Tiling(64, 256, ping_pong=True),
        Tiling(64, 64, ping_pong=True, cluster=2),
        Tiling(128, 128, ping_pong=False, slices=2),
        Tiling(64, 192, ping_pong=True, slices=3, whole_tiles=14),
        Tiling(208, 128, ping_pong=False, cluster=2, swapped=True),
        Tiling(112, 256, ping_pong=False, swapped=True),
        Tiling(80, 128, ping_pong=True, swapped=True),
    ],
    ids=str,
)
@pytest.mark.parametrize("gathers", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_hopper_tiling_over_several_waves(device, monkeypatch, tiling, gathers):
    monkeypatch.setattr(hopper_tiles, "choose", lambda *_: tiling)
    x, w = uniform(600, 328, dtype="float16"), uniform(328, 264, dtype="float16")
    ids = np.arange(600)[::-1] // 2 if gathers else np.arange(600)
    mod = module(lambda x, w, i: op.matmul(op.take(x, i, 0) if gathers else x, w), x, w, ids)
    target = target_for("sm_90a", device)
    assert str(tiling) in relax_fuse.explain(mod, target).kernels[0].schedules[-1]
    pipeline = relax_fuse.get_pipeline(target, sm_count=2)
    program = runner.build(mod, pipeline=pipeline, device=device, target=target)
    result = program(x, w, ids)
    np.testing.assert_allclose(result, x[ids].astype("f4") @ w.astype("f4"), rtol=2**-10, atol=1e-4)
    np.testing.assert_array_equal(program(x, w, ids), result)


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize(("word", "dtype"), [("uint8", "float16"), ("int32", "bfloat16")])
def test_int4_weights_are_unpacked_as_they_load(device, rows, word, dtype):
    per_word = 2 * np.dtype(word).itemsize

    def build(x, packed, scales):
        shifted = op.right_shift(
            op.expand_dims(packed, -1), relax.const(4 * np.arange(per_word), word)
        )
        levels = op.astype(op.bitwise_and(shifted, relax.const(15, word)), dtype)
        levels = op.reshape(op.subtract(levels, relax.const(8, dtype)), (532, 5, 64))
        return linear(x, op.reshape(op.multiply(levels, scales), (532, 320)))

    x, scales = uniform(rows, 320, dtype=dtype), uniform(532, 5, 1, dtype=dtype)
    packed = np.random.default_rng(0).integers(0, 256, (532, 160), "uint8").view(word)
    mod = module(build, x, packed, scales)
    assert_fused(mod, [x, packed, scales], kernels=["row" if rows == 1 else "gemm"], device=device)


def test_a_gated_pair_with_weights_in_two_layouts_on_ampere(device):
    def build(x, gate, up):
        return op.nn.relu(op.matmul(x, op.permute_dims(gate))) * op.matmul(x, up)

    mod = module(build, *((shape, "float16") for shape in ((96, 32), (32, 32), (32, 32))))
    assert_fused(mod, kernels=["gemm"], device=device, target={"kind": "cuda", "arch": "sm_80"})


def test_many_tiny_products_leave_the_tensor_cores_alone(device):
    spec = ((8192, 3, 3), "float16")
    assert_fused(module(op.matmul, spec, spec), kernels=["row"], device=device)


@pytest.mark.parametrize(
    ("build", "specs", "packed"),
    [
        (linear, [f16(256, 1027), f16(257, 1027), f16(257)], 2),
        (
            lambda x, w: nn.conv1d(x, w, strides=2, padding=1),
            [bf16(3, 1, 1112), bf16(256, 1, 192)],
            1,
        ),
        pytest.param(op.matmul, [f16(2, 256, 520), f16(2, 520, 261)], 1, marks=pytest.mark.slow),
    ],
    ids=["ragged k", "windows", "ragged n of a batch"],
)
def test_an_operand_that_tma_cannot_load_is_packed_once(device, build, specs, packed):
    target = target_for("sm_90a", device)
    report = assert_fused(module(build, *specs), kernels=["gemm"], device=device, target=target)
    *packing, product = report.kernels[0].schedules
    assert ["packed" in schedule for schedule in packing] == [True] * packed
    assert "mapped and mapped" in product


def test_a_last_wave_that_is_mostly_empty_is_sliced():
    # A left operand along M cannot have a height that fits instead.
    mod = module(lambda x, w: linear(op.permute_dims(x), w), f16(16384, 2176), f16(2048, 16384))
    (kernel,) = relax_fuse.explain(mod, "nvidia/nvidia-h100", sm_count=132).kernels
    assert ["slices in the last wave" in x for x in kernel.schedules] == [False, True]


def test_a_long_run_of_small_tiles_keeps_its_cluster():
    def build(x, gate, up):
        return silu(linear(x, gate)) * linear(x, up)

    mod = module(build, f16(2048, 4096), f16(14336, 4096), f16(14336, 4096))
    (schedule,) = relax_fuse.explain(mod, "nvidia/nvidia-h100", sm_count=132).kernels[0].schedules
    assert "clusters of 2" in schedule


@pytest.mark.parametrize(("depth", "is_shared"), [(1000, True), (1024, False)])
def test_rows_that_straddle_lines_of_the_cache_are_shared_in_a_cluster(depth, is_shared):
    mod = module(linear, f16(1000, depth), f16(1000, depth))
    (schedule,) = relax_fuse.explain(mod, "nvidia/nvidia-h100", sm_count=132).kernels[0].schedules
    assert ("clusters of 2" in schedule) == is_shared


def test_quantised_weights_are_unpacked_once_for_many_rows_of_a_symbolic_m(device, monkeypatch):
    monkeypatch.setattr(packing, "_FEWEST_TERMS", 1)
    w = np.random.default_rng(0).integers(-128, 128, (24, 64), "int8")
    mod = module(lambda x, w: linear(x, op.astype(w, "float16")), f16("m", 64), w)
    program = runner.build(mod, device=device, target=target_for("sm_90a", device))
    for rows, launches in ((512, 1), (513, 2)):
        x = uniform(rows, 64, dtype="float16")
        np.testing.assert_allclose(program(x, w), x.astype("f4") @ w.T, rtol=2**-10, atol=1e-3)
        assert device == "cuda" or len(program.launches) == launches


def test_a_few_tiles_share_k_out_in_a_cluster(device):
    mod = module(linear, f16(24, 2112), f16(72, 2112), f16(72))
    (kernel,) = assert_fused(mod, device=device, target=target_for("sm_90a", device)).kernels
    assert "k in 4 slices" in kernel.schedules[0]


def test_products_of_one_input_share_a_launch_whatever_their_widths(device):
    def build(x, q, k, v, bias):
        return linear(x, q, bias), nn.relu(linear(x, k)), linear(x, v)

    mod = module(build, f16(70, 72), f16(200, 72), f16(24, 72), f16(64, 72), f16(200))
    (kernel,) = assert_fused(mod, device=device, target=target_for("sm_90a", device)).kernels
    assert len(kernel.schedules) == 1 and "3 products in one launch" in kernel.schedules[0]


def test_a_deep_product_with_few_tiles_splits_k_in_a_fixed_order(device):
    mod = module(lambda x, w, b: nn.relu(linear(x, w, b)), f16(16, 8192), f16(64, 8192), f16(64))
    report = assert_fused(mod, kernels=["gemm"], device=device)
    products, total = report.kernels[0].schedules
    assert "tiles" in products and "across memory" in total


def test_without_tensor_cores_a_far_shallower_product_is_split(device):
    specs = ((40, 1100), "float32"), ((50, 1100), "float32"), ((50,), "float32")
    mod = module(lambda x, w, b: nn.relu(linear(x, w, b)), *specs)
    products, _ = assert_fused(mod, kernels=["gemm"], device=device).kernels[0].schedules
    assert products.startswith("plain")


@pytest.mark.parametrize(("columns", "sums"), [(132, "float32"), (200, "float16")])
def test_wide_results_are_stored_in_runs_of_four(one_gemm, columns, sums):
    def build(x, w, b):
        return op.astype(op.matmul(x, op.permute_dims(w), sums), "float32") + b

    one_gemm(build, f16(70, 64), f16(columns, 64), ((columns,), "float32"))


@pytest.mark.parametrize(
    ("batch", "depth"), [(3, 8200), pytest.param(40, 8192, marks=pytest.mark.slow)]
)
def test_a_split_gated_pair_of_a_batch(device, batch, depth):
    def build(x, gate, up):
        return nn.relu(op.matmul(x, gate)) * op.matmul(x, up)

    mod = module(build, f16(batch, 2, depth), f16(batch, depth, 8), f16(batch, depth, 8))
    schedules = assert_fused(mod, kernels=["gemm"], device=device).kernels[0].schedules
    # Its slices are added up by a second launch, or else within a cluster.
    assert len(schedules) == 2 if batch == 3 else "k in 2 slices" in schedules[0]


@pytest.mark.parametrize(("rows", "cluster"), [(137, 1), ("m", 1), (264, 2)])
def test_a_short_last_tile_loads_only_its_rows(device, monkeypatch, rows, cluster):
    tiling = Tiling(128, 128, ping_pong=False, cluster=cluster)
    monkeypatch.setattr(hopper_tiles, "choose", lambda *_: tiling)
    mod, target = module(linear, f16(rows, 128), f16(136, 128)), target_for("sm_90a", device)
    assert_fused(mod, kernels=["gemm"], device=device, target=target)
    source = runner.build(mod, device="emulator", target=target).cuda_source
    assert "a = gemm::mapped_up_to" in source
    assert ("b = gemm::mapped_up_to" in source) == (cluster == 1)
