"""What is kept on disk between runs. Any number of processes may share it, without locks."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import hashlib
import logging
import math
import os
import tempfile
import time
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from .errors import UsageError

_SIZE_VARIABLE, _DEFAULT_MEGABYTES = "RELAX_FUSE_CACHE_MB", 1024
_IMPORTED_AT = time.time()
_is_bypassed = contextvars.ContextVar("is_bypassed", default=False)


def cache_directory(name: str) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
    return home / "relax-fuse" / name


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]


def touch(path: Path) -> bool:
    """Marks a cached file as used now. False if there is none."""
    try:
        os.utime(path)
    except FileNotFoundError:
        return False
    return True


def evict(files: Iterable[Path], *, seconds: float = math.inf, size: float = math.inf) -> None:
    """Keeps the files used in the last `seconds`, and of those the latest `size` bytes."""
    found = []
    for file in files:
        with contextlib.suppress(FileNotFoundError):  # Another process may be evicting too.
            found.append((file.stat(), file))
    oldest = time.time() - seconds
    for status, file in sorted(found, key=lambda pair: -pair[0].st_mtime):
        size -= status.st_size
        if size < 0 or status.st_mtime < oldest:
            file.unlink(missing_ok=True)


@functools.cache
def own_source() -> str | None:
    """A digest of this package, unless it was edited after it was imported."""
    tree = os.walk(Path(__file__).parent, followlinks=True)
    files = sorted(Path(folder, name) for folder, _, names in tree for name in names)
    files = [file for file in files if file.suffix in (".py", ".cuh")]
    if any(file.stat().st_mtime > _IMPORTED_AT for file in files):
        return None
    return digest(*(file.read_text(encoding="utf-8") for file in files))


@dataclass(frozen=True)
class KernelCache:
    """Bytes by key. An entry that is torn, or that another key's was copied over, is a miss."""

    directory: Path
    size: int

    @staticmethod
    def current() -> KernelCache | None:
        megabytes = os.environ.get(_SIZE_VARIABLE) or str(_DEFAULT_MEGABYTES)
        if not megabytes.isdecimal():
            raise UsageError(f"{_SIZE_VARIABLE} must be a whole number, not {megabytes!r}")
        size = int(megabytes) << 20
        return (
            KernelCache(cache_directory("kernels"), size)
            if size and not _is_bypassed.get()
            else None
        )

    def get(self, key: str) -> bytes | None:
        path = self.directory / key
        try:
            entry = path.read_bytes()
        except OSError:
            return None
        with contextlib.suppress(OSError):  # A cache that is read-only still serves.
            touch(path)
        seal, packed = entry[:32], entry[32:]
        return zlib.decompress(packed) if seal == _seal(key, packed) else None

    def put(self, key: str, value: bytes) -> None:
        packed = zlib.compress(value, 1)
        if len(packed) + 32 > self.size:
            return
        try:
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            # One that a crash leaves behind is evicted like any entry.
            handle, partial = tempfile.mkstemp(dir=self.directory)
            try:
                with open(handle, "wb") as file:
                    file.write(_seal(key, packed) + packed)
                with contextlib.suppress(FileNotFoundError):  # Another process evicted it.
                    os.replace(partial, self.directory / key)
            finally:
                Path(partial).unlink(missing_ok=True)
            evict(self.directory.iterdir(), size=self.size)
        except OSError as error:
            _warn_unwritable(self.directory, error.strerror)


@contextlib.contextmanager
def uncached() -> Iterator[None]:
    """For timing the compiler."""
    token = _is_bypassed.set(True)
    try:
        yield
    finally:
        _is_bypassed.reset(token)


def _seal(key: str, packed: bytes) -> bytes:
    return hashlib.sha256(key.encode() + packed).digest()


@functools.cache
def _warn_unwritable(directory: Path, reason: str) -> None:
    logging.getLogger("relax_fuse").warning(
        f"Kernels are not cached in {directory}: {reason}. "
        f"Set XDG_CACHE_HOME to a directory that is writable, or {_SIZE_VARIABLE} to 0."
    )
