"""The loop nests of a PrimFunc as stages."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tvm import s_tir, sym, tirx

from relax_fuse.bridge.walks import loaded_buffers, thread_kinds, written_buffers
from relax_fuse.ir import dtypes
from relax_fuse.ir.axes import size, spread
from relax_fuse.ir.index import ONE, ZERO, Index, Var
from relax_fuse.ir.node import substitute
from relax_fuse.ir.stage import Scatter, SourceOp, Stage, inline
from relax_fuse.ir.value import TRUE, Const, Tensor, Value, cast, identity, masked, op, reduce

from .buffers import Axes, Buffers, require_own_slices, split_update
from .contract import contract
from .expressions import Expressions, NotLiftable, dtype_of
from .searches import Search, guarded_stores

#: What a parameter is given: a tensor, a tensor that holds one known number, or a scalar.
Argument = Tensor | Value | Index


def lift(
    func: tirx.PrimFunc,
    arguments: Sequence[Argument],
    outputs: Sequence[Tensor],
    source: SourceOp,
    *,
    approximate: bool = False,
    overwritten: Mapping[int, Tensor] | None = None,
    keeps_outputs: bool = False,
) -> list[Stage]:
    """The stages by which `func`, called on `arguments`, defines `outputs`.

    A tensor whose dtype differs from its parameter's is cast on the way in or out.
    `overwritten` has the outputs that are not arguments, by the position of the one they replace.
    An element that it never writes is zero, or with `keeps_outputs` an obstacle.
    """
    if func.attrs.get("tirx.is_scheduled"):
        raise NotLiftable("it is already scheduled")
    if len(arguments) != len(func.params):
        raise NotLiftable("its call and its parameters differ in number")
    if {"blockIdx", "threadIdx"} <= thread_kinds(func.body):
        raise NotLiftable("it is already bound to threads")
    scope = Expressions({}, approximate=approximate)
    lifter = _Lifter(scope, buffers := Buffers(scope, func, source, keeps_outputs))
    lifter.bind(func.params, arguments, outputs)
    for at, new in (overwritten or {}).items():
        lifter.overwrite(func.params[at], new)
    lifter.statement(func.body)
    if not {stage.tensor for stage in buffers.stages}.issuperset(outputs):
        raise NotLiftable("it leaves an output unwritten")
    stages = _fold_temporaries(buffers.stages, outputs)
    return (
        [replace(stage, body=contract(stage.body)) for stage in stages] if approximate else stages
    )


class _Lifter:
    def __init__(self, scope: Expressions, buffers: Buffers) -> None:
        self._scope, self.buffers = scope, buffers
        #: The extent of a buffer, by the simplified form that TVM gives to a loop over it.
        self._extents: dict[Index | None, Index] = {}

    def bind(
        self, params: Sequence[Any], arguments: Sequence[Argument], outputs: Sequence[Tensor]
    ) -> None:
        names = self._scope.names
        for param, argument in zip(params, arguments, strict=True):
            if isinstance(argument, Tensor) and argument in outputs:
                self.buffers.declare(param, argument)
            else:
                names[param] = argument
            if isinstance(argument, Tensor):
                if not _is_plain(param):
                    raise NotLiftable(f"its parameter {param.name} is not a plain buffer")
                for declared, extent in zip(param.shape, argument.shape, strict=False):
                    if isinstance(declared, tirx.Var):
                        names.setdefault(declared, extent)
        for param, argument in zip(params, arguments, strict=True):
            if isinstance(argument, Tensor) and self._shape(param) != argument.shape:
                raise NotLiftable(f"the shape of {param.name} may differ from its argument's")

    def overwrite(self, param: Any, new: Tensor) -> None:
        """`param` holds its argument until it is written, and then `new`."""
        self.buffers.declare(param, new)

    def statement(self, stmt: Any, axes: Axes = (), mask: Value = TRUE) -> None:
        """`axes` are the loops around it, and `mask` is where it runs."""
        if isinstance(stmt, tirx.SeqStmt):
            self._in_turn([(part, mask) for part in stmt.seq], axes)
        elif mask is TRUE and self._is_search(axes, stmt):
            self._search(axes, stmt)
        elif isinstance(stmt, tirx.IfThenElse):
            test = masked(self._scope.condition(stmt.condition), mask)
            sides = [(stmt.then_case, test), (stmt.else_case, op("logical_not", test))]
            taken = [(x, op("logical_and", mask, holds)) for x, holds in sides if x is not None]
            self._in_turn(taken, axes)
        elif isinstance(stmt, tirx.For):
            self.statement(stmt.body, (*axes, *self._loop(stmt)), mask)
        elif isinstance(stmt, s_tir.SBlockRealize):
            self._block(stmt, axes, mask)
        elif isinstance(stmt, tirx.AllocBuffer):
            self.buffers.allocate(stmt.buffer, self._shape(stmt.buffer), axes)
        elif isinstance(stmt, tirx.Bind):
            self._scope.names[stmt.var] = self._scope.scalar(stmt.value)
        elif self.buffers.is_from_data(_as_store(stmt)):
            self.buffers.scatter(stmt, axes, mask)
        else:
            self._store(stmt, axes, mask)

    def _shape(self, buffer: Any) -> tuple[Index, ...]:
        shape = tuple(map(self._scope.extent, buffer.shape))
        for declared, extent in zip(buffer.shape, shape, strict=True):
            self._extents[extent] = extent
            if not isinstance(declared, tirx.IntImm | tirx.Var):
                simplified = self._scope.index(sym.Analyzer().simplify(declared))
                self._extents.setdefault(simplified, extent)
        return shape

    def _in_turn(self, parts: Sequence[tuple[Any, Value]], axes: Axes) -> None:
        """Each part gets the loops around them to itself, which must not change what it reads."""
        touches = []
        for part, mask in parts:
            start = len(self.buffers.touches)
            self.statement(part, axes, mask)
            touches.append(self.buffers.touches[start:])
        require_own_slices(touches, axes)

    def _loop(self, loop: Any) -> Axes:
        if self._scope.index(loop.min) is not ZERO or loop.step is not None:
            raise NotLiftable("a loop does not count up from zero")
        extent = self._scope.extent(loop.extent)
        extent = self._extents.get(extent, extent)
        axes = () if extent is ONE else (Var("i", extent),)
        self._scope.names[loop.loop_var] = axes[0] if axes else ZERO
        return axes

    def _block(self, realize: Any, axes: Axes, mask: Value) -> None:
        block, names = realize.block, self._scope.names
        if not _is_true(realize.predicate) or block.match_buffers:
            raise NotLiftable("a block has a predicate or views of its own")
        for iter_var, position in zip(block.iter_vars, realize.iter_values, strict=True):
            names[iter_var.var] = self._scope.index(position)
            if names[iter_var.var] not in (ZERO, *axes):
                raise NotLiftable("its loops are tiled or skewed")
        for buffer in block.alloc_buffers:
            self.buffers.allocate(buffer, self._shape(buffer), axes)
        if block.init is None:
            return self.statement(block.body, axes, mask)
        if mask is not TRUE:
            raise NotLiftable("a reduction runs under a condition")
        reduced = {names[x.var] for x in block.iter_vars if x.iter_type == x.CommReduce}
        self._reductions(axes, reduced, _sequence(block.init), _sequence(block.body))

    def _store(self, store: tirx.BufferStore, axes: Axes, mask: Value) -> None:
        indices = self.buffers.whole_indices(store)
        if not (reduced := [axis for axis in axes if axis not in indices]):
            value = self._scope.value(store.value)
            return self.buffers.overwrite(store.buffer, indices, value, mask)
        # A sum that is spelled as plain loops.
        if mask is not TRUE or store.buffer not in loaded_buffers(store.value):
            raise NotLiftable("it writes an element more than once")
        combine, term = split_update(store, store.value)
        if self.buffers.reads(store.buffer, [self._scope.value(term)]):
            raise NotLiftable("a reduction reads its own result")
        start = self._scope.value(tirx.BufferLoad(store.buffer, store.indices))
        self.buffers.define(store.buffer, indices, self._reduce(combine, reduced, start, term))

    def _is_search(self, axes: Axes, stmt: Any) -> bool:
        """Whether all its stores are conditional, and to one element that a loop does not move."""
        first, *others = stores = guarded_stores(stmt)
        if first is stmt or not all(isinstance(store, tirx.BufferStore) for store in stores):
            return False
        indices = list(map(self._scope.index, first.indices))
        return (
            self.buffers.is_filled_only_by(stores)
            and all(list(map(self._scope.index, x.indices)) == indices for x in others)
            and {*indices} - {ZERO} < {*axes}
        )

    def _search(self, axes: Axes, stmt: Any) -> None:
        store = guarded_stores(stmt)[0]
        indices = self.buffers.whole_indices(store)
        search = Search.of(stmt, self._scope, dtype_of(store.buffer.dtype))
        over = [axis for axis in axes if axis not in indices]
        self.buffers.define_found(store.buffer, indices, search, over)

    def _reductions(
        self, axes: Axes, declared: set[Index], initial: list[Any], body: list[Any]
    ) -> None:
        bound = {stmt.var: stmt.value for stmt in body if isinstance(stmt, tirx.Bind)}
        updates = [stmt for stmt in body if not isinstance(stmt, tirx.Bind)]
        if len(initial) != len(updates):
            raise NotLiftable("a reduction does not start all that it updates")
        values = []
        for start, update in zip(map(_as_store, initial), map(_as_store, updates), strict=True):
            indices = self.buffers.whole_indices(update)
            if self.buffers.whole_indices(start) != indices or not start.buffer.same_as(
                update.buffer
            ):
                raise NotLiftable("a reduction does not start all that it updates")
            combine, term = split_update(update, bound.get(update.value, update.value))
            reduced = [axis for axis in axes if axis not in indices]
            if set(reduced) != declared - {ZERO}:
                raise NotLiftable("a reduction starts again along a loop that it does not declare")
            if not written_buffers(body).isdisjoint(loaded_buffers([term, start.value])):
                raise NotLiftable("a reduction reads its own result")
            value = self._reduce(combine, reduced, self._scope.value(start.value), term)
            values.append((update.buffer, indices, value))
        for definition in values:
            self.buffers.define(*definition)

    def _reduce(self, combine: str, axes: list[Var], start: Value, expr: Any) -> Value:
        dtype = "uint8" if start.dtype == "bool" else dtypes.widened(start.dtype)
        if combine == "add" and isinstance(expr, tirx.Mul):
            # A dot product rounds neither its products nor its partial sums.
            term = op("mul", *(cast(self._scope.value(side), dtype) for side in (expr.a, expr.b)))
        else:
            term = cast(self._scope.value(expr), dtype)
        if start.free & set(axes):
            raise NotLiftable("a reduction's start depends on its position")
        axis = Var("k", size(axes))
        total = reduce(combine, axis, substitute(term, spread(axis, axes)))
        # TVM starts a float maximum from the lowest finite number, and means minus infinity.
        lowest, highest = dtypes.finite_range(start.dtype)
        neutral = {"max": lowest, "min": highest}.get(combine)
        start_number = start.number if isinstance(start, Const) else None
        if start_number is not None and start_number in (neutral, identity(combine, dtype).number):
            return total
        return op(combine, cast(start, dtype), total)


def _is_plain(param: Any) -> bool:
    is_buffer = isinstance(param.ty, tirx.BufferType)
    return is_buffer and not len(param.strides) and getattr(param.elem_offset, "value", 1) == 0


def _is_true(predicate: Any) -> bool:
    return isinstance(predicate, tirx.IntImm) and bool(predicate.value)


def _sequence(stmt: Any) -> list[Any]:
    return list(stmt.seq) if isinstance(stmt, tirx.SeqStmt) else [stmt]


def _as_store(stmt: Any) -> tirx.BufferStore:
    if not isinstance(stmt, tirx.BufferStore):
        raise NotLiftable(f"its loops hold a statement of kind {type(stmt).__name__}")
    return stmt


def _fold_temporaries(stages: list[Stage], outputs: Sequence[Tensor]) -> list[Stage]:
    """Makes one stage of the elementwise steps in which TVM spells a single op."""
    kept: list[Stage] = []
    for at, stage in enumerate(stages):
        readers = [
            later
            for later in range(at + 1, len(stages))
            if any(use.tensor is stage.tensor for use in stages[later].loads)
        ]
        if stage.tensor in outputs or not all(_in_step(stage, stages[r]) for r in readers):
            kept.append(stage)
            continue
        for reader in readers:
            body = inline(stages[reader].body, {stage.tensor: stage})
            stages[reader] = replace(stages[reader], body=body)
    return kept


def _in_step(producer: Stage, reader: Stage) -> bool:
    uses = [use for use in reader.loads if use.tensor is producer.tensor]
    reads_in_place = all(use.indices == reader.indices for use in uses)
    is_scatter = reader.update or any(isinstance(x.body, Scatter) for x in (producer, reader))
    return reads_in_place and not (producer.reduction or reader.reduction or is_scatter)
