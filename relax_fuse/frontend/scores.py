"""Attention in plain ops, for both importers. A mask is a select on positions, never a tensor."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from tvm import relax

from relax_fuse.ir.dtypes import widened

from .extents import are_equal, as_tensor, shape_of, wide

R = relax.op


class Scores:
    """The scores of one attention, which are float32 or wider. Each method emits its ops."""

    def __init__(self, builder: relax.BlockBuilder, values: relax.Expr) -> None:
        self._emit = builder.emit
        self.values = builder.emit(values)
        self._dtype = str(self.values.ty.dtype)
        self.queries, self.keys = shape_of(self.values)[-2:]
        self._statistics: tuple[relax.Var, relax.Var, relax.Var] | None = None

    @classmethod
    def of(
        cls, builder: relax.BlockBuilder, query: relax.Expr, key: relax.Expr, scale: Any = None
    ) -> Scores:
        """Operands end in (head, position, feature). Keys may have fewer heads."""
        rank, width = key.ty.ndim, shape_of(query)[-1]
        key = R.permute_dims(_with_heads_of(query, key), [*range(rank - 2), rank - 1, rank - 2])
        scores = cls(builder, R.matmul(query, key, out_dtype=widened(str(query.ty.dtype))))
        if scale is None and isinstance(width, int):
            scale = 1 / math.sqrt(max(width, 1))
        elif scale is None:
            scale = R.rsqrt(R.maximum(scores.number(as_tensor(width)), scores.number(1)))
        if not isinstance(scale, int | float) or scale != 1:
            scores.values = builder.emit(R.multiply(scores.values, scores.number(scale)))
        return scores

    def number(self, x: Any) -> relax.Expr:
        """A number or a tensor, in the scores' type."""
        if isinstance(x, int | float):
            return relax.const(x, self._dtype)
        return self._emit(R.astype(x, self._dtype))

    def rows(self, shift: Any = 0) -> relax.Var:
        """Each query's position plus `shift`, as a column."""
        rows = R.expand_dims(R.arange(wide(0), wide(self.queries), dtype="int64"), 1)
        return self._emit(moved(rows, shift))

    def columns(self) -> relax.Var:
        return self._emit(R.arange(wide(0), wide(self.keys), dtype="int64"))

    def cap(self, limit: float) -> None:
        bound = self.number(limit)
        self.values = self._emit(R.multiply(R.tanh(R.divide(self.values, bound)), bound))

    def mask(self, mask: relax.Expr) -> None:
        """Hides the keys at which a boolean `mask` is false. Any other is added."""
        mask = self._emit(mask)
        if str(mask.ty.dtype) == "bool":
            self.values = self._emit(R.where(mask, self.values, self.number(-math.inf)))
        else:
            self.values = self._emit(R.add(self.values, self.number(mask)))

    def keep_band(self, diagonal: relax.Expr, before: Any, after: Any) -> None:
        """A query sees this many keys on each side of its `diagonal`, or given None, them all."""
        if before is not None:
            self.mask(R.less_equal(moved(diagonal, 0 - before), self.columns()))
        if after is not None:
            self.mask(R.less_equal(self.columns(), moved(diagonal, after)))

    def weights(self) -> relax.Expr:
        """The softmax. A row that is masked throughout attends to nothing, and is not NaN."""
        _, terms, total = self._row_statistics()
        # Any other row sums to at least its peak's term, which is 1.
        one = self.number(1)
        return self._emit(R.multiply(terms, R.divide(one, R.maximum(total, one))))

    def mix(self, value: relax.Expr, weights: relax.Expr | None = None) -> relax.Var:
        """The weights are rounded to the values' type, so that halves run on tensor cores."""
        dtype = str(value.ty.dtype)
        weights = R.astype(self.weights() if weights is None else weights, dtype)
        sums = R.matmul(weights, _with_heads_of(self.values, value), out_dtype=widened(dtype))
        return self._emit(R.astype(sums, dtype))

    def peaks(self) -> relax.Var:
        return self._emit(R.squeeze(self._row_statistics()[0], -1))

    def log_sum_exp(self, when_blind: float) -> relax.Var:
        """`when_blind` stands for that of a row which is masked throughout."""
        peak, _, total = self._row_statistics()
        is_blind = R.equal(total, self.number(0))
        result = R.where(is_blind, self.number(when_blind), R.add(R.log(total), peak))
        return self._emit(R.squeeze(result, -1))

    def _row_statistics(self) -> tuple[relax.Var, relax.Var, relax.Var]:
        """The peak, the exponentials below it, and their sum. No mask may follow."""
        if self._statistics is None:
            peak = self._emit(R.max(self.values, -1, keepdims=True))
            shift = R.maximum(peak, self.number(float(np.finfo(self._dtype).min)))
            terms = self._emit(R.exp(R.subtract(self.values, shift)))
            self._statistics = peak, terms, self._emit(R.sum(terms, -1, keepdims=True))
        return self._statistics


def moved(places: relax.Expr, by: Any) -> relax.Expr:
    """`by` is a size, or a tensor of int64."""
    if isinstance(getattr(by, "ty", None), relax.TensorType):
        return R.add(places, by)
    return places if are_equal(by, 0) else R.add(places, as_tensor(by))


def _with_heads_of(other: relax.Expr, x: relax.Expr) -> relax.Expr:
    """For grouped-query attention."""
    if min(x.ty.ndim, other.ty.ndim) < 3:
        return x
    *batch, heads, length, width = shape_of(x)
    wanted = shape_of(other)[-3]
    if are_equal(heads, wanted) or are_equal(heads, 1) or are_equal(wanted, 1):
        return x
    if isinstance(wanted, int) and isinstance(heads, int) and wanted % heads:
        raise ValueError(f"{wanted} heads of queries cannot share {heads} of keys or values")
    copies = R.broadcast_to(R.expand_dims(x, -3), [*batch, heads, wanted // heads, length, width])
    return R.reshape(copies, [*batch, wanted, length, width])
