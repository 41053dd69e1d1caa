"""The ONNX ops that are spelled out step by step: loops, recurrences and suppression."""

import numpy as np
import pytest
from support.onnx_models import ReferenceEvaluator, floats, ints, parse

from relax_fuse.checker.reference import evaluate
from relax_fuse.errors import UsageError
from relax_fuse.frontend.onnx import from_onnx


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("float32")


def assert_close(results, expected):
    for actual, exact in zip(results, expected, strict=True):
        np.testing.assert_allclose(actual, exact, 1e-5, 1e-6, strict=True)


@pytest.mark.parametrize("length", [3, 0])
def test_a_scan_heeds_its_axes_and_directions(length):
    graph = f"""g (float[b] start, float[b, {length}] x, float[n] z) => (total, sums, echoes) {{
        total, sums, echoes = Scan <
            num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [1, 0],
            scan_output_axes = [1, 0], scan_output_directions = [1, 0],
            body = step (old, column, number) => (new, sum, echo) {{
                new = Add(old, column) sum = Add(new, start) echo = Identity(number)
            }}
        > (start, x, z) }}"""
    mod, start, x, z = from_onnx(parse(graph)), normal(2), normal(2, length), normal(length)
    sums = x[:, ::-1].cumsum(1)[:, ::-1] + 2 * start[:, None]
    assert_close(evaluate(mod, [start, x, z]), [start + x.sum(1), sums, z])
    with pytest.raises(ValueError, match=f"axis 0 of input z must be {length}, for Scan"):
        evaluate(mod, [start, x, normal(4)])


def doubling(count, condition, test="Less(i, two)"):
    graph = f"""g (float[n] x, int64 given) => (y, olds) {{
        y, olds = Loop <body = step (i, going, old) => (more, new, copy) {{
            more = {test} new = Add(old, old) copy = Identity(old)
        }}> ({count}, {condition}, x) }}"""
    numbers = {"two": np.int64(2), "five": np.int64(5), "yes": np.True_, "no": np.False_}
    return from_onnx(parse(graph, **{name: np.array(n) for name, n in numbers.items()}))


@pytest.mark.parametrize(
    ("count", "condition", "steps"),
    [("five", '""', 5), ("five", "yes", 3), ('""', "yes", 3), ("two", "yes", 2), ("two", "no", 0)],
)
def test_a_loop_ends_by_its_count_or_its_condition(count, condition, steps):
    x = floats(1, 3)
    olds = x * 2 ** np.arange(steps, dtype="float32")[:, None]
    assert_close(evaluate(doubling(count, condition), [x, np.int64(0)]), [x * 2**steps, olds])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("given", "yes"), "its trip count must be known"),
        (("five", "yes", "Less(i, given)"), "its condition must be known"),
        (('""', "yes", "Identity(going)"), "it must end within 512 steps"),
    ],
)
def test_a_loop_that_cannot_be_unrolled_is_refused(arguments, message):
    with pytest.raises(UsageError, match=f"Loop cannot be imported: it is unrolled, so {message}"):
        doubling(*arguments)


@pytest.mark.parametrize(
    ("op", "order"), [("RNN", [0]), ("GRU", [1, 0, 2]), ("LSTM", [0, 3, 1, 2])]
)
def test_sequences_of_different_lengths_in_both_directions(op, order):
    """Against PyTorch, whose gates are in another `order`. ONNX's reference ignores the lengths."""
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    layer = getattr(torch.nn, op)(2, 3, bidirectional=True).requires_grad_(False)

    def both(name):
        pair = np.stack([getattr(layer, f"{name}_l0{end}") for end in ("", "_reverse")])
        return pair.reshape(2, len(order), -1)[:, order].reshape(pair.shape)

    weights = {"w": both("weight_ih"), "r": both("weight_hh")}
    weights["bias"] = np.concatenate([both("bias_ih"), both("bias_hh")], 1)
    flag = ", linear_before_reset = 1" * (op == "GRU")
    graph = f"""g (float[3, b, 2] x, int32[b] lengths) => (y, h) {{
        y, h = {op} <hidden_size = 3, direction = "bidirectional"{flag}> (x, w, r, bias, lengths)
    }}"""
    x, lengths, packing = normal(3, 2, 2), np.array([3, 1], "int32"), torch.nn.utils.rnn
    packed, state = layer(packing.pack_padded_sequence(torch.from_numpy(x), lengths.tolist()))
    y = packing.pad_packed_sequence(packed)[0].numpy().reshape(3, 2, 2, 3).swapaxes(1, 2)
    h = (state[0] if op == "LSTM" else state).numpy()
    assert_close(evaluate(from_onnx(parse(graph, **weights)), [x, lengths]), [y, h])


def test_activations_take_their_parameters_in_turn_after_the_clip():
    graph = """g (float[1, 4, 1] x) => (y) {
        y = RNN <hidden_size = 1, direction = "bidirectional", clip = 3.0,
            activations = ["LeakyRelu", "HardSigmoid"], activation_alpha = [0.5, 0.125],
            activation_beta = [0.25]> (x, w, w) }"""
    mod = from_onnx(parse(graph, w=np.ones((2, 1, 1), "float32")))
    y = evaluate(mod, [floats(-8, -1, 2, 8).reshape(1, 4, 1)])
    assert y.reshape(2, 4).tolist() == [[-1.5, -0.5, 2, 3], [0, 0.125, 0.5, 0.625]]


def test_a_symbolic_length_is_refused():
    model = parse("g (float[n, 1, 1] x) => (y) { y = RNN(x, w, w) }", w=normal(1, 1, 1))
    with pytest.raises(UsageError, match=r"RNN .* the length of its sequence must be static"):
        from_onnx(model)


@pytest.mark.parametrize("is_centred", [0, 1])
def test_suppression_among_any_number_of_boxes(is_centred):
    graph = f"""g (float[b, n, 4] boxes, float[b, c, n] scores) => (y) {{
        y = NonMaxSuppression <center_point_box = {is_centred}> (boxes, scores, most, iou, least)
    }}"""
    model = parse(graph, most=ints(4), iou=floats(0.1), least=floats(-0.5))
    mod = from_onnx(model)
    for count in (12, 3):
        feeds = {"boxes": np.abs(normal(2, count, 4)), "scores": normal(2, 3, count)}
        expected = ReferenceEvaluator(model).run(None, feeds)
        assert_close([evaluate(mod, list(feeds.values()))], expected)


def test_with_no_threshold_even_the_lowest_score_counts():
    graph = "g (float[1, 2, 4] b, float[1, 1, 2] s) => (y) { y = NonMaxSuppression(b, s, k) }"
    inputs = [floats([[0, 0, 1, 1], [2, 2, 3, 3]]), floats([[1, -np.inf]])]
    assert evaluate(from_onnx(parse(graph, k=ints(5))), inputs)[:, 2].tolist() == [0, 1]


def test_determinants_need_pivots_and_may_be_zero():
    x = normal(3, 4, 4)
    x[0, 0, 0], x[1, :, 1] = 0, 0
    mod = from_onnx(parse("g (float[b, 4, 4] x) => (y) { y = Det(x) }"))
    assert_close([evaluate(mod, [x])], [np.linalg.det(x)])
