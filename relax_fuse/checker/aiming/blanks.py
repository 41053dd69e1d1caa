"""Results that are nowhere finite, and whether any input could make them so."""

from collections.abc import Sequence

import numpy as np

from ..reference import Bounded, Step
from ..reference.trees import leaves, map_leaves

# Among them they lie in the domain of every function, and make an index that is in range.
_PROBES = (0.5, 1.5, -0.5, 0.0)


def is_blank(x: Bounded) -> bool:
    return bool(x.value.size) and not np.isfinite(x.value).any()


def _is_forced_by(step: Step, x: Bounded, variable: set[Bounded]) -> bool:
    """Whether its constants and zeros leave `x` blank, whatever its other operands are."""
    if step.prim_func is not None or step.is_inner:
        return False
    free = [y for y in leaves(step.operands) if y in variable and y.value.any()]
    for probe in _PROBES:
        filled = {y: Bounded.exactly(np.full(y.shape, probe), y.dtype) for y in free}
        with np.errstate(all="ignore"):
            results = step.compute(map_leaves(lambda y, f=filled: f.get(y, y), step.operands))  # type: ignore[misc]
        if not is_blank(leaves(results)[leaves(step.result).index(x)]):
            return False
    return True


def are_forced(results: Sequence[Bounded], steps: Sequence[Step], variable: set[Bounded]) -> bool:
    """Whether the blank ones among `results` all come from the likes of a division by zero.

    Zeros that are computed, as by `x - x`, may be chance, so one run does not settle this.
    """
    pending = set(filter(is_blank, results))
    for step in reversed(steps):
        operands = leaves(step.operands)
        for x in pending.intersection(leaves(step.result)).difference(operands):
            pending.remove(x)
            if _is_forced_by(step, x, variable):
                continue
            if not (earlier := list(filter(is_blank, operands))):
                return False
            pending.update(earlier)
    return pending.isdisjoint(variable)
