"""The guard gives all symbols one size, at which a loop may be longer than an index can hold."""

import math

from tvm import relax, tirx

import relax_fuse


def test_a_reshape_to_a_product_of_many_sizes():
    sizes = [tirx.Var(f"n{at}", "int64") for at in range(14)]
    params = [relax.Var(f"x{n.name}", relax.TensorType([n], "float32")) for n in sizes]
    builder = relax.BlockBuilder()
    with builder.function("main", params):
        reshaped = relax.op.reshape(params[0], relax.ShapeExpr([math.prod(sizes[1:])]))
        builder.emit_func_output(relax.op.max(relax.op.exp(reshaped)))
    assert {kernel.kind for kernel in relax_fuse.explain(builder.get()).kernels} == {"row"}
