"""Generates text with a Hugging Face model. A step, with its sampling, is one CUDA graph.

python examples/generate_torch.py [MODEL [PROMPT]]

With no model it makes a tiny Llama with random weights, and checks its tokens against eager mode's.
"""

import sys

import torch
import transformers

from relax_fuse.frontend.backend import compile_graph

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TEMPERATURE, TOP_K, TOP_P = 0.8, 40, 0.95


def sample(logits):
    best, tokens = (logits[:, -1].float() / TEMPERATURE).topk(TOP_K)
    shares = best.softmax(-1)
    shares = shares.masked_fill(shares.cumsum(-1) - shares >= TOP_P, 0)
    return tokens.gather(-1, torch.multinomial(shares, 1))


def step(model, tokens, cache):
    return sample(model(tokens, past_key_values=cache).logits)


@torch.no_grad()
def generate(model, prompt, count, decode):
    torch.manual_seed(0)
    cache = transformers.StaticCache(model.config, max_cache_len=prompt.shape[1] + count)
    # The first call makes the cache's tensors, and marks them as staying where they are.
    tokens = [step(model, prompt, cache)]
    while len(tokens) < count:
        # The next replay overwrites this one's result.
        tokens.append(decode(model, tokens[-1], cache).clone())
    return torch.cat(tokens, 1)[0].tolist()


def main(name=None, text="The first step of a compiler is"):
    decode = torch.compile(step, backend=compile_graph, mode="reduce-overhead", fullgraph=True)
    if name:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name).to(DEVICE)
        prompt = tokenizer(text, return_tensors="pt").input_ids.to(DEVICE)
        print(text + tokenizer.decode(generate(model, prompt, 64, decode)))
        return
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=96,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.3,
    )
    model = transformers.LlamaForCausalLM(config).to(DEVICE).eval()
    prompt = torch.tensor([[1, 17, 42]], device=DEVICE)
    ours, eager = (generate(model, prompt, 12, each) for each in (decode, step))
    print(ours)
    assert ours == eager, f"eager mode gives {eager}"


if __name__ == "__main__":
    main(*sys.argv[1:])
