"""Scans, sorts, top-k, medians and searches."""

import numpy as np
import pytest
from support.graphs import bind, module, uniform
from support.layers import op
from support.targets import WIDE_WARPS, target_for
from tvm import relax

import relax_fuse
from relax_fuse.emulator import KernelFault
from relax_fuse.errors import UsageError
from relax_fuse.runner import build
from relax_fuse.testing import assert_fused


def run(graph, x, device, spec=None):
    return relax_fuse.run(module(graph, spec or x), [x], device=device)


@pytest.mark.parametrize(
    ("dtype", "axis"), [("float16", 1), ("bfloat16", 0), ("float8_e4m3fn", None)]
)
def test_a_scan_of_narrow_floats_rounds_once(device, dtype, axis):
    # Eighths sum exactly in float32, in any order.
    x = (np.random.default_rng(0).integers(0, 9, (1200, 2)) / 8).astype(dtype)
    x = x.T.copy() if axis == 1 else x[: 1200 if axis == 0 else 200]
    expected = np.cumsum(x.astype("f4"), axis).astype(dtype)
    np.testing.assert_array_equal(run(lambda x: op.cumsum(x, axis), x, device), expected)


@pytest.mark.slow
def test_check_holds_a_scan_to_float32_sums(device):
    mod = module(lambda x: op.cumsum(x, 1), ((2, 900), "bfloat16"))
    assert_fused(mod, device=device)
    assert not relax_fuse.check(mod, pipeline="stock", device=device).ok


def test_a_running_product_recovers_from_leaving_the_range_of_a_half(device):
    x = np.array([[2.0**10, 2.0**10, 2.0**-10, 2.0**-10, 3]], "float16")
    result = run(lambda x: op.cumprod(x, 1, None, True), x, device)
    np.testing.assert_array_equal(result, [[1, 2**10, np.inf, 2**10, 1]])


def test_fp8_is_ordered_and_keeps_its_infinities(device):
    levels = np.array([np.inf, -np.inf, *(2.0 ** np.arange(-9, 10)), *-(2.0 ** np.arange(-9, 10))])
    wide = np.random.default_rng(0).permuted(np.tile(levels, (2, 1)), axis=1).astype("f4")
    bounds = np.array([-3, 0, 3], "float8_e5m2")

    def graph(x):
        places = op.argsort(x, -1), op.bucketize(x, relax.const(bounds))
        return op.sort(x, -1, descending=True), op.topk(x, 35, -1, "values"), *places

    descending, top, order, buckets = run(graph, wide.astype("float8_e5m2"), device)
    np.testing.assert_array_equal(descending.astype("f4"), np.sort(wide)[:, ::-1])
    np.testing.assert_array_equal(top, descending[:, :35])
    np.testing.assert_array_equal(order, np.argsort(wide))
    np.testing.assert_array_equal(buckets, np.searchsorted(bounds.astype("f4"), wide))


def with_ties_and_nans(shape, dtype):
    levels = [np.nan, -np.nan, np.inf, -np.inf, -0.0, *range(-4, 5)]
    return np.random.default_rng(0).choice(levels, shape).astype(dtype)


@pytest.mark.parametrize(
    ("shape", "dtype", "axis"), [((2, 150, 3), "float16", 1), ((4, 21), "float64", -1)]
)
def test_sorts_are_stable_along_any_axis_and_put_nan_last(device, shape, dtype, axis):
    def graph(x):
        return op.argsort(x, axis), op.sort(x, axis), op.topk(x, 20, axis, "indices")

    x = with_ties_and_nans(shape, dtype)
    order, ascending, top = run(graph, x, device)
    np.testing.assert_array_equal(order, np.argsort(x, axis, kind="stable"))
    assert ascending.tobytes() == np.take_along_axis(x, order, axis).tobytes()
    downwards = np.argsort(-np.nan_to_num(x, nan=9, posinf=8), axis, kind="stable")
    np.testing.assert_array_equal(top, downwards.take(range(20), axis))


def test_integers_sort_down_columns(device):
    x = np.random.default_rng(0).integers(-99, 99, (9, 4), "int8")
    np.testing.assert_array_equal(run(lambda x: op.sort(x, 0), x, device), np.sort(x, 0))


def test_nan_is_the_median_of_its_row_and_lies_in_the_last_bucket(device):
    x, bounds = with_ties_and_nans((12, 5), "float32"), np.array([-3, 0, 3], "float32")
    medians, buckets = run(
        lambda x: (op.median(x, 1)[0], op.bucketize(x, relax.const(bounds))), x, device
    )
    assert 0 < np.isnan(medians).sum() < len(x)
    np.testing.assert_array_equal(medians, np.median(x, 1))
    np.testing.assert_array_equal(buckets, np.searchsorted(bounds, x))


@pytest.mark.slow
def test_sorts_and_scans_run_at_every_symbolic_size(device):
    def graph(x):
        return op.sort(x, 1), op.cumsum(x, 1), op.cumsum(x, 0), op.cumprod(x)

    program = build(module(graph, (("rows", "columns"), "int32")), device=device)
    for shape in [(0, 20), (3, 0), (5, 7)]:
        x = np.random.default_rng(0).choice(np.int32([-1, 1, 2]), shape)
        expected = np.sort(x), np.cumsum(x, 1), np.cumsum(x, 0), np.cumprod(x, dtype=x.dtype)
        for result, right in zip(program(x), expected, strict=True):
            np.testing.assert_array_equal(result, right)


def orderings(x):
    return op.argsort(x, 1), op.cumsum(x, 1)


def right_orderings(x):
    return np.argsort(x, 1, kind="stable"), np.cumsum(x, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize("shape", [(70_000, 8), (1, 40_000_000)], ids=str)
def test_sorts_and_scans_of_many_rows_and_of_long_ones(shape, is_static):
    def graph(x):
        return *orderings(x), op.cumsum(x, 1, None, True), op.cumprod(x, 1)

    x = 2 * np.random.default_rng(0).integers(-50, 50, shape, "int8").astype("int32") + 1
    results = run(graph, x, "cuda", (shape if is_static else ("rows", "columns"), "int32"))
    order, sums = right_orderings(x.astype("int8"))
    for result, right in zip(results, (order, sums, sums - x, x.cumprod(1, "int32")), strict=True):
        np.testing.assert_array_equal(result, right)


@pytest.mark.slow
def test_a_median_along_one_axis_comes_with_its_place(device):
    x = uniform(3, 6, 2)
    values, places = run(lambda x: op.median(x, -2), x, device, ((3, "n", 2), "float32"))
    np.testing.assert_array_equal(values, np.sort(x, 1)[:, 2])
    np.testing.assert_array_equal(places, np.argsort(x, 1)[:, 2])


@pytest.mark.parametrize("axes", [None, (0, 2)])
def test_a_median_over_several_axes(device, axes):
    x = uniform(3, 7, 5)
    result = run(lambda x: op.median(x, axes and list(axes), keepdims=True), x, device)
    np.testing.assert_array_equal(result, np.median(x, axes, keepdims=True))


def test_an_op_on_a_tensor_of_unknown_shape_is_told_what_it_needs(device):
    with pytest.raises(UsageError, match=r"main: exp .* R\.match_cast"):
        run(lambda x: op.exp(op.unique(x)), uniform(9), device)


def right_order(x, axis=-1, descending=False):
    """NaN is the largest number, the zeros are equal, and equals keep their places."""
    if "float" in x.dtype.name:
        x = x.astype("f8")
    ranks = np.unique(x, return_inverse=True, equal_nan=True)[1].reshape(x.shape)
    return np.argsort(-ranks if descending else ranks, axis, kind="stable")


def any_bits(shape, dtype):
    """Every kind of number that the type has, many of them twice."""
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    pool = rng.integers(0, 256, (np.prod(shape) // 2, dtype.itemsize), "uint8").view(dtype)[:, 0]
    x = rng.choice(pool, shape)
    if "float" not in dtype.name:
        return x
    return np.where(rng.random(shape) < 0.01, with_ties_and_nans(shape, dtype), x)


def assert_ranked(results, x, axis=-1, descending=False):
    values, places = results
    order = right_order(x, axis, descending).take(range(places.shape[axis]), axis)
    np.testing.assert_array_equal(places, order)
    assert values.tobytes() == np.take_along_axis(x, order, axis).tobytes()


def schedules(mod, target=None):
    (kernel,) = relax_fuse.explain(mod, target).kernels
    return ", ".join(kernel.schedules)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(
    ("shape", "axis", "dtype", "descending", "schedule"),
    [
        ((70, 2), 1, "int8", True, "network of 2"),
        ((2, 3000), 1, "float32", True, "network of 4096"),
        ((1500, 2), 0, "uint64", False, "network of 2048"),
        ((2, 9000), 1, "bfloat16", True, "2 radix passes"),
        ((4200, 2), 0, "float8_e4m3fn", False, "1 radix pass"),
        ((5000,), 0, "float32", False, "4 radix passes"),
        pytest.param((2100,), 0, "float64", True, "8 radix passes", marks=pytest.mark.slow),
        pytest.param((2, 2100), 1, "int64", False, "8 radix passes", marks=pytest.mark.slow),
    ],
)
def test_values_and_places_come_from_one_sort(device, shape, axis, dtype, descending, schedule):
    x = any_bits(shape, dtype)
    mod = module(lambda x: (op.sort(x, axis, descending), op.argsort(x, axis, descending)), x)
    assert schedule in schedules(mod)
    assert_ranked(relax_fuse.run(mod, [x], device=device), x, axis, descending)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(
    ("shape", "axis", "count", "dtype", "largest", "schedule"),
    [
        ((3, 300), 1, 40, "float16", True, "network"),
        ((700, 3), 0, 17, "float32", False, "radix select"),
        ((2, 20_000), 1, 1, "int16", False, "in parts"),
        ((2, 20_000), 1, 50, "bfloat16", True, "in parts"),
        ((30_000,), 0, 2048, "float32", True, "in parts"),
        ((9000,), 0, 1000, "float64", False, "in parts"),
        ((5000,), 0, 3000, "uint8", True, "radix pass"),
    ],
)
def test_top_k_takes_the_first_of_equals(device, shape, axis, count, dtype, largest, schedule):
    x = any_bits(shape, dtype)
    mod = module(lambda x: op.topk(x, count, axis, largest=largest, dtype="int64"), x)
    assert schedule in schedules(mod)
    assert_ranked(relax_fuse.run(mod, [x], device=device), x, axis, largest)


def test_top_k_of_rows_that_keep_its_pool_full_or_never_split(device):
    rising = np.arange(40_000, dtype="float32")
    x = np.stack([rising, -rising, rising // 9000, rising * 0, rising * np.nan, rising - np.inf])
    mod = module(lambda x: op.topk(x, 30), x)
    for sm_count in (1, 6):  # A block takes a whole row, and half of one.
        pipeline = relax_fuse.get_pipeline(None, sm_count=sm_count)
        assert_ranked(build(mod, device=device, pipeline=pipeline)(x), x, descending=True)


def test_top_k_at_every_symbolic_size(device):
    program = build(module(lambda x: op.topk(x, 20), (("rows", "n"), "float16")), device=device)
    for shape in [(0, 30), (3, 20), (2, 64), (2, 65), (2, 512), (2, 513), (1, 17_000)]:
        x = with_ties_and_nans(shape, "float16")
        assert_ranked(program(x), x, descending=True)


@pytest.mark.parametrize("ordering", [op.sort, op.cumsum])
def test_an_axis_that_is_not_there_is_refused(ordering):
    with pytest.raises(UsageError, match="has no axis 2"):
        relax_fuse.explain(module(lambda x: ordering(x, 2), ((2, 3), "int8")))


def test_a_row_too_long_to_count_is_refused():
    with pytest.raises(UsageError, match="sort takes rows of 1 to 2,147,483,647 elements"):
        relax_fuse.explain(module(op.sort, ((2**31,), "int8")))


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((2, 20_001), 1), ((50, 24), 1), ((3000, 6), 0), ((2, 600, 128), 1), ((5, 4000), 0)],
    ids=str,
)
def test_scans_along_and_across_memory(device, shape, axis):
    x = 2 * np.random.default_rng(0).integers(-9, 9, shape, "int32") + 1
    sums, products = run(lambda x: (op.cumsum(x, axis, None, True), op.cumprod(x, axis)), x, device)
    np.testing.assert_array_equal(sums, x.cumsum(axis) - x)
    np.testing.assert_array_equal(products, x.cumprod(axis, "int32"))


def test_a_long_scan_at_every_symbolic_size(device):
    program = build(module(lambda x: op.cumsum(x, 1), (("rows", "n"), "int32")), device=device)
    for shape in [(5, 1024), (3, 1025), (2, 5000), (1, 30_001), (2, 20_000)]:
        x = np.random.default_rng(0).integers(-9, 9, shape, "int32")
        np.testing.assert_array_equal(program(x), x.cumsum(1))


def test_a_scan_takes_gathers_before_it_and_an_epilogue_after(device):
    def graph(table, ids, bias):
        terms = bind(op.exp(op.take(table, ids, 0)))
        sums = bind(op.cumsum(terms, 1))
        return sums, op.flatten(op.astype(sums - terms + bias, "float16"))

    mod = module(graph, ((9, 40), "float32"), ((5,), "int32"), ((40,), "float32"))
    assert_fused(mod, kernels=["scan"], device=device)


def test_an_index_of_a_term_is_checked_where_the_epilogue_drops_its_result():
    def graph(table, ids, keep):
        return op.where(keep, op.cumsum(op.take(table, ids)), relax.const(0, "float32"))

    given = uniform(4), np.int32([9, 1, 2]), np.array([False, True, True])
    with pytest.raises(KernelFault, match="index 9 is out of range"):
        build(module(graph, *given), device="emulator")(*given)


def test_top_k_computes_its_scores_as_it_loads(device):
    def graph(table, ids, temperature):
        return op.topk(op.astype(op.take(table, ids, 0), "float32") / temperature, 20)

    mod = module(graph, ((4, 600), "bfloat16"), ((2,), "int32"), ((2, 1), "float32"))
    assert_fused(mod, kernels=["topk"], device=device)


@pytest.mark.slow
@pytest.mark.parametrize(
    "target", [WIDE_WARPS, target_for("sm_70", "emulator")], ids=["64", "sm_70"]
)
def test_other_gpus(target):
    def graph(x):
        both = op.sort(x), op.argsort(x)
        return *both, op.topk(x, 200), op.cumsum(x, 1, "int32"), op.cumsum(x, 0, "int32")

    x = any_bits((3, 16_500), "int8")
    values, places, top, *sums = build(module(graph, x), device="emulator", target=target)(x)
    assert_ranked((values, places), x)
    assert_ranked(top, x, descending=True)
    np.testing.assert_array_equal(sums, [x.cumsum(1), x.cumsum(0)])


@pytest.mark.slow
def test_a_search_among_any_number_of_boundaries(device):
    def graph(x, edges):
        return op.bucketize(x, edges), op.bucketize(x, edges, right=True)

    x = with_ties_and_nans((50,), "float32")
    program = build(module(graph, x, (("n",), "float32")), device=device)
    for count in (0, 1, 7, 8, 50):
        edges = np.sort(x[:count])
        expected = [np.searchsorted(edges, x, side) for side in ("left", "right")]
        np.testing.assert_array_equal(program(x, edges), expected)


@pytest.mark.parametrize("length", [0, 4])
def test_a_row_shorter_than_k_is_refused(device, length):
    mod = module(lambda x: op.topk(x, 5, ret_type="values"), ((2, "n"), "float32"))
    x = np.arange(10, dtype="float32").reshape(2, 5)
    np.testing.assert_array_equal(relax_fuse.run(mod, [x], device=device), x[:, ::-1])
    with pytest.raises(ValueError, match="shorter than the k"):
        relax_fuse.run(mod, [x[:, :length].copy()], device=device)
