"""Which products are thin, and how their columns and terms are dealt out. Tuned on an H200."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from relax_fuse.emit.vectors import bytes_per_step, heaviest
from relax_fuse.ir import dtypes
from relax_fuse.ir.axes import estimate, power_of_two_at_most
from relax_fuse.ir.index import ONE
from relax_fuse.ir.node import find
from relax_fuse.ir.value import Load
from relax_fuse.target.hardware import VECTOR_BYTES, Hardware
from relax_fuse.target.options import Options

from .hopper import can_share_tiles
from .operands import Operand
from .packing import skips_work
from .problem import Problem

#: Beyond this, loading the left operand for each few columns costs more than tiles do. Unpacking
#: weights into tiles costs more still, so that those stay thin for longer.
_MOST_ROWS, _MOST_ROWS_IF_PACKED = 16, 64
#: The limit where there are so many columns that wgmma's tiles keep most SMs busy.
_MOST_ROWS_BESIDE_TILES, _COLUMNS_FOR_EACH_SM = 8, 24
#: One product of a batch must be this large, or a block would be mostly idle.
_FEWEST_WEIGHTS_IF_BATCHED = 1 << 16
#: A symbolic M gets a kernel for each of several ranges only with this many weights.
_FEWEST_WEIGHTS_FOR_RANGES = 1 << 20
_DEEP = 8192
_ROW_RANGES = (2, 16, 64)
_MOST_TERMS_IN_A_VECTOR = 32
#: Threads that fill an SM at 128 registers each.
_RESIDENT_THREADS = 512


@dataclass(frozen=True)
class ThinTiling:
    """thin.cuh explains teams and groups."""

    teams: int
    #: A thread's columns of each product, and its groups of rows.
    own: int
    groups: int
    rows_per_group: int
    #: In a step a thread takes this many vectors of each column, of `lanes` terms each.
    vectors: int
    lanes: int
    #: A block's warps lie side by side along n, and take slices of k.
    across: int = 1
    slices: int = 1
    #: The blocks of a cluster take slices of k too.
    cluster: int = 1

    @property
    def rows(self) -> int:
        return self.groups * self.rows_per_group

    @property
    def columns(self) -> int:
        return self.across * self.teams * self.own

    @property
    def depth(self) -> int:
        """The terms of one warp's step."""
        return 32 // self.teams * self.vectors * self.lanes

    @property
    def threads(self) -> int:
        return 32 * self.across * self.slices

    def shared_bytes(self, problem: Problem) -> int:
        pitch = len(problem.rights) * self.columns + 1
        return self.slices * self.rows * pitch * dtypes.itemsize(sum_dtype(problem))

    def __str__(self) -> str:
        return f"{self.rows} x {self.columns} tiles, k in {self.slices * self.cluster} slices"


def is_on_tensor_cores(problem: Problem) -> bool:
    return problem.uses_tensor_cores and problem.dtype != "float32"


def sum_dtype(problem: Problem) -> str:
    return problem.products[0].dtype if is_on_tensor_cores(problem) else problem.dtype


def row_ranges(problems: Sequence[Problem], options: Options) -> list[int]:
    """The upper ends of the ranges of M for which these have a thin kernel."""
    most = min(_most_rows(problem, options) for problem in problems)
    if _fill_with_tiles(problems, options):
        most = min(most, _MOST_ROWS_BESIDE_TILES)
    if (rows := problems[0].extents[1].constant) is not None:
        return [rows] if 0 < rows <= most else []
    is_large = sum(map(_weights, problems)) >= _FEWEST_WEIGHTS_FOR_RANGES
    ends = {min(end, most) for end in (_ROW_RANGES if is_large else [_MOST_ROWS])}
    return sorted(end for end in ends if end >= max(problems[0].extents[1].factor, 1))


def _fill_with_tiles(problems: Sequence[Problem], options: Options) -> bool:
    columns = sum(len(x.rights) * estimate(x.extents[0] * x.extents[2]) for x in problems)
    is_wide = columns >= _COLUMNS_FOR_EACH_SM * options.hardware.sm_count
    return is_wide and is_on_tensor_cores(problems[0]) and can_share_tiles(problems, options)


def _most_rows(problem: Problem, options: Options) -> int:
    batch, _, n, k = problem.extents
    is_layer = bool(n.constant and k.constant) and not problem.scales and not skips_work(problem)
    if not is_layer or options.is_linked or options.hardware.warp_size != 32:
        return 0
    # Windows and concatenations are better packed, and a few deep columns split over the GPU.
    is_deep = k.hi >= _DEEP and k.hi > 64 * n.hi
    if is_deep or any(load.mask.free for load in weight_loads(problem)):
        return 0
    if batch is not ONE and _weights(problem) < _FEWEST_WEIGHTS_IF_BATCHED:
        return 0
    is_packed = is_on_tensor_cores(problem) and _is_packed(problem)
    return _MOST_ROWS_IF_PACKED if is_packed else _MOST_ROWS


def _weights(problem: Problem) -> float:
    return len(problem.rights) * math.prod(map(estimate, problem.extents[2:]))


def weight_loads(problem: Problem) -> list[Load]:
    """The loads that make up the traffic of the right operands."""
    loads = find(Load, [right.value for right in problem.rights])
    return [load for load in heaviest(loads) if isinstance(load, Load)]


def _bytes_per_weight(problem: Problem) -> float:
    return min(map(bytes_per_step, weight_loads(problem)), default=dtypes.itemsize(problem.dtype))


def _is_packed(problem: Problem) -> bool:
    return _bytes_per_weight(problem) < dtypes.itemsize(problem.dtype)


def _runs_along_k(problem: Problem) -> bool:
    """In memory, whichever way a tile would have to."""
    right = problem.rights[0]
    return Operand.of(right.value, right.rows, right.k).is_k_major


def choose(
    problems: Sequence[Problem], rows: int, hardware: Hardware, *, has_prologue: bool
) -> list[ThinTiling]:
    """For products that share a launch, and so its block and its cluster.

    Every block repeats a prologue, so with one the blocks are wider, most of all where unpacking
    the weights leaves no instructions to spare.
    """
    tilings = [_for_a_warp(problem, rows) for problem in problems]

    def tiles() -> float:
        return sum(
            estimate(p.extents[0])
            * math.ceil(rows / t.rows)
            * math.ceil(estimate(p.extents[2]) / t.columns)
            for p, t in zip(problems, tilings, strict=True)
        )

    while tiles() < 0.9 * hardware.sm_count and tilings != (
        narrower := list(map(_narrower, problems, tilings))
    ):
        tilings = narrower
    depth = max(estimate(problem.extents[3]) for problem in problems)
    steps = power_of_two_at_most(depth / min(tiling.depth for tiling in tilings))
    is_heavy = any(map(_is_heavy, problems, tilings))
    per_sm = tiles() / hardware.sm_count
    slices = min(steps, 16 if per_sm <= 1 and not is_heavy else 8)
    is_packed = any(map(_is_packed, problems))
    if per_sm > 4 and (is_packed or rows > 8):
        slices = min(slices, 4)
    wide = 4 if not has_prologue else 8 * slices if is_packed else 8
    across = power_of_two_at_most(min(per_sm / 1.4, wide / slices))
    slices = min(slices, 8 // across) if across > 1 else slices
    in_one = max(
        replace(t, across=across).shared_bytes(p) for p, t in zip(problems, tilings, strict=True)
    )
    slices = min(slices, power_of_two_at_most(hardware.shared_bytes / 3 / in_one))
    spare = min(1.1 / per_sm, steps / slices, 8) if hardware.has_clusters else 1
    cluster = power_of_two_at_most(spare)
    return [replace(x, across=across, slices=slices, cluster=cluster) for x in tilings]


def blocks_per_sm(problem: Problem, tiling: ThinTiling) -> int:
    threads = _RESIDENT_THREADS // (2 if _is_heavy(problem, tiling) else 1)
    return max(threads // tiling.threads, 1)


def _is_heavy(problem: Problem, tiling: ThinTiling) -> bool:
    """Whether a thread needs more than 128 registers."""
    own, terms = len(problem.rights) * tiling.own, tiling.vectors * tiling.lanes
    sums = own * tiling.groups * (2 if is_on_tensor_cores(problem) else 1)
    operands = own * _bytes_per_weight(problem) + tiling.groups * dtypes.itemsize(problem.dtype)
    return sums + terms * operands / 4 > 100


def _for_a_warp(problem: Problem, rows: int) -> ThinTiling:
    parts, size = len(problem.rights), _bytes_per_weight(problem)
    on_tensor_cores = is_on_tensor_cores(problem)
    if not _runs_along_k(problem):
        teams, lanes = 8, VECTOR_BYTES // dtypes.itemsize(problem.dtype)
        own = int(min(VECTOR_BYTES / size, 8))
    else:
        teams = 2 if rows <= 2 or not on_tensor_cores else 4 if rows <= 8 else 8
        lanes = int(min(VECTOR_BYTES / size, _MOST_TERMS_IN_A_VECTOR))
        own = (8 if _is_packed(problem) else 2 if teams == 8 and parts == 1 else 4) // parts
    # An instruction takes two words of terms from each thread.
    lanes = max(lanes, 4, 8 // dtypes.itemsize(problem.dtype))
    per_group = teams if on_tensor_cores else 1
    groups = min(math.ceil(rows / per_group), 4 if on_tensor_cores else 8)
    return _with_vectors(problem, ThinTiling(teams, own, groups, per_group, 1, lanes))


def _narrower(problem: Problem, tiling: ThinTiling) -> ThinTiling:
    if len(problem.rights) * tiling.own <= 2 or not _runs_along_k(problem):
        return tiling
    return _with_vectors(problem, replace(tiling, own=tiling.own // 2))


def _with_vectors(problem: Problem, tiling: ThinTiling) -> ThinTiling:
    """As many as registers hold. Weights that are unpacked need more of them."""
    size, own = _bytes_per_weight(problem), len(problem.rights) * tiling.own
    weights, left = own * size, tiling.groups * dtypes.itemsize(problem.dtype)
    in_flight = (
        256 if not _is_packed(problem) and (tiling.groups == 1 or tiling.teams == 8) else 128
    )
    needed = estimate(problem.extents[3]) / replace(tiling, vectors=1).depth
    most = min(in_flight / (weights * tiling.lanes), 128 / (left * tiling.lanes), needed, 4)
    return replace(tiling, vectors=power_of_two_at_most(most))
