"""Pointwise kernels after a product of few rows become epilogues of runs of its columns."""

import numpy as np
import pytest
from support.graphs import bind, module, uniform
from support.layers import cut, linear, nn, op, rope
from support.targets import target_for
from support.updates import kernels_of, put, updating

import relax_fuse
from relax_fuse import runner
from relax_fuse.testing import assert_fused

H100 = "nvidia/nvidia-h100"
WIDTH, HEADS, KV_HEADS, DEPTH = 72, 3, 2, 20


def f16(*shape):
    return shape, "float16"


def reshaped(x, *last):
    return bind(op.reshape(x, (*list(bind(x).ty.shape)[:2], *last)))


def interleaved(x, cos, sin):
    depth = int(bind(x).ty.shape[-1])
    turned = op.stack([op.negative(cut(x, 2, 1, depth, 2)), cut(x, 2, 0, depth, 2)], -1)
    return op.add(op.multiply(x, cos), op.multiply(reshaped(turned, depth), sin))


def flipped(x, cos, sin):
    depth = int(bind(x).ty.shape[-1])
    turned = reshaped(op.flip(reshaped(x, depth // 2, 2), 3), depth)
    return op.add(op.multiply(x, cos), op.multiply(turned, sin))


def within(start, end, turn):
    def rotation(x, cos, sin):
        turned = turn(*(bind(cut(y, 2, start, end)) for y in (x, cos, sin)))
        parts = [cut(x, 2, 0, start)] * (start > 0) + [turned]
        return op.concat(parts + [cut(x, 2, end, DEPTH)] * (end < DEPTH), 2)

    return rotation


ROTATIONS = {
    "halves": rope,
    "interleaved": interleaved,
    "flipped": flipped,
    "first 12": within(0, 12, rope),
    "first 6, interleaved": within(0, 6, interleaved),
    "last 8": within(12, DEPTH, rope),
}


def layer(rotate, rows, *, is_one_weight, is_transposed=False):
    """A norm, the three projections, their rotations, and the writes to the cache."""
    widths = [HEADS * DEPTH, KV_HEADS * DEPTH, KV_HEADS * DEPTH]

    def build(keys, values, places, x, gain, cos, sin, *weights):
        n = bind(nn.rms_norm(x, gain, -1))
        wide = [bind(op.matmul(n, w)) if is_transposed else linear(n, w) for w in weights]
        if is_one_weight:
            ends = np.cumsum(widths).tolist()
            wide = [cut(wide[0], 1, end - n, end) for n, end in zip(widths, ends, strict=True)]
        q, k, v = (
            bind(op.reshape(y, (x.ty.shape[0], n // DEPTH, DEPTH)))
            for y, n in zip(wide, widths, strict=True)
        )
        written = put(keys, places, bind(rotate(k, cos, sin))), put(values, places, v)
        return *written, rotate(q, cos, sin)

    columns = [sum(widths)] if is_one_weight else widths
    weights = [f16(WIDTH, n) if is_transposed else f16(n, WIDTH) for n in columns]
    caches, angles = [f16(150, KV_HEADS, DEPTH)] * 2, [f16(rows, 1, DEPTH)] * 2
    specs = [*caches, ((rows,), "int32"), f16(rows, WIDTH), f16(WIDTH), *angles, *weights]
    return updating(build, *specs, updates={0: 0, 1: 1})


def kinds_of(mod):
    return [kernel.kind for kernel in relax_fuse.explain(mod, H100).kernels]


@pytest.mark.parametrize(("rows", "is_one_weight"), [(1, True), (5, False)])
@pytest.mark.parametrize("rotation", ROTATIONS)
def test_all_before_attention_is_one_launch(device, rotation, rows, is_one_weight):
    mod = layer(ROTATIONS[rotation], rows, is_one_weight=is_one_weight)
    (kernel,) = assert_fused(mod, kernels=["gemm"], device=device).kernels
    (schedule,) = kernel.schedules
    assert "each block makes the left operand" in schedule


@pytest.mark.parametrize(("is_one_weight", "arch"), [(True, "sm_90a"), (False, "sm_80")])
def test_a_symbolic_number_of_rows_takes_tiles_once_they_are_many(device, is_one_weight, arch):
    mod = layer(ROTATIONS["first 12"], "m", is_one_weight=is_one_weight)
    target = target_for(arch, device)
    # The scatter finds the last of the rows that name each place. Tails need a counter zeroed.
    kernels = ["scatter", *["pointwise"] * is_one_weight, "gemm"]
    assert_fused(mod, kernels=kernels, device=device, target=target)
    if device == "cuda":
        return
    program = runner.build(mod, device=device, target=target)
    for rows in (1, 16, 17, 65):
        shapes = [
            [rows if str(n) == "m" else int(n) for n in x.ty.shape] for x in mod["main"].params
        ]
        inputs = [uniform(*shape, dtype="f2") for shape in shapes]
        inputs[2] = np.arange(rows, dtype="i4")
        program(*inputs)
        # Beyond the scatter's two and the counter's: the norm's, the products' and the rotations'.
        beyond = {17: 2, 65: 4} if is_one_weight else {17: 6, 65: 6}
        assert len(program.launches) - 2 - is_one_weight == beyond.get(rows, 1)


def test_the_report_gives_no_reason_for_what_did_fuse():
    report = relax_fuse.explain(layer(interleaved, 4, is_one_weight=True), H100)
    assert not report.declined


def test_many_rows_keep_their_tiles():
    assert kinds_of(layer(rope, 200, is_one_weight=True))[-2:] == ["pointwise", "pointwise"]


def test_weights_that_run_along_n_are_not_read_column_by_column(device):
    halves, pairs = (
        layer(x, 4, is_one_weight=True, is_transposed=True) for x in (rope, interleaved)
    )
    assert_fused(halves, kernels=["gemm"], device=device)
    assert "pointwise" in kinds_of(pairs)


def swapped(y):
    return op.concat([cut(y, 1, 24, 48), cut(y, 1, 0, 24)], 1)


def shifted(y, by):
    return op.concat([cut(y, 1, by, 48), cut(y, 1, 0, by)], 1)


APART = {
    "the product is a result too": lambda x, y: (y, op.add(y, swapped(y))),
    "a column has two partners": lambda x, y: op.add(y, shifted(y, 5)),
    "it reads other rows": lambda x, y: op.add(swapped(y), op.add(y, op.flip(y, 0))),
    "a reduction reads it too": lambda x, y: (op.add(y, swapped(y)), op.sum(y, 0)),
}


@pytest.mark.parametrize("case", APART)
def test_what_is_no_run_of_columns_reads_the_stored_product(device, case):
    mod = module(lambda x, w: APART[case](x, linear(x, w)), f16(4, 48), f16(48, 48))
    assert len(assert_fused(mod, device=device).kernels) > 1


def test_a_follower_may_not_overwrite_what_the_product_still_reads(device):
    def build(x, w):
        y = linear(x, w)
        return op.add(y, swapped(y))

    mod = updating(build, f16(4, 48), f16(48, 48))
    assert_fused(mod, kernels=["gemm", "pointwise"], device=device)


def test_the_product_waits_for_what_its_follower_needs(device):
    def build(x, w, angles):
        y = linear(x, w)
        return op.add(y, op.multiply(swapped(y), bind(op.cumsum(angles, 1))))

    mod = module(build, f16(4, 48), f16(48, 48), f16(1, 48))
    assert_fused(mod, kernels=["scan", "gemm"], device=device)


def test_an_index_is_still_checked():
    (kernel,) = kernels_of(layer(ROTATIONS["last 8"], 3, is_one_weight=True), target=H100)
    writers = [member for member in kernel.members if member.overwritten]
    assert len(writers) == 3 and all(member.checks for member in writers)
