"""`relax-fuse explain`."""

import argparse
import sys
import traceback
from contextlib import redirect_stdout
from pathlib import Path

from relax_fuse.checker.tracebacks import without_plumbing
from relax_fuse.errors import UsageError
from relax_fuse.frontend.files import load_module
from relax_fuse.report import read_report
from relax_fuse.report.drawing import to_dot, to_svg
from relax_fuse.runner.explanation import with_kernels
from relax_fuse.runner.pipelines import OUR_PIPELINES, Form

from . import flags

SUMMARY = "list a module's kernels, and why the rest did not fuse"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_module_options(parser)
    flags.add_pipeline_option(parser)
    parser.add_argument("--dot", metavar="PATH", help="draw the kernels, as Graphviz source")
    parser.add_argument("--svg", metavar="PATH", help="draw the kernels (needs Graphviz)")


def run(args: argparse.Namespace) -> int:
    mod = load_module(args.file)
    try:
        # A pipeline may print.
        with redirect_stdout(sys.stderr):
            fused = with_kernels(mod, args.target, args.pipeline, out_of_range=args.out_of_range)
    except Exception as error:
        if isinstance(error, UsageError) or args.pipeline in OUR_PIPELINES:
            raise
        print(without_plumbing(traceback.format_exc()), file=sys.stderr)
        return 1
    for path, draw in [(args.dot, to_dot), (args.svg, to_svg)]:
        if path:
            flags.refuse_to_overwrite(path, args.file)
            if Form.of(fused) is not Form.GRAPH:
                raise UsageError(f"{args.pipeline} does not show its kernels as a graph to draw")
            try:
                Path(path).write_text(draw(fused), encoding="utf-8")
            except OSError as error:
                raise UsageError(f"cannot write {path}: {error.strerror}") from None
    print(read_report(fused))
    return 0
