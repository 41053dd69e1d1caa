"""Processes whose death or hang this one survives.

They talk over `multiprocessing`'s pipes, but are not its processes: those cannot be started by a
daemon, such as a `Pool`'s worker, and as fresh interpreters they run the user's script again.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import signal
import sys
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn, TypeVar

from relax_fuse.target.hardware import default_gpu
from relax_fuse.threads import fork

from . import parcels

Task = TypeVar("Task")
#: Gives the replies to one request.
Work = Callable[[Any], Iterable[Any]]

_PR_SET_PDEATHSIG = 1
#: Where a fresh interpreter finds its end of the pipe.
_DESCRIPTOR = 3
#: A process never unloads the programs that it has built, so workers are replaced now and then.
_TASKS_PER_WORKER = 250
#: In a worker, its end of the pipe.
_parent: Connection | None = None


class WorkerDied(Exception):
    """Its message says how, as in "died of SIGSEGV"."""


class Worker:
    """Does `work` on each request that it is sent.

    A fork inherits `work`, which so may hold passes, but cannot use CUDA. A `fresh` interpreter
    can, and gets `work` by pickle.
    """

    def __init__(self, work: Work, *, fresh: bool = False) -> None:
        self.connection, theirs = Pipe()
        self._exit_code: int | None = None
        with theirs:
            self._pid = self._spawn(work, theirs) if fresh else self._fork(work, theirs)

    def _fork(self, work: Work, theirs: Connection) -> int:
        default_gpu()  # The fork cannot ask, and any pass in it may want to know.
        _flush_output()
        with warnings.catch_warnings():
            # The other threads are BLAS's, which prepares itself for a fork.
            warnings.simplefilter("ignore", DeprecationWarning)
            if pid := fork():
                return pid
        try:
            self.connection.close()
            # A group of its own, so that stopping it stops the compilers and interpreters under it.
            os.setpgid(0, 0)
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
            _serve(theirs, work)
        finally:
            os._exit(1)  # Never into the parent's code.

    def _spawn(self, work: Work, theirs: Connection) -> int:
        self.connection.send(work)
        code = f"from {__name__} import _serve_in_interpreter as serve; serve()"
        return os.posix_spawn(
            sys.executable,
            [sys.executable, "-c", code],
            {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            file_actions=[(os.POSIX_SPAWN_DUP2, theirs.fileno(), _DESCRIPTOR)],
        )

    def send(self, request: Any) -> None:
        parcels.send(self.connection, request)

    def is_ready(self, timeout: float | None = 0) -> bool:
        """Whether it has replied or died. A child of its own may keep the pipe open after that."""
        if self.connection.poll(timeout):
            return True
        return os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    def receive(self, timeout: float | None = None) -> Any:
        """The next reply. Without one, stops it and raises `WorkerDied` or `TimeoutError`."""
        if not self.is_ready(timeout):
            self.stop()
            raise TimeoutError
        with contextlib.suppress(EOFError, ConnectionError):
            if self.connection.poll():
                return parcels.receive(self.connection)
        raise WorkerDied(_how_it_ended(self.stop()))

    def stop(self) -> int:
        """Gives the exit code, which is negative for a signal."""
        if self._exit_code is None:
            os.kill(self._pid, signal.SIGKILL)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._pid, signal.SIGKILL)
            self._exit_code = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
            self.connection.close()
        return self._exit_code


@dataclass(frozen=True)
class Lost:
    """Stands for the result of a task that gave none. `kind` is "error", "crash" or "hang"."""

    kind: str
    message: str
    details: str = ""


def _attempt(work: Callable[[Task], Any], task: Task) -> Iterator[Any]:
    try:
        yield work(task)
    except Exception as error:
        message = f"{type(error).__name__}: {error}".splitlines()[0]
        yield Lost("error", message, traceback.format_exc())


def run_tasks(
    work: Callable[[Task], Any],
    tasks: Iterable[Task],
    *,
    jobs: int,
    timeout: float,
    fresh: bool = False,
) -> Iterator[tuple[Task, Any]]:
    """Each task with its result or a `Lost`, as up to `jobs` `Worker`s finish them."""
    attempt = functools.partial(_attempt, work)
    waiting = iter(tasks)
    idle: list[Worker] = []
    busy: dict[Worker, tuple[Task, float]] = {}
    done = Counter[Worker]()
    try:
        while True:
            for task in islice(waiting, jobs - len(busy)):
                worker = idle.pop() if idle else Worker(attempt, fresh=fresh)
                busy[worker] = task, time.monotonic() + timeout
                worker.send(task)
            if not busy:
                return
            wait([worker.connection for worker in busy], timeout=1)
            for worker, (task, deadline) in list(busy.items()):
                if not worker.is_ready() and time.monotonic() <= deadline:
                    continue
                try:
                    result = worker.receive(0)
                except WorkerDied as how:
                    result = Lost("crash", f"the worker {how}")
                except TimeoutError:
                    result = Lost("hang", f"the worker gave no answer in {timeout:g} s")
                del busy[worker]
                done[worker] += 1
                if done[worker] < _TASKS_PER_WORKER and not isinstance(result, Lost):
                    idle.append(worker)
                else:
                    worker.stop()
                yield task, result
    finally:
        for worker in (*idle, *busy):
            worker.stop()


def reply_at_once(reply: Any) -> None:
    """For a worker's `work`, from a callback in which it cannot yield."""
    assert _parent, "only a worker can reply"
    _flush_output()
    parcels.send(_parent, reply)


def next_request() -> Any:
    """For a worker's `work`, if it needs more than it was first sent."""
    assert _parent, "only a worker is sent requests"
    return parcels.receive(_parent)


def _serve(connection: Connection, work: Work) -> NoReturn:
    global _parent
    status, _parent = 1, connection
    try:
        while True:
            for reply in work(parcels.receive(connection)):
                reply_at_once(reply)
    except (EOFError, ConnectionError):
        pass  # The parent has gone.
    except SystemExit as leaving:
        status = leaving.code if isinstance(leaving.code, int) else 1
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(status)


def _serve_in_interpreter() -> NoReturn:
    os.set_inheritable(_DESCRIPTOR, False)
    connection = Connection(_DESCRIPTOR)
    _serve(connection, connection.recv())


def _flush_output() -> None:
    """What is still buffered would be written twice after a fork, and never after a kill."""
    sys.stdout.flush()
    sys.stderr.flush()


def _how_it_ended(exit_code: int) -> str:
    if exit_code >= 0:
        return f"exited with {exit_code}"
    names = {each.value: each.name for each in signal.Signals}
    return f"died of {names.get(-exit_code, f'signal {-exit_code}')}"
