import collections
import json
import os
import signal
import time

import pytest
import tvm
import tvm_ffi
from tvm import relax

from relax_fuse import get_pipeline
from relax_fuse.bridge.updates import updates_of
from relax_fuse.bridge.writes import Writes
from relax_fuse.checker import driver, isolation
from relax_fuse.checker.fuzz import campaign, fuzz
from relax_fuse.checker.fuzz.draft import FLOATS, FP8, INTEGERS
from relax_fuse.checker.fuzz.generate import generate, trials_of
from relax_fuse.checker.graph import Graph
from relax_fuse.checker.reference import evaluate
from relax_fuse.cli import main
from relax_fuse.frontend.files import load_module
from relax_fuse.testing import assert_fused


def test_our_pipeline_survives_a_quick_run(device, tmp_path, capsys):
    output = tmp_path / "failures"
    status = main(["fuzz", "--count", "25", "--device", device, "-o", str(output), "--json"])
    summary = json.loads(capsys.readouterr().out)
    assert summary["groups"] == [] and status == 0
    assert summary["checked"] == 25 and summary["undecided"] == 0
    assert {"pointwise", "row", "scatter"} <= set(summary["kernels"])
    assert not output.exists()


@pytest.mark.parametrize(
    ("options", "clamped"),
    [([], [0, 2]), (["--out-of-range", "trap"], []), (["--out-of-range", "clamp"], [0, 1, 2])],
)
def test_indices_out_of_range_are_drawn_only_where_they_are_clamped(
    options, clamped, monkeypatch, capsys
):
    def tell(subject, mod, wild_integers, target):
        raise ValueError(f"{subject.out_of_range} {wild_integers}")

    monkeypatch.setattr(campaign, "trials_of", lambda *_, wild_integers: wild_integers)
    monkeypatch.setattr(campaign, "_merged", lambda failures: failures)
    monkeypatch.setattr(campaign.Subject, "test", tell)
    main(["fuzz", "--count", "3", "--device", "emulator", "--json", *options])
    told = [group["message"] for group in json.loads(capsys.readouterr().out)["groups"]]
    modes = ["clamp True" if seed in clamped else "trap False" for seed in range(3)]
    assert told == [f"ValueError: {mode}" for mode in modes]


@pytest.mark.slow
def test_graphs_are_valid_and_varied():
    seen = collections.Counter()
    for seed in range(250):
        graph, sizes = generate(seed)
        mod = graph.module()
        assert relax.analysis.check_well_formed(mod) and not graph.stale_reads
        inputs = [trial.inputs for trial in trials_of(mod, sizes, seed, wild_integers=True)]
        evaluate(mod, inputs[-1])
        extents = {extent for each in inputs for x in each for extent in x.shape}
        seen.update([*graph.ops, *(x.dtype.name for x in inputs[0]), *extents])
        seen.update(str(node.expr.attrs.mode) for node in graph.nodes if node.op == "take")
        seen.update(symbolic=len(sizes) > 1, several=len(graph.outputs) > 1)
        seen.update(primitive=len(mod.functions) > 1)
    wanted = [
        *("take", "fast", "clip", "wrap", "nan", "gather_elements", "gather_nd", "index_tensor"),
        *("scatter_elements", "scatter_nd", "index_put", "concat", "nn.pad", "strided_slice"),
        *("matmul", "sum", "argmax", "nn.softmax", "nn.layer_norm", "nn.rms_norm"),
        *("call_tir_inplace", "nn.conv2d"),
        *(*FLOATS, *FP8, *INTEGERS, "bool", 0, 1, 129, "symbolic", "several", "primitive"),
    ]
    assert [feature for feature in wanted if not seen[feature]] == []


def test_updates_of_state_are_drawn_and_survive_being_taken_apart():
    modules = [generate(seed)[0].module() for seed in range(6, 46, 8)]
    stated = [updates_of(mod["main"]) for mod in modules]
    assert sum(map(bool, stated)) >= 3
    assert [updates_of(Graph.of(mod).module()["main"]) for mod in modules] == stated


def test_a_seed_always_gives_the_same_graph():
    first, again, other = (generate(seed)[0].module() for seed in (7, 7, 8))
    assert tvm_ffi.structural_equal(first, again) and not tvm_ffi.structural_equal(first, other)


@pytest.mark.parametrize(
    ("seed", "symptom", "ops"),
    [
        pytest.param(277, "mismatch", {"matmul", "add"}, id="an epilogue runs twice"),
        pytest.param(308, "mismatch", {"not_equal", "where"}, id="float algebra"),
        pytest.param(51, "mismatch", {"power"}, id="a power of a negative number"),
        pytest.param(1405, "fault: out-of-bounds write", {"matmul"}, id="a GEMV overruns"),
    ],
)
def test_stock_tvm_is_caught(seed, symptom, ops):
    (group,) = fuzz(1, seed=seed, pipeline="stock", device="emulator", reductions=0).groups
    assert group.symptom == f"stock {symptom}" and ops <= set(group.ops)


@pytest.mark.slow
def test_a_copy_that_is_elided_before_a_write_is_caught_and_reduced(monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr(Writes, "__contains__", lambda *_: False)
        (group,) = fuzz(1, seed=63, device="emulator", output=tmp_path).groups
    reduced = load_module(group.script)
    assert "call_tir_inplace" in group.ops and len(group.ops) < len(generate(63)[0].ops)
    # With one element, the loop that runs backwards would be lifted.
    assert {int(n) for param in reduced["main"].params for n in param.ty.shape.values} <= {1, 2}
    assert_fused(reduced, device="emulator")


def failing_on(op, misbehave):
    def transform(mod, _):
        if op in Graph.of(mod).ops:
            misbehave()
        return get_pipeline(None)(mod)

    return tvm.transform.module_pass(transform, opt_level=0, name="Planted")


def segfault():
    signal.signal(signal.SIGSEGV, signal.SIG_DFL)
    os.kill(os.getpid(), signal.SIGSEGV)


def test_crashes_are_survived_grouped_and_reduced(tmp_path):
    seeds = range(4)
    op, _ = collections.Counter(o for s in seeds for o in set(generate(s)[0].ops)).most_common()[0]
    crashing = [seed for seed in seeds if op in generate(seed)[0].ops]
    pipeline = failing_on(op, segfault)
    summary = fuzz(4, pipeline=pipeline, device="emulator", jobs=2, reductions=1, output=tmp_path)
    (group,) = summary.groups
    assert summary.checked == 4 and sorted(group.seeds) == crashing and len(crashing) > 1
    assert "died of SIGSEGV while compiling" in group.message
    assert group.is_reduced and Graph.of(load_module(group.script)).ops == [op]
    assert {path.name for path in tmp_path.iterdir()} == {f"seed_{seed}.py" for seed in crashing}


@pytest.mark.slow
def test_forked_workers_can_each_keep_an_interpreter_as_they_do_for_a_gpu(monkeypatch):
    def in_a_fresh_interpreter(job, *, isolate, timeout):
        return isolation.in_fresh_interpreter(job, timeout)

    monkeypatch.setattr(driver, "execute", in_a_fresh_interpreter)
    summary = fuzz(5, device="emulator", jobs=2)
    assert summary.ok and summary.checked == 5 and len(summary.targets) == 3


def test_a_hang_is_a_finding():
    pipeline = failing_on(generate(0)[0].ops[0], lambda: time.sleep(600))
    (group,) = fuzz(1, pipeline=pipeline, device="emulator", reductions=0, timeout=0.5).groups
    assert group.symptom.startswith("custom hang")


@pytest.mark.parametrize(
    ("misbehave", "symptom"), [(segfault, "checker crash"), (lambda: 1 / 0, "checker error")]
)
def test_a_fault_of_the_checker_itself_is_no_pass(misbehave, symptom, monkeypatch):
    monkeypatch.setattr(campaign, "trials_of", lambda *_, **__: misbehave())
    summary = fuzz(2, device="emulator")
    assert not summary.ok and [(g.symptom, g.seeds) for g in summary.groups] == [(symptom, [0, 1])]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--count", "0"], "must be 1 or more"),
        (["--jobs", "0"], "must be 1 or more"),
        (["--target", "llvm"], "generates CUDA"),
        (["-o", __file__], "is not a writable directory"),
    ],
)
def test_bad_usage_is_one_line(options, message, capsys):
    assert main(["fuzz", "--device", "emulator", *options]) == 2
    assert message in capsys.readouterr().err
