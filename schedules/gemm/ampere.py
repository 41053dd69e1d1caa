"""Launches the main loop on mma.sync."""

from __future__ import annotations

from relax_fuse.emit.emitter import Emitter
from relax_fuse.emit.launch import Launch, MainLoop
from relax_fuse.emit.spelling import Parameters, c_type
from relax_fuse.ir.axes import estimate
from relax_fuse.target.options import Options

from .hooks import Hooks
from .operands import LINE_BYTES, Route
from .problem import Problem

# Rows of the left operand, rows of the right ones together, and threads; the largest first.
# The fewest stages of any fit in 99 KB, which every GPU with these tensor cores has.
TILES = ((128, 128, 128), (64, 128, 128), (64, 64, 128))
_FEWEST_STAGES, _MOST_STAGES = 3, 4


def schedule_ampere(problem: Problem, rows: float, options: Options) -> Launch:
    """`rows` is the M to tune for."""
    hardware, parts = options.hardware, len(problem.rights)
    batch, _, n, _ = map(estimate, problem.extents)
    routes = problem.routes(has_tma=False)
    fitting = [
        (tile_m, wide // parts, threads)
        for tile_m, wide, threads in TILES[1 if Route.COMPUTED in routes else 0 :]
        if wide >= 64 * parts
    ]
    filling = [
        tile
        for tile in fitting
        if tile[0] < 2 * rows
        and tile[1] < 2 * n
        and batch * rows * n >= 0.8 * hardware.sm_count * tile[0] * tile[1]
    ]
    tile_m, tile_n, threads = filling[0] if filling else fitting[-1]
    stage_bytes = (tile_m + tile_n * parts) * LINE_BYTES
    # Small blocks leave room for a second one on the SM.
    budget = hardware.shared_bytes // (256 // threads)
    stages = min(max(budget // stage_bytes, _FEWEST_STAGES), _MOST_STAGES)
    shared_bytes = stages * stage_bytes

    emitter = Emitter(Parameters(problem.kernel.outputs))
    hooks = Hooks(emitter, problem, tile_m, tile_n)
    hooks.emit(routes, loaders=threads, band=8)
    config = f"{c_type(problem.dtype)}, {c_type(problem.sum_dtype)}, {threads}, {stages}"
    return Launch(
        f"mma.sync {tile_m} x {tile_n} tiles, {stages} stages, {hooks.describe(routes)}",
        emitter.parameters,
        emitter.lines,
        hooks.tile_count,
        threads,
        headers=("gemm/ampere.cuh",),
        shared_bytes=shared_bytes,
        blocks_per_sm=1,
        main_loop=MainLoop.over(f"gemm::ampere<{config}, {shared_bytes}>", *Hooks.NAMES),
        few_rows=problem.few_rows(rows),
    )
