"""Names a kernel that is at fault by the ops that it was made from."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .compare import Element
from .reference import Step

# TVM names a kernel after the TOPI functions in it, and some are not named as their ops are.
_TOPI_NAMES = {
    "astype": "cast",
    "concat": "concatenate",
    "flatten": "reshape",
    "gather_elements": "gather",
    "permute_dims": "transpose",
    "leakyrelu": "leaky_relu",
}


@dataclass(frozen=True)
class Culprit:
    kernel: str
    ops: tuple[str, ...]
    # The graph's variable that the kernel computes, and its first wrong element, where known.
    variable: str = ""
    element: Element | None = None

    def __str__(self) -> str:
        text = f"{self.kernel} ({', '.join(self.ops)})" if self.ops else self.kernel
        return f"{text}: in {self.variable}, {self.element}" if self.element else text


def _bare(op: str) -> str:
    return op.rpartition(".")[2]


def _ops_in_name(kernel: str, steps: Sequence[Step]) -> tuple[str, ...]:
    if grouped := {step.variable: step.op for step in steps if step.function == kernel}:
        return tuple(grouped.values())
    ops = {_TOPI_NAMES.get(_bare(step.op), _bare(step.op)): step.op for step in steps}
    names = "|".join(map(re.escape, sorted(ops, key=len, reverse=True)))
    found = re.findall(rf"(?<![^_])({names})\d*(?![^_])", kernel) if ops else []
    return tuple(ops[name] for name in found)


def source_ops(kernel: str, report: Any, steps: Sequence[Step]) -> tuple[str, ...]:
    listed = (k.ops for k in report.kernels if k.name == kernel) if report else iter(())
    return tuple(map(str, next(listed, ()))) or _ops_in_name(kernel, steps)
