"""Turns stages into kernels, in one pass from the results back to the inputs.

By the time a stage is reached, every kernel that reads it is known, with the indices at which it
does. The stage is then computed within them, stored by one of them on the side, or made the root
of a new kernel.
"""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from relax_fuse.ir import dtypes, verifier
from relax_fuse.ir.axes import estimate, size
from relax_fuse.ir.stage import Stage
from relax_fuse.ir.value import Tensor
from relax_fuse.kinds.gemm import GemmKernel
from relax_fuse.kinds.kernel import Alignment, Kernel
from relax_fuse.kinds.pointwise import PointwiseKernel

from .abilities import Abilities
from .chains import stream_chains
from .cost import chain_costs
from .diagonals import with_diagonals
from .duplicates import without_duplicate_stores
from .group import Group
from .index_checks import with_checks, without_unused_checks
from .layouts import channels_last
from .matrices import weights_as_matrices
from .overwrites import Overwrites, readers_first
from .padding import mark_padding
from .phases import in_phases
from .pieces import only_reduced, reduce_in_pieces
from .policy import Policy
from .reductions import (
    epilogue_ends,
    normalised,
    product_origins,
    readers_of,
    row_statistics,
)
from .refusal import Refusal, still_apart
from .scatter_add import join_scatter_adds
from .split import split_long_reductions
from .summaries import with_summaries
from .term_order import along_memory
from .views import fold_views, live_stages

#: How many of a tensor's readers are tried as a host for the others, to keep planning linear.
_MERGE_CANDIDATES = 4
_IN_TWO_STEPS = "the reduction is long and has few results, so it takes two steps"
_COPIED = "an operand is copied with its channels last, so that its windows load as vectors"


@dataclass(frozen=True)
class Grouping:
    """`kernels` are in launch order. `aliases` maps needed tensors to the ones they reshape."""

    kernels: list[Kernel]
    aliases: dict[Tensor, Tensor]
    refusals: list[Refusal]


def group_stages(
    stages: Sequence[Stage],
    needed: Collection[Tensor],
    abilities: Abilities,
    *,
    trap: bool,
    pinned: Collection[Tensor] = (),
) -> Grouping:
    """Kernels that leave every tensor of `needed` in memory. With `trap`, they check indices.

    A `pinned` tensor shares its storage with no other.
    """
    if verifier.is_on:
        verifier.verify_stages(stages)
    stages = list(map(with_checks, stages)) if trap else stages
    written = [x for s in stages if s.base for x in (s.base, s.tensor, s.result)]
    needed = {*needed, *written}
    stages, aliases = fold_views(stages, needed, pinned)
    stages = readers_first(stages) if written else stages
    needed = {*needed, *aliases.values()}
    stages, refusals = stream_chains(stages, needed, abilities)
    stages, copies = channels_last(stages, needed, abilities.hardware)
    stages = along_memory(live_stages(stages, set(needed)))
    # A reduction that a GEMM begins is in parts already. If none does after all, it may need some.
    whole = only_reduced(stages, needed, abilities.hardware)
    kernels, declined = _kernels(stages, needed, copies, whole, abilities)
    if any(isinstance(x, GemmKernel) and whole.intersection(x.outputs) for x in kernels):
        kernels, declined = _kernels(stages, needed, copies, set(), abilities)
    kernels = weights_as_matrices(list(map(in_phases, kernels)), copies)
    kernels = with_summaries(with_diagonals(kernels))
    return Grouping(kernels, aliases, [*refusals, *declined])


def _kernels(
    stages: list[Stage],
    needed: set[Tensor],
    copies: set[Tensor],
    whole: set[Tensor],
    abilities: Abilities,
) -> tuple[list[Kernel], list[Refusal]]:
    stages, partials = split_long_reductions(stages, abilities.hardware, whole)
    apart = dict.fromkeys(partials, _IN_TWO_STEPS) | dict.fromkeys(copies, _COPIED)
    planner = _Planner(stages, needed | copies, apart, abilities)
    kernels = without_duplicate_stores([x.kernel() for x in planner.launch_order()], needed)
    kernels = join_scatter_adds(kernels, needed) if abilities.adds_atomically else kernels
    together = [kernel for kernel in kernels if kernel.stores[0].onto is not None]
    refusals = still_apart(planner.refusals, together)
    kernels = list(map(without_unused_checks, mark_padding(kernels, needed)))
    products = [x for x in kernels if isinstance(x, GemmKernel)]
    kernels = reduce_in_pieces(kernels, stages, needed, abilities.hardware)
    stored = {tensor for kernel in kernels for tensor in kernel.outputs}
    unstored = {op for x in products if stored.isdisjoint(x.outputs) for op in x.ops}
    return kernels, [refusal for refusal in refusals if refusal.ops[0] not in unstored]


class _Planner:
    """Each tensor of `apart` gets a kernel of its own, for the reason given."""

    def __init__(
        self,
        stages: list[Stage],
        needed: set[Tensor],
        apart: dict[Tensor, str],
        abilities: Abilities,
    ) -> None:
        self.refusals: list[Refusal] = []
        self._stages, self._needed, self._apart = stages, needed, apart
        self._readers = readers_of(stages)
        ends = epilogue_ends(stages, self._readers, needed)
        self._statistics = row_statistics([s for s in stages if s.tensor not in apart])
        norms = normalised(stages, self._statistics)
        # Work that follows an epilogue would be repeated from its end, not from its start.
        self._policy = Policy(chain_costs(stages, {*needed, *ends}), ends, norms, abilities)
        self._origins = product_origins(stages)
        self._groups: dict[Group, None] = {}
        self._users: dict[Tensor, dict[Group, None]] = {}
        self._merged_into: dict[Group, Group] = {}
        self._overwrites = Overwrites(self._current, self._reach)

        for position in reversed(range(len(stages))):
            self._place(stages[position], position)
        self.refusals.reverse()
        for tensor in list(self._users):
            self._merge_users(tensor, only_streamed=True)
        self._merge_counters()

    def launch_order(self) -> list[Group]:
        readers = {group: self._readers_of(group) for group in self._groups}
        waiting = Counter(reader for group in readers for reader in readers[group])
        ready = sorted((group.position, group) for group in readers if not waiting[group])
        order = []
        while ready:
            order.append(group := heapq.heappop(ready)[1])
            for reader in readers[group]:
                waiting[reader] -= 1
                if not waiting[reader]:
                    heapq.heappush(ready, (reader.position, reader))
        assert len(order) == len(readers), "kernels depend on each other in a cycle"
        return order

    def _place(self, stage: Stage, position: int) -> None:
        tensor = stage.result
        if reduction := self._statistics.get(tensor):
            # Once a reader has rows, it computes a statistic once for each of them.
            for group in self._users_of(tensor):
                group.share_masked_uses(tensor)
                if group.kind is PointwiseKernel and self._policy.wants_rows(
                    stage, reduction, group
                ):
                    group.adopt_rows(group.uses[tensor][0])
        users = self._merge_users(tensor)
        self._users.pop(tensor, None)
        if stage.base or tensor in self._overwrites:
            return self._place_version(stage, position, users)
        reason = self._apart.get(tensor) or self._objection(stage, users)
        if reason is None and tensor not in self._needed:
            for group in users:
                self._fuse(stage, group)
            return

        host = None if tensor in self._apart else self._side_store(stage, users)
        if host is None:
            host = Group(stage, position)
            self._groups[host] = None
        others = [group for group in users if group is not host]
        if others and host not in users:
            readers = [self._stages[reader].ops[0] for reader in self._readers[tensor]]
            ops = dict.fromkeys([stage.ops[0], *(op for op in readers if op not in host.ops)])
            reason = reason or "it is stored anyway, as a result or for an op that is not fused"
            self.refusals.append(Refusal(tuple(ops), reason))
        for group in others:
            del group.uses[tensor]
            host.readers.add(group)
        self._fuse(stage, host)

    def _place_version(self, stage: Stage, position: int, users: list[Group]) -> None:
        """A write, or what one overwrites. Either is in memory before anything reads it."""
        host = Group(stage, position)
        self._groups[host] = None
        for group in users:
            del group.uses[stage.result]
        host.readers.update(users, self._overwrites.writers_of([stage.result]))
        self._overwrites.note(stage, host)
        self._fuse(stage, host)

    def _objection(self, stage: Stage, groups: list[Group]) -> str | None:
        return self._overwrites.objection(stage, groups) or self._policy.objection(stage, groups)

    def _side_store(self, stage: Stage, users: list[Group]) -> Group | None:
        """A reader that can compute `stage` and store it too, now doing so."""
        for group in sorted(users, key=lambda group: group.position)[:_MERGE_CANDIDATES]:
            use = group.covering_use(stage.tensor)
            others = [other for other in users if other is not group]
            if use and not self._objection(stage, [group]) and not self._reach(others, group):
                group.outputs.append(use)
                return group
        return None

    def _fuse(self, stage: Stage, group: Group) -> None:
        if self._policy.wants_parts_apart(stage):
            group.unroll_parts(stage)
        group.fuse(stage)
        group.readers |= self._overwrites.writers_of(use.tensor for use in stage.loads) - {group}
        for use in stage.loads:
            self._users.setdefault(use.tensor, {})[group] = None

    def _users_of(self, tensor: Tensor) -> list[Group]:
        current = dict.fromkeys(map(self._current, self._users.get(tensor, ())))
        return [group for group in current if group.uses.get(tensor)]

    def _merge_users(self, tensor: Tensor, *, only_streamed: bool = False) -> list[Group]:
        """The groups that read `tensor`, after joining those that can run as one kernel."""
        users = self._users_of(tensor)
        if only_streamed:
            users = [g for g in users if estimate(tensor.size) >= estimate(size(g.axes))]
        # A pointwise group can join any kind, so it is the guest.
        users.sort(key=lambda group: (group.kind.joins_any, group.position))
        hosts: list[Group] = []
        for guest in users:
            if not any(self._merge(host, guest, tensor) for host in hosts[-_MERGE_CANDIDATES:]):
                hosts.append(guest)
        return hosts

    def _merge(self, host: Group, guest: Group, tensor: Tensor) -> bool:
        mapping = host.kind.alignment(host, guest, tensor)
        if mapping is None or self._share_only_positions(host, guest, tensor):
            return False
        if guest.has_windows and host.kind is not PointwiseKernel:
            return False
        return self._absorb(host, guest, mapping)

    def _merge_counters(self) -> None:
        """Updates of single numbers, such as each layer's length of cache, share a launch."""
        writers = self._overwrites.writers_of(stage.base for stage in self._stages if stage.base)
        counters = (x for x in writers if x.kind is PointwiseKernel and not x.axes)
        hosts: list[Group] = []
        for guest in sorted(counters, key=lambda group: group.position):
            if not any(self._absorb(host, guest, {}) for host in hosts[-_MERGE_CANDIDATES:]):
                hosts.append(guest)

    def _absorb(self, host: Group, guest: Group, mapping: Alignment) -> bool:
        if self._policy.is_full(host) or self._policy.is_full(guest):
            return False
        if self._reach([host], guest) or self._reach([guest], host):
            return False
        host.absorb(guest, mapping)
        self._merged_into[guest] = host
        del self._groups[guest]
        return True

    def _share_only_positions(self, host: Group, guest: Group, tensor: Tensor) -> bool:
        """As the writes of keys and of values do. Apart, each is its own product's epilogue."""
        if tensor.dtype not in dtypes.INTEGERS or tensor.size is size(guest.axes):
            return False
        ours, theirs = ({self._origins.get(x) for x in g.uses} - {None} for g in (host, guest))
        return bool(ours and theirs) and ours.isdisjoint(theirs)

    def _current(self, group: Group) -> Group:
        while group in self._merged_into:
            group = self._merged_into[group]
        return group

    def _readers_of(self, group: Group) -> set[Group]:
        return set(map(self._current, group.readers))

    def _reach(self, sources: list[Group], target: Group) -> bool:
        """Whether `target` waits for any of `sources`."""
        seen, queue = set(sources), list(sources)
        for group in queue:
            readers = self._readers_of(group)
            if target in readers:
                return True
            queue += readers - seen
            seen |= readers
        return False
