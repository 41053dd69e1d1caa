"""RNN, GRU and LSTM. The inputs of all steps are one product, and the steps are unrolled."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tvm import relax

from relax_fuse.ir.dtypes import widened

from ..extents import shape_of
from .agreement import matched
from .loops import element, unrolled
from .node import Converter, Node

R = relax.op

Activation = Callable[[relax.Expr], relax.Expr]

_X, _W, _R, _BIAS, _LENGTHS, _INITIAL_H, _INITIAL_C, _PEEPHOLES = range(8)
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_DEFAULTS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
#: The activations that are ops too, with the parameters that each takes.
_PARAMETERS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
}
_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@dataclass(frozen=True)
class _Cell:
    """One direction's weights. Each method takes a step's share of the gates and the old state."""

    node: Node
    direction: int
    size: int
    activations: list[Activation]

    @property
    def dtype(self) -> str:
        return widened(self.node.dtype)

    def piece(self, x: relax.Expr, first: int, count: int = 1, axis: int = -1) -> relax.Expr:
        """`count` gates, from the `first`."""
        start, end = first * self.size, (first + count) * self.size
        return self.node.builder.emit(R.strided_slice(x, [axis % x.ty.ndim], [start], [end]))

    def weights(self, at: int, first: int, count: int = 1) -> relax.Expr:
        whole = element(self.node, self.node.inputs[at], self.direction)
        return self.piece(whole, first, count, axis=0)

    def affine(self, x: relax.Expr, at: int, first: int, count: int) -> relax.Expr:
        """Some gates' product of `x` with W or R, and their half of the bias."""
        weights = R.permute_dims(self.weights(at, first, count))
        result = R.matmul(R.astype(x, self.node.dtype), weights, out_dtype=self.dtype)
        if self.node.has(_BIAS):
            bias = self.weights(_BIAS, first + (at == _R) * _GATES[self.node.op], count)
            result = R.add(result, R.astype(bias, self.dtype))
        return self.node.builder.emit(result)

    def activated(self, which: int, x: relax.Expr) -> relax.Expr:
        bound = self.node.attrs.get("clip")
        return self.activations[which](R.clip(x, -bound, bound) if bound else x)

    def rnn(self, gates: relax.Expr, h: relax.Expr) -> list[relax.Expr]:
        return [self.activated(0, R.add(gates, self.affine(h, _R, 0, 1)))]

    def gru(self, gates: relax.Expr, h: relax.Expr) -> list[relax.Expr]:
        f, g = (functools.partial(self.activated, which) for which in (0, 1))
        both = f(R.add(self.piece(gates, 0, 2), self.affine(h, _R, 0, 2)))
        update, reset = self.piece(both, 0), self.piece(both, 1)
        if self.node.attrs.get("linear_before_reset"):
            recalled = R.multiply(reset, self.affine(h, _R, 2, 1))
        else:
            recalled = self.affine(R.multiply(reset, h), _R, 2, 1)
        new = g(R.add(self.piece(gates, 2), recalled))
        return [(relax.const(1, self.dtype) - update) * new + update * h]

    def lstm(self, gates: relax.Expr, h: relax.Expr, c: relax.Expr) -> list[relax.Expr]:
        f, g = (functools.partial(self.activated, which) for which in (0, 1))
        gates = self.node.builder.emit(R.add(gates, self.affine(h, _R, 0, 4)))

        def gate(at: int, seen: relax.Expr) -> relax.Expr:
            if not self.node.has(_PEEPHOLES):
                return f(self.piece(gates, at))
            return f(
                self.piece(gates, at) + R.astype(self.weights(_PEEPHOLES, at), self.dtype) * seen
            )

        admitted = gate(0, c)
        is_coupled = self.node.attrs.get("input_forget")
        kept = relax.const(1, self.dtype) - admitted if is_coupled else gate(2, c)
        c = self.node.builder.emit(kept * c + admitted * g(self.piece(gates, 3)))
        # As in ONNX Runtime, only the gates are clipped.
        return [gate(1, c) * self.activations[2](c), c]


def _activations(node: Node, directions: int) -> Iterator[Activation]:
    """Each takes the next of the alphas and betas, if it has a use for one."""
    given = [name.decode() for name in node.attrs.get("activations", [])]
    numbers = {name: iter(node.attrs.get(f"activation_{name}", [])) for name in ("alpha", "beta")}
    known = {name.lower(): name for name in _PARAMETERS}
    for name in given or _DEFAULTS[node.op] * directions:
        if (op := known.get(name.lower())) is None:
            raise ValueError(f"its activation {name} is not supported")
        taken = {parameter: next(numbers[parameter], None) for parameter in _PARAMETERS[op]}
        attrs = {parameter: n for parameter, n in taken.items() if n is not None}
        yield functools.partial(node.apply, op, **attrs)


def _recurrent(node: Node) -> relax.Expr:
    is_batch_first = node.attrs.get("layout")

    def by_layout(x: relax.Expr) -> relax.Expr:
        return node.builder.emit(R.permute_dims(x, [1, 0, 2])) if is_batch_first else x

    if (directions := _DIRECTIONS.get(node.text("direction", "forward"))) is None:
        raise ValueError(f"there is no direction {node.text('direction', '')}")
    x = matched(node, by_layout(node.inputs[_X]), 2, shape_of(node.inputs[_W])[2])
    batch, size = shape_of(x)[1], shape_of(node.inputs[_R])[2]
    if not isinstance(size, int):
        raise ValueError("its hidden size must be static")
    expected = {_W: 1, _R: 1, _BIAS: 2}
    for at in filter(node.has, expected):
        leading = [len(directions), expected[at] * _GATES[node.op] * size]
        if shape_of(node.inputs[at])[:2] != leading:
            raise ValueError(f"the shape of its input {at} must begin with {leading}")
    activations, count = list(_activations(node, len(directions))), len(_DEFAULTS[node.op])

    def initial(at: int, cell: _Cell) -> relax.Expr:
        if not node.has(at):
            return node.builder.emit(R.zeros([batch, size], cell.dtype))
        given = matched(node, by_layout(node.inputs[at]), 1, batch)
        return node.builder.emit(R.astype(element(node, given, cell.direction), cell.dtype))

    runs = []
    for direction, is_back in enumerate(directions):
        cell = _Cell(node, direction, size, activations[direction * count :][:count])
        slots = (_INITIAL_H, _INITIAL_C) if node.op == "LSTM" else (_INITIAL_H,)
        runs.append(_run(cell, x, [initial(at, cell) for at in slots], is_back))
    history, *finals = zip(*runs, strict=True)
    y = R.stack(list(history), 1)
    y = R.permute_dims(y, [2, 0, 1, 3]) if is_batch_first else y
    results = [y, *(by_layout(R.stack(list(final))) for final in finals)]
    return relax.Tuple([R.astype(result, node.dtype) for result in results])


def _run(cell: _Cell, x: relax.Expr, state: list[relax.Expr], is_back: bool) -> list[relax.Expr]:
    """Every step's h, and the last state. Past its length, a sequence keeps it and gives zeros."""
    node, emit = cell.node, cell.node.builder.emit
    length, batch, _ = shape_of(x)
    steps = unrolled(length, "the length of its sequence")
    if not steps:
        return [R.zeros(relax.ShapeExpr([0, batch, cell.size]), cell.dtype), *state]
    gates, history = cell.affine(x, _W, 0, _GATES[node.op]), {}
    for step in steps[::-1] if is_back else steps:
        new = list(map(emit, getattr(cell, node.op.lower())(element(node, gates, step), *state)))
        history[step] = new[0]
        if node.has(_LENGTHS):
            lengths = R.astype(matched(node, node.inputs[_LENGTHS], 0, batch), "int64")
            is_within = emit(R.expand_dims(R.greater(lengths, relax.const(step, "int64")), 1))
            history[step] = emit(R.where(is_within, new[0], relax.const(0, cell.dtype)))
            new = [emit(R.where(is_within, *pair)) for pair in zip(new, state, strict=True)]
        state = new
    return [R.stack([history[step] for step in steps]), *state]


CONVERTERS: dict[str, Converter] = dict.fromkeys(_GATES, _recurrent)
