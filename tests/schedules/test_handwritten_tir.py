"""TIR that users write by hand gets as many threads as its meaning allows, and keeps its values."""

import itertools
from functools import partial

import numpy as np
import pytest
import tvm
from support.graphs import module, uniform
from support.loop_nests import SIDE, random_nest
from tvm import relax, s_tir, te, tirx
from tvm.script import tirx as T

import relax_fuse
from relax_fuse.testing import assert_fused

rows, ids = partial(T.Buffer, (12, 64), "float32"), partial(T.Buffer, (12,), "int32")
ROWS = uniform(12, 64)
SHUFFLED = np.random.default_rng(0).permutation(12).astype("int32")
REPEATED = np.array([3, 3, 0, -1, 7, 3, 0, -1, 11, 2, 2, 5], "int32")


def calling(func, *inputs, in_place=False, then=lambda y: y):
    """With `in_place`, the first input is what it writes. Otherwise the last parameter is."""

    def build(*args):
        var = relax.BlockBuilder.current().add_func(func, "by_hand")
        if in_place:
            return then(relax.op.call_tir_inplace(var, relax.Tuple(args), [0], args[0].ty))
        result = func.params[-1]
        shape = [int(extent) for extent in result.shape]
        return then(relax.call_tir(var, args, relax.TensorType(shape, result.dtype)))

    return module(build, *inputs)


def ran(func, *inputs, device, **options):
    """Its result, and its kernels."""
    mod = calling(func, *inputs, **options)
    return relax_fuse.run(mod, inputs, device=device), relax_fuse.explain(mod).kernels


def kinds(kernels):
    return [kernel.kind for kernel in kernels]


@T.prim_func(private=True, s_tir=True)
def send_rows(x: rows(), to: ids(), out: rows()):
    for i, j in T.grid(12, 64):
        with T.sblock("send"):
            vi, vj = T.axis.remap("SS", [i, j])
            out[to[vi], vj] = x[vi, vj]


@T.prim_func(private=True, s_tir=True)
def write_rows(cache: rows(), new: T.handle, slots: T.handle):
    n = T.int64()
    x, to = T.match_buffer(new, (n, 64), "float32"), T.match_buffer(slots, (n,), "int32")
    for i, j in T.grid(n, 64):
        if to[i] != -1:
            slot: T.int32 = to[i]
            cache[slot, j] = x[i, j]


@T.prim_func(private=True, s_tir=True)
def add_rows(x: rows(), to: ids(), out: rows()):
    for i, j in T.grid(12, 64):
        out[i, j] = T.float32(1)
    for i, j in T.grid(12, 64):
        out[to[i], j] += x[i, j]


@T.prim_func(private=True, s_tir=True)
def plain_sum(x: rows(), out: T.Buffer((12,), "float32")):
    for i in range(12):
        total = T.alloc_buffer((1,), "float32", scope="local")
        total[0] = T.float32(0)
        for j in range(64):
            total[0] += x[i, j] * x[i, j]
        out[i] = T.sqrt(total[0])


@T.prim_func(private=True, s_tir=True)
def shifted(x: rows(), out: rows()):
    for i, j in T.grid(12, 64):
        out[i, j] = T.Select(i > 0, x[i - 1, j], T.float32(0))


class TestLifted:
    def test_a_scatter_fuses_into_its_reader(self, device):
        mod = calling(send_rows, ROWS, SHUFFLED, then=lambda y: relax.op.sum(y, 1))
        assert_fused(mod, [ROWS, SHUFFLED], kernels=["scatter", "row"], device=device, aim=0)

    @pytest.mark.parametrize("count", [12, 36])
    def test_the_last_write_to_a_row_wins(self, count, device):
        cache, new, slots = uniform(12, 64, seed=1), uniform(count, 64), np.resize(REPEATED, count)
        expected = cache.copy()
        for row, slot in zip(new, slots, strict=True):
            expected[slot] = expected[slot] if slot == -1 else row
        result, kernels = ran(write_rows, cache, new, slots, device=device, in_place=True)
        np.testing.assert_array_equal(result, expected)
        assert "tvm" not in kinds(kernels)

    def test_rows_are_added_atomically(self, device):
        result, kernels = ran(add_rows, ROWS, REPEATED, device=device)
        np.add.at(expected := np.ones_like(ROWS), REPEATED, ROWS)
        np.testing.assert_allclose(result, expected, atol=1e-6)
        assert kinds(kernels) == ["scatter"]

    def test_a_sum_in_plain_loops(self, device):
        assert_fused(calling(plain_sum, ROWS), kernels=["row"], device=device, aim=0)

    def test_a_select_guards_its_read(self, device):
        result, kernels = ran(shifted, ROWS, device=device)
        np.testing.assert_array_equal(result, np.pad(ROWS, ((1, 0), (0, 0)))[:-1])
        assert kinds(kernels) == ["pointwise"]


@T.prim_func(private=True, s_tir=True)
def down_columns(x: rows(), out: rows()):
    for i, j in T.grid(12, 64):
        with T.sblock("declared_spatial_all_the_same"):
            vi, vj = T.axis.remap("SS", [i, j])
            out[vi, vj] = x[vi, vj] + T.if_then_else(vi > 0, out[vi - 1, vj], T.float32(0))


@T.prim_func(private=True, s_tir=True)
def two_statements(x: rows(), out: rows()):
    """Each would lift if it had the loops to itself."""
    seen = T.sblock_alloc_buffer((12, 64), "float32")
    for i, j in T.grid(12, 64):
        seen[i, j] = T.float32(0)
    for i, j in T.grid(12, 64):
        seen[i, j] = x[i, j]
        out[i, j] = seen[11 - i, j]


@T.prim_func(private=True, s_tir=True)
def recurrence(x: rows(), out: rows()):
    for i, j in T.grid(12, 64):
        out[i, j] = x[i, j] + T.if_then_else(i > 0, out[i - 1, 63 - j], T.float32(0))


@T.prim_func(private=True, s_tir=True)
def tiled(x: rows(), out: T.Buffer((768,), "float32")):
    for i, j in T.grid(12, 64):
        out[i * 64 + j] = x[i, j]


@T.prim_func(private=True, s_tir=True)
def overlapping(x: rows(), out: T.Buffer((75,), "float32")):
    for i, j in T.grid(12, 64):
        out[i + j] = x[i, j]


@T.prim_func(private=True, s_tir=True)
def running_peak(x: rows(), out: rows()):
    peak = T.sblock_alloc_buffer((1,), "float32")
    for i in T.thread_binding(12, thread="blockIdx.x"):
        peak[0] = x[i, 0]
        for j in range(64):
            peak[0] = T.max(peak[0], x[i, j])
            out[i, j] = peak[0]


@T.prim_func(private=True, s_tir=True)
def running_total(x: rows(), out: rows()):
    total = T.sblock_alloc_buffer((1,), "float32", scope="local")
    for i, j in T.grid(12, 64):
        total[0] = x[i, j] + T.if_then_else(i + j > 0, total[0], T.float32(0))
        out[i, j] = total[0]


@T.prim_func(private=True, s_tir=True)
def blocks_only(x: rows(), out: rows()):
    for i in T.thread_binding(12, thread="blockIdx.y"):
        with T.sblock("row"):
            vi = T.axis.spatial(12, i)
            for j in range(64):
                out[vi, 63 - j] = x[vi, j]


def recurred(x):
    out = x.copy()
    for i in range(1, 12):
        out[i] += out[i - 1, ::-1]
    return out


NOT_LIFTED = {
    "down_columns": (down_columns, np.cumsum(ROWS, 0), "a thread for each j; an iteration over i"),
    "two_statements": (two_statements, ROWS[::-1] * (np.arange(12) > 5)[:, None], "each j; an"),
    "recurrence": (recurrence, recurred(ROWS), "launched for each i, as an iteration over i may"),
    "tiled": (tiled, ROWS.ravel(), "a thread for each i, j"),
    "overlapping": (overlapping, np.r_[ROWS[:, 0], ROWS[-1, 1:]], "launched for each i, as two"),
    "running_peak": (running_peak, np.maximum.accumulate(ROWS, 1), "a thread for each i"),
    "running_total": (running_total, np.cumsum(ROWS).reshape(12, 64), "on one thread, as an"),
    "blocks_only": (blocks_only, ROWS[:, ::-1], "a thread for each i, j"),
}


@pytest.mark.parametrize("name", NOT_LIFTED)
def test_independent_loops_get_threads_and_the_others_a_reason(name, device):
    func, expected, note = NOT_LIFTED[name]
    report = relax_fuse.explain(mod := calling(func, ROWS))
    assert note in str(report)
    assert bool(report.kernels[0].serial) == (name == "running_total")
    np.testing.assert_allclose(relax_fuse.run(mod, [ROWS], device=device), expected, atol=1e-4)


def test_a_public_function_keeps_what_it_does_not_write():
    mod = tvm.IRModule({"send": send_rows.with_attr("global_symbol", "send")})
    (kernel,) = relax_fuse.explain(mod).others
    assert (kernel.kind, kernel.schedules) == ("tvm", ("a thread for each i, j",))


def test_a_reduction_that_we_cannot_lift_goes_to_dlight(device):
    def bits_set(x):
        k = te.reduce_axis((0, 300))
        return te.compute((3,), lambda i: te.sum(tirx.popcount(x[i, k]), axis=k))

    x = np.arange(900, dtype="uint32").reshape(3, 300)
    mod = module(lambda x: relax.BlockBuilder.current().emit_te(bits_set, x), x)
    (kernel,) = relax_fuse.explain(mod).kernels
    assert kernel.schedules[-1].startswith("dlight's") and not kernel.serial
    expected = np.unpackbits(x.view("uint8"), axis=1).sum(1)
    np.testing.assert_array_equal(relax_fuse.run(mod, [x], device=device), expected)


def test_a_schedule_that_the_guard_refuses_is_not_taken(device):
    """dlight's GEMV stores past a number of rows that is no multiple of 16."""

    def counted(w, x):
        k = te.reduce_axis((0, 64))
        return te.compute((20,), lambda i: te.sum(tirx.popcount(w[i, k]) * x[k], axis=k))

    w, x = np.arange(1280, dtype="uint32").reshape(20, 64), np.arange(64, dtype="uint32")
    mod = module(lambda *args: relax.BlockBuilder.current().emit_te(counted, *args), w, x)
    assert "the guard refused dlight's GEMV: stores to [2" in str(relax_fuse.explain(mod))
    bits = np.unpackbits(w.view("uint8")).reshape(20, 64, 32).sum(-1)
    np.testing.assert_array_equal(relax_fuse.run(mod, [w, x], device=device), bits @ x)


def updated_by(funcs, x, ids, states):
    def build(x, ids, *states):
        names = (relax.BlockBuilder.current().add_func(f, f"nest{n}") for n, f in enumerate(funcs))
        calls = (
            relax.op.call_tir_inplace(name, relax.Tuple([state, x, ids]), [0], state.ty)
            for name, state in zip(names, states, strict=False)
        )
        return relax.Tuple(list(calls))

    return module(build, x, ids, *states)


@pytest.mark.slow
@pytest.mark.parametrize("batch", range(8))
@pytest.mark.parametrize("lifted", [True, False])
def test_random_loops_keep_their_meaning(lifted, batch, device):
    random = np.random.default_rng(batch)
    x, *states = random.integers(-3, 4, (13, SIDE, SIDE), "int32")
    ids = random.integers(0, SIDE, SIDE, "int32")

    def suits(nest):
        plan = relax_fuse.transform.plan_module(updated_by(nest[:1], x, ids, states[:1]))["main"]
        return bool(plan.stages) == lifted

    nests = filter(suits, map(random_nest, itertools.count(batch * 10_000)))
    funcs, twins = zip(*itertools.islice(nests, len(states)), strict=True)
    results = relax_fuse.run(updated_by(funcs, x, ids, states), [x, ids, *states], device=device)
    for func, twin, state, result in zip(funcs, twins, states, results, strict=True):
        np.testing.assert_array_equal(result, twin(state, x, ids), func.script())


def stepping(step, dtype):
    @T.prim_func(private=True, s_tir=True)
    def func(x: T.Buffer((4, 8), dtype), y: T.Buffer((4, 8), dtype)):
        for i in range(4):
            y[i, 0] = step(x[i, 0])
            for j in range(1, 8):
                y[i, j] = T.max(y[i, j - 1], step(x[i, j]))

    return func


def on_threads(step, dtype):
    @T.prim_func(private=True, s_tir=True)
    def func(x: T.Buffer((4, 8), dtype), y: T.Buffer((4, 8), dtype)):
        for i in T.thread_binding(4, "blockIdx.x"):
            for j in T.thread_binding(8, "threadIdx.x"):
                y[i, j] = step(x[i, j])

    return func


@pytest.mark.parametrize(("make", "dtype"), [(stepping, "float32"), (on_threads, "float16")])
@pytest.mark.parametrize(
    ("step", "given", "expected"),
    [
        (lambda x: tirx.pow(x, tirx.const(2, x.ty)), -3, 9),
        (tirx.sin, 60000, np.sin(60000)),
        (lambda x: tirx.max(x, tirx.const(0, x.ty)), np.nan, np.nan),
        (lambda x: x.astype("int8").astype(x.ty), 300, 127),
    ],
)
def test_tir_that_is_not_lifted_has_our_arithmetic(device, make, dtype, step, given, expected):
    func, x = make(step, dtype), np.full((4, 8), given, dtype)
    y, (kernel,) = ran(func, x, device=device)
    assert kernel.kind == "tvm"
    np.testing.assert_allclose(y, np.full((4, 8), expected), rtol=np.finfo(dtype).eps)
    assert_fused(calling(func, x), device=device)


def extremes(combine, dtype, then=None):
    x, k = te.placeholder((4, 256), dtype), te.reduce_axis((0, 256))
    reduce = {tirx.max: te.max, tirx.min: te.min}[combine]

    def row(i):
        # No number below 1 in size has a bit set, but `popcount` cannot be lifted.
        return reduce(x[i, k] + tirx.popcount(x[i, k].astype("uint32")).astype(dtype), axis=k)

    y = te.compute((4,), row, "y")
    return te.create_prim_func([x, then(y) if then else y]).without_attr("global_symbol")


def left_to_dlight(combine, dtype):
    """Its rules take a maximum only if another block reads it."""
    return extremes(combine, dtype, lambda y: te.compute((4,), lambda i: y[i]))


def scheduled(threads):
    def make(combine, dtype):
        schedule = s_tir.Schedule(extremes(combine, dtype))
        i, k = schedule.get_loops(schedule.get_sblock("y"))
        schedule.bind(i, "blockIdx.x")
        schedule.bind(schedule.split(k, [None, threads])[1], "threadIdx.x")
        return schedule.mod["main"].without_attr("global_symbol")

    return make


def a_thread_a_row(combine, dtype):
    schedule = s_tir.Schedule(extremes(combine, dtype))
    schedule.bind(schedule.get_loops(schedule.get_sblock("y"))[0], "threadIdx.x")
    return schedule.mod["main"].without_attr("global_symbol")


def with_its_own_allreduce(combine, dtype):
    with tvm.transform.PassContext():
        mod = tvm.IRModule({"kernel": scheduled(256)(combine, dtype)})
        return s_tir.transform.LowerCrossThreadReduction()(mod)["kernel"]


@pytest.mark.parametrize(
    ("make", "combine", "dtype"),
    [
        (left_to_dlight, tirx.max, "float32"),
        (left_to_dlight, tirx.min, "float16"),
        (scheduled(32), tirx.max, "bfloat16"),
        (scheduled(48), tirx.min, "float32"),
        (scheduled(256), tirx.max, "float64"),
        (a_thread_a_row, tirx.max, "float32"),
        (with_its_own_allreduce, tirx.max, "float16"),
    ],
)
def test_nan_wins_an_extreme_that_is_not_lifted(device, make, combine, dtype):
    x = uniform(4, 256).astype(dtype)
    x[0, 0] = x[1, 101] = x[2, 255] = np.nan
    mod = calling(make(combine, dtype), x)
    (kernel,) = relax_fuse.explain(mod).kernels
    assert kernel.kind == "tvm" and not kernel.serial
    assert make is not left_to_dlight or kernel.schedules[-1].startswith("dlight's")
    expected = {tirx.max: np.max, tirx.min: np.min}[combine](x.astype("float64"), 1)
    y = relax_fuse.run(mod, [x], device=device)
    np.testing.assert_array_equal(y.astype("float64"), expected)
    if make is not with_its_own_allreduce:  # The reference cannot run threads that cooperate.
        assert_fused(mod, [x], device=device)


@T.prim_func(private=True, s_tir=True)
def every_third(x: rows(), y: rows()):
    for i, j in T.grid(12, 64):
        y[i, j] = T.float32(0)
    for i in T.serial(1, 12, step=3):
        for j in T.serial(0, 63, step=2):
            y[i, j] = x[i, j]


def test_a_loop_with_a_step_is_parallel(device):
    y, (kernel,) = ran(every_third, ROWS, device=device)
    expected = np.zeros_like(ROWS)
    expected[1::3, :63:2] = ROWS[1::3, :63:2]
    np.testing.assert_array_equal(y, expected)
    assert not kernel.serial
