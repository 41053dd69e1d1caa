"""Bessel's functions: a power series near zero, and Hankel's expansion far from it."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from .formulas import formula, polynomial
from .registry import aten

#: Where the two meet. The series of K loses digits sooner than the others.
_FAR, _FAR_FOR_K = 12, 8.5
_SERIES_TERMS, _HANKEL_TERMS = 26, 16
_EULER = 0.5772156649015329


def _series(order: float) -> list[float]:
    """Of I / (x / 2) ** order in powers of x * x / 4, and of J likewise in their negatives."""
    return [1 / (math.factorial(k) * math.gamma(k + order + 1)) for k in range(_SERIES_TERMS)]


def _hankel(order: float) -> list[float]:
    factors = [(4 * order**2 - (2 * k - 1) ** 2) / (8 * k) for k in range(1, _HANKEL_TERMS)]
    return [math.prod(factors[:k]) for k in range(_HANKEL_TERMS)]


def _first_kind(order: int, x: Any, sign: int) -> Any:
    """I, or with a `sign` of -1, J."""
    return polynomial(x * x * (sign / 4), _series(order)) * (x / 2 if order else 1)


def _second_kind(order: int, x: Any, sign: int) -> Any:
    """K or Y, but for a constant factor."""

    def digamma(n: int) -> float:
        return sum(1 / k for k in range(1, n)) - _EULER

    terms = [
        c * (digamma(k + 1) + digamma(k + order + 1)) / 2 for k, c in enumerate(_series(order))
    ]
    rest = polynomial(x * x * (sign / 4), terms)
    logarithmic = (x / 2).log() * _first_kind(order, x, sign)
    return logarithmic - rest * x / 2 + sign / x if order else logarithmic - rest


def _wave(order: float, x: Any, lag: float = 0) -> Any:
    """J far from zero, or with a `lag` of a quarter turn, Y."""
    inverse, terms = x.reciprocal(), _hankel(order)
    even, odd = (polynomial(-inverse * inverse, terms[first::2]) for first in (0, 1))
    # The phase is not taken from x, which may be too large to feel it.
    phase, odd = (order / 2 + 0.25) * math.pi + lag, odd * inverse
    cos, sin = math.cos(phase), math.sin(phase)
    wave = x.cos() * (even * cos + odd * sin) + x.sin() * (even * sin - odd * cos)
    return wave * (inverse * (2 / math.pi)).sqrt()


def _far_k(order: float, x: Any) -> Any:
    """Times exp(x)."""
    return polynomial(x.reciprocal(), _hankel(order)) * (math.pi / 2 / x).sqrt()


def _with_parity(order: int, x: Any, of_size: Any) -> Any:
    return torch.where(x < 0, -of_size, of_size) if order else of_size


def _j(order: int, x: Any) -> Any:
    far = _with_parity(order, x, _wave(order, x.abs()))
    return torch.where(x.abs() < _FAR, _first_kind(order, x, -1), far)


def _y(order: int, x: Any) -> Any:
    near = (_second_kind(order, x, -1) * (2 / math.pi)).where(x != 0, -math.inf)
    return torch.where(x < _FAR, near, _wave(order, x, math.pi / 2))


def _i(order: int, is_scaled: bool, x: Any) -> Any:
    size, near = x.abs(), _first_kind(order, x, 1)
    far = polynomial(-size.reciprocal(), _hankel(order)) * (2 * math.pi * size).rsqrt()
    near, far = (near * (-size).exp(), far) if is_scaled else (near, far * size.exp())
    return torch.where(size < _FAR, near, _with_parity(order, x, far))


def _k(order: int, is_scaled: bool, x: Any) -> Any:
    near = (_second_kind(order, x, 1) * (1 if order else -1)).where(x != 0, math.inf)
    far = _far_k(order, x)
    near, far = (near * x.exp(), far) if is_scaled else (near, far * (-x).exp())
    return torch.where(x < _FAR_FOR_K, near, far)


@formula(aten.special_spherical_bessel_j0)
def _spherical_j0(x: Any) -> Any:
    return (x.sin() / x).where(x != 0, 1).where(~x.isinf(), 0)


@formula(aten.special_airy_ai)
def _airy(x: Any) -> Any:
    """It is made of the functions of order 1/3, at `stretched`."""
    root, cube = x.abs().sqrt(), x * x * x / 9
    stretched = x.abs() * root * (2 / 3)
    even, odd = polynomial(cube, _series(-1 / 3)), polynomial(cube, _series(1 / 3))
    near = even * 3 ** (-2 / 3) - x * odd * 3 ** (-4 / 3)
    falling = _far_k(1 / 3, stretched) * (-stretched).exp() / math.pi
    far = torch.where(x > 0, falling, _wave(1 / 3, stretched, -math.pi / 6)) * root / math.sqrt(3)
    return torch.where(stretched < torch.where(x > 0, _FAR_FOR_K, _FAR), near, far)


def _register() -> None:
    for order, plain_i in enumerate([aten.i0, aten.special_i1]):
        functions: dict[str, Any] = {
            f"bessel_j{order}": (_j, order),
            f"bessel_y{order}": (_y, order),
            f"modified_bessel_i{order}": (_i, order, False),
            f"i{order}e": (_i, order, True),
            f"modified_bessel_k{order}": (_k, order, False),
            f"scaled_modified_bessel_k{order}": (_k, order, True),
        }
        for name, parts in functions.items():
            formula(getattr(aten, f"special_{name}"))(functools.partial(*parts))
        formula(plain_i)(functools.partial(_i, order, False))


_register()
