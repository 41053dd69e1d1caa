"""An operand of a product, how it reaches shared memory, and the hook of operands.cuh for it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

from relax_fuse.emit.emitter import Emitter
from relax_fuse.emit.launch import TensorMap
from relax_fuse.emit.spelling import Access, c_type
from relax_fuse.emit.tiling import Lanes, position
from relax_fuse.emit.vectors import footprint, window
from relax_fuse.ir import dtypes
from relax_fuse.ir.axes import is_contiguous, stride
from relax_fuse.ir.index import ONE, ZERO, Index, Var, as_index, ceil_div
from relax_fuse.ir.node import find, substitute
from relax_fuse.ir.value import TRUE, Load, Value, as_masked_load, const, op
from relax_fuse.target.hardware import VECTOR_BYTES

#: The extent of a map's two outer axes; see `Origin` in operands.cuh.
_ORIGIN_RADIX = as_index(2**30)
#: A line of an operand tile; operands.cuh says how tiles are made of them.
LINE_BYTES = 128
#: TMA fills so many rows with zeros in the time that a step takes anyway.
_FREE_ROWS = 16
#: How many lines TMA may load at a time, where they are not all evenly spaced. Eight are swizzled.
_RUN_LENGTHS = (64, 32, 16, 8)


class Route(Enum):
    """How an operand reaches shared memory. The values are the names in operands.cuh."""

    MAPPED = "kMapped"
    COPIED = "kCopied"
    COMPUTED = "kComputed"


@dataclass(frozen=True)
class Strided:
    """A plain matrix: lines `pitch` elements apart, from a `base` that may vary by batch."""

    load: Load
    pitch: Index
    base: Index


@dataclass(frozen=True)
class Operand:
    value: Value
    rows: Var
    k: Var
    is_k_major: bool

    @classmethod
    def of(cls, value: Value, rows: Var, k: Var) -> Operand:
        # The ids of a gather may outweigh a small table, but they do not run along k.
        streamed = [load for load in find(Load, [value]) if k in load.offset.free]
        main = max(streamed, key=footprint, default=None)
        is_row_major = (
            main and is_contiguous(main.offset, rows) and not is_contiguous(main.offset, k)
        )
        return cls(value, rows, k, is_k_major=not is_row_major)

    @property
    def along(self) -> Var:
        return self.k if self.is_k_major else self.rows

    @property
    def across(self) -> Var:
        return self.rows if self.is_k_major else self.k

    @property
    def lanes(self) -> int:
        return VECTOR_BYTES // dtypes.itemsize(self.value.dtype)

    @property
    def depth(self) -> int:
        """The elements of k in one step."""
        return LINE_BYTES // dtypes.itemsize(self.value.dtype)

    @property
    def strided(self) -> Strided | None:
        """The operand as TMA can load it, if it can."""
        load = self.value
        if not isinstance(load, Load) or load.mask is not TRUE:
            return None
        pitch = stride(load.offset, self.across)
        if stride(load.offset, self.along) is not ONE or pitch is None or pitch is ZERO:
            return None
        base = load.offset - self.along - pitch * self.across
        is_aligned = pitch.factor % self.lanes == 0 and base.factor % self.lanes == 0
        return Strided(load, pitch, base) if is_aligned and pitch.lo >= 0 else None

    @property
    def in_runs(self) -> tuple[Operand, Var] | None:
        """One run of lines that TMA can load, as a page of a cache is, and which run that is."""
        extent = self.across.extent
        for length in (x for x in _RUN_LENGTHS if extent.factor % x == 0):
            run, line = Var("run", extent // length), Var("line", length)
            value = substitute(self.value, {self.across: run * length + line})
            rows, k = (line, self.k) if self.is_k_major else (self.rows, line)
            if (one := Operand(value, rows, k, self.is_k_major)).strided:
                return one, run
        return None


def route_of(operand: Operand, *, has_tma: bool) -> Route:
    if has_tma and operand.strided:
        return Route.MAPPED
    load, lane = as_masked_load(operand.value), Var("lane", operand.lanes)
    if not isinstance(load, Load) or operand.along.extent.factor % operand.lanes:
        return Route.COMPUTED
    vector = Var("vector", operand.along.extent // operand.lanes)
    load = substitute(load, {operand.along: vector * operand.lanes + lane})
    run = window(load.tensor, load.offset, [lane]) if isinstance(load, Load) else None
    is_chunk = run and run.width == run.count == operand.lanes and run.position is lane
    return Route.COPIED if is_chunk and lane not in load.mask.free else Route.COMPUTED


@dataclass(frozen=True)
class Tiled:
    """An operand in `tiles` tiles of `rows` rows, each of `steps` steps along k."""

    operand: Operand
    route: Route
    rows: int
    tiles: Index
    steps: Index
    #: The blocks of a cluster that each load a share of it.
    sharers: int = 1
    #: Whether the rows of a tile that lie past the operand's may hold anything, and not zeros.
    may_end_short: bool = False

    @property
    def layout(self) -> str:
        return f"{str(self.operand.is_k_major).lower()}, {self.rows}"


class OperandHooks:
    """`batch()` gives the kernel's batch axes in terms of a hook's argument of that name."""

    def __init__(
        self, emitter: Emitter, batch: Callable[[], dict[Var, Index]], loaders: int
    ) -> None:
        self.tensor_maps: list[TensorMap] = []
        self._emitter, self._batch, self._loaders = emitter, batch, loaders

    def emit(self, name: str, tiled: Tiled) -> None:
        if tiled.route is not Route.MAPPED:
            self._loaded(name, tiled)
        elif tiled.operand.strided:
            self._mapped(name, tiled)
        else:
            self._mapped_in_runs(name, tiled)

    def _mapped(self, name: str, tiled: Tiled) -> None:
        operand, emitter, rows = tiled.operand, self._emitter, tiled.operand.rows.extent
        lines = (tiled.rows if operand.is_k_major else operand.depth) // tiled.sharers
        start = self._add_map(name, operand, as_index(lines))
        opening = f"gemm::mapped<{tiled.layout}>({name}_map"
        is_short = (tiled.tiles * tiled.rows - rows).hi > _FREE_ROWS
        if tiled.may_end_short and is_short and operand.is_k_major and tiled.sharers == 1:
            last = ceil_div(rows, tiled.rows) - 1, ((rows - 1) % tiled.rows // 8 + 1) * 8
            self._add_map(f"{name}_last", operand, last[1])
            emitter.compute(*last)
            fields = ", ".join(f"int({emitter.text(x)})" for x in last)
            opening = f"gemm::mapped_up_to<{tiled.rows}>({name}_map, {{{name}_last_map, {fields}}}"
        with emitter.block(f"const auto {name} = {opening}, [=](int batch) {{", "});"):
            self._return_origin(start)

    def _mapped_in_runs(self, name: str, tiled: Tiled) -> None:
        assert tiled.operand.in_runs is not None
        (operand, run), emitter = tiled.operand.in_runs, self._emitter
        start, lines = self._add_map(name, operand, operand.across.extent), operand.across.extent.hi
        emitter.compute(run.extent)
        function = f"gemm::mapped_in_runs<{tiled.layout}, {operand.depth}, {lines}>"
        arguments = f"{name}_map, int({emitter.text(run.extent)}), [=](int batch, int run) {{"
        with emitter.block(f"const auto {name} = {function}({arguments}", "});"):
            emitter.name(run)
            self._return_origin(start)

    def _add_map(self, name: str, operand: Operand, lines: Index) -> Index:
        """Returns where the matrix starts, in vectors."""
        strided = operand.strided
        assert strided is not None
        tensor, start = strided.load.tensor, strided.base // operand.lanes
        self._emitter.parameters.reads.append(Access(tensor, strided.load.offset, TRUE))
        reach = ONE if start is ZERO else _ORIGIN_RADIX
        self.tensor_maps.append(
            TensorMap(
                f"{name}_map",
                tensor,
                extents=(operand.along.extent, operand.across.extent, reach, reach),
                strides=(strided.pitch, as_index(operand.lanes), _ORIGIN_RADIX * operand.lanes),
                box=(as_index(operand.depth), lines, ONE, ONE),
            )
        )
        return start

    def _return_origin(self, start: Index) -> None:
        self._emitter.compute(origin := substitute(start, self._batch()))
        self._emitter.line(f"return gemm::Origin({self._emitter.text(origin)});")

    def _loaded(self, name: str, tiled: Tiled) -> None:
        operand, route, rows = tiled.operand, tiled.route, tiled.rows
        emitter, loaders, depth = self._emitter, self._loaders, operand.depth
        opening = f"gemm::operand<gemm::{route.value}, {tiled.layout}>"
        with emitter.block(
            f"const auto {name} = {opening}([=](int batch, int tile, int thread) {{", "});"
        ):
            tile = emitter.argument("tile", tiled.tiles)
            thread, step = emitter.argument("thread", loaders), Var("step", tiled.steps)
            u = emitter.unroll("u", rows * 8 // loaders)
            lanes = Lanes.unroll(emitter, operand.lanes, operand.along.extent)
            line, chunk = u * (loaders // 8) + thread // 8, thread % 8
            if operand.is_k_major:
                row = position(tile * rows + line, ZERO, 1, operand.rows.extent)
                k = lanes.of(step * 8 + chunk, operand.k.extent)
            else:
                vector = tile * (rows // operand.lanes) + line // depth * 8 + chunk
                row = lanes.of(vector, operand.rows.extent)
                k = position(step * depth + line % depth, ZERO, 1, operand.k.extent)
            value = substitute(
                operand.value, {**self._batch(), operand.rows: row.index, operand.k: k.index}
            )
            if route is Route.COPIED:
                self._copy(
                    as_masked_load(value), op("logical_and", row.live, k.live), u, lanes, step
                )
            else:
                self._compute(op("select", k.live, value, const(0, value.dtype)), u, lanes, step)

    def _copy(self, load: Value, live: Value, u: Index, lanes: Lanes, step: Var) -> None:
        assert isinstance(load, Load)
        emitter = self._emitter
        is_inside = op("logical_and", live, load.mask)
        start = load.offset - lanes.lane
        emitter.parameters.reads.append(Access(load.tensor, load.offset, is_inside))
        emitter.hoist([start, is_inside], [step])
        with emitter.block("return [=](int step) {", "};"):
            emitter.name(step)
            emitter.compute(start, is_inside)
            with emitter.block("return [=](auto sink) {", "};"):
                address = emitter.address(load.tensor, start)
                arguments = f"{emitter.text(u)}, {address}, {emitter.text(is_inside)}"
                emitter.line(f"{emitter.each(u)}sink.copy({arguments});")

    def _compute(self, value: Value, u: Index, lanes: Lanes, step: Var) -> None:
        emitter = self._emitter
        emitter.hoist([value], [step])
        with emitter.block("return [=](int step) {", "};"):
            emitter.name(step)
            emitter.fetch([value])
            with emitter.block("return [=](auto sink) {", "};"):
                emitter.compute(value)
                with emitter.block(f"{emitter.each(u)}{{"):
                    emitter.line(f"{c_type(value.dtype)} chunk[{lanes.count}];")
                    element = f"chunk[{emitter.text(lanes.index)}] = {emitter.text(value)};"
                    emitter.line(f"{emitter.each(lanes.index)}{element}")
                    emitter.line(f"sink.put({emitter.text(u)}, chunk);")
