"""The CUDA source of a launch."""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Iterable
from importlib import resources

from .launch import Launch
from .spelling import c_type

_COMMON_HEADER = "cuda/common.cuh"
_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)


def cuda_function(launch: Launch) -> tuple[str, str]:
    """The name of the device function that does the work, and source that defines it."""
    named = launch.parameters
    signature = [f"void* {name}_data" for name in launch.arguments.values()]
    signature += [f"i64 {name}" for name in named.symbols.values()]
    signature += [f"u64 {tensor_map.name}" for tensor_map in launch.tensor_maps]
    pointers = [
        f"  auto* {name} = static_cast<{'' if tensor in named.outputs else 'const '}"
        f"{c_type(tensor.dtype)}*>({name}_data);"
        for tensor, name in launch.arguments.items()
    ]
    body = [*pointers, *_dependent_launch(launch), *_work(launch)]
    definition = "\n".join([f"({', '.join(signature)}) {{", *body, "}"])
    headers = (*["cuda/ptx/dependent_launch.cuh"] * launch.starts_early, *launch.headers)
    digest = hashlib.sha256(f"{launch.schedule}{launch.headers}{definition}".encode())
    name = f"kernel_{digest.hexdigest()[:12]}"
    source = included([_COMMON_HEADER, *headers])
    source += f"\nnamespace rf {{\n// {launch.schedule}\nRF_INLINE void {name}{definition}\n}}\n"
    return name, source


def _work(launch: Launch) -> list[str]:
    lines = list(launch.lines)
    if loop := launch.main_loop:
        call = f"{loop.function}({', '.join(loop.hooks.values())});"
        lines += [f"  {statement}" for statement in (*loop.prologue, call)]
    if not (frame := launch.frame):
        return lines
    pointers = [
        f"  const auto {name} = {frame.pointers[tensor]};"
        for tensor, name in launch.parameters.tensors.items()
        if tensor in frame.pointers
    ]
    # Two emitters wrote these, so the work has a scope of its own.
    return [*frame.opening, *pointers, "  {", *lines, "  }", *frame.closing]


def _dependent_launch(launch: Launch) -> list[str]:
    """The lines by which a programmatic dependent launch waits for its inputs."""
    if not launch.starts_early:
        return ["  const auto await_previous = [] {};"] if launch.has_prologue else []
    fresh = [tensor for tensor in launch.parameters.outputs if not tensor.overwrites]
    inputs = [name for tensor, name in launch.arguments.items() if tensor not in fresh]
    wait = "ptx::await_previous_kernel();"
    return [
        *(f"  ptx::may_still_change({name});" for name in inputs),
        f"  const auto await_previous = [] {{ {wait} }};" if launch.has_prologue else f"  {wait}",
    ]


def common_headers() -> str:
    return included([_COMMON_HEADER])


def included(paths: Iterable[str]) -> str:
    """These headers of schedules/, each after those that it includes, and each once.

    TVM gives NVRTC no include path, and no order to the pieces of a module. So each kernel carries
    its headers, with guards in place of `#pragma once`.
    """
    texts: dict[str, str] = {}

    def include(path: str) -> None:
        if path not in texts:
            for needed in _INCLUDE.findall(text := _header(path)):
                include(needed)
            guard = "RF_" + re.sub(r"\W", "_", path.upper())
            body = _INCLUDE.sub("", text).replace("#pragma once\n", "")
            texts[path] = f"#ifndef {guard}\n#define {guard}\n{body}#endif  // {guard}\n"

    for path in paths:
        include(path)
    return "".join(texts.values())


@functools.cache
def _header(path: str) -> str:
    return resources.files("relax_fuse.schedules").joinpath(path).read_text()
