"""Inputs just either side of a comparison that has too few elements to get there by chance.

They lie on the line between two draws for which it differs, so no op needs an inverse.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ..reference import Step
from ..reference.bounds import Array, is_float
from ..reference.trees import leaves
from .cases import ORDERINGS, Place, placed

_FEW, _MOST_COMPARISONS = 64, 4
# After each of these many halvings both ends are kept. A narrow type cannot tell the nearest apart.
_HALVINGS = (4, 6, 9)

Outcomes = dict[Place, bytes]


def outcomes_of(steps: Sequence[Step]) -> Outcomes:
    """Of the small comparisons of reals."""
    place = placed()
    return {
        at: step.result.value.tobytes()
        for step, at in zip(steps, map(place, steps), strict=True)
        if step.op in ORDERINGS
        and step.prim_func is None
        and 0 < step.result.value.size <= _FEW
        and is_float(leaves(step.operands)[0].dtype)
    }


def crossings(
    start: list[Array],
    others: Iterator[list[Array]],
    outcomes: Callable[[list[Array]], Outcomes],
) -> Iterator[list[Array]]:
    """`others` differ from `start` only in their reals. An invalid input has no `outcomes`."""
    first = outcomes(start)
    waiting = list(first)[-_MOST_COMPARISONS:]
    while waiting and (end := next(others, None)) is not None:
        last = outcomes(end)
        for place in [at for at in waiting if last.get(at, first[at]) != first[at]]:
            waiting.remove(place)
            near, far = start, end
            for halvings in range(1, _HALVINGS[-1] + 1):
                middle = list(map(_halfway, near, far))
                is_near = outcomes(middle).get(place) == first[place]
                near, far = (middle, far) if is_near else (near, middle)
                if halvings in _HALVINGS:
                    yield from (near, far)


def _halfway(a: Array, b: Array) -> Array:
    if not is_float(a.dtype.name):
        return a
    return np.asarray(a.astype("float64") / 2 + b.astype("float64") / 2).astype(a.dtype)
