"""How a row kernel spreads its threads over rows and columns."""

from __future__ import annotations

import math
from dataclasses import dataclass

from relax_fuse.emit.vectors import bytes_per_step, footprint, heaviest, lane_count
from relax_fuse.ir.axes import estimate, is_contiguous, power_of_two_at_least, power_of_two_at_most
from relax_fuse.ir.index import Axis, Index, Remainder, Role, Var, as_index
from relax_fuse.ir.node import find
from relax_fuse.ir.value import Load, Reduce
from relax_fuse.kinds.kernel import Kernel, Store
from relax_fuse.plan.split import likely_rows, repays_a_cluster
from relax_fuse.target.options import Options

from .rounds import followers_of_peaks, rounds_of

BLOCK_THREADS = 128
#: What a thread holds of a row where its team may be of any size.
ELEMENTS_PER_THREAD = 16
_MOST_ELEMENTS_PER_THREAD = 64
_MOST_THREADS = 1024
#: Beyond this, few blocks fit on an SM, and it idles while they wait at their barriers.
_LARGEST_QUICK_TEAM = 256
_THREADS_PER_SM = 1024
_LONG_ROW = 8192
#: Streamed rows share an SM while they are short enough for L2 to keep them between passes.
_STREAMING_TEAM, _SHARING_VECTORS = 512, 10_000
#: A shorter row does not repay treating its ends apart.
_SHORTEST_PEELED = 1024
#: What a thread of a cluster holds, and the threads of a block, until the row needs more.
_CLUSTER_ELEMENTS, _CLUSTER_THREADS = 40, 256
_MOST_BLOCKS, _MOST_CLUSTER_THREADS = 8, 512
_ALIGNED = as_index(1 << 10)


@dataclass(frozen=True)
class Layout:
    """A block is `teams` teams of `team` threads, and a team works on `row_lanes` rows.

    Where neighbours in memory belong to different rows, `is_across`, so do neighbouring threads.
    """

    team: int
    teams: int
    row_lanes: int
    is_across: bool
    #: What a symbolic row is known not to exceed; None if it may be of any length.
    longest: int | None = None
    #: A team that is spread over several blocks is a cluster, and has them to itself.
    blocks: int = 1
    #: The most vectors that a thread may hold, if that is less than `held_vectors`.
    room: int | None = None

    @property
    def threads(self) -> int:
        return self.team * self.teams // self.blocks


def choose_layout(kernel: Kernel, column: Var, longest: int | None, options: Options) -> Layout:
    """`column` is the longest of the kernel's column axes."""
    if runs_across(kernel, column):
        return _across_layout(kernel, column, options)
    return _cluster_layout(kernel, column, options) or _along_layout(
        kernel, column, longest, options
    )


def runs_across(kernel: Kernel, column: Var) -> bool:
    """Whether most of the traffic is contiguous from row to row, rather than along a row."""
    (row,) = kernel.axes
    streamed = [access for access in kernel.accesses if {row, column} <= access.offset.free]
    along, across = (
        sum(footprint(access) for access in streamed if is_contiguous(access.offset, axis))
        for axis in (column, row)
    )
    return across > along


def _cluster_layout(kernel: Kernel, column: Var, options: Options) -> Layout | None:
    """For long rows that are few, or that a cluster's registers spare a second read."""
    hardware, lanes = options.hardware, column_lanes(kernel, column)
    if options.is_linked or not repays_a_cluster(column.extent, hardware):
        return None
    vectors, rows = column.extent.hi / lanes, likely_rows(kernel.axes[0].extent, column.extent)
    room = max(int(held_vectors(lanes) / registers_per_element(kernel, column)), 1)
    each = min(max(_CLUSTER_ELEMENTS // max(lanes, 2), 1), room)
    blocks = min(math.ceil(vectors / (each * _CLUSTER_THREADS)), _MOST_BLOCKS)
    if rows * _MOST_BLOCKS <= hardware.sm_count:
        blocks, most_threads = _MOST_BLOCKS, _MOST_CLUSTER_THREADS
    else:
        most_threads = _CLUSTER_THREADS
    if (needed := math.ceil(vectors / (blocks * most_threads))) <= room:
        each = needed
    threads = math.ceil(vectors / (blocks * each * hardware.warp_size)) * hardware.warp_size
    spares_a_read = threads <= _MOST_CLUSTER_THREADS and _passes_over(kernel, column) > 1
    if not spares_a_read and rows >= hardware.sm_count:
        return None
    team = min(threads, _MOST_CLUSTER_THREADS) * blocks
    return Layout(team, 1, 1, is_across=False, blocks=blocks, room=room)


def registers_per_element(kernel: Kernel, column: Var) -> float:
    """Beside the row lies what only the stores load, such as a norm's gains."""
    early = set(find(Load, kernel.reductions))
    late = (use for use in kernel.loads if column in use.free and use not in early)
    return 1 + sum(map(bytes_per_step, late)) / 4


def _passes_over(kernel: Kernel, column: Var) -> int:
    """If it were streamed."""
    rounds = rounds_of(kernel, followers_of_peaks(kernel, [column]))
    is_stored = any(column in store.free for store in kernel.stores)
    return sum(reductions[0].axis is column for reductions in rounds) + is_stored


def _along_layout(kernel: Kernel, column: Var, longest: int | None, options: Options) -> Layout:
    rows = estimate(kernel.axes[0].extent)
    length = column.extent.constant or longest or _LONG_ROW
    lanes = column_lanes(kernel, column)
    vectors = math.ceil(length / lanes)
    row_lanes = _rows_per_team(kernel, column) if rows >= 4 * options.hardware.sm_count else 1
    team = _team_for(vectors, lanes)
    # A team reads whole cache lines where it can, and grows while the GPU has threads to spare.
    spare = options.hardware.sm_count * _THREADS_PER_SM / max(rows, 1)
    team = max(team, min(power_of_two_at_most(max(spare, 8)), power_of_two_at_most(vectors)))
    team = min(team, _MOST_THREADS // row_lanes)
    if column.extent.constant is None and longest is None:
        team = min(team, 512)
    if row_lanes > 1 and team >= 128:
        # Unpacking is bound by instructions, so fewer threads share each row's final sum.
        return Layout(team // 2, 1, row_lanes, is_across=False, longest=longest)
    return Layout(team, max(BLOCK_THREADS // team, 1), row_lanes, is_across=False, longest=longest)


def _team_for(vectors: int, lanes: int) -> int:
    """The team that holds a row with the fewest idle threads, near the preferred share each."""
    preferred = power_of_two_at_least(vectors / max(ELEMENTS_PER_THREAD // lanes, 1))
    fewest = power_of_two_at_least(vectors / held_vectors(lanes))
    largest = max(min(preferred, _LARGEST_QUICK_TEAM), fewest)
    if largest > _MOST_THREADS // 2:
        is_held = vectors <= _MOST_THREADS * held_vectors(2 * lanes)
        return _STREAMING_TEAM if not is_held and vectors <= _SHARING_VECTORS else _MOST_THREADS
    teams = [team for team in (largest, largest // 2) if team >= max(fewest, min(largest, 32))]
    return min(teams, key=lambda team: math.ceil(vectors / team) * team)


def held_vectors(lanes: int) -> int:
    """The most vectors of a row that one thread keeps in registers."""
    return max(_MOST_ELEMENTS_PER_THREAD // max(lanes, 2), 1)


def _rows_per_team(kernel: Kernel, column: Var) -> int:
    """Two where the rows share a vector that outweighs them, as int4 weights do."""
    (row,) = kernel.axes
    streamed = [access for access in kernel.accesses if column in access.offset.free]
    own = sum(bytes_per_step(access) for access in heaviest(streamed) if row in access.offset.free)
    shared = sum(bytes_per_step(access) for access in streamed if row not in access.offset.free)
    only_reduces = not any(isinstance(access, Store) for access in streamed)
    return math.gcd(2, row.extent.factor) if only_reduces and shared > own else 1


def _across_layout(kernel: Kernel, column: Var, options: Options) -> Layout:
    (row,) = kernel.axes
    lanes = min(lane_count(kernel.accesses, row.extent), 8)
    # A symbolic batch may be one, and teams cost little where the rows are long.
    is_long = estimate(column.extent) >= 256
    rows = row.extent.factor if is_long and row.extent.factor >= 128 else estimate(row.extent)
    row_vectors = max(rows / lanes, 1)
    spare = options.hardware.sm_count * _THREADS_PER_SM / row_vectors
    team = power_of_two_at_most(min(spare, estimate(column.extent) / 4, 256))
    if team == 1:
        return Layout(1, BLOCK_THREADS, lanes, is_across=True)
    teams = min(power_of_two_at_least(row_vectors), 16)
    team = max(min(team, 256 // teams), options.hardware.warp_size // teams)
    return Layout(team, teams, lanes, is_across=True)


def column_lanes(kernel: Kernel, column: Var) -> int:
    accesses = [access for access in kernel.accesses if column in access.offset.free]
    lanes = lane_count(accesses, _ALIGNED if row_start(kernel, column) else column.extent)
    # A row may lie in short runs, as a group's channels do. A vector should not straddle two.
    runs = [_run_of(access.offset, column) for access in heaviest(accesses)]
    return max((math.gcd(lanes, run) for run in runs), default=lanes)


def _run_of(offset: Index, column: Var) -> int:
    """How many neighbouring columns are neighbours in memory; 0 if there is no such limit."""
    for atom in find(Remainder, [offset]):
        if atom.numerator is column and offset.terms.get((atom,)) == 1:
            return atom.divisor.constant or 0
    return 0


def row_start(kernel: Kernel, column: Var) -> Index | None:
    """Where each row starts in memory, if its length would otherwise rule out wide accesses.

    The aligned middle of such a row is moved as vectors, and its ends one by one.
    """
    accesses = [access for access in kernel.accesses if column in access.offset.free]
    starts = {access.offset - column for access in accesses}
    columns = [axis for axis in find(Axis, kernel.roots) if axis.role is Role.COLUMN]
    if len(starts) != 1 or len(columns) != 1 or column.extent.lo < _SHORTEST_PEELED:
        return None
    (start,) = starts
    is_narrowed = lane_count(accesses, column.extent) < lane_count(accesses, _ALIGNED)
    is_plain = not (kernel.overwritten or find(Reduce, [start]))
    return start if is_narrowed and is_plain and start.free <= set(kernel.axes) else None
