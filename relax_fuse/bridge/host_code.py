"""Pieces of TIR for functions that run on the host, and handle tensors by their addresses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import tirx

#: Among the 64-bit words of a DLTensor.
DATA, SHAPE, BYTE_OFFSET = 0, 3, 5
_DATA_FIELD = 1  # TVM's name for the first of them.


class HostCode:
    """Statements, in order."""

    def __init__(self) -> None:
        self.statements: list[Any] = []

    def bind(self, name: str, value: Any) -> Any:
        self.statements.append(tirx.Bind(var := tirx.Var(name, value.ty), value))
        return var

    def words(self, place: Any, count: int = BYTE_OFFSET + 1) -> Any:
        """The int64s at an address or a pointer. A tensor that is passed as a handle is one."""
        if not isinstance(place.ty, tvm.ir.PointerType):
            place = tirx.reinterpret("handle", place.astype("uint64"))
        words = tirx.decl_buffer([count], "int64", "words", data_alignment=8, layout=None)
        self.statements.append(tirx.DeclBuffer(words, data=place))
        return words

    def store(self, words: Any, at: Any, value: Any) -> None:
        number = tirx.const(value, "int64") if isinstance(value, int) else value.astype("int64")
        self.statements.append(tirx.BufferStore(words, number, [at]))

    def slot(self) -> Any:
        """A pointer to a new word on the stack."""
        return self.bind("slot", tirx.tvm_stack_alloca("shape", 1))

    def address(self, pointer: Any) -> Any:
        """TVM cannot lower a cast of a pointer to an integer, so this goes through memory."""
        slot = self.slot()
        self.statements.append(tirx.Evaluate(tirx.tvm_struct_set(slot, 0, _DATA_FIELD, pointer)))
        return self.bind("address", self.words(slot, 1)[0])

    def only_if(self, condition: Any, inner: HostCode) -> None:
        self.statements.append(tirx.IfThenElse(condition, inner.body, None))

    @property
    def body(self) -> Any:
        return tirx.SeqStmt(self.statements) if len(self.statements) > 1 else self.statements[0]

    def function(self, params: Sequence[tirx.Var], result: Any = None) -> tirx.PrimFunc:
        if result is not None:
            self.statements.append(tirx.Return(result))
        func = tirx.PrimFunc(params, self.body, None if result is None else result.ty)
        return func.with_attrs(
            {"tirx.is_host_func": True, "tirx.is_scheduled": True, "s_tir": True}
        )
