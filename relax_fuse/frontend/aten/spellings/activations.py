"""Activations as PyTorch's CUDA kernels compute them, where its decompositions are slower.

An exact division branches, which holds up a GEMM's few warps in their epilogue.
"""

from __future__ import annotations

from typing import Any

from .registry import aten, spells, widened


@spells(aten.hardsigmoid.default)
def _hard_sigmoid(x: Any) -> Any:
    return ((widened(x) + 3).clamp(0, 6) * (1 / 6)).to(x.dtype)


@spells(aten.hardswish.default)
def _hard_swish(x: Any) -> Any:
    wide = widened(x)
    return (wide * (wide + 3).clamp(0, 6) * (1 / 6)).to(x.dtype)
