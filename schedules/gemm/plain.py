"""Launches the main loop that needs no tensor cores."""

from __future__ import annotations

from relax_fuse.emit.emitter import Emitter
from relax_fuse.emit.launch import Launch, MainLoop
from relax_fuse.emit.spelling import Parameters, c_type
from relax_fuse.ir import dtypes
from relax_fuse.ir.axes import estimate
from relax_fuse.target.options import Options

from .hooks import Hooks
from .operands import LINE_BYTES
from .problem import Problem

# Rows of the left operand, rows of the right one, and threads.
_LARGE, _SMALL = TILES = ((128, 128, 256), (64, 64, 128))
#: The elements by which plain.cuh shifts the rows of a stage's two tiles.
_SKEW = 64


def schedule_plain(problem: Problem, options: Options) -> Launch:
    batch, m, n, _ = map(estimate, problem.extents)
    fills_gpu = batch * m * n >= 128 * 128 * options.hardware.sm_count
    is_large = fills_gpu and min(m, n) > 64 and dtypes.itemsize(problem.dtype) == 4
    tile_m, tile_n, threads = _LARGE if is_large else _SMALL
    tile_n //= len(problem.rights) if is_large else 1

    emitter = Emitter(Parameters(problem.kernel.outputs))
    hooks = Hooks(emitter, problem, tile_m, tile_n)
    hooks.emit(problem.routes(has_tma=False), loaders=threads, band=8)
    stage_bytes = (tile_m + tile_n * len(problem.rights)) * LINE_BYTES
    stage_bytes += _SKEW * dtypes.itemsize(problem.dtype)
    stages = min(options.hardware.shared_bytes // stage_bytes, 2)
    types = f"{c_type(problem.dtype)}, {c_type(problem.sum_dtype)}"
    config = f"{types}, {threads}, {stages}, {stages * stage_bytes}"
    return Launch(
        f"plain {tile_m} x {tile_n} tiles" + ", reduced in pieces" * problem.kernel.reduces_pieces,
        emitter.parameters,
        emitter.lines,
        hooks.tile_count,
        threads,
        headers=("gemm/plain.cuh",),
        shared_bytes=stages * stage_bytes,
        main_loop=MainLoop.over(f"gemm::plain<{config}>", *Hooks.NAMES),
    )
