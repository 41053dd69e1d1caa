"""Slices and shuffles put each element where NumPy does."""

import numpy as np
import pytest
from support.graphs import module, uniform
from tvm.relax import op

from relax_fuse import run
from relax_fuse.testing import assert_fused


@pytest.mark.parametrize("bounds", [(1, 6, 2), (0, 3, 1), (-6, -3, 1)])
def test_slice_scatter_on_a_symbolic_extent(bounds, device):
    x, source = uniform(9, 2), uniform(3, 2)
    mod = module(lambda x, s: op.slice_scatter(x, s, *bounds), (("n", 2), "float32"), source)
    expected = x.copy()
    expected[slice(*bounds)] = source
    np.testing.assert_array_equal(run(mod, [x, source], device=device), expected)


def test_a_reversing_slice_may_end_at_the_least_integer(device):
    mod = module(lambda x: op.strided_slice(x, [0], [-1], [-(2**63)], [-1]), (("n",), "float32"))
    x = uniform(5)
    assert run(mod, [x], device=device).tolist() == x[::-1].tolist()


def test_a_pixel_shuffle_moves_channels_into_squares(device):
    x = uniform(2, 18, 4, 5)
    expected = x.reshape(2, 2, 3, 3, 4, 5).transpose(0, 1, 4, 2, 5, 3).reshape(2, 2, 12, 15)
    mod = module(lambda x: op.nn.pixel_shuffle(x, 3), x)
    np.testing.assert_array_equal(run(mod, [x], device=device), expected)


@pytest.mark.parametrize("length", [lambda n: (4 - n // 2 % 4) % 4, lambda n: n * 5 % 4])
def test_ops_fuse_over_an_extent_that_tvm_spells_otherwise_in_a_loop(device, length):
    def build(x, row):
        padding = op.broadcast_to(row, (length(x.ty.shape[0]), 3))
        return op.exp(op.permute_dims(op.concat([x, padding])))

    mod = module(build, (("n", 3), "float32"), uniform(3))
    assert_fused(mod, kernels=["pointwise"], device=device)
