"""Drives the host's C++ compiler, and caches what it builds."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import functools
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import tvm_ffi.libinfo

from relax_fuse.disk import cache_directory, digest, evict, touch
from relax_fuse.errors import UsageError

from .errors import CompileError, UnsupportedInstruction, refusal_in

_HERE = Path(__file__).parent
_UNUSED_SECONDS = 7 * 24 * 3600
_COMMON_FLAGS = (
    *("-std=c++17", "-fPIC", "-pipe", "-w", "-fvisibility=hidden", "-fno-exceptions"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-fsigned-char"),
    # Hardened builds object to the way that fibers change stacks.
    *("-U_FORTIFY_SOURCE", "-fno-stack-protector", "-fcf-protection=none"),
)
# The sanitizers only instrument: runtime/memory.cc takes the calls, and their libraries stay out.
_MODULE_FLAGS = (
    *("-O1", "-fwrapv", "-fno-plt", "-fno-rtti", "-fno-threadsafe-statics", "-Wno-narrowing"),
    "-fsanitize=thread,alignment,bounds,integer-divide-by-zero",
)
# Linking the C++ library and the start-up files would take longer than compiling.
_LINK_FLAGS = (
    *("-shared", "-nostdlib", "-Wl,-z,defs,--gc-sections"),
    "-Wl,--wrap=memcpy,--wrap=memmove,--wrap=memset",
)
_GCC_FLAGS = (
    *("-fwhole-program", "--param=tsan-instrument-func-entry-exit=0"),
    *("-fira-region=one", "-fno-asynchronous-unwind-tables"),
)
# Inlined whole, a kernel such as attention is one huge function, which takes twice as long.
_GCC_12_FLAGS = ("--param=max-inline-functions-called-once-insns=400",)
_CLANG_FLAGS = (
    *("-mllvm", "-tsan-instrument-func-entry-exit=0", "-fno-sanitize=local-bounds"),
    *("-mllvm", "-tsan-instrument-read-before-write"),
    "-ffunction-sections",  # An unused function may hold instructions that the target lacks.
)


class Toolchain:
    """One compiler, with the runtime library that it built loaded into the process."""

    def __init__(self, command: Sequence[str], cache: Path) -> None:
        self._command = list(command)
        macros = self._run(["-dM", "-E"], "")
        self.is_clang = "__clang__" in macros
        self._module_flags = [*_COMMON_FLAGS, *_MODULE_FLAGS, f"-I{_HERE / 'include'}"]
        self._module_flags += _CLANG_FLAGS if self.is_clang else _GCC_FLAGS
        if not self.is_clang and _gcc_version(macros) >= 12:
            self._module_flags += _GCC_12_FLAGS
        own_files = [f for f in sorted(_HERE.rglob("*")) if f.suffix in (".py", ".h", ".cc")]
        self._emulator = digest(*(file.read_text() for file in own_files))
        native = [f.read_text() for f in own_files if f.parent.name == "runtime" or f.stem == "abi"]
        self._directory = cache / digest(*command, *_COMMON_FLAGS, macros, *native)
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            self._runtime_path = self._build_runtime()
        except OSError as error:
            raise UsageError(
                f"the emulator cannot write to its cache, {cache}: {error.strerror}; "
                "set XDG_CACHE_HOME to a directory that is writable"
            ) from error
        # Fuzzing leaves a library for each graph.
        evict(cache.glob("*/*.*"), seconds=_UNUSED_SECONDS)
        self.runtime = _load_runtime(self._runtime_path)

    def preprocess(self, source: str, macros: dict[str, int]) -> str:
        return self._run(["-std=c++17", "-E", *(f"-D{k}={v}" for k, v in macros.items())], source)

    def build_module(self, key: str, make_source: Callable[[], tuple[str, str]]) -> Path:
        """A shared library. Unless `key` is in the cache, `make_source` is asked for its prelude,
        which many modules share, and the rest of its text."""
        library = self._directory / f"{digest(self._emulator, key)}.so"
        if not touch(library):
            with tempfile.TemporaryDirectory(dir=self._directory) as scratch:
                code, linked = Path(scratch, "module.o"), Path(scratch, "module.so")
                prelude, body = make_source()
                flags = [*self._module_flags, "-include", str(self._header_of(prelude))]
                self._run([*flags, "-c", "-o", str(code)], body)
                inputs = [str(code), str(self._runtime_path), "-lm", "-lc", "-lgcc"]
                self._run([*_LINK_FLAGS, "-o", str(linked), *inputs])
                linked.replace(library)
        return library

    def load_object(self, write_object: Callable[[str], None]) -> tvm_ffi.Module:
        """Links and loads the object file that `write_object` puts at the path that it is given.

        It is never cached, since a library remembers where it found the functions that it calls.
        """
        with tempfile.TemporaryDirectory(dir=self._directory) as scratch:
            code, linked = f"{scratch}/host.o", f"{scratch}/host.so"
            write_object(code)
            self._run(["-shared", "-nostdlib", "-o", linked, code, "-lgcc"])
            return tvm_ffi.load_module(linked, keep_module_alive=False)

    def _header_of(self, prelude: str) -> Path:
        """A header of this text, which g++ finds precompiled. clang++ would refuse such a file
        once the time stamp of any header in it has changed."""
        header = self._directory / f"{digest(self._emulator, prelude)}.h"
        precompiled = header.with_suffix(".h.gch")
        with self._locked():
            if not touch(header):
                header.write_text(prelude)
            if not self.is_clang and not touch(precompiled):
                partial = precompiled.with_suffix(".partial")
                self._run([*self._module_flags, "-x", "c++-header", str(header), f"-o{partial}"])
                partial.replace(precompiled)
        return header

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with open(self._directory / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _build_runtime(self) -> Path:
        library = self._directory / "runtime.so"
        with self._locked():
            if not touch(library):
                parts = sorted((_HERE / "runtime").glob("*.cc"))
                unit = "".join(f'#include "{part}"\n' for part in parts)
                partial = library.with_suffix(".partial")
                flags = [*_COMMON_FLAGS, "-O2", "-fno-semantic-interposition", "-shared"]
                self._run([*flags, "-pthread", "-o", str(partial), "-ldl"], unit)
                partial.replace(library)
        return library

    def _run(self, arguments: list[str], source: str | None = None) -> str:
        from_stdin = [] if source is None else ["-x", "c++", "-"]
        done = subprocess.run(
            [*self._command, *from_stdin, *arguments],
            input=source,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            env={**os.environ, "LC_ALL": "C"},
        )
        if done.returncode:
            raise _explain_failure(self._command[0], done.stderr)
        return done.stdout


def find() -> Toolchain:
    """The toolchain of $CXX, or else of the first C++ compiler on the PATH."""
    try:
        chosen = shlex.split(os.environ.get("CXX", ""))
    except ValueError as error:
        raise UsageError(f"CXX is not a command line: {error}") from None
    if chosen and not shutil.which(chosen[0]):
        raise UsageError(f"the emulator needs a C++ compiler, and CXX={chosen[0]} was not found")
    command = chosen or [name for name in ("g++", "clang++", "c++") if shutil.which(name)][:1]
    if not command:
        raise UsageError(
            "the emulator needs a C++ compiler: install g++ or clang++, or name one in CXX"
        )
    return _toolchain(tuple(command), cache_directory("emulator"))


@functools.cache
def _toolchain(command: tuple[str, ...], cache: Path) -> Toolchain:
    # No kernel is involved yet, so the fault is the compiler's and not a program's.
    try:
        return Toolchain(command, cache)
    except (CompileError, UnsupportedInstruction, OSError) as error:
        lines = [line for line in str(error).splitlines() if not line.endswith("source:")]
        cause = next(
            (line for line in lines if "error" in line), lines[0] if lines else "it failed"
        )
        raise UsageError(
            f"the emulator needs a C++17 compiler, and {shlex.join(command)} cannot build its "
            f"runtime: {cause}"
        ) from error


def _gcc_version(macros: str) -> int:
    defined = re.search(r"#define __GNUC__ (\d+)", macros)
    return int(defined[1]) if defined else 0


def _load_runtime(path: Path) -> ctypes.CDLL:
    runtime = ctypes.CDLL(str(path))
    runtime.emu_connect(ctypes.CDLL(tvm_ffi.libinfo.find_libtvm_ffi()).TVMFFIErrorSetRaisedFromCStr)
    runtime.emu_protect_input.argtypes = [ctypes.c_uint64, ctypes.c_uint64]
    runtime.emu_note_pending_write.argtypes = [ctypes.c_uint64, ctypes.c_uint64]
    runtime.emu_share.argtypes = [ctypes.c_uint64] * 3
    runtime.emu_unshare.argtypes = [ctypes.c_uint64]
    runtime.emu_finish_call.restype = ctypes.c_char_p
    return runtime


def _explain_failure(compiler: str, diagnostics: str) -> Exception:
    if reason := refusal_in(diagnostics):
        return CompileError(reason)
    missing = re.search(
        r"error: '(__\w+)' was not declared|undeclared identifier '(__\w+)'"
        r"|undefined reference to `(__nv_\w+)'",
        diagnostics,
    )
    if missing:
        name = next(filter(None, missing.groups()))
        return UnsupportedInstruction(f"the emulator has no model of {name}")
    lines = [line[:300] for line in diagnostics.splitlines()[:30]]
    return CompileError("\n".join([f"{compiler} failed on the emulator's source:", *lines]))
