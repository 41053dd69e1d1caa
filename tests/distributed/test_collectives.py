"""Collectives among real processes: the fused kernels, and the process group in their place."""

import time

import pytest
import tvm
import tvm_ffi
from support import parallel_graphs as graphs
from support.ranks import build, on_ranks

import relax_fuse

CHUNKWISE = "tiles wait for allgather chunk by chunk"
#: Few enough that a block takes several tiles.
SMS = 3


def run_case(world, make, arguments, calls=({}, {}, {}, {}), arch=None, fuse=True):
    """Four calls go around the ring. One rank is late for each, so the others run ahead."""
    case, target = make(world.size, *arguments), arch and {"kind": "cuda", "arch": arch}
    mod, options = case.module(), {"fuse": fuse, "sm_count": SMS}
    pipeline = relax_fuse.get_pipeline(target, **options)
    program = build(world, mod, pipeline=pipeline, target=target)
    for call, sizes in enumerate(calls):
        inputs = case.inputs(world.rank, call, **sizes)
        time.sleep(0.1 * (call % world.size == world.rank))
        case.verify(world.rank, program(*inputs), call, **sizes)
    report = relax_fuse.explain(mod, target, **options)
    ours = [kernel.name for kernel in report.kernels if kernel.kind != "collective"]
    assert program.launches is None or len(program.launches) == len(ours)
    return report


def report_of(ranks, device, *arguments, **options):
    first, *others = on_ranks(ranks, device, run_case, *arguments, **options)
    assert others == [first] * (ranks - 1)
    return first


def assert_fused(report, *kernels):
    """Each of `kernels` is a kind, and then what each of its schedules must say."""
    assert [kernel.kind for kernel in report.kernels] == [kind for kind, *_ in kernels], report
    for kernel, (_, *notes) in zip(report.kernels, kernels, strict=True):
        assert all(note in schedule for note in notes for schedule in kernel.schedules), report
    assert not any("process group" in declined.reason for declined in report.declined)


@pytest.mark.parametrize(
    ("ranks", "rows", "dtype"), [(1, 70, "float16"), (4, 150, "bfloat16"), (8, 9, "float16")]
)
def test_all_gather_gemm(device, ranks, rows, dtype):
    report = report_of(ranks, device, graphs.gather_gemm, (rows, dtype))
    assert_fused(report, ("gemm", CHUNKWISE))
    assert {"ccl.allgather", "matmul", "nn.relu"} <= set(report.kernels[0].ops)


@pytest.mark.slow
def test_all_gather_gemm_whose_product_is_reduced_in_pieces(device):
    report = report_of(2, device, graphs.gather_gemm_max, (200, "float16", 1000), ({}, {}))
    assert_fused(report, ("gemm", CHUNKWISE, "reduced in pieces"), ("row",))


def test_all_gather_gemm_with_symbolic_rows(device):
    calls = [{"m": m} for m in (300, 1, 0, 67, 300)]
    report = report_of(2, device, graphs.gather_gemm, ("m", "float16", 40, 72, {"m": 300}), calls)
    assert [kernel.kind for kernel in report.kernels] == ["gemm"]
    assert CHUNKWISE in report.kernels[0].schedules[0]


@pytest.mark.parametrize(("arch", "k"), [("sm_80", 72), (None, 35)])
def test_a_gemm_with_no_idle_warps_gathers_first(device, arch, k):
    report = report_of(3, device, graphs.gather_gemm, (37, "float16", 40, k), [{}] * 2, arch)
    assert_fused(report, ("gemm", "starts with allgather"))


@pytest.mark.parametrize(("ranks", "rows", "n"), [(4, 268, 136), (3, 69, 37)])
def test_gemm_reduce_scatter(device, ranks, rows, n):
    report = report_of(ranks, device, graphs.gemm_scatter, (rows, "bfloat16", n))
    assert_fused(report, ("gemm", "stores reduce_scatter"), ("pointwise", "reads reduce_scatter"))
    assert "add" in report.kernels[1].ops


def test_gemm_reduce_scatter_with_symbolic_rows(device):
    calls = [{"m": m} for m in (130, 2, 0, 62, 130)]
    report = report_of(2, device, graphs.gemm_scatter, ("m", "float16", 40, 72, {"m": 130}), calls)
    assert_fused(report, ("gemm", "stores reduce_scatter"), ("pointwise", "reads reduce_scatter"))


def test_all_reduce_bias_residual_and_norm_are_one_kernel(device):
    calls = [{"m": m} for m in (37, 1, 0, 64, 5)]
    arguments = ("m", "bfloat16", 136, None, {"m": 64})
    report = report_of(4, device, graphs.reduce_norm, arguments, calls)
    assert_fused(report, ("row", "starts with allreduce"))


def test_gemm_all_reduce(device):
    report = report_of(2, device, graphs.reduce_norm, (75, "float16", 136, 40))
    assert_fused(report, ("gemm", "stores allreduce"), ("row", "reads allreduce"))


def test_state_is_sent_before_it_is_overwritten(device):
    report = report_of(2, device, graphs.with_state, ())
    assert not any("copy" in kernel.ops for kernel in report.kernels), report


def test_a_large_all_reduce_sums_each_part_on_one_rank(device):
    calls = [{"m": m} for m in (7, 1, 13, 7)]
    arguments = ("m", "float16", 136, None, {"m": 4096})
    report = report_of(4, device, graphs.reduce_norm, arguments, calls)
    first = ("pointwise", "starts with allreduce", "stores allreduce")
    assert_fused(report, first, ("row", "reads allreduce"))


def test_bulk_overlap(device):
    """The gather is made even when the GEMM that hides it has no rows."""
    calls = [{"rows": rows} for rows in (70, 0, 5, 70)]
    report = report_of(2, device, graphs.backward, ("bfloat16", 24, 72, "rows"), calls)
    hiding, needing = report.kernels
    assert "idle warps make an independent allgather" in hiding.schedules[0]
    assert needing.ops == ("permute_dims", "matmul")


def test_masked_gemm_and_combine(device):
    report = report_of(4, device, graphs.experts, ("bfloat16",))
    *_, gemm, combine = report.kernels
    assert gemm.kind == "gemm" and "stores combine_to_ranks" in gemm.schedules[0]
    assert combine.kind == "combine" and "reads combine_to_ranks" in combine.schedules[0]


def test_every_op_in_kernels(device):
    report = report_of(2, device, graphs.every_op, ("float16",))
    declined = [declined.ops for declined in report.declined if "process group" in declined.reason]
    assert declined == [("ccl.broadcast_from_worker0",), ("ccl.scatter_from_worker0",)]
    assert ("add", "ccl.allgather") in [kernel.ops for kernel in report.kernels]


def moves(report):
    assert not any("peers" in s or "starts with" in s for k in report.kernels for s in k.schedules)
    return [kernel.ops[0] for kernel in report.kernels if kernel.kind == "collective"]


def test_every_op_unfused(device):
    report = report_of(4, device, graphs.every_op, ("bfloat16",), [{}] * 2, None, False)
    assert len(moves(report)) == 11


def test_without_peer_memory_every_rank_declines(device):
    report = report_of(2, device, graphs.experts, ("float16",), [{}] * 2, peer_memory=False)
    assert moves(report) == ["ccl.combine_to_ranks"] * 2
    assert "process group, as peer memory is turned off" in str(report)


def test_symbolic_rows_without_a_capacity_are_declined(device):
    calls = [{"m": m} for m in (5, 0, 70)]
    report = report_of(2, device, graphs.reduce_norm, ("m", "float16"), calls)
    assert moves(report) == ["ccl.allreduce"]
    assert "states no capacity for m" in str(report)
    # The sum still fuses with what follows.
    assert report.kernels[-1].ops == ("ccl.allreduce", "add", "add", "nn.rms_norm")


def on_a_side_stream(world):
    """The input is written late on that stream: a collective or a wait on another would miss it."""
    import torch

    case = graphs.reduce_norm(world.size, 9, "float16")
    main = build(world, case.module()).vm["main"]
    arrays = [[torch.from_numpy(x).cuda() for x in case.inputs(world.rank, n)] for n in range(3)]
    inputs = [torch.zeros_like(x) for x in arrays[0]]
    tensors, stream = [tvm.runtime.from_dlpack(x) for x in inputs], torch.cuda.Stream()
    graph = None if world.obstacle else torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    for call, values in enumerate(arrays):
        with world.watch(), tvm_ffi.use_torch_stream(torch.cuda.stream(stream)):
            torch.cuda._sleep(20_000_000)
            for target, value in zip(inputs, values, strict=True):
                target.copy_(value)
            if graph and call == 1:
                graph.capture_begin(capture_error_mode="relaxed")
                outputs = main(*tensors)
                graph.capture_end()
            if graph and call:
                graph.replay()
            else:
                outputs = main(*tensors)
        case.verify(world.rank, tuple(output.numpy() for output in outputs), call)
    return True


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("ranks", "peer_memory"), [(2, True), (2, False), (1, False)], ids=["graph", "gloo", "nccl"]
)
def test_collectives_follow_the_current_stream(ranks, peer_memory):
    assert on_ranks(ranks, "cuda", on_a_side_stream, peer_memory=peer_memory) == [True] * ranks
