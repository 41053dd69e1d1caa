"""Worker processes, forked and fresh: what they reply, and how their end is told."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import tvm
from support.graphs import module, uniform
from tvm import relax

from relax_fuse.checker.workers import Lost, Worker, WorkerDied, run_tasks
from relax_fuse.runner.arguments import to_tensor


def test_replies_that_came_before_a_death_are_kept():
    def work(count):
        yield from range(count)
        sys.exit(7)

    worker = Worker(work)
    worker.send(2)
    assert [worker.receive(), worker.receive()] == [0, 1]
    with pytest.raises(WorkerDied, match="exited with 7"):
        worker.receive()


def test_large_arrays_and_a_modules_weights_arrive_as_they_were():
    weight = uniform(1025, 1024, dtype="bfloat16")
    mod = module(lambda x: x * relax.const(weight) + relax.const(weight[0]), weight)
    mod["main"] = mod["main"].with_attr("params", [to_tensor(weight, tvm.cpu())])
    worker = Worker(lambda request: [request, "after"])
    worker.send((mod, [weight.T, weight, weight[:2]]))
    returned, arrays = worker.receive()
    assert worker.receive() == "after"
    worker.stop()
    tvm.ir.assert_structural_equal(returned, mod)
    assert [x.dtype for x in arrays] == [weight.dtype] * 3
    assert all(map(np.array_equal, arrays, [weight.T, weight, weight[:2]]))


def test_tasks_go_on_after_an_error_a_crash_and_a_hang():
    tasks = {
        "error": lambda: 1 / 0,
        "crash": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "hang": lambda: time.sleep(600),
        "fine": lambda: 42,
    }
    results = dict(run_tasks(lambda name: tasks[name](), tasks, jobs=2, timeout=3))
    assert results.pop("fine") == 42
    assert all(isinstance(lost, Lost) and lost.kind == name for name, lost in results.items())
    assert results["crash"].message == "the worker died of SIGKILL"


@pytest.mark.slow
def test_a_script_needs_no_main_guard_to_start_an_interpreter(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "from relax_fuse.checker.workers import Worker\n"
        "print('started')\n"
        "worker = Worker(sorted, fresh=True)\n"
        "worker.send([2, 1])\n"
        "print(worker.receive(), worker.receive())\n"
        "worker.stop()\n"
    )
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, env=environment)
    assert done.stdout == "started\n1 2\n"
