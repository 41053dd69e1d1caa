"""Attention in one kernel may leave out the keys that a mask hides, and nothing else."""

import numpy as np
import pytest
from support.attention import CASES, attention, causal, hidden, op, places, qkv, within_lengths
from support.faults import planted
from support.graphs import bind, module
from tvm import relax

from relax_fuse.checker import check
from relax_fuse.checker.compare import compare
from relax_fuse.checker.evidence import judge
from relax_fuse.checker.execution import Run
from relax_fuse.checker.inputs import make_inputs
from relax_fuse.checker.observation import Invocation, Observation
from relax_fuse.checker.reference import Trace, enclose, evaluate

KEYS, USED = 12, 7
IS_USED = np.arange(KEYS) < USED


def masked_after(q, k, v, is_used):
    scores = op.matmul(q, op.permute_dims(k, [0, 1, 3, 2]))
    return op.matmul(op.sigmoid(scores) * op.astype(is_used, "float16"), v)


def by_einsum(q, k, v, is_used):
    weights = op.nn.softmax(hidden(op.einsum([q, k], "bhqd,bhkd->bhqk"), is_used))
    return op.einsum([weights, v], "bhqk,bhkd->bhqd")


def by_a_sum(q, k, v, is_used):
    scores = op.matmul(q, op.permute_dims(k, [0, 1, 3, 2]), out_dtype="float32")
    weights = op.expand_dims(op.nn.softmax(hidden(scores, is_used)), -1)
    terms = op.astype(op.expand_dims(v, 2), "float32") * weights
    return op.astype(op.sum(terms, 3), "float16")


def as_one_op(q, k, v, bias):
    by_tokens = (op.permute_dims(x, [0, 2, 1, 3]) for x in (q, k, v))
    return op.permute_dims(op.nn.attention_bias(*by_tokens, bias), [0, 2, 1, 3])


def in_sequences(q, k, v, ends):
    by_tokens = (op.permute_dims(x, [0, 2, 1, 3]) for x in (q, k, v))
    starts, longest = relax.const([0, 5, 5], "int32"), relax.const(KEYS, "int32")
    mixed = op.nn.attention_var_len(*by_tokens, starts, longest, ends, longest)
    return op.permute_dims(mixed, [0, 2, 1, 3])


def additive(fill, dtype="float32"):
    return np.where(IS_USED, 0, fill).astype(dtype)


MASKS = {
    "select": (attention(hidden), IS_USED),
    "added": (attention(op.add), additive(-np.inf)),
    "added_finite": (attention(op.add), additive(np.finfo("float32").min)),
    "sigmoid": (attention(hidden, op.sigmoid), IS_USED),
    "multiplied": (masked_after, IS_USED),
    "einsum": (by_einsum, IS_USED),
    "sum": (by_a_sum, IS_USED),
    "packed": (in_sequences, np.int32([0, USED, KEYS])),
    "op": (as_one_op, additive(-np.inf, "float16").reshape(1, 1, 1, -1)),
}


def is_accepted(mod, inputs, result):
    """Of one kernel that reads all inputs and gives `result`."""
    last = len(inputs)
    seen = Observation([Invocation("kernel", tuple(range(last)), (last,))], {last: result}, (last,))
    judged = judge(Trace(mod, inputs), Run(result, (), None, seen, result), None, False)
    assert not any(each.undecided for each in judged.comparisons)
    return judged.is_right


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("name", MASKS)
def test_a_hidden_key_gives_nan_or_nothing(name, poison):
    (build, mask), (q, k, v) = MASKS[name], qkv(5, KEYS, 8, heads=1)
    mod = module(build, q, k, v, mask)
    clean = evaluate(mod, [q, k, v, mask])
    k[0, 0, USED + 1, 0] = np.nan
    v[0, 0, USED] = poison
    inputs = [q, k, v, mask]
    mixed = np.where(np.arange(8) % 2, clean, np.nan).astype(clean.dtype)
    assert np.isnan(evaluate(mod, inputs)).all()
    assert is_accepted(mod, inputs, clean) and is_accepted(mod, inputs, mixed)
    assert not is_accepted(mod, inputs, clean * np.float16(1.1))
    assert not is_accepted(mod, inputs, np.full_like(clean, np.inf))


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize("operand", [1, 2])
def test_a_visible_nan_must_show(name, operand):
    (build, mask), inputs = MASKS[name], qkv(5, KEYS, 8, heads=1)
    mod = module(build, *inputs, mask)
    inputs[operand][0, 0, USED - 1] = 0
    swallowed = evaluate(mod, [*inputs, mask])
    inputs[operand][0, 0, USED - 1 :] = np.nan
    assert not is_accepted(mod, [*inputs, mask], swallowed)


@pytest.mark.parametrize("statistic", ["peak", "log-sum-exp"])
@pytest.mark.parametrize("has_product", [True, False])
def test_a_rows_statistics_leave_out_what_its_product_does(statistic, has_product):
    def build(q, k, v, mask):
        scores = bind(op.matmul(q, op.permute_dims(k, [0, 1, 3, 2]), out_dtype="float32") + mask)
        peak = bind(op.max(scores, -1, True))
        terms = bind(op.exp(scores - peak))
        if has_product:
            bind(op.matmul(op.astype(terms, "float16"), v))
        return peak if statistic == "peak" else op.log(op.sum(terms, -1, True)) + peak

    inputs = [*qkv(5, KEYS, 8, heads=1), additive(-np.inf)]
    mod = module(build, *inputs)
    clean = evaluate(mod, inputs)
    inputs[1][0, 0, USED] = np.nan
    assert is_accepted(mod, inputs, clean) == has_product
    assert not is_accepted(mod, inputs, clean + np.float32(0.01))
    inputs[1][0, 0, USED - 1] = np.nan
    assert not is_accepted(mod, inputs, clean)


@pytest.mark.parametrize("mix", [op.matmul, lambda w, v: op.einsum([w, v], "qk,kd->qd")])
def test_an_infinity_may_survive_a_weight_that_rounds_to_zero(mix):
    inputs = [np.float16([[0, -18]]), np.float16([[1], [np.inf]])]
    mod = module(lambda scores, v: mix(op.nn.softmax(scores), v), *inputs)
    assert all(x.ok for x in compare(np.float16([[np.inf]]), enclose(mod, inputs)))


def test_a_product_without_a_mask_leaves_nothing_out():
    build, (q, k, v) = attention(normalise=op.nn.relu), qkv(1, KEYS, 8, heads=1)
    mod = module(build, q, k, v)
    clean = evaluate(mod, [q, k, v])
    v[0, 0, np.argmin(k[0, 0] @ q[0, 0, 0])] = np.nan
    assert not is_accepted(mod, [q, k, v], clean)


def test_nan_in_unused_slots_passes_and_a_mask_off_by_one_fails(device):
    q, k, v = qkv(3, 70, 32, heads=1)
    k[:, :, 42:] = v[:, :, 42:] = np.nan
    inputs = [q, k, v, np.array([41])]
    mod, options = module(attention(within_lengths), *inputs), {"device": device, "quiet": True}
    result = check(mod, inputs, isolate=False, **options)
    assert result.ok and [kernel.kind for kernel in result.report.kernels] == ["attention"]
    wrong = planted("less", lambda x: op.less_equal(*x.args))
    (finding,) = check(mod, inputs, pipeline=wrong, isolate=False, **options).findings
    assert (finding.program, finding.kind) == ("custom", "mismatch")


def test_a_made_length_lies_among_the_positions():
    def in_pages(scores, pages):
        return hidden(scores, places(scores)[1] < pages * relax.const(10, "int64"))

    specs = qkv(3, 700, 8)
    lengths = make_inputs(module(attention(within_lengths), *specs, ((2,), "int64")))[-1]
    assert lengths.min() > 0 and 50 < lengths.max() < 700
    pages = make_inputs(module(attention(in_pages), *specs, ((2, 3, 1), "int64")))[-1]
    assert pages.min() > 0 and pages.max() <= 70


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_each_spelling_passes_with_aimed_inputs(name, device):
    result = check(CASES[name].module, device=device, quiet=True, isolate=False)
    assert result.ok, result


@pytest.mark.slow
@pytest.mark.parametrize("shift", [-1, 1])
def test_a_causal_mask_off_by_one_fails(shift, device):
    wrong = planted("less_equal", lambda x: x.args[0] <= x.args[1] + relax.const(shift, "int64"))
    mod = module(attention(causal), *qkv(150, 150, 32, dtype="bfloat16"))
    assert check(mod, pipeline=wrong, device=device, quiet=True).verdict == "FAIL"
