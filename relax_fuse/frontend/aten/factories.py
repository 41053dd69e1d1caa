"""New tensors."""

from __future__ import annotations

from typing import Any

from tvm import relax

from .op import AtenOp, converts, counting
from .views import expand

R = relax.op


@converts("arange.start_step")
def _arange(op: AtenOp, start: Any, end: Any, step: Any = 1, **_: Any) -> relax.Expr:
    counts = counting(op.shape[0])
    # For int64 alone, PyTorch truncates a fractional start and step before it counts.
    is_whole = op.dtype == "int64" or not any(map(_is_fractional, (start, step)))
    dtype = "int64" if is_whole else "float64"
    if not isinstance(step, int) or step != 1:
        counts = R.multiply(op.cast(counts, dtype), op.cast(step, dtype))
    is_from_zero = isinstance(start, int) and start == 0
    return counts if is_from_zero else R.add(op.cast(counts, dtype), op.cast(start, dtype))


def _is_fractional(number: Any) -> bool:
    return isinstance(number, float) or isinstance(getattr(number, "ty", None), relax.TensorType)


@converts("full.default", "full_like.default")
def _full(op: AtenOp, _: Any, value: Any, **__: Any) -> relax.Expr:
    return expand(op, op.scalar(value))


@converts("scalar_tensor.default")
def _scalar(op: AtenOp, value: Any, **_: Any) -> relax.Expr:
    return op.scalar(value)


@converts("empty.memory_format", "empty_permuted.default", "empty_strided.default")
@converts("new_empty_strided.default")
def _empty(op: AtenOp, *_: Any, **__: Any) -> relax.Expr:
    return expand(op, op.cast(0, op.dtype))
