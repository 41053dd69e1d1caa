"""Launches the pass over keys on wgmma."""

from __future__ import annotations

import math

from relax_fuse.emit.emitter import Emitter
from relax_fuse.emit.launch import Launch, MainLoop
from relax_fuse.emit.spelling import Parameters
from relax_fuse.ir import dtypes
from relax_fuse.ir.axes import estimate
from relax_fuse.ir.index import as_index, extremum
from relax_fuse.ir.node import find
from relax_fuse.ir.value import TRUE, Load, Value
from relax_fuse.target.hardware import Hardware
from relax_fuse.target.options import Options

from ..gemm.operands import LINE_BYTES, Route
from ..gemm.wgmma import define_wgmma
from .hooks import Hooks
from .problem import Problem

_WARPGROUP, _GROUP_ROWS = 128, 64
_MOST_STAGES = 4
# hopper.cuh lays this out, and asserts the total.
_BOARD_BYTES = 512
#: About how long a step takes on an H200, by the rows of its tile.
_STEP_TIMES = {64: 0.7, 128: 1.0, 192: 1.3}
#: A loader's registers: to issue TMA, to read masks or pages too, and to copy or compute operands.
_FEW, _SOME, _MANY = 40, 56, 72


def tile_for(problem: Problem, rows: float, hardware: Hardware) -> tuple[int, int]:
    """The rows and the keys of a tile. A thread holds half of the keys and the width as floats."""
    keys = 128 if problem.width <= 128 and problem.depth <= 192 else 64
    keys = min(keys, 64 * math.ceil(min(problem.key.extent.hi, keys) / 64))
    if rows <= 64 or math.isinf(rows):
        return (64 if rows <= 64 else 128), keys

    def time(height: int) -> float:
        items = estimate(problem.batch.extent) * math.ceil(rows / height)
        return math.ceil(items / hardware.sm_count) * _STEP_TIMES[height]

    # A third warpgroup leaves each the registers for a narrow softmax that loads nothing else.
    running = problem.kernel.running
    is_lean = max(problem.depth, problem.width) <= 64 and _loader_registers(problem) == _FEW
    is_lean = is_lean and bool(running.peak) and not _loads_beside_operands(problem, running.score)
    # Long keys fill the GPU by being split instead.
    is_short = problem.key.extent.hi <= 4 * keys
    return min([128, *[192] * is_lean, *[64] * is_short], key=time), keys


def _loader_registers(problem: Problem) -> int:
    operands = problem.queries, problem.keys, problem.values
    masks = problem.kernel.masks
    may_mask_values = problem.values.is_k_major and masks.visible is not TRUE
    if may_mask_values or any(problem.route(x, has_tma=True) is not Route.MAPPED for x in operands):
        return _MANY
    is_read = _loads_beside_operands(problem, masks.live, masks.plain)
    return _SOME if is_read or not all(x.strided for x in operands) else _FEW


def _loads_beside_operands(problem: Problem, *values: Value) -> set[Load]:
    return {*find(Load, values)} - {*find(Load, [problem.kernel.running.dot])}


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
    registers = 32 if rows == 3 * _GROUP_ROWS else _loader_registers(problem)
    sizes = f"{query_stages}, {stages}, {registers}, {shared_bytes}"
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
            f"attention::hopper<{hooks.shape}, {sizes}>",
            *("await_previous", *Hooks.NAMES, "multiply_keys", "multiply_values"),
        ),
        tensor_maps=tuple(hooks.tensor_maps),
    )
