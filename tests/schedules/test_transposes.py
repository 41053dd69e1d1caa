"""Kernels that read along one axis and write along another."""

import pytest
from support.graphs import bind, module
from support.layers import nn, op
from support.nvidia import NO_LOCAL_MEMORY, assert_holds_kernels, cuda_source

from relax_fuse.testing import assert_fused

SQUARES, INTERLEAVED, TILES = "elements a thread", "interleaving", "shared memory"
PERMUTATIONS = {
    "aligned": ((72, 136), "float16", [1, 0], SQUARES),
    "many small": ((5, 24, 32), "float16", [0, 2, 1], SQUARES),
    "odd": ((259, 67), "float16", [1, 0], TILES),
    "even": ((2, 140, 24), "float16", [0, 2, 1], TILES),
    "long and odd": ((531, 19), "float32", [1, 0], TILES),
    "one side odd": ((2, 24, 7, 7), "float16", [0, 2, 3, 1], TILES),
    "narrow": ((301, 101), "float16", [1, 0], TILES),
    "batched": ((3, 33, 70), "float32", [0, 2, 1], TILES),
    "bytes": ((37, 261), "int8", [1, 0], TILES),
    "symbolic": (("n", "m"), "float16", [1, 0], TILES),
    "to pixels": ((2, 3, 6, 12), "float16", [0, 2, 3, 1], INTERLEAVED),
    "to planes": (("n", 5, 7, 3), "float32", [0, 3, 1, 2], INTERLEAVED),
    "to odd pixels": ((3, 3, 7, 9), "float32", [0, 2, 3, 1], INTERLEAVED),
    "filters back": ((5, 3, 3, 32), "float16", [0, 3, 1, 2], INTERLEAVED),
    "filters": ((5, 32, 3, 3), "float16", [0, 2, 3, 1], INTERLEAVED),
    "pixel shuffle": ((3, 2, 2, 5, 8), "float16", [0, 3, 1, 4, 2], INTERLEAVED),
    "pixel unshuffle": ((3, 5, 2, 8, 2), "float16", [0, 2, 4, 1, 3], INTERLEAVED),
}


def permutation(name):
    shape, dtype, axes, _ = PERMUTATIONS[name]
    return module(lambda x: op.abs(op.permute_dims(x, axes)), (shape, dtype))


def schedule_of(mod, device):
    return "; ".join(assert_fused(mod, kernels=1, device=device).kernels[0].schedules)


@pytest.mark.parametrize("name", PERMUTATIONS)
def test_each_permutation_takes_its_route(device, name):
    assert PERMUTATIONS[name][-1] in schedule_of(permutation(name), device)


def test_three_channels_are_padded_as_they_are_interleaved(device):
    def build(x):
        return nn.pad(op.permute_dims(x, [0, 2, 3, 1]), [0] * 7 + [5])

    assert INTERLEAVED in schedule_of(module(build, ((2, 3, 6, 10), "float16")), device)


@pytest.mark.parametrize("rows", [35, 135])
def test_a_tile_takes_gathers_and_operands_of_both_layouts(device, rows):
    def build(table, ids, scale, other):
        return op.permute_dims(op.take(table, ids, axis=0) * scale) + other

    specs = ((50, 67), "float16"), ((rows,), "int64"), ((67,), "float16"), ((67, rows), "float16")
    assert TILES in schedule_of(module(build, *specs), device)


def test_a_long_symbolic_row_is_stored_to_its_end(device):
    def build(x, more):
        return op.permute_dims(op.concat([x, more]))

    mod = module(build, (("n", "m"), "float16"), ((260, "m"), "float16"))
    assert_fused(mod, kernels=1, device=device)


def test_a_tile_stores_results_in_both_layouts(device):
    def build(x):
        y = bind(op.exp(x))
        return y, op.permute_dims(y)

    assert TILES in schedule_of(module(build, ((35, 67), "float32")), device)


def test_they_compile_without_local_memory(compile_cuda):
    mods = list(map(permutation, PERMUTATIONS))
    cubin = compile_cuda(cuda_source(mods, "sm_90a"), "sm_90a", NO_LOCAL_MEMORY)
    assert_holds_kernels(cubin, len(mods))
