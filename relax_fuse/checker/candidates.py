"""Which of a graph's values a kernel may have computed, given those that it read."""

import heapq
import math
from collections.abc import Collection, Iterator

from .reference import Bounded, Step
from .reference.replay import Steps
from .reference.trees import leaves


def is_product(step: Step) -> bool:
    return step.op.endswith(("matmul", "einsum")) or step.op.startswith("nn.conv")


def computable(
    steps: Steps, read: Collection[Bounded], most_products: float = math.inf
) -> Iterator[Bounded]:
    """The values that follow from some of `read` and from nothing else but constants, in order.

    None lies more than `most_products` products past `read`.
    """
    reached, seen = dict.fromkeys(read, 0), set[Step]()
    waiting: list[tuple[int, Step]] = []

    def offer_readers(x: Bounded) -> None:
        for step in steps.last_needed_by.get(x, ()):
            if step not in seen:
                seen.add(step)
                heapq.heappush(waiting, (steps.order[step], step))

    for x in read:
        offer_readers(x)
    while waiting:
        _, step = heapq.heappop(waiting)
        operands = step.tensors
        depth = max(reached.get(x, 0) for x in operands) + is_product(step)
        if depth <= most_products and all(
            x in reached or x not in steps.variables for x in operands
        ):
            for x in leaves(step.result):
                if x not in reached:
                    reached[x] = depth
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
            waiting += steps.producers[x].tensors
    depths: dict[Bounded, int] = {}
    for x in sorted(needed, key=steps.place):
        step = steps.producers[x]
        before = max((depths.get(y, 0) for y in step.tensors), default=0)
        depths[x] = before + step.kind.sums
    return [x for x, depth in depths.items() if depth <= most_sums]
