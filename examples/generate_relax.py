"""Generates text with a Llama in `relax.frontend.nn`, whose keys and values are in a PagedKVCache.

python examples/generate_relax.py [MODEL [PROMPT]]

MODEL is a Hugging Face Llama, such as HuggingFaceTB/SmolLM2-135M. With none it makes a tiny one
with random weights, and checks its tokens against PyTorch's. With no GPU it runs on the emulator.
"""

import sys

import numpy as np
import torch
import transformers
import tvm
from tvm import relax, te, tirx
from tvm.relax.frontend import nn
from tvm.relax.frontend.nn import op
from tvm.relax.frontend.nn.llm.kv_cache import PagedKVCache, RopeMode, TIRPagedKVCache
from tvm_ffi import Shape

import relax_fuse
from relax_fuse import emulator

GPU = tvm.cuda(0)
TARGET = (
    tvm.target.Target.from_device(GPU) if GPU.exist else tvm.target.Target("nvidia/nvidia-h100")
)
MEMORY = GPU if GPU.exist else tvm.cpu()
PAGE_SIZE = 16


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False, dtype="float16")


def norm(config):
    return nn.RMSNorm(config.hidden_size, -1, config.rms_norm_eps, bias=False, dtype="float16")


class Block(nn.Module):
    def __init__(self, config):
        self.heads, self.depth = config.num_attention_heads, config.head_dim
        width, all_heads = config.hidden_size, self.heads + 2 * config.num_key_value_heads
        self.before, self.qkv = norm(config), linear(width, all_heads * self.depth)
        self.out, self.between = linear(self.heads * self.depth, width), norm(config)
        self.up = linear(width, 2 * config.intermediate_size)
        self.down = linear(config.intermediate_size, width)

    def forward(self, x, cache, layer):
        tokens = x.shape[1]
        qkv = self.qkv(self.before(x))
        qkv = qkv.reshape(1, tokens, qkv.shape[2] // self.depth, self.depth)
        mixed = cache.attention_with_fused_qkv(layer, qkv, self.heads, self.depth**-0.5)
        x = x + self.out(mixed.reshape(1, tokens, self.heads * self.depth))
        gate, up = op.split(self.up(self.between(x)), 2, axis=-1)
        return x + self.down(op.silu(gate) * up)


class Llama(nn.Module):
    def __init__(self, config):
        self.config = config
        self.table = nn.Embedding(config.vocab_size, config.hidden_size, dtype="float16")
        self.blocks = nn.ModuleList([Block(config) for _ in range(config.num_hidden_layers)])
        self.norm, self.head = norm(config), linear(config.hidden_size, config.vocab_size)

    def prefill(self, tokens, cache):
        """The likeliest token to follow these."""
        x = self.table(tokens)
        for layer, block in enumerate(self.blocks):
            x = block(x, cache, layer)

        def last(x):
            return te.compute((1, x.shape[2]), lambda _, k: x[0, x.shape[1] - 1, k])

        logits = self.head(self.norm(op.tensor_expr_op(last, "last", [x])))
        best = relax.op.argmax(logits._expr, axis=1, keepdims=True)
        return op.wrap_nested(best, "best").astype("int32")

    def decode(self, tokens, cache):
        return self.prefill(tokens, cache)

    def create_cache(self, length, page_size):
        config, rope = self.config, dict(self.config.rope_parameters)
        return TIRPagedKVCache(
            attn_kind="mha",
            max_batch_size=1,
            max_total_seq_len=length,
            prefill_chunk_size=length,
            page_size=page_size,
            support_sliding_window=0,
            layer_partition=relax.ShapeExpr([0, len(self.blocks)]),
            num_hidden_layers=len(self.blocks),
            num_attention_heads=config.num_attention_heads,
            num_key_value_heads=config.num_key_value_heads,
            qk_head_dim=config.head_dim,
            v_head_dim=config.head_dim,
            mla_original_qk_head_dim=0,
            mla_original_v_head_dim=0,
            rope_mode=int(RopeMode.NORMAL),
            rope_scale=1,
            rope_theta=int(rope["rope_theta"]),
            rope_scaling={} if rope["rope_type"] == "default" else rope,
            rope_ext_factors=tirx.IntImm("int64", 0),
            rotary_dim=config.head_dim,
            enable_disaggregation=False,
            dtype="float16",
            target=TARGET,
        )

    def export(self):
        def step(length):
            tokens = nn.spec.Tensor([1, length], "int32")
            modes = {"param_mode": "packed", "effect_mode": "none"}
            return {"tokens": tokens, "cache": nn.spec.Object(PagedKVCache), "$": modes}

        modes = {"param_mode": "none", "effect_mode": "none"}
        create = {"length": int, "page_size": int, "$": modes}
        return self.export_tvm({"prefill": step("n"), "decode": step(1), "create_cache": create})[0]


def weights_of(source):
    """In the order in which `Llama` declares them. Products that share an input are joined."""
    groups = [[source.model.embed_tokens]]
    for layer in source.model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        groups += [[layer.input_layernorm], [attention.q_proj, attention.k_proj, attention.v_proj]]
        groups += [[attention.o_proj], [layer.post_attention_layernorm]]
        groups += [[mlp.gate_proj, mlp.up_proj], [mlp.down_proj]]
    groups += [[source.model.norm], [source.lm_head]]
    joined = (torch.cat([part.weight.detach() for part in group]).half() for group in groups)
    return tvm.runtime.convert([tvm.runtime.tensor(x.numpy(), MEMORY) for x in joined])


def compiled(mod):
    pipeline = relax_fuse.get_pipeline(TARGET, cuda_graph=GPU.exist)
    if GPU.exist:
        return relax.VirtualMachine(tvm.compile(mod, TARGET, relax_pipeline=pipeline), GPU)
    return emulator.build(pipeline(mod), TARGET.with_host("llvm")).vm


def generate(source, prompt, count):
    vm, weights = compiled(Llama(source.config).export()), weights_of(source)
    cache = vm["create_cache"](Shape([len(prompt) + count]), Shape([PAGE_SIZE]))
    add, begin, end = (
        tvm.get_global_func(f"vm.builtin.kv_state_{name}")
        for name in ("add_sequence", "begin_forward", "end_forward")
    )
    add(cache, 0)
    steps = [tvm.runtime.tensor(np.array([prompt], "int32"), MEMORY)]
    for function in ["prefill", *["decode"] * (count - 1)]:
        begin(cache, Shape([0]), Shape([steps[-1].shape[1]]))
        steps.append(vm[function](steps[-1], cache, weights))
        end(cache)
        # The cache reuses its staging memory, so a step must be done before the next begins.
        MEMORY.sync()
    return [token.numpy().item() for token in steps[1:]]


def main(name=None, text="The first step of a compiler is"):
    if name:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        source = transformers.LlamaForCausalLM.from_pretrained(name)
        print(text + tokenizer.decode(generate(source, tokenizer(text).input_ids, 64)))
        return
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=96,
        hidden_size=128,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        initializer_range=0.1,
    )
    source, prompt = transformers.LlamaForCausalLM(config).half().float(), list(range(3, 17))
    print(tokens := generate(source, prompt, 8))
    logits = source(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
    assert tokens == (eager := logits.argmax(-1).tolist()), f"PyTorch gives {eager}"


if __name__ == "__main__":
    main(*sys.argv[1:])
