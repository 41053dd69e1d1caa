"""Moves that write in place, while the old values or a copy of them are still to be read."""

from __future__ import annotations

from tvm import relax, tirx
from tvm.relax import op

from .draft import Draft, Extent, Move, dtype, is_static, replaced, require, same, shape

_DTYPES = ("float32", "float16", "int32", "int64")


def _negation(rank: int, element: str, *, backwards: bool) -> tirx.PrimFunc:
    """Its extents are symbols, so that it suits whatever the reducer shrinks them to.

    One that runs `backwards` cannot be lifted.
    """
    extents, indices = ([tirx.Var(f"{name}{at}", "int64") for at in range(rank)] for name in "ni")
    x = tirx.decl_buffer(extents, element, "x", layout=None)
    at = [extents[0] - 1 - indices[0] if backwards else indices[0], *indices[1:]]
    body = tirx.BufferStore(x, -x[tuple(at)], at)
    for index, extent in zip(indices[::-1], extents[::-1], strict=True):
        body = tirx.For(index, tirx.const(0, "int64"), extent, tirx.ForKind.SERIAL, body)
    return tirx.PrimFunc([x], body).with_attr("s_tir", True)


def _copy(d: Draft, x: relax.Var) -> relax.Var:
    """The same elements in the same order, which a compiler is tempted not to copy."""
    axis = d.axis(x)
    options = [
        lambda: op.flip(d.emit(op.flip(x, axis)), axis),
        lambda: op.permute_dims(d.emit(op.permute_dims(x))),
        lambda: op.squeeze(d.emit(op.expand_dims(x, axis)), axis),
        lambda: op.astype(x, dtype(x)),
        lambda: op.broadcast_to(x, shape(x)),
        lambda: op.concat([x], axis),
    ]
    return d.emit(d.pick(*options)())


def write_in_place(d: Draft, x: relax.Var) -> None:
    """As Relax requires, nothing reads the written tensor again."""
    x = d.as_type(x, _DTYPES)
    require(shape(x))
    pair = [_copy(d, x), x if d.chance(0.7) else _copy(d, x)]
    written, kept = pair[::-1] if pair[1] in set(d.tensors) and d.chance(0.4) else pair
    negation = _negation(len(shape(x)), dtype(x), backwards=len(d.nodes) % 2 == 0)
    kernel = d.function(negation, "negate")
    result = d.emit(op.call_tir_inplace(kernel, relax.Tuple([written]), [0], written.ty))
    d.emit(d.pick(op.subtract, op.maximum)(kept, result))
    d.tensors[:] = [tensor for tensor in d.tensors if not tensor.same_as(written)]


def _state(d: Draft, x: relax.Var, axis: int | None) -> tuple[relax.Var, relax.Var]:
    """A parameter, and its latest value. But for `axis`, it has the type of `x`."""

    def suits(param: relax.Var) -> bool:
        pair = [shape(y) if axis is None else replaced(shape(y), axis) for y in (param, x)]
        return dtype(param) == dtype(x) and param.ty.ndim == x.ty.ndim and same(*pair)

    if (param := d.existing(lambda y: y in set(d.params) and suits(y))) is None or d.chance(0.4):
        extents = shape(x)
        if axis is not None:
            longer = d.pick(extents[axis] + d.pick(1, 5), extents[axis] * 3 + 1, d.extent())
            extents = replaced(extents, axis, longer)
        param = d.param(extents, dtype(x))
    return param, d.updates.get(param, param)


def _by_slice(d: Draft, cache: relax.Var, rows: relax.Var, axis: int) -> relax.Var:
    count, step = shape(rows)[axis], d.pick(1, 1, 2)
    span = (count - 1) * step + 1
    require(d.least(count) > 0 and (room := d.least(shape(cache)[axis] - span)) >= 0)
    start = d.pick(d.rng.randint(0, room), shape(cache)[axis] - span)
    return d.emit(op.slice_scatter(cache, rows, start, start + span, step, axis))


def _positions(d: Draft, count: Extent, bound: Extent) -> relax.Expr:
    if d.chance(0.7) or (room := d.least(bound - count)) < 0:
        return d.indices((count,), bound)
    start = d.emit(op.clip(d.param((1,), "int64"), 0, room))
    return d.emit(op.add(d.emit(op.arange(0, count, dtype="int64")), start))


def _by_rows(d: Draft, cache: relax.Var, rows: relax.Var, axis: int) -> relax.Var:
    ids = _positions(d, shape(rows)[axis], shape(cache)[axis])
    how = d.pick(*["update"] * 4, "add", "max") if dtype(rows) in _DTYPES else "update"
    order = [axis, *(at for at in range(rows.ty.ndim) if at != axis)]
    front, moved = (d.emit(op.permute_dims(x, order)) if axis else x for x in (cache, rows))
    written = d.emit(op.scatter_nd(front, d.emit(op.expand_dims(ids, -1)), moved, how))
    return d.emit(op.permute_dims(written, list(map(order.index, range(len(order))))))


def _by_elements(d: Draft, cache: relax.Var, rows: relax.Var, axis: int) -> relax.Var:
    extents = shape(rows)
    ids = d.indices(
        d.pick(extents, replaced((1,) * len(extents), axis, extents[axis])), shape(cache)[axis]
    )
    return d.emit(op.scatter_elements(cache, d.emit(op.broadcast_to(ids, extents)), rows, axis))


def _within_a_slice(d: Draft, cache: relax.Var, rows: relax.Var, axis: int) -> relax.Var:
    require(is_static(extent := shape(cache)[axis]) and extent > 1)
    start = d.rng.randrange(extent - 1)
    end = d.rng.randint(start + 1, extent)
    part = d.emit(op.strided_slice(cache, [axis], [start], [end]))
    part = d.pick(_by_slice, _by_rows)(d, part, rows, axis)
    # Mostly it goes back where it came from.
    shift = -start if d.chance(0.2) else 0
    return d.emit(op.slice_scatter(cache, part, start + shift, end + shift, 1, axis))


def write_rows(d: Draft, x: relax.Var) -> None:
    """`x` goes into a parameter, some of whose rows are read before, after or both."""
    axis = d.axis(x)
    param, old = _state(d, x, axis)
    ids = d.indices((shape(x)[axis],), shape(old)[axis])
    if dtype(x) in _DTYPES and d.chance(0.25):
        x = d.emit(op.subtract(x, d.emit(op.take(old, ids, axis))))
    new = d.pick(_by_slice, _by_rows, _by_rows, _by_elements, _within_a_slice)(d, old, x, axis)
    read = [d.emit(op.take(version, ids, axis)) for version in (old, new) if d.chance(0.4)]
    if len(read) == 2 and dtype(x) in _DTYPES:
        d.emit(op.subtract(*read))
    d.updates[param] = new


def _write_whole(d: Draft, x: relax.Var) -> None:
    x = d.as_type(x, _DTYPES)
    param, old = _state(d, x, None)
    if shape(x) and d.chance(0.25):
        old = d.emit(op.flip(old, d.axis(x)))
    new = d.emit(d.pick(op.add, op.maximum)(old, x)) if d.chance(0.8) else x
    require(new not in {*d.updates.values()})
    d.updates[param] = new


STATE_MOVES: dict[Move, float] = {write_rows: 3, _write_whole: 1}
