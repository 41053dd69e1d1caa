"""The table of spellings, and what they share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

aten = torch.ops.aten

Spelling = Callable[..., Any]

SPELLINGS: dict[Any, Spelling] = {}


def spells(*overloads: Any) -> Callable[[Spelling], Spelling]:
    def register(spelling: Spelling) -> Spelling:
        SPELLINGS.update(dict.fromkeys(overloads, spelling))
        return spelling

    return register


def widened(x: Any) -> Any:
    """In the float type in which PyTorch computes within one op."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def counting(length: Any, like: Any) -> Any:
    return torch.arange(length, device=like.device)


def is_static(*sizes: Any) -> bool:
    return all(isinstance(size, int) for size in sizes)
