"""Arguments that follow from shapes, constants in each form, and ops that are defined by others."""

import numpy as np
import pytest
import tvm
from support.attention import normal
from support.onnx_models import ReferenceEvaluator, floats, ints, onnx, parse

from relax_fuse import explain
from relax_fuse.checker.reference import evaluate
from relax_fuse.errors import UsageError
from relax_fuse.frontend.onnx import from_onnx
from relax_fuse.runner import build

NUMBERS = {"zero": ints(0), "one": ints(1), "two": ints(2)}
#: Of x, which is n by 4. `n` is a vector of one element, and so is `half`.
FROM_SHAPES = {
    "Split": "rest = Sub(n, half) sizes = Concat <axis = 0> (rest, half) y, z = Split(x, sizes)",
    "even Split": "y, z = Split <num_outputs = 2> (x)",
    "Tile": "repeats = Concat <axis = 0> (half, two) y = Tile(x, repeats) z = Neg(y)",
    "TopK": "y, z = TopK <axis = 0, largest = 0> (x, half)",
    "Squeeze": """row = Unsqueeze(x, two) shape = Shape(row) rank = Shape(shape)
                  last = Sub(rank, one) y = Squeeze(row, last) z = Neg(y)""",
    "CumSum": """shape = Shape(x) rank = Size(shape) axes = Sub(rank, two) axis = Squeeze(axes)
                 y = CumSum(x, axis) z = CumSum <reverse = 1, exclusive = 1> (x, axis)""",
}


def of_x(body):
    graph = f"g (float[n, 4] x) => (y, z) {{ n = Shape <end = 1> (x) half = Div(n, two) {body} }}"
    return parse(graph, 18, **NUMBERS)


@pytest.mark.parametrize("name", FROM_SHAPES)
def test_an_argument_may_follow_from_a_shape(name, device):
    model = of_x(FROM_SHAPES[name])
    mod = from_onnx(model)
    assert "tensor_to_shape" not in mod.script()
    is_run = device == "cuda" or name in ("Split", "Tile")
    program = build(mod, device=device) if is_run else lambda x: evaluate(mod, [x])
    for rows in (7, 2):
        x = np.round(2 * normal(rows, 4, dtype="float32"))
        expected = ReferenceEvaluator(model).run(None, {"x": x})
        for actual, exact in zip(program(x), expected, strict=True):
            np.testing.assert_array_equal(actual, exact, strict=True)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("k = Mul(half, half) y, z = TopK <axis = 0> (x, k)", "for TopK to take that many"),
        ("a = Sub(two, n) b = Sub(n, a) s = Concat <axis = 0> (a, b) y, z = Split(x, s)", "negat"),
        ("s = Concat <axis = 0> (half, half) y, z = Split(x, s)", "for Split"),
    ],
)
def test_such_an_argument_is_checked(body, message):
    with pytest.raises(ValueError, match=message):
        evaluate(from_onnx(of_x(body)), [normal(7, 4, dtype="float32")])


@pytest.mark.parametrize("indices", [ints(1, 5), ints([0, 1], [1, 2])], ids=["flat", "by axes"])
def test_sparse_constants_and_weights(indices):
    parts = onnx.numpy_helper.from_array(floats(3, 4), "w"), onnx.numpy_helper.from_array(indices)
    sparse = onnx.helper.make_sparse_tensor(*parts, [2, 3])
    model = parse("g (float[2, 3] x) => (y) { s = Add(x, c) y = Mul(s, w) }")
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["c"], sparse_value=sparse))
    model.graph.sparse_initializer.append(sparse)
    result = evaluate(from_onnx(model), [np.ones((2, 3), "float32")])
    assert result.tolist() == [[0, 12, 0], [0, 0, 20]]


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ("value_float = 1.5", np.float32(1.5)),
        ("value_floats = [1.5, 2.0]", floats(1.5, 2)),
        ("value_int = -3", np.int64(-3)),
        ("value_ints = [1, 2]", ints(1, 2)),
        ("value = int8[1, 2] {1, 2}", np.array([[1, 2]], "int8")),
    ],
)
def test_a_constant_in_each_dense_form(form, expected):
    mod = from_onnx(parse(f"g () => (y) {{ y = Constant <{form}> () }}"))
    np.testing.assert_array_equal(evaluate(mod, []), expected, strict=True)


def test_an_empty_constant_leaves_a_module_that_can_be_saved(device):
    graph = "g (float[2, 1, 4] x) => (y, none) { y = Concat <axis = 1> (none, x) }"
    mod = from_onnx(parse(graph, none=np.zeros((2, 0, 4), "float32")))
    program = build(tvm.ir.load_json(tvm.ir.save_json(mod)), device=device)
    y, none = program(x := normal(2, 1, 4, dtype="float32"))
    assert y.tolist() == x.tolist() and none.shape == (2, 0, 4)


def test_the_pieces_of_a_shape_are_known():
    model = of_x("""shape = Shape(x) rows, columns = Split <num_outputs = 2> (shape)
        swapped = Concat <axis = 0> (columns, rows) y = Reshape(x, swapped) z = Neg(y)""")
    assert evaluate(from_onnx(model), [normal(3, 4, dtype="float32")])[0].shape == (4, 3)


def test_a_string_is_refused():
    for form in ('value_string = "a"', 'value = string[1] {"a"}'):
        with pytest.raises(
            UsageError, match="Constant cannot be imported: kernels cannot hold str"
        ):
            from_onnx(parse(f"g (float x) => (y) {{ y = Constant <{form}> () }}"))
    with pytest.raises(UsageError, match="Equal cannot be imported: kernels cannot hold strings"):
        from_onnx(parse("g (string[2] x) => (y) { y = Equal(x, x) }", 19))


def test_ops_that_the_standard_defines_by_others_fuse():
    graph = """g (float[b, 2, n, 8] x, int64[b, n] places) => (y) {
        turned = RotaryEmbedding <interleaved = 1> (x, cos, sin, places)
        y = Celu <alpha = 2.0> (turned) }"""
    angles = normal(9, 4, dtype="float32")
    model = parse(graph, 23, cos=np.cos(angles), sin=np.sin(angles))
    inputs = {"x": normal(2, 2, 3, 8, dtype="float32"), "places": ints([0, 1, 2], [8, 4, 4])}
    mod, (expected,) = from_onnx(model), ReferenceEvaluator(model).run(None, inputs)
    np.testing.assert_allclose(evaluate(mod, list(inputs.values())), expected, 1e-5, 1e-6)
    assert len(explain(mod).kernels) == 1


def test_a_refusal_within_a_definition_names_the_op():
    with pytest.raises(UsageError, match=r"Bernoulli cannot be imported: in its def.*RandomUnif"):
        from_onnx(parse("g (float[3] x) => (y) { y = Bernoulli(x) }"))


def test_the_models_own_functions():
    text = """g (float[n] x) => (y) { h = my.Leak <slope = 0.5> (x) y = my.Leak <slope = 0.25> (h) }
        <domain: "my", opset_import: ["" : 17]>
        Leak <slope> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }"""
    assert evaluate(from_onnx(parse(text)), [floats(-8, 3)]).tolist() == [-1, 3]
