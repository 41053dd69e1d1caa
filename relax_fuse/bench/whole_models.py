"""Benchmarks a whole model, and finds how much of its time the core of attention takes."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
import tvm
from torch.nn.attention import SDPBackend, sdpa_kernel
from tvm import relax

from relax_fuse.frontend.pytorch import from_torch
from relax_fuse.runner.explanation import explain

from . import contenders
from .measure import measure
from .models import MODELS, make_input, make_model
from .results import OURS, Result
from .timing import Card

# cuDNN's and FlashAttention's kernels. Inductor names its own after the ops that they feed.
_LIBRARY_ATTENTION = re.compile(r"(?!triton).*(flash|fmha|sdpa)", re.IGNORECASE)


def measure_model(
    card: Card,
    name: str,
    dtype: str,
    names: Sequence[str],
    target: tvm.target.Target,
    rounds: int,
    out_of_range: str = "trap",
) -> dict[str, Result]:
    with torch.device(card.device):
        model = make_model(name, dtype, **_unmasked_attention(name))
        inputs = [make_input(name, model) for _ in range(2)]
    wide = inputs[0].float() if inputs[0].is_floating_point() else inputs[0]
    judge = judge_against(copy.deepcopy(model).float()(wide), model(inputs[0]))
    mod, weights = relax.frontend.detach_params(
        from_torch(model, (inputs[0],), keep_params_as_input=True)
    )
    weights = [torch.from_dlpack(weight).to(card.device) for weight in weights["main"]]
    rivals = contenders.named(card, names, mod, target, out_of_range=out_of_range)
    if "stock" in rivals:
        rivals["stock"] = contenders.stock(card, _as_tvm_imports_it(model, inputs[0]), target)
    for peer in filter(contenders.COMPILE_MODES.__contains__, names):
        compiled = contenders.compiled(model, peer)
        rivals[peer] = contenders.in_torch(lambda x, *_, compiled=compiled: compiled(x))
    results = measure(card, rivals, [[x, *weights] for x in inputs], judge, rounds)

    is_ours = _attention_kernels(mod, target) if name in MODELS else None
    for peer, result in results.items():
        is_attention = is_ours if peer == OURS else _LIBRARY_ATTENTION.match
        if is_attention and result.kernels and peer in (OURS, *contenders.COMPILE_MODES):
            within = sum(time for kernel, time in result.kernels if is_attention(kernel))
            result.attention_share = within / sum(time for _, time in result.kernels) or None
    return results


def judge_against(exact: Any, eager: Any) -> Callable[[list[Any]], tuple[bool, float | None]]:
    """A result is right if it is at most twice as far from `exact` as PyTorch's own is."""
    # PyTorch's error may be next to none by luck, or by a wider sum than a float32 needs.
    least = 4 * torch.finfo(torch.float32).eps

    def error(output: Any) -> float:
        return float((output.to(exact.dtype) - exact).norm() / exact.norm())

    def judge(outputs: list[Any]) -> tuple[bool, float | None]:
        if not outputs[0].isfinite().all():
            return False, None
        return error(outputs[0]) <= 2 * max(error(eager), least), error(outputs[0])

    return judge


def _unmasked_attention(name: str) -> dict[str, Any]:
    """Under `torch.compile`, Hugging Face spells out masks that keep SDPA from its best kernels.

    It makes none for an attention function that it does not know, and that one is causal by flag.
    """
    from transformers import AttentionInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    AttentionInterface.register("unmasked", sdpa_attention_forward)
    return {"attn_implementation": "unmasked"} if name in MODELS else {}


def _as_tvm_imports_it(model: Any, x: Any) -> tvm.IRModule:
    """With attention decomposed, in float32. On our half-precision form of Llama, stock faults."""
    with sdpa_kernel(SDPBackend.MATH):
        program = torch.export.export(copy.deepcopy(model).cpu(), (x.cpu(),)).run_decompositions()
    return relax.frontend.detach_params(from_torch(program, keep_params_as_input=True))[0]


def _attention_kernels(mod: tvm.IRModule, target: tvm.target.Target) -> Callable[[str], bool]:
    names = {kernel.name for kernel in explain(mod, target).kernels if kernel.kind == "attention"}
    return lambda kernel: re.sub(r"_kernel(_\d+)?$", "", kernel) in names
