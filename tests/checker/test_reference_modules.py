"""The reference on whole modules: branches, calls, symbols, and inputs that do not suit."""

import numpy as np
import pytest
from support.graphs import module, uniform
from support.reference import f32
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tirx as T

from relax_fuse.checker.reference import evaluate
from relax_fuse.errors import UsageError

op, nn = relax.op, relax.op.nn
NAN, INF = np.nan, np.inf


@I.ir_module
class Branching:
    @T.prim_func(s_tir=True)
    def double(a: T.Buffer((8,), "float32"), b: T.Buffer((8,), "float32")):
        for block in T.thread_binding(2, "blockIdx.x"):
            for thread in T.thread_binding(4, "threadIdx.x"):
                with T.sblock("double"):
                    i = T.axis.spatial(8, block * 4 + thread)
                    b[i] = a[i] * 2

    @R.function(private=True)
    def halves(x: R.Tensor(ndim=1, dtype="float32")):
        n = T.int64()
        y = R.match_cast(x, R.Tensor((n,), "float32"))
        rows = R.reshape(y, (2, n // 2))
        return (rows, R.sum(rows, 1))

    @R.function
    def main(x: R.Tensor((8,), "float32"), flag: R.Tensor((), "bool")):
        if flag:  # noqa: SIM108 (TVMScript has no conditional expression)
            y = R.call_tir(Branching.double, (x,), R.Tensor((8,), "float32"))
        else:
            y = R.negative(x)
        parts = Branching.halves(y)
        return parts[1]


@pytest.mark.parametrize(("flag", "sums"), [(True, [12, 44]), (False, [-6, -22])])
def test_branches_calls_symbols_and_a_scheduled_kernel(flag, sums):
    assert evaluate(Branching, [np.arange(8, dtype="float32"), np.asarray(flag)]).tolist() == sums


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([uniform(3, 4)], r"main takes 2 inputs \(x0, x1\), got 1"),
        ([uniform(3, 4), uniform(2, 4)], r"x1 must have shape \(3, 4\), not \(2, 4\)"),
        (
            [uniform(3, 4, dtype="float64"), uniform(3, 4)],
            "x0 must have dtype float32, not float64",
        ),
    ],
)
def test_unsuitable_inputs_are_named(inputs, message):
    with pytest.raises(UsageError, match=message):
        evaluate(module(op.add, f32("n", 4), f32("n", 4)), inputs)
