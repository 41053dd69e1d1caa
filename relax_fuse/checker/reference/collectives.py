"""Collectives, in NumPy. The ranks' interpreters hand each other their operands, bounds and all."""

from typing import Any

import numpy as np

from relax_fuse import distributed
from relax_fuse.errors import UsageError

from .arithmetic import cast, divide, multiply
from .bounds import Bounded, rearrange
from .reductions import accumulate, total
from .registry import RULES, Kind, Site, rule

#: The last operand of every rule here: each rank's operands.
Everyone = tuple[tuple[Any, ...], ...]


def with_all_ranks(op: str, attrs: Any, operands: tuple[Any, ...], dry: bool) -> tuple[Any, ...]:
    """A dry run needs only shapes, so there every rank is taken to be like this one."""
    world = distributed.current()
    stated = operands[-1][0] if len(operands) > 1 else getattr(attrs, "num_workers", None)
    ranks = int(stated or (world.size if world else 1))
    if world and ranks != world.size:
        sizes = f"the module is for {ranks} ranks, but there are {world.size}"
        raise UsageError(f"rank {world.rank}, {op}: {sizes}")
    if op in ("ccl.reduce_scatter", "ccl.all_to_all", "ccl.scatter_from_worker0"):
        extent = operands[0].shape[int(getattr(attrs, "axis", 0))]
        if extent % ranks:
            raise UsageError(f"{op}: an extent of {extent} does not divide among {ranks} ranks")
    if dry:
        return (*operands, (operands,) * ranks)
    if world is None:
        raise UsageError(f"{op} needs the other ranks: call relax_fuse.distributed.init()")
    names, everyone = zip(*world.share((op, operands)), strict=True)
    kinds = [
        (name, each[0].shape, each[0].dtype) for name, each in zip(names, everyone, strict=True)
    ]
    if len(set(kinds)) > 1:
        raise UsageError(f"the ranks have different modules or sizes: they are in {kinds}")
    return (*operands, everyone)


def _rank() -> int:
    world = distributed.current()
    return world.rank if world else 0


def _stacked(everyone: Everyone, position: int = 0) -> Bounded:
    return rearrange(lambda *each: np.stack(each), *(operands[position] for operands in everyone))


def _own_parts(everyone: Everyone) -> Bounded:
    return _stacked(everyone).map(lambda x: np.split(x, len(everyone), axis=1)[_rank()])


@rule(Kind.MOVE, "ccl.allgather")
def _all_gather(site: Site, x: Bounded, everyone: Everyone) -> Bounded:
    return _stacked(everyone).map(np.concatenate)


@rule(Kind.MOVE, "ccl.all_to_all")
def _all_to_all(site: Site, x: Bounded, _: Any, everyone: Everyone) -> Bounded:
    return _own_parts(everyone).map(np.concatenate)


@rule(Kind.MOVE, "ccl.broadcast_from_worker0")
def _broadcast(site: Site, x: Bounded, everyone: Everyone) -> Bounded:
    return _stacked(everyone).map(lambda each: each[0])


@rule(Kind.MOVE, "ccl.scatter_from_worker0")
def _scatter(site: Site, x: Bounded, everyone: Everyone) -> Bounded:
    axis = int(site.attrs.axis)
    return _stacked(everyone).map(lambda each: np.split(each[0], len(each), axis)[_rank()])


@accumulate("ccl.reduce_scatter")
def _reduce_scatter(site: Site, x: Bounded, _: Any, everyone: Everyone) -> Bounded:
    return total(_own_parts(everyone), (0,), keepdims=False)


class _OverRanks:
    axis, keepdims = (0,), False


@accumulate("ccl.allreduce")
def _all_reduce(site: Site, x: Bounded, everyone: Everyone) -> Bounded:
    how, stacked = str(site.attrs.op_type), _stacked(everyone)
    if how != "avg":
        return RULES[how].compute(Site(_OverRanks, site.dtype), stacked)
    summed = total(stacked, (0,), keepdims=False)
    return divide(summed, Bounded.exactly(len(everyone), x.dtype))


@accumulate("ccl.combine_to_ranks")
def _combine(site: Site, *operands: Any) -> Bounded:
    *_, (rows,), _, everyone = operands
    values, weights, dst_rank, dst_row, masked_m = (_stacked(everyone, at) for at in range(5))
    is_live = np.arange(values.shape[2]) < masked_m.value[..., None]
    is_mine = is_live & (dst_rank.value == _rank()) & (dst_row.value >= 0) & (dst_row.value < rows)
    terms = multiply(
        cast(values.map(lambda x: x[is_mine]), "float32"),
        cast(weights.map(lambda x: x[is_mine][:, None]), "float32"),
    )
    targets = dst_row.value[is_mine]
    sums = [
        total(terms.map(lambda x, row=row: x[targets == row]), (0,))  # type: ignore[misc]
        for row in range(max(rows, 1))
    ]
    result = rearrange(lambda *each: np.concatenate(each)[:rows], *sums)
    is_unsure = any(x.uncertain.any() for x in (dst_rank, dst_row, masked_m))
    return cast(result.anything_where(is_unsure), site.dtype)
