"""Kernels are cached on disk, by all that affects them."""

import logging
import os
import pty
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tvm
import tvm_ffi
from support.graphs import module, uniform
from support.nvidia import target_for, toolkit_from_wheels
from tvm import relax
from tvm.relax import op

import relax_fuse
from relax_fuse import disk, extend, runner, waiting
from relax_fuse.errors import UsageError
from relax_fuse.target import machine_code
from relax_fuse.transform import cached, fuse_kernels


@pytest.fixture
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("RELAX_FUSE_CACHE_MB", "1")
    monkeypatch.setattr(disk, "cache_directory", lambda name: tmp_path / name)
    monkeypatch.setattr(cached, "own_source", lambda: "as imported")
    return disk.KernelCache.current()


@pytest.fixture
def plans(monkeypatch, cache):
    """Has an entry for each function that was planned."""
    planned, plan = [], fuse_kernels.plan_function
    monkeypatch.setattr(fuse_kernels, "plan_function", lambda *a: planned.append(1) or plan(*a))
    return planned


def scaled_rows(scale=2.0, width=8):
    def graph(table, ids):
        return op.multiply(op.take(table, ids, 0), relax.const(np.full(width, scale, "float32")))

    return module(graph, (("n", width), "float32"), ((3,), "int64"))


def test_a_second_build_plans_nothing_and_gives_the_same_program(plans, device):
    first = runner.build(scaled_rows(), device=device)
    count = len(plans)
    second = runner.build(scaled_rows(), device=device)
    assert len(plans) == count > 0 and second.cuda_source == first.cuda_source
    table, ids = uniform(5, 8), np.array([4, 0, -1])
    np.testing.assert_array_equal(second(table, ids), table[ids] * 2)


def test_whatever_affects_the_kernels_is_in_the_key(plans, monkeypatch):
    def is_planned(mod=None, target="nvidia/nvidia-h100", **options):
        count = len(plans)
        relax_fuse.get_pipeline(target, **options)(mod or scaled_rows())
        return len(plans) > count

    assert is_planned() and not is_planned()
    assert is_planned(scaled_rows(scale=3.0)) and is_planned(scaled_rows(width=4))
    assert is_planned(target="nvidia/nvidia-a100")
    changes = {"fuse": False, "out_of_range": "clamp", "tf32": True, "sm_count": 7, "guard": False}
    assert all(is_planned(**{name: value}) for name, value in changes.items())
    with tvm.transform.PassContext(disabled_pass=["CanonicalizeBindings"]):
        assert is_planned()
    assert not is_planned()
    monkeypatch.setattr(cached, "own_source", lambda: "the next release")
    assert is_planned()


def test_an_op_of_the_users_may_change_between_builds(cache, device):
    x = uniform(4)
    for factor in (2.0, 3.0):
        scaled = extend.define_op(
            "scaled_anew",
            result_type=lambda x: x,
            value=lambda at, x, by=factor: extend.apply("mul", extend.read(x, *at), by),
        )
        np.testing.assert_array_equal(runner.run(module(scaled, x), [x], device=device), x * factor)


@pytest.mark.parametrize(
    "note", [print, 1e-320, tvm.runtime.empty((2, 0, 4))], ids=["not written", "not read", "empty"]
)
def test_a_module_that_tvm_cannot_save_is_planned_each_time(plans, note):
    for count in (1, 2):
        relax_fuse.get_pipeline("nvidia/nvidia-h100")(scaled_rows().with_attr("note", note))
        assert len(plans) == count


def test_an_entry_that_is_torn_or_misplaced_is_a_miss(cache):
    cache.put("a", b"first" * 100)
    entry = (cache.directory / "a").read_bytes()
    assert cache.get("a") == b"first" * 100
    for name, content in [("b", entry), ("a", entry[:-1]), ("a", b""), ("a", entry[:-1] + b"?")]:
        (cache.directory / name).write_bytes(content)
        assert cache.get(name) is None


def test_the_entries_used_longest_ago_make_room(cache):
    for age, key in enumerate("cba", 1):
        cache.put(key, os.urandom(300_000))
        os.utime(cache.directory / key, (time.time() - 10 * age,) * 2)
    cache.get("a")
    cache.put("d", os.urandom(300_000))
    cache.put("too large", os.urandom(2 << 20))
    assert sorted(path.name for path in cache.directory.iterdir()) == ["a", "c", "d"]


def test_readers_see_only_whole_entries_while_others_write_and_evict(cache):
    values = {key: os.urandom(200_000) for key in "abcdefgh"}

    def use(key):
        cache.put(key, values[key])
        return all(cache.get(other) in (None, value) for other, value in values.items())

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(use, [*values] * 4))


def test_a_cache_that_cannot_be_written_is_only_a_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    cache = disk.KernelCache(tmp_path / "file" / "kernels", 1 << 20)
    with caplog.at_level(logging.WARNING):
        cache.put("a", b"a")
    assert cache.get("a") is None and "Kernels are not cached" in caplog.text


def test_the_size_must_be_a_number(monkeypatch):
    monkeypatch.setenv("RELAX_FUSE_CACHE_MB", "1GB")
    with pytest.raises(UsageError, match="RELAX_FUSE_CACHE_MB must be a whole number"):
        disk.KernelCache.current()


def test_machine_code_is_cached_by_source_architecture_and_flags(cache, monkeypatch):
    if not (root := toolkit_from_wheels()):
        pytest.skip("NVRTC's wheels are not installed")
    monkeypatch.setenv("CUDA_PATH", str(root))
    monkeypatch.setenv("TVM_CUDA_NVRTC_EXTRA_OPTS", f"-I{root}/include/cccl")
    machine_code.cache_machine_code()
    compiler = tvm_ffi.get_global_func("tvm_callback_cuda_compile")

    def entries_after(arch, head="namespace rf {}"):
        with target_for(arch):
            binary = compiler(f'{head} extern "C" __global__ void f(int* x) {{ *x = 1; }}')
        assert bytes(binary).startswith(b"\x7fELF")
        return len(list(cache.directory.iterdir()))

    assert [entries_after(arch) for arch in ("sm_80", "sm_80", "sm_90a")] == [1, 1, 2]
    assert entries_after("sm_90") == 2
    monkeypatch.setenv("TVM_CUDA_PTXAS_REG_LEVEL", "5")
    assert entries_after("sm_80") == entries_after("sm_80", head="") == 3


def test_a_terminal_is_shown_a_long_step_and_not_a_short_one():
    script = (
        f"import runpy, time; showing = runpy.run_path({waiting.__file__!r})['showing']\n"
        "with showing('short'): pass\n"
        "showing.__wrapped__.__globals__['_QUIET_SECONDS'] = 0\n"
        "with showing('long'): input()\n"
    )
    terminal, line = pty.openpty()
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stderr=line
    ) as run:
        os.close(line)
        shown = os.read(terminal, 100)
        run.communicate(b"\n")
    os.close(terminal)
    assert shown.startswith(b"\r\x1b[Klong (")
