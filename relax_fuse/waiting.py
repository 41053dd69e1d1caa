"""Shows on a terminal that a long step is still running."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator

_QUIET_SECONDS, _TICK_SECONDS = 2.0, 1.0
_STDERR, _ERASE = 2, "\r\x1b[K"


@contextlib.contextmanager
def showing(status: str) -> Iterator[None]:
    """One line, with the time so far. It appears only after a while, and is erased at the end."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield
        return
    start, ended = time.monotonic(), threading.Event()

    def tick() -> None:
        if ended.wait(_QUIET_SECONDS):
            return
        # `sys.stderr` has a lock, which a child that is forked meanwhile would inherit.
        with contextlib.suppress(OSError):
            while not ended.is_set():
                os.write(_STDERR, f"{_ERASE}{status} ({time.monotonic() - start:.0f} s)".encode())
                ended.wait(_TICK_SECONDS)
            os.write(_STDERR, _ERASE.encode())

    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    try:
        yield
    finally:
        ended.set()
        ticker.join()
