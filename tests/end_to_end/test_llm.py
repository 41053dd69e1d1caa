"""Whole language models in `relax.frontend.nn`, compiled under the defaults."""

import runpy

import pytest
from support import ROOT
from support.llm import paged_llama
from support.paged_cache import without_spares

import relax_fuse
from relax_fuse.target.options import resolve_target


@pytest.fixture(scope="module")
def mixtral():
    return paged_llama(resolve_target(None), experts=4)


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
    notes = {kernel.name: kernel.schedules for kernel in report.others}
    assert notes["tir_kv_cache_transpose_append"] == ("a thread for each global_pos, h, f",)
    assert notes["fused_rope"] == ("a thread for each iters_0, iters_1, iters_2",)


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
