"""Benchmarks the forward and backward passes of one step of training under `torch.compile`."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from relax_fuse.frontend.backend import compile_graph

from .contenders import COMPILE_MODES, compiled, in_torch
from .decoders import Decoder, Trained
from .measure import measure
from .results import OURS, Result
from .timing import Card
from .whole_models import judge_against


class _Adapted(nn.Module):
    """A frozen layer with a LoRA. `up` is not zero, as it is at first, so `down` has a gradient."""

    def __init__(self, inputs: int, outputs: int, rank: int) -> None:
        super().__init__()
        linear = functools.partial(nn.Linear, bias=False)
        self.base = linear(inputs, outputs).requires_grad_(False)
        self.down, self.up = linear(inputs, rank), linear(rank, outputs)

    def forward(self, x: Any) -> Any:
        return self.base(x) + 2 * self.up(self.down(x))


class _LlamaLayer(nn.Module):
    def __init__(self, sizes: Decoder, rank: int) -> None:
        super().__init__()
        linear = functools.partial(_Adapted, rank=rank)
        width, narrow = sizes.width, sizes.kv_heads * sizes.head_size
        self.norms = nn.ModuleList(nn.RMSNorm(width, 1e-6) for _ in range(2)).requires_grad_(False)
        self.qkv = nn.ModuleList(linear(width, n) for n in (width, narrow, narrow))
        self.gate, self.up = (linear(width, sizes.hidden) for _ in range(2))
        self.out, self.down = linear(width, width), linear(sizes.hidden, width)
        angles = torch.randn(sizes.length, sizes.head_size)
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def forward(self, x: Any) -> Any:
        def rotated(heads: Any) -> Any:
            low, high = heads.chunk(2, -1)
            return heads * self.cos + torch.cat([-high, low], -1) * self.sin

        normed, split = self.norms[0](x), (-1, self.cos.shape[-1])
        q, k, v = (f(normed).unflatten(-1, split).transpose(1, 2) for f in self.qkv)
        x = x + self.out(_attend(rotated(q), rotated(k), v))
        normed = self.norms[1](x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class _GptLayer(nn.Module):
    def __init__(self, sizes: Decoder) -> None:
        super().__init__()
        width, hidden, self.heads = sizes.width, sizes.hidden, sizes.heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, hidden), nn.GELU("tanh"), nn.Linear(hidden, width)
        )

    def forward(self, x: Any) -> Any:
        q, k, v = (t.unflatten(-1, (self.heads, -1)) for t in self.qkv(x).chunk(3, -1))
        x = x + self.out(_attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)))
        return x + self.mlp(x)


def _attend(q: Any, k: Any, v: Any) -> Any:
    is_grouped = k.shape[1] < q.shape[1]
    mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=is_grouped)
    return mixed.transpose(1, 2).flatten(2)


class Losses(nn.Module):
    """The cross-entropy of each token, in float32."""

    def __init__(self, trained: Trained) -> None:
        super().__init__()
        sizes, rank = trained.sizes, trained.rank
        self.table = nn.Embedding(sizes.vocabulary, sizes.width)
        self.places = None if rank else nn.Parameter(torch.randn(sizes.length, sizes.width))
        self.norm = (nn.RMSNorm if rank else nn.LayerNorm)(sizes.width, 1e-6)
        self.head = nn.Linear(sizes.width, sizes.vocabulary, bias=False)
        self.requires_grad_(not rank)
        self.layers = nn.Sequential(
            *(_LlamaLayer(sizes, rank) if rank else _GptLayer(sizes) for _ in range(sizes.layers))
        )

    def forward(self, tokens: Any, targets: Any) -> Any:
        x = self.table(tokens) if self.places is None else self.table(tokens) + self.places
        logits = self.head(self.norm(self.layers(x))).flatten(0, 1)
        return functional.cross_entropy(logits.float(), targets.flatten(), reduction="none")


def step(model: nn.Module, forward: Callable[..., Any], *inputs: Any) -> list[Any]:
    """The losses, then each gradient of their sum. Those of their mean underflow in float16."""
    losses = forward(*inputs)
    learnt = [x for x in model.parameters() if x.requires_grad]
    return [losses.detach(), *torch.autograd.grad(losses.sum(), learnt)]


@torch.enable_grad()
def measure_training(
    card: Card, trained: Trained, dtype: str, names: Sequence[str], rounds: int
) -> dict[str, Result]:
    """No optimiser runs, so every call does the same work on the same weights."""
    sizes = trained.sizes
    with torch.device(card.device):
        model = Losses(trained).to(getattr(torch, dtype))
        shape = sizes.batch, sizes.length
        inputs = [[torch.randint(sizes.vocabulary, shape) for _ in range(2)] for _ in range(2)]
    exact, eager = (step(x, x, *inputs[0]) for x in (copy.deepcopy(model).float(), model))
    judges = list(map(judge_against, exact, eager))

    def judge(outputs: list[Any]) -> tuple[bool, float | None]:
        """Each apart, or a wrong gradient of a small tensor would be lost among the large ones."""
        verdicts = [each([x]) for each, x in zip(judges, outputs, strict=True)]
        errors = [error for _, error in verdicts if error is not None]
        return all(ok for ok, _ in verdicts), max(errors) if len(errors) == len(judges) else None

    forwards = {peer: compiled(model, peer) for peer in names if peer in COMPILE_MODES}
    torch.compiler.reset()
    ours = torch.compile(model, backend=compile_graph, dynamic=False, fullgraph=True)
    forwards |= {OURS: ours, "eager": model}
    calls = {
        x: in_torch(functools.partial(step, model, forwards[x])) for x in names if x in forwards
    }
    return measure(card, calls, inputs, judge, rounds)
