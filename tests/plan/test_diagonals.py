"""Costly relative positions are worked out once for each diagonal of the scores."""

import numpy as np
import pytest
from support.attention import attention, causal, grouped, hidden, normal, op, places, qkv
from support.graphs import bind, module
from support.targets import target_for
from tvm import relax

import relax_fuse
from relax_fuse import runner, transform
from relax_fuse.errors import UsageError
from relax_fuse.testing import assert_fused

H100 = "nvidia/nvidia-h100"
TABLE = normal(4, 16, dtype="float32")
SYMBOLIC = [((1, 4, "m", 32), "float16"), *[((1, 2, "n", 32), "float16")] * 2]


def buckets(scores):
    i, j = places(scores)
    length = op.astype(op.abs(j - i), "float32") + relax.const(1.5)
    return bind(op.astype(op.log(length), "int64") * relax.const(2, "int64")) + op.astype(
        j > i, "int64"
    )


def by_head(scores, table):
    return bind(scores + op.take(table, buckets(scores), 1))


def by_query(scores, table):
    """As in DeBERTa, only the index follows the diagonal."""
    return scores + op.gather_elements(table, buckets(scores), 1)


def tables(mod):
    return sum("relative_positions" in x.ops for x in relax_fuse.explain(mod, H100).kernels)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
@pytest.mark.parametrize(("change", "rows"), [(by_head, 4), (by_query, 70)])
def test_the_gather_or_else_its_index_comes_from_a_table(device, arch, change, rows):
    inputs = [*qkv(70, 150, 32, heads=4, kv_heads=2), normal(rows, 16, dtype="float32")]
    mod, target = module(grouped(change), *inputs), target_for(arch, device)
    assert tables(mod) == 1
    assert_fused(mod, inputs, kernels=["pointwise", "attention"], device=device, target=target)


@pytest.mark.parametrize("is_toeplitz", [True, False])
def test_buckets_that_are_a_constant_are_tabulated_if_they_follow_the_diagonal(device, is_toeplitz):
    ids = np.clip(np.arange(150) - np.arange(70)[:, None], -8, 7) + 8
    ids[40, 90] -= not is_toeplitz
    inputs = [*qkv(70, 150, 32, heads=4), TABLE]
    mod = module(attention(lambda x, table: x + op.take(table, relax.const(ids), 1)), *inputs)
    assert tables(mod) == is_toeplitz
    assert_fused(mod, inputs, device=device)


def test_one_build_serves_every_length(device):
    mod = module(grouped(by_head), *SYMBOLIC, TABLE)
    assert tables(mod) == 1
    fused, unfused = (runner.build(mod, pipeline=x, device=device) for x in ("fused", "unfused"))
    for queries, keys in [(1, 1), (1, 300), (17, 40), (140, 131), (5, 0), (0, 9), (0, 0)]:
        inputs = [*qkv(queries, keys, 32, heads=4, kv_heads=2), TABLE]
        np.testing.assert_allclose(fused(*inputs), unfused(*inputs), atol=2e-3)


def test_layers_share_a_table_that_grows_with_the_sum_of_the_lengths():
    def layers(q, k, v, table):
        return attention(by_head)(bind(attention(by_head)(q, k, v, table)), k, v, table)

    mod = module(layers, *[((3, 4, 4096, 64), "float16")] * 3, TABLE)
    buffers = transform.plan_module(mod)["main"].buffers
    assert [x.size.constant for x in buffers if x.name == "diagonals"] == [4 * 8191]


def test_a_cheap_index_and_one_that_is_no_distance_stay_in_the_pass_over_keys():
    def cheap(scores, table):
        i, j = places(scores)
        return scores + op.take(table, op.minimum(op.abs(j - i), relax.const(15, "int64")), 1)

    def uneven(scores, table):
        i, j = places(scores)
        length = op.astype(i + j, "float32") + relax.const(1.5)
        return scores + op.take(table, op.astype(op.log(length), "int64"), 1)

    assert [tables(module(grouped(x), *SYMBOLIC, TABLE)) for x in (cheap, uneven)] == [0, 0]


@pytest.mark.parametrize("is_hidden", [True, False])
def test_an_index_out_of_range_stops_the_run_unless_a_mask_hides_it(is_hidden):
    def masked(scores, table, ids):
        same = op.equal(op.expand_dims(ids, 1), ids)
        return causal(bind(hidden(by_head(scores, table), same)))

    # Distances from 6 on need a fifth bucket.
    inputs = [
        *qkv(70, 70, 32, heads=4),
        TABLE[:, :4].copy(),
        np.arange(70) // (6 + (not is_hidden)),
    ]
    mod = module(attention(masked), *inputs)
    assert tables(mod) == 1
    program = runner.build(mod, device="emulator")
    if is_hidden:
        assert np.isfinite(program(*inputs)).all()
    else:
        with pytest.raises(Exception, match="take: index 4 is out of range"):
            program(*inputs)


@pytest.mark.parametrize("shape", [(4, 16), (1, 4, 70, 16)], ids=["by head", "by query"])
def test_a_constant_out_of_range_is_refused_when_compiling_unless_it_is_clamped(shape):
    def biased(scores, table):
        if len(shape) == 2:
            return scores + op.astype(op.take(table, ids, 1), "float32")
        picked = op.gather_elements(table, op.broadcast_to(ids, scores.ty.shape), 3)
        return scores + op.astype(picked, "float32")

    ids = relax.const(np.clip(np.arange(150) - np.arange(70)[:, None], -8, 8) + 8)
    inputs = [*qkv(70, 150, 32, heads=4), normal(*shape)]
    mod = module(attention(biased), *inputs)
    with pytest.raises(UsageError, match="index 16 is out of range"):
        runner.build(mod, device="emulator")
    result = relax_fuse.check(mod, inputs, device="emulator", out_of_range="clamp", quiet=True)
    assert result.ok and "relative_positions" in result.report.kernels[0].ops
