"""Benchmarks a step through TVM's `PagedKVCache`, by wall time: its runtime waits for the GPU."""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence
from typing import Any

import torch
import tvm
from tvm import relax
from tvm_ffi import Shape

from relax_fuse.pipeline import get_pipeline

from .contenders import stock_pipeline
from .decoders import Decoder, Served
from .measure import relative_error
from .paged_llama import paged_llama
from .results import OURS, Result
from .timing import Card, time_interleaved
from .workloads.workload import Input

_PAGE = 16
#: How far two right programs' logits may be apart, over a few layers in fp16.
_AGREEMENT = 1e-2


def measure_served(
    card: Card, served: Served, names: Sequence[str], target: tvm.target.Target, rounds: int
) -> dict[str, Result]:
    """Ours is right if it agrees with stock TVM, and is not judged without it."""
    steps = {name: _Step(card, served, name, target) for name in names if name in (OURS, "stock")}
    timings = time_interleaved({name: step.seconds for name, step in steps.items()}, rounds)
    results = {name: Result(x.seconds * 1e6, x.spread) for name, x in timings.items()}
    if "stock" in steps:
        error = relative_error(steps[OURS].logits, steps["stock"].logits)
        results[OURS].correct = error <= _AGREEMENT
        results[OURS].relative_error = error if error <= 1 else None
    return results


@functools.lru_cache(maxsize=2)
def _compiled(sizes: Decoder, name: str, target: str) -> tuple[relax.VirtualMachine, list[Any]]:
    """The rows of one model follow one another, and share its build."""
    gpu = tvm.target.Target(target)
    gpu, pipeline = (gpu, get_pipeline(gpu)) if name == OURS else stock_pipeline(gpu)
    mod, parameters = paged_llama(sizes, gpu)
    executable = tvm.compile(mod, gpu, relax_pipeline=pipeline)
    return relax.VirtualMachine(executable, tvm.cuda()), parameters


def _state(name: str) -> Any:
    return tvm.get_global_func(f"vm.builtin.kv_state_{name}")


class _Step:
    def __init__(self, card: Card, served: Served, name: str, target: tvm.target.Target) -> None:
        self._card, self._function, sizes = card, served.function, served.sizes
        self._machine, parameters = _compiled(sizes, name, str(target))
        self._generator = torch.Generator(card.device).manual_seed(0)
        self._weights = tvm.runtime.convert([self._weight(x, y, sizes) for x, y in parameters])
        limits = sizes.batch, sizes.batch * 2 * sizes.length, sizes.length, _PAGE
        self._cache = self._machine["create_cache"](*(Shape([limit]) for limit in limits))
        self._sequences = range(sizes.batch if served.function == "batch_decode" else 1)
        self._x = self._random((1, sizes.length, sizes.width))
        for sequence in self._sequences:
            _state("add_sequence")(self._cache, sequence)
            if served.function != "prefill":
                self._forward("prefill", [sequence])
        if served.function != "prefill":
            self._x = self._random((len(self._sequences), 1, sizes.width))
        self.seconds()

    def seconds(self) -> float:
        """Takes the step, and then takes it back."""
        seconds = self._forward(self._function, self._sequences)
        for sequence in self._sequences:
            _state("popn")(self._cache, sequence, self._x.shape[1])
        return seconds

    def _forward(self, function: str, sequences: Sequence[int]) -> float:
        lengths = [self._x.shape[1]] * len(sequences)
        _state("begin_forward")(self._cache, Shape(list(sequences)), Shape(lengths))
        self._card.synchronize()
        start = time.perf_counter()
        logits = self._machine[function](self._x, self._cache, self._weights)
        self._card.synchronize()
        seconds = time.perf_counter() - start
        _state("end_forward")(self._cache)
        self.logits = torch.from_dlpack(logits)
        return seconds

    def _random(
        self, shape: Sequence[int], dtype: str = "float16", mean: float = 0, deviation: float = 1
    ) -> Any:
        spec = Input("", tuple(map(int, shape)), dtype, mean, deviation)
        return tvm.runtime.from_dlpack(spec.draw(self._generator))

    def _weight(self, name: str, parameter: Any, sizes: Decoder) -> Any:
        # A level of int4 has a deviation of about 4.6.
        deviation = sizes.width**-0.5 / (4.6 if name.endswith("scales") else 1)
        mean = 1.0 if "norm" in name else 0.0
        return self._random(parameter.shape, str(parameter.dtype), mean=mean, deviation=deviation)
