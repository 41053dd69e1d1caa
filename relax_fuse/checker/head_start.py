"""Compiles a check's programs for a GPU side by side, while their inputs are still being made."""

import re
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import replace
from threading import Thread

from .execution import Job, Outcome
from .isolation import Interpreter, Order, first_interpreter

_second_interpreter = Interpreter()
# What CUDA says if another process has the GPU's memory, or the sole right to it.
_CROWDED = re.compile("out.of.memory|(busy.or|device).unavailable", re.IGNORECASE)


class _Listener(Thread):
    """Not a pool's, as those take no work once the main thread has ended."""

    def __init__(self, interpreter: Interpreter, job: Job, timeout: float) -> None:
        super().__init__()
        self._interpreter, self._job, self._timeout = interpreter, job, timeout
        self.order, self.outcome = Order(), Future[Outcome]()
        self.start()

    def run(self) -> None:
        try:
            self.outcome.set_result(self._interpreter.execute(self._job, self._timeout, self.order))
        except BaseException as error:
            self.outcome.set_exception(error)


class HeadStart:
    """Each of one or two `jobs` has an interpreter, and a thread here that listens to it."""

    def __init__(self, jobs: Mapping[str, Job], timeout: float) -> None:
        self._jobs, self._timeout = dict(jobs), timeout
        interpreters = zip(
            reversed(self._jobs), (first_interpreter, _second_interpreter), strict=False
        )
        self._listeners = {name: _Listener(x, jobs[name], timeout) for name, x in interpreters}

    def run(self, jobs: Mapping[str, Job]) -> None:
        """`jobs` are the same with their inputs, which may have called for another program."""
        for name, job in jobs.items():
            if replace(self._jobs[name], input_sets=job.input_sets) == job:
                self._listeners[name].order.input_sets.set_result(job.input_sets)
            else:
                self._listeners[name].order.withdraw()
        self._jobs = dict(jobs)

    def outcome(self, name: str) -> Outcome:
        if not self._listeners[name].order.is_withdrawn:
            outcome = self._listeners[name].outcome.result()
            if not any(
                run.failure and _CROWDED.search(run.failure.details) for run in outcome.runs
            ):
                return outcome
        self._join()
        _second_interpreter.close()
        return first_interpreter.execute(self._jobs[name], self._timeout)

    def close(self) -> None:
        """Stops what is still going on."""
        for listener in self._listeners.values():
            listener.order.withdraw()
        self._join()

    def _join(self) -> None:
        for listener in self._listeners.values():
            listener.join()
