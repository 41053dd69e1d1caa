"""The sizes of an ONNX model: its dimensions, slices and branches."""

import numpy as np
import pytest
from support.graphs import uniform
from support.onnx_models import floats, ints, parse

from relax_fuse.checker.reference import evaluate
from relax_fuse.checker.shapes import symbol_names, trial_sizes
from relax_fuse.frontend.onnx import from_onnx
from relax_fuse.runner import build


def test_a_dimension_is_a_name_or_a_size_of_its_own():
    declared = ["past", "past + 1", "past-1", "2*past", "past", "?", None, -1, 0]
    model = parse("g (float[] x) => (float[] y) { y = Relu(x) }")
    for size in declared:
        dim = model.graph.input[0].type.tensor_type.shape.dim.add()
        if size is not None:
            setattr(dim, "dim_param" if isinstance(size, str) else "dim_value", size)
    mod = from_onnx(model)
    assert symbol_names(mod) == ["past", "past_1", "past_1_1", "size_2_past", "x_5", "x_6", "x_7"]
    shape = mod["main"].params[0].ty.shape
    assert shape[0].same_as(shape[4]) and shape[8] == 0


def test_sizes_that_must_agree_are_matched_or_broadcast(device):
    graph = """g (float[?, ?] x, float[?, ?] z) => (float[] sum, float[] product, float[] both) {
        once = Add(x, z)
        sum = Add(once, x)
        product = MatMul(x, w)
        both = Concat <axis = 0> (x, z)
    }"""
    program = build(from_onnx(parse(graph, w=(w := uniform(4, 2)))), device=device)
    for rows in ((3, 3), (3, 1), (1, 2), (0, 0)):
        x, z = uniform(rows[0], 4), uniform(rows[1], 4) + 1
        expected = x + z + x, x @ w, np.concatenate([x, z])
        for actual, exact in zip(program(x, z), expected, strict=True):
            np.testing.assert_allclose(actual, exact, 1e-6, 1e-6, strict=True)
    with pytest.raises(ValueError, match="for Add to broadcast"):
        program(uniform(3, 4), uniform(2, 4))
    with pytest.raises(ValueError, match="axis 1 of input x must be 4, for MatMul"):
        program(uniform(3, 5), uniform(3, 5))


def test_a_mask_as_long_as_the_past_and_the_present_together(device):
    graph = """g (float[past] old, float[length] new, float[total] mask) => (float[] y) {
        keys = Concat <axis = 0> (old, new)
        y = Mul(keys, mask)
    }"""
    program = build(from_onnx(parse(graph)), device=device)
    assert program(floats(1, 2), floats(3), floats(1, 0, 2)).tolist() == [1, 0, 6]


def test_an_expand_of_a_symbolic_size_that_turns_out_to_be_one():
    graph = "g (float[m] x, float[n] z) => (y) { shape = Shape(z) y = Expand(x, shape) }"
    mod = from_onnx(parse(graph))
    for m, n in ((1, 3), (3, 1), (3, 3)):
        expected = np.broadcast_to(x := uniform(m), 3)
        np.testing.assert_array_equal(evaluate(mod, [x, uniform(n)]), expected, strict=True)


def test_lengths_that_follow_from_data_leave_their_tensors_to_kernels(device):
    graph = """g (float[n] x) => (places, y) {
        places = NonZero(x) flat = Squeeze(places, zero) kept = Gather(x, flat) y = Neg(kept) }"""
    mod = from_onnx(parse(graph, zero=ints(0)))
    assert "nonzero" not in mod.script()  # Its result would stay on the host.
    program = build(mod, device=device)
    for x in (floats(0, 3, 0, -1), floats(0, 0), floats()):
        places, y = program(x)
        assert places.tolist() == [np.flatnonzero(x).tolist()] and y.tolist() == list(-x[x != 0])


def test_a_reshape_to_six_symbolic_sizes(device):
    graph = "g (float[6] x, float[a, b, c, d, e, f] z) => (y) { s = Shape(z) y = Reshape(x, s) }"
    x, z = uniform(6), uniform(1, 2, 1, 3, 1, 1)
    y = build(from_onnx(parse(graph)), device=device)(x, z)
    np.testing.assert_array_equal(y, x.reshape(z.shape), strict=True)


def test_a_reshape_keeps_every_element(device):
    graph = "g (float[n] x) => (float[] y) { y = Reshape(x, pairs) }"
    program = build(from_onnx(parse(graph, pairs=ints(-1, 2))), device=device)
    assert program(floats(1, 2)).tolist() == [[1, 2]]
    with pytest.raises(ValueError, match="for Reshape to keep every element"):
        program(floats(1, 2, 3))


def test_a_slice_is_cut_to_its_axis(device):
    graph = """g (float[m] x, float[n] z)
        => (float[] head, float[] tail, float[] either, float[] back, float[] first) {
        n = Shape(z)
        minus_n = Neg(n)
        n_less_3 = Sub(n, three)
        head = Slice(x, zero, n)
        tail = Slice(x, minus_n, most)
        either = Slice(x, zero, n_less_3)
        back = Slice(x, n, least, zero, minus_two)
        first = Slice(x, far, least, zero, minus_two)
    }"""
    numbers = {"zero": 0, "three": 3, "minus_two": -2, "far": -99, "least": -(2**63)}
    weights = {name: ints(n) for name, n in (numbers | {"most": 2**63 - 1}).items()}
    program = build(from_onnx(parse(graph, **weights)), device=device)
    for m, n in ((5, 2), (5, 9), (4, 0), (0, 2)):
        x = uniform(m)
        expected = x[:n], x[-n:], x[: n - 3], x[n::-2], x[:1]
        for actual, exact in zip(program(x, uniform(n)), expected, strict=True):
            np.testing.assert_array_equal(actual, exact, strict=True)


def test_a_folded_slice_goes_back_from_the_first_element():
    graph = "g () => (int64[] y) { y = Slice(x, far, far, zero, back) }"
    weights = {"x": ints(7, 8), "far": ints(-9), "zero": ints(0), "back": ints(-1)}
    assert evaluate(from_onnx(parse(graph, **weights)), []).tolist() == [7]


def test_bounds_and_shapes_may_be_data(device):
    graph = """g (float[3, 1] x, int64[1] start, int64[2] shape) => (float[] cut, float[] wide) {
        piece = Slice(x, start, least, zero, back)
        cut = Neg(piece)
        wide = Expand(x, shape)
    }"""
    model = parse(graph, least=ints(-(2**63)), zero=ints(0), back=ints(-1))
    cut, wide = build(from_onnx(model), device=device)(floats([1], [2], [3]), ints(-9), ints(1, 2))
    assert (cut.tolist(), wide.tolist()) == ([[-1]], [[1, 1], [2, 2], [3, 3]])


@pytest.mark.parametrize("choice", ["is_long", "flag"])
def test_a_branch_that_does_not_run_sets_no_limit(device, choice):
    graph = f"""g (float[n] x, bool flag) => (float[] y) {{
        n = Shape(x)
        is_long = Greater(n, four)
        chosen = If ({choice}) <
            then_branch = long () => (float[] twice) {{ twice = Concat <axis = 0> (x, x) }},
            else_branch = short () => (float[] sum) {{
                used = Slice(table, zero, n)
                sum = Add(x, used)
            }}
        >
        y = Neg(chosen)
    }}"""
    model = parse(graph, four=ints(4), zero=ints(0), table=floats(1, 2, 3, 4))
    program = build(from_onnx(model), device=device)
    assert program(np.ones(6, "float32"), np.array(True)).tolist() == [-1] * 12
    assert program(floats(1, 1), np.array(False)).tolist() == [-2, -3]
    if choice == "flag":
        assert trial_sizes(from_onnx(model))[-1] == {"n": 1, "flag": False}
        with pytest.raises(ValueError, match="axis 0 of input x must be at most 4"):
            program(np.ones(6, "float32"), np.array(False))


def test_a_bad_constant_index_is_an_error_only_if_its_branch_runs():
    graph = """g (float[2] x, bool flag) => (float[] y) {
        y = If (flag) <
            then_branch = beyond () => (float[] a) { a = Gather(table, seven) },
            else_branch = within () => (float[] b) { b = Neg(x) }
        >
    }"""
    model = parse(graph, table=floats(1, 2, 3), seven=ints(7))
    program = build(from_onnx(model), device="emulator")
    assert program(floats(1, 2), np.array(False)).tolist() == [-1, -2]
    with pytest.raises(RuntimeError, match="index 7 is out of range for an axis of 3"):
        program(floats(1, 2), np.array(True))


def test_a_branch_that_cannot_run_is_not_imported():
    graph = """g (float[2] x) => (float[] y) {
        y = If (no) <
            then_branch = beyond () => (float[] a) { a = Gather(x, seven) },
            else_branch = within () => (float[] b) { b = Neg(x) }
        >
    }"""
    mod = from_onnx(parse(graph, no=np.array(False), seven=ints(7)))
    assert evaluate(mod, [floats(1, 2)]).tolist() == [-1, -2]
