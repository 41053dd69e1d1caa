"""What a check found, as a table and as JSON."""

import json
import math
import textwrap
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from relax_fuse.guard.findings import GuardFinding

from .compare import Comparison
from .localise import Culprit
from .tracebacks import without_plumbing

_MOST_BRANCHES = 6
#: The aims that may decide an output of which the plain inputs say nothing. Others can only fail.
SECOND_TRY, NEVER_FINITE = "new draws", "a result that no input makes finite"


@dataclass(frozen=True)
class Finding:
    """One way in which a program is wrong."""

    program: str
    # "mismatch" (with the reference), "bits" (unlike the unfused program), "compile", "fault"
    # (seen by the emulator), "error" (raised while running), "crash", "hang" or "guard".
    kind: str
    message: str
    sizes: dict[str, int]
    culprit: Culprit | None = None
    details: str = ""
    # The pass that raised, died or hung, or after which the module first computes something else.
    in_pass: str = ""
    # What the inputs were aimed at, unless they were plain or given.
    aim: str = ""

    def __str__(self) -> str:
        at = f" at {_sizes(self.sizes)}" if self.sizes else ""
        at += f" with {self.aim}" if self.aim else ""
        text = f"{self.program}{at}: {self.message}"
        if self.in_pass:
            is_late = self.kind in ("mismatch", "fault")
            text += f"\n  {'first wrong' if is_late else 'in the'} pass: {self.in_pass}"
        return f"{text}\n  first wrong kernel: {self.culprit}" if self.culprit else text


@dataclass(frozen=True)
class Row:
    """One program on one set of inputs."""

    program: str
    sizes: dict[str, int]
    kernels: tuple[str, ...]
    outputs: tuple[Comparison, ...]
    # "ok", "undecided" or the kind of a finding.
    status: str
    aim: str = ""

    @property
    def is_wrong(self) -> bool:
        return self.status not in ("ok", "undecided")


@dataclass(frozen=True)
class Result:
    device: str
    target: str
    pipeline: str
    rows: tuple[Row, ...]
    findings: tuple[Finding, ...]
    # Whether the program under test gave the unfused one's bits; None if either gave no outputs.
    identical: bool | None
    # The `Report` of the program under test, if it is one of ours.
    report: Any = field(default=None, repr=False)
    # What the static guard says of a pipeline that is not ours.
    guarded: tuple[GuardFinding, ...] = ()
    # Kernels that no set of inputs reached: in a branch, or in a function that main does not call.
    not_run: tuple[str, ...] = ()
    # The passes that changed the module, less those that we put around a user's.
    passes: tuple[str, ...] = ()
    # The functions that were called in turn, unless there was only `main` or one in its place.
    calls: tuple[str, ...] = ()
    # Sides of a comparison, a clip or a select that no element reached.
    unreached: tuple[str, ...] = ()
    # Kinds of aimed input that a graph of this size is not given.
    not_aimed: tuple[str, ...] = ()
    # Whether some tensor, an output or not, was too large to judge whole.
    sampled: bool = False

    @property
    def ok(self) -> bool:
        """Whether the verdict is PASS."""
        return self.verdict == "PASS"

    @property
    def decided(self) -> bool:
        """False if most elements of some output, over all sets of inputs, could hide a fault."""
        margins, retried = Counter[tuple[str, str]](), set()
        for row in self.rows:
            for output in row.outputs:
                margin = output.size - 2 * output.undecided
                if not row.aim:
                    margins[row.program, output.output] += margin
                elif row.aim in (SECOND_TRY, NEVER_FINITE) and margin > 0:
                    retried.add((row.program, output.output))
        return all(margins[key] >= 0 or key in retried for key in margins) or bool(self.findings)

    @property
    def verdict(self) -> str:
        return "FAIL" if self.findings else "PASS" if self.decided else "UNDECIDED"

    @property
    def exit_status(self) -> int:
        return {"PASS": 0, "FAIL": 1, "UNDECIDED": 4}[self.verdict]

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        device = "CPU emulator (no GPU used)" if self.device == "emulator" else "GPU"
        lines = [f"device: {device}, compiled for {self.target}"]
        lines += [f"calls: {', '.join(self.calls)}"] if self.calls else []
        lines += ["", *self._table(), ""]
        for finding in self.findings:
            lines.append(str(finding))
            if finding.kind == "compile" and "  File " in (
                kept := without_plumbing(finding.details)
            ):
                lines.append(textwrap.indent(kept, "  "))
        if not self.passes and not self.findings:
            lines.append(f"{self.pipeline} left the module as it was, so this says little of it")
        lines += [f"guard: {finding}" for finding in self.guarded if finding.is_fault]
        if doubtful := dict.fromkeys(f.function for f in self.guarded if not f.is_fault):
            lines.append(f"guard: undecided in {', '.join(doubtful)}; --json says why")
        if self.not_run:
            lines.append(f"not checked, since main never ran them: {', '.join(self.not_run)}")
        return "\n".join([*lines, *self._coverage(), f"{self.verdict}: {self._summary()}"])

    def _coverage(self) -> list[str]:
        more = len(self.unreached) - _MOST_BRANCHES
        unreached = [*self.unreached[:_MOST_BRANCHES], *[f"and {more} more"] * (more > 0)]
        further = [row.sizes for row in self.rows if row.aim]
        largest = {
            name: max(row.sizes.get(name, 0) for row in self.rows)
            for each in further
            for name in each
        }
        lists = {
            "also tried with": dict.fromkeys(row.aim for row in self.rows if row.aim),
            "largest sizes": [f"{name}={size}" for name, size in largest.items()],
            "too large, at this --aim, for": self.not_aimed,
            "no input reached": unreached,
        }
        shown = () if self.findings else lists.items()
        return [f"{title}: {', '.join(items)}" for title, items in shown if items]

    def _table(self) -> list[str]:
        cells = [["sizes", "inputs", "program", "kernels", "max error", "tolerance used"]]
        cells[0] += ["not judged", "result"]
        # A fault that plain inputs show would fill a row for each aim.
        failed = {finding.aim for finding in self.findings}
        for row in self.rows:
            is_deciding = row.aim in ("", SECOND_TRY, NEVER_FINITE)
            if not is_deciding and not (row.is_wrong and row.aim in failed):
                continue
            error = _greatest(output.max_error for output in row.outputs)
            share = _greatest(output.share_of_bound for output in row.outputs)
            unjudged = sum(output.undecided for output in row.outputs)
            cells.append(
                [
                    _sizes(row.sizes),
                    row.aim,
                    row.program,
                    str(len(row.kernels)) if row.outputs else "-",
                    "-" if error is None else f"{error:.3g}",
                    "-" if share is None or share == math.inf else _share(share),
                    f"{unjudged} of {sum(out.size for out in row.outputs)}" if unjudged else "",
                    row.status.upper() if row.is_wrong else row.status,
                ]
            )
        columns = [column for column in zip(*cells, strict=True) if any(column[1:])]
        widths = [max(map(len, column)) for column in columns]
        lines = zip(*columns, strict=True)
        return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]

    def _summary(self) -> str:
        if self.findings:
            wrong = dict.fromkeys(finding.program for finding in self.findings)
            return f"{' and '.join(wrong)} {'is' if len(wrong) == 1 else 'are'} wrong"
        if not self.decided:
            return (
                "a fault could hide in an output that is nowhere finite, or "
                "that rounding may move far; check a smaller part of the graph, or give inputs"
            )
        where = " in a sample of each large tensor, edges included" if self.sampled else ""
        if self.pipeline == "unfused":
            return f"unfused matches the reference{where}"
        bits = ", and are bit-identical" if self.identical else ""
        return f"{self.pipeline} and unfused match the reference{where}{bits}"

    def to_json(self) -> str:
        record = {
            "verdict": self.verdict,
            "ok": self.ok,
            "device": self.device,
            "target": self.target,
            "pipeline": self.pipeline,
            "identical": self.identical,
            "sampled": self.sampled,
            "rows": [asdict(row) for row in self.rows],
            "findings": [asdict(finding) for finding in self.findings],
            "guard": [asdict(finding) for finding in self.guarded],
            "calls": self.calls,
            "not_run": self.not_run,
            "passes": self.passes,
            "unreached": self.unreached,
            "not_aimed": self.not_aimed,
        }
        return json.dumps(portable(record), indent=2, allow_nan=False)


def _greatest(numbers: Iterable[float]) -> float | None:
    return max((number for number in numbers if not math.isnan(number)), default=None)


def _sizes(sizes: dict[str, int]) -> str:
    return " ".join(f"{name}={size}" for name, size in sizes.items())


def _share(share: float) -> str:
    return f"{share:.0%}" if share < 10 else f"{share:.2g}x"


def portable(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become strings."""
    if isinstance(value, dict):
        return {key: portable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [portable(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
