"""A module on which a pipeline fails, and what it means to fail in the same way."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm.target import Target

from ..driver import screen
from ..result import Finding, Result
from ..trials import Trial

# What is in brackets or quotes, and words with a digit or an underscore in them.
_PARTICULARS = r"""\(.*\)|\[.*\]|'.*'|".*"|-?\b\w*[\d_]\w*"""
_SYMPTOM_WORDS = 12


@dataclass(frozen=True)
class Failure:
    mod: tvm.IRModule
    inputs: Sequence[Any]
    target: Target
    finding: Finding

    @property
    def symptom(self) -> str:
        """What stays the same as a module shrinks: the finding, less its names and numbers."""
        finding = self.finding
        if finding.kind in ("mismatch", "bits"):
            malformed = re.search(r"has (shape|dtype)", finding.message)
            return f"{finding.program} {finding.kind}" + (f": {malformed[1]}" if malformed else "")
        if finding.kind == "guard":
            return f"{finding.program} guard: {finding.details.split()[-1]}"
        message = re.sub(r"^(kernel|function) .*?: ", "", finding.message)
        if finding.kind == "fault":
            message = re.split(r" of | at | or |[,:;]", message)[0]
        words = re.sub(_PARTICULARS, "*", message).split()[:_SYMPTOM_WORDS]
        where = f" in {re.split('[ ,;]', finding.in_pass)[0]}" if finding.in_pass else ""
        where *= finding.kind != "fault"  # Only a full check says which pass made that.
        return f"{finding.program} {finding.kind}{where}: {' '.join(words)}"


@dataclass(frozen=True)
class Subject:
    """The pipeline under test, and where its programs run: "cuda" or "emulator"."""

    pipeline: Any
    device: str
    timeout: float
    isolate: bool = True
    #: Whether a fault that only the static guard sees is a failure.
    guard: bool = False
    out_of_range: str = "trap"

    def test(
        self,
        mod: tvm.IRModule,
        input_sets: Sequence[Sequence[Any] | Trial],
        target: Target,
        lean: bool = True,
    ) -> tuple[Result, Failure | None]:
        result = screen(
            mod,
            input_sets,
            pipeline=self.pipeline,
            device=self.device,
            target=target,
            isolate=self.isolate,
            timeout=self.timeout,
            guard=self.guard,
            out_of_range=self.out_of_range,
            lean=lean,
        )
        if not result.findings:
            return result, None
        finding = next((f for f in result.findings if f.program != "unfused"), result.findings[0])
        statuses = [row.status for row in result.rows if row.program == finding.program]
        failing = 0 if finding.kind == "guard" else statuses.index(finding.kind)
        inputs = input_sets[failing]
        inputs = inputs.inputs if isinstance(inputs, Trial) else inputs
        return result, Failure(mod, inputs, target, finding)

    def diagnosed(self, failure: Failure) -> Failure:
        """`failure` with its first wrong pass and kernel, which take too long for each try."""
        if failure.finding.kind not in ("mismatch", "fault"):
            return failure
        _, again = self.test(failure.mod, [failure.inputs], failure.target, lean=False)
        return again if again and again.symptom == failure.symptom else failure
