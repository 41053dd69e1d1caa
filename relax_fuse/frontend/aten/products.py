"""Products. Operands stay in half precision, sums are float32, and the result is rounded once."""

from __future__ import annotations

from typing import Any

import torch
from tvm import relax

from ..extents import are_equal, shape_of, wide
from .op import AtenOp, arguments_of, converts, counting, dtype_of, dynamic, example_of, widened
from .views import cut, is_shaped

R = relax.op


def product(op: AtenOp, left: relax.Expr, right: relax.Expr) -> relax.Var:
    return op.emit(R.matmul(left, right, out_dtype=widened(op.dtype)))


def scaled(op: AtenOp, x: relax.Expr, factor: float) -> relax.Expr:
    return x if factor == 1 else op.emit(R.multiply(x, op.cast(factor, dtype_of(x))))


# Decomposition turns matmul, linear, einsum, baddbmm and the rest into mm, bmm and addmm.
@converts("mm.default", "bmm.default")
def _matmul(op: AtenOp, left: Any, right: Any) -> relax.Expr:
    # An outer product, such as the angles of a rotary embedding, has nothing to sum.
    return R.multiply(left, right) if are_equal(shape_of(left)[-1], 1) else product(op, left, right)


@converts("_int_mm.default")
def _integer_matmul(op: AtenOp, left: Any, right: Any) -> relax.Expr:
    return R.matmul(left, right, out_dtype="int32")


@converts("addmm.default", "_sparse_addmm.default", unless=dynamic("alpha", "beta"))
def _addmm(
    op: AtenOp, bias: Any, left: Any, right: Any, beta: float = 1, alpha: float = 1
) -> relax.Expr:
    result = scaled(op, product(op, left, right), alpha)
    # With a beta of 0, PyTorch ignores the bias, NaNs included.
    return R.add(result, scaled(op, op.widen(bias), beta)) if beta else result


def _is_other_grouping(node: Any) -> str | None:
    x, weights, *rest = map(example_of, arguments_of(node).values())
    tensors = [argument for argument in rest if isinstance(argument, torch.Tensor)]
    if (x.ndim, weights.ndim, [t.is_floating_point() for t in tensors]) == (2, 3, [False]):
        return None
    return "only rows in groups times a stack of weights, with no bias"


@converts(
    "_grouped_mm.default", "transformers.grouped_mm_fallback.default", unless=_is_other_grouping
)
def _grouped_matmul(
    op: AtenOp, x: Any, weights: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> relax.Expr:
    """Each row times its group's weights. The compiler reads those in place."""
    # Products that share their groups are routed once.
    count, groups = shape_of(x)[0], op.shared.get(offs)
    if groups is None or not are_equal(shape_of(groups)[0], count):
        rows = R.expand_dims(counting(count), 1)
        passed = op.cast(R.less_equal(op.cast(offs, "int64"), rows), "int32")
        # PyTorch leaves the rows beyond the last group unwritten. Here they join that group.
        last = op.cast(shape_of(weights)[0] - 1, "int32")
        groups = op.shared[offs] = op.emit(R.minimum(R.sum(passed, 1), last))
    return R.squeeze(product(op, R.expand_dims(x, 1), R.take(weights, groups, 0)), 1)


@converts(
    "convolution.default",
    unless=dynamic("stride", "padding", "dilation", "output_padding", "groups"),
)
def _convolution(
    op: AtenOp,
    x: Any,
    weight: Any,
    bias: Any,
    strides: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
) -> relax.Expr:
    rank = x.ty.ndim - 2
    for extent in op.shape[2:]:
        op.require(wide(extent) > 0)
    settings = {"strides": strides, "padding": padding, "dilation": dilation}
    if transposed:
        settings["output_padding"] = output_padding
    settings = {name: list(sizes) * (rank // len(sizes)) for name, sizes in settings.items()}
    zeros = _shorten_output_padding(settings) if transposed else []
    convolve = getattr(R.nn, f"conv{rank}d{'_transpose' * transposed}")
    result = convolve(x, weight, groups=groups, out_dtype=widened(op.dtype), **settings)
    if any(zeros):
        result = R.nn.pad(result, [n for after in (0, 0, *zeros) for n in (0, after)])
    if bias is None:
        return result
    # Only a guard may say that a dynamic bias has as many elements as there are channels.
    channels = shape_of(result := op.emit(result))[1]
    bias = bias if is_shaped(bias, [channels]) else op.emit(cut(bias, 0, 0, channels))
    return R.add(result, R.reshape(op.widen(bias), relax.ShapeExpr([channels, *[1] * rank])))


def _shorten_output_padding(settings: dict[str, list[int]]) -> list[int]:
    """Relax wants it below the stride. The rest comes off the far padding, and then is zeros."""
    zeros = []
    for axis, (step, pad) in enumerate(
        zip(settings["strides"], settings["padding"][:], strict=True)
    ):
        excess = max(settings["output_padding"][axis] - step + 1, 0)
        settings["output_padding"][axis] -= excess
        settings["padding"].append(max(pad - excess, 0))
        zeros.append(max(excess - pad, 0))
    return zeros
