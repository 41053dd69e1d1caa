"""A model that is nothing but attention through TVM's `PagedKVCache`, and a driver for it."""

from inspect import isfunction

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.relax.frontend import nn
from tvm.relax.frontend.nn.llm.kv_cache import PagedKVCache
from tvm_ffi import Shape

from relax_fuse import emulator, get_pipeline
from relax_fuse.bench.paged_llama import CACHE_SPEC, new_cache, with_a_graph_for_each_batch

PLAIN = {"$": {"param_mode": "none", "effect_mode": "none"}}
SCALE = 0.2
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


class _Attention(nn.Module):
    def __init__(self, target, sizes, changes):
        self.target, self.sizes, self.changes = target, sizes, changes

    def attend(self, qkv, cache):
        return cache.attention_with_fused_qkv(0, qkv, self.sizes[0], sm_scale=SCALE)

    def decode(self, qkv, cache):
        return self.attend(qkv, cache)

    def create_cache(self, batch, total, chunk, page):
        changes = {name: x(batch) if isfunction(x) else x for name, x in self.changes.items()}
        return new_cache((batch, total, chunk, page), self.target, 1, *self.sizes, **changes)


def cached_attention(target, heads=4, kv_heads=2, depth=64, decodes=False, **changes):
    """`changes` are to the cache's arguments, and may be functions of its batch. By default it
    rotates nothing.

    If it `decodes`, it also has a function of that name, for batches that graphs may capture.
    """
    changes = {"rope_mode": 0, "dtype": "float16", **changes}
    qkv = nn.spec.Tensor([1, "tokens", heads + 2 * kv_heads, depth], changes["dtype"])
    spec = {
        "attend": {"qkv": qkv, "cache": nn.spec.Object(object_type=PagedKVCache), **PLAIN},
        "create_cache": dict(CACHE_SPEC),
    }
    if decodes:
        batch = nn.spec.Tensor(["batch", 1, *qkv.shape[2:]], changes["dtype"])
        spec["decode"] = {**spec["attend"], "qkv": batch}
    model = _Attention(target, (heads, kv_heads, depth), changes)
    mod = model.export_tvm(spec=nn.spec.ModuleSpec.from_raw(spec, model))[0]
    if decodes:
        mod["decode"] = with_a_graph_for_each_batch(mod["decode"], 64)
    return mod


def without_spares(mod, spares=("tree", "sliding")):
    """Drops kernels of TVM's that will not be called, as they are slow to compile, and lets the
    others go once they are replaced."""

    def drop(functions):
        name = getattr(functions.fields[-1], "name_hint", "") if functions.fields else ""
        return relax.Tuple([]) if any(spare in name for spare in spares) else functions

    mod = mod.clone()
    mod["create_cache"] = tvm_ffi.structural_map(mod["create_cache"], (relax.Tuple, drop))
    for var, func in mod.functions_items():
        if isinstance(func, tirx.PrimFunc):
            mod[var] = func.without_attr("global_symbol")
    return mod


def machine(mod, target, device, **options):
    """A VM, and where its tensors live."""
    lowered = get_pipeline(target, **options)(mod.clone())
    if device == "emulator":
        return emulator.build(lowered, target.with_host("llvm")).vm, tvm.cpu()
    executable = relax.build(lowered, target, relax_pipeline=None)
    return relax.VirtualMachine(executable, tvm.cuda(0)), tvm.cuda(0)


def builtin(name):
    return tvm.get_global_func(f"vm.builtin.{name}")


class Session:
    """One cache of a compiled `cached_attention`."""

    def __init__(self, vm, memory, batch=64):
        self.vm, self.memory = vm, memory
        self.cache = vm["create_cache"](*(Shape([n]) for n in (batch, 4096, 1024, 16)))

    def __getattr__(self, name):
        return lambda *arguments: builtin(f"kv_state_{name}")(self.cache, *arguments)

    def attend(self, tokens, function="attend"):
        """From each sequence's new (token, head, feature) to its results."""
        lengths, axis = [len(qkv) for qkv in tokens.values()], int(function == "decode")
        self.begin_forward(Shape(list(tokens)), Shape(lengths))
        packed = np.expand_dims(np.concatenate(list(tokens.values())), axis)
        results = self.vm[function](tvm.runtime.tensor(packed, self.memory), self.cache)
        results = results.numpy().squeeze(axis)
        self.end_forward()
        return dict(zip(tokens, np.split(results, np.cumsum(lengths)[:-1]), strict=True))


class Compared:
    """Holds each step of a session against attention in float64 over the sequence's history."""

    def __init__(self, built, heads=4, kv_heads=2, depth=64, dtype="float16", window=None):
        self.session, self.history = Session(*built), {}
        self.heads, self.shape, self.dtype = heads, (heads + 2 * kv_heads, depth), dtype
        self.window, self.random = window, np.random.default_rng(0)

    def fork(self, parent, child, length):
        self.session.fork_sequence(parent, child, length)
        self.history[child] = self.history[parent][:length]

    def step(self, gains, poisoned=(), function="attend"):
        tokens = {}
        for sequence, gain in gains.items():
            if sequence not in self.history:
                self.session.add_sequence(sequence)
            new = self.random.standard_normal((gain, *self.shape)).astype(self.dtype)
            tokens[sequence] = new = np.full_like(new, np.nan) if sequence in poisoned else new
            self.history[sequence] = np.concatenate([self.history.get(sequence, new[:0]), new])
        # The weights are rounded, then each part of the result, and then their merge.
        tolerance = 4e-3 if self.dtype == "float16" else 3e-2
        for sequence, result in self.session.attend(tokens, function).items():
            expected = self._attention(self.history[sequence].astype("float64"), gains[sequence])
            np.testing.assert_allclose(result.astype("float64"), expected, atol=tolerance)

    def _attention(self, qkv, gain):
        q, (k, v) = qkv[-gain:, : self.heads], np.split(qkv[:, self.heads :], 2, axis=1)
        k, v = (x.repeat(self.heads // x.shape[1], axis=1) for x in (k, v))
        age = np.arange(len(qkv) - gain, len(qkv))[:, None] - np.arange(len(qkv))
        is_seen = (age >= 0) & (age < (self.window or len(qkv)))
        weights = np.where(is_seen, np.exp(np.einsum("qhd,khd->hqk", q, k) * SCALE), 0)
        return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v)
