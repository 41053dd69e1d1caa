"""Compiles a check's programs for a GPU side by side, while their inputs are still being made."""

import re
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace

from .execution import Job, Outcome
from .isolation import Interpreter, Order, first_interpreter

_second_interpreter = Interpreter()
# What CUDA says if another process has the GPU's memory, or the sole right to it.
_CROWDED = re.compile("out.of.memory|(busy.or|device).unavailable", re.IGNORECASE)


class HeadStart:
    """Each of one or two `jobs` has an interpreter, and a thread here that listens to it."""

    def __init__(self, jobs: Mapping[str, Job], timeout: float) -> None:
        self._jobs, self._timeout = dict(jobs), timeout
        self._orders = {name: Order() for name in jobs}
        self._threads = ThreadPoolExecutor()
        self._outcomes: dict[str, Future[Outcome]] = {
            name: self._threads.submit(interpreter.execute, jobs[name], timeout, self._orders[name])
            for name, interpreter in zip(
                reversed(self._jobs), (first_interpreter, _second_interpreter), strict=False
            )
        }

    def run(self, jobs: Mapping[str, Job]) -> None:
        """`jobs` are the same with their inputs, which may have called for another program."""
        for name, job in jobs.items():
            if replace(self._jobs[name], input_sets=job.input_sets) == job:
                self._orders[name].input_sets.set_result(job.input_sets)
            else:
                self._orders[name].withdraw()
        self._jobs = dict(jobs)

    def outcome(self, name: str) -> Outcome:
        if not self._orders[name].is_withdrawn:
            outcome = self._outcomes[name].result()
            if not any(
                run.failure and _CROWDED.search(run.failure.details) for run in outcome.runs
            ):
                return outcome
        wait(self._outcomes.values())
        _second_interpreter.close()
        return first_interpreter.execute(self._jobs[name], self._timeout)

    def close(self) -> None:
        """Stops what is still going on."""
        for order in self._orders.values():
            order.withdraw()
        self._threads.shutdown()
