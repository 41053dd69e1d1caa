"""Each ONNX op, over its attributes and dtypes, is held to ONNX's reference.

It is the import that is under test, so the checker's reference stands in for the kernels.
"""

import itertools

import numpy as np
import pytest
from support.onnx_models import ReferenceEvaluator, floats, ints, onnx

from relax_fuse.checker.reference import evaluate
from relax_fuse.frontend.onnx import from_onnx

RNG = np.random.default_rng(0)
EDGES = floats(np.nan, np.inf, -np.inf, 0, 1, -1, 0.5, -1.5, 2.5, 1e-4, -8, 20, -20, 300, -6e4)
FINITE = EDGES[3:]
WHOLE = np.array([0, 1, -1, 2, -7, 100, -100], "int32")


def normal(*shape, dtype="float32", scale=2):
    return (scale * RNG.standard_normal(shape)).astype(dtype)


def case(op, data, *settings, opset=21, outputs=1, **attrs):
    """`data` is one operand or a list of them. `settings` follow it, and are always constants."""
    data = data if isinstance(data, list) else [data]
    return pytest.param(op, opset, data, settings, outputs, attrs, id=f"{op}-{data[0].dtype}")


def activations():
    for dtype in ("float16", "float32", "float64"):
        for op in ("Elu", "Selu", "Sign", "Relu", "LeakyRelu", "ThresholdedRelu", "Round"):
            yield case(op, EDGES.astype(dtype))
    for op in ("Mish", "Softplus", "Softsign", "HardSigmoid", "HardSwish", "Sigmoid"):
        yield case(op, FINITE.astype("float16"))
    for op in ("Log1p", "Expm1") * (onnx.defs.onnx_opset_version() >= 29):
        yield case(op, EDGES, opset=29)
    yield case("Shrink", WHOLE, bias=1.5, lambd=1.5)
    yield case("Shrink", FINITE, bias=1.0, lambd=-1.0)
    yield case("Clip", EDGES, opset=6, min=-1.0)
    yield case("Clip", FINITE.astype("float16"), opset=6, min=-1.0, max=2.0)
    yield case("Clip", WHOLE, np.int32(2), np.int32(1))
    yield case("PRelu", [np.tile(WHOLE, (2, 1)), WHOLE[1:3, None] * 3])
    for op in ("Softmax", "LogSoftmax"):
        yield case(op, normal(2, 3, 4), axis=1)


def arithmetic():
    for op in ("Add", "Div", "Max", "Min", "Less", "Equal", "Mod"):
        yield case(op, [WHOLE[:, None], np.array([[2, -2, 3]], "int32")])
    for op in ("Sub", "Div", "Pow", "Max", "Sum", "GreaterOrEqual"):
        yield case(op, [EDGES[:6, None], EDGES[None, :6]])
    for base, exponent in (("int32", "int64"), ("int64", "uint8"), ("int64", "float32")):
        yield case("Pow", [np.array([3, -1, 0], base), np.array([19, 33, 0], exponent)])
    for alpha, beta in ((2.0, 3.0), (0.5, 1.5)):
        operands = [RNG.integers(-9, 9, shape) for shape in ((3, 2), (3, 4), (1, 4))]
        yield case("Gemm", operands, transA=1, alpha=alpha, beta=beta)
    yield case("MatMul", [normal(2, 1, 2, 3), normal(3, 3, 4)])
    yield case("MatMul", [normal(3), normal(2, 3, 4)])
    for op in ("ReduceL1", "ReduceL2", "ReduceMax", "ReduceMean", "ReduceProd"):
        yield case(op, RNG.integers(1, 9, (3, 4), "int32"), ints(-1), keepdims=0)
    for op in ("ReduceL2", "ReduceLogSum"):
        yield case(op, np.abs(normal(2, 300, dtype="float16", scale=400)), ints(1))
    yield case("ArgMax", RNG.integers(0, 2, (4, 5)), axis=-1, select_last_index=1)
    yield case("TopK", normal(3, 6), ints(2), outputs=2, largest=0)
    yield case("CumSum", WHOLE, np.int64(-1), exclusive=1, reverse=1)
    pool = {
        "pool_int64s": [2, 0, 0, 1, 1, 1],
        "ngram_counts": [0, 2],
        "ngram_indexes": [3, 0, 1, 2],
    }
    pool |= {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 2}
    for mode, length in (("TFIDF", 9), ("IDF", 2)):
        tokens = RNG.integers(0, 3, (2, length), "int32")
        yield case("TfIdfVectorizer", tokens, mode=mode, weights=[0.5, 2.0, 3.0, 5.0], **pool)
    yield case("LpNormalization", normal(3, 4, dtype="float16", scale=200), axis=0)


def quantisation():
    halves = np.arange(-5, 6, dtype="float32")
    for dtype in ("uint8", "int8"):
        yield case("QuantizeLinear", halves, np.float32(2), np.array(3, dtype))
        codes, origins = RNG.integers(0, 99, (2, 3)).astype(dtype), np.array([3, 100], dtype)
        yield case("DequantizeLinear", codes, floats(0.1, 2), origins, axis=-2)
    scales, origins = np.abs(normal(2, 3)) / 9, np.ones((2, 3), "uint8")
    yield case("QuantizeLinear", normal(2, 6), scales, origins, block_size=2)
    image, filters = (
        RNG.integers(0, 99, (2, 2, 4), "uint8"),
        RNG.integers(0, 99, (3, 2, 2), "uint8"),
    )
    origin, origins = np.uint8(40), np.array([30, 50, 60], "uint8")
    # The reference has a scale for each filter only in two dimensions.
    operands = np.float32(0.5), origin, filters[..., None], floats(1, 2, 3), origins
    result = np.float32(37), np.uint8(128), np.array([900, 0, -900], "int32")
    yield case("QLinearConv", image[..., None], *operands, *result, pads=[1, 0, 0, 0])


def movements():
    x = normal(3, 4)
    for start, end, step in itertools.product((-2, 9), (-(2**63), -1, 9), (2, -3)):
        yield case("Slice", x, ints(start), ints(end), ints(-1), ints(step))
    yield case("Slice", x, opset=9, starts=[1], ends=[-1])
    yield case("Expand", normal(3, 1), ints(2, 1, 4))
    yield case("Flatten", normal(2, 3, 4), axis=-1)
    yield case("Squeeze", normal(1, 3, 1), ints(-1))
    yield case("Unsqueeze", x, ints(-1, 0))
    yield case("Split", x, ints(1, 0, 3), outputs=3, axis=1)
    yield case("Split", x, ints(3))
    yield case("Concat", [x, normal(3, 1)], axis=-1)
    yield case("Trilu", EDGES[:12].reshape(3, 4), np.int64(-1), upper=0)
    for data in (WHOLE.reshape(7, 1), EDGES[:0], np.array([[True, False], [True, True]])):
        yield case("NonZero", data)
    yield case("Compress", [x, np.array([False, True, True])], axis=-1)
    yield case("Unique", floats([2, np.nan, -1], [2, 0, np.nan]), outputs=4)
    yield case("Trilu", [x, np.array(1)])
    yield case("EyeLike", x, k=-1, dtype=onnx.TensorProto.INT32)
    yield case("Pad", x, ints(1, 2, 2, 0), mode="wrap")
    yield case("SpaceToDepth", normal(2, 2, 4, 2), blocksize=2)
    yield case("ReverseSequence", [normal(3, 4, 2), ints(4, 1, 2)], batch_axis=0, time_axis=1)
    yield case("Gather", [x, ints([-4, 3], [0, -1])], axis=-1)
    yield case("GatherElements", [x, RNG.integers(-4, 4, (3, 5))], axis=1)
    yield case("GatherND", normal(2, 3, 4), RNG.integers(-3, 3, (2, 5, 1)), batch_dims=1)
    for reduction in ("none", "add", "max"):
        operands = [x, ints([-1, 0], [2, -3]), normal(2, 2)]
        yield case("ScatterElements", operands, axis=1, reduction=reduction)
        yield case("ScatterND", x, ints([-1], [0]), normal(2, 4), reduction=reduction)


def windows():
    half = normal(2, 2, 3, 3, dtype="float16", scale=200)
    yield case("InstanceNormalization", half, *normal(2, 2, dtype="float16"))
    yield case("LayerNormalization", normal(2, 3), normal(3), normal(1))
    yield case("LpPool", half, kernel_shape=[2, 2])
    # The reference steps through as many channels as there are images.
    yield case("LRN", normal(4, 4, 1, 2, dtype="float64", scale=99), size=2)
    yield case("Conv", normal(1, 2, 5), normal(3, 2, 2), auto_pad="SAME_LOWER")
    geometry = {"strides": [2, 1], "pads": [1, 0, 0, 1]}
    yield case("Col2Im", normal(2, 8, 4), ints(4, 3), ints(2, 2), dilations=[1, 2], **geometry)
    sources = ("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel")
    roundings = ("round_prefer_floor", "ceil", "round_prefer_ceil", "floor")
    for source, rounding in zip(sources, roundings, strict=True):
        attrs = {"coordinate_transformation_mode": source, "nearest_mode": rounding}
        yield case("Resize", normal(1, 1, 4, 6), None, None, ints(1, 1, 3, 12), **attrs)


def model_of(op, opset, data, settings, outputs, attrs, form):
    helper, operands = onnx.helper, [*data, *settings]
    names = ["" if x is None else f"x{at}" for at, x in enumerate(operands)]
    given = {} if form == "constant" else dict(zip(names, data, strict=False))
    inputs = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(x.dtype),
            [None] * x.ndim if form == "symbolic" else x.shape,
        )
        for name, x in given.items()
    ]
    weights = [
        onnx.numpy_helper.from_array(np.asarray(x), name)
        for name, x in zip(names, operands, strict=True)
        if name and name not in given
    ]
    results = [onnx.ValueInfoProto(name=f"y{at}") for at in range(outputs)]
    node = helper.make_node(op, names, [result.name for result in results], **attrs)
    graph = helper.make_graph([node], op, inputs, results, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)]), given


def widened(operands):
    """The reference rounds halves between the steps of an op."""
    return [x if x is None or x.dtype != "float16" else x.astype("float32") for x in operands]


@pytest.mark.parametrize(
    ("op", "opset", "data", "settings", "outputs", "attrs"),
    [*activations(), *arithmetic(), *quantisation(), *movements(), *windows()],
)
def test_an_op_gives_what_onnx_does(op, opset, data, settings, outputs, attrs):
    model, feeds = model_of(op, opset, widened(data), widened(settings), outputs, attrs, "static")
    with np.errstate(all="ignore"):
        expected = ReferenceEvaluator(model).run(None, feeds)
    rtol, atol = 1e-5, 1e-6
    if data[0].dtype == "float16":
        expected, rtol = [x.astype("float16") for x in expected], 2**-10
    for form in ("static", "symbolic", "constant"):
        model, feeds = model_of(op, opset, data, settings, outputs, attrs, form)
        with np.errstate(all="ignore"):
            results = evaluate(from_onnx(model), list(feeds.values()))
        for actual, exact in zip(results if outputs > 1 else [results], expected, strict=True):
            tolerances = (rtol, atol) if exact.dtype.kind == "f" else (0, 0)
            np.testing.assert_allclose(actual, exact, *tolerances, err_msg=form, strict=True)


@pytest.mark.parametrize("form", ["static", "symbolic", "constant"])
def test_negative_pads_crop_before_the_others_wrap(form):
    """ONNX's reference refuses them before its release 1.24."""
    x = np.arange(12, dtype="float32").reshape(3, 4)
    model, feeds = model_of("Pad", 21, [x], [ints(-1, 2, 2, -1)], 1, {"mode": "wrap"}, form)
    actual = evaluate(from_onnx(model), list(feeds.values()))
    np.testing.assert_array_equal(actual, np.pad(x[1:, :-1], [(0, 2), (2, 0)], "wrap"), strict=True)
