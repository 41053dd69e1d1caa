"""Compiles a module's kernels to functions that allocate nothing, and leaves its graph as Relax."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import tvm
import tvm_ffi
from tvm import relax, s_tir, tirx
from tvm.target import Target

from relax_fuse import emulator
from relax_fuse.pipeline import legalize_passes
from relax_fuse.report import read_report
from relax_fuse.target.options import machine_code_for, resolve_target
from relax_fuse.threads import compiling
from relax_fuse.transform.cached import Recipe, run_cached
from relax_fuse.transform.require_shapes import RequireShapes
from relax_fuse.waiting import showing

from .libraries import build_cached

#: Ours, and the one that `TORCH_LOGS=fusion` turns on.
_LOGS = (
    (logging.getLogger("relax_fuse"), logging.INFO),
    (torch._logging.getArtifactLogger("torch._dynamo.relax_fuse", "fusion"), logging.DEBUG),
)


@dataclass(frozen=True)
class CompiledKernel:
    """`launch` takes a value for each of `params`, and then a tensor for each of `scratch`."""

    params: list[tirx.Var]
    scratch: list[tirx.Var]
    launch: Callable[..., None]


@dataclass(frozen=True)
class Lowered:
    """Relax functions whose every op is a call of one of `kernels`, or only renames a value."""

    functions: dict[str, relax.Function]
    kernels: dict[str, CompiledKernel]
    device: torch.device


@compiling()
def compile_kernels(recipe: Recipe, device: torch.device, options: Mapping[str, Any]) -> Lowered:
    """The kernels take tensors on `device`; on the CPU, they are emulated."""
    is_emulated = device.type == "cpu"
    target = resolve_target(None if is_emulated else Target.from_device(tvm.cuda(device.index)))
    if not is_emulated:
        options = {"sm_count": tvm.cuda(device.index).multi_processor_count, **options}
    with showing("relax_fuse: fusing a graph"):
        mod = RequireShapes()(
            run_cached(legalize_passes(target, **options), recipe, target, **options)
        )
    for log, level in _LOGS:
        if log.isEnabledFor(level):
            log.log(level, "%s", read_report(mod))
    named = {var.name_hint: func for var, func in mod.functions_items()}
    plain = {name: func for name, func in named.items() if isinstance(func, tirx.PrimFunc)}
    lifted = {n: _without_workspaces(f).with_attr("global_symbol", n) for n, f in plain.items()}
    with showing(f"relax_fuse: compiling {len(lifted)} kernels"):
        library = _build(tvm.IRModule(lifted), target, is_emulated) if lifted else None
    kernels = {
        name: CompiledKernel(
            list(func.params),
            list(lifted[name].params)[len(func.params) :],
            library.get_function(name, query_imports=True),
        )
        for name, func in plain.items()
        if library is not None
    }
    return Lowered({n: f for n, f in named.items() if n not in plain}, kernels, device)


def _build(mod: tvm.IRModule, target: Target, is_emulated: bool) -> tvm_ffi.Module:
    if is_emulated:
        return emulator.build(mod, target).module
    with machine_code_for(target):
        return build_cached(mod, target)


def _without_workspaces(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Makes parameters of the buffers for which TVM would go to its own pool, as its sorts do."""
    workspaces: list[tirx.Var] = []

    def note(*buffers: tirx.Var) -> None:
        workspaces.extend(buffer for buffer in buffers if buffer.scope() == "global")

    def outside_kernels(is_launch: bool) -> tvm_ffi.WalkResult | None:
        return tvm_ffi.WalkResult.SKIP if is_launch else None

    visits = [
        (tirx.AttrStmt, lambda stmt: outside_kernels(stmt.attr_key == "thread_extent")),
        (tirx.For, lambda loop: outside_kernels(loop.thread_binding is not None)),
        (tirx.AllocBuffer, lambda stmt: note(stmt.buffer)),
        (s_tir.SBlock, lambda block: note(*block.alloc_buffers)),
    ]
    tvm_ffi.structural_walk(func.body, visits, order="pre")
    if not workspaces:
        return func
    lifted = set(workspaces)

    def statement(stmt: tirx.AllocBuffer) -> tirx.Stmt:
        return tirx.Evaluate(0) if stmt.buffer in lifted else stmt

    def block(old: s_tir.SBlock) -> s_tir.SBlock:
        kept = [buffer for buffer in old.alloc_buffers if buffer not in lifted]
        head = old.iter_vars, old.reads, old.writes, old.name_hint, old.body, old.init
        return s_tir.SBlock(*head, kept, old.match_buffers, old.annotations)

    body = tvm_ffi.structural_map(func.body, [(tirx.AllocBuffer, statement), (s_tir.SBlock, block)])
    return tirx.PrimFunc([*func.params, *workspaces], body, func.ret_type, func.attrs)
