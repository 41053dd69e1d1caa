"""Which of a graph's values a kernel may have computed, given those that it read."""

import heapq
from collections.abc import Collection, Iterator

from .reference import Bounded, Step
from .reference.replay import Steps
from .reference.trees import leaves


def computable(steps: Steps, read: Collection[Bounded]) -> Iterator[Bounded]:
    """The values that follow from some of `read` and from nothing else but constants, in order."""
    reached, seen = set(read), set[Step]()
    waiting: list[tuple[int, Step]] = []

    def offer_readers(x: Bounded) -> None:
        for step in steps.readers.get(x, ()):
            if step not in seen:
                seen.add(step)
                heapq.heappush(waiting, (steps.order[step], step))

    for x in read:
        offer_readers(x)
    while waiting:
        _, step = heapq.heappop(waiting)
        if all(x in reached or x not in steps.variables for x in leaves(step.operands)):
            for x in leaves(step.result):
                if x not in reached:
                    reached.add(x)
                    offer_readers(x)
                    yield x


def pending(
    steps: Steps, outputs: Collection[Bounded], known: Collection[Bounded], most_sums: int
) -> list[Bounded]:
    """The values that `outputs` still need, and that lie at most `most_sums` sums past `known`.

    A kernel that leaves an operand unread, rightly or not, has computed one of these.
    """
    needed, waiting = set[Bounded](), list(outputs)
    while waiting:
        x = waiting.pop()
        if x not in needed and x not in known and x in steps.producers:
            needed.add(x)
            waiting += leaves(steps.producers[x].operands)
    depths: dict[Bounded, int] = {}
    for x in sorted(needed, key=steps.place):
        step = steps.producers[x]
        before = max((depths.get(y, 0) for y in leaves(step.operands)), default=0)
        depths[x] = before + step.kind.sums
    return [x for x, depth in depths.items() if depth <= most_sums]
