"""Launches the pass over keys on cp.async: mma.sync for halves, and exact float32."""

from __future__ import annotations

import math

from relax_fuse.emit.emitter import Emitter
from relax_fuse.emit.launch import Launch, MainLoop
from relax_fuse.emit.spelling import Parameters
from relax_fuse.ir import dtypes
from relax_fuse.target.options import Options

from ..gemm.operands import LINE_BYTES
from .hooks import Hooks
from .problem import Problem


def tile_for(problem: Problem, rows: float) -> tuple[int, int]:
    """The rows and the keys of a tile that fits in 99 KB, which every GPU with cp.async has."""
    is_wide = problem.dtype == "float32" and max(problem.depth, problem.width) > 128
    return (32, 32) if is_wide else (64, 64)


def schedule_ampere(problem: Problem, tile: tuple[int, int], options: Options) -> Launch:
    rows, keys = tile
    threads = 2 * rows
    emitter = Emitter(Parameters(problem.kernel.outputs))
    hooks = Hooks(emitter, problem, rows, keys, has_tma=False)
    hooks.emit(loaders=threads)
    line_bytes = math.ceil(problem.depth / problem.keys.depth) * LINE_BYTES
    value_bytes = problem.columns * dtypes.itemsize(problem.dtype)
    shared_bytes = rows * line_bytes + keys * (line_bytes + value_bytes)
    is_exact = problem.dtype == "float32"
    products = "attention::InFloat32" if is_exact else "attention::OnTensorCores"
    return Launch(
        f"{'float32' if is_exact else 'mma.sync'} {hooks.describe()}",
        emitter.parameters,
        emitter.lines,
        hooks.item_count,
        threads,
        headers=("attention/ampere.cuh",),
        shared_bytes=shared_bytes,
        blocks_per_sm=1,
        main_loop=MainLoop.over(
            f"attention::ampere<{hooks.shape}, {products}, {shared_bytes}>", *Hooks.NAMES
        ),
    )
