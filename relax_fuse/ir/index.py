"""Index arithmetic: polynomials over loop variables, shape symbols, quotients and remainders.

The form is canonical enough that a chain of reshapes cancels, with symbolic extents too, and that
contiguity and alignment can be read off the coefficients. Divisors are taken to be positive.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from enum import Enum
from typing import Any, Self

from .node import Node, block_number

Monomial = tuple["Atom", ...]
Terms = Mapping[Monomial, int]


class Index(Node):
    """An integer that never overflows. `lo` and `hi` bound it, and may be infinite."""

    terms: Terms
    lo: float
    hi: float

    @property
    def constant(self) -> int | None:
        return None if any(self.terms) else self.terms.get((), 0)

    @property
    def factor(self) -> int:
        """The largest integer known to divide this; 0 for zero."""
        return math.gcd(*self.terms.values())

    def __add__(self, other: Index | int) -> Index:
        return total([self, as_index(other)])

    def __sub__(self, other: Index | int) -> Index:
        return self + as_index(other) * -1

    def __mul__(self, other: Index | int) -> Index:
        terms: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in as_index(other).terms.items():
                monomial = tuple(sorted(left + right, key=lambda atom: atom.serial))
                terms[monomial] = terms.get(monomial, 0) + a * b
        return polynomial(terms)

    def __floordiv__(self, other: Index | int) -> Index:
        return _floordiv(self, as_index(other))

    def __mod__(self, other: Index | int) -> Index:
        return _floormod(self, as_index(other))


class Atom(Index):
    """A factor of a monomial."""

    def __init__(self, lo: float, hi: float, *children: Node) -> None:
        super().__init__(*children)
        self.terms = {(self,): 1}
        self.lo, self.hi = lo, hi

    def ceiling(self) -> Index | None:
        """An upper bound in terms of simpler atoms, if there is one."""
        return None


class Symbol(Atom):
    """A number known at launch. `source` is the TVM variable that it stands for."""

    def __init__(self, source: Any, *, is_extent: bool, most: float = math.inf) -> None:
        super().__init__(0 if is_extent else -math.inf, most)
        self.source = source


class Ranged(Atom):
    """An atom that lies in [0, extent)."""

    def __init__(self, extent: Index, *children: Node) -> None:
        super().__init__(0, max(extent.hi - 1, 0), *children)
        self.extent = extent

    def ceiling(self) -> Index:
        return self.extent - 1


class Role(Enum):
    """What an axis is to its kernel. The values are the names that it is printed by."""

    ELEMENT = "i"
    ROW = "row"
    COLUMN = "column"
    BATCH = "batch"
    GROUP = "group"
    M = "m"
    N = "n"
    K = "k"
    KEY = "key"


class Var(Ranged):
    """A loop variable, distinct from every other. Its name is only for reading."""

    role: Role | None = None

    def __init__(self, name: str, extent: Index | int) -> None:
        super().__init__(as_index(extent))
        self.name = name
        self.free = frozenset([self])


class Axis(Var):
    """A variable of a kernel. Two with one role, extent and `number` are the same, which is how
    a reduction and the stores after it, or a pair of products, come to share their loads."""

    def __init__(self, role: Role, extent: Index, number: int, _block: int) -> None:
        super().__init__(role.value + str(number) * (number > 0 or role is Role.ELEMENT), extent)
        self.role, self.number, self.children = role, number, (extent,)

    @classmethod
    def intern(cls, *fields: Hashable) -> Self:
        """Each `repeatable` block has its own, as no other variable outlives its function."""
        return super().intern(*fields, block_number())

    @classmethod
    def of(cls, role: Role, extent: Index, within: Iterable[Var] = ()) -> Axis:
        """An axis that is none of the enclosing ones, `within`, whatever their extents."""
        taken = [x.number for x in within if isinstance(x, Axis) and x.role is role]
        return cls.intern(role, extent, max(taken, default=-1) + 1)

    def rebuild(self, children: Sequence[Any]) -> Index:
        return Axis.intern(self.role, children[0], self.number)


class Clamped(Ranged):
    """A non-negative position held below `extent`, so that threads past the end read safely."""

    def __init__(self, position: Index, extent: Index) -> None:
        super().__init__(extent, position, extent)
        self.position = position

    def rebuild(self, children: Sequence[Any]) -> Index:
        return clamped(*children)


class Remainder(Ranged):
    nests = True

    def __init__(self, numerator: Index, divisor: Index) -> None:
        super().__init__(divisor, numerator, divisor)
        self.numerator, self.divisor = numerator, divisor

    def rebuild(self, children: Sequence[Any]) -> Index:
        return children[0] % children[1]


class Quotient(Atom):
    nests = True

    def __init__(self, numerator: Index, divisor: Index) -> None:
        least = int(max(divisor.lo, 1))
        lo = 0 if numerator.lo >= 0 else _floor(numerator.lo, least)
        super().__init__(lo, max(_floor(numerator.hi, least), 0), numerator, divisor)
        self.numerator, self.divisor = numerator, divisor

    def ceiling(self) -> Index | None:
        top = _extreme(self.numerator, upper=True) if self.free else None
        whole = None if top is None else exact_quotient(top + 1, self.divisor)
        return None if whole is None else whole - 1

    def rebuild(self, children: Sequence[Any]) -> Index:
        return children[0] // children[1]


class Extremum(Atom):
    def __init__(self, kind: str, left: Index, right: Index) -> None:
        pick = min if kind == "min" else max
        super().__init__(pick(left.lo, right.lo), pick(left.hi, right.hi), left, right)
        self.kind = kind

    def rebuild(self, children: Sequence[Any]) -> Index:
        return extremum(self.kind, *children)


class Sum(Index):
    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        super().__init__(*dict.fromkeys(atom for monomial, _ in terms for atom in monomial))
        self.terms = dict(terms)
        bounds = [term_bounds(monomial, coefficient) for monomial, coefficient in terms]
        self.lo, self.hi = sum(b[0] for b in bounds), sum(b[1] for b in bounds)

    def rebuild(self, children: Sequence[Any]) -> Index:
        new = dict(zip(self.children, children, strict=True))
        parts = (product(new[a] for a in monomial) * c for monomial, c in self.terms.items())
        return _join_digits(total(parts))


def polynomial(terms: Terms) -> Index:
    kept = sorted(
        (term for term in terms.items() if term[1]),
        key=lambda term: (not term[0], [atom.serial for atom in term[0]]),
    )
    if len(kept) == 1 and len(kept[0][0]) == 1 and kept[0][1] == 1:
        return kept[0][0][0]
    return Sum.intern(tuple(kept))


def as_index(number: Index | int) -> Index:
    return number if isinstance(number, Index) else _constant(number)


@functools.lru_cache(maxsize=1024)
def _constant(number: int) -> Index:
    return polynomial({(): number})


def total(parts: Iterable[Index]) -> Index:
    terms: dict[Monomial, int] = {}
    for part in parts:
        for monomial, coefficient in part.terms.items():
            terms[monomial] = terms.get(monomial, 0) + coefficient
    return polynomial(terms)


def product(parts: Iterable[Index]) -> Index:
    return math.prod(parts, start=ONE)


def extremum(kind: str, left: Index, right: Index) -> Index:
    for small, large in ((left, right), (right, left)):
        if at_most(small, large):
            return small if kind == "min" else large
    return Extremum.intern(kind, left, right)


def clamped(position: Index, extent: Index) -> Index:
    return position if within(position, extent) else Clamped.intern(position, extent)


def ceil_div(numerator: Index, divisor: Index | int) -> Index:
    return (numerator + divisor - 1) // divisor


def at_most(left: Index, right: Index) -> bool:
    """Whether left <= right can be proved."""
    gap = right - left
    if gap.lo >= 0:
        return True
    least = _extreme(gap, upper=False)
    return least is not None and least.lo >= 0


def within(index: Index, extent: Index) -> bool:
    return at_most(ZERO, index) and at_most(index + 1, extent)


def exact_quotient(numerator: Index, divisor: Index) -> Index | None:
    quotient, rest = _long_division(numerator, divisor)
    return quotient if rest is ZERO else None


def ravel(indices: Sequence[Index], shape: Sequence[Index]) -> Index:
    offset = ZERO
    for index, extent in zip(indices, shape, strict=True):
        offset = offset * extent + index
    return _join_digits(offset)


def unravel(offset: Index, shape: Sequence[Index]) -> tuple[Index, ...]:
    """The indices of an offset that lies inside `shape`."""
    indices = []
    for axis, extent in enumerate(shape):
        digits = offset // product(shape[axis + 1 :])
        is_leading = all(outer is ONE for outer in shape[:axis]) and extent is not ONE
        indices.append(digits if is_leading else digits % extent)
    return tuple(indices)


def term_bounds(monomial: Monomial, coefficient: int) -> tuple[float, float]:
    lo: float = coefficient
    hi: float = coefficient
    for atom in monomial:
        corners = [a * b if a and b else 0 for a in (lo, hi) for b in (atom.lo, atom.hi)]
        lo, hi = min(corners), max(corners)
    return lo, hi


def coarsenings(index: Index, divisor: Index | None = None) -> Iterator[tuple[Index, Index, Index]]:
    """Ways to write `index` as step * coarse + fine with 0 <= fine < step, where step divides
    `divisor`, if one is given. Yields (step, coarse, fine), the largest step first."""
    steps: dict[Index, None] = {}
    for monomial, coefficient in index.terms.items():
        symbols = tuple(atom for atom in monomial if not atom.free and atom.lo >= 0)
        if divisor is not None:
            coefficient = math.gcd(coefficient, divisor.factor)
            symbols = tuple(s for s in symbols if all(s in m for m in divisor.terms))
        if monomial:
            steps[polynomial({symbols: abs(coefficient)})] = None
    for step in sorted(steps, key=lambda step: (-len(next(iter(step.terms))), -step.factor)):
        if step is not ONE:
            coarse, fine = _long_division(index, step)
            if within(fine, step):
                yield step, coarse, fine


def _floor(bound: float, divisor: int) -> float:
    return bound if math.isinf(bound) else bound // divisor


def _extreme(index: Index, *, upper: bool) -> Index | None:
    """A bound on `index` in which loop variables give way to their extents."""
    parts = []
    for monomial, coefficient in index.terms.items():
        wants_top = (coefficient > 0) == upper
        part = as_index(coefficient)
        for atom in monomial:
            bound: Index | None = atom
            if atom.free or isinstance(atom, Ranged):
                if len(monomial) > 1 and any(other.lo < 0 for other in monomial):
                    return None
                number = atom.hi if wants_top else atom.lo
                bound = atom.ceiling() if wants_top else None
                if bound is None and math.isfinite(number):
                    bound = as_index(int(number))
            if bound is None:
                return None
            part *= bound
        parts.append(part)
    return total(parts)


def _long_division(numerator: Index, divisor: Index) -> tuple[Index, Index]:
    """(q, r) with numerator = q * divisor + r, taking the terms that plainly hold the divisor."""
    if divisor is ZERO:
        return ZERO, numerator
    lead, scale = max(divisor.terms.items(), key=lambda term: len(term[0]))
    terms = {}
    for monomial, coefficient in numerator.terms.items():
        if all(monomial.count(atom) >= lead.count(atom) for atom in lead):
            rest = list(monomial)
            for atom in lead:
                rest.remove(atom)
            if coefficient % scale == 0 or not monomial:
                terms[tuple(rest)] = coefficient // scale
    quotient = polynomial(terms)
    return quotient, numerator - quotient * divisor


def _reduced(numerator: Index, divisor: Index) -> tuple[Index, Index]:
    quotient, rest = _long_division(numerator, divisor)
    if len(divisor.terms) > 1 and not within(rest, divisor):
        return ZERO, numerator
    return quotient, rest


def _floordiv(numerator: Index, divisor: Index) -> Index:
    whole, rest = _reduced(numerator, divisor)
    if divisor is ZERO or rest is ZERO or within(rest, divisor):
        return whole
    if isinstance(divisor, Quotient) and not divisor.free and _is_exactly(divisor, numerator):
        return divisor.divisor
    for step, coarse, _ in coarsenings(rest, divisor):
        if (steps := exact_quotient(divisor, step)) is not None:
            return whole + coarse // steps
    if isinstance(rest, Remainder) and (digits := exact_quotient(rest.divisor, divisor)):
        return whole + rest.numerator // divisor % digits
    for monomial, coefficient in rest.terms.items():
        if coefficient == 1 and len(monomial) == 1 and isinstance(inner := monomial[0], Quotient):
            widened = inner.numerator + (rest - inner) * inner.divisor
            return whole + Quotient.intern(widened, inner.divisor * divisor)
    return whole + Quotient.intern(rest, divisor)


def _floormod(numerator: Index, divisor: Index) -> Index:
    _, rest = _reduced(numerator, divisor)
    if divisor is ZERO or rest is ZERO:
        return ZERO
    if within(rest, divisor):
        return rest
    for step, coarse, fine in coarsenings(rest, divisor):
        if (steps := exact_quotient(divisor, step)) is not None:
            return coarse % steps * step + fine
    if isinstance(rest, Remainder) and exact_quotient(rest.divisor, divisor):
        return rest.numerator % divisor
    # Padding to a multiple is spelt in many ways, (d - n % d) % d among them, that must be one.
    for inner in () if rest.free else rest.children:
        weight = rest.terms.get((inner,), 0)  # type: ignore[arg-type]
        if weight and isinstance(inner, Remainder) and exact_quotient(inner.divisor, divisor):
            return (rest + (inner.numerator - inner) * weight) % divisor
    return Remainder.intern(rest, divisor)


def _is_exactly(quotient: Quotient, whole: Index) -> bool:
    """Whether `quotient` is the number of chunks in `whole`, with nothing left over."""
    return quotient.numerator is whole and whole % quotient.divisor is ZERO


def _join_digits(index: Index) -> Index:
    """Undoes unravelling: x // d * d + x % d is x, and x // d % e * d + x % d is x % (d * e)."""
    digits = [
        (atom, polynomial({monomial[:at] + monomial[at + 1 :]: coefficient}))
        for monomial, coefficient in index.terms.items()
        for at, atom in enumerate(monomial)
        if isinstance(atom, Remainder)
    ]
    if len(index.terms) < 2:
        return index
    for low, weight in digits:
        carry, carry_weight = low.numerator // low.divisor, weight * low.divisor
        if _holds(index, carry * carry_weight):
            return _join_digits(index + (low.numerator - low) * weight - carry * carry_weight)
        for high, high_weight in digits:
            if high is not low and high_weight is carry_weight and _holds(high.numerator, carry):
                joined = low.numerator + (high.numerator - carry) * low.divisor
                digit = Remainder.intern(joined, low.divisor * high.divisor)
                return _join_digits(index + (digit - low) * weight - high * high_weight)
    return index


def _holds(index: Index, part: Index) -> bool:
    return part is not ZERO and part.terms.items() <= index.terms.items()


ZERO = as_index(0)
ONE = as_index(1)
