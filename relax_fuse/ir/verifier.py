"""Checks that a phase has left well-formed IR. The project's tests turn it on; users need not."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import tvm_ffi

from .index import ONE, ZERO, Var
from .node import Node, postorder
from .printer import show
from .stage import Scatter, Stage
from .value import Load, Lookup, Op, Reduce, Tensor, Value

is_on = False

#: Their operands differ in type.
_MIXED = ("cast", "select", "reinterpret", "after_lookup", "zero_unless")


@tvm_ffi.register_error
class MalformedError(AssertionError):
    """A bug in relax-fuse, or in the definition of a user's op."""


def require(holds: object, where: str, problem: str) -> None:
    if not holds:
        raise MalformedError(f"{where}: {problem}")


def verify_stages(stages: Sequence[Stage]) -> None:
    """Each tensor is defined once, at each of its elements, before anything reads it."""
    undefined = {stage.result for stage in stages}
    for stage in stages:
        tensor, where = stage.tensor, f"the stage of {stage.tensor.name}"
        require(stage.result in undefined, where, "it is defined twice")
        early = [operand.name for operand in stage.operands if operand in undefined]
        require(not early, where, f"it reads {early} before that is defined")
        undefined.remove(stage.result)
        extents = tuple(getattr(i, "extent", ONE if i is ZERO else None) for i in stage.indices)
        require(extents == tensor.shape, where, "its indices do not cover its shape")
        verify_value(stage.body, tensor, stage.axes, where)


def verify_value(value: Value, tensor: Tensor, axes: Iterable[Var], where: str) -> None:
    """`value` can be stored in `tensor`, and depends on no variable but `axes`."""
    require(value.dtype == tensor.dtype, where, f"it puts {value.dtype} in {tensor.dtype}")
    loose = value.free.difference(axes, value.axes if isinstance(value, Scatter) else ())
    require(not loose, where, f"nothing binds {sorted(map(show, loose))}")
    for node in postorder([value]):
        if problem := _problem_of(node):
            raise MalformedError(f"{where}: in {show(node)}, {problem}")


def _problem_of(node: Node) -> str | None:
    if isinstance(node, Load) and len(node.indices) not in (1, len(node.tensor.shape)):
        return "the indices are neither one for each axis nor a flat offset"
    if isinstance(node, Lookup) and "float" in node.value.dtype:
        return "an index is a float"
    if isinstance(node, Reduce) and node.combine not in ("add", "mul", "max", "min"):
        return f"{node.combine} is no way to combine"
    if any(condition.dtype != "bool" for condition in _conditions_of(node)):
        return "a condition is not a bool"
    if isinstance(node, Op):
        alike = node.args[1:] if node.name == "select" else node.args * (node.name not in _MIXED)
        if len({operand.dtype for operand in alike}) > 1:
            return "the operands differ in type"
    return None


def _conditions_of(node: Node) -> list[Value]:
    if isinstance(node, Op) and node.name == "select":
        return [node.args[0]]
    return (
        [node.mask] if isinstance(node, Load) else [node.active] if isinstance(node, Lookup) else []
    )
