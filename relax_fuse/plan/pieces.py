"""Leaves a large product unstored where its readers only reduce, rank or pick from its rows.

Its GEMM stores the states or the best few of each piece of a row, and the picked elements. The
readers merge those.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from relax_fuse.ir.axes import estimate, linear, refine, size
from relax_fuse.ir.conditions import all_of, any_of
from relax_fuse.ir.index import (
    ONE,
    ZERO,
    Axis,
    Index,
    Quotient,
    Remainder,
    Role,
    Var,
    as_index,
    ceil_div,
    extremum,
    polynomial,
    within,
)
from relax_fuse.ir.inverses import digits_of, solutions
from relax_fuse.ir.node import N, Node, Rewriter, find, postorder, substitute
from relax_fuse.ir.nominees import Nominees
from relax_fuse.ir.ordering import InOrder, Ranked
from relax_fuse.ir.pieces import PIECE, Pieces, starts_piece
from relax_fuse.ir.stage import Stage
from relax_fuse.ir.value import (
    TRUE,
    Load,
    Lookup,
    Op,
    Reduce,
    Tensor,
    Value,
    cast,
    conditional,
    factors,
    index_value,
    keeping_lookups,
    less,
    load,
    lookup,
    op,
)
from relax_fuse.kinds.gemm import LONGEST_EPILOGUE, GemmKernel
from relax_fuse.kinds.kernel import Kernel, Store
from relax_fuse.kinds.ordering import SortKernel
from relax_fuse.kinds.pointwise import PointwiseKernel
from relax_fuse.kinds.row import RowKernel
from relax_fuse.target.hardware import Hardware

from .reductions import readers_of

#: A product of fewer elements than this for each SM is read back from L2.
CACHED_ELEMENTS_PER_SM = 1 << 17
#: With no more rows than this a product may be thin, and a thin kernel holds no whole piece.
_FEW_ROWS = 64
# For each row. They bound the epilogue's registers, and what it stores.
_MOST_STATES, _MOST_PICKS = 8, 4
#: The largest k of a top-k, by the word that holds a score and its column.
_MOST_NOMINEES = {"uint32": 8, "uint64": 2}

_Columns = tuple[Index, ...]


def _is_large(tensor: Tensor, hardware: Hardware) -> bool:
    return estimate(tensor.size) >= CACHED_ELEMENTS_PER_SM * hardware.sm_count


def only_reduced(
    stages: Sequence[Stage], needed: Collection[Tensor], hardware: Hardware
) -> set[Tensor]:
    """The large products that may well go unstored, what is as large after them, and the
    reductions of those."""
    products = [x for x in stages if factors(x.reduction) and _is_large(x.tensor, hardware)]
    readers = readers_of(stages) if products else {}
    found: set[Tensor] = set()
    for product in products:
        whole, results = [product.tensor], list[Stage]()
        for tensor in itertools.islice(whole, LONGEST_EPILOGUE):
            for stage in (stages[at] for at in readers.get(tensor, ())):
                if stage.tensor.size is not tensor.size or stage.reduction or stage.ordered:
                    results.append(stage)
                elif stage.tensor not in whole:
                    whole.append(stage.tensor)
        is_closed = len(whole) <= LONGEST_EPILOGUE and not any(x in needed for x in whole)
        if is_closed and all(_is_by_row(stage, product.tensor) for stage in results):
            found.update(whole, (x.tensor for x in results if _reduces_all(x, product.tensor)))
    return found


def _is_by_row(stage: Stage, product: Tensor) -> bool:
    is_small = estimate(stage.tensor.size) * PIECE < estimate(product.size)
    is_ranked_if_ordered = isinstance(stage.ordered, Ranked | None)
    return is_small and is_ranked_if_ordered and not factors(stage.reduction)


def _reduces_all(stage: Stage, product: Tensor) -> bool:
    return bool(stage.reduction and stage.tensor.size * stage.reduction.axis.extent is product.size)


def reduce_in_pieces(
    kernels: Sequence[Kernel],
    stages: Sequence[Stage],
    needed: Collection[Tensor],
    hardware: Hardware,
) -> list[Kernel]:
    result, reading = list(kernels), _places_of_readers(kernels)
    for gemm in [x for x in kernels if _can_reduce(x, needed, hardware)]:
        assert isinstance(gemm, GemmKernel)
        places, rewriting = reading[gemm.outputs[0]], _Rewriting(gemm)
        readers = [rewriting.reader(result[at]) for at in places]
        if None in readers or not (reducing := rewriting.gemm(stages, [result[x] for x in places])):
            continue
        start = next(at for at, kernel in enumerate(result) if kernel is gemm)
        merging = dict(zip(places, filter(None, readers), strict=True))
        later = [merging.get(at, result[at]) for at in range(start + 1, len(result))]
        if ordered := _after_its_inputs(reducing, later):
            result[start:] = ordered
            reading = _places_of_readers(result)
    return result


def _places_of_readers(kernels: Sequence[Kernel]) -> dict[Tensor, list[int]]:
    places = defaultdict(list)
    for at, kernel in enumerate(kernels):
        for tensor in kernel.inputs:
            places[tensor].append(at)
    return places


def _can_reduce(kernel: Kernel, needed: Collection[Tensor], hardware: Hardware) -> bool:
    if not isinstance(kernel, GemmKernel) or len(kernel.stores) != 1 or kernel.live is not TRUE:
        return False
    (store,), (_, m, n) = kernel.stores, kernel.axes
    tensor, width = store.tensor, n.extent.constant or 0
    return (
        tensor not in needed
        and _is_large(tensor, hardware)
        and width > PIECE
        and m.extent.hi > _FEW_ROWS
        and kernel.products[0].axis.extent.lo > 0
        and (store.onto, store.mask, tensor.overwrites) == (None, TRUE, None)
        and tensor.size is size(kernel.axes)
        and _row_and_column(store.offset, width)[1] is n
        and n not in (store.offset - n).free
    )


def _after_its_inputs(gemm: Kernel, later: Sequence[Kernel]) -> list[Kernel] | None:
    """It took on loads of its readers, so the kernels that store those must move ahead of it."""
    inputs, made = set(gemm.inputs), set(gemm.outputs)
    end = max((at for at, x in enumerate(later, 1) if inputs.intersection(x.outputs)), default=0)
    ahead, behind = [], [gemm]
    for kernel in later[:end]:
        if made.isdisjoint(kernel.inputs):
            ahead.append(kernel)
        else:
            behind.append(kernel)
            made.update(kernel.outputs)
    is_free = made.isdisjoint(inputs) and not any(kernel.overwritten for kernel in later[:end])
    return [*ahead, *behind, *later[end:]] if is_free else None


def _row_and_column(offset: Index, width: int) -> tuple[Index, Index]:
    """They mean that only if the column is within the width."""
    row = polynomial({monomial: factor // width for monomial, factor in offset.terms.items()})
    return row, offset - row * width


class _Rewriting:
    """Collects what a product's readers need of it, as they are rewritten to load just that."""

    def __init__(self, gemm: GemmKernel) -> None:
        self._gemm, (store,), self._n = gemm, gemm.stores, gemm.axes[2]
        self._product, self._element = store.tensor, store.value
        self._width, self._rows = int(self._n.extent.hi), size(gemm.axes[:2])
        self._row = _row_and_column(store.offset, self._width)[0]
        self._pieces = ceil_div(self._n.extent, PIECE)
        self._states: dict[Value, Tensor] = {}
        self._picks: dict[_Columns, Tensor] = {}
        self._nominees: dict[tuple[Value, ...], Tensor] = {}

    def gemm(self, stages: Sequence[Stage], readers: Sequence[Kernel]) -> GemmKernel | None:
        picks = sum(map(len, self._picks))
        is_crowded = len(self._states) > _MOST_STATES or len(self._nominees) > 1
        if not (self._states or self._nominees) or is_crowded or picks > _MOST_PICKS:
            return None
        n, offset = self._n, self._row * self._pieces + self._n // PIECE
        stores = [
            Store(x, offset, conditional(starts_piece(n), s)) for s, x in self._states.items()
        ]
        for words, tensor in self._nominees.items():
            for at, word in enumerate(words):
                value = conditional(starts_piece(n), word)
                stores.append(Store(tensor, offset * len(words) + at, value))
        for columns, tensor in self._picks.items():
            for at, column in enumerate(columns):
                value = conditional(op("eq", index_value(n), index_value(column)), self._element)
                stores.append(Store(tensor, self._row * len(columns) + at, value))
        ops = {op for reader in readers for op in reader.ops}
        passes = ((x, x.reduction or x.ordered) for x in stages)
        reducing = (x for x, along in passes if along and along.axis.extent is n.extent)
        ops = {*self._gemm.ops, *ops.intersection(x.ops[0] for x in reducing)}
        return replace(self._gemm, stores=tuple(stores), ops=tuple(sorted(ops)))

    def reader(self, kernel: Kernel) -> Kernel | None:
        """None if it reads the product in any other way."""
        if isinstance(kernel, SortKernel):
            return self._among_nominees(kernel)
        if type(kernel) not in (RowKernel, PointwiseKernel):
            return None
        merges: dict[Node, Value] = {}
        for reduction in kernel.reductions:
            uses = [x for x in self._loads(reduction) if self._column(x) is reduction.axis]
            if uses and reduction.axis.extent is self._n.extent:
                if (merge := self._merged(reduction, uses[0], kernel)) is None:
                    return None
                merges[reduction] = merge
        kernel = kernel.rewritten(Rewriter(definitions=merges, visit=self._picked))
        return None if self._product in kernel.inputs else kernel

    def _among_nominees(self, kernel: SortKernel) -> Kernel | None:
        """A top-k of the best k of each piece. Those of equal score stay in order of column."""
        (row,), column, count = kernel.axes, kernel.ordered[0].axis, kernel.count.constant
        coding, uses = Nominees(kernel.term.dtype, kernel.is_descending), self._loads(kernel.term)
        is_whole = row.extent is self._rows and column.extent is self._n.extent
        is_in_order = all(x.offset is row * self._width + column and x.mask is TRUE for x in uses)
        is_few = count and coding.can_hold(coding.dtype) and count <= _MOST_NOMINEES[coding.word]
        if not (count and is_few and is_whole and is_in_order):
            return None
        in_gemm = Rewriter({row: self._row, column: self._n, **dict.fromkeys(uses, self._element)})
        words = tuple(coding.best(in_gemm(kernel.term), self._n, count))
        shape = self._rows, self._pieces, as_index(count)
        tensor = Tensor(f"{self._product.name}_pieces", shape, coding.word)
        tensor = self._nominees.setdefault(words, tensor)
        last_piece = (self._width - 1) % PIECE + 1
        nominee = Axis.of(Role.COLUMN, (self._pieces - 1) * count + min(count, last_piece))

        def word_at(at: Index) -> Value:
            return load(tensor, [row * self._pieces * count + at])

        def result(old: Ranked) -> Value:
            score = coding.score(word_at(nominee))
            new = Ranked.intern(old.is_place, old.is_descending, nominee, score, old.position)
            if not old.is_place:
                return cast(new, old.dtype)
            at = lookup(new, nominee.extent)
            first = cast(index_value(at // count * PIECE), "int32")
            return op("add", first, coding.column(word_at(at)))

        return kernel.rewritten(Rewriter({x: result(x) for x in find(Ranked, kernel.roots)}))

    def _loads(self, root: Node) -> list[Load]:
        return [use for use in find(Load, [root]) if use.tensor is self._product]

    def _column(self, use: Load) -> Index:
        return _row_and_column(use.offset, self._width)[1]

    def _merged(self, whole: Reduce, use: Load, kernel: Kernel) -> Value | None:
        row, column = _row_and_column(use.offset, self._width)[0], whole.axis
        is_by_row = whole.free <= set(kernel.axes) and column not in row.free
        if not (is_by_row and isinstance(column, Axis) and column.role is Role.COLUMN):
            return None
        piece = Axis.intern(Role.COLUMN, self._pieces, column.number)
        # Where a load was masked its value is unused, so the element itself will do.
        elements = {x: self._element for x in self._loads(whole) if x.offset is use.offset}
        # A reader of only some rows can hand over nothing that depends on which those are.
        is_of_all = kernel.axes == (row,) and size(kernel.axes) is self._rows
        in_gemm = Rewriter({**({row: self._row} if is_of_all else {}), column: self._n, **elements})
        mask = TRUE if is_of_all else any_of({x.mask for x in elements})
        wanted: list[Value] = []

        def stored(state: Value) -> Value:
            wanted.append(moved := in_gemm(state))
            if moved not in self._states:
                name, shape = f"{self._product.name}_pieces", (self._rows, self._pieces)
                self._states[moved] = Tensor(name, shape, moved.dtype)
            return load(self._states[moved], [row * self._pieces + piece], mask)

        merge = Pieces(column, piece, stored).merged(whole)
        is_moved = all(x.free <= set(self._gemm.axes) and not self._loads(x) for x in wanted)
        # A choice within the reduction may give it a value in a row that the product lacks.
        tests = [x.args[0] for x in find(Op, wanted) if x.name == "select"]
        is_own_row = mask is TRUE or all(self._n in test.free for test in tests)
        return merge if is_moved and is_own_row and column not in mask.free else None

    def _picked(self, use: Node) -> Node:
        if not isinstance(use, Load) or use.tensor is not self._product:
            return use
        row, column = _row_and_column(use.offset, self._width)
        is_known = not any(isinstance(x, Reduce | InOrder) for x in postorder([column]))
        if not (is_known and within(column, self._n.extent)) or self._loads(column):
            return use
        axes, finer = refine(sorted(use.offset.free, key=lambda axis: axis.serial), [row])
        fine_row, fine_column = (substitute(x, finer) for x in (row, column))
        own = [axis for axis in axes if axis in fine_column.free - fine_row.free]
        if size(own).hi > _MOST_PICKS:
            return use
        coarse = {x: at for old in finer for x, at in digits_of(finer[old], old).items()}
        columns = self._columns_picked(fine_row, fine_column, own)
        if columns is None or not coarse.keys() >= set(own):
            return use
        if columns not in self._picks:
            shape = self._rows, as_index(len(columns))
            self._picks[columns] = Tensor(f"{self._product.name}_picks", shape, use.dtype)
        offset = row * len(columns) + substitute(linear(own), coarse)
        return keeping_lookups(load(self._picks[columns], [offset], use.mask), [column])

    def _columns_picked(self, row: Index, column: Index, own: list[Var]) -> _Columns | None:
        """`column` at each point of `own`, where `row` is the GEMM's."""
        ranges = (map(as_index, range(int(axis.extent.hi))) for axis in own)
        points = [dict(zip(own, point, strict=True)) for point in itertools.product(*ranges)]
        for places in solutions(row, self._row):
            columns = tuple(_for_any_row(substitute(column, {**places, **x})) for x in points)
            if all(x.free <= self._row.free for x in columns):
                return columns
        return None


def _for_any_row(column: N) -> N:
    """In the rows that the reader leaves out, which may be all of them, nothing may go wrong."""

    def visit(node: Node) -> Node:
        if isinstance(node, Lookup):
            return lookup(node.value, node.extent)
        if isinstance(node, Quotient | Remainder):
            return node.rebuild([node.numerator, extremum("max", node.divisor, ONE)])
        if isinstance(node, Load):
            inside = less(ZERO, node.offset + 1), less(node.offset, node.tensor.size)
            return load(node.tensor, node.indices, all_of([node.mask, *inside]))
        return node

    return Rewriter(visit=visit)(column)
