"""Runs the small kernels after a product of few rows, its *tails*, within the product's launch.

They get blocks of their own at the end of the grid, which wait for the blocks before them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from relax_fuse.emit.emitter import Emitter
from relax_fuse.emit.launch import Frame, Launch, with_room_for_static
from relax_fuse.emit.vectors import aligned_variant
from relax_fuse.ir.axes import size
from relax_fuse.ir.index import ONE, ZERO, Axis, Index, Role, Var, ceil_div, exact_quotient
from relax_fuse.ir.node import Node, find
from relax_fuse.ir.value import Load, Reduce, Tensor
from relax_fuse.kinds.kernel import Kernel
from relax_fuse.kinds.row import RowKernel
from relax_fuse.target.options import Options

from ..pointwise import PointwiseShares
from ..row import RowShares
from ..windows.slides import find_windows

#: A tail's terms for each row of the product: in all, and for each of its columns. More would want
#: all the SMs, and blocks of its own size.
_MOST_TERMS, _MOST_TERMS_PER_COLUMN = 1 << 14, 4
#: Their partial results must fit in `STATIC_SHARED_BYTES`.
_MOST_REDUCTIONS = 8


def can_be_tails(kernels: Sequence[Kernel], rows: Index, columns: float, options: Options) -> bool:
    """After a product of this size."""
    most = min(_MOST_TERMS, _MOST_TERMS_PER_COLUMN * columns)
    return (
        options.hardware.has_acquire
        and len(kernels) <= _most_blocks(options)
        and sum(len(kernel.reductions) for kernel in kernels) <= _MOST_REDUCTIONS
        and all(_is_small(kernel, rows, most) for kernel in kernels)
    )


def _is_small(kernel: Kernel, rows: Index, most: float) -> bool:
    if aligned_variant(kernel) or find_windows(kernel) or not (points := _per_row(kernel, rows)):
        return False
    lengths = [x.extent.hi for x in find(Axis, kernel.roots) if x.role is Role.COLUMN]
    is_along = not isinstance(kernel, RowKernel) or RowShares.can_cut(kernel)
    steps = [x.axis.extent.hi for x in kernel.reductions if x.axis.role is not Role.COLUMN]
    return is_along and points * max(lengths, default=1) * max(steps, default=1) <= most


def _per_row(kernel: Kernel, rows: Index) -> float | None:
    """The points of `kernel`'s axes for each of the product's rows, if that is a fixed number."""
    points = size(kernel.axes)
    if rows.constant:
        return points.constant and points.constant / rows.constant
    each = exact_quotient(points, rows)
    return each.constant if each else None


def _most_blocks(options: Options) -> int:
    """Blocks start in order, so those that they await have. If not, half of the SMs are left."""
    return options.hardware.sm_count // 2


@dataclass(frozen=True)
class Tails:
    """In the order in which they would be launched, after a product with `rows` rows."""

    kernels: tuple[Kernel, ...]
    rows: Index
    #: What tails.cuh counts blocks in.
    counter: Tensor
    options: Options

    def joined_to(self, launch: Launch) -> Launch:
        """`launch` stores all of the product, and has `few_rows`."""
        tails = self._dealt_out(launch)
        extra = math.ceil(sum(tail.blocks for tail in tails) / launch.cluster) * launch.cluster
        stored = [tensor for kernel in self.kernels for tensor in kernel.outputs]
        emitter = Emitter(launch.parameters.with_outputs(stored))
        made = emitter.parameters.outputs
        for tensor in made:
            if any(tensor in kernel.inputs for kernel in self.kernels):
                emitter.line(f"ptx::may_still_change({emitter.parameters.tensor(tensor)});")
        emitter.line(f"const gemm::Finished finished{{{emitter.parameters.tensor(self.counter)}}};")
        with emitter.block(
            f"if (const int extra = blockIdx.x + {extra} - gridDim.x; extra >= 0) {{"
        ):
            if launch.has_prologue:
                emitter.line("await_previous();")
            self._write(emitter, tails, extra, launch.threads)
            emitter.line("return finished.add_this_block();")
        frame, loop = launch.frame or Frame(), launch.main_loop
        if loop and "tail_blocks" in loop.hooks:
            loop = loop.with_hooks(tail_blocks=str(extra))
        count = f"{len(tails)} kernel{'s' * (len(tails) > 1)}"
        return replace(
            launch,
            schedule=f"{launch.schedule}, then {count} on {extra} more blocks",
            parameters=emitter.parameters,
            blocks=launch.blocks + extra,
            headers=(*launch.headers, "gemm/tails.cuh"),
            shared_bytes=with_room_for_static(launch.shared_bytes),
            main_loop=loop,
            frame=Frame(
                [*frame.opening, *emitter.lines],
                frame.pointers,
                [*frame.closing, "  finished.add_this_block();"],
            ),
        )

    def _dealt_out(self, launch: Launch) -> list[_Tail]:
        """A block for each share, or else as few rounds as the blocks that may wait allow."""
        tails = []
        for kernel in self.kernels:
            shares: RowShares | PointwiseShares = (
                RowShares(kernel, launch.threads, self.options)
                if isinstance(kernel, RowKernel)
                else PointwiseShares(kernel, launch.threads)
            )
            points = (_per_row(kernel, self.rows) or 0) * launch.few_rows
            tails.append(_Tail(kernel, shares, math.ceil(round(points) / shares.points)))
        room = max(_most_blocks(self.options) // launch.cluster * launch.cluster, len(tails))
        rounds = 1
        while sum(math.ceil(tail.blocks / rounds) for tail in tails) > room:
            rounds += 1
        return [
            replace(x, blocks=math.ceil(x.blocks / rounds), loops=rounds > 1 and x.blocks > 1)
            for x in tails
        ]

    def _write(self, emitter: Emitter, tails: Sequence[_Tail], extra: int, threads: int) -> None:
        emitter.line("const int thread = threadIdx.x;")
        thread = emitter.argument("thread", threads)
        starts = [0, *accumulate(tail.blocks for tail in tails)]
        # Tails that read nothing of each other's wait for the same blocks, and run side by side.
        awaited, beside = 0, list[Tensor]()
        for tail, start in zip(tails, starts, strict=False):
            if any(tensor in beside for tensor in tail.kernel.inputs):
                awaited, beside = start, []
            beside += tail.kernel.outputs
            test = f"own >= 0 && own < {tail.blocks}"
            with emitter.block(f"if (const int own = extra - {start}; {test}) {{"):
                tail.write(emitter, thread, f"finished.await_all_but({extra - awaited});")
        if starts[-1] < extra:  # These only fill the last cluster.
            emitter.line(f"if (extra >= {starts[-1]}) finished.await_all_but({extra - awaited});")


@dataclass(frozen=True)
class _Tail:
    kernel: Kernel
    shares: RowShares | PointwiseShares
    blocks: int
    loops: bool = False

    def write(self, emitter: Emitter, thread: Var, wait: str) -> None:
        own = emitter.argument("own", self.blocks) if self.blocks > 1 else ZERO
        rounds = ceil_div(size(self.kernel.axes), self.shares.points * self.blocks)
        if not self.loops or rounds is ONE:
            return self._share(emitter, own, thread, wait)
        emitter.compute(rounds)
        emitter.line('_Pragma("unroll 1")')
        with emitter.block(f"for (int round = 0; round < {emitter.text(rounds)}; ++round) {{"):
            share = emitter.argument("round", rounds) * self.blocks + own
            self._share(emitter, share, thread, wait)

    def _share(self, emitter: Emitter, share: Index, thread: Var, wait: str) -> None:
        def await_inputs(placed: Sequence[Node]) -> None:
            """Gains, angles and positions load first, while the product still runs."""
            made = [x for x in find(Load, placed) if x.tensor in emitter.parameters.outputs]
            emitter.fetch(placed, without=[*made, *find(Reduce, placed)])
            emitter.line(wait)

        self.shares.emit(emitter, share, thread, await_inputs)
