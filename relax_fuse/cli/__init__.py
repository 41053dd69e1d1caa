"""The `relax-fuse` command."""

import argparse
import os
import select
import signal
import sys
import traceback
from collections.abc import Sequence

from relax_fuse.errors import UsageError

from . import bench, build, check, explain, fuzz, mutate, reduce

#: Each has a `SUMMARY`, `add_arguments(parser)`, and `run(args)`, which gives the exit status.
_COMMANDS = (check, explain, build, reduce, fuzz, mutate, bench)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="relax-fuse",
        description="Fuses Relax graphs into fast GPU kernels, and checks that they are right.",
        epilog="Exit status: 0 all is well, 1 a program is wrong, 2 bad usage or input, "
        "3 a bug in relax-fuse, 4 a check could not decide.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in _COMMANDS:
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.SUMMARY, description=module.SUMMARY)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        status = args.run(args)
        sys.stdout.flush()
        return status
    except (UsageError, MemoryError) as error:
        lack = "out of memory: " if isinstance(error, MemoryError) else ""
        print(f"relax-fuse: {lack}{' '.join(str(error).split())}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        if isinstance(error, BrokenPipeError) and _output_has_no_reader():
            # As after `| head`. Python flushes again when it exits, which must not fail too.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 128 + signal.SIGPIPE
        # Python's own status would be 1, which says that a program is wrong.
        traceback.print_exc()
        return 3


def _output_has_no_reader() -> bool:
    poll = select.poll()
    poll.register(1, select.POLLERR | select.POLLHUP)
    return bool(poll.poll(0))
