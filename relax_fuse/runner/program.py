"""Compiles a Relax module and runs it on NumPy arrays, on a GPU or on the emulator."""

from __future__ import annotations

import ctypes
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, Protocol

import tvm
from tvm import relax
from tvm.ir.transform import Pass
from tvm.target import Target

from relax_fuse import distributed, emulator
from relax_fuse.bridge.entry import entry_of
from relax_fuse.bridge.updates import UPDATES_ATTRIBUTE, updates_of
from relax_fuse.bridge.walks import calls_in
from relax_fuse.errors import UsageError
from relax_fuse.target.devices import resolve_device
from relax_fuse.target.options import resolve_target, traps
from relax_fuse.threads import compiling
from relax_fuse.transform.collective_limits import collectives_of, relax_functions

from .arguments import InputConverter, from_vm
from .pipelines import resolve_pipeline

if TYPE_CHECKING:
    from relax_fuse.distributed.world import World

_ENTRY = "main"


class Observer(Protocol):
    """An instrument of the VM, which is also shown the VM's values for the inputs and outputs."""

    def __call__(
        self, function: Any, name: str, before: bool, result: Any, /, *args: Any
    ) -> None: ...

    def begin(self, inputs: Sequence[Any], arguments: Sequence[Any]) -> None: ...

    def end(self, result: Any) -> None: ...


class Program:
    """A compiled module. Calling it with NumPy arrays gives an array or a (nested) tuple."""

    def __init__(self, mod: tvm.IRModule, pipeline: Pass, device: str, target: Target) -> None:
        self.device = device
        self._in_use = threading.Lock()  # A VM has one stack of calls.
        self._main = entry_of(mod)
        self._parameters = list(self._main.params)
        self._may_write_inputs = _may_write_inputs(mod)
        self._updates = updates_of(self._main)
        self._communicates = bool(collectives_of(mod))
        world = join_world(device) if self._communicates else None
        with target:
            # Some of TVM's passes update the module that they are given.
            lowered = pipeline(mod.clone())
        # A pipeline that stores the updates takes the attribute away.
        self._is_storing = UPDATES_ATTRIBUTE not in entry_of(lowered).attrs
        self._emulated = emulator.build(lowered, target) if device == "emulator" else None
        if self._emulated:
            self._memory = tvm.cpu()
            self.vm, self.cuda_source = self._emulated.vm, self._emulated.cuda_source
        else:
            self._memory = world.memory if world else tvm.cuda(0)
            # With no current target NVRTC compiles for the GPU present, "a" suffix included.
            executable = relax.build(lowered, target, relax_pipeline=None)
            # With no code to link, TVM would still run a C++ compiler on an empty file.
            has_code = "external_mods" in lowered.attrs or not all(
                isinstance(function, relax.Function) for function in lowered.functions.values()
            )
            loaded = executable if has_code else executable.mod
            # TVM's pool would keep every size that any program ever asked for. But a free waits
            # for the whole GPU, which a rank must not do while its peers wait for it.
            self.vm = relax.VirtualMachine(loaded, self._memory, "pooled" if world else "naive")
            self.cuda_source = "\n".join(_cuda_sources(executable.mod))

    @property
    def launches(self) -> list[str] | None:
        """The kernels that the last call launched, in order. Only the emulator knows them."""
        return self._emulated.launches if self._emulated else None

    def __call__(self, *inputs: Any, observer: Observer | None = None) -> Any:
        watch = join_world(self.device).watch() if self._communicates else nullcontext()
        with self._in_use, _reporting_stops(), watch:
            return self._call(inputs, observer)

    def _call(self, inputs: Sequence[Any], observer: Observer | None) -> Any:
        if len(inputs) != len(self._parameters):
            names = ", ".join(parameter.name for parameter in self._parameters)
            raise UsageError(
                f"{_ENTRY} takes {len(self._parameters)} input(s) ({names}), not {len(inputs)}"
            )
        converter = InputConverter(self._memory)
        arguments, fresh = [], []
        for parameter, value in zip(self._parameters, inputs, strict=True):
            arguments.append(converter.convert(parameter.name, parameter.ty, value))
            if len(arguments) == self._main.attrs.get("num_input"):  # The rest are weights.
                fresh = list(converter.tensors)
        converter.check_derived_extents()
        if not self._communicates:  # Ranks refuse together, so that none is left waiting.
            converter.check_upper_bounds(self._main)
        state = {arguments[at] for at in self._updates.values()}
        read_only = [x for x in converter.tensors if not (self._may_write_inputs or x in state)]
        if observer:
            self.vm.set_instrument(observer)
            observer.begin(inputs, arguments)
        fresh += state  # The previous call may still be writing it.
        with self._emulated.checked_call(read_only, fresh) if self._emulated else nullcontext():
            result = self.vm[_ENTRY](*arguments)
        self._memory.sync()
        if self._updates and self._is_storing:
            result = self._from_state(result, arguments)
        if observer:
            observer.end(result)
        return from_vm(result)

    def _from_state(self, result: Any, arguments: Sequence[Any]) -> Any:
        """Reads each updated result from its parameter, where the next call will find it."""
        state = {at: arguments[param] for at, param in self._updates.items()}
        if not isinstance(self._main.body.ty, relax.TupleType):
            return state[0]
        return tuple(state.get(at, field) for at, field in enumerate(result))


def run(
    mod: tvm.IRModule,
    inputs: Sequence[Any],
    *,
    pipeline: Any = "fused",
    device: str = "auto",
    target: Target | str | None = None,
    out_of_range: str = "trap",
) -> Any:
    """Compiles `mod` and calls its `main` once. The options are those of `build`."""
    if not isinstance(inputs, list | tuple):
        raise UsageError(f"inputs must be a list or a tuple, not {type(inputs).__name__}")
    program = build(mod, pipeline=pipeline, device=device, target=target, out_of_range=out_of_range)
    return program(*inputs)


@compiling()
def build(
    mod: tvm.IRModule,
    *,
    pipeline: Any = "fused",
    device: str = "auto",
    target: Target | str | None = None,
    out_of_range: str = "trap",
) -> Program:
    """Compiles `mod`, which is left as it was.

    `pipeline` is "fused", "unfused", "stock", a pass or a pipeline of your own, or where to find
    one, as "FILE.py:NAME" or "MODULE:NAME". Our passes do whatever yours leave undone. `device` is
    "cuda", "emulator", or "auto" for the GPU if there is one. `target` defaults to the GPU
    present, else an H100. `out_of_range` is `get_pipeline`'s, for the kernels that we generate.
    """
    entry_of(mod)
    if pipeline == "stock" and collectives_of(mod):
        raise UsageError("the stock pipeline cannot run collectives: TVM's wheel has no NCCL")
    resolved = resolve_target(target)
    lowering = resolve_pipeline(
        pipeline, resolved, out_of_range, must_apply=not traps(out_of_range)
    )
    return Program(mod, lowering, resolve_device(device), resolved)


def join_world(device: str) -> World:
    """The ranks among which a module with collectives runs, met now if they were not before."""
    world = distributed.current() or distributed.init(device=device)
    if world.device != device:
        raise UsageError(f"the ranks were initialised for the device {world.device}, not {device}")
    return world


@contextmanager
def _reporting_stops() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not re.search("device-side assert|CUDA_ERROR_ASSERT|cudaErrorAssert", str(error)):
            raise
        # Its frames hold the call's tensors, and TVM aborts if it frees one in a dead context.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(error))
        raise emulator.KernelFault(
            "a kernel stopped at an index out of range, and has said which on stderr; "
            "this process cannot use the GPU again"
        ) from error


def _may_write_inputs(mod: tvm.IRModule) -> bool:
    """Whether the module itself asks for it, by an in-place call or by being impure."""
    return any(
        not function.is_pure or any(hasattr(c.attrs, "inplace_indices") for c in calls_in(function))
        for function in relax_functions(mod)
    )


def _cuda_sources(module: tvm.runtime.Module) -> Iterator[str]:
    if module.kind == "cuda":
        yield module.inspect_source("cuda")
    for imported in module.imports:
        yield from _cuda_sources(imported)
