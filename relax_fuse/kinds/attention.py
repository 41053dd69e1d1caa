"""Two products with elementwise work and a normalisation between them, in one pass over keys."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from relax_fuse.ir.axes import estimate, refine, size
from relax_fuse.ir.index import Index, Role, Var
from relax_fuse.ir.masks import Masks
from relax_fuse.ir.node import Node, Rewriter
from relax_fuse.ir.running import Running
from relax_fuse.ir.stage import Stage
from relax_fuse.ir.value import Load, Reduce, Tensor, Value

from .gemm import LONGEST_EPILOGUE
from .kernel import Alignment, Draft, Kernel

#: A summary has one entry for each run of this many queries, or keys, or both.
GRANULE = 64


@dataclass(frozen=True)
class Summary:
    """The least and the most of `value` over a granule are at `offset` of two stored tensors."""

    value: Value
    least: Tensor
    most: Tensor
    offset: Index


def is_per_key(node: Node) -> bool:
    """Whether `node` is read in the pass over keys, rather than before or after it."""
    return any(axis.role in (Role.K, Role.KEY) for axis in node.free)


@dataclass(frozen=True, kw_only=True)
class AttentionKernel(Kernel):
    """Its axes are batch, group, m and n. It holds the states of one `Running` reduction.

    The rows of all groups meet the same keys and values. A store that does not run along n holds
    a statistic of the row.
    """

    summaries: tuple[Summary, ...] = ()

    name = "attention"
    most_stages = 2 * LONGEST_EPILOGUE
    can_read_peers = False
    shows_its_threads = False

    @cached_property
    def running(self) -> Running:
        running = Running.among(self.roots)
        assert running is not None
        return running

    @cached_property
    def masks(self) -> Masks:
        return Masks.of(self.running)

    @property
    def inputs(self) -> list[Tensor]:
        summarised = [x for summary in self.summaries for x in (summary.least, summary.most)]
        return list(dict.fromkeys([*super().inputs, *summarised]))

    def rewritten(self, rewrite: Rewriter) -> Self:
        moved = (
            replace(x, value=rewrite(x.value), offset=rewrite(x.offset)) for x in self.summaries
        )
        return replace(super().rewritten(rewrite), summaries=tuple(moved))

    @classmethod
    def points_of(cls, draft: Draft, use: Load) -> list[Var]:
        return draft.axes if draft.axes[-1] in use.free else draft.axes[:-1]

    @classmethod
    def obstacle(cls, draft: Draft, stage: Stage, instances: Sequence[Reduce]) -> str | None:
        if stage.running and Running.among([*draft.reductions, *instances]):
            return None
        return "the reader's kernel makes a pass over keys, and can add only what that pass gives"

    @classmethod
    def obstacle_to_becoming(cls, draft: Draft, stage: Stage, running: Running) -> str | None:
        """For a pointwise draft, in which `running` is the one instance of the stage's."""
        assert stage.running is not None
        if draft.reductions:
            return "the reader's kernel already holds a reduction"
        if any(use.mask.free for use in draft.uses[stage.tensor]):
            return "it is only a part of a concatenation or padding"
        theirs, own = cls.roles(draft.axes, running)[0], cls.roles(stage.axes, stage.running)[0]
        for roles in ([Role.N], [Role.GROUP, Role.M]):
            counts = (size(axis for role in roles for axis in x[role]) for x in (theirs, own))
            if len(set(counts)) > 1:
                return "the reader does not visit its rows and columns whole"
        return None

    @classmethod
    def alignment(cls, host: Draft, guest: Draft, tensor: Tensor) -> Alignment | None:
        is_elementwise = guest.kind.joins_any and not guest.reductions
        return super().alignment(host, guest, tensor) if is_elementwise else None

    @staticmethod
    def roles(axes: Iterable[Var], running: Running) -> tuple[dict[Role, list[Var]], Rewriter]:
        """Sorts axes, made fine enough by the rewriter, into batch, group, m and n."""
        fine, mapping = refine(list(axes), running.operands)
        finer = Rewriter(mapping)
        _, key, value = map(finer, running.operands)
        scored = finer(running.score).free
        rows = [axis for axis in fine if axis in scored - key.free - value.free]
        m = sorted(rows, key=lambda axis: estimate(axis.extent))[-1:]
        n = [axis for axis in fine if axis in value.free - scored]
        batch = [axis for axis in fine if axis not in rows + n]
        group = [axis for axis in rows if axis not in m]
        return {Role.BATCH: batch, Role.GROUP: group, Role.M: m, Role.N: n}, finer
