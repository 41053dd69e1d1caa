"""Chooses the patch of results that a thread takes, by counting its instructions and accesses."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from relax_fuse.emit.stores import operands
from relax_fuse.ir import dtypes
from relax_fuse.ir.axes import estimate, stride
from relax_fuse.ir.index import ONE, Index, Var
from relax_fuse.ir.node import find, postorder
from relax_fuse.ir.value import Load, Op, Reduce, Value
from relax_fuse.kinds.kernel import Kernel
from relax_fuse.target.hardware import VECTOR_BYTES, Hardware

from .slides import SLIM_COLUMNS, Slide, Window

_SIDES = (1, 2, 3, 4, 5, 6, 7, 8, 14, 16)
_MOST_REGISTERS = 160
#: Unrolled arithmetic, which bounds the time to compile.
_MOST_INSTRUCTIONS = 2000
_MOST_RESULTS = 64
#: Finding a thread's place, and a load's address and mask.
_SETUP_INSTRUCTIONS, _LOAD_INSTRUCTIONS = 60, 3
#: In instructions, as fitted on an H100: a warp's load from a line, and its store to a sector.
_LINE_COST, _SECTOR_COST = 3, 14
_LINE_BYTES, _SECTOR_BYTES = 128, 32
#: Waiting for a round's loads, and the share by which each register slows a thread.
_ROUND_COST, _REGISTER_COST = 400, 0.0025
#: What a block reads of each pixel, where it takes few channels of many pixels.
CHANNEL_BYTES = 128
#: An SM is busy with this many warps. A launch hides so many of a thread's instructions.
_BUSY_WARPS, _HIDDEN_INSTRUCTIONS = 16, 800


@dataclass(frozen=True)
class Patch:
    """A thread takes `sides` results along each axis, and unrolls at most `taps` of a window."""

    sides: Mapping[Var, int]
    taps: int

    def unrolled(self, window: Window) -> tuple[Var, ...]:
        """The last of the window's taps. A loop runs over the others."""
        tails = (window.taps[at:] for at in range(len(window.taps) + 1))
        return next(x for x in tails if math.prod(tap.extent.hi for tap in x) <= self.taps)

    def shared(self, window: Window) -> list[Slide]:
        """The slides along which the patch reads a run of inputs with no gaps."""
        unrolled = self.unrolled(window)
        return [x for x in window.slides if x.tap in unrolled and x.dilation <= self.sides[x.axis]]

    def divides(self, axis: Var) -> bool:
        return axis.extent.factor % self.sides[axis] == 0


class Patches:
    """The patches that suit the longest window of a kernel."""

    def __init__(self, kernel: Kernel, window: Window, hardware: Hardware) -> None:
        self._kernel, self._window, self._hardware = kernel, window, hardware
        axes, self._store = kernel.axes, kernel.stores[0]
        self.written = next((x for x in axes if stride(self._store.offset, x) is ONE), axes[-1])
        #: The axis along which neighbouring threads lie.
        self.read = window.contiguous(axes) or self.written
        self._weights = [x for x in operands([window.term], self._is_weight) if self._is_weight(x)]
        self._producer = len(find(Op, [window.term])) - len(find(Op, self._weights))
        self._producer -= len(find(Op, [window.source])) + len(self._weights)
        after = postorder(kernel.roots, lambda node: isinstance(node, Reduce))
        self._epilogue = sum(isinstance(node, Op | Load) for node in after)
        self._counts = {axis: estimate(axis.extent) for axis in axes}
        self._alignment = _alignment(window.source.offset, self.read, window.slide_of(self.read))

    def ranked(self) -> list[Patch]:
        """Those that fit in a thread, the quickest first."""
        timed = ((self._time(patch), patch) for patch in self._candidates())
        return [patch for _, patch in sorted((x for x in timed if x[0]), key=lambda x: x[0])]

    def _is_weight(self, value: Value) -> bool:
        is_moving = any(slide.axis in value.free for slide in self._window.slides)
        return not is_moving and not value.free.isdisjoint(self._window.taps)

    def _candidates(self) -> Iterator[Patch]:
        window = self._window
        # The outputs of a group share all of their inputs.
        alike = [x for x in window.term.free - window.source.free if x.extent.hi <= SLIM_COLUMNS]
        wanted = {self.read, self.written, *(x.axis for x in window.slides[-2:]), *alike}
        axes = [axis for axis in self._kernel.axes if axis in wanted]
        lengths = [int(tap.extent.hi) for tap in reversed(window.taps)]
        single = dict.fromkeys(self._kernel.axes, 1)
        for sides in itertools.product(*map(self._sides, axes)):
            if math.prod(sides) <= _MOST_RESULTS:
                for taps in itertools.accumulate(lengths, int.__mul__):
                    yield Patch(single | dict(zip(axes, sides, strict=True)), taps)

    def _sides(self, axis: Var) -> list[int]:
        if self._window.slide_of(axis):
            return [side for side in _SIDES if side <= axis.extent.hi]
        return [side for side in (1, 2, 3, 4, 8) if axis.extent.factor % side == 0]

    def _time(self, patch: Patch) -> float:
        """In a warp's instructions. Zero if the patch is too large."""
        window, sides, warp = self._window, patch.sides, self._hardware.warp_size
        unrolled, shared = patch.unrolled(window), patch.shared(window)
        counts = {**sides, **{tap: int(tap.extent.hi) for tap in unrolled}}
        results, terms = math.prod(sides.values()), math.prod(counts.values())
        weights = sum(math.prod(counts.get(x, 1) for x in w.free) for w in self._weights)
        for x in shared:
            counts |= {x.axis: x.span(sides[x.axis]), x.tap: 1}
        inputs = math.prod(counts.get(x, 1) for x in window.source.free)
        itemsize, words = window.source.tensor.itemsize, dtypes.itemsize(window.term.dtype) / 4
        registers = (results + weights) * max(words, 1) + inputs * max(itemsize / 4, 0.5)
        arithmetic = terms + inputs * self._producer
        if (
            registers > _MOST_REGISTERS
            or arithmetic + results * self._epilogue > _MOST_INSTRUCTIONS
        ):
            return 0

        slide, run = window.slide_of(self.read), counts[self.read]
        step = sides[self.read] * (slide.stride if slide else 1)
        is_aligned = patch.divides(self.read) and (slide is None or slide in shared)
        width = math.gcd(step, self._alignment, VECTOR_BYTES // itemsize) if is_aligned else 1
        loads = inputs / run * (step // width + 2 * math.ceil((run - step) / 2 / width))
        lines = loads * min(1 + warp * step * itemsize / _LINE_BYTES, warp)
        # Weights that differ from thread to thread come from shared memory, a vector at a time.
        weight_loads = weights / (1 if slide else min(sides[self.read], 4))
        rounds = window.reduction.axis.extent.hi * results / terms

        side, stored = sides[self.written], self._store.tensor.itemsize
        stores = results / math.gcd(side, self.written.extent.factor, VECTOR_BYTES // stored)
        in_line = warp if self.written is self.read else warp * step * itemsize / CHANNEL_BYTES
        sectors = stores * warp * min(max(side * stored / _SECTOR_BYTES, 1 / in_line), 1)

        issued = rounds * (arithmetic + loads * _LOAD_INSTRUCTIONS + 2 * weight_loads)
        issued += _SETUP_INSTRUCTIONS + results * self._epilogue + stores * _LOAD_INSTRUCTIONS
        waited = (
            rounds * ((lines + weight_loads) * _LINE_COST + _ROUND_COST) + sectors * _SECTOR_COST
        )
        # Few warps fit beside a large patch, and then less of the one hides behind the other.
        each = math.hypot(issued, waited) * (1 + registers * _REGISTER_COST)
        threads = math.prod(math.ceil(self._counts[axis] / n) for axis, n in sides.items())
        warps = max(threads, 1) / warp / self._hardware.sm_count
        return max(each * warps, (each - _HIDDEN_INSTRUCTIONS) * _BUSY_WARPS)


def _alignment(offset: Index, axis: Var, slide: Slide | None) -> int:
    """What divides the distance between any two runs along `axis`."""
    own = {axis, slide.tap} if slide else {axis}
    return math.gcd(*(c for atoms, c in offset.terms.items() if atoms and own.isdisjoint(atoms)))
