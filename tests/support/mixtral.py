"""A mixture of experts as mlc-llm spells it: Relax ops around TIR that is written by hand.

Some of that is scheduled already, some is bound to blocks alone, and some has no threads at all.
One token takes a product for each chosen expert. More are sorted by expert, with a running sum.
"""

import functools

from tvm import te, tirx
from tvm.relax.frontend import nn
from tvm.relax.frontend.nn import op
from tvm.script import tirx as T

CHOICES, THREADS = 2, 64


def _call(func, name, args, *results):
    outputs = [nn.Tensor.placeholder(*result) for result in results]
    return op.tensor_ir_op(func, name, args, outputs if len(outputs) > 1 else outputs[0])


def _best_two(logits):
    tokens, experts = logits.shape

    @T.prim_func(private=True, s_tir=True)
    def best_two(a: T.handle, b: T.handle, c: T.handle):
        T.func_attr({"tirx.is_scheduled": True})
        n = T.int64()
        scores = T.match_buffer(a, (n, experts), "float16")
        shares, ids = T.match_buffer(b, (n, 2), "float16"), T.match_buffer(c, (n, 2), "int32")
        top = T.sblock_alloc_buffer((2,), "float32", scope="local")
        at = T.sblock_alloc_buffer((2,), "int32", scope="local")
        for block in T.thread_binding(T.ceildiv(n, THREADS), "blockIdx.x"):
            for thread in T.thread_binding(THREADS, "threadIdx.x"):
                with T.sblock("token"):
                    t = T.axis.spatial(n, block * THREADS + thread)
                    T.where(block * THREADS + thread < n)
                    for rank in T.unroll(2):
                        top[rank] = T.min_value("float32")
                        at[rank] = rank
                    for e in range(experts):
                        if T.Cast("float32", scores[t, e]) > top[0]:
                            top[1] = top[0]
                            at[1] = at[0]
                            top[0] = T.Cast("float32", scores[t, e])
                            at[0] = e
                        elif T.Cast("float32", scores[t, e]) > top[1]:
                            top[1] = T.Cast("float32", scores[t, e])
                            at[1] = e
                    for rank in T.unroll(2):
                        shares[t, rank] = T.Cast(
                            "float16", T.exp(top[rank] - top[0]) / (T.exp(top[1] - top[0]) + 1)
                        )
                        ids[t, rank] = at[rank]

    return _call(best_two, "best_two", [logits], ([tokens, 2], "float16"), ([tokens, 2], "int32"))


def _running_count(ids, experts):
    """Over (expert, token), how many pairs are chosen up to and including this one."""

    def is_chosen(ids):
        def element(t, e):
            chosen = functools.reduce(tirx.Or, [ids[t, c] == e for c in range(CHOICES)])
            return tirx.Select(chosen, 1, 0)

        return te.compute((ids.shape[0], experts), element)

    chosen = op.tensor_expr_op(is_chosen, "is_chosen", [ids]).permute_dims(1, 0)
    return op.cumsum(chosen.reshape(ids.shape[0] * experts), axis=0, dtype="int32")


def _sorted_entries(counts, ids):
    @T.prim_func(private=True, s_tir=True)
    def sort_entries(a: T.handle, b: T.handle, c: T.handle, d: T.handle):
        T.func_attr({"tirx.is_scheduled": True})
        n, pairs = T.int32(), T.int32()
        count, chosen = T.match_buffer(a, (pairs,), "int32"), T.match_buffer(b, (n, 2), "int32")
        entries = T.match_buffer(c, (n * 2,), "int32")
        tokens = T.match_buffer(d, (n * 2,), "int32")
        for block in T.thread_binding(T.ceildiv(n * 2, THREADS), "blockIdx.x"):
            for thread in T.thread_binding(THREADS, "threadIdx.x"):
                with T.sblock("entry"):
                    T.reads(count[:], chosen[:, :])
                    T.writes(entries[:], tokens[:])
                    if block * THREADS + thread < n * 2:
                        entry: T.int32 = block * THREADS + thread
                        slot: T.int32 = count[chosen[entry // 2, entry % 2] * n + entry // 2] - 1
                        entries[slot] = entry
                        tokens[slot] = entry // 2

    return _call(sort_entries, "sort_entries", [counts, ids], *[([ids.shape[0] * 2], "int32")] * 2)


def _first_rows(counts, experts, tokens):
    @T.prim_func(private=True, s_tir=True)
    def first_rows(a: T.handle, n: T.int64, rows: T.Buffer((experts + 1,), "int32")):
        count = T.match_buffer(a, (n * experts,), "int32")
        for e in range(experts + 1):
            with T.sblock("expert"):
                ve = T.axis.spatial(experts + 1, e)
                rows[ve] = T.Select(ve > 0, count[ve * n - 1], 0)

    return _call(first_rows, "first_rows", [counts, tokens], ([experts + 1], "int32"))


def _unsorted(x, entries):
    width = x.shape[1]

    @T.prim_func(private=True, s_tir=True)
    def unsort(a: T.handle, b: T.handle, c: T.handle):
        n = T.int64()
        rows, to = T.match_buffer(a, (n, width), "float16"), T.match_buffer(b, (n,), "int32")
        out = T.match_buffer(c, (n, width), "float16")
        for i, j in T.grid(n, width):
            with T.sblock("unsort"):
                vi, vj = T.axis.remap("SS", [i, j])
                out[to[vi], vj] = rows[vi, vj]

    return _call(unsort, "unsort", [x, entries], (x.shape, "float16"))


def _dequantised(packed, scales, e, i, j):
    nibble = (packed[e, i, j // 8] >> (j % 8 * 4).astype("uint32")) & tirx.const(15, "uint32")
    return (nibble.astype("float16") - tirx.const(7, "float16")) * scales[e, i, j // 32]


class Experts(nn.Module):
    """The weights are int4, with a scale for each 32."""

    def __init__(self, experts, inputs, outputs):
        self.sizes = experts, outputs, inputs
        self.packed = nn.Parameter((experts, outputs, inputs // 8), "uint32")
        self.scales = nn.Parameter((experts, outputs, inputs // 32), "float16")

    def forward(self, x, table):
        """`table` has one token's choices, or the first row of each expert."""
        func = self._for_one_token(x.shape[0]) if table.ndim == 2 else self._for_groups()
        name, rows = ("expert_gemv", CHOICES) if table.ndim == 2 else ("group_gemm", x.shape[0])
        args = [x, self.packed, self.scales, table]
        return _call(func, name, args, ([rows, self.sizes[1]], "float16"))

    def _for_one_token(self, rows):
        experts, n, k = self.sizes

        @T.prim_func(private=True, s_tir=True)
        def expert_gemv(
            x: T.Buffer((rows, k), "float16"),
            packed: T.Buffer((experts, n, k // 8), "uint32"),
            scales: T.Buffer((experts, n, k // 32), "float16"),
            ids: T.Buffer((1, CHOICES), "int32"),
            out: T.Buffer((CHOICES, n), "float16"),
        ):
            for choice in T.thread_binding(CHOICES, "blockIdx.y"):
                with T.sblock("choice"):
                    c = T.axis.spatial(CHOICES, choice)
                    weights = T.sblock_alloc_buffer((n, k), "float16")
                    for i, j in T.grid(n, k):
                        with T.sblock("unpack"):
                            vi, vj = T.axis.remap("SS", [i, j])
                            weights[vi, vj] = _dequantised(packed, scales, ids[0, c], vi, vj)
                    for i, j in T.grid(n, k):
                        with T.sblock("product"):
                            vi, vj = T.axis.remap("SR", [i, j])
                            with T.init():
                                out[c, vi] = T.float16(0)
                            out[c, vi] += x[c % rows, vj] * weights[vi, vj]

        return expert_gemv

    def _for_groups(self):
        experts, n, k = self.sizes

        @T.prim_func(private=True, s_tir=True)
        def group_gemm(
            a: T.handle,
            packed: T.Buffer((experts, n, k // 8), "uint32"),
            scales: T.Buffer((experts, n, k // 32), "float16"),
            first: T.Buffer((experts + 1,), "int32"),
            b: T.handle,
        ):
            T.func_attr({"tirx.is_scheduled": True})
            m = T.int32()
            x, out = T.match_buffer(a, (m, k), "float16"), T.match_buffer(b, (m, n), "float16")
            for e in T.thread_binding(experts, "blockIdx.x"):
                for i in T.thread_binding(n, "threadIdx.x"):
                    with T.sblock("column"):
                        total = T.sblock_alloc_buffer((1,), "float32", scope="local")
                        for row in range(first[e], first[e + 1]):
                            total[0] = T.float32(0)
                            for j in range(k):
                                total[0] += T.Cast("float32", x[row, j]) * T.Cast(
                                    "float32", _dequantised(packed, scales, e, i, j)
                                )
                            out[row, i] = T.Cast("float16", total[0])

        return group_gemm


class MixtureOfExperts(nn.Module):
    def __init__(self, width, hidden, experts=4):
        self.experts, self.router = experts, nn.Linear(width, experts, False, "float16")
        self.up, self.down = Experts(experts, width, 2 * hidden), Experts(experts, hidden, width)

    def forward(self, x):
        batch, length, width = x.shape
        x = x.reshape(tokens := batch * length, width)
        shares, ids = _best_two(self.router(x))
        if isinstance(tokens, int) and tokens == 1:
            y = self._through_experts(x, ids)
        else:
            counts = _running_count(ids, self.experts)
            entries, rows = _sorted_entries(counts, ids)
            first = _first_rows(counts, self.experts, tokens)
            y = _unsorted(self._through_experts(op.take(x, rows, axis=0), first), entries)
        y = y.reshape(tokens, CHOICES, width) * shares.reshape(tokens, CHOICES, 1)

        def both(y):
            return te.compute((y.shape[0], width), lambda t, j: y[t, 0, j] + y[t, 1, j])

        return op.tensor_expr_op(both, "both", [y]).reshape(batch, length, width)

    def _through_experts(self, x, table):
        gate, up = op.split(self.up(x, table), 2, axis=-1)
        return self.down(op.silu(gate) * up, table)
