"""How types, numbers and the kernel's parameters are written in CUDA."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from relax_fuse.ir import dtypes
from relax_fuse.ir.index import Index, Symbol, Var, term_bounds
from relax_fuse.ir.value import Const, Tensor, Value

_TYPES = {"bool": "bool", "bfloat16": "bf16", "float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}
INT32_LIMIT = 2**31 - 1


def c_type(dtype: str) -> str:
    return _TYPES.get(dtype) or f"{dtype[0]}{8 * dtypes.itemsize(dtype)}"


def literal(value: Const) -> str:
    dtype, number = value.dtype, value.number
    if dtype == "bool":
        return "true" if number else "false"
    if dtype in dtypes.INTEGERS and abs(number) <= INT32_LIMIT:
        return f"{c_type(dtype)}({number})"
    if dtype == "float32" and (number == 0 or 1e-30 < abs(number) < math.inf):
        return f"{np.float32(number)!s}f"
    stored = np.array(number, dtypes.numpy_dtype(dtype))
    return f"from_bits<{c_type(dtype)}>({int(stored.view(f'uint{8 * stored.itemsize}')):#x})"


def string_literal(text: str) -> str:
    """Whatever a user's name holds, it stays text."""
    plain = re.compile(r"[A-Za-z0-9_. ]")
    spelled = (chr(byte) if plain.match(chr(byte)) else f"\\{byte:03o}" for byte in text.encode())
    return f'"{"".join(spelled)}"'


def index_type(*indices: Index) -> str:
    """The narrowest type in which these, and every partial sum of their terms, can be computed."""
    for index in indices:
        bounds = (term_bounds(monomial, factor) for monomial, factor in index.terms.items())
        if sum(max(-lo, hi) for lo, hi in bounds) > INT32_LIMIT:
            return "i64"
    return "i32"


@dataclass(frozen=True)
class Access:
    """A read or a write as it was emitted, in terms of the variables that the schedule bound."""

    tensor: Tensor
    offset: Index
    mask: Value


@dataclass
class Parameters:
    """Names what one launch refers to. Users' own names never reach the CUDA text."""

    outputs: list[Tensor]
    tensors: dict[Tensor, str] = field(default_factory=dict)
    symbols: dict[Symbol, str] = field(default_factory=dict)
    reads: list[Access] = field(default_factory=list)
    writes: list[Access] = field(default_factory=list)
    #: The variables for the block and the thread, where the accesses are in terms of those.
    place: tuple[Var, Var] | None = None

    def with_outputs(self, more: Sequence[Tensor]) -> Parameters:
        """A copy, for more work within the same launch."""
        named = dict(self.tensors), dict(self.symbols)
        return Parameters([*self.outputs, *more], *named, [*self.reads], [*self.writes])

    def successor(self, tensor: Tensor) -> Tensor:
        """The output that overwrites `tensor`, so that one pointer serves both; else itself."""
        return next((output for output in self.outputs if output.overwrites is tensor), tensor)

    def tensor(self, tensor: Tensor) -> str:
        tensor = self.successor(tensor)
        if tensor in self.outputs:
            return self.tensors.setdefault(tensor, f"out{self.outputs.index(tensor)}")
        inputs = sum(known not in self.outputs for known in self.tensors)
        return self.tensors.setdefault(tensor, f"in{inputs}")

    def symbol(self, symbol: Symbol) -> str:
        return self.symbols.setdefault(symbol, f"size{len(self.symbols)}")
