"""Scatters that combine their updates: atomically, and in a fixed order."""

import numpy as np
import pytest
from support.graphs import module, uniform
from support.layers import op

import relax_fuse
from relax_fuse import ops
from relax_fuse.emulator import KernelFault
from relax_fuse.runner import build


def in_order(mod, device):
    return build(mod, device=device, pipeline=relax_fuse.get_pipeline(None, deterministic=True))


def messages(nodes, sources, targets, weights):
    sent = op.take(nodes, sources, 0) * op.expand_dims(weights, 1)
    return op.scatter_nd(nodes, op.expand_dims(targets, 1), sent, "add")


def graph_of(edges, skew, nodes=300, width=8):
    """Small integers sum exactly in any order."""
    rng = np.random.default_rng(edges)
    targets = np.minimum(rng.zipf(skew, edges), nodes) - 1
    features, weights = (rng.integers(-3, 4, x).astype("f4") for x in ((nodes, width), edges))
    given = features, rng.integers(0, nodes, edges), targets, weights
    expected = features.copy()
    np.add.at(expected, targets, features[given[1]] * weights[:, None])
    return given, expected


def test_rows_are_gathered_scaled_and_added_as_vectors(device):
    given, expected = graph_of(500, 1.5)
    mod = module(messages, *given)
    (kernel,) = relax_fuse.explain(mod).kernels
    assert "atomics on runs of 4" in kernel.schedules
    np.testing.assert_array_equal(relax_fuse.run(mod, given, device=device), expected)


def test_a_fixed_order_is_right_for_any_number_of_entries_and_any_skew(device):
    edges = (("edges",), "int64")
    mod = module(messages, ((300, 8), "float32"), edges, edges, (("edges",), "float32"))
    program = in_order(mod, device)
    for count, skew in [(0, 2), (1, 2), (32, 2), (33, 50), (1025, 50), (1100, 1.1), (5000, 1.5)]:
        given, expected = graph_of(count, skew)
        np.testing.assert_array_equal(program(*given), expected)


def test_a_fixed_order_sums_pieces_and_then_their_totals(device):
    ids, updates = np.zeros((64, 3), "int32"), uniform(64, 3) * np.float32([1, 1e3, 1e6])
    mod = module(lambda *x: op.scatter_elements(*x, 0, "add"), uniform(2, 3), ids, updates)
    result = in_order(mod, device)(np.zeros((2, 3), "f4"), ids, updates)
    first, second = (half.cumsum(0)[-1] for half in np.split(updates, 2))
    np.testing.assert_array_equal(result, [first + second, [0, 0, 0]])


def test_an_embeddings_gradient_along_an_inner_axis(device):
    table, ids = uniform(3, 7, 5), np.random.default_rng(0).integers(-7, 7, (2, 40))
    gradient = np.round(8 * uniform(3, 2, 40, 5))
    expected = np.zeros_like(table)
    np.add.at(expected, (slice(None), ids), gradient)
    mod = module(lambda *x: op.grad.take_backward(*x, axis=1), gradient, table, ids)
    np.testing.assert_array_equal(in_order(mod, device)(gradient, table, ids), expected)
    ids[1, 3] = 7
    with pytest.raises(KernelFault, match="index 7 is out of range"):
        in_order(mod, "emulator")(gradient, table, ids)


def test_a_fixed_order_keeps_atomic_adds_out_of_a_gemm():
    specs = [((40, 64), "float16"), ((40, 2), "int32"), ((40, 2), "float32")]
    specs += [((4, 64, 64), "float16"), ((4, 64, 32), "float16")]
    mod = module(lambda *x: ops.moe_layer(*x, repeatable=False), *specs)
    for deterministic in (False, True):
        kernels = relax_fuse.explain(mod, deterministic=deterministic).kernels
        assert any("summed in order" in x.schedules for x in kernels) == deterministic


@pytest.mark.slow
def test_pytorchs_own_switch_selects_the_fixed_order(caplog):
    torch = pytest.importorskip("torch")
    from relax_fuse.frontend.backend import compile_graph

    def add(x, ids):
        return torch.zeros_like(x).index_add(0, ids, x)

    x, ids = torch.arange(24.0).reshape(6, 4), torch.tensor([0, 5, 0, 1, 0, 5])
    torch.use_deterministic_algorithms(True)
    try:
        with caplog.at_level("INFO", "relax_fuse"):
            result = torch.compile(add, backend=compile_graph)(x, ids)
    finally:
        torch.use_deterministic_algorithms(False)
    assert "summed in order" in caplog.text
    assert torch.equal(result, add(x, ids))
