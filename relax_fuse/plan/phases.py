"""Spares a strided transposed convolution the zeros between its inputs.

Along an axis of stride s, a result meets an input under only every s-th tap. The results that share
those taps are a *phase*, and are an ordinary convolution. The phases become batches of the GEMM.
Each has its own taps at the front of k, and the main loop skips the rest.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from relax_fuse.ir.axes import refine, size, spread, stride
from relax_fuse.ir.conditions import all_of, conjuncts, may_be_nonzero
from relax_fuse.ir.index import (
    ONE,
    ZERO,
    Axis,
    Index,
    Remainder,
    Role,
    Var,
    ceil_div,
    clamped,
    product,
)
from relax_fuse.ir.node import Rewriter, substitute
from relax_fuse.ir.value import (
    TRUE,
    IsNegative,
    Value,
    before_widening,
    branch,
    cast,
    conditional,
    const,
    factors,
    less,
    op,
    reduce,
)
from relax_fuse.kinds.gemm import GemmKernel
from relax_fuse.kinds.kernel import Kernel, Store

#: All phases of about this many places run together, so that they meet in L2. That is a wave of
#: tiles for each, since phases differ in length, and blocks must get equal shares of them.
_PLACES_PER_CHUNK, _TILE = 1 << 15, 256
_SCALE = 1 << 16


def in_phases(kernel: Kernel) -> Kernel:
    """Any other kernel stays as it is."""
    phases = _Phases.of(kernel) if isinstance(kernel, GemmKernel) else None
    return phases.kernel() if phases else kernel


@dataclass(frozen=True)
class _Spacing:
    """There is an input only where `place + tap * slope + shift` is a multiple of the stride."""

    place: Var
    tap: Var
    slope: int
    shift: Index
    #: A phase is named by its first tap, and its extent is the stride.
    phase: Var
    #: Numbers the places of a phase.
    step: Var

    @classmethod
    def of(cls, test: Value, places: Collection[Var], taps: Collection[Var]) -> _Spacing | None:
        rest = test.index + 1 if isinstance(test, IsNegative) else None
        if not isinstance(rest, Remainder) or not (period := rest.divisor.constant):
            return None
        travelled, free = rest.numerator, rest.numerator.free
        place = next((x for x in places if x in free and stride(travelled, x) is ONE), None)
        tap = next((x for x in taps if x in free), Var("tap", 1))
        slope = (stride(travelled, tap) or ZERO).constant if tap in free else 1
        if place is None or not slope or math.gcd(slope, period) > 1 or not tap.extent.constant:
            return None
        shift = travelled - place - (tap * slope if tap in free else ZERO)
        step = Var("step", ceil_div(place.extent, period))
        return None if shift.free else cls(place, tap, slope, shift, Var("phase", period), step)

    @property
    def taps(self) -> Index:
        """How many this phase has."""
        return ceil_div(self.tap.extent - self.phase, self.phase.extent)

    @property
    def most_taps(self) -> int:
        return math.ceil(self.tap.extent.hi / self.phase.extent.hi)

    def divided(self, number: Index) -> tuple[Index, Index]:
        """The quotient and the remainder by this phase's taps, or by one if it has none."""
        most = self.most_taps
        count = self.taps if most > 1 else ONE
        if count.constant or number.hi * most >= _SCALE:
            return number // count, number % count
        # Loaders divide at every step. A phase lacks at most one tap, so two reciprocals serve.
        of_most, of_fewer = (math.ceil(_SCALE / n) for n in (most, most - 1))
        quotient = number * ((count - most) * (of_most - of_fewer) + of_most) // _SCALE
        return quotient, clamped(number - quotient * count, count)

    def position(self, *, cancels: bool = False) -> Index:
        """One number in two forms: one has a tight range, and one `cancels` in the operand."""
        period, first = self.phase.extent, (self.phase * self.slope + self.shift) * -1
        return self.step * period + (
            first - first // period * period if cancels else first % period
        )


class _Phases:
    """A GEMM with its places and its k in digits, and the spacing of its inputs."""

    @classmethod
    def of(cls, kernel: GemmKernel) -> _Phases | None:
        is_plain = all(x.onto is None and x.mask is TRUE for x in kernel.stores)
        # Zeros that a graph itself spells out would make NaNs of infinite weights.
        is_transposed = any(source.name.endswith("d_transpose") for source in kernel.ops)
        if not (is_plain and is_transposed) or kernel.overwritten or kernel.live is not TRUE:
            return None
        sides = (cls(kernel, side) for side in factors(kernel.products[0]) or ())
        # With one term left there would be no product.
        return next((x for x in sides if x._spacings and x._terms()[0].extent is not ONE), None)

    def __init__(self, kernel: GemmKernel, inputs: Value) -> None:
        _, m, n = kernel.axes
        self._kernel, self._inputs, self._k = kernel, inputs, kernel.products[0].axis
        self._places = m if m in inputs.free else n
        self._place_digits, places = refine([self._places], [inputs])
        self._k_digits, terms = refine([self._k], [substitute(inputs, places)])
        self._finer = Rewriter(places | terms)
        self._epilogue = kernel.rewritten(Rewriter({**places, **{x: x for x in kernel.products}}))
        self._spacings: list[_Spacing] = []
        if all(inputs in x.body.children for x in kernel.products):
            for test in conjuncts(may_be_nonzero(self._finer(inputs))):
                self._note(_Spacing.of(test, self._place_digits, self._k_digits))
        self._spacings.sort(key=lambda x: self._place_digits.index(x.place))

    def _note(self, new: _Spacing | None) -> None:
        if new and all(x.place is not new.place and x.tap is not new.tap for x in self._spacings):
            self._spacings.append(new)

    def kernel(self) -> GemmKernel:
        kernel, spacings, finer = self._kernel, self._spacings, self._finer
        k, taps, is_tap = self._terms()
        axes, position, is_place = self._positions()
        is_stored = all_of([is_place, *(less(x.position(), x.place.extent) for x in spacings)])
        windows = {x.place: x.position(cancels=True) for x in spacings}
        inputs = _zeroed(substitute(finer(self._inputs), windows | taps), [is_tap, is_stored])
        sums = {}
        for total in kernel.products:
            other = next(side for side in total.body.children if side is not self._inputs)
            weights = _zeroed(substitute(finer(other), taps), [is_tap])
            sums[total] = reduce("add", k, op("mul", inputs, weights))
        # Past the end of a phase the epilogue reads the last place, and stores nothing.
        inside = {x.place: clamped(x.position(), x.place.extent) for x in spacings}
        value_of = Rewriter({**inside, **sums})
        offset_of = Rewriter({**{x.place: x.position() for x in spacings}, **sums})
        stores = [
            Store(
                x.tensor,
                position(offset_of(x.offset)),
                position(conditional(is_stored, value_of(x.value))),
            )
            for x in self._epilogue.stores
        ]
        return replace(kernel, axes=axes, stores=tuple(stores))

    def _terms(self) -> tuple[Var, dict[Var, Index], Value]:
        """The new k, the old one's digits in terms of it, and whether the phase has that term."""
        spacings = self._spacings
        others = [x for x in self._k_digits if all(x is not spaced.tap for spaced in spacings)]
        k = Axis.of(Role.K, size(others) * math.prod(x.most_taps for x in spacings))
        digits, number = spread(k % size(others), others), k // size(others)
        for spacing in reversed(spacings):
            number, own = spacing.divided(number)
            digits[spacing.tap] = own * spacing.phase.extent + spacing.phase
        return k, digits, less(k, product(x.taps for x in spacings) * size(others))

    def _positions(self) -> tuple[tuple[Var, ...], Rewriter, Value]:
        """The new axes, what puts an expression on them, and whether a chunk has a place there."""
        steps = {x.place: x.step for x in self._spacings}
        digits = [steps.get(digit, digit) for digit in self._place_digits]
        chunks = max(round((size(digits).constant or 0) / _PLACES_PER_CHUNK), 1)
        each = ceil_div(size(digits), chunks * _TILE) * _TILE if chunks > 1 else size(digits)
        chunk = Var("chunk", ceil_div(size(digits), each) if chunks > 1 else ONE)
        batches = [self._kernel.axes[0], chunk, *(x.phase for x in self._spacings)]
        assert self._places.role is not None
        batch, place = Axis.of(Role.BATCH, size(batches)), Axis.of(self._places.role, each)
        at = chunk * each + place if chunks > 1 else place
        outer = spread(batch, batches)
        inner = spread(substitute(at, outer) % size(digits), digits)
        axes = [batch, *(place if x is self._places else x for x in self._kernel.axes[1:])]
        return tuple(axes), Rewriter(outer | inner), less(at, size(digits))


def _zeroed(operand: Value, conditions: Sequence[Value]) -> Value:
    narrow = before_widening(operand)
    return cast(branch(all_of(conditions), narrow, const(0, narrow.dtype)), operand.dtype)
