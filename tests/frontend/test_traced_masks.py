"""Hugging Face's masks stay expressions, so each layer's attention is one kernel."""

import pytest
from support.attention_plans import assert_streams
from support.pytorch_helpers import assert_errs_like_pytorch, to_numpy, torch
from support.transformers_models import LAYERS, Hidden

from relax_fuse import explain
from relax_fuse.frontend.pytorch import from_torch

LENGTH = 520
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fresh_torch")]


@pytest.mark.parametrize(
    ("name", "attention", "is_padded", "is_dynamic", "summaries"),
    [
        ("bert", "sdpa", True, False, 1),
        ("bert", "eager", True, True, 1),
        ("gpt2", "sdpa", False, False, 0),
        ("gpt2", "eager", True, True, 1),
        ("llama", "eager", False, True, 1),
        ("qwen3", "sdpa", False, False, 0),
        ("mistral", "sdpa", True, True, 1),
        ("gemma2", "eager", True, True, 1),
        ("vit", "eager", False, False, 0),
        ("whisper", "sdpa", False, False, 0),
    ],
)
def test_no_mask_is_written_out(name, attention, is_padded, is_dynamic, summaries):
    model = Hidden(name, attention)
    args = model.inputs(LENGTH, padded=is_padded)
    mod = from_torch(
        model, args, [{1: torch.export.Dim.DYNAMIC}] * len(args) if is_dynamic else None
    )
    is_text = name not in ("vit", "whisper")
    square = None if is_dynamic else (LENGTH if is_text else 300) ** 2
    report = assert_streams(mod, square, skips=is_text, layers=LAYERS)
    assert sum("mask_summary" in kernel.ops for kernel in report.kernels) == summaries, report


@pytest.mark.parametrize(
    ("name", "attention"), [("bert", "sdpa"), ("mistral", "eager"), ("t5", "sdpa")]
)
def test_a_padded_batch_under_torch_compile(name, attention, backend_modules):
    model = Hidden(name, attention).to(backend_modules.device)
    args = [x.to(backend_modules.device) for x in model.inputs(300, padded=True)]
    actual = torch.compile(model, backend=backend_modules.backend)(*args)
    theirs, exact = model(*args), model.float()(*args)
    assert_errs_like_pytorch(*map(to_numpy, (actual, exact, theirs, exact)))
    kinds = [kernel.kind for mod in backend_modules for kernel in explain(mod).kernels]
    assert kinds.count("attention") == LAYERS
