"""A random graph in the making, and the choices that its ops share."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx

from ..graph import Node
from ..reference import symbols

#: An int, or an expression of the graph's symbols.
Extent = Any
Shape = tuple[Extent, ...]

FP8 = ("float8_e4m3fn", "float8_e5m2")
FLOATS = ("float32", "float16", "bfloat16", "float64")
INTEGERS = ("int32", "int64", "int8", "uint8", "int16", "uint16", "uint32", "uint64")
_DTYPE_WEIGHTS = {
    **dict(zip(FLOATS, (30, 22, 12, 3), strict=True)),
    **dict(zip(INTEGERS, (6, 3, 2, 2, 1, 1, 1, 1), strict=True)),
    **dict.fromkeys((*FP8, "bool"), 2),
}
_SMALL_EXTENTS = (1, 1, 2, 2, 3, 4, 4, 5, 6, 7, 8, 8, 9, 12, 16)
# Either side of a vector, a warp and a tile.
_LARGE_EXTENTS = (17, 24, 31, 32, 33, 40, 48, 63, 64, 65, 72, 96, 100, 127, 128, 129, 136, 256, 260)
_SYMBOL_VALUES = ((3, 5, 7, 13, 37), (0, 1, 1, 1, 2), (8, 16, 32, 64, 72, 130))


class Unsuitable(Exception):
    """The op does not go with the operands that were drawn."""


def require(condition: object) -> None:
    if not condition:
        raise Unsuitable


def shape(x: relax.Var) -> Shape:
    return tuple(n.value if isinstance(n, tirx.IntImm) else n for n in x.ty.shape.values)


def dtype(x: relax.Var) -> str:
    return str(x.ty.dtype)


def is_static(*extents: Extent) -> bool:
    return all(isinstance(extent, int) for extent in extents)


def is_one(extent: Extent) -> bool:
    return is_static(extent) and extent == 1


def same(left: Shape, right: Shape) -> bool:
    return list(map(str, left)) == list(map(str, right))


def replaced(extents: Shape, axis: int, *new: Extent) -> Shape:
    return (*extents[:axis], *new, *extents[axis + 1 :])


class Draft:
    """`sizes` holds the values of the symbols in each run, so that an op can suit them all."""

    def __init__(self, rng: random.Random) -> None:
        self.rng = rng
        self.params: list[relax.Var] = []
        self.nodes: list[Node] = []
        #: What later ops may read, the newest last.
        self.tensors: list[relax.Var] = []
        #: The latest value of each parameter that is updated in place.
        self.updates: dict[relax.Var, relax.Var] = {}
        self.most_elements = rng.choices((600, 6_000, 40_000), (4, 5, 2))[0]
        self.symbols = [
            tirx.Var(name, "int64") for name in "nm"[: rng.choice((0,) * 7 + (1, 1, 2))]
        ]
        self.sizes = [
            {symbol: rng.choice(values) for symbol in self.symbols}
            for values in _SYMBOL_VALUES[: 3 if self.symbols else 1]
        ]
        self._builder = relax.BlockBuilder()
        # TVM spells a slice's extent otherwise once it knows that a symbol is a size.
        self._builder.begin_scope([relax.Var("sizes", relax.ShapeType(self.symbols))])

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def pick(self, *options: Any) -> Any:
        return self.rng.choice(options)

    # Shapes and types.

    def values(self, extent: Extent) -> list[int]:
        return [extent] if is_static(extent) else [symbols.number(extent, s) for s in self.sizes]

    def least(self, extent: Extent) -> int:
        return min(self.values(extent))

    def elements(self, extents: Shape) -> int:
        return math.prod(max(self.values(extent)) for extent in extents)

    def extent(self) -> Extent:
        if self.symbols and self.chance(0.35):
            return self.rng.choice(self.symbols)
        if self.chance(0.01):
            return 0
        return self.rng.choice(_SMALL_EXTENTS if self.chance(0.65) else _LARGE_EXTENTS)

    def shape(self, rank: int | None = None) -> Shape:
        rank = self.pick(0, *[1] * 3, *[2] * 10, *[3] * 5, 4, 4, 5) if rank is None else rank
        while self.elements(extents := tuple(self.extent() for _ in range(rank))) > max(
            self.most_elements, 1
        ):
            pass
        return extents

    def dtype(self, among: Sequence[str] = tuple(_DTYPE_WEIGHTS)) -> str:
        return self.rng.choices(among, [_DTYPE_WEIGHTS[name] for name in among])[0]

    def axis(self, x: relax.Var) -> int:
        rank = len(shape(x))
        require(rank)
        return rank - 1 if self.chance(0.3) else self.rng.randrange(rank)

    def spelled(self, axis: int, rank: int) -> int:
        """An axis as a user might write it: from either end."""
        return axis - rank if self.chance(0.3) else axis

    def broadcastable(self, extents: Shape) -> Shape:
        if self.chance(0.5):
            return extents
        kept = extents[self.rng.randint(0, len(extents)) if self.chance(0.5) else 0 :]
        return tuple(1 if self.chance(0.3) else extent for extent in kept)

    # Tensors.

    def param(self, extents: Shape, element: str) -> relax.Var:
        require(self.elements(extents) <= self.most_elements)
        self.params.append(relax.Var(f"x{len(self.params)}", relax.TensorType(extents, element)))
        return self.params[-1]

    def emit(self, expr: relax.Expr) -> relax.Var:
        expr = self._builder.normalize(expr)
        var = relax.Var(f"v{len(self.nodes)}", expr.ty)
        if isinstance(var.ty, relax.TensorType):
            require(isinstance(var.ty.shape, relax.ShapeExpr))
            require(all(self.least(extent) >= 0 for extent in shape(var)))
            require(self.elements(shape(var)) <= self.most_elements and len(shape(var)) <= 6)
            self.tensors.append(var)
        self.nodes.append(Node(var, expr))
        return var

    def function(self, func: tirx.PrimFunc, name: str) -> tvm.ir.GlobalVar:
        return self._builder.add_func(func, name)

    @property
    def functions(self) -> tvm.IRModule:
        return self._builder.get()

    def constant(self, values: Any, element: str) -> relax.Expr:
        return relax.const(tvm.runtime.tensor(np.asarray(values).astype(element)))

    def number(self, element: str) -> float:
        if element == "bool":
            return self.pick(0, 1)
        if element in INTEGERS:
            return self.pick(0, 1, 2, 3, 7, 100, *(() if element[0] == "u" else (-1, -3)))
        return self.pick(0.0, 1.0, -1.0, 2.0, 0.5, 0.1, -0.3, 3.0, 100.0, 1e-3)

    def existing(self, suits: Callable[[relax.Var], bool]) -> relax.Var | None:
        candidates = [x for x in (*self.params, *self.tensors) if suits(x)]
        return self.rng.choice(candidates) if candidates else None

    def operand(self, extents: Shape, element: str) -> relax.Var:
        """A tensor of this type: one that the graph has, a new input, or a little work on one."""
        found = self.existing(lambda x: dtype(x) == element and same(shape(x), extents))
        if found is not None and self.chance(0.6):
            return found
        how = self.rng.random()
        if how < 0.1:
            return self.emit(relax.op.astype(self.param(extents, self.dtype()), element))
        if how < 0.17 and len(extents) >= 2:
            order = [*range(len(extents) - 2), len(extents) - 1, len(extents) - 2]
            source = self.param(tuple(extents[axis] for axis in order), element)
            return self.emit(relax.op.permute_dims(source, order))
        x = self.param(extents, element)
        if how < 0.25 and element in (*FLOATS, *INTEGERS):
            return self.emit(relax.op.add(x, self.constant(self.number(element), element)))
        return x

    def as_type(self, x: relax.Var, among: Sequence[str]) -> relax.Var:
        return x if dtype(x) in among else self.emit(relax.op.astype(x, self.dtype(among)))

    def indices(self, extents: Shape, bound: Extent) -> relax.Expr:
        """Positions on an axis of extent `bound`: given, constant or computed."""
        op, least = relax.op, self.least(bound)
        require(least > 0)
        element, how = self.pick("int32", "int64"), self.rng.random()
        if how < 0.12 and is_static(*extents) and self.elements(extents) <= 64:
            count = math.prod(extents)
            values = [self.rng.randrange(-least * self.chance(0.3), least) for _ in range(count)]
            return self.constant(np.reshape(values, extents), element)
        if how < 0.2 and self.elements((*extents, least)) <= self.most_elements:
            return self.emit(op.argmax(self.operand((*extents, least), "float32"), -1))
        if how < 0.35:
            source = self.existing(lambda x: dtype(x) in INTEGERS[:2] and same(shape(x), extents))
            source = self.param(extents, element) if source is None else source
            if self.chance(0.5):
                return self.emit(op.clip(source, 0, least - 1))
            tripled = self.emit(op.multiply(source, self.constant(3, dtype(source))))
            return self.emit(op.floor_mod(tripled, self.constant(least, dtype(source))))
        if how < 0.42:
            inner = self.param((self.pick(1, 3, 8),), element)
            return self.emit(op.take(inner, self.param(extents, element), 0))
        if how < 0.48:
            return self.emit(op.astype(self.param(extents, self.pick(*INTEGERS)), element))
        ids = self.param(extents, element)
        if how < 0.55 and is_static(bound):
            is_negative = self.emit(op.less(ids, self.constant(0, element)))
            wrapped = self.emit(op.add(ids, self.constant(bound, element)))
            return self.emit(op.where(is_negative, wrapped, ids))
        return ids


#: Adds ops that read the given tensor.
Move = Callable[[Draft, relax.Var], Any]
MOVES: dict[Move, float] = {}


def move(weight: float) -> Callable[[Move], Move]:
    def register(function: Move) -> Move:
        MOVES[function] = weight
        return function

    return register
