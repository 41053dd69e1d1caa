"""Puts PyTorch's own OpInfo suite through the `torch.compile` backend.

    python tools/opinfo.py results.jsonl --jobs 8             # every op, in float32 and bfloat16
    python tools/opinfo.py results.jsonl 'nn.*' --samples 10  # those that match a pattern
    python tools/opinfo.py results.jsonl --engine reference   # NumPy in place of kernels

Kernels run on the GPU, or else in the emulator. Each verdict is appended to the file as it comes,
and a run skips what the file holds, so it resumes. It exits with 1 on a wrong value or a crash.
"""

from __future__ import annotations

import argparse
import dataclasses
import faulthandler
import fnmatch
import json
import logging
import multiprocessing
import os
import sys
import threading
import time
from collections import Counter, deque
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]

KINDS = ("ours", "pytorch", "wrong", "crash")
FAULTS = KINDS[2:]

#: The arguments of one `judge`, and then its verdict too.
Row = dict[str, Any]


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _set_up() -> list[str]:
    """Gives the names of the ops."""
    from support.opinfo import OPS

    threading.Thread(target=_die_with_parent, daemon=True).start()
    logging.disable(logging.WARNING)
    return sorted(OPS)


def _verdict(case: Row, seconds: float) -> Row:
    import torch
    from support.opinfo import judge

    faulthandler.dump_traceback_later(seconds, exit=True)
    start = time.perf_counter()
    verdict = judge(**{**case, "dtype": getattr(torch, case["dtype"])})
    faulthandler.cancel_dump_traceback_later()
    return {**dataclasses.asdict(verdict), "seconds": round(time.perf_counter() - start, 2)}


class Worker:
    """A process that is replaced when it dies, or when a kernel has spoilt its CUDA context."""

    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.names = self._process.submit(_set_up)

    def judge(self, case: Row, seconds: float) -> Row:
        try:
            verdict = self._process.submit(_verdict, case, seconds).result()
            is_spoilt = "CUDA error" in verdict["details"]
        except Exception as error:
            is_dead = isinstance(error, BrokenProcessPool)
            reason = "its process died, or ran out of time" if is_dead else repr(error)[:300]
            verdict, is_spoilt = {"kind": "crash", "reason": reason}, is_dead or "CUDA" in reason
        if is_spoilt:
            self.close()
            self._start()
        return {**case, **verdict}

    def close(self) -> None:
        self._process.shutdown()


def run(args: argparse.Namespace) -> list[Row]:
    settings = {name: getattr(args, name) for name in ("seed", "count", "engine", "dynamic")}
    lines = args.results.read_text().splitlines() if args.results.exists() else []
    earlier = [row for row in map(json.loads, lines) if settings.items() <= row.items()]
    done = {(row["name"], row["dtype"]): row for row in earlier}
    workers = [Worker() for _ in range(args.jobs)]
    names = workers[0].names.result()
    names = [name for name in names if any(fnmatch.fnmatchcase(name, x) for x in args.patterns)]
    if not names:
        raise SystemExit(f"no op matches {' or '.join(args.patterns)}")
    wanted = [(name, dtype) for dtype in args.dtypes for name in names]
    pending = deque(key for key in wanted if key not in done or done[key]["kind"] in args.again)

    def serve(worker: Worker) -> None:
        while True:
            try:
                name, dtype = pending.popleft()
            except IndexError:
                return worker.close()
            row = worker.judge({"name": name, "dtype": dtype, **settings}, args.timeout)
            done[name, dtype] = row
            with args.results.open("a") as file:
                file.write(json.dumps(row) + "\n")

    with ThreadPoolExecutor(args.jobs) as threads:
        list(threads.map(serve, workers))
    return [done[key] for key in wanted]


def report(rows: list[Row]) -> None:
    for kind in KINDS[1:]:
        for row in rows:
            if row["kind"] == kind:
                print(f"{kind:8}{row['name']} in {row['dtype']}: {row['reason']}")
    for dtype in dict.fromkeys(row["dtype"] for row in rows):
        counts = Counter(row["kind"] for row in rows if row["dtype"] == dtype)
        total = sum(counts[kind] for kind in KINDS)
        parts = ", ".join(f"{counts[kind]} {kind}" for kind in KINDS)
        print(f"{dtype}: {total} ops: {parts} ({counts['ours'] / max(total, 1):.1%} ours)")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", type=Path, help="a file of JSON lines")
    parser.add_argument("patterns", nargs="*", default=["*"], help="of the ops' names")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--seed", type=int, default=0, help="picks the samples and their values")
    parser.add_argument("--samples", dest="count", type=int, default=3, help="at most, of each op")
    parser.add_argument("--engine", choices=("kernels", "reference"), default="kernels")
    parser.add_argument("--dynamic", action="store_true", help="trace with symbolic sizes")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--timeout", type=float, default=300, help="in seconds, for one op")
    parser.add_argument("--again", nargs="+", choices=KINDS, default=[], help="verdicts to redo")
    rows = run(parser.parse_intermixed_args())
    report(rows)
    return int(any(row["kind"] in FAULTS for row in rows))


if __name__ == "__main__":
    sys.exit(main())
