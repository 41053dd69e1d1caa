"""Experts as models spell them: gathered weights, and tokens that are sorted and put back."""

import numpy as np
import pytest
import tvm
from support.graphs import bind, module, uniform
from support.layers import cut, op, rms_norm, rope, silu
from tvm import relax
from tvm.relax.ir.instrument import WellFormedInstrument

import relax_fuse
from relax_fuse.testing import assert_fused

UP, DOWN = ((4, 64, 128), "float16"), ((4, 64, 64), "float16")


def expert(x, weights, ids):
    rows = op.expand_dims(x, -2)
    sums = op.matmul(rows, op.take(weights, ids, 0), "float32")
    return bind(op.astype(op.squeeze(sums, -2), "float16"))


def by_slices(x):
    return cut(x, -1, 0, 64), cut(x, -1, 64, 128)


def by_split(x):
    parts = bind(op.split(x, 2, -1))
    return parts[0], parts[1]


@pytest.mark.parametrize(("tokens", "halves"), [((40,), by_slices), (("n", 2), by_split)])
def test_nothing_comes_between_an_experts_products(device, tokens, halves):
    def build(x, ids, up, down, bias):
        gate, value = halves(bind(expert(x, up, ids) + op.take(bias, ids, 0)))
        return expert(silu(gate) * value, down, ids)

    specs = ((*tokens, 64), "float16"), (tokens, "int32"), UP, DOWN, ((4, 128), "float16")
    kinds = ["pointwise", "routing", "gemm", "gemm", "pointwise"]
    report = assert_fused(module(build, *specs), kernels=kinds, device=device)
    assert "astype" in report.kernels[3].ops


def test_work_that_mixes_tokens_leaves_the_slots(device):
    def build(x, ids, down):
        y = expert(x, down, ids)
        return expert(y + op.flip(y, 0), down, ids), cut(y, 0, 1, 9)

    assert_fused(module(build, ((40, 64), "float16"), ((40,), "int32"), DOWN), device=device)


@pytest.mark.parametrize("cuts", [[40, 24, 32], [64]], ids=["overlapping", "empty"])
def test_the_parts_of_any_split_are_those_that_it_names(device, cuts):
    def build(x, ids, down):
        parts = bind(op.split(expert(x, down, ids), cuts, 1))
        return [op.nn.relu(parts[at]) for at in range(len(cuts) + 1)]

    assert_fused(module(build, ((40, 64), "float16"), ((40,), "int32"), DOWN), device=device)


def test_a_product_on_other_ids_has_its_own_slots(device):
    def build(x, ids, others, down):
        y = expert(x, down, ids)
        return expert(y, down, others) * y

    specs = ((40, 64), "float16"), ((40,), "int32"), ((40,), "int32"), DOWN
    assert_fused(module(build, *specs), device=device)


@pytest.mark.parametrize(("experts", "passes"), [(256, "1 radix pass"), (257, "2 radix passes")])
def test_the_places_of_a_top_k_are_sorted_as_narrow_keys(device, experts, passes):
    def build(scores):
        ids = bind(op.flatten(op.topk(scores, 8, ret_type="indices", dtype="int64")))
        return op.sort(ids), op.argsort(ids, dtype="int64")

    scores = uniform(520, experts, dtype="float32")
    mod = module(build, scores)
    (sort,) = (kernel for kernel in relax_fuse.explain(mod).kernels if kernel.kind == "sort")
    assert sort.schedules[0] == passes
    ids = np.argsort(-scores, kind="stable")[:, :8].ravel()
    values, places = relax_fuse.run(mod, [scores], device=device)
    np.testing.assert_array_equal(values, np.sort(ids))
    np.testing.assert_array_equal(places, np.argsort(ids, kind="stable"))


@pytest.mark.parametrize(("length", "is_gathered"), [(50, True), (51, False)])
def test_a_scatter_through_a_whole_permutation_is_a_gather(device, length, is_gathered):
    def build(base, keys, rows):
        order = bind(op.argsort(keys, dtype="int64"))
        put_back = op.scatter_nd(base, op.expand_dims(order, -1), rows)
        return put_back * relax.const(2, "float32"), op.argsort(order)

    specs = ((length, 16), "float32"), ((50,), "float32"), ((50, 16), "float32")
    kernels = assert_fused(module(build, *specs), device=device).kernels
    assert any("scatter_nd" in kernel.ops for kernel in kernels) != is_gathered
    assert [kernel.kind for kernel in kernels].count("sort") == 1


def test_a_permutation_from_an_earlier_block_leaves_every_module_well_formed():
    builder = relax.BlockBuilder()
    keys = relax.Var("keys", relax.TensorType([50], "float32"))
    base, rows = (relax.Var(name, relax.TensorType([50, 16], "float32")) for name in "xy")
    with builder.function("main", [keys, base, rows]):
        with builder.dataflow():
            places = builder.emit_output(op.expand_dims(bind(op.argsort(keys)), -1))
        chosen = builder.emit(relax.If(bind(op.sum(keys) > relax.const(0.0)), rows, base))
        builder.emit_func_output(op.scatter_nd(base, places, chosen))
    with tvm.transform.PassContext(instruments=[WellFormedInstrument()]):
        kernels = relax_fuse.explain(builder.get()).kernels
    assert not any("scatter_nd" in kernel.ops for kernel in kernels)


def test_a_norm_of_each_head_joins_its_rotary_embedding(device):
    def build(x, weight, cos, sin):
        return rope(op.permute_dims(rms_norm(x, weight), [1, 0, 2]), cos, sin)

    specs = [(shape, "float16") for shape in ((20, 4, 64), (64,), (20, 64), (20, 64))]
    assert_fused(module(build, *specs), kernels=["row"], device=device)
