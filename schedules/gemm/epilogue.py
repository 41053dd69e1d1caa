"""The epilogue hook of hooks.cuh: pointwise code on the sums of a tile."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from relax_fuse.emit.emitter import Emitter, Given
from relax_fuse.emit.overwriting import leave_to_owners
from relax_fuse.emit.padding import check_only_where
from relax_fuse.emit.tiling import Lanes, position
from relax_fuse.emit.vectors import window
from relax_fuse.ir import dtypes
from relax_fuse.ir.axes import is_contiguous
from relax_fuse.ir.index import ONE, ZERO, Index, Var
from relax_fuse.ir.node import Rewriter, postorder, substitute
from relax_fuse.ir.value import TRUE, Op, Value, cast, less, op
from relax_fuse.kinds.kernel import Store
from relax_fuse.target.hardware import VECTOR_BYTES

_ROWS, _ROW_STEP, LANES = 4, 4, 8
_ELEMENT_ROWS, _WARP = 16, 32
#: Elements this far apart, as in a phase of a transposed convolution, still share sectors.
_WIDEST_SPACING = 4


def staged_dtype(stores: Sequence[Store], sums: Sequence[Value]) -> str:
    """The type in which the epilogue gets `sums`: a half, if the first thing it does is round."""
    nodes = postorder(node for store in stores for node in (store.offset, store.value))
    users = [node for node in nodes if set(node.children) & set(sums)]
    roundings = {u.dtype if isinstance(u, Op) and u.name == "cast" else None for u in users}
    is_stored = any(store.value in sums for store in stores)
    for half in dtypes.HALVES:
        if roundings == {half} and not is_stored and sums[0].dtype == "float32":
            return half
    return sums[0].dtype


def run_of_columns(stores: Sequence[Store], n: Var) -> int:
    """How many neighbouring columns a thread should have, so that a warp stores whole sectors."""
    if all(_is_ragged(store, n) for store in stores):
        return 1
    are_words = all(x.tensor.itemsize == 4 and is_contiguous(x.offset, n) for x in stores)
    return 4 if are_words or all(_is_in_fours(store, n) for store in stores) else LANES


def _is_in_fours(store: Store, n: Var) -> bool:
    """Whether it has vectors of four but not of eight, as with images of 14 x 14."""
    is_along = is_contiguous(store.offset, n) and n.extent.factor % LANES == 0
    return is_along and _vector_width(store, n, LANES) < 4 == _vector_width(store, n, 4)


def _is_ragged(store: Store, n: Var) -> bool:
    """Whether it runs along memory, but from rows that allow no vector of over two elements."""
    if not is_contiguous(store.offset, n) or n.extent.factor % 4:
        return is_contiguous(store.offset, n, _WIDEST_SPACING)
    return _vector_width(store, n, 4) < min(4, VECTOR_BYTES // store.tensor.itemsize)


def _vector_width(store: Store, n: Var, columns: int) -> int:
    """For a thread with so many neighbouring columns."""
    lane = Var("lane", columns)
    offset = substitute(store.offset, {n: Var("vector", n.extent // columns) * columns + lane})
    run = window(store.tensor, offset, [lane])
    return run.width if run else 1


def emit_epilogue(
    emitter: Emitter,
    stores: Sequence[Store],
    sums: Mapping[Value, str],
    padded: Mapping[Var, Index],
    batch: Mapping[Var, Index],
    *,
    is_stored: Value = TRUE,
    of_rows: Mapping[Value, str] | None = None,
    run: int = LANES,
) -> None:
    """The body of `epilogue(batch, m, n)`.

    `sums` has the type in which each arrives, and `padded` the extents of m and n in whole tiles.
    `of_rows` names arrays that hold a value for each of the thread's rows. fragments.cuh explains
    `run`.
    """
    (m, rows), (n, columns) = padded.items()
    count, step = (_ELEMENT_ROWS, 1) if run == 1 else (_ROWS, _ROW_STEP)
    first_row = emitter.argument("m", rows - step * (count - 1))
    vector = emitter.argument("n", columns - _WARP if run == 1 else columns // LANES)
    u = emitter.unroll("u", count)
    row = position(first_row + u * step, ZERO, 1, m.extent)
    if run == 1:
        own = emitter.unroll("i", 2)
        column = position(vector + own * _WARP, ZERO, 1, n.extent)
    else:
        turn, lanes = emitter.unroll("turn", LANES // run), Lanes.unroll(emitter, run, n.extent)
        own = turn * run + lanes.index
        column = lanes.of((vector // 8 * (LANES // run) + turn) * 8 + vector % 8, n.extent)
    arriving = [Given(dtype, u.free | own.free) for dtype in sums.values()]
    place = Rewriter({m: row.index, n: column.index, **batch})
    for value, given in zip(sums, arriving, strict=True):
        place.done[value] = cast(given, value.dtype)
    for value, name in (of_rows or {}).items():
        place.done[value] = given = Given(value.dtype, u.free)
        emitter.provide(given, name, (), u)
    of_row = op("logical_and", row.live, place(is_stored))
    whole = op("logical_and", of_row, column.live)
    leave_to_owners(place, stores, lambda _: whole)
    roots = [node for store in stores for node in (store.offset, store.value)]
    check_only_where(place, roots, {*sums, *(of_rows or ())}, whole)
    once = op("logical_and", of_row, less(vector, ONE))
    placed = [
        (s, place(s.offset), place(s.value), once if of_rows and n not in s.free else whole)
        for s in stores
    ]
    needed = [placed[0][3], *(node for store in placed for node in store[1:])]
    emitter.fetch(needed, without=arriving)
    with emitter.block("return [=](const auto& sums) {", "};"):
        for number, given in enumerate(arriving):
            emitter.provide(given, f"sums[{number}]", u.free, own)
        emitter.compute(*needed)
        for store, offset, value, live in placed:
            emitter.store(store.tensor, offset, value, live, adds=store.onto is not None)
