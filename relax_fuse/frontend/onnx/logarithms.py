"""The logarithms and exponentials that must keep the digits of a result near 0."""

from __future__ import annotations

import math

from tvm import relax

from relax_fuse.ir.dtypes import widened

from .node import Converter, Node

R = relax.op


def _wide(node: Node) -> relax.Expr:
    return node.builder.emit(R.astype(node.inputs[0], widened(node.dtype)))


def _log_of_one_plus(node: Node, x: relax.Expr) -> relax.Expr:
    """Kahan's form, which takes back the rounding of 1 + x."""
    one, infinity = (relax.const(n, widened(node.dtype)) for n in (1, math.inf))
    total = node.builder.emit(x + one)
    is_itself = R.logical_or(R.equal(total, one), R.equal(x, infinity))
    return R.where(is_itself, x, R.log(total) * (x / (total - one)))


def _expm1(node: Node) -> relax.Expr:
    x = _wide(node)
    one, half, tiny = (relax.const(n, widened(node.dtype)) for n in (1, 0.5, 2.0**-60))
    # Half of the least number would round to 0.
    return R.astype(R.where(R.abs(x) < tiny, x, R.tanh(x * half) * (R.exp(x) + one)), node.dtype)


def _log_softmax(node: Node) -> relax.Expr | None:
    """The peak's term is left out of the sum, where that 1 would swallow all the small ones."""
    if (rank := node.inputs[0].ty.ndim) < 0:
        return None
    axis = node.attrs.get("axis", 1 if node.opset < 13 else -1)
    axes = list(range(rank))[axis:] if node.opset < 13 else [axis]
    x, emit = _wide(node), node.builder.emit
    zero, one = (relax.const(n, widened(node.dtype)) for n in (0, 1))
    below = emit(x - R.max(x, axes, keepdims=True))
    is_peak = emit(R.equal(below, zero))
    others = R.sum(R.where(is_peak, zero, R.exp(below)), axes, keepdims=True)
    ties = R.sum(R.where(is_peak, one, zero), axes, keepdims=True) - one
    return R.astype(below - _log_of_one_plus(node, emit(others + ties)), node.dtype)


CONVERTERS: dict[str, Converter] = {
    "Expm1": _expm1,
    "Log1p": lambda node: R.astype(_log_of_one_plus(node, _wide(node)), node.dtype),
    "LogSoftmax": _log_softmax,
}
