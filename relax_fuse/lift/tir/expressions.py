"""TIR expressions as indices and values."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import starmap
from typing import Any, NamedTuple

import tvm
from tvm import tirx

from relax_fuse.ir import dtypes
from relax_fuse.ir.index import ONE, ZERO, Index, Symbol, as_index, extremum, within
from relax_fuse.ir.node import find
from relax_fuse.ir.value import (
    Const,
    Load,
    Lookup,
    Op,
    Tensor,
    Value,
    branch,
    cast,
    const,
    gather,
    index_value,
    less,
    lookup,
    op,
)

_ARITHMETIC = {
    tirx.Add: "add",
    tirx.Sub: "sub",
    tirx.Mul: "mul",
    tirx.Div: "div",
    tirx.Mod: "mod",
    tirx.FloorDiv: "floor_div",
    tirx.FloorMod: "floor_mod",
    tirx.Min: "min",
    tirx.Max: "max",
    tirx.And: "logical_and",
    tirx.Or: "logical_or",
    tirx.BitwiseAnd: "bit_and",
    tirx.BitwiseOr: "bit_or",
    tirx.BitwiseXor: "bit_xor",
    tirx.LShift: "shift_left",
    tirx.RShift: "shift_right",
}
# Each comparison, and whether its operands are swapped.
_COMPARISONS = {
    tirx.EQ: ("eq", False),
    tirx.NE: ("ne", False),
    tirx.LT: ("lt", False),
    tirx.LE: ("le", False),
    tirx.GT: ("lt", True),
    tirx.GE: ("le", True),
}
_INDEX_TYPES = ("int32", "int64")
_ROUNDINGS = {"floor", "ceil", "trunc", "nearbyint", "round"}
_FUNCTIONS = _ROUNDINGS | {
    *("exp", "exp2", "exp10", "log", "log2", "log10", "log1p", "pow", "sqrt", "rsqrt", "hypot"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "erf", "sigmoid"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "fabs", "fmod", "copysign", "fma"),
}
#: Functions of C's library that TIR lacks, by the name and the type of a call of one.
_EXTERNAL = {
    (name + suffix, dtype): name
    for name in ("erfc", "lgamma")
    for suffix, dtype in (("f", "float32"), ("", "float64"))
}
_RENAMED = {"fabs": "abs", "fmod": "mod", "round": "nearbyint"}
#: Functions with a quicker form that is good to the last place of a half.
_APPROXIMATED = {"div", "exp", "sigmoid", "tanh", "erf"}


class NotLiftable(Exception):
    """The function is not one of values at indices. The message says what stands in the way."""


class Slice(NamedTuple):
    """A buffer that is allocated within loops: `tensor` has one for each point of `outer`."""

    tensor: Tensor
    outer: tuple[Index, ...]


def dtype_of(typed: Any) -> str:
    """The name of a TVM scalar type, which must be one that kernels can hold."""
    dtype = str(typed)
    if dtype not in dtypes.SUPPORTED:
        raise NotLiftable(f"its type {dtype} is not supported")
    return dtype


class Expressions:
    """Translates the expressions of one scope.

    `names` says what each TIR variable stands for. With `approximate`, results end up in a
    narrow float, so some functions may be less exact than float32.
    """

    def __init__(self, names: dict[Any, Any], *, approximate: bool = False) -> None:
        self.names = names
        self._approximate = approximate

    def variable(self, var: Any) -> Any:
        if var not in self.names:
            raise NotLiftable(f"it reads {var.name} before anything defines it")
        return self.names[var]

    def index(self, expr: Any) -> Index | None:
        """None where `expr` needs data, or arithmetic that indices lack."""
        if str(expr.ty) not in _INDEX_TYPES:
            return None
        if isinstance(expr, tirx.IntImm):
            return as_index(expr.value)
        if isinstance(expr, tirx.Var):
            meaning = self.variable(expr)
            return meaning if isinstance(meaning, Index) else None
        if isinstance(expr, tirx.Cast):
            return self.index(expr.value)
        if isinstance(expr, tvm.ir.Call) and getattr(expr.op, "name", "").endswith(".if_then_else"):
            return self._choice(*expr.args)
        name = _ARITHMETIC.get(type(expr))
        a = self.index(expr.a) if name else None
        b = self.index(expr.b) if a else None
        if a is None or b is None:
            return None
        if name in ("add", "sub", "mul"):
            return a * b if name == "mul" else a + b if name == "add" else a - b
        if name in ("min", "max"):
            return extremum(name, a, b)
        is_floored = name in ("floor_div", "floor_mod") or (name in ("div", "mod") and a.lo >= 0)
        if name in ("floor_div", "floor_mod") and b.hi < 0:
            # TVM's simplifier makes these of the padding up to a multiple.
            return (a * -1) // (b * -1) if name == "floor_div" else (a * -1) % (b * -1) * -1
        if not is_floored or b.lo < 0:
            return None
        return a // b if name in ("floor_div", "div") else a % b

    def _choice(self, condition: Any, then: Any, otherwise: Any) -> Index | None:
        """A choice between sizes, as a slice or a pool makes where they are symbolic."""
        if type(condition) not in _COMPARISONS:
            return None
        parts = [self.index(expr) for expr in (condition.a, condition.b, then, otherwise)]
        known = [part for part in parts if part is not None and not part.free]
        if len(known) < len(parts):
            return None
        a, b, if_so, if_not = known
        name, is_swapped = _COMPARISONS[type(condition)]
        gaps = (a - b, b - a) if is_swapped else (b - a, a - b)
        below, above = (extremum("min", extremum("max", gap, ZERO), ONE) for gap in gaps)
        truths = {"lt": below, "le": ONE - above, "eq": ONE - below - above, "ne": below + above}
        return if_not + truths[name] * (if_so - if_not)

    def extent(self, expr: Any) -> Index:
        extent = self.index(expr)
        if extent is None or extent.free:
            raise NotLiftable(f"the extent {expr} is not plain arithmetic on sizes")
        return extent

    def scalar(self, expr: Any) -> Index | Value:
        return self.index(expr) or self.value(expr)

    def condition(self, expr: Any) -> Value:
        return cast(self._exact().value(expr), "bool")

    def position(self, expr: Any, extent: Index) -> Index:
        index = self.index(expr)
        if index is None or not (index.free or within(index, extent)):
            return lookup(self._exact().value(expr), extent)
        return index

    def value(self, expr: Any) -> Value:
        if isinstance(expr, tvm.ir.TensorLoad):
            return cast(self._load(self.variable(expr.source), expr.indices), dtype_of(expr.ty))
        dtype = dtype_of(expr.ty)
        if isinstance(expr, tirx.IntImm | tirx.FloatImm):
            return const(expr.value, dtype)
        if (index := self.index(expr)) is not None:
            return cast(index_value(index), dtype)
        if isinstance(expr, tirx.Var):
            return self.variable(expr)
        if isinstance(expr, tirx.Cast):
            source = self if dtype in dtypes.FLOATS else self._exact()
            return cast(source.value(expr.value), dtype)
        if type(expr) in _ARITHMETIC:
            return self._apply(_ARITHMETIC[type(expr)], [self.value(expr.a), self.value(expr.b)])
        if type(expr) in _COMPARISONS:
            name, is_swapped = _COMPARISONS[type(expr)]
            return self._compare(name, *((expr.b, expr.a) if is_swapped else (expr.a, expr.b)))
        if isinstance(expr, tirx.Not | tirx.BitwiseNot):
            return op("logical_not" if dtype == "bool" else "bit_not", self.value(expr.a))
        if isinstance(expr, tirx.Select):
            test, *sides = map(self.value, (expr.condition, expr.true_value, expr.false_value))
            # In CUDA it is a conditional operator, so functions rely on it to guard a read.
            is_guard = not all(map(_is_inside, find(Load, sides)))
            return branch(test, *sides) if is_guard else op("select", test, *sides)
        if isinstance(expr, tirx.Let):
            self.names[expr.var] = self.value(expr.value)
            return self.value(expr.body)
        if isinstance(expr, tvm.ir.Call) and isinstance(expr.op, tvm.ir.Op):
            return self._call(expr.op.name.rpartition(".")[2], expr.args, dtype)
        raise NotLiftable(f"it holds a {type(expr).__name__} expression")

    def _exact(self) -> Expressions:
        return Expressions(self.names)

    def _load(self, source: Any, indices: Sequence[Any]) -> Value:
        if isinstance(source, Const):
            return source
        tensor, outer = source if isinstance(source, Slice) else (source, ())
        if not isinstance(tensor, Tensor):
            raise NotLiftable("it reads through a pointer")
        inner = zip(indices, tensor.shape[len(outer) :], strict=True)
        return gather(tensor, [*outer, *starmap(self.position, inner)])

    def _compare(self, name: str, left: Any, right: Any) -> Value:
        a, b = self.index(left), self.index(right)
        if a is None or b is None:
            sides = map(self._exact().value, (left, right))
            return op(name, *(cast(x, dtypes.widened(x.dtype)) for x in sides))
        if name in ("lt", "le"):
            return less(a, b if name == "lt" else b + 1)
        differs = op("logical_or", less(a, b), less(b, a))
        return differs if name == "ne" else op("logical_not", differs)

    def _call(self, name: str, exprs: Sequence[Any], dtype: str) -> Value:
        if name == "call_pure_extern" and (known := _EXTERNAL.get((exprs[0].value, dtype))):
            return op(known, cast(self._exact().value(exprs[1]), dtype))
        if name not in _FUNCTIONS | {"if_then_else", "likely", "isnan", "reinterpret"}:
            raise NotLiftable(f"it calls {name}")
        args = list(map((self._exact() if name in _ROUNDINGS else self).value, exprs))
        if name == "if_then_else":
            return branch(*args)
        if name == "likely":
            return args[0]
        if name == "isnan":
            wide = cast(args[0], dtypes.widened(args[0].dtype))
            return op("ne", wide, wide)
        if name == "reinterpret":
            return op("reinterpret", args[0], const(0, dtype))
        return self._apply(_RENAMED.get(name, name), args)

    def _apply(self, name: str, args: Sequence[Value]) -> Value:
        """One TIR operation. Narrow floats are computed in float32 and rounded."""
        dtype = args[0].dtype
        if dtype == "bool" and not name.startswith("logical"):
            return cast(op(name, *(cast(arg, "uint8") for arg in args)), dtype)
        wide = [cast(arg, dtypes.widened(dtype)) for arg in args]
        if dtype not in dtypes.FLOATS:
            return op(name, *wide)
        if (simpler := _special_case(name, wide)) is not None:
            return cast(simpler, dtype)
        if self._approximate and name in _APPROXIMATED and dtype != "float64" and find(Load, wide):
            name = f"{name}_approx"
        return cast(op(name, *wide), dtype)


def _is_inside(read: Load) -> bool:
    pairs = zip(read.indices, read.tensor.shape, strict=True)
    return all(within(index, extent) and not find(Lookup, [index]) for index, extent in pairs)


def _special_case(name: str, args: Sequence[Value]) -> Value | None:
    """Forms of one op that are quicker or more exact than what TVM spells."""
    x, last = args[0], args[-1]
    if name == "pow" and isinstance(last, Const) and last.number in (1, 2, 3):
        square = op("mul", x, x)
        return (x, square, op("mul", square, x))[int(last.number) - 1]
    if name == "log" and isinstance(x, Op) and x.name == "add" and x.args[0] is const(1, x.dtype):
        return op("log1p", x.args[1])
    return None


def _from_bits(symbol: Symbol, dtype: str) -> Value:
    """A symbol is an integer. That of a float holds its bits, in the type that TVM passes it as."""
    if dtype not in dtypes.FLOATS:
        return cast(index_value(symbol), dtype)
    passed, bits = ("float64", "int64") if dtype == "float64" else ("float32", "int32")
    return cast(op("reinterpret", cast(index_value(symbol), bits), const(0, passed)), dtype)


class Symbols(Expressions):
    """The outermost scope, in which every variable is a size or a scalar known at launch."""

    def __init__(self) -> None:
        super().__init__({})
        self._in_shape = False

    def variable(self, var: Any) -> Symbol | Value:
        if var not in self.names:
            symbol, dtype = Symbol(var, is_extent=self._in_shape), dtype_of(var.ty)
            self.names[var] = symbol if dtype in _INDEX_TYPES else _from_bits(symbol, dtype)
        return self.names[var]

    def declare_extents(self, variables: Sequence[Any]) -> None:
        """Says that these size some tensor, and so are never negative."""
        for var in variables:
            self.names.setdefault(var, Symbol(var, is_extent=True))

    def shape(self, extents: Sequence[Any]) -> tuple[Index, ...]:
        self._in_shape = True
        try:
            shape = tuple(map(self.extent, extents))
        finally:
            self._in_shape = False
        return tuple(ZERO if extent.hi <= 0 else extent for extent in shape)
