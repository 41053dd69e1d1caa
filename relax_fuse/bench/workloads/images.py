"""Depthwise convolutions, pools and changes of layout."""

from __future__ import annotations

import math
from typing import Any

from tvm import relax
from tvm.relax import op

from .workload import Input, Workload, trace


def _images(dtype: str, shape: tuple[int, ...], layout: str) -> Input:
    """`shape` is NCHW, whatever the layout."""
    return Input("images", tuple(shape["NCHW".index(letter)] for letter in layout), dtype)


def _permuted(x: Any, source: str, target: str) -> Any:
    return x.permute([source.index(letter) for letter in target])


def depthwise(dtype: str, shape: tuple[int, ...], taps: int, layout: str = "NCHW") -> Workload:
    channels = shape[1]
    filters = Input("filters", (channels, 1, taps, taps), dtype, deviation=1 / taps)
    inputs = [_images(dtype, shape, layout), filters]

    def in_relax(x: relax.Var, w: relax.Var) -> relax.Expr:
        return op.nn.conv2d(x, w, padding=taps // 2, groups=channels, data_layout=layout)

    def in_torch(x: Any, w: Any) -> Any:
        from torch.nn.functional import conv2d

        y = conv2d(_permuted(x, layout, "NCHW"), w, padding=taps // 2, groups=channels)
        return _permuted(y, "NCHW", layout)

    flops = 2 * math.prod(shape) * taps**2
    return Workload(trace(in_relax, inputs), inputs, in_torch, flops=flops)


def causal_convolution(dtype: str, shape: tuple[int, ...], taps: int) -> Workload:
    """Mamba's. `shape` is (batch, tokens, channels), and the result has its tokens last."""
    _, tokens, channels = shape
    inputs = [Input("x", shape, dtype), Input("filters", (channels, 1, taps), dtype, deviation=0.5)]

    def in_relax(x: relax.Var, w: relax.Var) -> relax.Expr:
        y = op.nn.conv1d(op.permute_dims(x, [0, 2, 1]), w, padding=taps - 1, groups=channels)
        return op.nn.silu(op.strided_slice(y, [2], [0], [tokens]))

    def in_torch(x: Any, w: Any) -> Any:
        from torch.nn.functional import conv1d, silu

        return silu(conv1d(x.mT, w, padding=taps - 1, groups=channels)[..., :tokens])

    return Workload(trace(in_relax, inputs), inputs, in_torch)


def max_pool(dtype: str, shape: tuple[int, ...], layout: str = "NCHW") -> Workload:
    """A ResNet's: 3 x 3 at a stride of 2."""
    inputs = [_images(dtype, shape, layout)]

    def in_torch(x: Any) -> Any:
        from torch.nn.functional import max_pool2d

        return _permuted(max_pool2d(_permuted(x, layout, "NCHW"), 3, 2, 1), "NCHW", layout)

    mod = trace(lambda x: op.nn.max_pool2d(x, 3, 2, 1, layout=layout), inputs)
    return Workload(mod, inputs, in_torch)


def permute(dtype: str, shape: tuple[int, ...], axes: tuple[int, ...]) -> Workload:
    inputs = [Input("x", shape, dtype)]
    mod = trace(lambda x: op.permute_dims(x, axes), inputs)
    return Workload(mod, inputs, lambda x: x.permute(axes).contiguous())
