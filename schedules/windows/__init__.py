"""Kernels whose results reduce overlapping windows: depthwise convolutions and pools.

Each thread takes a patch of results. It computes the inputs under the patch once, with their
masks and producers, and the terms of each result pick theirs out of those registers.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

from relax_fuse.emit.emitter import Emitter, Given
from relax_fuse.emit.launch import Launch
from relax_fuse.emit.spelling import Parameters, c_type
from relax_fuse.emit.stores import operands, store_all
from relax_fuse.emit.tiling import Lanes, position
from relax_fuse.ir import dtypes
from relax_fuse.ir.axes import estimate, linear, power_of_two_at_least, size, spread, stride
from relax_fuse.ir.conditions import all_of
from relax_fuse.ir.index import ONE, ZERO, Index, Var, as_index, ceil_div, clamped, product, ravel
from relax_fuse.ir.node import Rewriter, find, substitute
from relax_fuse.ir.value import Load, Value, load, masked
from relax_fuse.kinds.kernel import Kernel
from relax_fuse.target.hardware import VECTOR_BYTES
from relax_fuse.target.options import Options

from .patches import CHANNEL_BYTES, Patch, Patches
from .slides import Slide, Window, find_windows

THREADS = 128
_MOST_STAGED_BYTES = 32 << 10


def schedule_windows(kernel: Kernel, options: Options) -> Launch | None:
    """None if `kernel` has no windows, or none that fit in a thread."""
    # A collective hooks into a GEMM's main loop.
    if options.is_linked or (found := find_windows(kernel)) is None:
        return None
    kernel, windows = found
    patches = Patches(kernel, windows[0], options.hardware)
    ranked = patches.ranked()
    return _PatchWriter(kernel, windows, ranked[0], patches).launch() if ranked else None


class _PatchWriter:
    def __init__(
        self, kernel: Kernel, windows: Sequence[Window], patch: Patch, among: Patches
    ) -> None:
        read, written = among.read, among.written
        self._kernel, self._windows, self._patch, self._read = kernel, windows, patch, read
        self._emitter = emitter = Emitter(Parameters(kernel.outputs))
        self._names = 0
        axes = sorted(kernel.axes, key=lambda axis: (axis is read, axis is written))
        tiles = [Var("patch", ceil_div(axis.extent, patch.sides[axis])) for axis in axes]
        self._across = self._threads_across(tiles[-1].extent)
        self._staged = self._scattered_weights()
        deal = self._deal_by_channels if self._staged or written is not read else self._deal
        places, is_live = deal(tiles)
        self._patch_at = {axis: places[tile] for axis, tile in zip(axes, tiles, strict=True)}
        # Values pair up along the variable unrolled last, which should be the contiguous one.
        axes.sort(key=lambda axis: axis is written)
        self._lanes = {
            x: Lanes.unroll(emitter, patch.sides[x], x.extent, self._name()) for x in axes
        }
        results = {x: lanes.of(self._patch_at[x], x.extent) for x, lanes in self._lanes.items()}
        self._results = {axis: at.index for axis, at in results.items()}
        self._live = all_of([is_live, *(at.live for at in results.values())])

    def launch(self) -> Launch:
        emitter, patch = self._emitter, self._patch
        tables = {weight: self._stage(weight, x) for weight, x in self._staged.items()}
        if tables:
            emitter.line("__syncthreads();")
        totals = {window.reduction: self._reduce(window, tables) for window in self._windows}
        store_all(emitter, self._kernel.stores, Rewriter(self._results | totals), self._live)
        sides = " x ".join(str(side) for side in patch.sides.values() if side > 1) or "1"
        schedule = f"windows, {sides} results a thread" + ", weights in shared memory" * bool(
            tables
        )
        return Launch(schedule, emitter.parameters, emitter.lines, self._blocks, THREADS)

    def _name(self) -> str:
        self._names += 1
        return f"w{self._names}"

    # Which patch a thread takes.

    def _deal(self, tiles: Sequence[Var]) -> tuple[dict[Var, Index], Value]:
        self._blocks = ceil_div(size(tiles), THREADS)
        block, self._thread = self._emitter.place(self._blocks, THREADS)
        at = position(block * THREADS + self._thread, ZERO, 1, size(tiles))
        return spread(at.index, tiles), at.live

    def _deal_by_channels(self, tiles: Sequence[Var]) -> tuple[dict[Var, Index], Value]:
        """A block takes few channels of many pixels, so that it has few weights to fetch, and a
        warp stores whole sectors even where it reads along the one and writes along the other."""
        (*pixels, channels), across, down = tiles, self._across, THREADS // self._across
        groups = ceil_div(channels.extent, across)
        self._blocks = ceil_div(size(pixels), down) * groups
        block, self._thread = self._emitter.place(self._blocks, THREADS)
        self._group = block % groups
        pixel = position(block // groups * down + self._thread // across, ZERO, 1, size(pixels))
        channel = position(self._group * across + self._thread % across, ZERO, 1, channels.extent)
        places = spread(pixel.index, pixels) | {channels: channel.index}
        return places, all_of([pixel.live, channel.live])

    def _threads_across(self, vectors: Index) -> int:
        each = self._patch.sides[self._read] * self._windows[0].source.tensor.itemsize
        most = min(power_of_two_at_least(min(CHANNEL_BYTES / each, estimate(vectors))), 32)
        return min(most, max(most // 2, 1), key=lambda n: math.ceil(estimate(vectors) / n) * n)

    # Weights.

    def _scattered_weights(self) -> dict[Value, Window]:
        """Those that neighbouring threads would load from far apart, if they can all be staged."""
        read, found, taken = self._read, {}, 0.0
        for window in (x for x in self._windows if not x.slide_of(read)):
            own = {read, *window.taps}
            for part in operands([window.term], partial(_is_over, own)):
                uses = [use for use in find(Load, [part]) if read in use.free]
                is_scattered = any(stride(use.offset, read) is not ONE for use in uses)
                if {read} < part.free <= own and is_scattered:
                    found[part] = window
                    taken += size(window.taps).hi * dtypes.itemsize(part.dtype)
        return found if taken * self._across * self._patch.sides[read] <= _MOST_STAGED_BYTES else {}

    def _stage(self, weight: Value, window: Window) -> Value:
        """Puts the block's weights in shared memory. Returns a thread's first, for each tap."""
        emitter, side = self._emitter, self._patch.sides[self._read]
        channels, taps = self._across * side, int(size(window.taps).hi)
        # Threads fill it in the order of the weights, and the odd vector spreads them over banks.
        pitch = channels + VECTOR_BYTES // dtypes.itemsize(weight.dtype)
        table = emitter.shared(taps * pitch, weight.dtype)
        turn = emitter.unroll(self._name(), math.ceil(channels * taps / THREADS))
        at = position(turn * THREADS + self._thread, ZERO, 1, as_index(channels * taps))
        channel, tap = at.index // taps, at.index % taps
        source = clamped(self._group * channels + channel, self._read.extent)
        value = substitute(weight, {self._read: source, **spread(tap, window.taps)})
        emitter.store(table, tap * pitch + channel, value, at.live)
        own = self._thread % self._across * side + self._lanes[self._read].index
        return load(table, [linear(window.taps) * pitch + own])

    # Windows.

    def _reduce(self, window: Window, tables: Mapping[Value, Value]) -> Value:
        emitter, unrolled = self._emitter, self._patch.unrolled(window)
        shared = self._patch.shared(window)
        followers = [slide.followers(window.term) for slide in shared]

        def is_input(value: Value) -> bool:
            moves = any(slide.axis in value.free for slide in shared)
            return moves and all(value in nodes for nodes in followers)

        dims = [x for axis in window.reduction.free for x in self._lanes[axis].index.free]
        total = emitter.accumulator(window.reduction, dims)
        taps = {x: emitter.unroll(self._name(), int(x.extent.hi), lanes=True) for x in unrolled}
        with ExitStack() as loops:
            for tap in window.taps[: len(window.taps) - len(unrolled)]:
                name, count = self._name(), int(tap.extent.hi)
                emitter.line("#pragma unroll 1")
                loops.enter_context(
                    emitter.block(f"for (i32 {name} = 0; {name} < {count}; ++{name}) {{")
                )
                taps[tap] = emitter.argument(name, count)
            place = Rewriter(self._results | taps)
            parts = {
                x: self._inputs(x, window, taps) if is_input(x) else place(tables.get(x, x))
                for x in operands([window.term], lambda x: x in tables or is_input(x))
            }
            term = substitute(window.term, parts)
            emitter.accumulate(total, window.reduction.combine, term, taps.values())
        return total

    def _inputs(self, part: Value, window: Window, taps: Mapping[Var, Index]) -> Value:
        """Computes `part` for each input under the patch. Returns it for a result and a tap."""
        emitter, sides = self._emitter, self._patch.sides
        slides = [slide for slide in self._patch.shared(window) if slide.axis in part.free]
        spans = [as_index(slide.span(sides[slide.axis])) for slide in slides]
        others = {*part.free} - {x for slide in slides for x in (slide.axis, slide.tap)}
        own = {axis: lanes.index for axis, lanes in self._lanes.items()}
        own |= {tap: taps[tap] for tap in self._patch.unrolled(window)}
        dims = [dim for x, at in own.items() if x in others for dim in _variables(at)]

        name = self._name()
        extents = "".join(
            f"[{x.constant}]" for x in (*(dim.extent for dim in dims), product(spans))
        )
        emitter.line(f"{c_type(part.dtype)} {name}{extents};")

        def element(steps: Sequence[Index]) -> Value:
            at = ravel(steps, spans)
            emitter.provide(given := Given(part.dtype, [*dims, *at.free]), name, dims, at)
            return given

        for steps in self._pieces(window, slides, taps):
            places, cell = self._reaching(slides, steps, taps), element(steps)
            # A last patch that overhangs its axis reads only what some result needs.
            ragged = (slide for slide in slides if not self._patch.divides(slide.axis))
            is_needed = all_of(x.is_read(places[x.axis], places[x.tap]) for x in ragged)
            value = masked(substitute(part, places), is_needed)
            emitter.compute(value)
            emitter.line(f"{emitter.each(cell)}{emitter.text(cell)} = {emitter.text(value)};")
        return element([x.input_of(own[x.axis], own[x.tap]) for x in slides])

    def _reaching(
        self, slides: Sequence[Slide], steps: Sequence[Index], taps: Mapping[Var, Index]
    ) -> dict[Var, Index]:
        mapping = {**self._results, **taps}
        for slide, step in zip(slides, steps, strict=True):
            first = self._patch_at[slide.axis] * self._patch.sides[slide.axis]
            mapping |= slide.reaching(first, step)
        return mapping

    def _pieces(
        self, window: Window, slides: Sequence[Slide], taps: Mapping[Var, Index]
    ) -> Iterator[list[Index]]:
        """Covers the inputs under the patch, as steps along `slides`.

        Along memory they are cut where vectors start, so that one mask serves each vector.
        """
        emitter = self._emitter
        spans = {slide: slide.span(self._patch.sides[slide.axis]) for slide in slides}
        along = next((slide for slide in slides if slide.axis is self._read), None)
        steps = [ZERO if x is along else emitter.unroll(self._name(), spans[x]) for x in slides]
        if along is None:
            yield steps
            return
        start = substitute(window.source.offset, self._reaching(slides, steps, taps))
        shift = start.terms.get((), 0)
        width = math.gcd((start - shift).factor, VECTOR_BYTES // window.source.tensor.itemsize)
        head = min(-shift % width, spans[along])
        whole, tail = divmod(spans[along] - head, width)
        for first, vectors, lanes in (0, 1, head), (head, whole, width), (-tail, 1, tail):
            if vectors and lanes:
                step = emitter.unroll(self._name(), vectors) * width + first % spans[along]
                step += emitter.unroll(self._name(), lanes, lanes=True)
                yield [step if x is along else y for x, y in zip(slides, steps, strict=True)]


def _is_over(variables: set[Var], value: Value) -> bool:
    return value.free <= variables


def _variables(index: Index) -> list[Var]:
    return sorted(index.free, key=lambda var: var.serial)
