"""Each workload's Relax module and PyTorch function are the same function, of a known cost."""

import ml_dtypes
import numpy as np
import pytest
import tvm

from relax_fuse.bench import workloads
from relax_fuse.errors import UsageError
from relax_fuse.runner import run

# When tiny, these are the same as another.
REPEATED = [
    *workloads.SUITES["layers"],
    "cube_sm80",
    "gemm_m32_down",
    "gemm_m64",
    "moe_mixtral",
    "moe_mixtral_scatter",
    "moe_mixtral_16",
    "attn_d128",
    "attn_d256_causal",
    "attn_decode_b1",
    "topk_million",
    "sort_rows",
]
REPEATED += [name for name in workloads.SUITES["moe"] if name.endswith(("m16", "m64", "m128"))]
DISTINCT = [name for name in workloads.CASES if name not in REPEATED]


@pytest.mark.parametrize("name", DISTINCT)
def test_relax_and_pytorch_agree(name, device):
    pytest.importorskip("torch")
    workload = workloads.get(name, tiny=True)
    inputs = workload.torch_inputs("cpu")
    arrays = [tvm.runtime.from_dlpack(x).numpy() for x in inputs]
    outputs = run(workload.module, arrays, device=device)

    wide = [x.float() if x.is_floating_point() else x for x in inputs]
    expected = (workload.torch_reference or workload.torch_function)(*wide)
    if not isinstance(outputs, tuple):
        outputs, expected = (outputs,), (expected,)
    for actual, exact in zip(outputs, expected, strict=True):
        exact = exact.float()
        error = np.abs(actual.astype("float32") - exact.numpy())
        # Where PyTorch's function itself rounds more coarsely, the two may differ by one step.
        step = ml_dtypes.finfo(actual.dtype).eps
        assert actual.shape == exact.shape
        assert error.max() <= max(4 * 2.0**-10, float(step)) * float(exact.abs().max())


def test_needed_bytes_count_gathered_rows_and_not_the_table():
    workload = workloads.get("add_take", rows=1000, width=64, tokens=10)
    assert workload.needed_bytes == 2 * (10 * 64 * 2) + 10 * 4


def test_needed_bytes_count_a_repeated_row_once():
    workload = workloads.get("add_take", rows=4, width=64, tokens=10)
    assert workload.needed_bytes == (4 + 10) * 64 * 2 + 10 * 4


@pytest.mark.parametrize(("rows", "tokens"), [(50, 40), (7, 40)])
def test_indices_select_as_many_rows_as_are_counted(rows, tokens):
    pytest.importorskip("torch")
    _, ids = workloads.get("add_take", rows=rows, width=8, tokens=tokens).torch_inputs("cpu")
    assert len(ids.unique()) == min(rows, tokens)
    assert 0 <= ids.min() <= ids.max() < rows


def test_a_gated_pair_is_two_products():
    assert workloads.get("swiglu_pair", m=3, n=5, k=7).flops == 2 * (2 * 3 * 5 * 7)


def test_suites_expand_in_order_without_repeats():
    assert workloads.select(["fp8_per_block", "fp8"]) == ["fp8_per_block", "fp8_per_tensor"]
    with pytest.raises(UsageError, match="'ropes' is no suite"):
        workloads.select(["ropes"])
