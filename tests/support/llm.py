"""Language models with state, written in `relax.frontend.nn` as their users write them."""

from tvm.relax.frontend import nn
from tvm.relax.frontend.nn import op
from tvm.relax.frontend.nn.llm.kv_cache import PagedKVCache

from relax_fuse.bench.paged_llama import CACHE_SPEC, new_cache

from .mixtral import MixtureOfExperts

_PACKED = {"$": {"param_mode": "packed", "effect_mode": "none"}}


def _linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False, dtype="float16")


class _Block(nn.Module):
    def __init__(self, experts, width, hidden, heads, kv_heads, depth):
        self.heads, self.all_heads, self.depth = heads, heads + 2 * kv_heads, depth
        self.before, self.between = (nn.RMSNorm(width, -1, 1e-5, False, "float16") for _ in "12")
        self.qkv, self.out = _linear(width, self.all_heads * depth), _linear(heads * depth, width)
        self.moe = MixtureOfExperts(width, hidden, experts) if experts else None
        if not experts:
            self.up, self.down = _linear(width, 2 * hidden), _linear(hidden, width)

    def forward(self, x, cache, layer):
        batch, length, _ = x.shape
        qkv = op.reshape(self.qkv(self.before(x)), (batch, length, self.all_heads, self.depth))
        mixed = cache.attention_with_fused_qkv(layer, qkv, self.heads, sm_scale=self.depth**-0.5)
        x = x + self.out(op.reshape(mixed, (batch, length, self.heads * self.depth)))
        if self.moe:
            return x + self.moe(self.between(x))
        gate, up = op.split(self.up(self.between(x)), 2, axis=-1)
        return x + self.down(op.silu(gate) * up)


class _PagedLlama(nn.Module):
    def __init__(self, target, layers, experts, *sizes):
        self.target, self.sizes = target, sizes
        self.table = nn.Embedding(96, sizes[0], dtype="float16")
        self.blocks = nn.ModuleList([_Block(experts, *sizes) for _ in range(layers)])

    def embed(self, ids):
        return self.table(ids)

    def prefill(self, x, cache):
        for layer, block in enumerate(self.blocks):
            x = block(x, cache, layer)
        return x, cache

    def decode(self, x, cache):
        return self.prefill(x, cache)

    def batch_decode(self, x, cache):
        return self.prefill(x, cache)

    def create_cache(self, batch, total, chunk, page):
        *_, heads, kv_heads, depth = self.sizes
        limits = batch, total, chunk, page
        return new_cache(limits, self.target, len(self.blocks), heads, kv_heads, depth)


def paged_llama(target, layers=1, width=64, hidden=64, heads=2, kv_heads=1, depth=64, experts=0):
    """Has `embed`, `prefill`, `decode`, `batch_decode` and `create_cache`, and packed weights.

    With `experts` it is a Mixtral.
    """

    def step(*shape):
        x = nn.spec.Tensor([*shape, width], "float16")
        return {"x": x, "cache": nn.spec.Object(object_type=PagedKVCache), **_PACKED}

    spec = {
        "embed": {"ids": nn.spec.Tensor(["seq_len"], "int32"), **_PACKED},
        "prefill": step(1, "seq_len"),
        "decode": step(1, 1),
        "batch_decode": step("batch", 1),
        "create_cache": dict(CACHE_SPEC),
    }
    model = _PagedLlama(target, layers, experts, width, hidden, heads, kv_heads, depth)
    return model.export_tvm(spec=nn.spec.ModuleSpec.from_raw(spec, model))[0]


class _Rememberer(nn.Module):
    def __init__(self):
        self.key, self.cache = nn.Linear(16, 16, bias=False), nn.KVCache(4, [16], "float32")

    def forward(self, x, total):
        self.cache.append(op.tanh(self.key(x)))
        past = self.cache.view(total)
        return op.matmul(op.softmax(op.matmul(x, op.permute_dims(past))), past)


def rememberer():
    """Its `forward` attends to every row that it has been given, through an `nn.KVCache`."""
    spec = {"forward": {"x": nn.spec.Tensor(["n", 16], "float32"), "total": int}}
    return _Rememberer().export_tvm(spec=spec, debug=True)[0]
