import os
import runpy
import subprocess
import sys

import numpy as np
import pytest
import tvm
import tvm_ffi
from support.graphs import bind, module, uniform
from tvm import relax
from tvm.relax import op

import relax_fuse
from relax_fuse import check, get_pipeline
from relax_fuse.checker.fuzz.generate import generate, trials_of
from relax_fuse.checker.graph import Graph
from relax_fuse.checker.reduce import Failure, reduce
from relax_fuse.checker.reduce.failure import Subject
from relax_fuse.checker.reduce.script import write_script
from relax_fuse.checker.reference import evaluate
from relax_fuse.checker.result import Finding
from relax_fuse.cli import main
from relax_fuse.errors import UsageError
from relax_fuse.frontend.files import load_module
from relax_fuse.target.options import resolve_target

FUSED = Subject("fused", "emulator", timeout=7.0)


def planted(fault):
    """Our pipeline, after `fault` has been at the module."""

    def transform(mod, _):
        return get_pipeline(None)(fault(mod))

    return tvm.transform.module_pass(transform, opt_level=0, name="Planted")


def swapping_subtraction_after_a_take(mod):
    graph = Graph.of(mod)
    taken = {node.var for node in graph.nodes if node.op == "take"}
    nodes = [
        type(node)(node.var, op.subtract(*node.operands[::-1]))
        if node.op == "subtract" and node.operands[0] in taken
        else node
        for node in graph.nodes
    ]
    return Graph(graph.params, nodes, graph.outputs).module()


def forty_ops(x, y, ids):
    def block(x):
        gate = bind(op.tanh(x))
        turned = op.permute_dims(op.reshape(op.multiply(gate, y), [8, 12]))
        return bind(op.add(op.flip(turned, 0), op.abs(gate)))

    for _ in range(3):
        x = block(x)
    x = bind(op.subtract(op.take(x, ids, 0), y))
    side = op.sum(op.exp(x), 1)
    for _ in range(2):
        x = block(x)
    return op.negative(x), side


@pytest.mark.slow
def test_forty_ops_come_down_to_the_two_that_matter(tmp_path):
    mod = module(forty_ops, ((12, 8), "float32"), ((12, 8), "float32"), ((12,), "int32"))
    assert len(Graph.of(mod).ops) == 40
    pipeline, script = planted(swapping_subtraction_after_a_take), tmp_path / "small.py"
    failure = reduce(mod, pipeline=pipeline, device="emulator", output=script)
    assert Graph.of(failure.mod).ops == ["take", "subtract"]
    assert all(x.size <= 2 for x in failure.inputs)
    assert not check(load_module(script), failure.inputs, pipeline=pipeline, quiet=True).ok


def test_another_failure_is_not_taken_for_the_one_in_hand():
    def fault(mod):
        ops = Graph.of(mod).ops
        if "exp" in ops:
            raise RuntimeError("the first fault" if "sin" in ops else "the second fault")
        return mod

    mod = module(lambda x: op.cos(op.sin(op.abs(op.exp(x)))), (("n", 6), "float32"), primitive=True)
    failure = reduce(mod, pipeline=planted(fault), device="emulator")
    assert "the first fault" in failure.finding.message
    assert Graph.of(failure.mod).ops == ["exp", "sin"]
    assert len(failure.mod.functions) == 1 and failure.inputs[0].shape == (1, 1)


def test_a_function_that_calls_main_does_not_stop_the_reduction():
    mod = module(lambda x: op.sin(op.exp(x)), uniform(1))
    builder, x = relax.BlockBuilder(mod), relax.Var("x", relax.TensorType([1], "float32"))
    with builder.function("decode", [x]):
        builder.emit_func_output(builder.emit(mod.get_global_var("main")(x)))
    failure = reduce(builder.get(), pipeline=planted(lambda _: 1 / 0), device="emulator")
    assert len(failure.mod.functions) == 1 and Graph.of(failure.mod).ops == []


@pytest.mark.slow
def test_the_command_writes_a_script_that_fails_on_its_own(tmp_path, monkeypatch, capsys):
    specs = ((4, 1), "float32"), ((1, 6), "float32"), ((6,), "float32")
    mod = module(lambda a, b, c: op.tanh(op.matmul(op.abs(a), b) + c), *specs)
    (tmp_path / "graph.py").write_text(mod.script())
    monkeypatch.chdir(tmp_path)
    assert main(["reduce", "graph.py"]) == 0
    assert not (tmp_path / "graph_reduced.py").exists()
    assert main(["reduce", "graph.py", "--pipeline", "stock"]) == 1
    assert "from 4 ops to 2 (matmul, add)" in capsys.readouterr().out
    done = subprocess.run([sys.executable, "graph_reduced.py"], capture_output=True, text=True)
    assert done.returncode == 1 and "FAIL: stock is wrong" in done.stdout


@pytest.mark.slow
def test_extents_close_in_on_the_one_element_that_matters():
    x = uniform(9, 20)
    x[6, 13] = np.nan
    failure = reduce(module(op.nn.relu, x), [x], pipeline="stock", device="emulator")
    assert failure.inputs[0].size <= 4 and np.isnan(failure.inputs[0]).any()


def test_the_input_is_never_overwritten(tmp_path, capsys):
    path = tmp_path / "graph.py"
    path.write_text(text := module(op.exp, uniform(2)).script())
    assert main(["reduce", str(path), "-o", str(path)]) == 2
    assert "is the input" in capsys.readouterr().err and path.read_text() == text
    np.savez(inputs := tmp_path / "inputs.npz", uniform(2))
    assert main(["reduce", str(path), "--inputs", str(inputs), "-o", str(inputs)]) == 2
    assert "is the input" in capsys.readouterr().err


def test_a_script_does_not_take_the_place_of_a_pipe(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with pytest.raises(UsageError, match="not a regular file"):
        reduce(module(op.exp, uniform(2)), output=path)


@pytest.mark.parametrize("name", ["a\"b\n'c", "é→", "f(): 0\n    print('ran')\n    def g"])
def test_names_and_messages_stay_text(name, tmp_path, capsys):
    mod = module(op.exp, ((name,), "float32"))
    mod[name] = module(op.abs, uniform(2))["main"].without_attr("global_symbol")
    finding = Finding("fused", "error", f"unknown encoding: none \0 {name}", {})
    path = tmp_path / "script.py"
    write_script(Failure(mod, [uniform(2)], resolve_target(None), finding), FUSED, path)
    names = runpy.run_path(str(path))
    assert tvm_ffi.structural_equal(names["Module"], mod) and capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("kind", "needed"), [("fault", {"device": "emulator"}), ("hang", {"timeout": 7.0})]
)
def test_a_script_keeps_what_its_failure_needs(kind, needed, tmp_path, monkeypatch):
    wide = resolve_target({"kind": "cuda", "arch": "sm_80", "thread_warp_size": 64})
    failure = Failure(
        module(op.exp, uniform(2)), [uniform(2)], wide, Finding("fused", kind, "", {})
    )
    write_script(failure, FUSED, path := tmp_path / "script.py")
    monkeypatch.setattr(relax_fuse, "check", lambda *_, **options: sys.exit(options))
    with pytest.raises(SystemExit) as called:
        runpy.run_path(str(path), run_name="__main__")
    options = called.value.code
    assert needed.items() <= options.items()
    assert resolve_target(options["target"]).attrs["thread_warp_size"] == 64


def test_a_fault_that_only_the_guard_sees_is_reduced():
    """Stock TVM's GEMV stores past its output, but here it never runs."""

    def transform(mod, _):
        relax.get_default_pipeline(resolve_target(None))(mod.clone())
        return get_pipeline(None)(mod)

    pipeline = tvm.transform.module_pass(transform, opt_level=0, name="Planted")
    mod = module(op.matmul, uniform(20, 64), uniform(64))
    failure = reduce(mod, pipeline=pipeline, device="emulator", seconds=0)
    assert failure.symptom == "custom guard: [overrun]"


@pytest.mark.parametrize("seed", range(0, 40, 2))
def test_a_script_holds_its_module_and_inputs_exactly(seed, tmp_path):
    graph, sizes = generate(seed)
    mod, path = graph.module(), tmp_path / "script.py"
    inputs = trials_of(mod, sizes, seed, wild_integers=True)[-1].inputs
    finding = Finding("fused", "error", 'a message with\n"""quotes""" \\ {and} lines', {})
    write_script(Failure(mod, inputs, resolve_target(None), finding), FUSED, path)
    assert tvm_ffi.structural_equal(load_module(path), mod)

    names = {}
    header, _, rest = path.read_text().partition("import relax_fuse\n")
    exec(header + rest[rest.rindex("inputs = [") : rest.rindex("if __name__")], names)
    for written, given in zip(names["inputs"], inputs, strict=True):
        assert (written.dtype, written.shape) == (given.dtype, given.shape)
        np.testing.assert_equal(written.astype("float64"), given.astype("float64"))


def test_control_flow_and_calls_survive_being_taken_apart():
    builder, vector = relax.BlockBuilder(), relax.TensorType([4], "float32")
    x, flag = relax.Var("x", vector), relax.Var("flag", relax.TensorType([], "bool"))
    with builder.function("main", [x, flag]):
        doubled = builder.emit_te(tvm.topi.add, x, x)
        chosen = builder.emit(relax.If(flag, op.exp(doubled), op.negative(x)))
        builder.emit_func_output(op.abs(builder.match_cast(chosen, vector)))
    mod, inputs = builder.get(), [uniform(4), np.array(True)]
    again = Graph.of(mod).pruned().module()
    np.testing.assert_array_equal(evaluate(again, inputs), evaluate(mod, inputs))

    def fault(mod):
        if "if" in Graph.of(mod).ops:
            raise RuntimeError("no branches")
        return mod

    failure = reduce(mod, inputs, pipeline=planted(fault), device="emulator")
    assert Graph.of(failure.mod).ops == ["if"]
