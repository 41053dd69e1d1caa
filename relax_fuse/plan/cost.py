"""What it takes to recompute one element of a tensor, in instructions and in bytes read."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from relax_fuse.ir import dtypes
from relax_fuse.ir.axes import estimate
from relax_fuse.ir.node import Node, find, postorder
from relax_fuse.ir.stage import Stage
from relax_fuse.ir.value import Lookup, Op, Tensor

#: This many instructions an element hide behind any kernel's memory traffic.
FREE_INSTRUCTIONS = 6
#: Storing an element and loading it again takes as long as this many.
ROUND_TRIP_INSTRUCTIONS = 16

#: An index that nests deeper is slow to simplify and to compute, so its tensor is stored instead.
DEEPEST_INDEX = 8

_PLAIN = {"add", "sub", "mul", "fma", "min", "max", "abs", "copysign", "eq", "ne", "lt", "le"}
_PLAIN |= {"floor", "ceil", "trunc", "nearbyint", "shift_left", "shift_right"}
_PLAIN |= {"bit_and", "bit_or", "bit_xor", "bit_not"}
_MOVES = {"cast", "select", "reinterpret", "after_lookup"}
_MOVES |= {"logical_and", "logical_or", "logical_not"}
_DIVISIONS = {"div", "div_approx", "div_by_count", "mod", "floor_div", "floor_mod"}
_FUNCTION_INSTRUCTIONS = 10
_CACHED_ELEMENTS = 1024


@dataclass(frozen=True)
class Cost:
    """Of a stage together with the elementwise stages that lead up to it."""

    instructions: float
    bytes_read: float
    #: Of the stage alone: zero where it only moves or casts data.
    own_instructions: float


def chain_costs(stages: Sequence[Stage], needed: Collection[Tensor]) -> dict[Tensor, Cost]:
    costs: dict[Tensor, Cost] = {}
    chained: dict[Tensor, Cost] = {}
    for stage in stages:
        own = sum(map(instructions_of, postorder([stage.body])))
        length = estimate(stage.reduction.axis.extent) if stage.reduction else 1
        instructions, bytes_read = own + (stage.reduction is not None), 0.0
        elements = max(estimate(stage.tensor.size) * length, 1)
        gathered = {use.tensor for use in stage.loads if find(Lookup, use.indices)}
        for tensor in dict.fromkeys(use.tensor for use in stage.loads):
            # A broadcast operand is read, and worked on, once for many elements.
            share = min(estimate(tensor.size) / elements, 1)
            before = chained.get(tensor, Cost(0, tensor.itemsize, 0))
            instructions = min(instructions + share * before.instructions, 1e6)
            # Rows that a gather repeats are read again, unless the whole table stays in L1.
            if tensor in gathered and estimate(tensor.size) > _CACHED_ELEMENTS:
                share = 1
            bytes_read = min(bytes_read + share * before.bytes_read, 1e6)
        costs[stage.tensor] = Cost(instructions * length, bytes_read * length, own)
        if stage.reduction is None and stage.tensor not in needed:
            chained[stage.tensor] = costs[stage.tensor]
    return costs


def instructions_of(node: Node) -> float:
    if not isinstance(node, Op) or node.name in _MOVES:
        return 0
    if node.name in _PLAIN:
        return 1
    if node.name in _DIVISIONS and not node.args[-1].free:
        return 2 if node.dtype in dtypes.INTEGERS else 3
    return _FUNCTION_INSTRUCTIONS
