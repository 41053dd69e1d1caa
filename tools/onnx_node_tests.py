"""Runs the node tests of the installed `onnx` package, and counts how they end.

    python tools/onnx_node_tests.py results.jsonl --device cuda --jobs 8
    python tools/onnx_node_tests.py results.jsonl --device reference --match 'resize|pad'

A case counts if all of its nodes are of the standard domain, and its inputs and outputs are
tensors, of whatever dtype. It is imported, compiled and run as written. The suite feeds even axes
and shapes at run time, so a case with such `ARGUMENTS` is run again with those as constants, as
exporters write them. Results are compared by ONNX's own rule, with the case's tolerances.

Each case ends as one of `VERDICTS`, and gets a line in the file. Cases that have one are skipped,
so a run can be resumed. The exit status is 1 if any is wrong or crashes.
"""

from __future__ import annotations

import argparse
import copy
import functools
import importlib.util
import json
import re
import sys
import warnings
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner
from onnx.reference import ReferenceEvaluator

from relax_fuse.checker.reference import evaluate
from relax_fuse.checker.workers import Lost, run_tasks
from relax_fuse.errors import UsageError
from relax_fuse.frontend.onnx import STANDARD_DOMAINS, from_onnx
from relax_fuse.frontend.onnx.functions import nested
from relax_fuse.runner import build

VERDICTS = {
    "pass": "right as written, and with its arguments as constants",
    "pass with constants": "right with its arguments as constants, and refused as written",
    "refused": "a UsageError that names one of its ops",
    "disputed": "not the expected values, but those of one of `second_opinions`",
    "wrong": "a wrong value, shape or dtype, in either form",
    "crash": "any other error, a dead process or a hang, in either form",
}
#: The inputs that set an op's axes, sizes or mode, by their names in its schema.
ARGUMENTS = {
    *("axes", "axis", "starts", "ends", "steps", "pads", "repeats", "split", "K", "depth"),
    *("shape", "output_shape", "image_shape", "block_shape", "size", "sizes", "scales", "roi"),
    *("dft_length", "frame_length", "frame_step", "ratio", "training_mode"),
    *("M", "max_output_boxes_per_class"),
}
#: Every input of these is one.
OF_ARGUMENTS_ALONE = ("ConstantOfShape", "MelWeightMatrix", "Range")


@dataclass(frozen=True)
class Case:
    test: Any
    #: The names of the graph's inputs that are arguments.
    arguments: frozenset[str]

    @property
    def ops(self) -> set[str]:
        return {node.op_type for node in nested(self.test.model.graph.node)}


def load_cases() -> tuple[dict[str, Case], int]:
    """Those that count, by name, and the number of all."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        tests = {test.name: test for test in collect_testcases(None)}
    cases = {}
    for name, test in tests.items():
        if _counts(test.model.graph):
            # An op that is expanded into its definition keeps its inputs, and so its arguments.
            whole = tests.get(re.sub(r"_expanded(_ver\d+)?$", "", name), test)
            cases[name] = Case(test, _arguments(whole.model.graph))
    return cases, len(tests)


def _counts(graph: Any) -> bool:
    are_tensors = all(x.type.HasField("tensor_type") for x in [*graph.input, *graph.output])
    return are_tensors and all(node.domain in STANDARD_DOMAINS for node in nested(graph.node))


def _arguments(graph: Any) -> frozenset[str]:
    names = {
        name
        for node in graph.node
        if node.domain in STANDARD_DOMAINS
        for name, formal in zip(node.input, onnx.defs.get_schema(node.op_type).inputs, strict=False)
        if formal.name in ARGUMENTS
        or node.op_type in OF_ARGUMENTS_ALONE
        or (node.op_type, formal.name) == ("Loop", "cond")
    }
    return frozenset(names & {x.name for x in graph.input})


def judge(case: Case, device: str) -> tuple[str, str]:
    """The verdict and its cause. What would be a crash is raised."""
    written = _judge_form(case, frozenset(), device)
    if not case.arguments or written[0] in ("wrong", "disputed"):
        return written
    verdict, cause = _judge_form(case, case.arguments, device)
    if (written[0], verdict) == ("refused", "pass"):
        return "pass with constants", written[1]
    return verdict, cause


def _judge_form(case: Case, constants: frozenset[str], device: str) -> tuple[str, str]:
    ((inputs, outputs),), model = case.test.data_sets, copy.deepcopy(case.test.model)
    feeds = dict(zip((x.name for x in model.graph.input), map(_array, inputs), strict=True))
    for name in sorted(constants):
        model.graph.initializer.append(onnx.numpy_helper.from_array(feeds.pop(name), name))
    try:
        mod = from_onnx(model)
        program = None if device == "reference" else build(mod, device=device)
    except UsageError as error:
        if case.ops.isdisjoint(re.findall(r"\w+", str(error))):
            raise
        return "refused", str(error)
    with np.errstate(all="ignore"):
        result = program(*feeds.values()) if program else evaluate(mod, list(feeds.values()))
    results = list(result) if len(outputs) > 1 else [result]
    expected = list(map(_array, outputs))
    if not (difference := _difference(case, results, expected)):
        return "pass", ""
    for source, values in second_opinions(model, feeds):
        rounded = [x.astype(like.dtype) for x, like in zip(values, expected, strict=True)]
        if not _difference(case, results, rounded):
            return "disputed", f"as {source} gives"
    return "wrong", difference


def _difference(case: Case, results: list[Any], expected: list[Any]) -> str:
    try:
        Runner.assert_similar_outputs(expected, results, case.test.rtol, case.test.atol)
    except AssertionError as error:
        return " ".join(str(error).split())[:400]
    return ""


def second_opinions(model: Any, feeds: dict[str, Any]) -> Iterator[tuple[str, list[Any]]]:
    """Some cases expect what their own graph does not give, or one order of rounding."""
    with np.errstate(all="ignore"):
        yield "ONNX's reference", ReferenceEvaluator(model).run(None, feeds)
    has_halves = any(x.dtype == "float16" for x in feeds.values())
    # In a longer graph, float64 would meet float32 constants.
    if has_halves or len(model.graph.node) == 1:
        narrow, wider = ("float16", "float32") if has_halves else ("float32", "float64")
        wide = copy.deepcopy(model)
        for attribute in (x for node in nested(wide.graph.node) for x in node.attribute):
            if (attribute.name, attribute.i) == ("to", onnx.TensorProto.FLOAT16):
                attribute.i = onnx.TensorProto.FLOAT
        widened = {n: x.astype(wider) if x.dtype == narrow else x for n, x in feeds.items()}
        yield f"ONNX's reference in {wider}", ReferenceEvaluator(wide).run(None, widened)
    if importlib.util.find_spec("onnxruntime"):
        import onnxruntime

        session = onnxruntime.InferenceSession(model.SerializeToString())
        yield "ONNX Runtime", session.run(None, feeds)


def _array(value: Any) -> np.ndarray:
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def shuffled(names: Iterable[str]) -> list[str]:
    """So that any part of a run is a fair sample, which changes little between releases of ONNX."""
    return sorted(names, key=lambda name: (zlib.crc32(name.encode()), name))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", type=Path, help="a file of JSON lines, which is appended to")
    parser.add_argument(
        "--device",
        choices=("auto", "cuda", "emulator", "reference"),
        default="auto",
        help="`reference` compiles nothing: the checker's reference evaluates the imported module",
    )
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--match", default="", help="a regular expression for the cases' names")
    parser.add_argument("--start", type=int, default=0, help="skip so many, in the shuffled order")
    parser.add_argument("--timeout", type=float, default=300, help="in seconds, for each case")
    args = parser.parse_args()

    cases, total = load_cases()
    print(f"onnx {onnx.__version__} has {total} node tests, of which {len(cases)} count")
    chosen = [name for name in shuffled(cases)[args.start :] if re.search(args.match, name)]
    lines = args.results.read_text().splitlines() if args.results.exists() else []
    records = {record["case"]: record for record in map(json.loads, lines)}
    waiting = [cases[name] for name in chosen if name not in records]
    work = functools.partial(judge, device=args.device)
    # A fork could not use CUDA.
    results = run_tasks(work, waiting, jobs=args.jobs, timeout=args.timeout, fresh=True)
    with args.results.open("a", buffering=1) as file:
        for case, result in results:
            name = case.test.name
            verdict, cause = ("crash", result.message) if isinstance(result, Lost) else result
            records[name] = {"case": name, "verdict": verdict, "cause": cause}
            print(json.dumps(records[name]), file=file)
            if verdict in ("wrong", "crash"):
                print(f"{name}: {verdict}: {cause}", flush=True)

    counts = Counter(records[name]["verdict"] for name in chosen)
    for verdict, meaning in VERDICTS.items():
        share = counts[verdict] / max(len(chosen), 1)
        print(f"{counts[verdict]:5} {share:6.1%}  {verdict}: {meaning}")
    return int(bool(counts["wrong"] or counts["crash"]))


if __name__ == "__main__":
    # Under a name by which the workers can import it too.
    sys.exit(importlib.import_module(Path(__file__).stem).main())
