"""Workloads around a matrix product, `[m, k] @ [k, n]` with the weight stored as `[n, k]`."""

from __future__ import annotations

from typing import Any

import numpy as np
from tvm import relax
from tvm.relax import op

from .workload import Input, Workload, bind, trace

SCALE_GROUP = 128
FP8 = "float8_e4m3fn"


def linear(dtype: str, m: int, n: int, k: int) -> Workload:
    """`x @ weight.T`."""
    inputs = [Input("x", (m, k), dtype), _weight("weight", n, k, dtype)]

    def in_relax(x: relax.Var, weight: relax.Var) -> relax.Expr:
        return op.astype(_project(x, weight), dtype)

    return Workload(
        trace(in_relax, inputs), inputs, _cublas, library_gemm=_cublas, flops=2 * m * n * k
    )


def bias_gelu(dtype: str, m: int, n: int, k: int) -> Workload:
    """`gelu(x @ weight.T + bias)`."""
    inputs = [Input("x", (m, k), dtype), _weight("weight", n, k, dtype), Input("bias", (n,), dtype)]
    return Workload(
        trace(_bias_gelu_in_relax, inputs),
        inputs,
        _bias_gelu_in_torch,
        library_gemm=lambda x, weight, bias: _cublas(x, weight),
        flops=2 * m * n * k,
    )


def take_bias_gelu(dtype: str, m: int, n: int, k: int, rows: int) -> Workload:
    """`gelu(table[ids] @ weight.T + bias)`."""
    inputs = [
        Input("table", (rows, k), dtype, rows_gathered=m),
        Input("ids", (m,), "int32", index_below=rows),
        _weight("weight", n, k, dtype),
        Input("bias", (n,), dtype),
    ]

    def in_relax(table: relax.Var, ids: relax.Var, *layer: relax.Var) -> relax.Expr:
        return _bias_gelu_in_relax(bind(op.take(table, ids, axis=0)), *layer)

    def in_torch(table: Any, ids: Any, *layer: Any) -> Any:
        return _bias_gelu_in_torch(table.index_select(0, ids), *layer)

    return Workload(
        trace(in_relax, inputs),
        inputs,
        in_torch,
        library_gemm=lambda table, ids, weight, bias: _cublas(table[:m], weight),
        flops=2 * m * n * k,
    )


def linear_logprob(dtype: str, m: int, n: int, k: int) -> Workload:
    """`log_softmax((x @ weight.T).float())` at one target in each row, in `dtype`."""
    targets = Input("targets", (m, 1), "int64", index_below=n)
    inputs = [Input("x", (m, k), dtype), _weight("weight", n, k, dtype), targets]

    def in_relax(x: relax.Var, weight: relax.Var, targets: relax.Var) -> relax.Expr:
        logits = op.astype(op.astype(_project(x, weight), dtype), "float32")
        return op.astype(op.gather_elements(op.nn.log_softmax(logits), targets, 1), dtype)

    def in_torch(x: Any, weight: Any, targets: Any) -> Any:
        return _cublas(x, weight).float().log_softmax(-1).gather(1, targets).to(x.dtype)

    return Workload(
        trace(in_relax, inputs),
        inputs,
        in_torch,
        library_gemm=lambda x, weight, targets: _cublas(x, weight),
        flops=2 * m * n * k,
    )


def swiglu_pair(dtype: str, m: int, n: int, k: int) -> Workload:
    """`silu(x @ gate.T) * (x @ up.T)`."""
    inputs = [Input("x", (m, k), dtype), _weight("gate", n, k, dtype), _weight("up", n, k, dtype)]
    return Workload(
        trace(_swiglu_in_relax, inputs),
        inputs,
        _swiglu_in_torch,
        library_gemm=lambda x, gate, up: (_cublas(x, gate), _cublas(x, up)),
        flops=4 * m * n * k,
    )


def linear_int4(dtype: str, m: int, n: int, k: int, word: str) -> Workload:
    """`x @ weight.T` with 4-bit weights, packed low nibble first, and a scale for each 128."""
    inputs = [Input("x", (m, k), dtype), *_int4_weight("weight", n, k, dtype, word)]

    def in_relax(x: relax.Var, *weight: relax.Var) -> relax.Expr:
        return op.astype(_project(x, _unpack_in_relax(*weight)), dtype)

    def in_torch(x: Any, *weight: Any) -> Any:
        return _cublas(x, _unpack_in_torch(*weight))

    return Workload(trace(in_relax, inputs), inputs, in_torch, flops=2 * m * n * k)


def swiglu_pair_int4(dtype: str, m: int, n: int, k: int, word: str) -> Workload:
    """The SwiGLU pair with such weights."""
    inputs = [Input("x", (m, k), dtype)]
    for name in ("gate", "up"):
        inputs += _int4_weight(name, n, k, dtype, word)

    def in_relax(x: relax.Var, *weights: relax.Var) -> relax.Expr:
        return _swiglu_in_relax(x, _unpack_in_relax(*weights[:2]), _unpack_in_relax(*weights[2:]))

    def in_torch(x: Any, *weights: Any) -> Any:
        return _swiglu_in_torch(x, _unpack_in_torch(*weights[:2]), _unpack_in_torch(*weights[2:]))

    return Workload(trace(in_relax, inputs), inputs, in_torch, flops=4 * m * n * k)


def _int4_weight(name: str, n: int, k: int, dtype: str, word: str) -> list[Input]:
    step = 0.2 * k**-0.5
    return [
        Input(name, (n, k // (2 * np.dtype(word).itemsize)), word),
        Input(f"{name}_scales", (n, k // SCALE_GROUP), dtype, mean=step, deviation=step / 5),
    ]


def _unpack_in_relax(packed: relax.Var, scales: relax.Var) -> relax.Expr:
    word, dtype, (n, groups) = str(packed.ty.dtype), str(scales.ty.dtype), scales.ty.shape
    shifts = relax.const(np.arange(0, 8 * np.dtype(word).itemsize, 4), word)
    shifted = op.right_shift(op.expand_dims(packed, -1), shifts)
    nibbles = op.astype(op.bitwise_and(shifted, relax.const(15, word)), dtype)
    levels = op.reshape(op.subtract(nibbles, relax.const(8, dtype)), (n, groups, SCALE_GROUP))
    return op.reshape(op.multiply(levels, op.expand_dims(scales, -1)), (n, groups * SCALE_GROUP))


def _unpack_in_torch(packed: Any, scales: Any) -> Any:
    import torch

    pairs = packed.view(torch.uint8)  # PyTorch cannot shift a uint32.
    levels = torch.stack([pairs & 15, pairs >> 4], dim=-1).to(scales.dtype) - 8
    return (levels.view(*scales.shape, SCALE_GROUP) * scales.unsqueeze(-1)).flatten(1)


def fp8_per_tensor(dtype: str, m: int, n: int, k: int) -> Workload:
    """An fp8 product with one scale for each operand; `dtype` is the result's."""
    inputs = [
        Input("x", (m, k), FP8),
        Input("weight", (n, k), FP8),
        _scales("x_scale", (), 1.0),
        _scales("weight_scale", (), k**-0.5),
    ]

    def in_relax(x: relax.Var, weight: relax.Var, *scales: relax.Var) -> relax.Expr:
        return op.astype(op.multiply(_project(x, weight), op.multiply(*scales)), dtype)

    def in_torch(*operands: Any) -> Any:
        return _cublas_fp8(dtype, *operands)

    def reference(x: Any, weight: Any, x_scale: Any, weight_scale: Any) -> Any:
        return _cublas(x, weight) * (x_scale * weight_scale)

    return Workload(trace(in_relax, inputs), inputs, in_torch, reference, in_torch, 2 * m * n * k)


def fp8_per_block(dtype: str, m: int, n: int, k: int) -> Workload:
    """An fp8 product with a scale for each 128 channels of `x` and each 128 x 128 of the weight."""
    size = SCALE_GROUP
    inputs = [
        Input("x", (m, k), FP8),
        Input("weight", (n, k), FP8),
        _scales("x_scales", (m, k // size), 1.0),
        _scales("weight_scales", (n // size, k // size), k**-0.5),
    ]

    def in_relax(*operands: relax.Var) -> relax.Expr:
        x, weight, x_scales, weight_scales = operands
        x = op.reshape(op.astype(x, "float32"), (m, k // size, size))
        x = op.reshape(op.multiply(x, op.expand_dims(x_scales, 2)), (m, k))
        weight = op.reshape(op.astype(weight, "float32"), (n // size, size, k // size, size))
        weight = op.reshape(op.multiply(weight, op.expand_dims(weight_scales, [1, 3])), (n, k))
        return op.astype(_project(x, weight), dtype)

    def dequantise(x: Any, weight: Any, x_scales: Any, weight_scales: Any) -> tuple[Any, Any]:
        x = x.float().view(m, -1, size) * x_scales[:, :, None]
        weight = weight.float().view(n // size, size, -1, size) * weight_scales[:, None, :, None]
        return x.view(m, k), weight.view(n, k)

    def in_torch(*operands: Any) -> Any:
        import torch

        x, weight = dequantise(*operands)
        return _cublas(x.to(getattr(torch, dtype)), weight.to(getattr(torch, dtype)))

    def reference(*operands: Any) -> Any:
        return _cublas(*dequantise(*operands))

    def per_tensor(x: Any, weight: Any, x_scales: Any, weight_scales: Any) -> Any:
        return _cublas_fp8(dtype, x, weight, x_scales[0, 0], weight_scales[0, 0])

    return Workload(trace(in_relax, inputs), inputs, in_torch, reference, per_tensor, 2 * m * n * k)


def _weight(name: str, n: int, k: int, dtype: str) -> Input:
    return Input(name, (n, k), dtype, deviation=k**-0.5)


def _scales(name: str, shape: tuple[int, ...], size: float) -> Input:
    return Input(name, shape, "float32", mean=size, deviation=size / 5)


def _project(x: relax.Expr, weight: relax.Expr) -> relax.Expr:
    return op.matmul(x, op.permute_dims(weight), out_dtype="float32")


def _cublas(x: Any, weight: Any) -> Any:
    return x @ weight.T


def _cublas_fp8(dtype: str, x: Any, weight: Any, x_scale: Any, weight_scale: Any) -> Any:
    import torch

    return torch._scaled_mm(x, weight.T, x_scale, weight_scale, out_dtype=getattr(torch, dtype))


def _bias_gelu_in_relax(x: relax.Var, weight: relax.Var, bias: relax.Var) -> relax.Expr:
    biased = op.add(_project(x, weight), op.astype(bias, "float32"))
    return op.nn.gelu(op.astype(biased, x.ty.dtype))


def _bias_gelu_in_torch(x: Any, weight: Any, bias: Any) -> Any:
    from torch.nn import functional

    return functional.gelu(functional.linear(x, weight, bias))


def _swiglu_in_relax(x: relax.Var, gate: relax.Expr, up: relax.Expr) -> relax.Expr:
    gate, up = (op.astype(_project(x, weight), x.ty.dtype) for weight in (gate, up))
    return op.multiply(op.nn.silu(gate), up)


def _swiglu_in_torch(x: Any, gate: Any, up: Any) -> Any:
    from torch.nn import functional

    return functional.silu(_cublas(x, gate)) * _cublas(x, up)
