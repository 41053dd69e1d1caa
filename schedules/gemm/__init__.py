"""The one GEMM: a main loop for each GPU generation, and hooks that all of them share."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from relax_fuse.emit.launch import Launch, when
from relax_fuse.ir.axes import estimate, size
from relax_fuse.ir.index import ONE, ZERO, Index, as_index
from relax_fuse.ir.node import Rewriter
from relax_fuse.ir.value import FALSE, TRUE, Const, Tensor, Value, const, less, op
from relax_fuse.kinds.gemm import GemmKernel
from relax_fuse.kinds.kernel import Kernel
from relax_fuse.kinds.matrix_vector import as_product
from relax_fuse.kinds.pointwise import PointwiseKernel
from relax_fuse.kinds.row import RowKernel
from relax_fuse.kinds.siblings import SiblingKernel
from relax_fuse.target.options import Options

from ..pointwise import schedule_pointwise
from ..row import schedule_row
from . import hopper_tiles
from .ampere import schedule_ampere
from .checks_ahead import split_checks
from .hopper import can_share_tiles, schedule_hopper
from .one_row import may_be_one_row, schedule_one_row
from .packing import pack_operands, pack_weights
from .pieces import through_scratch
from .plain import schedule_plain
from .problem import FEW_ROWS, Problem, read_problem
from .split_k import split_k
from .thin import schedule_thin
from .thin_tiles import row_ranges

#: A symbolic M gets a kernel for each of these ranges: its upper end, and the M to tune for.
_ROW_RANGES = ((FEW_ROWS, 32), (512, 256), (None, 4096))
#: With fewer columns or terms than this, a row kernel has the better layouts.
SHORTEST_SIDE = 256


def schedule_gemm(kernel: GemmKernel, options: Options, *, is_main: bool = True) -> list[Launch]:
    fills = [_fill(s.tensor, s.onto, options) for s in kernel.stores if s.onto is not None]
    problem = read_problem(kernel, options)
    ends = row_ranges([problem], options)
    thin = schedule_thin_ranges(
        [problem], ends, options, lambda x, rows: schedule_thin(x, rows, kernel.settled, options)
    )
    launches = [*fills, *thin, *schedule_beyond([problem], max(ends, default=0), options, is_main)]
    # An empty tensor has no row for an index to clamp to.
    return when(less(ZERO, kernel.outputs[0].size), launches) if fills else launches


def schedule_matrix_vector(kernel: RowKernel, options: Options) -> list[Launch]:
    """No launches unless `kernel` is a layer of a model, given one token."""
    product = as_product(kernel)
    if product is None or any(store.onto is not None for store in kernel.stores):
        return []
    problem = read_problem(product, options)
    is_layer = min(map(estimate, problem.extents[2:])) >= SHORTEST_SIDE
    if not is_layer or not row_ranges([problem], options):
        return []
    return [schedule_thin([problem], 1, kernel.settled, options)]


def schedule_thin_ranges(
    problems: Sequence[Problem],
    ends: Sequence[int],
    options: Options,
    thin: Callable[[Sequence[Problem], int], Launch],
) -> list[Launch]:
    """For each range of M, the thin kernel for its upper end."""
    if not ends:
        return []
    rows = problems[0].extents[1]
    storing, scratch, after = through_scratch(problems, ends[-1], options)
    launches = [
        launch
        for least, most in itertools.pairwise([0, *ends])
        for launch in when(_is_within(rows, least, most), [thin(storing, most)])
    ]
    launches = [replace(x, scratch=(*x.scratch, *scratch)) for x in launches]
    return [*launches, *when(_is_within(rows, 0, ends[-1]), after)]


def _is_within(rows: Index, least: int, most: int | None) -> Value:
    is_beyond = less(as_index(least), rows)
    return op("logical_and", is_beyond, less(rows, as_index(most + 1))) if most else is_beyond


def schedule_beyond(
    problems: Sequence[Problem], least: int, options: Options, is_main: bool = True
) -> list[Launch]:
    """The launches for more than `least` rows."""
    if (is_beyond := _is_within(problems[0].extents[1], least, None) if least else TRUE) is FALSE:
        return []
    if len(problems) > 1 and can_share_tiles(problems, options):
        return when(is_beyond, _on_hopper(problems, least, options, is_main))
    return when(is_beyond, [x for one in problems for x in _alone(one, least, options, is_main)])


def splitting(problem: Problem, options: Options) -> tuple[GemmKernel, Kernel] | None:
    """The two kernels that tiles would make of it, if they would."""
    fewest = max(hopper_tiles.SLICES) + 1 if hopper_tiles.can_slice(problem, options) else 2
    return None if options.is_linked else split_k(problem, options.hardware, fewest)


def _alone(problem: Problem, least: int, options: Options, is_main: bool) -> list[Launch]:
    if (split := splitting(problem, options)) is None:
        return _unsplit(problem, least, options, is_main)
    parts, total = split
    products = _unsplit(read_problem(parts, options), least, options, is_main)
    is_rows = isinstance(total, RowKernel)
    return [
        *(replace(x, scratch=(*x.scratch, *parts.outputs)) for x in products),
        *(schedule_row(total, options) if is_rows else [schedule_pointwise(total, options)]),
    ]


def _unsplit(problem: Problem, least: int, options: Options, is_main: bool) -> list[Launch]:
    kernel, has_terms = problem.kernel, less(ZERO, problem.extents[3])
    launches = when(has_terms, _by_rows(problem, least, options, is_main))
    if (is_empty := op("logical_not", has_terms)) is not FALSE:
        zeros = {product: const(0, product.dtype) for product in kernel.products}
        epilogue = PointwiseKernel(
            kernel.axes, kernel.rewritten(Rewriter(zeros)).stores, kernel.ops
        )
        launches += when(is_empty, [schedule_pointwise(epilogue, options)])
    return launches


def _fill(tensor: Tensor, value: Const, options: Options) -> Launch:
    return schedule_pointwise(PointwiseKernel.filling(tensor, lambda _: value), options)


def _by_rows(problem: Problem, least: int, options: Options, is_main: bool) -> list[Launch]:
    tiled = _tiled(problem, least, options, is_main)
    if least or not (is_main and may_be_one_row(problem)):
        return tiled
    rows = problem.extents[1]
    is_one = op("logical_and", less(ZERO, rows), less(rows, as_index(2)))
    return [*when(is_one, [schedule_one_row(problem, options)]), *when(less(ONE, rows), tiled)]


def _tiled(problem: Problem, least: int, options: Options, is_main: bool) -> list[Launch]:
    if not problem.uses_tensor_cores:
        return [schedule_plain(problem, options)]
    if not options.hardware.has_wgmma:
        rows = problem.extents[1]
        return _tuned(lambda m, _: [schedule_ampere(problem, m, options)], rows, least, is_main)
    packing, problem = pack_operands(problem, options)
    return [*packing, *_on_hopper([problem], least, options, is_main)]


def _on_hopper(
    problems: Sequence[Problem], least: int, options: Options, is_main: bool
) -> list[Launch]:
    launches, whole = [], SiblingKernel.of([problem.kernel for problem in problems])
    if whole.checks and not options.is_linked:
        checks, rest = split_checks(whole, options)
        launches = when(less(ZERO, size(rest.axes)), checks)
        problems = [read_problem(member, options) for member in rest.members]

    def main_loop(typical: float, above: int) -> list[Launch]:
        packing, first = pack_weights(problems[0], above, options)
        return [*packing, *schedule_hopper([first, *problems[1:]], typical, options)]

    return [*launches, *_tuned(main_loop, problems[0].extents[1], least, is_main)]


def _tuned(
    main_loop: Callable[[float, int], list[Launch]], rows: Index, least: int, is_main: bool
) -> list[Launch]:
    """`main_loop` is given the M to tune for, and one that a symbolic M is known to exceed."""
    if rows.constant is not None or not is_main:
        return main_loop(estimate(rows), 0)
    launches = []
    for most, typical in _ROW_RANGES:
        if most is None or most > least:
            launches += when(_is_within(rows, least, most), main_loop(typical, least))
            least = most or least
    return launches
