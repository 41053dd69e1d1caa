"""PyTorch's list of Core ATen, and a slice of its OpInfo suite. `tools/opinfo.py` runs it all."""

import random

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest")

from relax_fuse.frontend.aten import decompositions  # noqa: E402
from relax_fuse.frontend.aten.op import CONVERTERS, RESULTS  # noqa: E402

LEFT_TO_PYTORCH = {
    "its size depends on data": ["nonzero.default"],
    "it draws from PyTorch's generator": ["rand.default", "randn.default", "randperm.default"],
    "kernels hold no complex numbers": ["_fft_c2r.default", "_fft_r2c.default"],
}


@pytest.fixture
def opinfo(fresh_torch):
    """It takes seconds to import."""
    from support import opinfo

    return opinfo


def test_core_aten_is_taken_with_all_of_its_results():
    names = (x.removeprefix("aten::") for x in torch._C._dispatch_get_all_op_names())
    parts = (name.partition(".") for name in names if "::" not in name)
    overloads = (getattr(getattr(torch.ops.aten, op), kind or "default") for op, _, kind in parts)
    # A graph is functional by the time that we see it, and its sizes are read from the trace.
    core = [x for x in overloads if torch.Tag.core in x.tags and not x._schema.is_mutable]
    core = [x for x in core if not x.__name__.startswith("sym_")]
    assert len(core) > 170
    table = dict(decompositions().items())
    whole = {x.__name__ for x in core if x not in table}
    left = whole - (CONVERTERS.keys() - RESULTS.keys())
    assert left <= {name for names in LEFT_TO_PYTORCH.values() for name in names}


def test_a_slice_of_the_suite(opinfo):
    picks, kinds = random.Random(0), []
    for name in picks.sample(sorted(opinfo.OPS), 10):
        dtype = picks.choice([torch.float32, torch.bfloat16])
        verdict = opinfo.judge(name, dtype, count=2, engine="reference")
        assert verdict.kind not in ("wrong", "crash"), (name, dtype, verdict)
        kinds.append(verdict.kind)
    assert kinds.count("ours") > kinds.count("pytorch")


def test_each_verdict_can_be_reached(opinfo, monkeypatch):
    def verdict(name):
        return opinfo.judge(name, torch.float32, count=3, engine="reference")

    assert verdict("cos").kind == "ours"
    assert "PyTorch runs" in verdict("randn_like").reason
    monkeypatch.setitem(CONVERTERS, "cos.default", CONVERTERS["sin.default"])
    assert verdict("cos").kind == "wrong"
    monkeypatch.setitem(CONVERTERS, "cos.default", None)
    assert verdict("cos").kind == "crash"
    monkeypatch.delitem(CONVERTERS, "cos.default")
    assert verdict("cos").reason == "aten.cos.default: it has no converter"


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        "bernoulli",
        "narrow",
        "take",
        "tensor_split",
        *(f"nn.functional.conv_transpose{n}d" for n in (2, 3)),
    ],
)
def test_ops_that_have_failed(opinfo, name, dynamic):
    verdict = opinfo.judge(name, torch.float32, count=10, dynamic=dynamic)
    assert verdict.kind in ("ours", "pytorch"), verdict
