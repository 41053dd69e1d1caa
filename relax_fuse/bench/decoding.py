"""Benchmarks one step of decoding under `torch.compile`, with CUDA graphs."""

from __future__ import annotations

import copy
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from relax_fuse.frontend.backend import compile_graph

from .contenders import in_torch
from .decoders import Decoder
from .measure import measure
from .results import OURS, Result
from .timing import Card
from .whole_models import judge_against

_WALL_CALLS = 20
_SETTINGS: dict[str, dict[str, Any]] = {
    OURS: {"backend": compile_graph, "mode": "reduce-overhead"},
    "compile": {"options": {"triton.cudagraphs": True, "coordinate_descent_tuning": True}},
    "max-autotune": {"mode": "max-autotune"},
}


class _Layer(torch.nn.Module):
    def __init__(self, sizes: Decoder) -> None:
        super().__init__()
        linear = functools.partial(torch.nn.Linear, bias=False)
        width, narrow = sizes.width, sizes.kv_heads * sizes.head_size
        self.first_norm, self.second_norm = (torch.nn.RMSNorm(width, 1e-6) for _ in range(2))
        self.q, self.k, self.v, self.out = (
            linear(width, n) for n in (width, narrow, narrow, width)
        )
        self.gate, self.up = (linear(width, sizes.hidden) for _ in range(2))
        self.down = linear(sizes.hidden, width)
        cache = sizes.batch, sizes.kv_heads, sizes.capacity, sizes.head_size
        self.keys, self.values = (torch.nn.Buffer(torch.randn(cache)) for _ in range(2))

    def forward(self, x: Any, position: Any, cos: Any, sin: Any, seen: Any) -> Any:
        def rotated(heads: Any) -> Any:
            low, high = heads.chunk(2, -1)
            return heads * cos + torch.cat([-high, low], -1) * sin

        normed, split = self.first_norm(x), (-1, self.keys.shape[-1])
        q, k, v = (f(normed).unflatten(-1, split).transpose(1, 2) for f in (self.q, self.k, self.v))
        self.keys.index_copy_(2, position, rotated(k))
        self.values.index_copy_(2, position, v)
        mixed = functional.scaled_dot_product_attention(
            rotated(q), self.keys, self.values, seen, enable_gqa=True
        )
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        normed = self.second_norm(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class Step(torch.nn.Module):
    """The logits for one token of each sequence, whose key and value it writes at `position`."""

    def __init__(self, sizes: Decoder) -> None:
        super().__init__()
        self.head = torch.nn.Linear(sizes.width, sizes.vocabulary, bias=False)
        self.layers = torch.nn.ModuleList(_Layer(sizes) for _ in range(sizes.layers))
        self.norm = torch.nn.RMSNorm(sizes.width, 1e-6)
        angles = torch.randn(sizes.capacity, sizes.head_size)
        self.cos, self.sin = torch.nn.Buffer(angles.cos()), torch.nn.Buffer(angles.sin())

    def forward(self, tokens: Any, position: Any) -> Any:
        x = self.head.weight[tokens]
        seen = torch.arange(len(self.cos), device=x.device) <= position
        for layer in self.layers:
            x = layer(x, position, self.cos[position], self.sin[position], seen[None, None, None])
        return self.head(self.norm(x))


@torch.no_grad()
def measure_decoder(
    card: Card, sizes: Decoder, dtype: str, names: Sequence[str], rounds: int
) -> dict[str, Result]:
    """Each call writes the same position, so the cache does not change what a call gives."""
    with torch.device(card.device):
        step = Step(sizes).to(getattr(torch, dtype))
        position = torch.tensor([sizes.length])
        inputs = [[torch.randint(sizes.vocabulary, (sizes.batch, 1)), position] for _ in range(2)]
    judge = judge_against(copy.deepcopy(step).float()(*inputs[0]), step(*inputs[0]))
    torch.compiler.reset()
    calls = {
        name: step if name == "eager" else _as_a_step(step, _SETTINGS[name])
        for name in names
        if name in (*_SETTINGS, "eager")
    }
    results = measure(card, {name: in_torch(x) for name, x in calls.items()}, inputs, judge, rounds)
    for name, result in results.items():
        if not result.error:
            result.wall_microseconds = _wall_seconds(card, calls[name], inputs[0]) * 1e6
    return results


def _as_a_step(step: Step, settings: dict[str, Any]) -> Callable[..., Any]:
    compiled = torch.compile(step, dynamic=False, fullgraph=True, **settings)

    def call(*inputs: Any) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        return compiled(*inputs)

    return call


def _wall_seconds(card: Card, call: Callable[..., Any], inputs: Sequence[Any]) -> float:
    card.synchronize()
    start = time.perf_counter()
    for _ in range(_WALL_CALLS):
        call(*inputs)
    card.synchronize()
    return (time.perf_counter() - start) / _WALL_CALLS
