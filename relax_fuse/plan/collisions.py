"""Of the entries of an update that name one place, only the last may be stored."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from relax_fuse.ir import dtypes
from relax_fuse.ir.axes import linear, size, spread, stride
from relax_fuse.ir.conditions import all_of, any_of
from relax_fuse.ir.index import ONE, Axis, Index, Role, Var, as_index, ravel
from relax_fuse.ir.node import N, Node, Rewriter, find, postorder
from relax_fuse.ir.stage import Scatter, SourceOp, Stage, Update, define, inline
from relax_fuse.ir.value import (
    FALSE,
    TRUE,
    IndexValue,
    Load,
    Lookup,
    Op,
    Tensor,
    Value,
    cast,
    const,
    index_value,
    less,
    load,
    lookup,
    op,
)

#: Up to this many entries are each compared with all the later ones, where they are stored.
_FEW_ENTRIES = 16
#: In nodes. What an index is computed from is followed only while it stays this small.
_LONGEST_INDEX = 96


class Collisions:
    """`unsteady` tensors may change from one op to the next, so a read of one is never moved."""

    def __init__(
        self, stages: Mapping[Tensor, Stage], unsteady: Collection[Tensor], *, trap: bool
    ) -> None:
        self._stages, self._unsteady, self._trap = stages, unsteady, trap
        self._tables: dict[tuple[object, ...], Tensor] = {}

    def winners(self, update: Update, source: SourceOp) -> tuple[Value, list[Stage]]:
        """Where an entry is the last to name its place, and the stages that this needs."""
        place = [self._spelled_out(index) for index in update.place]
        rivals, mask = self._rivals(update, place, may_mask=True)
        if not rivals:
            return mask, []
        if _are_few(rivals):
            meetings = self._meetings(update, place, rivals).items()
            beaten = any_of(all_of([less(linear(rivals), at), *meets]) for at, meets in meetings)
            return op("logical_and", mask, op("logical_not", beaten)), []
        entries, last, stages = self._from_table(update, place, rivals, source)
        number = cast(index_value(linear(entries)), last.dtype)
        return op("logical_and", mask, op("eq", last, number)), stages

    def last_alike(self, update: Update, source: SourceOp) -> tuple[dict[Var, Index], list[Stage]]:
        """The substitution that takes an entry to the last that names its place, and its stages."""
        place = [self._spelled_out(index) for index in update.place]
        entries, _ = self._rivals(update, place, may_mask=False)
        if not entries:
            return {}, []
        last: Value = const(0, "int64")
        stages: list[Stage] = []
        if _are_few(entries):
            for at, meets in self._meetings(update, place, entries).items():
                last = op("select", all_of(meets), index_value(at), last)
        else:
            entries, last, stages = self._from_table(update, place, entries, source)
        return spread(lookup(last, size(entries), FALSE), entries), stages

    def _competes(self, update: Update, rivals: Sequence[Var]) -> Value:
        """An entry that is not stored beats none."""
        return TRUE if update.mask.free.isdisjoint(rivals) else self._spelled_out(update.mask)

    def _meetings(
        self, update: Update, place: Sequence[Index], rivals: Sequence[Var]
    ) -> dict[Index, list[Value]]:
        """For each entry but the first, what must hold for it to be stored in this one's place."""
        named = [index for index in place if not index.free.isdisjoint(rivals)]
        competes, meetings = self._competes(update, rivals), {}
        for entry in map(as_index, range(1, int(size(rivals).hi))):
            theirs = Rewriter(spread(entry, rivals))
            alike = (op("eq", index_value(index), index_value(theirs(index))) for index in named)
            meetings[entry] = [theirs(competes), *alike]
        return meetings

    def _from_table(
        self, update: Update, place: Sequence[Index], rivals: Sequence[Var], source: SourceOp
    ) -> tuple[list[Var], Value, list[Stage]]:
        """Axes that number the entries, the number of the last in this one's place, and stages."""
        competes = self._competes(update, rivals)
        # The table also needs the indices that tell apart the other axes of these.
        named = {at: x for at, x in enumerate(place) if not x.free.isdisjoint(rivals)}
        reached = {*rivals, *competes.free}
        for _ in update.axes:
            reached.update(*(index.free for index in named.values()))
            named = {at: x for at, x in enumerate(place) if not x.free.isdisjoint(reached)}
        entries = [axis for axis in update.axes if axis in reached]
        shape = tuple(update.base.shape[at] for at in named)
        key = [*named.values()]
        dtype = "int32" if size(entries).hi < 2**31 else "int64"
        number, nobody = cast(index_value(linear(entries)), dtype), const(-1, dtype)
        bid = op("select", competes, number, nobody)
        last = Scatter.intern("max", tuple(entries), nobody, ravel(key, shape), bid)
        table, stages = self._table(last, shape, source)
        return entries, load(table, key, update.mask), stages

    def _spelled_out(self, index: N) -> N:
        """`index`, unchecked, and in terms of what the integers that it loads are made of."""
        while True:
            stages = (self._stages.get(use.tensor) for use in find(Load, [index]))
            producers = {stage.tensor: stage for stage in stages if stage and self._is_plain(stage)}
            if (
                not producers
                or len(postorder([longer := inline(index, producers)])) > _LONGEST_INDEX
            ):
                return Rewriter(visit=_unchecked)(index)
            index = longer

    def _is_plain(self, stage: Stage) -> bool:
        is_integral = stage.tensor.dtype in dtypes.INTEGERS and not isinstance(stage.body, Scatter)
        tensors = (stage.tensor, *stage.operands)
        is_steady = not any(x.overwrites or x in self._unsteady for x in tensors)
        return is_integral and is_steady and not stage.reduction

    def _rivals(
        self, update: Update, place: Sequence[Index], *, may_mask: bool
    ) -> tuple[list[Var], Value]:
        """The axes along which places may repeat, and which entries win along the others."""
        rivals = update.axes if update.may_collide else []
        mask: Value = TRUE
        for _ in update.indices:
            for index in place:
                if len(own := [axis for axis in rivals if axis in index.free]) != 1:
                    continue
                (axis,), step = own, stride(index, own[0])
                if step is not None and (step.lo > 0 or step.hi < 0):
                    rivals.remove(axis)
                elif self._trap and isinstance(index, Lookup) and _counts_up(index.value, axis):
                    # Only a negative index, which wraps, can meet a later one.
                    is_last = less(axis.extent, axis + index.extent + 1)
                    uses = sum(axis in other.free for other in (*place, update.mask))
                    if is_last is TRUE or (may_mask and uses == 1):
                        rivals.remove(axis)
                        mask = op("logical_and", mask, is_last)
        return rivals, mask

    def _table(
        self, last: Scatter, shape: tuple[Index, ...], source: SourceOp
    ) -> tuple[Tensor, list[Stage]]:
        """It has the last entry for each place. Updates with the same indices share one."""
        axes = {x: Axis.intern(Role.ELEMENT, x.extent, at) for at, x in enumerate(last.axes)}
        is_steady = not any(use.tensor in self._unsteady for use in find(Load, [last]))
        contents = map(Rewriter(axes), (last.offset, last.update))
        if (key := (*contents, *axes.values(), shape, is_steady or source)) in self._tables:
            return self._tables[key], []
        self._tables[key] = table = Tensor("last_entry", shape, last.dtype)
        return table, [define(table, lambda _: last, source)]


def _are_few(rivals: Sequence[Var]) -> bool:
    return size(rivals).hi <= _FEW_ENTRIES and size(rivals).constant is not None


def _unchecked(node: Node) -> Node:
    return lookup(node.value, node.extent, FALSE) if isinstance(node, Lookup) else node


def _counts_up(value: Value, axis: Var) -> bool:
    """Whether `value` is `axis` plus something that does not depend on it."""
    while isinstance(value, Op) and value.name in ("add", "cast"):
        varying = [arg for arg in value.args if axis in arg.free]
        if len(varying) != 1 or value.dtype not in ("int32", "int64"):
            return False
        (value,) = varying
    return isinstance(value, IndexValue) and stride(value.index, axis) is ONE
