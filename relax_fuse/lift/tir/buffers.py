"""The stores of a PrimFunc as stages. Each gives its buffer a new tensor."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from relax_fuse.bridge.walks import collect, loaded_buffers
from relax_fuse.ir.index import ONE, ZERO, Index, Var
from relax_fuse.ir.node import N, Node, find, substitute
from relax_fuse.ir.stage import SourceOp, Stage, define
from relax_fuse.ir.value import (
    TRUE,
    Load,
    Lookup,
    Tensor,
    Value,
    branch,
    cast,
    const,
    identity,
    load,
    masked,
)

from ..definitions.definition import Definition
from ..definitions.scatters import scatter
from .expressions import Expressions, NotLiftable, Slice, Symbols, dtype_of
from .searches import Search

Axes = tuple[Var, ...]

_COMBINERS = {tirx.Add: "add", tirx.Mul: "mul", tirx.Max: "max", tirx.Min: "min"}


@dataclass(frozen=True)
class Touch:
    buffer: Any
    indices: tuple[Index, ...]
    writes: bool


class Buffers:
    def __init__(
        self, scope: Expressions, func: tirx.PrimFunc, source: SourceOp, keeps_outputs: bool
    ) -> None:
        self.stages: list[Stage] = []
        #: The reads and writes so far, of buffers that are written at all.
        self.touches: list[Touch] = []
        self._scope, self._source = scope, source
        self._kept = set(func.params if keeps_outputs else ())
        #: What each buffer holds after its last store, and how many are yet to come.
        self._final: dict[Any, Slice] = {}
        self._to_come = Counter(store.buffer for store in collect(tirx.BufferStore, func.body))
        starts = [x.init for x in collect(s_tir.SBlock, func.body) if x.init is not None]
        self._to_come.subtract(store.buffer for store in collect(tirx.BufferStore, starts))
        self._owners: dict[Tensor, Any] = {}

    def declare(self, buffer: Any, final: Tensor, outer: Axes = ()) -> None:
        self._final[buffer] = Slice(final, outer)
        if isinstance(initial := self._scope.names.get(buffer), Tensor):
            self._owners[initial] = buffer

    def allocate(self, buffer: Any, shape: Sequence[Index], outer: Axes) -> None:
        extents = (*(axis.extent for axis in outer), *shape)
        self.declare(buffer, Tensor(buffer.name, extents, dtype_of(buffer.dtype)), outer)

    def whole_indices(self, store: tirx.BufferStore) -> tuple[Index, ...]:
        """Those of a store that fills its buffer."""
        indices = self._indices(store)
        if not self._fills(store.buffer, indices):
            raise NotLiftable(f"it writes {store.buffer.name} at computed positions")
        return indices

    def overwrite(self, buffer: Any, indices: tuple[Index, ...], value: Value, mask: Value) -> None:
        """Gives each element `value` where `mask` holds."""
        if any(read.indices != indices for read in self.reads(buffer, [value, mask])):
            raise NotLiftable(f"it reads elements of {buffer.name} that it may have overwritten")
        if mask is not TRUE:
            value = branch(mask, value, cast(load(self._held(buffer), indices), value.dtype))
        self.define(buffer, indices, value)

    def define(self, buffer: Any, indices: tuple[Index, ...], value: Value) -> None:
        self._note(buffer, indices, [value])
        tensor = self._next(buffer)
        body = cast(cast(value, dtype_of(buffer.dtype)), tensor.dtype)
        body = const(0, tensor.dtype) if tensor.size is ZERO else body
        self.stages.append(Stage(tensor, indices, body, (self._source,)))

    def is_filled_only_by(self, stores: Sequence[tirx.BufferStore]) -> bool:
        """Whether these are all the stores to one buffer, which holds nothing yet."""
        buffer, *others = {store.buffer for store in stores}
        is_new = buffer not in self._scope.names and self._to_come[buffer] == len(stores)
        is_ours = buffer in self._final and buffer not in self._kept
        return is_new and is_ours and not others and not self._final[buffer].outer

    def define_found(
        self, buffer: Any, indices: tuple[Index, ...], search: Search, over: list[Var]
    ) -> None:
        place, value = search.last(self._final[buffer].tensor, indices, over, self._source)
        self.stages.append(place)
        self._note(buffer, indices, [place.body])
        self._to_come[buffer] = 1
        self.define(buffer, indices, value)

    def scatter(self, store: tirx.BufferStore, axes: Axes, mask: Value) -> None:
        """Of the stores to one place the last wins, as the loops have it."""
        buffer, combine, term = store.buffer, "update", store.value
        if buffer in loaded_buffers(term):
            combine, term = split_update(store, term)
        indices = tuple(masked(index, mask) for index in self._indices(store))
        value = self._scope.value(term)
        if self.reads(buffer, [value, mask, *indices]):
            raise NotLiftable(f"it reads elements of {buffer.name} that it may have overwritten")
        self._note(buffer, indices, [value, mask, *indices])
        value = masked(value, mask)
        if combine != "update":
            value = branch(mask, value, identity(combine, value.dtype))
        data, indexed = self._held(buffer), len(indices)
        while _is_row(indices[indexed - 1], data.shape[indexed - 1], *indices[: indexed - 1], mask):
            indexed -= 1
        entries, row = [axis for axis in axes if axis not in indices[indexed:]], indices[indexed:]

        def placed(node: N) -> Callable[[Sequence[Index]], N]:
            names = (*entries, *row)
            return lambda at: substitute(
                node, {x: y for x, y in zip(names, at, strict=False) if x is not ZERO}
            )

        call = Definition((), None, [self._next(buffer)], self._source, Symbols(), self.stages)
        scatter(
            call,
            combine,
            tuple(axis.extent for axis in entries),
            lambda at: tuple(placed(index)(at) for index in indices[:indexed]),
            placed(value),
            indexed,
            data,
            placed(mask),
        )

    def is_from_data(self, store: tirx.BufferStore) -> bool:
        computed = [index for index in store.indices if self._scope.index(index) is None]
        return bool(find(Load, map(self._scope.value, computed)))

    def _indices(self, store: tirx.BufferStore) -> tuple[Index, ...]:
        if store.buffer not in self._final:
            raise NotLiftable(f"it overwrites {store.buffer.name}")
        tensor, outer = self._final[store.buffer]
        inner = zip(store.indices, tensor.shape[len(outer) :], strict=True)
        indices = (*outer, *(self._scope.position(*pair) for pair in inner))
        if not all(map(_is_simple, indices, tensor.shape)):
            raise NotLiftable(f"it writes {store.buffer.name} at computed positions")
        return indices

    def _fills(self, buffer: Any, indices: tuple[Index, ...]) -> bool:
        shape = self._final[buffer].tensor.shape
        return all(_is_row(x, shape[at], *indices[:at]) for at, x in enumerate(indices))

    def _held(self, buffer: Any) -> Tensor:
        """What `buffer` holds, for a store that leaves some of it."""
        if held := self._scope.names.get(buffer):
            return held.tensor if isinstance(held, Slice) else held  # type: ignore[no-any-return]
        if buffer in self._kept:
            raise NotLiftable(f"it writes only a part of {buffer.name}")
        zeros = replace(self._final[buffer].tensor)
        self.stages.append(define(zeros, lambda _: const(0, zeros.dtype), self._source))
        return zeros

    def _next(self, buffer: Any) -> Tensor:
        tensor, outer = self._final[buffer]
        self._to_come[buffer] -= 1
        if self._to_come[buffer]:
            tensor = replace(tensor, dtype=dtype_of(buffer.dtype))
        self._scope.names[buffer], self._owners[tensor] = Slice(tensor, outer), buffer
        return tensor

    def reads(self, buffer: Any, roots: Sequence[Node]) -> list[Load]:
        return [x for x in find(Load, roots) if buffer.same_as(self._owners.get(x.tensor))]

    def _note(self, buffer: Any, indices: tuple[Index, ...], roots: Sequence[Node]) -> None:
        reads = (x for x in find(Load, roots) if x.tensor in self._owners)
        self.touches += [Touch(self._owners[x.tensor], x.indices, False) for x in reads]
        self.touches.append(Touch(buffer, indices, True))


def _is_simple(index: Index, extent: Index) -> bool:
    is_whole = isinstance(index, Var) and index.extent is extent
    return is_whole or isinstance(index, Lookup) or index.constant is not None


def _is_row(index: Index, extent: Index, *others: Node) -> bool:
    """Whether `index` runs over all of its axis, and none of `others` changes along it."""
    if index is ZERO:
        return extent is ONE
    return isinstance(index, Var) and all(index not in other.free for other in others)


def require_own_slices(parts: Sequence[Sequence[Touch]], axes: Axes) -> None:
    """Where statements within `axes` share a buffer that one writes, no two iterations may."""
    users: dict[Any, list[tuple[int, Touch]]] = defaultdict(list)
    for number, touches in enumerate(parts if axes else ()):
        for touch in touches:
            users[touch.buffer].append((number, touch))
    for buffer, uses in users.items():
        numbers, touches = zip(*uses, strict=True)
        if len(set(numbers)) > 1 and any(touch.writes for touch in touches):
            columns = [set(x) for x in zip(*(touch.indices for touch in touches), strict=True)]
            if not all({axis} in columns for axis in axes):
                raise NotLiftable(f"one iteration of a loop may see another's {buffer.name}")


def split_update(update: Any, value: Any) -> tuple[str, Any]:
    """The combiner and the new term of `buffer[i] = combine(buffer[i], term)`."""
    if type(value) in _COMBINERS:
        for running, term in ((value.a, value.b), (value.b, value.a)):
            if (
                isinstance(running, tvm.ir.TensorLoad)
                and running.source.same_as(update.buffer)
                and tvm_ffi.structural_equal(running.indices, update.indices)
            ):
                return _COMBINERS[type(value)], term
    raise NotLiftable("a reduction is not a sum, product, maximum or minimum")
