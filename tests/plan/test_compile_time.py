"""Compile time grows in step with the graph."""

import gc
import sys

import pytest
from support.graphs import bind, module
from tvm.relax import op

from relax_fuse import get_pipeline, transform
from relax_fuse.bench.compile_time import GRAPHS, make_graph, measure
from relax_fuse.checker.fuzz.generate import generate
from relax_fuse.testing import assert_fused


def python_calls(mod):
    """Unlike seconds, a count of calls is the same on a busy machine."""
    pipeline, calls = get_pipeline(None), 0

    def count(*_):
        nonlocal calls
        calls += 1

    previous = sys.getprofile()
    sys.setprofile(count)
    try:
        pipeline(mod)
    finally:
        sys.setprofile(previous)
    return calls


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.slow
def test_four_times_the_ops_is_about_four_times_the_work(name):
    measure(name, 10)
    assert python_calls(make_graph(name, 240)) < 5 * python_calls(make_graph(name, 60))


def shuffle(x):
    return op.reshape(op.permute_dims(op.reshape(x, (6, 10, 7)), [1, 2, 0]), (20, 21))


def chain(step, length, *specs):
    def build(x, *others):
        for _ in range(length):
            x = bind(step(x, *others))
        return x

    return module(build, *specs)


@pytest.mark.parametrize(
    ("step", "length", "specs"),
    [
        (lambda at, table: op.take(table, at, 0), 16, [((8,), "int32"), ((64,), "int32")]),
        (shuffle, 2, [((20, 21), "float16")]),
    ],
    ids=["indices from indices", "reshapes and transposes"],
)
def test_ten_times_a_chain_of_indices_is_about_ten_times_the_work(step, length, specs):
    short, long = (python_calls(chain(step, count, *specs)) for count in (length, 10 * length))
    assert long < 15 * short


def test_a_long_chain_of_views_is_stored_on_the_way(device):
    report = assert_fused(chain(shuffle, 7, ((20, 21), "float16")), device=device)
    assert 1 < len(report.kernels) < 7
    assert "has grown too long" in report.declined[0].reason


def test_kernels_do_not_depend_on_what_was_compiled_before():
    """Otherwise their machine code would not be found in the cache."""
    mod, fuse = generate(14)[0].module(), transform.FuseKernels("nvidia/nvidia-h100")
    gc.collect()
    gc.disable()  # So that the first run's garbage is still there for the second.
    try:
        assert fuse(mod).script() == fuse(mod).script()
    finally:
        gc.enable()
