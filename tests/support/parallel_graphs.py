"""Graphs with collectives, each with its inputs and with what NumPy says every rank should get.

Inputs are small multiples of 1/4, so float32 sums are exact in any order, and results must match
to the bit unless a case allows some units in the last place.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from tvm.relax import op

from relax_fuse import ops, with_updates
from support.graphs import bind, module


@dataclass
class Case:
    """`expect(inputs)` maps each rank's inputs to each rank's outputs."""

    ranks: int
    build: Callable
    specs: list
    expect: Callable
    bounds: dict = field(default_factory=dict)
    ulps: int = 0
    adjust: Callable = None
    updates: dict = field(default_factory=dict)

    def module(self):
        mod = module(self.build, *self.specs)
        attrs = {"relax_fuse.world_size": self.ranks, "tir_var_upper_bound": self.bounds}
        mod["main"] = mod["main"].with_attrs(attrs)
        if self.updates:
            mod["main"] = with_updates(mod["main"], self.updates)
        return mod

    def inputs(self, rank, call=0, **sizes):
        rng = np.random.default_rng([rank, call])
        arrays = [
            (rng.integers(-8, 9, [sizes.get(n, n) for n in shape]) / (4 if "float" in t else 1))
            .astype(t)
            for shape, t in self.specs
        ]  # fmt: skip
        return self.adjust(rng, *arrays) if self.adjust else arrays

    def verify(self, rank, outputs, call=0, **sizes):
        expected = self.expect([self.inputs(r, call, **sizes) for r in range(self.ranks)])[rank]
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        for got, wanted in zip(outputs, expected, strict=True):
            assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
            ulp = {"float16": 2**-10, "bfloat16": 2**-7}.get(got.dtype.name, 0)
            np.testing.assert_allclose(wide(got), wide(wanted), rtol=self.ulps * ulp, atol=0)


def wide(x):
    return x.astype("float64")


def product(x, w):
    return (wide(x) @ wide(w).T).astype(x.dtype)


def total(parts):
    return sum(map(wide, parts)).astype(parts[0].dtype)


def linear(x, w):
    return op.matmul(x, op.permute_dims(w))


def gather_gemm(ranks, m, dtype, n=136, k=72, bounds=None):
    def build(x, w, bias):
        gathered = bind(op.ccl.allgather(x, ranks))
        return op.nn.relu(linear(gathered, w) + bias), gathered

    def expect(inputs):
        gathered = np.concatenate([x for x, *_ in inputs])
        return [(np.maximum(product(gathered, w) + b, 0 * b), gathered) for _, w, b in inputs]

    specs = [((m, k), dtype), ((n, k), dtype), ((n,), dtype)]
    return Case(ranks, build, specs, expect, bounds or {})


def gather_gemm_max(ranks, m, dtype, n=136, k=72):
    def build(x, w):
        return (op.max(linear(bind(op.ccl.allgather(x, ranks)), w), -1),)

    def expect(inputs):
        gathered = np.concatenate([x for x, _ in inputs])
        return [(product(gathered, w).max(-1),) for _, w in inputs]

    return Case(ranks, build, [((m, k), dtype), ((n, k), dtype)], expect, {})


def gemm_scatter(ranks, m, dtype, n=136, k=72, bounds=None):
    def build(x, w, bias):
        return ops.reduce_scatter(linear(x, w), ranks) + bias

    def expect(inputs):
        parts = np.split(total([product(x, w) for x, w, _ in inputs]), ranks)
        return [(part + bias,) for part, (*_, bias) in zip(parts, inputs, strict=True)]

    specs = [((m, k), dtype), ((n, k), dtype), ((n,), dtype)]
    return Case(ranks, build, specs, expect, bounds or {})


def _norm(summed, bias, residual, gain):
    hidden = summed + bias + residual
    scale = 1 / np.sqrt(np.mean(wide(hidden) ** 2, -1, keepdims=True) + 1e-5)
    return (wide(hidden) * scale * wide(gain)).astype(hidden.dtype), hidden


def reduce_norm(ranks, m, dtype, n=136, k=None, bounds=None):
    """All-reduce, bias, residual and RMSNorm: after a GEMM if there is a `k`."""

    def build(bias, residual, gain, *source):
        summed = op.ccl.allreduce(linear(*source) if k else source[0])
        hidden = bind(summed + bias + residual)
        return op.nn.rms_norm(hidden, gain, axes=[-1]), hidden

    def expect(inputs):
        summed = total([product(*each[3:]) if k else each[3] for each in inputs])
        return [_norm(summed, *each[:3]) for each in inputs]

    shapes = [(n,), (m, n), (n,), *([(m, k), (n, k)] if k else [(m, n)])]
    return Case(ranks, build, [(shape, dtype) for shape in shapes], expect, bounds or {}, ulps=1)


def backward(ranks, dtype, m=24, hidden=72, rows=None, bounds=None):
    """dX = dY @ W hides the gather of X, which dW = dY.T @ G needs."""

    def build(x, dy, w, other):
        gathered = bind(op.ccl.allgather(x, ranks))
        return bind(op.matmul(other, w)), op.matmul(op.permute_dims(dy), gathered)

    def expect(inputs):
        gathered = np.concatenate([x for x, *_ in inputs])
        return [(product(other, w.T), product(dy.T, gathered.T)) for _, dy, w, other in inputs]

    shapes = [(m, hidden), (ranks * m, 40), (40, 88), (rows or 70, 40)]
    return Case(ranks, build, [(shape, dtype) for shape in shapes], expect, bounds or {})


def experts(ranks, dtype, count=3, m=40, n=72, k=48, rows=11):
    def build(a, b, weights, dst_rank, dst_row, masked_m):
        values = ops.masked_matmul(a, b, masked_m)
        return ops.combine_to_ranks(values, weights, dst_rank, dst_row, masked_m, rows, ranks)

    def adjust(rng, a, b, weights, *_):
        masked_m = rng.permutation([0, m, *rng.integers(1, m, count - 2)]).astype("int32")
        is_dead = np.arange(m) >= masked_m[:, None]
        a[is_dead], weights[is_dead] = np.nan, np.nan
        # Some entries go nowhere, and nothing goes to the last row.
        dst_rank = rng.integers(-1, ranks + 1, (count, m), "int32")
        return [a, b, weights, dst_rank, rng.integers(-1, rows - 1, (count, m), "int32"), masked_m]

    def expect(inputs):
        sums = np.zeros((ranks, rows, n))
        for a, b, weights, dst_rank, dst_row, masked_m in inputs:
            for e, i in np.argwhere(np.arange(m) < masked_m[:, None]):
                if 0 <= dst_rank[e, i] < ranks and dst_row[e, i] >= 0:
                    term = weights[e, i] * wide(product(a[e, i], b[e]))
                    sums[dst_rank[e, i], dst_row[e, i]] += term
        return [(out.astype(dtype),) for out in sums]

    specs = [((count, m, k), dtype), ((count, n, k), dtype), ((count, m), "float32")]
    specs += [((count, m), "int32"), ((count, m), "int32"), ((count,), "int32")]
    return Case(ranks, build, specs, expect, adjust=adjust)


def every_op(ranks, dtype):
    """Odd sizes, so that no share is aligned."""
    reductions = {"sum": np.sum, "avg": np.mean, "min": np.min, "max": np.max, "prod": np.prod}

    def build(x, ids):
        return (
            *(op.ccl.allreduce(x, how) for how in reductions),
            op.ccl.allreduce(ids),
            op.ccl.allgather(x + x, ranks),
            ops.reduce_scatter(x, ranks),
            ops.all_to_all(op.negative(ids), ranks),
            op.ccl.broadcast_from_worker0(x),
            op.ccl.scatter_from_worker0(x, ranks, axis=1),
        )

    def expect(inputs):
        x, ids = (np.stack(each) for each in zip(*inputs, strict=True))
        return [
            (
                *(reduce(wide(x), axis=0).astype(dtype) for reduce in reductions.values()),
                ids.sum(axis=0, dtype="int32"),
                np.concatenate(x + x),
                np.split(total(x), ranks)[r],
                np.concatenate(np.split(-ids, ranks, axis=1)[r]),
                x[0],
                np.split(x[0], ranks, axis=1)[r],
            )
            for r in range(ranks)
        ]

    specs = [((3 * ranks, 5 * ranks), dtype), ((ranks, 7), "int32")]
    return Case(ranks, build, specs, expect)


def with_state(ranks):
    """The old state is gathered, and both it and a cache take a sum over the ranks."""

    def build(state, cache, x, w):
        gathered = bind(op.ccl.allgather(state, ranks))
        summed = bind(op.ccl.allreduce(linear(x, w), "sum"))
        return state + summed, op.slice_scatter(cache, summed, 2, 6, 1), op.abs(gathered)

    def expect(inputs):
        summed = total([product(x, w) for *_, x, w in inputs])
        gathered = np.concatenate([state for state, *_ in inputs])
        return [
            [state + summed, np.concatenate([cache[:2], summed, cache[6:]]), abs(gathered)]
            for state, cache, *_ in inputs
        ]

    specs = [(shape, "float32") for shape in [(4, 24), (9, 24), (4, 16), (24, 16)]]
    return Case(ranks, build, specs, expect, updates={0: 0, 1: 1})
