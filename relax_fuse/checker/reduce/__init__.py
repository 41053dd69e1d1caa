"""Shrinks a module on which a pipeline fails, and writes it as a script."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import tvm
from tvm.target import Target

from relax_fuse import runner
from relax_fuse.target.devices import resolve_device
from relax_fuse.target.options import resolve_target

from ..driver import DEFAULT_TIMEOUT
from ..trials import aimed_trials, trials_for
from .failure import Failure, Subject
from .script import destination, write_script
from .shrink import shrink

__all__ = ["Failure", "reduce"]

DEFAULT_SECONDS = 600.0


def reduce(
    mod: tvm.IRModule,
    inputs: Sequence[Any] | str | Path | None = None,
    *,
    pipeline: Any = "fused",
    device: str = "auto",
    target: Target | str | None = None,
    sizes: Mapping[str, int] | None = None,
    seed: int = 0,
    timeout: float = DEFAULT_TIMEOUT,
    seconds: float = DEFAULT_SECONDS,
    output: str | Path | None = None,
    progress: Callable[[Failure], None] = lambda _: None,
    out_of_range: str = "trap",
    aim: float = 1,
) -> Failure | None:
    """The smallest module found within `seconds` that fails as `mod` does; None if it passes.

    The script at `output` is rewritten at each step, so an interrupted run keeps what it found.
    `progress` is told of each step. The other options are those of `check`.
    """
    subject = Subject(
        pipeline, resolve_device(device), timeout, guard=True, out_of_range=out_of_range
    )
    path = None if output is None else destination(output)
    resolved = resolve_target(target)
    runner.resolve_pipeline(pipeline, resolved)

    def note(failure: Failure) -> None:
        if path is not None:
            write_script(failure, subject, path)
        progress(failure)

    trials = trials_for(mod, inputs, sizes, seed, device)
    trials += aimed_trials(mod, trials, sizes, seed, device, aim)[0]
    input_sets = [trial.inputs for trial in trials]
    _, failure = subject.test(mod, input_sets, resolved)
    if failure is None:
        return None
    note(failure)
    subject = replace(subject, guard=failure.finding.kind == "guard")
    note(smallest := subject.diagnosed(shrink(failure, subject, seconds=seconds, progress=note)))
    return smallest
