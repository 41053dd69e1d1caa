"""A GPU's programs compile side by side. Here their interpreters may drive the emulator."""

import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from support.graphs import module, uniform
from tvm import relax

from relax_fuse.checker import check, driver, head_start, isolation
from relax_fuse.checker.execution import Outcome, Run, RunFailure
from relax_fuse.errors import UsageError

X = uniform(4, 8)
MOD = module(lambda x: relax.op.exp(x) + x, X)
PASSES = """
import time

def hanging(mod):
    time.sleep(600)

def failing(mod):
    raise ValueError("no good")
"""


@pytest.fixture
def heard(monkeypatch):
    """The kinds of the events that the interpreters report, in order."""
    kinds, listen = [], isolation._listen

    def noting(*arguments):
        for event in listen(*arguments):
            kinds.append(event[0])
            yield event

    monkeypatch.setattr(driver, "needs_interpreter", lambda job: True)
    monkeypatch.setattr(isolation, "_listen", noting)
    return kinds


@pytest.fixture
def passes(tmp_path):
    (path := tmp_path / "passes.py").write_text(PASSES)
    return path


def test_both_programs_are_built_while_the_inputs_are_made(heard, device, monkeypatch):
    trials_for, deadline = driver.trials_for, time.monotonic() + 200

    def once_built(*arguments):
        while heard.count("built") < 2:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return trials_for(*arguments)

    monkeypatch.setattr(driver, "trials_for", once_built)
    result = check(MOD, device=device, quiet=True)
    assert result.ok and heard.count("built") == 2 and heard.count("run") == len(result.rows)
    assert [row.program for row in result.rows[:2]] == ["unfused", "fused"]


def test_the_unfused_program_is_judged_without_waiting_for_the_other(heard, device, monkeypatch):
    judged, judge, execute = threading.Event(), driver.judge, isolation.first_interpreter.execute

    def once_judged(*arguments):
        assert judged.wait(200)
        return execute(*arguments)

    monkeypatch.setattr(driver, "judge", lambda *xs: judged.set() or judge(*xs))
    monkeypatch.setattr(isolation.first_interpreter, "execute", once_judged)
    assert check(MOD, device=device, quiet=True, aim=0).ok


def test_inputs_that_stray_get_an_unfused_program_that_clamps(heard, device, monkeypatch):
    jobs, execute = [], isolation.first_interpreter.execute
    monkeypatch.setattr(
        isolation.first_interpreter, "execute", lambda *xs: jobs.append(xs[0]) or execute(*xs)
    )
    ids = np.array([1, 9])
    mod = module(lambda x, i: relax.op.strided_slice(relax.op.take(x, i, 0), [0], [0], [1]), X, ids)
    assert check(mod, [X, ids], device=device, quiet=True).ok
    assert [(j.pipeline, j.out_of_range) for j in jobs] == [("fused", "trap"), ("unfused", "clamp")]


def test_a_program_that_finds_the_gpu_full_is_run_again_alone(heard, device, monkeypatch):
    full = Outcome([Run(failure=RunFailure("compile", "", "CUDA Error: out of memory"))])
    monkeypatch.setattr(head_start._second_interpreter, "execute", lambda *_: full)
    assert check(MOD, device=device, quiet=True, aim=0).ok


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kind"), [("failing", "compile"), ("hanging", "hang")])
def test_a_compile_that_goes_wrong_is_a_finding(name, kind, heard, passes, device):
    result = check(MOD, pipeline=f"{passes}:{name}", device=device, quiet=True, aim=0, timeout=10)
    assert (result.findings[-1].program, result.findings[-1].kind) == ("custom", kind)


def test_bad_inputs_do_not_wait_for_a_compile(heard, passes, device):
    threads = threading.active_count()
    with pytest.raises(UsageError, match="takes 1 input"):
        check(MOD, [X, X], pipeline=f"{passes}:hanging", device=device)
    assert threading.active_count() == threads and "run" not in heard


def test_a_thread_that_outlives_the_main_one_can_check(device, tmp_path):
    script = f"""
import threading
from tvm.script import ir as I, relax as R
from relax_fuse.checker import check, driver

@I.ir_module
class Module:
    @R.function
    def main(x: R.Tensor((4,), "float32")):
        return R.exp(x)

def late():
    threading.main_thread().join()
    print(check(Module, device={device!r}, quiet=True, aim=0).verdict)

driver.needs_interpreter = lambda job: True
threading.Thread(target=late).start()
"""
    (path := tmp_path / "late.py").write_text(script)
    done = subprocess.run([sys.executable, path], capture_output=True, text=True, timeout=200)
    assert done.stdout == "PASS\n", done.stderr
