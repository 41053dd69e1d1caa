"""PyTorch's symbolic sizes as TVM's, and what must hold of them."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from tvm import tirx

from relax_fuse.errors import UsageError

from ..extents import holds_at, is_provable, symbols_in, wide
from ..limits import Condition, Limit
from .opaque_sizes import as_opaque

_ON_INTEGERS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Min": tirx.min,
    "Max": tirx.max,
}


def _real(number: Any) -> Any:
    return number.astype("float64")


def _truncated(x: Any) -> Any:
    return tirx.Select(x < 0, tirx.ceil(x), tirx.floor(x))


def _rounded(x: Any) -> Any:
    """To the even neighbour at a tie, as in Python."""
    up = tirx.floor(x + 0.5)
    return tirx.Select(up - x == 0.5, tirx.floor(up / 2) * 2, up)


#: The host works these out in a check, in float64 as Python does. No extent may use them.
_IN_CONDITIONS: dict[str, Callable[..., Any]] = {
    "Equality": lambda a, b: (a == b).asobject(),
    "Unequality": lambda a, b: (a != b).asobject(),
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    "And": tirx.all,
    "Or": tirx.any,
    "Not": tirx.Not,
    "Abs": lambda x: tirx.max(x, -x),
    "ToFloat": _real,
    "IntTrueDiv": lambda a, b: _real(a) / _real(b),
    "FloatTrueDiv": lambda a, b: _real(a) / _real(b),
    "FloatPow": lambda a, b: tirx.pow(_real(a), _real(b)),
    "PowByNatural": lambda a, b: tirx.pow(_real(a), _real(b)),
    "OpaqueUnaryFn_sqrt": lambda x: tirx.sqrt(_real(x)),
    "OpaqueUnaryFn_log2": lambda x: tirx.log2(_real(x)),
    "TruncToFloat": lambda x: _truncated(_real(x)),
    "TruncToInt": lambda x: _truncated(_real(x)).astype("int64"),
    "FloorToInt": lambda x: tirx.floor(_real(x)).astype("int64"),
    "CeilToInt": lambda x: tirx.ceil(_real(x)).astype("int64"),
    "RoundToInt": lambda x: _rounded(_real(x)).astype("int64"),
}
_EXPORTED = "as the model was exported"
#: A trace takes each dynamic size to be at least this, and records no guard that says so.
LEAST_TRACED = 2


class UnknownSize(Exception):
    """A size that the shapes of the inputs do not give."""


def is_expressible(size: Any) -> bool:
    """Whether an extent can be written in terms of its symbols."""

    def can_convert(expr: Any) -> bool:
        if expr.is_Symbol or expr.is_Integer:
            return bool(expr.is_integer)
        if as_opaque(expr, size.node.shape_env) is not None:
            return True
        is_power = expr.is_Pow and expr.exp.is_Integer and expr.exp > 0
        is_known = is_power or type(expr).__name__ in _ON_INTEGERS
        return bool(is_known) and all(map(can_convert, expr.args))

    return not isinstance(size, torch.SymInt) or can_convert(size.node.expr)


class Sizes:
    def __init__(self) -> None:
        #: What the model asserts of its sizes, with `torch._check`.
        self.asserted: list[Condition] = []
        self._required: list[Condition] = []
        self._premises: list[Any] = []
        self._variables: dict[Any, tirx.Var] = {}
        self._environment: Any = None

    @property
    def are_static(self) -> bool:
        return not self._variables

    def declare(self, size: Any, name: str) -> None:
        """Gives a variable to the symbol in an extent, if it has none yet."""
        symbols = size.node.expr.free_symbols if isinstance(size, torch.SymInt) else ()
        for symbol in symbols:
            self._environment = size.node.shape_env
            label = name if size.node.expr == symbol else str(symbol)
            self._variables.setdefault(symbol, tirx.Var(label, "int64"))

    def name(self, size: torch.SymInt) -> None:
        """Gives a variable to a whole expression, which an input must then have as an extent."""
        self._variables[size.node.expr] = tirx.Var(f"size{len(self._variables)}", "int64")

    def shape(self, sizes: Iterable[Any]) -> list[Any]:
        return [self.extent(size) for size in sizes]

    def extent(self, size: Any) -> Any:
        return self._convert(size.node.expr) if isinstance(size, torch.SymInt) else int(size)

    def condition(self, truth: Any) -> Any:
        if isinstance(truth, torch.Tensor):
            raise UnknownSize("the condition is data")
        if isinstance(truth, bool):
            return tirx.const(truth)
        return self._convert(truth.node.expr, is_condition=True)

    def require(self, holds: Any, reason: str) -> None:
        """Notes what an op needs of its sizes, and the trace may have taken for granted."""
        if not is_provable(holds):
            self._required.append(Condition(self._unless_skipped(holds), reason))

    def forbid_ones(self, symbols: Iterable[Any]) -> None:
        sizes = (self._convert(self._environment.replace(symbol)) for symbol in symbols)
        holds = tirx.any(*(tirx.NE(wide(size), wide(1)) for size in sizes))
        self.require(holds, "as at size 1 the model takes a branch that was not exported")

    def check(self, truth: Any) -> None:
        """Of a float or a truth that is data, the host knows nothing before the kernels run."""
        if isinstance(truth, bool) or self._variables.keys() >= truth.node.expr.free_symbols:
            holds = self._unless_skipped(self.condition(truth))
            self.asserted.append(Condition(holds, "as the model asserts"))

    @contextlib.contextmanager
    def only_if(self, premise: Any | None) -> Iterator[None]:
        """Within a branch that runs when `premise` holds, or, given None, at any size."""
        outer = self._premises
        self._premises = outer if premise is None else [*outer, premise]
        yield
        self._premises = outer

    def _unless_skipped(self, holds: Any) -> Any:
        return tirx.any(*map(tirx.Not, self._premises), holds)

    def limits(self, ranges: Mapping[Any, Any]) -> Iterator[Limit | Condition]:
        """An export's ranges, its guards, and what its ops need of sizes below those traced."""
        for symbol in filter(self._variables.__contains__, ranges):
            lower, upper = ranges[symbol].lower, ranges[symbol].upper
            least, most = (
                int(lower) if lower > LEAST_TRACED else None,
                int(upper) if upper.is_Integer else None,
            )
            if (least, most) != (None, None):
                yield Limit(self._variables[symbol], least, most, _EXPORTED)
        yield from self._guards()
        for required in self._required:
            symbol, *others = symbols_in(required.holds) or [None]
            if symbol is None or others:
                yield required
            elif bad := [n for n in range(LEAST_TRACED) if not holds_at(required.holds, symbol, n)]:
                yield Limit(symbol, max(bad) + 1, None, required.reason)

    def _guards(self) -> Iterator[Condition]:
        for guard in self._environment.guards if self._environment else ():
            expr = self._environment.simplify(guard.expr)
            is_in_ranges = getattr(expr, "rel_op", "==") not in ("==", "!=") and (
                expr.lhs.is_Symbol and expr.rhs.is_Integer
            )
            if expr.free_symbols and not is_in_ranges:
                try:
                    yield Condition(self._convert(expr, is_condition=True), _EXPORTED)
                except UnknownSize as error:
                    raise UsageError(
                        f"the export assumes {expr}, which main cannot check: make that size static"
                    ) from error

    def _convert(self, expr: Any, is_condition: bool = False) -> Any:
        name = type(expr).__name__
        if expr in self._variables:
            return self._variables[expr]
        if name in ("BooleanTrue", "BooleanFalse"):
            return tirx.const(bool(expr))
        if getattr(expr, "is_Integer", False):
            return int(expr)
        terms = (wide(self._convert(term, is_condition)) for term in expr.args)
        if name == "Pow" and expr.exp.is_Integer and expr.exp > 0:
            return functools.reduce(operator.mul, [next(terms)] * int(expr.exp))
        if is_condition and getattr(expr, "is_Number", False):
            return tirx.const(float(expr), "float64")
        if is_condition and name in _IN_CONDITIONS:
            return _IN_CONDITIONS[name](*terms)
        if name not in _ON_INTEGERS:
            raise UnknownSize(f"the size {expr} does not follow from the shapes of the inputs")
        return functools.reduce(_ON_INTEGERS[name], terms)
