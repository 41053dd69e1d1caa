"""A kernel in the making. It grows from its outputs towards its inputs."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, TypeVar

from relax_fuse.ir.axes import estimate, is_bijection, refine, size, spread
from relax_fuse.ir.index import ONE, ZERO, Axis, Index, Role, Var, as_index, within
from relax_fuse.ir.nibbles import joined_nibbles
from relax_fuse.ir.node import Node, Rewriter, find, substitute
from relax_fuse.ir.ordering import InOrder
from relax_fuse.ir.running import Running, is_state
from relax_fuse.ir.stage import Scatter, SourceOp, Stage, Write, loop_indices
from relax_fuse.ir.value import (
    TRUE,
    Load,
    Lookup,
    Op,
    Reduce,
    Tensor,
    Value,
    factors,
    less,
    load,
    op,
)
from relax_fuse.kinds.attention import AttentionKernel
from relax_fuse.kinds.gemm import GemmKernel
from relax_fuse.kinds.kernel import Kernel, Store
from relax_fuse.kinds.ordering import OrderingKernel
from relax_fuse.kinds.pointwise import PointwiseKernel
from relax_fuse.kinds.row import RowKernel, is_short
from relax_fuse.kinds.scatter import ScatterKernel

from .reductions import is_window, sides

#: Short products with a side up to this, and this many results or more, would leave tiles empty.
_THIN_SIDE, _MANY_RESULTS = 8, 1 << 16
_MOST_UNROLLED_PARTS = 4

V = TypeVar("V", bound=Value)


class Group:
    """`uses` are the loads not yet decided; `definitions` say what the fused ones read instead."""

    def __init__(self, root: Stage, position: int) -> None:
        indices = loop_indices(root.tensor.shape)
        output = Load.intern(root.tensor, indices, TRUE)
        self.position = position
        self.kind: type[Kernel] = (
            ScatterKernel if isinstance(root.body, Scatter) else PointwiseKernel
        )
        self.axes: list[Var] = [index for index in indices if isinstance(index, Var)]
        self.outputs = [output]
        self.uses: dict[Tensor, list[Load]] = {root.tensor: [output]}
        self.definitions: dict[Load, Value] = {}
        self.ops: set[SourceOp] = set()
        self.has_windows = False
        #: The groups that load what this one stores, or overwrite what it loads or stores.
        self.readers: set[Group] = set()

    @property
    def reductions(self) -> list[Reduce]:
        return find(Reduce, self.definitions.values())

    @property
    def ordered(self) -> list[InOrder]:
        return find(InOrder, self.definitions.values())

    def evaluations(self, use: Load) -> float:
        """How many times the kernel would compute what `use` reads."""
        axes = {*self.kind.points_of(self, use), *use.free}
        return math.prod(estimate(axis.extent) for axis in axes)

    def covering_use(self, tensor: Tensor) -> Load | None:
        """A use that meets every element exactly once, so that the kernel could store it."""
        for use in self.uses[tensor] if self.kind.has_own_elements else []:
            columns = (axis for axis in use.free if axis.role is Role.COLUMN)
            axes = [*self.kind.points_of(self, use), *columns]
            if use.mask is TRUE and is_bijection(use.offset, axes, tensor.size):
                return use
        return None

    def reduction_at(self, stage: Stage, use: Load) -> Reduce:
        instance = _instance(stage, use)
        assert stage.reduction is not None
        return next(r for r in find(Reduce, [instance]) if r.axis is stage.reduction.axis)

    def states_at(self, stage: Stage, use: Load) -> list[Reduce]:
        return [node for node in find(Reduce, [_instance(stage, use)]) if is_state(node)]

    def split_axes(self, value: V) -> tuple[list[Var], V, Rewriter]:
        """The axes, made fine enough to tell which of them `value` depends on."""
        axes, mapping = refine(self.axes, [value])
        rewrite = Rewriter(mapping)
        return axes, rewrite(value), rewrite

    def adopt_rows(self, value: Value) -> None:
        """Makes this a row kernel, with one row for each instance of `value`."""
        axes, value, finer = self.split_axes(value)
        rows = [axis for axis in axes if axis in value.free]
        columns = [axis for axis in axes if axis not in rows]
        self._become(RowKernel, {Role.ROW: rows, Role.COLUMN: columns}, finer)

    def fuse(self, stage: Stage) -> None:
        """Computes `stage` wherever it is used."""
        self.ops.update(stage.ops)
        self.has_windows |= is_window(stage)
        while uses := self.uses.get(stage.tensor):
            body = _instance(stage, uses[-1])
            if stage.running:
                if self.kind is PointwiseKernel and (running := Running.among([body])):
                    self._become(AttentionKernel, *AttentionKernel.roles(self.axes, running))
                    continue
            elif stage.ordered:
                (ordered,) = find(InOrder, [body])
                if self.kind is PointwiseKernel:
                    axes, fine, finer = self.split_axes(ordered)
                    self._become(OrderingKernel.of(fine), OrderingKernel.roles(axes, fine), finer)
                    continue
                body = substitute(body, {ordered.axis: Axis.of(Role.COLUMN, ordered.axis.extent)})
            elif stage.reduction and stage.reduction.axis in {r.axis for r in find(Reduce, [body])}:
                if self._adopt_kind(self.reduction_at(stage, uses[-1])):
                    continue
                body = self._on_shared_axis(body, self.reduction_at(stage, uses[-1]))
            self.definitions[uses.pop()] = body
            for inner in find(Load, [body]):
                self._add_use(inner)
        self.uses.pop(stage.tensor, None)

    def share_masked_uses(self, tensor: Tensor) -> None:
        """What it reads anyway, it need not read again under a condition."""
        uses = self.uses[tensor]
        plain = {use.indices: use for use in uses if use.mask is TRUE}
        for use in [x for x in uses if x.mask is not TRUE and x.indices in plain]:
            self.definitions[use] = plain[use.indices]
            uses.remove(use)

    def unroll_parts(self, concat: Stage) -> None:
        """Has each thread do the same place in every part of a concatenation of equal parts.

        What the parts have in common is then computed once. Does nothing for any other stage.
        """
        uses = self.uses[concat.tensor]
        shapes = {use.tensor.shape for use in concat.loads if use.mask is not TRUE}
        if self.kind not in (PointwiseKernel, RowKernel) or len(uses) != 1 or len(shapes) != 1:
            return
        extents = zip(uses[0].indices, concat.tensor.shape, *shapes, strict=False)
        parts = [index // part for index, whole, part in extents if whole is not part]
        axes, mapping = refine(self.axes, parts)
        finer = Rewriter(mapping)
        part = finer(parts[0]) if len(parts) == 1 else None
        if (
            part not in axes
            or not 1 < part.extent.hi <= _MOST_UNROLLED_PARTS
            or part.extent.constant is None
        ):
            return
        axes.remove(part)
        row: Var = Axis.of(Role.ROW, size(axes))
        rest, self.axes = (spread(row, axes), [row]) if self.kind is RowKernel else ({}, axes)
        self._rewrite(finer)
        self._rewrite(*(Rewriter({**rest, part: as_index(n)}) for n in range(part.extent.constant)))

    def absorb(self, guest: Group, mapping: Mapping[Var, Index]) -> None:
        """Takes over the stores of `guest`, whose axes `mapping` expresses in this group's."""
        guest._rewrite(Rewriter(mapping))
        self.outputs += guest.outputs
        self.definitions |= guest.definitions
        self.ops |= guest.ops
        self.has_windows |= guest.has_windows
        self.readers |= guest.readers
        self.position = min(self.position, guest.position)
        for uses in guest.uses.values():
            for use in uses:
                self._add_use(use)

    def kernel(self) -> Kernel:
        def flatten(node: Node) -> Node:
            if isinstance(node, Op) and node.name == "select":
                return joined_nibbles(node)
            return load(node.tensor, [node.offset], node.mask) if isinstance(node, Load) else node

        names = {
            axis: axis if isinstance(axis, Axis) else Axis.intern(Role.ELEMENT, axis.extent, at)
            for at, axis in enumerate(self.axes)
        }
        resolve = Rewriter(names, flatten, self.definitions)
        stores = [_store(out.tensor, resolve(out.offset), resolve(out)) for out in self.outputs]
        return self.kind(tuple(names.values()), tuple(stores), tuple(sorted(self.ops)))

    def _add_use(self, use: Node) -> None:
        if isinstance(use, Load) and use not in self.definitions:
            uses = self.uses.setdefault(use.tensor, [])
            if use not in uses:
                uses.append(use)

    def _adopt_kind(self, reduction: Reduce) -> bool:
        """Makes a pointwise group a row or GEMM kernel, as `reduction` needs. False if it stays."""
        if self.kind is not PointwiseKernel:
            return False
        axes, fine, finer = self.split_axes(reduction)
        if (operands := factors(fine)) and not _is_tiny(fine):
            self._become(GemmKernel, GemmKernel.roles(axes, *operands), finer)
        elif not is_short(fine) or not fine.free >= set(axes):
            self.adopt_rows(reduction)
        return self.kind is not PointwiseKernel

    def _become(self, kind: type[Kernel], roles: dict[Role, list[Var]], finer: Rewriter) -> None:
        self.kind, self.axes = kind, []
        mapping: dict[Var, Index] = {}
        for role, members in roles.items():
            axis = Axis.of(role, size(members))
            self.axes += [] if role is Role.COLUMN else [axis]
            mapping |= spread(ZERO if axis.extent is ONE else axis, members)
        flat = Rewriter(mapping)
        self._rewrite(lambda node: flat(finer(node)))

    def _on_shared_axis(self, body: Value, reduction: Reduce) -> Value:
        if (role := self.kind.role_for(self, reduction)) is None:
            return body
        shared = Axis.of(role, reduction.axis.extent, within=reduction.free)
        return substitute(body, {reduction.axis: shared})

    def _rewrite(self, *rewrites: Any) -> None:
        """Replaces the group's contents by one copy for each of `rewrites`."""
        self.outputs = [rewrite(output) for rewrite in rewrites for output in self.outputs]
        definitions = [
            (r(use), r(body)) for r in rewrites for use, body in self.definitions.items()
        ]
        self.definitions = {use: body for use, body in definitions if isinstance(use, Load)}
        uses, self.uses = [use for uses in self.uses.values() for use in uses], {}
        for rewrite in rewrites:
            for use in uses:
                self._add_use(rewrite(use))


def _store(tensor: Tensor, offset: Index, value: Value) -> Store:
    if isinstance(value, Write):
        return Store(value.target, value.offset, value.value)
    return Store(tensor, offset, value)


def _is_tiny(product: Reduce) -> bool:
    is_many = estimate(size(product.free)) >= _MANY_RESULTS
    return is_short(product) and estimate(sides(product)[0]) <= _THIN_SIDE and is_many


def _instance(stage: Stage, use: Load) -> Value:
    # A mask that varies along a row would tie the row's reduction to the column.
    if not stage.reduction or not all(map(within, use.indices, stage.tensor.shape)):
        return stage.at(use)
    # A looked-up axis may still be empty, which concerns only the loads that follow the lookup.
    lookups = find(Lookup, use.indices)

    def guarded(node: Node) -> Node:
        if isinstance(node, Load):
            mask = node.mask
            for lookup in find(Lookup, node.indices):
                if lookup in lookups:
                    mask = op("logical_and", mask, less(ZERO, lookup.extent))
            return load(node.tensor, node.indices, mask)
        return node

    body = stage.at(Load.intern(use.tensor, use.indices, TRUE))
    # Their own loads are the reader's, and may have been placed already.
    return Rewriter({x: x for x in lookups}, guarded)(body) if lookups else body
