"""The reference where libraries disagree, against values worked out by hand."""

import numpy as np
import pytest
from support.graphs import module
from support.reference import accepts, each, value_of
from tvm import relax

from relax_fuse.checker.compare import compare
from relax_fuse.checker.reference import enclose, evaluate
from relax_fuse.checker.reference.bounds import round_to

op, nn = relax.op, relax.op.nn
NAN, INF = np.nan, np.inf


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_rounding_agrees_with_the_dtype(dtype):
    x = (np.random.default_rng(0).standard_normal(5000) * np.logspace(-9, 2, 5000)).astype("f4")
    np.testing.assert_array_equal(round_to(x.astype("f8"), dtype), x.astype(dtype).astype("f8"))


def test_casts_saturate():
    x = np.array([1e9, -INF, NAN, -1.9, 300.7], "float32")
    fp8, small, wide = value_of(
        lambda x: tuple(op.astype(x, t) for t in ("float8_e4m3fn", "int8", "int64")), x
    )
    np.testing.assert_array_equal(fp8.astype("f4"), [448, -448, NAN, -1.875, 288])
    assert small.tolist() == [127, -128, 0, -1, 127]
    assert wide.tolist() == [10**9, -(2**63), 0, -1, 300]


def test_undefined_indices_wrap_once_and_then_clamp():
    x, ids = np.arange(4, dtype="int32"), np.array([-1, -4, -9, 4, 2])
    mod = module(lambda x, i: op.take(x, i, 0), x, ids)
    for form in (mod, relax.transform.LegalizeOps()(mod)):
        assert evaluate(form, [x, ids]).tolist() == [3, 0, 0, 3, 2]


def test_integer_division_truncates_and_gives_zero_for_zero():
    a, b = np.array([-7, 7, 5], "int32"), np.array([2, -2, 0], "int32")
    assert value_of(op.divide, a, b).tolist() == [-3, -3, 0]


def test_a_remainder_of_floats_is_exact():
    a, b = np.float32([1e9, 1]), np.float32([7, 0.1])
    assert accepts(op.floor_mod, [a, b], a % b)
    assert not accepts(op.floor_mod, [a, b], a - np.floor(a / b) * b)
    assert not accepts(op.floor_divide, [a[1:], b[1:]], np.floor(a / b)[1:])


def test_sorts_and_scans():
    x = np.array([[3, 1, 2], [0, 5, 4]], "float32")
    build = each(
        op.sort, op.argsort, lambda x: op.topk(x, 2), lambda x: op.cumsum(x, 1, exclusive=True)
    )
    ordered, order, (top, sources), sums = value_of(build, x)
    assert ordered.tolist() == [[1, 2, 3], [0, 4, 5]]
    assert order.tolist() == [[1, 2, 0], [0, 2, 1]]
    assert (top.tolist(), sources.tolist()) == ([[3, 2], [5, 4]], [[0, 2], [1, 2]])
    assert sums.tolist() == [[0, 3, 4], [0, 0, 5]]


def test_medians_and_buckets():
    x, edges = np.float32([[3, 1, 2, 9], [0, 5, 4, 7]]), np.float32([1, 4])
    (middle, place), overall = value_of(
        each(lambda x: op.median(x, 1), lambda x: op.median(x, keepdims=True)), x
    )
    assert (middle.tolist(), place.tolist(), overall.tolist()) == ([2, 4], [2, 2], [[3]])
    left, right = np.array([[1, 0, 1, 2], [0, 2, 1, 2]]), np.array([[1, 1, 1, 2], [0, 2, 2, 2]])
    assert accepts(op.bucketize, [x, edges], left)
    assert not accepts(op.bucketize, [x, edges], right)
    assert accepts(lambda x, edges: op.bucketize(x, edges, right=True), [x, edges], right)


def test_a_draw_may_fall_either_way_only_at_the_edge_of_a_token():
    chances, row = np.float32([[0.25, 0, 0.25, 0.5]]), np.array([[0]])
    for level, tokens in [(0.1, [0]), (0.3, [2]), (0.5, [2, 3]), (0.9, [3])]:
        given = [chances, np.float32([[level]]), row]
        draw = op.multinomial_from_uniform
        assert [n for n in range(4) if accepts(draw, given, np.array([[n]]))] == tokens


def test_nan_is_the_largest_number_and_the_median_of_its_row():
    def build(x):
        op = relax.op
        return op.sort(x, descending=True), op.argsort(x, descending=True), op.median(x, [0])

    x = np.array([1, np.nan, np.inf, -2], "float32")
    bounds = enclose(module(build, x), [x])
    median = np.array(np.nan, "float32"), np.array(1)
    right = x[[1, 2, 0, 3]], np.array([1, 2, 0, 3], "int32"), median
    wrong = x[[2, 0, 3, 1]], np.array([2, 0, 3, 1], "int32"), (np.array(x[0]), np.array(0))
    assert all(output.ok for output in compare(right, bounds))
    assert not any(output.ok for output in compare(wrong, bounds))
