"""Writes a launch that is one call of a hand-written kernel, and the hooks that it is given."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from relax_fuse.emit.emitter import Emitter, Given
from relax_fuse.emit.launch import Launch, when
from relax_fuse.emit.spelling import INT32_LIMIT, Parameters, c_type, index_type, string_literal
from relax_fuse.ir import dtypes
from relax_fuse.ir.index import ONE, ZERO, Index, Var, as_index, at_most, extremum
from relax_fuse.ir.node import Node, Rewriter
from relax_fuse.ir.ordering import Ranked
from relax_fuse.ir.value import (
    FALSE,
    TRUE,
    Tensor,
    Value,
    cast,
    const,
    keeping_lookups,
    less,
    lookup,
)
from relax_fuse.kinds.ordering import OrderingKernel, SortKernel
from relax_fuse.kinds.pointwise import PointwiseKernel
from relax_fuse.target.options import Options

from ..pointwise import schedule_pointwise


class Call:
    """Its methods return the C++ for an argument. The hooks are those of rows.cuh."""

    def __init__(self, kernel: OrderingKernel, written: Sequence[Tensor]) -> None:
        self._kernel = kernel
        self._emitter = Emitter(Parameters(list(written)))

    def tensor(self, tensor: Tensor | None) -> str:
        return "nullptr" if tensor is None else self._emitter.parameters.tensor(tensor)

    def number(self, index: Index, type_name: str = "int") -> str:
        self._emitter.compute(index)
        return f"{type_name}({self._emitter.text(index)})"

    def length(self) -> str:
        """That of a row, once it is known to be one that the kernels can count."""
        length, emitter = self._kernel.length, self._emitter
        if length.hi > INT32_LIMIT:
            name, last = string_literal(self._kernel.ops[-1].name), self.number(length - 1, "i64")
            emitter.line(f"check_index<i64>({name}, {last}, {INT32_LIMIT}, true);")
        return self.number(length)

    def of_row(self, name: str, value: Value) -> str:
        (row,) = self._kernel.axes
        return self._function(name, value, row=row)

    def element(self, term: Value | None = None, name: str = "element") -> str:
        """Of the kernel's own term, or of another over its axes."""
        kernel = self._kernel
        axes = {"row": kernel.axes[0], "place": kernel.ordered[0].axis}
        return self._function(name, term or kernel.term, **axes)

    def sink(self) -> str:
        """Makes the kernel's stores."""
        kernel, emitter = self._kernel, self._emitter
        (row,), position = kernel.axes, kernel.ordered[0].position
        count, length, dtype = kernel.count, kernel.length, kernel.term.dtype
        with self._sink(dtype, count) as (own_row, rank), ExitStack() as stack:
            if not at_most(length, count):
                emitter.line(f"if (rank >= {self.number(count)}) return;")
            if position.free and not at_most(count, length):
                end = f"rank == {self.number(length - 1)} ? {self.number(count)} : rank + 1"
                stack.enter_context(emitter.block(f"for (int end = {end}; rank < end; ++rank) {{"))
            mapping: dict[Node, Node] = {row: own_row, **dict.fromkeys(position.free, rank)}
            for node in kernel.ordered:
                is_value = isinstance(node, Ranked) and not node.is_place
                given = self._given(dtype, "value") if is_value else self._given("int32", "place")
                mapping[node] = cast(given, node.dtype)
            for store in kernel.rewritten(Rewriter(mapping)).stores:
                emitter.store(store.tensor, store.offset, store.value)
        return "sink"

    def sink_to(self, values: Tensor, places: Tensor | None = None) -> str:
        """Stores whole rows to scratch."""
        length = self._kernel.length
        with self._sink(values.dtype, length) as (row, rank):
            for tensor, name in ((values, "value"), (places, "place")):
                if tensor:
                    self._emitter.store(
                        tensor, row * length + rank, self._given(tensor.dtype, name)
                    )
        return "sink"

    def make(self, function: str, *arguments: str) -> None:
        self._emitter.line(f"{function}({', '.join(arguments)});")

    def launch(self, schedule: str, header: str, blocks: Index, threads: int) -> Launch:
        parameters = self._emitter.parameters
        return Launch(
            schedule,
            parameters,
            self._emitter.lines,
            blocks,
            threads,
            headers=(f"ordering/{header}",),
            # Left to itself, ptxas may spill registers to fit one more block.
            blocks_per_sm=1,
            scratch=tuple(x for x in parameters.outputs if x not in self._kernel.outputs),
        )

    def _given(self, dtype: str, name: str) -> Given:
        given = Given(dtype, ())
        self._emitter.provide(given, f"(&{name})", (), ZERO)
        return given

    def _function(self, name: str, value: Value, **axes: Var) -> str:
        emitter = self._emitter
        signature = ", ".join(f"{index_type(axis)} {own}" for own, axis in axes.items())
        with emitter.block(f"const auto {name} = [=]({signature}) {{", "};"):
            mapping = {axis: emitter.argument(own, axis.extent) for own, axis in axes.items()}
            emitter.compute(placed := Rewriter(mapping)(value))
            emitter.line(f"return {c_type(value.dtype)}({emitter.text(placed)});")
        return name

    @contextmanager
    def _sink(self, dtype: str, count: Index) -> Iterator[tuple[Var, Var]]:
        emitter, rows = self._emitter, self._kernel.axes[0].extent
        signature = f"{index_type(rows)} row, {index_type(count)} rank, {c_type(dtype)} value"
        with emitter.block(f"const auto sink = [=]({signature}, int place) {{", "};"):
            yield emitter.argument("row", rows), emitter.argument("rank", count)


def order_of(kernel: SortKernel) -> str:
    return f"Order<{c_type(kernel.term.dtype)}, {str(kernel.is_descending).lower()}>"


def key_words(kernel: SortKernel) -> int:
    return max(dtypes.itemsize(kernel.term.dtype) // 4, 1)


def parts_of_rows(rows: Index, tiles: Index, blocks: int) -> Index:
    """How many blocks share each row, to make up no more than `blocks`. It is at least one."""
    return extremum("max", extremum("min", as_index(blocks) // rows, tiles), ONE)


def for_empty_rows(kernel: OrderingKernel, options: Options) -> list[Launch]:
    """An element of a row that has none is out of range. Clamped, it is zero."""
    is_empty = less(kernel.length, ONE)
    if is_empty is FALSE or kernel.count is kernel.length:
        return []

    def nothing(tensor: Tensor) -> Launch:
        first = lookup(const(0, "int64"), kernel.length, TRUE, kernel.ops[-1].name * options.trap)
        zero = keeping_lookups(const(0, tensor.dtype), [first])
        return schedule_pointwise(PointwiseKernel.filling(tensor, lambda _: zero), options)

    return when(is_empty, list(map(nothing, kernel.outputs)))
