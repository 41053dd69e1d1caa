"""Each ATen op, over its arguments, dtypes and edge values, against eager PyTorch."""

import contextlib

import numpy as np
import pytest
from support.pytorch_helpers import (
    STRICT,
    Function,
    assert_close,
    assert_same_results,
    to_numpy,
    torch,
)
from torch.fx.experimental.proxy_tensor import make_fx

from relax_fuse.checker.reference import evaluate
from relax_fuse.errors import UsageError
from relax_fuse.frontend.aten import decompositions, import_graph
from relax_fuse.frontend.backend import compile_graph
from relax_fuse.frontend.pytorch import from_torch

F = torch.nn.functional
aten = torch.ops.aten

#: Of `x` and `y`, which are 3 by 4 by 5, of the scalar `s`, and of `i`, which is 2 by 3 by 2.
SWEEP = """
x.abs(); -x; x.sign(); x.ceil(); x.floor(); x.trunc(); x.round(); x.round(decimals=1)
x.round(decimals=-1); x.isnan(); x.isinf(); x.relu(); F.leaky_relu(x, -0.3); F.gelu(x.tanh())
F.hardtanh(x, 0.5, 2.5); x.clamp(3, 1); x.clamp(min=y); x.clamp(max=1.5); x.logical_xor(y)
x.logical_and(s); x.logical_not(); ~x; x & y; x | 3; x * 1 << 2; x * 1 >> 9; x + y; x * s; x - 3
x.add(y, alpha=True); x / y; x // 3; x % -3; x.fmod(3); x.div(-3, rounding_mode='trunc')
x ** 0.5; x ** -0.5; x ** 3; x ** 0; x.pow(y.bool()); x.maximum(y); x > -1; x == 259; x <= y
x.where(y > 0, 2); x.bool(); x.half(); x.sigmoid(); x.log1p(); x.expm1(); x.atan2(y)
x.sum((0, -1)); x.sum([]); x.sum(1, dtype=torch.bool); x.mean(1, dtype=torch.float64); s.sum(0)
x[..., :2].prod(-1); x[:0].sum(0); x[:0].mean(0)
x[:0].view(2, 0, 3); x[:0].any(0); x.all((0, 2)); x.amax((2, 0), True); x.min()
x.max(1).indices; x.argmin(); x.argmax(keepdim=True); s.max(0).values; s.argmax(0)
x.nan_to_num().median(); x.var((0, 1), correction=0); x.cumsum(1); s.cumsum(0); s.softmax(0)
x.log_softmax(1); x.sort(dim=1, stable=True).indices; s.sort().values; x.topk(0).values
x.topk(2, 1, False).values; x.permute(-1, 0, 1); x.flip(0, -1); s.flip(0); x.repeat(2, 1, 2, 1)
x.repeat(1, 0, 1); x.diagonal(1, -1, 0); x.diagonal(-2, 1, 2); x.diagonal(7); x.unfold(-1, 2, 3)
x[-9:9, 3:1]; x[:, -3::2]; x.roll(-2, 1); x.tril(-1); torch.cat([x, y.float()], -2)
x.slice_scatter(y[:, :2], 1, -9, None, 3); x.slice_scatter(y[:, :0], 1, 3, 1)
x.select_scatter(y[0], 0, -1); F.pad(x, (1, -2, 0, 2), value=1); F.pad(x, (2, 1), 'reflect')
x[:1].as_strided((5, 2), (7, 1)); x[1].as_strided((4,), (2,)); x.mT[2].as_strided((3,), (9,), 1)
x.mT.contiguous().mT[1].as_strided((6,), (1,)); x.split(2, 2)[1].as_strided((6,), (1,))
x.gather(-1, i); s.gather(0, i[0, 0] * 0); x.index_select(-2, i[0, 0]); x.take(i - 9)
x.scatter(1, i, 1); x.scatter_add(0, i, y); x.index_add(2, i[0, 0], y[..., :2])
x.index_fill(1, i[0, 0], 1); x.index_put((i[0, 0, 0],), y[None, :1], True); x[i[0], :, i[1]]
F.one_hot(i, 4); torch.bucketize(x, i.flatten().sort().values - 1, right=True)
torch.bucketize(s, i.flatten().sort().values / 2); F.adaptive_avg_pool2d(x, (3, 2))
F.avg_pool2d(x, 3, 2, 1, True, False); F.max_pool2d(x.nan_to_num(), 2, 2, 1, 1, True)
F.interpolate(x.float(), 7, mode='linear', align_corners=False)
x.diagonal_scatter(y[0, :, :2], 3, 0, 2); x.as_strided_scatter(y[0], (4, 5), (1, 9), 2)
x.histc(7, -3.3, 2.7); x.half().histc(300, -3.3, 2.7); x.sort(descending=True, stable=True).indices
x.median(1).values
F.interpolate(x, 7); F.group_norm(x, 2); F.instance_norm(x); F.layer_norm(x, (5,))
"""


def sample(dtype, generator):
    if not dtype.is_floating_point:
        low, high = (0, 2) if dtype == torch.bool else (-128, 128)
        return torch.randint(low, high, (3, 4, 5), generator=generator).to(dtype)
    x = torch.randn(3, 4, 5, generator=generator) * 4
    edges = torch.tensor([np.nan, np.inf, -np.inf, 0, -0.0, 0.5, 1.5, -2.5, 1, -1, 1e-6, 200])
    x[0].view(-1)[torch.randperm(20, generator=generator)[:12]] = edges
    return x.to(dtype)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.int8, torch.uint8, torch.bool], ids=str
)
def test_sweep(dtype):
    generator = torch.Generator().manual_seed(0)
    x, y = sample(dtype, generator), sample(dtype, generator)
    args = x, y, y[1, 1, 1].clone(), torch.randint(3, (2, 3, 2), generator=generator)

    def call(source, *args):
        return eval(source, globals(), dict(zip("xysi", args, strict=True)))

    expected = {}
    for source in SWEEP.strip().replace("\n", "; ").split("; "):
        with contextlib.suppress(RuntimeError, TypeError):  # An op may lack this dtype.
            expected[source] = call(source, *args)
    assert len(expected) > 70
    mod = from_torch(Function(lambda *args: [call(source, *args) for source in expected]), args)
    results = evaluate(mod, list(map(to_numpy, args)))
    assert_close(results, expected, 2e-2 if dtype == torch.bfloat16 else 1e-5)


def test_norms_keep_their_digits_under_a_large_mean(device):
    def ops(x, weight):
        return {
            "group": F.group_norm(x, 2, weight, weight),
            "instance": F.instance_norm(x, bias=weight),
            "batch": F.batch_norm(x, None, None, weight, training=True),
            "layer": F.layer_norm(x, (6, 6)),
            "var": x.var((1, 2, 3)),
        }

    torch.manual_seed(0)
    args = torch.randn(2, 4, 6, 6) + 1000, torch.rand(4)
    assert_same_results(ops, args, device, tolerance=1e-3)


def test_casts_and_searches_across_dtypes(device):
    def ops(x, unsigned, signed, large):
        small = x.nan_to_num().clamp(-300, 300)
        return {
            "e5m2": x.to(torch.float8_e5m2),
            "e5m2 and back": x.bfloat16().to(torch.float8_e5m2).float(),
            "e4m3": x.to(torch.float8_e4m3fn),
            "uint8": small.to(torch.uint8),
            "unsigned among signed": torch.bucketize(unsigned, signed),
            "floats among integers": torch.bucketize(x, signed, right=True, out_int32=True),
            "beyond float32": torch.bucketize(large + 1, large),
            "padding beyond float64": F.pad(large, (1, 0), value=2**53 + 2),
        }

    x = torch.tensor([np.inf, 1e6, 61440, 61439.996, 57344, 464.1, 464, 1.3, 0, np.nan])
    unsigned = torch.tensor([0, 3, 90, 200], dtype=torch.uint8)
    signed = torch.tensor([-50, -1, 4, 100], dtype=torch.int8)
    args = torch.cat([x, -x]), unsigned, signed, torch.arange(3) + 2**40
    assert_same_results(ops, args, device, tolerance=0)


def test_grid_sample_reads_no_pixel_for_its_padding():
    def ops(image, volume, points, voxels):
        kinds = [(image, points, mode) for mode in ("nearest", "bilinear", "bicubic")]
        return {
            (x.ndim, mode, padding, aligns): F.grid_sample(x, grid, mode, padding, aligns)
            for x, grid, mode in [*kinds, (volume, voxels, "bilinear")]
            for padding, aligns in [("zeros", False), ("border", True), ("reflection", x.ndim == 5)]
        }

    torch.manual_seed(0)
    args = [
        torch.randn(shape)
        for shape in [(2, 2, 4, 5), (1, 2, 3, 1, 4), (2, 3, 6, 2), (1, 2, 2, 3, 3)]
    ]
    args[0][0, 0, 0, 0] = np.inf
    mod = from_torch(Function(lambda *args: list(ops(*args).values())), tuple(args))
    assert_close(evaluate(mod, list(map(to_numpy, args))), ops(*args), 1e-4)


def resizes(x):
    results = {}
    for rank, linear in enumerate(["linear", "bilinear", "trilinear"], start=1):
        part = x[(..., *[0] * (3 - rank))]
        for mode in ["nearest", "nearest-exact", linear]:
            scales = (1.2, 2.2, 1.2)[:rank]
            results[f"{mode} {rank}"] = F.interpolate(part, scale_factor=scales, mode=mode)
    return results


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_scale_that_keeps_a_length_is_used_as_in_pytorch(where):
    torch.compiler.reset()
    x = torch.randn(1, 2, 4, 4, 4, generator=torch.Generator().manual_seed(0)).to(where)
    actual = torch.compile(resizes, backend=compile_graph, fullgraph=True, options=STRICT)(x)
    torch.testing.assert_close(actual, resizes(x))


def imported(function, *args):
    graph = make_fx(function, dict(decompositions().items()), tracing_mode="fake")(*args)
    return import_graph(
        graph, graph.graph.find_nodes(op="placeholder"), graph.graph.output_node().args[0]
    )


@pytest.mark.parametrize(("queries", "keys"), [(3, 7), (7, 3)])
def test_each_attention_op_has_its_own_causal_corner(queries, keys):
    def ops(q, k, v):
        by_token = [x.transpose(1, 2) for x in (q, k, v)] + [None] * 5 + [0.0]
        return (
            aten._scaled_dot_product_efficient_attention(q, k, v, None, False, 0.0, True)[0],
            aten._scaled_dot_product_cudnn_attention(q, k, v, None, False, 0.0, True)[0],
            aten._efficient_attention_forward(*by_token, 1)[0].transpose(1, 2),
            aten._efficient_attention_forward(*by_token, 2)[0].transpose(1, 2),
            aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True)[0],
        )

    torch.manual_seed(0)
    args = [torch.randn(1, 2, length, 8) for length in (queries, keys, keys)]
    mod = imported(ops, *(x.to("meta") for x in args))
    reaches = [0, 0, 0, keys - queries, keys - queries]
    masks = (torch.ones(queries, keys, dtype=bool).tril(reach) for reach in reaches)
    expected = dict(enumerate(F.scaled_dot_product_attention(*args, mask) for mask in masks))
    assert_close(evaluate(mod, list(map(to_numpy, args))), expected, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_causal_lower_right(dtype):
    from torch.nn.attention.bias import causal_lower_right

    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, bias)

    torch.compiler.reset()
    bias = causal_lower_right(4, 32)
    args = [torch.randn(1, 2, length, 64, dtype=dtype, device="cuda") for length in (4, 32, 32)]
    actual = torch.compile(attend, backend=compile_graph, options=STRICT)(*args)
    torch.testing.assert_close(actual, attend(*args), rtol=4e-3, atol=4e-3)


def test_as_strided_beyond_an_input_is_refused():
    with pytest.raises(UsageError, match="memory beyond args_0"):
        from_torch(Function(lambda x: x.as_strided((8,), (1,)) + 1), (torch.ones(12)[:4],))


def test_another_librarys_op_is_not_taken_for_atens():
    @torch.library.custom_op("relax_fuse_tests::relu", mutates_args=())
    def relu(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    relu.register_fake(torch.empty_like)
    with pytest.raises(UsageError, match=r"cannot be imported: relax_fuse_tests\.relu"):
        from_torch(Function(relu), (torch.ones(2),))
