"""Each of PyTorch's attention ops has its own meaning, and is one kernel that skips masked tiles.

Where only a GPU has the op, the expected values follow its source, and a GPU holds them to the op.
"""

import math

import pytest
from support.attention_plans import assert_streams
from support.pytorch_helpers import Function, assert_close, imported, to_numpy, torch

from relax_fuse import explain
from relax_fuse.checker.reference import evaluate
from relax_fuse.errors import UsageError
from relax_fuse.frontend.pytorch import from_torch
from relax_fuse.runner import run

aten, sdpa = torch.ops.aten, torch.nn.functional.scaled_dot_product_attention
QUERIES, KEYS = 270, 300
ROWS, COLUMNS = torch.arange(QUERIES)[:, None], torch.arange(KEYS)
#: The offsets of four packed sequences. One has more queries than keys, and one no queries.
PACKING = torch.tensor([[0, 100, 100, 130, QUERIES], [0, 120, 130, 140, KEYS]], dtype=torch.int32)
USED = torch.tensor([110, 3, 10, 150], dtype=torch.int32)


def qkv(queries=QUERIES, keys=KEYS, width=32, kv_heads=2):
    torch.manual_seed(0)
    sizes = [(2, queries), (kv_heads, keys), (kv_heads, keys)]
    return [torch.randn(1, *size, width).half() for size in sizes]


def attended(q, k, v, is_visible, when_blind, bias=0):
    scores = q.double() @ k.double().mT / math.sqrt(q.shape[-1]) + bias
    scores = scores.masked_fill(~is_visible, -math.inf)
    result = scores.softmax(-1).nan_to_num() @ v.double().nan_to_num()
    return result.half(), scores.logsumexp(-1).nan_to_num(neginf=when_blind).float()


def band(shift, before=math.inf, after=0):
    return (ROWS + shift - before <= COLUMNS) & (ROWS + shift + after >= COLUMNS)


def packed_band(is_lower_right, before=math.inf, after=0, used=None):
    mask = torch.zeros(QUERIES, KEYS, dtype=torch.bool)
    for at in range(4):
        (top, bottom), (left, right) = PACKING[:, at : at + 2].tolist()
        right = right if used is None else left + int(used[at])
        shift = right - bottom if is_lower_right else left - top
        mask[top:bottom, left:right] = band(shift, before, after)[top:bottom, left:right]
    return mask


def filled_up(log_sum_exp, length):
    return torch.nn.functional.pad(log_sum_exp, (0, length - log_sum_exp.shape[-1]), value=math.inf)


def by_sequences(log_sum_exp):
    return torch.cat([filled_up(x, 160) for x in log_sum_exp.split(PACKING[0].diff().tolist(), -1)])


def efficient(corner, **options):
    def call(q, k, v, offsets=(None, None), used=None):
        operands = (x.transpose(1, 2) for x in (q, k, v))
        longest = (None, None) if offsets[0] is None else (140, 160)
        result, log_sum_exp, *_ = aten._efficient_attention_forward(
            *operands, None, *offsets, *longest, 0.0, corner, True, seqlen_k=used, **options
        )
        return result.transpose(1, 2), log_sum_exp

    return call


def flash(is_causal, **options):
    def call(q, k, v, offsets=(None, None), used=None):
        is_packed = offsets[0] is not None
        operands = ((x[0] if is_packed else x).transpose(-3, -2) for x in (q, k, v))
        longest = (140, 160) if is_packed else (QUERIES, KEYS)
        result, log_sum_exp, *_ = aten._flash_attention_forward(
            *operands, *offsets, *longest, 0.0, is_causal, False, seqused_k=used, **options
        )
        return result.transpose(-3, -2).reshape(q.shape), log_sum_exp.reshape(q.shape[:3])

    return call


def first_two(op, *settings):
    return lambda *operands: op(*operands, *settings)[:2]


def as_it_is(x):
    return x


#: The op, its further inputs, its mask, the log-sum-exp of a blind row, and the layout of that.
OPS = {
    "flash": (
        first_two(aten._scaled_dot_product_flash_attention, 0.0, True),
        *((), band(KEYS - QUERIES), math.inf, as_it_is),
    ),
    "efficient": (
        first_two(aten._scaled_dot_product_efficient_attention, None, True, 0.0, True),
        *((), band(0), 0, lambda x: filled_up(x, 288)),
    ),
    "cudnn": (
        first_two(aten._scaled_dot_product_cudnn_attention, None, True, 0.0, True),
        *((), band(0), -math.inf, lambda x: x[..., None]),
    ),
    "overrideable": (
        first_two(aten._scaled_dot_product_fused_attention_overrideable, None, 0.0, True),
        *((), band(0), -math.inf, as_it_is),
    ),
    "efficient_window": (
        efficient(2, window_size=40),
        *((), band(KEYS - QUERIES, 39), 0, lambda x: filled_up(x, 288)),
    ),
    "efficient_packed": (
        efficient(1),
        *((PACKING, USED), packed_band(False, used=USED), 0, by_sequences),
    ),
    "flash_window": (
        flash(False, window_size_left=40, window_size_right=7),
        *((), band(KEYS - QUERIES, 40, 7), math.inf, as_it_is),
    ),
    "flash_packed": (
        flash(True, window_size_left=50, window_size_right=-1),
        *((PACKING,), packed_band(True, 50), math.inf, as_it_is),
    ),
}  # fmt: skip


def case(name):
    function, others, mask, when_blind, laid_out = OPS[name]
    args = [*qkv(), *others]
    if len(others) > 1:
        args[2][:, :, 115] = math.nan  # In a slot that is not used.
    result, log_sum_exp = attended(*args[:3], mask, when_blind)
    return function, args, {"result": result, "log_sum_exp": laid_out(log_sum_exp)}


def computed(mod, args, device, *, emulate=False):
    """It is the import that is under test, so the reference may stand in for the emulator."""
    inputs = list(map(to_numpy, args))
    return run(mod, inputs, device=device) if emulate or device == "cuda" else evaluate(mod, inputs)


@pytest.mark.parametrize(
    ("name", "emulate"),
    [*((name, False) for name in OPS), pytest.param("flash_packed", True, marks=pytest.mark.slow)],
)
def test_an_op_of_the_gpu(name, emulate, device):
    function, args, expected = case(name)
    mod = imported(function, *args)
    assert_close(computed(mod, args, device, emulate=emulate), expected, 3e-3)
    assert_streams(mod, QUERIES * KEYS)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in OPS if name != "overrideable"])
def test_what_is_expected_of_an_op_is_what_it_gives(name):
    function, args, expected = case(name)
    result, log_sum_exp = function(*(x.cuda() for x in args))
    # Beyond the padding of a sequence, nothing is written.
    log_sum_exp = log_sum_exp.cpu().where(expected["log_sum_exp"] < math.inf, math.inf)
    assert_close([to_numpy(result), to_numpy(log_sum_exp)], expected, 3e-3)


def test_the_cpus_op_with_a_row_that_sees_nothing(device):
    def function(q, k, v, bias):
        return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, True, attn_mask=bias)

    bias = torch.randn(QUERIES, KEYS).half().masked_fill(ROWS == 5, -math.inf)
    args = [*qkv(), bias]
    mod = imported(function, *args)
    assert_close(computed(mod, args, device), dict(enumerate(function(*args))), 3e-3)
    assert_streams(mod, QUERIES * KEYS)


def test_flash_attention_with_alibi(device):
    def function(q, k, v, slopes):
        return flash(True, alibi_slopes=slopes)(q, k, v)

    args, shift = [*qkv(kv_heads=1), torch.tensor([0.5, 0.01])], KEYS - QUERIES
    bias = -args[3][:, None, None] * (ROWS + shift - COLUMNS).abs()
    mod = imported(lambda *args: function(*args)[:1], *args)
    expected = attended(*args[:3], band(shift), 0, bias)[0]
    assert_close([computed(mod, args, device)], {"result": expected}, 3e-3)
    with pytest.raises(UsageError, match="under ALiBi, its log-sum-exp is not computed"):
        imported(function, *args)


@pytest.mark.skipif(
    "block_table" not in str(aten._flash_attention_forward.default._schema),
    reason="this PyTorch has no block_table",
)
@pytest.mark.slow
def test_flash_attention_through_a_block_table(device):
    def function(q, k, v, offsets, used, table):
        settings = offsets, offsets, 140, 160, 0.0, True, False
        return aten._flash_attention_forward(q, k, v, *settings, seqused_k=used, block_table=table)[
            :1
        ]

    q, k, v = qkv(keys=640)
    pages = torch.randperm(40)
    pools = (x[0].transpose(0, 1).reshape(40, 16, 2, 32)[pages.argsort()] for x in (k, v))
    table = pages.view(4, 10).int().masked_fill(torch.arange(10) * 16 >= USED[:, None], 999)
    args = [q[0].transpose(0, 1), *pools, PACKING[0], USED, table]
    mask = torch.zeros(QUERIES, 640, dtype=torch.bool)
    for at, used in enumerate(USED.tolist()):
        block = mask[PACKING[0, at] : PACKING[0, at + 1], 160 * at : 160 * at + used]
        block.copy_(torch.ones_like(block).tril(used - len(block)))
    mod, expected = imported(function, *args), attended(q, k, v, mask, 0)[0][0].transpose(0, 1)
    assert_close([computed(mod, args, device)], {"result": expected}, 3e-3)
    assert_streams(mod, QUERIES * 640)


def test_varlen_attn(device):
    from torch.nn.attention.varlen import varlen_attn

    def function(q, k, v, offsets):
        operands = (x[0].transpose(0, 1) for x in (q, k, v))
        return [varlen_attn(*operands, *offsets, 140, 160, window_size=(-1, 0)).transpose(0, 1)]

    args = [*qkv(), PACKING]
    expected = {"result": attended(*args[:3], packed_band(True), 0)[0][0]}
    assert_close([computed(imported(function, *args), args, device)], expected, 3e-3)


@pytest.mark.parametrize(
    ("mask", "how"),
    [(band(3, 20), "by positions"), (band(0) & (COLUMNS != 7), "by a summary")],
    ids=["band", "other"],
)
def test_a_mask_that_is_a_buffer(mask, how, device):
    model, args = Function(lambda *args: sdpa(*args, model.mask)), qkv()
    model.register_buffer("mask", mask)
    mod = from_torch(model, tuple(args))
    assert_close([computed(mod, args, device)], {"result": model(*args)}, 3e-3)
    assert how in str(assert_streams(mod, None))


@pytest.mark.slow
def test_every_size_of_an_export_may_be_dynamic(device):
    model = Function(lambda q, k, v: sdpa(q, k, v, is_causal=True))
    shapes = ((dict.fromkeys(range(1, 4), torch.export.Dim.DYNAMIC),) * 3,)
    mod = from_torch(model, tuple(qkv(5, 7, 8)), shapes)
    for args in (qkv(5, 7, 8), qkv(9, 3, 24)):
        assert_close([computed(mod, args, device)], {"result": model(*args)}, 3e-3)


@pytest.mark.slow
def test_torch_compile_makes_only_the_heads_static(backend_modules):
    def function(q, k, v):
        return sdpa(q, k, v, is_causal=True, enable_gqa=True)

    compiled = torch.compile(function, backend=backend_modules.backend, dynamic=True)
    for sizes in [(5, 70), (19, 41)]:
        args = [x.to(backend_modules.device) for x in qkv(*sizes, kv_heads=1)]
        torch.testing.assert_close(compiled(*args), function(*args), atol=3e-3, rtol=3e-3)
    (mod,) = backend_modules
    assert_streams(mod, None, launches=1)


@pytest.mark.slow
def test_torch_compile_where_pytorch_has_no_kernel(backend_modules):
    def function(q, k, v, is_token):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return sdpa(q, k, v[..., :16], is_token, scale=-0.2, enable_gqa=True)

    is_token = (torch.arange(40) < torch.tensor([[25], [0]]))[:, None]
    args = [x.to(backend_modules.device) for x in (*qkv(5, 40, kv_heads=1), is_token)]
    actual = torch.compile(function, backend=backend_modules.backend)(*args)
    torch.testing.assert_close(actual, function(*args), atol=3e-3, rtol=3e-3, check_stride=True)
    (kernel,) = explain(*backend_modules).kernels
    assert (kernel.kind, "float32" in kernel.schedules[0]) == ("attention", False)
