"""Options that several commands share, and what they come to."""

import argparse
import os
from typing import Any

import tvm

from relax_fuse.bridge.entry import with_entry
from relax_fuse.checker.driver import DEFAULT_TIMEOUT, LONGEST_TIMEOUT
from relax_fuse.errors import UsageError
from relax_fuse.frontend.files import load_module
from relax_fuse.target.devices import DEVICES
from relax_fuse.target.options import OUT_OF_RANGE


def add_size_option(parser: argparse._ActionsContainer, help: str) -> None:
    """`--size NAME=SIZE`, any number of times, as a list of pairs."""
    parser.add_argument(
        "--size", type=_size, action="append", default=[], metavar="NAME=SIZE", help=help
    )


def add_out_of_range_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out-of-range",
        choices=OUT_OF_RANGE,
        default="trap",
        help="what an index outside its axis does (default: trap, which is an error)",
    )


def add_module_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="TVMScript (run), JSON, .pt2 or .onnx")
    parser.add_argument("--target", help="a TVM target (default: the GPU present, else an H100)")
    add_out_of_range_option(parser)


def add_pipeline_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--pipeline",
        "--pass",
        default="fused",
        help="fused (the default), unfused, stock, or a pass or a pipeline of your own, as "
        "FILE.py:NAME or MODULE:NAME",
    )


def add_program_options(parser: argparse.ArgumentParser, timeout: float) -> None:
    add_pipeline_option(parser)
    add = parser.add_argument
    add(
        "--device",
        choices=DEVICES,
        default="auto",
        help="where it runs (default: the GPU if there is one)",
    )
    add(
        "--timeout",
        type=seconds,
        default=timeout,
        metavar="SECONDS",
        help="a longer compile or run is a hang (default: %(default)g)",
    )


def add_checking_options(parser: argparse.ArgumentParser) -> None:
    """What `check` and `reduce` share."""
    add_module_options(parser)
    add_program_options(parser, DEFAULT_TIMEOUT)
    add = parser.add_argument
    add("--function", metavar="NAME", help="the Relax function to run (default: main)")
    add("--inputs", metavar="NPZ", help="arrays for its parameters (default: made to suit)")
    add_size_option(parser, "fix a symbolic extent (default: try several)")
    add("--seed", type=whole, default=0, help="for the inputs that are made (default: 0)")
    add(
        "--aim",
        type=float,
        default=1,
        metavar="FACTOR",
        help="scales the budget for inputs with NaN, negative indices, large sizes and the like; "
        "0 makes none (default: 1)",
    )


def program_options(args: argparse.Namespace) -> dict[str, Any]:
    names = ("pipeline", "device", "target", "seed", "timeout", "out_of_range")
    return {name: vars(args)[name] for name in names}


def checking_options(args: argparse.Namespace) -> dict[str, Any]:
    inputs = {"inputs": args.inputs, "sizes": dict(args.size), "aim": args.aim}
    return program_options(args) | inputs


def checked_module(args: argparse.Namespace) -> tvm.IRModule:
    mod = load_module(args.file)
    return mod if args.function is None else with_entry(mod, args.function)


def refuse_to_overwrite(output: str, *inputs: str | None) -> None:
    for given in filter(None, inputs):
        if os.path.exists(output) and os.path.exists(given) and os.path.samefile(output, given):
            raise UsageError(f"{output} is the input; give the output another name")


def whole(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number from 0 up, not {text!r}")
    return int(text)


def seconds(text: str) -> float:
    try:
        if 0 < (value := float(text)) < LONGEST_TIMEOUT:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected seconds, above 0 and below a million, not {text!r}")


def _size(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name or not size.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"expected NAME=SIZE, such as n=128, not {text!r}")
    return name.strip(), int(size)
