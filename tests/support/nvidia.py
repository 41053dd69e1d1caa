"""NVIDIA's compiler, with the flags that TVM gives it."""

import importlib.util
import os
import shutil
from pathlib import Path

import pytest
import tvm
from tvm.support import nvcc

from relax_fuse.pipeline import get_pipeline

# TVM asks ptxas to warn of any use of local memory: a spill, or an array left out of registers.
NO_LOCAL_MEMORY = ["--ptxas-options=--warn-on-spills", "--ptxas-options=--warning-as-error"]


def toolkit_from_wheels():
    """Return the folder that NVIDIA's wheels fill with NVRTC and the headers, if they have."""
    package = importlib.util.find_spec("nvidia")
    for location in package.submodule_search_locations if package else []:
        root = Path(location, "cu13")
        needed = ["lib/libnvrtc.so.13", "include/cuda_runtime.h", "include/cccl", "include/crt"]
        if all((root / part).exists() for part in needed):
            return root
    return None


@pytest.fixture
def compile_cuda(monkeypatch):
    # Stop `tvm.compile` at the source text even where there is a GPU.
    monkeypatch.setenv("TVM_COMPILE_FORCE_FALLBACK", "1")
    if root := toolkit_from_wheels():
        monkeypatch.setenv("CUDA_PATH", str(root))
        compiler, includes = "nvrtc", [f"-I{root}/include/cccl", "--ptxas-options=-v"]
        _refuse_serialised_wgmmas(monkeypatch)
    elif shutil.which("nvcc"):
        compiler, includes = "nvcc", []
    else:
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up('neither NVRTC nor nvcc is installed: pip install -e ".[dev]"')

    def to_binary(source, arch, options=(), form="cubin"):
        with target_for(arch):
            return nvcc.compile_cuda(source, form, arch, [*includes, *options], None, compiler)

    return to_binary


def _refuse_serialised_wgmmas(monkeypatch):
    """ptxas only remarks on them, in a log that TVM drops with the program."""
    from cuda.bindings import nvrtc

    destroy = nvrtc.nvrtcDestroyProgram

    def read_and_destroy(program):
        log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
        nvrtc.nvrtcGetProgramLog(program, log)
        destroy(program)
        assert not [line for line in log.splitlines() if b"instructions are serialized" in line]

    monkeypatch.setattr(nvrtc, "nvrtcDestroyProgram", read_and_destroy)


def target_for(arch):
    return tvm.target.Target({"kind": "cuda", "arch": arch}, host="llvm")


def cuda_source(mods, arch, **options):
    """Return the CUDA of all `mods` as one file, since the headers are most of a compilation."""
    functions = {
        f"graph{number}": mod["main"].with_attr("global_symbol", f"graph{number}")
        for number, mod in enumerate(mods)
    }
    with target_for(arch) as target:
        executable = tvm.compile(
            tvm.IRModule(functions), target, relax_pipeline=get_pipeline(target, **options)
        )
    (device_code,) = executable.mod._collect_from_import_tree(lambda part: part.kind == "cuda")
    return device_code.inspect_source()


def assert_holds_kernels(cubin, at_least):
    assert cubin.startswith(b"\x7fELF")
    assert (
        len({name for name in bytes(cubin).split(b"\0") if name.startswith(b".text.")}) >= at_least
    )
