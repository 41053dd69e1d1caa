"""Our sizes as TVM's expressions, and TVM's as text."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Mapping
from typing import Any

from tvm import tirx

from relax_fuse.ir import dtypes
from relax_fuse.ir.index import ONE, Atom, Extremum, Index, Quotient, Remainder, Symbol

#: The TIR buffer of each tensor, and the variable of each symbol that does not use its own.
Names = Mapping[Any, Any]


def to_tir(index: Index, names: Names | None = None) -> Any:
    """An index of symbols alone, as an int64 expression."""
    terms = [
        functools.reduce(
            operator.mul, (_atom(atom, names or {}) for atom in monomial), tirx.IntImm("int64", 1)
        )
        * factor
        for monomial, factor in index.terms.items()
    ]
    return functools.reduce(operator.add, terms, tirx.IntImm("int64", 0))


def buffer_extent(extent: Index, names: Names) -> Any:
    """An extent of a PrimFunc's parameter. From `3 * n - 3`, TVM would conclude that n >= 3."""
    constant = extent.terms.get((), 0)
    scale = (extent - constant).factor
    if constant >= 0 or scale <= 1:
        return to_tir(extent, names)
    return to_tir((extent - constant % scale) // scale, names) * scale + constant % scale


def _atom(atom: Atom, names: Names) -> Any:
    if isinstance(atom, Symbol):
        return _bits(names.get(atom, atom.source)).astype("int64")
    left, right = (to_tir(side, names) for side in atom.children if isinstance(side, Index))
    if isinstance(atom, Extremum):
        return getattr(tirx, atom.kind)(left, right)
    assert isinstance(atom, Quotient | Remainder)
    divisor = right if atom.divisor.lo > 0 else tirx.max(right, to_tir(ONE))
    return left // divisor if isinstance(atom, Quotient) else left % divisor


def passed_as(symbol: Symbol) -> Any:
    """The argument that gives a kernel this symbol: an int64, or the float whose bits it is."""
    dtype = str(symbol.source.ty)
    if dtype not in dtypes.FLOATS:
        return to_tir(symbol)
    return symbol.source.astype(dtypes.widened(dtype))


def _bits(number: Any) -> Any:
    dtype = str(number.ty)
    if dtype not in dtypes.FLOATS:
        return number
    wide = dtypes.widened(dtype)
    return tirx.reinterpret(wide.replace("float", "int"), number.astype(wide))


_UNITS = (("GB", 10**9), ("MB", 10**6), ("kB", 10**3))


def spell_extent(extent: object) -> str:
    return re.sub(r"T\.int64\((-?\d+)\)", r"\1", str(extent))


def spell_bytes(size: int | str) -> str:
    for unit, scale in _UNITS:
        if isinstance(size, int) and size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} bytes"
