"""Convolutions and pools, which few of the tensors in other graphs would suit."""

from __future__ import annotations

from tvm import relax
from tvm.relax import op

from .draft import FLOATS, Draft, dtype, is_static, require, shape


def begin(d: Draft) -> None:
    d.most_elements = 40_000
    d.operand(d.shape(d.pick(3, 4, 4, 4, 5)), d.dtype(FLOATS))


def spread(d: Draft, x: relax.Var) -> None:
    """A transposed convolution, with channels first or last."""
    rank, is_last = len(shape(x)) - 2, d.chance(0.5)
    require(dtype(x) in FLOATS and 1 <= rank <= 3 and all(map(d.least, shape(x))))
    places, channels = (shape(x)[1:-1], shape(x)[-1]) if is_last else (shape(x)[2:], shape(x)[1])
    require(is_static(channels))
    letters = "DHW"[-rank:]
    layout = f"N{letters}C" if is_last else f"NC{letters}"
    taps, strides, dilation = (
        [d.pick(*choices) for _ in places]
        for choices in ((1, 2, 3, 3, 4, 5), (1, 2, 2, 2, 3, 4), (1, 1, 1, 2, 3))
    )
    padding = [d.pick(0, (count - 1) // 2) for count in taps]
    extra = [d.rng.randrange(stride) for stride in strides]
    groups = d.pick(1, 1, 2) if channels % 2 == 0 else 1
    weight = d.operand((channels, d.pick(1, 3, 8, 24), *taps), dtype(x))
    convolve = getattr(op.nn, f"conv{rank}d_transpose")
    d.emit(convolve(x, weight, strides, padding, extra, dilation, groups, layout, f"IO{letters}"))


def slide(d: Draft, x: relax.Var) -> None:
    """A depthwise convolution or a pool, with channels first or last."""
    rank, is_last = len(shape(x)) - 2, d.chance(0.5)
    require(dtype(x) in FLOATS and 1 <= rank <= 3 and all(map(d.least, shape(x))))
    places, channels = (shape(x)[1:-1], shape(x)[-1]) if is_last else (shape(x)[2:], shape(x)[1])
    letters = "DHW"[-rank:]
    layout = f"N{letters}C" if is_last else f"NC{letters}"
    taps = [d.pick(1, 2, 3, 3, 3, 4, 5, 7) for _ in places]
    strides, dilation = ([d.pick(1, 1, 1, 2, 2, 3) for _ in places] for _ in range(2))
    reaches = [(count - 1) * gap for count, gap in zip(taps, dilation, strict=True)]
    padding = [d.pick(0, count // 2, count // 2) for count in taps]
    is_inside = (d.least(n) + 2 * p > r for n, p, r in zip(places, padding, reaches, strict=True))
    require(all(is_inside))
    if is_static(channels) and d.chance(0.6):
        weight = d.operand((channels * d.pick(1, 1, 1, 2), 1, *taps), dtype(x))
        convolve = getattr(op.nn, f"conv{rank}d")
        d.emit(convolve(x, weight, strides, padding, dilation, channels, layout, f"OI{letters}"))
    else:
        pool = getattr(op.nn, f"{d.pick('max', 'avg')}_pool{rank}d")
        d.emit(pool(x, taps, strides, padding, dilation, layout=layout))
