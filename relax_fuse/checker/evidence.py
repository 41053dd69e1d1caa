"""Judges the outputs of one run. Where the reference's bounds say too little, other runs speak."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .compare import Comparison, compare, vague
from .execution import Run
from .follow import Followed, follow
from .observation import same_bytes
from .reference import Bounded, Replay, Trace, scale_of
from .reference.bounds import Array, between, epsilon, is_float
from .reference.selections import Part, pick
from .reference.steps import Deferred
from .reference.trees import leaves

# Two runs of a right program differ by less than this many times what two right programs do.
_RERUN_SPREAD = 8
# An output is wrong if it is this many times as far from the reference as a right program's.
_FAR = 64


@dataclass(frozen=True)
class Judgement:
    comparisons: tuple[Comparison, ...]
    followed: Followed
    outputs: Any

    @property
    def is_right(self) -> bool:
        return self.followed.fault is None and all(each.ok for each in self.comparisons)


def _all(kind: type, tree: Any) -> Iterator[Any]:
    if isinstance(tree, kind):
        yield tree
    elif isinstance(tree, tuple | list):
        for branch in tree:
            yield from _all(kind, branch)


def _instead(tree: Any, parts: Iterator[Part]) -> Any:
    if isinstance(tree, tuple):
        return tuple(_instead(branch, parts) for branch in tree)
    return next(parts) if isinstance(tree, Part) else tree


def _got(array: Array, part: Part) -> Array:
    return Bounded.exactly(pick(array, part.selection), part.bounds.dtype).value


def _holds(part: Part, actual: Array) -> bool:
    return all(each.ok for each in compare(actual, part))


def _confined(part: Part, where: Array, value: Array, lo: Array, hi: Array) -> Part:
    x = part.bounds
    value, lo, hi = (np.where(where, *pair) for pair in ((value, x.value), (lo, x.lo), (hi, x.hi)))
    return replace(part, bounds=replace(between(value, lo, hi, x.dtype), unspecified=x.unspecified))


def _vouched(part: Part, actual: Array, other: Array, other_part: Part) -> Part:
    """An element is right if a right program has the same one, and was judged there."""
    is_vague = vague(part.bounds)
    if (
        not is_vague.any()
        or part.bounds.shape != part.shape
        or other_part.bounds.shape != part.shape
    ):
        return part
    got = _got(actual, part)
    is_shared = is_vague & ~vague(other_part.bounds) & (got == _got(other, part))
    theirs = other_part.bounds
    return _confined(part, is_shared, theirs.value, theirs.lo, theirs.hi)


def _refuted(part: Part, actual: Array, other: Array, plain: Bounded) -> Part:
    """Holds vague elements to the unfused program's distance, if most are far beyond it."""
    is_vague = vague(part.bounds) & np.isfinite(plain.value)
    if isinstance(plain, Deferred) or not is_float(plain.dtype) or not is_vague.any():
        return part
    scale = scale_of(plain)
    theirs, ours = (
        np.median(np.nan_to_num(np.abs(_got(x, part) - plain.value) / scale, nan=np.inf)[is_vague])
        for x in (other, actual)
    )
    allowed = max(_FAR * theirs, 1 / 4)
    if ours <= allowed:
        return part
    return _confined(
        part, is_vague, plain.value, *(plain.value + k * allowed * scale for k in (-1, 1))
    )


def _rerun(part: Part, actual: Array, observed: Array, other: Array | None, wide: Part) -> Part:
    """Bounds for a run that was not observed, and differs from the one that was.

    Atomic sums do that, and so do races. `wide` holds for any run, but may say nothing.
    """
    if not is_float(part.bounds.dtype):
        return wide
    seen = Bounded.exactly(_got(observed, part), part.bounds.dtype)
    spread = epsilon(seen.dtype) * scale_of(seen)
    if other is not None:
        gaps = np.nan_to_num(_got(other, part) - seen.value, posinf=0, neginf=0)
        spread = np.maximum(spread, np.sqrt(np.mean(gaps**2)))
    near = replace(part, bounds=seen.widened(_RERUN_SPREAD * spread))
    if not (_holds(near, actual) and _holds(wide, actual)):
        return wide
    is_helped = vague(wide.bounds) & ~vague(part.bounds)
    return _confined(wide, is_helped, seen.value, near.bounds.lo, near.bounds.hi)


def _for_any_run(trace: Trace, x: Bounded, part: Part, samples: bool) -> Part:
    if samples or trace.steps.communicates:  # It would take too long, or the other ranks' help.
        return replace(part, bounds=part.bounds.anything_where(True))
    return Part.all_of(Replay(trace.steps, {}).narrowed(x))


def judge(trace: Trace, run: Run, witness: Judgement | None, samples: bool) -> Judgement:
    """`witness` is that of another program on the same inputs. `samples` is as for `follow`."""
    assert run.observation is not None
    witness = witness if witness and witness.is_right else None
    values = witness.followed.values if witness else None
    followed = follow(trace, run.observation, samples=samples, witness=values)
    judgement = Judgement(
        tuple(compare(run.observed_outputs, followed.expected)), followed, run.outputs
    )
    if not judgement.is_right:
        return judgement
    parts, plain = list(_all(Part, followed.expected)), leaves(trace.outputs)
    observed, actual = (list(_all(np.ndarray, x)) for x in (run.observed_outputs, run.outputs))
    others: list[Any] = list(_all(np.ndarray, witness.outputs)) if witness else [None] * len(parts)
    with np.errstate(all="ignore"):
        if witness:
            theirs = _all(Part, witness.followed.expected)
            parts = list(map(_vouched, parts, observed, others, theirs))
        if witness and followed.has_strays:
            parts = list(map(_refuted, parts, observed, others, plain))
        for k, (x, part) in enumerate(zip(plain, parts, strict=True)):
            if not same_bytes(actual[k], observed[k]) and not _holds(part, actual[k]):
                wide = _for_any_run(trace, x, part, samples)
                parts[k] = _rerun(part, actual[k], observed[k], others[k], wide)
    expected = _instead(followed.expected, iter(parts))
    return Judgement(
        tuple(compare(run.outputs, expected)), replace(followed, expected=expected), run.outputs
    )
