import json
import os
import subprocess
import sys

import numpy as np
import pytest
import tvm
from support.graphs import module, uniform
from tvm import relax

from relax_fuse.cli import main


@pytest.fixture
def outer_product(tmp_path):
    """Stock TVM adds the bias twice."""
    specs = ((4, 1), "float32"), ((1, 6), "float32"), ((6,), "float32")
    path = tmp_path / "graph.py"
    path.write_text(module(lambda a, b, c: relax.op.matmul(a, b) + c, *specs).script())
    return str(path)


def test_exit_status_follows_the_verdict(outer_product, device, capsys):
    assert main(["check", outer_product, "--device", device]) == 0
    assert "PASS" in capsys.readouterr().out
    assert main(["check", outer_product, "--device", device, "--pipeline", "stock", "--json"]) == 1
    (finding,) = json.loads(capsys.readouterr().out)["findings"]
    assert finding["culprit"]["ops"] == ["matmul", "add"]


def test_given_inputs_are_the_ones_used(outer_product, device, tmp_path):
    inputs = tmp_path / "inputs.npz"
    np.savez(inputs, uniform(4, 1), uniform(1, 6), np.zeros(6, "float32"))
    options = ["--device", device, "--pipeline", "stock", "--inputs", str(inputs)]
    assert main(["check", outer_product, *options]) == 0


def test_explain_lists_the_kernels(outer_product, capsys):
    assert main(["explain", outer_product]) == 0
    assert "matmul" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--size", "n=3"], "its shapes are static"),
        (["--inputs", "absent.npz"], "absent.npz: No such file"),
        (["--target", "abacus"], "abacus"),
        (["--dump", "/dev/null/dump"], "cannot dump to"),
    ],
)
def test_a_bad_option_gets_one_line(outer_product, device, capsys, options, message):
    assert main(["check", outer_product, "--device", device, *options]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.slow
def test_the_module_runs_as_a_command(tmp_path):
    path = tmp_path / "graph.py"
    path.write_text("x = 1")
    command = [sys.executable, "-m", "relax_fuse", "check", str(path)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == f"relax-fuse: {path}: defines no IRModule at its top level\n"


def test_a_pipeline_of_ones_own_may_print_beside_json(outer_product, device, tmp_path, capsys):
    (path := tmp_path / "mine.py").write_text(
        "from tvm import relax\n"
        "def make(target):\n"
        "    print('making')\n"
        "    return relax.get_default_pipeline(target)\n"
    )
    options = ["--device", device, "--json", "--pipeline", f"{path}:make"]
    assert main(["check", outer_product, *options]) == 1
    (finding,) = json.loads(capsys.readouterr().out)["findings"]
    assert (finding["program"], finding["kind"]) == ("custom", "mismatch")


def test_another_function_than_main_can_be_checked(device, tmp_path, capsys):
    mod = module(relax.op.exp, uniform(3), primitive=True)
    mod["decode"] = module(relax.op.abs, uniform(2))["main"].with_attr("global_symbol", "decode")
    (path := tmp_path / "graph.json").write_text(tvm.ir.save_json(mod))

    def checked(*options):
        assert main(["check", str(path), "--device", device, "--json", *options]) == 0
        result = json.loads(capsys.readouterr().out)
        return result["rows"][-1]["kernels"], result["not_run"]

    assert checked() == (["fused_exp"], ["fused_abs"])
    assert checked("--function", "decode") == (["fused_abs"], [])
    assert main(["check", str(path), "--function", "prefill"]) == 2
    assert "named prefill (it has decode, group, main)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("error", "status"), [(KeyError(), 3), (MemoryError(), 2), (KeyboardInterrupt(), 130)], ids=repr
)
def test_only_a_wrong_program_exits_with_1(error, status, monkeypatch):
    def fail(_):
        raise error

    monkeypatch.setattr("relax_fuse.cli.check.load_module", fail)
    assert main(["check", "graph.py"]) == status


@pytest.mark.slow
def test_a_reader_that_leaves_early_is_no_bug():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as output:
        command = [sys.executable, "-m", "relax_fuse", "bench", "--list"]
        result = subprocess.run(command, stdout=output, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (141, b"")


def test_a_check_that_decides_nothing_has_a_status_of_its_own(device, tmp_path, capsys):
    path = tmp_path / "graph.py"
    path.write_text(module(lambda x: relax.op.log(-relax.op.exp(x)), uniform(8)).script())
    assert main(["check", str(path), "--device", device, "--json"]) == 4
    assert json.loads(capsys.readouterr().out)["rows"][0]["outputs"][0]["max_error"] == "nan"
