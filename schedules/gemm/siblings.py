"""Products of one input in one launch, with the kernels just before and after them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from relax_fuse.emit.launch import Launch, when
from relax_fuse.emit.vectors import aligned_variant
from relax_fuse.ir.axes import is_contiguous, power_of_two_at_least
from relax_fuse.ir.index import ONE, Axis, Role, as_index, exact_quotient
from relax_fuse.ir.node import find
from relax_fuse.ir.value import TRUE, Tensor, less
from relax_fuse.kinds.gemm import GemmKernel, is_operand
from relax_fuse.kinds.kernel import Kernel
from relax_fuse.kinds.row import RowKernel
from relax_fuse.kinds.siblings import InTwoSteps, SiblingKernel
from relax_fuse.target.options import Options

from ..pointwise import schedule_pointwise
from ..row import schedule_row
from ..windows.slides import find_windows
from . import SHORTEST_SIDE, schedule_beyond, schedule_thin_ranges, splitting
from .hopper import can_share_tiles
from .problem import FEW_ROWS, Problem, read_problem
from .tails import Tails, can_be_tails
from .thin import Prologue, schedule_thin
from .thin_tiles import choose, row_ranges, weight_loads

#: Every block repeats a prologue, beside the weights that it holds in registers. That is as quick
#: as a launch of its own up to this many terms, in all and for each thread.
_LARGEST_PROLOGUE, _LARGEST_SHARE = 8192, 32


def can_share_launch(
    members: Sequence[GemmKernel], prologue: Kernel | None, options: Options
) -> bool:
    """Whether they would be one launch at some sizes."""
    if any(store.onto is not None for member in members for store in member.stores):
        return False
    problems = [read_problem(member, options) for member in members]
    if prologue:
        # Pieces are reduced by a later launch, which cannot see what each block has made.
        is_wanted_later = any(
            use.tensor in prologue.outputs and not is_operand(use)
            for member in members
            for use in (member.loads if member.reduces_pieces else ())
        )
        return not is_wanted_later and bool(_held_rows(prologue, problems, options))
    return bool(row_ranges(problems, options)) or can_share_tiles(problems, options)


def can_join_steps(members: Sequence[GemmKernel], steps: InTwoSteps, options: Options) -> bool:
    """Whether `members` have a thin kernel, and neither form loses its vectors by it."""
    problems = [read_problem(member, options) for member in members]
    has_variants = any(map(aligned_variant, (*steps.products, *steps.followers)))
    return (
        not has_variants
        and all(map(_loads_vectors, problems))
        and bool(row_ranges(problems, options))
    )


def can_take_tails(
    members: Sequence[GemmKernel], tails: Sequence[Kernel], in_tiles: bool, options: Options
) -> bool:
    """Whether, at some sizes, one launch of few rows would store all that `members` do.

    It must be one of tiles if `in_tiles`, and else may be thin.
    """
    problems = [read_problem(member, options) for member in members]
    rows, columns = problems[0].extents[1], sum(x.extents[2].hi * len(x.rights) for x in problems)
    if not all(map(_is_plain_layer, problems)) or not can_be_tails(tails, rows, columns, options):
        return False
    if not in_tiles and (rows is ONE or rows.constant is None or row_ranges(problems, options)):
        return bool(row_ranges(problems, options))
    is_one_launch = len(problems) == 1 or can_share_tiles(problems, options)
    is_tiled = all(x.uses_tensor_cores and not splitting(x, options) for x in problems)
    return is_one_launch and is_tiled and (rows.constant or 0) <= FEW_ROWS


def _is_plain_layer(problem: Problem) -> bool:
    kernel, (batch, m, n, k) = problem.kernel, problem.extents
    return (
        batch is ONE
        and min(n.constant or 0, k.constant or 0) >= (SHORTEST_SIDE if m is ONE else 1)
        and kernel.live is TRUE
        and all(store.onto is None for store in kernel.stores)
        and not (kernel.reduces_pieces or aligned_variant(kernel) or find_windows(kernel))
    )


def _loads_vectors(problem: Problem) -> bool:
    axes = problem.left.k, problem.kernel.axes[2]
    return all(any(is_contiguous(x.offset, axis) for axis in axes) for x in weight_loads(problem))


def _held_rows(prologue: Kernel, problems: Sequence[Problem], options: Options) -> int:
    """The largest M for which each block makes the left operand."""
    ends = row_ranges(problems, options)
    return max(takewhile(lambda rows: _fits(prologue, problems, rows, options), ends), default=0)


def _fits(prologue: Kernel, problems: Sequence[Problem], rows: int, options: Options) -> bool:
    (row,), (result,) = prologue.axes, prologue.outputs
    if row.extent is not problems[0].extents[1] or rows > 16 or result.itemsize > 4:
        return False
    columns = [x.extent for x in find(Axis, prologue.roots) if x.role is Role.COLUMN]
    lengths = [x and x.constant for x in (*columns, exact_quotient(result.size, row.extent))]
    threads = choose(problems, rows, options.hardware, has_prologue=True)[0].threads
    terms = min(_LARGEST_PROLOGUE, _LARGEST_SHARE * max(threads, 64))
    longest = terms // power_of_two_at_least(rows)
    if not all(length and length <= longest for length in lengths):
        return False
    # The sums need room beside it.
    return Prologue(prologue, rows).shared_bytes <= options.hardware.shared_bytes // 2


def schedule_siblings(kernel: SiblingKernel, options: Options) -> list[Launch]:
    problems = [read_problem(member, options) for member in kernel.members]
    ends, rows = row_ranges(problems, options), problems[0].extents[1]
    prologue = kernel.prologue
    held = _held_rows(prologue, problems, options) if prologue else 0

    def thin(members: Sequence[Problem], most: int) -> Launch:
        ahead = prologue if most <= held else None
        return schedule_thin(members, most, kernel.settled, options, ahead)

    least = max(ends, default=0)
    steps = kernel.for_tiles or InTwoSteps(kernel.members, ())
    few, joined = _with_tails(
        schedule_thin_ranges(problems, ends, options, thin),
        kernel.members,
        kernel.tails,
        kernel,
        options,
    )
    after_tiles = (
        (*steps.followers, *kernel.tails) if steps.are_tails or not steps.followers else ()
    )
    tiled = _in_tiles(steps, least, kernel.settled, replace(options, has_tails=bool(after_tiles)))
    many, joined_to_tiles = _with_tails(tiled, steps.products, after_tiles, kernel, options)

    def apart(kernels: Sequence[Kernel], above: int) -> list[Launch]:
        if rows.hi <= above:
            return []
        launches = [launch for x in kernels for launch in _alone(x, options)]
        return when(less(as_index(above), rows), launches)

    ahead = apart([prologue], held) if prologue else []
    return [
        *(replace(x, scratch=tuple(x.parameters.outputs)) for x in ahead),
        *few,
        *many,
        *apart(steps.followers, max(least, joined_to_tiles)),
        *apart(kernel.tails, max(joined, joined_to_tiles)),
    ]


def _in_tiles(
    steps: InTwoSteps, least: int, settled: frozenset[Tensor], options: Options
) -> list[Launch]:
    """For more than `least` rows, where tiles want a weight's columns in order."""
    problems = [read_problem(replace(x, settled=settled), options) for x in steps.products]
    launches = schedule_beyond(problems, least, options)
    return [replace(x, scratch=(*x.scratch, *steps.between)) for x in launches]


def _with_tails(
    launches: Sequence[Launch],
    products: Sequence[GemmKernel],
    kernels: Sequence[Kernel],
    whole: SiblingKernel,
    options: Options,
) -> tuple[list[Launch], int]:
    """Also the most rows for which `kernels` have joined one of the products' `launches`."""
    if not (kernels and whole.counter):
        return list(launches), 0
    tails = Tails(tuple(kernels), whole.rows, whole.counter, options)
    stored = {tensor for product in products for tensor in product.outputs}
    reaches = [x.few_rows if stored <= {*x.parameters.outputs} else 0 for x in launches]
    joined = [tails.joined_to(x) if n else x for x, n in zip(launches, reaches, strict=True)]
    return joined, max(reaches, default=0)


def _alone(kernel: Kernel, options: Options) -> list[Launch]:
    if isinstance(kernel, RowKernel):
        return schedule_row(kernel, options)
    return [schedule_pointwise(kernel, options)]
