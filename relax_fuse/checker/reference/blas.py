"""Keeps NumPy's BLAS from sharing out products that are too small to gain by it."""

import ctypes
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

# As NumPy's wheels name them, since 2.0 and before, and as a system's OpenBLAS does.
_SPELLINGS = ("scipy_openblas_{}64_", "openblas_{}64_", "openblas_{}")
_VERBS = ("get", "set")


@functools.cache
def thread_controls() -> tuple[Callable[[], int], Callable[[int], None]] | None:
    """Get and set the number of threads. None if the BLAS is not OpenBLAS."""
    # A symbol is also looked for in the libraries that this one needs.
    library = ctypes.CDLL(np.linalg._umath_linalg.__file__)  # type: ignore[attr-defined]
    for spelling in _SPELLINGS:
        get, put = (getattr(library, spelling.format(f"{x}_num_threads"), None) for x in _VERBS)
        if get and put:
            return get, put
    return None


@contextmanager
def on_one_thread() -> Iterator[None]:
    """On a busy machine, each product would wait until all of BLAS's threads have had a turn."""
    controls = thread_controls()
    # Of two callers at once, one that finds 1 must not put that back.
    if controls is None or (count := controls[0]()) == 1:
        yield
        return
    controls[1](1)
    try:
        yield
    finally:
        controls[1](count)
