"""The benchmark checks what it times, survives what fails, and reports what it measured."""

import argparse
import dataclasses
import functools
import json
import subprocess
import sys
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import tvm
from support import ROOT
from support.graphs import module

torch = pytest.importorskip("torch")

from support.host_card import HostCard  # noqa: E402

from relax_fuse import explain  # noqa: E402
from relax_fuse.bench import (  # noqa: E402
    collectives,
    contenders,
    decoders,
    decoding,
    jobs,
    models,
    streams,
    timing,
    training,
    whole_models,
    workloads,
)
from relax_fuse.bench.measure import measure_workload  # noqa: E402
from relax_fuse.bench.results import Result, Row, Run  # noqa: E402
from relax_fuse.cli import bench as command  # noqa: E402
from relax_fuse.cli import main  # noqa: E402
from relax_fuse.errors import UsageError  # noqa: E402
from relax_fuse.runner import build  # noqa: E402
from relax_fuse.target.options import resolve_target  # noqa: E402

REPRO = ROOT / "repro"


@pytest.fixture
def bench(tmp_path):
    """Run the command, and return its exit status and its JSON."""

    def run_command(*words):
        parser, path = argparse.ArgumentParser(), tmp_path / "results.json"
        command.add_arguments(parser)
        status = command.run(parser.parse_args(["--json", str(path), *map(str, words)]))
        return status, json.loads(path.read_text())

    return run_command


@pytest.fixture
def on_host(monkeypatch):
    """Give the command a stand-in for the GPU, and tiny sizes."""
    monkeypatch.setattr(timing, "Card", HostCard)
    monkeypatch.setattr(jobs, "copy_bandwidth", lambda card: timing.copy_bandwidth(card, 1 << 16))
    for name, case in workloads.CASES.items():
        monkeypatch.setitem(workloads.CASES, name, dataclasses.replace(case, full=case.tiny))


TINY_DECODER = decoders.Decoder(2, 1, 64, 96, 50, heads=4, kv_heads=2, length=16)
TINY_TRAINED = {
    "train_lora": decoders.Trained(TINY_DECODER, rank=8),
    "train_gpt": decoders.Trained(TINY_DECODER),
}


class ScriptedCard(HostCard):
    """A call takes as long as it says, and the host needs `host_seconds` to queue one."""

    host_seconds = 0.0

    def time_batch(self, call, count, spin_seconds):
        seconds = sum(call() for _ in range(count))
        return seconds if spin_seconds >= count * self.host_seconds else None


class TestTiming:
    def test_a_slow_host_lengthens_the_spin_and_not_the_time(self):
        card = ScriptedCard()
        card.host_seconds = 5e-3
        assert timing.Stopwatch(card, lambda: 7e-6).sample() == pytest.approx(7e-6)

    def test_a_call_that_waits_for_the_gpu_is_refused(self):
        card = ScriptedCard()
        card.host_seconds = float("inf")
        with pytest.raises(RuntimeError, match="waits for the GPU"):
            timing.Stopwatch(card, lambda: 7e-6)

    def test_contenders_are_interleaved_and_an_outlier_is_ignored(self):
        order = []

        def watch(name, seconds):
            durations = iter(seconds)
            card = ScriptedCard()
            return timing.Stopwatch(card, lambda: order.append(name) or next(durations)).sample

        watches = {"a": watch("a", [1, 1, 50, 1]), "b": watch("b", [2, 2, 2, 2])}
        order.clear()
        timings = timing.time_interleaved(watches, rounds=3)
        assert "".join(order) == "abbaab"
        assert (timings["a"].seconds, timings["b"].seconds) == (1, 2)

    @pytest.mark.parametrize(("host_is_late", "seconds"), [(False, 0.003), (True, None)])
    def test_events_enclose_the_work_of_every_stream(self, host_is_late, seconds, monkeypatch):
        log = []

        def noting(what):
            return lambda *_: log.append(what)

        event = SimpleNamespace(
            record=noting("event"), query=lambda: host_is_late, elapsed_time=lambda _: 3.0
        )
        current = SimpleNamespace(wait_stream=noting("join"))
        monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: event)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda: current)
        monkeypatch.setattr(torch.cuda, "_sleep", log.append)
        monkeypatch.setattr(torch.cuda, "synchronize", noting("wait"))
        ranks = [SimpleNamespace(wait_event=noting("hold"))] * 2
        timed = timing.time_queued(noting("work"), 0.02, untimed=noting("warm"), streams=ranks)
        assert timed == seconds
        assert " ".join(map(str, log)) == "40000000 warm event hold hold work join join event wait"

    def test_inputs_rotate_through_several_caches(self):
        card, seen = HostCard(), []
        card.cache_bytes = 50
        assert timing.input_set_count(card, 20) * 20 >= 4 * 50
        ring = timing.Ring([lambda number=number: seen.append(number) for number in range(3)])
        ring()
        ring()
        assert seen == [0, 1, 2, 0, 1]

    @pytest.mark.gpu
    def test_a_copy_is_timed_at_a_plausible_bandwidth(self):
        assert 0.1e12 < timing.copy_bandwidth(timing.Card()) < 20e12


class TestMeasuring:
    @pytest.mark.parametrize("dtype", command.DTYPES)
    def test_pytorch_passes_every_workloads_own_check(self, dtype):
        for name in workloads.CASES:
            workload = workloads.get(name, dtype, tiny=True)
            rivals = contenders.named(HostCard(), ["eager"], workload.module, None, workload)
            (result,) = measure_workload(HostCard(), workload, rivals, rounds=2).values()
            assert (name, result.error, result.correct) == (name, None, True)

    @pytest.mark.slow
    def test_dynamo_traces_every_workload_whole(self):
        for name in set(workloads.CASES) - set(workloads.SUITES["layers"]):
            # PyTorch traces its grouped GEMM in bfloat16 only.
            dtype = "bfloat16" if name in workloads.SUITES["moe"] else "float16"
            workload = workloads.get(name, dtype, tiny=True)
            torch.compiler.reset()
            traced = torch.compile(workload.torch_function, backend="eager", fullgraph=True)
            results = measure_workload(HostCard(), workload, {name: contenders.in_torch(traced)}, 2)
            assert (results[name].error, results[name].correct) == (None, True)

    def test_wrong_and_failing_contenders_do_not_hide_the_rest(self):
        workload = workloads.get("add_take", tiny=True)
        right = workload.torch_function
        one = torch.tensor([5])
        functions = {
            "right": right,
            "raises": lambda table, ids: 1 / 0,
            "other rows": lambda table, ids: right(table, ids.flip(0)),
            "one element": lambda *inputs: right(*inputs).put(one, torch.tensor([9.0]).half()),
            "nan": lambda *inputs: right(*inputs).put(one, torch.tensor([torch.nan]).half()),
            "dtype": lambda *inputs: right(*inputs).float(),
            "shape": lambda *inputs: right(*inputs)[None],
        }
        rivals = {name: contenders.in_torch(function) for name, function in functions.items()}
        results = measure_workload(HostCard(), workload, rivals, rounds=2)

        assert results.pop("right").correct
        assert results.pop("raises") == Result(error="ZeroDivisionError: division by zero")
        assert all(result.correct is False and result.microseconds for result in results.values())

    @pytest.mark.parametrize("name", TINY_TRAINED)
    @pytest.mark.parametrize("at", [None, 0, -1])
    def test_one_wrong_loss_or_gradient_makes_a_step_wrong(self, name, at, monkeypatch):
        def skewed(model, **_):
            def forward(*inputs):
                losses = model(*inputs)
                learnt = [x for x in model.parameters() if x.requires_grad]
                if at is None:
                    return losses + 0.1
                weight = learnt[at]
                return losses + (weight - weight.detach()).sum() * 0.01

            return forward

        monkeypatch.setattr(torch, "compile", skewed)
        names = ["fused", "eager", "stock"]
        results = training.measure_training(HostCard(), TINY_TRAINED[name], "float16", names, 2)
        assert {n: r.correct for n, r in results.items()} == {"fused": False, "eager": True}

    def test_stock_gets_the_target_on_which_it_uses_tensor_cores(self):
        class Spy(HostCard):
            def load(self, mod, pipeline, target):
                self.target = target

        card, hopper = Spy(), resolve_target("nvidia/nvidia-h100")
        contenders.stock(card, workloads.get("cube").module, hopper).prepare()
        assert dict(card.target.attrs) == {**hopper.attrs, "arch": "sm_90"}

    @pytest.mark.slow
    def test_a_new_process_takes_over_once_the_gpu_is_lost(self):
        card = HostCard()
        card.faulted = True
        job = jobs.Job("bert_large_out_m1024", "bfloat16", ("eager",), None, 2)
        first, second = jobs.run_jobs(card, [job, job])
        assert "eager left the GPU unusable" in first.error
        assert second.results["eager"].correct


class TestReporting:
    def run_of(self, *rows):
        return Run("Card", "sm_90a", {}, 2e12, list(rows))

    def row(self, name, ours, theirs):
        return Row(name, "float16", 10**8, 10**9, {"fused": ours, "stock": theirs})

    def test_ratios_and_their_geometric_mean(self):
        first, second = workloads.SUITES["layers"][:2]
        run = self.run_of(
            self.row(first, Result(100.0), Result(50.0)),
            self.row(second, Result(100.0), Result(800.0)),
            self.row("cube", Result(100.0), Result(1.0)),
        )
        assert str(run).splitlines()[3].split()[2:] == ["100.0", "50%", "10", "50.0", "0.50x"]
        assert "2 layers, float16, against stock: geometric mean 2.000x, least 0.500x" in str(run)

    def test_only_our_own_wrong_result_fails_the_run(self):
        right, wrong = Result(1.0, correct=True), Result(1.0, correct=False)
        assert self.run_of(self.row("cube", right, wrong)).ok
        assert "WRONG" in str(self.run_of(self.row("cube", right, wrong)))
        assert not self.run_of(self.row("cube", wrong, right)).ok
        assert not self.run_of(self.row("cube", right, Result(error="ValueError: no"))).ok

    def test_the_chart_shows_each_ratio_but_none_of_a_wrong_result(self, bench, tmp_path):
        pytest.importorskip("matplotlib")
        self.run_of(
            self.row("$rope$", Result(100.0, correct=True), Result(250.0, correct=False)),
            self.row("cube", Result(100.0, correct=False), Result(900.0, correct=True)),
        ).write_json(tmp_path / "results.json")
        bench("--no-run", "--plot", chart := tmp_path / "chart.svg")
        texts = set(ElementTree.parse(chart).getroot().itertext())
        assert {"$rope$", "2.50x (its result is wrong)", "than stock TVM"} <= texts
        assert not {"cube", "9.00x"} & texts

        (tmp_path / "results.json").write_text("[]")
        with pytest.raises(UsageError, match="not written by relax-fuse bench"):
            bench("--no-run", "--plot", chart)
        with pytest.raises(UsageError, match="none of them"):
            bench("--plot", tmp_path / "chart.txt")


class TestCommand:
    @pytest.mark.usefixtures("on_host")
    @pytest.mark.slow
    def test_a_workload_beside_its_peers(self, bench, capsys):
        status, document = bench("add_take", "--peers", "stock,eager,cublas", "--rounds", 2)
        (row,) = document["rows"]
        ours, stock = row["results"]["fused"], row["results"]["stock"]
        assert (status, list(row["results"])) == (0, ["fused", "stock", "eager"])
        assert all(result["correct"] for result in row["results"].values())
        assert row["speedup_over"]["stock"] == stock["microseconds"] / ours["microseconds"]
        assert f"{ours['microseconds']:.1f} [1]" in capsys.readouterr().out

    @pytest.mark.usefixtures("on_host")
    def test_a_file_that_stock_gets_wrong(self, bench):
        status, document = bench(REPRO / "bias_twice.py", "--rounds", 2)
        results = document["rows"][0]["results"]
        assert status == 0
        assert {name: r["correct"] for name, r in results.items()} == {
            "fused": True,
            "stock": False,
        }

    @pytest.mark.usefixtures("on_host")
    def test_a_symbolic_file_needs_its_sizes(self, bench, tmp_path):
        path = tmp_path / "double.json"
        path.write_text(tvm.ir.save_json(module(lambda x: (x + x, x * x), (("n", 8), "bfloat16"))))
        with pytest.raises(UsageError, match="--size n=SIZE"):
            bench(path)
        status, document = bench(path, "--size", "n=5", "--peers", "unfused", "--rounds", 2)
        assert (status, document["rows"][0]["needed_bytes"]) == (0, 3 * 5 * 8 * 2)

    @pytest.mark.usefixtures("on_host")
    def test_a_failing_workload_loses_only_its_row(self, bench, monkeypatch):
        broken = dataclasses.replace(workloads.CASES["rope"], full={})
        monkeypatch.setitem(workloads.CASES, "rope", broken)
        status, document = bench("rope", "add_take", "--peers", "", "--rounds", 2)
        failed, timed = document["rows"]
        assert status == 1
        assert failed["error"].startswith("TypeError")
        assert timed["results"]["fused"]["correct"]

    @pytest.mark.usefixtures("on_host")
    @pytest.mark.slow
    def test_a_model_and_the_share_of_its_attention(self, bench, monkeypatch, capsys):
        pytest.importorskip("transformers")
        tiny = dataclasses.replace(
            bert := models.MODELS["bert"], full=bert.tiny, batch=2, tokens=16
        )
        monkeypatch.setitem(models.MODELS, "bert", tiny)
        monkeypatch.setattr(
            whole_models, "make_model", functools.partial(models.make_model, layers=1)
        )
        launched = []

        def load(card, mod, pipeline, target):
            program = build(mod, pipeline=pipeline, device="emulator", target=target)
            launched.extend(explain(mod, target).kernels)
            return lambda *tensors: program.vm["main"](*tensors)

        monkeypatch.setattr(HostCard, "load", load)
        monkeypatch.setattr(
            HostCard, "trace_kernels", lambda *_: [(f"{k.name}_kernel", 1.0) for k in launched]
        )
        status, document = bench("bert", "--peers", "", "--rounds", 2)
        ours = document["rows"][0]["results"]["fused"]
        assert (status, ours["correct"], ours["attention_share"]) == (0, True, 1 / len(launched))
        assert "in attention's core" in capsys.readouterr().out

    @pytest.mark.usefixtures("on_host")
    @pytest.mark.slow
    def test_a_step_of_decoding_and_its_wall_time(self, bench, monkeypatch):
        tiny = decoders.Decoder(2, 1, 64, 96, 50, heads=4, kv_heads=2, length=20, capacity=32)
        monkeypatch.setitem(decoders.DECODERS, "decode_1b_b1", tiny)
        monkeypatch.setattr(decoding, "_WALL_CALLS", 1)
        status, document = bench("decode_1b_b1", "--peers", "eager", "--rounds", 2)
        (row,) = document["rows"]
        ours = row["results"]["fused"]
        assert (status, ours["correct"]) == (0, True) and ours["wall_microseconds"] > 0
        matrices = [x for x in decoding.Step(tiny).parameters() if x.ndim == 2]
        assert row["needed_bytes"] == 2 * (sum(x.numel() for x in matrices) + 2 * 2 * 2 * 21 * 16)

    @pytest.mark.usefixtures("on_host")
    @pytest.mark.slow
    def test_steps_of_training(self, bench, monkeypatch):
        for name, tiny in TINY_TRAINED.items():
            monkeypatch.setitem(decoders.TRAINED, name, tiny)
        status, document = bench("training", "--peers", "eager", "--rounds", 2)
        assert (status, [row["workload"] for row in document["rows"]]) == (0, list(TINY_TRAINED))
        for row in document["rows"]:
            assert row["results"]["fused"]["correct"] and row["speedup_over"]["eager"] > 0

    @pytest.mark.gpu
    @pytest.mark.slow
    def test_a_step_through_the_paged_cache_agrees_with_stock_tvm(self, bench, monkeypatch):
        tiny = decoders.Decoder(3, 1, 256, 512, 96, heads=4, kv_heads=2, length=40, is_int4=True)
        monkeypatch.setitem(decoders.SERVED, "paged_decode", decoders.Served(tiny, "batch_decode"))
        status, document = bench("paged_decode", "--peers", "stock", "--rounds", 2)
        assert (status, document["rows"][0]["results"]["fused"]["correct"]) == (0, True)

    @pytest.mark.gpu
    def test_on_the_gpu(self, bench):
        status, document = bench("add_take", "--peers", "eager")
        (row,) = document["rows"]
        assert status == 0
        assert (
            row["results"]["fused"]["kernel_count"] == 1 < row["results"]["eager"]["kernel_count"]
        )
        assert 0.5 < row["share_of_copy_bandwidth"] < 1.2

    def test_without_a_gpu(self, bench, monkeypatch):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        with pytest.raises(UsageError, match="needs an NVIDIA GPU"):
            bench()

    def test_without_pytorch(self, bench, monkeypatch):
        monkeypatch.setitem(sys.modules, "torch", None)
        with pytest.raises(UsageError, match="pip install torch"):
            bench()

    def test_bad_options_are_refused_before_any_work(self, bench, tmp_path):
        with pytest.raises(UsageError, match="no suite"):
            bench("missing.py")
        with pytest.raises(UsageError, match="cannot write"):
            bench("--json", tmp_path / "missing" / "results.json")
        with pytest.raises(SystemExit, match="2"):
            bench("--peers", "triton")


class TestOtherBenchmarks:
    @pytest.mark.slow
    def test_compile_time_is_a_command_and_a_module(self, capsys):
        options = ["--graphs", "diamonds", "--ops", "6", "--no-guard", "--profile"]
        assert main(["bench", "compile-time", "--out-of-range", "clamp", *options]) == 0
        command = [sys.executable, "-m", "relax_fuse.bench.compile_time", *options]
        as_module = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT)
        for text in (capsys.readouterr().out, as_module.stdout):
            assert text.splitlines()[1].split()[:2] == ["diamonds", "6"] and "cumulative" in text

    def test_the_table_of_a_lone_rank(self, monkeypatch, capsys):
        class Scripted:
            def __init__(self, mod, inputs, alone):
                self.seconds = lambda *_: 100e-6 if len(inputs) == 1 else 110e-6

        monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32")
        monkeypatch.setattr(timing, "Card", HostCard)
        monkeypatch.setattr(streams, "Streams", Scripted)
        monkeypatch.setattr(collectives, "_inputs", lambda form: [])
        only = "scatter 4096 x 4096"
        assert main(["bench", "collectives", "--table", "alone", "--only", only]) == 0
        last = capsys.readouterr().out.splitlines()[-1]
        assert last.endswith("4096 x 4096 x 4096 | 110.0 | 100.0 | 1.100 | 1.65x |")

    @pytest.mark.gpu
    def test_collectives_as_streams_on_the_gpu(self):
        options = ["--table", "streams", "--only", "norm 16 x", "--rounds", "3"]
        command = [sys.executable, "-m", "relax_fuse.bench.collectives", *options]
        done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT)
        _, _, _, fused, copied, _, same, _ = done.stdout.splitlines()[-1].split("|")
        assert float(fused) > 0 and float(copied) > 0 and same.strip() == "yes"

    @pytest.mark.parametrize(
        ("words", "message"),
        [
            (["collectives", "--json", "out.json"], "--json does not apply to collectives"),
            (["compile-time", "--rounds", "3"], "--rounds does not apply to compile-time"),
            (["memory", "--ranks", "2"], "--ranks does not apply to a workload"),
            (["memory", "collectives"], "give no other NAME"),
            (["compile-time", "--ops", "0"], "--ops must be positive"),
        ],
    )
    def test_options_that_would_be_ignored_are_refused(self, words, message, capsys):
        assert main(["bench", *words]) == 2
        assert message in capsys.readouterr().err
