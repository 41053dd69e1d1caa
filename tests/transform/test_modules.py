"""Whole modules: functions, control flow, users' TIR, and what passes through unfused."""

import numpy as np
import pytest
import tvm
from support.graphs import bind, module, uniform
from support.layers import nn, op
from tvm import relax
from tvm.relax.backend.cuda import pipeline as stock
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tirx as T

import relax_fuse
from relax_fuse.errors import UsageError
from relax_fuse.testing import assert_fused


def kinds(mod, **options):
    return [kernel.kind for kernel in relax_fuse.explain(mod, **options).kernels]


@I.ir_module
class Branching:
    @R.function
    def twice(x: R.Tensor((6, 8), "float32")):
        return R.multiply(R.add(x, x), R.const(1.5, "float32"))

    @R.function
    def main(
        flag: R.Tensor((), "bool"), x: R.Tensor((6, 8), "float32"), ids: R.Tensor((3,), "int64")
    ):
        shifted = R.add(x, R.const(1, "float32"))
        if flag:
            picked = R.exp(R.take(shifted, ids, axis=0))
        else:
            picked = R.take(Branching.twice(shifted), ids, axis=0)
        return (R.negative(picked), (x, shifted))


@pytest.mark.parametrize("flag", [True, False])
def test_branches_calls_and_nested_results(device, flag):
    x, ids = uniform(6, 8), np.array([5, 0, 5])
    picked, (same, shifted) = relax_fuse.run(Branching, [np.array(flag), x, ids], device=device)
    np.testing.assert_allclose(picked, -(np.exp(x + 1) if flag else 3 * (x + 1))[ids], rtol=1e-6)
    np.testing.assert_array_equal([same, shifted], [x, x + 1])
    assert ("take", "exp") in [kernel.ops for kernel in relax_fuse.explain(Branching).kernels]


@I.ir_module
class WithTir:
    @T.prim_func(private=True, s_tir=True)
    def running_sum(x: T.Buffer((6, 8), "float32"), y: T.Buffer((6, 8), "float32")):
        for i in range(6):
            y[i, 0] = x[i, 0]
            for j in range(7):
                y[i, j + 1] = y[i, j] + x[i, j + 1]

    @T.prim_func(private=True, s_tir=True)
    def scheduled(x: T.Buffer((6, 8), "float32"), y: T.Buffer((6, 8), "float32")):
        T.func_attr({"tirx.is_scheduled": True})
        for i in T.thread_binding(6, thread="blockIdx.x"):
            for j in T.thread_binding(8, thread="threadIdx.x"):
                y[i, j] = x[i, j] * T.float32(2)

    @T.prim_func(private=True, s_tir=True)
    def mirrored(x: T.Buffer((6, 8), "float32"), y: T.Buffer((6, 8), "float32")):
        for i, j in T.grid(6, 8):
            y[i, j] = x[i, 7 - j]

    @R.function
    def main(x: R.Tensor((6, 8), "float32")):
        sums = R.call_tir(WithTir.running_sum, (R.abs(x),), R.Tensor((6, 8), "float32"))
        doubled = R.call_tir(WithTir.scheduled, (sums,), R.Tensor((6, 8), "float32"))
        return R.sqrt(R.call_tir(WithTir.mirrored, (doubled,), R.Tensor((6, 8), "float32")))


def test_users_tir_fuses_where_it_can_and_runs_where_it_cannot(device):
    x = uniform(6, 8)
    expected = np.sqrt(2 * np.abs(x).cumsum(1))[:, ::-1]
    np.testing.assert_allclose(relax_fuse.run(WithTir, [x], device=device), expected, rtol=1e-6)
    report = relax_fuse.explain(WithTir)
    assert [k.kind for k in report.kernels] == ["pointwise", "tvm", "tvm", "pointwise"]
    assert report.kernels[-1].ops == ("mirrored", "sqrt")
    assert [declined.ops for declined in report.declined] == [("running_sum",), ("scheduled",)]


@I.ir_module
class InPlace:
    @T.prim_func(private=True, s_tir=True)
    def clear(x: T.Buffer((8,), "float32")):
        for i in range(8):
            x[i] = T.float32(0)

    @R.function
    def main(x: R.Tensor((8,), "float32")):
        copy = R.negative(x)
        before = R.abs(copy)
        cleared = R.call_tir_inplace(InPlace.clear, (copy,), [0], R.Tensor((8,), "float32"))
        return R.add(before, cleared)


def test_no_read_moves_past_a_write_in_place(device):
    x = uniform(8)
    np.testing.assert_array_equal(relax_fuse.run(InPlace, [x], device=device), np.abs(x))


def test_work_waits_across_a_sort_to_fuse_with_its_reader(device):
    def build(x, keys):
        shifted = bind(op.exp(x))
        return op.take(shifted, op.argsort(op.negative(keys), dtype="int32"), 0)

    report = assert_fused(module(build, ((9, 8), "float32"), ((5,), "float32")), device=device)
    assert [kernel.ops for kernel in report.kernels] == [("negative", "argsort"), ("exp", "take")]
    assert "takes no epilogue" in report.declined[0].reason


def test_a_reshape_alone_launches_nothing(device):
    x = uniform(6, 8)
    mod = module(lambda x: op.reshape(op.expand_dims(x, 0), (4, 12)), x)
    assert kinds(mod) == []
    np.testing.assert_array_equal(relax_fuse.run(mod, [x], device=device), x.reshape(4, 12))


def test_equal_layers_share_their_kernels():
    def build(x, *weights):
        for weight in weights:
            x = nn.softmax(op.matmul(x, weight))
        return x

    report = relax_fuse.explain(module(build, *[((64, 64), "float16")] * 5))
    assert (len(report.kernels), len({kernel.name for kernel in report.kernels})) == (4, 2)


def test_names_never_reach_the_cuda(device):
    builder, name = relax.BlockBuilder(), 'x"); #error */ \\'
    x = relax.Var(name, relax.TensorType([tvm.tirx.Var("size0 ;", "int64")], "float32"))
    with builder.function("main", [x]):
        builder.emit_func_output(builder.emit(op.abs(x), name))
    assert_fused(builder.get(), kernels=1, device=device)


def test_legalize_passes_stand_in_for_stocks(device):
    target = tvm.target.Target("nvidia/nvidia-h100", host="llvm")
    passes = [
        *stock.library_dispatch_passes(target),
        *relax_fuse.legalize_passes(target),
        *stock.dataflow_lower_passes(target),
        *stock.finalize_passes(target),
    ]
    x, ids = uniform(6, 8), np.array([5, -1])
    mod = module(lambda x, i: op.reshape(op.cumsum(op.take(op.abs(x), i, 0), 1), (16,)), x, ids)
    result = relax_fuse.run(mod, [x, ids], pipeline=tvm.transform.Sequential(passes), device=device)
    np.testing.assert_allclose(result, np.abs(x)[ids].cumsum(1).ravel(), rtol=1e-6)


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("llvm", {}, "generates CUDA, but the target is llvm"),
        (None, {"out_of_range": "ignore"}, "choose from clamp, trap"),
        (None, {"sm_count": 0}, "positive integer"),
    ],
)
def test_bad_options_are_refused(target, options, message):
    with pytest.raises(UsageError, match=message):
        relax_fuse.get_pipeline(target, **options)


def test_a_kernel_reads_the_fields_of_a_tuple_that_it_did_not_make(device):
    def build(x):
        both = bind(op.topk(x, 2))
        return op.add(both[0], op.astype(both[1], "float32")), op.flatten(both[1])

    assert_fused(module(build, ((3, 7), "float32")), device=device)


def test_a_kernel_reads_a_nested_tuple_parameter(device):
    vector = relax.TensorType([4], "float32")
    pair = relax.Var("pair", relax.TupleType([vector, relax.TupleType([vector])]))
    builder = relax.BlockBuilder()
    with builder.function("main", [pair]):
        builder.emit_func_output(op.add(pair[0], pair[1][0]))
    assert_fused(builder.get(), kernels=["pointwise"], device=device)


def test_a_primitive_function_may_name_its_symbols_in_its_ops(device):
    def build(x):
        rows = x.ty.shape[0]
        return op.add(op.reshape(op.abs(x), [rows * 2, 3]), op.ones([rows * 2, 1], "float32"))

    mod = module(build, (("n", 6), "float32"), primitive=True)
    assert_fused(mod, kernels=["pointwise"], device=device)


class TestScatters:
    @pytest.mark.parametrize("dtype", ["float16", "int8"])
    def test_the_last_of_colliding_updates_wins(self, device, dtype):
        x, updates = (9 * uniform(5, 8)).astype(dtype), (9 * uniform(600, 8)).astype(dtype)
        ids = np.arange(600).reshape(600, 1) % 7 - 3
        mod = module(lambda x, i, u: op.abs(op.scatter_nd(x, i, u)), x, ids, updates)
        expected = x.copy()
        for row, update in zip(ids, updates, strict=True):
            expected[row] = update
        np.testing.assert_array_equal(
            relax_fuse.run(mod, [x, ids, updates], device=device), np.abs(expected)
        )

    @pytest.mark.parametrize(
        ("reduction", "dtype"), [("add", "bfloat16"), ("max", "float32"), ("mul", "int64")]
    )
    def test_reductions(self, device, reduction, dtype):
        mod = module(
            lambda x, i, u: op.scatter_elements(x, i, op.abs(u), 1, reduction),
            ((4, 5), dtype),
            ((3, 12), "int32"),
            ((3, 12), dtype),
        )
        assert "scatter" in [kernel.kind for kernel in assert_fused(mod, device=device).kernels]

    @pytest.mark.parametrize("accumulate", [False, True])
    def test_index_put_broadcasts_its_indices(self, device, accumulate):
        x, values = uniform(4, 5), uniform(2, 3)
        rows, columns = np.array([[3], [0]]), np.array([-1, 0, 2])
        mod = module(
            lambda x, i, j, v: op.index_put(x, [i, j], v, accumulate), x, rows, columns, values
        )
        expected = x.copy()
        expected[rows, columns] = values + accumulate * x[rows, columns]
        np.testing.assert_array_equal(
            relax_fuse.run(mod, [x, rows, columns, values], device=device), expected
        )


def test_an_empty_constant_leaves_a_module_that_tvm_can_load_again():
    none = relax.const(np.zeros((2, 0, 4), "float32"))
    mod = module(lambda x: (relax.op.concat([none, x], 1), none), ((2, 1, 4), "float32"))
    lowered = relax_fuse.get_pipeline("nvidia/nvidia-h100")(mod)
    tvm.ir.assert_structural_equal(tvm.ir.load_json(tvm.ir.save_json(lowered)), lowered)
