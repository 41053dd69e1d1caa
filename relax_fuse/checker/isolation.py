"""Runs a job in a process whose death or hang the checker survives."""

import atexit
import os
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from relax_fuse.errors import UsageError

from .execution import Event, Job, Outcome, Run, RunFailure, events, outcome_of
from .workers import Worker, WorkerDied, next_request, reply_at_once

# In seconds, how long it may take to notice that an order has been withdrawn.
_PATIENCE = 0.1


class Order:
    """What another thread has yet to say of a job that is being compiled."""

    def __init__(self) -> None:
        self.input_sets: Future[Iterable[Sequence[Any]]] = Future()
        self.is_withdrawn = False

    def withdraw(self) -> None:
        self.is_withdrawn = True
        self.input_sets.cancel()


def _answer(job: Job) -> Iterator[Event]:
    try:
        yield from events(job, lambda running: reply_at_once(("entered", str(running))))
    except UsageError as error:
        yield "refused", str(error)
    yield "done", None


def _answer_then_ask(job: Job) -> Iterator[Event]:
    """The inputs are not sent until the program is built."""

    def input_sets() -> Iterator[Sequence[Any]]:
        yield from next_request()

    return _answer(replace(job, input_sets=input_sets()))


def _receive(worker: Worker, deadline: float, order: Order | None) -> Event:
    while order and time.monotonic() < deadline:
        if order.is_withdrawn:
            raise CancelledError
        if worker.is_ready(_PATIENCE):
            break
    event: Event = worker.receive(max(deadline - time.monotonic(), 0))
    return event


def _listen(worker: Worker, timeout: float, order: Order | None = None) -> Iterator[Event]:
    stage, running, deadline = "compiling", "", time.monotonic() + timeout
    try:
        while (event := _receive(worker, deadline, order))[0] != "done":
            if event[0] == "refused":
                raise UsageError(event[1])
            if event[0] == "entered":
                running = event[1]
                if time.monotonic() > deadline:  # A pipeline may run passes without end.
                    worker.stop()
                    raise TimeoutError
                continue
            stage, running = "running" if event[0] == "built" else stage, ""
            yield event
            deadline = time.monotonic() + timeout
        return
    except WorkerDied as how:
        failure = RunFailure("crash", f"the process {how} while {stage}")
    except TimeoutError:
        failure = RunFailure("hang", f"still {stage} after {timeout:g} s")
    yield "run", Run(failure=replace(failure, in_pass=running))


def _in_fork(job: Job, timeout: float) -> Outcome:
    worker = Worker(lambda _: _answer(job))
    try:
        worker.send(None)
        return outcome_of(_listen(worker, timeout))
    finally:
        worker.stop()


class Interpreter:
    """CUDA does not survive a fork, so GPU jobs go to a fresh interpreter, kept until one fails."""

    #: Programs compile side by side, but have the GPU to themselves as they run.
    _running = threading.Lock()

    def __init__(self) -> None:
        self._worker: Worker | None = None
        self._in_use = threading.Lock()
        atexit.register(self._stop)
        # A fork must start a worker of its own, and not talk over its parent.
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        if self._worker:
            self._worker.connection.close()
        self._worker, self._in_use, Interpreter._running = None, threading.Lock(), threading.Lock()

    def _stop(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.stop()

    def close(self) -> None:
        with self._in_use:
            self._stop()

    def execute(self, job: Job, timeout: float, order: Order | None = None) -> Outcome:
        """An `order` brings the inputs in place of `job`."""
        with self._in_use:
            self._worker = self._worker or Worker(_answer_then_ask, fresh=True)
            try:
                outcome = outcome_of(self._converse(self._worker, job, timeout, order))
            except BaseException:
                self._stop()
                raise
            # A CUDA error poisons its context for good.
            if any(run.failure and run.failure.kind != "compile" for run in outcome.runs):
                self._stop()
            return outcome

    def _converse(
        self, worker: Worker, job: Job, timeout: float, order: Order | None
    ) -> Iterator[Event]:
        worker.send(replace(job, input_sets=()))
        with ExitStack() as turn:
            for kind, payload in _listen(worker, timeout, order):
                if kind == "built":
                    input_sets = order.input_sets.result() if order else job.input_sets
                    turn.enter_context(self._running)
                    with suppress(ConnectionError):  # Listening will tell how it died.
                        worker.send(input_sets)
                yield kind, payload


first_interpreter = Interpreter()
in_fresh_interpreter = first_interpreter.execute


def needs_interpreter(job: Job) -> bool:
    """Whether that is how it is isolated. A Pass cannot be sent to one."""
    return job.device != "emulator" and isinstance(job.pipeline, str)


def execute(job: Job, *, isolate: bool, timeout: float) -> Outcome:
    """Runs a job. `timeout` is for compiling and for each run, and needs `isolate`."""
    if isolate and needs_interpreter(job):
        return in_fresh_interpreter(job, timeout)
    if isolate and job.device == "emulator":
        return _in_fork(job, timeout)
    return outcome_of(events(job))
