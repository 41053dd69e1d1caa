"""Scalars that are known only at run time fuse like any operand."""

import numpy as np
import pytest
import tvm
from support.graphs import uniform
from tvm import relax, te
from tvm.relax import op

import relax_fuse
from relax_fuse.testing import assert_fused


def with_scalar(body, dtype, scalar_dtype=None):
    builder = relax.BlockBuilder()
    x = relax.Var("x", relax.TensorType((8, 64), dtype))
    y = relax.Var("y", tvm.ir.PrimType(scalar_dtype or dtype))
    with builder.function("main", [x, y]):
        builder.emit_func_output(builder.emit(body(x, y)))
    return builder.get()


def in_tir(x, y):
    def scaled(x, y):
        return te.compute(x.shape, lambda i, j: x[i, j] * y.astype(x.dtype))

    return op.sum(relax.BlockBuilder.current().emit_te(scaled, x, y), 1)


CASES = {
    "temperature": (lambda x, y: op.nn.softmax(op.divide(x, y)), "float32"),
    "on_the_left": (lambda x, y: op.exp(op.subtract(y, x)), "float64"),
    "half": (lambda x, y: op.sum(op.multiply(x, y), 1), "float16"),
    "bounds": (lambda x, y: op.exp(op.clip(x, -y, y)), "float32"),
    "exponent": (lambda x, y: op.power(op.abs(x), y), "float32"),
    "epilogue": (lambda x, y: op.multiply(op.matmul(x, op.permute_dims(x)), y), "float32"),
    "tir": (in_tir, "float16", "float32"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_float_fuses(name, device):
    body, *dtypes = CASES[name]
    inputs = [uniform(8, 64, dtype=dtypes[0]), 0.375]
    assert_fused(with_scalar(body, *dtypes), inputs, kernels=1, device=device, aim=0)


def test_one_program_takes_any_float(device):
    mod = with_scalar(lambda x, y: op.negative(op.multiply(x, y)), "float32")
    program, x = relax_fuse.runner.build(mod, device=device), uniform(8, 64)
    for y in (-0.7, 3e38, np.inf, np.nan):
        np.testing.assert_array_equal(program(x, y), -(x * np.float32(y)))


def test_two_scalars_of_one_name_are_told_apart(device):
    builder = relax.BlockBuilder()
    x = relax.Var("x", relax.TensorType((8,), "float32"))
    a, b = (relax.Var("y", tvm.ir.PrimType("float32")) for _ in "ab")
    with builder.function("main", [x, a, b]):
        builder.emit_func_output(op.subtract(op.add(x, a), op.add(x, b)))
    result = relax_fuse.run(builder.get(), [np.ones(8, "float32"), 5.0, 2.0], device=device)
    np.testing.assert_array_equal(result, 3)
