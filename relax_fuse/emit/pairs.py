"""Narrow floats are worked on two at a time, since one instruction takes both."""

from __future__ import annotations

from collections.abc import Callable

from relax_fuse.ir import dtypes
from relax_fuse.ir.index import Var, as_index
from relax_fuse.ir.node import Node, substitute
from relax_fuse.ir.value import Const, Op, Value, const

from .spelling import c_type

HERE, NEXT = "{}", "({} + 1)"
#: The integers that fit in the mantissa of either half.
_SMALL = range(128)


def paired(node: Op, lane: Var, text: Callable[[Node, str], str]) -> str | None:
    """The C++ for `node` at an even `lane` and the next; None if it has no such form.

    `text(x, place)` spells x at another lane: `place` is C++ with {} for this one.
    """

    def both(value: Value) -> str:
        return f"{text(value, HERE)}, {text(value, NEXT)}"

    if node.dtype not in dtypes.NARROW_FLOATS or lane.extent.factor % 2:
        return None
    first, type_name = node.args[0], c_type(node.dtype)
    bias = last.number if isinstance(last := node.args[-1], Const) and node.name == "sub" else None
    if bias in _SMALL and (centred := _from_integers(first, int(bias or 0), lane, text)):
        return centred
    if node.name in ("add", "sub", "mul"):
        return f"{node.name}(two({both(first)}), two({both(node.args[1])}))"
    if node.name == "select" and lane not in first.free:
        return f"select({text(first, HERE)}, two({both(node.args[1])}), two({both(node.args[2])}))"
    if node.name != "cast":
        return None
    if first.dtype == "float32":
        return f"narrow<{type_name}>({both(first)})"
    return _from_integers(node, 0, lane, text) or _from_bytes(node, lane, text)


def _from_bytes(cast: Op, lane: Var, text: Callable[[Node, str], str]) -> str | None:
    source = cast.args[0]
    is_byte = source.dtype in ("int8", "uint8") and lane in source.free
    if not is_byte or cast.dtype not in dtypes.HALVES or lane.extent.factor % 4:
        return None
    four = ", ".join(text(source, f"({{}} / 4 * 4 + {n})") for n in range(4))
    types = f"{c_type(cast.dtype)}, {c_type(source.dtype)}"
    return f"from_bytes<{types}>(word_of({four}), {text(lane, HERE)} % 4)"


def _from_integers(
    cast: Value, bias: int, lane: Var, text: Callable[[Node, str], str]
) -> str | None:
    """`cast` less `bias`, where it makes a half of a field of a few bits."""
    if not isinstance(cast, Op) or cast.name != "cast" or cast.dtype not in dtypes.HALVES:
        return None
    if not isinstance(bits := cast.args[0], Op) or bits.name != "bit_and":
        return None
    (field, mask), config = bits.args, f"{c_type(cast.dtype)}, {bias}"
    if mask is const(15, mask.dtype) and _steps_by_nibbles(field, lane):
        word, shift = (text(child, HERE) for child in field.children)
        if dtypes.itemsize(field.dtype) == 1 and lane.extent.factor % 8 == 0:
            # Put back together, four bytes are the word in which they were loaded.
            four = (text(field.children[0], f"({{}} / 8 * 8 + {2 * n})") for n in range(4))
            word, shift = f"word_of({', '.join(four)})", f"{text(lane, HERE)} % 8 * 4"
        return f"from_nibbles<{config}>({word}, {shift})"
    is_small = isinstance(mask, Const) and mask.number in _SMALL
    return f"from_small<{config}>({text(bits, HERE)}, {text(bits, NEXT)})" if is_small else None


def _steps_by_nibbles(field: Value, lane: Var) -> bool:
    """Whether each pair of lanes shifts one word right, to a byte's two halves in turn."""
    if not isinstance(field, Op) or field.name != "shift_right":
        return False
    (word, shift), count = field.args, int(lane.extent.hi)
    # One test for all pairs, as a word's address is slow to rebuild.
    even = Var("pair", count // 2) * 2
    if substitute(word, {lane: even}) is not substitute(word, {lane: even + 1}):
        return False
    shifts = [_known_integer(substitute(shift, {lane: as_index(at)})) for at in range(count)]
    starts = range(0, 8 * dtypes.itemsize(field.dtype), 8)
    return all(x in starts and y == x + 4 for x, y in zip(shifts[::2], shifts[1::2], strict=True))


def _known_integer(value: Value) -> int:
    """-1 where it is not known."""
    while isinstance(value, Op) and value.name == "cast" and value.dtype in dtypes.INTEGERS:
        value = value.args[0]
    return int(value.number) if isinstance(value, Const) else -1
