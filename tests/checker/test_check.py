"""`check` against pipelines that are wrong on purpose."""

import json
import os
import select
import signal
import subprocess
import time

import numpy as np
import pytest
import tvm
from support.graphs import module, uniform
from tvm import relax

from relax_fuse import runner
from relax_fuse.checker import check, execution, isolation
from relax_fuse.checker.compare import compare
from relax_fuse.checker.reference import enclose
from relax_fuse.errors import UsageError
from relax_fuse.pipeline import get_pipeline
from relax_fuse.target.options import resolve_target
from relax_fuse.testing import assert_fused

op = relax.op
LAYER = [((9, 40), "float32"), ((40, 6), "float32"), ((6,), "float32"), ((1,), "int32")]


def layer(x, w, bias, row):
    return op.take(op.matmul(op.exp(x), w) + bias, row, 0)


def as_pass(transform):
    return tvm.transform.module_pass(lambda mod, _: transform(mod), opt_level=0, name="Planted")


def compiling(other):
    """A pipeline that compiles `other` in place of the module that it is given."""
    return as_pass(lambda _: get_pipeline(None, fuse=False)(other))


def only_finding(mod, pipeline, device="emulator", **options):
    result = check(mod, pipeline=pipeline, device=device, quiet=True, aim=1 / 16, **options)
    (finding,) = result.findings
    assert not result.ok and finding.program == "custom"
    return finding


def test_the_table_shows_device_kernels_and_verdict(device, capsys):
    mod = module(lambda x, i: op.take(op.exp(x), i, 0), ((8, 4), "float16"), ((3,), "int32"))
    result = check(mod, device=device)
    assert result.ok and result.identical
    assert [(row.program, len(row.kernels)) for row in result.rows if not row.aim] == [
        ("unfused", 2),
        ("fused", 1),
    ]
    table = capsys.readouterr().out
    assert ("emulator" in table) == (device == "emulator")
    assert table.splitlines()[-1].startswith("PASS")


PLANTED = {
    "index dropped": (lambda x, w, b, i: layer(x, w, b, op.zeros_like(i)), None),
    "wrong function": (lambda x, w, b, i: op.take(op.matmul(op.cosh(x), w) + b, i, 0), "cosh"),
    "bias subtracted": (lambda x, w, b, i: op.take(op.matmul(op.exp(x), w) - b, i, 0), "subtract"),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_a_mismatch_names_the_first_wrong_kernel(fault, device):
    wrong, kernel = PLANTED[fault]
    finding = only_finding(module(layer, *LAYER), compiling(module(wrong, *LAYER)), device)
    assert finding.kind == "mismatch"
    assert (kernel or "take") in finding.culprit.kernel
    assert finding.culprit.element.index == (0, 0)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda x: op.flatten(op.exp(x)), "has shape (6,), expected (2, 3)"),
        (lambda x: op.astype(op.exp(x), "float16"), "has dtype float16, expected float32"),
        (lambda x: (op.exp(x), x), "is a tuple of 2, expected a tensor"),
    ],
)
def test_shapes_and_dtypes_are_compared(wrong, message):
    spec = ((2, 3), "float32")
    assert message in only_finding(module(op.exp, spec), compiling(module(wrong, spec))).message


def test_symbolic_extents_are_tried_at_several_sizes():
    def first_128(x):
        return op.sum(op.strided_slice(x, [0], [0], [128], [1], assume_inbound=False))

    spec = (("n",), "float32")
    assert only_finding(module(op.sum, spec), compiling(module(first_128, spec))).sizes == {
        "n": 130
    }


@pytest.mark.parametrize(
    ("misbehave", "kind", "message"),
    [
        (lambda _: 1 / 0, "compile", "division by zero"),
        (lambda _: os.kill(os.getpid(), signal.SIGKILL), "crash", "SIGKILL while compiling"),
        (lambda _: os._exit(3), "crash", "exited with 3"),
        (lambda _: time.sleep(600), "hang", "still compiling after 1 s"),
    ],
)
def test_a_pipeline_that_dies_is_a_finding(misbehave, kind, message):
    options = {"pipeline": as_pass(misbehave), "timeout": 1 if kind == "hang" else 300}
    finding = check(module(op.exp, uniform(4)), device="emulator", quiet=True, **options).findings[
        -1
    ]
    assert finding.program == "custom"
    assert finding.kind == kind and message in finding.message


@pytest.mark.slow
def test_a_job_survives_the_trip_to_a_fresh_interpreter(device):
    x, ids = uniform(5, 3, dtype="bfloat16"), np.array([4, 1])
    mod = module(lambda x, i: op.take(x, i, 0) * relax.const(np.ones(3, "bfloat16")), x, ids)
    job = execution.Job(mod, "fused", device, resolve_target(None), [[x, ids]])
    outcome = isolation.in_fresh_interpreter(job, timeout=300)
    assert outcome.runs[0].outputs.tobytes() == x[ids].tobytes()
    assert outcome.report.kernels[0].name == outcome.runs[0].kernels[0]


def test_so_does_one_with_an_empty_constant(device):
    x = uniform(3)
    mod = module(lambda x: op.concat([relax.const(np.ones(0, "float32")), x]), x)
    job = execution.Job(mod, "fused", device, resolve_target(None), [[x]])
    assert isolation.in_fresh_interpreter(job, timeout=300).runs[0].outputs.tobytes() == x.tobytes()


def test_stock_is_caught_adding_a_bias_twice(device):
    mod = module(lambda a, b, c: op.matmul(a, b) + c, uniform(4, 1), uniform(1, 6), uniform(6))
    (finding,) = check(mod, pipeline="stock", device=device, quiet=True).findings
    assert (finding.program, finding.kind) == ("stock", "mismatch")
    assert finding.culprit.ops == ("matmul", "add")


def test_an_overrun_with_right_values_is_a_finding():
    mod = module(op.matmul, uniform(20, 64), uniform(64))
    (finding,) = check(mod, pipeline="stock", device="emulator", quiet=True).findings
    assert (finding.program, finding.kind, finding.culprit.ops) == ("stock", "fault", ("matmul",))


def test_pointwise_fusion_must_not_change_a_bit(monkeypatch):
    call = runner.Program.__call__

    def off_by_one_unit(program, *inputs, **options):
        output = call(program, *inputs, **options)
        return np.nextafter(output, np.inf) if len(program.launches) == 1 else output

    monkeypatch.setattr(runner.Program, "__call__", off_by_one_unit)
    mod = module(lambda x: op.exp(op.abs(x)), uniform(8))
    (finding,) = check(mod, device="emulator", quiet=True).findings
    assert (finding.program, finding.kind) == ("fused", "bits")


def cancelling(x):
    """The order of this sum decides all of its result."""
    return op.sum(op.stack([x * relax.const(1e9), x, x * relax.const(-1e9)]), 0)


def test_a_right_unfused_program_vouches_for_the_same_bits(device):
    mod = module(lambda x: op.sin(op.exp(x) * relax.const(1e9)), uniform(16))
    assert check(mod, device=device, quiet=True).ok


def test_bounds_that_say_nothing_are_not_a_pass(device):
    mod = module(cancelling, uniform(16))
    result = check(mod, device=device, quiet=True)
    assert not result.ok and not result and result.verdict == "UNDECIDED"
    assert result.exit_status == 4 and json.loads(result.to_json())["ok"] is False
    assert str(result).splitlines()[4].split()[2:] == ["-", "-", "16", "of", "16", "undecided"]
    with pytest.raises(AssertionError, match="UNDECIDED"):
        assert_fused(mod, device=device)


def test_json_survives_nan():
    spec = ((3,), "float32")
    nans = compiling(module(lambda x: op.log(op.negative(op.exp(x))), spec))
    result = check(module(op.exp, spec), pipeline=nans, device="emulator", quiet=True)
    record = json.loads(result.to_json())
    assert record["verdict"] == "FAIL"
    assert record["rows"][1]["outputs"][0]["first"]["got"] == "nan"


def test_a_dump_holds_each_pass_and_the_cuda_and_spares_other_files(tmp_path, device):
    (tmp_path / "fused").mkdir()
    for name in ("notes.txt", "099_Stale.py"):
        (tmp_path / "fused" / name).touch()
    check(module(op.exp, uniform(4)), device=device, dump=tmp_path, quiet=True)
    names = sorted(path.name for path in (tmp_path / "fused").iterdir())
    assert names[0] == "000_input.py" and len(names) > 5
    assert "notes.txt" in names and "099_Stale.py" not in names
    with pytest.raises(UsageError, match="input"):
        check(module(op.exp, uniform(4)), [uniform(4)] * 2, device=device, dump=tmp_path)
    assert "__global__" in (tmp_path / "unfused" / "kernels.cu").read_text()


@pytest.mark.skipif(tvm.cuda(0).exist, reason="a GPU takes any size")
@pytest.mark.parametrize(
    "mod",
    [
        module(op.matmul, *[((2**17, 2**17), "float16")] * 2),
        module(op.add, *[((2**20, 2**20), "int32")] * 2),
        module(op.matmul, *[((4096, 4096), "int32")] * 2),
        module(lambda x, i: op.take(x, i, 0), ((2**30, 2**10), "float16"), ((4,), "int32")),
        relax.transform.LegalizeOps()(module(op.matmul, *[((4096, 4096), "float32")] * 2)),
    ],
    ids=["product", "integers", "integer product", "table", "call_tir"],
)
def test_a_graph_too_big_to_emulate_is_refused_before_any_data_is_made(mod):
    with pytest.raises(UsageError, match="too big to emulate"):
        check(mod)


def test_assert_fused_checks_the_fusion(device, capsys):
    mod = module(lambda x: op.exp(op.abs(x)), uniform(8))
    assert len(assert_fused(mod, kernels=["pointwise"], device=device).kernels) == 1
    with pytest.raises(AssertionError, match="expected kernels 2, got 1"):
        assert_fused(mod, kernels=2, device=device)
    assert capsys.readouterr().out == ""


def test_the_guard_says_what_stock_lost(device, capsys):
    def graph(top, bottom, ids):
        return op.take(op.concat([top, bottom]), ids, 0)

    mod = module(graph, uniform(3, 4), uniform(2, 4), ((1,), "int32"), primitive=True)
    result = check(mod, pipeline="stock", device=device)
    assert not result.ok
    assert {found["kind"] for found in json.loads(result.to_json())["guard"]} == {
        "race",
        "indirect",
    }
    assert "guard: fault in group: T_concat_intermediate[x2[0], ax1]" in capsys.readouterr().out


def branching(condition, then, otherwise):
    builder = relax.BlockBuilder()
    x = relax.Var("x", relax.TensorType([4], "float32"))
    flag = relax.Var("flag", relax.TensorType([], "bool"))
    with builder.function("main", [x, flag]):
        chosen = builder.emit(condition(x, flag))
        builder.emit_func_output(builder.emit(relax.If(chosen, then(x), otherwise(x))))
    return builder.get()


def test_both_branches_of_a_flag_are_checked():
    right, wrong = (branching(lambda _, flag: flag, op.exp, f) for f in (op.abs, op.negative))
    assert only_finding(right, compiling(wrong)).sizes == {"flag": False}


def test_a_branch_that_no_input_takes_is_named():
    mod = branching(lambda x, _: op.not_equal(op.max(op.abs(x)), relax.const(-1.0)), op.exp, op.sin)
    result = check(mod, device="emulator", isolate=False, quiet=True)
    assert result.ok and "not checked, since main never ran them: fused_sin\n" in str(result)


def test_made_inputs_that_give_only_nan_decide_nothing():
    mod = module(lambda x: op.log(op.negative(op.exp(x))), uniform(8))
    assert check(mod, device="emulator", isolate=False, quiet=True).verdict == "UNDECIDED"


def test_a_size_of_one_does_not_decide_for_the_others():
    def graph(x):
        return cancelling(op.max(x) - x)

    mod = module(graph, (("n",), "float32"))
    result = check(mod, device="emulator", isolate=False, quiet=True, aim=0)
    assert [row.status for row in result.rows if row.sizes == {"n": 1}] == ["ok", "ok"]
    assert result.verdict == "UNDECIDED"


def test_an_unwritten_boolean_is_not_taken_for_true():
    x = np.array([True, False, True])
    poisoned = np.array([1, 0, 0xA5], "uint8").view(bool)
    (comparison,) = compare(poisoned, enclose(module(lambda x: x, x), [x]))
    assert str(comparison).endswith("1 of 3 elements wrong; [2] is 165, expected True")


def test_what_a_hung_pipeline_started_is_stopped_with_it():
    reading, writing = os.pipe()
    hanging = as_pass(lambda _: subprocess.run(["sleep", "20"], pass_fds=[writing]))
    job = execution.Job(module(op.exp, uniform(4)), hanging, "emulator", resolve_target(None), [])
    assert isolation.execute(job, isolate=True, timeout=0.5).runs[0].failure.kind == "hang"
    os.close(writing)
    assert select.select([reading], [], [], 5)[0], "something still holds the pipe open"
    os.close(reading)


def test_a_dump_that_cannot_be_written_is_no_fault_of_the_pipeline(tmp_path):
    mod, target = module(op.exp, uniform(4)), resolve_target(None)
    job = execution.Job(mod, "fused", "emulator", target, [], dump=tmp_path / "removed")
    with pytest.raises(UsageError, match="cannot dump to"):
        isolation.execute(job, isolate=False, timeout=1)


@pytest.mark.parametrize("option", [{"seed": -1}, {"timeout": 0}, {"timeout": None}], ids=str)
def test_bad_numbers_are_refused(option):
    with pytest.raises(UsageError, match=f"{next(iter(option))} must be"):
        check(module(op.exp, uniform(4)), **option)
