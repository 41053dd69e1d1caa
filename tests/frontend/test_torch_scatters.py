"""Scatters that reduce, bags, segments and searches run wholly in our kernels."""

import pytest
from support.pytorch_helpers import assert_same_results, torch

F = torch.nn.functional
pytestmark = [
    pytest.mark.usefixtures("fresh_torch"),
    pytest.mark.filterwarnings("ignore:index_reduce|The reduce argument"),
]
IDS = [2, 0, 2, 4, 2, 0]


def numbers(*shape, dtype=torch.float32):
    x = (torch.randn(shape) * 3).to(dtype)
    if x.is_floating_point():
        x.view(-1)[1] = torch.nan
    return x


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.int8, marks=pytest.mark.slow)])
def test_scatters_that_reduce(device, dtype):
    def function(x, ids, rows):
        spread, results = ids.expand(2, -1), {}
        for how, own in [("sum", False), ("mean", True), ("prod", False), ("amin", True)]:
            results[how, own] = x.scatter_reduce(-1, spread, rows, how, include_self=own)
        for how, own in [("mean", False), ("amax", False), ("prod", True)]:
            results[how, own] = x.index_reduce(1, ids, rows, how, include_self=own)
        return results | {"by": x.scatter(1, spread, 2, reduce="multiply")}

    args = numbers(3, 5, dtype=dtype), torch.tensor(IDS), numbers(3, 6, dtype=dtype)
    assert_same_results(function, args, device)


def test_bags_and_segments(device):
    def function(table, ids, offsets, weights):
        rows, lengths, bounds = table[ids], offsets.diff(), offsets[1:]
        return {
            "sum": F.embedding_bag(ids, table, offsets, mode="sum", per_sample_weights=weights),
            "mean": F.embedding_bag(ids, table, offsets, padding_idx=0, include_last_offset=True),
            "max": F.embedding_bag(ids.view(2, 3), table, mode="max"),
            "segment mean": torch.segment_reduce(rows, "mean", lengths=lengths),
            "segment max": torch.segment_reduce(rows, "max", offsets=bounds, initial=-1),
            "repeated": table[:4].repeat_interleave(lengths, 0, output_size=6),
        }

    args = torch.randn(5, 4), torch.tensor(IDS), torch.tensor([0, 1, 1, 2, 6]), torch.randn(6)
    assert_same_results(function, args, device)


def test_searches_and_flat_writes(device):
    def function(rows, values, ids):
        order = rows.flip(-1).argsort(stable=True)
        return {
            "left": torch.searchsorted(rows, values),
            "right": torch.searchsorted(rows, values, side="right", out_int32=True),
            "shared": torch.searchsorted(rows[0], values, right=True),
            "number": torch.searchsorted(rows[1].flip(0), 0.5, sorter=order[1]),
            "masked": rows.masked_scatter(rows[0] > 0, values),
            "put": rows.T.put(ids, rows[1], accumulate=True),
        }

    rows = torch.randn(2, 6).round().sort().values
    values = torch.cat([rows, numbers(2, 4)], 1)
    assert_same_results(function, (rows, values, torch.tensor(IDS)), device)


def test_the_places_of_a_pools_peaks_and_its_gradient(backend_modules):
    def function(x):
        settings = {"stride": 2, "padding": 1, "dilation": (1, 2), "ceil_mode": True}
        gradient = torch.func.grad(lambda x: F.max_pool2d(x, 3, 2, 1).sin().sum())(x[1])
        return *F.max_pool2d(x, (3, 2), **settings, return_indices=True), gradient

    x = torch.randn(2, 2, 6, 7, device=backend_modules.device).round()
    x[0, 0, 2, 1:4], x[0, 1, :3] = torch.nan, -torch.inf
    fast = torch.compile(function, backend=backend_modules.backend, fullgraph=True)
    torch.testing.assert_close(fast(x), function(x), equal_nan=True)


@pytest.mark.slow
def test_dynamic_sizes_and_bad_lengths(backend_modules):
    bag = torch.nn.EmbeddingBag(9, 4, device=backend_modules.device)

    def function(ids, lengths):
        bags = bag(ids, lengths.cumsum(0) - lengths)
        return bags.repeat_interleave(lengths, 0, output_size=ids.shape[0])

    fast = torch.compile(function, backend=backend_modules.backend, dynamic=True, fullgraph=True)
    with torch.device(backend_modules.device):
        for lengths in map(torch.tensor, ([3, 0, 4], [1, 2, 2, 0, 5])):
            ids = torch.randint(9, (int(lengths.sum()),))
            torch.testing.assert_close(fast(ids, lengths), function(ids, lengths))
    assert len(backend_modules) == 1
    if backend_modules.device == "cpu":  # On a GPU, it would end the CUDA context.
        with pytest.raises(RuntimeError, match="repeat_interleave's lengths"):
            fast(ids[:8], lengths)
