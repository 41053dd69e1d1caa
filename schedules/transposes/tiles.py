"""Transposes through shared memory, for extents that are not whole vectors.

Each warp still moves one run of memory at a time, however narrow its threads' accesses are.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from relax_fuse.emit.emitter import Emitter
from relax_fuse.emit.launch import Launch
from relax_fuse.emit.spelling import Parameters
from relax_fuse.emit.stores import operands, store_all
from relax_fuse.emit.tiling import position
from relax_fuse.ir.axes import size, spread, stride
from relax_fuse.ir.conditions import all_of
from relax_fuse.ir.index import ONE, ZERO, Index, Var, as_index, ceil_div
from relax_fuse.ir.node import Rewriter, substitute
from relax_fuse.ir.value import Load, Tensor, Value, load

from .crossing import Crossing

THREADS = 256
#: A tile's sides, along the loads and along the stores.
READ_SIDE, WRITTEN_SIDE = 64, 64
#: From this width on both sides, threads do better to turn squares on their own.
FEWEST_LANES = 4
_MOST_BYTES = 40 << 10
_BANK_BYTES = 4


def through_tile(crossing: Crossing) -> Launch | None:
    kernel, written, read = crossing.kernel, crossing.written, crossing.read
    lanes = {axis: crossing.lanes(axis.extent) for axis in (read, written)}
    if min(lanes.values()) >= min(FEWEST_LANES, crossing.lanes(ZERO)) or kernel.overwritten:
        return None
    early = [store for store in kernel.stores if stride(store.offset, read) is ONE]
    late = [store for store in kernel.stores if store not in early]
    parts = operands([store.value for store in late], lambda _: False)
    turned = [
        x
        for x in parts
        if isinstance(x, Load) and written in x.free and stride(x.offset, read) is ONE
    ]
    sides = {
        axis: _side(axis.extent, most, lanes[axis])
        for axis, most in ((read, READ_SIDE), (written, WRITTEN_SIDE))
    }
    area = sides[read] * sides[written]
    taken = sum(_pitch(sides[read], x.tensor) * x.tensor.itemsize for x in turned) * sides[written]
    if not (turned or early) or taken > _MOST_BYTES or area < THREADS:
        return None

    emitter = Emitter(Parameters(kernel.outputs))
    tiles = {axis: Var("tile", ceil_div(axis.extent, side)) for axis, side in sides.items()}
    grid = [*crossing.others, *tiles.values()]
    block, thread = emitter.place(size(grid), THREADS)
    corner = spread(block, grid)

    def walk(along: Var, across: Var, name: str) -> tuple[dict[Var, Index], Rewriter, Value, Value]:
        """A thread's places in the tile and in the kernel, and whether it is within each."""
        width, vectors = lanes[along], sides[along] // lanes[along]
        turn = emitter.unroll(f"{name}_turn", math.ceil(area / width / THREADS))
        lane = emitter.unroll(f"{name}_lane", width, lanes=True)
        at = position(turn * THREADS + thread, ZERO, 1, as_index(area // width))
        row, vector = at.index // vectors, at.index % vectors
        x = position(corner[tiles[along]] * vectors + vector, lane, width, along.extent)
        y = position(corner[tiles[across]] * sides[across] + row, ZERO, 1, across.extent)
        place = Rewriter({**corner, along: x.index, across: y.index})
        inside = {along: vector * width + lane, across: row}
        return inside, place, at.live, all_of([at.live, x.live, y.live])

    def cell(use: Load, inside: Mapping[Var, Index]) -> Index:
        return inside[written] * _pitch(sides[read], use.tensor) + inside[read]

    inside, place, is_in_tile, live = walk(read, written, "read")
    emitter.compute(*map(place, turned))
    held = {}
    for use in turned:
        held[use] = emitter.shared(sides[written] * _pitch(sides[read], use.tensor), use.dtype)
        emitter.store(held[use], cell(use, inside), place(use), is_in_tile)
    store_all(emitter, early, place, live)
    emitter.line("__syncthreads();")

    inside, place, _, live = walk(written, read, "write")
    swapped = {x: load(held[x], [cell(x, inside)]) if x in held else x for x in parts}
    store_all(emitter, [replace(x, value=substitute(x.value, swapped)) for x in late], place, live)
    schedule = f"transposing tiles of {sides[written]} x {sides[read]} in shared memory"
    return Launch(schedule, emitter.parameters, emitter.lines, size(grid), THREADS)


def _side(extent: Index, most: int, lanes: int) -> int:
    """A short axis is cut into equal parts, since a last tile may otherwise be nearly empty."""
    if extent.constant is None or extent.constant > 4 * most:
        return most
    return math.ceil(extent.constant / max(round(extent.constant / most), 1) / lanes) * lanes


def _pitch(side: int, tensor: Tensor) -> int:
    """An odd number of words, so that a column lies in different banks."""
    per_word = max(_BANK_BYTES // tensor.itemsize, 1)
    return (math.ceil(side / per_word) | 1) * per_word
