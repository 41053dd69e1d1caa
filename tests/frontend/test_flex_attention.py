"""`flex_attention` means what PyTorch's kernels make of it, and is one kernel."""

import math

import pytest
from support.attention_plans import assert_streams
from support.pytorch_helpers import Function, assert_close, to_numpy, torch

from relax_fuse.checker.reference import evaluate
from relax_fuse.frontend.pytorch import from_torch
from relax_fuse.runner import run

flex = pytest.importorskip("torch.nn.attention.flex_attention")
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse")

LENGTH = 300


def qkv(length=LENGTH, batch=1, device="cpu", kv_heads=1):
    torch.manual_seed(0)
    heads = 2, kv_heads, kv_heads
    return tuple(torch.randn(batch, n, length, 32, device=device).half() for n in heads)


def computed(mod, args, device):
    inputs = list(map(to_numpy, args))
    return run(mod, inputs, device=device) if device == "cuda" else evaluate(mod, inputs)


def test_torch_compile_with_captures_a_block_mask_and_statistics(backend_modules):
    where = backend_modules.device
    ids = (torch.arange(LENGTH, device=where) > 140).int()
    slopes = torch.tensor([0.3, 0.01], device=where)
    # PyTorch gives no peaks on the CPU.
    wanted = flex.AuxRequest(lse=True, max_scores=where == "cuda")

    def is_visible(b, h, i, j):
        return (j < i) & (ids[i] == ids[j])

    def changed(score, b, h, i, j):
        return torch.tanh(score / 5) * 5 - slopes[h] * (i - j)

    def function(*args):
        options = {"scale": 0.3, "enable_gqa": True, "return_aux": wanted}
        result, statistics = flex.flex_attention(*args, changed, blocks, **options)
        return result.transpose(1, 2).view(LENGTH, -1), *statistics

    blocks = flex.create_block_mask(is_visible, None, None, LENGTH, LENGTH, where)
    args = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in qkv(device=where)]
    actual = torch.compile(function, backend=backend_modules.backend, fullgraph=True)(*args)
    torch.testing.assert_close(actual, function(*args), atol=3e-3, rtol=3e-3)
    assert_streams(*backend_modules, LENGTH**2)


@pytest.mark.slow
def test_blocks_that_say_more_than_their_mask(device):
    """Eager mode ignores the blocks. The kernels see only those, and all of a full one."""
    listed = {
        "partial": [[[2], [0, 1], []], [[0], [], [1]]],
        "full": [[[], [], []], [[1], [2], [0]]],
    }
    rows, columns = torch.arange(LENGTH)[:, None], torch.arange(LENGTH)
    mask, tensors = torch.zeros(2, LENGTH, LENGTH, dtype=torch.bool), []
    for kind, heads in listed.items():
        tensors.append(torch.tensor([[[len(row) for row in head] for head in heads]]).int())
        tensors.append(torch.tensor([[[[*row, 2, 2, 2][:3] for row in h] for h in heads]]).int())
        for head, row, column in ((h, r, c) for h in (0, 1) for r in range(3) for c in heads[h][r]):
            is_within = (rows // 128 == row) & (columns // 128 == column)
            mask[head] |= is_within & ((kind == "full") | ((rows + columns) % 3 > 0))

    def function(q, k, v, *tensors):
        settings = {"mask_mod": lambda b, h, i, j: (i + j) % 3 > 0, "seq_lengths": (LENGTH, LENGTH)}
        blocks = flex.BlockMask.from_kv_blocks(*tensors, **settings)
        return flex.flex_attention(q, k, v, block_mask=blocks, return_lse=True)

    q, k, v = qkv(kv_heads=2)
    scores = (q.double() @ k.double().mT / math.sqrt(32)).masked_fill(~mask, -math.inf)
    expected = (scores.softmax(-1).nan_to_num() @ v.double()).half(), scores.logsumexp(-1).float()
    mod = from_torch(Function(function), (q, k, v, *tensors))
    actual = run(mod, list(map(to_numpy, (q, k, v, *tensors))), device=device)
    assert_close(actual, dict(enumerate(expected)), 3e-3)
    assert_streams(mod, LENGTH**2)


@pytest.mark.slow
def test_a_model_that_holds_its_block_mask_and_a_learnt_bias(device):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bias = torch.nn.Parameter(torch.randn(2, 2 * LENGTH))
            self.gain = torch.nn.Parameter(torch.tensor(0.5))
            self.blocks = flex.create_block_mask(
                lambda b, h, i, j: (i - j).abs() < 40, None, None, LENGTH, LENGTH, "cpu"
            )

        def forward(self, q, k, v):
            def biased(score, b, h, i, j):
                return score.float() + self.bias[h][i - j + LENGTH]

            return flex.flex_attention(q * self.gain, k, v, biased, self.blocks, enable_gqa=True)

    model, args = Model(), qkv()
    mod = from_torch(model, args)
    with torch.no_grad():
        assert_close([computed(mod, args, device)], {"result": model(*args)}, 3e-3)
    assert_streams(mod, LENGTH**2)


@pytest.mark.slow
def test_dynamic_sizes_and_a_program_that_is_left_as_it_was(device):
    def causal(score, b, h, i, j):
        return torch.where(j <= i, score + b, -math.inf)

    model = Function(lambda *args: flex.flex_attention(*args, causal, enable_gqa=True))
    shapes = ((dict.fromkeys((0, 2), torch.export.Dim.DYNAMIC),) * 3,)
    program = torch.export.export(model, qkv(9, 2), dynamic_shapes=shapes)
    code, args = program.graph_module.code, qkv(21, 3)
    mod = from_torch(program)
    assert program.graph_module.code == code
    assert_close([computed(mod, args, device)], {"result": model(*args)}, 3e-3)
    assert_streams(mod, None, launches=1)
