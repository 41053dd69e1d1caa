"""Gives each kernel the schedule of its kind."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import replace

from relax_fuse.emit.launch import Launch, overlapped, when
from relax_fuse.emit.vectors import aligned_variant
from relax_fuse.guard.generated.launches import guard_launches
from relax_fuse.ir import verifier
from relax_fuse.ir.index import ZERO, Index, at_most
from relax_fuse.ir.value import Tensor, op
from relax_fuse.kinds.attention import AttentionKernel
from relax_fuse.kinds.combine import CombineKernel
from relax_fuse.kinds.gemm import GemmKernel
from relax_fuse.kinds.kernel import Kernel
from relax_fuse.kinds.ordering import DrawKernel, ScanKernel, SortKernel
from relax_fuse.kinds.routing import RoutingKernel
from relax_fuse.kinds.row import RowKernel
from relax_fuse.kinds.scatter import ScatterKernel
from relax_fuse.kinds.siblings import SiblingKernel
from relax_fuse.lower.kernel_calls import Scheduled
from relax_fuse.plan.abilities import Abilities
from relax_fuse.target.hardware import Hardware
from relax_fuse.target.options import Options

from .attention import schedule_attention, widest_head
from .collective.collect import schedule_collect
from .gemm import schedule_gemm, schedule_matrix_vector
from .gemm.siblings import can_join_steps, can_share_launch, can_take_tails, schedule_siblings
from .gemm.tile_sizes import tile_sides
from .ordering.draw import schedule_draw
from .ordering.routing import schedule_routing
from .ordering.scan import schedule_scan
from .ordering.sort import schedule_sort
from .pointwise import schedule_pointwise
from .row import schedule_row
from .scatter import schedule_scatter
from .windows import schedule_windows


def abilities(hardware: Hardware) -> Abilities:
    can_share = functools.partial(can_share_launch, options=Options(hardware))
    can_join = functools.partial(can_join_steps, options=Options(hardware))
    can_take = functools.partial(can_take_tails, options=Options(hardware))
    tile, head = max(tile_sides(hardware)), widest_head(hardware)
    return Abilities(hardware, tile, head, can_share, can_join, can_take)


def schedule(kernel: Kernel, options: Options) -> list[Launch]:
    """The launches of `kernel`. Where sizes are symbolic, conditions pick among them."""
    return overlapped(_variants(kernel, options), options.hardware)


def _variants(kernel: Kernel, options: Options) -> list[Launch]:
    if all(tensor.size is ZERO for tensor in kernel.outputs):
        return []
    if isinstance(kernel, ScatterKernel):
        return schedule_scatter(kernel, options)
    if isinstance(kernel, RoutingKernel):
        return schedule_routing(kernel, options)
    if isinstance(kernel, SortKernel):
        return schedule_sort(kernel, options)
    if isinstance(kernel, DrawKernel):
        return schedule_draw(kernel, options)
    if isinstance(kernel, CombineKernel):
        return [schedule_collect(kernel)]
    if isinstance(kernel, SiblingKernel):
        return schedule_siblings(kernel, options)
    variant = aligned_variant(kernel)
    if variant is None:
        return _launches(kernel, options, is_main=True)
    is_aligned, aligned = variant
    return [
        *when(is_aligned, _launches(aligned, options, is_main=True)),
        *when(op("logical_not", is_aligned), _launches(kernel, options, is_main=False)),
    ]


def _launches(kernel: Kernel, options: Options, *, is_main: bool) -> list[Launch]:
    if sliding := schedule_windows(kernel, options):
        return [sliding]
    if isinstance(kernel, GemmKernel):
        return schedule_gemm(kernel, options, is_main=is_main)
    if isinstance(kernel, AttentionKernel):
        return schedule_attention(kernel, options)
    if isinstance(kernel, ScanKernel):
        return schedule_scan(kernel, options)
    if isinstance(kernel, RowKernel):
        thin = schedule_matrix_vector(kernel, options)
        return thin or schedule_row(kernel, options, is_main=is_main)
    return [schedule_pointwise(kernel, options)]


def _margins(kernel: Kernel) -> list[tuple[Index, str]]:
    if not isinstance(kernel, SortKernel) or at_most(kernel.count, kernel.length):
        return []
    return [(kernel.length - kernel.count, "a sorted row is shorter than the k taken from it")]


def schedule_kernel(kernel: Kernel, options: Options) -> Scheduled:
    launches, nodes = schedule(kernel, options), [*kernel.roots, *kernel.axes]
    margins = _margins(kernel) if launches else []
    scheduled = Scheduled(
        kernel.kind, kernel.ops, launches, nodes, kernel.bytes_saved, margins=margins
    )
    if verifier.is_on:
        _verify(kernel, scheduled)
    if not options.guard or not kernel.stores:
        return scheduled
    return replace(scheduled, undecided=guard_launches(scheduled.name, kernel, launches))


def schedule_together(
    kind: str, kernels: Sequence[Kernel], params: Collection[Tensor], options: Options
) -> Scheduled:
    """Several kernels as one function, to which the tensors between them are scratch."""
    launches: list[Launch] = []
    doubts: set[str] = set()
    for kernel in kernels:
        scheduled = schedule_kernel(kernel, options)
        between = tuple(tensor for tensor in kernel.outputs if tensor not in params)
        launches += [replace(x, scratch=(*x.scratch, *between)) for x in scheduled.launches]
        doubts.update(scheduled.undecided or ())
    return Scheduled(kind, (), launches, undecided=sorted(doubts) if options.guard else None)


def _verify(kernel: Kernel, scheduled: Scheduled) -> None:
    stored = [store.tensor for store in kernel.stores] or kernel.outputs
    known = {*kernel.inputs, *stored, *scheduled.scratch}
    for launch in scheduled.launches:
        where = f"{scheduled.name}, {launch.schedule}"
        verifier.require(known.issuperset(launch.parameters.tensors), where, "a tensor is unknown")
        is_for_host = not (launch.condition.free or launch.blocks.free)
        verifier.require(is_for_host, where, "its grid depends on a loop variable")
