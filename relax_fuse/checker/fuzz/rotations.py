"""Graphs that start as a step of decoding does: products of few rows, whose heads are rotated."""

from __future__ import annotations

from tvm import relax
from tvm.relax import op

from . import contractions
from .draft import Draft, dtype, replaced, shape
from .in_place import write_rows


def begin(d: Draft) -> None:
    d.most_elements = 80_000
    rows = d.pick(1, 1, 2, 5, 16, *d.symbols, *d.symbols)
    element = d.pick("float16", "bfloat16", "float32")
    x = d.param((rows, d.pick(24, 64, 100)), element)
    if d.chance(0.4):
        x = d.emit(op.nn.rms_norm(x, d.param(shape(x)[-1:], element), -1))
    depth, counts = d.pick(4, 8, 12, 20, 32), [d.pick(1, 2, 3) for _ in range(d.pick(1, 2, 3))]
    if d.chance(0.5):
        whole = _heads(d, x, sum(counts), depth)
        ends = [sum(counts[:at]) for at in range(len(counts) + 1)]
        parts = [_cut(d, whole, 1, *ends[at : at + 2]) for at in range(len(counts))]
    else:
        parts = [_heads(d, x, count, depth) for count in counts]
    for part in parts:
        part = _rotated_in_part(d, part) if d.chance(0.8) else part
        if d.chance(0.3):
            write_rows(d, part)
        elif d.chance(0.3):
            d.emit(op.permute_dims(part, d.pick([1, 0, 2], [1, 2, 0])))


def _heads(d: Draft, x: relax.Var, count: int, depth: int) -> relax.Var:
    y = contractions.product(d, x, count * depth, None)
    if d.chance(0.3):
        y = d.emit(op.add(y, d.param(shape(y)[-1:], dtype(y))))
    return d.emit(op.reshape(y, (shape(x)[0], count, depth)))


def _cut(d: Draft, x: relax.Var, axis: int, start: int, end: int, step: int = 1) -> relax.Var:
    return d.emit(op.strided_slice(x, [axis], [start], [end], [step]))


def _rotated_in_part(d: Draft, x: relax.Var) -> relax.Var:
    depth = shape(x)[2]
    start = d.pick(0, 0, 0, 1, 2)
    end = start + d.pick(depth - start, d.rng.randint(2, depth - start)) // 2 * 2
    turned = _rotated(d, _cut(d, x, 2, start, end))
    before = [_cut(d, x, 2, 0, start)] if start else []
    after = [_cut(d, x, 2, end, depth)] if end < depth else []
    return d.emit(op.concat([*before, turned, *after], 2))


def _rotated(d: Draft, x: relax.Var) -> relax.Var:
    depth, how = shape(x)[2], d.pick("halves", "halves", "pairs", "flip", "unequal")
    if how == "pairs":
        odd, even = d.emit(op.negative(_cut(d, x, 2, 1, depth, 2))), _cut(d, x, 2, 0, depth, 2)
        turned = d.emit(op.reshape(d.emit(op.stack([odd, even], 3)), shape(x)))
    elif how == "flip":
        digits = d.pick((2, depth // 2), (depth // 2, 2))
        split = d.emit(op.reshape(x, replaced(shape(x), 2, *digits)))
        turned = d.emit(op.reshape(d.emit(op.flip(split, d.pick(2, 3))), shape(x)))
    else:
        at = depth // 2 if how == "halves" else d.rng.randint(1, depth - 1)
        high = d.emit(op.negative(_cut(d, x, 2, at, depth)))
        turned = d.emit(op.concat([high, _cut(d, x, 2, 0, at)], 2))
    cos, sin = (d.operand((d.pick(1, shape(x)[0]), 1, depth), dtype(x)) for _ in range(2))
    return d.emit(op.add(d.emit(op.multiply(x, cos)), d.emit(op.multiply(turned, sin))))
