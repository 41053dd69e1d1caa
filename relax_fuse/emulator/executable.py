"""A Relax module, compiled for a GPU, in a virtual machine whose kernels run on the CPU."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.relax import _ffi_api as relax_api
from tvm.target import Target
from tvm.tirx.build import codegen_build

from relax_fuse.bridge.walks import collect
from relax_fuse.threads import compiling, holding_off_forks

from . import host, library, toolchain
from .errors import UnsupportedInstruction

# Named as one of the VM's own, so that an instrument does not take it for a kernel.
_POISON = "vm.builtin.relax_fuse.poison"
_SOURCE_ONLY = "TVM_COMPILE_FORCE_FALLBACK"


class Executable:
    """`vm` takes and returns CPU tensors. It serves one thread at a time."""

    def __init__(self, linked: tvm.runtime.Module, cuda_source: str, runtime: ctypes.CDLL) -> None:
        self.module, self._runtime = linked, runtime
        self._of_thread = threading.local()
        self._latest_launches: list[str] = []
        self.cuda_source = cuda_source
        self.vm = relax.VirtualMachine(self.module, tvm.cpu(), memory_cfg="naive")

    @property
    def launches(self) -> list[str]:
        """The kernels of this thread's last checked call, or of anyone's if it has made none."""
        return getattr(self._of_thread, "launches", self._latest_launches)

    @contextmanager
    def checked_call(
        self, read_only: Iterable[tvm.runtime.Tensor], fresh: Iterable[tvm.runtime.Tensor] = ()
    ) -> Iterator[None]:
        """Wraps a call of a VM, and makes a kernel's write to one of `read_only` a fault.

        A kernel of the caller's is taken to be still writing the `fresh` tensors.
        """
        self._runtime.emu_begin_call()
        self._runtime.emu_synchronise()
        try:
            for tensor in fresh:
                self._runtime.emu_note_pending_write(tensor.data_ptr(), size_of(tensor))
            for tensor in read_only:
                self._runtime.emu_protect_input(tensor.data_ptr(), size_of(tensor))
            with holding_off_forks():
                yield
        finally:
            self._runtime.emu_synchronise()
            launches = self._runtime.emu_finish_call().decode().splitlines()
            self._of_thread.launches = self._latest_launches = launches


@compiling()
def build(mod: tvm.IRModule, target: Target) -> Executable:
    """Does what `tvm.compile` does to a module that has been through a Relax pipeline."""
    tools = toolchain.find()
    tools.runtime.emu_synchronise()  # What the last program used may since be anyone's.
    attrs = dict(mod.attrs or {})
    if attrs.get("external_mods"):
        raise UnsupportedInstruction("the emulator cannot run a module's external_mods")
    called = collect(relax.ExternFunc, list(mod.functions.values()))
    if any(x.global_symbol.startswith("vm.builtin.cuda_graph.") for x in called):
        raise UnsupportedInstruction("the emulator cannot replay CUDA graphs")
    builder = relax.ExecBuilder()
    rest = relax_api.VMCodeGen(builder, _poison_new_tensors(mod))
    functions = {name: f for name, f in rest.functions_items() if isinstance(f, tirx.PrimFunc)}
    cuda, host_library = "", None
    if functions:
        host_mod, kernels = host.lower(tvm.IRModule(functions, attrs=rest.attrs), target)
        if kernels.functions:
            cuda = _generate_cuda(kernels, target)
        emulated = library.build(cuda, kernels, target, tools)
        host_library = _compile_host(host_mod, target.host, tools)
        host_library.import_module(tvm_ffi.load_module(str(emulated)))
    constants = dict(attrs.get("const_name_to_constant", {}))
    linked = relax_api.VMLink(builder, target, host_library, [], constants)
    return Executable(linked, cuda, tools.runtime)


def share_memory(key: tvm.runtime.Tensor, regions: Iterable[tuple[int, int]]) -> None:
    """Lets a kernel that takes `key` use these (address, bytes), as other processes do too.

    Such a kernel runs once, since what it did to them cannot be taken back.
    """
    runtime = toolchain.find().runtime
    runtime.emu_unshare(key.data_ptr())
    for address, size in regions:
        runtime.emu_share(key.data_ptr(), address, size)


def _compile_host(mod: tvm.IRModule, host: Target, tools: toolchain.Toolchain) -> tvm_ffi.Module:
    # Host code only launches kernels, so optimising it costs far more than it saves. TVM's JIT
    # always does, whatever the target says; an object file is made as the target asks.
    unoptimised = Target({**host.export(), "opt-level": 0})
    return tools.load_object(codegen_build(mod, unoptimised).write_to_file)


def _generate_cuda(kernels: tvm.IRModule, target: Target) -> str:
    # Where there is a GPU, TVM would go on to compile the text. Only this switch stops it.
    # It is never removed, nor put in `os.environ`, since other threads may be walking either list.
    os.putenv(_SOURCE_ONLY, "1")
    try:
        return codegen_build(kernels, target).inspect_source("cuda")
    finally:
        os.putenv(_SOURCE_ONLY, os.environ.get(_SOURCE_ONLY, "0"))


def _poison_new_tensors(mod: tvm.IRModule) -> tvm.IRModule:
    """Tensors and not storage, which the memory planner hands from one tensor to the next."""

    def with_poison(binding: relax.Binding) -> list[relax.Binding]:
        op = getattr(binding.value, "op", None)
        if not isinstance(op, tvm.ir.Op) or op.name != "relax.vm.alloc_tensor":
            return [binding]
        nothing = relax.TupleType([])
        call = tvm.ir.Call(
            relax.ExternFunc(_POISON), [binding.var], ty_args=[nothing], ret_ty=nothing
        )
        return [binding, relax.VarBinding(relax.Var("_", nothing), call)]

    def rewrite(block: relax.BindingBlock) -> relax.BindingBlock:
        return type(block)([new for old in block.bindings for new in with_poison(old)])

    mod = mod.clone()
    for name, function in mod.functions_items():
        if isinstance(function, relax.Function):
            mod[name] = tvm_ffi.structural_map(function, (relax.BindingBlock, rewrite))
    return mod


@tvm_ffi.register_global_func(_POISON, override=True)
def poison(tensor: tvm.runtime.Tensor) -> None:
    ctypes.memset(tensor.data_ptr(), host.poison_byte(str(tensor.dtype)), size_of(tensor))


def size_of(tensor: tvm.runtime.Tensor) -> int:
    return host.size_in_bytes(str(tensor.dtype), tensor.numel())
