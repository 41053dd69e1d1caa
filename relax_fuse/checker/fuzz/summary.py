"""What a run of the fuzzer found, as text and as JSON."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import asdict, dataclass, field


def _some(seeds: list[int]) -> str:
    return ", ".join(map(str, seeds[:8])) + (", ..." if len(seeds) > 8 else "")


@dataclass
class FailureGroup:
    """Failures that look alike. `message`, `ops` and `script` are those of the smallest."""

    symptom: str
    seeds: list[int]
    message: str
    ops: list[str]
    script: str | None = None
    is_reduced: bool = False
    details: str = ""
    in_pass: str = ""

    @property
    def is_silent(self) -> bool:
        """Whether a user would get a wrong answer, which is worse than an exception."""
        return self.symptom.split()[1].rstrip(":") in ("mismatch", "bits", "fault")

    def __str__(self) -> str:
        lines = [f"{self.symptom} ({len(self.seeds)} graph{'s' * (len(self.seeds) > 1)})"]
        lines += [f"seeds: {_some(self.seeds)}", self.message]
        if self.in_pass:
            lines.append(f"pass: {self.in_pass}")
        if self.ops:
            lines.append(f"{'reduced to' if self.is_reduced else 'ops:'} {', '.join(self.ops)}")
        return "\n    ".join([*lines, *([self.script] if self.script else [])])


@dataclass
class Summary:
    pipeline: str
    device: str
    first_seed: int
    checked: int = 0
    failed: int = 0
    #: Graphs that passed, but in which a fault could have hidden within the rounding errors.
    undecided: int = 0
    undecided_seeds: list[int] = field(default_factory=list)
    #: Graphs that the passes under test left as they were.
    unchanged: int = 0
    seconds: float = 0.0
    #: How many graphs were compiled for each architecture, and held each op or kind of kernel.
    targets: Counter[str] = field(default_factory=Counter)
    ops: Counter[str] = field(default_factory=Counter)
    kernels: Counter[str] = field(default_factory=Counter)
    groups: list[FailureGroup] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.failed

    def __str__(self) -> str:
        device = "the CPU emulator" if self.device == "emulator" else "the GPU"
        lines = [f"{number:3}. {group}\n" for number, group in enumerate(self.groups, 1)]
        lines.append(
            f"{self.checked} graphs from seed {self.first_seed}, {self.pipeline}, on {device}, "
            f"in {self.seconds:.0f} s; {len(self.ops)} different ops"
        )
        for name, counts in (("targets", self.targets), ("kernels", self.kernels)):
            if counts:
                lines.append(f"{name}: {', '.join(f'{n} {k}' for k, n in counts.most_common())}")
        if self.unchanged:
            lines.append(f"{self.pipeline} left {self.unchanged} of the graphs as they were")
        if self.undecided:
            lines.append(f"undecided: seeds {_some(sorted(self.undecided_seeds))}")
        if self.ok:
            return "\n".join([*lines, f"PASS: no graph failed; {self.undecided} undecided"])
        return "\n".join([*lines, f"FAIL: {self.failed} failed, in {len(self.groups)} group(s)"])

    def to_json(self) -> str:
        groups = [asdict(group) for group in self.groups]
        return json.dumps({"ok": self.ok, **vars(self), "groups": groups}, indent=2)
