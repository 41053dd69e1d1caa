"""Chebyshev's polynomials. Their degree is data, so they are taken in closed form."""

from __future__ import annotations

import functools
from typing import Any

import torch

from .formulas import formula
from .registry import aten

#: At cos(t), each kind is cos or sin of (degree + offset) t, over the same of offset t.
_KINDS = {"t": (False, 0), "u": (True, 1), "v": (False, 0.5), "w": (True, 0.5)}
#: What each becomes at -x, but for its sign.
_MIRRORED = {"t": "t", "u": "u", "v": "w", "w": "v"}


def _right_of_zero(kind: str, x: Any, degree: Any) -> Any:
    is_sine, offset = _KINDS[kind]
    angle, spread, turns = x.acos(), x.acosh(), degree + offset
    if is_sine:
        inside = ((turns * angle).sin() / (offset * angle).sin()).where(x != 1, turns / offset)
    else:
        inside = (turns * angle).cos() / (offset * angle).cos()
    # Beyond 1 they are hyperbolic. The growth is kept apart, so that no infinity is divided.
    sign = -1 if is_sine else 1
    below = 1 + sign * (-2 * offset * spread).exp() if offset else 2
    outside = (degree * spread).exp() * (1 + sign * (-2 * turns * spread).exp()) / below
    return torch.where(x > 1, outside, inside)


def _chebyshev(kind: str, is_shifted: bool, x: Any, degree: Any) -> Any:
    x, degree = 2 * x - 1 if is_shifted else x, degree.trunc()
    sides = {k: _right_of_zero(k, x.abs(), degree) for k in (kind, _MIRRORED[kind])}
    result = torch.where(x < 0, sides[_MIRRORED[kind]] * (1 - degree % 2 * 2), sides[kind])
    return result.where(degree != 0, 1).where(degree >= 0, 0)


for _kind in _KINDS:
    for _prefix in ("", "shifted_"):
        _op = getattr(aten, f"special_{_prefix}chebyshev_polynomial_{_kind}")
        formula(_op)(functools.partial(_chebyshev, _kind, bool(_prefix)))
