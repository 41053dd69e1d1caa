"""Conditions on whole tiles, against their values at every point."""

import itertools
import operator
import random

import pytest

from relax_fuse.ir.conditions import all_of, any_of, may_be_nonzero
from relax_fuse.ir.index import ZERO, Index, Var, as_index, extremum
from relax_fuse.ir.live import Range, coverage, live_range
from relax_fuse.ir.node import Rewriter
from relax_fuse.ir.value import (
    FALSE,
    TRUE,
    Load,
    Op,
    Tensor,
    cast,
    const,
    index_value,
    less,
    load,
    op,
)

M, K = Var("m", 12), Var("k", 20)
FIRST, LAST = Var("first", 12), Var("last", 12)
TILE = {M: (FIRST, LAST)}
LENGTH = load(Tensor("length", (as_index(1),), "int64"), [ZERO])
FUNCTIONS = {"lt": operator.lt, "le": operator.le, "sub": operator.sub, "min": min, "max": max}


def evaluator(values, data):
    def fold(node):
        if isinstance(node, Load):
            return const(data[node.offset.constant], node.dtype)
        if not isinstance(node, Op):
            return node
        numbers = [arg.number for arg in node.args]
        return const(FUNCTIONS.get(node.name, int)(*numbers), node.dtype)

    rewrite = Rewriter({var: as_index(number) for var, number in values.items()}, fold)

    def evaluate(node):
        result = rewrite(node)
        return result.constant if isinstance(result, Index) else result.number

    return evaluate


def random_condition(generator, depth=2):
    pick = generator.choice
    if depth and generator.random() < 0.6:
        parts = [random_condition(generator, depth - 1) for _ in range(2)]
        chosen = op("select", *parts, pick([TRUE, FALSE, random_condition(generator, 0)]))
        return pick([all_of(parts), any_of(parts), op("logical_not", parts[0]), chosen])
    rows = pick([M, M * -2, M // 4 * 4, M % 5, extremum("min", M, as_index(7)), ZERO])
    index = rows + pick([K, K * -1, K * 3, ZERO, K // 4 * -4, K % 7]) + pick(range(-9, 9))
    sides = pick(
        [(index_value(index), LENGTH), (cast(index_value(index), "int32"), const(2, "int32"))]
    )
    return pick([less(index, ZERO), op(pick(["lt", "le"]), *sides[:: pick([1, -1])])])


def test_no_point_contradicts_its_tile():
    generator, narrowed = random.Random(0), 0
    for _ in range(100):
        condition, data = random_condition(generator), [generator.choice([-(2**63), -3, 6, 2**62])]
        first = generator.randrange(10)
        of_tile = evaluator({FIRST: first, LAST: first + 2}, data)
        start, end = map(of_tile, live_range(condition, K, TILE))
        narrowed += start > 0 or end < 20
        may_hold, may_fail = map(of_tile, coverage(condition, {**TILE, K: (ZERO, as_index(3))}))
        for m, k in itertools.product(range(first, first + 3), range(20)):
            holds = evaluator({M: m, K: k}, data)(condition)
            assert start <= k < end or not holds
            assert k > 3 or (may_hold if holds else may_fail)
    assert narrowed > 30


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        (less(K, M + 1), (0, 8)),
        (all_of([less(K, M + 1), less(M - 3, K)]), (2, 8)),
        (op("select", less(K, M + 1), less(M - 3, K), FALSE), (2, 8)),
        (less(K // 3, M // 3 + 1), (0, 9)),
        (op("lt", index_value(K), LENGTH), (0, 6)),
        (op("logical_not", op("le", index_value(K), LENGTH)), (7, 20)),
        (op("lt", cast(index_value(M * 100), "int8"), const(0, "int8")), (0, 20)),
        (less(M, as_index(4)), (20, 0)),
    ],
    ids=["causal", "band", "select", "blocks", "length", "past a length", "wraps", "dead rows"],
)
def test_ranges_are_tight(condition, expected):
    of_tile = evaluator({FIRST: 4, LAST: 7}, [6])
    assert Range(*map(of_tile, live_range(condition, K, TILE))) == expected


def test_a_map_is_judged_by_its_ends_only_within_a_run():
    def covered(run):
        experts = Tensor("experts", (as_index(24),), "int32", padded_runs=run)
        return coverage(op("le", const(0, "int32"), load(experts, [M + 12])), TILE)

    data = [0] * 17 + [-1] * 7
    for rows, expected in {(0, 4): (1, 0), (4, 5): (1, 1), (5, 11): (0, 1)}.items():
        assert tuple(map(evaluator({FIRST: rows[0], LAST: rows[1]}, data), covered(12))) == expected
    assert covered(6) == covered(None) == (TRUE, TRUE)


def test_zero_times_what_may_be_nan_is_not_zero():
    def data(dtype):
        return load(Tensor("x", (as_index(20),), dtype), [K])

    def term(other):
        masked = op("select", mask, data("float16"), const(0, "float16"))
        return may_be_nonzero(op("mul", cast(masked, "float32"), cast(other, "float32")))

    mask = less(K, M)
    assert term(data("float16")) is TRUE
    assert term(cast(data("int32"), "float16")) is TRUE  # It may round to infinity.
    assert term(cast(data("int8"), "float16")) is mask
    assert term(op("select", mask, data("float32"), const(0, "float32"))) is mask
    assert term(op("select", mask, data("float32"), const(1, "float32"))) is mask
    assert may_be_nonzero(const(-0.0, "float32")) is FALSE
