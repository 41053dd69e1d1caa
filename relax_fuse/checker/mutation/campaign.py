"""Scores one program after another, until enough mutants have been counted."""

import itertools
import time
from collections.abc import Callable, Iterator

from relax_fuse import runner
from relax_fuse.errors import UsageError

from ..driver import DEFAULT_TIMEOUT
from ..fuzz.generate import generate
from ..workers import Lost, run_tasks
from .score import Score
from .subject import TARGET, Subject


def _in_order(first: int, jobs: int, timeout: float) -> Iterator[Score]:
    """Each seed's score, so that the total does not depend on `jobs`."""
    seeds, finished = itertools.count(first), dict[int, Score]()
    for seed, score in run_tasks(lambda s: Subject(s).score(), seeds, jobs=jobs, timeout=timeout):
        is_lost = isinstance(score, Lost)
        finished[seed] = Score(seed, lost=[f"seed {seed}: {score.message}"]) if is_lost else score
        while first in finished:
            yield finished.pop(first)
            first += 1


def mutate(
    count: int = 100,
    *,
    seed: int = 0,
    jobs: int = 1,
    timeout: float = DEFAULT_TIMEOUT,
    progress: Callable[[str], None] = lambda _: None,
) -> Score:
    """Checks `count` mutants that change a result, of the programs from `seed` up.

    They run on the emulator, since a wrong kernel may spoil a GPU's context. `timeout` is for one
    program with all its mutants.
    """
    if count < 1 or jobs < 1 or seed < 0:
        raise UsageError("count and jobs must be 1 or more, and seed 0 or more")
    started, total = time.monotonic(), Score(seed)
    # Forks would otherwise each set TVM and the emulator up anew.
    runner.build(generate(0, 1)[0].module(), device="emulator", target=TARGET)
    for part in _in_order(seed, jobs, timeout):
        del part.mutants[count - len(total.mutants) :]
        total.add(part)
        news = "".join(f"\n{item}" for item in (*part.survivors, *part.false_alarms, *part.lost))
        progress(f"{len(total.mutants)} of {count} mutants, {len(total.survivors)} survived{news}")
        is_broken = len(total.lost) > 2 + len(total.right_distances) // 4
        if len(total.mutants) == count or is_broken:
            break
    total.seconds = round(time.monotonic() - started, 1)
    return total
