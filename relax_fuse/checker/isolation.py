"""Runs a job in a process whose death or hang the checker survives."""

import atexit
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import replace

from relax_fuse.errors import UsageError

from .execution import Event, Job, Outcome, Run, RunFailure, events, outcome_of
from .workers import Worker, WorkerDied, reply_at_once


def _answer(job: Job) -> Iterator[Event]:
    try:
        yield from events(job, lambda running: reply_at_once(("entered", str(running))))
    except UsageError as error:
        yield "refused", str(error)
    yield "done", None


def _listen(worker: Worker, timeout: float) -> Iterator[Event]:
    stage, running, deadline = "compiling", "", time.monotonic() + timeout
    try:
        while (event := worker.receive(max(deadline - time.monotonic(), 0)))[0] != "done":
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


class _GpuJobs:
    """CUDA does not survive a fork, so they go to a fresh interpreter, kept until one fails."""

    def __init__(self) -> None:
        self._worker: Worker | None = None
        self._in_use = threading.Lock()
        atexit.register(self._stop)
        # A fork must start a worker of its own, and not talk over its parent.
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        if self._worker:
            self._worker.connection.close()
        self._worker, self._in_use = None, threading.Lock()

    def _stop(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.stop()

    def execute(self, job: Job, timeout: float) -> Outcome:
        with self._in_use:
            self._worker = self._worker or Worker(_answer, fresh=True)
            try:
                self._worker.send(job)
                outcome = outcome_of(_listen(self._worker, timeout))
            except BaseException:
                self._stop()
                raise
            # A CUDA error poisons its context for good.
            if any(run.failure and run.failure.kind != "compile" for run in outcome.runs):
                self._stop()
            return outcome


in_fresh_interpreter = _GpuJobs().execute


def execute(job: Job, *, isolate: bool, timeout: float) -> Outcome:
    """Runs a job. `timeout` is for compiling and for each run, and needs `isolate`."""
    if isolate and job.device == "emulator":
        return _in_fork(job, timeout)
    if isolate and isinstance(job.pipeline, str):
        return in_fresh_interpreter(job, timeout)
    return outcome_of(events(job))
