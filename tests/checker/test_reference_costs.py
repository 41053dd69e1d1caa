"""The reference does no work twice, and waits for no threads that it does not need."""

from collections import Counter

import numpy as np
import pytest
import tvm
from support.graphs import bind, module, uniform
from support.llm import paged_llama
from tvm import relax
from tvm.relax import op

from relax_fuse.checker.calls import with_main
from relax_fuse.checker.execution import Job
from relax_fuse.checker.follow import follow
from relax_fuse.checker.inputs import make_inputs
from relax_fuse.checker.isolation import execute
from relax_fuse.checker.observation import Invocation, Observation, Observer
from relax_fuse.checker.reference import (
    Bounded,
    Replay,
    Step,
    Trace,
    blas,
    demands,
    evaluate,
    memo,
    sampling,
)
from relax_fuse.checker.reference import trace as tracing
from relax_fuse.checker.reference.reductions import sum_of_products
from relax_fuse.checker.reference.registry import Kind
from relax_fuse.checker.reference.replay import stored
from relax_fuse.checker.reference.selections import pick, selected
from relax_fuse.target.options import resolve_target

X, DEPTH = uniform(4, 8), 12


def chain(x):
    for _ in range(DEPTH):
        x = bind(op.sin(x))
    return x


@pytest.mark.parametrize(("capacity", "is_kept"), [(memo._CAPACITY, True), (4 * X.size, False)])
def test_kernels_past_a_vague_tensor_share_their_bounds(capacity, is_kept, monkeypatch):
    """The bounds of the second tensor say nothing, so all later ones are judged from the first."""
    trace = Trace(module(lambda x: chain(op.sin(op.exp(x)) * relax.const(1e9)), X), [X])
    first, _, _, *later = (step.result.numpy() for step in trace.steps.order)
    contents = dict(enumerate([first, *(x / 2 for x in later)], 1))
    calls = [Invocation("kernel", (n - 1,), (n,)) for n in contents]
    bounded, rounded = Counter(), Step.rounded
    monkeypatch.setattr(memo, "_CAPACITY", capacity)
    monkeypatch.setattr(Step, "rounded", lambda s, *xs: bounded.update([s]) or rounded(s, *xs))
    assert follow(trace, Observation(calls, contents, (len(contents),))).fault is None
    assert (max(bounded.values()) <= 2) == is_kept, bounded.values()


def test_replays_that_share_a_memo_keep_their_own_operands():
    trace, shared = Trace(module(chain, X), [X]), memo.Memo()
    first, *_, last = (step.result for step in trace.steps.order)
    for known in ({first: stored(X)}, {first: stored(-X)}, {}):
        alone, sharing = (Replay(trace.steps, known, memo=m).bounds(last) for m in (None, shared))
        np.testing.assert_array_equal([sharing.lo, sharing.hi], [alone.lo, alone.hi])


@pytest.mark.skipif("openblas" not in str(np.show_config("dicts")), reason="another BLAS")
@pytest.mark.parametrize(("side", "threads"), [(64, 1), (600, 2)])
def test_only_large_products_get_several_threads(side, threads):
    get, put = blas.thread_controls()
    before, seen = get(), set()
    x = Bounded.exactly(np.ones((side, side)), "float32")
    put(2)
    try:
        sum_of_products(lambda a, b: seen.add(get()) or a @ b, x, x, side)
        assert seen == {threads} and get() == 2
    finally:
        put(before)


def places_followed(monkeypatch):
    """Gets the size of each array of places that is followed back through a copy."""
    sizes, located = [], demands._located
    monkeypatch.setattr(demands, "_located", lambda at, n: sizes.append(at.size) or located(at, n))
    return sizes


COPIES = {
    "slice": lambda x: op.strided_slice(x, [0, 2], [18, 3], [1, 20], [-2, 3]),
    "split": lambda x: op.split(x, [5, 9], 1)[2],
    "repeat": lambda x: op.repeat(x, 3, 1),
    "tile": lambda x: op.tile(x, [2, 1, 2]),
    "flip": lambda x: op.flip(x, 1),
    "broadcast": lambda x: op.broadcast_to(op.strided_slice(x, [1], [4], [5]), (20, 9, 24)),
    "concat": lambda x: op.concat([x, op.strided_slice(x, [1], [4], [5]), op.flip(x, 0)], -2),
    "reshape": lambda x: op.reshape(x, (4, 5, 1, 16, 2, 12, 1)),
    "merge": lambda x: op.reshape(op.reshape(x, (20, 16, 4, 6)), (20, 64, 6)),
}


@pytest.mark.parametrize("name", COPIES)
def test_a_part_of_a_copy_is_followed_back_by_axes_and_not_by_elements(name, monkeypatch):
    monkeypatch.setattr(tracing, "_LARGEST_FLOATS", 0)
    x, rng = uniform(20, 16, 24), np.random.default_rng(0)
    mod, followed = module(COPIES[name], x), places_followed(monkeypatch)
    trace, expected = Trace(mod, [x], defers=True), evaluate(mod, [x])
    for share in (0.2, 0.5, 0.9, 2) * 4:
        places = (np.flatnonzero(rng.random(n) < share) for n in expected.shape)
        at = tuple(map(selected, places, expected.shape))
        part = Replay(trace.steps, {}).bounds(trace.outputs, at)
        np.testing.assert_array_equal(part.value, pick(expected, at))
    assert max(followed) <= 64


@pytest.mark.parametrize("axis", [0, None])
def test_a_part_of_a_concatenation_may_leave_out_a_lone_element(axis, monkeypatch):
    monkeypatch.setattr(tracing, "_LARGEST_FLOATS", 0)
    inputs = [np.float32([7]), np.float32([1, 2, 3])]
    mod = module(lambda a, b: op.concat([op.negative(a), b], axis), *inputs)
    trace = Trace(mod, inputs, defers=True)
    assert Replay(trace.steps, {}).bounds(trace.outputs, (np.arange(1, 3),)).value.tolist() == [
        1,
        2,
    ]


def test_decoding_follows_no_cached_key_by_its_elements(monkeypatch):
    monkeypatch.setattr(tracing, "_LARGEST_FLOATS", 2**9)
    calls = ["prefill:seq_len=100", "decode"]
    mod, *_ = with_main(paged_llama(resolve_target(None)), None, calls, None)
    trace, followed = Trace(mod, make_inputs(mod), defers=True), places_followed(monkeypatch)
    mixed = [step.result for step in trace.steps.order if step.op == "astype"][-1]
    Replay(trace.steps, {}).bounds(mixed, (None, None, np.arange(1), None))
    assert 0 < max(followed) <= 4 * 64


def sampled(x):
    uncertain = Bounded.exactly(x, "float32").widened(1e-3)
    rng = np.random.default_rng(0)
    return sampling.with_samples(uncertain, lambda _: uncertain, (), Kind.POINTWISE, rng)


def test_samples_of_the_same_operands_are_drawn_from_two_ends(monkeypatch):
    draws, draw = [], sampling._draw
    monkeypatch.setattr(sampling, "_draw", lambda *xs: draws.append(xs) or draw(*xs))
    samples = np.array(sampled(X).samples)
    assert len(draws) == 2 and len(samples) == sampling.SAMPLES
    assert (samples.min(0) < X).all() and (samples.max(0) > X).all()


def test_a_large_copy_makes_its_samples_only_as_they_are_read(monkeypatch):
    monkeypatch.setattr(sampling, "_LARGEST_HELD_COPY", 0)
    copies, first = [], sampled(X)

    def roll(operands):
        copies.append(operands)
        return operands[0].map(lambda v: np.roll(v, 1))

    def rolled(x):
        return sampling.with_samples(roll((x,)), roll, (x,), Kind.MOVE, None)

    x = rolled(first)
    assert len(copies) == 2
    for _ in range(1000):
        x = rolled(x)
    np.testing.assert_array_equal(list(x.samples), [np.roll(v, 1001) for v in first.samples])


def test_a_weight_that_every_call_transposes_is_kept_once(device):
    layer = module(lambda x, w: op.matmul(x, op.permute_dims(w)), X, uniform(6, 8))
    layer["main"] = layer["main"].with_attr("num_input", 1)
    mod, *_ = with_main(layer, None, ["main"] * 3, None)
    job = Job(mod, "unfused", device, resolve_target(None), [make_inputs(mod)], observe=True)
    (run,) = execute(job, isolate=False, timeout=1).runs
    transposed = [x for x in run.observation.contents.values() if x.shape == (8, 6)]
    assert len(transposed) == 3 and len(set(map(id, transposed))) == 1


def test_a_kernel_that_writes_something_else_the_second_time_is_seen_to():
    observer, weight = Observer(tvm.IRModule(), copies=True), tvm.runtime.tensor(X)
    observer.begin([X], [weight])
    for contents in (X, -X):
        result = tvm.runtime.tensor(contents)
        observer(None, "vm.builtin.alloc_tensor", False, result)
        observer(None, "kernel", False, None, weight, result)
    np.testing.assert_array_equal(list(observer.observation.contents.values()), [X, -X])
