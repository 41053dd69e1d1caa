"""Relax's attention ops are one kernel that skips what is masked. The sweep has their values."""

import numpy as np
import pytest
from support.attention import attention, normal, number, op, qkv
from support.attention_plans import assert_streams
from support.graphs import module
from tvm import relax, tirx

from relax_fuse.testing import assert_fused

LENGTH = 300
OPERANDS = tuple(normal(1, LENGTH, heads, 32, seed=at) for at, heads in enumerate((2, 1, 1)))
WINDOW = {"causal_mask": "BottomRight", "window_size": tirx.IntImm("int32", 40)}


def packed(q, k, v, offsets):
    return op.nn.attention_var_len(q, k, v, offsets, relax.const(200, "int32"), **WINDOW)


def biased(q, k, v, bias):
    return op.nn.attention(q, k, v, bias, **WINDOW)


@pytest.mark.parametrize(
    ("build", "other"),
    [(biased, normal(1, 2, 1, LENGTH)), (packed, np.array([0, 70, 70, 270, 290], "int32"))],
    ids=["bias", "packed"],
)
class TestEachOp:
    def test_is_one_kernel(self, build, other):
        assert_streams(module(build, *OPERANDS, other), LENGTH**2)

    @pytest.mark.slow
    def test_is_right_over_several_tiles(self, build, other, device):
        assert_fused(module(build, *OPERANDS, other), inputs=[*OPERANDS, other], device=device)


def test_a_mask_that_is_a_test_of_a_triangle_of_ones():
    def masked(scores):
        ones = op.broadcast_to(number(1, scores), list(scores.ty.shape)[2:])
        is_hidden = op.equal(op.tril(ones), number(0, scores))
        return op.where(is_hidden, number(-np.inf, scores), scores)

    assert_streams(module(attention(masked), *qkv()), 150 * 300, launches=1)
