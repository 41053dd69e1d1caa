"""Modules with several functions, packed weights, and state that lasts over a sequence of calls."""

import json

import pytest
import tvm
import tvm_ffi
from support.faults import planted, scaled
from support.graphs import module
from support.llm import paged_llama, rememberer
from tvm import relax, tirx
from tvm.relax.frontend import nn
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tirx as T

from relax_fuse.checker import check
from relax_fuse.checker.calls import with_main
from relax_fuse.checker.inputs import make_inputs
from relax_fuse.checker.reference import evaluate
from relax_fuse.errors import UsageError
from relax_fuse.target.options import resolve_target

PROMPT_THEN_TOKENS = ["prefill:seq_len=21", "decode", "decode"]


def checked(mod, device, **options):
    return check(mod, device=device, quiet=True, isolate=False, aim=0, **options)


def assert_caught(result, function=None):
    (finding,) = result.findings
    assert (result.verdict, finding.program, finding.kind) == ("FAIL", "custom", "mismatch")
    assert finding.in_pass.startswith("Planted")
    assert function is None or finding.culprit.variable.endswith(f" of {function}")


class Pair(nn.Module):
    def __init__(self):
        self.layer = nn.Linear(8, 8)

    def encode(self, x):
        return nn.op.tanh(self.layer(x))

    def score(self, x):
        return nn.op.sum(self.layer(x), 1)


def pair():
    takes = {"x": nn.spec.Tensor([5, 8], "float32"), "$": {"param_mode": "packed"}}
    return Pair().export_tvm({"encode": dict(takes), "score": dict(takes)})[0]


@I.ir_module
class Tally:
    @T.prim_func(private=True, s_tir=True)
    def add_to(total: T.Buffer((8,), "float32"), x: T.Buffer((8,), "float32")):
        for i in range(8):
            with T.sblock("add_to"):
                at = T.axis.spatial(8, i)
                total[at] = total[at] + x[at]

    @R.function
    def step(total: R.Tensor((8,), "float32"), x: R.Tensor((8,), "float32")):
        with R.dataflow():
            gain = R.exp(x)
            new = R.call_tir_inplace(Tally.add_to, (total, gain), [0], R.Tensor((8,), "float32"))
            R.output(new)
        return new


def test_without_a_main_every_function_is_called_with_the_same_weights(device):
    mod, _, _, calls = with_main(pair(), None, None, None)
    assert calls == ("encode", "score")
    assert [p.name for p in mod["main"].params] == ["encode_x", "packed_params", "score_x"]
    result = checked(pair(), device, pipeline=planted("sum", scaled(1.001), function="score"))
    assert_caught(result)
    assert json.loads(result.to_json())["calls"] == ["encode", "score"]


def test_a_tensor_that_is_written_in_place_passes_from_call_to_call(device):
    mod, _, _, calls = with_main(Tally, None, None, None)
    total, first, second = inputs = make_inputs(mod)
    assert calls == ("step", "step")
    assert evaluate(mod, inputs) == pytest.approx(total + 2.718282**first + 2.718282**second, 1e-4)
    assert checked(Tally, device).ok


def test_a_fault_that_is_written_in_place_is_caught(device):
    assert_caught(checked(Tally, device, pipeline=planted("exp", scaled(1.001), function="step")))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("main", {"calls": ["main", "main"]}),
        ("other", {"function": "other"}),
        ("other", {"calls": ["other"]}),
    ],
)
def test_a_pass_finds_every_function_by_its_own_name(device, name, options):
    def one(name, op):
        return module(op, ((5, 4), "float32"))["main"].with_attr("global_symbol", name)

    def replacing(op):
        def Planted(mod):
            assert "main" in mod and "other" in mod
            mod[name] = one(name, op)
            return mod

        return Planted

    mod = tvm.IRModule({name: one(name, relax.op.exp) for name in ("main", "other")})
    assert checked(mod, device, pipeline=replacing(relax.op.exp), **options).ok
    assert_caught(checked(mod, device, pipeline=replacing(relax.op.tanh), **options))


def test_a_kv_cache_grows_over_the_calls(device):
    result = checked(rememberer(), device, calls=["forward:n=6", "forward:n=1", "forward:n=1"])
    assert result.ok and [output.size for output in result.rows[-1].outputs] == [96, 16, 16]


@pytest.mark.slow
def test_a_wrong_row_in_a_kv_cache_is_caught(device):
    wrong = planted("tanh", scaled(1.001), function="forward")
    assert_caught(checked(rememberer(), device, pipeline=wrong, sizes={"n": 3}), "forward")


@pytest.mark.slow
def test_every_function_of_a_paged_model_passes(device):
    result = checked(paged_llama(resolve_target(None), layers=2), device, sizes={"seq_len": 37})
    assert result.ok and result.calls == ("embed", "prefill", "batch_decode", "decode", "decode")


def with_kernel_changed(name, change):
    """A pass that gives `change` each store of the PrimFuncs whose names hold `name`."""

    def transform(mod, _):
        mod, found = mod.clone(), [v for v in mod.functions if name in v.name_hint]
        assert found
        for var in found:
            mod[var] = tvm_ffi.structural_map(mod[var], (tirx.BufferStore, change))
        return mod

    return tvm.transform.module_pass(transform, opt_level=0, name="Planted")


def in_the_first_slot(store):
    """Only a later call reads what the cache was given."""
    page, which, head, slot, feature = store.indices
    return tirx.BufferStore(store.buffer, store.value, [page, which, head, slot // 2, feature])


def in_another_layer(call):
    cache, _, *rest = call.args[1].fields
    arguments = relax.Tuple([cache, relax.prim_value(0), *rest])
    return relax.Call(call.op, [call.args[0], arguments], call.attrs, call.ty_args)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault",
    [
        planted("nn.silu", scaled(1.02), function="decode"),
        planted("call_dps_packed", in_another_layer, 1, function="decode"),
        with_kernel_changed("transpose_append", in_the_first_slot),
    ],
    ids=["activation", "layer", "slot"],
)
def test_a_fault_in_decoding_from_a_paged_cache_is_caught(fault, device):
    mod = paged_llama(resolve_target(None), layers=2)
    result = checked(mod, device, calls=PROMPT_THEN_TOKENS, pipeline=fault)
    (finding,) = result.findings
    assert finding.program == "custom" and finding.in_pass.startswith("Planted"), result


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calls": ["decode"]}, r"no Relax function named decode \(it has encode, score\)"),
        ({"calls": ["score:n=3"]}, "score has no symbolic extent n; its shapes are static"),
        ({"calls": ["score:n"]}, "expected SYMBOL=SIZE"),
        ({"calls": "score"}, "must be a list"),
        ({"calls": []}, "must be a list"),
        ({"calls": ["score"], "function": "score"}, "not both"),
    ],
)
def test_bad_calls_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        check(pair(), **options)
