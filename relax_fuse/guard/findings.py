"""What the guard reports."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import tvm_ffi

Kind = Literal["indirect", "selection", "unread", "unwritten", "race", "overrun", "overtaken"]


@dataclass(frozen=True)
class GuardFinding:
    """A fault if `is_fault`; otherwise a question that the guard could not decide."""

    kind: Kind
    function: str
    buffer: str
    expression: str
    message: str
    is_fault: bool = True

    def __str__(self) -> str:
        verdict = "fault" if self.is_fault else "undecided"
        return f"{verdict} in {self.function}: {self.expression}: {self.message} [{self.kind}]"


# Unregistered, it would come out of a pass as a plain RuntimeError.
@tvm_ffi.register_error
class GuardError(RuntimeError):
    """A schedule has changed what a kernel computes. The message has a line for each fault."""


def raise_on_faults(findings: Iterable[GuardFinding]) -> None:
    if faults := [str(finding) for finding in findings if finding.is_fault]:
        raise GuardError("\n".join(faults))


def distinct(findings: Iterable[GuardFinding]) -> list[GuardFinding]:
    """One finding of each kind for a buffer, faults first."""
    kept: dict[tuple[str, str], GuardFinding] = {}
    for finding in sorted(findings, key=lambda finding: not finding.is_fault):
        kept.setdefault((finding.kind, finding.buffer), finding)
    return list(kept.values())
