"""What a workload is: one function, written both in Relax and in PyTorch, and its inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes  # noqa: F401  Gives NumPy the names "bfloat16" and "float8_e4m3fn".
import numpy as np
import tvm
from tvm import relax


@dataclass(frozen=True)
class Input:
    """One argument and how to draw it.

    Floats are normal. Indices are as distinct as their count allows, so the bytes that a gather
    needs are known exactly. Any other integer is random bits.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    mean: float = 0.0
    deviation: float = 1.0
    index_below: int | None = None
    rows_gathered: int | None = None
    #: Top-k ids: each row names different experts, and `choices_made` experts are named in all.
    choices_below: int | None = None
    choices_made: int | None = None
    constant: int | None = None

    @property
    def needed_bytes(self) -> int:
        shape = self.shape
        if self.rows_gathered is not None:
            shape = (min(self.rows_gathered, shape[0]), *shape[1:])
        return _size_in_bytes(shape, self.dtype)

    def draw(self, generator: Any) -> Any:
        """Draw on the generator's device, so that a gigabyte costs no host time."""
        import torch

        dtype, count = getattr(torch, self.dtype), math.prod(self.shape)
        source = {"generator": generator, "device": generator.device}
        if self.constant is not None:
            return torch.full(self.shape, self.constant, dtype=dtype, device=generator.device)
        if self.choices_below is not None:
            drawn = self._draw_choices(self.choices_below, generator.initial_seed())
            return torch.tensor(drawn, device=generator.device)
        if self.index_below is not None:
            order = torch.randperm(max(count, self.index_below), **source)
            return (order[:count] % self.index_below).reshape(self.shape).to(dtype)
        if "float" not in self.dtype:
            size = _size_in_bytes(self.shape, self.dtype)
            bits = torch.randint(0, 256, (size,), dtype=torch.uint8, **source)
            return bits.view(dtype).reshape(self.shape)
        return torch.randn(self.shape, **source).mul_(self.deviation).add_(self.mean).to(dtype)

    def _draw_choices(self, experts: int, seed: int) -> np.ndarray:
        generator = np.random.default_rng(seed)
        chosen = generator.permutation(experts)[: self.choices_made]
        scores = generator.random((self.shape[0], chosen.size))
        scores[np.arange(chosen.size) % self.shape[0], np.arange(chosen.size)] = -1
        return chosen[scores.argsort(1)[:, : self.shape[1]]].astype(self.dtype)


@dataclass(frozen=True)
class Workload:
    """A Relax module and the same function in PyTorch.

    `torch_function` computes in the dtype of its arguments, so on float32 copies of them it is
    the reference, unless `torch_reference` names another. `library_gemm` is the library's bare
    kernel for the same shape: a yardstick that may leave out the work around it.
    """

    module: tvm.IRModule
    inputs: Sequence[Input]
    torch_function: Callable[..., Any]
    torch_reference: Callable[..., Any] | None = None
    library_gemm: Callable[..., Any] | None = None
    flops: int = 0
    #: Given the device, a spelling that suits `torch.compile` better than `torch_function` does.
    for_compiler: Callable[[str], Callable[..., Any]] | None = None

    @property
    def needed_bytes(self) -> int:
        """The fewest bytes that any program moves: what it must read and write, once each."""
        written = sum(
            _size_in_bytes([int(size) for size in output.shape], str(output.dtype))
            for output in self._output_types
        )
        return written + sum(spec.needed_bytes for spec in self.inputs)

    @property
    def output_dtypes(self) -> list[str]:
        return [str(output.dtype) for output in self._output_types]

    @property
    def _output_types(self) -> list[relax.TensorType]:
        result = self.module["main"].ret_ty
        return list(result.fields) if isinstance(result, relax.TupleType) else [result]

    def torch_inputs(self, device: str, seed: int = 0) -> list[Any]:
        import torch

        generator = torch.Generator(device).manual_seed(seed)
        return [spec.draw(generator) for spec in self.inputs]


def trace(build: Callable[..., Any], inputs: Sequence[Input]) -> tvm.IRModule:
    """Return a module whose `main` applies `build` to one Relax variable for each input."""
    params = [relax.Var(spec.name, relax.TensorType(spec.shape, spec.dtype)) for spec in inputs]
    builder = relax.BlockBuilder()
    with builder.function("main", params):
        with builder.dataflow():
            result = builder.emit_output(build(*params))
        builder.emit_func_output(result)
    return builder.get()


def bind(expr: relax.Expr) -> relax.Var:
    """Name `expr` in the function being traced, so that its uses share one op."""
    return relax.BlockBuilder.current().emit(expr)


def _size_in_bytes(shape: Sequence[int], dtype: str) -> int:
    return math.prod(shape) * np.dtype(dtype).itemsize
