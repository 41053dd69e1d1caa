"""Attention spelled in plain ops, in the ways that users spell it."""

import math
from dataclasses import dataclass

import numpy as np
from tvm import relax

from .graphs import bind, module

op = relax.op


def normal(*shape, dtype="float16", seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def number(value, like):
    return relax.const(np.array(value, str(bind(like).ty.dtype)))


def places(scores):
    """The position of each query, as a column, and of each key."""
    *_, queries, keys = scores.ty.shape
    return op.expand_dims(op.arange(0, queries, 1, "int64"), 1), op.arange(0, keys, 1, "int64")


def hidden(scores, is_visible, fill=-math.inf):
    return op.where(is_visible, scores, number(fill, scores))


def causal(scores, *_):
    i, j = places(scores)
    return hidden(scores, op.less_equal(j, i))


def scores_of(q, k, dtype="float32"):
    k = bind(k)
    last = k.ty.ndim - 1
    dots = op.matmul(q, op.permute_dims(k, [*range(last - 1), last, last - 1]), out_dtype=dtype)
    dots = bind(dots)
    return bind(dots * number(int(k.ty.shape[last]) ** -0.5, dots))


def mix(weights, v):
    return op.matmul(op.astype(weights, bind(v).ty.dtype), v)


def attention(change=lambda scores: scores, normalise=op.nn.softmax, scores_dtype="float32"):
    """`change` takes the scores and any further inputs."""

    def build(q, k, v, *others):
        return mix(normalise(bind(change(scores_of(q, k, scores_dtype), *others))), v)

    return build


@dataclass(frozen=True)
class Case:
    build: object
    inputs: tuple
    kernels: tuple = ("attention",)
    #: Words of the schedule, as `explain` gives it.
    says: str = ""

    @property
    def module(self):
        return module(self.build, *self.inputs)


def qkv(queries=150, keys=300, depth=64, width=None, heads=2, kv_heads=None, dtype="float16"):
    shapes = (heads, queries, depth), (kv_heads or heads, keys, depth)
    shapes += ((kv_heads or heads, keys, width or depth),)
    return tuple(normal(1, *shape, dtype=dtype, seed=at) for at, shape in enumerate(shapes))


def window(scores):
    i, j = places(scores)
    gap = bind(i + relax.const(150, "int64") - j)
    return hidden(scores, op.logical_and(gap >= number(0, gap), gap < number(40, gap)))


def band(scores):
    i, j = places(scores)
    return hidden(scores, op.abs(i - j) <= relax.const(40, "int64"))


def band_of_kept(scores, is_kept):
    return band(bind(hidden(scores, op.astype(is_kept, "bool"))))


def chunks(scores):
    i, j = (op.floor_divide(x, relax.const(96, "int64")) for x in places(scores))
    return hidden(scores, op.equal(i, j))


def documents(scores, ids):
    return hidden(scores, op.tril(op.equal(op.expand_dims(ids, 1), ids)))


def prefix(scores, length):
    i, j = places(scores)
    return hidden(scores, op.logical_or(j <= i, j < length))


def capped(scores):
    cap = bind(number(1.5, scores) * number(2, scores))
    return causal(bind(op.tanh(scores / cap) * cap))


def sloped(scores, slopes):
    i, j = places(scores)
    return causal(bind(scores + slopes * op.astype(j - i, "float32")))


def relative(scores, table):
    i, j = places(scores)
    return scores + op.take(table, i - j + relax.const(300, "int64"), axis=1)


def least_finite(scores, is_kept):
    least = np.finfo("float32").min
    i, j = places(scores)
    return scores + hidden(number(0, scores), op.logical_and(j <= i, is_kept), least)


def written_out(scores):
    terms = bind(op.exp(scores - op.max(scores, -1, keepdims=True)))
    return terms / op.sum(terms, -1, keepdims=True)


def divided_after(q, k, v, change=causal):
    scores = bind(change(scores_of(q, k)))
    peak = bind(op.max(scores, -1, keepdims=True))
    terms = bind(op.exp(scores - peak))
    sums = bind(op.matmul(op.astype(terms, v.ty.dtype), v, out_dtype="float32"))
    total = bind(op.sum(terms, -1, keepdims=True))
    return op.astype(sums / total, v.ty.dtype), op.squeeze(op.log(total) + peak, -1)


def with_sink(q, k, v, sink):
    scores = scores_of(q, k)
    peak = bind(op.maximum(op.max(scores, -1, keepdims=True), sink))
    terms = bind(op.exp(scores - peak))
    return mix(terms / (op.sum(terms, -1, keepdims=True) + op.exp(sink - peak)), v)


def with_sink_column(q, k, v, sink):
    scores = scores_of(q, k)
    *rows, keys = scores.ty.shape
    both = bind(op.concat([scores, op.broadcast_to(sink, [*rows, 1])], -1))
    weights = op.nn.softmax(both - op.max(both, -1, keepdims=True))
    return mix(op.strided_slice(weights, [3], [0], [keys]), v)


def by_einsum(q, k, v):
    weights = op.nn.softmax(op.einsum([q, k], "bqhd,bhdk->bhqk"))
    return op.einsum([weights, v], "bhqk,bhdk->bqhd")


def grouped(change=causal):
    def build(q, k, v, *others):
        copies = int(q.ty.shape[1]) // int(k.ty.shape[1])
        return attention(change)(q, *(op.repeat(x, copies, 1) for x in (k, v)), *others)

    return build


def by_tokens(q, k, v):
    """Heads follow tokens, on the way in and on the way out."""
    q, k, v = (op.permute_dims(x, [0, 2, 1, 3]) for x in (q, k, v))
    mixed = bind(op.permute_dims(attention(causal)(q, k, v), [0, 2, 1, 3]))
    return op.reshape(mixed, [mixed.ty.shape[1], -1])


def within_lengths(scores, lengths):
    return hidden(scores, places(scores)[1] < op.reshape(lengths, [-1, 1, 1, 1]))


def paged(q, keys, values, table, lengths):
    def gathered(pool):
        (batch, pages), (_, page, *rest) = table.ty.shape, pool.ty.shape
        rows = op.reshape(op.take(pool, table, 0), [batch, pages * page, *rest])
        return bind(op.permute_dims(rows, [0, 2, 1, 3]))

    return grouped(within_lengths)(q, gathered(keys), gathered(values), lengths)


def pages(page, queries=1, lengths=(700, 45)):
    count = math.ceil(max(lengths) / page)
    table = np.random.default_rng(0).permutation(2 * count).reshape(2, count).astype("int32")
    pools = (normal(2 * count, page, 2, 64, seed=seed) for seed in (1, 2))
    return normal(2, 8, queries, 64), *pools, table, np.array(lengths)


def _dense_mask():
    rows, columns = np.ogrid[:150, :300]
    return np.where((columns < 2 * rows) & (columns % 7 != 3), 0, -np.inf).astype("float32")


_SUMMARISED = ("row", "attention")
_SINK = normal(2, 1, 1, dtype="float32") + 4
_TOKENS = tuple(np.ascontiguousarray(x.swapaxes(1, 2)) for x in qkv())
_TRANSPOSED = tuple(np.ascontiguousarray(x.swapaxes(2, 3)) for x in qkv(keys=320))
_IDS = np.repeat(np.arange(3), [130, 10, 260])

CASES = {
    "plain": Case(attention(), qkv()),
    "causal": Case(attention(causal), qkv(300, depth=128, dtype="bfloat16"), says="by positions"),
    "window": Case(attention(window), qkv(), says="by positions"),
    "band": Case(attention(band), qkv(300), says="by positions"),
    "chunks": Case(attention(chunks), qkv(300), says="by positions"),
    "prefix": Case(attention(prefix), (*qkv(), np.array([140])), says="by positions and x3"),
    "documents": Case(attention(documents), (*qkv(400, 400), _IDS), _SUMMARISED, "summary of x3"),
    "padding": Case(attention(hidden), (*qkv(), np.arange(300) > 170), _SUMMARISED, "summary"),
    "dense_mask": Case(attention(op.add), (*qkv(), _dense_mask()), _SUMMARISED, "summary"),
    "least_finite": Case(
        attention(least_finite), (*qkv(300), np.arange(300) >= 20), _SUMMARISED, "redone"
    ),
    "capped": Case(attention(capped), qkv(depth=128)),
    "sloped": Case(attention(sloped), (*qkv(), np.array([[[0.5]], [[0.01]]], "float32"))),
    "relative": Case(attention(relative), (*qkv(), normal(2, 450, dtype="float32"))),
    "dense_bias": Case(attention(op.add, scores_dtype="float16"), (*qkv(), normal(2, 150, 300))),
    "written_out": Case(attention(causal, written_out, "float16"), qkv()),
    "divided_after": Case(divided_after, qkv()),
    "sigmoid": Case(attention(causal, op.sigmoid), qkv(), says="by positions"),
    "sink": Case(with_sink, (*qkv(), _SINK)),
    "sink_column": Case(with_sink_column, (*qkv(), _SINK)),
    "einsum": Case(by_einsum, (_TOKENS[0] / 8, *_TRANSPOSED[1:])),
    "by_tokens": Case(by_tokens, _TOKENS),
    "grouped": Case(grouped(), qkv(256, heads=4, kv_heads=2)),
    "grouped_few": Case(grouped(), qkv(37, heads=6, kv_heads=2), says="packed"),
    "odd_widths": Case(attention(causal), qkv(keys=171, depth=72, width=40)),
    "wide_keys": Case(attention(causal), qkv(depth=192, width=128, heads=1)),
    "widest": Case(attention(causal), qkv(depth=256, heads=1)),
    "decoding": Case(grouped(lambda s: s), qkv(1, 2100, 128, heads=8, kv_heads=2), says="parts"),
    "decoding_odd_width": Case(attention(), qkv(2, 1100, 32, 7, heads=1), says="parts"),
    "paged": Case(paged, pages(16)),
    "large_pages": Case(paged, pages(72, 80, (290, 45))),
    "paged_prefill": Case(paged, pages(5, 70, (290, 45))),
    "float32": Case(attention(causal), qkv(depth=40, dtype="float32")),
    "float32_widest": Case(attention(causal), qkv(40, 70, 256, heads=1, dtype="float32")),
}
