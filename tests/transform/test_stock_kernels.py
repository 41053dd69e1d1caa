"""TVM's own sorts and scans, where its dispatch has run ahead of our passes."""

import numpy as np
import pytest
import tvm
import tvm_ffi
from support.graphs import module
from support.layers import op
from tvm import relax, tirx

import relax_fuse
from relax_fuse.target.options import resolve_target
from relax_fuse.transform.repairs import stock_kernels


def dispatched(graph, spec):
    with resolve_target(None):
        return relax.backend.DispatchSortScan()(module(graph, spec))


def run(graph, x, device):
    return relax_fuse.run(dispatched(graph, x), [x], device=device)


def orderings(x):
    return op.argsort(x, 1), op.cumsum(x, 1)


@pytest.mark.parametrize("shape", [("rows", "columns"), (70_000, 8), (1, 300_000_000)], ids=str)
def test_no_grid_is_longer_in_y_or_z_than_cuda_allows(shape):
    def note(extent, thread):
        if getattr(thread, "thread_tag", None) in ("blockIdx.y", "blockIdx.z"):
            longest.append(tvm.sym.Analyzer().const_int_bound(extent).max_value)

    mod = dispatched(lambda x: (*orderings(x), op.cumprod(x, 1)), (shape, "float32"))
    mod, longest = tvm.transform.Sequential(relax_fuse.legalize_passes(None))(mod), []
    visits = [
        (tirx.For, lambda x: note(x.extent, x.thread_binding)),
        (tirx.AttrStmt, lambda x: note(x.value, x.node)),
    ]
    for func in mod.functions.values():
        tvm_ffi.structural_walk(func.body, visits)
    assert max(longest) == 65535


@pytest.mark.slow
def test_a_grid_that_is_launched_in_parts_covers_every_block(device, monkeypatch):
    monkeypatch.setattr(stock_kernels, "_MOST_BLOCKS", 2)
    x = np.random.default_rng(0).integers(-999, 999, (3, 8300), "int32")
    expected = np.argsort(x, 1, kind="stable"), np.cumsum(x, 1)
    np.testing.assert_array_equal(run(orderings, x, device), expected)


@pytest.mark.slow
def test_a_scan_whose_idle_threads_count_past_int32(device):
    x = np.random.default_rng(0).integers(-9, 9, 2**21 + 5, "int32")
    result = run(lambda x: op.cumsum(x, 0, None, True), x, device)
    np.testing.assert_array_equal(result, x.cumsum() - x)


def test_a_general_scan_keeps_its_variables_on_the_gpu(device):
    x = np.random.default_rng(0).integers(1, 4, (3, 5), "int32")
    np.testing.assert_array_equal(run(lambda x: op.cumprod(x, 1), x, device), x.cumprod(1))
