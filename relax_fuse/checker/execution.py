"""Builds and runs the program under test, and turns what goes wrong into data."""

import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import tvm

from relax_fuse import runner
from relax_fuse.bridge.entry import as_main
from relax_fuse.emulator import KernelFault, UnsupportedInstruction
from relax_fuse.errors import UsageError
from relax_fuse.guard.findings import GuardFinding
from relax_fuse.report import read_report
from relax_fuse.runner.pass_trace import PassPath, PassTrace
from relax_fuse.runner.pipelines import Finish
from relax_fuse.transform import GuardInstrument

from .calls import Named
from .dump import keep, keep_step
from .observation import Observation, Observer

Event = tuple[str, Any]


def program_name(pipeline: Any) -> str:
    return pipeline if pipeline in runner.PIPELINES else "custom"


@dataclass(frozen=True)
class Job:
    mod: tvm.IRModule
    pipeline: Any
    device: str
    target: tvm.target.Target
    input_sets: Iterable[Sequence[Any]]
    # Keep what each kernel wrote.
    observe: bool = False
    dump: Path | None = None
    # Watch the pipeline with the static guard. Ours guard themselves.
    guard: bool = False
    out_of_range: str = "trap"
    # Take the module from this step of the pipeline, and let our unfused one do the rest.
    step: int | None = None
    # What the pipeline is given in place of `mod`.
    named: Named | None = None


@dataclass(frozen=True)
class RunFailure:
    """Why a program gave no outputs."""

    kind: str  # "compile", "fault", "error", "crash" or "hang"
    message: str
    details: str = ""
    in_pass: str = ""


@dataclass(frozen=True)
class Run:
    outputs: Any = None
    kernels: tuple[str, ...] = ()
    failure: RunFailure | None = None
    observation: Observation | None = None
    # On a GPU, those of a second run.
    observed_outputs: Any = None


@dataclass
class Outcome:
    """The runs of a job, one for each set of inputs up to the first crash."""

    runs: list[Run] = field(default_factory=list)
    # Of our own pipelines only.
    report: Any = None
    guarded: tuple[GuardFinding, ...] = ()
    # Those that changed the module.
    passes: tuple[PassPath, ...] = ()


def _failure(kind: str, error: Exception) -> RunFailure:
    """Raises what is no fault of the program's."""
    if isinstance(error, UsageError):
        raise error
    if isinstance(error, UnsupportedInstruction):
        raise UsageError(f"the emulator cannot run this program; use a GPU: {error}") from error
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    diagnosis = next((line for line in lines if "error" in line.lower()), lines[0])
    message = lines[0] if kind == "fault" else f"{type(error).__name__}: {diagnosis}"
    return RunFailure(kind, message[:400], "".join(traceback.format_exception(error)))


def _call(program: Any, inputs: Sequence[Any], observer: Observer) -> Run:
    try:
        return Run(program(*inputs, observer=observer), tuple(observer.kernels))
    except Exception as error:
        kind = "fault" if isinstance(error, KernelFault) else "error"
        return Run(None, tuple(observer.kernels), _failure(kind, error))


def _run(program: Any, inputs: Sequence[Any], job: Job, lowered: tvm.IRModule) -> Run:
    """Copying makes a GPU finish each kernel before the next, which would hide races among them."""
    is_watched = job.observe and job.device != "cuda"
    run = watched = _call(program, inputs, observer := Observer(lowered, is_watched))
    if job.observe and not is_watched and not run.failure:
        watched = _call(program, inputs, observer := Observer(lowered, True))
    if watched.failure or not job.observe:
        return watched
    return replace(run, observation=observer.observation, observed_outputs=watched.outputs)


def events(job: Job, entered: Callable[[PassPath], None] = lambda _: None) -> Iterator[Event]:
    """Progress is reported as it is made, so that a crash loses nothing that came before it."""
    trace = PassTrace()
    trace.entered = entered
    if job.dump:
        trace.changed = partial(keep_step, job.dump)
    try:
        pipeline = runner.resolve_pipeline(job.pipeline, job.target, job.out_of_range)
        guard = GuardInstrument(strict=False)
        with job.target:
            lowered = trace.run(
                pipeline, job.named.mod if job.named else job.mod, *[guard] * job.guard
            )
        yield "passes", tuple(change.by for change in trace.changes[1:])
        yield "guarded", tuple(guard.findings)
        if job.step is not None:
            finish = Finish(job.target, fuse=False, out_of_range=job.out_of_range)
            lowered = finish(trace.changes[job.step].result)
        elif job.pipeline in runner.OUR_PIPELINES:
            yield "report", read_report(lowered)
        lowered = as_main(lowered, job.named.entry) if job.named else lowered
        done = tvm.transform.module_pass(lambda *_: lowered, opt_level=0, name="Lowered")
        program = runner.build(job.mod, pipeline=done, device=job.device, target=job.target)
        if job.dump:
            keep(job.dump / "kernels.cu", program.cuda_source)
    except Exception as error:
        yield "run", Run(failure=replace(_failure("compile", error), in_pass=trace.culprit()))
        return
    yield "built", None
    for inputs in job.input_sets:
        run = _run(program, inputs, job, lowered)
        yield "run", run
        if run.failure:
            return


def outcome_of(progress: Iterator[Event]) -> Outcome:
    outcome = Outcome()
    for kind, payload in progress:
        if kind == "report":
            outcome.report = payload
        elif kind == "passes":
            outcome.passes = payload
        elif kind == "guarded":
            outcome.guarded = payload
        elif kind == "run":
            outcome.runs.append(payload)
    return outcome
