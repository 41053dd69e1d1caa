"""The small kernels after a product of few rows run in its launch."""

from contextlib import nullcontext

import numpy as np
import pytest
from support.graphs import bind, module, uniform
from support.layers import cut, linear, nn, op, rms_norm, rope, silu
from support.targets import target_for
from support.updates import kernels_of, put, updating
from tvm import relax

import relax_fuse
from relax_fuse import runner
from relax_fuse.emit import source
from relax_fuse.emulator import KernelFault
from relax_fuse.testing import assert_fused

H100 = "nvidia/nvidia-h100"


def f16(*shape):
    return shape, "float16"


def decoder(rows, layers, width=128, depth=32, *, has_head_norms=False, length=24):
    """Two heads of queries share each of keys. Its first results are its caches."""
    heads, kv_heads = width // depth, width // depth // 2

    def build(*params):
        caches, (x, at, cos, sin, *weights) = list(params[: 2 * layers]), params[2 * layers :]
        batch = x.ty.shape[0]
        is_seen = op.less_equal(op.arange(length, dtype="int32"), at)
        bias = bind(op.where(is_seen, relax.const(0, "float16"), relax.const(-np.inf, "float16")))
        for layer in range(layers):
            gain, head_gain, *projections, out, gate, up, down = weights[9 * layer :][:9]
            n = bind(rms_norm(x, gain))
            q, k, v = (bind(op.reshape(linear(n, w), (batch, 1, -1, depth))) for w in projections)
            if has_head_norms:
                q, k = (bind(rms_norm(y, head_gain)) for y in (q, k))
            for place, new in enumerate((bind(rope(k, cos, sin)), v), 2 * layer):
                caches[place] = put(caches[place], at, new, axis=1)
            keys, values = caches[2 * layer : 2 * layer + 2]
            seen = op.broadcast_to(bias, (batch, heads, 1, length))
            mixed = nn.attention(rope(q, cos, sin), keys, values, seen)
            x = bind(op.add(x, linear(op.reshape(mixed, (batch, width)), out)))
            n = bind(rms_norm(x, gain))
            x = bind(op.add(x, linear(op.multiply(silu(linear(n, gate)), linear(n, up)), down)))
        return *caches, x

    sides = [width, width // 2, width // 2, width, 2 * width, 2 * width]
    weights = [f16(width), f16(depth), *(f16(n, width) for n in sides), f16(width, 2 * width)]
    caches = [f16(rows, length, kv_heads, depth)] * (2 * layers)
    inputs = [f16(rows, width), ((1,), "int32"), f16(depth), f16(depth)]
    updates = {at: at for at in range(2 * layers)}
    return updating(build, *caches, *inputs, *weights * layers, updates=updates)


def launches(mod):
    """With static sizes, each schedule is one."""
    return sum(len(kernel.schedules) for kernel in relax_fuse.explain(mod, H100).kernels)


@pytest.mark.parametrize("has_head_norms", [False, True])
@pytest.mark.parametrize("rows", [1, 5, 16, 33, 64])
def test_a_layer_of_an_8b_decoder_takes_at_most_six_launches(rows, has_head_norms):
    one, two = (
        launches(decoder(rows, layers, 4096, 128, has_head_norms=has_head_norms, length=2048))
        for layers in (1, 2)
    )
    # One layer alone may have too few tails to repay their counter.
    assert two - one <= 6 and two <= 2 * 6 + 1


def test_a_symbolic_batch_takes_no_more_launches():
    mod = decoder("m", 2, has_head_norms=True)
    program = runner.build(mod, device="emulator", target=H100)
    for rows in (1, 3, 16, 33, 64):
        types = (param.ty for param in mod["main"].params)
        shapes = [([getattr(n, "value", rows) for n in ty.shape.values], ty.dtype) for ty in types]
        program(*(np.zeros(shape, str(dtype)) for shape, dtype in shapes))
        # The first norm, the counter, and five a layer, as so few keys need no merge.
        assert len(program.launches) <= 2 + 2 * 5


@pytest.mark.parametrize(
    ("rows", "has_head_norms", "arch"),
    [(3, True, "sm_90a"), (20, False, "sm_90a"), (20, True, "sm_80")],
)
def test_a_decoder_with_tails_is_right(device, rows, has_head_norms, arch):
    mod = decoder(rows, 2, has_head_norms=has_head_norms)
    report = assert_fused(mod, device=device, target=target_for(arch, device), aim=0)
    assert sum("more blocks" in kernel.schedules[-1] for kernel in report.kernels) >= 2


def twice_normed(y, gain):
    """Its second tail reads the first, and that reads a row of `y` as several."""
    heads = bind(nn.softmax(op.reshape(y, (y.ty.shape[0], 3, -1))))
    return y, heads, nn.rms_norm(op.reshape(heads, y.ty.shape), gain, -1)


def chained(rows, columns=264):
    specs = f16(rows, 256), f16(columns), f16(columns, 256)
    return module(lambda x, gain, w: twice_normed(linear(x, w), gain), *specs)


@pytest.mark.parametrize("sm_count", [4, 132])
def test_tails_wait_for_each_other_at_any_number_of_rows(device, sm_count):
    pipeline = relax_fuse.get_pipeline(H100, sm_count=sm_count)
    program = runner.build(chained("m"), pipeline=pipeline, device=device, target=H100)
    gain, w = uniform(264, dtype="f2"), uniform(264, 256, dtype="f2") / 8
    for rows in (0, 1, 16, 17, 64, 65, 3):
        x = uniform(rows, 256, dtype="f2")
        y, heads, normed = (result.astype("f4") for result in program(x, gain, w))
        np.testing.assert_allclose(y, x.astype("f4") @ w.T, atol=2e-3)
        terms = np.exp(y.reshape(heads.shape))
        np.testing.assert_allclose(heads, terms / terms.sum(-1, keepdims=True), rtol=2e-3)
        flat = heads.reshape(y.shape)
        expected = flat / np.sqrt(np.mean(flat**2, -1, keepdims=True) + 1e-5) * gain
        np.testing.assert_allclose(normed, expected, rtol=3e-3, atol=1e-6)
        assert device == "cuda" or len(program.launches) == (
            1 if not rows else 2 if rows <= 64 else 4
        )


def test_a_tail_that_does_not_wait_is_caught(monkeypatch):
    header = source._header
    hasty = ("< gridDim.x - later", "> gridDim.x")
    monkeypatch.setattr(source, "_header", lambda path: header(path).replace(*hasty))
    monkeypatch.setenv("RELAX_FUSE_CACHE_MB", "0")
    result = relax_fuse.check(chained(4), device="emulator", target=H100, isolate=False, quiet=True)
    assert not result.ok and "depends on the order in which threads run" in str(result)


def kinds_of(mod):
    return [kernel.kind for kernel in relax_fuse.explain(mod, H100).kernels]


def test_tails_are_taken_only_where_they_are_small_and_spare_a_launch():
    assert kinds_of(chained(64)) == ["pointwise", "gemm"]
    assert kinds_of(chained(65)) == kinds_of(chained(4, 30_000)) == ["gemm", "row", "row"]
    alone = module(lambda x, w: nn.softmax(linear(x, w)), f16(4, 256), f16(264, 256))
    assert kinds_of(alone) == ["gemm", "row"]


def test_a_tail_may_not_overwrite_what_the_product_reads(device):
    def build(x, gain, w):
        y = linear(x, w)
        return nn.rms_norm(y, gain, -1), nn.softmax(op.reshape(y, (4, 2, -1))), op.sum(y, 0)

    report = assert_fused(updating(build, f16(4, 64), f16(64), f16(64, 64)), device=device)
    assert not any({"matmul", "nn.rms_norm"} <= {*kernel.ops} for kernel in report.kernels)


def test_a_check_for_all_layers_is_one_launch():
    kinds = kinds_of(decoder(33, 3))
    assert kinds == ["row", "pointwise", *["gemm", "attention", *["gemm"] * 3] * 3]


def looking_up(rows):
    def build(x, gain, w, table, ids, at):
        y, heads, normed = twice_normed(bind(op.add(linear(x, w), op.take(table, ids, 0))), gain)
        return y, heads, op.multiply(normed, op.take(table, at, 0))

    indices = ((rows,), "int32"), ((1,), "int32")
    return module(build, f16(rows, 264), f16(264), f16(264, 264), f16(5, 264), *indices)


@pytest.mark.parametrize("rows", [0, 3, 40, 70])
def test_indices_are_still_checked_unless_there_are_no_rows(rows):
    program = runner.build(looking_up("m"), device="emulator", target=H100)
    floats = [uniform(*shape, dtype="f2") for shape in ((rows, 264), (264,), (264, 264), (5, 264))]
    good, bad = np.zeros(rows, "i4"), np.arange(rows, dtype="i4") // max(rows - 1, 1) * 5
    program(*floats, good, np.int32([-5]))
    assert len(program.launches) == (1 if not rows else 2 if rows <= 64 else 4)
    for ids, at in ((bad, 0), (good, 5)):
        with pytest.raises(KernelFault, match="index 5 is out of range") if rows else nullcontext():
            program(*floats, ids, np.int32([at]))


def reading_the_norm(x, w):
    y = linear(n := bind(nn.softmax(x)), w)
    heads = bind(nn.softmax(op.reshape(y, (y.ty.shape[0], 2, -1))))
    return heads, op.multiply(nn.softmax(op.reshape(heads, y.ty.shape)), n)


def gathering_by_a_sum(x, w):
    ids = bind(op.sum(op.astype(op.less(x, op.zeros_like(x)), "int32"), 1))
    return twice_normed(linear(op.take(w, ids, 0), w), op.take(w, relax.const(0), 0))


def gathering_by_the_product(x, w):
    y = bind(op.matmul(x, op.permute_dims(w)))
    places = op.astype(op.abs(cut(y, 1, 0, 64)), "int32")
    return op.take(op.flatten(w), places, 0), op.exp(cut(y, 1, 64, 264))


@pytest.mark.parametrize(
    ("build", "rows"),
    [(reading_the_norm, "m"), (gathering_by_a_sum, 4), (gathering_by_the_product, "m")],
)
def test_what_only_the_launch_itself_makes_stays_within_it(device, build, rows):
    inputs = [uniform(2 if rows == "m" else rows, 264, dtype="f2"), uniform(264, 264, dtype="f2")]
    assert_fused(module(build, f16(rows, 264), f16(264, 264)), inputs, device=device, aim=0)


def test_a_tail_is_about_as_large_as_its_product():
    def weighted(x, w, wide):
        weights = bind(nn.softmax(linear(x, w)))
        return op.multiply(wide, op.expand_dims(weights, 2)), op.sum(weights, 1)

    report = relax_fuse.explain(module(weighted, f16(16, 64), f16(64, 64), f16(16, 64, 256)), H100)
    assert not any({"matmul", "multiply"} <= {*kernel.ops} for kernel in report.kernels)


def test_weights_that_are_indices_are_read_once():
    def build(x, gain, book, codes):
        return twice_normed(linear(x, op.take(book, codes, 0)), gain)

    specs = f16(4, 256), f16(264), f16(16), ((264, 256), "uint8")
    counter, product = kernels_of(module(build, *specs), target=H100)
    assert product.tails and product.checks and not counter.inputs


@pytest.mark.parametrize(("dtype", "counters"), [("float16", 1), ("float32", 0)])
def test_no_counter_is_zeroed_for_tiles_that_can_take_no_tails(dtype, counters):
    def build(x, queries, keys, angles):
        heads = (op.reshape(linear(x, w), (x.ty.shape[0], -1, 64)) for w in (queries, keys))
        return tuple(rope(y, angles, angles) for y in heads)

    shapes = ("m", 256), (256, 256), (128, 256), (64,)
    mod = module(build, *[(shape, dtype) for shape in shapes])
    assert kinds_of(mod) == ["pointwise"] * counters + ["gemm"]
