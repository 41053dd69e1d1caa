"""Finds the two axes that a kernel exchanges between its loads and its stores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from relax_fuse.emit.vectors import heaviest, lane_count
from relax_fuse.ir.axes import estimate, refine, size, spread, stride
from relax_fuse.ir.index import ONE, Index, Var
from relax_fuse.ir.node import Rewriter, find
from relax_fuse.ir.value import Load, Lookup
from relax_fuse.kinds.kernel import Kernel

_MOST_LANES, _MOST_LANES_OF_INDICES = 8, 4


@dataclass(frozen=True)
class Crossing:
    """The first store of `kernel` is contiguous along `written`, but `source` along `read`."""

    kernel: Kernel
    written: Var
    read: Var
    #: The offset of one of its large accesses.
    source: Index
    most_lanes: int = _MOST_LANES

    @property
    def others(self) -> list[Var]:
        return [axis for axis in self.kernel.axes if axis not in (self.written, self.read)]

    def lanes(self, extent: Index) -> int:
        return min(lane_count(self.kernel.accesses, extent), self.most_lanes)


def find_crossing(kernel: Kernel) -> Crossing | None:
    axes, finer = refine(kernel.axes, kernel.roots)
    kernel = _over(kernel, axes, finer)
    return _crossing(kernel) and _crossing(_merged(kernel))


def _crossing(kernel: Kernel) -> Crossing | None:
    def contiguous(offset: Index) -> Var | None:
        return next((axis for axis in kernel.axes if stride(offset, axis) is ONE), None)

    written = contiguous(kernel.stores[0].offset)
    if written is None:
        return None
    for access in heaviest(kernel.accesses):
        read, step = contiguous(access.offset), stride(access.offset, written)
        is_gathered = any(written in index.free for index in find(Lookup, [access.offset]))
        if read is None or read is written:
            continue
        if is_gathered or (step and (estimate(step) > 2 or step is read.extent)):
            return Crossing(kernel, written, read, access.offset)
    # A gather within each row stays near its neighbours along the rows of its indices.
    for access in (x for x in heaviest(kernel.loads) if contiguous(x.offset) is None):
        lookups = (x for term in access.offset.terms for x in term if isinstance(x, Lookup))
        for indices in (x.value for x in lookups if isinstance(x.value, Load)):
            read = contiguous(indices.offset)
            if read is not None and read is not written and written in indices.free:
                return Crossing(kernel, written, read, indices.offset, _MOST_LANES_OF_INDICES)
    return None


def _merged(kernel: Kernel) -> Kernel:
    """With each run of axes that its large accesses walk as one, such as an image's, made one."""
    accesses = heaviest(kernel.accesses)

    def continues(outer: Var, inner: Var) -> bool:
        steps = [(stride(x.offset, outer), stride(x.offset, inner)) for x in accesses]
        is_masked = any(not x.mask.free.isdisjoint((outer, inner)) for x in accesses)
        return not is_masked and all(near and far is near * inner.extent for far, near in steps)

    runs: list[list[Var]] = []
    for axis in kernel.axes:
        if runs and continues(runs[-1][-1], axis):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    axes = [run[0] if len(run) == 1 else Var(run[0].name, size(run)) for run in runs]
    places = (spread(axis, run) for axis, run in zip(axes, runs, strict=True))
    return _over(kernel, axes, {old: new for place in places for old, new in place.items()})


def _over(kernel: Kernel, axes: Sequence[Var], places: dict[Var, Index]) -> Kernel:
    return replace(kernel.rewritten(Rewriter(places)), axes=tuple(axes))
