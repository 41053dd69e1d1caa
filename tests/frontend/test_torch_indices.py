"""An index that PyTorch refuses is an error here too, and one that it ignores is not.

Runs that stop are emulated, since on a GPU they end the context.
"""

import pytest
from support.pytorch_helpers import STRICT, Function, assert_same_results, to_numpy, torch

from relax_fuse.emulator import KernelFault
from relax_fuse.errors import UsageError
from relax_fuse.frontend import backend
from relax_fuse.frontend.pytorch import from_torch
from relax_fuse.runner import build, run
from relax_fuse.target.devices import resolve_device

F = torch.nn.functional

#: Each indexes an axis of 4.
LOOKUPS = {
    "embedding": lambda x, i: F.embedding(i, x),
    "index": lambda x, i: x[i, i * 0],
    "gather": lambda x, i: x.gather(0, i[None]),
    "index_select": lambda x, i: x.index_select(1, i),
    "take": lambda x, i: x[0].take(i),
    "index_put": lambda x, i: x.index_put((i,), x[0] * 2),
    "index_add": lambda x, i: x.index_add(1, i, x[:, :2]),
    "scatter": lambda x, i: x.scatter(0, i[None], 1.0),
    "one_hot": lambda x, i: F.one_hot(i, 4),
    "nll_loss": lambda x, i: F.nll_loss(x[:2], i),
    "max_unpool": lambda x, i: F.max_unpool1d(x[None, :2, :1], i.view(1, 2, 1), 4),
}


def test_an_index_out_of_range_stops_the_run():
    def each(x, indices):
        return [lookup(x, i) for lookup, i in zip(LOOKUPS.values(), indices, strict=True)]

    x, good = torch.randn(4, 4), torch.tensor([[3, 0]] * len(LOOKUPS))
    program = build(from_torch(Function(each), (x, good)), device="emulator")
    program(x.numpy(), good.numpy())
    for at in range(len(LOOKUPS)):
        bad = good.clone()
        bad[at, 0] = 4
        with pytest.raises(KernelFault, match="index 4 is out of range for an axis of 4"):
            program(x.numpy(), bad.numpy())


@pytest.mark.skipif(resolve_device("auto") == "cuda", reason="the backend would run on the GPU")
def test_one_hot_has_no_class_beyond_its_count_or_below_zero():
    torch.compiler.reset()
    one_hot = torch.compile(
        lambda i: F.one_hot(i, 3), backend=backend.compile_graph, options=STRICT
    )
    assert one_hot(torch.tensor([2, 0])).tolist() == [[0, 0, 1], [1, 0, 0]]
    for bad in (3, -1):
        with pytest.raises(KernelFault, match="out of range"):
            one_hot(torch.tensor([bad, 0]))


def test_a_bad_index_among_constants_is_refused():
    model = Function(lambda x: x + torch.arange(4.0)[torch.tensor([7])])
    with pytest.raises(UsageError, match="index 7 is out of bounds"):
        from_torch(model, (torch.ones(1),))


def test_an_index_that_pytorch_never_reads_is_no_error(device):
    def ops(x, target, grid):
        masked = torch.ops.aten._unsafe_masked_index
        return {
            "ignore_index": F.cross_entropy(x, target, x[0].abs(), label_smoothing=0.1),
            "masked": masked(x, (target >= 0)[:, None], [target], 7.0),
            **{
                mode: F.grid_sample(x[None, None], grid, mode, align_corners=False)
                for mode in ("nearest", "bilinear")
            },
        }

    torch.manual_seed(0)
    grid = torch.tensor([[[[-1.1, 0.3], [9.0, -9.0], [1e6, 0.0]]]])
    assert_same_results(ops, (torch.randn(3, 4), torch.tensor([2, -100, 0]), grid), device)


def test_rows_beyond_the_last_expert_are_no_error(device):
    x, weights = torch.randn(16, 8).bfloat16(), torch.randn(2, 8, 8).bfloat16()
    args = x, weights, torch.tensor([5, 12], dtype=torch.int32)
    mod = from_torch(Function(lambda *args: torch._grouped_mm(*args)[:12]), args)
    actual = run(mod, list(map(to_numpy, args)), device=device).astype("float32")
    expected = torch.cat([x[:5] @ weights[0], x[5:12] @ weights[1]])
    torch.testing.assert_close(torch.from_numpy(actual).bfloat16(), expected)
