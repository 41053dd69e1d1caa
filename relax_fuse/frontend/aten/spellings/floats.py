"""Elementwise ops that look at a float's sign, its exponent or whether it is a number."""

from __future__ import annotations

import math
from typing import Any

import torch

from .registry import aten, spells, widened

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def _bits(x: Any) -> Any:
    return x.view(_INTEGERS[x.itemsize])


@spells(aten.signbit.default)
def _sign_bit(x: Any) -> Any:
    return (_bits(widened(x)) if x.is_floating_point() else x) < 0


@spells(aten.nextafter.default)
def _next_after(x: Any, toward: Any) -> Any:
    dtype = torch.result_type(x, toward)
    x, toward = x.to(dtype), toward.to(dtype)
    bits = _bits(x)
    stepped = torch.where((x < toward) == (x > 0), bits + 1, bits - 1).view(dtype)
    least = torch.ones_like(bits).view(dtype).copysign(toward)
    result = torch.where(x == toward, toward, torch.where(x == 0, least, stepped))
    return result.where(~(x.isnan() | toward.isnan()), math.nan)


@spells(aten.frexp.Tensor)
def _fraction_and_exponent(x: Any) -> Any:
    wide = widened(x)
    info = torch.finfo(wide.dtype)
    digits, bias = round(-math.log2(info.eps)), round(-math.log2(info.tiny))
    is_subnormal = wide.abs() < info.tiny
    bits = _bits(torch.where(is_subnormal, wide * 2.0**digits, wide))
    exponent = (bits >> digits & (2 * bias + 3)) - bias
    fraction = (bits - (exponent << digits)).view(wide.dtype).to(x.dtype)
    is_plain = x.isfinite() & (x != 0)
    exponent = torch.where(is_subnormal, exponent - digits, exponent)
    return fraction.where(is_plain, x), exponent.where(is_plain, 0).int()


@spells(aten.fmax.default)
def _larger_number(x: Any, y: Any) -> Any:
    return torch.where(y.isnan() | (x > y), x, y)


@spells(aten.fmin.default)
def _smaller_number(x: Any, y: Any) -> Any:
    return torch.where(y.isnan() | (x < y), x, y)


@spells(aten.angle.default)
def _angle(x: Any) -> Any:
    if x.is_complex():
        return NotImplemented
    x = x.to(torch.result_type(x, 1.0))
    return x.where(x.isnan(), (x < 0).to(x.dtype) * math.pi)
