"""A call that needs gradients works: its forward and its backward graph are both compiled."""

import copy

import pytest
from support.pytorch_helpers import torch

nn, F = torch.nn, torch.nn.functional


class Lora(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(16, 16).requires_grad_(False)
        self.down, self.up = nn.Linear(16, 4, bias=False), nn.Linear(4, 16, bias=False)
        self.norm = nn.LayerNorm(16)

    def forward(self, x):
        return F.gelu(self.norm(self.base(x) + 2 * self.up(self.down(x)))).square().mean()


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(20, 32), nn.LayerNorm(32)
        self.qkv, self.out = nn.Linear(32, 96), nn.Linear(32, 32)

    def forward(self, ids):
        h = self.table(ids[:, :-1])
        q, k, v = self.qkv(self.norm(h)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        h = h + self.out(mixed.transpose(1, 2).flatten(2))
        return F.cross_entropy(F.linear(h, self.table.weight).flatten(0, 1), ids[:, 1:].flatten())


class Convolutional(nn.Sequential):
    def __init__(self):
        norms = nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4, affine=True)
        super().__init__(nn.Conv2d(2, 4, 3), *norms, nn.ReLU(), nn.MaxPool2d(2))

    def forward(self, x):
        return super().forward(x).square().mean()


def assert_trains_as_in_eager(model, batches, backend, device, **settings):
    theirs = model.to(device)
    ours = copy.deepcopy(theirs)
    fast = torch.compile(ours, backend=backend, fullgraph=True, **settings)
    for batch in batches:
        outcomes = []
        for call, each in ((fast, ours), (theirs, theirs)):
            each.zero_grad()
            with torch.enable_grad():
                (loss := call(batch.to(device))).backward()
            torch.optim.SGD(each.parameters(), 0.1).step()
            outcomes.append((loss, [x.grad for x in each.parameters()], each.state_dict()))
        torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_lora_step_is_wholly_in_our_kernels(dynamic, backend_modules):
    batches = [torch.randn(5 + n * dynamic, 3, 16) for n in range(2)]
    where = backend_modules.backend, backend_modules.device
    assert_trains_as_in_eager(Lora(), batches, *where, dynamic=dynamic)
    assert len(backend_modules) == 2


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_small_gpt(dynamic, backend_modules):
    batches = [torch.randint(20, (3, 9 + n * dynamic)) for n in range(3)]
    where = backend_modules.lenient, backend_modules.device
    assert_trains_as_in_eager(Gpt(), batches, *where, dynamic=dynamic)


@pytest.mark.slow
def test_norms_that_keep_statistics(backend_modules, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    where = backend_modules.lenient, backend_modules.device
    assert_trains_as_in_eager(Convolutional(), torch.randn(2, 3, 2, 8, 8), *where)


@pytest.mark.parametrize(
    ("shape", "reduction", "is_weighted"),
    [
        ((6, 5), "mean", True),
        ((6, 5), "none", False),
        ((2, 5, 3, 4), "none", True),
        ((5,), "sum", True),
    ],
)
def test_the_gradient_of_cross_entropy_scatters_nothing(
    shape, reduction, is_weighted, backend_modules
):
    device = backend_modules.device
    logits = torch.randn(shape, device=device, requires_grad=True)
    targets = torch.randint(4, (shape[0], *shape[2:]) if len(shape) > 1 else (), device=device)
    weight = torch.rand(5, device=device) if is_weighted else None

    def loss(x):
        ignored = 1 if len(shape) > 1 else -100
        return F.cross_entropy(x, targets, weight, ignore_index=ignored, reduction=reduction) ** 2

    fast = torch.compile(loss, backend=backend_modules.backend, fullgraph=True)
    with torch.enable_grad():
        ours, theirs = (torch.autograd.grad(call(logits).sum(), logits) for call in (fast, loss))
    torch.testing.assert_close(ours, theirs)
    _, backward = backend_modules
    assert "scatter" not in backward.script()
