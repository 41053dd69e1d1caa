"""Launches the pass over keys on wgmma."""

from __future__ import annotations

import math

from relax_fuse.emit.emitter import Emitter
from relax_fuse.emit.launch import Launch, MainLoop
from relax_fuse.emit.spelling import Parameters
from relax_fuse.ir import dtypes
from relax_fuse.ir.index import as_index, extremum
from relax_fuse.target.options import Options

from ..gemm.operands import LINE_BYTES
from ..gemm.wgmma import define_wgmma
from .hooks import Hooks
from .problem import Problem

_WARPGROUP, _GROUP_ROWS = 128, 64
_MOST_STAGES = 4
# hopper.cuh lays this out, and asserts the total.
_BOARD_BYTES = 512


def tile_for(problem: Problem, rows: float) -> tuple[int, int]:
    """The rows and the keys of a tile. A thread holds half of the keys and the width as floats."""
    keys = 128 if problem.width <= 128 and problem.depth <= 192 else 64
    keys = min(keys, 64 * math.ceil(min(problem.key.extent.hi, keys) / 64))
    return (_GROUP_ROWS if rows <= _GROUP_ROWS else 2 * _GROUP_ROWS), keys


def schedule_hopper(problem: Problem, tile: tuple[int, int], options: Options) -> Launch:
    (rows, keys), hardware = tile, options.hardware
    emitter = Emitter(Parameters(problem.kernel.outputs))
    hooks = Hooks(emitter, problem, rows, keys, has_tma=True)
    hooks.emit(loaders=_WARPGROUP)
    define_wgmma(emitter, "multiply_keys", keys, problem.queries, problem.keys)
    define_wgmma(emitter, "multiply_values", problem.width, None, problem.values)

    line_bytes = math.ceil(problem.depth / problem.keys.depth) * LINE_BYTES
    query_bytes, stage_bytes = rows * line_bytes, keys * (line_bytes + 2 * problem.columns)
    other_bytes = rows * 64 * dtypes.itemsize(hooks.sum_dtype) + _BOARD_BYTES
    room = hardware.shared_bytes - other_bytes
    # A second tile of queries lets the next item start at once. Few rows wait for memory instead.
    wanted = 2 if rows > _GROUP_ROWS else 3
    query_stages = 2 if room >= 2 * query_bytes + wanted * stage_bytes else 1
    stages = min((room - query_stages * query_bytes) // stage_bytes, _MOST_STAGES)
    if stages < 2:
        return schedule_hopper(
            problem, (rows, keys // 2) if keys > 64 else (rows // 2, keys), options
        )
    shared_bytes = query_stages * query_bytes + stages * stage_bytes + other_bytes
    return Launch(
        f"wgmma {hooks.describe()}, {stages} stages",
        emitter.parameters,
        emitter.lines,
        extremum("min", hooks.item_count, as_index(hardware.sm_count)),
        (1 + rows // _GROUP_ROWS) * _WARPGROUP,
        headers=("attention/hopper.cuh",),
        shared_bytes=shared_bytes,
        blocks_per_sm=1,
        has_prologue=True,
        main_loop=MainLoop.over(
            f"attention::hopper<{hooks.shape}, {query_stages}, {stages}, {shared_bytes}>",
            *("await_previous", *Hooks.NAMES, "multiply_keys", "multiply_values"),
        ),
        tensor_maps=tuple(hooks.tensor_maps),
    )
