"""A write in place reaches the tensor that it was given, and no other."""

import ctypes

import numpy as np
import pytest
import tvm
import tvm_ffi
from support.graphs import bind, module, uniform
from support.layers import op
from tvm import relax, tirx
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tirx as T

import relax_fuse
from relax_fuse.runner import build
from relax_fuse.testing import assert_fused

PIPELINES = ["fused", "unfused"]
ROW = relax.TensorType((8,), "float32")


@T.prim_func(private=True, s_tir=True)
def take_and_increment(x: T.Buffer((8,), "float32"), y: T.Buffer((8,), "float32")):
    for i in range(8):
        y[i] = x[i]
        x[i] = x[i] + T.float32(1)


def added(func, name):
    return relax.BlockBuilder.current().add_func(func, name)


@T.prim_func(private=True, s_tir=True)
def increment_backwards(x: T.Buffer((8,), "float32")):
    """It cannot be lifted, so its call stays a write."""
    for i in range(8):
        x[7 - i] = x[7 - i] + T.float32(1)


def incremented(x, kernel=increment_backwards):
    increment = added(kernel, "increment")
    return bind(op.call_tir_inplace(increment, relax.Tuple([x]), [0], ROW))


def flipped_twice(x):
    return bind(op.flip(op.flip(x, 0), 0))


COPIES = [
    flipped_twice,
    lambda x: bind(op.reshape(op.reshape(x, (2, 4)), (8,))),
    lambda x: bind(op.strided_slice(x, [0], [0], [8])),
    lambda x: bind(op.astype(x, "float32")),
    lambda x: bind(op.split(op.concat([x, x]), 2))[1],
    lambda x: bind(op.grad.no_grad(flipped_twice(x))),
    lambda x: bind(op.memory.view(flipped_twice(x))),
]


@pytest.mark.parametrize(
    ("pipeline", "is_lifted"), [*zip(PIPELINES, [False] * 2, strict=True), ("fused", True)]
)
def test_a_copy_is_kept_if_either_side_is_written(device, pipeline, is_lifted):
    kernel = Indirect["increment"] if is_lifted else increment_backwards

    def graph(x):
        results = []
        for copy in COPIES:
            source, other = bind(op.negative(x)), bind(op.negative(x))
            twin, earlier = copy(source), copy(other)
            results += [incremented(y, kernel) for y in (copy(x), copy(source), other)]
            results += [twin, source, op.abs(earlier), earlier]
        return [x, *results]

    x = uniform(8)
    results = relax_fuse.run(module(graph, x), [x], pipeline=pipeline, device=device)
    expected = [x + 1, 1 - x, 1 - x, -x, -x, abs(x), -x] * len(COPIES)
    np.testing.assert_array_equal(results, [x, *expected])


@I.ir_module
class AnyLength:
    @T.prim_func(private=True, s_tir=True)
    def increment(handle: T.handle):
        n = T.int64()
        x = T.match_buffer(handle, (n,), "float32")
        for i in range(n):
            x[i] = x[i] + T.float32(1)


def of_a_slices_extent(x):
    """That is max(n, 0), which TVM cannot always prove to be n."""
    extent = tvm.tirx.max(x.ty.shape[0], 0)
    return bind(op.broadcast_to(x, relax.ShapeExpr([extent])))


@pytest.mark.parametrize(
    ("copy", "primitive"), [(flipped_twice, True), (of_a_slices_extent, False)]
)
def test_a_written_tensor_keeps_the_symbolic_type_that_its_call_states(device, copy, primitive):
    def graph(x):
        kept, kernel = bind(op.abs(x)), added(AnyLength["increment"], "increment")
        written = copy(kept)
        return kept + op.call_tir_inplace(kernel, relax.Tuple([written]), [0], written.ty)

    mod, x = module(graph, (("n",), "float32"), primitive=primitive), uniform(5)
    np.testing.assert_array_equal(relax_fuse.run(mod, [x], device=device), abs(x) + (abs(x) + 1))


def test_a_written_constant_is_the_same_at_the_next_call(device):
    def graph(x):
        counting, square = np.arange(8, dtype="float32"), np.zeros((2, 4), "float32")
        return (
            incremented(relax.const(counting)),
            incremented(bind(relax.const(counting))),
            incremented(bind(op.reshape(relax.const(square), (8,)))),
            op.add(x, relax.const(counting)),
        )

    program, ramp = build(module(graph, x := uniform(8)), device=device), np.arange(8, dtype="f4")
    for _ in range(2):
        np.testing.assert_array_equal(program(x), [ramp + 1, ramp + 1, np.ones(8), x + ramp])


def test_a_kernel_may_write_an_operand_without_saying_so(device):
    def graph(x):
        copy = flipped_twice(x)
        before = bind(op.abs(copy))
        taken = bind(relax.call_tir(added(take_and_increment, "take"), [copy], ROW))
        return x, before, taken, op.negative(copy)

    x = uniform(8)
    results = relax_fuse.run(module(graph, x), [x], device=device)
    np.testing.assert_array_equal(results, [x, abs(x), x, -(x + 1)])


@I.ir_module
class Indirect:
    @T.prim_func(private=True, s_tir=True)
    def increment(x: T.Buffer((8,), "float32")):
        for i in range(8):
            x[i] = x[i] + T.float32(1)

    @R.function
    def copy(x: R.Tensor((8,), "float32")):
        return R.flip(R.flip(x, 0), 0)

    @R.function
    def write(x: R.Tensor((8,), "float32")):
        return R.call_tir_inplace(Indirect.increment, (x,), [0], R.Tensor((8,), "float32"))

    @R.function(pure=False)
    def main(
        flag: R.Tensor((), "bool"),
        x: R.Tensor((8,), "float32"),
        loose: R.Tensor(ndim=2, dtype="float32"),
    ):
        by_callee = Indirect.write(R.reshape(x, (8,)))
        from_callee = Indirect.write(Indirect.copy(x))
        directly = R.reshape(x, (8,))
        Indirect.increment(directly)
        outer = R.reshape(x, (8,))
        if flag:
            chosen = R.call_tir_inplace(
                Indirect.increment, (outer,), [0], R.Tensor((8,), "float32")
            )
        else:
            chosen = R.flip(R.flip(x, 0), 0)
        from_branch = Indirect.write(chosen)
        unshaped = Indirect.write(R.reshape(loose, (8,)))
        return (x, R.reshape(loose, (8,)), by_callee, from_callee, directly, unshaped, from_branch)


def test_writes_in_callees_branches_and_impure_calls(device):
    program, x = build(Indirect, device=device), np.arange(8, dtype="float32")
    for flag in (False, True):
        results = program(np.array(flag), x, x.reshape(2, 4))
        np.testing.assert_array_equal(results, [x, x, *[x + 1] * 4, x + 1 + flag])


def test_a_result_may_be_handed_to_another_function_that_writes():
    mod = tvm.IRModule({var: f for var, f in Indirect.functions_items() if var.name_hint != "main"})
    assert ("flip",) in [kernel.ops[:1] for kernel in relax_fuse.explain(mod).kernels]


@tvm_ffi.register_global_func("tests.clear", override=True)
def clear(x):
    ctypes.memset(x.data_ptr(), 0, 4 * x.numel())
    return x


def test_a_packed_function_keeps_the_tensor_that_it_wrote():
    def graph(x):
        copy = flipped_twice(x)
        cleared = bind(op.call_inplace_packed("tests.clear", copy, inplace_indices=0, ty_args=ROW))
        return op.add(op.cumsum(op.abs(x), 0), cleared)

    x = np.arange(8, dtype="float32")
    result = relax_fuse.run(module(graph, x), [x], device="emulator")
    np.testing.assert_array_equal(result, x.cumsum())


def test_gathered_weights_are_read_before_they_are_written(device):
    @T.prim_func(private=True, s_tir=True)
    def zero(w: T.Buffer((2, 8, 8), "float32")):
        for e, i, j in T.grid(2, 8, 8):
            w[e, i, j] = T.float32(0)

    def graph(weights, ids, x):
        taken = bind(op.take(weights, ids, 0))
        zeroed = bind(op.call_tir_inplace(added(zero, "zero"), (weights,), [0], weights.ty))
        return op.matmul(taken, x), zeroed

    inputs = [uniform(2, 8, 8), np.arange(16) % 2, uniform(16, 8, 1)]
    product, _ = relax_fuse.run(module(graph, *inputs), inputs, device=device)
    np.testing.assert_allclose(product, inputs[0][inputs[1]] @ inputs[2], atol=1e-6)


def test_views_of_what_is_not_written_stay_free():
    mod = module(lambda x, y: (incremented(op.abs(x)), op.reshape(y, (2, 4))), *[uniform(8)] * 2)
    assert [kernel.ops for kernel in relax_fuse.explain(mod).kernels] == [("abs",), ("increment",)]


@pytest.mark.parametrize("bounds", [(0, -1, 2), (-1, -1000, -1)])
def test_a_slice_of_symbolic_length_is_written(device, bounds):
    n = tirx.Var("n", "int64")

    @T.prim_func(private=True, s_tir=True)
    def double(x: T.Buffer((n,), "float32")):
        for i in range(n):
            x[i] = x[i] * T.float32(2)

    def graph(x):
        kept = bind(op.strided_slice(op.negative(x), [-1], *([at] for at in bounds)))
        twin = bind(op.concat([kept]))
        return kept - op.call_tir_inplace(
            added(double, "double"), relax.Tuple([twin]), [0], twin.ty
        )

    x = uniform(9)
    result = relax_fuse.run(module(graph, (("n",), "float32")), [x], device=device)
    np.testing.assert_array_equal(result, x[slice(*bounds)])


def test_the_calls_that_tvm_makes_in_place_fuse_as_their_ops_did(device):
    def graph(x, w, bias):
        y = bind(op.matmul(x, w))
        z = bind(op.nn.silu(bind(op.add(y, bias))))
        return op.subtract(bind(op.multiply(z, z)), x)

    mod = module(graph, *(uniform(24, 24, seed=seed) for seed in range(3)))
    mod = relax.transform.DataflowUseInplaceCalls()(mod)
    assert mod.script().count("call_tir_inplace") >= 3
    assert_fused(mod, kernels=["gemm"], device=device)


def test_fusion_goes_on_around_a_call_that_cannot_be_lifted(device):
    def graph(x, y):
        before, apart = bind(op.abs(y)), bind(op.exp(x))
        written = incremented(incremented(y), Indirect["increment"])
        return op.negative(apart) + before, written

    mod = module(graph, x := uniform(8), y := uniform(8, seed=1))
    assert not any(kernel.ops == ("exp",) for kernel in relax_fuse.explain(mod).kernels)
    total, written = relax_fuse.run(mod, [x, y], device=device)
    np.testing.assert_allclose([total, written], [abs(y) - np.exp(x), y + 2], atol=1e-6)


def test_a_fused_call_still_writes_the_callers_tensor(device):
    """Its result is not returned, so only the caller's own tensor shows it."""

    def graph(x):
        once = incremented(x, Indirect["increment"])
        return op.negative(incremented(once, Indirect["increment"]))

    mod = module(graph, x := uniform(8))
    assert len(relax_fuse.explain(mod).kernels) == 1
    given = tvm.runtime.tensor(x, tvm.cuda() if device == "cuda" else tvm.cpu())
    program = build(mod, device=device)
    np.testing.assert_array_equal(program.vm["main"](given).numpy(), -(x + 1 + 1))
    np.testing.assert_array_equal(given.numpy(), x + 1 + 1)


@T.prim_func(private=True, s_tir=True)
def add_mirrored(x: T.Buffer((8,), "float32")):
    for i in range(8):
        x[i] = x[i] + x[7 - i]


@T.prim_func(private=True, s_tir=True)
def increment_and_take(x: T.Buffer((8,), "float32"), y: T.Buffer((8,), "float32")):
    for i in range(8):
        x[i] = x[i] + T.float32(1)
        y[i] = x[i]


def test_loops_that_read_what_they_have_written_keep_their_meaning(device):
    def graph(x):
        def both(kernel, name):
            operands = relax.Tuple([bind(op.negative(x))])
            return bind(op.call_tir_inplace(added(kernel, name), operands, [0, -1], [ROW, ROW]))[1]

        mirrored = incremented(bind(op.negative(x)), add_mirrored)
        return mirrored, both(take_and_increment, "before"), both(increment_and_take, "after")

    x = np.arange(8, dtype="float32")
    mirrored = -np.array([7, 7, 7, 7, 11, 12, 13, 14])
    results = relax_fuse.run(module(graph, x), [x], device=device)
    np.testing.assert_array_equal(results, [mirrored, -x, 1 - x])


@T.prim_func(private=True, s_tir=True)
def increment_and_add(x: T.Buffer((8,), "float32"), y: T.Buffer((8,), "float32")):
    for i in range(8):
        x[i] = x[i] + T.float32(1)
    for i in range(8):
        x[i] = x[i] + y[i]


def test_an_operand_that_is_passed_twice_is_not_lifted_as_two():
    def graph(x):
        y = bind(op.negative(x))
        return op.call_tir_inplace(added(increment_and_add, "add"), relax.Tuple([y, y]), [0], ROW)

    (refusal,) = relax_fuse.transform.plan_module(module(graph, uniform(8)))["main"].refusals
    assert "by another name" in refusal.reason
