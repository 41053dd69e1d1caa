"""`check` among ranks, on graphs that leave collectives no easy neighbours; and the examples."""

import json
import runpy
import socket
import subprocess
import sys

import pytest
from support import ROOT
from support import parallel_graphs as graphs
from support.graphs import bind, module
from support.parallel_graphs import linear
from support.ranks import need_torch, on_ranks
from tvm import relax
from tvm.relax import op

import relax_fuse
from relax_fuse import distributed, ops
from relax_fuse.lift import collectives

ROWS, WEIGHTS = ((12, 40), "bfloat16"), ((40, 40), "bfloat16")


def chained():
    """One exchange's result is the next one's source, a GEMM's operand, and read again later."""

    def build(x, w):
        dealt = bind(ops.all_to_all(op.exp(x), 2))
        summed = bind(op.ccl.allreduce(linear(op.ccl.allgather(dealt, 2), w)))
        flat = op.ccl.allgather(op.reshape(summed, (-1,)), 2)
        return linear(ops.all_to_all(op.negative(dealt), 2), w) + dealt, flat

    return module(build, ROWS, WEIGHTS)


def siblings():
    """One kernel makes two sources, and both results are read only after both are sent."""

    def build(x, w):
        product = bind(linear(x, w))
        first, second = bind(op.abs(product)), bind(op.negative(product))
        first, second = bind(op.ccl.allreduce(first)), bind(op.ccl.allreduce(second, "max"))
        return first * second, op.cumsum(op.astype(op.ccl.allgather(product, 2), "float32"), 1)

    return module(build, ROWS, WEIGHTS)


def branching():
    """A result outlives a branch that makes an exchange of its own."""
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType(*ROWS))
    with builder.function("main", [x]):
        before = builder.emit(ops.all_to_all(op.abs(x), 2))
        condition = builder.emit(op.less(op.max(op.negative(op.abs(x))), relax.const(1, ROWS[1])))
        inside = builder.emit(relax.If(condition, op.ccl.allreduce(x * x), x))
        builder.emit_func_output(before + inside)
    return builder.get()


def experts():
    return graphs.experts(2, "float16").module()


def check(world, make, sabotage=False):
    if sabotage and world.rank == 1:
        collectives._COMBINES["sum"] = "max"
    return relax_fuse.check(make(), device=world.device, quiet=True)


@pytest.mark.parametrize(
    "make", [pytest.param(chained, marks=pytest.mark.slow), siblings, branching, experts]
)
def test_fused_and_unfused_match_the_reference(device, make):
    for result in on_ranks(2, device, check, make):
        assert result.verdict == "PASS" and result.identical, result
        assert "collective" not in [kernel.kind for kernel in result.report.kernels]


def small():
    return module(op.ccl.allreduce, ROWS)


def test_one_wrong_rank_fails_all(device):
    for result in on_ranks(2, device, check, small, True):
        assert {finding.program for finding in result.findings} == {
            "fused on rank 1",
            "unfused on rank 1",
        }


def run_example(world, name):
    distributed.shutdown()
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return True


@pytest.mark.parametrize("name", ["tensor_parallel.py", "expert_parallel.py"])
def test_the_examples_check_themselves(device, name):
    assert on_ranks(2, device, run_example, name) == [True, True]


@pytest.mark.slow
def test_the_command_under_torchrun(device, tmp_path, monkeypatch):
    need_torch()
    (script := tmp_path / "model.py").write_text(
        "from support.graphs import module\n"
        "from tvm.relax import op\n"
        "from relax_fuse import ops\n"
        "mod = module(lambda x: ops.reduce_scatter(op.exp(x), 2), (('n', 8), 'float16'))\n"
        "mod['main'] = mod['main'].with_attr('tir_var_upper_bound', {'n': 64})\n"
    )
    monkeypatch.setenv("PYTHONPATH", ":".join([str(ROOT), str(ROOT / "tests"), *sys.path]))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command = ["-m", "relax_fuse", "check", str(script), "--json", "--device", device]
    done = subprocess.run([*torchrun, *command], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["verdict"] == "PASS"
    assert {row["program"] for row in result["rows"]} == {
        f"{program} on rank {rank}" for program in ("fused", "unfused") for rank in (0, 1)
    }
