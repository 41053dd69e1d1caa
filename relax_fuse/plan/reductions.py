"""What follows from a reduction: a product's epilogue, or a row's statistics."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Mapping, Sequence

from relax_fuse.ir.axes import estimate, size
from relax_fuse.ir.index import ONE, Index, Var
from relax_fuse.ir.node import find
from relax_fuse.ir.stage import Stage
from relax_fuse.ir.value import Load, Lookup, Op, Reduce, Tensor, factors
from relax_fuse.kinds.gemm import LONGEST_EPILOGUE
from relax_fuse.kinds.row import SHORT_REDUCTION, is_short

#: Below this share of a product's elements, separate dot products beat a tiled kernel.
SPARSE_SHARE = 1 / 32
#: How often windows read each input, on average, to count as overlapping.
_FEWEST_READS = 1.5


def readers_of(stages: Sequence[Stage]) -> dict[Tensor, list[int]]:
    """The positions of the stages that load each tensor."""
    readers: dict[Tensor, list[int]] = {}
    for position, stage in enumerate(stages):
        for tensor in dict.fromkeys(use.tensor for use in stage.loads):
            readers.setdefault(tensor, []).append(position)
    return readers


def row_statistics(stages: Sequence[Stage]) -> dict[Tensor, Reduce]:
    """The tensors that hold one number for each row of a reduction, such as a norm's scale."""
    statistics: dict[Tensor, Reduce] = {}
    for stage in stages:
        if stage.reduction is None:
            for use in [] if stage.ordered else stage.loads:
                if use.tensor in statistics and use.tensor.size is stage.tensor.size:
                    statistics[stage.tensor] = statistics[use.tensor]
        elif not factors(stage.reduction) and not stage.running:
            statistics[stage.tensor] = stage.reduction
    return statistics


def normalised(stages: Sequence[Stage], statistics: Collection[Tensor]) -> set[Tensor]:
    """The tensors that follow from a row's statistics by elementwise work."""
    found = set()
    for stage in (stage for stage in stages if not stage.reduction):
        read = [use.tensor for use in stage.loads]
        if any(x in found or (x in statistics and x.size is not stage.tensor.size) for x in read):
            found.add(stage.tensor)
    return found


def product_origins(stages: Sequence[Stage]) -> dict[Tensor, Tensor]:
    """The tensors that follow from just one product, each with that product."""
    origins: dict[Tensor, Tensor] = {}
    for stage in stages:
        if stage.reduction:
            if _is_product(stage):
                origins[stage.tensor] = stage.tensor
        elif len(found := {origins[x.tensor] for x in stage.loads if x.tensor in origins}) == 1:
            origins[stage.tensor] = found.pop()
    return origins


def sides(product: Reduce) -> list[Index]:
    """The rows and the columns of a sum of products, the fewer first."""
    left, right = (operand.free for operand in product.body.children)
    return sorted((size(left - right), size(right - left)), key=estimate)


def slides(index: Index, k: Var) -> bool:
    """Whether the terms of a sum over `k` lie along an axis that its results move along too."""
    return k in index.free and len(index.free) > 1


def epilogue_ends(
    stages: Sequence[Stage], readers: Mapping[Tensor, list[int]], needed: Collection[Tensor]
) -> dict[Tensor, list[Stage]]:
    """The tensors at which a product's or a window's kernel may well end, each with its products.

    All of the product flows through such a tensor, and nothing before it is smaller. If the
    readers' kernel cannot take the product too, storing this one moves the fewest bytes.
    """
    ends: dict[Tensor, list[Stage]] = {}
    for product in stages:
        if _is_product(product) or is_window(product):
            for tensor in _ends_of(product, stages, readers, needed):
                ends.setdefault(tensor, []).append(product)
    return ends


def needs_it_stored(product: Stage, uses: Sequence[Load]) -> bool:
    """Whether `uses` gather in a way that cannot move in front of `product`, as most gathers can.

    That is from a grouped product, or many columns that differ from row to row.
    """
    if any(use.tensor.padded_runs for use in product.loads):
        return bool(find(Lookup, uses))
    shuffled = sum(estimate(size(use.free)) for use in uses if _shuffles_each_row(use))
    return shuffled > SPARSE_SHARE * estimate(product.tensor.size)


def is_window(stage: Stage) -> bool:
    """Whether neighbouring results share most of their terms, as with a 3 x 3 depthwise filter."""
    total = None if stage.running or factors(stage.reduction) else stage.reduction
    if total is None or (total.axis.extent.constant or 0) < SHORT_REDUCTION:
        return False
    inputs = estimate(stage.tensor.size * total.axis.extent) / _FEWEST_READS
    return any(
        slides(index, total.axis) and inputs > estimate(use.tensor.size)
        for use in stage.loads
        for index in use.indices
        if not find(Lookup, [index])
    )


def _is_product(stage: Stage) -> bool:
    if stage.running or not stage.reduction:
        return bool(stage.running and stage.running.mixed)
    return _has_one_row(stage.reduction) or bool(factors(stage.reduction))


def _has_one_row(total: Reduce) -> bool:
    is_product = total.combine == "add" and isinstance(total.body, Op) and total.body.name == "mul"
    if not is_product or is_short(total):
        return False
    rows, columns = sides(total)
    return rows.hi <= 1 and columns is not ONE


def _ends_of(
    product: Stage,
    stages: Sequence[Stage],
    readers: Mapping[Tensor, list[int]],
    needed: Collection[Tensor],
) -> list[Tensor]:
    reached, ends = {product.tensor}, []
    smallest = _bytes(product.tensor)
    frontier = sorted(readers.get(product.tensor, ()))
    while frontier and len(reached) < LONGEST_EPILOGUE and reached.isdisjoint(needed):
        stage = stages[heapq.heappop(frontier)]
        uses = [use for use in stage.loads if use.tensor in reached]
        grows = estimate(stage.tensor.size) > estimate(product.tensor.size)
        if stage.reduction or stage.ordered or grows or any(use.mask.free for use in uses):
            break
        if needs_it_stored(product, uses):
            break
        reached.add(stage.tensor)
        if not frontier and _bytes(stage.tensor) <= smallest:
            ends.append(stage.tensor)
            smallest = _bytes(stage.tensor)
        for reader in set(readers.get(stage.tensor, ())) - set(frontier):
            heapq.heappush(frontier, reader)
    return ends


def _shuffles_each_row(use: Load) -> bool:
    matrix = use.indices[-2:]
    direct = {axis for index in matrix if not find(Lookup, [index]) for axis in index.free}
    return any(lookup.free & direct for lookup in find(Lookup, matrix))


def _bytes(tensor: Tensor) -> float:
    return estimate(tensor.size) * tensor.itemsize
