"""What a converter works with: one ATen call, and what PyTorch knows of its result."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes  # noqa: F401  Gives NumPy the name "bfloat16".
import numpy as np
import torch
import tvm
from torch.utils._pytree import tree_leaves
from tvm import relax

from ..extents import as_tensor, wide
from .constants import Constants
from .sizes import Sizes

Converter = Callable[..., Any]
Objection = Callable[[Any], str | None]

#: By `name_of` the call. A converter takes an `AtenOp`, and then the call's own arguments.
CONVERTERS: dict[str, Converter] = {}
#: How many of its results a converter gives, if not all.
RESULTS: dict[str, int] = {}
#: Each takes a node, and says why that use of the op cannot be converted, or gives None.
OBJECTIONS: dict[str, Objection] = {}
FOR_TRAINING = "dropout is for training; call eval() on the model"


class Unsupported(Exception):
    """This use of an op cannot be imported."""


def converts(
    *names: str, results: int | None = None, unless: Objection | None = None
) -> Callable[[Converter], Converter]:
    """A converter states its limits here, so that they can be asked about before it runs."""

    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(names, converter))
        RESULTS.update(dict.fromkeys(names, results) if results else {})
        OBJECTIONS.update(dict.fromkeys(names, unless) if unless else {})
        return converter

    return register


def arguments_of(node: Any) -> dict[str, Any]:
    """The arguments that a call gives, by their names in the op's schema."""
    names = [argument.name for argument in node.target._schema.arguments]
    return {**dict(zip(names, node.args, strict=False)), **node.kwargs}


def dynamic(*names: str) -> Objection:
    """Objects to a call in which one of these arguments is not a fixed number."""

    def objection(node: Any) -> str | None:
        given = arguments_of(node)
        for name in names:
            numbers = map(example_of, tree_leaves(given.get(name)))
            if not all(map(_is_fixed, numbers)):
                return f"{name} must be static"
        return None

    return objection


def _is_fixed(number: Any) -> bool:
    if isinstance(number, torch.SymInt):
        return bool(number.node.expr.is_Integer)
    return isinstance(number, int | float | None)


@dataclass(frozen=True)
class AtenOp:
    node: Any
    builder: relax.BlockBuilder
    sizes: Sizes
    constants: Constants
    #: What one op has worked out that a later one may use, by the value that it follows from.
    shared: dict[relax.Expr, relax.Var]
    #: What an earlier node was converted to.
    value_of: Callable[[Any], Any]

    @property
    def example(self) -> Any:
        """The result as PyTorch traced it; of several, the first."""
        value = self.node.meta["val"]
        return value[0] if isinstance(value, tuple | list) else value

    @property
    def dtype(self) -> str:
        return dtype_name(self.example.dtype)

    @property
    def shape(self) -> list[Any]:
        return self.sizes.shape(self.example.shape)

    def named_arguments(self) -> dict[str, Any]:
        """As `arguments_of`, converted."""
        return dict(torch.fx.node.map_arg(arguments_of(self.node), self.value_of))

    def emit(self, expr: relax.Expr) -> relax.Var:
        return self.builder.emit(expr)

    def cast(self, value: Any, dtype: str) -> relax.Expr:
        """A tensor of `dtype`, from a tensor, a number or a symbolic size."""
        if isinstance(value, bool | int | float):
            with np.errstate(over="ignore"):
                return relax.const(np.asarray(value).astype(dtype), dtype)
        if tvm.ir.is_prim_expr(value):
            value = as_tensor(value)
        if not isinstance(value, relax.Var | tvm.ir.GenericConst):
            value = self.emit(value)
        return value if dtype_of(value) == dtype else self.emit(relax.op.astype(value, dtype))

    def scalar(self, number: Any) -> relax.Expr:
        """A number to be stored in the result, which PyTorch refuses if no such integer exists."""
        if isinstance(number, int | float) and not self.example.is_floating_point():
            number = torch.scalar_tensor(number, dtype=self.example.dtype, device="cpu").item()
        return self.cast(number, self.dtype)

    def with_axis(self, x: relax.Expr) -> relax.Expr:
        """PyTorch lets an op run along axis 0 of a scalar. The importer drops the axis again."""
        return x if x.ty.ndim else self.emit(relax.op.reshape(x, [1]))

    def require(self, holds: Any) -> None:
        """At other sizes the op raises an error, or has another shape than the one traced."""
        self.sizes.require(holds, f"for {self.node.name} to be as it was traced")

    def widen(self, value: relax.Expr) -> relax.Expr:
        return self.cast(value, widened(dtype_of(value)))


def name_of(node: torch.fx.Node) -> str:
    """An op of another library keeps its namespace, as it may share its name with ATen's."""
    is_foreign = isinstance(node.target, torch._ops.OpOverload) and node.target.namespace != "aten"
    return str(node.target) if is_foreign else node.target.__name__


def example_of(argument: Any) -> Any:
    """An argument of a node as PyTorch traced it."""
    return argument.meta["val"] if isinstance(argument, torch.fx.Node) else argument


def counting(length: Any, dtype: str = "int64") -> relax.Expr:
    return relax.op.arange(wide(0), wide(length), dtype=dtype)


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_of(value: relax.Expr) -> str:
    return str(value.ty.dtype)


def widened(dtype: str) -> str:
    """The type in which PyTorch computes within one op."""
    return "float32" if dtype in ("float16", "bfloat16") else dtype
