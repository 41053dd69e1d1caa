"""An ONNX node, as its converter sees it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from tvm import relax

from ..extents import shape_of
from ..limits import Condition, Limit
from .signature import Signature


def has_shape(x: Any) -> bool:
    """Whether `x` is a tensor whose type states its extents."""
    return isinstance(x, relax.Expr) and isinstance(getattr(x.ty, "shape", None), relax.ShapeExpr)


@dataclass(frozen=True)
class Node:
    """`values` has each input's value, or None if it is not known while importing."""

    op: str
    opset: int
    inputs: list[Any]
    values: list[np.ndarray | None]
    #: The tensor behind each input that is a constant or a weight, be it kept as an input.
    stored: list[Any]
    attrs: dict[str, Any]
    #: A converter adds what it assumes of the sizes.
    limits: list[Limit | Condition]
    signature: Signature
    builder: relax.BlockBuilder
    stock_converter: Callable[[Node], relax.Expr]
    any_converter: Callable[[str, Sequence[Any], dict[str, Any]], relax.Expr]

    def has(self, at: int) -> bool:
        return at < len(self.inputs) and self.inputs[at] is not None

    def numbers(self, at: int, default: Any = None) -> Any:
        """The elements of an input: `default` if it is absent, and None if they are not known."""
        if not self.has(at):
            return default
        value = self.values[at]
        return None if value is None else value.ravel().tolist()

    def setting(self, at: int, default: Any = None) -> Any:
        """As `numbers`, for an input that only steers the op, and so may be read from a weight."""
        if self.has(at) and self.stored[at] is not None:
            return self.stored[at].numpy().ravel().tolist()
        return self.numbers(at, default)

    def known(self, at: int, default: Any = None) -> Any:
        """As `setting`, for an input without whose value the op cannot be imported."""
        if (numbers := self.setting(at, default)) is None:
            name = onnx.defs.get_schema(self.op).inputs[at].name
            raise ValueError(f"its {name} must be known while importing")
        return numbers

    def extents(self, at: int) -> list[Any] | None:
        """As `numbers`, for a shape. One that depends on data is read at run time, into symbols."""
        if (known := self.numbers(at)) is not None:
            return known
        if not has_shape(x := self.inputs[at]) or not isinstance(rank := shape_of(x)[0], int):
            return None
        symbols = [self.signature.fresh_size("given") for _ in range(rank)]
        self.builder.match_cast(relax.op.tensor_to_shape(x), relax.ShapeType(symbols))
        return symbols

    def text(self, name: str, default: str) -> str:
        return self.attrs[name].decode() if name in self.attrs else default

    def stock(self, *inputs: relax.Expr, **attrs: Any) -> relax.Expr:
        """What TVM makes of the node, with its leading inputs and some attributes replaced."""
        operands = [*inputs, *self.inputs[len(inputs) :]]
        return self.stock_converter(replace(self, inputs=operands, attrs={**self.attrs, **attrs}))

    def apply(self, op: str, *inputs: relax.Expr | None, **attrs: Any) -> relax.Expr:
        """The result of another ONNX op."""
        return self.any_converter(op, inputs, attrs)

    @property
    def shape(self) -> list[Any] | None:
        """Of the first input, if its type states it."""
        return shape_of(self.inputs[0]) if has_shape(self.inputs[0]) else None

    @property
    def dtype(self) -> str:
        """Of the first input."""
        return str(self.inputs[0].ty.dtype)

    @property
    def output_count(self) -> int:
        return self.attrs["tvm_custom"]["num_outputs"]


#: Returns None to leave the node to TVM, and raises to refuse it.
Converter = Callable[[Node], relax.Expr | None]
