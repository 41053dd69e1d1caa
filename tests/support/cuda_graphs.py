"""Builds modules with CUDA graphs, which the emulator does not have."""

import tvm
import tvm_ffi
from tvm import relax

from relax_fuse import emulator, get_pipeline

RUNTIME = "vm.builtin.cuda_graph."


class Graphs:
    """Stands in for TVM's CUDA graph builtins. As they do, a replay keeps the first tensors."""

    def __init__(self):
        self.captured, self.storage, self.runs = {}, {}, 0
        self._invoke = tvm.get_global_func("vm.builtin.invoke_closure")

    def run_or_capture(self, vm, function, arguments, index, key=()):
        self.runs += 1
        return self._invoke(vm, function, *self.captured.setdefault((index, *key), arguments))

    def get_cached_alloc(self, vm, function, index):
        if index not in self.storage:
            self.storage[index] = self._invoke(vm, function)
        return self.storage[index]

    def install(self, mod):
        def renamed(function):
            if not (name := str(function.global_symbol)).startswith(RUNTIME):
                return function
            method = getattr(self, name.removeprefix(RUNTIME))
            tvm_ffi.register_global_func(name := f"tests.{id(self)}.{name}", method, override=True)
            return relax.ExternFunc(name)

        for var, func in mod.functions_items():
            if isinstance(func, relax.Function):
                mod[var] = tvm_ffi.structural_map(func, (relax.ExternFunc, renamed))
        return mod


def with_graphs(mod, target, device, **options):
    """A VM, where its tensors live, and on the emulator what it captures."""
    lowered = get_pipeline(target, cuda_graph=True, **options)(mod.clone())
    if device == "emulator":
        graphs = Graphs()
        return emulator.build(graphs.install(lowered), target).vm, tvm.cpu(), graphs
    executable = relax.build(lowered, target, relax_pipeline=None)
    return relax.VirtualMachine(executable, tvm.cuda(0)), tvm.cuda(0), None
