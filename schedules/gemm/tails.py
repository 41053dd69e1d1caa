"""Runs the small kernels after a product of few rows, its *tails*, within the product's launch.

The last blocks of the grid stay on, wait for all others, and share that work out.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from relax_fuse.emit.emitter import Emitter
from relax_fuse.emit.launch import Frame, Launch, with_room_for_static
from relax_fuse.emit.vectors import aligned_variant
from relax_fuse.ir.axes import size
from relax_fuse.ir.index import Axis, Index, Role, Var, ceil_div, exact_quotient
from relax_fuse.ir.node import Node, find
from relax_fuse.ir.value import Load, Reduce, Tensor
from relax_fuse.kinds.kernel import Kernel
from relax_fuse.kinds.row import RowKernel
from relax_fuse.target.options import Options

from ..pointwise import PointwiseShares
from ..row import RowShares
from ..windows.slides import find_windows

#: For each row of the product. More would keep a few blocks busy while the other SMs idle.
_MOST_ELEMENTS = 1 << 14
#: Their partial results must fit in `STATIC_SHARED_BYTES`.
_MOST_REDUCTIONS = 8


def can_be_tails(kernels: Sequence[Kernel], rows: Index, options: Options) -> bool:
    """After a product with so many rows."""
    return (
        options.hardware.has_acquire
        and _most_blocks(options) > 0
        and sum(len(kernel.reductions) for kernel in kernels) <= _MOST_REDUCTIONS
        and all(_is_small(kernel, rows) for kernel in kernels)
    )


def _is_small(kernel: Kernel, rows: Index) -> bool:
    if aligned_variant(kernel) or find_windows(kernel) or not (points := _per_row(kernel, rows)):
        return False
    lengths = [x.extent.hi for x in find(Axis, kernel.roots) if x.role is Role.COLUMN]
    is_along = not isinstance(kernel, RowKernel) or RowShares.can_cut(kernel)
    return is_along and points * max(lengths, default=1) <= _MOST_ELEMENTS


def _per_row(kernel: Kernel, rows: Index) -> float | None:
    """The points of `kernel`'s axes for each of the product's rows, if that is a fixed number."""
    points = size(kernel.axes)
    if rows.constant:
        return points.constant and points.constant / rows.constant
    each = exact_quotient(points, rows)
    return each.constant if each else None


def _most_blocks(options: Options) -> int:
    """In whatever order blocks start, those that wait must leave SMs for those that they await."""
    return options.hardware.sm_count // 2


def with_tails(
    launch: Launch, tails: Sequence[Kernel], rows: Index, counter: Tensor, options: Options
) -> Launch:
    """`launch` stores all of a product with so many `rows`, and has `few_rows`."""
    emitter = Emitter(launch.parameters.with_outputs([x for tail in tails for x in tail.outputs]))
    pointer, phases = emitter.parameters.tensor, _phases(tails)
    shares = {
        tail: (RowShares if isinstance(tail, RowKernel) else PointwiseShares)(
            tail, launch.threads, options
        )
        for tail in tails
    }
    most = {
        tail: math.ceil(round((_per_row(tail, rows) or 0) * launch.few_rows) / each.points)
        for tail, each in shares.items()
    }
    blocks = min(max(sum(most[tail] for tail in phase) for phase in phases), _most_blocks(options))

    emitter.line(
        f"gemm::Tails<{len(phases)}, {blocks}> tails{{const_cast<u32*>({pointer(counter)})}};"
    )
    emitter.line("tails.begin_phase();")
    emitter.line("if (tails.block() < 0) return;")
    emitter.line("const int thread = threadIdx.x;")
    thread = emitter.argument("thread", launch.threads)
    for phase in phases:
        earlier = 0
        for tail in phase:
            _write(emitter, tail, shares[tail], earlier, thread)
            earlier += most[tail]
        emitter.line("tails.await();" if phase is phases[-1] else "tails.begin_phase();")

    # Else the compiler is free to move accesses to these past the counting.
    passed = (x for x in emitter.parameters.outputs if any(x in tail.inputs for tail in tails))
    opening = [f"  ptx::may_still_change({pointer(tensor)});" for tensor in passed]
    frame = launch.frame or Frame()
    return replace(
        launch,
        schedule=f"{launch.schedule}, then {len(tails)} tail{'s' * (len(tails) > 1)}",
        parameters=emitter.parameters,
        headers=(*launch.headers, "gemm/tails.cuh"),
        shared_bytes=with_room_for_static(launch.shared_bytes),
        frame=Frame([*frame.opening, *opening], frame.pointers, [*frame.closing, *emitter.lines]),
    )


def _phases(tails: Sequence[Kernel]) -> list[list[Kernel]]:
    """Within one, none reads what another stores."""
    phases: list[list[Kernel]] = [[]]
    for tail in tails:
        if any(tensor in tail.inputs for other in phases[-1] for tensor in other.outputs):
            phases.append([])
        phases[-1].append(tail)
    return phases


def _write(
    emitter: Emitter, tail: Kernel, shares: RowShares | PointwiseShares, earlier: int, thread: Var
) -> None:
    def await_inputs(placed: Sequence[Node]) -> None:
        """Gains, angles and positions load first, while other blocks still run."""
        made = [x for x in find(Load, placed) if x.tensor in emitter.parameters.outputs]
        emitter.fetch(placed, without=[*made, *find(Reduce, placed)])
        emitter.line("tails.await();")

    emitter.compute(count := ceil_div(size(tail.axes), shares.points))
    steps = f"tails.first_share({earlier}); share < {emitter.text(count)}; share += tails.blocks()"
    emitter.line('_Pragma("unroll 1")')
    with emitter.block(f"for (int share = {steps}) {{"):
        shares.emit(emitter, emitter.argument("share", count), thread, await_inputs)
