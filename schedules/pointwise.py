"""Kernels in which no thread needs another: elementwise work, gathers and transposes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from relax_fuse.emit.emitter import Emitter
from relax_fuse.emit.launch import Launch
from relax_fuse.emit.overwriting import leave_to_owners
from relax_fuse.emit.spelling import Parameters
from relax_fuse.emit.tiling import position
from relax_fuse.emit.vectors import heaviest, lane_count
from relax_fuse.ir.axes import (
    estimate,
    power_of_two_at_least,
    power_of_two_at_most,
    refine,
    size,
    spread,
    stride,
)
from relax_fuse.ir.index import ONE, Index, Var, ceil_div
from relax_fuse.ir.node import Rewriter
from relax_fuse.ir.value import Value, op
from relax_fuse.kinds.kernel import Kernel
from relax_fuse.target.options import Options

THREADS = 128
#: Loads in flight for each thread. A full SM needs about this many to cover the memory's latency.
LOADS_IN_FLIGHT = 2
_BLOCKS_PER_SM = 16
_TRANSPOSE_THREADS = 256


def schedule_pointwise(kernel: Kernel, options: Options) -> Launch:
    axes, finer = refine(kernel.axes, kernel.roots)
    refined = kernel.rewritten(Rewriter(finer))
    if crossing := _crossing_axes(refined, axes):
        return _transposing(refined, axes, *crossing, options)
    return _streaming(kernel, options)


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
    _store_all(emitter, kernel, spread(at.index, kernel.axes), at.live)
    schedule = f"{unroll} x {lanes} elements a thread"
    return Launch(schedule, emitter.parameters, emitter.lines, blocks, THREADS)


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


def _crossing_axes(kernel: Kernel, axes: Sequence[Var]) -> tuple[Var, Var] | None:
    """The axes along which a store and a load are contiguous, where those differ."""

    def contiguous(offset: Index) -> Var | None:
        return next((axis for axis in axes if stride(offset, axis) is ONE), None)

    written = contiguous(kernel.stores[0].offset)
    if written is None:
        return None
    for access in heaviest(kernel.accesses):
        read, step = contiguous(access.offset), stride(access.offset, written)
        if read and step is not None and estimate(step) > 2:
            return written, read
    return None


def _transposing(
    kernel: Kernel, axes: Sequence[Var], written: Var, read: Var, options: Options
) -> Launch:
    """Each thread turns a square of vectors in its registers, so both sides move whole sectors."""
    lanes = [min(lane_count(kernel.accesses, axis.extent), 8) for axis in (written, read)]
    vectors = [estimate(axis.extent) / n for axis, n in zip((written, read), lanes, strict=True)]
    down = min(power_of_two_at_least(vectors[1]), 16)
    across = min(power_of_two_at_least(vectors[0]), _TRANSPOSE_THREADS // down)
    down = _TRANSPOSE_THREADS // across
    others = [axis for axis in axes if axis not in (written, read)]
    tiles = [
        Var("tile", size(others)),
        Var("tile", ceil_div(read.extent // lanes[1], down)),
        Var("tile", ceil_div(written.extent // lanes[0], across)),
    ]

    emitter = Emitter(Parameters(kernel.outputs))
    block, thread = emitter.place(size(tiles), _TRANSPOSE_THREADS)
    outer, tile_down, tile_across = spread(block, tiles).values()
    # A warp covers a patch rather than a line, to be wide on both axes.
    patch = min(across, 4)
    thread_down, thread_across = (
        thread // patch % down,
        thread // (patch * down) * patch + thread % patch,
    )
    read_lane = emitter.unroll("read_lane", lanes[1], lanes=True)
    write_lane = emitter.unroll("write_lane", lanes[0], lanes=True)
    y = position(tile_down * down + thread_down, read_lane, lanes[1], read.extent)
    x = position(tile_across * across + thread_across, write_lane, lanes[0], written.extent)
    mapping = {read: y.index, written: x.index, **spread(outer, others)}
    _store_all(emitter, kernel, mapping, op("logical_and", x.live, y.live))
    schedule = f"transposing {lanes[0]} x {lanes[1]} elements a thread"
    return Launch(schedule, emitter.parameters, emitter.lines, size(tiles), _TRANSPOSE_THREADS)


def _store_all(emitter: Emitter, kernel: Kernel, mapping: Mapping[Var, Index], live: Value) -> None:
    place = Rewriter(mapping)
    leave_to_owners(place, kernel.stores, lambda _: live)
    placed = kernel.rewritten(place)
    emitter.compute(*placed.roots)
    for store in placed.stores:
        emitter.store(store.tensor, store.offset, store.value, live, adds=store.onto is not None)
