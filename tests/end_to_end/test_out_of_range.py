"""An index out of range is an error: when compiling if it is known, and else when it is read.

Runs that stop are emulated or in a process of their own, since on a GPU they end the context.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tvm
from support import ROOT
from support.graphs import bind, module, uniform
from tvm import relax
from tvm.relax import op
from tvm.s_tir import dlight
from tvm.script import tirx as T

import relax_fuse
from relax_fuse import cli, ops, runner
from relax_fuse.emulator import KernelFault
from relax_fuse.errors import UsageError
from relax_fuse.plan import pieces
from relax_fuse.schedules import Pointwise, Serial

TABLE, HALVES = uniform(4, 8), uniform(4, 64, dtype="float16")
WEIGHTS = uniform(64, 64, dtype="float16")
ROWS = uniform(3, 8)


def ids(*values, dtype="int64"):
    return np.array(values, dtype)


def one(like):
    return relax.const(1, like.ty.dtype)


def stops_at(name, index, extent):
    message = f"{name}: index {index} is out of range for an axis of {extent}"
    return pytest.raises(KernelFault, match=message)


def emulated(build, *specs, **options):
    return runner.build(module(build, *specs), device="emulator", **options)


def scatter_in_tir(x, to, name="scatter"):
    @T.prim_func(private=True, s_tir=True)
    def scatter(
        x: T.Buffer((3, 8), "float32"), to: T.Buffer((3,), "int64"), y: T.Buffer((3, 8), "float32")
    ):
        for i, half, j in T.grid(3, 2, 4):  # Tiled, so that it is not lifted.
            with T.sblock(name):
                vi, vj = T.axis.spatial(3, i), T.axis.spatial(8, half * 4 + j)
                y[to[vi], vj] = x[vi, vj]

    function = relax.BlockBuilder.current().add_func(scatter, "scatter")
    return relax.call_tir(function, (x, to), x.ty)


def column(i):
    return op.expand_dims(i, 1)


READERS = {
    "take": lambda x, i, _: op.take(op.add(x, one(x)), i, 0),
    "gather_elements": lambda x, i, _: op.gather_elements(x, op.broadcast_to(column(i), (3, 8)), 0),
    "gather_nd": lambda x, i, _: op.gather_nd(x, column(i)),
    "index_tensor": lambda x, i, _: op.index_tensor(x, [i]),
    "scatter_elements": lambda x, i, u: op.scatter_elements(
        x, op.broadcast_to(column(i), (3, 8)), u, 0, "max"
    ),
    "scatter_nd": lambda x, i, u: op.scatter_nd(x, column(i), u),
    "index_put": lambda x, i, u: op.index_put(op.sum(x, 1), [i], op.sum(u, 1), True),
}


@pytest.mark.parametrize("name", READERS)
def test_every_op_that_indexes_names_itself_the_index_and_the_extent(name):
    program = emulated(READERS[name], TABLE, ids(0, 0, 0), ROWS)
    for index in (4, -5, 2**32 + 1, -(2**63)):
        with stops_at(name, index, 4):
            program(TABLE, ids(0, index, 1), ROWS)
    wrapped, plain = (
        program(TABLE, ids(first, 2, last), ROWS) for first, last in [(-4, -1), (0, 3)]
    )
    np.testing.assert_array_equal(wrapped, plain)


def take(x, i, mode="fast"):
    return op.take(x, i, 0, mode)


@pytest.mark.parametrize(
    ("build", "arch"),
    [
        (lambda x, i, w: op.nn.softmax(take(x, i)), "sm_90a"),
        (lambda x, i, w: op.matmul(take(x, i), w), "sm_90a"),
        (lambda x, i, w: op.matmul(take(x, i), w), "sm_80"),
        (
            lambda x, i, w: op.add(op.matmul(op.strided_slice(w, [0], [0], [3]), w), take(x, i)),
            "sm_90a",
        ),
        (lambda x, i, w: take(op.matmul(x, w), i), "sm_90a"),
    ],
    ids=["row", "wgmma operand", "mma operand", "epilogue", "rows of a product"],
)
def test_every_kind_of_kernel_checks(build, arch):
    mod = module(build, HALVES, ids(0, 0, 0), WEIGHTS)
    program = runner.build(mod, device="emulator", target={"kind": "cuda", "arch": arch})
    assert program(HALVES, ids(0, -4, 3), WEIGHTS).shape == (3, 64)
    with stops_at("take", 4, 4):
        program(HALVES, ids(0, 1, 4), WEIGHTS)


@pytest.mark.parametrize(
    ("table", "rows"),
    [
        (lambda x: op.exp(op.strided_slice(x, [0], [0], [1])), 1),
        (lambda x: op.broadcast_to(op.strided_slice(x, [0], [0], [1]), (4, 8)), 4),
        (lambda x: op.ones((4, 8), "float32"), 4),
        (lambda x: op.strided_slice(x, [0], [0], [0]), 0),
        (lambda x: relax.const([2.0], "float32"), 1),
    ],
    ids=["one row", "broadcast", "filled", "empty", "one number"],
)
def test_an_index_is_checked_though_no_element_depends_on_it(table, rows):
    with stops_at("take", 9, rows):
        emulated(lambda x, i: take(table(x), i), TABLE, ids(9))(TABLE, ids(9))


@pytest.mark.parametrize(
    "build",
    [lambda x, i: take(x, i), lambda x, i: op.scatter_nd(x, column(i), op.ones((1, 8), "float32"))],
)
def test_a_symbolic_axis_may_be_empty(build):
    with stops_at(".*", 0, 0):
        emulated(build, (("n", 8), "float32"), ids(0))(TABLE[:0], ids(0))


@pytest.mark.parametrize("name", ["gather_elements", "scatter_elements"])
def test_indices_may_not_outgrow_the_data_along_another_axis(name):
    def build(x, i):
        updates = [op.astype(i, "float32")] * (name == "scatter_elements")
        return getattr(op, name)(x, i, *updates, 0)

    program = emulated(build, TABLE, ((1, "n"), "int64"))
    program(TABLE, ids([0] * 8))
    with stops_at(name, 8, 8):
        program(TABLE, ids([0] * 9))


def test_a_draw_names_a_row_that_exists():
    chances, level = np.eye(3, dtype="float32"), np.full((1, 1), 0.5, "float32")
    program = emulated(op.multinomial_from_uniform, chances, level, ids([0]))
    assert program(chances, level, ids([-1])).tolist() == [[2]]
    with stops_at("multinomial_from_uniform", 3, 3):
        program(chances, level, ids([3]))


def looked_up(x, w, table):
    sums = op.matmul(x, op.permute_dims(w), out_dtype="float32")
    return op.take(table, op.astype(sums, "int32") - relax.const(100, "int32"), 0)


def attending(x, w, table):
    return op.matmul(op.astype(op.nn.softmax(looked_up(x, w, table)), "float16"), w)


@pytest.mark.parametrize(
    ("build", "rows", "kind"),
    [
        (looked_up, 250, "gemm"),
        (looked_up, 137, "gemm"),
        (looked_up, 3, "gemm"),
        (lambda *a: op.sum(looked_up(*a), 1), 137, "gemm"),
        (attending, 137, "attention"),
    ],
    ids=["rows of zeros", "a short tile", "thin", "in pieces", "a score"],
)
def test_sums_past_the_edge_of_a_tile_are_no_indices(monkeypatch, build, rows, kind):
    monkeypatch.setattr(pieces, "CACHED_ELEMENTS_PER_SM", 1)
    x = np.eye(64, dtype="float16")[np.arange(rows) % 64]
    w = (np.arange(136 * 64) % 13 + 100).reshape(136, 64).astype("float16")
    mod = module(build, x, w, table := uniform(16))
    assert relax_fuse.explain(mod).kernels[0].kind == kind
    fused, unfused = (
        relax_fuse.run(mod, [x, w, table], pipeline=name, device="emulator")
        for name in ("fused", "unfused")
    )
    np.testing.assert_allclose(fused, unfused, rtol=1e-3, atol=1e-4)
    w[-1, 1] = 116
    with stops_at("take", 16, 16):
        relax_fuse.run(mod, [x, w, table], device="emulator")


def test_a_huge_unsigned_index_does_not_wrap():
    huge = ids(2**64 - 1, dtype="uint64")
    with stops_at("take", r"\d+", 4):
        emulated(take, TABLE, huge)(TABLE, huge)


@pytest.mark.parametrize("pipeline", ["fused", "unfused"])
def test_a_route_drops_only_minus_one(pipeline):
    program = emulated(lambda i: ops.route(i, 4, 1).slot_of, ids([0], [0]), pipeline=pipeline)
    assert program(ids([-1], [3])).tolist() == [[-1], [0]]
    for expert in (4, -2):
        with pytest.raises(KernelFault, match="is out of range for an axis of 4"):
            program(ids([0], [expert]))


class TestTirThatIsNotLifted:
    def test_wraps_once_and_then_stops(self):
        name = 'rows"); } // %s'
        program = emulated(lambda x, to: scatter_in_tir(x, to, name), ROWS, ids(0, 1, 2))
        np.testing.assert_array_equal(program(ROWS, ids(-1, 1, 0)), ROWS[::-1])
        with pytest.raises(KernelFault) as stop:
            program(ROWS, ids(0, 3, 1))
        assert f"{name}: index 3 is out of range for an axis of 3" in str(stop.value)

    def test_may_clamp(self, device):
        mod, to = module(scatter_in_tir, ROWS, ids(0, 1, 2)), ids(70, 1, -70)
        result = relax_fuse.run(mod, [ROWS, to], device=device, out_of_range="clamp")
        np.testing.assert_array_equal(result, ROWS[::-1])


@pytest.mark.parametrize(("options", "stops"), [({}, True), ({"trap": False}, False)])
def test_the_rules_follow_the_same_default(options, stops):
    passes = [
        relax.transform.LegalizeOps(),
        dlight.ApplyDefaultSchedule(Pointwise(**options), Serial(**options)),
        relax.get_default_pipeline(tvm.target.Target("nvidia/nvidia-h100")),
    ]
    program = emulated(take, TABLE, ids(4), pipeline=tvm.transform.Sequential(passes))
    if stops:
        with stops_at("(?i:t_take)", 4, 4):
            program(TABLE, ids(4))
    else:
        np.testing.assert_array_equal(program(TABLE, ids(4)), TABLE[3:])


class TestKnownWhenCompiling:
    @pytest.mark.parametrize(
        "index",
        [
            lambda: relax.const([7], "int32"),
            lambda: relax.prim_value(7),
            lambda: relax.const([1, 4, 7], "int64"),
            lambda: relax.const([[0, 2], [7, 1]], "int64"),
            lambda: op.add(relax.const([0, 5, 1], "int32"), relax.const(2, "int32")),
            lambda: op.arange(1, 9, 3, "int64"),
            lambda: take(relax.const([0, 7, 1, 1], "int32"), relax.const([3, 0, 1], "int32")),
        ],
    )
    def test_a_constant_is_refused(self, index):
        mod = module(lambda x: take(x, index()), ((5, "n"), "float32"))
        with pytest.raises(UsageError, match="take: index 7 is out of range for an axis of 5"):
            relax_fuse.explain(mod)
        assert relax_fuse.explain(mod, out_of_range="clamp").kernels

    def test_a_scatter_is_refused(self):
        mod = module(lambda x, u: op.scatter_nd(x, relax.const([[0], [-5], [1]]), u), TABLE, ROWS)
        with pytest.raises(UsageError, match="scatter_nd: index -5 is out"):
            relax_fuse.explain(mod)

    def test_the_length_itself_is_refused(self):
        mod = module(lambda x: take(x, relax.prim_value(x.ty.shape[0])), (("n",), "float32"))
        with pytest.raises(UsageError, match="index n is out of range for an axis of n"):
            relax_fuse.explain(mod)

    def test_a_branch_may_never_be_taken(self, device):
        x = relax.Var("x", relax.TensorType((4, 8), "float32"))
        flag = relax.Var("flag", relax.TensorType((), "bool"))
        builder = relax.BlockBuilder()
        with builder.function("main", [x, flag]):
            rows = (take(x, relax.const([row], "int32")) for row in (7, 1))
            builder.emit_func_output(builder.emit(relax.If(flag, *rows)))
        result = relax_fuse.run(builder.get(), [TABLE, np.array(False)], device=device)
        np.testing.assert_array_equal(result, TABLE[1:2])


def unless_padding(i, value):
    is_real = op.logical_and(op.greater_equal(i, relax.const(0, "int64")), op.not_equal(i, PAD))
    value = bind(value)
    return op.where(column(is_real), value, relax.const(0, value.ty.dtype))


PAD = relax.const(4, "int64")


class TestPadding:
    @pytest.mark.parametrize(
        "read",
        [lambda rows, w: rows, lambda rows, w: op.nn.softmax(rows), op.matmul],
        ids=["pointwise", "row", "gemm"],
    )
    def test_that_a_select_discards_is_not_checked(self, read):
        padded = ids(2, -100, 4)
        mod = module(
            lambda x, i, w: unless_padding(i, read(take(x, i), w)), HALVES, padded, WEIGHTS
        )
        assert relax_fuse.check(mod, [HALVES, padded, WEIGHTS], quiet=True).verdict == "PASS"
        with stops_at("take", 5, 4):
            relax_fuse.run(mod, [HALVES, ids(2, -100, 5), WEIGHTS], device="emulator")

    def test_is_checked_if_anything_else_reads_it(self):
        def build(x, i):
            rows = bind(take(x, i))
            return op.add(unless_padding(i, rows), rows)

        with stops_at("take", 4, 4):
            emulated(build, TABLE, ids(4))(TABLE, ids(4))

    def test_of_a_constant_is_not_refused(self, device):
        def build(x):
            i = bind(relax.const([2, 4, -100], "int64"))
            return unless_padding(i, take(x, i))

        result = relax_fuse.run(module(build, TABLE), [TABLE], device=device)
        np.testing.assert_array_equal(result, [TABLE[2], np.zeros(8), np.zeros(8)])

    def test_that_a_slice_drops_is_not_checked(self, device):
        mod = module(lambda x, i: op.strided_slice(take(x, i), [0], [0], [1]), TABLE, ids(1, 99))
        result = relax_fuse.run(mod, [TABLE, ids(1, 99)], device=device)
        np.testing.assert_array_equal(result, TABLE[1:2])

    def test_of_a_routing_needs_no_check(self):
        def build(x, i, weights):
            routing = ops.route(i, 4, 16)
            return ops.grouped_matmul(
                ops.dispatch(x, routing.token_of), weights, routing.expert_of, 16
            )

        specs = (("n", 64), "float16"), (("n", 2), "int32"), ((4, 64, 64), "float16")
        _, product = relax_fuse.explain(module(build, *specs)).kernels
        assert "indices checked" not in product.schedules


@pytest.mark.parametrize("mode", ["wrap", "clip", "nan"])
def test_modes_that_define_every_index(device, mode):
    mod = module(lambda x, i: take(x, i, mode), TABLE, ids(1, 7))
    row = np.full(8, np.nan) if mode == "nan" else TABLE.take(7, 0, mode=mode)
    result = relax_fuse.run(mod, [TABLE, ids(1, 7)], device=device)
    np.testing.assert_array_equal(result, [TABLE[1], row])


OUTSIDE = ids(-1, -4, -5, 4, 2**40, -(2**63))


class TestClamp:
    @pytest.mark.parametrize("pipeline", ["fused", "unfused"])
    def test_wraps_once_and_then_takes_the_nearest_end(self, device, pipeline):
        mod = module(lambda x, i: take(op.add(x, one(x)), i), TABLE, OUTSIDE)
        options = {"pipeline": pipeline, "device": device, "out_of_range": "clamp"}
        result = relax_fuse.run(mod, [TABLE, OUTSIDE], **options)
        np.testing.assert_array_equal(result, (TABLE + 1)[[3, 0, 0, 3, 3, 0]])

    def test_never_reads_an_empty_table(self, device):
        mod = module(take, (("n", 8), "float32"), OUTSIDE)
        result = relax_fuse.run(mod, [TABLE[:0], OUTSIDE], device=device, out_of_range="clamp")
        np.testing.assert_array_equal(result, np.zeros((6, 8)))

    def test_cannot_be_asked_of_another_pipeline(self):
        with pytest.raises(UsageError, match="is for the kernels that relax-fuse adds"):
            emulated(take, TABLE, OUTSIDE, pipeline="stock", out_of_range="clamp")


class TestChecking:
    def test_blames_the_inputs_and_not_the_compiler(self):
        mod = module(take, TABLE, OUTSIDE)
        with pytest.raises(UsageError, match="take: index -5 is out of range for an axis of 4"):
            relax_fuse.check(mod, [TABLE, OUTSIDE], quiet=True)
        assert relax_fuse.check(mod, [TABLE, OUTSIDE], quiet=True, out_of_range="clamp").ok

    @pytest.mark.parametrize(
        ("build", "inputs"),
        [
            (scatter_in_tir, [ROWS, ids(0, 9, 1)]),
            (lambda x, i: op.nn.nll_loss(x, i, None, "sum", -100), [ROWS, ids(-100, 9, 1)]),
            (lambda g, x, i: op.grad.take_backward(g, x, i, 0), [ROWS, TABLE, ids(0, 9, -7)]),
            (
                lambda x, w, e: ops.grouped_matmul(x, w, e, 4),
                [HALVES, WEIGHTS[None], ids(9, 9, 9, -1, dtype="int32")],
            ),
        ],
        ids=["tir", "loss", "gradient", "expert"],
    )
    def test_knows_the_indices_of_other_ops(self, build, inputs):
        mod, options = module(build, *inputs), {"quiet": True, "pipeline": "unfused"}
        with pytest.raises(UsageError, match=r"index 9 is out of range.* the inputs"):
            relax_fuse.check(mod, inputs, device="emulator", **options)
        assert relax_fuse.check(mod, inputs, out_of_range="clamp", **options).ok

    def test_passes_over_sizes_that_an_index_does_not_fit(self):
        mod = module(lambda x: take(x, relax.const([5], "int32")), (("n", 8), "float32"))
        result = relax_fuse.check(mod, quiet=True)
        assert result.ok and {row.sizes["n"] for row in result.rows if not row.aim} == {37, 130}

    @pytest.mark.parametrize("command", ["check", "explain", "reduce"])
    def test_commands(self, command, tmp_path, capsys, monkeypatch):
        monkeypatch.chdir(tmp_path)
        mod = module(lambda x: take(x, relax.const([7], "int32")), TABLE)
        Path("take.json").write_text(tvm.ir.save_json(mod))
        assert cli.main([command, "take.json"]) == 2
        assert "index 7 is out of range for an axis of 4" in capsys.readouterr().err
        assert cli.main([command, "take.json", "--out-of-range", "clamp"]) == 0


def test_a_huge_unsigned_index_is_not_taken_for_a_negative_one(device):
    x, ids = np.arange(7, dtype="float32"), np.array([2**64 - 3, 2**63, 2], "uint64")
    mod = module(lambda x, i: tuple(op.take(x, i, 0, m) for m in ("fast", "clip", "wrap")), x, ids)
    fast, clipped, wrapped = relax_fuse.run(mod, [x, ids], device=device, out_of_range="clamp")
    assert fast.tolist() == clipped.tolist() == [6, 6, 2]
    assert wrapped.tolist() == (ids % 7).tolist()


def test_a_gather_from_the_row_sums_of_an_empty_table_reads_nothing(device):
    def build(table, ids):
        return op.take(op.sum(table, 1), ids, 0)

    mod = module(build, (("n", 64), "float32"), ((3,), "int32"))
    inputs = [np.ones((0, 64), "float32"), np.array([0, 1, -1], "int32")]
    assert relax_fuse.run(mod, inputs, device=device, out_of_range="clamp").tolist() == [0, 0, 0]


_ON_A_GPU = """
import sys

import numpy as np
from support.graphs import module, uniform
from tvm.relax.op import matmul, take

import relax_fuse
from relax_fuse.emulator import KernelFault

build = {
    "pointwise": lambda x, i, w: take(x, i, 0),
    "gemm": lambda x, i, w: matmul(take(x, i, 0), w),
}
inputs = [uniform(4, 64, dtype="float16"), np.full(100_000, -77), uniform(64, 64, dtype="float16")]
try:
    relax_fuse.run(module(build[sys.argv[1]], *inputs), inputs, device="cuda")
except KernelFault as stop:
    sys.exit(f"raised: {stop}")
"""


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["pointwise", "gemm"])
def test_a_gpu_says_it_once_and_the_run_raises(kind):
    command = [sys.executable, "-c", _ON_A_GPU, kind]
    done = subprocess.run(command, cwd=ROOT / "tests", capture_output=True, text=True, timeout=200)
    (said,) = [line for line in done.stderr.splitlines() if "index -77" in line]
    assert "take" in said and "is out of range for an axis of 4" in said
    assert "raised: " in done.stderr and done.returncode == 1
