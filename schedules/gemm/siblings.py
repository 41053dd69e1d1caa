"""Products of one input in one launch, with the kernels just before and after them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from relax_fuse.emit.launch import Launch, when
from relax_fuse.emit.vectors import aligned_variant
from relax_fuse.ir.axes import is_contiguous, power_of_two_at_least
from relax_fuse.ir.index import Axis, Role, as_index, exact_quotient
from relax_fuse.ir.node import find
from relax_fuse.ir.value import less
from relax_fuse.kinds.gemm import GemmKernel, is_operand
from relax_fuse.kinds.kernel import Kernel
from relax_fuse.kinds.siblings import InTwoSteps, SiblingKernel
from relax_fuse.target.options import Options

from ..pointwise import schedule_pointwise
from ..row import schedule_row
from . import schedule_beyond, schedule_thin_ranges
from .hopper import can_share_tiles
from .problem import Problem, read_problem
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

    launches = schedule_thin_ranges(problems, ends, options, thin)
    if kernel.for_tiles:
        launches += _in_two_steps(kernel.for_tiles, max(ends, default=0), options)
    else:
        launches += schedule_beyond(problems, max(ends, default=0), options)
    if not prologue or rows.hi <= held:
        return launches
    apart = [replace(x, scratch=tuple(prologue.outputs)) for x in schedule_row(prologue, options)]
    return [*when(less(as_index(held), rows), apart), *launches]


def _in_two_steps(steps: InTwoSteps, least: int, options: Options) -> list[Launch]:
    """For more than `least` rows, where tiles want a weight's columns in order."""
    problems = [read_problem(product, options) for product in steps.products]
    if not (products := schedule_beyond(problems, least, options)):
        return []
    followers = [schedule_pointwise(follower, options) for follower in steps.followers]
    return [
        *(replace(x, scratch=(*x.scratch, *steps.between)) for x in products),
        *when(less(as_index(least), problems[0].extents[1]), followers),
    ]
