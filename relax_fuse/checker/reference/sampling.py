"""Keeps bounds narrow through deep graphs.

Worst-case bounds grow by about sqrt(K) in every matrix product, as if all errors had conspired, and
say nothing after a few layers. So each uncertain tensor can also carry samples: what programs that
err in every op, in random directions, would have computed. Samples keep the correlation
between elements, and after each accumulation the bounds shrink to a multiple of their spread.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from .bounds import Array, Bounded, between, is_float, round_to, ulp
from .registry import Kind
from .trees import leaves, map_leaves

SAMPLES = 16
# A right answer lies within this many standard deviations of the samples.
DEVIATIONS = 8


def _directions(rng: np.random.Generator, k: int, result: Bounded) -> Array:
    """True for upwards. In every fourth sample equal elements err alike, as they well may."""
    if k % 4:
        return rng.integers(0, 2, result.shape, dtype=bool)
    bits = np.array(result.value).view("uint64")
    offset, factor = rng.integers(0, 2**64, 2, dtype="uint64")
    return np.asarray(((bits ^ (bits >> 32)) + offset) * (factor | 1) >> 63 == 1)


def _spread(result: Bounded, samples: list[Array]) -> Array:
    gaps = (sample - result.value for sample in samples)
    # `hypot` is slow, and only the squares of float64's own range need it.
    is_wide = result.dtype == "float64"
    norm = functools.reduce(np.hypot, gaps) if is_wide else np.sqrt(sum(gap * gap for gap in gaps))
    return DEVIATIONS * norm / math.sqrt(len(samples))


def _draw(result: Bounded, local: Bounded, upwards: Array, rounds: bool) -> Array:
    """What the op may give for one sample of its operands: half way to the worst case."""
    end = np.where(upwards, local.hi, local.lo)
    sample = np.where(local.uncertain, local.value / 2 + end / 2, local.value)
    if rounds:
        sample = sample + (upwards - 0.5) * ulp(sample, result.dtype)
    return np.clip(sample, result.lo, result.hi)


def _narrowed(result: Bounded, spread: Array) -> Bounded:
    """NaN in `spread` leaves an element as it is."""
    lo = np.fmax(result.lo, round_to(result.value - spread, result.dtype))
    hi = np.fmin(result.hi, round_to(result.value + spread, result.dtype))
    return between(result.value, lo, hi, result.dtype)


def _settle(result: Bounded, samples: list[Array], kind: Kind, rng: np.random.Generator) -> Bounded:
    if kind is Kind.MOVE:
        return replace(result, samples=tuple(samples))
    spread, radius = _spread(result, samples), result.radius
    # A step, kink or pole within the bounds may have been missed by every sample.
    missed = (4 * spread < radius) & (kind in (Kind.POINTWISE, Kind.NORMALISE))
    if missed.any():
        reach = 2 * radius / DEVIATIONS
        for k, sample in enumerate(samples):
            moved = result.value + np.where(_directions(rng, k, result), reach, -reach)
            samples[k] = np.where(missed, moved, sample)
    if kind.sums:
        result = _narrowed(result, np.where(missed | np.isinf(spread), np.nan, spread))
    return replace(result, samples=tuple(samples))


def with_samples(
    results: Any,
    compute: Callable[[Any], Any],
    operands: Any,
    kind: Kind,
    rng: np.random.Generator,
) -> Any:
    """Adds samples to `results`, the rounded outcome of `compute(operands)`."""
    outputs = leaves(results)
    wanted = [is_float(x.dtype) and bool(x.uncertain.any()) for x in outputs]
    if not any(wanted):
        return results
    sampled = any(x.samples for x in leaves(operands))
    drawn: list[list[Array]] = [[] for _ in outputs]
    for k in range(SAMPLES):
        if sampled or k == 0:
            points = {
                x: Bounded.exactly(x.samples[k], x.dtype) for x in leaves(operands) if x.samples
            }
            local = leaves(compute(map_leaves(lambda x: points.get(x, x), operands)))  # noqa: B023
        for samples, result, outcome, is_wanted in zip(drawn, outputs, local, wanted, strict=True):
            if is_wanted and kind is Kind.MOVE and outcome.is_exact:
                samples.append(outcome.value)
            elif is_wanted:
                upwards = _directions(rng, k, result)
                samples.append(_draw(result, outcome, upwards, kind is not Kind.MOVE))
    remaining = iter(drawn)
    return map_leaves(lambda x: _settle(x, s, kind, rng) if (s := next(remaining)) else x, results)
