"""scatter_elements, scatter_nd, index_put and the gradient of take, on one kind of kernel.

Where updates collide, "update" keeps the last, as a loop would: the kernel finds the last update
of each destination, and a gather fetches it, unless the planner writes in place. Reductions are
atomic.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from relax_fuse.ir import dtypes
from relax_fuse.ir.index import ONE, ZERO, Index, Var, as_index, product, ravel, unravel
from relax_fuse.ir.stage import Scatter, Update, loop_indices
from relax_fuse.ir.value import (
    FALSE,
    TRUE,
    Tensor,
    Value,
    branch,
    cast,
    const,
    index_value,
    less,
    load,
    lookup,
    op,
)

from ..tir.expressions import NotLiftable
from .basic import along_axis
from .definition import Definition, Indices, broadcast_load


def scatter(
    call: Definition,
    combine: str,
    entries: Indices,
    destination: Callable[[Indices], Indices],
    update: Callable[[Indices], Value],
    indexed: int,
    data: Tensor | None = None,
    is_sent: Callable[[Indices], Value] = lambda _: TRUE,
) -> None:
    """Entry e sends the slice update(e, ...) to data[destination(e), ...].

    `indexed` is how many leading axes of the data a destination names. The data is the first
    operand, unless it is given. An "update" leaves out each entry unless it `is_sent`.
    """
    data = data or call.args[0]
    leading, trailing = data.shape[:indexed], data.shape[indexed:]

    def scattered(
        shape: Indices,
        how: str,
        start: Callable[[Indices], Value],
        dtype: str,
        term: Callable[[Indices], Value],
    ) -> Tensor:
        at = loop_indices((*entries, *shape[indexed:]))
        axes = tuple(index for index in at if isinstance(index, Var))
        offset = ravel((*destination(at[: len(entries)]), *at[len(entries) :]), shape)
        return call.temporary(
            shape,
            dtype,
            lambda i: Scatter.intern(
                how, axes, cast(start(i), dtype), offset, cast(term(at), dtype)
            ),
        )

    def offer(dtype: str, how: str | None) -> None:
        at = loop_indices((*entries, *trailing))
        place = (*destination(at[: len(entries)]), *at[len(entries) :])
        # An empty result has no row for an index to clamp to.
        mask = op("logical_and", less(ZERO, data.size), is_sent(at[: len(entries)]))
        call.returned_as(Update(data, at, place, cast(update(at), dtype), mask, how))

    if product((*entries, *trailing)) is ZERO:
        call.returns(lambda at: load(data, at))
    elif combine == "update":
        count = product(entries)
        dtype = "int32" if count.hi < 2**31 else "int64"
        last = scattered(
            leading,
            "max",
            lambda _: const(-1, dtype),
            dtype,
            lambda at: op(
                "select", is_sent(at), index_value(ravel(at, entries)), const(-1, "int64")
            ),
        )

        def body(at: Indices) -> Value:
            entry = load(last, at[:indexed])
            fetched = update((*unravel(lookup(entry, count, FALSE), entries), *at[indexed:]))
            return branch(op("le", const(0, dtype), entry), fetched, load(data, at))

        call.returns(body)
        offer(data.dtype, None)
    elif combine == "mean":
        # As in PyTorch, the data counts as one term, and a mean of integers is rounded down.
        is_float = data.dtype in dtypes.FLOATS
        dtype = dtypes.widened(data.dtype) if is_float or data.dtype == "uint64" else "int64"
        sums = scattered(data.shape, "add", lambda at: load(data, at), dtype, update)
        one = const(1, "int32" if product(entries).hi < 2**31 - 1 else "int64")
        counts = scattered(leading, "add", lambda _: one, one.dtype, lambda _: one)
        divide = "div" if is_float else "floor_div"
        call.returns(lambda at: op(divide, load(sums, at), cast(load(counts, at[:indexed]), dtype)))
    else:
        # Atomics need whole words, and halves sum in float32 as in any reduction.
        dtype = dtypes.widened(data.dtype)
        dtype = dtype if dtypes.itemsize(dtype) >= 4 else "int32"
        combined = scattered(data.shape, combine, lambda at: load(data, at), dtype, update)
        call.returns(lambda at: load(combined, at))
        if dtype != data.dtype:
            offer(dtype, combine)


def _reduction(call: Definition) -> str:
    reduction = str(call.attrs.reduction)
    if reduction not in ("update", "add", "mul", "mean", "min", "max"):
        raise call.refusal(f"has no reduction {reduction!r}")
    return reduction


def _scatter_elements(call: Definition) -> None:
    data, ids, updates = call.args
    axis = int(call.attrs.axis) % len(data.shape)

    scatter(
        call,
        _reduction(call),
        ids.shape,
        lambda at: along_axis(ids, at, data.shape, axis),
        lambda at: load(updates, at),
        len(data.shape),
    )


def _scatter_nd(call: Definition) -> None:
    data, ids, updates = call.args
    indexed = ids.shape[-1].constant
    if indexed is None:
        raise NotLiftable("the number of axes that it indexes is symbolic")

    def destination(at: Indices) -> Indices:
        return tuple(lookup(load(ids, (*at, as_index(n))), data.shape[n]) for n in range(indexed))

    scatter(
        call, _reduction(call), ids.shape[:-1], destination, lambda at: load(updates, at), indexed
    )


def _index_put(call: Definition) -> None:
    data, ids, values = call.args
    ids = ids if isinstance(ids, tuple) else (ids,)
    rank = max(len(index.shape) for index in ids)
    padded = [(ONE,) * (rank - len(index.shape)) + index.shape for index in ids]
    entries: tuple[Index, ...] = tuple(
        next((extent for extent in extents if extent is not ONE), ONE)
        for extents in zip(*padded, strict=True)
    )
    shape = (*entries, *data.shape[len(ids) :])

    def destination(at: Indices) -> Indices:
        return tuple(
            lookup(broadcast_load(i, at), n) for i, n in zip(ids, data.shape, strict=False)
        )

    def update(at: Indices) -> Value:
        if values.size is product(shape):
            return load(values, unravel(ravel(at, shape), values.shape))
        return broadcast_load(values, at)

    scatter(
        call, "add" if call.attrs.accumulate else "update", entries, destination, update, len(ids)
    )


def _take_backward(call: Definition) -> None:
    gradient, x, ids = call.args
    shape = (x.size,) if call.attrs.axis is None else x.shape
    axis, rank = int(call.attrs.axis or 0) % len(shape), len(ids.shape)

    def destination(at: Indices) -> Indices:
        place = lookup(load(ids, at[axis : axis + rank]), shape[axis])
        return unravel(ravel((*at[:axis], place, *at[axis + rank :]), shape), x.shape)

    zeros = call.temporary(x.shape, x.dtype, lambda _: const(0, x.dtype))
    scatter(
        call, "add", gradient.shape, destination, lambda at: load(gradient, at), len(x.shape), zeros
    )


def _append_to_pages(call: Definition) -> None:
    """The pages, with each sequence's key and value in its slot. No two have the same slot."""
    pages, slots, new = call.args

    def destination(at: Indices) -> Indices:
        slot = lookup(load(slots, at[:1]), pages.shape[0] * pages.shape[3], FALSE)
        return slot // pages.shape[3], at[1], at[2], slot % pages.shape[3]

    scatter(call, "update", new.shape[:3], destination, lambda at: load(new, at), indexed=4)
    if update := call.stages[-1].update:
        call.returned_as(replace(update, may_collide=False))


SCATTERS = {
    "kv_cache.append": _append_to_pages,
    "scatter_elements": _scatter_elements,
    "scatter_nd": _scatter_nd,
    "index_put": _index_put,
    "grad.take_backward": _take_backward,
}
