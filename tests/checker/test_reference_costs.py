"""The reference does no work twice, and waits for no threads that it does not need."""

from collections import Counter

import numpy as np
import pytest
from support.graphs import bind, module, uniform
from tvm import relax
from tvm.relax import op

from relax_fuse.checker.follow import follow
from relax_fuse.checker.observation import Invocation, Observation
from relax_fuse.checker.reference import Bounded, Replay, Step, Trace, blas, memo
from relax_fuse.checker.reference.reductions import sum_of_products
from relax_fuse.checker.reference.replay import stored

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
