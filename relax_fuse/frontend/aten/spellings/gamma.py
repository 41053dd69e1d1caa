"""The gamma function's family. An argument is moved up to where an asymptotic series holds."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import torch

from .formulas import evaluated, formula, polynomial
from .registry import aten, spells

_SHIFT = 8
#: Bernoulli's numbers, by their index.
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730}
#: Gauss's rule with this many nodes follows an integrand until it has fallen by exp(-_DEPTH).
_NODES, _DEPTH = 24, 24


def _rising(x: Any) -> tuple[Any, Any]:
    """x (x + 1) ... (x + 7), and its derivative."""
    product, slope = x, 1
    for step in range(1, _SHIFT):
        factor = x + step
        product, slope = product * factor, slope * factor + product
    return product, slope


def _angle(x: Any) -> Any:
    """Pi times x, less whole half turns, which are taken off exactly."""
    return math.pi * (x - x.round())


@formula(aten.digamma)
def _digamma(x: Any) -> Any:
    positive = torch.where(x < 0, 1 - x, x)
    far = positive + _SHIFT
    inverse = far.reciprocal()
    tail = polynomial(inverse * inverse, [0, *(b / n for n, b in _BERNOULLI.items())])
    product, slope = _rising(positive)
    result = far.log() - inverse / 2 - tail - slope / product
    reflected = (result - math.pi / _angle(x).tan()).where(x != x.round(), math.nan)
    return torch.where(x < 0, reflected, result).where(x != math.inf, math.inf)


def _inverse_power(x: Any, s: int) -> Any:
    """Products cost far less than a general power."""
    if s == 1:
        return x.reciprocal()
    root = _inverse_power(x, s // 2)
    return root * root * x.reciprocal() if s % 2 else root * root


def _hurwitz(s: int, q: Any) -> Any:
    """The sum of (q + k) ** -s over all k, for a positive q, by Euler and Maclaurin."""
    head = sum(_inverse_power(q + step, s) for step in range(_SHIFT))
    far = q + _SHIFT
    inverse = far.reciprocal()
    tail, factor = 0.5, s * inverse
    for n, bernoulli in _BERNOULLI.items():
        tail = tail + factor * (bernoulli / math.factorial(n))
        factor = factor * ((s + n - 1) * (s + n)) * (inverse * inverse)
    rest = _inverse_power(far, s - 1)
    return head + (rest / (s - 1) + rest * inverse * tail)


def _continued(s: int, q: Any) -> Any:
    """The terms before q + k turns positive are those of another sum."""
    above = torch.where(q < 0, q - q.floor(), q)
    before = _hurwitz(s, q.ceil() - q) - _hurwitz(s, 1 - q)
    result = _hurwitz(s, above) + (before * (-1) ** s).where(q < 0, 0)
    return result.where((q > 0) | (q != q.floor()), math.inf)


def _derivative(order: int, x: Any) -> Any:
    if order == 1:  # As in PyTorch, the rounding of pi keeps a negative pole finite.
        result = _hurwitz(2, torch.where(x < 0, 1 - x, x))
        return torch.where(x < 0, (math.pi / (math.pi * x).sin()) ** 2 - result, result)
    return _continued(order + 1, x) * ((-1.0) ** (order + 1) * math.factorial(order))


@spells(aten.polygamma.default)
def _polygamma(order: int, x: Any) -> Any:
    if order > 100:
        return NotImplemented
    return evaluated(functools.partial(_derivative, order) if order else _digamma, x)


def _incomplete(a: Any, x: Any) -> tuple[Any, Any]:
    """The shares of the gamma integral below x and above it.

    The one that lies away from the peak is taken by quadrature, in u where t = x exp(+-u).
    """
    is_below = x < a + 1
    # Below, integration by parts raises `a` by 1, so that the integrand falls soon enough.
    raised, sign = torch.where(is_below, a + 1, a), 1 - 2 * is_below.double()
    gap = (raised - x).abs()
    linear, square = torch.where(is_below, gap - _DEPTH / 2, gap), torch.where(is_below, raised, x)
    end = 2 * _DEPTH / (linear + (linear * linear + 2 * _DEPTH * square).sqrt())
    integral = 0
    for node, weight in zip(*np.polynomial.legendre.leggauss(_NODES), strict=True):
        u = end * float((node + 1) / 2)
        integral = integral + (-gap * u - x * ((sign * u).expm1() - sign * u)).exp() * float(weight)
    integral, excess = integral * end / 2, (x - a) / a
    # Of x ** a * exp(-x) / gamma(a). For a large `a` its terms would cancel.
    stirling = a * (excess.log1p() - excess) + (a / (2 * math.pi)).log() / 2 - 1 / (12 * a)
    height = torch.where(a > 1e3, stirling, a * x.log() - x - a.lgamma()).exp()
    share = height * torch.where(is_below, (1 + x * integral) / a, integral)
    share = share.where(a.isfinite() & x.isfinite(), 0).where((a != x) | (a < 1e15), 0.5)
    is_defined = (a >= 0) & (x >= 0) & ((a != x) | (a.isfinite() & (a != 0)))
    share = share.where(a != 0, is_below.double()).where(is_defined, math.nan)
    return share.where(is_below, 1 - share), (1 - share).where(is_below, share)


formula(aten.igamma)(lambda a, x: _incomplete(a, x)[0])
formula(aten.igammac)(lambda a, x: _incomplete(a, x)[1])
