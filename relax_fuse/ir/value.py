"""Values: what a tensor holds at an index.

The constructors simplify only where no bit of any result can change. Float algebra is never
applied, which is what makes a fused group equal its unfused program.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import dtypes
from .index import (
    ONE,
    ZERO,
    Index,
    Ranged,
    Var,
    as_index,
    at_most,
    coarsenings,
    product,
    ravel,
    within,
)
from .node import N, Node, Rewriter, postorder

COMPARISONS = ("eq", "ne", "lt", "le")


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    shape: tuple[Index, ...]
    dtype: str
    #: For a routing's slots: each one that is not negative names a row where this is not either.
    points_into: Tensor | None = None
    #: For a routing's maps: every element is below this, or is -1 for padding.
    rows_named: Index | None = None
    #: For a routing's experts: within each aligned run of this many, the negative ones come last.
    padded_runs: int | None = None
    #: The elements of a constant of integers or booleans.
    contents: np.ndarray | None = None
    #: The tensor whose storage this one takes, and whose elements it keeps where none is stored.
    overwrites: Tensor | None = None
    #: With `overwrites`: several entries may name one element, though only the last is stored.
    has_rivals: bool = False
    #: The tensor of the graph that this one holds, and the axis of it that has been moved last.
    rearranges: tuple[Tensor, int] | None = None

    @property
    def size(self) -> Index:
        return product(self.shape)

    @property
    def itemsize(self) -> int:
        return dtypes.itemsize(self.dtype)


class Value(Node):
    def __init__(self, dtype: str, *children: Node) -> None:
        super().__init__(*children)
        self.dtype = dtype


class Const(Value):
    def __init__(self, spelling: str, dtype: str) -> None:
        super().__init__(dtype)
        self.number = float.fromhex(spelling) if dtype in dtypes.FLOATS else int(spelling)


class IndexValue(Value):
    """An index used as an int64."""

    def __init__(self, index: Index) -> None:
        super().__init__("int64", index)
        self.index = index

    def rebuild(self, children: Sequence[Any]) -> Value:
        return index_value(children[0])


class IsNegative(Value):
    """index < 0: the one comparison of indices."""

    def __init__(self, index: Index) -> None:
        super().__init__("bool", index)
        self.index = index

    def rebuild(self, children: Sequence[Any]) -> Value:
        return less(children[0], ZERO)


class Op(Value):
    """A scalar operation, rounded to its dtype. `name` is a function of cuda/scalar.cuh."""

    def __init__(self, name: str, dtype: str, args: tuple[Value, ...]) -> None:
        super().__init__(dtype, *args)
        self.name, self.args = name, args

    def rebuild(self, children: Sequence[Any]) -> Value:
        return cast(children[0], self.dtype) if self.name == "cast" else op(self.name, *children)


class Load(Value):
    """An element of a tensor. Where `mask` is false nothing is read, and the value is unused.

    A single index is a flat offset, whatever the tensor's rank.
    """

    def __init__(self, tensor: Tensor, indices: tuple[Index, ...], mask: Value) -> None:
        super().__init__(tensor.dtype, mask, *indices)
        self.tensor, self.indices, self.mask = tensor, indices, mask

    @property
    def offset(self) -> Index:
        return self.indices[0] if len(self.indices) == 1 else ravel(self.indices, self.tensor.shape)

    def rebuild(self, children: Sequence[Any]) -> Value:
        return load(self.tensor, children[1:], children[0])


class Reduce(Value):
    """`body` combined over `axis` by "add", "mul", "max" or "min", in any fixed order."""

    def __init__(self, combine: str, axis: Var, body: Value) -> None:
        super().__init__(body.dtype, body, axis)
        self.combine, self.axis, self.body = combine, axis, body
        self.free -= {axis}

    def rebuild(self, children: Sequence[Any]) -> Value:
        return Reduce.intern(self.combine, children[1], children[0])


class Conditional(Value):
    """All that a store is given: `value`, which it stores only where `mask` holds."""

    def __init__(self, mask: Value, value: Value) -> None:
        super().__init__(value.dtype, mask, value)
        self.mask, self.value = mask, value

    def rebuild(self, children: Sequence[Any]) -> Value:
        return conditional(*children)


class Lookup(Ranged):
    """An index computed from data. A negative one wraps once; one still outside then clamps.

    With an `op` to blame it is also checked: where `active` holds, one that clamps stops the run.
    """

    nests = True

    def __init__(self, value: Value, extent: Index, active: Value, op: str) -> None:
        super().__init__(extent, value, extent, active)
        self.value, self.active, self.op = value, active, op

    def rebuild(self, children: Sequence[Any]) -> Index:
        return lookup(children[0], children[1], children[2], self.op)


def const(number: float, dtype: str) -> Const:
    exact = dtypes.rounded(number, dtype)
    return Const.intern(float(exact).hex() if dtype in dtypes.FLOATS else str(exact), dtype)


TRUE, FALSE = const(1, "bool"), const(0, "bool")


def identity(combine: str, dtype: str) -> Const:
    low, high = (-math.inf, math.inf) if dtype in dtypes.FLOATS else dtypes.finite_range(dtype)
    return const({"add": 0, "mul": 1, "max": low, "min": high}[combine], dtype)


def index_value(index: Index) -> Value:
    return IndexValue.intern(index) if index.constant is None else const(index.constant, "int64")


def less(left: Index, right: Index) -> Value:
    if at_most(left + 1, right):
        return TRUE
    if at_most(right, left):
        return FALSE
    gap = left - right
    # Dropping the fine digits lets every lane of a vector share one test.
    for step, coarse, _ in coarsenings(gap):
        if step.constant is not None:
            return less(coarse, ZERO)
    return IsNegative.intern(gap)


def load(tensor: Tensor, indices: Sequence[Index], mask: Value = TRUE) -> Value:
    if mask is FALSE or tensor.size is ZERO:
        return const(0, tensor.dtype)
    return Load.intern(tensor, tuple(indices), mask)


def conditional(mask: Value, value: Value) -> Value:
    return value if mask is TRUE else Conditional.intern(mask, value)


def lookup(value: Value, extent: Index, active: Value = TRUE, blamed: str = "") -> Index:
    known = None
    if isinstance(value, Const):
        known = as_index(int(value.number))
    elif isinstance(value, IndexValue):
        known = value.index
    if known is not None:
        for index in (known, known + extent):
            if within(index, extent) and (index is known or at_most(known + 1, ZERO)):
                return index
    return Lookup.intern(value, extent, active, "" if active is FALSE else blamed)


def keeping_lookups(value: Value, indices: Sequence[Index]) -> Value:
    """`value`, made to depend on each lookup in `indices`, so that none loses its check.

    An element need not depend on its index, as in a broadcast, or in a table of one row or none.
    """
    given = _outermost_lookups(indices)
    kept = _outermost_lookups([value], among=given) if given else []
    for index in given:
        if index.active is not FALSE and index not in kept:
            value = op("after_lookup", index_value(index), value)
    return value


def _outermost_lookups(roots: Sequence[Node], among: Sequence[Lookup] = ()) -> list[Lookup]:
    found: list[Lookup] = []

    def is_found(node: Node) -> bool:
        if not isinstance(node, Lookup) or (among and node not in among):
            return False
        found.append(node)
        return True

    postorder(roots, is_found)
    return list(dict.fromkeys(found))


def gather(tensor: Tensor, indices: Sequence[Index]) -> Value:
    """A load that reads nothing where a looked-up axis is empty, and so has no row to clamp to."""
    mask: Value = TRUE
    for index, extent in zip(indices, tensor.shape, strict=True):
        if isinstance(index, Lookup):
            mask = op("logical_and", mask, less(ZERO, extent))
    return keeping_lookups(load(tensor, indices, mask), indices)


def masked(value: N, mask: Value) -> N:
    """`value`, reading and checking only where `mask` holds."""

    def restrict(node: Node) -> Node:
        if isinstance(node, Load):
            return load(node.tensor, node.indices, op("logical_and", node.mask, mask))
        if isinstance(node, Lookup):
            return lookup(node.value, node.extent, op("logical_and", node.active, mask), node.op)
        return node

    return value if mask is TRUE else Rewriter({mask: mask}, restrict)(value)


def branch(condition: Value, then: Value, otherwise: Value) -> Value:
    """A select whose untaken side reads nothing."""
    untaken = op("logical_not", condition)
    return op("select", condition, masked(then, condition), masked(otherwise, untaken))


def as_masked_load(value: Value) -> Value:
    """A load that is zeroed under a condition, as the one load that an asynchronous copy makes
    of it. Anything else as it is."""
    if isinstance(value, Op) and value.name == "select" and value.args[2] is const(0, value.dtype):
        condition, source = value.args[0], as_masked_load(value.args[1])
        if isinstance(source, Load):
            return load(source.tensor, source.indices, op("logical_and", source.mask, condition))
    return value


def reduce(combine: str, axis: Var, body: Value) -> Value:
    if axis.extent is ZERO:
        return identity(combine, body.dtype)
    if axis.extent is ONE:
        return Rewriter({axis: ZERO})(body)
    return Reduce.intern(combine, axis, body)


def op(name: str, *args: Value) -> Value:
    first, last = args[0], args[-1]
    if name == "select":
        if isinstance(first, Const):
            return args[1] if first is TRUE else last
    elif name in ("logical_and", "logical_or"):
        neutral = TRUE if name == "logical_and" else FALSE
        if first is neutral or first is last:
            return last
        if last is neutral or isinstance(first, Const):
            return first
        if isinstance(last, Const):
            return last
    elif name == "zero_unless" and first is TRUE:
        return last
    elif name == "lt" and first is const(0, "int64") and before_widening(last).dtype == "bool":
        return before_widening(last)  # How TVM's `where` tests its condition.
    elif name == "logical_not":
        if isinstance(first, IsNegative):
            return less(first.index * -1, ONE)
        if isinstance(first, Const):
            return FALSE if first is TRUE else TRUE
    return Op.intern(name, "bool" if name in COMPARISONS else last.dtype, args)


def cast(value: Value, dtype: str) -> Value:
    if value.dtype == dtype:
        return value
    if isinstance(value, Const) and dtypes.holds(dtype, value.dtype):
        return const(value.number, dtype)
    if (source := before_widening(value)) is not value and (
        source.dtype == dtype or dtypes.holds(dtype, value.dtype)
    ):
        return cast(source, dtype)
    if value.dtype == "float32" and isinstance(value, Op) and dtype in dtypes.NARROW_FLOATS:
        narrow = _narrowed(value, dtype)
        if narrow is not None:
            return narrow
    return Op.intern("cast", dtype, (value,))


def before_widening(value: Value) -> Value:
    """The operand of a cast that keeps every value; anything else as it is."""
    if not isinstance(value, Op) or value.name != "cast":
        return value
    return value.args[0] if dtypes.holds(value.dtype, value.args[0].dtype) else value


def _narrowed(value: Value, dtype: str, *, rounds: bool = True) -> Value | None:
    """`value` computed in `dtype` itself, where that gives the bits of rounding it afterwards."""
    if isinstance(value, Const):
        narrow = const(value.number, dtype)
        return narrow if const(narrow.number, value.dtype) is value else None
    if before_widening(value).dtype == dtype:
        return before_widening(value)
    if not isinstance(value, Op):
        return None
    # float32 has over twice the digits of a half, so rounding twice is rounding once.
    is_native = rounds and dtype in dtypes.HALVES and value.name in ("add", "sub", "mul")
    if not is_native and value.name != "select":
        return None
    operands = [_narrowed(arg, dtype, rounds=False) for arg in value.args[-2:]]
    if operands[0] is None or operands[1] is None:
        return None
    return op(value.name, *value.args[:-2], operands[0], operands[1])


def factors(reduction: Reduce | None) -> tuple[Value, Value] | None:
    """The two operands, if this sums products in which each operand is used many times."""
    if reduction is None or reduction.combine != "add":
        return None
    if not isinstance(body := reduction.body, Op) or body.name != "mul":
        return None
    left, right = body.args
    is_reused = left.free - right.free and right.free - left.free
    return (left, right) if is_reused and reduction.axis in left.free & right.free else None
