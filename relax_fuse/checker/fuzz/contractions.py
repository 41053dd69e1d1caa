"""Moves that combine many elements: reductions, norms and matrix products."""

from __future__ import annotations

from tvm import relax
from tvm.relax import op

from .draft import FLOATS, FP8, INTEGERS, Draft, Extent, dtype, is_static, move, require, shape
from .elementwise import NUMBERS, activation

#: Multiples of 8, so that 16-bit rows can be copied by the vector, or by TMA.
ALIGNED_EXTENTS = (8, 16, 24, 32, 40, 64, 64, 72, 128, 136, 200)


def _axes(d: Draft, x: relax.Var) -> list[int]:
    return sorted({d.axis(x) for _ in range(d.pick(1, 1, 1, 2, 3))})


def _require_elements(d: Draft, x: relax.Var, axes: list[int]) -> None:
    require(all(d.least(shape(x)[axis]) > 0 for axis in axes))


@move(10)
def reduction(d: Draft, x: relax.Var) -> None:
    rank, axes = len(shape(x)), _axes(d, x)
    functions = [op.max, op.min] + [op.sum] * 4 * (dtype(x) != "bool")
    functions += [op.prod] * (dtype(x) in NUMBERS)
    functions += [op.mean, op.mean, op.variance, op.std] * (dtype(x) in FLOATS)
    function, is_whole = d.pick(*functions), d.chance(0.1)
    if function not in (op.sum, op.prod):
        _require_elements(d, x, list(range(rank)) if is_whole else axes)
    spelled = None if is_whole else [d.spelled(axis, rank) for axis in axes]
    d.emit(function(x, spelled, d.chance(0.5)))


@move(2)
def _arg_extreme(d: Draft, x: relax.Var) -> None:
    rank = len(shape(x))
    axis = None if d.chance(0.15) else d.axis(x)
    _require_elements(d, x, list(range(rank)) if axis is None else [axis])
    spelled = None if axis is None else d.spelled(axis, rank)
    d.emit(d.pick(op.argmax, op.argmin)(x, spelled, d.chance(0.5)))


@move(5)
def normalise_by_hand(d: Draft, x: relax.Var) -> None:
    """A statistic of each row, applied to the row or to another tensor like it."""
    require(dtype(x) in NUMBERS)
    axes = _axes(d, x)
    _require_elements(d, x, axes)
    term = d.pick(lambda: x, lambda: d.emit(op.multiply(x, x)), lambda: d.emit(op.abs(x)))()
    functions = (op.sum, op.max, op.min, *[op.mean] * (dtype(x) in FLOATS))
    statistic = d.emit(d.pick(*functions)(term, axes, True))
    if dtype(x) in FLOATS and term is not x and d.chance(0.5):
        statistic = d.emit(op.add(statistic, d.constant(0.01, dtype(x))))
        statistic = d.emit(op.rsqrt(statistic))
    rows = x if d.chance(0.8) else d.operand(shape(x), dtype(x))
    d.emit(d.pick(op.subtract, op.multiply, op.add)(rows, statistic))


@move(5)
def norm(d: Draft, x: relax.Var) -> None:
    require(dtype(x) in FLOATS[:3])
    rank, kind = len(shape(x)), d.pick("softmax", "softmax", "layer", "rms")
    axes = [d.axis(x)] if kind == "softmax" else list(range(rank))[-d.pick(1, 1, 1, 2) :]
    require(axes)
    _require_elements(d, x, axes)
    spelled = [d.spelled(axis, rank) for axis in axes]
    if kind == "softmax":
        d.emit(d.pick(op.nn.softmax, op.nn.softmax, op.nn.log_softmax)(x, spelled[0]))
        return
    scale = d.operand(shape(x)[axes[0] :], dtype(x))
    if kind == "rms":
        d.emit(op.nn.rms_norm(x, scale, spelled))
    else:
        d.emit(op.nn.layer_norm(x, scale, d.operand(shape(scale), dtype(x)), spelled))


@move(0.7)
def scan(d: Draft, x: relax.Var) -> None:
    require(dtype(x) != "bool" and dtype(x) not in FP8)
    axis = None if d.chance(0.1) else d.spelled(d.axis(x), len(shape(x)))
    d.emit(d.pick(op.cumsum, op.cumsum, op.cumprod)(x, axis, exclusive=d.chance(0.3)))


@move(0.7)
def sort(d: Draft, x: relax.Var) -> None:
    """Some rows are made long enough for a selection, or for radix passes."""
    require(dtype(x) != "bool" and d.elements(shape(x)))
    if d.chance(0.3) and is_static(*shape(x)):
        x = d.emit(op.reshape(x, (-1,)))
    axis, is_descending = d.axis(x), d.chance(0.5)
    if d.chance(0.5):
        d.emit(d.pick(op.sort, op.sort, op.argsort)(x, axis, is_descending))
        return
    length = d.least(shape(x)[axis])
    require(length)
    count = d.rng.randint(1, d.pick(length, min(length, 64)))
    both = d.emit(op.topk(x, count, axis, largest=is_descending))
    for part in d.pick((0,), (0,), (0, 1)):
        d.emit(relax.TupleGetItem(both, part))


@move(0.2)
def _draw(d: Draft, x: relax.Var) -> None:
    require(len(shape(x)) == 2 and dtype(x) in FLOATS and all(map(d.least, shape(x))))
    draws = (d.rng.randint(1, 4), 1)
    levels = d.emit(op.sigmoid(d.param(draws, "float32")))
    d.emit(op.multinomial_from_uniform(d.emit(op.nn.softmax(x)), levels, d.param(draws, "int64")))


@move(1)
def _window(d: Draft, x: relax.Var) -> None:
    """Reductions whose reads overlap, and run into padding."""
    require(dtype(x) == "float32" and len(shape(x)) == 3 and is_static(*shape(x)))
    require(0 < d.elements(shape(x)) <= 6000)
    channels, length = shape(x)[1:]
    width, stride = d.rng.randint(1, min(length, 3)), d.pick(1, 1, 2)
    padding = d.pick(0, width // 2)
    if d.chance(0.5):
        weight = d.operand((d.pick(1, 4, 9), channels, width), dtype(x))
        d.emit(op.nn.conv1d(x, weight, stride, padding))
    else:
        d.emit(d.pick(op.nn.max_pool1d, op.nn.avg_pool1d)(x, width, stride, padding))


def _columns(d: Draft) -> Extent:
    return d.pick(*ALIGNED_EXTENTS) if d.chance(0.5) else d.pick(1, d.extent(), d.extent())


def product(d: Draft, x: relax.Var, columns: Extent, out_dtype: str | None) -> relax.Var:
    """`x` times a weight, in one of its spellings."""
    extents, element, how = shape(x), dtype(x), d.rng.random()
    if how < 0.3:
        weight = d.emit(op.permute_dims(d.param((columns, extents[-1]), element)))
    elif how < 0.4 and len(extents) > 2:
        weight = d.operand((*d.broadcastable(extents[:-2]), extents[-1], columns), element)
    elif how < 0.5:
        axis, table = d.pick(0, 1), [extents[-1], columns]
        count, table[axis] = table[axis], d.pick(3, 8, 40)
        weight = d.emit(op.take(d.param(tuple(table), element), d.indices((count,), 3), axis))
    else:
        weight = d.operand((extents[-1], columns), element)
    return d.emit(op.matmul(x, weight, out_dtype))


def _out_dtype(d: Draft, x: relax.Var) -> str | None:
    require(shape(x) and dtype(x) != "bool")
    if dtype(x) in INTEGERS:
        return "int32" if dtype(x) in ("int8", "uint8") and d.chance(0.7) else None
    return "float32" if dtype(x) in FP8 or (dtype(x) != "float64" and d.chance(0.3)) else None


@move(7)
def matmul(d: Draft, x: relax.Var) -> None:
    out_dtype, extents, how = _out_dtype(d, x), shape(x), d.rng.random()
    if how < 0.1:
        y = d.emit(op.matmul(x, d.operand(extents[-1:], dtype(x)), out_dtype))
    elif how < 0.25:
        left = d.operand((_columns(d), extents[-2:][0]), dtype(x))
        y = d.emit(op.matmul(left, x, out_dtype))
    elif how < 0.3 and len(extents) == 2:
        y = d.emit(op.matmul(x, d.emit(op.permute_dims(x)), out_dtype))
    else:
        y = product(d, x, _columns(d), out_dtype)
    if d.chance(0.4):
        d.emit(op.add(y, d.operand(d.pick(shape(y), shape(y)[-1:]), dtype(y))))


@move(1.5)
def gated_pair(d: Draft, x: relax.Var) -> None:
    require(dtype(x) in FLOATS)
    out_dtype, columns = _out_dtype(d, x), _columns(d)
    gate, up = (product(d, x, columns, out_dtype) for _ in range(2))
    d.emit(op.multiply(activation(d, gate), up))


@move(1)
def _product_by_hand(d: Draft, x: relax.Var) -> None:
    """A matmul spelled as a broadcast product and a sum."""
    require(dtype(x) in NUMBERS and shape(x))
    other = d.operand((d.extent(), shape(x)[-1]), dtype(x))
    d.emit(op.sum(d.emit(op.multiply(d.emit(op.expand_dims(x, -2)), other)), -1))
