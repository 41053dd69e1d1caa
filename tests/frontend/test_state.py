"""What a PyTorch model writes to is updated in place, at the cost of the rows that change."""

import copy
import types

import numpy as np
import pytest
from support.pytorch_helpers import Function, copies_made, to_numpy, torch
from support.updates import kernels_of, largest_store

import relax_fuse
from relax_fuse.bridge.updates import updates_of
from relax_fuse.errors import UsageError


def assert_as_in_eager(fast, function, *args):
    ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
    torch.testing.assert_close((fast(*ours), ours), (function(*theirs), theirs))


def test_each_spelling_of_a_write_costs_its_rows(backend_modules):
    def function(at, rows, indexed, copied, put, sliced, selected, layered, transposed):
        indexed[:, at] = rows
        copied.index_copy_(1, at, rows * 2)
        put.index_put_((torch.arange(2, device=at.device), at), rows[0])
        sliced[:, 3:5] = rows
        selected[:, -1] = rows[0]
        layered[1][at], layered[0, at] = rows
        transposed[:, at] = rows
        return indexed, copied[:, :5]

    with torch.device(backend_modules.device):
        caches = [*(torch.randn(2, 24, 8) for _ in range(6)), torch.randn(24, 2, 8).transpose(0, 1)]
        args = torch.tensor([4, 22]), torch.randn(2, 2, 8), *caches
    fast = torch.compile(function, backend=backend_modules.backend, fullgraph=True)
    assert_as_in_eager(fast, function, *args)
    assert largest_store(backend_modules[0]) == args[1].numel() and copies_made(fast, *args) == 0
    assert fast(*args)[1].data_ptr() == caches[1].data_ptr()


def test_each_spelling_of_an_accumulation_costs_its_rows(fresh_torch):
    def function(at, rows, added, put, scattered, reduced, multiplied):
        added.index_add_(0, at, rows, alpha=2)
        put.index_put_((at,), rows, accumulate=True)
        scattered.scatter_add_(0, at[:, None].expand_as(rows), rows)
        reduced.scatter_reduce_(0, at[:, None].expand_as(rows), rows, "amax")
        multiplied.index_reduce_(0, at, rows, "prod")

    rows, *state = (torch.zeros(n, 8, dtype=torch.bfloat16) for n in (3, *[64] * 5))
    mod = relax_fuse.from_torch(Function(function), (torch.tensor([1, 2, 1]), rows, *state))
    assert largest_store(mod) == rows.numel()


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 5, 20])
def test_accumulations_into_halves_follow_eager(backend_modules, count):
    """The numbers are small integers, so that no order of sums rounds."""

    def function(places, rows, columns, layered, twice, ranged):
        at = places[:, 0]
        columns.scatter_add_(0, places, rows)
        layered[1].index_add_(1, at, rows.t())
        between = twice.index_add_(0, at, rows)[:2] * 2
        twice.index_add_(0, places[:, 1], twice[at])
        ranged.index_put_((torch.arange(count, device=at.device) - at[0],), rows, accumulate=True)
        return between

    with torch.device(backend_modules.device):
        shapes = (count, 8), (64, 8), (2, 8, 64), (64, 8), (64, 8)
        args = torch.randint(4, (count, 8)), *(torch.randint(-3, 4, x).half() for x in shapes)
    fast = torch.compile(function, backend=backend_modules.backend, fullgraph=True)
    assert_as_in_eager(fast, function, *args)


def test_a_row_that_an_int_selects_compiles_once(backend_modules):
    def step(cache, row, at):
        cache.select(1, at).copy_(row)

    fast = torch.compile(step, backend=backend_modules.backend, fullgraph=True, dynamic=True)
    with torch.device(backend_modules.device):
        for at in (5, 0, 1, 23):
            assert_as_in_eager(fast, step, torch.randn(3, 24, 8), torch.randn(3, 8), at)
    (mod,) = backend_modules
    assert [len(store.free) for kernel in kernels_of(mod) for store in kernel.stores] == [2]


def test_a_position_that_is_an_int_compiles_once(backend_modules):
    def step(cache, rows, at):
        batch, length = rows.shape[:2]
        cache[:batch, at : at + length] = rows
        return cache[:batch, : at + length].sum(1)

    fast = torch.compile(step, backend=backend_modules.backend, fullgraph=True, dynamic=True)
    with torch.device(backend_modules.device):
        for at, batch, length in [(5, 2, 3), (0, 3, 2), (1, 2, 4), (17, 4, 2)]:
            assert_as_in_eager(fast, step, torch.randn(6, 24, 8), torch.randn(batch, length, 8), at)
    assert len(backend_modules) == 1


def test_state_that_kernels_cannot_write_where_it_lies(backend_modules):
    def function(state, other):
        before = other.clone()
        state[1:] = before[:-1] * 2

    fast = torch.compile(function, backend=backend_modules.backend, fullgraph=True)
    apart, unaligned, overlapping = (0, 512), (3, 512), (0, 16)
    for starts in (apart, unaligned, overlapping):
        ours, theirs = (torch.arange(1024.0, device=backend_modules.device) for _ in range(2))
        fast(*(ours[at : at + 400] for at in starts))
        function(*(theirs[at : at + 400] for at in starts))
        assert torch.equal(ours, theirs)


def test_inputs_may_swap_and_be_returned_as_they_were(backend_modules):
    def function(a, b):
        old = a.clone()
        a.copy_(b)
        b.copy_(old)
        return old

    fast = torch.compile(function, backend=backend_modules.backend, fullgraph=True)
    assert_as_in_eager(fast, function, *(torch.randn(8).to(backend_modules.device) for _ in "ab"))


def test_an_op_left_to_pytorch_reads_the_value_of_its_time(backend_modules):
    def function(read_after, read_before, at, row):
        read_after[at] = row * 2
        late = sum(torch.special.legendre_polynomial_p(x, 2) for x in (read_after, read_before))
        read_before[at] = row + 1
        return late

    with torch.device(backend_modules.device):
        args = torch.randn(6, 4), torch.randn(6, 4), torch.tensor([2]), torch.rand(1, 4) + 5
    fast = torch.compile(function, backend=backend_modules.lenient, fullgraph=True)
    assert_as_in_eager(fast, function, *args)
    assert sum(len(updates_of(mod["main"])) for mod in backend_modules) == 1


@pytest.mark.slow
def test_running_statistics_follow_eager_in_training(backend_modules):
    theirs = torch.nn.BatchNorm1d(4, device=backend_modules.device)
    fast = torch.compile(ours := copy.deepcopy(theirs), backend=backend_modules.lenient)
    with torch.enable_grad():
        for x in torch.randn(2, 6, 4, device=backend_modules.device):
            for layer in (fast, theirs):
                (layer(x) * x).sum().backward()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    torch.testing.assert_close(ours.weight.grad, theirs.weight.grad, rtol=1e-4, atol=1e-5)


class Recorder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)
        self.register_buffer("history", torch.zeros(32, 4))
        self.register_buffer("scale", torch.tensor(2.0))
        self.register_buffer("length", torch.tensor(0))

    def forward(self, x, *, total):
        rows = self.layer(x) * self.scale if x.shape[0] > 1 else self.scale * self.layer(x)
        self.history.index_copy_(0, torch.arange(x.shape[0]) + self.length, rows)
        self.length.add_(x.shape[0])
        total += rows.sum(0)
        return self.history.sum(0), total


@pytest.mark.parametrize("keep", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_from_torch_takes_state_and_keywords(device, fresh_torch, keep):
    model, total = Recorder(), torch.zeros(4)
    shapes = {"x": {0: torch.export.Dim("n", max=8)}, "total": None}
    mod = relax_fuse.from_torch(
        model, (torch.ones(3, 4),), shapes, kwargs={"total": total}, keep_params_as_input=keep
    )
    assert not (model.length or total.any())
    main = mod["main"]
    assert [x.name for x in main.params[:4]] == ["x", "total", "b_history", "b_length"]
    assert updates_of(main) == {1: 1, 2: 2, 3: 3}
    weights = [x.numpy() for x in main.attrs["params"]] if keep else []
    program = relax_fuse.runner.build(mod, device=device)
    state = [to_numpy(x).copy() for x in (total, model.history, model.length)]
    for x in (torch.randn(3, 4), torch.randn(1, 4), torch.randn(5, 4)):
        result, *state = program(x.numpy(), *state, *weights)
        expected = *model(x, total=total), model.history, model.length
        for ours, theirs in zip((result, *state), expected, strict=True):
            np.testing.assert_allclose(ours, to_numpy(theirs), rtol=1e-5, atol=1e-5)


def test_from_torch_takes_a_model_that_only_writes(fresh_torch):
    def write(cache, at, row):
        cache[at] = row

    args = torch.zeros(16, 4), torch.tensor([3]), torch.ones(1, 4)
    mod = relax_fuse.from_torch(Function(write), args)
    assert updates_of(mod["main"]) == {0: 0} and largest_store(mod) == 4
    with pytest.raises(UsageError, match="kwargs must be a dict"):
        relax_fuse.from_torch(Function(write), args, kwargs=[1])


def test_from_torch_takes_a_buffer_that_is_reached_through_another_object(fresh_torch):
    def write(at, row):
        return cache.keys.index_copy_(0, at, row).sum(0)

    model, cache = Function(write), types.SimpleNamespace(keys=torch.zeros(16, 4))
    model.register_buffer("keys", cache.keys, persistent=False)
    program = torch.export.export(model, (torch.tensor([3]), torch.ones(1, 4)))
    graph, mod = str(program.graph), relax_fuse.from_torch(program)
    assert updates_of(mod["main"]) == {1: 2} and mod["main"].params[2].name == "b_keys"
    assert largest_store(mod) == 4 and str(program.graph) == graph


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cache", "dynamic", "lengths"),
    [
        ("dynamic", True, (5, 9, 3, 40)),
        ("static", True, (5, 9, 3, 40)),
        ("static", None, (9, 5, 3)),
    ],
)
def test_hugging_faces_generate(backend_modules, cache, dynamic, lengths):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 64, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(**sizes, **heads, initializer_range=0.3, eos_token_id=None)
    with torch.device(backend_modules.device):
        model = transformers.LlamaForCausalLM(config).eval()
        prompts = [torch.randint(64, (1, length)) for length in lengths]
    settings = {"max_new_tokens": 5, "cache_implementation": cache, "disable_compile": True}
    expected = [model.generate(prompt, **settings) for prompt in prompts]
    model.forward = torch.compile(model.forward, backend=backend_modules.backend, dynamic=dynamic)
    torch.testing.assert_close([model.generate(x, **settings) for x in prompts], expected)
    assert len(backend_modules) <= (2 if dynamic else 3)
