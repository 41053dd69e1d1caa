"""Works out, while importing, the small tensors in which an ONNX graph computes its shapes.

A value is a NumPy array. One of dtype object is int64, and may hold symbolic extents.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from tvm import tirx

from relax_fuse.ir.dtypes import HALVES

from ..extents import is_provable, simplified, wide

#: In elements. Anything larger is data, and is left to the kernels.
LARGEST = 64
DTYPES = ("bool", "int32", "int64", *HALVES, "float32", "float64")
#: A longer `Range` stays an op, as kernels reason about positions, but not about tables of them.
_MOST_AXES = 8

#: These only move elements: those of the first operand, or for Concat of all.
_MOVES = (
    *("Concat", "Expand", "Flatten", "Gather", "Identity"),
    *("Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"),
)
_OF_NUMBERS = (
    *("And", "Cast", "Ceil", "ConstantOfShape", "Floor"),
    *("Not", "Or", "Pow", "Range", "ReduceProd", "Relu", "Sqrt"),
)


def _comparison(holds: Callable[[Any, Any], Any], *fails: Callable[[Any, Any], Any]) -> Any:
    def decide(a: Any, b: Any) -> bool | None:
        if is_provable(holds(a, b)):
            return True
        return False if any(is_provable(fail(a, b)) for fail in fails) else None

    return decide


def _divide(a: Any, b: Any) -> Any:
    is_natural = is_provable(a >= 0) and is_provable(b >= 0)
    return a // b if is_natural else tirx.truncdiv(a, b)


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Abs": lambda a: tirx.max(a, 0 - a),
    "Add": operator.add,
    "Div": _divide,
    "Max": lambda *terms: functools.reduce(tirx.max, terms),
    "Min": lambda *terms: functools.reduce(tirx.min, terms),
    "Mod": operator.mod,
    "Mul": operator.mul,
    "Neg": lambda a: 0 - a,
    "Sub": operator.sub,
}
#: Each gives None where the answer depends on the sizes.
_COMPARISONS = {
    "Equal": _comparison(tirx.EQ, operator.lt, operator.gt),
    "Greater": _comparison(operator.gt, operator.le),
    "GreaterOrEqual": _comparison(operator.ge, operator.lt),
    "Less": _comparison(operator.lt, operator.ge),
    "LessOrEqual": _comparison(operator.le, operator.gt),
}
OPS = {*_MOVES, *_OF_NUMBERS, *_ARITHMETIC, *_COMPARISONS, "Where"}


def of_extents(extents: Any) -> np.ndarray:
    """An ordinary int64 array if all are static."""
    values = np.asarray(np.frompyfunc(simplified, 1, 1)(extents), object)
    return values.astype("int64") if all(isinstance(n, int) for n in values.flat) else values


def vector(extents: Sequence[Any]) -> np.ndarray:
    return of_extents(np.fromiter(extents, object, len(extents)))


def evaluate(op: str, values: Sequence[Any], attrs: Mapping[str, Any], opset: int) -> np.ndarray:
    """By ONNX's reference."""
    feeds = {f"x{at}": x for at, x in enumerate(values) if x is not None}
    names = ["" if x is None else f"x{at}" for at, x in enumerate(values)]
    own = {name: value for name, value in attrs.items() if name != "tvm_custom"}
    node = onnx.helper.make_node(op, names, ["y"], **own)
    untyped = [[onnx.ValueInfoProto(name=name) for name in end] for end in (feeds, ["y"])]
    graph = onnx.helper.make_graph([node], op, *untyped)
    return np.asarray(ReferenceEvaluator(graph, {"": opset}).run(None, feeds)[0])


def fold(op: str, values: Sequence[Any], attrs: Mapping[str, Any], opset: int) -> np.ndarray | None:
    """The result of one of `OPS`, or None to leave it to run time. An absent operand is None."""
    if op in ("Squeeze", "Unsqueeze") and "axes" in attrs:
        # In their older forms, ONNX's reference takes the axes one by one, and so shifts them.
        return fold(op, [values[0], np.array(attrs["axes"])], {}, 13)
    if op in ("Squeeze", "Unsqueeze") and len(values) == 2 and values[1] is not None:
        values = [values[0], values[1].ravel()]  # ONNX's own definitions pass a scalar.
    if op == "Range" and not _is_range_of_axes(values):
        return None
    if op == "ReduceProd" and values[0].dtype.name in HALVES:  # It would round at each step.
        return None
    if op in ("ConstantOfShape", "Expand") and not _is_small_shape(values[-1]):
        return None
    if op == "Pow" and values[0].dtype.kind == "i" and not _is_natural(values[1]):
        return None
    if op == "Slice" and len(values) == 5 and not any(map(_is_symbolic, values[1:])):
        values = [values[0], _starts_within(values[0], values[1], values[3]), *values[2:]]
    if not any(map(_is_symbolic, values)):
        with np.errstate(invalid="ignore" if op == "Sqrt" else None):
            result = evaluate(op, values, attrs, opset)
        return result if result.dtype.name in DTYPES else None
    if op in _MOVES:
        count = len(values) if op == "Concat" else 1
        move = functools.partial(evaluate, op, attrs=attrs, opset=opset)
        return _moved(move, values[:count], values[count:])
    return _symbolic(op, values, attrs)


def _is_symbolic(value: np.ndarray | None) -> bool:
    return value is not None and value.dtype == object


def _is_range_of_axes(values: Sequence[np.ndarray]) -> bool:
    if any(x.dtype != "int64" for x in values):
        return False
    start, end, step = (x.item() for x in values)
    return step != 0 and not range(start, end, step)[_MOST_AXES:]


def _is_natural(value: np.ndarray) -> bool:
    """NumPy raises an integer to no other power."""
    return not _is_symbolic(value) and bool(np.all(value >= 0))


def _starts_within(x: np.ndarray, starts: np.ndarray, axes: np.ndarray | None) -> np.ndarray:
    """ONNX's reference slices as NumPy does, and gives nothing going back from before the start."""
    extents = x.shape[: starts.size] if axes is None else np.take(x.shape, axes)
    return np.maximum(starts, np.negative(extents))


def _is_small_shape(shape: np.ndarray) -> bool:
    return not _is_symbolic(shape) and math.prod(shape.ravel().tolist()) <= LARGEST


def _moved(move: Any, data: Sequence[Any], settings: Sequence[Any]) -> np.ndarray | None:
    """ONNX's reference moves the elements' places, since it cannot move symbols."""
    if any(map(_is_symbolic, settings)):
        return None
    starts = np.cumsum([0, *(x.size for x in data)])
    places = [
        np.arange(at, at + x.size).reshape(x.shape) for at, x in zip(starts, data, strict=False)
    ]
    elements = np.concatenate([x.astype(object).ravel() for x in data])
    chosen = move([*places, *settings])
    return of_extents(elements[chosen.ravel()].reshape(chosen.shape))


def _symbolic(op: str, values: Sequence[Any], attrs: Mapping[str, Any]) -> np.ndarray | None:
    def each(function: Callable[..., Any]) -> np.ndarray:
        operands = np.broadcast_arrays(*(x.astype(object) for x in values))
        rows = zip(*(x.flat for x in operands), strict=True)
        results = (function(*map(wide, row)) for row in rows)
        return np.fromiter(results, object).reshape(operands[0].shape)

    if op == "Cast" and attrs["to"] == onnx.TensorProto.INT64:
        return values[0]
    if op == "Where":
        return of_extents(np.where(values[0], *(x.astype(object) for x in values[1:])))
    if op in _ARITHMETIC:
        return of_extents(each(tirx.truncmod if attrs.get("fmod") else _ARITHMETIC[op]))
    if op in _COMPARISONS:
        answers = each(_COMPARISONS[op])
        return None if None in list(answers.flat) else answers.astype(bool)
    return None
