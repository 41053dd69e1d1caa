"""Private functions are inlined with their callers' extents."""

import numpy as np
import pytest
from support.graphs import uniform
from support.layers import op
from tvm import relax, tirx

import relax_fuse
from relax_fuse.transform import Normalize


def symbols(names):
    return [tirx.Var(name, "int64") for name in names]


def tensor(*shape, dtype="float32"):
    return relax.TensorType(shape, dtype)


def define(builder, name, types, body):
    params = [
        ty if isinstance(ty, relax.Var) else relax.Var(f"x{at}", ty) for at, ty in enumerate(types)
    ]
    with builder.function(name, params, private=name != "main"):
        with builder.dataflow():
            result = builder.emit_output(body(*params))
        return builder.emit_func_output(result)


def flattening(builder):
    (k,) = symbols("k")
    return define(builder, "flat", [tensor(k, 2)], lambda x: op.reshape(op.negative(x), (2 * k,)))


def read_by_a_scatter(builder, n):
    """Which wants to see that the result's extent is that of the indices."""
    (k,) = symbols("k")
    callee = define(builder, "negated", [tensor(k, 2)], op.negative)

    def main(x):
        y, ids = builder.emit(callee(x)), op.expand_dims(op.arange(0, n, 1, "int64"), 1)
        return op.scatter_nd(y, ids, y, "add")

    return main, lambda x: -2 * x


def at_two_sizes(builder, n):
    flat = flattening(builder)
    return (
        lambda x: op.concat([flat(x), flat(op.concat([x, x]))]),
        lambda x: -np.tile(x.ravel(), 3),
    )


def nested_with_the_callers_symbol(builder, n):
    flat = flattening(builder)
    twice = define(builder, "twice", [tensor(n, 2)], lambda x: flat(op.concat([x, x])))
    return lambda x: twice(op.concat([x, x])), lambda x: -np.tile(x.ravel(), 4)


def in_a_tuple_and_a_shape(builder, n):
    k, m = symbols("km")
    types = [relax.TupleType([tensor(k, 2)]), relax.ShapeType([m])]
    callee = define(builder, "f", types, lambda xs, _: op.broadcast_to(xs[0], (m, k, 2)))
    return (
        lambda x: callee(relax.Tuple([x]), relax.ShapeExpr([n + 1])),
        lambda x: np.stack([x] * (len(x) + 1)),
    )


def as_a_scalar(builder, n):
    k, m = symbols("km")
    callee = define(builder, "f", [tensor(k, 2), m], lambda x, _: op.broadcast_to(x, (m, k, 2)))
    return lambda x: callee(x, n + 1), lambda x: np.stack([x] * (len(x) + 1))


def as_a_scalar_and_an_extent(builder, n):
    (k,) = symbols("k")
    callee = define(builder, "f", [k, tensor(k, 2)], lambda _, x: op.reshape(x, (2 * k,)))
    return lambda x: callee(n, op.negative(x)), lambda x: -x.ravel()


@pytest.mark.parametrize(
    "case",
    [
        read_by_a_scatter,
        at_two_sizes,
        nested_with_the_callers_symbol,
        in_a_tuple_and_a_shape,
        as_a_scalar,
        as_a_scalar_and_an_extent,
    ],
)
def test_a_callee_takes_its_callers_extents(case, device):
    builder, (n,), x = relax.BlockBuilder(), symbols("n"), uniform(5, 2)
    main, expected = case(builder, n)
    define(builder, "main", [tensor(n, 2)], main)
    mod = builder.get()
    inlined = Normalize()(mod)
    assert len(inlined.functions) == 1 and relax.analysis.check_well_formed(inlined)
    np.testing.assert_array_equal(relax_fuse.run(mod, [x], device=device), expected(x))


def test_an_extent_that_the_caller_does_not_know_is_bound_in_the_run(device):
    builder, x = relax.BlockBuilder(), uniform(5, 2)
    define(builder, "main", [relax.TensorType(dtype="float32", ndim=2)], flattening(builder))
    np.testing.assert_array_equal(relax_fuse.run(builder.get(), [x], device=device), -x.ravel())
