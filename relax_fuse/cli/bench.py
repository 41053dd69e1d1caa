"""`relax-fuse bench`. PyTorch is imported only once something is to be timed on the GPU."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from tvm import relax

from relax_fuse.bench import collectives, compile_time, workloads
from relax_fuse.bench.decoders import DECODERS, SERVED, TRAINED
from relax_fuse.bench.models import BENCHMARKS
from relax_fuse.bench.plot import check_can_plot, plot
from relax_fuse.bench.results import OURS, describe
from relax_fuse.checker.shapes import symbol_names, trial_sizes
from relax_fuse.errors import UsageError
from relax_fuse.frontend.extras import require
from relax_fuse.frontend.files import load_module

from .flags import add_out_of_range_option, add_size_option

SUMMARY = "time workloads beside stock TVM and PyTorch, or collectives, or the compiler"
PEERS = ("stock", "unfused", "clamp", "eager", "compile", "max-autotune", "cublas")
DTYPES = ("float16", "bfloat16")
#: The benchmarks with tables of their own, and the options that each takes.
_OPTIONS_OF = {
    "collectives": ("ranks", "only", "table", "rounds"),
    "sweep": ("seed", "count", "first", "rounds"),
    "compile-time": ("graphs", "ops", "no_guard", "profile", "target", "out_of_range"),
}
_WORKLOAD_OPTIONS = (
    *("list", "dtype", "peers", "size", "json", "plot", "no_run"),
    *("rounds", "target", "out_of_range"),
)
_ROUNDS = 15
_MODEL_SUITES: dict[str, Mapping[str, object]] = {
    "models": BENCHMARKS,
    "decode": DECODERS,
    "paged": SERVED,
    "training": TRAINED,
}
_MODELS = {name: sizes for suite in _MODEL_SUITES.values() for name, sizes in suite.items()}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "names",
        nargs="*",
        default=["memory"],
        metavar="NAME",
        help=f"a suite ({', '.join([*workloads.SUITES, *_MODEL_SUITES])}), a workload, a model "
        f"or a FILE (default: memory); or alone, {', '.join(_OPTIONS_OF)}",
    )
    add("--target", help="a TVM target (default: the GPU present)")
    add_out_of_range_option(parser)
    add(
        "--rounds",
        type=int,
        help=f"timed batches per contender (default: {_ROUNDS}; collectives, {collectives.ROUNDS})",
    )

    add = (group := parser.add_argument_group("workloads, models and files")).add_argument
    add("--list", action="store_true", help="print the workloads and their sizes")
    add(
        "--dtype",
        type=_comma_separated(DTYPES),
        default="float16",
        help="float16, bfloat16 or both, with a comma between (default: %(default)s)",
    )
    add(
        "--peers",
        type=_comma_separated(PEERS),
        default="stock,eager,compile,cublas",
        help=f"any of {','.join(PEERS)}, or '' for none (default: %(default)s)",
    )
    add_size_option(group, "the value of a FILE's symbolic extent")
    add(
        "--json",
        type=Path,
        default="bench.json",
        metavar="PATH",
        help="where the results go, after each workload (default: %(default)s)",
    )
    add("--plot", type=Path, metavar="PATH", help="draw the speedups, as .svg, .png or .pdf")
    add("--no-run", action="store_true", help="time nothing: plot what --json already holds")

    add = parser.add_argument_group("collectives").add_argument
    add("--ranks", type=int, choices=(2, 4, 8), default=4, help="how many streams (default: 4)")
    add("--only", default="", metavar="TEXT", help="the forms whose name or shape has this")
    add("--table", choices=("alone", "streams"), help="just one of the two tables")

    add = parser.add_argument_group("sweep").add_argument
    add("--seed", type=int, default=0, help="which cases are drawn (default: 0)")
    add("--count", type=int, default=200, help="how many (default: 200)")
    add("--first", type=int, default=0, help="the number of the first (default: 0)")

    add = parser.add_argument_group("compile-time").add_argument
    add("--graphs", nargs="+", choices=compile_time.GRAPHS, default=list(compile_time.GRAPHS))
    add("--ops", nargs="+", type=int, default=[500, 5000], help="sizes (default: 500 5000)")
    add("--no-guard", action="store_true", help="compile with guard=False")
    add("--profile", action="store_true", help="show where the time goes")


def run(args: argparse.Namespace) -> int:
    """Return 0, or 1 if a result of ours was wrong or any contender failed."""
    kind = next((name for name in args.names if name in _OPTIONS_OF), "a workload")
    if kind in _OPTIONS_OF and len(args.names) > 1:
        raise UsageError(f"{kind} has a table of its own, so give no other NAME")
    _refuse_other_options(args, kind)
    if args.rounds is not None and args.rounds < 2:
        raise UsageError("--rounds must be at least 2")
    if kind == "collectives":
        require("torch", "bench")
        rounds = args.rounds or collectives.ROUNDS
        return 0 if collectives.print_tables(args.ranks, args.only, args.table, rounds) else 1
    if kind == "sweep":
        if args.count < 1:
            raise UsageError("--count must be positive")
        require("torch", "bench")
        from relax_fuse.bench import sweep

        numbers = range(args.first, args.first + args.count)
        return 0 if sweep.print_table(args.seed, numbers, args.rounds or sweep.ROUNDS) else 1
    if kind == "compile-time":
        if min(args.ops) < 1:
            raise UsageError("--ops must be positive")
        compile_time.print_table(
            args.graphs,
            args.ops,
            profile=args.profile,
            target=args.target,
            guard=not args.no_guard,
            out_of_range=args.out_of_range,
        )
        return 0
    return _time_workloads(args)


def _refuse_other_options(args: argparse.Namespace, kind: str) -> None:
    add_arguments(parser := argparse.ArgumentParser())
    own = ("names", *_OPTIONS_OF.get(kind, _WORKLOAD_OPTIONS))
    for name, default in vars(parser.parse_args([])).items():
        if name not in own and vars(args)[name] != default:
            raise UsageError(f"--{name.replace('_', '-')} does not apply to {kind}")


def _time_workloads(args: argparse.Namespace) -> int:
    if args.list:
        for name, case in workloads.CASES.items():
            print(f"{name:22}", *(f"{key}={size}" for key, size in case.full.items()))
        for name, description in _MODELS.items():
            print(f"{name:22}", description)
        return 0
    if args.plot:
        _refuse_if_unwritable(args.plot)
        check_can_plot(args.plot)
    if args.no_run:
        if not args.plot:
            raise UsageError("--no-run leaves nothing to do without --plot")
        plot(args.json, args.plot)
        return 0
    sizes = dict(args.size)
    subjects = _subjects(args.names, args.dtype, sizes)
    _refuse_if_unwritable(args.json)
    require("torch", "bench")
    if any(name in BENCHMARKS for name, _ in subjects):
        require("transformers", "a model's benchmark")

    from relax_fuse.bench.jobs import Job, run_jobs, start_run
    from relax_fuse.bench.timing import Card

    card = Card()
    results = start_run(card, args.target)
    names = (OURS, *args.peers)
    jobs = [
        Job(*subject, names, args.target, args.rounds or _ROUNDS, sizes, args.out_of_range)
        for subject in subjects
    ]
    for row in run_jobs(card, jobs):
        results.rows.append(row)
        results.write_json(args.json)
        cells = [f"{name} {describe(row, name)}" for name in row.results]
        print(f"{row.workload}, {row.dtype}:", ", ".join(cells) or "error", file=sys.stderr)
    print(results)
    if args.plot:
        plot(args.json, args.plot)
    return 0 if results.ok else 1


def _refuse_if_unwritable(path: Path) -> None:
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise UsageError(f"cannot write {path}")


def _subjects(
    names: Sequence[str], dtypes: Sequence[str], sizes: Mapping[str, int]
) -> list[tuple[str, str | None]]:
    """Return each workload with each dtype, and each file with None."""
    if not dtypes:
        raise UsageError("--dtype names no dtype")
    names = [each for name in names for each in _MODEL_SUITES.get(name, [name])]
    models = [name for name in dict.fromkeys(names) if name in _MODELS]
    known = {*workloads.SUITES, *workloads.CASES, *models}
    files = [name for name in names if name not in known and os.path.isfile(name)]
    chosen = [*workloads.select(name for name in names if name not in (*files, *models)), *models]
    if sizes and not files:
        raise UsageError("--size is for a FILE; a workload's sizes are fixed")
    for file in files:
        _refuse_if_unfit(file, sizes)
    return [*((name, dtype) for dtype in dtypes for name in chosen), *((f, None) for f in files)]


def _refuse_if_unfit(file: str, sizes: Mapping[str, int]) -> None:
    mod = load_module(file)
    if missing := [name for name in symbol_names(mod) if name not in sizes]:
        raise UsageError(f"{file} has a symbolic extent: give --size {missing[0]}=SIZE")
    trial_sizes(mod, sizes)
    for param in mod["main"].params:
        if not isinstance(param.ty, relax.TensorType):
            raise UsageError(f"{file}: bench takes only tensors, and {param.name} is not one")


def _comma_separated(choices: Sequence[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        words = list(dict.fromkeys(filter(None, text.split(","))))
        for word in words:
            if word not in choices:
                raise argparse.ArgumentTypeError(f"{word!r} is not one of {', '.join(choices)}")
        return words

    return parse
