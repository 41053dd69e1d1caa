"""Parts of a size that kernels cannot work out, such as `int(n ** 0.5)` or `n // windows`.

Under `torch.compile`, Python works each out at every call, and it is a variable like any other.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

_FUNCTIONS = ("TruncToInt", "FloorToInt", "CeilToInt", "RoundToInt", "PowByNatural")
_DIVISIONS = ("FloorDiv", "CleanDiv", "Mod", "PythonMod")


def as_opaque(expr: Any, environment: Any) -> torch.SymInt | None:
    """It is passed as an extent, so it must be known before the call, and not be negative."""
    name = type(expr).__name__
    is_hard = name in _FUNCTIONS or (name in _DIVISIONS and not expr.args[1].is_Integer)
    if not is_hard or free_unbacked_symbols(expr):
        return None
    size = environment.create_symintnode(expr, hint=None)
    return size if (sample := size.node.hint) is not None and sample >= 0 else None


def opaque_parts(size: torch.SymInt) -> Iterator[torch.SymInt]:
    pending = [size.node.expr]
    while pending:
        if (part := as_opaque(expr := pending.pop(), size.node.shape_env)) is None:
            pending += expr.args
        else:
            yield part
