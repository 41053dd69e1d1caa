"""Each spelling is a function of tensors, so it is held against PyTorch's kernel in eager mode.

The OpInfo suite has no gradient ops, no long rows and few edge values.
"""

import copy
import itertools
import math

import pytest
from support.pytorch_helpers import Function, assert_same_results, torch

from relax_fuse import check, explain, from_torch
from relax_fuse.frontend.aten.spellings import SPELLINGS
from relax_fuse.frontend.aten.spellings.formulas import evaluated
from relax_fuse.runner import build

aten = torch.ops.aten
pytestmark = pytest.mark.usefixtures("fresh_torch")

EDGES = [0, -0.0, 1, -1, 2, -2, 0.5, 1e-45, 1e-38, 1 - 6e-8, 1 + 1.2e-7, math.nan]
INFINITIES = [math.inf, -math.inf]
FORMULAS = [op for op, spelling in SPELLINGS.items() if getattr(spelling, "func", 0) is evaluated]
#: PyTorch's own are good to only six digits, even in float64.
WAVES = {
    aten.special_bessel_j0.default: ("besselj", 0),
    aten.special_bessel_j1.default: ("besselj", 1),
    aten.special_bessel_y0.default: ("bessely", 0),
    aten.special_bessel_y1.default: ("bessely", 1),
    aten.special_airy_ai.default: ("airyai",),
}


def agrees(op, *args, tolerance=0, **kwargs):
    ours, theirs = SPELLINGS[op](*args, **kwargs), op(*args, **kwargs)
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True)


def assert_within_rounding(ours, exact, floor=1e-44):
    torch.testing.assert_close(ours, exact.float(), rtol=2.5e-7, atol=floor, equal_nan=True)


def test_functions_of_one_number_are_good_to_the_last_places():
    sizes = torch.logspace(-44, 38, 999)
    parts = torch.tensor(EDGES + INFINITIES), torch.linspace(-40, 40, 4001), sizes, -sizes
    x = torch.cat([*parts, 1 - torch.logspace(-7, 0, 99)])
    unary = [op for op in FORMULAS if len(op._schema.arguments) == 1 and op not in WAVES]
    assert len(unary) == 15
    for op in unary:
        assert_within_rounding(SPELLINGS[op](x), op(x.double()))
        assert SPELLINGS[op](x.double()) is NotImplemented


@pytest.mark.parametrize("op", WAVES, ids=str)
def test_waves_against_mpmath(op):
    mpmath = pytest.importorskip("mpmath")
    name, *order = WAVES[op]
    x = torch.cat([torch.linspace(0.01, 16, 40), torch.tensor([1e-20, 90, 3e3])])
    x = x if name == "bessely" else torch.cat([x, -x])
    exact = [float(getattr(mpmath, name)(*order, number)) for number in x.tolist()]
    assert_within_rounding(SPELLINGS[op](x), torch.tensor(exact))
    agrees(op, torch.tensor([0, -1, math.nan]), tolerance=1e-6)


def test_the_derivatives_of_digamma():
    q = torch.cat([torch.randn(300) * 9, torch.logspace(-9, 9, 50), -torch.logspace(-9, -1, 20)])
    for order in range(5):
        ours = SPELLINGS[aten.polygamma.default](order, q)
        assert_within_rounding(ours, q.double().polygamma(order), floor=1e-10)


def test_the_incomplete_gamma_function():
    a, spreads = torch.logspace(-4, 5, 99)[:, None], torch.linspace(-6, 6, 31)
    mixed = torch.cat([torch.tensor(EDGES[:-1] + INFINITIES), a.flatten()])
    for op in (aten.igamma.default, aten.igammac.default):
        for given in [(mixed[:, None], mixed), (a, a + a.sqrt() * spreads)]:
            assert_within_rounding(SPELLINGS[op](*given), op(*(x.double() for x in given)), 1e-9)
    # PyTorch's series gives up for a large `a`, at which the distribution is all but normal.
    a, x = torch.tensor(2.0**40), 2.0**40 + 2.0**20 * spreads
    normal = torch.special.ndtr((x - a) / a.sqrt())
    torch.testing.assert_close(SPELLINGS[aten.igamma.default](a, x), normal, rtol=0, atol=1e-6)


def test_chebyshevs_polynomials():
    x = torch.cat([torch.tensor(EDGES[:-1]), torch.randn(200) * 2])[:, None]
    degree = torch.arange(-2, 12, 0.7)
    ops = [op for op in FORMULAS if "chebyshev" in str(op) and op._overloadname == "default"]
    assert len(ops) == 8
    for op in ops:
        assert_within_rounding(SPELLINGS[op](x, degree), op(x.double(), degree.double()), 1e-9)


@pytest.mark.parametrize("length", [0, 1, 16, 17, 300])
def test_orders_with_ties_and_nans(length):
    whole = torch.randint(-9, 9, (3, length, 2)) + torch.arange(length)[:, None] // 9
    floats = whole.float()
    floats[0, length // 2 :: 5], floats[1, :3] = math.nan, -math.inf
    for x in (whole, whole > 3, floats):
        agrees(aten.cummax.default, x, 1)
        agrees(aten.cummin.default, x, -2)
    agrees(aten.logcumsumexp.default, floats * 50, 1, tolerance=1e-6)
    cases = [(aten.nanmedian.dim, floats, 1), (aten.mode.default, whole, 1)]
    for op, x, *rest in [*cases, (aten.kthvalue.default, floats, length, 1)] if length else ():
        values, places = SPELLINGS[op](x, *rest)
        for ours in (values, x.gather(1, places[:, None])[:, 0]):
            torch.testing.assert_close(ours, op(x, *rest)[0], rtol=0, atol=0, equal_nan=True)


def test_distances_of_nothing():
    for shape in ([0, 2, 3], [2, 0], [0, 3]):
        agrees(aten._cdist_forward.default, torch.ones(shape), torch.ones(shape), math.inf, None)
    for shape in ([1, 3], [3, 0]):
        agrees(aten._pdist_forward.default, torch.ones(shape), math.inf)


def test_gradients_of_a_convolution():
    choices = [1, 2, 3], [1, 3], [0, 2], [1, 2], [False, True], [1, 2]
    for rank, stride, padding, dilation, transposed, groups in itertools.product(*choices):
        x = torch.randn(2, 4, *[7, 6, 5][:rank], dtype=torch.float64)
        channels = (4, 6 // groups) if transposed else (6, 4 // groups)
        weight = torch.randn(*channels, *[3, 2, 2][:rank], dtype=torch.float64)
        spare = [max(stride, dilation) - 1 if transposed else 0] * rank
        settings = [stride] * rank, [padding] * rank, [dilation] * rank, transposed, spare, groups
        given = torch.randn_like(torch.convolution(x, weight, None, *settings)), x, weight, [6]
        agrees(aten.convolution_backward.default, *given, *settings, [True] * 3, tolerance=1e-10)


@pytest.mark.parametrize("rank", [2, 3])
def test_pools_and_their_gradients(rank):
    x, pool = torch.randn(2, 3, *[7, 8, 5][:rank]), getattr(aten, f"avg_pool{rank}d")
    choices = [[2], [3]], [[], [1], [4]], [[0], [1]], [False, True], [False, True], [None, 5]
    for settings in itertools.product(*choices):
        op = getattr(aten, f"avg_pool{rank}d_backward").default
        agrees(op, torch.randn_like(pool(x, *settings)), x, *settings, tolerance=1e-6)
    tied = (x * 2).round().where(x < 1.5, math.nan).where(x > -0.5, -math.inf)
    for size in ([3, 8, 2][:rank], [9, 4, 11][:rank], [1] * rank):
        op = getattr(aten, f"_adaptive_avg_pool{rank}d_backward").default
        agrees(op, torch.randn(2, 3, *size), x, tolerance=1e-6)
        agrees(getattr(aten, f"adaptive_max_pool{rank}d").default, tied, size)
    op, draws = getattr(aten, f"fractional_max_pool{rank}d").default, torch.rand(2, 3, rank)
    agrees(op, tied, [2, 3, 2][:rank], [4, 3, 1][:rank], draws)


def test_antialiasing():
    ops = aten._upsample_bilinear2d_aa.default, aten._upsample_bicubic2d_aa.default
    x, sizes = torch.randn(2, 3, 23, 9), ([5, 9], [30, 4], [7, 20])
    for op, size, align_corners in itertools.product(ops, sizes, [False, True]):
        agrees(op, x, size, align_corners, tolerance=1e-5)
        agrees(op, x, [8, 15], align_corners, 0.37, 1.7, tolerance=1e-5)


def test_writes_through_a_mask():
    x, mask, op = torch.randn(3, 4, 5), torch.rand(3, 4) > 0.4, aten.index_put.default
    for accumulate in (False, True):
        for shape in ([], [5], [1, 5], [int(mask.sum()), 1]):
            agrees(op, x, [mask], torch.randn(shape), accumulate)
        agrees(op, x, [None, mask[0]], torch.randn(3, 1, 5), accumulate)
    with pytest.raises(RuntimeError, match="as many as there are values"):
        SPELLINGS[op](x, [mask], torch.randn(13, 5))


@pytest.mark.parametrize("name", ["erfc", "lgamma"])
def test_functions_of_cs_library_fuse_in_every_dtype(name, device):
    def function(*xs):
        return tuple(getattr(x * 2, name)() for x in xs)

    x = torch.cat([torch.tensor(EDGES + INFINITIES), torch.linspace(-0.9, 4.5, 50)])
    args = x, x.double(), x.half(), torch.arange(64)
    mod = from_torch(Function(function), args)
    assert {kernel.kind for kernel in explain(mod).kernels} == {"pointwise"}
    assert check(mod, [arg.numpy() for arg in args], device=device, quiet=True).ok
    results = build(mod, device=device)(*(arg.numpy() for arg in args))
    for ours, theirs in zip(results, function(*args), strict=True):
        # CUDA's are good to 6 places, and PyTorch's for the CPU to about 2.
        rtol, atol = 8 * torch.finfo(theirs.dtype).eps, torch.finfo(theirs.dtype).tiny
        torch.testing.assert_close(torch.tensor(ours), theirs, rtol=rtol, atol=atol, equal_nan=True)


def test_bits_and_other_results_in_kernels(device):
    def function(x, ids):
        half = x.bfloat16()
        bags = aten._embedding_bag(x.nan_to_num(), ids, ids.new_tensor([0, 2, 3]), False, 2)
        return {
            "signbit": x.signbit(),
            "copysign": x.copysign(x[1]).nan_to_num().view(torch.int32),
            "nextafter": x.nextafter(x.flip(0)).nan_to_num().view(torch.int32),
            "next half": half.nextafter(half.flip(1)).nan_to_num().view(torch.int16),
            **dict(zip(("fraction", "exponent"), x.frexp(), strict=True)),
            "bytes": x.view(torch.int8),
            "pairs": half.nan_to_num().view(torch.int64),
            "powers": ids.exp2().long(),
            "lgamma": x.lgamma(),
            "erfinv": x.erfinv(),
            **dict(zip(("bags", "owners", "sizes", "rows"), bags, strict=True)),
        }

    x = torch.tensor([*EDGES, *INFINITIES, -3e38, 7.3]).view(4, 4)
    assert_same_results(function, (x, torch.tensor([3, 1, 0, 2, 1, 3])), device)


@pytest.mark.slow
def test_sizes_that_follow_from_shapes(backend_modules):
    def function(x):
        rows = x.shape[-2]
        return x.topk(rows // 3, -2), torch.nn.functional.adaptive_avg_pool2d(x, (rows - 2, 3))

    fast = torch.compile(function, backend=backend_modules.backend, dynamic=True)
    for rows in (7, 12):
        x = torch.randn(2, rows, 5, device=backend_modules.device)
        torch.testing.assert_close(fast(x), function(x))
    assert len(backend_modules) == 1


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_convolutional_net_trains_in_our_kernels(backend_modules, dynamic):
    nn = torch.nn
    layers = nn.Conv2d(4, 6, 3, 2, 1, groups=2), nn.BatchNorm2d(6), nn.AvgPool2d(3, 1, 1)
    layers += nn.ConvTranspose2d(6, 2, 2, 2), nn.AdaptiveMaxPool2d(5), nn.AdaptiveAvgPool2d(3)
    eager = nn.Sequential(*layers).to(backend_modules.device, torch.float64)
    ours = copy.deepcopy(eager)
    x = torch.randn(3, 4, 9, 12, device=backend_modules.device, dtype=torch.float64)

    def after_a_step(model, call):
        with torch.enable_grad():
            call(x).square().sum().backward()
        return [*model.buffers(), *(weight.grad for weight in model.parameters())]

    fast = torch.compile(ours, backend=backend_modules.backend, dynamic=dynamic)
    torch.testing.assert_close(after_a_step(ours, fast), after_a_step(eager, eager))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_pytorchs_gradient_of_a_bag_can_use_our_results(backend_modules, mode):
    device = backend_modules.device
    ids = torch.tensor([3, 1, 1, 0, 2, 1, 3, 4], device=device)
    table = torch.randn(5, 4, device=device, requires_grad=True)

    def loss(table, ids, offsets):
        bags = torch.nn.functional.embedding_bag(ids, table, offsets, mode=mode, padding_idx=1)
        return bags.sin().sum()

    given = table, ids, torch.tensor([0, 1, 3, 3], device=device)
    with torch.enable_grad():
        losses = (f(*given) for f in (torch.compile(loss, backend=backend_modules.lenient), loss))
        torch.testing.assert_close(*(torch.autograd.grad(each, table) for each in losses))
