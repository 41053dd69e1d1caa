"""Finding the compiler, caching what it builds, and the fibers of other architectures."""

import os
import shutil
import subprocess

import numpy as np
import pytest
from support import handwritten

from relax_fuse.emulator import KernelFault
from relax_fuse.errors import UsageError

REVERSE = """
__shared__ float4 s[64];
s[t] = make_float4(0, __shfl_xor_sync(~0u, in0[t], 1), 0, 0);
__syncthreads();
out[t + (in0[0] < 0)] = s[63 - t].y;
"""
X = np.arange(64, dtype="float32")


def build():
    return handwritten.build(REVERSE, [X], ((64,), "float32"), block=64)


def test_a_missing_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "no-such-compiler -O2")
    with pytest.raises(UsageError, match="CXX=no-such-compiler was not found"):
        build()
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UsageError, match=r"install g\+\+ or clang\+\+"):
        build()


@pytest.mark.parametrize(
    ("compiler", "message"), [("false", "false cannot build its runtime"), ("'g++", "CXX is not")]
)
def test_a_broken_compiler_is_no_fault_of_the_program(compiler, message, monkeypatch):
    monkeypatch.setenv("CXX", compiler)
    with pytest.raises(UsageError, match=message):
        build()


def test_a_cache_that_cannot_be_written(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    with pytest.raises(UsageError, match="cannot write to its cache"):
        build()


def test_a_module_is_compiled_once(monkeypatch):
    build()
    run = subprocess.run

    def only_link(command, **options):
        assert options["input"] is None, "the compiler ran again"
        return run(command, **options)

    monkeypatch.setattr(subprocess, "run", only_link)
    np.testing.assert_array_equal(build()(X), X[np.arange(64) ^ 62])


@pytest.mark.slow
def test_portable_fibers_with_the_other_compiler(monkeypatch):
    compiler = shutil.which("clang++") or os.environ.get("CXX") or "g++"
    monkeypatch.setenv("CXX", f"{compiler} -DEMU_PORTABLE_FIBERS")
    program = build()
    with pytest.raises(KernelFault, match="out-of-bounds write"):
        program(X - 1)
    np.testing.assert_array_equal(program(X), X[np.arange(64) ^ 62])
