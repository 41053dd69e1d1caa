"""Kernels in which no thread needs another: elementwise work, gathers and transposes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from relax_fuse.emit.emitter import Emitter
from relax_fuse.emit.launch import Launch
from relax_fuse.emit.overwriting import leave_to_owners
from relax_fuse.emit.spelling import Parameters
from relax_fuse.emit.stores import store_all
from relax_fuse.emit.tiling import position
from relax_fuse.emit.vectors import heaviest, lane_count
from relax_fuse.ir.axes import (
    estimate,
    power_of_two_at_most,
    size,
    spread,
)
from relax_fuse.ir.index import Index, Var, ceil_div
from relax_fuse.ir.node import Node, Rewriter
from relax_fuse.kinds.kernel import Kernel
from relax_fuse.target.options import Options

from .transposes import schedule_transpose

THREADS = 128
#: Loads in flight for each thread. A full SM needs about this many to cover the memory's latency.
LOADS_IN_FLIGHT = 2
_BLOCKS_PER_SM = 16


def schedule_pointwise(kernel: Kernel, options: Options) -> Launch:
    return schedule_transpose(kernel, options) or _streaming(kernel, options)


def _streaming(kernel: Kernel, options: Options) -> Launch:
    """Each thread takes a few vectors of the flattened domain."""
    elements = size(kernel.axes)
    lanes = lane_count(kernel.accesses, elements)
    unroll = _unroll(kernel, lanes, estimate(elements) / lanes, options)
    blocks = ceil_div(elements // lanes, THREADS * unroll)

    emitter = Emitter(Parameters(kernel.outputs))
    block, thread = emitter.place(blocks, THREADS)
    vector = (block * unroll + emitter.unroll("u", unroll)) * THREADS + thread
    at = position(vector, emitter.unroll("lane", lanes, lanes=True), lanes, elements)
    store_all(emitter, kernel.stores, Rewriter(spread(at.index, kernel.axes)), at.live)
    schedule = f"{unroll} x {lanes} elements a thread"
    return Launch(schedule, emitter.parameters, emitter.lines, blocks, THREADS)


class PointwiseShares:
    """`kernel` in shares of so many `points`, each for a block of another kernel's."""

    def __init__(self, kernel: Kernel, threads: int) -> None:
        self._kernel, self._lanes = kernel, lane_count(kernel.accesses, size(kernel.axes))
        self.points = threads * self._lanes

    def emit(
        self, emitter: Emitter, share: Index, thread: Var, first: Callable[[Sequence[Node]], None]
    ) -> None:
        """`first` is given what the share will compute, before any of that is."""
        kernel, lane = self._kernel, emitter.unroll("lane", self._lanes, lanes=True)
        at = position(share * thread.extent + thread, lane, self._lanes, size(kernel.axes))
        place = Rewriter(spread(at.index, kernel.axes))
        leave_to_owners(place, kernel.stores, lambda _: at.live)
        first(list(map(place, kernel.roots)))
        store_all(emitter, kernel.stores, place, at.live)


def _unroll(kernel: Kernel, lanes: int, vectors: float, options: Options) -> int:
    # Several reads of one tensor, such as a rotation's, mostly hit the same lines.
    loads = {load.tensor: load for load in heaviest(kernel.loads)}.values()
    in_flight = sum(
        lanes * load.tensor.itemsize * estimate(size(load.offset.free - set(kernel.axes)))
        for load in loads
    )
    wanted = math.ceil(16 * LOADS_IN_FLIGHT / max(in_flight, 4))
    affordable = vectors / (THREADS * _BLOCKS_PER_SM * options.hardware.sm_count)
    return power_of_two_at_most(min(wanted, affordable))
