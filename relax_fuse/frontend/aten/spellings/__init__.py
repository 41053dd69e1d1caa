"""ATen ops in terms of others, where PyTorch has no decomposition or one unlike its kernels.

A spelling gives NotImplemented for a use that it does not cover, which stays the op that it was.
"""

from . import (  # noqa: F401  They fill SPELLINGS.
    activations,
    bessel,
    contractions,
    fast_paths,
    floats,
    gamma,
    gaussian,
    grids,
    losses,
    orders,
    polynomials,
    searches,
    windows,
)
from .registry import SPELLINGS

__all__ = ["SPELLINGS"]
