"""`relax-fuse mutate`."""

import argparse
import sys
from contextlib import redirect_stdout

from relax_fuse.checker.driver import DEFAULT_TIMEOUT
from relax_fuse.checker.mutation import mutate

from . import flags
from .progress import Progress

SUMMARY = "score the checker on faults planted in graphs and kernels"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--count", type=flags.whole, default=100, help="how many mutants (default: %(default)s)")
    add(
        "--seed",
        type=flags.whole,
        default=0,
        help="of the first program; the rest count up (default: 0)",
    )
    add("--jobs", type=flags.whole, default=1, help="worker processes (default: 1)")
    add(
        "--timeout",
        type=flags.seconds,
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help="for one program with all its mutants (default: %(default)g)",
    )
    add("--json", action="store_true", help="print the score, and every mutant, as JSON")


def run(args: argparse.Namespace) -> int:
    with Progress() as progress, redirect_stdout(sys.stderr):
        score = mutate(
            args.count, seed=args.seed, jobs=args.jobs, timeout=args.timeout, progress=progress
        )
    print(score.to_json() if args.json else score)
    return 1 if score.survivors or score.false_alarms or score.lost else 0
