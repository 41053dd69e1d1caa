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
from relax_fuse.kinds.matrix_vector import as_product
from relax_fuse.kinds.pointwise import PointwiseKernel
from relax_fuse.kinds.row import RowKernel
from relax_fuse.target.options import Options

from ..pointwise import schedule_pointwise
from ..row import schedule_row
from .ampere import schedule_ampere
from .checks_ahead import split_checks
from .hopper import schedule_hopper
from .one_row import may_be_one_row, schedule_one_row
from .packing import pack_operands
from .plain import schedule_plain
from .problem import Problem, read_problem
from .split_k import split_k
from .thin import schedule_thin
from .thin_tiles import row_ranges

#: A symbolic M gets a kernel for each of these ranges: its upper end, and the M to tune for.
_ROW_RANGES = ((64, 32), (512, 256), (None, 4096))
#: With fewer columns or terms than this, a row kernel has the better layouts.
_SHORTEST_SIDE = 256

_MainLoop = Callable[[Problem, float, Options], Launch]


def schedule_gemm(kernel: GemmKernel, options: Options, *, is_main: bool = True) -> list[Launch]:
    fills = [_fill(s.tensor, s.onto, options) for s in kernel.stores if s.onto is not None]
    problem = read_problem(kernel, options)
    ends = row_ranges([problem], options)
    thin = by_ranges(
        kernel.axes[1].extent,
        ends,
        lambda rows: [schedule_thin([problem], rows, kernel.settled, options)],
    )
    launches = [*fills, *thin, *schedule_beyond(problem, max(ends, default=0), options, is_main)]
    # An empty tensor has no row for an index to clamp to.
    return when(less(ZERO, kernel.outputs[0].size), launches) if fills else launches


def schedule_matrix_vector(kernel: RowKernel, options: Options) -> list[Launch]:
    """No launches unless `kernel` is a layer of a model, given one token."""
    product = as_product(kernel)
    if product is None or any(store.onto is not None for store in kernel.stores):
        return []
    problem = read_problem(product, options)
    is_layer = min(map(estimate, problem.extents[2:])) >= _SHORTEST_SIDE
    if not is_layer or not row_ranges([problem], options):
        return []
    return [schedule_thin([problem], 1, kernel.settled, options)]


def by_ranges(
    rows: Index, ends: Sequence[int], launches: Callable[[int], list[Launch]]
) -> list[Launch]:
    """For each range of M, the launches for its upper end."""
    return [
        launch
        for least, most in itertools.pairwise([0, *ends])
        for launch in when(_is_within(rows, least, most), launches(most))
    ]


def _is_within(rows: Index, least: int, most: int | None) -> Value:
    is_beyond = less(as_index(least), rows)
    return op("logical_and", is_beyond, less(rows, as_index(most + 1))) if most else is_beyond


def schedule_beyond(problem: Problem, least: int, options: Options, is_main: bool) -> list[Launch]:
    """The launches for more than `least` rows."""
    kernel = problem.kernel
    if (is_beyond := _is_within(kernel.axes[1].extent, least, None) if least else TRUE) is FALSE:
        return []
    if options.is_linked or (split := split_k(kernel, options.hardware)) is None:
        return when(is_beyond, _unsplit(problem, least, options, is_main))
    parts, total = split
    products = _unsplit(read_problem(parts, options), least, options, is_main)
    is_rows = isinstance(total, RowKernel)
    launches = [
        *(replace(x, scratch=(*x.scratch, *parts.outputs)) for x in products),
        *(schedule_row(total, options) if is_rows else [schedule_pointwise(total, options)]),
    ]
    return when(is_beyond, launches)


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
        return _tuned(schedule_ampere, problem, least, options, is_main)
    packing, problem = pack_operands(problem, options)
    if options.is_linked or not problem.kernel.checks:
        return [*packing, *_tuned(schedule_hopper, problem, least, options, is_main)]
    checks, rest = split_checks(problem.kernel, options)
    return [
        *packing,
        *when(less(ZERO, size(rest.axes)), checks),
        *_tuned(schedule_hopper, read_problem(rest, options), least, options, is_main),
    ]


def _tuned(
    main_loop: _MainLoop, problem: Problem, least: int, options: Options, is_main: bool
) -> list[Launch]:
    rows = problem.extents[1]
    if rows.constant is not None or not is_main:
        return [main_loop(problem, estimate(rows), options)]
    launches = []
    for most, typical in _ROW_RANGES:
        if most is None or most > least:
            launches += when(_is_within(rows, least, most), [main_loop(problem, typical, options)])
            least = most or least
    return launches
