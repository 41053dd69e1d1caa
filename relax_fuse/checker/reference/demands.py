"""Which parts of its operands an op needs for a part of its result."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from .arithmetic import OPERATORS
from .bounds import Array, Bounded, rearrange
from .functions import FUNCTIONS
from .indexing import in_range
from .selections import Selection, extents_of, is_whole, pick, position_of, selected, size_of, whole
from .steps import Deferred, Step
from .trees import leaves, with_leaves

_ELEMENTWISE = {*OPERATORS, *FUNCTIONS, "astype", "clip", "where", "power", "atan2"} - {"outer"}
_ELEMENTWISE |= {"log_add_exp", "nn.softplus", "nn.leakyrelu"}
_ALONG_AXES = ("nn.softmax", "nn.log_softmax", "nn.layer_norm", "nn.rms_norm", "cumsum", "topk")
_REDUCTIONS = ("sum", "mean", "prod", "variance", "std", "max", "min", "argmax", "argmin")
_RESHAPES = ("reshape", "flatten", "nn.batch_flatten", "squeeze", "expand_dims")
# Where these keep the rank, a place on each axis is copied from a place on the same axis.
_AXIS_COPIES = ("strided_slice", "split", "repeat", "tile", "broadcast_to", "flip")
_COPIES = (*_AXIS_COPIES, "concat", "stack")
_origins: WeakKeyDictionary[Bounded, list[Array]] = WeakKeyDictionary()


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
    tensors = step.tensors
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
    if step.op in (*_RESHAPES, *_COPIES) and not size_of(selection, result.shape):
        return _gathered(tensors, np.zeros(extents_of(selection, result.shape)), selection)
    if step.op in _RESHAPES:
        return _reshaped(tensors[0], result, selection)
    if step.op in _AXIS_COPIES and len(tensors[0].shape) == len(result.shape):
        return _copied(step, result, selection)
    if step.op == "concat" and step.attrs.axis is not None:
        return _joined(tensors, int(step.attrs.axis) % len(selection), selection)
    if step.op in _COPIES:
        return _gathered(tensors, pick(_sources(step, result), selection), selection)
    return everything


def _axes(axes: Any, x: Bounded) -> list[int]:
    listed = [] if axes is None else axes if isinstance(axes, Sequence) else [axes]
    return [int(axis) % len(x.shape) for axis in listed]


def _broadcast(selection: Selection, shape: tuple[int, ...]) -> Selection:
    own = selection[len(selection) - len(shape) :]
    return tuple(
        None if at is None or (n == 1 and at.size) else at for at, n in zip(own, shape, strict=True)
    )


def _grid(selection: Selection, shape: tuple[int, ...]) -> tuple[Array, ...]:
    pairs = zip(selection, shape, strict=True)
    return np.ix_(*(np.arange(n) if at is None else at for at, n in pairs))


def _by_rows(step: Step, result: Bounded, selection: Selection) -> Demand | None:
    x, *others = step.tensors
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
    groups = []
    for old, new in _regroupings(x.shape, result.shape):
        at, shape = selection[new], result.shape[new]
        places = None if is_whole(at) else np.ravel_multi_index(_grid(at, shape), shape).ravel()
        groups.append((x.shape[old], places))
    return _by_groups(groups, result, selection)


def _regroupings(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of axes that hold the same elements before a reshape and after it."""
    olds, news = (
        {math.prod(shape[:end]): end for end in range(len(shape) + 1)} for shape in (old, new)
    )
    cuts = [(0, 0), *((end, news[size]) for size, end in olds.items() if size in news)]
    for (old_start, new_start), (old_end, new_end) in pairwise(cuts):
        yield slice(old_start, old_end), slice(new_start, new_end)


def _copied(step: Step, result: Bounded, selection: Selection) -> Demand:
    (x,) = step.tensors
    if result not in _origins:
        _origins[result] = [_origins_along(step, result, axis) for axis in range(len(x.shape))]
    places = (pick(own, (at,)) for own, at in zip(_origins[result], selection, strict=True))
    return _by_groups(
        [((n,), at) for n, at in zip(x.shape, places, strict=True)], result, selection
    )


def _origins_along(step: Step, result: Bounded, axis: int) -> Array:
    """For each place on an axis of `result`, the place on the operand's that it is copied from."""
    (x,) = step.tensors
    places = np.indices(x.shape, np.min_scalar_type(x.shape[axis]), sparse=True)[axis]
    moved = _moved(step, result, [np.broadcast_to(places, x.shape)])
    return np.moveaxis(moved, axis, -1)[(0,) * (moved.ndim - 1)].astype("int64")


def _by_groups(
    groups: Sequence[tuple[tuple[int, ...], Array | None]], result: Bounded, selection: Selection
) -> Demand:
    """A copy that is followed back one run of its operand's axes at a time, not by elements.

    Each group is the shape of such a run, and the flat places that are read in it; None for all.
    """
    needed: list[Array | None] = []
    sizes, offsets = [], []
    for shape, places in groups:
        own, at = ((None,) * len(shape), None) if places is None else _located(places, shape)
        needed += own
        sizes.append(size_of(own, shape))
        is_in_order = at is None or not shape or np.array_equal(at, np.arange(sizes[-1]))
        offsets.append(None if is_in_order else at)

    def gather(part: Array) -> Array:
        return pick(part.reshape(sizes), tuple(offsets)).reshape(
            extents_of(selection, result.shape)
        )

    return Demand([tuple(needed)], selection, lambda operands: operands[0].map(gather))


def _joined(tensors: list[Bounded], axis: int, selection: Selection) -> Demand:
    needed, start = [], 0
    for x in tensors:
        own, end = selection[axis], start + x.shape[axis]
        if own is not None:
            own = selected(own[(start <= own) & (own < end)] - start, x.shape[axis])
        part = (*selection[:axis], own, *selection[axis + 1 :])
        needed.append(part if size_of(part, x.shape) else _nowhere(x))
        start = end

    def join(*parts: Array) -> Array:
        return np.concatenate([part for part in parts if part.size], axis)

    return Demand(needed, selection, lambda operands: rearrange(join, *leaves(operands)))


def _nowhere(x: Bounded) -> Selection:
    return tuple(selected([], extent) for extent in x.shape)


def _located(flat: Array, shape: tuple[int, ...]) -> tuple[Selection, Any]:
    """The least part of a tensor that holds the places `flat`, and where they lie in that part."""
    places = np.unravel_index(flat, shape) if shape else ()
    part, offsets = tuple(map(selected, places, shape)), 0
    for at, among, n in zip(places, part, shape, strict=True):
        offsets = offsets * size_of((among,), (n,)) + position_of(at, among)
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
        lambda operands: operands[0].map(lambda v: np.take(v, position_of(places, rows), axis)),
    )


def _sources(step: Step, result: Bounded) -> Array:
    """For each element, where it is copied from in the operands laid end to end."""
    tensors = step.tensors
    ends = np.cumsum([x.value.size for x in tensors])
    numbers = np.arange(ends[-1], dtype=np.min_scalar_type(ends[-1]))
    pairs = zip(tensors, np.split(numbers, ends[:-1]), strict=True)
    return _moved(step, result, [own.reshape(x.shape) for x, own in pairs])


def _moved(step: Step, result: Bounded, numbers: Sequence[Array]) -> Array:
    """What `result` would be with `numbers` in place of the operands."""
    numbered = (Bounded.exactly(own, str(own.dtype)) for own in numbers)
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
