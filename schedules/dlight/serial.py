"""Gives a function that cannot be lifted a thread for each of its independent iterations."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from relax_fuse.bridge.attributes import SCHEDULES_ATTRIBUTE, SERIAL_ATTRIBUTE
from relax_fuse.bridge.walks import (
    collect,
    loaded_buffers,
    substitute,
    thread_kinds,
    written_buffers,
)

from .independence import Nest, is_written_before_read

#: In a block. Where a thread has no loop, smaller blocks end faster than a GPU can start them.
_THREADS, _BRIEF_THREADS = 128, 512
_HOST_CALLS = ("tirx.tvm_call_packed", "tirx.tvm_call_cpacked", "tirx.call_extern")
#: A temporary of no more elements than this may become each thread's own.
_MOST_PRIVATE = 256
#: With this many threads, a launch for each step of an outer loop beats one thread for all.
_WORTH_A_LAUNCH = 64


def bind_independent_loops(func: tirx.PrimFunc) -> tirx.PrimFunc | None:
    """None for a function that already has its threads, or that belongs on the host."""
    if not needs_threads(func):
        return None
    binder = _Binder(body := tvm_ffi.structural_map(func.body, (tirx.For, _in_unit_steps)))
    func = _with_opaque_blocks(func.with_body(binder.bound(body)))
    notes = [*map(str, func.attrs.get(SCHEDULES_ATTRIBUTE, ())), *dict.fromkeys(binder.notes)]
    func = func.with_attr(SCHEDULES_ATTRIBUTE, notes)
    return func.with_attr(SERIAL_ATTRIBUTE, binder.serial[0]) if binder.serial else func


def needs_threads(func: tirx.PrimFunc) -> bool:
    """Also true of one whose loops are bound to blocks alone, each of which has one thread."""
    body, kinds = func.body, thread_kinds(func.body)
    calls = {call.op.name for call in collect(tvm.ir.Call, body) if isinstance(call.op, tvm.ir.Op)}
    if func.attrs.get("tirx.is_host_func") or not calls.isdisjoint(_HOST_CALLS):
        return False
    is_launched = any(x.attr_key == "thread_extent" for x in collect(tirx.AttrStmt, body))
    shares = any(x.scope().startswith("shared") for x in _allocated(body))
    is_free = not kinds or (kinds == {"blockIdx"} and not is_launched and not shares)
    return is_free and bool(written_buffers(body))


def _in_unit_steps(loop: tirx.For) -> tirx.For:
    if not isinstance(step := loop.step, tirx.IntImm) or step.value < 1:
        return loop
    var, count = loop.loop_var, (loop.extent + step - 1) // step
    body = substitute(loop.body, {var: loop.min + var * step})
    return tirx.For(var, tirx.const(0, var.ty), count, loop.kind, body, loop.thread_binding)


def _with_opaque_blocks(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """A block with axes may not use a loop that has moved out of it."""
    with tvm.transform.PassContext():
        started = s_tir.transform.LowerInitBlock()(tvm.IRModule({"kernel": func}))
        return s_tir.transform.ConvertBlocksToOpaque()(started)["kernel"]


def _allocated(stmt: Any) -> set[Any]:
    in_blocks = (x for block in collect(s_tir.SBlock, stmt) for x in block.alloc_buffers)
    return {*in_blocks, *(x.buffer for x in collect(tirx.AllocBuffer, stmt))}


class _Binder:
    """`notes` describe its launches, and `serial` says why some have one thread for their loops."""

    def __init__(self, body: Any) -> None:
        self.notes: list[str] = []
        self.serial: list[str] = []
        self._widest: float = 0
        self._body, self._temporaries = body, _allocated(body)
        views = collect(tirx.DeclBuffer, body)
        viewed = {x for view in views for x in (view.buffer, *collect(tirx.Var, view.data))}
        self._has_aliases = not viewed.isdisjoint(written_buffers(body))

    def bound(self, stmt: Any) -> Any:
        """`stmt` as code for the host, which launches its nests."""
        if isinstance(stmt, s_tir.SBlockRealize) and stmt.block.name_hint == "root":
            return _with_body(stmt, self._in_scope(stmt.block.body, stmt.block.alloc_buffers))
        if isinstance(stmt, tirx.SeqStmt):
            return self._in_scope(stmt, [])
        if isinstance(stmt, tirx.IfThenElse) and not loaded_buffers(stmt.condition):
            sides = (x and self.bound(x) for x in (stmt.then_case, stmt.else_case))
            return tirx.IfThenElse(stmt.condition, *sides)
        return self._nest(stmt) if isinstance(stmt, tirx.For) else self._on_one_thread(stmt)

    def _in_scope(self, body: Any, buffers: Sequence[Any]) -> Any:
        parts = list(body.seq) if isinstance(body, tirx.SeqStmt) else [body]
        buffers = [*buffers, *(x.buffer for x in parts if isinstance(x, tirx.AllocBuffer))]
        on_host = [isinstance(x, tirx.AllocBuffer | tirx.DeclBuffer | tirx.Bind) for x in parts]
        for buffer in (x for x in buffers if x.scope() != "global"):
            if sum(buffer in _used(part) for part in parts) > 1 or any(on_host):
                return self._on_one_thread(body, f"its statements share the local {buffer.name}")
        if any(loaded_buffers(x) for x, stays in zip(parts, on_host, strict=True) if stays):
            return self._on_one_thread(body, "its statements share a value from data")
        parts = [x if stays else self.bound(x) for x, stays in zip(parts, on_host, strict=True)]
        return tirx.SeqStmt(parts) if len(parts) > 1 else parts[0]

    def _nest(self, outermost: Any) -> Any:
        if self._has_aliases:
            return self._on_one_thread(outermost, "it stores to memory that has two names")
        nest, loops = Nest(outermost), _perfect_loops(outermost)
        reused = self._reused(outermost, loops[-1].body)
        private = {x for x in _allocated(loops[-1].body) if x.scope() == "local"} | reused
        obstacles = {loop: nest.obstacle(loop, private) for loop in loops}
        parallel = [loop for loop in loops if obstacles[loop] is None]
        reasons = [reason for reason in obstacles.values() if reason]
        if not parallel:
            return self._stepped(outermost, reasons[0])
        names = ", ".join(loop.loop_var.name for loop in parallel)
        self.notes.append(f"a thread for each {names}" + "".join(f"; {x}" for x in reasons[:1]))
        count = math.prod(getattr(loop.extent, "value", math.inf) for loop in parallel)
        self._widest = max(self._widest, count)
        return _on_threads(parallel, _localised(_without(outermost, parallel), reused))

    def _reused(self, nest: Any, body: Any) -> set[Any]:
        """Small temporaries that only `body` uses, and that it fills anew each time."""
        uses, own = _uses(self._body), _uses(body)
        return {
            buffer
            for buffer in (self._temporaries - _allocated(nest)) & written_buffers(body)
            if math.prod(getattr(n, "value", math.inf) for n in buffer.shape) <= _MOST_PRIVATE
            and sum(map(buffer.same_as, uses)) == sum(map(buffer.same_as, own))
            and is_written_before_read(buffer, body)
        }

    def _stepped(self, loop: Any, reason: str) -> Any:
        """A loop that must run in order stays on the host if each of its steps is wide."""
        inner = _Binder(self._body)
        is_local = any(x.scope() != "global" for x in _used(loop))
        if is_local or loaded_buffers([loop.min, loop.extent]):
            return self._on_one_thread(loop, reason)
        body = inner.bound(loop.body)
        if inner._widest < _WORTH_A_LAUNCH:
            return self._on_one_thread(loop, reason)
        self.notes += [f"launched for each {loop.loop_var.name}, as {reason}", *inner.notes]
        self.serial += inner.serial
        self._widest = max(self._widest, inner._widest)
        return _serial_loop(loop, body)

    def _on_one_thread(self, stmt: Any, reason: str = "") -> Any:
        if _has_loops(stmt):
            self.serial.append(reason or "its loops lie within a statement that cannot be split")
        return _on_threads([], stmt)


def _has_loops(stmt: Any) -> bool:
    return bool(collect(tirx.For, stmt) or collect(tirx.While, stmt))


def _uses(stmt: Any) -> list[Any]:
    """The buffer of each load and store."""
    loads, stores = collect(tvm.ir.TensorLoad, stmt), collect(tirx.BufferStore, stmt)
    return [*(load.source for load in loads), *(store.buffer for store in stores)]


def _used(stmt: Any) -> set[Any]:
    return set(_uses(stmt))


def _perfect_loops(stmt: Any) -> list[Any]:
    """The loops that hold all of its work. Plain blocks may come between them."""
    loops = []
    while True:
        if isinstance(stmt, tirx.For):
            loops.append(stmt)
            stmt = stmt.body
        elif isinstance(stmt, s_tir.SBlockRealize) and _is_plain(stmt.block):
            stmt = stmt.block.body
        else:
            return loops


def _is_plain(block: Any) -> bool:
    return block.init is None and not block.alloc_buffers and not block.match_buffers


def _without(stmt: Any, loops: Sequence[Any]) -> Any:
    """The nest less these of its perfect loops."""
    if not loops:
        return stmt
    if isinstance(stmt, s_tir.SBlockRealize):
        return _with_body(stmt, _without(stmt.block.body, loops))
    if stmt.same_as(loops[0]):
        return _without(stmt.body, loops[1:])
    return _serial_loop(stmt, _without(stmt.body, loops))


def _localised(stmt: Any, buffers: set[Any]) -> Any:
    own = {
        x: tirx.decl_buffer(x.shape, x.dtype, x.name, scope="local", layout=None)
        for x in sorted(buffers, key=lambda x: str(x.name))
    }
    block = s_tir.SBlock([], [], [], "private", substitute(stmt, own), None, list(own.values()))
    return s_tir.SBlockRealize([], True, block) if own else stmt


def _with_body(realize: Any, body: Any) -> Any:
    old = realize.block
    parts = old.init, old.alloc_buffers, old.match_buffers, old.annotations
    block = s_tir.SBlock(old.iter_vars, old.reads, old.writes, old.name_hint, body, *parts)
    return s_tir.SBlockRealize(realize.iter_values, realize.predicate, block)


def _serial_loop(loop: Any, body: Any) -> Any:
    return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, body, step=loop.step)


def _unbound(loop: Any) -> Any:
    is_parallel = loop.kind in (tirx.ForKind.THREAD_BINDING, tirx.ForKind.PARALLEL)
    return _serial_loop(loop, loop.body) if is_parallel else loop


def _on_threads(loops: list[Any], body: Any) -> Any:
    block, thread = tirx.Var("block", "int64"), tirx.Var("thread", "int64")
    width = _THREADS if _has_loops(body) else _BRIEF_THREADS
    threads = tirx.IntImm("int64", width if loops else 1)
    position = rest = block * threads + thread
    extents = [tirx.max(loop.extent.astype("int64"), 0) for loop in loops]
    count = functools.reduce(operator.mul, extents, tirx.IntImm("int64", 1))
    values = {}
    for loop in reversed(loops):
        extent = loop.extent.astype("int64")
        digit = rest if loop.same_as(loops[0]) else rest % extent
        values[loop.loop_var] = loop.min + digit.astype(str(loop.loop_var.ty))
        rest = rest // extent
    body = tvm_ffi.structural_map(substitute(body, values), (tirx.For, _unbound))
    body = tirx.IfThenElse(position < count, body, None)
    for var, extent, tag in (
        (thread, threads, "threadIdx.x"),
        (block, tirx.max(tirx.ceildiv(count, threads), 1), "blockIdx.x"),
    ):
        binding = tirx.IterVar(None, tirx.Var(tag, "int64"), tirx.IterVar.ThreadIndex, tag)
        body = tirx.For(
            var, tirx.IntImm("int64", 0), extent, tirx.ForKind.THREAD_BINDING, body, binding
        )
    return body
