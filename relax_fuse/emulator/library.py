"""Builds a module's kernels into a library that TVM's host code can launch."""

from __future__ import annotations

import re
from pathlib import Path

import tvm
from tvm.target import Target

from relax_fuse.bridge.walks import collect
from relax_fuse.target.hardware import Hardware

from . import source
from .errors import UnsupportedInstruction
from .host import SERVICES
from .toolchain import Toolchain

_STARTS_EARLY = "tirx.use_programtic_dependent_launch"
# The letters of Kernel::launch_arguments in include/abi.h.
_LAUNCH_LETTERS = {
    f"{scope}.{axis}": letter
    for scope, letters in {
        "blockIdx": "xyz",
        "threadIdx": "XYZ",
        "clusterCtaIdx": "abc",
        "preferredClusterCtaIdx": "---",
    }.items()
    for axis, letter in zip("xyz", letters, strict=True)
} | {"tirx.use_dyn_shared_memory": "s", _STARTS_EARLY: ""}
_PORTABLE_CLUSTER_BLOCKS = 8
_EXPORT = (
    'extern "C" __attribute__((used, externally_visible, visibility("default"))) '
    "int __tvm_ffi_{name}(void*, const void* arguments, int count, void*) {{ {body} }}\n"
)


def build(cuda: str, kernels: tvm.IRModule, target: Target, toolchain: Toolchain) -> Path:
    hardware = Hardware.of(target)
    macros = {"__CUDACC__": 1, "__CUDACC_VER_MAJOR__": 13, "__CUDACC_VER_MINOR__": 0}
    macros["__CUDA_ARCH__"] = 10 * hardware.arch
    if hardware.arch == 90:
        macros["__CUDA_ARCH_FEAT_SM90_ALL"] = 1
    asynchronous = re.search(r"cp\.async|wgmma", cuda) is not None
    exports = sorted(_launcher(f, hardware, asynchronous) for f in kernels.functions.values())
    exports += [
        _EXPORT.format(name=name, body=f"return emu::{service}(arguments, count);")
        for service, name in SERVICES.items()
    ]
    head, tail = f"#define EMU_WARP_SIZE {hardware.warp_size}\n", "\n" + "".join(exports)

    def translated() -> tuple[str, str]:
        preprocessed = toolchain.preprocess(source.mark_includes(cuda), macros)
        header, body = source.translate(preprocessed, hardware.arch)
        return f'{head}#include "{header}"\n', body + tail

    return toolchain.build_module(f"{macros}{head}{cuda}{tail}", translated)


def _launcher(kernel: tvm.tirx.PrimFunc, hardware: Hardware, asynchronous: bool) -> str:
    name, count = str(kernel.attrs["global_symbol"]), len(kernel.params)
    tags = [str(tag) for tag in kernel.attrs.get("tirx.kernel_launch_params", [])]
    if unknown := [tag for tag in tags if tag not in _LAUNCH_LETTERS]:
        raise UnsupportedInstruction(f"kernel {name}: the emulator has no model of {unknown[0]}")
    arguments = ", ".join(f"emu::Argument{{{i}}}" for i in range(count))
    fields = [
        f'"{name}"',
        f"[] {{ ::{name}({arguments}); }}",
        count,
        '"{}"'.format("".join(_LAUNCH_LETTERS[tag] for tag in tags)),
        hardware.warp_size,
        hardware.shared_bytes,
        _PORTABLE_CLUSTER_BLOCKS if hardware.arch >= 90 else 1,
        int(asynchronous),
        int(not _calls_cuda_source(kernel)),
        int(_STARTS_EARLY in tags),
    ]
    # A constant: stores that built it would be checked, as those of another thread's launch.
    constant = f"static constexpr emu::Kernel kernel{{{', '.join(map(str, fields))}}};"
    body = f"{constant} return emu::launch(kernel, arguments, count);"
    return _EXPORT.format(name=name, body=body)


def _calls_cuda_source(kernel: tvm.tirx.PrimFunc) -> bool:
    """Such a kernel must obey CUDA's rules. One that TVM wrote may count on warps in lockstep.

    A call within an expression, as of our `max`, leaves the kernel TVM's.
    """
    statements = (x.value for x in collect(tvm.tirx.Evaluate, kernel.body))
    calls = (x for x in statements if isinstance(x, tvm.ir.Call))
    return any(getattr(call.op, "name", "") == "tirx.cuda.func_call" for call in calls)
