"""Whole models of other libraries go through `torch.compile` unchanged, at two shapes."""

import logging

import pytest
from support.architectures import ARCHITECTURES, make
from support.pytorch_helpers import torch

from relax_fuse.report import Report

#: Of the largest element of a result.
TOLERANCE = 1e-4


def tensors_in(result):
    """A cache of keys, values or states is searched too."""
    if isinstance(result, torch.Tensor):
        return [result]
    if not isinstance(result, dict | list | tuple):
        is_cache = type(result).__module__.endswith("cache_utils")
        result = vars(result) if is_cache else ()
    parts = result.values() if isinstance(result, dict) else result
    return [tensor for part in parts for tensor in tensors_in(part)]


def errors(ours, theirs):
    pairs = list(zip(tensors_in(ours), tensors_in(theirs), strict=True))
    assert pairs and all((x.shape, x.dtype) == (y.shape, y.dtype) for x, y in pairs)
    pairs = [(x.double(), y.double()) for x, y in pairs if x.numel()]
    return [float((x - y).abs().max() / y.abs().max().clamp(min=1e-30)) for x, y in pairs]


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture(backend_modules, monkeypatch, caplog, name):
    caplog.set_level(logging.INFO, "relax_fuse")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model, calls = make(name, backend_modules.device)
    # For an encoder-decoder, transformers 5.17 copies a config, which Dynamo cannot trace.
    is_one_graph = "decoder_input_ids" not in calls[0]
    fast = torch.compile(model, backend=backend_modules.backend, fullgraph=is_one_graph)
    for call in calls:
        # A first call may install hooks, at which Dynamo would break the graph.
        expected = model(**call)
        assert all(error <= TOLERANCE for error in errors(fast(**call), expected))
    reports = [x for record in caplog.records for x in record.args if isinstance(x, Report)]
    assert len(reports) == len(backend_modules) > 0
    assert not [x.name for report in reports for x in report.kernels if x.kind == "tvm"]
