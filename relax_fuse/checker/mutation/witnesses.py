"""Decides whether a mutant changes some result by more than rounding, without the checker.

Both the mutant and the original are compiled and run. Neither the checker's bounds nor its aimed
inputs take part. It lends only what keeps indices valid, and NumPy's values as a gauge of rounding.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm

from relax_fuse.emulator import KernelFault
from relax_fuse.errors import UsageError

from ..domains import find_domains
from ..inputs import fill
from ..outline import Outline
from ..reference import evaluate
from ..reference.bounds import Array, epsilon, float_info, is_float
from ..reference.trees import leaves
from ..shapes import outline_at, outline_if_valid

#: A change counts from this many times the rounding.
_MARGIN = 4
_LONG_SIZES, _MOST_WORK = (64, 300, 1100), 2**21
_SCALES = (1e-3, 0.03, 0.3, 3, 10, 100, 1e4)
_SPECIALS = (np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-7, 6e4, -1e20)

Program = Callable[..., Any]


def arrays_in(outputs: Any) -> list[Array]:
    if isinstance(outputs, tuple | list):
        return [array for item in outputs for array in arrays_in(item)]
    return [np.asarray(outputs)]


def _drawn(outline: Outline, rng: np.random.Generator, from_the_end: bool = False) -> list[Array]:
    domains = find_domains(outline, from_the_end=from_the_end)
    return [fill(rng, like, domains[like]) for like in outline.inputs]


def _sprinkled(x: Array, numbers: Sequence[float], rng: np.random.Generator) -> Array:
    return np.where(rng.random(x.shape) < 3 / max(x.size, 6), rng.choice(numbers, x.shape), x)


def _input_sets(
    mod: tvm.IRModule, sizes: Sequence[dict[str, int]], rng: np.random.Generator
) -> Iterator[list[Array]]:
    first = outline_at(mod, sizes[0])
    yield _drawn(first, rng)
    yield _drawn(first, rng, from_the_end=True)
    longer = [sizes[0] | {name: size} for size in _LONG_SIZES for name in sizes[0]]
    for each in (*sizes[1:], *longer):
        if (outline := outline_if_valid(mod, each)) and outline.padded_work <= _MOST_WORK:
            yield _drawn(outline, rng)
    changes: list[Callable[[Array], Array]] = [
        *(lambda x, scale=scale: x * scale for scale in _SCALES),  # type: ignore[misc]
        *[lambda x: x * rng.choice(_SCALES[1:-2])] * 3,
        lambda x: np.round(2 * x) / 2,
        lambda x: -np.abs(x),
        lambda x: x + 30,
        lambda x: _sprinkled(x, [np.nan], rng),
        *[lambda x: _sprinkled(x, _SPECIALS, rng) if rng.random() < 0.5 else x] * 3,
    ]
    for change in changes:
        yield [
            np.asarray(change(x.astype("float64"))).astype(x.dtype) if is_float(x.dtype.name) else x
            for x in _drawn(first, rng)
        ]


@dataclass(frozen=True)
class _Output:
    """What the original gave, and how far from it each element may be by rounding alone."""

    value: Array
    slack: Array

    @staticmethod
    def of(got: Array, computed: Array, eps: float) -> "_Output":
        """`computed` is NumPy's result, which adds up in float64: the gap is rounding."""
        value, other = got.astype("float64"), computed.astype("float64")
        if not is_float(got.dtype.name):
            return _Output(got, np.asarray(0.0 if np.array_equal(got, computed) else np.inf))
        is_finite = np.isfinite(value) & np.isfinite(other)
        size = np.where(is_finite, np.abs(value), 0)
        typical = size.sum() / max(is_finite.sum(), 1)
        rounding = max(eps, epsilon(got.dtype.name)) * np.maximum(size, typical)
        rounding += np.abs(value - other).max(initial=0, where=is_finite)
        rounding += float(float_info(got.dtype.name).tiny)
        agrees = is_finite | _are_alike(value, other)
        return _Output(value, np.where(agrees, _MARGIN * rounding, np.inf))

    def differs_from(self, got: Array) -> bool:
        gap = np.abs(got.astype("float64") - self.value.astype("float64"))
        is_far = (gap > self.slack) | np.isnan(gap) | (self.slack == 0)
        return bool(np.any(is_far & np.isfinite(self.slack) & ~_are_alike(got, self.value)))


def _are_alike(a: Array, b: Array) -> Array:
    return (a == b) | ((a != a) & (b != b))


class Witnesses:
    """Inputs on which the original program runs, with its results."""

    def __init__(
        self, mod: tvm.IRModule, original: Program, sizes: Sequence[dict[str, int]], seed: int
    ) -> None:
        # Rounding in the coarsest type may reach any result. An fp8 cast is a step, not noise.
        dtypes = {x.dtype for s in outline_at(mod, sizes[0]).steps for x in leaves(s.result)}
        wide = (dtype for dtype in dtypes if is_float(dtype) and float_info(dtype).bits > 8)
        eps = max(map(epsilon, wide), default=0.0)
        self._runs: list[tuple[list[Array], list[_Output]]] = []
        with np.errstate(all="ignore"):
            for inputs in _input_sets(mod, sizes, np.random.default_rng([seed, 2])):
                try:
                    results = arrays_in(original(*inputs)), arrays_in(evaluate(mod, inputs))
                except (KernelFault, UsageError):
                    continue  # An index is out of range, so these inputs have no right result.
                outputs = [_Output.of(*pair, eps) for pair in zip(*results, strict=True)]
                self._runs.append((inputs, outputs))

    def tell_apart(self, mutant: Program) -> bool:
        """Whether `mutant` stops, or gives another result, on any of them."""
        for inputs, outputs in self._runs:
            try:
                results = arrays_in(mutant(*inputs))
            except KernelFault:
                return True
            with np.errstate(all="ignore"):
                if any(map(_Output.differs_from, outputs, results)):
                    return True
        return False
