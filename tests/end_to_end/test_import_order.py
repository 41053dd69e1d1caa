"""PyTorch imports the packages that `TORCH_LOGS` names, even while TVM is importing PyTorch."""

import os
import subprocess
import sys

import pytest

_PROGRAM = """
import {first}, torch
from relax_fuse.frontend.backend import compile_graph
assert torch.compile(torch.neg, backend=compile_graph)(torch.ones(2)).sum() == -2
"""


@pytest.mark.slow
@pytest.mark.parametrize("first", ["tvm", "torch", "relax_fuse"])
def test_torch_logs_may_name_the_package(first):
    pytest.importorskip("torch")
    command = [sys.executable, "-c", _PROGRAM.format(first=first)]
    environment = {**os.environ, "TORCH_LOGS": "relax_fuse"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0 and "1 kernel" in done.stderr, done.stderr
