"""PyTorch models import with their dtypes intact and give PyTorch's results."""

import gc
import sys

import numpy as np
import pytest
import tvm
from support.pytorch_helpers import Function, assert_same_results, dtype_name, to_numpy, torch
from tvm import relax

from relax_fuse import explain
from relax_fuse.checker.shapes import trial_sizes
from relax_fuse.errors import UsageError
from relax_fuse.frontend.pytorch import from_torch
from relax_fuse.runner import build, run

F = torch.nn.functional


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_elementwise_ops_promote_as_in_pytorch(device):
    def ops(half, single, whole):
        return {
            "a number that no half holds": half * 1e-8 * 1e5,
            "a scalar tensor": half * single.flatten()[0],
            "integer times float": whole * 0.5,
            "true division": whole / 2,
            "floor division": whole // 2,
            "truncating division": torch.div(whole, 2, rounding_mode="trunc"),
            "remainder": whole % 3,
            "fmod": torch.fmod(single, 0.75),
            "alpha": torch.add(single, whole, alpha=2),
            "reversed": 1 - half,
            "comparison": whole > -0.5,
            "booleans": ~((half > 0) & (whole > 0)) | ((half > 1) == (single > 1)),
            "tensor bounds": half.clamp(min=-single.abs(), max=single.abs()),
            "integer bound": whole.clamp(max=1),
            "where": torch.where(whole > 0, half, single),
            "function of integers": whole.sin(),
            "cube": half**3,
        }

    args = torch.randn(4, 6).half(), torch.randn(4, 6), torch.randint(-7, 8, (4, 6))
    assert_same_results(ops, args, device, tolerance=1e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_floats_divide_exactly_as_in_pytorch(dtype, device):
    def ops(x, y):
        return {
            "remainder": x % y,
            "floor division": x // y if dtype != torch.float16 else x // 0.1,
            "of a number": x % 0.1,
            "a number's": 7 % y,
            "fmod": torch.fmod(x, 0.1),
        }

    x = torch.tensor([1e8, -2e8, 6e4, 100, 1, -2, 0, 6, np.inf], dtype=dtype)[:, None]
    y = torch.tensor([3, -3, 0.1, 2 * np.pi, 0, np.inf, -np.inf], dtype=dtype)
    assert_same_results(ops, (x, y), device, tolerance=0)


def test_shifts_unpack_nibbles(device):
    def ops(packed, by):
        return {
            "high": packed >> 4,
            "low, with its sign": (packed.to(torch.int8) << 4) >> 4,
            "by a tensor": packed >> by,
            "of a number": torch.bitwise_left_shift(1, by),
        }

    args = torch.randint(256, (3, 8), dtype=torch.uint8), torch.arange(8)
    assert_same_results(ops, args, device, tolerance=0)


def test_reductions_that_tvm_lacks(device):
    def ops(x, counts):
        return {
            "amax": x.amax((0, 2)),
            "amin": x.amin(-1, keepdim=True),
            "any": (x > 2).any(),
            "all": (x > -2).all(1),
            "max": x.max(1).values,
            "argmin": x.min(1).indices,
            "histc": torch.histc(counts.float(), 4, 0, 3),
            "layer_norm": F.layer_norm(x, (4, 6)),
        }

    assert_same_results(ops, (torch.randn(3, 4, 6), torch.randint(-1, 6, (40,))), device)


def test_indexing_and_scatters(device):
    def ops(x, rows, columns):
        source = x[:2] * 2
        return {
            "last": x[:, -1],
            "stepped": x[-9:-1:2],
            "adjacent": x[:, columns[:, None], columns],
            "apart": x[rows, :, columns],
            "index_add": x.index_add(0, rows * 0, source),
            "index_copy": x.index_copy(1, columns, x[:, :2] + 1),
            "index_put": x.index_put((rows, columns), source[:, 0], accumulate=True),
            "masked put": x.index_put((x[..., 0] > 0,), torch.tensor(7.0)),
            "scatter_add": x[0].scatter_add(0, columns[None], x[1]),
            "split": x.split([1, 3], 1)[1],
            "a scalar index": x.index_select(1, columns[0]),
            "windows": x.unfold(1, 3, 1),
        }

    args = torch.randn(3, 4, 5), torch.tensor([2, -3]), torch.tensor([3, 1])
    assert_same_results(ops, args, device)


def test_symbolic_slices_and_sizes(device):
    def ops(x, table):
        length = x.shape[1]
        return {
            "positions": x + table[:length],
            "from the end": x + table[-length:],
            "shifted": x[:, 1:] - x[:, :-1],
            "last": x[:, -1],
            "a size as a number": x / length + torch.arange(1, 2 * length, 2),
            "flattened": x.reshape(-1),
        }

    dynamic, table = torch.export.Dim.DYNAMIC, torch.randn(16)
    shapes = ({0: dynamic, 1: dynamic}, None)
    later = [(torch.randn(2, 16), table)]
    assert_same_results(ops, (torch.randn(3, 5), table), device, shapes, later)


def test_numbers_that_follow_from_a_size(device):
    def ops(x):
        length = x.shape[1]
        return {
            "a root": x / length**0.5,
            "a fraction": x.half() * (1 - 1 / length),
            "a bound": torch.arange(length) < length / 2,
            "padding": F.pad(x, (0, -length % 4)),
            "padding that may cut": F.pad(x, (8 - length, 1, 2, 0), value=0.5),
            "std": x.std(1),
            "var": x.half().var((0, 1), correction=2, keepdim=True),
            "mean": torch.var_mean(x, -1)[1],
            "windows": x.unfold(1, 2, 2),
        }

    shapes, later = ({1: torch.export.Dim.DYNAMIC},), [(torch.randn(3, 15),)]
    assert_same_results(ops, (torch.randn(3, 9),), device, shapes, later)


def test_a_size_outside_its_range_is_refused_before_any_kernel(device):
    def positions(x, sliced, indexed):
        return x + sliced[: x.shape[1]] + indexed[torch.arange(x.shape[0])[:, None] + 2]

    tables, dim = (torch.randn(16), torch.randn(9)), torch.export.Dim
    shapes = ({0: dim.DYNAMIC, 1: dim("length", min=4, max=16)}, None, None)
    mod = from_torch(Function(positions), (torch.randn(3, 5), *tables), (shapes,))
    assert [kernel.kind for kernel in explain(mod).kernels] == ["pointwise"]
    program = build(mod, device=device)
    for shape in [(1, 4), (7, 16)]:
        args = torch.randn(shape), *tables
        np.testing.assert_array_equal(program(*map(to_numpy, args)), positions(*args).numpy())
    for shape, message in [
        ((2, 3), "axis 1 of input args_0 must be from 4 to 16, as the model was exported"),
        ((2, 17), "axis 1 of input args_0 must be from 4 to 16, as the model was exported"),
        ((8, 4), "axis 0 of input args_0 must be at most 7, as it indexes a table of 9 rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            program(*map(to_numpy, (torch.ones(shape), *tables)))
        assert not program.launches
    tried = trial_sizes(mod)
    assert tried and all(s["args_0_0"] <= 7 and 4 <= s["args_0_1"] <= 16 for s in tried)
    with pytest.raises(UsageError, match="must be at most 7, as it indexes a table of 9 rows"):
        trial_sizes(mod, {"args_0_0": 8})


def test_what_the_trace_assumed_of_its_sizes_is_checked(device):
    model, dim = Function(lambda x: x * 2 if x.shape[0] % 2 else x * 3), torch.export.Dim
    program = build(from_torch(model, (torch.ones(4),), (({0: dim.DYNAMIC},),)), device=device)
    np.testing.assert_array_equal(program(np.ones(6, "float32")), np.full(6, 3))
    with pytest.raises(ValueError, match=r"args_0_0 % 2 == 0 must hold .*axis 0 of input args_0"):
        program(np.ones(5, "float32"))
    with pytest.raises(UsageError, match="args_0 has an axis that is derived from a Dim"):
        from_torch(model, (torch.ones(4),), (({0: 2 * dim("half")},),))


def test_layers_and_functions_that_tvm_gets_wrong(device):
    def ops(x, grid, whole):
        tiny = x[0, 0] * 1e-7
        return {
            "nearest": F.interpolate(x, size=(5, 9)),
            "bilinear": F.interpolate(x, scale_factor=1.5, mode="bilinear"),
            "grid_sample": F.grid_sample(x, grid, align_corners=False),
            "group_norm": F.group_norm(x, 2),
            "avg_pool": F.avg_pool2d(x[0], 3, 2, 1),
            "selu": F.selu(x),
            "expm1": tiny.expm1() * 1e7,
            "log1p": torch.cat([tiny.log1p() * 1e7, (x[0, 0] * 3).exp().log1p()]),
            "of integers": whole.reciprocal() + whole.log2() + whole.atan2(whole + 1),
            "a norm too large to square": (x.half() * 0 + 300).norm(dim=1),
            "as_strided": (x * 2).as_strided((2, 3), (7, 2), 1),
            "scatter": x[0, 0].scatter(1, whole[:, :1], x[0, 1]),
        }

    args = torch.randn(1, 4, 3, 7), torch.randn(1, 2, 2, 2), torch.randint(1, 7, (3, 2))
    assert_same_results(ops, args, device)


def test_a_sort_down_columns(device):
    def ops(x):
        return dict(zip(["values", "places"], x.sort(0, descending=True), strict=True))

    assert_same_results(ops, (torch.randn(5, 3),), device)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: F.dropout(x, training=True), r"call eval\(\)"),
        (lambda x: F.avg_pool2d(x.long(), 2, divisor_override=3), "divisor_override"),
        (lambda x: F.interpolate(x.byte(), 2, mode="bilinear", antialias=True), "bilinear2d_aa"),
        (lambda x: x.to(torch.int8).clamp(-500, 500), "overflow"),
        (lambda x: x.to(torch.int8).masked_fill(x > 0, 300), "overflow"),
    ],
)
def test_what_would_import_with_other_values_is_refused(function, message):
    with pytest.raises(UsageError, match=message):
        from_torch(Function(function), (torch.ones(1, 1, 4, 4),))


def test_attention_in_all_its_forms(device):
    def ops(q, k, v, allowed):
        attend = F.scaled_dot_product_attention
        return {
            "causal, grouped": attend(q, k, v, is_causal=True, enable_gqa=True),
            "a row masked throughout": attend(q[:, :2], k, v, allowed, scale=0.3),
            "a bias": attend(q[:, :2], k, v, allowed * 2.0),
            "a constant causal mask": attend(k, k, v, torch.ones(7, 7, dtype=bool).tril()),
            "another constant mask": attend(k, k, v, torch.ones(7, 7, dtype=bool).tril(1)),
        }

    allowed = torch.rand(5, 7) > 0.4
    allowed[2] = False
    args = torch.randn(2, 4, 5, 8), torch.randn(2, 2, 7, 8), torch.randn(2, 2, 7, 8), allowed
    assert_same_results(ops, args, device)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_attention_runs_on_tensor_cores(dtype):
    x = torch.empty(2, 4, 256, 64, dtype=dtype)
    mod = from_torch(Function(F.scaled_dot_product_attention), (x, x.clone(), x.clone()))
    (kernel,) = explain(mod, "nvidia/nvidia-h100").kernels
    assert kernel.kind == "attention" and kernel.schedules[0].startswith("wgmma")


def test_scores_too_large_for_a_half_are_kept_in_float32(device):
    model, x = Function(F.scaled_dot_product_attention), torch.randn(1, 2, 8, 16).half()
    args = x * 300, x * 300, x
    actual = run(from_torch(model, args), list(map(to_numpy, args)), device=device)
    exact = model(*(arg.double() for arg in args))
    np.testing.assert_allclose(actual, exact.numpy(), atol=2e-3)


def test_grouped_products_on_the_same_offsets_are_routed_once(device):
    def experts(x, weights, ends):
        return torch._grouped_mm(torch._grouped_mm(x, weights, ends), weights, ends)

    x, weights = torch.randn(16, 8).bfloat16(), torch.randn(3, 8, 8).bfloat16()
    args = x, weights, torch.tensor([5, 5, 16], dtype=torch.int32)
    mod = from_torch(Function(experts), args)
    assert [kernel.kind for kernel in explain(mod).kernels].count("routing") == 1
    actual = run(mod, list(map(to_numpy, args)), device=device)
    expected = torch.cat([x[:5] @ weights[0] @ weights[0], x[5:] @ weights[2] @ weights[2]])
    np.testing.assert_allclose(actual.astype("float32"), expected.float(), rtol=2**-7)


def test_a_condition_imports(device):
    model = Function(lambda x: torch.cond(x.sum() > 0, lambda x: x * 2, lambda x: x - 1, (x,)))
    program = build(from_torch(model, (torch.ones(3),)), device=device)
    for x in (torch.ones(3), -torch.arange(3.0)):
        np.testing.assert_array_equal(program(x.numpy()), model(x).numpy())


def test_every_unsupported_op_is_named_at_once(capfd):
    model = Function(lambda x: x.double().erfinv() + x.double().digamma() + torch.randn_like(x))
    with pytest.raises(UsageError, match=r"digamma.default, aten.erfinv.default, aten.randn_like"):
        from_torch(model, (torch.ones(2),))
    with pytest.raises(UsageError, match=r"histc.*give min and max"):
        from_torch(Function(torch.histc), (torch.ones(4),))
    gc.collect()
    assert "BlockBuilder" not in capfd.readouterr().err


@pytest.mark.gpu
@pytest.mark.parametrize("exported", [False, True])
def test_a_model_on_the_gpu_imports_and_stays_there(exported):
    model, x = torch.nn.Linear(8, 4).cuda(), torch.randn(3, 8).cuda()
    mod = from_torch(torch.export.export(model, (x,))) if exported else from_torch(model, (x,))
    assert model.weight.is_cuda
    actual = run(mod, [to_numpy(x)], device="cuda")
    np.testing.assert_allclose(actual, to_numpy(model(x)), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_every_kind_of_product_keeps_its_dtype(dtype, device):
    def products(x, w, bias, batch):
        return (
            x @ w.T,
            torch.nn.functional.linear(batch, w, bias),
            torch.addmm(bias, x, w.T, alpha=0.5, beta=2),
            torch.addmm(bias * torch.nan, x, w.T, beta=0),
            torch.bmm(batch, batch.transpose(1, 2)),
            torch.einsum("bik,jk->bij", batch, w),
        )

    args = [torch.randn(shape).to(dtype) for shape in [(5, 16), (8, 16), (8,), (2, 3, 16)]]
    results = run(from_torch(Function(products), args), list(map(to_numpy, args)), device=device)

    # One rounding in half precision; in float64, those of a sum of 16 terms.
    step = torch.finfo(dtype).eps * (16 if dtype == torch.float64 else 1)
    for actual, exact in zip(results, products(*(arg.double() for arg in args)), strict=True):
        assert actual.dtype.name == dtype_name(dtype)
        np.testing.assert_allclose(actual.astype("float64"), exact.numpy(), rtol=step, atol=step)


def test_a_running_count_of_booleans_is_an_integer(device):
    x = torch.randn(2, 9)
    counts = run(
        from_torch(Function(lambda x: (x > 0).cumsum(1)), (x,)), [x.numpy()], device=device
    )
    np.testing.assert_array_equal(counts, (x > 0).cumsum(1).numpy(), strict=True)


def test_a_dynamic_batch_compiles_once(device):
    model = torch.nn.Linear(8, 4)
    mod = from_torch(model, (torch.randn(3, 8),), ({0: torch.export.Dim("batch")},))
    program = build(mod, pipeline="fused", device=device, target=None)
    for x in (torch.randn(2, 8), torch.randn(7, 8)):
        np.testing.assert_allclose(program(x.numpy()), to_numpy(model(x)), rtol=1e-5, atol=1e-6)


def test_weights_are_constants_unless_kept_as_inputs():
    model = torch.nn.Linear(8, 4)
    program = torch.export.export(model, (torch.randn(3, 8),))
    assert len(from_torch(program)["main"].params) == 1

    mod, weights = relax.frontend.detach_params(from_torch(program, keep_params_as_input=True))
    assert len(mod["main"].params) == 3
    for actual, expected in zip(weights["main"], model.parameters(), strict=True):
        np.testing.assert_array_equal(actual.numpy(), to_numpy(expected))


def test_strided_and_unaligned_bfloat16_weights_import():
    model = torch.nn.Linear(8, 4, dtype=torch.bfloat16)
    model.weight.data = torch.randn(8, 4).bfloat16().T
    model.bias.data = torch.randn(5).bfloat16()[1:]
    mod = from_torch(model, (torch.randn(3, 8).bfloat16(),), keep_params_as_input=True)
    for actual, expected in zip(mod["main"].attrs["params"], model.parameters(), strict=True):
        assert isinstance(actual, tvm.runtime.Tensor)
        assert torch.equal(torch.from_dlpack(actual), expected)


def test_bad_arguments_are_named():
    model, x = torch.nn.ReLU(), torch.ones(2)
    with pytest.raises(UsageError, match="example inputs"):
        from_torch(model)
    with pytest.raises(UsageError, match="example inputs"):
        from_torch(model, x)
    with pytest.raises(UsageError, match="not str"):
        from_torch("model.pt", (x,))
    with pytest.raises(UsageError, match="pass no args"):
        from_torch(torch.export.export(model, (x,)), (x,))


def test_a_missing_pytorch_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(UsageError, match="pip install torch"):
        from_torch(object())
