"""The pass over keys: its values, its edges, and the tiles that it leaves out."""

import numpy as np
import pytest
from support.attention import (
    CASES,
    attention,
    band_of_kept,
    causal,
    divided_after,
    grouped,
    hidden,
    mix,
    normal,
    number,
    op,
    paged,
    pages,
    places,
    qkv,
    scores_of,
    within_lengths,
)
from support.graphs import bind, module
from support.targets import target_for
from tvm import relax

import relax_fuse
from relax_fuse import runner
from relax_fuse.schedules.attention.reach import Reach
from relax_fuse.testing import assert_fused

each_arch = pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
QUICK = {
    "sm_90a": (
        "least_finite",
        "capped",
        "divided_after",
        "odd_widths",
        "decoding_odd_width",
        "paged",
    ),
    "sm_80": ("sloped", "float32"),
}


def compiled(build, specs, device, arch="sm_90a", **options):
    target = target_for(arch, device)
    pipeline = relax_fuse.get_pipeline(target, **options)
    return runner.build(module(build, *specs), pipeline=pipeline, device=device, target=target)


def exactly(q, k, v, change=lambda scores: scores):
    """Softmax attention in float64."""
    q, k, v = (np.repeat(x.astype("f8"), q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    scores = change(q @ k.swapaxes(2, 3) / np.sqrt(q.shape[3]))
    with np.errstate(invalid="ignore"):
        terms = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
        return terms / terms.sum(-1, keepdims=True) @ v


def lower_triangle(scores):
    return np.where(np.tri(*scores.shape[2:], dtype=bool), scores, -np.inf)


def assert_close(actual, expected):
    """Weights and results are each rounded once to float16, and values are under 5."""
    np.testing.assert_allclose(actual.astype("f8"), expected, rtol=2**-10, atol=2**-9)


@pytest.mark.parametrize(
    ("arch", "name"),
    [
        pytest.param(arch, name, marks=() if name in quick else pytest.mark.slow)
        for arch, quick in QUICK.items()
        for name in CASES
    ],
)
def test_each_spelling_computes_its_graph(device, arch, name):
    case, target = CASES[name], target_for(arch, device)
    assert_fused(case.module, case.inputs, kernels=case.kernels, device=device, target=target)


@each_arch
def test_one_build_serves_every_length(device, arch):
    """Few SMs, so that a block takes several items and no keys are split by chance."""
    specs = [(("b", 4, "m", 32), "float16"), *[(("b", 2, "n", 32), "float16")] * 2]
    program = compiled(grouped(), specs, device, arch, sm_count=5)
    for queries, keys in [(1, 1), (1, 700), (3, 129), (17, 40), (260, 131), (5, 0), (0, 9)]:
        inputs = qkv(queries, keys, 32, heads=4, kv_heads=2)
        assert_close(program(*inputs), exactly(*inputs, lower_triangle))


@each_arch
def test_a_band_and_a_padding_mask_hold_at_every_length(device, arch):
    specs = [*[((1, 2, "n", 32), "float16")] * 3, (("n",), "int64")]
    program = compiled(attention(band_of_kept), specs, device, arch, sm_count=5)
    for length in (3, 127, 128, 129, 420):
        inputs, is_kept = qkv(length, length, 32), np.arange(length) % 5 != 1
        is_seen = is_kept & (abs(np.arange(length) - np.arange(length)[:, None]) <= 40)
        expected = exactly(*inputs, lambda scores, seen=is_seen: np.where(seen, scores, -np.inf))
        assert_close(program(*inputs, is_kept.astype("int64")), expected)


@each_arch
def test_edges_keep_the_graphs_meaning(device, arch):
    def scaled_and_padded(scores, scale, is_kept):
        return causal(bind(hidden(scores * scale, is_kept)))

    q, k, v = qkv(200, 250, 32, heads=1)
    is_kept = np.arange(250) >= 3  # The first three rows see nothing, and are NaN.
    q[0, 0, 150, 5] = np.nan
    specs = q, k, v, ((), "float32"), is_kept
    program = compiled(attention(scaled_and_padded), specs, device, arch)
    for scale in (1, 0, -1, 2**20, 2**100):
        expected = exactly(
            q, k, v, lambda s, by=scale: lower_triangle(np.where(is_kept, s * by, -np.inf))
        )
        assert np.isnan(expected).any(-1).sum() == 4
        assert_close(program(q, k, v, np.array(scale, "float32"), is_kept), expected)


def test_equal_huge_scores_share_their_weight(device):
    q, k, v = qkv(70, 300, 32, heads=1, dtype="bfloat16")
    q[...], k[...] = 2.0**40, 2.0**20
    result = compiled(attention(), (q, k, v), device)(q, k, v)
    mean = np.broadcast_to(v.astype("f8").mean(2, keepdims=True), result.shape)
    np.testing.assert_allclose(result.astype("f8"), mean, rtol=2**-7)


@each_arch
def test_a_row_with_only_finite_masks_averages_all_values(device, arch):
    def masked(scores, is_kept):
        i, j = places(scores)
        return hidden(scores, op.logical_and(j <= i, is_kept), np.finfo("float32").min)

    (q, k, v), is_kept = qkv(400, 400, 32, heads=1), np.arange(400) >= 140
    result = compiled(attention(masked), (q, k, v, is_kept), device, arch, sm_count=2)
    is_seen = np.tri(400, dtype=bool) & is_kept
    assert_close(result(q, k, v, is_kept), exactly(q, k, v, lambda s: np.where(is_seen, s, -1e38)))


@each_arch
@pytest.mark.parametrize("is_paged", [False, True])
def test_unused_slots_may_hold_nan(device, arch, is_paged):
    q, keys, values, table, lengths = pages(16, lengths=(300, 45))
    k, v = (pool[table].reshape(2, -1, 2, 64).swapaxes(1, 2).copy() for pool in (keys, values))
    is_used = np.arange(k.shape[2]) < lengths[:, None]
    expected = exactly(q, k, v, lambda s: np.where(is_used[:, None, None], s, -np.inf))
    for pool, cache in ((keys, k), (values, v)):
        cache.swapaxes(1, 2)[~is_used] = np.nan
        pool[table] = cache.swapaxes(1, 2).reshape(2, -1, 16, 2, 64)
    build = paged if is_paged else grouped(within_lengths)
    inputs = (q, keys, values, table, lengths) if is_paged else (q, k, v, lengths)
    assert_close(compiled(build, inputs, device, arch)(*inputs), expected)


@pytest.mark.parametrize(
    ("change", "mask"),
    [
        (op.add, np.where(np.arange(200) < 54, 0, -np.inf).astype("float32")),
        (lambda s, at: hidden(s, places(s)[1] <= at), np.full((4, 1), 53)),
    ],
    ids=["added padding", "the queries' positions"],
)
def test_other_masks_hide_nan_too(device, change, mask):
    q, k, v = qkv(4, 200, 32, heads=2, kv_heads=1)
    expected = exactly(q, k[:, :, :54], v[:, :, :54])
    k[:, :, 54:] = v[:, :, 54:] = np.nan
    assert_close(compiled(grouped(change), (q, k, v, mask), device)(q, k, v, mask), expected)


def test_a_score_may_outweigh_a_small_mask(device):
    def change(scores, bias):
        is_seen = places(scores)[1] < relax.const(100, "int64")
        return scores + bias + hidden(number(0, scores), is_seen, -1e5)

    inputs = *qkv(70, 300, 32, heads=1), np.where(np.arange(300) == 280, 2e5, 0).astype("float32")
    result = compiled(attention(change), inputs, device)(*inputs)
    np.testing.assert_array_equal(result[0, 0], np.tile(inputs[2][0, 0, 280], (70, 1)))


def test_a_select_is_a_mask_only_if_its_side_is_zero_throughout(device):
    def change(scores, fill):
        zero, is_early = number(0, scores), places(scores)[1] < relax.const(30, "int64")
        signs = op.where(is_early, scores, hidden(zero, scores > zero, -1))
        is_seen = bind(op.less(*places(scores)))
        return hidden(op.where(is_seen, signs, fill), is_seen, 0)

    inputs = *qkv(20, 70, 32), np.array(5, "float32")
    mod = module(attention(change, lambda weights: weights), *inputs)
    assert_fused(mod, inputs, kernels=["attention"], device=device)


@pytest.mark.parametrize("name", ["window", "documents"])
def test_skipped_tiles_are_never_read(device, name):
    """A NaN in a value spreads to every row of a tile that multiplies it, and to no other."""
    case = CASES[name]
    q, k, v, *others = inputs = *qkv(400, 400, 32, heads=1), *case.inputs[3:]
    program = compiled(case.build, inputs, device, sm_count=1)
    poisoned = v.copy()
    poisoned[:, :, 120] = np.nan
    result, clean = program(q, k, poisoned, *others), program(*inputs)
    assert np.isnan(result[:, :, :128]).any()
    np.testing.assert_array_equal(result[:, :, 256:280], clean[:, :, 256:280])


def test_a_rows_bits_do_not_depend_on_other_rows(device):
    """Peaks that rise from tile to tile move the base of some rows of a warp, and not of all."""
    q, k, v = qkv(200, 500, 32, heads=1)
    program, louder = compiled(attention(), (q, k, v), device, sm_count=1), q.copy()
    louder[:, :, ::3] *= 8
    louder[:, :, 3] *= 200
    is_same = np.arange(200) % 3 != 0
    result = program(louder, k, v)
    assert_close(result, exactly(louder, k, v))
    np.testing.assert_array_equal(result[:, :, is_same], program(q, k, v)[:, :, is_same])


def test_a_range_that_is_one_tile_short_is_caught(device, monkeypatch):
    whole = Reach._range
    monkeypatch.setattr(
        Reach, "_range", lambda *args: (found := whole(*args))._replace(end=found.end - 128)
    )
    inputs = qkv(200, 200, 32, heads=1)
    with pytest.raises(AssertionError, match="fused is wrong"):
        assert_fused(module(attention(causal), *inputs), inputs, device=device)


def test_split_keys_merge_alike_every_time_and_give_the_log_sum_exp(device):
    def late_queries(q, k, v):
        return divided_after(q, k, v, change=lambda scores: scores)

    q, k, _ = inputs = qkv(3, 1500, 32, heads=1)
    program = compiled(late_queries, inputs, device)
    assert "parts" in relax_fuse.explain(module(late_queries, *inputs)).kernels[0].schedules[0]
    (result, lse), again = program(*inputs), program(*inputs)
    assert_close(result, exactly(*inputs))
    scores = q.astype("f8") @ k.astype("f8").swapaxes(2, 3) / np.sqrt(32)
    np.testing.assert_allclose(lse, np.log(np.exp(scores).sum(-1)), rtol=1e-6)
    assert all(map(np.array_equal, (result, lse), again))


def test_two_passes_may_be_merged_by_their_statistics(device):
    def halves(q, k, v, far_k, far_v):
        (a, lse_a), (b, lse_b) = (
            map(bind, divided_after(q, *kv, change=lambda scores: scores))
            for kv in ((k, v), (far_k, far_v))
        )
        share = bind(op.astype(op.expand_dims(op.sigmoid(lse_a - lse_b), -1), "float16"))
        return a * share + b * (number(1, share) - share)

    q, k, v = qkv(70, 200, 32, heads=1)
    inputs = q, *(x[:, :, part].copy() for part in (slice(90), slice(90, None)) for x in (k, v))
    assert_close(compiled(halves, inputs, device)(*inputs), exactly(q, k, v))


def test_a_page_out_of_range_stops_the_run_even_if_it_is_skipped(device):
    if device == "cuda":
        pytest.skip("a failed assertion ends the CUDA context")
    q, keys, values, table, lengths = inputs = pages(16, lengths=(300, 45))
    table[1, -1] = 1000
    with pytest.raises(Exception, match="take: index 1000 is out of range"):
        compiled(paged, inputs, device)(q, keys, values, table, lengths)


def test_an_exporters_test_for_nan_gives_zeros_for_a_masked_row(device):
    def safely(q, k, v, is_kept):
        weights = bind(op.nn.softmax(causal(bind(hidden(scores_of(q, k), is_kept)))))
        return mix(op.where(op.isnan(weights), relax.const(0, "float32"), weights), v)

    (q, k, v), is_kept = qkv(70, 70, 32, heads=1), np.arange(70) >= 3
    mod = module(safely, q, k, v, is_kept)
    assert [kernel.kind for kernel in relax_fuse.explain(mod).kernels] == ["attention"]
    expected = exactly(q, k, v, lambda s: lower_triangle(np.where(is_kept, s, -np.inf)))
    assert_close(runner.run(mod, [q, k, v, is_kept], device=device), np.nan_to_num(expected))


@pytest.mark.parametrize(("dtype", "spread"), [("float16", 1), ("bfloat16", 4)])
def test_the_error_is_within_twice_that_of_pytorchs_kernel(device, dtype, spread):
    torch = pytest.importorskip("torch")
    length = 4096 if device == "cuda" else 200
    inputs = [normal(1, 2, length, 64, dtype=dtype, seed=seed) for seed in range(3)]
    inputs[0] *= spread
    place = "cuda" if device == "cuda" else "cpu"
    tensors = [torch.tensor(x.astype("f4")).to(place, getattr(torch, dtype)) for x in inputs]
    theirs = torch.nn.functional.scaled_dot_product_attention(*tensors, is_causal=True)
    ours = compiled(attention(causal), inputs, device)(*inputs)
    expected = exactly(*inputs, lower_triangle)
    errors = [np.abs(x - expected) for x in (ours.astype("f8"), theirs.double().cpu().numpy())]
    assert errors[0].max() <= 2 * errors[1].max()
    assert errors[0].mean() <= 2 * errors[1].mean()
