"""Graphs that start with a product whose rows are only reduced, ranked and picked from."""

from __future__ import annotations

from tvm import relax, tirx
from tvm.relax import op

from . import contractions, elementwise
from .draft import FLOATS, Draft, dtype, shape

#: A batch and a length. With both symbolic, the planner takes a product to be large.
_ROWS = (((1, 37), (3, 23), (2, 65)), ((0, 3), (1, 1), (2, 1)), ((2, 8), (1, 17), (3, 4)))
_RANKED_ROWS = (3, 23), (1, 1), (2, 3)


def begin(d: Draft) -> None:
    d.most_elements = 80_000
    d.symbols = [tirx.Var(name, "int64") for name in "nm"]
    d.sizes = [dict(zip(d.symbols, d.pick(*rows), strict=True)) for rows in _ROWS]
    element = d.pick("float16", "bfloat16", "bfloat16", "float32", "int8")
    x = d.param((*d.symbols, d.pick(7, 16, 72)), element)
    columns, out_dtype = d.pick(65, 72, 128, 130, 201), "int32" if element == "int8" else None
    is_ranked = element in FLOATS and d.chance(0.2)
    if is_ranked:  # The top-k of a shorter row is a row kernel.
        columns, d.most_elements = d.pick(4097, 4104, 4160), 300_000
        d.sizes = [dict(zip(d.symbols, rows, strict=True)) for rows in _RANKED_ROWS]
    y = contractions.product(d, x, columns, out_dtype)
    if element in FLOATS and d.chance(0.2):
        y = d.emit(
            op.multiply(elementwise.activation(d, y), contractions.product(d, x, columns, None))
        )
    if d.chance(0.5):
        y = d.emit(op.astype(y, "float32"))
    if is_ranked:
        _rank(d, y)
    for _ in range(d.pick(1, 1, 2) - is_ranked):
        _read(d, y)


def _rank(d: Draft, y: relax.Var) -> None:
    if d.chance(0.4):
        y = d.emit(op.add(y, d.operand(shape(y)[-1:], dtype(y))))
    both = d.emit(op.topk(y, d.pick(1, 2, 3, 4, 8), largest=d.chance(0.7)))
    for part in d.pick((0,), (1,), (0, 1)):
        d.emit(relax.TupleGetItem(both, part))


def _read(d: Draft, y: relax.Var) -> None:
    if d.chance(0.4):
        operand = d.operand(d.broadcastable(shape(y)), dtype(y))
        y = d.emit(d.pick(op.add, op.multiply, op.maximum)(y, operand))
    if dtype(y) in FLOATS and d.chance(0.5):
        weights = d.emit(d.pick(op.nn.softmax, op.nn.log_softmax)(y, -1))
        targets = d.indices((*shape(y)[:-1], d.pick(1, 1, 2)), shape(y)[-1])
        d.emit(op.gather_elements(weights, targets, 2))
        return
    functions = [op.sum, op.max, op.min, op.argmax, op.argmin]
    functions += [op.mean, op.variance, op.std] * (dtype(y) in FLOATS)
    d.emit(d.pick(*functions)(y, -1, d.chance(0.5)))
