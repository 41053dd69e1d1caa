"""A benchmark's results, as a table and as JSON."""

from __future__ import annotations

import dataclasses
import json
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .workloads import SUITES

OURS = "fused"


@dataclass
class Result:
    """One contender on one workload. `correct` is None where it computes something else."""

    microseconds: float | None = None
    spread: float | None = None
    kernels: list[tuple[str, float]] | None = None
    relative_error: float | None = None
    correct: bool | None = None
    error: str | None = None
    #: In a whole model, the part of the time from the product of queries and keys to its use.
    attention_share: float | None = None
    #: For a step of decoding, what the caller waits for each of a run of steps.
    wall_microseconds: float | None = None


@dataclass
class Row:
    """One workload in one dtype. `error` is what stopped all of its contenders."""

    workload: str
    dtype: str
    needed_bytes: int = 0
    flops: int = 0
    results: dict[str, Result] = field(default_factory=dict)
    error: str | None = None

    def microseconds(self, name: str) -> float | None:
        return self.results.get(name, Result()).microseconds

    def speedup(self, peer: str) -> float | None:
        """How many times faster than `peer` ours is."""
        ours, theirs = self.microseconds(OURS), self.microseconds(peer)
        return theirs / ours if ours and theirs else None

    def problems(self) -> list[str]:
        """What fails the run: an error of anyone's, or a wrong result of ours."""
        found = [self.error] if self.error else []
        for name, result in self.results.items():
            if result.error:
                found.append(f"{name}: {result.error}")
            if result.correct is False and name in (OURS, "unfused"):
                found.append(f"{name}: wrong result")
        return found


@dataclass
class Run:
    """Every row of one run, and what it ran on. `copy_bandwidth` is in bytes a second."""

    card: str
    target: str
    versions: dict[str, str]
    copy_bandwidth: float
    rows: list[Row] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not any(row.problems() for row in self.rows)

    @property
    def peers(self) -> list[str]:
        return list(dict.fromkeys(n for row in self.rows for n in row.results if n != OURS))

    def share_of_copy(self, row: Row) -> float | None:
        ours = row.microseconds(OURS)
        return (
            row.needed_bytes / (ours * 1e-6) / self.copy_bandwidth
            if ours and row.needed_bytes
            else None
        )

    def layer_summaries(self) -> list[dict[str, Any]]:
        """The geometric mean and the least of the speedups over the models' layers."""
        summaries = []
        for dtype in dict.fromkeys(row.dtype for row in self.rows):
            rows = [r for r in self.rows if r.dtype == dtype and r.workload in SUITES["layers"]]
            for peer in self.peers:
                ratios = [ratio for row in rows if (ratio := row.speedup(peer))]
                if len(ratios) > 1:
                    mean = statistics.geometric_mean(ratios)
                    figures = {"shapes": len(ratios), "geometric_mean": mean, "least": min(ratios)}
                    summaries.append({"dtype": dtype, "peer": peer, **figures})
        return summaries

    def write_json(self, path: Path) -> None:
        document = dataclasses.asdict(self)
        document["layers"] = self.layer_summaries()
        for row, entry in zip(self.rows, document["rows"], strict=True):
            entry["share_of_copy_bandwidth"] = self.share_of_copy(row)
            entry["speedup_over"] = {n: row.speedup(n) for n in row.results if n != OURS}
            for result in entry["results"].values():
                result["kernel_count"] = len(result["kernels"]) if result["kernels"] else None
        partial = path.with_name(path.name + ".partial")
        partial.write_text(json.dumps(document, indent=1, allow_nan=False) + "\n")
        partial.replace(path)

    def __str__(self) -> str:
        header = ["workload", "dtype", OURS, "bandwidth vs memcpy", "TFLOP/s", *self.peers]
        table = [header, *map(self._cells, self.rows)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = [
            f"{self.card}, {self.target}, memcpy at {self.copy_bandwidth / 1e12:.2f} TB/s",
            f"microseconds [kernels], then how many times faster {OURS} is",
        ]
        for cells in table:
            aligned = [cell.rjust(width) for cell, width in zip(cells, widths, strict=True)]
            lines.append("  ".join([cells[0].ljust(widths[0]), *aligned[1:]]).rstrip())
        lines += [
            "{shapes} layers, {dtype}, against {peer}: "
            "geometric mean {geometric_mean:.3f}x, least {least:.3f}x".format(**summary)
            for summary in self.layer_summaries()
        ]
        for row in self.rows:
            lines += [
                f"{row.workload}, {row.dtype}, {name}: {share:.0%} in attention's core, "
                f"{(1 - share) * result.microseconds:.1f} outside it"
                for name, result in row.results.items()
                if (share := result.attention_share) and result.microseconds
            ]
            lines += [
                f"{row.workload}, {row.dtype}, {name}: {wall:.0f} of wall time"
                for name, result in row.results.items()
                if (wall := result.wall_microseconds)
            ]
            lines += [f"{row.workload}, {row.dtype}: {_gist(text)}" for text in row.problems()]
        return "\n".join(lines)

    def _cells(self, row: Row) -> list[str]:
        ours, share = row.microseconds(OURS), self.share_of_copy(row)
        return [
            row.workload,
            row.dtype,
            "error" if row.error else describe(row, OURS),
            f"{share:.0%}" if share else "",
            f"{row.flops / ours / 1e6:.0f}" if ours and row.flops else "",
            *(describe(row, peer) for peer in self.peers),
        ]


def describe(row: Row, name: str) -> str:
    """One contender's cell of the table."""
    result = row.results.get(name)
    if result is None:
        return ""
    if result.microseconds is None:
        return "error"
    words = ["WRONG"] if result.correct is False else []
    words.append(f"{result.microseconds:.1f}")
    if result.kernels:
        words.append(f"[{len(result.kernels)}]")
    if name != OURS and (ratio := row.speedup(name)):
        words.append(f"{ratio:.2f}x")
    return " ".join(words)


def _gist(text: str) -> str:
    """Compilers' errors run to pages; the JSON has them whole."""
    return " ".join(text.split())[:240]
