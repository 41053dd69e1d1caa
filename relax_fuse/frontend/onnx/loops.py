"""Scan and Loop, whose bodies are imported once for each step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import relax

from ..extents import shape_of
from .agreement import matched
from .node import Node

R = relax.op

#: The time to compile grows with the steps.
MOST_STEPS = 512

#: From the inputs of one step to its outputs.
Body = Callable[[Sequence[relax.Expr]], list[relax.Expr]]
#: The value of a tensor, if it is known while importing.
Evaluator = Callable[[relax.Expr], np.ndarray | None]


def unrolled(count: Any, what: str) -> range:
    """The steps of an op that is spelled out. `what` names their `count`."""
    if not isinstance(count, int):
        raise ValueError(f"it is unrolled, so {what} must be static")
    if count > MOST_STEPS:
        raise ValueError(f"it is unrolled, so {what} must be at most {MOST_STEPS}, not {count}")
    return range(count)


def element(node: Node, x: relax.Expr, at: int, axis: int = 0) -> relax.Expr:
    axis %= x.ty.ndim
    piece = R.strided_slice(x, [axis], [at], [at + 1], assume_inbound=True)
    return node.builder.emit(R.squeeze(piece, [axis]))


def scan(node: Node, body: Body) -> list[relax.Expr]:
    if node.opset < 9:
        raise ValueError("it has a batch axis, as in opset 8")
    count = node.attrs["num_scan_inputs"]
    state, scanned = node.inputs[:-count], node.inputs[-count:]
    axes = node.attrs.get("scan_input_axes", [0] * count)
    lengths = [shape_of(x)[axis] for x, axis in zip(scanned, axes, strict=True)]
    length = next((n for n in lengths if isinstance(n, int)), None)
    steps = unrolled(length, "the length of its scan inputs")
    scanned = [matched(node, x, axis, length) for x, axis in zip(scanned, axes, strict=True)]
    directions = node.attrs.get("scan_input_directions", [0] * count)

    def outputs_at(step: int) -> list[relax.Expr]:
        elements = [
            element(node, x, steps[~step if is_back else step], axis)
            if steps
            else node.builder.emit(R.sum(x, [axis]))  # Any value of an element's type.
            for x, axis, is_back in zip(scanned, axes, directions, strict=True)
        ]
        return body([*state, *elements])

    rows = []
    for step in steps:
        outputs = outputs_at(step)
        state = outputs[: len(state)]
        rows.append(outputs[len(state) :])
    samples = rows[0] if rows else outputs_at(0)[len(state) :]
    result_axes = node.attrs.get("scan_output_axes", [0] * len(samples))
    are_back = node.attrs.get("scan_output_directions", [0] * len(samples))
    return state + [
        _stacked(node, [row[at] for row in rows][:: -1 if is_back else 1], sample, axis)
        for at, (sample, axis, is_back) in enumerate(
            zip(samples, result_axes, are_back, strict=True)
        )
    ]


def loop(node: Node, body: Body, value_of: Evaluator) -> list[relax.Expr]:
    (most,) = node.setting(0, [MOST_STEPS + 1]) or [None]
    if not isinstance(most, int):
        raise ValueError("it is unrolled, so its trip count must be known while importing")
    state = node.inputs[2:]
    rows: list[list[relax.Expr]] = []
    condition = node.inputs[1] if node.has(1) else relax.const(True)

    def goes_on() -> bool:
        # With no condition to begin with, the body's is ignored.
        if not node.has(1):
            return True
        if (known := value_of(condition)) is None:
            raise ValueError("it is unrolled, so its condition must be known while importing")
        return bool(known.item())

    while len(rows) < most and goes_on():
        if len(rows) == MOST_STEPS:
            raise ValueError(f"it is unrolled, so it must end within {MOST_STEPS} steps")
        condition, *outputs = body([relax.const(len(rows), "int64"), condition, *state])
        state = outputs[: len(state)]
        rows.append(outputs[len(state) :])
    samples = (
        rows[0] if rows else body([relax.const(0, "int64"), condition, *state])[1 + len(state) :]
    )
    return state + [_stacked(node, [row[at] for row in rows], x, 0) for at, x in enumerate(samples)]


def _stacked(node: Node, parts: list[relax.Expr], sample: relax.Expr, axis: int) -> relax.Expr:
    """`sample` gives the type, even if there are no `parts`."""
    axis %= sample.ty.ndim + 1
    if parts:
        rows = [node.builder.emit(R.expand_dims(part, axis)) for part in parts]
        return node.apply("Concat", *rows, axis=axis)
    shape = shape_of(sample)
    shape.insert(axis, 0)
    return node.builder.emit(R.zeros(relax.ShapeExpr(shape), sample.ty.dtype))
