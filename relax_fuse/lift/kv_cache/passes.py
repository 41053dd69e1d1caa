"""The pass over keys that all of the cache's attention functions make."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from relax_fuse.ir import running
from relax_fuse.ir.index import ONE, ZERO, Axis, Index, Role, as_index, ravel
from relax_fuse.ir.node import Rewriter
from relax_fuse.ir.stage import SourceOp
from relax_fuse.ir.value import (
    Reduce,
    Tensor,
    Value,
    cast,
    conditional,
    const,
    index_value,
    load,
    op,
    reduce,
)
from relax_fuse.kinds.attention import AttentionKernel
from relax_fuse.kinds.kernel import Store

#: The log-sum-exp that TVM gives a query with no keys. Its merge takes no infinity.
_NO_KEYS = -5e4


def element(tensor: Tensor, *indices: Index) -> Value:
    return load(tensor, [ravel(indices, tensor.shape)])


def entry(table: Tensor, offset: Index) -> Value:
    return cast(load(table, [offset]), "int64")


def position(index: Index) -> Value:
    """Each score compares some, so they are as narrow as the tables."""
    return cast(index_value(index), "int32")


@dataclass(frozen=True)
class Keys:
    """No sequence has more than `count`."""

    count: Index
    #: Of 0 for a key or 1 for a value, its position, its head and a feature.
    read: Callable[[int, Index, Index, Index], Value]
    is_visible: Callable[[Index], Value]


@dataclass(frozen=True)
class Heads:
    """`lse` is in base 2. Each run of `group` query heads shares one of the heads of keys."""

    queries: Tensor
    output: Tensor
    lse: Tensor
    of_keys: Index
    scale: Value

    @property
    def group(self) -> Index:
        return self.queries.shape[1] // self.of_keys

    def batch_axis(self, count: Index) -> Axis:
        """Runs over the heads of keys, for each of `count` sets of queries."""
        return Axis.of(Role.BATCH, count * self.of_keys)

    @staticmethod
    def row_axis(count: int) -> Axis:
        return Axis.of(Role.M, as_index(count))

    def attend(
        self, batch: Axis, row: Axis, token: Index, is_real: Value, keys: Keys, source: SourceOp
    ) -> AttentionKernel:
        """`token` is the query at a batch and a row, which has results only if it `is_real`."""
        group, key = Axis.of(Role.GROUP, self.group), Axis.of(Role.KEY, keys.count)
        k, n = Axis.of(Role.K, self.queries.shape[2]), Axis.of(Role.N, self.output.shape[2])
        shared = batch % self.of_keys
        head = shared * self.group + group

        factors = element(self.queries, token, head, k), keys.read(0, key, shared, k)
        dot = reduce("add", k, op("mul", *(cast(x, "float32") for x in factors)))
        score = op("select", keys.is_visible(key), op("mul", dot, self.scale), _number(-math.inf))
        peak = running.peak_of(score, key)
        term = running.below(score, peak)
        total = Reduce.intern("add", key, term)
        weight = cast(cast(term, self.queries.dtype), "float32")
        mixed = running.mixed(weight, cast(keys.read(1, key, shared, n), "float32"), key)

        # A query with any key sums to at least its peak's term, which is 1.
        share = op("div", _number(1), op("max", total, _number(1)))
        lse = op("add", op("mul", peak, _number(math.log2(math.e))), op("log2", total))
        results = [
            (self.output, (token, head, n), op("mul", mixed, share)),
            (self.lse, (token, head), op("select", _is_zero(total), _number(_NO_KEYS), lse)),
        ]
        stores = (
            Store(tensor, ravel(at, tensor.shape), conditional(is_real, cast(value, tensor.dtype)))
            for tensor, at, value in results
        )
        kernel = AttentionKernel((), tuple(stores), (source,))
        kernel = kernel.rewritten(Rewriter({x: ZERO for x in (group, row) if x.extent is ONE}))
        return replace(kernel, axes=(batch, group, row, n))


def _number(number: float) -> Value:
    return const(number, "float32")


def _is_zero(value: Value) -> Value:
    return op("eq", value, _number(0))
