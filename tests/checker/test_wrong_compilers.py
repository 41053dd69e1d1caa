"""Our compiler with one fault planted in it and the guard off: `check` must catch each.

The unfused program of the same check is compiled without the fault, and must pass.
"""

import re
from dataclasses import replace

import numpy as np
import pytest
import tvm
from support.graphs import module, uniform
from support.updates import put, updating
from tvm.relax import op

from relax_fuse import check, get_pipeline, pipeline
from relax_fuse.emit import source, tiling
from relax_fuse.emit.emitter import Emitter
from relax_fuse.ir import value
from relax_fuse.ir.index import ONE, ZERO, extremum
from relax_fuse.ir.node import Rewriter
from relax_fuse.ir.value import TRUE, Load, Lookup, Op, Reduce, load
from relax_fuse.ops import grouped_matmul
from relax_fuse.plan import function, overwrites
from relax_fuse.schedules import dispatch, pointwise
from relax_fuse.schedules.gemm import hooks
from relax_fuse.target.options import resolve_target
from relax_fuse.testing import assert_fused
from relax_fuse.transform import FuseKernels, GuardError, store_updates

H100 = resolve_target("nvidia/nvidia-h100")
WIDE_WARPS = resolve_target({"kind": "cuda", "arch": "sm_90a", "thread_warp_size": 64})


def f32(*shape):
    return shape, "float32"


def run_check(plant, mod, inputs=None, target=H100):
    """Wrong kernels never go to a GPU, where an overrun would spoil the tests that follow."""

    def compile_wrongly(given, _):
        with pytest.MonkeyPatch.context() as patch:
            other = plant(patch)
            return get_pipeline(target, guard=False)(other or given)

    wrong = tvm.transform.module_pass(compile_wrongly, opt_level=0, name="Planted")
    return check(mod, inputs, pipeline=wrong, device="emulator", target=target, quiet=True)


def caught(*args, **options):
    result = run_check(*args, **options)
    assert result.verdict == "FAIL"
    (finding,) = result.findings
    assert finding.program == "custom" and finding.kind != "compile", finding.details
    return finding


def rewriting(visit):
    """Each node of each kernel goes through `visit` before it is scheduled."""

    def plant(patch):
        schedule = dispatch.schedule

        def wrong(kernel, options):
            return schedule(kernel.rewritten(Rewriter(visit=visit)), options)

        patch.setattr(dispatch, "schedule", wrong)

    return plant


def editing(header, old, new):
    def plant(patch):
        read = source._header
        assert old in read(header)
        patch.setattr(
            source, "_header", lambda x: read(x).replace(old, new) if x == header else read(x)
        )

    return plant


def rounding_down(schedule):
    return lambda patch: patch.setattr(schedule, "ceil_div", lambda size, tile: size // tile)


def gather():
    return module(lambda x, ids: op.exp(op.take(x, ids, 0)), f32(9, 8), ((1,), "int32"))


def long_sums():
    return module(lambda x: op.sum(x, 1), f32(3, 4096))


def test_index_dropped():
    finding = caught(rewriting(lambda n: ZERO if isinstance(n, Lookup) else n), gather())
    assert finding.kind == "mismatch" and finding.culprit.kernel == "fused_take_exp"


def test_negative_index_not_wrapped():
    def clamp(node):
        if not isinstance(node, Lookup):
            return node
        index = value.op("max", node.value, value.const(0, node.value.dtype))
        return value.lookup(index, node.extent)

    inputs = [uniform(9, 8), np.array([-2], "int32")]
    assert caught(rewriting(clamp), gather(), inputs).kind == "mismatch"


def overtaking(patch):
    """Nothing keeps a read ahead of the write that takes its storage."""
    patch.setattr(overwrites.Overwrites, "objection", lambda *_: None)
    patch.setattr(overwrites.Overwrites, "writers_of", lambda *_: set())
    patch.setattr(function, "save_old_values", lambda steps, _: (steps, []))


def replacing(cache, ids, rows):
    new = put(cache, ids, rows)
    return new, op.take(cache, ids, 0) - op.take(new, ids, 0)


def shifting(cache, *_):
    return op.slice_scatter(cache, op.strided_slice(cache, [0], [0], [8]), 1, 9, 1)


@pytest.mark.parametrize(("graph", "kind"), [(replacing, "mismatch"), (shifting, "fault")])
def test_a_write_overtakes_a_read(graph, kind):
    """The reader is a later kernel, or another thread of the same. The guard sees both too."""
    mod = updating(graph, f32(9, 8), ((2,), "int32"), f32(2, 8))
    assert caught(overtaking, mod).kind == kind
    with pytest.MonkeyPatch.context() as patch, pytest.raises(GuardError, match=r"\[overtaken\]"):
        overtaking(patch)
        get_pipeline(H100)(mod)


def test_the_guard_sees_a_write_overtake_a_map_of_experts():
    def graph(experts, ids, x, weights):
        new = put(experts, ids, ids)
        scaled = x * op.astype(op.expand_dims(new, 1), "float32")
        return new, grouped_matmul(scaled, weights, experts, alignment=8)

    mod = updating(graph, ((16,), "int32"), ((2,), "int32"), f32(16, 8), f32(2, 8, 8))
    get_pipeline(H100)(mod)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(GuardError, match=r"\[overtaken\]"):
        overtaking(patch)
        get_pipeline(H100)(mod)


def test_an_update_is_returned_but_not_stored():
    def plant(patch):
        patch.setattr(store_updates._Storing, "_stored", lambda _, result, __: result)

    assert caught(plant, updating(op.add, f32(8), f32(8))).kind == "mismatch"


def test_bias_twice():
    def again(node):
        is_bias = isinstance(node, Load) and len(node.tensor.shape) == 1
        return value.op("add", node, node) if is_bias else node

    mod = module(lambda a, b, bias: op.matmul(a, b) + bias, f32(9, 40), f32(40, 24), f32(24))
    assert caught(rewriting(again), mod).kind == "mismatch"


def test_tail_tile_skipped():
    finding = caught(rounding_down(pointwise), module(op.exp, f32(1001)))
    assert finding.kind == "mismatch" and finding.culprit.element.index > (0,)


def test_tail_tile_skipped_only_at_some_symbolic_sizes():
    def plant(patch):
        def all_but_a_ragged_last(size, tile):
            return extremum("max", size // tile, ONE)

        patch.setattr(pointwise, "ceil_div", all_but_a_ragged_last)
        patch.setattr(pointwise, "_unroll", lambda *_: 1)

    finding = caught(plant, module(op.exp, f32("n", 3)))
    assert finding.kind == "mismatch" and finding.sizes["n"] > 1


def test_last_step_of_a_product_skipped():
    mod = module(op.matmul, f32(64, 70), f32(70, 64))
    assert caught(rounding_down(hooks), mod).kind == "mismatch"


def test_barrier_removed():
    finding = caught(editing("cuda/reduce.cuh", "__syncthreads();", ""), long_sums())
    assert finding.kind in ("fault", "mismatch")


def test_barrier_removed_from_a_main_loop():
    mod = module(op.matmul, f32(64, 128), f32(128, 64))
    finding = caught(editing("gemm/plain.cuh", "__syncthreads();", ""), mod)
    assert finding.kind in ("fault", "mismatch")


def test_overrun_of_an_output_whose_values_are_right():
    def plant(patch):
        store = Emitter.store

        def and_one_past_the_end(self, tensor, *args, **options):
            store(self, tensor, *args, **options)
            store(self, tensor, tensor.size, value.const(0, tensor.dtype))

        patch.setattr(Emitter, "store", and_one_past_the_end)

    assert caught(plant, module(op.exp, f32(100))).kind == "fault"


def test_overrun_of_an_input_whose_values_are_unused():
    def plant(patch):
        def unclamped(vector, lane, lanes, extent):
            return replace(
                tiling.position(vector, lane, lanes, extent), index=vector * lanes + lane
            )

        patch.setattr(pointwise, "position", unclamped)

    def graph(x, ids):
        return op.take(x, ids, 0)

    assert caught(plant, module(graph, f32(9), ((101,), "int32"))).kind == "fault"


def test_axes_swapped():
    def transpose(node):
        if not isinstance(node, Load):
            return node
        return load(node.tensor, [node.offset % 8 * 8 + node.offset // 8], TRUE)

    assert caught(rewriting(transpose), module(op.exp, f32(8, 8))).kind == "mismatch"


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_accumulation_in_float16(dtype):
    def plant(patch):
        line = Emitter.line

        def rounding(self, text):
            line(self, re.sub(r"\b(add\([^()]*\));", r"cast<f32>(cast<f16>(\1));", text))

        patch.setattr(Emitter, "line", rounding)

    assert caught(plant, module(lambda x: op.sum(x, 1), ((64, 512), dtype))).kind == "mismatch"


def test_maximum_that_starts_from_zero():
    def from_zero(node):
        is_maximum = isinstance(node, Reduce)
        return value.op("max", node, value.const(0, node.dtype)) if is_maximum else node

    mod = module(lambda x: op.max(op.negative(op.abs(x)), 1), f32(5, 40))
    assert caught(rewriting(from_zero), mod).kind == "mismatch"


def test_nan_swallowed():
    def by_comparison(node):
        if not (isinstance(node, Op) and node.name == "max"):
            return node
        return value.op("select", value.op("lt", *node.args[::-1]), *node.args)

    x = uniform(16)
    x[5] = np.nan
    assert caught(rewriting(by_comparison), module(op.nn.relu, x), [x]).kind == "mismatch"


def test_output_of_the_wrong_shape():
    transposed = module(lambda x: op.reshape(op.exp(x), (3, 2)), f32(2, 3))
    finding = caught(lambda _: transposed, module(op.exp, f32(2, 3)))
    assert "has shape (3, 2), expected (2, 3)" in finding.message


def test_32_lanes_assumed_on_64():
    plant = editing("cuda/reduce.cuh", "lanes < Warp", "lanes < 32")
    assert run_check(plant, long_sums()).ok
    assert caught(plant, long_sums(), target=WIDE_WARPS).kind == "mismatch"


def test_fusion_silently_declined(monkeypatch):
    def never_fusing(target, *, fuse, **options):
        return FuseKernels(target, fuse=False, **options)

    assert_fused(gather(), kernels=1, device="emulator")
    monkeypatch.setattr(pipeline, "FuseKernels", never_fusing)
    with pytest.raises(AssertionError, match="expected kernels 1, got 2"):
        assert_fused(gather(), kernels=1, device="emulator")
