"""Watches a program run in TVM's VM: which kernels it calls, and what each reads and writes.

It needs nothing from the pipeline. A tensor is written by the first kernel that is handed it after
its allocation, and again by any that changes its bytes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from relax_fuse.bridge.attributes import MOVED_AXES_ATTRIBUTE, OVERWRITES_ATTRIBUTE

_ALLOCATION = "vm.builtin.alloc_tensor"
# Beside a new result, an operand with more bytes is taken not to change, unless its kernel says so.
_LARGEST_COMPARED = 2**24
_CHUNK = 2**20


@dataclass(frozen=True)
class Invocation:
    """A kernel, or a function of the runtime. Tensors are numbered, anew each time they change."""

    name: str
    read: tuple[int, ...]
    written: tuple[int, ...]


@dataclass
class Observation:
    """The first numbers are those of the inputs' tensors, in order. The others have `contents`."""

    calls: list[Invocation] = field(default_factory=list)
    contents: dict[int, np.ndarray] = field(default_factory=dict)
    #: For each tensor among the outputs; None for one that no call wrote, such as a constant.
    returned: tuple[int | None, ...] = ()


@dataclass
class _Memory:
    """What a tensor and its views hold. `number` is None until something is written."""

    number: int | None = None
    held: np.ndarray | None = None


def _flattened(value: Any) -> Iterator[Any]:
    if isinstance(value, tvm_ffi.Array | list | tuple) and not isinstance(value, tvm_ffi.Shape):
        for item in value:
            yield from _flattened(item)
    else:
        yield value


def _tensors(value: Any) -> list[Any]:
    return [item for item in _flattened(value) if isinstance(item, tvm_ffi.Tensor)]


def _is_bookkeeping(name: str) -> bool:
    """The VM's own functions compute nothing, except those of its KV caches."""
    return name.startswith(("vm.builtin.", "shape_func")) and "kv_cache" not in name


def same_bytes(a: np.ndarray, b: np.ndarray) -> bool:
    a, b = (np.ravel(each).view("uint8") for each in (a, b))
    chunks = (slice(start, start + _CHUNK) for start in range(0, a.size, _CHUNK))
    return a.size == b.size and all(np.array_equal(a[at], b[at]) for at in chunks)


class Observer:
    """An instrument for one call of a program. Without `copies`, it only lists the kernels."""

    def __init__(self, lowered: tvm.IRModule, copies: bool) -> None:
        self.kernels: list[str] = []
        self.observation = Observation()
        named = {str(var.name_hint): func for var, func in lowered.functions_items()}
        self._functions = {name for name, f in named.items() if isinstance(f, relax.Function)}
        self._overwrites = {
            name: f.attrs.get(OVERWRITES_ATTRIBUTE, ()) for name, f in named.items()
        }
        self._moved = {name: f.attrs.get(MOVED_AXES_ATTRIBUTE, ()) for name, f in named.items()}
        self._copies = copies
        # Keys keep their objects alive, so no address is taken for an earlier object's.
        self._memories: dict[Any, _Memory] = {}
        self._handed: dict[Any, dict[int, None]] = {}
        self._first_written: dict[tuple[str, tuple[int, ...]], list[int]] = {}
        self._count = 0

    def begin(self, inputs: Sequence[Any], arguments: Sequence[Any]) -> None:
        """`arguments` are the VM's values for `inputs`."""
        arrays = (x for x in _flattened(inputs) if isinstance(x, np.ndarray | np.generic))
        for array, tensor in zip(arrays, _tensors(arguments), strict=True):
            self._memories[tensor] = _Memory(self._count, np.asarray(array))
            self._count += 1

    def end(self, result: Any) -> None:
        memories = (self._memories.get(tensor, _Memory()) for tensor in _tensors(result))
        self.observation.returned = tuple(memory.number for memory in memories)
        self._memories, self._handed = {}, {}

    def __call__(self, _: Any, name: str, before: bool, result: Any, *arguments: Any) -> None:
        name = str(name)
        if name in self._functions:
            return
        if before:
            if not _is_bookkeeping(name) and _tensors(arguments):
                self.kernels.append(name)
        elif self._copies and name == _ALLOCATION:
            self._memories[result] = _Memory()
        elif self._copies:
            self._after(name, result, arguments)

    def _after(self, name: str, result: Any, arguments: Sequence[Any]) -> None:
        given = {x: self._memories[x] for x in _tensors(arguments) if x in self._memories}
        read = {memory.number: None for memory in given.values() if memory.number is not None}
        targets = [
            x for x in _tensors(result) if x not in self._memories and self._is_new(x, given)
        ]
        if not _is_bookkeeping(name):
            has_results = any(memory.number is None for memory in given.values())
            stated = {arguments[int(at)] for at in self._overwrites.get(name, ())}
            targets += [
                x
                for x, at in given.items()
                if x in stated or not (has_results and _is_large(at.held))
            ]
            # A cache gives back what it was handed before.
            for holder in filter(_is_opaque, arguments):
                self._handed[holder] = read = {**self._handed.get(holder, {}), **read}
        elif not given:
            return
        if written := [number for x in targets if (number := self._record(x)) is not None]:
            self.observation.calls.append(Invocation(name, tuple(read), tuple(written)))
        # What a kernel says of its layouts is only a hint: with a wrong one, no value would fit.
        contents = self.observation.contents
        for at, axis in self._moved.get(name, ()):
            if (number := self._memories[arguments[int(at)]].number) in written:
                contents[number] = np.moveaxis(contents[number], -1, int(axis)).copy()
        self._share(self._first_written.setdefault((name, tuple(read)), written), written)

    def _share(self, earlier: Sequence[int], written: Sequence[int]) -> None:
        """Keeps one copy of what a kernel writes again, as each call does a transposed weight."""
        contents = self.observation.contents
        for old, new in zip(earlier, written, strict=False):
            first, again = contents[old], contents[new]
            is_alike = old != new and (first.shape, first.dtype) == (again.shape, again.dtype)
            if is_alike and same_bytes(first, again):
                contents[new] = first

    def _is_new(self, result: Any, given: dict[Any, _Memory]) -> bool:
        """False for another view of all of some operand, which then shares its memory."""
        for operand, memory in given.items():
            if _extent(operand) == _extent(result):
                self._memories[result] = memory
                return False
        return True

    def _record(self, tensor: Any) -> int | None:
        """A new number for `tensor`, unless it is as it was."""
        memory, now = self._memories.setdefault(tensor, _Memory()), tensor.numpy()
        if memory.held is not None and same_bytes(memory.held, now):
            return None
        memory.number, memory.held = self._count, now
        self.observation.contents[self._count] = now
        self._count += 1
        return memory.number


def _is_opaque(value: Any) -> bool:
    plain = tvm_ffi.Tensor | tvm_ffi.Array | tvm_ffi.Function
    return isinstance(value, tvm_ffi.Object) and not isinstance(value, plain)


def _is_large(array: np.ndarray | None) -> bool:
    return array is not None and array.nbytes > _LARGEST_COMPARED


def _extent(tensor: Any) -> tuple[int, int, str]:
    return tensor.data_ptr(), tensor.numel(), str(tensor.dtype)
