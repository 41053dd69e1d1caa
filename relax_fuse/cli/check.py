"""`relax-fuse check`."""

import argparse
import sys
from contextlib import redirect_stdout

from relax_fuse import distributed
from relax_fuse.checker import check
from relax_fuse.frontend.files import load_module
from relax_fuse.waiting import showing

from . import flags

SUMMARY = "run a module fused and unfused, against a reference"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_checking_options(parser)
    parser.add_argument(
        "--call",
        action="append",
        metavar="NAME[:SYMBOL=SIZE,...]",
        help="call this function next; repeat it for a sequence of calls that share their state "
        "(default: main, or else every public function)",
    )
    parser.add_argument("--dump", metavar="DIR", help="keep the IR after each pass, and the CUDA")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace) -> int:
    # A pipeline may print, and our own output may be JSON.
    with redirect_stdout(sys.stderr), showing("checking"):
        result = check(
            load_module(args.file),
            function=args.function,
            calls=args.call,
            dump=args.dump,
            quiet=True,
            **flags.checking_options(args),
        )
    if not (world := distributed.current()) or world.rank == 0:
        print(result.to_json() if args.json else result, flush=True)
    return result.exit_status
