"""The best few of each piece of a row, among which are the best few of the whole.

A *nominee* is an unsigned word that holds a score and its column within the piece. The better of
two has the greater word, in the order of `Ranked`, so no two of a piece are equal.
"""

from __future__ import annotations

from dataclasses import dataclass

from . import dtypes
from .index import Index, Var
from .pieces import PIECE, RunnerUp
from .value import Value, cast, const, index_value, op

_SIGN, _INFINITY = 1 << 31, 0x7F800000
#: A half leaves at least this many low bits of a float32 clear.
_SPARE_BITS = 13


@dataclass(frozen=True)
class Nominees:
    """For scores of `dtype`. Below its rank a word holds the column, reversed, and then the sign,
    which is all that tells the zeros apart."""

    dtype: str
    is_descending: bool

    @staticmethod
    def can_hold(dtype: str) -> bool:
        return dtype in (*dtypes.HALVES, "float32")

    @property
    def word(self) -> str:
        return "uint32" if self.dtype in dtypes.HALVES else "uint64"

    def best(self, score: Value, column: Var, count: int) -> list[Value]:
        """Those of the piece of `column`, the best first."""
        word = self._word_of(score, column % PIECE)
        found: list[Value] = [const(0, self.word)]
        for _ in range(count):
            found.append(RunnerUp.intern(column, word, found[-1]))
        return found[1:]

    def score(self, word: Value) -> Value:
        if self.word == "uint32":
            rank = op("bit_and", word, _u32(-1 << _SPARE_BITS))
        else:
            rank = cast(op("shift_right", word, const(32, "uint64")), "uint32")
        magnitude = op("sub", op("max", rank, _u32(_SIGN)), op("min", rank, _u32(_SIGN)))
        bits = op("bit_or", magnitude, op("shift_left", cast(word, "uint32"), _u32(31)))
        return cast(op("reinterpret", bits, const(0, "float32")), self.dtype)

    def column(self, word: Value) -> Value:
        """Within its piece."""
        low = op("shift_right", op("bit_not", cast(word, "uint32")), _u32(1))
        return cast(op("bit_and", low, _u32(PIECE - 1)), "int32")

    def _word_of(self, score: Value, column: Index) -> Value:
        # Comparing floats would flush subnormals.
        wide = cast(score, "float32")
        bits, signed = (op("reinterpret", wide, const(0, x)) for x in ("uint32", "int32"))
        is_below_zero = op("le", signed, const(_INFINITY - _SIGN, "int32"))
        # A NaN of either sign is above all numbers, and the zeros meet in the middle.
        least_nan = _INFINITY + (1 << _SPARE_BITS if self.word == "uint32" else 1)
        above = op("add", op("min", bits, _u32(least_nan)), _u32(_SIGN))
        rank = op("select", is_below_zero, op("sub", _u32(0), bits), above)
        rank = cast(rank if self.is_descending else op("sub", _u32(0), rank), self.word)
        if self.word == "uint64":
            rank = op("shift_left", rank, const(32, "uint64"))
        place = cast(index_value((column * -1 + PIECE - 1) * 2), "uint32")
        return op("add", rank, cast(op("add", place, op("shift_right", bits, _u32(31))), self.word))


def _u32(number: int) -> Value:
    return const(number % (1 << 32), "uint32")
