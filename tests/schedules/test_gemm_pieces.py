"""Products that are reduced along their columns in the epilogue, and never stored."""

import numpy as np
import pytest
from support.graphs import bind, module, uniform
from support.layers import linear, nn, op
from support.nvidia import NO_LOCAL_MEMORY, assert_holds_kernels, cuda_source
from support.targets import WIDE_WARPS, target_for
from tvm import relax

from relax_fuse import runner, transform
from relax_fuse.checker.fuzz.generate import generate
from relax_fuse.emulator import KernelFault
from relax_fuse.guard.findings import GuardError
from relax_fuse.plan import pieces
from relax_fuse.schedules.gemm import thin_tiles
from relax_fuse.schedules.gemm.pieces import _Work
from relax_fuse.testing import assert_fused


@pytest.fixture
def any_size_pays(monkeypatch):
    monkeypatch.setattr(pieces, "CACHED_ELEMENTS_PER_SM", 1)


def wide(x):
    return bind(op.astype(x, "float32"))


def log_probability(x, w, targets):
    return op.gather_elements(nn.log_softmax(wide(linear(x, w))), targets, 1)


def cross_entropy(x, w, targets):
    return nn.nll_loss(nn.log_softmax(wide(linear(x, w))), op.reshape(targets, (-1,)))


def log_sum_exp(scores):
    peak = bind(op.max(scores, -1, keepdims=True))
    base = bind(op.where(op.isfinite(peak), peak, relax.const(0, "float32")))
    return op.log(op.sum(op.exp(scores - base), -1, keepdims=True)) + base


def head(rows, columns, depth=16, dtype="bfloat16", picks=1):
    return ((rows, depth), dtype), ((columns, depth), dtype), ((rows, picks), "int64")


def buffers(mod):
    return [tensor.name for tensor in transform.plan_module(mod)["main"].buffers]


def is_in_pieces(mod):
    return any(name.endswith("_pieces") for name in buffers(mod))


def assert_reduced(mod, device, inputs=None, **options):
    assert is_in_pieces(mod)
    assert_fused(mod, inputs, device=device, **options)


def call(mod, device, *inputs):
    return runner.build(mod, device=device)(*inputs)


@pytest.mark.parametrize("rows", [4096, "m"])
@pytest.mark.parametrize("columns", [128256, 50257])
@pytest.mark.parametrize("build", [log_probability, cross_entropy])
def test_a_vocabularys_logits_are_never_stored(build, rows, columns):
    plan = transform.plan_module(module(build, *head(rows, columns, 2048)))["main"]
    widths = {extent.constant or 0 for tensor in plan.buffers for extent in tensor.shape[1:]}
    assert max(widths) == -(-columns // 64)
    assert not any("product" in refusal.reason for refusal in plan.refusals)


def test_a_top_k_of_few_logits_stores_only_the_best_of_each_piece(compile_cuda):
    def top(k):
        return module(lambda x, w, _: op.topk(linear(x, w), k), *head(4096, 50257, 768))

    plan = transform.plan_module(top(5))["main"]
    assert max(tensor.size.constant for tensor in plan.buffers) == 4096 * 786 * 5
    assert not is_in_pieces(top(50))
    assert_holds_kernels(
        compile_cuda(cuda_source([top(5)], "sm_90a"), "sm_90a", NO_LOCAL_MEMORY), 2
    )


def entropy(scores):
    logs = bind(nn.log_softmax(scores))
    return op.sum(op.exp(logs) * logs, -1)


STORED = {
    "is returned": lambda y: (y, op.max(y, -1)),
    "is normalised": nn.softmax,
    "is summed down its columns": lambda y: op.sum(y, 0),
    "is measured twice": entropy,
    "is picked from by its own argmax": lambda y: op.gather_elements(y, op.argmax(y, 1, True), 1),
    "has a rounded gap to its peak": lambda y: op.sum(
        op.exp(op.astype(y - op.max(y, -1, keepdims=True), "float16")), -1
    ),
}


@pytest.mark.parametrize("reader", STORED.values(), ids=STORED)
def test_other_readers_get_the_whole_product(reader):
    mod = module(lambda x, w, _: reader(wide(linear(x, w))), *head(4096, 50257))
    assert not is_in_pieces(mod)


def test_a_product_that_stays_in_the_cache_is_stored():
    assert not is_in_pieces(module(log_probability, *head(256, 4096)))


def test_few_long_rows_are_still_split_where_the_epilogue_cannot_take_them():
    mod = module(lambda x, w, _: entropy(wide(linear(x, w))), *head("m", 256_000))
    assert any(name.endswith("_parts") for name in buffers(mod))


def test_the_guard_notices_picks_that_are_not_stored(monkeypatch):
    monkeypatch.setattr(_Work, "_pick", lambda *_: None)
    with pytest.raises(GuardError, match="nothing stores"):
        transform.FuseKernels("nvidia/nvidia-h100")(module(log_probability, *head(4096, 50257)))


def test_the_fuzzer_draws_such_graphs():
    assert is_in_pieces(transform.Normalize()(generate(683)[0].module()))


def test_a_real_head_keeps_its_sums_in_registers(compile_cuda):
    source = cuda_source([module(cross_entropy, *head(4096, 50257, 768))], "sm_90a")
    assert_holds_kernels(compile_cuda(source, "sm_90a", NO_LOCAL_MEMORY), 3)


@pytest.mark.usefixtures("any_size_pays")
class TestOnSmallShapes:
    @pytest.mark.parametrize(
        ("arch", "dtype", "columns"),
        [("sm_90a", "bfloat16", 203), ("sm_80", "float16", 136), ("sm_90a", "float32", 130)],
    )
    def test_each_main_loop_over_ragged_extents(self, device, arch, dtype, columns):
        mod = module(log_probability, *head(70, columns, dtype=dtype))
        assert_reduced(mod, device, kernels=["gemm", "row"], target=target_for(arch, device))

    @pytest.mark.slow
    def test_wide_warps(self):
        mod = module(log_probability, *head(70, 130))
        assert_reduced(mod, "emulator", target=WIDE_WARPS)

    def test_a_loss_over_any_number_of_rows(self, device):
        mod = module(cross_entropy, *head("m", 150))
        built = runner.build(mod, device=device)
        w = np.round(4 * uniform(150, 16)).astype("bfloat16")
        for rows in (1, 16, 17, 70):
            x = np.round(2 * uniform(rows, 16)).astype("bfloat16")
            targets = np.arange(rows) * 149 % 150
            targets[2::3] = -100
            scores = x.astype("f8") @ w.astype("f8").T
            losses = np.logaddexp.reduce(scores, 1) - scores[np.arange(rows), targets]
            expected = losses[targets != -100].mean()
            np.testing.assert_allclose(built(x, w, targets[:, None]), expected, rtol=1e-5)

    def test_each_token_predicts_the_next_with_smoothed_labels(self, device):
        def build(x, w, tokens):
            length = x.ty.shape[1]
            logits = op.strided_slice(wide(linear(x, w)), [1], [0], [length - 1], None, True)
            logs = bind(nn.log_softmax(op.reshape(bind(logits), (-1, 72))))
            following = op.strided_slice(tokens, [1], [1], [length], None, True)
            return op.gather_elements(logs, op.reshape(bind(following), (-1, 1)), 1), op.sum(
                logs, -1
            )

        mod = module(build, ((3, "s", 16), "float32"), ((72, 16), "float32"), ((3, "s"), "int64"))
        assert is_in_pieces(mod)
        built, w = runner.build(mod, device=device), uniform(72, 16)
        for length in (1, 2, 25):
            x, tokens = uniform(3, length, 16), np.arange(3 * length).reshape(3, length) * 5 % 72
            tokens[:, 0] = 10**12  # No row predicts these, so they are never checked.
            scores = (x[:, :-1].astype("f8") @ w.T).reshape(-1, 72)
            logs = scores - np.logaddexp.reduce(scores, 1, keepdims=True)
            picked, total = built(x, w, tokens)
            following = tokens[:, 1:].reshape(-1, 1)
            np.testing.assert_allclose(picked, np.take_along_axis(logs, following, 1), rtol=1e-5)
            np.testing.assert_allclose(total, logs.sum(1), rtol=1e-5)

    def test_statistics_of_a_batch_with_the_readers_own_operands(self, device):
        def build(x, w, scales, shifts):
            y = wide(op.matmul(x, w))
            tilted = bind(y * scales + shifts)
            return op.mean(y, -1), op.variance(y, -1), op.min(tilted, -1), op.argmin(tilted, -1)

        operands = ((2, 66, 16), "float16"), ((2, 16, 100), "float16")
        assert_reduced(module(build, *operands, ((66, 1), "float32"), ((100,), "float32")), device)

    def test_infinities_nans_and_ties(self, device):
        def build(x, w, bias):
            y = bind(wide(linear(x, w)) + bias)
            return log_sum_exp(y), op.argmax(y, -1), op.max(y, -1), op.sum(nn.log_softmax(y), -1)

        x, w = np.zeros((66, 16), "float16"), uniform(131, 16, dtype="float16")
        bias = np.round(2 * uniform(66, 131))
        bias[0], bias[1, :128], bias[2, 64:], bias[3, 70] = -np.inf, -np.inf, -np.inf, np.inf
        bias[4, [90, 130]], bias[5], bias[6, 100:] = np.nan, -3e38, 3e38
        mod = module(build, x, w, bias)
        assert is_in_pieces(mod)
        total, first, peak, logs = call(mod, device, x, w, bias)
        with np.errstate(invalid="ignore"):
            np.testing.assert_allclose(total[:, 0], np.logaddexp.reduce(bias.astype("f8"), 1), 1e-6)
            gaps = bias.astype("f8") - bias.max(1, keepdims=True)
            expected = (gaps - np.log(np.exp(gaps).sum(1, keepdims=True))).sum(1)
        with np.errstate(over="ignore"):
            np.testing.assert_allclose(logs, expected.astype("f4"), 1e-6)
        np.testing.assert_array_equal(first, bias.argmax(1))
        np.testing.assert_array_equal(peak, bias.max(1))

    @pytest.mark.parametrize(
        ("dtype", "k", "largest"),
        [
            ("float16", 5, True),
            pytest.param("bfloat16", 8, False, marks=pytest.mark.slow),
            pytest.param("float32", 2, True, marks=pytest.mark.slow),
        ],
    )
    def test_a_top_k_is_that_of_a_stable_sort(self, device, dtype, k, largest):
        def build(x, w, scores):
            return op.topk(op.astype(linear(x, w), dtype) * scores, k, largest=largest)

        # The last piece has fewer than k columns.
        x, w = np.full((66, 16), 0.25, "float16"), np.full((4098, 16), 0.25, "float16")
        scores = np.round(600 * uniform(66, 4098))
        scores[0], scores[1], scores[2], scores[3] = -np.inf, np.inf, np.nan, 0.0
        scores[3, 1::2], scores[4, [7, 4097]], scores[5, [9, 70]] = -0.0, -np.nan, (np.inf, -np.inf)
        scores[6, -2:], scores[7, -2:], scores[8, 64:80], scores[9, 64:80] = 999, -999, 999, -999
        scores = scores.astype(dtype)
        mod = module(build, x, w, scores)
        assert is_in_pieces(mod)
        values, places = call(mod, device, x, w, scores)
        keys = np.nan_to_num(scores.astype("f8"), nan=2e9, posinf=1e9, neginf=-1e9)
        order = np.argsort(-keys if largest else keys, 1, kind="stable")[:, :k]
        expected = np.take_along_axis(scores, order, 1)
        np.testing.assert_array_equal(places, order)
        np.testing.assert_array_equal(values.astype("f4"), expected.astype("f4"))
        assert values[3].tobytes() == expected[3].tobytes()

    def test_a_variance_far_from_zero_keeps_its_digits(self, device):
        x, w = np.zeros((66, 16), "float16"), uniform(203, 16, dtype="float16")
        bias = uniform(66, 203) + np.float32(3e3)
        bias[0], bias[1] = 0.1, 1e30 * uniform(203)
        mod = module(lambda x, w, b: op.variance(wide(linear(x, w)) + b, -1), x, w, bias)
        assert is_in_pieces(mod)
        result = call(mod, device, x, w, bias)
        assert 0 <= result[0] < 1e-15 and result[1] == np.inf
        np.testing.assert_allclose(result[2:], bias[2:].astype("f8").var(1), rtol=2e-6)

    def test_picks_keep_their_bits_and_their_check(self, device):
        def build(x, w, targets):
            y = bind(linear(x, w))
            best = bind(op.max(y, 1, keepdims=True))
            return op.gather_elements(y, targets, 1), best

        mod = module(build, *head(66, 131, picks=2))
        assert is_in_pieces(mod)
        x, w = uniform(66, 16, dtype="bfloat16"), uniform(131, 16, dtype="bfloat16")
        whole = call(module(linear, x, w), device, x, w)
        targets = np.stack([whole.astype("f4").argmax(1), -1 - np.arange(66)], 1)
        built = runner.build(mod, device=device)
        picked, best = built(x, w, targets)
        assert picked.tobytes() == np.take_along_axis(whole, targets, 1).tobytes()
        assert best.tobytes() == picked[:, 0].tobytes()
        if device == "emulator":
            targets[65, 1] = 131
            with pytest.raises(KernelFault, match="index 131 is out of range"):
                built(x, w, targets)

    def test_rows_that_a_concatenation_adds_are_not_the_products(self, device):
        def build(x, w, more):
            return op.max(op.concat([linear(x, w), more]), -1)

        assert_fused(module(build, *head(66, 72)[:2], ((5, 72), "bfloat16")), device=device)

    def test_a_row_that_reads_the_product_under_a_condition_and_without(self, device):
        def build(x, w):
            y = wide(linear(x, w))
            lower = op.strided_slice(y, [0], [33], [66])
            return op.sum(nn.pad(lower, [33, 0, 0, 0], pad_value=1.0) + y, -1)

        assert_reduced(module(build, *head(66, 72)[:2]), device)

    def test_the_product_waits_for_targets_that_another_kernel_makes(self, device):
        def build(x, w, teacher):
            logs = bind(nn.log_softmax(wide(linear(x, w))))
            targets = bind(op.argmax(teacher, 1, keepdims=True))
            return op.gather_elements(logs, targets, 1), op.sum(targets)

        assert_reduced(module(build, *head(66, 72)[:2], ((66, 72), "float32")), device)

    @pytest.mark.slow
    def test_greedy_decoding_keeps_its_norm_in_the_thin_kernel(self, device, monkeypatch):
        monkeypatch.setattr(thin_tiles, "_FEWEST_WEIGHTS_FOR_RANGES", 1)

        def build(x, scale, w):
            return op.argmax(linear(nn.rms_norm(x, scale, -1), w), -1)

        mod = module(build, (("m", 64), "float16"), ((64,), "float16"), ((520, 64), "float16"))
        assert_reduced(mod, device, kernels=["gemm", "row"])

    @pytest.mark.slow
    def test_it_shares_a_launch_with_a_product_that_is_stored(self, device):
        def build(x, w, targets, other):
            return log_probability(x, w, targets), linear(x, other)

        mod = module(build, *head("m", 136, 64), ((72, 64), "bfloat16"))
        assert_reduced(mod, device, kernels=["gemm", "row"])

    @pytest.mark.slow
    def test_the_checker_decides_long_rows(self, device):
        def build(x, w, targets):
            y = wide(linear(x, w))
            logs = bind(nn.log_softmax(y))
            return op.gather_elements(logs, targets, 1), op.mean(logs, -1), op.variance(y, -1)

        assert_reduced(module(build, *head(65, 8201)), device)

    @pytest.mark.slow
    def test_pytorchs_shifted_loss_at_any_length(self, device):
        torch = pytest.importorskip("torch")
        from support.pytorch_helpers import assert_same_results

        def function(x, w, tokens):
            logits = (x @ w.T)[:, :-1].reshape(-1, 72)
            loss = torch.nn.functional.cross_entropy(logits, tokens[:, 1:].reshape(-1))
            return {"loss": loss, "guesses": logits.argmax(-1)}

        def inputs(length):
            return torch.randn(3, length, 16), torch.randn(72, 16), torch.randint(72, (3, length))

        torch.manual_seed(0)
        length = {1: torch.export.Dim.DYNAMIC}
        assert_same_results(function, inputs(30), device, (length, None, length), [inputs(4)])
