"""ONNX's `Attention` is held to its reference, and is one kernel, as are exporters' spellings."""

import warnings

import numpy as np
import pytest
from support.attention import normal
from support.attention_plans import assert_streams
from support.onnx_models import ReferenceEvaluator, ints, onnx, parse

from relax_fuse.checker.reference import evaluate
from relax_fuse.errors import UsageError
from relax_fuse.frontend.onnx import from_onnx
from relax_fuse.runner import run

QUERIES, KEYS = 200, 300
NAMES = ("q", "k", "v", "mask", "past_key", "past_value", "lengths")


def operands(queries=QUERIES, keys=KEYS, dtype="float16"):
    shapes = {"q": (2, 4, queries, 16), "k": (2, 2, keys, 16), "v": (2, 2, keys, 8)}
    return {name: normal(*shape, dtype=dtype) for name, shape in shapes.items()}


def by_tokens(inputs):
    return {n: x.swapaxes(1, 2).reshape(2, x.shape[2], -1) for n, x in inputs.items()}


def past(length, dtype="float16"):
    return {
        f"past_{n}": normal(2, 2, length, w, dtype=dtype) for n, w in [("key", 16), ("value", 8)]
    }


def model_of(inputs, outputs=1, symbolic=None, **attrs):
    """`symbolic` names the extents that are left open."""
    helper, results = onnx.helper, ["y", "key", "value", "scores"][:outputs]
    names = [name if name in inputs else "" for name in NAMES]
    node = helper.make_node("Attention", names, results, **attrs)
    declared = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(x.dtype),
            [(symbolic or {}).get(n, n) for n in x.shape],
        )
        for name, x in inputs.items()
    ]
    graph = helper.make_graph(
        [node], "g", declared, list(map(helper.make_empty_tensor_value_info, results))
    )
    opset = 25 if any("window" in name for name in attrs) else 24
    if opset > onnx.defs.onnx_opset_version():
        pytest.skip(f"this ONNX has no opset {opset}")
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])


def assert_as_the_reference(model, inputs, device, tolerance):
    mod, given = from_onnx(model), list(inputs.values())
    actual = run(mod, given, device=device) if device == "cuda" else evaluate(mod, given)
    wide = {n: x.astype("float32") if x.dtype == "float16" else x for n, x in inputs.items()}
    expected = ReferenceEvaluator(model).run(None, wide)
    for ours, theirs in zip(actual if len(expected) > 1 else [actual], expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, given[0].dtype)
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance)
    return mod


PADDING = (np.arange(KEYS - 20) < ints(250, 0)[:, None]).reshape(2, 1, 1, -1)
STREAMED = {
    "by_tokens": (by_tokens(operands()), {"q_num_heads": 4, "kv_num_heads": 2, "is_causal": 1}),
    "short_mask": (operands() | {"mask": PADDING}, {"softcap": 2.0, "scale": 0.4}),
    "past": (operands(keys=QUERIES) | past(KEYS - QUERIES), {"is_causal": 1, "outputs": 3}),
    "lengths": (operands() | {"lengths": ints(280, 150)}, {"is_causal": 1}),
    "window": (operands(), {"left_window_size": 30, "right_window_size": 2}),
}


@pytest.mark.parametrize("name", STREAMED)
def test_attention_is_one_kernel(name, device):
    inputs, attrs = STREAMED[name]
    mod = assert_as_the_reference(model_of(inputs, **attrs), inputs, device, 3e-3)
    assert_streams(mod, QUERIES * KEYS, launches=1 if name in ("by_tokens", "window") else None)


@pytest.mark.parametrize("mode", range(4))
def test_each_step_of_the_scores_as_an_output_with_symbolic_lengths(mode, device):
    inputs = operands(5, 7, "float32") | {"mask": normal(4, 5, 10, dtype="float32")}
    inputs |= past(3, "float32")
    inputs["mask"][1, 2] = -np.inf
    attrs = {"is_causal": 1, "softcap": 2.0 * (mode > 0), "qk_matmul_output_mode": mode}
    model = model_of(inputs, 4, {5: "queries", 7: "keys", 3: "past", 10: "total"}, **attrs)
    assert_as_the_reference(model, inputs, device, 1e-5)


@pytest.mark.parametrize(
    ("inputs", "attrs", "message"),
    [
        (by_tokens(operands(3, 3)), {}, "inputs of three axes need q_num_heads"),
        (by_tokens(operands(3, 3)), {"q_num_heads": 5}, "64 features do not divide among 5 heads"),
        (operands(3, 3) | {"past_key": past(2)["past_key"]}, {}, "must be given together"),
        (operands(3, 3) | {"mask": normal(3, 4)}, {}, "its mask is for 4 keys, and it has 3"),
        (operands(3, 3) | {"q": normal(2, 3, 3, 16)}, {}, "3 heads of queries cannot share 2"),
    ],
)
def test_what_is_malformed_is_refused(inputs, attrs, message):
    with pytest.raises(UsageError, match=f"Attention cannot be imported: .*{message}"):
        from_onnx(model_of(inputs, **attrs))


@pytest.mark.slow
def test_the_spelling_of_pytorchs_newer_exporter(device):
    """It scales the keys, which takes a kernel, and clears the NaN of a row that sees nothing."""
    graph = """g (float16[2,4,200,16] q, float16[2,4,300,16] k, float16[2,4,300,8] v,
                  bool[2,1,1,300] mask) => (float16[2,4,200,8] y) {
        turned = Transpose <perm = [0, 1, 3, 2]> (k)
        a = Mul(q, root) b = Mul(turned, root) dots = MatMul(a, b)
        bias = Where(mask, zero, least) scores = Add(dots, bias)
        weights = Softmax <axis = -1> (scores)
        is_nan = IsNaN(weights) cleared = Where(is_nan, zero, weights)
        y = MatMul(cleared, v) }"""
    numbers = {"root": 0.5, "zero": 0, "least": -np.inf}
    model = parse(graph, 18, **{name: np.array(x, "float16") for name, x in numbers.items()})
    inputs = {"q": normal(2, 4, 200, 16), "k": normal(2, 4, 300, 16), "v": normal(2, 4, 300, 8)}
    inputs["mask"] = (np.arange(KEYS) < ints(100, 0)[:, None]).reshape(2, 1, 1, -1)
    mod = from_onnx(model)
    with np.errstate(invalid="ignore"):
        (expected,) = ReferenceEvaluator(model).run(None, inputs)
    np.testing.assert_allclose(run(mod, list(inputs.values()), device=device), expected, 3e-3, 3e-3)
    assert_streams(mod, QUERIES * KEYS, launches=3)


@pytest.mark.parametrize("is_causal", [True, False])
def test_the_spelling_of_pytorchs_older_exporter(is_causal, tmp_path):
    from support.pytorch_helpers import Function, torch

    def attend(q, k, v, mask):
        mask = None if is_causal else mask
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal)

    args = (*torch.randn(3, 2, 4, KEYS, 16), torch.ones(2, 1, 1, KEYS, dtype=torch.bool))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        torch.onnx.export(Function(attend), args, tmp_path / "model.onnx", dynamo=False)
    assert_streams(from_onnx(tmp_path / "model.onnx"), KEYS**2, launches=2 if is_causal else 3)
