"""Matrix products, with their operands' producers and their epilogues."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from relax_fuse.ir.axes import estimate, stride
from relax_fuse.ir.conditions import Conditions
from relax_fuse.ir.index import Role, Var
from relax_fuse.ir.node import Node, substitute
from relax_fuse.ir.pieces import OfPiece
from relax_fuse.ir.stage import Stage
from relax_fuse.ir.value import Load, Reduce, Tensor, Value, before_widening, factors

from .kernel import Alignment, Draft, Kernel

#: In stages. The limit also keeps the planner's search for epilogues linear.
LONGEST_EPILOGUE = 64


def products_among(reductions: Iterable[Reduce]) -> list[Reduce]:
    return [reduction for reduction in reductions if reduction.axis.role is Role.K]


def is_operand(node: Node) -> bool:
    """Whether `node` is read in a GEMM's main loop, rather than in its epilogue."""
    return any(axis.role is Role.K for axis in node.free)


class GemmKernel(Kernel):
    """Its axes are batch, m and n. It has one product over a k axis, or a gated pair of them."""

    name = "gemm"
    most_stages = 2 * LONGEST_EPILOGUE
    shows_its_threads = False
    may_update = True

    @property
    def products(self) -> list[Reduce]:
        return products_among(self.reductions)

    @property
    def reduces_pieces(self) -> bool:
        """Whether it stores states of its rows' pieces, and picked elements, and nothing else."""
        return any(isinstance(x, OfPiece) for store in self.stores for x in store.value.children)

    @property
    def conditions_of_products(self) -> Conditions:
        """What holds wherever a product reaches a result."""
        return Conditions.intersection(*(self.conditions_of_use[x] for x in self.products))

    @classmethod
    def obstacle(cls, draft: Draft, stage: Stage, instances: Sequence[Reduce]) -> str | None:
        _, m, n = draft.axes
        first, *others = dict.fromkeys([*products_among(draft.reductions), *instances])
        left = next(side for side in first.body.children if m in side.free and n not in side.free)
        if len(others) == 1 and _has_operand(others[0], left, first):
            return None
        return "the reader's kernel is a GEMM, which can add only a product with the same input"

    @classmethod
    def obstacle_to_becoming(
        cls, draft: Draft, stage: Stage, axes: list[Var], instances: Sequence[Reduce]
    ) -> str | None:
        """For a pointwise draft over `axes`."""
        first, *others = instances
        if draft.reductions:
            return "the reader's kernel already holds a reduction"
        if any(use.mask.free for use in draft.uses[stage.tensor]):
            return "it is only a part of a concatenation or padding"
        left, _, _ = sides_of(first, axes)
        if not all(_has_operand(other, left, first) for other in others):
            return "it is read at 2 different positions for each result"
        return None

    @classmethod
    def role_for(cls, draft: Draft, reduction: Reduce) -> Role | None:
        return Role.K

    @classmethod
    def alignment(cls, host: Draft, guest: Draft, tensor: Tensor) -> Alignment | None:
        is_elementwise = guest.kind.joins_any and not guest.reductions
        return super().alignment(host, guest, tensor) if is_elementwise else None

    @staticmethod
    def roles(axes: list[Var], left: Value, right: Value) -> dict[Role, list[Var]]:
        """Sorts axes into batch, m and n. Stores run along n, so n holds the innermost one."""
        pairs = (left, right), (right, left)
        sides = [[axis for axis in axes if axis in x.free - y.free] for x, y in pairs]
        m, n = sorted(sides, key=lambda side: axes.index(side[-1]))
        batch = [axis for axis in axes if axis not in m + n]
        rows = _in_memory_order(m, left if m is sides[0] else right)
        return {Role.BATCH: batch, Role.M: rows, Role.N: n}


def sides_of(product: Reduce, axes: Sequence[Var]) -> tuple[Value, Value, Var]:
    """The left operand, the right one, and the innermost of `axes` that only the right one has."""
    operands = factors(product)
    assert operands is not None
    inner = [axis for axis in axes if axis in operands[0].free ^ operands[1].free][-1]
    left, right = operands[::-1] if inner in operands[0].free else operands
    return left, right, inner


def _has_operand(reduction: Reduce, operand: Node, owner: Reduce) -> bool:
    """Whether `reduction` is a product like `owner`, with the same `operand`."""
    operands = factors(reduction)
    if not operands or reduction.axis.extent is not owner.axis.extent:
        return False
    renamed = [substitute(side, {reduction.axis: owner.axis}) for side in operands]
    frees = {side.free for side in renamed} == {side.free for side in owner.body.children}
    return frees and operand in renamed and reduction.dtype == owner.dtype


def _in_memory_order(rows: list[Var], operand: Value) -> list[Var]:
    """So that the rows are evenly spaced in the operand, however the result arranges them."""
    source = before_widening(operand)
    strides = {row: stride(source.offset, row) for row in rows} if isinstance(source, Load) else {}
    spacing = {row: estimate(step) for row, step in strides.items() if step is not None}
    return sorted(rows, key=lambda row: -spacing[row]) if len(spacing) == len(rows) else rows
