"""Moves what a row's statistics contribute out of a sum over its keys.

This is the one place where rounding is not the graph's: a weight is rounded before the factor that
is moved, and not after it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection

from relax_fuse.ir import dtypes
from relax_fuse.ir.index import Var
from relax_fuse.ir.node import Node, postorder, substitute
from relax_fuse.ir.running import below, mixed, peak_of
from relax_fuse.ir.value import Load, Op, Reduce, Tensor, Value, before_widening, cast, const, op

_ONE = const(1, "float32")
_WIDE_ENOUGH = (*dtypes.HALVES, "float32")


class Unfactorable(Exception):
    """A sum needs its row's statistics before its last key. The message says why."""


class Factoring:
    """Rewrites reductions over `key` whose terms read `statistics` as states that do not.

    With `has_peak`, sums of exponentials are taken below a running peak.
    """

    def __init__(self, key: Var, statistics: Collection[Tensor], *, has_peak: bool) -> None:
        self._key, self._statistics, self._has_peak = key, statistics, has_peak

    def maximum(self, term: Value) -> Value:
        """Roundings and shifts keep the order of scores, so they apply to the peak instead."""
        score = self._unshifted(term)
        return substitute(term, {score: cast(self._peak(score), score.dtype)})  # type: ignore[no-any-return]

    def total(self, term: Value) -> Value:
        core, finish, _ = self._factored(term)
        return finish(Reduce.intern("add", self._key, core))

    def mix(self, weight: Value, value: Value) -> Value:
        core, finish, roundings = self._factored(weight)
        if (half := before_widening(value).dtype) in dtypes.HALVES and half in roundings:
            is_bounded = self._has_peak or half == "bfloat16" or before_widening(core).dtype == half
            if not is_bounded and self._reads_statistics(weight):
                raise Unfactorable("its weights could overflow float16 before they are normalised")
            core = cast(cast(core, half), "float32")
        return finish(mixed(core, value, self._key))

    def _factored(self, term: Value) -> tuple[Value, Callable[[Value], Value], set[str]]:
        """A term with no statistic, what to do to its sum, and the types that it was rounded to."""
        steps: list[tuple[str, Value]] = []
        roundings, clears_nan = {term.dtype}, False
        while self._reads_statistics(term) or (self._has_peak and not _is_exponential(term)):
            if not isinstance(term, Op) or term.dtype not in _WIDE_ENOUGH:
                raise Unfactorable("its weights are not a row's factor times a term of the score")
            name = term.name.removesuffix("_approx")
            if name == "exp":
                break
            if (kept := _without_nan(term)) is not None and self._has_peak and not steps:
                term, clears_nan = kept, True
            elif name == "cast":
                term = term.args[0]
            elif name in ("mul", "div") and (sides := self._by_row(term, commutes=name == "mul")):
                term = sides[0]
                steps.append((name, cast(sides[1], "float32")))
            else:
                raise Unfactorable(f"its weights take a {name} that needs a whole row of scores")
            roundings.add(term.dtype)
        factor: Value = _ONE
        if _is_exponential(term) and self._has_peak:
            exponent = term.children[0]
            assert isinstance(exponent, Value)
            score = self._unshifted(exponent)
            factor = op("exp", cast(self.maximum(exponent), "float32"))
            term = below(cast(score, "float32"), self._peak(score))
        elif self._reads_statistics(term):
            raise Unfactorable("it takes an exponential and other weights of the same scores")
        for name, operand in reversed(steps):
            factor = operand if factor is _ONE and name == "mul" else op(name, factor, operand)

        def finish(total: Value) -> Value:
            scaled = total if factor is _ONE else op("mul", total, factor)
            # One weight that is NaN makes the row's factor NaN, and with it every other weight.
            zero = const(0, "float32")
            return op("select", op("ne", factor, factor), zero, scaled) if clears_nan else scaled

        return cast(term, "float32"), finish, roundings | {before_widening(term).dtype}

    def _unshifted(self, exponent: Value) -> Value:
        while self._reads_statistics(exponent):
            name = exponent.name if isinstance(exponent, Op) else None
            if isinstance(exponent, Op) and name == "cast" and exponent.dtype in _WIDE_ENOUGH:
                exponent = exponent.args[0]
            elif name in ("add", "sub") and (by := self._by_row(exponent, commutes=name == "add")):
                exponent = by[0]
            else:
                raise Unfactorable("its scores depend on a statistic of their row, beyond a shift")
        if exponent.dtype not in _WIDE_ENOUGH:
            raise Unfactorable(f"its scores are {exponent.dtype}")
        return exponent

    def _peak(self, score: Value) -> Reduce:
        return peak_of(cast(score, "float32"), self._key)

    def _by_row(self, node: Value, *, commutes: bool) -> tuple[Value, Value] | None:
        """The operand that varies along the row, and the one that does not."""
        assert isinstance(node, Op)
        first, second = node.args
        if self._key not in second.free:
            return first, second
        return (second, first) if commutes and self._key not in first.free else None

    def _reads_statistics(self, node: Node) -> bool:
        return any(isinstance(x, Load) and x.tensor in self._statistics for x in postorder([node]))


def _is_exponential(term: Value) -> bool:
    return isinstance(term, Op) and term.name in ("exp", "exp_approx")


def _without_nan(term: Op) -> Value | None:
    """`x`, where `term` is x with zero for NaN, as exporters spell a softmax of masked rows."""
    if term.name != "select" or term.args[1] is not const(0, term.dtype):
        return None
    test, _, kept = term.args
    wide = cast(kept, "float32")
    return kept if test in (op("ne", kept, kept), op("ne", wide, wide)) else None
