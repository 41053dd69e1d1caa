import gc
import json
import sys

import numpy as np
import pytest
import tvm
import tvm_ffi
from support.graphs import module, uniform
from tvm import relax

from relax_fuse.errors import UsageError
from relax_fuse.frontend.files import load_module
from relax_fuse.runner.own_passes import own_passes

SCRIPT = """\
from tvm.script import ir as I
from tvm.script import relax as R

# Größe
@I.ir_module
class Module:
    @R.function
    def main(x0: R.Tensor((4, 3), "float32")):
        with R.dataflow():
            y = R.exp(x0)
            R.output(y)
        return y

if __name__ == "__main__":
    raise SystemExit(3)
"""
EXP = module(relax.op.exp, ((4, 3), "float32"))

SPELLINGS = {
    "plain": SCRIPT.encode(),
    "CRLF": SCRIPT.replace("\n", "\r\n").encode(),
    "CR": SCRIPT.replace("\n", "\r").encode(),
    "BOM": SCRIPT.encode("utf-8-sig"),
    "declared Latin-1": ("# coding: latin-1\n" + SCRIPT).encode("latin-1"),
    "declared Windows-1252": ("# coding: cp1252\n# …\n" + SCRIPT).encode("cp1252"),
    "byte 0x85": ("# coding: latin-1\n# a\x85b\n" + SCRIPT).encode("latin-1"),
    "separators in a comment": SCRIPT.replace("(x0)", "(x0)  # a\x85b\u2028c\fd\x1ce").encode(),
    "tabs": SCRIPT.replace("    ", "\t").encode(),
    "no imports": SCRIPT.split("\n", 2)[2].encode(),
    "an alias": (SCRIPT + "mod = Module\n").encode(),
    "a bare function": SCRIPT.replace("@I.ir_module\nclass Module:", "if True:").encode(),
    "JSON": tvm.ir.save_json(EXP).encode(),
    "JSON with a BOM": tvm.ir.save_json(EXP).encode("utf-8-sig"),
    "JSON with sorted keys": json.dumps(json.loads(tvm.ir.save_json(EXP)), sort_keys=True).encode(),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_loads_the_same_module(tmp_path, spelling):
    path = tmp_path / "graph"
    path.write_bytes(SPELLINGS[spelling])
    assert tvm_ffi.structural_equal(load_module(path), EXP)


def test_json_may_be_in_utf_16(tmp_path):
    (path := tmp_path / "graph.json").write_text(tvm.ir.save_json(EXP), "utf-16")
    assert tvm_ffi.structural_equal(load_module(path), EXP)


def test_a_pipeline_is_found_in_a_file_as_windows_saves_it(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    source = "import tvm\r\nmine = tvm.transform.Sequential([], name='Größe')\r\n"
    (path := tmp_path / "PASSES.PY").write_bytes(source.encode("utf-8-sig"))
    assert own_passes(f"{path}:mine", None)[0].info.name == "Größe"


@pytest.mark.parametrize("legalised", [False, True])
def test_a_printed_module_loads_with_its_constants_and_symbols(tmp_path, legalised):
    mod = module(lambda x: x + relax.const(uniform(3)), (("n", 3), "float32"))
    mod = relax.transform.LegalizeOps()(mod) if legalised else mod
    path = tmp_path / "printed.py"
    path.write_text(mod.script(show_meta=True))
    assert tvm_ffi.structural_equal(load_module(path), mod)
    path.write_text(mod.script())
    with pytest.raises(UsageError, match=r"show_meta=True"):
        load_module(path)


def test_a_script_runs_beside_its_helpers_and_leaves_no_trace(tmp_path, capsys):
    (tmp_path / "graph_extents.py").write_text("ROWS = 4\n")
    path = tmp_path / "graph.py"
    path.write_text(
        "from graph_extents import ROWS\nprint('hi')\n" + SCRIPT.replace("(4,", "(ROWS,")
    )
    before = list(sys.path), list(sys.argv)
    assert tvm_ffi.structural_equal(load_module(path), EXP)
    assert (sys.path, sys.argv) == before
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        ("\n", "the file is empty"),
        (np.arange(9.0).tobytes(), "a binary file"),
        (SCRIPT.encode("utf-16"), "or UTF-16; expected TVMScript in UTF-8"),
        ((SCRIPT + "# …").encode("cp1252"), "save it as UTF-8, or declare its encoding"),
        ("# coding: klingon", "unknown encoding"),
        ("x = (", ":1: not valid Python"),
        ("x = 1", "defines no IRModule"),
        ("\nimport absent_package", ":2: ModuleNotFoundError"),
        ("raise SystemExit(0)", "the script exits"),
        (SCRIPT.replace("R.exp(x0)", "R.exp(z)"), ":10: .*z"),
        (SCRIPT.replace("R.exp(x0)", "R.matmul(x0, x0)"), ":10: .*[Mm]atmul"),
        (SCRIPT + "other = Module.clone()", r"several IRModules \(Module, other\)"),
        ('{"nodes": [', ":1: not valid JSON"),
        ('{"a": 1}', "not written by tvm.ir.save_json"),
        ('{"root_index": 7, "nodes": []}', "cannot load this JSON"),
        (tvm.ir.save_json(EXP["main"]), "holds a Function"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_a_bad_file_gets_one_line(tmp_path, capfd, content, message):
    path = tmp_path / "graph.py"
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(UsageError, match=message) as caught:
        load_module(path)
    assert str(caught.value).startswith(str(path)) and "\n" not in str(caught.value)
    del caught
    gc.collect()
    assert capfd.readouterr().err == ""
