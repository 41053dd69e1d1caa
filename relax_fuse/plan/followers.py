"""Makes the pointwise kernels that read a product's result into epilogues of the product.

A rotary embedding reads two columns for each that it stores, and the queries, keys and values of
one weight go three ways, so neither is an epilogue of the whole product. But the columns fall into
runs, each read at fixed strides. Runs that are read together are a pair of products, as the halves
of a gated weight are, and any other run is a product alone.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from relax_fuse.ir.axes import estimate, linear, refine, size, spread, stride
from relax_fuse.ir.index import ONE, ZERO, Axis, Index, Quotient, Remainder, Role, Var
from relax_fuse.ir.node import Rewriter, find, postorder, substitute
from relax_fuse.ir.value import TRUE, IsNegative, Load, Tensor
from relax_fuse.kinds.gemm import GemmKernel
from relax_fuse.kinds.kernel import Kernel, Store

#: For one store, which keeps planning linear.
_MOST_CUTS = 16


def is_plain_matrix(product: GemmKernel) -> bool:
    """Whether it stores one new tensor, row by row and whole, with a static number of columns."""
    (batch, m, n), (store, *others) = product.axes, product.stores
    is_whole = product.live is TRUE and store.mask is TRUE and store.onto is None
    is_new = not others and not store.tensor.overwrites
    is_matrix = batch.extent is ONE and n.extent.constant is not None
    return is_whole and is_new and is_matrix and store.offset is linear(_varying([m, n]))


def as_epilogues(
    products: Sequence[GemmKernel], followers: Sequence[Kernel]
) -> list[GemmKernel] | None:
    """Products that store what `followers` do. None unless each column is then computed once."""
    runs: dict[Tensor, list[_Run]] = {product.outputs[0]: [] for product in products}
    for follower in followers:
        for store in follower.stores:
            read = {use.tensor for use in find(Load, [store.offset, store.value])}
            sources = [product for product in products if product.outputs[0] in read]
            if len(sources) != 1:
                return None
            whole = _Run(sources[0], tuple(_varying(follower.axes)), store)
            runs[whole.source.outputs[0]] += whole.regular_parts()
    joined = [_joined(product, runs[product.outputs[0]]) for product in products]
    return [part for parts in joined for part in parts] if all(joined) else None


def _joined(product: GemmKernel, runs: Sequence[_Run]) -> list[GemmKernel]:
    """A product for each set of columns that `runs` read together, or none if that fails."""
    together: dict[frozenset[Index], list[GemmKernel]] = {}
    columns: list[np.ndarray] = []
    for run in runs:
        if (kernel := run.as_product()) is None:
            return []
        if (key := frozenset(run.columns_along(kernel.axes[2]))) not in together:
            columns += run.column_numbers()
        together.setdefault(key, []).append(kernel)
    every_column = np.arange(product.axes[2].extent.hi)
    if not columns or not np.array_equal(np.sort(np.concatenate(columns)), every_column):
        return []
    return [
        replace(kernels[0], stores=tuple(store for x in kernels for store in x.stores))
        for kernels in together.values()
    ]


@dataclass(frozen=True)
class _Run:
    """A follower's store over some of its points."""

    source: GemmKernel
    axes: tuple[Var, ...]
    store: Store

    @functools.cached_property
    def _places(self) -> dict[Load, tuple[Index, Index]]:
        """The row and the column of each element of the source that it reads."""
        result, width = self.source.outputs[0], self.source.axes[2].extent
        uses = (x for x in find(Load, [self.store.offset, self.store.value]) if x.tensor is result)
        return {use: (use.offset // width, use.offset % width) for use in uses}

    def regular_parts(self) -> list[_Run]:
        done, waiting = [], [self]
        for _ in range(_MOST_CUTS):
            if waiting:
                parts = (run := waiting.pop())._parts()
                waiting += reversed(parts)
                done += [] if parts else [run]
        return done + waiting

    def _parts(self) -> list[_Run]:
        """One step towards reads at fixed strides and under no condition on the columns."""
        masks = [use.mask for use in self._places]
        offsets = [use.offset for use in self._places]
        for test in find(IsNegative, masks):
            if parts := self._cut_where_negative(test.index):
                return parts
        places = (index for place in self._places.values() for index in place)
        axes, finer = refine(self.axes, [*masks, *offsets, *places])
        if len(axes) > len(self.axes):
            return [self._over(axes, finer)]
        for wrap in postorder(offsets):
            if isinstance(wrap, Quotient | Remainder) and (
                parts := self._cut_where_negative(wrap.numerator - wrap.divisor)
            ):
                return parts
        for axis in self.axes:
            if axis.extent.constant == 2 and len({stride(x, axis) for x in offsets}) > 1:
                return self._cut_where_negative(axis - 1)
        return []

    def _cut_where_negative(self, index: Index) -> list[_Run]:
        """The points on either side, if `index` is a line along one axis and changes sign on it."""
        axis = next((axis for axis in self.axes if index.free == {axis}), None)
        if axis is None or (step := stride(index, axis)) is None:
            return []
        start, slope, length = (index - axis * step).constant, step.constant, axis.extent.constant
        if start is None or not slope or length is None:
            return []
        at = -(start // slope) if slope > 0 else start // -slope + 1
        if not 0 < at < length:
            return []
        return [self._along(axis, 0, at), self._along(axis, at, length - at)]

    def _along(self, axis: Var, start: int, length: int) -> _Run:
        part = Var(axis.name, length)
        axes = _varying([part if x is axis else x for x in self.axes])
        return self._over(axes, {axis: (part if length > 1 else ZERO) + start})

    def _over(self, axes: Sequence[Var], mapping: Mapping[Var, Index]) -> _Run:
        return _Run(self.source, tuple(axes), self.store.rewritten(Rewriter(mapping)))

    @functools.cached_property
    def _nest(self) -> tuple[list[Var], list[Var]] | None:
        """The axes along the source's rows and along its columns, each outermost first."""
        rows = {row for row, _ in self._places.values()}
        columns = [column for _, column in self._places.values()]
        steps = [{stride(use.offset, axis) for use in self._places} for axis in self.axes]
        if len(rows) != 1 or any(len(step) > 1 or None in step for step in steps):
            return None
        row, first = rows.pop(), next(iter(self._places)).offset
        axes = sorted(self.axes, key=lambda axis: -estimate(stride(first, axis) or ZERO))
        down, across = [x for x in axes if x in row.free], [x for x in axes if x not in row.free]
        is_every_row = row is linear(down) and size(down) is self.source.axes[1].extent
        is_static = size(across).constant is not None and all(
            atom in across for column in columns for monomial in column.terms for atom in monomial
        )
        return (down, across) if is_every_row and across and is_static else None

    def as_product(self) -> GemmKernel | None:
        if self._nest is None:
            return None
        (batch, m, n), (down, across) = self.source.axes, self._nest
        along = Axis.of(Role.N, size(across))
        flat = Rewriter(spread(m, down) | spread(along, across))
        element = self.source.stores[0].value
        for use, column in zip(self._places, self.columns_along(along), strict=True):
            flat.done[use] = substitute(element, {n: column})
        stores = (self.store.rewritten(flat),)
        kernel = replace(self.source, axes=(batch, m, along), stores=stores)
        return kernel if len(kernel.products) <= 2 else None

    def columns_along(self, n: Var) -> Iterator[Index]:
        assert self._nest is not None
        flat = Rewriter(spread(n, self._nest[1]))
        return (flat(column) for _, column in self._places.values())

    def column_numbers(self) -> Iterator[np.ndarray]:
        assert self._nest is not None
        across = self._nest[1]
        points = np.indices([int(axis.extent.hi) for axis in across]).reshape(len(across), -1)
        for column in {column for _, column in self._places.values()}:
            steps = [column.terms.get((axis,), 0) for axis in across]
            yield np.dot(steps, points) + column.terms.get((), 0)


def _varying(axes: Sequence[Var]) -> list[Var]:
    return [axis for axis in axes if axis.extent is not ONE]
