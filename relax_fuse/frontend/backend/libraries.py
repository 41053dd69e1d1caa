"""Keeps a graph's kernels in the disk cache as a shared library, which loads without LLVM."""

from __future__ import annotations

import functools
import logging
import platform
import tempfile
from collections.abc import Callable
from pathlib import Path

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir.transform import PassContext
from tvm.support.cc import get_cc
from tvm.target import Target

from relax_fuse.disk import KernelCache, digest
from relax_fuse.target.machine_code import cached_compiler
from relax_fuse.transform.cached import pass_settings

_log = logging.getLogger("relax_fuse")


def build_cached(mod: tvm.IRModule, target: Target) -> tvm_ffi.Module:
    """As `tirx.build`. Where a library cannot be linked or loaded, LLVM compiles in memory."""
    cache = KernelCache.current()
    if cache is None or (key := _key(mod, target)) is None:
        return tirx.build(mod, target)
    if saved := cache.get(key):
        return _loaded(functools.partial(Path.write_bytes, data=saved)) or tirx.build(mod, target)
    built = tirx.build(mod, target)

    def link(path: Path) -> None:
        # Where TVM finds no compiler, it would try to run None.
        built.export_library(str(path), cc=get_cc() or "c++")
        cache.put(key, path.read_bytes())

    return _loaded(link) or built


def _loaded(write: Callable[[Path], object]) -> tvm_ffi.Module | None:
    try:
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder, "kernels.so"))
            # Its functions hold it, so it is unloaded with the last of them.
            return tvm_ffi.load_module(path, keep_module_alive=False)
    except (OSError, RuntimeError, ValueError) as error:
        _log.info(f"The host's code is compiled anew, as no library is linked or loaded: {error}")
        return None


def _key(mod: tvm.IRModule, target: Target) -> str | None:
    edits_source = tvm_ffi.get_global_func("tvm_callback_cuda_postproc", allow_missing=True)
    if edits_source or PassContext.current().instruments or not (compiler := cached_compiler()):
        return None
    try:
        texts = [tvm.ir.save_json(mod), *pass_settings()]
    except TypeError as error:
        _log.info(f"The host's code is not cached, as TVM cannot save it or its context: {error}")
        return None
    host = platform.machine(), *platform.libc_ver(), tvm_ffi.__version__
    return digest("library", *texts, str(target), *compiler, *host)
