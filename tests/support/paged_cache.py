"""A model that is nothing but attention through TVM's `PagedKVCache`, and a driver for it."""

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.relax.frontend import nn
from tvm.relax.frontend.nn.llm.kv_cache import PagedKVCache
from tvm_ffi import Shape

from relax_fuse import emulator, get_pipeline
from relax_fuse.bench.paged_llama import CACHE_SPEC, new_cache

PLAIN = {"$": {"param_mode": "none", "effect_mode": "none"}}
SCALE = 0.2


class _Attention(nn.Module):
    def __init__(self, target, sizes, changes):
        self.target, self.sizes, self.changes = target, sizes, changes

    def attend(self, qkv, cache):
        return cache.attention_with_fused_qkv(0, qkv, self.sizes[0], sm_scale=SCALE)

    def create_cache(self, batch, total, chunk, page):
        return new_cache((batch, total, chunk, page), self.target, 1, *self.sizes, **self.changes)


def cached_attention(target, heads=4, kv_heads=2, depth=64, **changes):
    """`changes` are to the cache's arguments. By default it rotates nothing."""
    changes = {"rope_mode": 0, "dtype": "float16", **changes}
    qkv = nn.spec.Tensor([1, "tokens", heads + 2 * kv_heads, depth], changes["dtype"])
    spec = {
        "attend": {"qkv": qkv, "cache": nn.spec.Object(object_type=PagedKVCache), **PLAIN},
        "create_cache": dict(CACHE_SPEC),
    }
    model = _Attention(target, (heads, kv_heads, depth), changes)
    return model.export_tvm(spec=nn.spec.ModuleSpec.from_raw(spec, model))[0]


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

    def __init__(self, vm, memory):
        self.vm, self.memory = vm, memory
        self.cache = vm["create_cache"](*(Shape([n]) for n in (8, 4096, 1024, 16)))

    def __getattr__(self, name):
        return lambda *arguments: builtin(f"kv_state_{name}")(self.cache, *arguments)

    def attend(self, tokens):
        """From each sequence's new (token, head, feature) to its results."""
        lengths = [len(qkv) for qkv in tokens.values()]
        self.begin_forward(Shape(list(tokens)), Shape(lengths))
        packed = tvm.runtime.tensor(np.concatenate(list(tokens.values()))[None], self.memory)
        results = self.vm["attend"](packed, self.cache).numpy()[0]
        self.end_forward()
        return dict(zip(tokens, np.split(results, np.cumsum(lengths)[:-1]), strict=True))
