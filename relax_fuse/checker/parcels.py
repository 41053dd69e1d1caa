"""Messages between processes, whose large arrays travel in shared memory.

A model's weights and what its kernels wrote are gigabytes. A pipe copies them several times, and
TVM would first spell a module's constants as text.
"""

from __future__ import annotations

import io
import math
import mmap
import os
import pickle
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import IO, Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from relax_fuse.runner.arguments import to_tensor

_LARGE = 2**20  # In elements.
_ALIGNMENT = 64
#: The attribute in which an importer leaves the values of a function's weights.
_WEIGHTS = "params"


def _is_set_aside(value: Any) -> bool:
    """TVM writes an empty tensor, but cannot read it back."""
    if not isinstance(value, tvm.runtime.Tensor) or tvm_ffi.dtype(value.dtype).bits % 8:
        return False
    return not 0 < math.prod(value.shape) < _LARGE


def _taken_apart(mod: tvm.IRModule) -> tuple[str, list[np.ndarray], dict[str, list[np.ndarray]]]:
    constants: dict[Any, int] = {}

    def numbered(constant: Any) -> Any:
        if not _is_set_aside(constant.value):
            return constant
        number = constants.setdefault(constant.value, len(constants))
        return tvm.ir.GenericConst(tvm_ffi.Shape([number]), constant.ty)

    light, weights = mod.clone(), {}
    for var, function in mod.functions_items():
        if isinstance(function, relax.Function):
            if any(map(_is_set_aside, given := function.attrs.get(_WEIGHTS, ()))):
                weights[str(var.name_hint)] = [tensor.numpy() for tensor in given]
                function = function.without_attr(_WEIGHTS)
            light[var] = tvm_ffi.structural_map(function, (tvm.ir.GenericConst, numbered))
    return tvm.ir.save_json(light), [tensor.numpy() for tensor in constants], weights


def _put_together(
    text: str, constants: list[np.ndarray], weights: dict[str, list[np.ndarray]]
) -> tvm.IRModule:
    mod, tensors = tvm.ir.load_json(text), [to_tensor(x, tvm.cpu()) for x in constants]

    def restored(constant: Any) -> Any:
        if not isinstance(constant.value, tvm_ffi.Shape):
            return constant
        return tvm.ir.GenericConst(tensors[constant.value[0]], constant.ty)

    for var, function in list(mod.functions_items()):
        if isinstance(function, relax.Function):
            if given := weights.get(str(var.name_hint)):
                function = function.with_attr(_WEIGHTS, [to_tensor(x, tvm.cpu()) for x in given])
            mod[var] = tvm_ffi.structural_map(function, (tvm.ir.GenericConst, restored))
    return mod


class _Packer(pickle.Pickler):
    def __init__(self, text: IO[bytes], bulk: IO[bytes]) -> None:
        super().__init__(text, pickle.HIGHEST_PROTOCOL)
        self._bulk = bulk
        # With each array itself, so that its id is not used again.
        self._packed: dict[int, tuple[np.ndarray, int]] = {}

    def reducer_override(self, value: Any) -> Any:
        is_module = isinstance(value, tvm.IRModule)
        return (_put_together, _taken_apart(value)) if is_module else NotImplemented

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray) or value.size < _LARGE or value.dtype.hasobject:
            return None
        if id(value) not in self._packed:
            start = self._bulk.seek(-self._bulk.tell() % _ALIGNMENT, os.SEEK_CUR)
            self._bulk.write(np.ravel(value).view("uint8").data)
            self._packed[id(value)] = value, start
        return value.shape, value.dtype, self._packed[id(value)][1]


class _Unpacker(pickle.Unpickler):
    def __init__(self, connection: Connection) -> None:
        super().__init__(io.BytesIO(connection.recv_bytes()))
        self._connection = connection
        self._bulk: mmap.mmap | None = None

    def persistent_load(self, place: Any) -> np.ndarray:
        if self._bulk is None:
            with open(recv_handle(self._connection), "rb") as file:
                self._bulk = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        shape, dtype, start = place
        return np.ndarray(shape, dtype, self._bulk, start)


def send(connection: Connection, message: Any) -> None:
    with open(os.memfd_create("relax-fuse"), "wb") as bulk:
        _Packer(text := io.BytesIO(), bulk).dump(message)
        bulk.flush()
        connection.send_bytes(text.getbuffer())
        if bulk.tell():
            send_handle(connection, bulk.fileno(), 0)


def receive(connection: Connection) -> Any:
    return _Unpacker(connection).load()
