"""Programmatic dependent launch: what a kernel may touch while the one before it still runs."""

import numpy as np
import pytest
from support import handwritten
from support.graphs import module, uniform
from tvm import relax
from tvm.relax import op

from relax_fuse import check, runner
from relax_fuse.emit import source
from relax_fuse.emulator import KernelFault
from relax_fuse.target.options import resolve_target

TARGET = resolve_target(handwritten.HOPPER)
SPEC = ((64,), "float32")
X, W = np.arange(64, dtype="float32"), np.full(64, 100, "float32")
HELPERS = """
#define WAIT asm volatile("griddepcontrol.wait;" ::: "memory");
#define NEXT asm volatile("griddepcontrol.launch_dependents;");
#define READ(p) *(volatile float*)(p)
"""
EARLY = {"tirx.kernel_launch_params": ["tirx.use_programtic_dependent_launch"]}


def chain(*kernels, early=True):
    """A program of `x`, its one input, and `w`, a weight. `what` picks a case within the kernels.

    A kernel is (body, the names of in0 and in1, the name of out). An old name is overwritten.
    """
    values = {name: relax.Var(name, relax.TensorType(*SPEC)) for name in "xw"}
    what = relax.Var("what", relax.TensorType((1,), "int32"))
    builder = relax.BlockBuilder()
    with builder.function("main", [*values.values(), what], {"num_input": 1}):
        for number, (body, reads, result) in enumerate(kernels):
            specs = [SPEC, SPEC, ((1,), "int32"), SPEC]
            text = f"const int what = *in2; {body}"
            func = handwritten.prim_func(text, specs, f"body{number}", helpers=HELPERS, block=64)
            name = builder.add_func(func.with_attrs(EARLY if early else {}), f"step{number}")
            arguments = [*(values[read] for read in reads), what]
            if result in values:
                call = relax.call_tir_inplace(name, [*arguments, values[result]], 3, values["x"].ty)
            else:
                call = relax.call_tir(name, arguments, values["x"].ty)
            values[result] = builder.emit(call)
        builder.emit_func_output(values[result])
    lowering = handwritten.lowering(TARGET)
    program = runner.build(builder.get(), pipeline=lowering, device="emulator", target=TARGET)
    return lambda what=0: program(X, W, np.int32([what]))


FIRST = "WAIT NEXT out[t] = in0[t] + 1;", "xw", "a"


def test_an_early_read_is_a_fault_unless_it_is_of_a_weight():
    second = "float v = READ((what ? in0 : in1) + t); WAIT NEXT out[t] = v + in0[t];", "aw", "b"
    program = chain(FIRST, second)
    np.testing.assert_array_equal(program(), X + 101)
    fault = r"step1_kernel.* read of byte \d+ of in0 before griddepcontrol.wait, while kernel step0"
    with pytest.raises(KernelFault, match=fault):
        program(1)
    np.testing.assert_array_equal(program(), X + 101)
    np.testing.assert_array_equal(chain(FIRST, second, early=False)(1), 2 * X + 2)


def test_an_input_may_come_from_the_callers_kernel():
    program = chain(("float v = READ((what ? in0 : in1) + t); WAIT out[t] = v;", "xw", "a"))
    np.testing.assert_array_equal(program(), W)
    with pytest.raises(KernelFault, match="the caller's last kernel may still write it"):
        program(1)


def test_an_early_write_must_not_overtake_a_read_of_the_same_bytes():
    reader = "WAIT if (what != 2) { NEXT } out[t] = in0[t % 32];", "aw", "b"
    writer = "if (t < 32) out[what ? t : t + 32] = 0; WAIT", "ww", "a"
    program = chain(FIRST, reader, writer)
    np.testing.assert_array_equal(program(), (X + 1) * (X < 32))
    with pytest.raises(KernelFault, match=r"write of byte \d+ of out .* may still read it"):
        program(1)
    # Where the reader lets nothing start, it has exited by then.
    np.testing.assert_array_equal(program(2), (X + 1) * (X >= 32))


def test_a_kernel_that_lets_the_next_start_before_its_own_wait_leaves_two_running():
    middle = "if (what == 1 && t == 9) { NEXT } if (what != 2) { WAIT } NEXT out[t] = 1;", "ww", "b"
    last = "float v = READ(in0 + t); WAIT out[t] = v + in1[t];", "ab", "c"
    program = chain(FIRST, middle, last)
    np.testing.assert_array_equal(program(), X + 2)
    for what in (1, 2):
        with pytest.raises(KernelFault, match="while kernel step0_kernel may still write it"):
            program(what)


def test_one_thread_may_wait_for_those_that_it_then_signals():
    body = """
    __shared__ u64 ready;
    if (t == 0) init(&ready, 1);
    __syncthreads();
    if (t == 40) { WAIT arrive(&ready); }
    if (what == 0) wait(&ready, 0);
    if (what == 1) __syncthreads();
    if (what == 2) __syncwarp();
    out[t] = in0[t];
    """
    program = chain(FIRST, (body, "aw", "b"))
    for what in (0, 1):
        np.testing.assert_array_equal(program(what), X + 1)
    with pytest.raises(KernelFault, match=r"thread \(31, 0, 0\): read of .* before griddep"):
        program(2)


def test_a_copy_counts_from_when_it_is_issued():
    body = """
    __shared__ float s[64];
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" :: "r"(shared(s + t)), "l"(in0 + t));
    WAIT asm volatile("cp.async.wait_all;" ::: "memory");
    out[t] = s[t];
    """
    with pytest.raises(KernelFault, match=r"read of .* before griddep"):
        chain(FIRST, (body, "aw", "b"))()


def test_the_checker_catches_our_own_kernels_if_their_wait_is_lost(monkeypatch):
    lines = source._dependent_launch
    monkeypatch.setattr(source, "_dependent_launch", lambda launch: lines(launch)[:-1])
    mod = module(lambda x: op.negative(op.abs(x)), uniform(64))
    result = check(mod, pipeline="unfused", device="emulator", target=TARGET, isolate=False)
    (finding,) = result.findings
    assert finding.kind == "fault" and "before griddepcontrol.wait" in finding.message
