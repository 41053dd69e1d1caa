"""Python's numbers in a graph: those read from a tensor, arithmetic on them, and assertions."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import tvm
from tvm import relax

from ..extents import wide
from .op import CONVERTERS, AtenOp, Unsupported, converts, example_of, name_of
from .sizes import UnknownSize, is_expressible

R = relax.op

IMPURE = ("_assert_async.msg",)
#: An integer stays a size. A float or a truth becomes a scalar that kernels compute.
_ARITHMETIC: dict[str, Callable[..., relax.Expr]] = {
    "sym_float": lambda x: x,
    "neg": R.negative,
    "abs": R.abs,
    "add": R.add,
    "sub": R.subtract,
    "mul": R.multiply,
    "truediv": R.divide,
    "pow": R.power,
    "_sym_sqrt": R.sqrt,
    "sym_max": R.maximum,
    "sym_min": R.minimum,
    "eq": R.equal,
    "ne": R.not_equal,
    "lt": R.less,
    "le": R.less_equal,
    "gt": R.greater,
    "ge": R.greater_equal,
    "and_": R.minimum,
    "or_": R.maximum,
    "sym_not": lambda x: R.equal(x, relax.const(0, "float64")),
}


def is_computable(number: Any) -> bool:
    """Whether kernels, or the host, can work out a node that is a dynamic number."""
    if isinstance(example := example_of(number), torch.SymInt):
        return is_expressible(example)
    if number.op == "placeholder" or name_of(number) in CONVERTERS:
        return True
    return name_of(number) in _ARITHMETIC and all(map(is_computable, number.all_input_nodes))


def arithmetic(op: AtenOp, *numbers: Any) -> relax.Expr:
    name = name_of(op.node)
    if name not in _ARITHMETIC:
        raise Unsupported("it is not among the functions of a dynamic number")
    if name == "truediv":
        # One that is data has no form that the host can check.
        with contextlib.suppress(UnknownSize):
            op.require(op.sizes.condition(example_of(op.node.args[1]) != 0))
    result = _ARITHMETIC[name](*(op.cast(number, "float64") for number in numbers))
    return op.cast(result, "bool" if isinstance(op.example, torch.SymBool) else "float64")


@converts("_local_scalar_dense.default")
def _item(op: AtenOp, x: Any) -> Any:
    if isinstance(op.example, bool | int | float):
        return op.example
    if not isinstance(op.example, torch.SymInt):
        return op.emit(R.reshape(x, []))
    op.sizes.declare(op.example, op.node.name)
    size = op.sizes.extent(op.example)
    read = op.emit(R.tensor_to_shape(op.emit(R.reshape(op.cast(x, "int64"), [1]))))
    op.builder.match_cast(read, relax.ShapeType([wide(size)]))
    return size


@converts(*IMPURE)
def _assert(op: AtenOp, truth: Any, assert_msg: str) -> None:
    holds = op.emit(R.reshape(op.cast(truth, "bool"), []))
    op.emit(R.assert_op(holds, [tvm.ir.StringImm(assert_msg)], format="{}"))


@converts("_assert_tensor_metadata.default", "sym_constrain_range_for_size.default")
def _note_to_the_tracer(*_: Any, **__: Any) -> None:
    return None
