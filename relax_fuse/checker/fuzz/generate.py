"""One seed gives one graph, with its inputs."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import tvm
from tvm import relax

from ..graph import Graph, Node
from ..reference.bounds import is_float, limits
from ..shapes import outline_at
from ..trials import Trial, aimed_trials, made
from . import (
    attention,
    contractions,
    elementwise,
    indexing,
    reduced_products,
    rotations,
    views,
    windows,
)
from .draft import MOVES, Draft, Move, Unsuitable
from .in_place import STATE_MOVES, write_in_place

_AIM = 1 / 16
_FLOAT_EDGES = (np.nan, np.inf, -np.inf, 0.0, -0.0, 0.5, -1.5, 2.5, 300.0, -6e4, 1e-7, 1e20)


def generate(seed: int, steps: int | None = None) -> tuple[Graph, list[dict[str, int]]]:
    """A graph, and values for its symbols at which it is valid. A step adds an op or a few."""
    rng = random.Random(seed)
    while True:
        draft = Draft(rng)
        try:
            _begin(draft)
        except Unsuitable:
            continue
        count = steps or rng.choice((1, 2, 2, 3, 3, 4, 4, 5, 6, 8))
        # A write keeps the ops around it from fusing, so most graphs go without.
        write_at = rng.randrange(count) if seed % 8 == 7 else None
        for at in range(count):
            _step(draft, {write_in_place: 1} if at == write_at else MOVES)
            while seed % 8 == 6 and draft.chance(0.4 if draft.updates else 0.7):
                _step(draft, STATE_MOVES)
        if draft.tensors:
            return _finish(draft)


def _begin(d: Draft) -> None:
    """Most graphs start anywhere. Some start where only one schedule would otherwise seldom be."""
    how = d.rng.random()
    if how < 0.14:
        d.most_elements = 80_000
        rows = d.pick(d.extent(), d.extent(), 64, 130, 264)
        leading = d.pick((rows,), (rows,), (rows,), (d.pick(2, 3), rows))
        depth = d.pick(d.extent(), *contractions.ALIGNED_EXTENTS)
        d.operand((*leading, depth), d.pick("float16", "bfloat16"))
        if d.chance(0.3):
            _step(d, {indexing.take: 1})
        _step(d, {contractions.matmul: 3, contractions.gated_pair: 1})
    elif how < 0.17:
        length = d.pick(1000, 1024, 4100, 4100, 33_000, 70_001)
        extents = (d.pick(1, 4, 5), length)
        d.most_elements = 6 * length
        d.param(d.pick(extents, extents[::-1]), d.dtype())
        rows = (contractions.reduction, contractions.norm, contractions.normalise_by_hand)
        _step(d, {**dict.fromkeys(rows, 1), contractions.scan: 0.5, contractions.sort: 0.5})
    elif how < 0.22:
        # Schedules treat an extent of 1 apart, and then meet an epilogue that they did not expect.
        d.param((d.pick(1, d.extent()), d.pick(1, d.extent())), d.pick("float32", "float16"))
        _step(d, {contractions.matmul: 3, contractions.reduction: 1})
        _step(d, dict.fromkeys((elementwise.binary, views.pad, indexing.take), 1))
    elif how < 0.27:
        attention.begin(d)
    elif how < 0.29:
        reduced_products.begin(d)
    elif how < 0.32:
        rotations.begin(d)
    elif how > 0.97:
        windows.begin(d)
        if d.chance(0.3):
            _step(d, dict.fromkeys((elementwise.binary, views.pad, indexing.take), 1))
        _step(d, {windows.slide: 2, windows.spread: 1})
    else:
        d.param(d.shape(), d.dtype())


def _step(d: Draft, moves: dict[Move, float]) -> None:
    for _ in range(10):
        known = d.tensors or d.params[:1]
        x = known[-1] if d.chance(0.75) else d.rng.choice([*d.params[:1], *known])
        marks = [(items, len(items)) for items in (d.params, d.nodes, d.tensors)]
        try:
            d.rng.choices(list(moves), list(moves.values()))[0](d, x)
            return
        except Unsuitable:
            for items, length in marks:
                del items[length:]


def _finish(d: Draft) -> tuple[Graph, list[dict[str, int]]]:
    read = {var for node in d.nodes for var in node.operands}
    outputs = [x for x in d.tensors if x not in read or d.chance(0.06)]
    outputs += [new for new in d.updates.values() if new not in set(outputs)]
    if d.chance(0.02):
        outputs.append(d.pick(*outputs, *d.params))
    # An input such as (2 * n,) gives `n` no value, so each symbol has one that does.
    anchors = [relax.Var(f"{s.name}_long", relax.TensorType([s], "float32")) for s in d.symbols]
    graph = Graph([*d.params, *anchors], d.nodes, outputs, d.functions, updates=d.updates).pruned()
    if d.chance(0.2):
        graph = replace(graph, nodes=_grouped(d, graph.nodes))
    used = {s for param in graph.params for s in relax.analysis.tir_vars_in_type(param.ty)}
    sizes = [{s.name: value for s, value in each.items() if s in used} for each in d.sizes]
    return graph, sizes if used else sizes[:1]


def _grouped(d: Draft, nodes: Sequence[Node]) -> list[Node]:
    begin = d.pick(0, d.rng.randrange(len(nodes)))
    end = d.pick(len(nodes), d.rng.randint(begin + 1, len(nodes)))
    return [replace(n, group="group") if begin <= at < end else n for at, n in enumerate(nodes)]


def trials_of(
    mod: tvm.IRModule,
    sizes: Sequence[dict[str, int]],
    seed: int,
    *,
    wild_integers: bool,
    aim: float = _AIM,
) -> list[Trial]:
    """Plain inputs at each of `sizes`, aimed ones, and last ones with all sorts of edges at once.

    `wild_integers` also gives indices that are negative or out of range, and divisors of zero.
    """
    plain = [made(each, outline_at(mod, each), seed) for each in sizes]
    # The emulator's budget on any device, so that a seed gives the same inputs everywhere.
    aimed, _ = aimed_trials(mod, plain, None, seed, "emulator", aim)
    rng = np.random.default_rng(seed)
    edges = [_with_edges(rng, array, wild_integers) for array in plain[0].inputs]
    return [*plain, *aimed, replace(plain[0], inputs=edges, aim="edges")]


def _with_edges(rng: np.random.Generator, array: np.ndarray, wild_integers: bool) -> np.ndarray:
    if is_float(array.dtype.name):
        edges = np.array(_FLOAT_EDGES)
    elif wild_integers and array.dtype != bool:
        least, greatest = map(int, limits(array.dtype.name))
        numbers = (0, -1, -2, -7, -1000, 1000, least, greatest)
        edges = np.array([n for n in numbers if least <= n <= greatest], array.dtype)
    else:
        return array
    # Few enough that some rows and sums stay finite.
    is_edge = rng.random(array.shape) < min(0.3, 6 / max(array.size, 1))
    with np.errstate(all="ignore"):
        return np.where(is_edge, rng.choice(edges, array.shape).astype(array.dtype), array)
