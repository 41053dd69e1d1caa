"""The reference's rule for each op, against TVM's CPU build of it."""

import numpy as np
import pytest
import tvm
from support.graphs import module
from support.reference import each, f32, i32
from tvm import relax

from relax_fuse.checker.compare import compare
from relax_fuse.checker.inputs import make_inputs
from relax_fuse.checker.reference import enclose

op, nn = relax.op, relax.op.nn
NAN, INF = np.nan, np.inf


def named(names, space=op):
    return each(*(getattr(space, name) for name in names.split()))


X = f32(3, 4, 5)
FAMILIES = {
    "unary": (
        named(
            "abs negative sign square floor ceil trunc round isnan isinf isfinite "
            "exp sin cos tan sinh cosh atan erf sigmoid"
        ),
        X,
    ),
    "positive": (named("log sqrt rsqrt"), X),
    "unit": (named("asin acos atanh"), X),
    "above one": (named("acosh asinh tanh"), X),
    "activations": (
        named("relu gelu gelu_tanh silu selu leakyrelu softplus softmax log_softmax", nn),
        X,
    ),
    "binary": (
        named(
            "add subtract multiply divide mod maximum minimum "
            "atan2 log_add_exp equal not_equal less less_equal greater greater_equal"
        ),
        X,
        f32(4, 1),
    ),
    "power": (op.power, X, f32(5)),
    "integer": (
        named(
            "add subtract multiply divide floor_divide mod floor_mod maximum less "
            "bitwise_and bitwise_or bitwise_xor"
        ),
        i32(4, 5),
        i32(5),
    ),
    "shifts": (named("left_shift right_shift"), i32(4, 5), i32(5)),
    "logic": (named("logical_and logical_or logical_xor"), ((4, 5), "bool"), ((5,), "bool")),
    "reductions": (
        lambda x: tuple(
            reduce(x, axis, keepdims)
            for reduce in (op.sum, op.mean, op.max, op.min, op.prod, op.variance, op.std)
            for axis, keepdims in ((None, False), ([0, -1], True))
        ),
        X,
    ),
    "positions": (lambda x: (op.argmax(x), op.argmin(x, 1, True), op.argmax(op.exp(x), -1)), X),
    "views": (
        lambda x: (
            op.reshape(x, (6, -1)),
            op.flatten(x),
            op.permute_dims(x),
            op.permute_dims(x, [1, -1, 0]),
            op.squeeze(op.expand_dims(x, [0, -1]), [0]),
            op.broadcast_to(x, (2, 3, 4, 5)),
            op.flip(x, 1),
            op.tile(x, [2, 1]),
            op.repeat(x, 2),
            op.repeat(x, 3, 1),
            op.strided_slice(x, [2, 0], [4, -2], [0, 9], [-2, 1]),
            op.split(x, 2, 2),
            op.split(x, [1, 3], 1),
            op.concat([x, op.exp(x)], -1),
            op.stack([x, op.exp(x)], 1),
            op.tril(x, 1),
            op.triu(x, -1),
            op.clip(x, -0.3, 0.7),
            op.where(op.less(x, op.zeros_like(x)), op.ones_like(x), x),
            op.collapse_sum_to(x, (4, 1)),
            *(
                nn.pad(x, [0, 0, 1, 2, 2, 0], mode, 1.5)
                for mode in ("constant", "reflect", "replicate", "circular")
            ),
        ),
        X,
    ),
    "creation": (
        lambda x: (
            op.full((2, 3), relax.const(2.5)),
            op.full_like(x, relax.const(1.5)),
            op.arange(2, 11, 3),
            op.arange(0.0, 1.0, 0.3),
            op.eye(3, 4, 1),
            op.one_hot(x, relax.prim_value(3.0), relax.prim_value(-1.0), 5, 1),
        ),
        i32(2, 3),
    ),
    "take": (lambda x, i: (op.take(x, i, 1), op.take(op.flatten(x), i)), X, i32(2, 3)),
    "take modes": (
        lambda x, i: tuple(op.take(x, i, 1, m) for m in ("wrap", "clip", "nan")),
        X,
        i32(9),
    ),
    "gather_elements": (lambda x, i: op.gather_elements(x, i, 1), X, i32(2, 6, 5)),
    "gather_nd": (lambda x, i: op.gather_nd(x, i), X, ((6, 2), "int64")),
    "batched gather_nd": (lambda x, i: op.gather_nd(x, i, 1), X, ((3, 2, 1), "int64")),
    "index_tensor": (lambda x, i, j: op.index_tensor(x, [i, j]), X, i32(2, 1), i32(3)),
    "scatter_elements": (
        lambda x, i, u: tuple(
            op.scatter_elements(x, i, u, 1, r) for r in ("update", "add", "mul", "max", "min")
        ),
        f32(3, 6),
        i32(3, 4),
        f32(3, 4),
    ),
    "scatter_nd": (
        lambda x, i, u: (op.scatter_nd(x, i, u), op.scatter_nd(x, i, u, "add")),
        X,
        i32(6, 2),
        f32(6, 5),
    ),
    "index_put": (lambda x, i, u: op.index_put(x, [i], u, True), f32(6), ((4,), "int64"), f32(4)),
    "slice_scatter": (lambda x, u: op.slice_scatter(x, u, 1, 4, 2, 1), X, f32(3, 2, 5)),
    "matmul": (
        lambda x, w, v: (op.matmul(x, w), op.matmul(x, v), op.outer(v, v)),
        X,
        f32(5, 2),
        f32(5),
    ),
    "norms": (
        lambda x, g, b: (nn.layer_norm(x, g, b, [-1]), nn.rms_norm(x, g, [-1]), nn.prelu(x, g, 2)),
        X,
        f32(5),
        f32(5),
    ),
    "group_norm": (lambda x, g, b: nn.group_norm(x, g, b, 2, 1, [2]), X, f32(4), f32(4)),
    "batch_norm": (
        lambda *a: (nn.batch_norm(*a, 1), nn.batch_norm(*a, 1, training=False)),
        X,
        *[f32(4)] * 4,
    ),
    "attention": (
        lambda *a: (nn.attention(*a), nn.attention(*a, causal_mask="TopLeft")),
        *[f32(2, 3, 2, 4)] * 3,
    ),
    "einsum": (lambda x, w: op.einsum([op.exp(x), w], "abc,dbe->ace"), X, f32(2, 4, 3)),
    "windows": (
        lambda x, w: (nn.conv1d(op.exp(x), w, padding=1), nn.max_pool1d(x, 2), nn.avg_pool1d(x, 3)),
        X,
        f32(2, 4, 3),
    ),
}


def to_numpy(value):
    return value.numpy() if hasattr(value, "numpy") else tuple(map(to_numpy, value))


@pytest.mark.parametrize("family", FAMILIES)
def test_bounds_hold_the_cpu_build_and_little_else(family):
    mod = module(*FAMILIES[family])
    inputs = make_inputs(mod)
    machine = relax.VirtualMachine(tvm.compile(mod, "llvm"), tvm.cpu())
    outputs = to_numpy(machine["main"](*map(tvm.runtime.tensor, inputs)))
    expected = enclose(mod, inputs)
    assert [str(c) for c in compare(outputs, expected) if not c.ok] == []

    def spoiled(x):
        if isinstance(x, tuple):
            return tuple(map(spoiled, x))
        return np.asarray(
            x * 1.001 + 1e-4 * np.sign(x) + (x == 0) if x.dtype.kind == "f" else x ^ True, x.dtype
        )

    assert [c.output for c in compare(spoiled(outputs), expected) if c.ok] == []
