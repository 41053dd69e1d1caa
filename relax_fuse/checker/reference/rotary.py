"""The rotary embedding that a paged cache applies, read off the PrimFunc that the cache is given.

That function alone holds the scaling and the pairing of features. It is linear, so running it on
ones gives tables, with which any part of a large tensor can be rotated.
"""

import functools

import numpy as np
from tvm import tirx

from .arithmetic import add, multiply
from .bounds import Array, Bounded
from .primfunc import cpu_function
from .reductions import step
from .registry import Kind
from .steps import Perform, inner_step

# Of an angle, which is at most its position, under the fast math with which TVM compiles.
_ANGLE_ERROR = 2.0**-21


@functools.lru_cache(maxsize=16)
def _tables(
    func: tirx.PrimFunc, heads: int, kv_heads: int, width: int, dtype: str, positions: range
) -> tuple[Array, Array, Array]:
    """Each feature's partner, and for each position its cosines and its signed sines."""

    def run(query: Array, key: Array, at: Array) -> list[Array]:
        qkv = np.zeros((len(at), heads + 2 * kv_heads, width))
        qkv[:, 0], qkv[:, heads] = query, key
        parts = [qkv, *(np.zeros((len(at), n, width)) for n in (heads, kv_heads, kv_heads))]
        qkv_, *results = (Bounded.exactly(part, dtype) for part in parts)
        operands = [qkv_, Bounded.exactly(at, "int32"), *results, 1]
        return [result[:, 0] for result in cpu_function(func).in_float64(operands, [2, 3])]

    features = np.arange(width)
    reach, _ = run(np.eye(width), np.eye(width), np.ones(width))
    np.fill_diagonal(reach, 0)
    partners = np.where(reach.any(0), np.abs(reach).argmax(0), features)
    is_first = features <= partners
    of_firsts, of_seconds = run(is_first, ~is_first, np.array(positions))
    cosines, sines = (np.where(own, of_firsts, of_seconds) for own in (is_first, ~is_first))
    return partners, cosines, sines


def rotated(
    perform: Perform, x: Bounded, start: int, func: tirx.PrimFunc, heads: int, kv_heads: int
) -> Bounded:
    """`x` is (1, token, head, feature), and its first token is at position `start`."""
    positions = range(start, start + x.shape[1])
    partners, *tables = _tables(func, heads, kv_heads, x.shape[3], x.dtype, positions)
    error = _ANGLE_ERROR * (np.array(positions)[:, None, None] + 1)
    cosines, sines = (Bounded.exactly(table[:, None], x.dtype).widened(error) for table in tables)

    def swap(x: Bounded) -> Bounded:
        return x.map(lambda v: v[..., partners])

    def rotate(x: Bounded, cosines: Bounded, swapped: Bounded, sines: Bounded) -> Bounded:
        return step(add(multiply(x, cosines), multiply(swapped, sines)))

    swapped = inner_step(perform, "flip", Kind.MOVE, swap, (x,), x.shape)
    operands = x, cosines, swapped, sines
    return inner_step(perform, "ewise_fma", Kind.POINTWISE, rotate, operands, x.shape)
