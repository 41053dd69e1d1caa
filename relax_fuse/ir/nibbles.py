"""A choice between the two halves of a byte, as a stack of them is, is one shift of that byte."""

from __future__ import annotations

from .conditions import all_of, conjuncts
from .value import Load, Op, Value, const, load, op

_BYTE = "uint8"
_FOUR, _LOW_BITS = const(4, _BYTE), const(15, _BYTE)


def joined_nibbles(choice: Op) -> Value:
    """`choice` is a select. The byte is read on either side, so its load loses the condition."""
    condition, then, otherwise = choice.args
    return _joined(condition, then, otherwise) or choice


def _joined(condition: Value, then: Value, otherwise: Value) -> Value | None:
    if not isinstance(then, Op) or not isinstance(otherwise, Op):
        return None
    if (first := _nibble(then)) and (second := _nibble(otherwise)):
        (byte, shift), (other_byte, other_shift) = first, second
        masks = {
            frozenset(conjuncts(read.mask)) - {*conjuncts(condition, holds)}
            for read, holds in ((byte, True), (other_byte, False))
        }
        if (byte.tensor, byte.indices) != (other_byte.tensor, other_byte.indices) or len(masks) > 1:
            return None
        whole = load(byte.tensor, byte.indices, all_of(masks.pop()))
        shifted = op("shift_right", whole, op("select", condition, shift, other_shift))
        return op("bit_and", shifted, _LOW_BITS)
    # Each half may have been converted or centred before the two were stacked.
    forms = {(side.name, side.dtype, side.args[1:]) for side in (then, otherwise)}
    if len(forms) > 1 or then.name not in ("cast", "sub"):
        return None
    inner = _joined(condition, then.args[0], otherwise.args[0])
    return inner and then.rebuild([inner, *then.args[1:]])


def _nibble(value: Op) -> tuple[Load, Value] | None:
    """The byte, and how far it is shifted."""
    source = value.args[0]
    if value.name == "bit_and" and value.args[1] is _LOW_BITS:
        if isinstance(source, Op) and source.name == "shift_right":
            return _nibble(source)
        return (source, const(0, _BYTE)) if isinstance(source, Load) else None
    is_high = value.name == "shift_right" and value.args[1] is _FOUR
    return (source, _FOUR) if is_high and isinstance(source, Load) else None
