"""The loop nests of a PrimFunc as stages."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from relax_fuse.ir import dtypes
from relax_fuse.ir.axes import size, spread
from relax_fuse.ir.index import ONE, ZERO, Index, Var
from relax_fuse.ir.node import substitute
from relax_fuse.ir.stage import SourceOp, Stage, inline
from relax_fuse.ir.value import Const, Tensor, Value, cast, const, identity, op, reduce

from .contract import contract
from .expressions import Expressions, NotLiftable, dtype_of
from .searches import Search, guarded_stores

#: What a parameter is given: a tensor, a tensor that holds one known number, or a scalar.
Argument = Tensor | Value | Index

_COMBINERS = {tirx.Add: "add", tirx.Mul: "mul", tirx.Max: "max", tirx.Min: "min"}


def lift(
    func: tirx.PrimFunc,
    arguments: Sequence[Argument],
    outputs: Sequence[Tensor],
    source: SourceOp,
    *,
    approximate: bool = False,
    overwritten: Mapping[int, Tensor] | None = None,
) -> list[Stage]:
    """The stages by which `func`, called on `arguments`, defines `outputs`.

    A tensor whose dtype differs from its parameter's is cast on the way in or out.
    `overwritten` has the outputs that are not arguments, by the position of the one they replace.
    """
    if func.attrs.get("tirx.is_scheduled"):
        raise NotLiftable("it is already scheduled")
    if len(arguments) != len(func.params):
        raise NotLiftable("its call and its parameters differ in number")
    lifter = _Lifter(source, approximate)
    lifter.bind(func.params, arguments, outputs)
    for at, new in (overwritten or {}).items():
        lifter.overwrite(func.params[at], new)
    lifter.statement(func.body)
    if not all(tensor in lifter.stages for tensor in outputs):
        raise NotLiftable("it leaves an output unwritten")
    stages = _fold_temporaries(list(lifter.stages.values()), outputs)
    return (
        [replace(stage, body=contract(stage.body)) for stage in stages] if approximate else stages
    )


class _Lifter:
    def __init__(self, source: SourceOp, approximate: bool) -> None:
        self.stages: dict[Tensor, Stage] = {}
        self._source = source
        self._scope = Expressions({}, approximate=approximate)
        self._unwritten: dict[Any, Tensor] = {}

    def bind(
        self, params: Sequence[Any], arguments: Sequence[Argument], outputs: Sequence[Tensor]
    ) -> None:
        names = self._scope.names
        for param, argument in zip(params, arguments, strict=True):
            if isinstance(argument, Tensor) and argument in outputs:
                self._unwritten[param] = argument
            else:
                names[param] = argument
            if isinstance(argument, Tensor):
                if not isinstance(param.ty, tirx.BufferType) or len(param.strides):
                    raise NotLiftable(f"its parameter {param.name} is not a plain buffer")
                for declared, extent in zip(param.shape, argument.shape, strict=False):
                    if isinstance(declared, tirx.Var):
                        names.setdefault(declared, extent)
        for param, argument in zip(params, arguments, strict=True):
            if isinstance(argument, Tensor) and self._shape(param) != argument.shape:
                raise NotLiftable(f"the shape of {param.name} may differ from its argument's")

    def overwrite(self, param: Any, new: Tensor) -> None:
        """`param` holds its argument until it is written, and then `new`."""
        self._unwritten[param] = new

    def statement(self, stmt: Any) -> None:
        if isinstance(stmt, tirx.SeqStmt):
            for part in stmt.seq:
                self.statement(part)
        elif isinstance(stmt, s_tir.SBlockRealize) and self._is_scope(stmt):
            for buffer in stmt.block.alloc_buffers:
                tensor = Tensor(buffer.name, self._shape(buffer), dtype_of(buffer.dtype))
                self._unwritten[buffer] = tensor
            self.statement(stmt.block.body)
        else:
            self._nest(stmt)

    def _shape(self, buffer: Any) -> tuple[Index, ...]:
        return tuple(map(self._scope.extent, buffer.shape))

    @staticmethod
    def _is_scope(realize: Any) -> bool:
        block = realize.block
        is_plain = not (block.iter_vars or block.match_buffers or block.init is not None)
        return is_plain and _is_true(realize.predicate)

    def _nest(self, stmt: Any) -> None:
        names = self._scope.names
        axes: list[Var] = []
        while isinstance(stmt, tirx.For):
            if stmt.kind == tirx.ForKind.THREAD_BINDING:
                raise NotLiftable("it is already bound to threads")
            if self._scope.index(stmt.min) is not ZERO or stmt.step is not None:
                raise NotLiftable("a loop does not count up from zero")
            extent = self._scope.extent(stmt.extent)
            names[stmt.loop_var] = ZERO if extent is ONE else Var("i", extent)
            axes += [] if extent is ONE else [names[stmt.loop_var]]
            stmt = stmt.body
        initial = None
        if isinstance(stmt, s_tir.SBlockRealize):
            block = stmt.block
            if not _is_true(stmt.predicate) or block.alloc_buffers or block.match_buffers:
                raise NotLiftable("a block has a predicate or buffers of its own")
            for iter_var, position in zip(block.iter_vars, stmt.iter_values, strict=True):
                names[iter_var.var] = self._scope.index(position)
                if names[iter_var.var] not in (ZERO, *axes):
                    raise NotLiftable("its loops are tiled or skewed")
            initial, stmt = block.init, block.body
        if initial is None and self._is_search(axes, stmt):
            self._search(axes, stmt)
        elif initial is None:
            self._elementwise(axes, _sequence(stmt))
        else:
            self._reductions(axes, _sequence(initial), _sequence(stmt))

    def _elementwise(self, axes: list[Var], body: list[Any]) -> None:
        values = []
        for stmt in body:
            if isinstance(stmt, tirx.Bind):
                self._scope.names[stmt.var] = self._scope.value(stmt.value)
                continue
            indices = self._written_indices(stmt)
            if set(axes) - set(indices):
                raise NotLiftable("it writes an element more than once")
            values.append((stmt.buffer, indices, self._scope.value(stmt.value)))
        for definition in values:
            self._define(*definition)

    def _is_search(self, axes: list[Var], stmt: Any) -> bool:
        """Whether all its stores are conditional, and to one element that a loop does not move."""
        first, *others = stores = guarded_stores(stmt)
        if first is stmt or not all(isinstance(store, tirx.BufferStore) for store in stores):
            return False
        indices = list(map(self._scope.index, first.indices))
        return (
            first.buffer not in self._scope.names
            and all(x.buffer.same_as(first.buffer) for x in others)
            and all(list(map(self._scope.index, x.indices)) == indices for x in others)
            and {*indices} - {ZERO} < {*axes}
        )

    def _search(self, axes: list[Var], stmt: Any) -> None:
        store = guarded_stores(stmt)[0]
        indices = self._written_indices(store)
        search = Search.of(stmt, self._scope, dtype_of(store.buffer.dtype))
        over = [axis for axis in axes if axis not in indices]
        place, value = search.last(self._unwritten[store.buffer], indices, over, self._source)
        self.stages[place.tensor] = place
        self._define(store.buffer, indices, value)

    def _reductions(self, axes: list[Var], initial: list[Any], body: list[Any]) -> None:
        bound = {stmt.var: stmt.value for stmt in body if isinstance(stmt, tirx.Bind)}
        updates = [stmt for stmt in body if not isinstance(stmt, tirx.Bind)]
        if len(initial) != len(updates):
            raise NotLiftable("a reduction does not start all that it updates")
        values = []
        for start, update in zip(initial, updates, strict=True):
            indices = self._written_indices(update)
            if self._written_indices(start) != indices or not start.buffer.same_as(update.buffer):
                raise NotLiftable("a reduction does not start all that it updates")
            combine, term = _split_update(update, bound.get(update.value, update.value))
            reduced = [axis for axis in axes if axis not in indices]
            value = self._reduce(combine, reduced, self._scope.value(start.value), term)
            values.append((update.buffer, indices, value))
        for definition in values:
            self._define(*definition)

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

    def _written_indices(self, stmt: Any) -> tuple[Index, ...]:
        if not isinstance(stmt, tirx.BufferStore):
            raise NotLiftable(f"its loops hold a statement of kind {type(stmt).__name__}")
        if stmt.buffer not in self._unwritten:
            raise NotLiftable(f"it overwrites {stmt.buffer.name}")
        indices: list[Index] = []
        for expr, extent in zip(stmt.indices, self._unwritten[stmt.buffer].shape, strict=True):
            index = self._scope.index(expr)
            is_whole_axis = isinstance(index, Var) and index.extent is extent
            if index is ZERO and extent is ONE:
                indices.append(ZERO)
            elif index is not None and is_whole_axis and index not in indices:
                indices.append(index)
            else:
                raise NotLiftable(f"it writes {stmt.buffer.name} at computed positions")
        return tuple(indices)

    def _define(self, buffer: Any, indices: tuple[Index, ...], value: Value) -> None:
        if buffer not in self._unwritten:
            raise NotLiftable(f"it overwrites {buffer.name}")
        tensor = self._scope.names[buffer] = self._unwritten.pop(buffer)
        body = cast(cast(value, dtype_of(buffer.dtype)), tensor.dtype)
        if tensor.size is ZERO:
            body = const(0, tensor.dtype)
        self.stages[tensor] = Stage(tensor, indices, body, (self._source,))


def _is_true(predicate: Any) -> bool:
    return isinstance(predicate, tirx.IntImm) and bool(predicate.value)


def _sequence(stmt: Any) -> list[Any]:
    return list(stmt.seq) if isinstance(stmt, tirx.SeqStmt) else [stmt]


def _split_update(update: Any, value: Any) -> tuple[str, Any]:
    """The combiner and the new term of `buffer[i] = combine(buffer[i], term)`."""
    if type(value) in _COMBINERS:
        for running, term in ((value.a, value.b), (value.b, value.a)):
            if (
                isinstance(running, tvm.ir.TensorLoad)
                and running.source.same_as(update.buffer)
                and tvm_ffi.structural_equal(running.indices, update.indices)
            ):
                return _COMBINERS[type(value)], term
    raise NotLiftable("a reduction is not a sum, product, maximum or minimum")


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
    return reads_in_place and not (producer.reduction or reader.reduction)
