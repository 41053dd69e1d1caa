"""Transcendental functions and activations, which a kernel may only approximate."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from . import arithmetic
from .arithmetic import as_tensors, pointwise, spans_zero
from .bounds import (
    Array,
    Bounded,
    at_corners,
    epsilon,
    float_info,
    is_float,
    wide_epsilon,
    with_extreme,
)
from .registry import Site


def function_error(dtype: str) -> float:
    """The relative error of a math function: 4 epsilons of float32, or 1 of a 16-bit type."""
    narrow = epsilon(dtype) if float_info(dtype).bits == 16 else 0.0
    return max(4 * wide_epsilon(dtype), narrow)


def underflow(dtype: str) -> float:
    """What a step inside an op may lose next to zero."""
    info = float_info(dtype)
    return float(info.smallest_subnormal if info.minexp > -126 else info.tiny)


def approximately(x: Bounded) -> Bounded:
    return x.widened(relative=function_error(x.dtype))


def exp(x: Bounded) -> Bounded:
    # The hardware has 2^x, so the argument is first multiplied by log2(e), and rounded.
    scaling = wide_epsilon(x.dtype) * np.minimum(x.magnitude, 1000)
    return at_corners(np.exp, x).widened(relative=function_error(x.dtype) + scaling)


def sqrt(x: Bounded) -> Bounded:
    return at_corners(np.sqrt, x).widened(relative=2 * wide_epsilon(x.dtype))


def rsqrt(x: Bounded) -> Bounded:
    result = at_corners(lambda v: 1 / np.sqrt(v), x)
    # A range that starts at -0 holds the pole at +0 within it.
    if (has_pole := (x.lo == 0) & np.signbit(x.lo) & (x.hi > 0)).any():
        result = result.including(np.where(has_pole, np.inf, result.value))
    return approximately(result)


def log(x: Bounded) -> Bounded:
    return approximately(at_corners(np.log, x))


def _elementwise(function: Callable[[float], float]) -> Callable[[Array], Array]:
    return lambda x: np.fromiter(map(function, np.ravel(x)), "float64").reshape(np.shape(x))


_erf, _erfc = _elementwise(math.erf), _elementwise(math.erfc)


def _logistic(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def _passes(x: Bounded, phase: float, period: float) -> Array:
    """Whether the range of `x` holds `phase` plus some multiple of `period`."""
    return np.floor((x.lo - phase) / period) < np.floor((x.hi - phase) / period)


def _wave(function: Any, peak: float, x: Bounded) -> Bounded:
    result = at_corners(function, x)
    if not x.is_exact:
        for phase, extreme in ((peak, 1.0), (peak + math.pi, -1.0)):
            passes = _passes(x, phase, 2 * math.pi)
            result = result.including(np.where(passes, extreme, result.value))
    return approximately(result)


def _sigmoid(x: Bounded) -> Bounded:
    relative = function_error(x.dtype) + epsilon(x.dtype)
    relative += wide_epsilon(x.dtype) * np.minimum(x.magnitude, 1000)
    # exp(-x) overflows a little before the result underflows.
    result = at_corners(_logistic, x)
    return result.widened(float(float_info(x.dtype).tiny) * (result.hi > 0), relative)


def _gated(gate: Callable[[Array], Array], trough: float, x: Bounded) -> Bounded:
    """x * gate(x), which falls until `trough` and then rises."""
    result = at_corners(lambda v: v * gate(v), x)
    return with_extreme(result, x, trough, trough * float(gate(np.asarray(trough))))


def _gelu(gate: Callable[[Array], Array], trough: float, x: Bounded) -> Bounded:
    # The gate is (1 + erf) / 2, whose error does not shrink with it.
    error = (function_error(x.dtype) + epsilon(x.dtype)) * x.magnitude
    return _gated(gate, trough, x).widened(error + underflow(x.dtype))


def _silu(x: Bounded) -> Bounded:
    relative = function_error(x.dtype) + 2 * epsilon(x.dtype)
    relative += wide_epsilon(x.dtype) * np.minimum(x.magnitude, 1000)
    overflow = x.magnitude * float(float_info(x.dtype).tiny)
    return _gated(_logistic, -1.278464542761074, x).widened(overflow, relative)


def _selu(x: Bounded) -> Bounded:
    scale, alpha = 1.0507009873554805, 1.6732632423543772
    result = at_corners(lambda v: scale * np.where(v > 0, v, alpha * np.expm1(v)), x)
    return result.widened((x.lo <= 0) * 2 * function_error(x.dtype), 3 * epsilon(x.dtype))


def _increasing(function: Any) -> Callable[[Bounded], Bounded]:
    return lambda x: approximately(at_corners(function, x))


def _tanh_gate(x: Array) -> Array:
    return _logistic(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))


FUNCTIONS: dict[str, Callable[[Bounded], Bounded]] = {
    "exp": exp,
    "log": log,
    "sqrt": sqrt,
    "rsqrt": rsqrt,
    "sigmoid": _sigmoid,
    "erf": _increasing(_erf),
    "tanh": _increasing(np.tanh),
    "sinh": _increasing(np.sinh),
    "asin": _increasing(np.arcsin),
    "acos": _increasing(np.arccos),
    "atan": _increasing(np.arctan),
    "asinh": _increasing(np.arcsinh),
    "acosh": _increasing(np.arccosh),
    "atanh": _increasing(np.arctanh),
    "cosh": lambda x: approximately(with_extreme(at_corners(np.cosh, x), x, 0, 1)),
    "sin": lambda x: _wave(np.sin, math.pi / 2, x),
    "cos": lambda x: _wave(np.cos, 0, x),
    "tan": lambda x: _increasing(np.tan)(x).anything_where(_passes(x, math.pi / 2, math.pi)),
    "nn.silu": _silu,
    "nn.selu": _selu,
    "nn.gelu": lambda x: _gelu(lambda v: _erfc(-v / math.sqrt(2)) / 2, -0.751791524693564, x),
    "nn.gelu_tanh": lambda x: _gelu(_tanh_gate, -0.752461422071016, x),
}


def _register(name: str, function: Callable[[Bounded], Bounded]) -> None:
    @pointwise(name)
    def compute(site: Site, x: Bounded) -> Bounded:
        real = x if is_float(x.dtype) else arithmetic.cast(x, "float32")
        return arithmetic.cast(function(real), site.dtype)


for _name, _function in FUNCTIONS.items():
    _register(_name, _function)


@pointwise("power")
def _power(site: Site, base: Bounded, exponent: Bounded) -> Bounded:
    base, exponent = as_tensors(base, exponent)
    if not is_float(base.dtype):
        # Products wrap, and a reciprocal is truncated, as in PyTorch.
        b, n = base.value, exponent.value
        powers = np.where(n < 0, b ** (n & 1) * (np.abs(b) == 1), b ** np.maximum(n, 0))
        return Bounded.exactly(powers, base.dtype).anything_where(
            base.uncertain | exponent.uncertain
        )
    # np.power takes a square root for an exponent of 0.5, which differs at -0 and minus infinity.
    result = with_extreme(at_corners(np.float_power, base, exponent), base, 0, 0)
    pole = spans_zero(base) & (exponent.lo < 0)
    return approximately(result).anything_where(pole | ((base.lo < 0) & exponent.uncertain))


@pointwise("atan2")
def _atan2(site: Site, y: Bounded, x: Bounded) -> Bounded:
    y, x = as_tensors(y, x)
    branch_cut = (y.lo <= 0) & (y.hi >= 0) & (x.lo <= 0) & (y.uncertain | spans_zero(x))
    return approximately(at_corners(np.arctan2, y, x)).anything_where(branch_cut)


@pointwise("log_add_exp")
def _log_add_exp(site: Site, a: Bounded, b: Bounded) -> Bounded:
    a, b = as_tensors(a, b)
    error = function_error(a.dtype) + epsilon(a.dtype)
    result = at_corners(np.logaddexp, a, b).widened(error, error)
    # TVM defines it as log(exp(a) + exp(b)), which leaves the dtype's range.
    info = float_info(a.dtype)
    beyond = (result.hi > math.log(float(info.max))) | (result.lo < math.log(float(info.tiny)))
    return result.anything_where(beyond)


@pointwise("nn.softplus")
def _softplus(site: Site, x: Bounded) -> Bounded:
    beta, threshold = float(site.attrs.beta), float(site.attrs.threshold)
    error = function_error(x.dtype) + 2 * epsilon(x.dtype)
    smooth = at_corners(lambda v: np.logaddexp(0, beta * v) / beta, x)
    result = at_corners(
        lambda v: np.where(beta * v > threshold, v, np.logaddexp(0, beta * v) / beta), x
    )
    near = np.abs(beta * x.value - threshold) <= abs(beta) * x.radius + error * abs(threshold)
    jump = np.where(near, np.abs(smooth.value - x.value), 0.0)
    return result.widened(error / abs(beta) + jump, error)


def _leaky(x: Bounded, slope: Bounded) -> Bounded:
    result = at_corners(lambda v, s: np.where(v > 0, v, v * s), x, slope)
    return with_extreme(result, x, 0, 0).either_zero()


@pointwise("nn.leakyrelu")
def _leakyrelu(site: Site, x: Bounded) -> Bounded:
    slope = Bounded.exactly(float(site.attrs.alpha), x.dtype)
    return _leaky(x, slope.including(slope.rounded().value).widened(relative=wide_epsilon(x.dtype)))


@pointwise("nn.prelu")
def _prelu(site: Site, x: Bounded, slope: Bounded) -> Bounded:
    trailing = x.value.ndim - 1 - int(site.attrs.axis) % x.value.ndim
    return _leaky(x, slope.map(lambda v: v.reshape(-1, *[1] * trailing)))
