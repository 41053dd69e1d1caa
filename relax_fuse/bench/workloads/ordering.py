"""Scans, sorts, top-k, softmax and drawing a token, over rows as long as a vocabulary."""

from __future__ import annotations

from typing import Any

from tvm import relax
from tvm.relax import op

from .workload import Input, Workload, bind, trace


def _scores(dtype: str, rows: int, length: int) -> list[Input]:
    return [Input("scores", (rows, length), dtype)]


def top_k(dtype: str, rows: int, length: int, k: int) -> Workload:
    inputs = _scores(dtype, rows, length)
    mod = trace(lambda x: op.topk(x, k, ret_type="values"), inputs)
    return Workload(mod, inputs, lambda x: x.topk(k).values)


def sort(dtype: str, rows: int, length: int) -> Workload:
    inputs = _scores(dtype, rows, length)
    mod = trace(lambda x: op.sort(x, descending=True), inputs)
    return Workload(mod, inputs, lambda x: x.sort(descending=True).values)


def cumsum(dtype: str, rows: int, length: int, axis: int = 1) -> Workload:
    """The sums are float32, as PyTorch would otherwise round each to `dtype`."""
    inputs = _scores(dtype, rows, length)
    mod = trace(lambda x: op.cumsum(x, axis, "float32"), inputs)

    def exact(x: Any) -> Any:
        return x.double().cumsum(axis)

    return Workload(mod, inputs, lambda x: x.float().cumsum(axis), exact)


def softmax(dtype: str, rows: int, length: int) -> Workload:
    inputs = _scores(dtype, rows, length)
    return Workload(trace(op.nn.softmax, inputs), inputs, lambda x: x.softmax(-1))


def sample_top_k(dtype: str, rows: int, length: int, k: int) -> Workload:
    """Draws among the top `k` at a temperature of 0.8. Returns the drawn token's scaled score,
    which does not depend on the order of equals."""
    inputs = [
        *_scores(dtype, rows, length),
        Input("levels", (rows, 1), "float32", mean=0.5, deviation=0.1),
    ]

    def in_relax(x: relax.Var, levels: relax.Var) -> relax.Expr:
        scaled = op.astype(x, "float32") * relax.const(1.25, "float32")
        top = bind(op.topk(scaled, k, ret_type="values"))
        own_rows = op.reshape(op.arange(rows, dtype="int32"), (rows, 1))
        drawn = op.multinomial_from_uniform(op.nn.softmax(top), levels, own_rows)
        return op.gather_elements(top, drawn, 1)

    def in_torch(x: Any, levels: Any) -> Any:
        top = (x.float() * 1.25).topk(k).values
        drawn = (top.softmax(-1).cumsum(-1) <= levels).sum(-1, keepdim=True)
        return top.gather(1, drawn.clamp(max=k - 1))

    return Workload(trace(in_relax, inputs), inputs, in_torch)
