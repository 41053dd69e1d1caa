"""Turns each named workload or file into a row of results, whatever goes wrong on the way."""

from __future__ import annotations

import functools
import gc
import itertools
import platform
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
import tvm

from relax_fuse.checker.workers import Worker, WorkerDied
from relax_fuse.target.hardware import with_arch
from relax_fuse.target.options import resolve_target

from . import contenders, workloads
from .decoders import DECODERS, SERVED, TRAINED
from .decoding import measure_decoder
from .files import measure_file
from .measure import describe_error, measure_workload
from .models import BENCHMARKS
from .results import Row, Run
from .serving import measure_served
from .timing import Card, copy_bandwidth
from .training import measure_training
from .whole_models import measure_model


@dataclass(frozen=True)
class Job:
    """The workload or model `name` in `dtype`, or with no dtype the file `name` at `sizes`."""

    name: str
    dtype: str | None
    contenders: tuple[str, ...]
    target: str | None
    rounds: int
    sizes: dict[str, int] = field(default_factory=dict)
    out_of_range: str = "trap"


def start_run(card: Card, target: str | None) -> Run:
    """Describe the machine, and measure its copy bandwidth."""
    versions = {
        "tvm": tvm.__version__,
        "torch": str(torch.__version__),
        "cuda": str(torch.version.cuda),
        "python": platform.python_version(),
    }
    return Run(card.name, str(resolve_target(target).attrs["arch"]), versions, copy_bandwidth(card))


def run_jobs(card: Card, jobs: Iterable[Job]) -> Iterator[Row]:
    """Yield a row for each job. Once a kernel has cost this process the GPU, a new one goes on."""
    remaining = iter(jobs)
    for job in remaining:
        yield run_job(card, job)
        if card.is_lost():
            break

    for first in remaining:
        worker = Worker(functools.partial(_run_in_worker, type(card)), fresh=True)
        try:
            for job in itertools.chain([first], remaining):
                worker.send(job)
                row, is_lost = worker.receive()
                yield row
                if is_lost:
                    break
        except WorkerDied as how:
            yield Row(job.name, job.dtype or "", error=f"the process {how}")
        finally:
            worker.stop()


def run_job(card: Card, job: Job) -> Row:
    row = Row(job.name, job.dtype or "")
    # Now, and not in a timed batch: unloading the last job's kernels waits for the GPU.
    gc.collect()
    try:
        target = resolve_target(job.target)
        if job.dtype is None:
            row.needed_bytes, row.results = measure_file(
                card, job.name, job.sizes, job.contenders, target, job.rounds, job.out_of_range
            )
            return row
        if sizes := DECODERS.get(job.name):
            row.needed_bytes = 2 * (sizes.weights + sizes.cached)
            row.results = measure_decoder(card, sizes, job.dtype, job.contenders, job.rounds)
            return row
        if served := SERVED.get(job.name):
            row.dtype = "float16"
            row.results = measure_served(card, served, job.contenders, target, job.rounds)
            return row
        if trained := TRAINED.get(job.name):
            row.results = measure_training(card, trained, job.dtype, job.contenders, job.rounds)
            return row
        if job.name in BENCHMARKS:
            row.results = measure_model(
                card, job.name, job.dtype, job.contenders, target, job.rounds, job.out_of_range
            )
            return row
        workload = workloads.get(job.name, job.dtype)
        row.needed_bytes, row.flops = workload.needed_bytes, workload.flops
        if arch := workloads.CASES[job.name].arch:
            target = with_arch(target, arch)
        rivals = contenders.named(
            card, job.contenders, workload.module, target, workload, job.out_of_range
        )
        row.results = measure_workload(card, workload, rivals, job.rounds)
    except Exception as error:
        row.error = describe_error(error)
    return row


def _run_in_worker(make_card: type[Card], job: Job) -> Iterator[tuple[Row, bool]]:
    card = make_card()
    yield run_job(card, job), card.is_lost()
