"""From a model's file to a library that runs without us, with or without CUDA graphs."""

import os
import re
import subprocess
import sys
import types

import numpy as np
import pytest
import tvm
from support import ROOT
from support.pytorch_helpers import Function, to_numpy, torch
from tvm import relax

from relax_fuse import build_library, from_torch, get_pipeline
from relax_fuse.bench.models import make_model
from relax_fuse.cli import main
from relax_fuse.errors import UsageError
from relax_fuse.frontend.backend import compile_graph
from relax_fuse.frontend.files import load_module
from relax_fuse.runner import library
from relax_fuse.runner import program as runner

# Each call has new inputs, so a replayed graph that kept the old ones would show.
RUN_WITH_THE_RUNTIME = """
import ctypes, sys, numpy, tvm
from tvm.runtime.vm import VirtualMachine
ctypes.CDLL(f"{tvm.__path__[0]}/lib/libtvm_runtime_cuda.so")
vm = VirtualMachine(tvm.runtime.load_module("model.so"), tvm.cuda())
results = [vm["main"](tvm.runtime.tensor(ids, tvm.cuda())) for ids in numpy.load("ids.npy")]
numpy.save("results.npy", [result.numpy() for result in results])
assert not {"relax_fuse", "tvm.relax"} & set(sys.modules)
assert "libtvm_compiler" not in open("/proc/self/maps").read()
"""


@pytest.fixture(scope="module")
def mlp(tmp_path_factory):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.LayerNorm(16))
    shapes = ({0: torch.export.Dim("batch", max=40)},)
    path = tmp_path_factory.mktemp("exported") / "mlp.pt2"
    torch.export.save(torch.export.export(model, (torch.ones(3, 8),), dynamic_shapes=shapes), path)
    return str(path)


def test_check_takes_an_exported_program(mlp, device, capsys):
    assert main(["check", mlp, "--device", device, "--size", "input_0=5"]) == 0
    assert "PASS" in capsys.readouterr().out


def test_the_manuals_pytorch_examples_run():
    page = "".join((ROOT / "docs" / name).read_text() for name in ("pytorch.md", "models.md"))
    imported, compiled = re.findall(r"```python\n(import torch\n.*?)```", page, re.DOTALL)
    exec(imported, names := {})
    np.testing.assert_allclose(names["y"], to_numpy(names["model"](names["x"])), atol=2e-3)
    (stateful,) = re.findall(r"```python\n(class Log.*?)```", page, re.DOTALL)
    exec(stateful, names)
    # By name, the backend is found only where the package is installed.
    exec(compiled.replace('"relax_fuse"', "backend"), names := {"backend": compile_graph})
    assert names["y"].shape == (8, 32)


def test_explain_takes_an_onnx_file(tmp_path, capsys):
    onnx = pytest.importorskip("onnx")
    graph = "g (float[n, 8] x) => (float[n, 8] y) { t = Tanh(x) y = Softmax(t) }"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17]> {graph}')
    onnx.save(model, tmp_path / "model.onnx")
    assert main(["explain", str(tmp_path / "model.onnx")]) == 0
    assert "ops: tanh, nn.softmax" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["model.pt2", "model.onnx"])
@pytest.mark.parametrize("content", [None, b"", b"\xff not a model"])
def test_a_bad_model_file_gets_one_line(tmp_path, capfd, name, content):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    assert main(["explain", str(tmp_path / name)]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert line.startswith(f"relax-fuse: {tmp_path / name}: ")


def test_what_cannot_be_built_is_refused_before_compiling(mlp, tmp_path, monkeypatch):
    mod = load_module(mlp)
    with pytest.raises(UsageError, match=r"must end in \.so"):
        build_library(mod, tmp_path / "model.bin")
    with pytest.raises(UsageError, match="cannot write"):
        build_library(mod, tmp_path / "absent" / "model.so")
    if not tvm.cuda().exist:
        with pytest.raises(UsageError, match="needs a CUDA GPU"):
            build_library(mod, tmp_path / "model.so")
    monkeypatch.setattr(library, "_MOST_CONSTANT_BYTES", 8 * 16 * 4)
    with pytest.raises(UsageError, match="keep_params_as_input"):
        build_library(mod, tmp_path / "model.so")
    assert not list(tmp_path.iterdir())


def test_build_shows_each_step_on_a_terminal(mlp, tmp_path, monkeypatch, capsys):
    if not tvm.cuda().exist:  # Then the library holds its kernels as source.
        monkeypatch.setattr(tvm, "cuda", lambda *_: types.SimpleNamespace(exist=True))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    path = tmp_path / "model.so"
    assert main(["build", mlp, "-o", str(path), "--target", "nvidia/nvidia-h100"]) == 0
    out, err = capsys.readouterr()
    steps = [f"loading {mlp}", "fusing", "compiling the kernels", f"writing {path}", ""]
    assert (out, err.split("\r\x1b[K")[1:]) == (f"{path}\n", steps)
    assert list(tmp_path.iterdir()) == [path]
    assert b"axis 0 of input input must be at most 40" in path.read_bytes()


def test_a_check_of_sizes_leaves_the_cuda_graph_whole():
    def function(x, table):
        return x + (table @ table).cumsum(0).matmul(table)[: x.shape[0]]

    shapes = (({0: torch.export.Dim("n", max=16)}, None),)
    model, args = Function(function), (torch.ones(3, 16), torch.ones(16, 16))
    with tvm.transform.PassContext(config={"relax.backend.use_cuda_graph": True}):
        lowered = get_pipeline("nvidia/nvidia-h100")(from_torch(model, args, shapes))
    text = lowered["main"].script()
    assert text.count("cuda_graph.run_or_capture") == 1
    assert text.index("at_most_16") < text.index("cuda_graph.run_or_capture")


@pytest.fixture(scope="module")
def llama():
    torch.manual_seed(0)
    return make_model("llama", "float16", tiny=True), torch.randint(96, (3, 2, 24))


def test_a_cuda_graph_holds_every_kernel_between_the_input_and_the_result(llama):
    model, ids = llama
    with tvm.transform.PassContext(config={"relax.backend.use_cuda_graph": True}):
        lowered = get_pipeline("nvidia/nvidia-h100")(from_torch(model, (ids[0],)))
    called = []
    relax.analysis.post_order_visit(lowered["main"], lambda e: called.append(getattr(e, "op", 0)))
    kernels = [callee.name_hint for callee in called if isinstance(callee, tvm.ir.GlobalVar)]
    assert "cuda_graph.run_or_capture" in lowered["main"].script()
    # Those that touch the caller's tensors stay outside: the embedding's readers and the last norm.
    assert len(kernels) <= 6, kernels


@pytest.mark.gpu
@pytest.mark.parametrize("options", [[], ["--cuda-graph"]], ids=str)
def test_a_new_process_runs_the_library_with_the_runtime_alone(llama, tmp_path, options):
    model, ids = llama
    torch.export.save(torch.export.export(model, (ids[0],)), path := tmp_path / "llama.pt2")
    assert main(["build", str(path), "-o", str(tmp_path / "model.so"), *options]) == 0

    np.save(tmp_path / "ids.npy", to_numpy(ids))
    environment = {**os.environ, "TVM_USE_RUNTIME_LIB": "1"}
    command = [sys.executable, "-c", RUN_WITH_THE_RUNTIME]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    program = runner.build(load_module(path), device="cuda")
    expected = [program(batch) for batch in to_numpy(ids)]
    np.testing.assert_array_equal(np.load(tmp_path / "results.npy"), expected)
