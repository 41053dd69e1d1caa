"""The tails of the normal distribution, and their inverses."""

from __future__ import annotations

import math
from typing import Any

import torch

from .formulas import formula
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


@formula(aten.erfc)
def _erfc(x: Any) -> Any:
    return torch.where(x < _FAR, 1 - x.erf(), _far_erfcx(x) * (-x * x).exp())


@formula(aten.special_erfcx)
def _erfcx(x: Any) -> Any:
    return torch.where(x < _FAR, (1 - x.erf()) * (x * x).exp(), _far_erfcx(x))


def _inverse(inner: Any, outer: Any) -> Any:
    """The x at which erf is `inner` and erfc is `outer`. The smaller has the more digits."""
    logarithm = torch.where(inner < 0.5, (-inner * inner).log1p(), (outer * (1 + inner)).log())
    middle, area = 2 / (math.pi * _WINITZKI) + logarithm / 2, -logarithm / _WINITZKI
    x = (area / ((middle * middle + area).sqrt() + middle)).sqrt()
    for _ in range(2):  # Halley's steps, each of which triples the digits.
        growth = (x * x).exp()
        miss = torch.where(x < _FAR, (inner - x.erf()) * growth, _far_erfcx(x) - outer * growth)
        step = miss * (_ROOT_PI / 2)
        x = x + step / (1 - x * step)
    return x.where(outer != 0, math.inf)


@formula(aten.erfinv)
def _erfinv(y: Any) -> Any:
    x = _inverse(y.abs(), 1 - y.abs())
    return torch.where(y < 0, -x, x).where(y != 0, y)


@formula(aten.special_ndtri)
def _ndtri(p: Any) -> Any:
    x = math.sqrt(2) * _inverse((2 * p - 1).abs(), 2 * torch.minimum(p, 1 - p))
    return torch.where(p < 0.5, -x, x)
