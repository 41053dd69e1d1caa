"""Which of a row's reductions can be made in one pass over it."""

from __future__ import annotations

from collections.abc import Sequence

from relax_fuse.ir.index import Role, Var
from relax_fuse.ir.node import Node, find, postorder
from relax_fuse.ir.peaks import AgainstPeak
from relax_fuse.ir.value import Reduce
from relax_fuse.kinds.kernel import Kernel


def followers_of_peaks(kernel: Kernel, columns: Sequence[Var]) -> list[AgainstPeak]:
    """The reductions over `columns` that can be made in the same pass as their peaks."""
    found: list[AgainstPeak] = []
    for reduction in (x for x in kernel.reductions if x.axis in columns):
        peaks = find(Reduce, [reduction.body])[-1:]
        for peak in (x for x in peaks if x.axis is reduction.axis):
            if all(x.reduction is not peak for x in found):
                found += filter(None, [AgainstPeak.match(reduction, peak.body, peak, peak.combine)])
    return found


def rounds_of(kernel: Kernel, followers: Sequence[AgainstPeak]) -> list[list[Reduce]]:
    """The other row reductions, gathered by axis and by how many they must wait for."""
    depth: dict[Node, int] = {}
    rounds: dict[tuple[int, Var], list[Reduce]] = {}
    following = {follower.reduction for follower in followers}
    for node in postorder(kernel.roots):
        depth[node] = max((depth[child] for child in node.children), default=0)
        if isinstance(node, Reduce) and node.axis.role is Role.COLUMN and node not in following:
            depth[node] += 1
            rounds.setdefault((depth[node], node.axis), []).append(node)
    return [rounds[key] for key in sorted(rounds, key=lambda key: key[0])]
