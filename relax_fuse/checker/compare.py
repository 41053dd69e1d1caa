"""Compares a program's outputs with the reference, or with another program's."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .reference import Bounded, scale_of
from .reference.bounds import Array, is_float, rearrange, ulp
from .reference.selections import Part, pick


@dataclass(frozen=True)
class Element:
    """An element that is wrong."""

    index: tuple[int, ...]
    got: float
    expected: float
    least: float
    greatest: float

    def __str__(self) -> str:
        place = f"[{', '.join(map(str, self.index))}]" if self.index else "the value"
        text = f"{place} is {_number(self.got)}, expected {_number(self.expected)}"
        if self.least < self.greatest:
            text += f" (allowed: {_number(self.least)} to {_number(self.greatest)})"
        return text


def _number(x: float) -> str:
    return format(x, ".9g") if isinstance(x, float) else str(x)


@dataclass(frozen=True)
class Comparison:
    """How one output compares."""

    output: str
    size: int = 0
    wrong: int = 0
    first: Element | None = None
    # A difference of shape, dtype or structure, after which values are not compared.
    malformed: str = ""
    # Like the next, over the elements that were judged; NaN if there are none.
    max_error: float = math.nan
    # The greatest error as a share of its element's tolerance; above 1 is wrong.
    share_of_bound: float = math.nan
    # Elements for which the reference allows so much that agreeing with it means little.
    undecided: int = 0
    # How many of the reference's elements are neither NaN nor infinite, if it is a tensor.
    finite: int | None = None
    # Elements outside the sample by which a large tensor was judged. `size` leaves them out.
    unsampled: int = 0

    @property
    def ok(self) -> bool:
        return not self.wrong and not self.malformed

    def __str__(self) -> str:
        if self.malformed:
            return f"{self.output} {self.malformed}"
        text = f"{self.output}: {self.wrong} of {self.size} elements wrong"
        return f"{text}; {self.first}" if self.first else text


def outside(actual: Array, expected: Bounded) -> Array:
    """Which elements of `actual` no right program would give."""
    got = Bounded.exactly(actual, expected.dtype).value
    inside = (expected.lo <= got) & (got <= expected.hi)
    if is_float(expected.dtype):
        negative = np.signbit(got)
        inside &= (got != 0) | np.where(negative, np.signbit(expected.lo), ~np.signbit(expected.hi))
        inside |= np.isnan(got) & (np.isnan(expected.value) | expected.unbounded)
    elif actual.dtype == bool:
        # NumPy takes any byte but 0 for True, and so would the poison in an unwritten element.
        inside &= actual.view("uint8") <= 1
    return np.asarray(~inside)


def either(actual: Array, first: Bounded, second: Bounded) -> Bounded:
    """Of two bounds that are both right, those by which each element of `actual` is judged."""
    is_second = outside(actual, first) & (~outside(actual, second) | np.isnan(first.value))
    return rearrange(lambda a, b: np.where(is_second, b, a), first, second)


def first_element(actual: Array, expected: Bounded, wrong: Array) -> Element:
    index = tuple(int(k) for k in np.unravel_index(np.argmax(wrong), wrong.shape))
    got = Bounded.exactly(actual[index], expected.dtype).value.item()
    if actual.dtype == bool and (byte := int(actual.view("uint8")[index])) > 1:
        got = byte
    return Element(
        index, got, *(x[index].item() for x in (expected.value, expected.lo, expected.hi))
    )


def vague(expected: Bounded) -> Array:
    """Which elements may be so far off that agreeing with the reference means little."""
    if expected.is_exact:
        return np.broadcast_to(False, expected.shape)
    if expected.dtype == "bool":
        return expected.uncertain
    far = np.maximum(scale_of(expected) / 2, 2.0**-10)
    floor = 4 * ulp(scale_of(expected), expected.dtype) if is_float(expected.dtype) else 1
    return np.asarray(expected.radius > np.maximum(far, floor))


def _is_spot_on(actual: Array, expected: Bounded) -> Array:
    """Which elements are the reference's own to the last place, and so right whatever else is."""
    got = Bounded.exactly(actual, expected.dtype).value
    if not is_float(expected.dtype):
        return np.asarray(got == expected.value)
    is_same = (got == expected.value) | (np.isnan(got) & np.isnan(expected.value))
    return np.asarray(is_same | (np.abs(got - expected.value) <= ulp(got, expected.dtype)))


def _compare_values(name: str, actual: Array, expected: Bounded) -> Comparison:
    wrong = outside(actual, expected)
    error = np.abs(actual.astype("float64") - expected.value.astype("float64"))
    error = error if expected.unspecified is None else np.where(expected.unspecified, 0.0, error)
    error = np.where(np.isfinite(error) & ~expected.unbounded, error, np.where(wrong, np.inf, 0.0))
    share = np.where(error > 0, error / expected.radius, 0.0)
    share = np.where(np.isnan(share), np.inf, share)
    judged = wrong | ~vague(expected)
    # Only if all are, since the zeros of a rectifier say nothing of the elements between them.
    if not judged.all() and (judged | _is_spot_on(actual, expected)).all():
        judged = np.ones_like(judged)
    is_known = judged.any() or not actual.size
    if is_known and expected.unspecified is not None:
        judged = judged | expected.unspecified
    return Comparison(
        name,
        size=actual.size,
        wrong=int(np.count_nonzero(wrong)),
        first=first_element(actual, expected, wrong) if wrong.any() else None,
        max_error=float(error.max(initial=0, where=judged)) if is_known else math.nan,
        share_of_bound=float(share.max(initial=0, where=judged)) if is_known else math.nan,
        undecided=actual.size - int(np.count_nonzero(judged)),
        finite=int(np.count_nonzero(np.isfinite(expected.value))),
    )


def compare_part(name: str, actual: Array, expected: Part) -> Comparison:
    comparison = _compare_values(name, pick(actual, expected.selection), expected.bounds)
    if first := comparison.first:
        pairs = zip(first.index, expected.selection, strict=True)
        first = replace(first, index=tuple(k if at is None else int(at[k]) for k, at in pairs))
    return replace(comparison, first=first, unsampled=actual.size - comparison.size)


def _describe(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"a tuple of {len(value)}"
    return "a tensor" if isinstance(value, np.ndarray | Part) else repr(value)


def _compare(name: str, actual: Any, expected: Any) -> Iterator[Comparison]:
    expected = Part.all_of(expected) if isinstance(expected, Bounded) else expected
    if (
        isinstance(expected, tuple)
        and isinstance(actual, tuple | list)
        and len(actual) == len(expected)
    ):
        for k, pair in enumerate(zip(actual, expected, strict=True)):
            yield from _compare(f"{name}[{k}]", *pair)
    elif isinstance(expected, Part) and isinstance(actual, np.ndarray):
        if actual.shape != expected.shape:
            yield Comparison(name, malformed=f"has shape {actual.shape}, expected {expected.shape}")
        elif str(actual.dtype) != (dtype := expected.bounds.dtype):
            yield Comparison(name, malformed=f"has dtype {actual.dtype}, expected {dtype}")
        else:
            yield compare_part(name, actual, expected)
    elif _describe(actual) == _describe(expected) or (np.isscalar(actual) and actual == expected):
        yield Comparison(name, size=1, max_error=0.0, share_of_bound=0.0)
    elif not (actual is None and expected == ()):
        yield Comparison(name, malformed=f"is {_describe(actual)}, expected {_describe(expected)}")


def compare(actual: Any, expected: Any) -> list[Comparison]:
    """Compares each output in `actual` with its bounds in `expected`, from `reference.enclose`."""
    with np.errstate(all="ignore"):
        return list(_compare("output", actual, expected))


def _pinned(outputs: Any) -> Any:
    if isinstance(outputs, tuple | list):
        return tuple(map(_pinned, outputs))
    return (
        Bounded.exactly(outputs, str(outputs.dtype)) if isinstance(outputs, np.ndarray) else outputs
    )


def compare_bits(actual: Any, other: Any) -> list[Comparison]:
    """Compares two programs' outputs bit for bit, except that all NaNs are alike."""
    with np.errstate(all="ignore"):
        return compare(actual, _pinned(other))
