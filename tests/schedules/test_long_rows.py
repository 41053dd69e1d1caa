"""Rows too long for registers, or of a length that no vector divides."""

import numpy as np
import pytest
from support.graphs import bind, module, uniform
from support.layers import nn, op
from support.nvidia import NO_LOCAL_MEMORY, assert_holds_kernels, cuda_source
from support.targets import target_for

import relax_fuse
from relax_fuse.runner import build
from relax_fuse.testing import assert_fused

pytestmark = pytest.mark.filterwarnings("ignore:invalid value", "ignore:divide by zero")


def awkward_rows(count, length):
    """The first rows have a late peak, no peak, a NaN, an infinity, and tied peaks."""
    x = 9 * uniform(count, length)
    x[0, :-100], x[1], x[2, [77, -5]], x[3, -1] = -np.inf, -np.inf, np.nan, np.inf
    x[4, [length // 3, length // 2, -1]] = 10
    return x


def softmax(x):
    weights = np.exp(x.astype("f8") - x.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


def body_of(program):
    return program.cuda_source.rpartition("RF_INLINE void kernel_")[2]


@pytest.mark.parametrize(("rows", "launches"), [(6, 1), (8, 3)], ids=["streamed", "in parts"])
def test_without_clusters_softmax_reads_long_rows_twice(device, rows, launches):
    x = awkward_rows(rows, 40_001)
    mod = module(nn.softmax, x)
    program = build(mod, device=device, target=target_for("sm_80", device))
    np.testing.assert_allclose(program(x), softmax(x), rtol=4e-6)
    assert program.cuda_source.count("RF_INLINE void kernel_") == launches
    assert launches > 1 or body_of(program).count("load<4, 4>") == 2


def test_a_cluster_reads_a_long_row_once(device):
    x = awkward_rows(6, 40_001)
    program = build(module(nn.softmax, x), device=device, target=target_for("sm_90a", device))
    np.testing.assert_allclose(program(x), softmax(x), rtol=4e-6)
    assert "ClusterTeam<" in body_of(program) and body_of(program).count("load<4, 4>") == 1


@pytest.mark.parametrize("rows", [1, 32, 2048, "m"])
def test_softmax_over_a_vocabulary_is_one_launch_for_any_rows(rows):
    mod = module(nn.softmax, ((rows, 128_256), "bfloat16"))
    (kernel,) = relax_fuse.explain(mod, target="nvidia/nvidia-h100").kernels
    assert "held in registers by clusters" in kernel.schedules[0]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    "shape",
    [(512, 50_257), (512, 131_072), (512, 163_840), (512, 262_144), (2, 131_072), (2, 70_001)],
)
def test_long_rows_do_not_spill(compile_cuda, shape, dtype):
    x, gain = (shape, dtype), (shape[1:], dtype)
    mods = [module(f, x) for f in (nn.softmax, nn.log_softmax, lambda x: op.argmax(x, 1))]
    mods += [module(lambda x: op.cumsum(x, 1), x)] * (shape[1] % 2)
    mods.append(module(lambda x, y: nn.softmax(x + y), x, x))
    mods.append(module(lambda x, a, b: nn.layer_norm(x, a, b, -1), x, gain, gain))
    source = cuda_source(mods, "sm_90a")
    assert_holds_kernels(compile_cuda(source, "sm_90a", NO_LOCAL_MEMORY), len(mods))


@pytest.mark.slow
def test_few_rows_that_outgrow_a_cluster_are_streamed_by_it(device):
    x, gain = ((2, 100_000), "float32"), ((100_000,), "float32")
    mod = module(lambda x, a, b: nn.layer_norm(x, a, b, -1), x, gain, gain)
    report = assert_fused(mod, device=device, target=target_for("sm_90a", device))
    assert "streamed by clusters" in report.kernels[0].schedules[0]


@pytest.mark.slow
def test_a_cluster_takes_gathers_and_reductions_of_any_type(device):
    def graph(table, ids, gain):
        rows = bind(op.take(table, ids, 0) * gain)
        return nn.log_softmax(rows), op.argmax(rows, 1), op.max(op.astype(rows, "int8"), 1)

    mod = module(graph, ((4, 33_000), "bfloat16"), ((3,), "int32"), ((33_000,), "bfloat16"))
    report = assert_fused(mod, device=device, target=target_for("sm_90a", device))
    assert "by clusters" in report.kernels[0].schedules[0]


@pytest.mark.parametrize(
    ("rows", "length"), [(9, 1031), pytest.param(3, 20_002, marks=pytest.mark.slow)]
)
def test_a_scan_of_odd_length_moves_its_middle_as_vectors(device, rows, length):
    x = np.round(9 * uniform(rows, length)).astype("float16")
    mod = module(lambda x: op.cumsum(x, 1, "float32") + op.astype(x, "float32"), x)
    program = build(mod, device=device)
    np.testing.assert_array_equal(program(x), x.astype("f4").cumsum(1) + x)
    assert "load<8, 8>" in body_of(program)


@pytest.mark.parametrize(
    ("arch", "rows", "launches"),
    [("sm_80", 6, 1), ("sm_80", 8, 2), pytest.param("sm_90a", 8, 1, marks=pytest.mark.slow)],
    ids=["streamed", "in parts", "by clusters"],
)
def test_argmax_of_long_rows_reads_them_once(device, arch, rows, launches):
    x = awkward_rows(rows, 40_001)
    mod = module(lambda x: op.argmax(x, 1), x)
    program = build(mod, device=device, target=target_for(arch, device))
    np.testing.assert_array_equal(program(x), x.argmax(1))
    assert program.cuda_source.count("RF_INLINE void kernel_") == launches
    assert launches > 1 or body_of(program).count("load<4, 4>") == 1


def test_the_weights_of_an_empty_row_sum_to_zero(device):
    def graph(x):
        return op.sum(op.exp(x - bind(op.max(x, 1, keepdims=True))), 1)

    program = build(module(graph, ((2, "n"), "float32")), device=device)
    np.testing.assert_array_equal(program(np.zeros((2, 0), "f4")), [0, 0])
    np.testing.assert_array_equal(program(np.ones((2, 9000), "f4")), [9000, 9000])


@pytest.mark.parametrize("length", [1031, 1026])
def test_a_row_of_odd_length_moves_its_middle_as_vectors(device, length):
    x = awkward_rows(9, length).astype("float16")
    program = build(module(nn.softmax, x), device=device)
    np.testing.assert_allclose(program(x), softmax(x), rtol=1e-3, atol=2**-24)
    assert "store<8, 8>" in body_of(program)
