"""The tails of the normal distribution, and their inverses."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from .formulas import formula, polynomial
from .registry import aten

#: Up to here 1 - erf(x) keeps ten digits, and from here so do this many levels of the fraction.
_FAR, _LEVELS = 3.25, 14
_ROOT_PI = math.sqrt(math.pi)
#: Of Winitzki's approximation of erf, whose inverse is good to three digits.
_WINITZKI = 0.147


def _far_erfcx(x: Any) -> Any:
    """Laplace's continued fraction, as one quotient."""
    inverse = x.reciprocal()
    step, above, below = inverse * inverse / 2, 1, 1
    for level in range(_LEVELS, 0, -1):
        above, below = above + level * step * below, above
    return below / above * inverse / _ROOT_PI


@formula(aten.special_erfcx)
def _erfcx(x: Any) -> Any:
    return torch.where(x < _FAR, (1 - x.erf()) * (x * x).exp(), _far_erfcx(x))


def _inverse(inner: Any, outer: Any, miss: Callable[[Any], Any], rounds: int) -> Any:
    """The x at which erf is `inner` and erfc is `outer`. The smaller has the more digits.

    `miss` gives by how much erf falls short at an estimate, times exp(x * x).
    """
    near, far = inner.float(), outer.float()
    logarithm = torch.where(near < 0.5, (-near * near).log1p(), (far * (1 + near)).log())
    middle, area = 2 / (math.pi * _WINITZKI) + logarithm / 2, logarithm * (-1 / _WINITZKI)
    x = (area / ((middle * middle + area).sqrt() + middle)).sqrt().double()
    for _ in range(rounds):  # Taylor's series of the inverse about the estimate.
        step, square = miss(x) * (_ROOT_PI / 2), x * x
        x = x + step * polynomial(step, [1, x, square * (4 / 3) + 1 / 3, x * (square * 2 + 7 / 6)])
    return x.where(outer != 0, math.inf)


@formula(aten.erfinv)
def _erfinv(y: Any) -> Any:
    inner = y.abs()
    x = _inverse(inner, 1 - inner, lambda x: (inner - x.erf()) * (x * x).exp(), rounds=1)
    return torch.where(y < 0, -x, x).where(y != 0, y)


@formula(aten.special_ndtri)
def _ndtri(p: Any) -> Any:
    inner, outer = (2 * p - 1).abs(), 2 * torch.minimum(p, 1 - p)

    def miss(x: Any) -> Any:
        growth = (x * x).exp()
        return torch.where(x < _FAR, (inner - x.erf()) * growth, _far_erfcx(x) - outer * growth)

    x = math.sqrt(2) * _inverse(inner, outer, miss, rounds=2)
    return torch.where(p < 0.5, -x, x)
