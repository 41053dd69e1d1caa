"""Whole language models in `relax.frontend.nn`, compiled under the defaults."""

import runpy

import pytest
from support import ROOT
from support.llm import paged_llama
from support.mixtral import MixtureOfExperts
from support.paged_cache import without_spares
from tvm.relax.frontend import nn

import relax_fuse
from relax_fuse.target.options import resolve_target


@pytest.fixture(scope="module")
def mixtral():
    return paged_llama(resolve_target(None), experts=4)


def test_an_experts_gemv_that_is_bound_to_blocks_fuses():
    spec = {"forward": {"x": nn.spec.Tensor([1, 1, 64], "float16")}}
    report = relax_fuse.explain(MixtureOfExperts(64, 64).export_tvm(spec)[0])
    assert [kernel.name for kernel in report.kernels if kernel.kind == "tvm"] == ["best_two"]
    assert any({"expert_gemv", "nn.silu"} <= {*kernel.ops} for kernel in report.kernels)


@pytest.mark.slow
def test_no_kernel_of_a_mixtral_is_serial(mixtral):
    report = relax_fuse.explain(mixtral)
    assert [kernel.name for kernel in (*report.kernels, *report.others) if kernel.serial] == []
    # Only what came scheduled is left as it came.
    assert {k.name for k in report.of("decode").kernels if k.kind == "tvm"} == {"best_two"}
    assert {k.kind for k in report.of("prefill").kernels if "unsort" in k.ops} <= {
        "scatter",
        "row",
        "pointwise",
    }


@pytest.mark.slow
def test_a_mixtral_passes_the_check(mixtral, device):
    calls = ["prefill:seq_len=21", "decode", "prefill:seq_len=5", "decode"]
    result = relax_fuse.check(
        without_spares(mixtral), calls=calls, device=device, quiet=True, aim=0
    )
    assert result.ok, result


@pytest.mark.slow
def test_the_example_generates_pytorchs_tokens():
    pytest.importorskip("transformers")
    runpy.run_path(str(ROOT / "examples" / "generate_relax.py"))["main"]()
