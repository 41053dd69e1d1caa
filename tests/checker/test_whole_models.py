"""Bounds do not grow with depth, time grows in step with it, and large tensors are sampled."""

import sys

import pytest
import tvm
from support.faults import FAULTS, planted, scaled, transformer
from support.graphs import bind, module
from support.llm import paged_llama
from tvm import relax

from relax_fuse import get_pipeline
from relax_fuse.checker import check, driver, matching
from relax_fuse.checker.reference import trace
from relax_fuse.checker.rows import some_rows
from relax_fuse.target.options import resolve_target

op = relax.op
DEPTHS = [(layers, dtype) for layers in (2, 4, 12) for dtype in ("float16", "bfloat16")]


def checked(mod, device, **options):
    return check(mod, device=device, quiet=True, isolate=False, **options)


@pytest.mark.slow
@pytest.mark.parametrize(("layers", "dtype"), DEPTHS)
def test_a_right_transformer_passes(layers, dtype, device):
    result = checked(transformer(layers, dtype), device)
    assert result.ok, result


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(("layers", "dtype"), DEPTHS)
def test_a_fault_in_a_middle_layer_is_found_there(layers, dtype, fault, device):
    mod, (name, change), layer = transformer(layers, dtype), FAULTS[fault], layers // 2
    # Within a kernel that holds a norm and a product, 2% can hide in bfloat16's bounds.
    aim = (fault, dtype) == ("scale_1.02", "bfloat16")
    result = checked(mod, device, pipeline=planted(name, change, layer), aim=int(aim))
    (finding,) = result.findings
    assert (finding.program, finding.kind) == ("custom", "mismatch")
    assert finding.in_pass.startswith("Planted")
    # The value that is named lies between the fault and the next product with a weight.
    bindings = mod["main"].body.blocks[0].bindings
    ops = [binding.value.op.name for binding in bindings[:-1]]
    changed = "relax.tril" if name == "tril" else "relax.nn.gelu"
    start = [at for at, each in enumerate(ops) if each == changed][layer] - (name == "biased")
    products = [at for at in range(start, len(ops)) if ops[at] == "relax.matmul"]
    end = products[2 if name == "tril" else 0]
    assert finding.culprit.variable in [binding.var.name for binding in bindings[start:end]]


def test_a_wrong_tensor_is_not_made_right_by_a_kernel_that_leaves_it_as_it_is(device):
    mod = module(lambda x: op.tanh(op.square(op.sin(x))) + x, ((8, 32), "float32"))
    zeroed = planted("sin", lambda y: y.args[0] - y.args[0])
    unfused = get_pipeline(resolve_target(None), fuse=False)
    pipeline = tvm.transform.Sequential([zeroed, unfused])
    assert checked(mod, device, pipeline=pipeline, aim=0).verdict == "FAIL"


@pytest.fixture
def sampling(monkeypatch):
    """Small tensors are treated as those of a real model are."""
    for name in ("_HELD_WHOLE", "_JUDGED_WHOLE"):
        monkeypatch.setattr(driver, name, 0)
    monkeypatch.setattr(trace, "_LARGEST_FLOATS", 2**9)
    monkeypatch.setattr(matching, "_SAMPLED_ELEMENTS", 2**10)
    monkeypatch.setattr(matching, "_SAMPLED_OPERAND", 2**12)
    monkeypatch.setattr(matching, "_SAMPLED_COLUMNS", (64, 32))


def layer(x, w):
    return op.nn.relu(op.reshape(op.matmul(x, w), (3, 100, 200)))


def test_a_sample_says_so_and_finds_one_wrong_element(sampling, device):
    def with_one_wrong(x):
        place = op.reshape(op.arange(0, 60000, 1, "int64"), (3, 100, 200))
        return x + op.astype(op.equal(place, relax.const(31337, "int64")), "float32")

    mod = module(layer, ((300, 40), "float32"), ((40, 200), "float32"))
    result = checked(mod, device, aim=0)
    (output,) = result.rows[-1].outputs
    assert result.ok and result.sampled and "in a sample" in str(result).splitlines()[-1]
    assert output.size + output.unsampled == 60000 > 10 * output.size
    wrong = checked(mod, device, aim=0, pipeline=planted("nn.relu", with_one_wrong))
    assert wrong.findings[0].culprit.element.index == (1, 56, 137)


def test_a_sample_has_both_ends_the_edges_of_tiles_and_some_of_every_tile():
    rows, columns = some_rows((2000, 14336), 64, 256)
    assert {0, 127, 128, 1919, 1920, 1999} <= set(rows) and len(rows) == 64
    assert len(columns) == 256 and set(columns // 256) == set(range(56))


@pytest.mark.slow
@pytest.mark.parametrize("fault", [None, "mask_shift", "scale_1.02"])
def test_a_sampled_transformer_is_decided(sampling, fault, device):
    pipeline = planted(*FAULTS[fault], 1) if fault else "fused"
    result = checked(transformer(2, "bfloat16"), device, pipeline=pipeline, aim=0)
    assert result.sampled and result.verdict == ("FAIL" if fault else "PASS")


@pytest.mark.slow
@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_sampled_paged_model_is_decided(sampling, is_wrong, device):
    pipeline = planted("nn.silu", scaled(1.02), function="prefill") if is_wrong else "fused"
    mod, calls = paged_llama(resolve_target(None), layers=2), ["prefill:seq_len=70", "decode"]
    result = checked(mod, device, calls=calls, pipeline=pipeline, aim=0)
    assert result.sampled and result.verdict == ("FAIL" if is_wrong else "PASS")


def chain(ops):
    def build(x, y):
        for _ in range(ops // 3):
            x = bind(op.tanh(x * y + y))
        return x

    return module(build, *[((4, 32), "float32")] * 2)


@pytest.mark.slow
def test_the_work_of_a_check_grows_in_step_with_a_chain(device):
    def calls(ops):
        count = 0

        def tally(*_):
            nonlocal count
            count += 1

        mod = chain(ops)
        sys.setprofile(tally)
        try:
            assert checked(mod, device, aim=0).ok
        finally:
            sys.setprofile(None)
        return count

    assert calls(1500) < 7.5 * calls(300)
