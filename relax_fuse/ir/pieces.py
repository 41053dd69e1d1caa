"""A reduction along a product's columns, as states of its pieces and the merging of those."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from . import dtypes
from .index import ONE, Index, Var, as_index, extremum
from .node import find
from .peaks import AgainstPeak
from .value import Const, Op, Reduce, Value, cast, const, index_value, less, op, reduce

#: The columns of a piece. Neighbouring threads of a GEMM hold them together.
PIECE = 64
_LOG2E = 1.4426950408889634


class OfPiece(Value):
    """`body` combined over the piece in which `column` lies, as far as its axis goes."""

    def __init__(self, combine: str, column: Var, body: Value) -> None:
        super().__init__(body.dtype, body, column)
        self.combine, self.column, self.body = combine, column, body

    def rebuild(self, children: Sequence[Any]) -> Value:
        return OfPiece.intern(self.combine, children[1], children[0])


class RunnerUp(OfPiece):
    """The greatest `body` of the piece that is less than `winner`; if that is zero, of them all.

    Both are unsigned, and no `body` is zero. Where none is less, the result means nothing.
    """

    def __init__(self, column: Var, body: Value, winner: Value) -> None:
        Value.__init__(self, body.dtype, body, column, winner)
        self.combine, self.column, self.body, self.winner = "max", column, body, winner

    def rebuild(self, children: Sequence[Any]) -> Value:
        return RunnerUp.intern(children[1], children[0], children[2])


def starts_piece(column: Var) -> Value:
    return less(column % PIECE, ONE)


@dataclass(frozen=True)
class Pieces:
    """The pieces of `column`, which a merge walks along `piece`.

    `stored` is given an `OfPiece`, and returns what it came to at `piece`.
    """

    column: Var
    piece: Var
    stored: Callable[[Value], Value]

    def merged(self, whole: Reduce) -> Value | None:
        """`whole` from its pieces; None if it needs more of its row than a piece can stand in for.

        The reductions that `whole` is measured against are still there, each to be merged too.
        """
        if not find(Reduce, [whole.body]):
            return reduce(whole.combine, self.piece, self._state(whole.combine, whole.body))
        ways = self._exponentials, self._gaps, self._choice, self._squares
        share = next(filter(None, (way(whole) for way in ways)), None)
        return share and reduce(whole.combine, self.piece, share)

    def _of_piece(self, combine: str, body: Value) -> Value:
        return OfPiece.intern(combine, self.column, body)

    def _state(self, combine: str, body: Value) -> Value:
        return self.stored(self._of_piece(combine, body))

    def _exponentials(self, whole: Reduce) -> Value | None:
        """A piece's share in the sum of exp(score - peak)."""
        term = whole.body
        is_exponential = isinstance(term, Op) and term.name in ("exp", "exp_approx")
        if whole.combine != "add" or not is_exponential or not (sides := _gap(term.children[0])):
            return None
        score, base = sides
        if not _stands_for(base, Reduce.intern("max", self.column, score)):
            return None
        below = op("sub", score, _finite(self._of_piece("max", score)))
        if below.dtype == "float32":
            # The peak's own term is 1. Beside that, what this form loses is within the sum's error.
            weight = op("exp2_normal", op("mul", below, const(_LOG2E, "float32")))
        else:
            weight = op("exp", below)
        repair = op("exp", op("sub", _finite(self._state("max", score)), base))
        return op("mul", self._state("add", weight), repair)

    def _gaps(self, whole: Reduce) -> Value | None:
        """A piece's share in the sum of score - peak, less anything more, as in a log-softmax."""
        term: Any = whole.body
        others = []
        while _is_difference(term) and not _gap(term) and self.column not in term.args[1].free:
            term, other = term.args
            others.append(other)
        if whole.combine != "add" or not (sides := _gap(term)):
            return None
        score, peak = sides
        if peak is not Reduce.intern("max", self.column, score):
            return None
        own = self._state("add", op("sub", score, _finite(self._of_piece("max", score))))
        shift = _finite(self._state("max", score))
        for other in (peak, *reversed(others)):
            shift = op("sub", shift, other)
        return op("fma", shift, self._count(self.piece, score.dtype), own)

    def _count(self, piece: Index, dtype: str) -> Value:
        left = self.column.extent - piece * PIECE
        return cast(index_value(extremum("min", left, as_index(PIECE))), dtype)

    def _choice(self, whole: Reduce) -> Value | None:
        """A piece's bid in an argmax or an argmin."""
        peak, *others = find(Reduce, [whole.body])
        choice = AgainstPeak.match(whole, peak.body, peak, peak.combine)
        if others or peak.axis is not self.column or not choice or choice.is_sum:
            return None
        own = self._state("min", choice.term(peak.body, self._of_piece(peak.combine, peak.body)))
        bid = choice.term(self._state(peak.combine, peak.body), peak)
        assert isinstance(bid, Op)
        return op("select", bid.args[0], own, bid.args[2])

    def _squares(self, whole: Reduce) -> Value | None:
        """A piece's share in the sum of squared deviations, from those about its own mean."""
        term = whole.body
        is_square = isinstance(term, Op) and term.name == "mul" and term.args[0] is term.args[1]
        if whole.combine != "add" or not is_square or not (sides := _gap(term.children[0])):
            return None
        score, mean = sides
        if not _is_share_of(mean, Reduce.intern("add", self.column, score)):
            return None

        divide = "div_approx" if score.dtype == "float32" else "div"
        own_size, size = (self._count(x, score.dtype) for x in (self.column // PIECE, self.piece))
        deviation = op("sub", score, op(divide, self._of_piece("add", score), own_size))
        shift = op("sub", op(divide, self._state("add", score), size), mean)
        # A rounded mean leaves deviations that do not add up to zero.
        rest = op("mul", self._state("add", deviation), const(2, score.dtype))
        growth = op("mul", shift, op("fma", shift, size, rest))
        lowest = const(dtypes.finite_range(score.dtype)[0], score.dtype)
        squares = self._state("add", op("mul", deviation, deviation))
        # Neither an overflow nor a rounding may take the sum below zero.
        return op("max", op("add", squares, op("max", growth, lowest)), const(0, score.dtype))


def _gap(value: Any) -> tuple[Value, Value] | None:
    """The sides of a difference of floats, if only the second one holds reductions."""
    return value.args if _is_difference(value) and not find(Reduce, value.args[:1]) else None


def _is_difference(value: Value) -> bool:
    return isinstance(value, Op) and value.name == "sub" and value.dtype in ("float32", "float64")


def _finite(peak: Value) -> Value:
    """An infinite score less this is not NaN."""
    low, high = (const(end, peak.dtype) for end in dtypes.finite_range(peak.dtype))
    return op("min", op("max", peak, low), high)


def _stands_for(base: Value, peak: Reduce) -> bool:
    """Whether it is `peak`, or else zero, as a log-sum-exp takes where that is infinite."""
    if peak.axis in base.free:
        return False
    is_choice = isinstance(base, Op) and base.name == "select"
    return base is peak or (is_choice and {*base.children[1:]} == {peak, const(0, peak.dtype)})


def _is_share_of(mean: Value, total: Reduce) -> bool:
    is_quotient = isinstance(mean, Op) and mean.name in ("div", "div_by_count", "div_approx", "mul")
    return is_quotient and mean.children[0] is total and isinstance(mean.children[1], Const)
