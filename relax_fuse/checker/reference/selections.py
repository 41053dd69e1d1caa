"""Parts of tensors, and which parts of its operands an op needs for a part of its result."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .arithmetic import OPERATORS
from .bounds import Array, Bounded, rearrange
from .functions import FUNCTIONS
from .indexing import in_range
from .steps import Deferred, Step
from .trees import leaves, with_leaves

#: For each axis, the places that are selected, in rising order; None for all of them.
Selection = tuple[Array | None, ...]

_ELEMENTWISE = {*OPERATORS, *FUNCTIONS, "astype", "clip", "where", "power", "atan2"} - {"outer"}
_ELEMENTWISE |= {"log_add_exp", "nn.softplus", "nn.leakyrelu"}
_ALONG_AXES = ("nn.softmax", "nn.log_softmax", "nn.layer_norm", "nn.rms_norm", "cumsum", "topk")
_REDUCTIONS = ("sum", "mean", "prod", "variance", "std", "max", "min", "argmax", "argmin")
_RESHAPES = ("reshape", "flatten", "nn.batch_flatten", "squeeze", "expand_dims")
_COPIES = ("strided_slice", "split", "concat", "stack", "repeat", "tile", "broadcast_to", "flip")


def whole(x: Bounded | Array) -> Selection:
    return (None,) * len(x.shape)


def is_whole(selection: Selection) -> bool:
    return all(places is None for places in selection)


def selected(places: Any, extent: int) -> Array | None:
    """Some places on an axis, as a selection has them."""
    is_taken = np.zeros(extent, bool)
    is_taken[places] = True
    return None if is_taken.all() else np.flatnonzero(is_taken)


def size_of(selection: Selection, shape: Sequence[int]) -> int:
    return math.prod(n if at is None else at.size for at, n in zip(selection, shape, strict=True))


def union(a: Selection, b: Selection) -> Selection:
    pairs = zip(a, b, strict=True)
    return tuple(None if x is None or y is None else np.union1d(x, y) for x, y in pairs)


def covers(outer: Selection, inner: Selection) -> bool:
    pairs = zip(outer, inner, strict=True)
    return all(x is None or (y is not None and np.isin(y, x).all()) for x, y in pairs)


def pick(array: Array, selection: Selection) -> Array:
    axes = [(axis, at) for axis, at in enumerate(selection) if at is not None]
    for axis, at in sorted(axes, key=lambda pair: pair[1].size / array.shape[pair[0]]):
        array = array[(slice(None),) * axis + (at,)]
    return array


def _position(places: Any, among: Array | None) -> Any:
    if among is None:
        return places
    positions = np.zeros(among.max(initial=0) + 1, "int64")
    positions[among] = np.arange(among.size)
    return positions[places]


@dataclass(frozen=True)
class Part:
    """The bounds of the elements that `selection` picks from a tensor of `shape`."""

    bounds: Bounded
    selection: Selection
    shape: tuple[int, ...]

    @staticmethod
    def all_of(x: Bounded) -> "Part":
        return Part(x, whole(x), x.shape)

    def within(self, selection: Selection) -> Bounded:
        """The bounds at a selection that this one covers."""
        inner = tuple(
            None if at is None or (own is not None and own.size == at.size) else _position(at, own)
            for at, own in zip(selection, self.selection, strict=True)
        )
        if is_whole(inner):
            return self.bounds
        samples = tuple(pick(sample, inner) for sample in self.bounds.samples)
        return replace(self.bounds.map(lambda v: pick(v, inner)), samples=samples)


@dataclass(frozen=True)
class Demand:
    """`compute` takes an op's operands, each tensor cut to its own among `operands`.

    It gives all of the op's results if `result` is whole, and else that part of the one asked for.
    """

    operands: list[Selection]
    result: Selection
    compute: Callable[[tuple[Any, ...]], Any]


def demand_of(step: Step, result: Bounded, selection: Selection) -> Demand:
    """An op of which nothing is known here needs all of its operands."""
    tensors = leaves(step.operands)
    everything = Demand(list(map(whole, tensors)), whole(result), step.compute)
    if step.prim_func is not None or not result.value.size:
        return everything
    if step.op == "take":
        return _take(step, selection) or everything
    if is_whole(selection):
        return everything
    if step.op in _ELEMENTWISE:
        return Demand([_broadcast(selection, x.shape) for x in tensors], selection, step.compute)
    if step.op == "matmul" and min(len(x.shape) for x in tensors) > 1:
        *batch, rows, columns = selection
        a, b = (_broadcast(tuple(batch), x.shape[:-2]) for x in tensors)
        return Demand([(*a, rows, None), (*b, None, columns)], selection, step.compute)
    if step.op == "permute_dims":
        order = _axes(step.attrs.axes, result) or list(range(len(selection)))[::-1]
        return Demand([tuple(selection[at] for at in np.argsort(order))], selection, step.compute)
    if step.op in (*_ALONG_AXES, *_REDUCTIONS):
        return _by_rows(step, result, selection) or everything
    if step.op in _RESHAPES:
        return _reshaped(tensors[0], result, selection)
    if step.op in _COPIES:
        return _gathered(tensors, pick(_sources(step, result), selection), selection)
    return everything


def _axes(axes: Any, x: Bounded) -> list[int]:
    listed = [] if axes is None else axes if isinstance(axes, Sequence) else [axes]
    return [int(axis) % len(x.shape) for axis in listed]


def _broadcast(selection: Selection, shape: tuple[int, ...]) -> Selection:
    own = selection[len(selection) - len(shape) :]
    return tuple(None if n == 1 else at for at, n in zip(own, shape, strict=True))


def _grid(selection: Selection, shape: tuple[int, ...]) -> tuple[Array, ...]:
    pairs = zip(selection, shape, strict=True)
    return np.ix_(*(np.arange(n) if at is None else at for at, n in pairs))


def _by_rows(step: Step, result: Bounded, selection: Selection) -> Demand | None:
    x, *others = leaves(step.operands)
    axes = _axes(step.attrs.axes if step.op.endswith("_norm") else step.attrs.axis, x)
    if not axes:
        return None
    if len(result.shape) == len(x.shape):
        rows = given = tuple(None if axis in axes else at for axis, at in enumerate(selection))
    else:
        kept, given = iter(selection), selection
        rows = tuple(None if axis in axes else next(kept) for axis in range(len(x.shape)))
    position = leaves(step.result).index(result)

    def compute(operands: tuple[Any, ...]) -> Bounded:
        return leaves(step.compute(operands))[position]

    return None if is_whole(given) else Demand([rows, *map(whole, others)], given, compute)


def _reshaped(x: Bounded, result: Bounded, selection: Selection) -> Demand:
    """A last axis that stays as it is need not be followed element by element."""
    if min(len(x.shape), len(result.shape)) < 2 or x.shape[-1] != result.shape[-1]:
        flat = np.ravel_multi_index(_grid(selection, result.shape), result.shape)
        return _gathered([x], flat, selection)
    rows = np.ravel_multi_index(_grid(selection[:-1], result.shape[:-1]), result.shape[:-1])
    needed, offsets = _located(rows, x.shape[:-1])

    def gather(part: Array) -> Array:
        return part.reshape(-1, part.shape[-1])[offsets]

    return Demand([(*needed, selection[-1])], selection, lambda xs: xs[0].map(gather))


def _located(flat: Array, shape: tuple[int, ...]) -> tuple[Selection, Any]:
    """The least part of a tensor that holds the places `flat`, and where they lie in that part."""
    places = np.unravel_index(flat, shape) if shape else ()
    part, offsets = tuple(map(selected, places, shape)), 0
    for at, among, n in zip(places, part, shape, strict=True):
        offsets = offsets * size_of((among,), (n,)) + _position(at, among)
    return part, offsets


def _take(step: Step, selection: Selection) -> Demand | None:
    """A table is read only at the rows that are named, even for the whole result."""
    table, ids = step.operands
    is_known = isinstance(ids, Bounded) and not isinstance(ids, Deferred) and ids.is_exact
    if not is_known or not isinstance(table, Deferred):
        return None
    if step.attrs.axis is None or step.attrs.mode == "nan":
        return None
    (axis,) = _axes(step.attrs.axis, table)
    end = axis + len(ids.shape)
    places = in_range(pick(ids.value, selection[axis:end]), table.shape[axis], str(step.attrs.mode))
    rows = selected(places, table.shape[axis])
    return Demand(
        [(*selection[:axis], rows, *selection[end:]), whole(ids)],
        selection,
        lambda operands: operands[0].map(lambda v: np.take(v, _position(places, rows), axis)),
    )


def _sources(step: Step, result: Bounded) -> Array:
    """For each element, where it is copied from in the operands laid end to end."""
    tensors = leaves(step.operands)
    ends = np.cumsum([x.value.size for x in tensors])
    numbers = np.arange(ends[-1], dtype=np.min_scalar_type(ends[-1]))
    numbered = (
        Bounded.exactly(own.reshape(x.shape), str(own.dtype))
        for x, own in zip(tensors, np.split(numbers, ends[:-1]), strict=True)
    )
    moved = leaves(step.compute(with_leaves(step.operands, numbered)))
    return moved[leaves(step.result).index(result)].value


def _gathered(tensors: list[Bounded], sources: Array, selection: Selection) -> Demand:
    """Copies from `sources`, which are places in `tensors` laid end to end."""
    sources = np.asarray(sources, "int64")
    needed: list[Selection] = []
    offsets, start, filled = np.zeros(sources.shape, "int64"), 0, 0
    for x in tensors:
        is_own = (start <= sources) & (sources < start + x.value.size)
        own, offset = _located(sources[is_own] - start, x.shape)
        offsets[is_own] = filled + offset
        needed.append(own)
        start, filled = start + x.value.size, filled + size_of(own, x.shape)

    def gather(*parts: Array) -> Array:
        return functools.reduce(np.append, map(np.ravel, parts))[offsets]

    return Demand(needed, selection, lambda operands: rearrange(gather, *leaves(operands)))
