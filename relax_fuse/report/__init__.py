"""What was fused. It is read off the compiled module, where each kernel describes itself."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import tvm
from tvm import relax, tirx

from relax_fuse.bridge.attributes import (
    DECLINED_ATTRIBUTE,
    KIND_ATTRIBUTE,
    OPS_ATTRIBUTE,
    SAVED_ATTRIBUTE,
    SCHEDULES_ATTRIBUTE,
    SERIAL_ATTRIBUTE,
    UNDECIDED_ATTRIBUTE,
)
from relax_fuse.bridge.manifest import MOVE_FUNCTION, Manifest
from relax_fuse.bridge.sizes import spell_bytes
from relax_fuse.bridge.walks import calls_in


@dataclass(frozen=True)
class KernelReport:
    """`kind` is "pointwise", "row", "gemm", "attention", "scatter", "scan", "sort", "topk",
    "draw", "routing", "combine", "collective" for a call of the process group, or "tvm" for a
    kernel that we did not generate.

    `schedules` has more than one entry where symbolic sizes choose among them at run time.
    `undecided` has the kinds of fault that the guard could not rule out, and is None for a kernel
    that was not guarded as it was generated. `bytes_saved` is the memory traffic spared, against
    one kernel for each op; with symbolic sizes it is a formula.
    """

    name: str
    kind: str
    ops: tuple[str, ...]
    schedules: tuple[str, ...] = ()
    undecided: tuple[str, ...] | None = None
    bytes_saved: int | str = 0
    #: The Relax function that launches it.
    function: str = "main"
    #: If one thread runs all of its loops, why.
    serial: str | None = None


@dataclass(frozen=True)
class Declined:
    """The first of `ops` was not fused with the others, or with anything if it stands alone."""

    ops: tuple[str, ...]
    reason: str
    function: str = "main"


@dataclass(frozen=True)
class Report:
    """`kernels` are in launch order: `main` first, and both branches of an `if`.

    `others` are those that we scheduled and no graph launches: a KV cache's, and public PrimFuncs.
    """

    kernels: list[KernelReport]
    declined: list[Declined]
    others: list[KernelReport] = field(default_factory=list)

    def __str__(self) -> str:
        others = ["", "Called by the runtime or by name", *_listed(self.others)]
        return "\n".join([self._by_function(), *(others if self.others else [])])

    def _by_function(self) -> str:
        functions = dict.fromkeys(kernel.function for kernel in self.kernels)
        functions |= dict.fromkeys(declined.function for declined in self.declined)
        if functions.keys() <= {"main"}:
            return self._text()
        return "\n\n".join(f"{name}: {self.of(name)._text()}" for name in functions)

    def of(self, function: str) -> Report:
        """The part that is about one Relax function."""
        kernels = [kernel for kernel in self.kernels if kernel.function == function]
        return Report(kernels, [each for each in self.declined if each.function == function])

    def _text(self) -> str:
        lines = [f"{len(self.kernels)} kernel{'' if len(self.kernels) == 1 else 's'}"]
        savings = [k.bytes_saved for k in self.kernels if isinstance(k.bytes_saved, int)]
        if any(savings) and len(savings) == len(self.kernels):
            lines[0] += f", {spell_bytes(sum(savings))} of memory traffic saved"
        lines += _listed(self.kernels)
        if self.declined:
            lines.append("Not fused")
        for declined in self.declined:
            producer, *readers = declined.ops
            into = f" into {', '.join(readers)}" if readers else ""
            lines.append(f"  {producer}{into}: {declined.reason}")
        return "\n".join(lines)


def _listed(kernels: list[KernelReport]) -> list[str]:
    lines = []
    for number, kernel in enumerate(kernels, 1):
        notes = [f"ops: {', '.join(kernel.ops)}", *kernel.schedules]
        notes += [f"on one thread, as {kernel.serial}"] * bool(kernel.serial)
        notes += [f"saves {spell_bytes(kernel.bytes_saved)}"] if kernel.bytes_saved else []
        lines += [f"{number:3}. {kernel.kind:<9}  {kernel.name}", *(f"       {x}" for x in notes)]
    return lines


def read_report(mod: tvm.IRModule) -> Report:
    report = Report([], [])
    functions = [(var, f) for var, f in mod.functions_items() if isinstance(f, relax.Function)]
    waiting = {str(var.name_hint): func for var, func in functions}

    def visit_function(name: str) -> None:
        if (func := waiting.pop(name, None)) is not None:
            for reason, *ops in func.attrs.get(DECLINED_ATTRIBUTE, []):
                report.declined.append(Declined(tuple(map(str, ops)), str(reason), name))
            for call in calls_in(func):
                visit(call, name)

    def visit(expr: relax.Call, function: str) -> None:
        kernels = _through_process_group(expr)
        is_dps = isinstance(expr.op, tvm.ir.Op) and expr.op.name.startswith("relax.call_tir")
        callee = expr.args[0] if is_dps else expr.op
        if isinstance(callee, tvm.ir.GlobalVar):
            visit_function(callee.name_hint)
            if isinstance(mod[callee], tirx.PrimFunc):
                kernels += describe_kernel(callee.name_hint, mod[callee])
        report.kernels.extend(replace(kernel, function=function) for kernel in kernels)

    for name in ["main", *sorted(waiting)]:
        visit_function(name)
    launched = {kernel.name for kernel in report.kernels}
    for var, func in sorted(mod.functions_items(), key=lambda item: str(item[0].name_hint)):
        if SCHEDULES_ATTRIBUTE in (func.attrs or {}) and var.name_hint not in launched:
            found = describe_kernel(var.name_hint, func)
            report.others.extend(replace(kernel, function="") for kernel in found)
    return report


def _through_process_group(call: relax.Call) -> list[KernelReport]:
    """A collective that no kernel makes, before or after its call has been lowered."""
    callee, arguments = call.op, call.args
    if isinstance(callee, tvm.ir.Op) and callee.name == "relax.call_dps_packed":
        callee, arguments = arguments[0], arguments[1].fields
    if not isinstance(callee, relax.ExternFunc) or callee.global_symbol != MOVE_FUNCTION:
        return []
    name = Manifest.decode(str(arguments[0].value)).op
    return [KernelReport(name, "collective", (f"ccl.{name}",), ("through the process group",))]


def describe_kernel(name: str, func: tirx.PrimFunc) -> list[KernelReport]:
    if func.attrs.get("tirx.is_host_func"):
        return []  # It works out shapes, or refuses a size.
    if KIND_ATTRIBUTE not in func.attrs:
        schedules = tuple(map(str, func.attrs.get(SCHEDULES_ATTRIBUTE, ())))
        serial = str(func.attrs[SERIAL_ATTRIBUTE]) if SERIAL_ATTRIBUTE in func.attrs else None
        return [KernelReport(name, "tvm", (name,), schedules, serial=serial)]
    ops = tuple(map(str, func.attrs.get(OPS_ATTRIBUTE, [name])))
    schedules = tuple(map(str, func.attrs[SCHEDULES_ATTRIBUTE]))
    kinds = func.attrs.get(UNDECIDED_ATTRIBUTE)
    undecided = None if kinds is None else tuple(map(str, kinds))
    saved = func.attrs.get(SAVED_ATTRIBUTE, 0)
    # A kernel whose results are all empty launches nothing.
    return (
        [KernelReport(name, str(func.attrs[KIND_ATTRIBUTE]), ops, schedules, undecided, saved)]
        if schedules
        else []
    )
