"""Chooses the updates that are written in place, and turns each into a `Write`.

A write makes a new *version* of a tensor, in the old one's storage. The op's own result becomes a
view of that version, so its readers need no change. An update of a view is one of the tensor behind
it, and putting that view back where it came from then does nothing.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from relax_fuse.ir.axes import estimate, is_bijection, size, stride
from relax_fuse.ir.index import ONE, ZERO, Index, Var, ravel, unravel
from relax_fuse.ir.node import find, substitute
from relax_fuse.ir.stage import Scatter, Stage, Update, Write, define, loop_indices
from relax_fuse.ir.value import (
    TRUE,
    Load,
    Lookup,
    Tensor,
    Value,
    cast,
    conditional,
    factors,
    identity,
    keeping_lookups,
    load,
    op,
)

from .collisions import Collisions


@dataclass(frozen=True)
class Surroundings:
    """What the rest of a function has to do with the tensors of its stages."""

    #: The tensors that must end up in a parameter, each with that parameter.
    finals: Mapping[Tensor, Tensor]
    #: The last position at which something that is not lifted uses a tensor. Infinity if it may
    #: keep it, as a view does.
    handed: Mapping[Tensor, float]
    returned: Collection[Tensor]
    #: The results of kernels that are not ours, whose storage nothing else has.
    fresh: Collection[Tensor]


@dataclass(frozen=True)
class Writing:
    #: What stands in the place of each stage that has changed.
    stages: Mapping[Stage, Sequence[Stage]]
    #: The version of its parameter that each final tensor is.
    homes: Mapping[Tensor, Tensor]


def write_in_place(
    stages: Sequence[Stage], around: Surroundings, *, fuse: bool, trap: bool
) -> Writing:
    """Without `fuse`, the final tensors are computed whole, and only then written."""
    state = set(around.finals.values()) if fuse else set()
    spare = _updates_of_spares(stages, around) if fuse else set()
    versions = _Versions(stages, around, state, spare, trap)
    if versions.detours:
        # A write that does not lead to the final value would only have to be undone.
        versions = _Versions(stages, around, state - versions.detours, spare, trap)
    return Writing(versions.changed, versions.homes)


class _Versions:
    def __init__(
        self,
        stages: Sequence[Stage],
        around: Surroundings,
        state: Collection[Tensor],
        spare: Collection[Stage],
        trap: bool,
    ) -> None:
        self.changed: dict[Stage, list[Stage]] = {}
        self.homes: dict[Tensor, Tensor] = {}
        self.detours: set[Tensor] = set()
        self._around, self._spare = around, spare
        self._stages: dict[Tensor, Stage] = {}
        unsteady = {tensor for tensor, last in around.handed.items() if last == math.inf}
        self._collisions = Collisions(self._stages, unsteady, trap=trap)
        #: The parameters that may be written in part, under their latest versions.
        self._open = {param: param for param in state}
        self._latest = {param: param for param in around.finals.values()}
        #: The parameters that are updated, and all their versions.
        self._state = set(self._latest)
        #: The tensor that each view or update is made from.
        self._made_from: dict[Tensor, Tensor] = {}
        self._views: dict[Tensor, Stage] = {}
        for stage in stages:
            self._visit(stage)

    def _visit(self, stage: Stage) -> None:
        tensor = stage.tensor
        if stage.update and (written := self._written(stage, stage.update)):
            self.changed[stage] = written
            self._views[tensor], self._made_from[tensor] = written[-1], stage.update.base
        elif (data := _combined_into(stage)) and (written := self._combined(stage, data)):
            self.changed[stage] = written
            self._views[tensor], self._made_from[tensor] = written[-1], data
        elif source := _viewed(stage):
            self._views[tensor], self._made_from[tensor] = stage, source
        self._stages[tensor] = self._views.get(tensor, stage)
        if param := self._around.finals.get(tensor):
            self._finish(stage, param)

    def _written(self, stage: Stage, update: Update) -> list[Stage] | None:
        """The stages that write `update` in place. The last is the result, as a view."""
        view = self._located(update.base, stage.indices)
        if version := self._already_written(update, view.tensor):
            return [_viewing(stage, version, view)]
        root = view.tensor
        if size(update.axes) is ZERO:
            return [_viewing(stage, root, view)]
        if not self._may_overwrite(root, stage):
            return None
        totalling: list[Stage] = []
        if update.combine:
            if 2 * size(update.axes).lo > update.base.size.hi:
                return None  # One pass over the whole is cheaper than so many totals.
            update, totalling = self._totalled(stage, update, update.combine)
        wins, helpers = self._collisions.winners(update, stage.ops[0])
        version = self._next_version(root, stage, has_rivals=wins is not TRUE)
        pairs = list(zip(stage.indices, update.place, strict=True))
        offset = substitute(view.offset, {axis: index for axis, index in pairs if axis is not ZERO})
        # An axis of one element, or of a view that has only one, adds nothing to the offset.
        value = keeping_lookups(update.value, [index for axis, index in pairs if axis is ZERO])
        stored = conditional(op("logical_and", update.mask, wins), value)
        write = _writing(stage, update.indices, Write.intern(version, offset, stored))
        return [*totalling, *helpers, write, _viewing(stage, version, view)]

    def _totalled(self, stage: Stage, update: Update, combine: str) -> tuple[Update, list[Stage]]:
        """The same update without a reduction, for elements too narrow to be combined in memory.

        Each place is totalled in a wider type, in the slot of the last entry that names it.
        """
        to_last, helpers = self._collisions.last_alike(update, stage.ops[0])
        shape = _extents(update.indices)
        totals = Tensor(f"{stage.tensor.name}_totals", shape, update.value.dtype)
        slot = substitute(ravel(update.indices, shape), to_last)
        old = cast(load(update.base, update.place), totals.dtype)

        def body(at: Sequence[Index]) -> Value:
            own = {x: index for x, index in zip(update.indices, at, strict=True) if x is not ZERO}
            start = substitute(old, own)
            return Scatter.intern(combine, tuple(update.axes), start, slot, update.value)

        value = cast(load(totals, update.indices), update.base.dtype)
        stages = [*helpers, define(totals, body, stage.ops[0])]
        return replace(update, value=value, combine=None), stages

    def _combined(self, stage: Stage, data: Tensor) -> list[Stage] | None:
        """As `_written`, for a scatter with a reduction: it is atomic, and needs no fill."""
        scatter, view = stage.body, self._located(data, stage.indices)
        assert isinstance(scatter, Scatter)
        # An index into an empty slice would clamp to an element that is not the slice's.
        is_roomy = view.tensor.size is data.size or data.size.lo > 0
        if not is_roomy or not self._may_overwrite(view.tensor, stage):
            return None
        version = self._next_version(view.tensor, stage)
        offset = self._located(data, unravel(scatter.offset, data.shape)).offset
        lost = [x for x in find(Lookup, [scatter.offset]) if x not in find(Lookup, [offset])]
        update = keeping_lookups(scatter.update, lost)
        unused = identity(scatter.combine, scatter.dtype)
        body = Scatter.intern(scatter.combine, scatter.axes, unused, offset, update)
        combining = Stage(version, loop_indices(version.shape), body, stage.ops)
        return [combining, _viewing(stage, version, view)]

    def _next_version(self, root: Tensor, stage: Stage, has_rivals: bool = False) -> Tensor:
        version = Tensor(
            stage.tensor.name, root.shape, root.dtype, overwrites=root, has_rivals=has_rivals
        )
        if param := self._open.pop(root, None):
            self._open[version], self._latest[param] = param, version
            self._state.add(version)
        return version

    def _may_overwrite(self, root: Tensor, stage: Stage) -> bool:
        if root not in self._state:
            return stage in self._spare
        return root in self._open and self._around.handed.get(root, -1) < stage.ops[0].position

    def _already_written(self, update: Update, root: Tensor) -> Tensor | None:
        """The version of `root` that it equals, if it puts back a view that was updated."""
        if not isinstance(value := update.value, Load) or update.mask is not TRUE:
            return None
        if value.indices != update.indices or find(Lookup, update.place):
            return None
        ours, theirs = (
            self._located(update.base, update.place),
            self._located(value.tensor, value.indices),
        )
        if theirs.tensor.overwrites is None or theirs.offset is not ours.offset:
            return None
        # All the writes in between must lie within the view.
        region, tensor = size(update.axes), value.tensor
        while tensor.size is region and tensor in self._made_from:
            if self._located(tensor, loop_indices(tensor.shape)).tensor is root:
                return theirs.tensor
            tensor = self._made_from[tensor]
        return theirs.tensor if tensor is root else None

    def _finish(self, stage: Stage, param: Tensor) -> None:
        """Leaves the tensor of `stage` in `param`, where it may be already."""
        latest, tensor = self._latest[param], stage.tensor
        self._open.pop(latest, None)
        view = self._located(tensor, stage.indices)
        if tensor.size is ZERO or (view.tensor is latest and view.offset is stage.offset):
            self.homes[tensor] = latest
            return
        self.detours.update([param] if latest is not param else [])
        self.homes[tensor] = Tensor(tensor.name, param.shape, param.dtype, overwrites=latest)
        whole = Write.intern(self.homes[tensor], stage.offset, load(tensor, stage.indices))
        self.changed[stage] = [
            *self.changed.get(stage, [stage]),
            _writing(stage, stage.indices, whole),
        ]

    def _located(self, tensor: Tensor, indices: Sequence[Index]) -> Load:
        """The same element, in the tensor behind all views."""
        use = Load.intern(tensor, tuple(indices), TRUE)
        while view := self._views.get(use.tensor):
            pairs = zip(view.indices, use.indices, strict=True)
            use = substitute(view.body, {axis: index for axis, index in pairs if axis is not ZERO})
        return use


def _extents(indices: Sequence[Index]) -> tuple[Index, ...]:
    return tuple(index.extent if isinstance(index, Var) else ONE for index in indices)


def _writing(stage: Stage, indices: tuple[Index, ...], write: Write) -> Stage:
    rows = Tensor(f"{stage.tensor.name}_rows", _extents(indices), write.dtype)
    return Stage(rows, indices, write, stage.ops)


def _viewing(stage: Stage, version: Tensor, view: Load) -> Stage:
    return replace(stage, body=Load.intern(version, view.indices, TRUE), update=None)


def _combined_into(stage: Stage) -> Tensor | None:
    """The tensor that a scatter starts from, if it takes that as it is."""
    start = stage.body.initial if isinstance(stage.body, Scatter) else None
    if not isinstance(start, Load) or start.mask is not TRUE or start.indices != stage.indices:
        return None
    return start.tensor if start.tensor.shape == stage.tensor.shape else None


def _viewed(stage: Stage) -> Tensor | None:
    """The tensor of which `stage` is a view in which no element appears twice."""
    body = stage.body
    if not isinstance(body, Load) or body.mask is not TRUE or find(Lookup, [body]):
        return None
    if len(body.indices) != len(body.tensor.shape) or stage.tensor.padded_runs:
        return None
    steps = {axis: stride(x, axis) for x in body.indices if len(x.free) == 1 for axis in x.free}
    is_slice = all((step := steps.get(axis)) and step.constant for axis in stage.axes)
    is_view = is_slice or is_bijection(body.offset, stage.axes, body.tensor.size)
    return body.tensor if is_view else None


def _updates_of_spares(stages: Sequence[Stage], around: Surroundings) -> set[Stage]:
    """The updates of intermediates that are in memory anyway, and that nothing needs afterwards.

    Any other is cheaper as a select within the kernel that computes or reads it.
    """
    last_need: dict[Tensor, float] = dict.fromkeys(
        [*around.handed, *around.returned, *around.finals], math.inf
    )
    sources = {stage.tensor: source for stage in stages if (source := _viewed(stage))}
    for stage in reversed(stages):
        is_view = stage.tensor in sources
        need = last_need.get(stage.tensor, -1) if is_view else stage.ops[0].position
        for operand in stage.operands:
            last_need[operand] = max(last_need.get(operand, -1), need)
    stored, spare = set(around.fresh), set()
    for stage in stages:
        tensor, update = stage.tensor, stage.update
        if update and not update.combine:
            root = update.base
            while root in sources and sources[root].size is root.size:
                root = sources[root]
            is_small = 2 * estimate(size(update.axes)) <= estimate(tensor.size)
            is_dead = last_need.get(root, math.inf) <= stage.ops[0].position
            # Beside state, a result that leaves our kernels is given storage of its own.
            is_copied = around.finals and last_need.get(tensor) == math.inf
            if root in stored and root not in sources and is_small and is_dead and not is_copied:
                spare.add(stage)
                stored.add(tensor)
                continue
        is_epilogue = any(x in stored and x.size is tensor.size for x in stage.operands)
        if (
            factors(stage.reduction)
            or stage.running
            or isinstance(stage.body, Scatter)
            or is_epilogue
        ):
            stored.add(tensor)
    return spare
