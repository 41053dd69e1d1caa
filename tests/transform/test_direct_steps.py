"""A step of decoding through TVM's `PagedKVCache` is one CUDA graph, whatever its lengths."""

import numpy as np
import pytest
import tvm
from support.cuda_graphs import with_graphs
from support.paged_cache import LLAMA3, Compared, Session, cached_attention, machine, without_spares
from tvm import relax, tirx
from tvm_ffi import Shape

from relax_fuse import explain, get_pipeline
from relax_fuse.bench.decoders import Decoder
from relax_fuse.bench.paged_llama import paged_llama, with_a_graph_for_each_batch
from relax_fuse.target.options import resolve_target
from relax_fuse.transform.kv_cache.direct_steps import AddDirectSteps
from relax_fuse.transform.kv_cache.eligibility import ATTEND

TARGET = resolve_target(None)


def build(device, spares=("tree", "sliding"), **changes):
    mod = without_spares(cached_attention(TARGET, decodes=True, **changes), spares)
    return with_graphs(mod, TARGET, device, sm_count=6)


@pytest.fixture(scope="module")
def built(device):
    return build(device)


def decode(model, graphs, sequences, *, replays=1):
    before = graphs and graphs.runs
    model.step(dict.fromkeys(sequences, 1), function="decode")
    assert graphs is None or graphs.runs - before == replays


def test_one_graph_serves_all_lengths_of_a_batch(built):
    *machine, graphs = built
    model, before = Compared(machine), graphs and len(graphs.captured)
    model.step({0: 125, 1: 14, 2: 63})
    for _ in range(5):
        decode(model, graphs, [2, 0, 1])
    model.step({1: 200, 3: 16})
    decode(model, graphs, [1, 3, 0])
    decode(model, graphs, [4, 2, 3])
    # What a replay wrote is there for the runtime's own kernels.
    model.step({0: 2, 4: 3})
    decode(model, graphs, [0])
    assert graphs is None or len(graphs.captured) - before == 2


def test_sequences_that_share_a_prefix_or_none(built):
    *machine, graphs = built
    model = Compared(machine)
    model.step({0: 48, 5: 20})
    for child, length in ((1, 48), (2, 32), (3, 21), (4, 7)):
        model.fork(0, child, length)
    for _ in range(2):
        decode(model, graphs, range(6))
    model.step({1: 40})
    model.fork(1, 6, 85)
    decode(model, graphs, [6, 5, 1])


def test_each_cache_has_its_own_graph_and_a_nan_stays_in_its_sequence(built):
    *machine, graphs = built
    models = [Compared(machine) for _ in range(2)]
    for length, model in enumerate(models, 17):
        model.step({0: length, 1: 30}, poisoned=[1])
        model.session.remove_sequence(1)
    for model in models * 2:
        decode(model, graphs, [0, 2])


def test_any_other_step_goes_layer_by_layer(built):
    *machine, graphs = built
    model, before = Compared(machine), graphs and graphs.runs
    model.step({0: 32})
    model.step({0: 2, 1: 1}, function="decode")
    # So many readers of one prefix get the kernel for prefills.
    for child in range(2, 36):
        model.fork(0, child, 32)
    model.step(dict.fromkeys(range(2, 36), 1), function="decode")
    assert graphs is None or graphs.runs == before


def test_a_batch_may_have_more_rows_than_sequences(built):
    vm, memory, _ = built
    session, qkv = Session(vm, memory), np.ones((3, 1, 8, 64), "float16")
    session.add_sequence(0)
    session.begin_forward(Shape([0]), Shape([1]))
    result = vm["decode"](tvm.runtime.tensor(qkv, memory), session.cache).numpy()
    assert (result[0] == 1).all()


@pytest.mark.slow
@pytest.mark.parametrize("answers", [False, True])
def test_a_cache_from_another_module_keeps_its_own_rotation(built, device, answers):
    mod = without_spares(cached_attention(TARGET, decodes=True, rope_mode=1))
    other = with_graphs(mod, TARGET, device)[:2] if answers else machine(mod, TARGET, device)
    sessions = Session(*other), Session(*other)
    sessions[1].vm = built[0]
    np.testing.assert_array_equal(generated(sessions[0], "attend"), generated(sessions[1]))


def generated(session, function="decode"):
    random = np.random.default_rng(0)
    results = []
    for sequence in range(2):
        session.add_sequence(sequence)
    for length in (15, 1, 1, 1):
        tokens = random.standard_normal((2, length, 8, 64)).astype("float16")
        results += session.attend(
            dict(enumerate(tokens)), function if length == 1 else "attend"
        ).values()
    return np.concatenate(results)


ROTATIONS = {
    "half of a head": {"rotary_dim": 32},
    "neighbours": {"rope_scaling": {"rope_type": "gptj"}},
    "llama3": {"rope_scaling": LLAMA3},
}


@pytest.mark.parametrize(
    "rotation",
    [pytest.param(x, marks=[pytest.mark.slow] * bool(at)) for at, x in enumerate(ROTATIONS)],
)
def test_it_rotates_as_the_cache_does(device, rotation):
    *machine, graphs = build(device, rope_mode=1, **ROTATIONS[rotation])
    direct, by_layers = Session(*machine), Session(*machine)
    before = graphs and graphs.runs
    np.testing.assert_allclose(generated(direct), generated(by_layers, "attend"), atol=4e-3)
    assert graphs is None or graphs.runs - before == 3


@pytest.mark.slow
def test_a_layer_with_a_sliding_window(device):
    layers = {"attn_kind": ["mha_sliding", "mha"], "layer_partition": relax.ShapeExpr([0, 2])}
    *machine, graphs = build(device, ["tree"], **layers, layer_sliding_window_size=40)
    model = Compared(machine, window=40)
    model.step({0: 38, 1: 9})
    model.step({0: 1, 1: 180})
    for _ in range(3):
        decode(model, graphs, [0, 1])
    model.fork(1, 2, 170)
    decode(model, graphs, [0, 1, 2])


@pytest.mark.slow
@pytest.mark.parametrize("rope_mode", [0, 1])
def test_a_cache_whose_sequences_may_slide_goes_layer_by_layer(device, rope_mode):
    slides = {"support_sliding_window": lambda batch: batch % 2, "rope_mode": rope_mode}
    *machine, graphs = build(device, ["tree"], **slides)
    results = []
    for batch, replays in ((8, 3), (9, 0)):
        session = Session(*machine, batch)
        before = graphs and graphs.runs
        results.append(generated(session))
        assert graphs is None or graphs.runs - before == replays
    np.testing.assert_allclose(*results, atol=4e-3)


@pytest.mark.slow
@pytest.mark.parametrize("is_int4", [False, True])
def test_a_layer_is_five_kernels_and_the_merge(is_int4):
    mod, _ = paged_llama(Decoder(16, 3, 4096, 14336, 32000, is_int4=is_int4), TARGET)
    report = explain(AddDirectSteps(TARGET)(without_spares(mod)), TARGET)
    assert not report.of("prefill_in_one_graph").kernels
    for function in ("decode", "batch_decode"):
        kinds = [kernel.kind for kernel in report.of(f"{function}_in_one_graph").kernels]
        assert np.diff([at for at, x in enumerate(kinds) if x == "attention"]).tolist() == [5, 5]


def attend(builder, cache, qkv, layer=0):
    arguments = [cache, relax.prim_value(layer), relax.prim_value(0.2), qkv]
    result = relax.TensorType([qkv.ty.shape[0], 4, 64], "float16")
    return builder.emit(relax.call_dps_packed(ATTEND, arguments, result))


def twice(builder, x, cache):
    return attend(builder, cache, x), attend(builder, cache, builder.emit(relax.op.add(x, x)))


def logged(builder, x, cache):
    builder.emit(relax.op.print(x, format="{}"))
    return attend(builder, cache, x)


def recast(builder, x, cache):
    return attend(
        builder, cache, builder.match_cast(x, relax.TensorType([BATCH, 8, 64], "float16"))
    )


BATCH = tirx.Var("batch", "int64")
STEPS = {
    "nested": (
        [1, 8, 64],
        lambda b, x, cache: ((attend(b, cache, x), cache), x, relax.ShapeExpr([3])),
    ),
    "shapeless": (
        None,
        lambda b, x, cache: attend(b, cache, b.emit(relax.op.reshape(x, [1, 8, 64]))),
    ),
    "twice": ([1, 8, 64], twice),
    "logged": ([1, 8, 64], logged),
    "recast": (None, recast),
}


@pytest.mark.slow
def test_steps_that_are_written_by_hand_compile_and_the_log_says_which_have_no_twin(caplog):
    builder = relax.BlockBuilder(without_spares(cached_attention(TARGET)))
    for name, (shape, body) in STEPS.items():
        ty = relax.TensorType(shape, "float16", ndim=-1 if shape else 3 + (name == "shapeless"))
        params = [relax.Var("x", ty), relax.Var("cache", relax.AnyType())]
        with builder.function(name, params, pure=name != "logged"):
            step = builder.emit_func_output(body(builder, *params))
        builder.update_func(step, with_a_graph_for_each_batch(builder.get()[step], 8))
    with caplog.at_level("INFO", "relax_fuse"):
        lowered = get_pipeline(TARGET, cuda_graph=True)(builder.get())
    names = {var.name_hint for var in lowered.functions}
    assert {name for name in STEPS if f"{name}_in_one_graph" in names} == {"nested", "shapeless"}
    for reason in (
        "attended to twice",
        "an impure call",
        "capture_symbolic_vars",
        "several tokens",
    ):
        assert reason in caplog.text
