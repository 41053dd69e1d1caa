"""Has NVRTC compile our kernels for the architecture that they need, through the disk cache."""

from __future__ import annotations

import os
from contextlib import nullcontext
from pathlib import Path

import tvm
import tvm_ffi
from tvm.support import nvcc
from tvm.target import Target

from relax_fuse.disk import KernelCache, digest

from .options import machine_code_for

_CALLBACK = "tvm_callback_cuda_compile"
_OUR_CODE = "namespace rf"


def cache_machine_code() -> None:
    """TVM compiles after a pipeline has returned, so the cache must stand behind its callback.

    A callback of the user's is left in place, and CUDA with no kernel of ours passes through.
    """
    if tvm_ffi.get_global_func(_CALLBACK).same_as(nvcc.tvm_callback_cuda_compile):
        tvm_ffi.register_global_func(_CALLBACK, _CACHING, override=True)


def cached_compiler() -> list[str] | None:
    """What machine code depends on beside its CUDA, unless that is nvcc or the user's callback."""
    is_ours = tvm_ffi.get_global_func(_CALLBACK).same_as(_CACHING)
    return _compiler() if is_ours and _uses_nvrtc() else None


def _uses_nvrtc() -> bool:
    return os.environ.get("TVM_CUDA_COMPILE_MODE", "nvrtc").lower() == "nvrtc"


def _compile(source: str) -> bytes:
    if _OUR_CODE not in source:
        return bytes(nvcc.tvm_callback_cuda_compile(source))
    scope = Target.current(allow_none=True)
    with machine_code_for(scope) if scope and "arch" in scope.attrs else nullcontext():
        return _compile_ours(source)


def _compile_ours(source: str) -> bytes:
    cache = KernelCache.current() if _uses_nvrtc() else None
    if cache is None:
        return bytes(nvcc.tvm_callback_cuda_compile(source))
    key = digest("machine code", source, *_compiler())
    if (binary := cache.get(key)) is None:
        cache.put(key, binary := bytes(nvcc.tvm_callback_cuda_compile(source)))
    return binary


_CACHING = tvm_ffi.convert(_compile)


def _compiler() -> list[str]:
    from cuda.bindings import nvrtc

    toolkit = Path(nvcc.find_cuda_path()).resolve()
    headers = [*toolkit.glob("include/cuda*.h"), *toolkit.glob("targets/*/include/cuda*.h")]
    return [
        tvm.__version__,
        str(nvrtc.nvrtcVersion()[1:]),
        nvcc.get_target_compute_version(Target.current(allow_none=True)),
        *sorted(f"{header.name} {header.stat().st_size}" for header in headers),
        *sorted(f"{name}={value}" for name, value in os.environ.items() if "TVM_CUDA_" in name),
    ]
