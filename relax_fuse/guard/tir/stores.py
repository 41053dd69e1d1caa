"""Whether a store of a scheduled PrimFunc leaves its buffer, or is made by several threads."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Any

import numpy as np
from tvm import tirx

from relax_fuse.bridge.walks import collect, substitute

from ..points import Unknown, first_alike, first_true
from .accesses import Write
from .iterations import Iterations, is_inside, is_vector, proves, ravel, shape_of
from .trials import Trials

#: A message, and whether it is of a fault; None if the store is proved free of that fault.
Verdict = tuple[str, bool] | None


def overrun(write: Write, trials: Trials) -> Verdict:
    cleared = 0
    for sizes in trials.sizes:
        with suppress(Unknown):
            shape, run = shape_of(write.buffer, sizes), Iterations(write, sizes)
            if (at := first_true(~is_inside(run.indices, shape))) is not None:
                element = run.indices[:, at].tolist()
                message = f"stores to {element}, outside the shape {list(shape)}"
                if write.buffer in trials.overrun_anyway:
                    return f"{message}, at sizes that its definition does not allow either", False
                return message, True
            cleared += run.is_exhaustive
    if trials.are_all and cleared == len(trials.sizes):
        return None
    for index, extent in zip(write.indices, write.buffer.shape, strict=True):
        if is_vector(write) or not all(
            proves(claim, write.loops, _facts(write, trials))
            for claim in (index >= 0, index < extent)
        ):
            return "the store may leave its buffer", False
    return None


def race(write: Write, trials: Trials, has_barriers: bool) -> Verdict:
    threads = [loop for loop in write.loops if loop.thread]
    if not threads:
        return None
    # A loop around the threads runs on the host, and each of its steps is a launch of its own.
    launch = [loop.var for loop in takewhile(lambda loop: not loop.thread, write.loops)]
    also = [*launch, *(loop.var for loop in threads), *collect(tirx.Var, write.value)]
    cleared = 0
    for sizes in trials.sizes:
        with suppress(Unknown):
            shape, run = shape_of(write.buffer, sizes), Iterations(write, sizes, also)
            places = np.stack([ravel(run.indices, shape), *run.of(launch)])
            other = first_alike(np.unique(places, axis=1, return_inverse=True)[1].ravel())
            clashes = _differ(run.of([loop.var for loop in threads]), other)
            clashes &= is_inside(run.indices, shape)
            if not clashes.any():
                cleared += run.is_exhaustive
                continue
            harmful = clashes & (write.accumulates | _differ(_ingredients(write, run), other))
            at = int((harmful if harmful.any() else clashes).argmax())
            pair = " and ".join(run.thread(threads, each) for each in (other[at], at))
            message = f"threads {pair} both store to {run.indices[:, at].tolist()}"
            if harmful.any() and not has_barriers:
                return message, True
            return f"{message}, perhaps in turn or the same value", False
    if (trials.are_all and cleared == len(trials.sizes)) or _owns_its_elements(write, trials):
        return None
    return "several threads may store to one element", False


def _differ(rows: np.ndarray, other: np.ndarray) -> np.ndarray:
    return (rows != rows[:, other]).any(axis=0)


def _ingredients(write: Write, run: Iterations) -> np.ndarray:
    """What is known to go into the value: which reads happen and where, or else its variables."""
    parts = [] if write.reads else collect(tirx.Var, write.value)
    rows = [np.zeros((0, run.count), np.int64)]
    for part in parts:
        with suppress(Unknown):
            rows.append(run.of([part]))
    for read in write.reads:
        with suppress(Unknown):
            happens = run.of(read.conditions).all(axis=0)
            for index in read.indices:
                with suppress(Unknown):
                    rows.append(np.where(happens, run.of([index]), -1))
    return np.concatenate(rows)


def _facts(write: Write, trials: Trials) -> list[Any]:
    return [*(size >= 0 for size in trials.sizes[0]), *write.conditions]


def _owns_its_elements(write: Write, trials: Trials) -> bool:
    """Proves that two iterations which store to one element belong to one thread."""
    if is_vector(write):
        return False
    twin = {loop.var: tirx.Var(f"{loop.var.name}_twin", str(loop.var.ty)) for loop in write.loops}
    loops = [
        *write.loops,
        *(
            replace(
                x,
                var=twin[x.var],
                start=substitute(x.start, twin),
                extent=substitute(x.extent, twin),
            )
            for x in write.loops
        ),
    ]
    facts = [
        *_facts(write, trials),
        *(substitute(condition, twin) for condition in write.conditions),
        *(tirx.EQ(index, substitute(index, twin)) for index in write.indices),
    ]
    same = (tirx.EQ(loop.var, twin[loop.var]) for loop in write.loops if loop.thread)
    return proves(tirx.all(*same), loops, facts)
