"""A graph that begins with attention: any layout, mask, bias and normalisation."""

from __future__ import annotations

import math

from tvm import relax
from tvm.relax import op

from ..reference.bounds import limits
from .draft import Draft, Extent, dtype, is_static, shape

_WIDTHS = (8, 20, 32, 40, 64, 64, 72, 128)


def begin(d: Draft) -> None:
    d.most_elements = 200_000
    element = d.pick("float16", "float16", "bfloat16", "bfloat16", "float32")
    batch, kv_heads, group = d.pick(1, 1, 2), d.pick(1, 2), d.pick(1, 1, 2, 3)
    queries = d.pick(1, 1, 5, 70, 130, d.extent())
    keys = d.pick(queries, 33, 64, 150, 300, 700, d.extent())
    depth = d.pick(*_WIDTHS)
    q = _heads(d, (batch, kv_heads * group, queries, depth), element)
    k, v = (
        d.emit(op.repeat(_heads(d, (batch, kv_heads, keys, width), element), group, 1))
        for width in (depth, d.pick(depth, depth, *_WIDTHS))
    )
    turned = d.emit(op.permute_dims(k, [0, 1, 3, 2]))
    scores = d.emit(op.matmul(q, turned, out_dtype=d.pick(element, "float32", "float32")))
    scale = d.pick(depth**-0.5, depth**-0.5, 1.0, 2.0, 0.0, -0.2)
    scores = d.emit(op.multiply(scores, d.constant(scale, dtype(scores))))
    for change in (_capped, _biased, _masked, _masked):
        scores = change(d, scores) if d.chance(0.5 if change is _masked else 0.2) else scores
    _mix(d, scores, v)


def _heads(d: Draft, extents: tuple[Extent, ...], element: str) -> relax.Var:
    batch, heads, length, width = extents
    if d.chance(0.2) and is_static(length) and length % 2 == 0:
        page = d.pick(*(size for size in (1, 2, 10, 16, 64) if length % size == 0))
        pool = d.param((7, page, heads, width), element)
        pages = d.emit(op.take(pool, d.param((batch, length // page), "int32"), 0))
        rows = d.emit(op.reshape(pages, (batch, length, heads, width)))
        return d.emit(op.permute_dims(rows, [0, 2, 1, 3]))
    if (order := d.pick(None, None, [0, 2, 1, 3], [0, 2, 1, 3], [0, 1, 3, 2])) is None:
        return d.param(extents, element)
    return d.emit(op.permute_dims(d.param(tuple(extents[x] for x in order), element), order))


def _capped(d: Draft, scores: relax.Var) -> relax.Var:
    cap = d.constant(d.pick(2.0, 30.0), dtype(scores))
    return d.emit(op.multiply(d.emit(op.tanh(d.emit(op.divide(scores, cap)))), cap))


def _biased(d: Draft, scores: relax.Var) -> relax.Var:
    if d.chance(0.5):
        return d.emit(op.add(scores, d.param(d.broadcastable(shape(scores)), dtype(scores))))
    distance = d.emit(op.abs(_distance(d, scores)))
    if d.chance(0.5):
        distance = _logarithmic(d, distance) if d.chance(0.5) else distance
        bucket = d.emit(op.minimum(distance, d.constant(15, "int64")))
        return d.emit(op.add(scores, d.emit(op.take(d.param((16,), dtype(scores)), bucket, 0))))
    slope = d.constant(-0.05, dtype(scores))
    return d.emit(op.add(scores, d.emit(op.multiply(d.as_type(distance, [dtype(scores)]), slope))))


def _logarithmic(d: Draft, distance: relax.Var) -> relax.Var:
    """The half keeps it clear of a whole number, where rounding could choose either bucket."""
    length = d.emit(op.add(d.emit(op.astype(distance, "float32")), d.constant(1.5, "float32")))
    return d.emit(op.astype(d.emit(op.log(length)), "int64"))


def _masked(d: Draft, scores: relax.Var) -> relax.Var:
    element = dtype(scores)
    is_seen = _mask(d, scores)
    fill = d.constant(d.pick(-math.inf, -math.inf, limits(element)[0]), element)
    if d.chance(0.6):
        return d.emit(op.where(is_seen, scores, fill))
    return d.emit(op.add(scores, d.emit(op.where(is_seen, d.constant(0, element), fill))))


def _mask(d: Draft, scores: relax.Var) -> relax.Var:
    batch, _, queries, keys = shape(scores)
    kind = d.pick("diagonal", "diagonal", "band", "length", "ids", "given")
    if kind == "given":
        return d.param(d.pick((keys,), (batch, 1, 1, keys), (queries, keys)), "bool")
    if kind == "length":
        lengths = d.emit(op.multiply(d.param((batch, 1, 1, 1), "int64"), d.constant(30, "int64")))
        return d.emit(op.less_equal(d.emit(op.arange(0, keys, 1, "int64")), lengths))
    if kind == "ids":
        ids = (d.param(extents, "int32") for extents in ((queries, 1), (keys,)))
        return d.emit(d.pick(op.equal, op.not_equal, op.less_equal)(*ids))
    distance = _distance(d, scores)
    distance = d.emit(op.abs(distance)) if kind == "band" else distance
    return d.emit(op.less_equal(distance, d.constant(d.pick(0, 0, 3, 100, 140), "int64")))


def _distance(d: Draft, scores: relax.Var) -> relax.Var:
    i, j = (d.emit(op.arange(0, extent, 1, "int64")) for extent in shape(scores)[2:])
    return d.emit(op.subtract(j, d.emit(op.expand_dims(i, 1))))


def _mix(d: Draft, scores: relax.Var, v: relax.Var) -> None:
    def mixed(weights: relax.Var) -> relax.Var:
        return d.emit(op.matmul(d.as_type(weights, [dtype(v)]), v))

    how = d.pick("softmax", "softmax", "sigmoid", "before", "after")
    if how in ("softmax", "sigmoid") or d.least(shape(scores)[3]) == 0:
        mixed(d.emit((op.sigmoid if how == "sigmoid" else op.nn.softmax)(scores)))
        return
    peak = d.emit(op.max(scores, -1, True))
    terms = d.emit(op.exp(d.emit(op.subtract(scores, peak))))
    total = d.emit(op.sum(terms, -1, True))
    if d.chance(0.3):
        d.emit(op.add(d.emit(op.log(total)), peak))
    if how == "before":
        mixed(d.emit(op.divide(terms, total)))
    else:
        d.emit(op.divide(d.as_type(mixed(terms), [dtype(total)]), total))
