"""Benchmarks a step through TVM's `PagedKVCache`, by wall time: its runtime waits for the GPU."""

from __future__ import annotations

import functools
import math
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
from .paged_reference import last_logits
from .results import OURS, Result
from .timing import Card, time_interleaved
from .workloads.workload import Input

_PAGE = 16
#: How far logits may be from float32's, after a few layers in fp16.
_TOLERANCE = 1e-2


def measure_served(
    card: Card, served: Served, names: Sequence[str], target: tvm.target.Target, rounds: int
) -> dict[str, Result]:
    steps = {}
    for name in (name for name in names if name in (OURS, "stock")):
        executable, parameters = _compiled(served.sizes, name, str(target))
        # A new VM, as stock TVM's graphs would go on reading the weights of an earlier row.
        steps[name] = Step(card, served, relax.VirtualMachine(executable, tvm.cuda()), parameters)
    timings = time_interleaved({name: step.seconds for name, step in steps.items()}, rounds)
    results = {name: Result(x.seconds * 1e6, x.spread) for name, x in timings.items()}
    for name, step in steps.items():
        error = step.error()
        results[name].correct = error <= _TOLERANCE
        results[name].relative_error = error if math.isfinite(error) else None
    return results


@functools.lru_cache(maxsize=2)
def _compiled(sizes: Decoder, name: str, target: str) -> tuple[Any, list[Any]]:
    """With CUDA graphs. The rows of one model follow one another, and share its build."""
    gpu = tvm.target.Target(target)
    gpu, pipeline = (gpu, get_pipeline(gpu)) if name == OURS else stock_pipeline(gpu)
    mod, parameters = paged_llama(sizes, gpu)
    with tvm.transform.PassContext(config={"relax.backend.use_cuda_graph": True}):
        return tvm.compile(mod, gpu, relax_pipeline=pipeline), parameters


def _state(name: str) -> Any:
    return tvm.get_global_func(f"vm.builtin.kv_state_{name}")


class Step:
    """One function of a compiled `paged_llama`, on sequences that have the same prompt."""

    def __init__(
        self, card: Card, served: Served, machine: relax.VirtualMachine, parameters: list[Any]
    ) -> None:
        self._card, self._machine, self._function = card, machine, served.function
        self._sizes = sizes = served.sizes
        self._generator = torch.Generator(card.device).manual_seed(0)
        self._named = {name: self._weight(name, parameter) for name, parameter in parameters}
        self._weights = tvm.runtime.convert(
            list(map(tvm.runtime.from_dlpack, self._named.values()))
        )
        limits = sizes.batch, sizes.batch * 2 * sizes.length, sizes.length, _PAGE
        self._cache = self._machine["create_cache"](*(Shape([limit]) for limit in limits))
        self._sequences = range(sizes.batch if served.function == "batch_decode" else 1)
        self._x = self._prompt = self._random((1, sizes.length, sizes.width))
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

    def error(self) -> float:
        """Of the last step's logits, against PyTorch in float32."""
        weights = {
            name: x if x.is_floating_point() else x.view(torch.int32)
            for name, x in self._named.items()
        }
        is_prompt = self._x is self._prompt
        texts = [x if is_prompt else torch.cat([self._prompt[0], x]) for x in self._x]
        expected = torch.stack([last_logits(self._sizes, weights, text) for text in texts])
        return relative_error(self._logits[:, 0], expected)

    def _forward(self, function: str, sequences: Sequence[int]) -> float:
        lengths = [self._x.shape[1]] * len(sequences)
        _state("begin_forward")(self._cache, Shape(list(sequences)), Shape(lengths))
        x = tvm.runtime.from_dlpack(self._x)
        self._card.synchronize()
        start = time.perf_counter()
        logits = self._machine[function](x, self._cache, self._weights)
        self._card.synchronize()
        seconds = time.perf_counter() - start
        _state("end_forward")(self._cache)
        self._logits = torch.from_dlpack(logits)
        return seconds

    def _random(
        self, shape: Sequence[int], dtype: str = "float16", mean: float = 0, deviation: float = 1
    ) -> Any:
        return Input("", tuple(map(int, shape)), dtype, mean, deviation).draw(self._generator)

    def _weight(self, name: str, parameter: Any) -> Any:
        # A level of int4 has a deviation of about 4.6.
        deviation = self._sizes.width**-0.5 / (4.6 if name.endswith("scales") else 1)
        mean = 1.0 if "norm" in name else 0.0
        return self._random(parameter.shape, str(parameter.dtype), mean=mean, deviation=deviation)
