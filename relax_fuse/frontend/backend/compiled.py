"""A graph that runs wholly in our kernels."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule, Node

from relax_fuse.errors import UsageError
from relax_fuse.target.devices import resolve_device

from ..aten import import_graph
from .carriers import carry_numbers
from .kernels import compile_kernels
from .results import Results, example_of, is_tensor
from .wrapper import Wrapper

#: In bytes. TVM's host code insists on it.
_ALIGNMENT = 64


class Compiled:
    """One graph, as a function of PyTorch's tensors."""

    def __init__(self, module: GraphModule, options: Mapping[str, Any]) -> None:
        # It takes its arguments as one list. Dynamo's wrappers keep only an instance's attributes.
        self._boxed_call = True
        self._results = Results(module.graph)
        module.graph.output_node().args = (self._results.computed,)
        module.graph.eliminate_dead_code()
        self._carriers = carry_numbers(module.graph)
        inputs = list(filter(is_tensor, module.graph.find_nodes(op="placeholder")))
        self._device = _device_for([*inputs, *self._results.computed])
        with unset_fake_temporarily():
            mod = import_graph(module, inputs, self._results.computed)
            self._wrapper = Wrapper(compile_kernels(mod, self._device, options))
        # TVM sets a kernel up at its first launch, and another thread must not launch it meanwhile.
        self._launching = threading.Lock()

    def __call__(self, args: list[Any]) -> list[Any]:
        tensors = [_on(self._device, arg) for arg in args if isinstance(arg, torch.Tensor)]
        tensors += [carrier(args, self._device) for carrier in self._carriers.values()]
        # TVM would leave the kernels' GPU as the thread's current one.
        with self._launching, torch.cuda.device(self._device.index if self._is_gpu else -1):
            computed = self._wrapper(tensors)
        return self._results.as_in_eager(args, computed)

    @property
    def _is_gpu(self) -> bool:
        return bool(self._device.type == "cuda")


def _device_for(nodes: Sequence[Node]) -> torch.device:
    """The GPU that the tensors are on, or else the current one. The CPU stands for the emulator."""
    if resolve_device("auto") == "emulator":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UsageError("there is a GPU, but this PyTorch cannot use it: install a CUDA build")
    on_gpus = (example_of(node).device for node in nodes if example_of(node).is_cuda)
    return next(on_gpus, None) or torch.device("cuda", torch.cuda.current_device())


def _on(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` as kernels can read it, which is nearly always as it is."""
    if tensor.device != device:
        # This is how a dynamic float arrives. A copy could not be captured in a CUDA graph.
        if tensor.is_cpu and tensor.ndim == 0 and tensor.dtype == torch.float64:
            return torch.full((), tensor.item(), dtype=tensor.dtype, device=device)
        tensor = tensor.to(device)
    if not tensor.is_contiguous():
        return tensor.to_dense().contiguous()
    return tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor
