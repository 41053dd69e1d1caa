"""Scatters: fill the result, then combine every update into it."""

from __future__ import annotations

from dataclasses import replace

from relax_fuse.emit.emitter import Emitter
from relax_fuse.emit.launch import Launch
from relax_fuse.emit.spelling import Parameters, c_type
from relax_fuse.emit.tiling import position
from relax_fuse.ir import dtypes
from relax_fuse.ir.axes import size, spread
from relax_fuse.ir.index import ZERO, ceil_div
from relax_fuse.ir.node import Rewriter, substitute
from relax_fuse.ir.value import less, op
from relax_fuse.kinds.pointwise import PointwiseKernel
from relax_fuse.kinds.scatter import ScatterKernel
from relax_fuse.target.options import Options

from ..pointwise import schedule_pointwise
from .combining import THREADS, combiner, fill_run, update_lanes
from .in_order import in_order


def schedule_scatter(kernel: ScatterKernel, options: Options) -> list[Launch]:
    (store,) = kernel.stores
    scatter = kernel.scatter
    fill = PointwiseKernel(kernel.axes, (replace(store, value=scatter.initial),), kernel.ops)
    rounds = scatter.dtype in dtypes.FLOATS and scatter.combine in ("add", "mul")
    if options.deterministic and rounds and size(kernel.entries).hi > 1:
        combining = in_order(kernel, options)
    else:
        combining = [_atomically(kernel)]
    return combining if kernel.overwritten else [schedule_pointwise(fill, options), *combining]


def _atomically(kernel: ScatterKernel) -> Launch:
    scatter, (result,), lanes = kernel.scatter, kernel.outputs, update_lanes(kernel)
    updates = size(scatter.axes)
    blocks = ceil_div(updates // lanes, THREADS)
    emitter = Emitter(Parameters(kernel.outputs))
    block, thread = emitter.place(blocks, THREADS)
    lane = emitter.unroll("lane", lanes, lanes=True)
    at = position(block * THREADS + thread, lane, lanes, updates)
    place = Rewriter(spread(at.index, scatter.axes))
    start, update = substitute(place(scatter.offset), {lane: ZERO}), place(scatter.update)
    # An empty result has no row for an index to clamp to.
    live = op("logical_and", at.live, less(ZERO, result.size))
    emitter.compute(start, update, live)
    with emitter.block(f"if ({emitter.text(live)}) {{"):
        emitter.line(f"{c_type(scatter.dtype)} run[{lanes}];")
        fill_run(emitter, lane, update)
        emitter.line(f"combine_run<{combiner(kernel)}>({emitter.address(result, start)}, run);")
    schedule, headers = f"atomics on runs of {lanes}", ("scatter/combining.cuh",)
    return Launch(schedule, emitter.parameters, emitter.lines, blocks, THREADS, headers=headers)
