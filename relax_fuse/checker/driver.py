"""`check`: a pipeline and the unfused program on the same inputs, both against the reference."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from relax_fuse import runner
from relax_fuse.bridge.walks import has_user_ops
from relax_fuse.errors import UsageError
from relax_fuse.runner import OUR_PIPELINES
from relax_fuse.target.devices import resolve_device
from relax_fuse.target.options import resolve_target, traps
from relax_fuse.threads import holding_off_forks
from relax_fuse.transform.collective_limits import collectives_of

from . import dump as dumps
from .aiming import Branches
from .blame import first_wrong_pass
from .calls import with_main
from .compare import Comparison, compare_bits
from .evidence import Judgement, judge
from .execution import Job, Outcome, Run, program_name
from .head_start import HeadStart
from .isolation import execute, needs_interpreter
from .localise import Culprit, source_ops
from .ranks import pooled
from .reference import Step, Trace
from .reference.steps import Deferred
from .reference.trees import leaves
from .result import NEVER_FINITE, Finding, Result, Row
from .strays import stray_index
from .trials import Trial, aimed_trials, given, trials_for

DEFAULT_TIMEOUT, LONGEST_TIMEOUT = 300.0, 1e6
# In elements read or computed. Up to the first the reference keeps every tensor of a run, and
# up to the second it judges every element.
_HELD_WHOLE, _JUDGED_WHOLE = 2**24, 2**27


def _promises_same_bits(report: Any, steps: Sequence[Step]) -> bool:
    """Only the order of a sum may differ between fused and unfused."""
    if report is None or any(kernel.kind != "pointwise" for kernel in report.kernels):
        return False
    return not any(map(_adds_up, steps))


def _adds_up(step: Step) -> bool:
    if step.prim_func is None:
        return step.kind.sums
    axes: list[tirx.IterVar] = []
    tvm_ffi.structural_walk(step.prim_func.body, (s_tir.SBlock, lambda b: axes.extend(b.iter_vars)))
    return any(axis.iter_type == tirx.IterVar.CommReduce for axis in axes)


def _status(outputs: Sequence[Comparison]) -> str:
    if not all(output.ok for output in outputs):
        return "mismatch"
    return "undecided" if any(2 * out.undecided > out.size for out in outputs) else "ok"


def _after_a_stray(program: str) -> tuple[str, ...]:
    """What may become of a program that is given an index out of range, by no fault of its own."""
    stops = ("fault", "error", "crash")
    return stops if program in OUR_PIPELINES else (*stops, "mismatch")


def _undecided_if_blank(output: Comparison) -> Comparison:
    """Nearly any wrong program would give the same NaNs and infinities."""
    if output.finite != 0 or not output.ok or not output.size:
        return output
    return replace(output, undecided=output.size, max_error=math.nan, share_of_bound=math.nan)


def _not_run(outcomes: Sequence[Outcome]) -> tuple[str, ...]:
    """Only our own pipelines report their kernels, so for another the unfused program tells."""
    for outcome in reversed(outcomes):
        if outcome.report is not None:
            ran = {kernel for run in outcome.runs for kernel in run.kernels}
            made = (k.name for k in outcome.report.kernels if k.kind != "collective")
            return tuple(name for name in dict.fromkeys(made) if name not in ran)
    return ()


def _can_isolate(mod: tvm.IRModule, device: str) -> bool:
    """A GPU's programs run in a new interpreter, which would not know the user's ops."""
    return device != "cuda" or not has_user_ops(mod)


class _Checker:
    def __init__(
        self, jobs: dict[str, Job], trials: list[Trial], *, lean: bool = False, **execution: Any
    ) -> None:
        self._jobs, self._trials, self._lean, self._execution = jobs, trials, lean, execution
        self._rows: list[Row] = []
        self._findings: dict[str, Finding] = {}
        #: Of each trial that has an index out of range, where that is an error.
        self._strays: dict[Trial, str] = {}
        self._branches = Branches()
        self._sampled = False

    def run(self, ahead: HeadStart | None = None) -> Result:
        """`ahead` is already compiling the jobs."""
        *_, tested = self._jobs
        # Our pipelines round each op. Others are allowed the multiply-adds that nvcc makes.
        self._contraction = tested not in OUR_PIPELINES
        traces = self._trace(self._jobs[tested])
        job = self._jobs[tested]
        outcomes: dict[str, Outcome] = {}
        judgements: dict[str, Iterator[Judgement | None]] = {}
        witnesses: Sequence[Judgement | None] = [None] * len(traces)
        for name, outcome in self._outcomes(traces, ahead):
            outcomes[name], judgements[name] = outcome, self._judge(outcome, traces, witnesses)
            if name != tested:  # Now, as the other program may still be compiling.
                witnesses = list(judgements[name])
                judgements[name] = iter(witnesses)
        same: list[bool] = []
        for k, trial in enumerate(self._trials):
            runs = {name: o.runs[k] for name, o in outcomes.items() if k < len(o.runs)}
            for name, outcome in outcomes.items():
                judged = next(judgements[name])
                if name in runs:
                    self._record(name, runs[name], judged, outcome, trial)
            if len(runs) == 2 and not any(run.failure for run in runs.values()):
                same.append(self._same_bits(tested, runs, outcomes[tested].report, trial))
        # A GPU gives the right values for many a race and overrun.
        if fault := next((found for found in outcomes[tested].guarded if found.is_fault), None):
            message = "its values are right in this run, but the guard found a fault"
            self._findings.setdefault(
                tested, Finding(tested, "guard", message, {}, None, str(fault))
            )
        return Result(
            device=job.device,
            target=str(job.target.attrs.get("arch", job.target.kind.name)),
            pipeline=tested,
            rows=tuple(self._rows),
            findings=tuple(self._findings.values()),
            identical=all(same) if same else None,
            report=outcomes[tested].report,
            guarded=outcomes[tested].guarded,
            not_run=() if self._findings else _not_run(list(outcomes.values())),
            passes=tuple(each.name for each in outcomes[tested].passes if not each.is_added),
            unreached=() if self._findings else self._branches.unreached,
            sampled=self._sampled,
        )

    def _outcomes(
        self, traces: Sequence[Trace], ahead: HeadStart | None
    ) -> Iterator[tuple[str, Outcome]]:
        """The program under test comes last."""
        if ahead:
            ahead.run(self._jobs)
            yield from ((name, ahead.outcome(name)) for name in self._jobs)
            return
        *_, tested = self._jobs
        outcome = execute(self._jobs[tested], **self._execution)
        if tested != "unfused" and (not self._lean or self._bits_matter(outcome, traces)):
            yield "unfused", execute(self._jobs["unfused"], **self._execution)
        yield tested, outcome

    def _judge(
        self, outcome: Outcome, traces: Sequence[Trace], witnesses: Sequence[Judgement | None]
    ) -> Iterator[Judgement | None]:
        """For each trial; None if the program gave no outputs."""
        runs = chain(outcome.runs, repeat(None))
        for trial, trace, witness, run in zip(self._trials, traces, witnesses, runs, strict=False):
            if run is None or run.failure:
                trace.steps.finish_exchanges({})
                yield None
            else:
                judged = judge(trace, run, witness, trial.outline.work > _JUDGED_WHOLE)
                self._sampled |= judged.followed.is_sampled and not trial.aim
                yield judged

    def _trace(self, job: Job) -> list[Trace]:
        """The reference's runs. Sets aside inputs of our own making that index out of range."""
        traces = {}
        for trial in self._trials:
            note_branches = self._branches.watcher()

            def watch(step: Step, trial: Trial = trial, note: Any = note_branches) -> None:
                if not step.is_deferred:
                    note(step)
                if traps(job.out_of_range) and (stray := stray_index(step)):
                    self._strays.setdefault(trial, stray)

            defers = trial.outline.work > _HELD_WHOLE
            traces[trial] = Trace(
                job.mod, trial.inputs, contraction=self._contraction, defers=defers, watch=watch
            )
        # Ranks must run the same trials.
        if not collectives_of(job.mod):
            valid = [t for t in self._trials if not (t.is_made and t in self._strays)]
            self._trials = valid or self._trials
        input_sets = [trial.inputs for trial in self._trials]
        self._jobs = {name: replace(j, input_sets=input_sets) for name, j in self._jobs.items()}
        if self._strays.keys() & self._trials and job.pipeline != "unfused":
            # It may be padding, which a kernel of one op cannot know.
            self._jobs["unfused"] = replace(self._jobs["unfused"], out_of_range="clamp")
        return [traces[trial] for trial in self._trials]

    def _bits_matter(self, outcome: Outcome, traces: Sequence[Trace]) -> bool:
        """Whether the unfused program's bits could show a fault that the reference allows."""
        is_promised = _promises_same_bits(outcome.report, self._trials[0].outline.steps)
        outputs = (x for trace in traces for x in leaves(trace.outputs))
        return is_promised and any(isinstance(x, Deferred) or x.uncertain.any() for x in outputs)

    def _record(
        self, name: str, run: Run, judged: Judgement | None, outcome: Outcome, trial: Trial
    ) -> None:
        outputs, fault = (judged.comparisons, judged.followed.fault) if judged else ((), None)
        if trial.is_made and trial.aim != NEVER_FINITE:
            outputs = tuple(map(_undecided_if_blank, outputs))
        if fault and all(output.ok for output in outputs):
            outputs = (fault.comparison, *outputs)
        status = run.failure.kind if run.failure else _status(outputs)
        if trial in self._strays and status in _after_a_stray(name):
            remedy = "give inputs that are in range" if trial.is_made else "correct the inputs"
            raise UsageError(f'{self._strays[trial]}; {remedy}, or choose out_of_range="clamp"')
        self._rows.append(Row(name, trial.sizes, run.kernels, outputs, status, trial.aim))
        if name in self._findings:
            return
        if failure := run.failure:
            culprit = None
            if run.kernels:
                ops = source_ops(run.kernels[-1], outcome.report, trial.outline.steps)
                culprit = Culprit(run.kernels[-1], ops)
            self._findings[name] = Finding(
                name,
                status,
                failure.message,
                trial.sizes,
                culprit,
                failure.details,
                failure.in_pass,
                trial.aim,
            )
        elif status == "mismatch":
            message = "; ".join(str(output) for output in outputs if not output.ok)
            culprit = None
            if fault:
                ops = source_ops(fault.kernel, outcome.report, trial.outline.steps)
                culprit = Culprit(
                    fault.kernel, ops, fault.comparison.output, fault.comparison.first
                )
            self._findings[name] = Finding(
                name, status, message, trial.sizes, culprit, aim=trial.aim
            )
        if status in ("mismatch", "fault") and not self._lean and "unfused" not in self._findings:
            in_pass = self._blame(self._jobs[name], trial, outcome)
            self._findings[name] = replace(self._findings[name], in_pass=in_pass)

    def _blame(self, job: Job, trial: Trial, outcome: Outcome) -> str:
        # Other ranks would not join in, and a fault on a GPU ends all work in its process.
        if collectives_of(job.mod) or (job.device == "cuda" and outcome.runs[-1].failure):
            return ""
        job = replace(job, dump=None, guard=False, out_of_range=self._jobs["unfused"].out_of_range)

        def is_wrong(step: int) -> bool | None:
            partway = {program_name(job.pipeline): replace(job, step=step)}
            found = _Checker(partway, [trial], lean=True, **self._execution).run().findings
            return None if found and found[0].kind not in ("mismatch", "fault") else bool(found)

        return first_wrong_pass(outcome.passes, is_wrong)

    def _same_bits(self, tested: str, runs: dict[str, Run], report: Any, trial: Trial) -> bool:
        comparisons = compare_bits(runs[tested].outputs, runs["unfused"].outputs)
        different = [comparison for comparison in comparisons if not comparison.ok]
        if different and not self._findings and _promises_same_bits(report, trial.outline.steps):
            message = f"pointwise kernels must give the unfused program's bits; {different[0]}"
            self._findings[tested] = Finding(tested, "bits", message, trial.sizes, aim=trial.aim)
            self._rows[-1] = replace(self._rows[-1], status="bits")
        return not different


def _jobs(
    mod: tvm.IRModule, pipeline: Any, device: str, target: Any, guard: bool, out_of_range: str
) -> dict[str, Job]:
    """The program under test comes last."""
    name = program_name(pipeline)
    unfused = Job(mod, "unfused", device, target, (), observe=True, out_of_range=out_of_range)
    tested = replace(unfused, pipeline=pipeline, guard=guard and name not in OUR_PIPELINES)
    return {"unfused": unfused, name: tested}


def screen(
    mod: tvm.IRModule,
    input_sets: Sequence[Sequence[Any] | Trial],
    *,
    pipeline: Any,
    device: str,
    target: tvm.target.Target,
    isolate: bool,
    timeout: float,
    guard: bool,
    out_of_range: str,
    lean: bool = True,
) -> Result:
    """`check` for those who check thousands, on a device and a target that are already resolved.

    If `lean`, it runs the unfused program only where its bits say more than the reference, and
    blames no pass. With `isolate` it leaves the GPU alone in this process, which may be a fork.
    """
    if collectives_of(mod):
        raise UsageError("a module with collectives can be checked, but not reduced")
    trials = [each if isinstance(each, Trial) else given(mod, each) for each in input_sets]
    jobs = _jobs(mod, pipeline, device, target, guard, out_of_range)
    isolate = isolate and _can_isolate(mod, device)
    return _Checker(jobs, trials, lean=lean, isolate=isolate, timeout=timeout).run()


@holding_off_forks()
def check(
    mod: tvm.IRModule,
    inputs: Sequence[Any] | str | Path | None = None,
    *,
    function: str | None = None,
    calls: Sequence[str] | None = None,
    pipeline: Any = "fused",
    device: str = "auto",
    target: tvm.target.Target | str | None = None,
    sizes: Mapping[str, int] | None = None,
    seed: int = 0,
    dump: str | Path | None = None,
    isolate: bool = True,
    timeout: float = DEFAULT_TIMEOUT,
    quiet: bool = False,
    out_of_range: str = "trap",
    aim: float = 1,
) -> Result:
    """Runs `mod` under `pipeline` and unfused, compares both with the reference and prints a table.

    `pipeline` is as for `runner.build`. `inputs` is a list of arrays or an .npz file; without it,
    inputs are made from `seed`, at several values of the symbolic extents that `sizes` does not
    fix. `dump` is a directory for the IR after each pass and the CUDA. With `isolate`, programs
    run in another process, and one that dies or takes more than `timeout` seconds is a finding. A
    module with collectives is checked by all of its ranks together, in their own processes and
    each on inputs of its own. An index out of range is bad input, unless `out_of_range` is "clamp".
    `aim` scales the budget for inputs with NaN, negative indices and the like; 0 makes none.
    `function` is run in place of `main`, or else `calls` are made in turn, each a function's name
    and any sizes, as in "prefill:seq_len=37". Without a `main`, every public function is called.
    """
    mod, named, sizes, called = with_main(mod, function, calls, sizes)
    traps(out_of_range)
    if not isinstance(seed, int) or seed < 0:
        raise UsageError(f"seed must be a whole number from 0 up, not {seed!r}")
    if not isinstance(timeout, int | float) or not 0 < timeout < LONGEST_TIMEOUT:
        raise UsageError(f"timeout must be seconds, above 0 and below a million, not {timeout!r}")
    resolved, target = resolve_device(device), resolve_target(target)
    runner.resolve_pipeline(pipeline, target)
    if world := runner.join_world(resolved) if collectives_of(mod) else None:
        seed, isolate, quiet = seed * world.size + world.rank, False, quiet or world.rank > 0
        dump = dump and Path(dump) / f"rank{world.rank}"
    jobs = _jobs(mod, pipeline, resolved, target, True, out_of_range)
    if "custom" in jobs:
        jobs["custom"] = replace(jobs["custom"], named=named)
    isolate = isolate and _can_isolate(mod, resolved)
    # An earlier dump is kept until the inputs have been accepted.
    starts_early = isolate and dump is None and all(map(needs_interpreter, jobs.values()))
    with closing(HeadStart(jobs, timeout)) if starts_early else nullcontext() as ahead:
        trials = trials_for(mod, inputs, sizes, seed, device)
        aimed, not_aimed = aimed_trials(mod, trials, sizes, seed, resolved, aim)
        if dump is not None:
            jobs = {n: replace(job, dump=dumps.prepare(Path(dump) / n)) for n, job in jobs.items()}
        result = _Checker(jobs, [*trials, *aimed], isolate=isolate, timeout=timeout).run(ahead)
    result = replace(result, not_aimed=tuple(not_aimed), calls=called)
    result = pooled(result, world) if world else result
    if not quiet:
        print(result)
    return result
