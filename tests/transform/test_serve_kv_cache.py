"""Our kernels serve TVM's `PagedKVCache`, as its own runtime calls them."""

import numpy as np
import pytest
import tvm_ffi
from support.paged_cache import (
    LLAMA3,
    Compared,
    Session,
    builtin,
    cached_attention,
    machine,
    without_spares,
)
from support.targets import target_for
from tvm import relax, tirx

from relax_fuse import explain
from relax_fuse.target.options import resolve_target

TARGET = resolve_target(None)
SERVED = {"batch_prefill_ragged_kv", "batch_prefill_paged_kv", "batch_decode_paged_kv"}


def served(report):
    return {kernel.ops[0] for kernel in report.others if kernel.kind == "attention"}


def reasons(report):
    return {each.ops[0]: each.reason for each in report.of("create_cache").declined}


@pytest.fixture(scope="module")
def mod():
    return cached_attention(TARGET, rope_scaling=LLAMA3)


@pytest.fixture(scope="module")
def built(mod, device):
    # With so few SMs, one sequence has its keys split and several do not.
    return machine(without_spares(mod), TARGET, device, sm_count=6)


def prompts_then_tokens(model):
    model.step({0: 150, 1: 1, 2: 64, 3: 17})
    model.step({0: 1})
    model.step({3: 1, 0: 1, 2: 1, 1: 1})
    model.step({0: 3})
    model.step({2: 70, 4: 5, 0: 2})


def test_prompts_tokens_and_later_chunks(built):
    prompts_then_tokens(Compared(built))


def test_sequences_that_share_a_prefix(built):
    model = Compared(built)
    model.step({0: 50})
    for child, length in ((1, 50), (2, 32), (3, 21)):
        model.fork(0, child, length)
    model.step(dict.fromkeys(range(4), 1))
    model.step({1: 20, 2: 1, 5: 3})


def test_a_nan_stays_within_its_sequence(built):
    model = Compared(built)
    model.step({0: 9, 1: 40, 2: 9}, poisoned=[1])
    model.step({0: 1, 1: 1, 2: 1})
    # Its pages are handed out again, with what they held.
    model.session.remove_sequence(1)
    model.step({3: 3})
    model.step({3: 1})
    model.step({3: 2, 0: 2})


def test_a_function_that_differs_from_tvms_is_kept_and_the_append_has_threads(mod):
    def doubled(store):
        is_lse = store.buffer.name == "lse"
        return tirx.BufferStore(store.buffer, store.value * 2, store.indices) if is_lse else store

    changed, name = mod.clone(), "batch_decode_paged_kv"
    changed[name] = tvm_ffi.structural_map(mod[name], (tirx.BufferStore, doubled))
    report = explain(changed, TARGET)
    assert served(report) == SERVED - {name}
    assert "not the function that TVM builds" in reasons(report)[name]
    assert "fused_batch_prefill_ragged_kv" in str(report)
    notes = {kernel.name: kernel.schedules for kernel in report.others}
    assert notes["tir_kv_cache_transpose_append"] == ("a thread for each global_pos, h, f",)
    assert notes["fused_rope"] == ("a thread for each iters_0, iters_1, iters_2",)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"rope_mode": 2}, "rotate each key"),
        ({"dtype": "float32"}, "no tensor cores"),
    ],
)
def test_what_we_cannot_serve_is_kept_and_explained(changes, reason):
    report = explain(cached_attention(TARGET, **changes), TARGET)
    assert not served(report)
    assert {name for name, why in reasons(report).items() if reason in why} == SERVED


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "sizes"),
    [
        ("sm_80", {}),
        ("sm_90a", {"heads": 7, "kv_heads": 1, "depth": 128, "dtype": "bfloat16"}),
        ("sm_90a", {"heads": 2, "kv_heads": 2, "depth": 96}),
    ],
    ids=str,
)
def test_other_heads_and_gpus(arch, sizes, device):
    target = target_for(arch, device)
    mod = cached_attention(target, **sizes)
    assert served(explain(mod, target)) == SERVED
    prompts_then_tokens(Compared(machine(without_spares(mod), target, device, sm_count=6), **sizes))


@pytest.mark.slow
def test_a_layer_with_a_sliding_window(device):
    # The cache insists on a layer with no window too.
    layers = {"attn_kind": ["mha_sliding", "mha"], "layer_partition": relax.ShapeExpr([0, 2])}
    mod = cached_attention(TARGET, **layers, layer_sliding_window_size=40)
    mod = without_spares(mod, ["tree"])
    assert len(served(explain(mod, TARGET))) == 5
    model = Compared(machine(mod, TARGET, device, sm_count=6), window=40)
    for gains in ({0: 35, 1: 9}, {0: 30, 1: 2}, {0: 1, 1: 1}, {0: 37}, {0: 1}):
        model.step(gains)
    # TVM's own kernels get all of these wrong: a chunk longer than the window, and shared prefixes.
    model.step({2: 200, 1: 50})
    for parent, child, length in ((2, 3, 200), (2, 4, 170), (1, 5, 16), (1, 6, 35)):
        model.fork(parent, child, length)
    model.step(dict.fromkeys(range(7), 1))
    model.step({2: 3, 3: 45, 4: 9, 5: 60, 6: 2})
    for child in range(7, 41):
        model.fork(0, child, 64 + child % 3)
    model.step(dict.fromkeys(range(7, 41), 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"support_sliding_window": 1},
        # The runtime then rotates keys as it attends, whatever mode was asked for.
        {"support_sliding_window": 1, "rope_mode": 1},
        {"support_sliding_window": lambda batch: batch % 2, "rope_mode": 1},
    ],
)
def test_a_sliding_sequence_with_a_sink_agrees_with_tvms_own_kernels(device, changes):
    mod, results = without_spares(cached_attention(TARGET, **changes), ["tree"]), []
    for fuse in (True, False):
        session = Session(*machine(mod, TARGET, device, fuse=fuse), batch=9)
        random = np.random.default_rng(0)
        session.add_sequence(0)
        builtin("attention_kv_cache_enable_sliding_window_for_seq")(session.cache, 0, 30, 4)
        steps = (random.standard_normal((n, 8, 64)).astype("float16") for n in (25, 20, 1, 9, 1))
        results.append(np.concatenate([session.attend({0: qkv})[0] for qkv in steps]))
    np.testing.assert_allclose(*results, atol=4e-3)


@pytest.mark.slow
def test_each_cache_has_its_own_layers_windowed(device):
    def with_layers(*kinds):
        layers = {"attn_kind": list(kinds), "layer_partition": relax.ShapeExpr([0, 2])}
        return without_spares(
            cached_attention(TARGET, **layers, layer_sliding_window_size=8), ["tree"]
        )

    def windowing_the_first(kinds):
        return relax.ShapeExpr([3, 0]) if [str(x) for x in kinds.values] == plain else kinds

    mod, plain = with_layers("mha", "mha_sliding"), ["T.int64(0)", "T.int64(3)"]
    other = relax.utils.copy_with_new_vars(mod["create_cache"]).with_attr("global_symbol", "other")
    mod["other"] = tvm_ffi.structural_map(other, (relax.ShapeExpr, windowing_the_first))
    vm, memory = machine(mod, TARGET, device)
    Compared((vm, memory)).step({0: 20})
    Compared(({"create_cache": vm["other"], "attend": vm["attend"]}, memory), window=8).step(
        {0: 20}
    )
