"""Relax ops that TVM lacks, and the plain-op spellings that go with them."""

from . import kv_cache  # noqa: F401  Registers its op.
from .collectives import all_to_all, combine_to_ranks, reduce_scatter
from .grouped import grouped_matmul, masked_matmul
from .moe_layer import combine, dispatch, moe_layer, scatter_combine
from .quantise import dequantise, quantise_fp8, unpack_fp4
from .routing import Routing, route
from .swiglu import swiglu_fp8, swiglu_fp8_backward

__all__ = [
    "Routing",
    "all_to_all",
    "combine",
    "combine_to_ranks",
    "dequantise",
    "dispatch",
    "grouped_matmul",
    "masked_matmul",
    "moe_layer",
    "quantise_fp8",
    "reduce_scatter",
    "route",
    "scatter_combine",
    "swiglu_fp8",
    "swiglu_fp8_backward",
    "unpack_fp4",
]
