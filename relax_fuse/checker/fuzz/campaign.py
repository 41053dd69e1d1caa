"""Checks many random graphs, then reduces and groups the failures."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from tvm.target import Target

from relax_fuse import runner
from relax_fuse.emulator import toolchain
from relax_fuse.errors import UsageError
from relax_fuse.target.devices import resolve_device
from relax_fuse.target.hardware import with_arch
from relax_fuse.target.options import resolve_target, traps

from ..execution import program_name
from ..graph import Graph
from ..reduce.failure import Failure, Subject
from ..reduce.script import destination, write_script
from ..reduce.shrink import shrink
from ..workers import Lost, run_tasks
from .generate import generate, trials_of
from .summary import FailureGroup, Summary

DEFAULT_TIMEOUT, DEFAULT_REDUCTIONS = 120.0, 12
_REDUCTION_SECONDS = 60.0
# One of each main loop: wgmma, mma.sync, and none of the tensor cores. A GPU runs the older ones.
_ARCHITECTURES = ("sm_80", "sm_75")
_KERNEL_VARIETIES = (
    "wgmma",
    "mma.sync",
    "transposing",
    "interleaving",
    "across",
    "streamed",
    "by clusters",
    "windows",
)


@dataclass(frozen=True)
class _Verdict:
    """What a worker says of one graph. `group` holds it alone, if it failed."""

    ops: list[str]
    target: str
    kernels: set[str]
    is_decided: bool
    group: FailureGroup | None
    is_unchanged: bool


@dataclass(frozen=True)
class _Campaign:
    subject: Subject
    targets: list[Target]
    output: Path | None
    #: Whether even seeds clamp, under which every index has a right result.
    alternates: bool

    @property
    def patience(self) -> float:
        """Each compile and each run has its timeout. This one is for the checker itself."""
        return 10 * self.subject.timeout + _REDUCTION_SECONDS

    def check(self, seed: int) -> _Verdict:
        graph, result, failure = self._test(seed)
        kernels = set()
        for kernel in result.report.kernels if result.report else ():
            varieties = [v for v in _KERNEL_VARIETIES if any(v in s for s in kernel.schedules)]
            kernels.update([f"{kernel.kind} ({v})" for v in varieties] or [kernel.kind])
        group = self._record(seed, failure) if failure else None
        is_unchanged = not result.passes and not failure
        return _Verdict(graph.ops, result.target, kernels, result.decided, group, is_unchanged)

    def reduce(self, seed: int) -> FailureGroup | None:
        """None if the failure does not come again."""
        *_, failure = self._test(seed)
        if failure is None:
            return None
        subject = self._subject(seed)
        smallest = subject.diagnosed(shrink(failure, subject, seconds=_REDUCTION_SECONDS))
        return replace(self._record(seed, smallest), is_reduced=True)

    def _test(self, seed: int) -> tuple[Graph, Any, Failure | None]:
        graph, sizes = generate(seed)
        mod = graph.module()
        subject = self._subject(seed)
        target = self.targets[seed % len(self.targets)]
        trials = partial(trials_of, mod, sizes, seed, wild_integers=subject.out_of_range == "clamp")
        result, failure = subject.test(mod, trials(), target)
        if not result.decided:
            # The whole of `check`'s budget may find inputs that decide it.
            result, failure = subject.test(mod, trials(aim=1), target)
        return graph, result, failure

    def _subject(self, seed: int) -> Subject:
        clamps = self.alternates and seed % 2 == 0
        return replace(self.subject, out_of_range="clamp") if clamps else self.subject

    def _record(self, seed: int, failure: Failure) -> FailureGroup:
        finding, script = failure.finding, None
        if self.output is not None:
            script = str(self.output / f"seed_{seed}.py")
            write_script(failure, self._subject(seed), destination(script))
        ops = Graph.of(failure.mod).ops
        found = failure.symptom, [seed], finding.message, ops, script
        return FailureGroup(*found, details=finding.details, in_pass=finding.in_pass)


def fuzz(
    count: int = 100,
    *,
    seed: int = 0,
    pipeline: Any = "fused",
    device: str = "auto",
    target: Target | str | None = None,
    jobs: int = 1,
    reductions: int = DEFAULT_REDUCTIONS,
    output: str | Path | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    progress: Callable[[str], None] = lambda _: None,
    out_of_range: str | None = None,
) -> Summary:
    """Checks the graphs of `count` seeds from `seed` up, in `jobs` processes.

    Up to `reductions` failures are reduced. Each failure is written as a script in `output`.
    Without a `target`, our pipelines alternate between the GPU's architecture and the older ones.
    Indices out of range are drawn only under `out_of_range="clamp"`. By default our pipelines
    clamp on even seeds, and others never.
    """
    if count < 1 or jobs < 1 or seed < 0 or reductions < 0:
        raise UsageError("count and jobs must be 1 or more, and seed and reductions 0 or more")
    started = time.monotonic()
    subject = Subject(pipeline, resolve_device(device), timeout)
    if out_of_range is not None:
        traps(out_of_range)
        subject = replace(subject, out_of_range=out_of_range)
    if output is not None:
        output = Path(output)
        destination(output / f"seed_{seed}.py")
    alternates = out_of_range is None and pipeline in runner.OUR_PIPELINES
    campaign = _Campaign(subject, _targets(pipeline, target), output, alternates)
    _prepare(campaign)
    summary = Summary(program_name(pipeline), subject.device, seed)

    failures: list[FailureGroup] = []
    for each, verdict in _verdicts(campaign, range(seed, seed + count), jobs):
        is_lost = isinstance(verdict, Lost)
        if group := _lost(each, verdict) if is_lost else _tally(summary, each, verdict):
            failures.append(group)
        summary.checked, summary.failed = summary.checked + 1, len(failures)
        news = f"\nseed {each}: {group.symptom}" if group else ""
        progress(f"{summary.checked} of {count} graphs checked, {summary.failed} failed{news}")

    by_seed = {group.seeds[0]: group for group in failures}
    chosen = _most_varied(failures)[:reductions]
    reduced = run_tasks(campaign.reduce, chosen, jobs=jobs, timeout=campaign.patience)
    for done, (each, group) in enumerate(reduced, 1):
        if isinstance(group, FailureGroup):
            by_seed[each] = group
        else:
            why = group.message if group else "it passed then"
            by_seed[each].message += f" (not reduced: {why})"
        progress(f"{done} of {len(chosen)} failures reduced")
    summary.groups = _merged(list(by_seed.values()))
    summary.seconds = round(time.monotonic() - started, 1)
    return summary


def _verdicts(campaign: _Campaign, seeds: range, jobs: int) -> Iterator[tuple[int, Any]]:
    """A `_Verdict` for each seed, or else why there is none."""
    if campaign.subject.device != "emulator":
        yield from run_tasks(campaign.check, seeds, jobs=jobs, timeout=campaign.patience)
        return
    # A fork for each program would add a quarter to the time, so only one that took its worker
    # down gets that: it tells a program's crash from the checker's, and leaves a script.
    hasty = replace(campaign, subject=replace(campaign.subject, isolate=False))
    for seed, verdict in run_tasks(hasty.check, seeds, jobs=jobs, timeout=campaign.subject.timeout):
        if isinstance(verdict, Lost) and verdict.kind != "error":
            ((_, again),) = run_tasks(campaign.check, [seed], jobs=1, timeout=campaign.patience)
            was_slow = verdict.kind == "hang"
            verdict = again if was_slow or isinstance(again, Lost) or again.group else verdict
        yield seed, verdict


def _targets(pipeline: Any, target: Target | str | None) -> list[Target]:
    own = resolve_target(target)
    if target is not None or pipeline not in runner.OUR_PIPELINES:
        return [own]
    older = [arch for arch in _ARCHITECTURES if _number(arch) < _number(own.attrs["arch"])]
    return [own, own, own, *(with_arch(own, arch) for arch in older)]


def _number(arch: str) -> int:
    return int("".join(filter(str.isdecimal, arch)))


def _prepare(campaign: _Campaign) -> None:
    subject, target = campaign.subject, campaign.targets[0]
    runner.resolve_pipeline(subject.pipeline, target)
    if subject.device == "emulator":
        toolchain.find()
        # Forks would otherwise each set TVM and LLVM up anew.
        runner.build(generate(0, 1)[0].module(), device="emulator", target=target)
    elif not isinstance(subject.pipeline, str):
        raise UsageError(
            "a Pass cannot be sent to the processes that use the GPU; name it as FILE.py:NAME"
        )


def _tally(summary: Summary, seed: int, verdict: _Verdict) -> FailureGroup | None:
    summary.ops.update(set(verdict.ops))
    summary.kernels.update(verdict.kernels)
    summary.targets[verdict.target] += 1
    summary.undecided += not verdict.is_decided
    summary.undecided_seeds += [] if verdict.is_decided else [seed]
    summary.unchanged += verdict.is_unchanged
    return verdict.group


def _lost(seed: int, lost: Lost) -> FailureGroup:
    return FailureGroup(f"checker {lost.kind}", [seed], lost.message, [], details=lost.details)


def _most_varied(failures: list[FailureGroup]) -> list[int]:
    """The seeds worth reducing: the smallest of each symptom, then the next of each, and so on.

    One that has all the ops of a smaller one is probably the same fault again.
    """
    ranked: list[tuple[bool, int, int, int]] = []
    seen: dict[str, list[set[str]]] = {}
    for group in sorted(failures, key=lambda group: (len(group.ops), group.seeds)):
        alike = seen.setdefault(group.symptom, [])
        if group.ops and not any(ops <= set(group.ops) for ops in alike):
            ranked.append((not group.is_silent, len(alike), len(group.ops), group.seeds[0]))
            alike.append(set(group.ops))
    return [seed for *_, seed in sorted(ranked)]


def _merged(failures: list[FailureGroup]) -> list[FailureGroup]:
    """A failure joins a reduced one with its symptom whose ops it has, or else the unreduced."""
    groups: list[FailureGroup] = []
    for failure in sorted(failures, key=lambda f: (not f.is_reduced, len(f.ops), f.seeds)):
        for group in groups:
            is_alike = not group.is_reduced or set(group.ops) <= set(failure.ops)
            if group.symptom == failure.symptom and is_alike:
                group.seeds += failure.seeds
                break
        else:
            groups.append(failure)
    return sorted(groups, key=lambda group: not group.is_silent)
