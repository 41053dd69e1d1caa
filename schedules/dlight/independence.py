"""Which loops of a nest may run their iterations in any order, and why the others may not."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from relax_fuse.bridge.walks import collect, loaded_buffers, substitute, written_buffers

_POINTERS = ("tirx.buffer_data", "tirx.address_of", "tirx.tvm_access_ptr")


@dataclass(frozen=True)
class _Access:
    buffer: Any
    #: In terms of the nest's loops.
    indices: Sequence[Any]
    writes: bool
    #: The loops along which its block declares that its instances are independent.
    spatial: frozenset[Any]


class Nest:
    """A loop with all that it holds."""

    def __init__(self, outermost: Any) -> None:
        self._loops = {loop.loop_var: loop for loop in collect(tirx.For, outermost)}
        self._values: dict[Any, Any] = {}
        self._accesses: list[_Access] = []
        self._analyzer = tvm.sym.Analyzer()
        self._visit(outermost, frozenset())
        calls = (getattr(call.op, "name", "") for call in collect(tvm.ir.Call, outermost))
        has_views = any(block.match_buffers for block in collect(s_tir.SBlock, outermost))
        self._hides_accesses = has_views or any(name in _POINTERS for name in calls)

    def obstacle(self, loop: Any, private: set[Any]) -> str | None:
        """Why `loop` cannot be moved to the outside of the nest and run in parallel.

        Each iteration would have its own copy of the `private` buffers.
        """
        name, bounds = loop.loop_var.name, self._expanded([loop.min, loop.extent])
        if loop.step is not None or loaded_buffers(bounds) or self._loops_in(bounds):
            return f"the bounds of the loop over {name} are not known at launch"
        if loop.thread_binding is not None:
            return None
        if self._hides_accesses:
            return "it reaches memory through a pointer or a view"
        for buffer in sorted(written_buffers(loop.body) - private, key=lambda x: str(x.name)):
            accesses = [x for x in self._accesses if x.buffer.same_as(buffer)]
            stores = [x for x in accesses if x.writes]
            accesses = [x for x in accesses if not all(self._are_apart(x, y) for y in stores)]
            if self._has_own_slice(loop, accesses) or self._is_declared_apart(loop, accesses):
                continue
            if all(access.writes for access in accesses):
                return f"two iterations over {name} may store to one element of {buffer.name}"
            return f"an iteration over {name} may read what another stored to {buffer.name}"
        return None

    def _visit(self, stmt: Any, spatial: frozenset[Any]) -> None:
        def block(realize: s_tir.SBlockRealize) -> tvm_ffi.WalkResult:
            inner = set(spatial)
            for axis, value in zip(realize.block.iter_vars, realize.iter_values, strict=True):
                self._visit(value, spatial)
                self._values[axis.var] = value = self._expanded(value)
                inner |= self._loops_in(value) if axis.iter_type == axis.DataPar else set()
            for part in (realize.predicate, realize.block.init, realize.block.body):
                self._visit(part, frozenset(inner))
            return tvm_ffi.WalkResult.SKIP

        def bind(binding: Any) -> None:
            self._values[binding.var] = self._expanded(binding.value)

        def access(buffer: Any, indices: Any, writes: bool) -> None:
            self._accesses.append(_Access(buffer, self._expanded(indices), writes, spatial))

        visits = [
            (s_tir.SBlockRealize, block),
            (tirx.Bind, bind),
            (tirx.Let, bind),
            (tirx.BufferStore, lambda store: access(store.buffer, store.indices, True)),
            (tvm.ir.TensorLoad, lambda load: access(load.source, load.indices, False)),
        ]
        tvm_ffi.structural_walk(stmt, visits, order="pre")

    def _expanded(self, exprs: Any) -> Any:
        return substitute(exprs, self._values)

    def _loops_in(self, exprs: Any) -> set[Any]:
        return {var for var in collect(tirx.Var, exprs) if var in self._loops}

    def _has_own_slice(self, loop: Any, accesses: Sequence[_Access]) -> bool:
        """Whether all of them share an index from which the iteration can be told."""
        for first, *others in zip(*(access.indices for access in accesses), strict=True):
            if all(tvm_ffi.structural_equal(first, x) for x in others) and self._tells(first, loop):
                return True
        return False

    def _tells(self, index: Any, loop: Any) -> bool:
        """It does if loops make it as digits make a number."""
        variables = list(self._loops_in(index))
        if loop.loop_var not in set(variables) or loaded_buffers(index):
            return False
        *weights, _ = tvm.sym.detect_linear_equation(index, variables) or [None]
        digits, span = dict(zip(variables, weights, strict=False)), tirx.const(0, "int64")
        digits = {var: self._magnitude(weight) for var, weight in digits.items()}
        while digits:
            # Lower digits must not reach the next one's weight.
            lowest = min(digits, key=lambda var: getattr(digits[var], "value", float("inf")))
            weight, extent = digits.pop(lowest), self._expanded(self._loops[lowest].extent)
            is_ragged = self._loops_in([extent, self._expanded(self._loops[lowest].min)])
            if (is_ragged and len(variables) > 1) or not self._analyzer.can_prove(weight > span):
                return False
            span += weight * (extent.astype("int64") - 1)
        return bool(weights)

    def _magnitude(self, weight: Any) -> Any:
        weight = self._analyzer.simplify(weight.astype("int64"))
        return tirx.const(abs(weight.value), "int64") if isinstance(weight, tirx.IntImm) else weight

    def _is_declared_apart(self, loop: Any, accesses: Sequence[_Access]) -> bool:
        """A block that stores where data says, along a spatial axis, vouches for that data."""
        return all(
            x.writes and loop.loop_var in x.spatial and loaded_buffers(x.indices) for x in accesses
        ) and all(itertools.starmap(self._are_apart, itertools.combinations(accesses, 2)))

    def _are_apart(self, first: _Access, second: _Access) -> bool:
        """Whether they differ in an index that stays the same throughout the nest."""
        return any(
            not (self._loops_in(pair) or loaded_buffers(pair))
            and self._analyzer.can_prove(tirx.NE(*(x.astype("int64") for x in pair)))
            for pair in map(list, zip(first.indices, second.indices, strict=True))
        )


def is_written_before_read(buffer: Any, body: Any) -> bool:
    """Whether `body` fills all of `buffer`, which has a static shape, before it reads any."""
    unwritten = set(itertools.product(*(range(extent.value) for extent in buffer.shape)))
    for part in _in_order(body):
        if not unwritten or buffer in loaded_buffers(part):
            break
        extents: dict[Any, int | None] = {}
        while (inner := _unconditional_body(part, extents)) is not None:
            part = inner
        if isinstance(part, tirx.BufferStore) and part.buffer.same_as(buffer):
            ranges = [
                [x.value] if isinstance(x, tirx.IntImm) else range(extents.pop(x, None) or 0)
                for x in part.indices
            ]
            unwritten -= set(itertools.product(*ranges) if all(extents.values()) else ())
    return not unwritten


def _in_order(stmt: Any) -> list[Any]:
    if isinstance(stmt, tirx.SeqStmt):
        return [each for part in stmt.seq for each in _in_order(part)]
    is_block = isinstance(stmt, s_tir.SBlockRealize) and stmt.block.init is None
    is_certain = is_block and getattr(stmt.predicate, "value", False)
    return _in_order(stmt.block.body) if is_certain else [stmt]


def _unconditional_body(stmt: Any, extents: dict[Any, int | None]) -> Any:
    """Notes, for a variable that runs from zero, how far."""
    if isinstance(stmt, tirx.For) and getattr(stmt.min, "value", 1) == 0 and stmt.step is None:
        extents[stmt.loop_var] = getattr(stmt.extent, "value", None)
        return stmt.body
    if isinstance(stmt, s_tir.SBlockRealize) and getattr(stmt.predicate, "value", False):
        for axis, value in zip(stmt.block.iter_vars, stmt.iter_values, strict=True):
            extents[axis.var] = extents.pop(value, None)
        return stmt.block.body
    return None
