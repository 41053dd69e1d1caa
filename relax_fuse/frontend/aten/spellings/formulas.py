"""Special functions, which Relax lacks, as series that are summed in float64.

That leaves digits to spare for float32, but not for a float64 result, which stays PyTorch's.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

from .registry import SPELLINGS, Spelling


def evaluated(function: Spelling, *operands: Any) -> Any:
    promotion = ELEMENTWISE_TYPE_PROMOTION_KIND.INT_TO_FLOAT
    _, dtype = elementwise_dtypes(*operands, type_promotion_kind=promotion)
    if dtype == torch.float64 or dtype.is_complex:
        return NotImplemented
    like = next(filter(torch.is_tensor, operands))
    tensors = (x if torch.is_tensor(x) else like.new_full((), x, dtype=dtype) for x in operands)
    return function(*(x.to(dtype).double() for x in tensors)).to(dtype)


def formula(*ops: Any) -> Callable[[Spelling], Spelling]:
    """Spells each overload of `ops` by a function of float64 tensors."""

    def register(function: Spelling) -> Spelling:
        for op in ops:
            for overload in (getattr(op, name) for name in op.overloads()):
                if not overload._schema.is_mutable and "Tensor" in str(overload._schema):
                    SPELLINGS[overload] = functools.partial(evaluated, function)
        return function

    return register


def polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    """From the constant term up."""
    return functools.reduce(lambda total, c: total * x + c, reversed(coefficients))
