"""Everyday PyTorch ops, with shapes, layouts and dtypes drawn at random."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

#: The largest tensor of a case has about this many elements, and a product so many terms.
_ELEMENTS, _TERMS = (1 << 21, 1 << 26), (1 << 28, 1 << 37)
_HALVES = torch.bfloat16, torch.float16
_FLOATS = *_HALVES, torch.float32


@dataclass(frozen=True)
class Operand:
    shape: tuple[int, ...]
    dtype: torch.dtype
    #: Its axes from the outermost in memory; by default, in order.
    order: tuple[int, ...] = ()
    scale: float = 1.0
    index_below: int = 0

    def draw(self, device: str) -> Any:
        if self.index_below:
            return torch.randint(self.index_below, self.shape, device=device)
        order = self.order or tuple(range(len(self.shape)))
        data = torch.randn([self.shape[axis] for axis in order], device=device) * self.scale
        return data.to(self.dtype).permute([order.index(axis) for axis in range(len(order))])

    def __str__(self) -> str:
        order = f" as {''.join(map(str, self.order))}" if self.order else ""
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}{order}".replace(
            ", ", ","
        )


@dataclass(frozen=True)
class Case:
    name: str
    function: Callable[..., Any]
    operands: Sequence[Operand]

    def __str__(self) -> str:
        return " ".join([self.name, *map(str, self.operands)])


class Draw(random.Random):
    """`shrink` divides the sizes of its cases, for tests."""

    shrink = 1

    def size(self, low: float, high: float, multiple: int = 1) -> int:
        drawn = math.exp(self.uniform(math.log(low), math.log(max(low, high))))
        return max(round(drawn / multiple), 1) * multiple

    def side(self, low: float, high: float) -> int:
        """Most are aligned, as in real models."""
        return self.size(low, high, self.choice((1, 8, 64, 64, 128)))

    def elements(self) -> float:
        return self.size(*_ELEMENTS) / self.shrink

    def rows(self, shortest: int, longest: int) -> tuple[int, int]:
        elements = self.elements()
        length = self.side(min(shortest, elements), min(longest, elements))
        return max(round(elements / length), 1), length


def _product_sides(draw: Draw, shrink: int = 1) -> tuple[int, int, int]:
    n, k = (draw.side(64, 16384 / draw.shrink) for _ in range(2))
    least, most = (terms / (n * k * shrink * draw.shrink) for terms in _TERMS)
    return draw.size(max(least, 1), min(most, _ELEMENTS[1] / max(n, k))), n, k


def _gemm(draw: Draw) -> Case:
    dtype = draw.choice((*_HALVES, *_FLOATS))
    m, n, k = _product_sides(draw, 16 if dtype is torch.float32 else 1)
    left, right = draw.choice(((), (), (), (1, 0))), draw.choice(((), (1, 0), (1, 0)))
    operands = [Operand((m, k), dtype, left), Operand((k, n), dtype, right, k**-0.5)]
    if draw.random() < 0.5:
        return Case("matmul", torch.matmul, operands)
    operands.append(Operand((n,), dtype))
    return Case("matmul, bias, relu", lambda a, b, c: torch.addmm(c, a, b).relu(), operands)


def _thin_gemm(draw: Draw) -> Case:
    dtype, m = draw.choice(_HALVES), draw.size(1, 64)
    n, k = (draw.size(1024 / draw.shrink, 16384 / draw.shrink, 128) for _ in range(2))
    weights = Operand((k, n), dtype, draw.choice(((), (1, 0), (1, 0))), k**-0.5)
    return Case("matmul", torch.matmul, [Operand((m, k), dtype), weights])


def _batched_gemm(draw: Draw) -> Case:
    dtype, (m, n, k) = draw.choice(_HALVES), (draw.size(16, 512, 8) for _ in range(3))
    batch = max(round(draw.elements() / max(m * n, m * k, n * k)), 2)
    right = Operand((batch, k, n), dtype, draw.choice(((), (0, 2, 1))), k**-0.5)
    return Case("bmm", torch.bmm, [Operand((batch, m, k), dtype), right])


def _reduced_gemm(draw: Draw) -> Case:
    dtype, (m, n, k) = draw.choice(_HALVES), _product_sides(draw)
    name, reduce = draw.choice([("logsumexp", torch.logsumexp), ("amax", torch.amax)])
    operands = [Operand((m, k), dtype), Operand((k, n), dtype, (1, 0), k**-0.5)]
    return Case(f"matmul, {name}", lambda a, b: reduce((a @ b).float(), -1), operands)


def _images(draw: Draw, rank: int, channels: int, elements: float) -> Operand:
    side = draw.size(*{1: (128, 4096), 2: (7, 112), 3: (8, 32)}[rank])
    batch = max(round(elements / (channels * side**rank)), 1)
    order = (0, *range(2, rank + 2), 1) if rank > 1 and draw.random() < 0.5 else ()
    return Operand((batch, channels, *[side] * rank), draw.choice(_HALVES), order)


def _convolution(draw: Draw) -> Case:
    rank, taps = draw.choice((1, 2, 2, 2, 3)), draw.choice((1, 3, 3, 3, 5))
    inputs, outputs = (draw.size(32, 512, 32) for _ in range(2))
    stride, groups = draw.choice((1, 1, 2)), draw.choice((1, 1, 1, 4))
    dilation = draw.choice((1, 1, 1, 2)) if stride == 1 else 1
    terms = inputs // groups * taps**rank
    most = _TERMS[1] / 4 * inputs / (outputs * terms)
    data = _images(draw, rank, inputs, min(draw.elements() / 2, most))
    is_transposed = draw.random() < 0.15
    if is_transposed:
        shape = (inputs, outputs // groups, *[taps] * rank)
    else:
        shape = (outputs, inputs // groups, *[taps] * rank)
    name = f"conv{'_transpose' * is_transposed}{rank}d"
    settings = {"stride": stride, "padding": taps // 2, "dilation": dilation, "groups": groups}
    convolve = getattr(functional, name)
    return Case(
        f"{name}, relu {' '.join(f'{key}={n}' for key, n in settings.items() if n != 1)}",
        lambda x, w: convolve(x, w, **settings).relu(),
        [data, Operand(shape, data.dtype, data.order, terms**-0.5)],
    )


def _depthwise(draw: Draw) -> Case:
    rank, taps, stride = draw.choice((1, 2, 2)), draw.choice((3, 3, 5, 7)), draw.choice((1, 1, 2))
    data = _images(draw, rank, channels := draw.size(32, 1024, 16), draw.elements())
    convolve = getattr(functional, f"conv{rank}d")
    return Case(
        f"depthwise stride={stride}",
        lambda x, w: convolve(x, w, stride=stride, padding=taps // 2, groups=channels),
        [data, Operand((channels, 1, *[taps] * rank), data.dtype, scale=1 / taps)],
    )


def _pool(draw: Draw) -> Case:
    name, window = (
        draw.choice(("max_pool2d", "avg_pool2d")),
        draw.choice(((2, 2, 0), (3, 2, 1), (3, 1, 1))),
    )
    data = _images(draw, 2, draw.size(16, 512, 16), draw.elements())
    pool = getattr(functional, name)
    return Case(f"{name}{window}", lambda x: pool(x, *window), [data])


def _along_an_axis(name: str, function: Callable[[Any, int], Any]) -> Callable[[Draw], Case]:
    def make(draw: Draw) -> Case:
        shape, axis = draw.rows(64, 1 << 20), draw.choice((1, 1, 1, 0))
        operand = Operand(shape if axis else shape[::-1], draw.choice(_FLOATS))
        return Case(f"{name} axis={axis}", lambda x: function(x, axis), [operand])

    return make


def _top_k(draw: Draw) -> Case:
    shape = draw.rows(256, 1 << 20)
    k = draw.size(1, min(256, shape[1] // 4))
    return Case(f"topk k={k}", lambda x: x.topk(k).values, [Operand(shape, draw.choice(_FLOATS))])


def _index_add(draw: Draw) -> Case:
    count, width = draw.rows(16, 4096)
    targets = draw.size(count / 64, count)
    operands = [
        Operand((targets, width), torch.float32),
        Operand((count,), torch.int64, index_below=targets),
        Operand((count, width), torch.float32),
    ]
    return Case("index_add", lambda x, ids, rows: x.index_add(0, ids, rows), operands)


def _rearrangement(draw: Draw) -> Case:
    dtype, form = draw.choice(_FLOATS), draw.randrange(4)
    if form < 2:
        operand = Operand(draw.rows(64, 16384), dtype)
        return Case("transpose", lambda x: x.T.contiguous(), [operand])
    side, channels = draw.size(16, 256), 3 if form == 2 else draw.size(4, 256, 4)
    batch = max(round(draw.elements() / (channels * side * side)), 1)
    if form == 2:
        operand = Operand((batch, side, side, 3), dtype)
        return Case("channels first", lambda x: x.permute(0, 3, 1, 2).contiguous(), [operand])
    operand = Operand((batch, channels, side, side), dtype)
    return Case("pixel_shuffle", lambda x: functional.pixel_shuffle(x, 2), [operand])


FAMILIES = (
    _gemm,
    _thin_gemm,
    _convolution,
    _top_k,
    _along_an_axis("softmax", torch.softmax),
    _rearrangement,
    _gemm,
    _batched_gemm,
    _depthwise,
    _along_an_axis("sort", lambda x, axis: x.sort(axis).values),
    _index_add,
    _reduced_gemm,
    _convolution,
    _pool,
    _along_an_axis("cumsum", torch.cumsum),
)


def draw_case(seed: int, number: int, shrink: int = 1) -> Case:
    """The families take turns, so any run of cases has about equal shares."""
    draw = Draw(f"{seed} {number}")
    draw.shrink = shrink
    return FAMILIES[number % len(FAMILIES)](draw)
