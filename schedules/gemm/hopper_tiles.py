"""Picks the Hopper GEMM's tiles by rule: the ones that a small model of the SM finishes first."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from relax_fuse.emit.vectors import bytes_per_step, heaviest
from relax_fuse.ir.axes import estimate
from relax_fuse.ir.node import find, postorder
from relax_fuse.ir.value import TRUE, Load, Op, Reduce
from relax_fuse.target.options import Options

from .operands import LINE_BYTES, Route
from .packing import skips_work
from .problem import Problem

#: Rows, rows of the right operands together, and whether warpgroups ping-pong: for each, the
#: time of a multiply-add relative to the largest tile's, as measured on an H200.
TILES = {
    (128, 256, False): 1.0,
    (256, 128, False): 1.01,
    (128, 192, False): 1.02,
    (128, 128, False): 1.05,
    (128, 64, False): 1.45,
    (128, 128, True): 1.05,
    (64, 256, True): 1.2,
    (64, 192, True): math.inf,  # For few rows alone, where bytes set the pace.
    (64, 128, True): 1.47,
    (64, 64, True): 2.0,
}
#: With the operands swapped: by its width and whether it ping-pongs, the most rows of a tile.
#: A thread then has 128 sums, as in the largest tiles above.
_SWAPPED_TILES = {(256, False): 128, (128, False): 256, (128, True): 128, (64, True): 256}
#: Their time for a multiply-add, and how many take as long as loading a left row, and a right one.
_SWAPPED_COST, _LEFT_ROW, _RIGHT_ROW = 1.04, 68, 74
# The epilogue's time, in steps of the main loop: to store a tile, and for each op.
_STORE_STEPS, _OP_STEPS = 2.0, 0.2
#: Reducing pieces under another warpgroup's products takes power from those: this share shows.
_UNHIDDEN_REDUCING = 0.5
#: Loading threads copy a row in the time that this many columns take to multiply it.
_COLUMNS_PER_COPIED_ROW = 150
#: Rows in a band of tiles. A wave of tiles is then about square.
_BAND_ROWS = 2048
#: A right operand of this size stays in L2, so a narrow band does better by storing in order.
_CACHED_BYTES = 12 << 20
#: Over this many waves neighbouring SMs drift apart, and no longer load the same lines together.
#: Small tiles then wait for L2, unless a cluster shares an operand.
_WAVES_FOR_CLUSTERS, _ADRIFT = 16, 1.25
#: Tiles that cost more than this wait for rows that straddle lines of the cache. Each takes as
#: long as so many sums. A cluster loads fewer, but takes longer to start.
_BOUND_BY_LOADS, _LOADED_ROW, _CLUSTER_START = 1.2, 76, 24_000
#: Adding atomically to a result beyond this size reads and writes memory, not the cache.
_CACHED_SUMS_BYTES = 32 << 20
#: How many blocks may share a tile's k, and the part of the SMs that such clusters can fill.
SLICES = {2: 1.0, 3: 0.9, 4: 0.9}
#: After more waves, a shorter last one saves too little to repay a second launch.
_MOST_WAVES_FOR_SLICES = 20
#: Neighbouring SMs mostly load the same lines, but slices do not, and a row then takes this long.
_UNSHARED_ROW = 105
#: In the sums of a step that take as long: a second launch, and adding the slices up.
_LAUNCH = 400_000
_GATHERING, _GATHERING_A_SUM = 50_000, 8


@dataclass(frozen=True)
class Tiling:
    """`m` by `n` is a block's tile of each product. hopper.cuh explains the rest."""

    m: int
    n: int
    ping_pong: bool
    cluster: int = 1
    band: int = 8
    ahead: int = 1
    slices: int = 1
    #: If set, so many tiles, which make full waves, are not sliced. A second launch has the rest.
    whole_tiles: int = 0
    #: Whether wgmma takes the right operand first, which lets `m` be any multiple of 16.
    swapped: bool = False

    def __str__(self) -> str:
        ping_pong = ", ping-pong" if self.ping_pong else ""
        cluster = f", clusters of {self.cluster}" if self.cluster > 1 else ""
        slices = f", k in {self.slices} slices" if self.slices > 1 else ""
        slices += " in the last wave" * bool(slices and self.whole_tiles)
        swapped = ", operands swapped" * self.swapped
        return f"{self.m} x {self.n} tiles{swapped}{ping_pong}{cluster}{slices}"


def choose(
    problems: Sequence[Problem], routes: tuple[Route, ...], rows: float, options: Options
) -> Tiling:
    """For problems that share tiles. All but their widths and epilogues are the first one's."""
    hardware, problem = options.hardware, problems[0]
    batch, widths = estimate(problem.extents[0]), [estimate(x.extents[2]) for x in problems]

    def tiles(tiling: Tiling) -> float:
        across = sum(math.ceil(width / tiling.n) for width in widths)
        return batch * math.ceil(rows / (tiling.m * tiling.cluster)) * across

    def waves(tiling: Tiling) -> int:
        return math.ceil(tiles(tiling) / (hardware.sm_count // tiling.cluster))

    is_sliceable, is_grouped = can_slice(problem, options), problem.kernel.live is not TRUE
    can_share = all(route is Route.MAPPED for route in routes[1:]) and hardware.sm_count > 1
    can_share = can_share and not problem.scales and not is_grouped

    def forms(tiling: Tiling) -> Iterator[Tiling]:
        is_long = waves(tiling) >= _WAVES_FOR_CLUSTERS
        if is_long and can_share and (tiling.ping_pong or problem.kernel.reduces_pieces):
            yield replace(tiling, cluster=2, band=max(tiling.band // 2, 1))
        if can_share and waves(tiling) == 1 and _waits_for_loads(tiling, problem, routes, rows):
            yield replace(tiling, cluster=2, band=max(tiling.band // 2, 1))
        yield tiling
        last_wave = tiles(tiling) % hardware.sm_count
        ahead = int(tiles(tiling) - last_wave)
        if is_long and problem.kernel.reduces_pieces:
            return  # Clusters that share an operand save more than a shorter last wave.
        if waves(tiling) > _MOST_WAVES_FOR_SLICES or tiling.swapped:
            return
        for count, share in SLICES.items() if problem.extents[1].constant or not ahead else ():
            is_deep = estimate(problem.extents[3]) >= count * problem.depth
            if is_sliceable and is_deep and 0 < last_wave * count <= share * hardware.sm_count:
                yield replace(tiling, slices=count, whole_tiles=ahead)

    def time(tiling: Tiling) -> float:
        if not tiling.whole_tiles:
            return _time(tiling, problem, routes, rows, waves(tiling))
        full = _time(replace(tiling, slices=1), problem, routes, rows, waves(tiling) - 1)
        return full + _LAUNCH + _time(tiling, problem, routes, rows, 1)

    whole = list(_candidates(problem, routes, rows, sum(widths)))
    if by_columns := [x for x in whole if _adds_by_columns(problem, x)]:
        widest = max(by_columns, key=lambda x: (x.n, x.m))
        return replace(widest, band=max(math.ceil(batch * math.ceil(rows / widest.m)), 1))
    if _can_swap(problem, routes, options):
        whole += _swapped_candidates(problem, rows, sum(widths))
    best = min((x for tiling in whole for x in forms(tiling)), key=time)
    # The live tiles of all batches are in one list, so a band may span batches.
    if is_grouped and batch > 1 and _has_weights_per_batch(problem):
        return replace(best, band=min(best.band, max(math.ceil(rows / best.m), 1)))
    return best


def _waits_for_loads(
    tiling: Tiling, problem: Problem, routes: tuple[Route, ...], rows: float
) -> bool:
    cost = _cost(tiling, problem)
    right = problem.rights[0]
    straddles = right.strided is not None and right.strided.pitch.factor % (right.depth // 2) > 0
    is_small = _BOUND_BY_LOADS < cost < math.inf
    return straddles and is_small and routes[0] is Route.MAPPED and rows > tiling.m


def _adds_by_columns(problem: Problem, tiling: Tiling) -> bool:
    """Whether all tiles of a column should come first, so that what they add to stays cached.

    The left operand is then read again for each column of tiles.
    """
    added = [store.tensor for store in problem.kernel.stores if store.onto is not None]
    total = sum(estimate(tensor.size) * tensor.itemsize for tensor in added)
    _, _, n, k = map(estimate, problem.extents)
    is_shallow = k * LINE_BYTES / problem.depth < 4 * tiling.n
    return is_shallow and total * tiling.n / max(n, 1) <= _CACHED_SUMS_BYTES < total


def can_slice(problem: Problem, options: Options) -> bool:
    return options.hardware.has_wgmma and problem.uses_tensor_cores and _is_plain(problem, options)


def _is_plain(problem: Problem, options: Options) -> bool:
    """Whether all of its tiles take the same steps, and only M may vary between calls."""
    is_static = all(extent.constant for extent in (problem.extents[0], *problem.extents[2:]))
    return is_static and not (options.is_linked or problem.scales or skips_work(problem))


def _has_weights_per_batch(problem: Problem) -> bool:
    """Not so where a batch looks its weights up: its neighbours then mostly find the same."""
    batch = problem.kernel.axes[0]
    loads = find(Load, [right.value for right in problem.rights])
    lookups = find(Load, [load.offset for load in loads])
    return any(batch in load.free for load in loads) and not any(batch in x.free for x in lookups)


def _candidates(
    problem: Problem, routes: tuple[Route, ...], rows: float, n: float
) -> Iterator[Tiling]:
    parts, band_rows = len(problem.rights), _band_rows(problem, n)
    for m, width, ping_pong in TILES:
        sums = m * width // (128 if ping_pong else 256)
        # Loaders that compute keep their registers, and fp8 needs a second set of sums.
        is_cramped = (Route.COMPUTED in routes and sums > 64) or (problem.scales and width > 128)
        # How many tiles are live is not known here, and wide ones share out badly when few are.
        is_coarse = problem.kernel.live is not TRUE and m == 64 and width > 128
        if (
            width % (64 * parts) == 0
            and (m == 64 or rows > 64)
            and not is_cramped
            and not is_coarse
        ):
            ahead = _steps_ahead(problem, routes) if m == 64 else 1
            yield Tiling(m, width // parts, ping_pong, band=band_rows // m, ahead=ahead)


def _can_swap(problem: Problem, routes: tuple[Route, ...], options: Options) -> bool:
    """The height is fitted to M, and TMA must be free to load any number of rows."""
    rows, left = problem.extents[1].constant or 0, problem.left
    is_mapped = {*routes} == {Route.MAPPED} and left.is_k_major and left.strided is not None
    return rows > 64 and is_mapped and _is_plain(problem, options)


def _swapped_candidates(problem: Problem, rows: float, n: float) -> Iterator[Tiling]:
    parts, band_rows = len(problem.rights), _band_rows(problem, n)
    for (width, ping_pong), most in _SWAPPED_TILES.items():
        is_whole = width % (parts * (64 if ping_pong else 128)) == 0
        for m in range(80, most + 1, 16):
            if is_whole and (m, width, ping_pong) not in TILES:
                band = math.ceil(band_rows / m)
                yield Tiling(m, width // parts, ping_pong, band=band, swapped=True)


def _band_rows(problem: Problem, n: float) -> int:
    row_bytes = estimate(problem.extents[3]) * LINE_BYTES / problem.depth
    return _BAND_ROWS if len(problem.rights) * n * row_bytes > _CACHED_BYTES else _BAND_ROWS // 8


def _cost(tiling: Tiling, problem: Problem) -> float:
    """As in `TILES`."""
    m, width = tiling.m, tiling.n * len(problem.rights)
    if tiling.swapped:
        return max(_SWAPPED_COST, _LEFT_ROW / width + _RIGHT_ROW / m)
    return TILES[m, width, tiling.ping_pong]


def _steps_ahead(problem: Problem, routes: tuple[Route, ...]) -> int:
    """Loaders that compute wait for their loads, so they start as many as registers allow."""
    pairs = zip(problem.operands, routes, strict=True)
    loads = find(Load, [operand.value for operand, route in pairs if route is Route.COMPUTED])
    if not loads:
        return 1
    return 4 if sum(map(bytes_per_step, heaviest(loads))) <= 1 else 2


def _time(
    tiling: Tiling, problem: Problem, routes: tuple[Route, ...], rows: float, waves: int
) -> float:
    width = tiling.n * len(problem.rights)
    step = tiling.m * width * _cost(tiling, problem)
    if rows <= 64:
        step = 128 * (width + 8)  # The weights' bytes set the pace.
    elif problem.scales and tiling.ping_pong:
        step *= 1.4  # With one warpgroup multiplying, nothing hides the scaling.
    elif tiling.ping_pong and tiling.cluster == 1 and waves >= _WAVES_FOR_CLUSTERS:
        step *= _ADRIFT
    elif waves == 1 and _waits_for_loads(tiling, problem, routes, rows):
        loaded = tiling.m + width / tiling.cluster
        step = max(tiling.m * width * _BOUND_BY_LOADS, loaded * _LOADED_ROW)
    if tiling.slices > 1:
        step = max(step, (min(tiling.m, rows) + width) * _UNSHARED_ROW)
    tile_rows = zip((min(tiling.m, rows), tiling.n, tiling.n), routes, strict=False)
    copied = sum(count for count, route in tile_rows if route is not Route.MAPPED)
    main = math.ceil(estimate(problem.extents[3]) / problem.depth) * max(
        step, copied * _COLUMNS_PER_COPIED_ROW
    )

    main += _CLUSTER_START * (tiling.cluster > 1 and waves == 1)
    if tiling.slices > 1:
        sums = (1 - 1 / tiling.slices) * min(tiling.m, rows) * width
        main = main / tiling.slices + _GATHERING + _GATHERING_A_SUM * sums

    nodes = postorder(problem.kernel.roots, lambda node: isinstance(node, Reduce))
    # Acting on the test for padding counts as one more.
    ops = sum(isinstance(node, Op) for node in nodes) + (problem.kernel.live is not TRUE)
    epilogue = tiling.m * width * (_STORE_STEPS + _OP_STEPS * ops)
    if not tiling.ping_pong:
        return waves * (main + epilogue)
    # One warpgroup alone takes longer over an epilogue, but only the last one shows.
    epilogue *= 1.5
    main += _UNHIDDEN_REDUCING * epilogue * problem.kernel.reduces_pieces
    return main + (waves - 1) * max(main, (main + epilogue) / 2) + epilogue
