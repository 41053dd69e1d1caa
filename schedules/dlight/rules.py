"""The schedules as dlight rules, for anyone's `ApplyDefaultSchedule`."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import tvm_ffi
from tvm import s_tir, tirx
from tvm.s_tir.dlight.base import ScheduleRule
from tvm.target import Target

from relax_fuse.bridge.walks import written_buffers
from relax_fuse.guard.generated.known_indices import refuse_known_bad_indices
from relax_fuse.ir import dtypes
from relax_fuse.ir.stage import Scatter, SourceOp
from relax_fuse.ir.value import Tensor
from relax_fuse.kinds.kernel import Kernel
from relax_fuse.lift.tir.blocks import Argument, lift
from relax_fuse.lift.tir.expressions import NotLiftable, Symbols, dtype_of
from relax_fuse.lower.kernel_calls import prim_func
from relax_fuse.plan.planner import group_stages
from relax_fuse.target.hardware import Hardware
from relax_fuse.target.options import Options

from ..dispatch import abilities, schedule_together
from .checked_indices import with_checked_indices
from .serial import bind_independent_loops


class _GeneratingRule(ScheduleRule):
    """Regenerates a function from its meaning, if its most demanding kernel is of `kind`.

    It may take several kernels, with temporaries between them. After a rule has declined,
    `reason` says why.
    """

    kind: str

    def __init__(
        self,
        *,
        trap: bool = True,
        tf32: bool = False,
        sm_count: int | None = None,
        guard: bool = True,
    ) -> None:
        self.reason: str | None = None
        self._trap, self._tf32, self._sm_count, self._guard = trap, tf32, sm_count, guard

    def is_target_available(self, target: Target) -> bool:
        return bool(target.kind.name == "cuda")

    def apply(self, func: tirx.PrimFunc, target: Target, _: bool) -> s_tir.Schedule | None:
        if not self.is_target_available(target):
            self.reason = "the target is not CUDA"
            return None
        hardware = Hardware.of(target, self._sm_count)
        try:
            planned = _plan(func, hardware, self._trap)
        except NotLiftable as obstacle:
            self.reason = str(obstacle)
            return None
        self.reason = None if planned.kind == self.kind else f"it needs a {planned.kind} kernel"
        if self.reason:
            return None
        options = Options(hardware, trap=self._trap, tf32=self._tf32, guard=self._guard)
        return s_tir.Schedule(_generate(func, planned, options))


class Pointwise(_GeneratingRule):
    """Elementwise work, gathers and layout changes."""

    kind = "pointwise"


class Row(_GeneratingRule):
    """Reductions, with whatever comes before and after them."""

    kind = "row"


class Gemm(_GeneratingRule):
    """Matrix products, with their operands' producers and their epilogues."""

    kind = "gemm"


class Serial(ScheduleRule):
    """Any other function: loops whose iterations are independent get threads, and the rest run in
    order. It takes anything, so it goes last."""

    def __init__(self, *, trap: bool = True) -> None:
        self._trap = trap

    def apply(self, func: tirx.PrimFunc, target: Target, _: bool) -> s_tir.Schedule | None:
        bound = bind_independent_loops(func) if "gpu" in target.keys else None
        if bound is None:
            return None
        return s_tir.Schedule(with_checked_indices(bound, _name_of(func), trap=self._trap))


@dataclass(frozen=True)
class _Plan:
    params: dict[Tensor, Any]
    kernels: list[Kernel]

    @property
    def kind(self) -> str:
        kinds = {kernel.kind for kernel in self.kernels}
        return next((kind for kind in ("gemm", "row") if kind in kinds), "pointwise")


# The rules are tried in turn on one function, and share its plan.
@functools.lru_cache(maxsize=1)
def _plan(func: tirx.PrimFunc, hardware: Hardware, trap: bool) -> _Plan:
    symbols = Symbols()
    tensors = {
        param: Tensor(param.name, symbols.shape(param.shape), dtype_of(param.dtype))
        for param in func.params
        if isinstance(param.ty, tirx.BufferType)
    }
    arguments: list[Argument] = [tensors.get(p) or symbols.scalar(p) for p in func.params]
    written = written_buffers(func.body)
    outputs = [tensor for param, tensor in tensors.items() if param in written]
    if not outputs:
        raise NotLiftable("it stores to none of its parameters")
    stages = lift(func, arguments, outputs, SourceOp(0, _name_of(func), ""), keeps_outputs=True)
    scatters = [stage.body for stage in stages if isinstance(stage.body, Scatter)]
    if any(x.combine in ("add", "mul") and x.dtype in dtypes.FLOATS for x in scatters):
        raise NotLiftable("atomics would change the order in which it combines floats")
    kernels = group_stages(stages, outputs, abilities(hardware), trap=trap, pinned=outputs).kernels
    return _Plan({tensor: param for param, tensor in tensors.items()}, kernels)


def _name_of(func: tirx.PrimFunc) -> str:
    """A rule is not told the name of a private function, so its last block speaks for it."""
    blocks: list[s_tir.SBlock] = []
    tvm_ffi.structural_walk(func.body, (s_tir.SBlock, blocks.append))
    names = [block.name_hint for block in blocks if block.name_hint != "root"]
    return str(func.attrs.get("global_symbol", names[-1] if names else "a TIR function"))


def _generate(func: tirx.PrimFunc, planned: _Plan, options: Options) -> tirx.PrimFunc:
    for kernel in planned.kernels:
        refuse_known_bad_indices(kernel)
    whole = schedule_together(planned.kind, planned.kernels, planned.params, options)
    built = prim_func(whole, func.params, planned.params)
    # The passes that follow dlight in the stock pipeline insist on a root block.
    root = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", built.body))
    return func.with_body(root).with_attrs(built.attrs)
