"""Our kernels serve TVM's `PagedKVCache`, as its own runtime calls them."""

import numpy as np
import pytest
import tvm_ffi
from support.paged_cache import SCALE, Session, builtin, cached_attention, machine, without_spares
from support.targets import target_for
from tvm import relax, tirx

from relax_fuse import explain
from relax_fuse.target.options import resolve_target

TARGET = resolve_target(None)
SERVED = {"batch_prefill_ragged_kv", "batch_prefill_paged_kv", "batch_decode_paged_kv"}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


class Compared:
    """Holds each step of a session against attention in float64 over the sequence's history."""

    def __init__(self, built, heads=4, kv_heads=2, depth=64, dtype="float16", window=None):
        self.session, self.history = Session(*built), {}
        self.heads, self.shape, self.dtype = heads, (heads + 2 * kv_heads, depth), dtype
        self.window, self.random = window, np.random.default_rng(0)

    def fork(self, parent, child, length):
        self.session.fork_sequence(parent, child, length)
        self.history[child] = self.history[parent][:length]

    def step(self, gains, poisoned=()):
        tokens = {}
        for sequence, gain in gains.items():
            if sequence not in self.history:
                self.session.add_sequence(sequence)
            new = self.random.standard_normal((gain, *self.shape)).astype(self.dtype)
            tokens[sequence] = new = np.full_like(new, np.nan) if sequence in poisoned else new
            self.history[sequence] = np.concatenate([self.history.get(sequence, new[:0]), new])
        # The weights are rounded, then each part of the result, and then their merge.
        tolerance = 4e-3 if self.dtype == "float16" else 3e-2
        for sequence, result in self.session.attend(tokens).items():
            expected = self._attention(self.history[sequence].astype("float64"), gains[sequence])
            np.testing.assert_allclose(result.astype("float64"), expected, atol=tolerance)

    def _attention(self, qkv, gain):
        q, (k, v) = qkv[-gain:, : self.heads], np.split(qkv[:, self.heads :], 2, axis=1)
        k, v = (x.repeat(self.heads // x.shape[1], axis=1) for x in (k, v))
        age = np.arange(len(qkv) - gain, len(qkv))[:, None] - np.arange(len(qkv))
        is_seen = (age >= 0) & (age < (self.window or len(qkv)))
        weights = np.where(is_seen, np.exp(np.einsum("qhd,khd->hqk", q, k) * SCALE), 0)
        return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v)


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


@pytest.mark.slow
def test_a_sliding_sequence_with_a_sink_agrees_with_tvms_own_kernels(device):
    mod, results = without_spares(cached_attention(TARGET, support_sliding_window=1), ["tree"]), []
    for fuse in (True, False):
        session = Session(*machine(mod, TARGET, device, fuse=fuse))
        random = np.random.default_rng(0)
        session.add_sequence(0)
        builtin("attention_kv_cache_enable_sliding_window_for_seq")(session.cache, 0, 30, 4)
        steps = (random.standard_normal((n, 8, 64)).astype("float16") for n in (25, 20, 1, 9, 1))
        results.append(np.concatenate([session.attend({0: qkv})[0] for qkv in steps]))
    np.testing.assert_allclose(*results, atol=4e-3)
