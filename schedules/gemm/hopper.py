"""Launches the main loop on wgmma."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from relax_fuse.emit.emitter import Emitter
from relax_fuse.emit.launch import STATIC_SHARED_BYTES, Launch, MainLoop
from relax_fuse.emit.spelling import Parameters, c_type
from relax_fuse.ir import dtypes
from relax_fuse.ir.index import as_index, ceil_div, extremum
from relax_fuse.ir.node import find
from relax_fuse.ir.value import TRUE, Load, Lookup
from relax_fuse.target.options import Options

from . import hopper_tiles
from .hooks import Hooks
from .hopper_tiles import Tiling
from .operands import LINE_BYTES, Route
from .packing import skips_work
from .problem import FEW_ROWS, Problem
from .wgmma import define_wgmma

_THREADS, _LOADERS = 384, 128
_MULTIPLYING_WARPS = 8
_MOST_STAGES, _MOST_STAGES_FOR_FEW_ROWS = 8, 12
#: What a block asks L2 for while the kernel ahead of it ends.
_EARLY_BYTES = 64 << 10
# hopper.cuh lays these out, and asserts the total.
_TILE_LIST_BYTES, _BARRIER_BYTES_PER_STAGE = 4096, 16


def can_share_tiles(problems: Sequence[Problem], options: Options) -> bool:
    """Whether these can be the columns of one product."""
    forms = {
        (x.left, x.extents[0], len(x.rights), x.rights[0].is_k_major, x.sum_dtype) for x in problems
    }
    return (
        options.hardware.has_wgmma
        and len(forms) == 1
        and all(x.extents[2].constant and x.extents[3].constant for x in problems)
        and all({*x.routes(has_tma=True)} == {Route.MAPPED} for x in problems)
        and not any(x.scales or skips_work(x) for x in problems)
    )


def schedule_hopper(problems: Sequence[Problem], rows: float, options: Options) -> list[Launch]:
    """`rows` is the M to tune for."""
    tiling = hopper_tiles.choose(problems, problems[0].routes(has_tma=True), rows, options)
    if not tiling.whole_tiles:
        return [_launch(problems, tiling, rows, options)]
    return [_launch(problems, x, rows, options) for x in (replace(tiling, slices=1), tiling)]


def _launch(problems: Sequence[Problem], tiling: Tiling, rows: float, options: Options) -> Launch:
    hardware, (problem, *siblings) = options.hardware, problems
    routes = problem.routes(has_tma=True)
    width = tiling.n * len(problem.rights)
    loaded = _loaded_rows(problem, routes[0], tiling.m, options)
    stage_bytes = (loaded + width) * LINE_BYTES + _BARRIER_BYTES_PER_STAGE
    other_bytes = _MULTIPLYING_WARPS * 16 * 64 * dtypes.itemsize(problem.sum_dtype)
    other_bytes += 0 if problem.kernel.live is TRUE else _TILE_LIST_BYTES
    most = _MOST_STAGES if rows > FEW_ROWS else _MOST_STAGES_FOR_FEW_ROWS
    few_rows = 0 if tiling.whole_tiles or not options.has_tails else problem.few_rows(rows)
    room = hardware.shared_bytes - other_bytes - STATIC_SHARED_BYTES * bool(few_rows)
    stages = min(room // stage_bytes, most)
    shared_bytes = stages * stage_bytes + other_bytes

    emitter = Emitter(Parameters([x for member in problems for x in member.kernel.outputs]))
    hooks = Hooks(emitter, problem, tiling.m, tiling.n, tiling.cluster, siblings)
    hooks.emit(
        routes,
        loaders=_LOADERS,
        band=tiling.band,
        left_rows=loaded,
        may_end_short=not options.is_linked,
    )
    hooks.emit_scales(blocks=tiling.m // (64 if tiling.ping_pong else 128))
    if tiling.swapped:
        define_wgmma(emitter, "multiply", tiling.m, problem.rights[0], problem.left)
    else:
        define_wgmma(emitter, "multiply", width, problem.left, problem.rights[0])
    config = (
        f"{c_type(problem.dtype)}, {c_type(problem.sum_dtype)}, {stages}, {tiling.cluster}, "
        f"{tiling.slices}, {str(tiling.ping_pong).lower()}, {str(tiling.swapped).lower()}, "
        f"{tiling.ahead}, {shared_bytes}"
    )
    main_loop = MainLoop.over(
        f"gemm::hopper<{config}>",
        *("await_previous", *Hooks.NAMES, "multiply", "scales"),
        has_idle_warps=all(route is Route.MAPPED for route in routes),
    )
    early_steps = (
        _EARLY_BYTES // (width * LINE_BYTES) * _loads_early(problems, tiling, rows, options)
    )
    if early_steps or few_rows:
        more = {"early_steps": str(early_steps), "tail_blocks": "0"}
        main_loop = replace(main_loop, hooks={**main_loop.hooks, **more})
    count = hooks.tile_count
    if whole := tiling.whole_tiles:
        first, count = (whole, count - whole) if tiling.slices > 1 else (0, as_index(whole))
        main_loop = main_loop.with_hooks(tiles=f"gemm::some_of(tiles, {first}, {count.constant})")
    resident = hardware.sm_count // tiling.cluster * tiling.cluster
    blocks = extremum("min", count, as_index(resident))
    if tiling.slices > 1:
        blocks = count * tiling.slices
    instruction = "wgmma fp8" if problem.scales else "wgmma"
    early = ", weights load early" * bool(early_steps)
    return Launch(
        f"{instruction} {tiling}, {stages} stages, {hooks.describe(routes)}{early}",
        emitter.parameters,
        emitter.lines,
        blocks,
        _THREADS,
        headers=("gemm/hopper.cuh",),
        shared_bytes=shared_bytes,
        blocks_per_sm=1,
        cluster=tiling.cluster * tiling.slices,
        has_prologue=True,
        main_loop=main_loop,
        tensor_maps=tuple(hooks.tensor_maps),
        few_rows=few_rows,
    )


def _loads_early(
    problems: Sequence[Problem], tiling: Tiling, rows: float, options: Options
) -> bool:
    """Whether it is bound by reading weights whose places are known from the start."""
    weights = find(Load, [right.value for problem in problems for right in problem.rights])
    return (
        rows <= FEW_ROWS
        and tiling.cluster == 1
        and not options.is_linked
        and can_share_tiles(problems, options)
        and all(x.tensor in problems[0].kernel.settled and not find(Lookup, [x]) for x in weights)
    )


def _loaded_rows(problem: Problem, route: Route, tile: int, options: Options) -> int:
    """With few rows, a stage holds just those, which leaves room for more stages."""
    if route is not Route.MAPPED or not problem.left.is_k_major or options.is_linked or tile > 64:
        return tile
    return int(min((ceil_div(problem.extents[1], 8) * 8).hi, tile))
