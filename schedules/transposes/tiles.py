"""Transposes through shared memory, for extents that are not whole vectors.

Narrow loads cost little while each warp reads one run of memory. Stores that split sectors cost
more, so each row of a tile starts where that row of the result reaches a vector's boundary.
"""

from __future__ import annotations

import math
from dataclasses import replace

from relax_fuse.emit.emitter import Emitter
from relax_fuse.emit.launch import Launch
from relax_fuse.emit.spelling import Parameters
from relax_fuse.emit.stores import operands, store_all
from relax_fuse.emit.tiling import position
from relax_fuse.ir.axes import power_of_two_at_most, size, spread, stride
from relax_fuse.ir.conditions import all_of
from relax_fuse.ir.index import ONE, ZERO, Index, Var, as_index, ceil_div
from relax_fuse.ir.node import Rewriter, substitute
from relax_fuse.ir.value import Load, Tensor, Value, less, load

from .crossing import Crossing

THREADS = 128
#: A tile's elements, and its side along the stores.
_AREA, _WRITTEN_SIDE = 4096, 128
#: A shorter row does not repay treating its ends apart.
_SHORTEST_SKEWED = 128
#: In a wider tile a thread would meet many columns, and work out the shift of each.
_WIDEST_SKEWED = 32
_MOST_BYTES = 40 << 10
_BANK_BYTES = 4


def through_tile(crossing: Crossing) -> Launch | None:
    """None where threads do better to turn squares of their own, or a tile would not fit."""
    lanes = (crossing.lanes(axis.extent) for axis in (crossing.read, crossing.written))
    if min(lanes) == crossing.lanes(ZERO) or crossing.kernel.overwritten:
        return None
    tile = _Tile(crossing)
    return tile.launch() if tile.is_worthwhile else None


class _Tile:
    """Its rows run along the loads. Stores that do so too are made as it is filled.

    It is kept column by column, each shifted so that the result's vectors are whole words there.
    """

    def __init__(self, crossing: Crossing) -> None:
        kernel, written, read = crossing.kernel, crossing.written, crossing.read
        self._crossing, self._read, self._written = crossing, read, written
        self._early = [x for x in kernel.stores if stride(x.offset, read) is ONE]
        self._late = [x for x in kernel.stores if x not in self._early]
        self._operands = operands([store.value for store in self._late], lambda _: False)
        loads = (x for x in self._operands if isinstance(x, Load) and written in x.free)
        self._turned = [use for use in loads if stride(use.offset, read) is ONE]

        self._start = kernel.stores[0].offset - written
        self._lanes, self._middle, self._skew = crossing.lanes(written.extent), written.extent, 0
        if (written.extent.constant or 0) >= _SHORTEST_SKEWED and not self._early:
            self._lanes = lanes = crossing.lanes(ZERO)
            self._skew = lanes - math.gcd(self._start.factor, lanes)
            # So much of each row of the result is whole vectors, wherever it starts.
            self._middle = (written.extent - self._skew) // lanes * lanes
        self._height = _side(self._middle, _WRITTEN_SIDE, self._lanes)
        widest = power_of_two_at_most(1.5 * _AREA / self._height)
        widest = min(widest, _WIDEST_SKEWED) if self._skew else widest
        self._width = _side(read.extent, widest, crossing.lanes(read.extent))
        #: Room above a column, for the rows that its shift leaves to the tile before.
        self._margin = self._lanes if self._skew else 0
        self._rows = self._height + self._margin

    @property
    def is_worthwhile(self) -> bool:
        taken = sum(self._width * self._pitch(x.tensor) * x.tensor.itemsize for x in self._turned)
        is_used = bool(self._turned or self._early) and self._width * self._height >= THREADS
        return is_used and taken <= _MOST_BYTES

    def launch(self) -> Launch:
        self._emitter = emitter = Emitter(Parameters(self._crossing.kernel.outputs))
        across = Var("tile", ceil_div(self._read.extent, self._width))
        down = Var("tile", ceil_div(self._middle, self._height))
        grid = [*self._crossing.others, across, down]
        block, self._thread = emitter.place(size(grid), THREADS)
        self._outer = spread(block, grid)
        self._across, self._down = self._outer[across], self._outer[down]
        held = self._fill()
        emitter.line("__syncthreads();")
        self._drain(held)
        if ends := (self._written.extent - self._middle).constant:
            self._store_ends(ends)
        schedule = f"transposing tiles of {self._height} x {self._width} in shared memory"
        return Launch(schedule, emitter.parameters, emitter.lines, size(grid), THREADS)

    def _pitch(self, tensor: Tensor) -> int:
        """An odd number of words, so that a row lies in different banks."""
        per_word = max(_BANK_BYTES // tensor.itemsize, 1)
        return (math.ceil((self._margin + self._rows) / per_word) | 1) * per_word

    def _walk(self, name: str, lines: int, each: int) -> tuple[Index, Index, Value]:
        """Deals out `lines` of `each` items. Gives the line, the item, and whether there is one."""
        if THREADS % each == 0 or 2 * each < THREADS:
            # A few threads may idle, so that each keeps its item and all that follows from it.
            at_once = THREADS // each
            turn = self._emitter.unroll(name, math.ceil(lines / at_once))
            first = position(self._thread // each, ZERO, 1, as_index(at_once))
            at = position(turn * at_once + first.index, ZERO, 1, as_index(lines))
            return at.index, self._thread % each, all_of([first.live, at.live])
        turn = self._emitter.unroll(name, math.ceil(lines * each / THREADS))
        at = position(turn * THREADS + self._thread, ZERO, 1, as_index(lines * each))
        return at.index // each, at.index % each, at.live

    def _column(self, column: Index) -> tuple[dict[Var, Index], Value]:
        """Every axis but the written one, and whether the kernel has this column of the tile."""
        at = position(self._across * self._width + column, ZERO, 1, self._read.extent)
        return {**self._outer, self._read: at.index}, at.live

    def _fill(self) -> dict[Value, Tensor]:
        emitter, lanes = self._emitter, self._crossing.lanes(self._read.extent)
        vectors = self._width // lanes
        row, vector, is_inside = self._walk("fill", self._rows, vectors)
        lane = emitter.unroll("read_lane", lanes, lanes=True)
        x = position(self._across * vectors + vector, lane, lanes, self._read.extent)
        y = position(self._down * self._height + row, ZERO, 1, self._written.extent)
        place = Rewriter({**self._outer, self._read: x.index, self._written: y.index})
        emitter.compute(*map(place, self._turned))
        shifted = row + self._margin - self._head(place(self._start))
        held: dict[Value, Tensor] = {}
        for use in self._turned:
            pitch = self._pitch(use.tensor)
            held[use] = emitter.shared(self._width * pitch, use.dtype)
            cell = (vector * lanes + lane) * pitch + shifted
            emitter.store(held[use], cell, place(use), is_inside)
        store_all(emitter, self._early, place, all_of([is_inside, x.live, y.live]))
        return held

    def _drain(self, held: dict[Value, Tensor]) -> None:
        emitter, lanes, vectors = self._emitter, self._lanes, self._height // self._lanes
        column, vector, is_inside = self._walk("drain", self._width, vectors)
        lane = emitter.unroll("write_lane", lanes, lanes=True)
        places, has_column = self._column(column)
        at = position(self._down * vectors + vector, lane, lanes, self._middle)
        row, places[self._written] = vector * lanes + lane + self._margin, at.index
        if self._skew:
            # The head, in a form that cancels in an address.
            start = substitute(self._start, places)
            places[self._written] += ceil_div(start, lanes) * lanes - start
        cells = {x: load(tile, [column * self._pitch(tile) + row]) for x, tile in held.items()}
        turn = Rewriter({x: cells.get(x, x) for x in self._operands})
        stores = [replace(store, value=turn(store.value)) for store in self._late]
        store_all(emitter, stores, Rewriter(places), all_of([is_inside, has_column, at.live]))

    def _head(self, start: Index) -> Index:
        """The elements before the first whole vector of a row."""
        return (start % self._lanes * -1 + self._lanes) % self._lanes if self._skew else ZERO

    def _store_ends(self, ends: int) -> None:
        """What lies either side of each row's vectors goes straight from the loads."""
        emitter, is_first = self._emitter, less(self._down, ONE)
        column, end, is_inside = self._walk("end", self._width, ends)
        places, has_column = self._column(column)
        head = self._head(substitute(self._start, places))
        places[self._written] = (head + self._middle + end) % self._written.extent
        emitter.compute(is_first)
        with emitter.block(f"if ({emitter.text(is_first)}) {{"):
            live = all_of([is_first, is_inside, has_column])
            store_all(emitter, self._late, Rewriter(places), live)


def _side(extent: Index, most: int, lanes: int) -> int:
    """A short axis is cut into equal parts, since a last tile may otherwise be nearly empty."""
    if not extent.constant or extent.constant > 4 * most:
        return most
    return math.ceil(extent.constant / max(round(extent.constant / most), 1) / lanes) * lanes
