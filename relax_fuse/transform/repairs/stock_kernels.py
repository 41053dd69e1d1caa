"""Repairs how TVM's sorts and scans are launched, where a pass ahead of ours has chosen those."""

from __future__ import annotations

import re
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.ir.transform import Pass

from relax_fuse.bridge.walks import collect, substitute

#: What `DispatchSortScan` calls them.
_SORT_OR_SCAN = re.compile(r"(sort|argsort|topk|cumsum|cumprod|gpu_2d_continuous_cumsum)\d*")
#: CUDA's limit on a grid in y and in z.
_MOST_BLOCKS = 65535


def RepairStockKernels() -> Pass:
    def transform(mod: tvm.IRModule, _: Any) -> tvm.IRModule:
        mod = mod.clone()
        for var, func in mod.functions_items():
            if not isinstance(func, tirx.PrimFunc):
                continue
            body = tvm_ffi.structural_map(func.body, (tirx.SeqStmt, _sink_locals))
            if _SORT_OR_SCAN.fullmatch(var.name_hint):
                launches = [(tirx.For, _launch_in_parts), (tirx.AttrStmt, _launch_in_parts)]
                body = tvm_ffi.structural_map(_widen_positions(body), launches, order="pre")
                body = _keep_temporaries_whole(body)
            if not body.same_as(func.body):
                mod[var] = func.with_body(body)
        return mod

    return tvm.transform.module_pass(transform, opt_level=0, name="relax_fuse.RepairStockKernels")


def unless_empty(body: tirx.Stmt, result: tirx.Var) -> tirx.Stmt:
    """TVM launches a grid of no blocks as a grid of one, and its scans divide by their extents."""
    filled = [extent > 0 for extent in result.ty.shape if not isinstance(extent, tirx.IntImm)]
    if not filled:
        return body
    # A loop, as TVM refuses to place a kernel's barriers under an `if`, even one on the host.
    once = tirx.all(*filled).astype("int32")
    loop = tirx.For(tirx.Var("once", "int32"), 0, once, tirx.ForKind.SERIAL, body)
    return s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "unless_empty", loop))


def _is_launch(stmt: Any) -> bool:
    return isinstance(stmt, tirx.AttrStmt) and stmt.attr_key == "thread_extent"


def _is_local(stmt: Any) -> bool:
    return isinstance(stmt, tirx.AllocBuffer) and stmt.buffer.scope() == "local"


def _sink_locals(sequence: tirx.SeqStmt) -> tirx.Stmt:
    """TVM's general scan declares each thread's variables before the launch. They then lie on the
    host's stack, and the kernel is handed pointers that it cannot use."""
    *allocations, launch = sequence.seq
    if not _is_launch(launch) or not all(map(_is_local, allocations)):
        return sequence

    def within(stmt: Any) -> tirx.Stmt:
        if _is_launch(stmt):
            return tirx.AttrStmt(stmt.node, stmt.attr_key, stmt.value, within(stmt.body))
        return tirx.SeqStmt(
            [*allocations, *(stmt.seq if isinstance(stmt, tirx.SeqStmt) else [stmt])]
        )

    return within(launch)


def _thread_axis(stmt: Any) -> tuple[str, tirx.Var, Any] | None:
    """The tag, the variable and the extent of the axis of a launch that `stmt` binds."""
    if _is_launch(stmt):
        return stmt.node.thread_tag, stmt.node.var, stmt.value
    if isinstance(stmt, tirx.For) and stmt.thread_binding is not None:
        return stmt.thread_binding.thread_tag, stmt.loop_var, stmt.extent
    return None


def _with_axis(stmt: Any, extent: Any, body: tirx.Stmt) -> tirx.Stmt:
    if _is_launch(stmt):
        return tirx.AttrStmt(stmt.node, stmt.attr_key, extent, body)
    return tirx.For(stmt.loop_var, stmt.min, extent, stmt.kind, body, stmt.thread_binding)


def _launch_in_parts(launch: Any) -> tirx.Stmt:
    """A grid that may be too long in y or z becomes several, launched in turn.

    Dividing one long x into both axes would serve too, but the simplifier copies those quotients
    into each of a merge's hundreds of indices.
    """
    outer, stmt = [], launch
    while axis := _thread_axis(stmt):
        tag, var, extent = axis
        may_be_long = tvm.sym.Analyzer().const_int_bound(extent).max_value > _MOST_BLOCKS
        if tag in ("blockIdx.y", "blockIdx.z") and may_be_long:
            break
        outer.append((stmt, extent))
        stmt = stmt.body
    else:
        return launch
    part = tirx.Var("part", str(var.ty))
    first = part * _MOST_BLOCKS
    body = substitute(stmt.body, {var: first + var})
    for each, length in reversed([*outer, (stmt, tirx.min(extent - first, _MOST_BLOCKS))]):
        body = _with_axis(each, length, body)
    parts = tirx.ceildiv(extent, _MOST_BLOCKS)
    return tirx.For(part, tirx.const(0, str(var.ty)), parts, tirx.ForKind.SERIAL, body)


def _keep_temporaries_whole(body: tirx.Stmt) -> tirx.Stmt:
    """TVM shrinks a temporary to the indices that it can bound, which with a grid in parts gives
    an empty one a negative size. It leaves alone one whose address is taken."""

    def addresses(buffers: Any) -> list[tirx.Stmt]:
        return [tirx.Evaluate(buffer.data) for buffer in buffers if buffer.scope() == "global"]

    def in_sequence(node: tirx.SeqStmt) -> tirx.Stmt:
        taken = addresses(stmt.buffer for stmt in node.seq if isinstance(stmt, tirx.AllocBuffer))
        return tirx.SeqStmt([*node.seq, *taken]) if taken else node

    def in_block(node: s_tir.SBlock) -> s_tir.SBlock:
        if not (taken := addresses(node.alloc_buffers)):
            return node
        head = node.iter_vars, node.reads, node.writes, node.name_hint
        rest = node.init, node.alloc_buffers, node.match_buffers, node.annotations
        return s_tir.SBlock(*head, tirx.SeqStmt([*taken, node.body]), *rest)

    return tvm_ffi.structural_map(body, [(tirx.SeqStmt, in_sequence), (s_tir.SBlock, in_block)])


def _widen_positions(body: tirx.Stmt) -> tirx.Stmt:
    """TVM's general scan keeps positions in int32. In a row of more than 2^21 elements, those of
    its idle threads wrap around into the row, or to before it."""
    wide = {
        store.buffer: tirx.decl_buffer(store.buffer.shape, "int64", scope="local", layout=None)
        for store in collect(tirx.BufferStore, body)
        if store.buffer.scope() == "local" and _cuts_to_int32(store.value)
    }

    def allocate(node: tirx.AllocBuffer) -> tirx.Stmt:
        return tirx.AllocBuffer(wide[node.buffer]) if node.buffer in wide else node

    def load(node: Any) -> Any:
        return tirx.BufferLoad(wide[node.source], node.indices) if node.source in wide else node

    def store(node: tirx.BufferStore) -> tirx.Stmt:
        if node.buffer not in wide:
            return node
        return tirx.BufferStore(wide[node.buffer], node.value.value, node.indices)

    rewrites = [(tirx.AllocBuffer, allocate), (tvm.ir.TensorLoad, load), (tirx.BufferStore, store)]
    return tvm_ffi.structural_map(body, rewrites)


def _cuts_to_int32(value: Any) -> bool:
    is_cast = isinstance(value, tirx.Cast)
    return is_cast and (str(value.value.ty), str(value.ty)) == ("int64", "int32")
