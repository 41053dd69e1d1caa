"""Reductions that measure each score against the row's peak, as in softmax and argmax.

Made against the peak of a part of the row, such a reduction can be put right afterwards. So one
read of a long row serves both the peak and the reduction.
"""

from __future__ import annotations

from dataclasses import dataclass

from . import dtypes
from .index import ZERO
from .node import postorder, substitute
from .value import Op, Reduce, Value, const, identity, less, op


@dataclass(frozen=True)
class AgainstPeak:
    """The sum of exp(score - peak), or the least of something where score == peak."""

    reduction: Reduce
    score: Value
    peak: Value

    @classmethod
    def match(cls, reduction: Reduce, score: Value, peak: Value, how: str) -> AgainstPeak | None:
        """`peak` is the scores combined by `how`, over the axis of `reduction`."""
        body = reduction.body
        if not isinstance(body, Op):
            return None
        if (reduction.combine, how) == ("add", "max"):
            fits = body.name in ("exp", "exp_approx") and body.args[0] is op("sub", score, peak)
        else:
            holds = op("logical_or", op("eq", score, peak), op("ne", score, score))
            is_choice = (reduction.combine, body.name, body.args[0]) == ("min", "select", holds)
            fits = is_choice and how in ("max", "min") and peak not in postorder(body.args[1:])
            fits = fits and reduction.axis not in body.args[2].free
        return cls(reduction, score, peak) if fits else None

    @property
    def is_sum(self) -> bool:
        return self.reduction.combine == "add"

    def base(self, peak: Value) -> Value:
        """What a part with this peak is measured against. Minus infinity would make NaNs."""
        if not self.is_sum:
            return peak
        return op("max", peak, const(dtypes.finite_range(peak.dtype)[0], peak.dtype))

    def term(self, score: Value, against: Value) -> Value:
        return substitute(self.reduction.body, {self.score: score, self.peak: against})

    def rebased(self, result: Value, old: Value, new: Value) -> Value:
        """A part's `result` against `old`, as it counts against `new`."""
        term = self.term(old, new)
        if self.is_sum:
            # An empty row sums to zero, though its peak is minus infinity.
            is_filled = less(ZERO, self.reduction.axis.extent)
            return op("select", is_filled, op("mul", result, term), result)
        assert isinstance(term, Op)
        return op("select", term.args[0], result, identity("min", result.dtype))
