"""Routing, grouped products and whole layers. No two sizes are equal, so swapped axes show."""

import numpy as np
import pytest
import tvm
from support.graphs import bind, module, uniform
from support.layers import cut, nn, op, silu
from support.targets import WIDE_WARPS, target_for

import relax_fuse
from relax_fuse import ops, runner
from relax_fuse.testing import assert_fused


def draw_ids(tokens, choices, experts):
    """Some entries are dropped, and expert 1 is empty."""
    ids = np.random.default_rng(tokens).integers(-1, experts, (tokens, choices))
    return np.where(ids == 1, 0, ids).astype("int32")


def routed(ids, experts, alignment, capacity):
    entries = np.argsort(ids.ravel(), kind="stable")
    entries = entries[ids.ravel()[entries] >= 0]
    owners = ids.ravel()[entries]
    real = np.bincount(owners, minlength=experts)
    count = -(-real // alignment) * alignment
    start = np.cumsum(count) - count
    slots = start[owners] + np.arange(entries.size) - (np.cumsum(real) - real)[owners]
    slot_of, maps = np.full(ids.size, -1), np.full((3, capacity), -1)
    slot_of[entries], maps[:, slots] = slots, (owners, entries // ids.shape[1], entries)
    return slot_of.reshape(ids.shape), *maps, start, start + count, count


def assert_routes(program, ids, experts, alignment):
    maps = program(ids)
    for actual, expected in zip(maps, routed(ids, experts, alignment, maps[1].size), strict=True):
        np.testing.assert_array_equal(actual, expected)


class TestRouting:
    @pytest.mark.parametrize(("experts", "alignment"), [(7, 4), (1024, 1), (60, 128)])
    def test_any_number_of_tokens(self, device, experts, alignment):
        mod = module(lambda i: tuple(ops.route(i, experts, alignment)), (("t", 3), "int32"))
        program = runner.build(mod, device=device)
        for tokens in (0, 1, 37, 1365, 1366):
            assert_routes(program, draw_ids(tokens, 3, experts), experts, alignment)
        assert_routes(program, np.full((700, 3), experts - 1, "int32"), experts, alignment)

    @pytest.mark.parametrize("pipeline", ["fused", "unfused"])
    def test_a_larger_capacity_is_padding(self, device, pipeline):
        ids = draw_ids(21, 2, 5).astype("int64")
        mod = module(lambda i: tuple(ops.route(i, 5, 8, capacity=100)), ids)
        assert_routes(runner.build(mod, pipeline=pipeline, device=device), ids, 5, 8)

    @pytest.mark.parametrize("tokens", [300, 2100])
    def test_at_64_lanes(self, tokens):
        ids = draw_ids(tokens, 2, 70)
        mod = module(lambda i: tuple(ops.route(i, 70, 16)), ids)
        assert_routes(runner.build(mod, device="emulator", target=WIDE_WARPS), ids, 70, 16)


class TestTopK:
    def test_a_router_is_one_kernel(self, device):
        def build(logits):
            top = bind(op.topk(nn.softmax(logits), 6, dtype="int32"))
            return op.divide(top[0], op.sum(top[0], -1, keepdims=True)), top[1]

        assert_fused(module(build, (("t", 160), "float32")), kernels=["row"], device=device)

    @pytest.mark.parametrize("largest", [True, False])
    def test_ties_go_to_the_first_in_a_total_order(self, device, largest):
        x = np.array(
            [[1, -np.inf, np.nan, 1, -2, np.inf, -2], [-0.0, 0, -1, 0, 1, 1, -0.0]], "float16"
        )
        mod = module(lambda x: op.topk(x, 4, largest=largest, dtype="int64"), x)
        values, places = relax_fuse.run(mod, [x], device=device)
        wanted = [[2, 5, 0, 3], [4, 5, 1, 3]] if largest else [[1, 4, 6, 0], [2, 0, 6, 1]]
        assert places.tolist() == wanted
        np.testing.assert_array_equal(values, np.take_along_axis(x, places, 1))


def layer_inputs(tokens, dtype, experts=5, hidden=72, width=40):
    return [
        uniform(tokens, hidden, dtype=dtype),
        draw_ids(tokens, 3, experts),
        uniform(tokens, 3, dtype=dtype),
        (uniform(experts, 2 * width, hidden) / 4).astype(dtype),
        (uniform(experts, hidden, width) / 4).astype(dtype),
    ]


def layer_in_numpy(x, ids, weights, gate_up, down):
    x, weights, gate_up, down = (array.astype("f8") for array in (x, weights, gate_up, down))
    gate, up = np.split(np.einsum("tjnk,tk->tjn", gate_up[ids], x), 2, -1)
    y = np.einsum("tjnk,tjk->tjn", down[ids], gate / (1 + np.exp(-gate)) * up)
    return np.einsum("tj,tjn->tn", weights * (ids >= 0), y)


class TestLayer:
    @pytest.mark.parametrize(
        "arch", ["sm_90a", pytest.param("sm_80", marks=pytest.mark.slow), "sm_75"]
    )
    def test_four_kernels_that_skip_padding(self, device, arch):
        inputs = layer_inputs(90, "bfloat16")
        kinds, target = ["routing", "gemm", "gemm", "row"], target_for(arch, device)
        report = assert_fused(
            module(ops.moe_layer, *inputs), inputs, kernels=kinds, device=device, target=target
        )
        assert {"take", "nn.silu"} <= set(report.kernels[1].ops)
        assert arch == "sm_75" or all(
            "padding skipped" in k.schedules[0] for k in report.kernels[1:3]
        )

    @pytest.mark.parametrize("repeatable", [True, False])
    def test_any_number_of_tokens(self, device, repeatable):
        x, ids, weights, *experts = layer_inputs(1, "float16")
        specs = [(("t", *array.shape[1:]), array.dtype) for array in (x, ids, weights)]
        mod = module(lambda *a: ops.moe_layer(*a, repeatable=repeatable), *specs, *experts)
        kinds = [kernel.kind for kernel in relax_fuse.explain(mod).kernels]
        assert kinds == ["routing", "gemm", "gemm", "row" if repeatable else "pointwise"]
        program = runner.build(mod, device=device)
        for tokens in (0, 1, 200):
            inputs = layer_inputs(tokens, "float16")
            result = program(*inputs)
            np.testing.assert_allclose(result, layer_in_numpy(*inputs), atol=3e-3)
            assert not repeatable or np.array_equal(program(*inputs), result)

    @pytest.mark.gpu
    def test_under_cuda_graph_capture(self):
        inputs = layer_inputs(1500, "float16")
        with tvm.transform.PassContext(config={"relax.backend.use_cuda_graph": True}):
            program = runner.build(module(ops.moe_layer, *inputs), device="cuda")
        for shift in range(3):
            inputs[1] = np.roll(inputs[1], shift)
            np.testing.assert_allclose(program(*inputs), layer_in_numpy(*inputs), atol=3e-3)


class TestGroupedProducts:
    @staticmethod
    def grouped(x, ids, weights):
        routing = ops.route(ids, 5, 128)
        return ops.grouped_matmul(ops.dispatch(x, routing.token_of), weights, routing.expert_of)

    @pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
    def test_padding_that_is_returned_gets_the_epilogue_of_zero(self, device, arch):
        x, ids, _, weights, _ = layer_inputs(30, "float16")
        mod = module(lambda *args: op.exp(self.grouped(*args)), x, ids, weights)
        report = assert_fused(
            mod, [x, ids, weights], kernels=2, device=device, target=target_for(arch, device)
        )
        assert "padding zeroed" in report.kernels[1].schedules[0]

    def test_a_flipped_result_is_not_judged_by_first_rows(self, device):
        x, ids, _, weights, _ = layer_inputs(30, "float16")
        mod = module(lambda *args: op.flip(self.grouped(*args), 0), x, ids, weights)
        assert_fused(mod, [x, ids, weights], device=device)

    @pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
    def test_nothing_of_a_masked_row_is_read(self, device, arch):
        x, weights = uniform(4, 200, 48, dtype="bfloat16"), uniform(4, 72, 48, dtype="bfloat16")
        rows = np.array([130, 0, 200, 1], "int32")
        x[np.arange(200) >= rows[:, None]] = np.nan
        mod = module(ops.masked_matmul, x, weights, rows)
        report = assert_fused(
            mod,
            [x, weights, rows],
            kernels=["gemm"],
            device=device,
            target=target_for(arch, device),
        )
        assert "copied" in report.kernels[0].schedules[0]

    @pytest.mark.parametrize("most", [150, "m"])
    def test_masked_rows_may_lie_in_a_view_and_counts_out_of_range(self, device, most):
        def build(x, weights, rows):
            return ops.masked_matmul(cut(x, 2, 16, 80), weights, rows)

        x, weights = uniform(5, 150, 88, dtype="float16"), uniform(5, 40, 64, dtype="float16")
        rows = np.array([3, -7, 2**40, 129, 151])
        is_live = (np.arange(150) < rows[:, None])[..., None]
        expected = np.where(is_live, x[..., 16:80], 0).astype("f8") @ weights.swapaxes(1, 2)
        mod = module(build, ((5, most, 88), "float16"), weights, rows)
        target = target_for("sm_90a", device)
        pipeline = relax_fuse.get_pipeline(target, out_of_range="trap")
        program = runner.build(mod, pipeline=pipeline, device=device, target=target)
        assert "operands copied" in relax_fuse.explain(mod, target).kernels[0].schedules[0]
        result = program(np.where(is_live, x, np.float16("nan")), weights, rows)
        np.testing.assert_allclose(result, expected, rtol=2**-10, atol=1e-5)

    def test_block_scaled_fp8(self, device):
        def build(x, x_scales, ids, weights, weight_scales):
            routing = ops.route(ids, 3, 64)
            rows = ops.dequantise(*(ops.dispatch(t, routing.token_of) for t in (x, x_scales)))
            return ops.grouped_matmul(
                rows, ops.dequantise(weights, weight_scales), routing.expert_of, 64, "bfloat16"
            )

        fp8 = "float8_e4m3fn"
        specs = (
            ((50, 256), fp8),
            ((50, 2), "float32"),
            ((50, 2), "int32"),
            ((3, 384, 256), fp8),
            ((3, 3, 2), "float32"),
        )
        report = assert_fused(
            module(build, *specs),
            kernels=["routing", "gemm"],
            device=device,
            target=target_for("sm_90a", device),
        )
        assert "fp8" in report.kernels[1].schedules[0]

    def test_block_scaled_fp4_through_the_load(self, device):
        def build(x, packed, exponents, rows):
            return ops.masked_matmul(
                x, ops.dequantise(ops.unpack_fp4(packed), exponents, "bfloat16"), rows
            )

        generator = np.random.default_rng(0)
        packed = generator.integers(0, 256, (3, 40, 48), "uint8")
        exponents = generator.integers(120, 130, (3, 40, 3), "uint8")
        inputs = [uniform(3, 20, 96, dtype="bfloat16"), packed, exponents, np.array([20, 20, 20])]
        mod = module(build, *inputs)
        assert_fused(mod, inputs, kernels=["gemm"], device=device)
        codes = np.stack([packed & 15, packed >> 4], -1).reshape(3, 40, 96)
        weights = codes.view("float4_e2m1fn").astype("f8") * np.repeat(
            2.0 ** (exponents - 127.0), 32, -1
        )
        result = relax_fuse.run(mod, inputs, device=device).astype("f8")
        np.testing.assert_allclose(
            result, inputs[0].astype("f8") @ weights.swapaxes(1, 2), rtol=2**-8, atol=1e-4
        )


def test_weights_indexed_by_each_tokens_choices_are_grouped(device):
    def build(weights, ids, x):
        return op.matmul(x, op.index_tensor(weights, [ids]))

    specs = ((4, 64, 64), "float16"), ((24, 2), "int32"), ((24, 1, 1, 64), "float16")
    mod = module(build, *specs)
    assert "routing" in [kernel.kind for kernel in relax_fuse.explain(mod).kernels]
    assert_fused(mod, device=device)


@pytest.mark.parametrize(
    ("tokens", "kinds"), [(3, ["row"]), (70, ["pointwise", "routing", "gemm", "pointwise"])]
)
@pytest.mark.parametrize("side", ["left", "right", "right, transposed"])
def test_gathered_weights_are_never_materialised(device, tokens, kinds, side):
    def build(weights, ids, x):
        gathered = op.take(weights, ids, 0)
        if side == "left":
            return silu(op.matmul(gathered, op.expand_dims(x, -1)))
        gathered = gathered if side == "right" else op.permute_dims(gathered, [0, 2, 1])
        return silu(op.matmul(op.expand_dims(x, 1), gathered))

    shape = (6, 64, 40) if side == "right" else (6, 40, 64)
    mod = module(build, (shape, "float16"), ((tokens,), "int64"), ((tokens, 64), "float16"))
    assert_fused(mod, kernels=kinds, device=device)
