"""`explain` counts the traffic that it saves, and draws what it lists."""

import re
import shutil
from xml.etree import ElementTree

import pytest
import tvm
from support.graphs import module
from tvm import relax

from relax_fuse import explain
from relax_fuse.cli import main

op = relax.op


def test_a_result_that_is_never_stored_saves_a_write_and_a_read():
    mod = module(lambda x: op.negative(op.reshape(op.exp(x), [8, 500])), ((500, 8), "float32"))
    report = explain(mod)
    assert [kernel.bytes_saved for kernel in report.kernels] == [2 * 500 * 8 * 4]
    assert "1 kernel, 32.0 kB of memory traffic saved" in str(report)
    assert [kernel.bytes_saved for kernel in explain(mod, fuse=False).kernels] == [0, 0]


def test_a_result_that_is_stored_reshaped_saves_nothing():
    mod = module(lambda x: op.reshape(op.exp(x), [8, 500]), ((500, 8), "float32"))
    assert [kernel.bytes_saved for kernel in explain(mod).kernels] == [0]


def test_symbolic_sizes_give_a_formula():
    report = explain(module(lambda x: op.negative(op.exp(x)), (("n", 8), "float16")))
    assert "saves n * 32 bytes" in str(report)


@pytest.fixture
def two_kernels(tmp_path):
    x = relax.Var('x" <&> \\', relax.TensorType((256, 64), "float16"))
    builder = relax.BlockBuilder()
    with builder.function("main", [x]):
        builder.emit_func_output(op.nn.softmax(op.nn.relu(op.matmul(x, op.permute_dims(x)))))
    path = tmp_path / "graph.json"
    path.write_text(tvm.ir.save_json(builder.get()))
    return str(path)


def test_the_drawing_has_each_kernel_and_each_tensor_between_them(two_kernels, tmp_path):
    assert main(["explain", two_kernels, "--dot", str(tmp_path / "graph.dot")]) == 0
    text = (tmp_path / "graph.dot").read_text()
    labels = dict(re.findall(r'^  (n\d+) \[label="(x|\d\. \w+|result)', text, re.MULTILINE))
    edges = re.findall(r'(n\d+) -> (n\d+) \[label=" (.*)"', text)
    assert [(labels[a], labels[b], tensor) for a, b, tensor in edges] == [
        ("x", "1. gemm", "float16[256, 64]"),
        ("1. gemm", "2. row", "float16[256, 256]"),
        ("2. row", "result", "float16[256, 256]"),
    ]
    assert "permute_dims, matmul, nn.relu" in text


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_names_stay_text_in_the_svg(two_kernels, tmp_path):
    assert main(["explain", two_kernels, "--svg", str(tmp_path / "graph.svg")]) == 0
    assert 'x" <&> \\' in ElementTree.parse(tmp_path / "graph.svg").getroot().itertext()


def test_a_drawing_that_cannot_be_made_gets_one_line(two_kernels, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    for option, path, message in [
        ("--svg", tmp_path / "graph.svg", "needs Graphviz"),
        ("--dot", tmp_path / "absent" / "graph.dot", "cannot write"),
        ("--dot", two_kernels, "is the input"),
    ]:
        assert main(["explain", two_kernels, option, str(path)]) == 2
        assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["graph.json"]


def test_each_function_is_headed_by_its_name():
    mod = module(op.exp, ((4, 8), "float32"))
    assert str(explain(mod)).startswith("1 kernel\n")
    decode = module(lambda x: op.sin(op.sort(x, 1)), ((4, 8), "float32"))["main"]
    mod["decode"] = decode.with_attr("global_symbol", "decode")
    report = explain(mod)
    assert re.findall(r"^(\w+): (\d)", str(report), re.M) == [("main", "1"), ("decode", "2")]
    assert report.of("decode").kernels[0].ops == ("sort",)
    assert report.of("decode").declined and not report.of("main").declined
