"""State is updated in place, at the cost of the rows that change."""

import numpy as np
import pytest
from support.graphs import bind, module, uniform
from support.layers import cut, linear, nn, op, rms_norm
from support.updates import kernels_of, largest_store, put, updating
from tvm import relax

import relax_fuse
from relax_fuse.checker import observation
from relax_fuse.checker.reference import evaluate
from relax_fuse.errors import UsageError
from relax_fuse.testing import assert_fused

CACHE, ROWS = uniform(2, 40, 16), uniform(2, 3, 16, seed=1)


def ids(*numbers):
    return np.array(numbers, "int64")


def assert_runs(mod, inputs, device, tolerance=0, **options):
    """An updated result is read from its parameter. Of repeated indices, the last must win."""
    results, expected = relax_fuse.run(mod, inputs, device=device, **options), evaluate(mod, inputs)
    pairs = (
        zip(results, expected, strict=True) if isinstance(results, tuple) else [(results, expected)]
    )
    for result, wanted in pairs:
        np.testing.assert_allclose(result, wanted, rtol=tolerance, atol=tolerance)


def kinds(mod):
    return [kernel.kind for kernel in kernels_of(mod)]


def results_of(mod):
    return [tensor for kernel in kernels_of(mod) for tensor in kernel.outputs]


def by_slice(cache, rows, _):
    return op.slice_scatter(cache, rows, 5, 11, 2, axis=1)


def by_elements(cache, rows, at):
    spread = op.broadcast_to(op.reshape(at, (1, 3, 1)), (2, 3, 16))
    return op.scatter_elements(cache, spread, rows, axis=1)


def by_index_put(cache, rows, at):
    places = op.arange(2, dtype="int64"), at, op.arange(16, dtype="int64")
    shapes = (2, 1, 1), (1, 3, 1), (1, 1, 16)
    return op.index_put(cache, list(map(op.reshape, places, shapes)), rows)


def from_a_loaded_start(cache, rows, at):
    return put(cache, op.add(op.arange(3, dtype="int64"), cut(at, 0, 0, 1)), rows, 1)


def through_a_reshape(cache, rows, at):
    flat = put(op.reshape(cache, (2, 40, 4, 4)), at, op.reshape(rows, (2, 3, 4, 4)), 1)
    return op.reshape(flat, (2, 40, 16))


def into_each_layer(cache, rows, at):
    for layer in range(2):
        part = put(cut(cache, 0, layer, layer + 1), at, cut(rows, 0, layer, layer + 1), 1)
        cache = bind(op.slice_scatter(cache, part, layer, layer + 1, 1, axis=0))
    return cache


SPELLINGS = [
    by_slice,
    by_elements,
    by_index_put,
    from_a_loaded_start,
    through_a_reshape,
    into_each_layer,
]


def test_rows_cost_only_themselves_however_they_are_named(device):
    def graph(rows, at, *caches):
        return [
            write(x, bind(op.negative(rows)), at)
            for write, x in zip(SPELLINGS, caches, strict=True)
        ]

    inputs = [ROWS, ids(-2, 7, 38), *[CACHE] * len(SPELLINGS)]
    mod = updating(graph, *inputs, updates={at: at + 2 for at in range(len(SPELLINGS))})
    assert largest_store(mod) == ROWS.size
    assert_runs(mod, inputs, device)


def test_a_result_is_its_parameter(device):
    class Pointers:
        def __call__(self, *_):
            pass

        def begin(self, _, arguments):
            self.given = arguments

        def end(self, _):
            pass

    inputs, seen = [CACHE, ROWS], Pointers()
    mod = updating(lambda x, y: (by_slice(x, y, None), x, op.reshape(x, (80, 16))), *inputs)
    program = relax_fuse.runner.build(mod, device=device)
    new, old, flat = program(*inputs, observer=seen)
    np.testing.assert_array_equal(new, evaluate(mod, inputs)[0])
    np.testing.assert_array_equal([old, flat.reshape(old.shape)], [CACHE, CACHE])
    pointers = [x.data_ptr() for x in program.vm["main"](*seen.given)]
    assert pointers[0] == seen.given[0].data_ptr() and len(set(pointers)) == 3


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (lambda x, w: linear(x, w), "gemm"),
        (lambda x, w: rms_norm(x, bind(op.squeeze(cut(w, 0, 0, 1), 0))), "row"),
    ],
)
def test_a_write_through_a_page_table_is_the_epilogue_of_its_rows(device, make, kind):
    def graph(pages, table, lengths, x, w):
        size = relax.const(8, "int64")
        entry = op.expand_dims(op.floor_divide(lengths, size), 1)
        slot = op.expand_dims(op.floor_mod(lengths, size), 1)
        places = op.concat([op.gather_elements(table, entry, 1), slot], 1)
        return op.scatter_nd(pages, places, make(x, w))

    table, lengths = ids(3, 1, 0, 5, 3, 1, 2, 4).reshape(4, 2), ids(9, 0, 9, 15)
    pages, x, w = (uniform(*shape, dtype="float16") for shape in [(6, 8, 64), (4, 64), (64, 64)])
    mod = updating(graph, *(inputs := [pages, table, lengths, x, w]))
    assert kinds(mod) == [kind] and largest_store(mod) == x.size
    assert_runs(mod, inputs, device, 4e-3)


def test_many_entries_share_one_table_of_the_last_for_each_place(device):
    def graph(keys, values, at, rows):
        return put(keys, at, rows, 1), put(values, at, op.negative(rows), 1)

    specs = [CACHE, CACHE, (("n",), "int64"), ((2, "n", 16), "float32")]
    mod = updating(graph, *specs, updates={0: 0, 1: 1})
    assert [kind for kind in kinds(mod) if kind != "pointwise"] == ["scatter"]
    program = relax_fuse.runner.build(mod, device=device)
    for count in (0, 1, 50):
        inputs = [CACHE, CACHE, np.arange(count) * 7 % 30 - 5, uniform(2, count, 16)]
        np.testing.assert_array_equal(program(*inputs), evaluate(mod, inputs))


def test_rows_are_added_to_state_with_no_pass_over_it(device):
    def graph(totals, at, rows):
        front, moved = (op.permute_dims(x, [1, 0, 2]) for x in (totals, op.negative(rows)))
        added = op.permute_dims(
            op.scatter_nd(front, op.expand_dims(at, 1), moved, "add"), [1, 0, 2]
        )
        return added, op.take(totals, at, 1)

    mod = updating(graph, *(inputs := [CACHE, ids(7, -1, 7), ROWS]))
    kernels = relax_fuse.explain(mod).kernels
    assert [(x.kind, len(x.schedules)) for x in kernels] == [("pointwise", 1), ("scatter", 1)]
    assert_runs(mod, inputs, device, 1e-6)


@pytest.mark.parametrize(
    ("dtype", "reduction", "count", "options"),
    [
        ("float16", "add", 5, {}),
        ("bfloat16", "add", "n", {}),
        pytest.param("float16", "add", 20, {"deterministic": True}, marks=pytest.mark.slow),
        pytest.param("float16", "mul", 1, {}, marks=pytest.mark.slow),
        pytest.param("int8", "max", 20, {}, marks=pytest.mark.slow),
    ],
)
def test_narrow_state_is_combined_into_by_rows(device, dtype, reduction, count, options):
    """The terms are too small to move an element unless they are totalled before it is rounded."""

    def graph(totals, at, rows):
        return op.scatter_nd(totals, at, rows, reduction), op.take(totals, op.squeeze(at, 1), 0)

    mod = updating(graph, ((4096, 8), dtype), ((count, 1), "int64"), ((count, 8), dtype))
    length = 30 if count == "n" else count
    assert not any(x.size.lo == 4096 * 8 and not x.overwrites for x in results_of(mod))
    big = {"float16": 2048, "bfloat16": 256, "int8": 0}[dtype]
    totals = (big + 2 * (np.arange(4096 * 8).reshape(-1, 8) % 5)).astype(dtype)
    at = np.resize(ids(7, -1, 7, 4095, 7, 0), (length, 1))
    rows = (np.arange(length * 8).reshape(-1, 8) % 7 * (1 if dtype == "int8" else 0.25)).astype(
        dtype
    )
    expected = totals.astype("float32")
    {"add": np.add, "mul": np.multiply, "max": np.maximum}[reduction].at(expected, at[:, 0], rows)
    pipeline = relax_fuse.get_pipeline(None, **options)
    new, old = relax_fuse.run(mod, [totals, at, rows], device=device, pipeline=pipeline)
    np.testing.assert_array_equal(new, expected.astype(dtype))
    np.testing.assert_array_equal(old, totals[at[:, 0]])


def test_a_symbolic_slice_stops_at_the_end(device):
    def graph(cache, past, rows):
        start, count = past.ty.shape[0], rows.ty.shape[1]
        return op.slice_scatter(cache, rows, start, start + count, 1, axis=1)

    mod = updating(graph, CACHE, (("past",), "int8"), ((2, "n", 16), "float32"))
    program = relax_fuse.runner.build(mod, device=device)
    for start in (0, 37, 39):
        expected = CACHE.copy()
        expected[:, start : start + 3] = ROWS[:, : 40 - start]
        np.testing.assert_array_equal(program(CACHE, np.zeros(start, "int8"), ROWS), expected)


def test_an_index_is_still_checked():
    mod = updating(lambda x, at, y: put(x, at, y, 1), CACHE, at := ids(1, 40, 39), ROWS)
    with pytest.raises(RuntimeError, match="index 40 is out of range for an axis of 40"):
        relax_fuse.run(mod, [CACHE, at, ROWS], device="emulator")
    assert_runs(mod, [CACHE, at, ROWS], "emulator", out_of_range="clamp")


def test_old_rows_are_read_first_and_new_ones_afterwards(device):
    def graph(cache, at, rows):
        shifted = bind(op.slice_scatter(cache, cut(cache, 1, 0, 4), 1, 5, 1, axis=1))
        new = put(shifted, at, rows, 1)
        return new, op.take(new, at, 1) - op.take(cache, at, 1) * op.take(shifted, at, 1)

    mod = updating(graph, *(inputs := [CACHE, ids(2, 0, 30), ROWS]))
    assert largest_store(mod) == 2 * 4 * 16
    assert_runs(mod, inputs, device, 1e-6)


@pytest.mark.parametrize("count", [2, 64])
def test_entries_that_share_the_one_place_all_read_its_old_value(device, count):
    def graph(cache, at):
        old = op.take(cache, relax.const([0] * count, "int64"), 2)
        return put(cache, op.clip(at, 0, 0), op.negative(old), 2)

    inputs = [uniform(3, 1, 1).astype("float16"), np.zeros(count, "int64")]
    assert_runs(updating(graph, *inputs), inputs, device, out_of_range="clamp")


@pytest.mark.parametrize("pipeline", ["fused", "unfused"])
def test_what_cannot_be_written_in_place_is_copied(device, pipeline):
    def graph(a, b, c, d, e, rows):
        new = bind(op.slice_scatter(d, rows, 1, 3, 1, axis=0))
        detour = op.slice_scatter(e, rows, 0, 2, 1, axis=0)
        return b, a, op.permute_dims(c), new, op.negative(detour), new - d, e, op.cumsum(c, 0)

    inputs = [*(uniform(6, 6, seed=seed) for seed in range(5)), uniform(2, 6)]
    mod = updating(graph, *inputs, updates={at: at for at in range(5)})
    assert_runs(mod, inputs, device, 1e-6, pipeline=pipeline)


def test_elementwise_updates_of_whole_tensors_are_one_kernel(device):
    def step(weights, momentum, gradient):
        moved = bind(momentum * relax.const(0.5) + gradient)
        return weights - moved, moved

    inputs = [uniform(333, seed=seed) for seed in range(3)]
    mod = updating(step, *inputs, updates={0: 0, 1: 1})
    assert kinds(mod) == ["pointwise"]
    assert_runs(mod, inputs, device, 1e-6)


def add_and_normalise(residual, x, w):
    total = bind(residual + x)
    return total, rms_norm(total, bind(op.squeeze(cut(w, 0, 0, 1), 0)))


@pytest.mark.parametrize(
    ("step", "rows", "kind"),
    [
        (add_and_normalise, 5, "row"),
        (lambda state, x, w: state + linear(x, w), 1, "row"),
        (lambda state, x, w: state + linear(x, w), 5, "gemm"),
        (lambda state, x, w: state + linear(x, w), 70, "gemm"),
    ],
)
def test_a_reduction_adds_to_its_state_as_it_stores(device, step, rows, kind):
    inputs = [uniform(n, 72, dtype="float16", seed=at) for at, n in enumerate([rows, rows, 72])]
    mod = updating(step, *inputs)
    assert kinds(mod) == [kind]
    assert_runs(mod, inputs, device, 8e-3)


def test_a_dead_intermediate_is_not_copied(device):
    def graph(x, w, at, rows):
        return put(put(linear(x, w), at, rows), op.negative(at), op.abs(rows))

    inputs = [uniform(32, 16), uniform(24, 16), ids(1, 5, 1), uniform(3, 24)]
    mod = module(graph, *inputs)
    assert [len(kernel.overwritten) for kernel in kernels_of(mod)] == [0, 1, 1]
    assert_runs(mod, inputs, device, 1e-5)


def test_the_checker_sees_a_large_cache_change_beside_a_new_result(device, monkeypatch):
    def graph(cache, rows):
        new = bind(by_slice(cache, doubled := bind(rows + rows), None))
        return new, doubled, op.sum(new, 1)

    monkeypatch.setattr(observation, "_LARGEST_COMPARED", 0)
    mod = updating(graph, CACHE, ROWS)
    assert_fused(mod, kernels=["pointwise", "row"], device=device, aim=0)


def test_attention_reads_the_cache_that_the_projections_wrote(device):
    def step(keys, values, at, x, wq, wk, wv):
        q, k, v = (
            op.permute_dims(op.reshape(linear(x, w), (2, 1, 2, 32)), [0, 2, 1, 3])
            for w in (wq, wk, wv)
        )
        keys, values = put(keys, at, k, 2), put(values, at, v, 2)
        heads = (op.permute_dims(y, [0, 2, 1, 3]) for y in (q, keys, values))
        return keys, values, nn.attention(*heads)

    cache, x, w = (
        uniform(*shape, dtype="float16") for shape in [(2, 2, 64, 32), (2, 64), (64, 64)]
    )
    inputs = [cache, -cache, ids(17), x, w, -w / 2, w.T / 4]
    mod = updating(step, *inputs, updates={0: "x0", 1: "x1"})
    assert set(kinds(mod)) == {"gemm", "attention"} and largest_store(mod) == x.size
    assert_fused(mod, inputs, device=device)


def test_state_passes_from_call_to_call_and_callers_in_the_module_keep_theirs(device):
    inputs = [CACHE, ids(1, 2, 3), ROWS]
    step = updating(lambda x, at, y: (put(x, at, y, 1), op.sum(x, 1)), *inputs)["main"]
    builder = relax.BlockBuilder()
    builder.add_func(step.with_attr("global_symbol", "step"), "step")
    mod = builder.get()
    result = relax_fuse.check(mod, device=device, isolate=False, quiet=True, aim=0)
    assert result.ok and len(result.calls) == 2

    def twice(x, at, y):
        callee = relax.BlockBuilder.current().add_func(mod["step"], "step")
        return x, bind(callee(x, at, y))[0], bind(callee(x, op.negative(at), y))[0]

    assert_runs(module(twice, *inputs), inputs, device)


@pytest.mark.parametrize(
    ("updates", "cause"),
    [
        ({2: 0}, "there is no result 2"),
        ({0: "cache"}, "has no parameters 'cache'"),
        ({0: 1}, "cannot be stored in x1"),
        ({0: 0, 1: 0}, "two results cannot both be in x0"),
    ],
)
def test_a_wrong_statement_is_refused(updates, cause):
    with pytest.raises(UsageError, match=cause):
        updating(lambda x, y: (op.abs(x), op.exp(x)), CACHE, ROWS, updates=updates)


def test_counters_share_a_launch_unless_one_needs_anothers_old_value(device):
    def build(first, second, third):
        one = relax.const(1, "int64")
        return op.add(first, one), op.multiply(second, second), op.add(third, one)

    def swapping(first, second, third):
        return op.add(second, third), op.multiply(first, third), op.negative(third)

    inputs, updates = [np.array(value) for value in (3, 5, 8)], {0: 0, 1: 1, 2: 2}
    assert_fused(updating(build, *inputs, updates=updates), inputs, kernels=1, device=device)
    assert_fused(updating(swapping, *inputs, updates=updates), inputs, device=device)
