"""Transposes in which each thread turns its own vectors, so both sides move whole sectors."""

from __future__ import annotations

import math
from dataclasses import replace

from relax_fuse.emit.emitter import Emitter
from relax_fuse.emit.launch import Launch
from relax_fuse.emit.spelling import Parameters
from relax_fuse.emit.stores import store_all
from relax_fuse.emit.tiling import position
from relax_fuse.ir.axes import (
    estimate,
    power_of_two_at_least,
    power_of_two_at_most,
    size,
    spread,
    stride,
)
from relax_fuse.ir.index import ZERO, Index, Var, ceil_div
from relax_fuse.ir.node import Rewriter, substitute
from relax_fuse.ir.value import TRUE, load, op
from relax_fuse.target.hardware import VECTOR_BYTES
from relax_fuse.target.options import Options

from .crossing import Crossing

_SQUARE_THREADS = 256
THREADS = 128
#: The most elements between neighbours of a long axis, for one thread to take them all.
_MOST_INTERLEAVED = 16
#: What a thread should move, for enough loads to be in flight.
_ELEMENTS_PER_THREAD = 32
_BLOCKS_PER_SM = 8


def squares(crossing: Crossing) -> Launch:
    """Each thread turns a square of vectors."""
    kernel, written, read = crossing.kernel, crossing.written, crossing.read
    lanes = [crossing.lanes(axis.extent) for axis in (written, read)]
    vectors = [estimate(axis.extent) / n for axis, n in zip((written, read), lanes, strict=True)]
    down = min(power_of_two_at_least(vectors[1]), 16)
    across = min(power_of_two_at_least(vectors[0]), _SQUARE_THREADS // down)
    down = min(power_of_two_at_least(vectors[1]), _SQUARE_THREADS // across)
    # Small matrices share a block.
    deep, others = _SQUARE_THREADS // (across * down), crossing.others
    tiles = [
        Var("tile", ceil_div(size(others), deep)),
        Var("tile", ceil_div(read.extent // lanes[1], down)),
        Var("tile", ceil_div(written.extent // lanes[0], across)),
    ]

    emitter = Emitter(Parameters(kernel.outputs))
    block, thread = emitter.place(size(tiles), _SQUARE_THREADS)
    tile_deep, tile_down, tile_across = spread(block, tiles).values()
    # A warp covers a patch rather than a line, to be wide on both axes.
    patch, member = min(across, 4), thread % (across * down)
    thread_down, thread_across = (
        member // patch % down,
        member // (patch * down) * patch + member % patch,
    )
    read_lane = emitter.unroll("read_lane", lanes[1], lanes=True)
    write_lane = emitter.unroll("write_lane", lanes[0], lanes=True)
    z = position(tile_deep * deep + thread // (across * down), ZERO, 1, size(others))
    y = position(tile_down * down + thread_down, read_lane, lanes[1], read.extent)
    x = position(tile_across * across + thread_across, write_lane, lanes[0], written.extent)
    place = Rewriter({read: y.index, written: x.index, **spread(z.index, others)})
    live = op("logical_and", op("logical_and", x.live, y.live), z.live)
    store_all(emitter, kernel.stores, place, live)
    schedule = f"transposing {lanes[0]} x {lanes[1]} elements a thread"
    # Left to aim at more blocks, ptxas spills.
    launch = Launch(schedule, emitter.parameters, emitter.lines, size(tiles), _SQUARE_THREADS)
    return replace(launch, blocks_per_sm=2)


def interleaving(crossing: Crossing, options: Options) -> Launch | None:
    """Where one side holds a few elements between neighbours of the other's axis, as a pixel's
    colours or a pixel shuffle's phases are. A thread takes all of those, for a vector."""
    kernel, store = crossing.kernel, crossing.kernel.stores[0]
    if short := _inside(crossing.written, crossing.source, kernel.axes):
        long, lanes = crossing.written, crossing.lanes(crossing.written.extent)
    elif short := _inside(crossing.read, store.offset, kernel.axes):
        # No more than make whole vectors: a warp's stores would leave gaps between them.
        long, full = crossing.read, VECTOR_BYTES // store.tensor.itemsize
        lanes = math.gcd(full // math.gcd(full, size(short).factor), long.extent.factor)
    else:
        return None
    vector_axis = Var("vector", long.extent // lanes)
    outer = [*(axis for axis in kernel.axes if axis not in (long, *short)), vector_axis]
    wanted = _ELEMENTS_PER_THREAD / (lanes * size(short).factor)
    affordable = estimate(size(outer)) / (THREADS * _BLOCKS_PER_SM * options.hardware.sm_count)
    unroll = power_of_two_at_most(min(wanted, affordable, 8))
    blocks = ceil_div(size(outer), THREADS * unroll)

    emitter = Emitter(Parameters(kernel.outputs))
    block, thread = emitter.place(blocks, THREADS)
    first, own = block * unroll * THREADS, emitter.unroll("u", unroll) * THREADS + thread
    at = position(first + own, ZERO, 1, size(outer))
    places = spread(at.index, outer)
    counts = {axis: axis.extent.factor for axis in short} | {long: lanes}
    for number, axis in enumerate(sorted(counts, key=lambda axis: axis is crossing.written)):
        places[axis] = emitter.unroll(f"lane{number}", counts[axis], lanes=True)
    places[long] += places[vector_axis] * lanes
    stores, place = kernel.stores, Rewriter(places)
    run = lanes * size(short).factor
    width = math.gcd(run, VECTOR_BYTES // store.tensor.itemsize)
    is_plain = store.mask is TRUE and store.onto is None and not kernel.overwritten
    if is_plain and stride(store.offset, long) is size(short) and run > width > 1:
        # A thread's run is several vectors, which a warp would store with gaps between them.
        start = substitute(store.offset, {**dict.fromkeys(short, ZERO), long: vector_axis * lanes})
        held = emitter.shared(unroll * THREADS * run, store.tensor.dtype)
        emitter.store(held, own * run + place(store.offset - start), place(store.value))
        emitter.line("__syncthreads();")
        each = run // width
        vector = emitter.unroll("v", unroll * each) * THREADS + thread
        lane = emitter.unroll("lane", width, lanes=True)
        owner = position(first + vector // each, ZERO, 1, size(outer))
        offset = substitute(start, spread(owner.index, outer)) + vector % each * width + lane
        emitter.store(store.tensor, offset, load(held, [vector * width + lane]), owner.live)
        stores = stores[1:]
    store_all(emitter, stores, place, at.live)
    schedule = f"interleaving {unroll} x {size(short).factor} x {lanes} elements a thread"
    return Launch(schedule, emitter.parameters, emitter.lines, blocks, THREADS)


def _inside(long: Var, offset: Index, axes: tuple[Var, ...]) -> list[Var]:
    """The axes that `offset` runs through in one step of `long`, if that step is short."""
    steps = {x: step.constant or 0 for x in axes if (step := stride(offset, x)) is not None}
    reach = steps.get(long, 0)
    short = [axis for axis, step in steps.items() if 0 < step < reach]
    count = size(short).constant
    return short if count and count <= reach <= _MOST_INTERLEAVED else []
