"""Write-after-read order: whatever reads a tensor comes before the write that takes its storage.

Stages are first put in that order, and grouping keeps to it. A reader that must still come later,
since it needs the new values too, is given a copy of the old ones.
"""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from relax_fuse.ir.node import find
from relax_fuse.ir.stage import Stage, Write
from relax_fuse.ir.value import Load, Tensor, load
from relax_fuse.kinds.kernel import Kernel, are_own_elements
from relax_fuse.kinds.pointwise import PointwiseKernel

from .group import Group
from .refusal import Refusal
from .steps import Step


def readers_first(stages: Sequence[Stage]) -> list[Stage]:
    """Holds each write back until its base has been read, unless a reader needs the write."""
    positions = {stage.result: at for at, stage in enumerate(stages)}
    writes = {stage.base: at for at, stage in enumerate(stages) if stage.base}
    followers: dict[int, list[int]] = defaultdict(list)
    missing, unread = Counter[int](), Counter[int]()
    for at, stage in enumerate(stages):
        for operand in set(stage.operands):
            if operand in positions:
                followers[positions[operand]].append(at)
                missing[at] += 1
            if writes.get(operand, at) != at:
                unread[writes[operand]] += 1
    ready = [at for at in range(len(stages)) if not missing[at]]
    held: set[int] = set()
    order = []
    while ready or held:
        if ready and unread[ready[0]]:
            held.add(heapq.heappop(ready))
            continue
        at = heapq.heappop(ready) if ready else min(held)
        held.discard(at)
        order.append(stages[at])
        for write in (writes[x] for x in set(stages[at].operands) if writes.get(x, at) != at):
            unread[write] -= 1
            if write in held and not unread[write]:
                held.remove(write)
                heapq.heappush(ready, write)
        for follower in followers[at]:
            missing[follower] -= 1
            if not missing[follower]:
                heapq.heappush(ready, follower)
    return order


class Overwrites:
    """The groups that write in place, among those placed so far. `x in` it if x is overwritten."""

    def __init__(
        self, current: Callable[[Group], Group], reach: Callable[[list[Group], Group], bool]
    ) -> None:
        self._current, self._reach = current, reach
        self._writers: dict[Tensor, Group] = {}

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor in self._writers

    def note(self, stage: Stage, group: Group) -> None:
        if stage.base:
            self._writers[stage.base] = group

    def writers_of(self, tensors: Iterable[Tensor]) -> set[Group]:
        return {self._current(self._writers[x]) for x in tensors if x in self._writers}

    def objection(self, stage: Stage, groups: Sequence[Group]) -> str | None:
        """Why `groups` would read too late what `stage` reads."""
        writers = self.writers_of(use.tensor for use in stage.loads)
        if not writers:
            return None
        own = [group for group in groups if group in writers]
        is_late = len(own) > 1 or any(self._reach(list(writers), group) for group in groups)
        if is_late or not all(self._reads_own_elements(stage, group) for group in own):
            return "it reads a tensor that is overwritten before the reader's kernel has ended"
        return None

    def _reads_own_elements(self, stage: Stage, group: Group) -> bool:
        writes = find(Write, group.definitions.values())
        loads = find(Load, map(stage.at, group.uses[stage.tensor]))
        return group.kind.may_update and all(
            are_own_elements(
                [x for x in loads if x.tensor is base],
                [(w.target, w.offset) for w in writes if w.base is base],
            )
            for base in {write.base for write in writes}
        )


def save_old_values(
    steps: Sequence[Step], twins: Mapping[Tensor, Tensor]
) -> tuple[list[Step], list[Refusal]]:
    """Copies a tensor just before it is overwritten, if a kernel reads it too late."""
    ordered, refusals = list(steps), []
    kernels = {at: step for at, step in enumerate(steps) if isinstance(step, Kernel)}
    writes = {base: at for at, kernel in kernels.items() for base in kernel.overwritten}
    writes |= {twin: writes[tensor] for twin, tensor in twins.items() if tensor in writes}
    saved: dict[int, dict[Tensor, Tensor]] = defaultdict(dict)
    for at, kernel in kernels.items() if writes else ():
        copies = {}
        for old in dict.fromkeys(use.tensor for use in kernel.loads if use.tensor in writes):
            if writes[old] < at or (writes[old] == at and not kernel.can_update(old)):
                copy = replace(old, name=f"{old.name}_saved", overwrites=None)
                copies[old] = saved[writes[old]].setdefault(old, copy)
                reason = f"{old.name} is copied, as its old values are read after it is overwritten"
                ops = dict.fromkeys([kernels[writes[old]].ops[-1], kernel.ops[-1]])
                refusals.append(Refusal(tuple(ops), reason))
        ordered[at] = kernel.reading(copies) if copies else kernel
    return [
        step
        for at, original in enumerate(ordered)
        for step in (*(_saving(*pair, kernels[at]) for pair in saved[at].items()), original)
    ], refusals


def _saving(old: Tensor, copy: Tensor, writer: Kernel) -> Kernel:
    kernel = PointwiseKernel.filling(copy, lambda at: load(old, [at]))
    return replace(kernel, ops=(replace(writer.ops[-1], name="copy"),))
