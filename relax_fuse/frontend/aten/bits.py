"""Scalar functions that TIR or C has and Relax lacks, and views of an element's bits."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from tvm import relax, te, tirx

from ..extents import shape_of
from .op import AtenOp, converts, counting, dtype_of, example_of, widened
from .views import expand

R = relax.op

#: Any subnormal float32 times this is normal.
_NORMALISING = 2.0**24


def _mapped(op: AtenOp, name: str, function: Callable[..., Any], *operands: Any) -> relax.Var:
    def compute(*tensors: Any) -> Any:
        return te.compute(tensors[0].shape, lambda *at: function(*(x[at] for x in tensors)), name)

    return op.builder.emit_te(compute, *operands, primfunc_name_hint=name)


def _scalar(name: str, function: Callable[..., Any], op: AtenOp, *values: Any) -> relax.Expr:
    dtype = widened(op.dtype)
    operands = (op.cast(expand(op, op.cast(value, dtype)), dtype) for value in values)
    return _mapped(op, name, function, *operands)


def _from_c(name: str, x: Any) -> Any:
    dtype = str(x.tensor.dtype)
    return tirx.call_pure_extern(dtype, f"{name}f" if dtype == "float32" else name, x)


converts("exp2.default")(functools.partial(_scalar, "exp2", tirx.exp2))
converts("hypot.default")(functools.partial(_scalar, "hypot", tirx.hypot))
converts("copysign.Tensor", "copysign.Scalar")(
    functools.partial(_scalar, "copysign", tirx.copysign)
)
converts("erfc.default")(functools.partial(_scalar, "erfc", functools.partial(_from_c, "erfc")))


@converts("lgamma.default")
def _log_gamma(op: AtenOp, x: Any) -> relax.Expr:
    """CUDA's would flush a subnormal. There it is -log |x|, so the argument can be scaled."""
    dtype = widened(op.dtype)
    x, tiny = op.cast(x, dtype), op.cast(torch.finfo(torch.float32).tiny, dtype)
    is_tiny = op.emit(R.less(R.abs(x), tiny))
    scaled = R.where(is_tiny, R.multiply(x, op.cast(_NORMALISING, dtype)), x)
    result = _scalar("lgamma", functools.partial(_from_c, "lgamma"), op, op.emit(scaled))
    return R.where(is_tiny, R.add(result, op.cast(math.log(_NORMALISING), dtype)), result)


def _reinterpreted(op: AtenOp, x: relax.Expr, dtype: str) -> relax.Expr:
    if "float" not in dtype_of(x) and "float" not in dtype:
        return op.cast(x, dtype)
    return _mapped(op, "view", functools.partial(tirx.reinterpret, dtype), x)


def _gives_booleans(node: Any) -> str | None:
    return "kernels hold a bool as 0 or 1" if example_of(node).dtype == torch.bool else None


@converts("view.dtype", unless=_gives_booleans)
def _view_as(op: AtenOp, x: Any, dtype: torch.dtype) -> relax.Expr:
    """The narrow elements of a wide one begin at its low end."""
    old, new = (8 * example_of(node).itemsize for node in (op.node.args[0], op.node))
    if old == new:
        return _reinterpreted(op, op.cast(x, "uint8") if dtype_of(x) == "bool" else x, op.dtype)
    narrow, wide = sorted((old, new))
    bits = op.cast(_reinterpreted(op, x, f"uint{old}"), f"uint{wide}")
    shifts = op.cast(R.multiply(counting(wide // narrow), op.cast(narrow, "int64")), f"uint{wide}")
    if old > new:
        parts = op.cast(R.right_shift(R.expand_dims(bits, -1), shifts), f"uint{new}")
        bits = R.reshape(parts, relax.ShapeExpr(op.shape))
    else:
        parts = R.reshape(bits, relax.ShapeExpr([*shape_of(x)[:-1], op.shape[-1], wide // narrow]))
        bits = R.sum(R.left_shift(parts, shifts), -1)
    return _reinterpreted(op, op.emit(bits), op.dtype)
