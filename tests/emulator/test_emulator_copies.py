"""cp.async, TMA and clusters: right kernels on either device, and wrong ones on the emulator."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import handwritten
from support.handwritten import TensorMap

from relax_fuse.emulator import KernelFault


@pytest.fixture
def hopper(device):
    handwritten.need_hopper(device)
    return device


def numbered(*shape, dtype="int32"):
    return np.arange(1, np.prod(shape) + 1).reshape(shape).astype(dtype)


COPY_IN_GROUPS = """
__shared__ __align__(16) int s[256];
asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
             :: "r"(shared(s + 4 * t)), "l"(in0 + 4 * t), "r"(t % 5 * 4));
asm volatile("cp.async.commit_group;");
asm volatile("cp.async.ca.shared.global [%0], [%1], %2;"
             :: "r"(shared(s + 128 + t)), "l"(in0 + t), "n"(4));
asm volatile("cp.async.commit_group; cp.async.wait_group 1;" ::: "memory");
for (int i = 0; i < 4; ++i) out[4 * t + i] = s[4 * t + i];
if (!*in1) asm volatile("cp.async.wait_group 0;" ::: "memory");
out[128 + t] = s[128 + t];
"""


def test_cp_async_fills_with_zeros_and_completes_by_group(device):
    x = numbered(32, 4)
    actual = handwritten.run(COPY_IN_GROUPS, [x, np.int32(0)], ((160,), "int32"), device=device)
    filled = np.where(np.arange(4) < np.arange(32)[:, None] % 5, x, 0)
    assert_array_equal(actual, [*filled.ravel(), *x.ravel()[:32]])


def test_a_read_before_cp_async_is_waited_for():
    with pytest.raises(KernelFault, match=r"read of shared .* copy to it is in flight"):
        handwritten.run(COPY_IN_GROUPS, [numbered(32, 4), np.int32(1)], ((160,), "int32"))


def test_cp_async_arrives_on_an_mbarrier(hopper):
    body = """
    __shared__ int s[64];
    __shared__ u64 full;
    if (t == 0) init(&full, 64);
    __syncthreads();
    if (t < 64) {
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" :: "r"(shared(s + t)), "l"(in0 + t));
      if (t < 32) {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" :: "r"(shared(&full)));
      } else {
        asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" :: "r"(shared(&full)));
        arrive(&full);
      }
    }
    wait(&full, 0);
    if (t >= 64) out[t - 64] = s[127 - t];
    """
    x = numbered(64)
    assert_array_equal(
        handwritten.run(body, [x], ((64,), "int32"), block=128, device=hopper), x[::-1]
    )


@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
def test_a_tile_is_swizzled_and_zero_outside_the_tensor(hopper, swizzle):
    width = (swizzle or 48) // 4
    body = f"""
    extern __shared__ __align__(1024) int tile[];
    __shared__ u64 full;
    if (t == 0) {{
      asm volatile("prefetch.tensormap [%0];" :: "l"(map0));
      init(&full, 1);
      expect(&full, {16 * width * 4});
      load_tile(tile, map0, 36, -3, &full);
    }}
    __syncthreads();
    wait(&full, 0);
    for (int i = t; i < {16 * width}; i += 32) out[i] = tile[i];
    """
    x = numbered(11, 40)
    maps = [TensorMap(0, (16, width), swizzle)]
    output = ((16, width // 4, 4), "int32")
    actual = handwritten.run(body, [x], output, maps=maps, dynamic=2048, device=hopper)
    tile = np.pad(x, ((3, 2), (0, 32)))[:, 36 : 36 + width].reshape(actual.shape)
    for row in range(16):
        flip = {0: 0, 32: row // 4 % 2, 64: row // 2 % 4, 128: row % 8}[swizzle]
        assert_array_equal(actual[row, np.arange(width // 4) ^ flip], tile[row])


@pytest.mark.parametrize("rank", [3, 5])
def test_tiles_of_higher_rank_go_there_and_back_clipped(hopper, rank):
    shape, box = (3, 2, 3, 5, 24)[-rank:], (2, 2, 2, 4, 16)[-rank:]
    counts = [-(-extent // step) for extent, step in zip(shape, box, strict=True)][::-1]
    corner = ", ".join(
        f'"r"(int(blockIdx.x / {np.prod(counts[:i], dtype=int)} % {counts[i]} * {box[~i]}))'
        for i in range(rank)
    )
    registers = ", ".join(f"%{3 + i}" for i in range(rank))
    body = f"""
    __shared__ __align__(1024) int tile[{np.prod(box)}];
    __shared__ u64 full;
    if (t) return;
    init(&full, 1);
    expect(&full, sizeof tile);
    asm volatile("cp.async.bulk.tensor.{rank}d.shared::cluster.global.tile"
                 ".mbarrier::complete_tx::bytes [%0], [%1, {{{registers}}}], [%2];"
                 :: "r"(shared(tile)), "l"(map0), "r"(shared(&full)), {corner} : "memory");
    wait(&full, 0);
    asm volatile("cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group"
                 " [%1, {{{registers}}}], [%0]; cp.async.bulk.commit_group;"
                 "cp.async.bulk.wait_group.read %2;"
                 :: "r"(shared(tile)), "l"(map1), "n"(0), {corner} : "memory");
    """
    x = numbered(*shape)
    launch = {"maps": [TensorMap(0, box, 64), TensorMap(1, box, 64)], "grid": int(np.prod(counts))}
    assert_array_equal(handwritten.run(body, [x], (shape, "int32"), device=hopper, **launch), x)


MULTICAST = """
__shared__ __align__(128) int tile[64];
__shared__ u64 full, seen;
u32 rank, elected, remote;
asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
if (elected) init(&full, 1), init(&seen, 32);
if (*in1 == 1) __syncthreads(); else sync_cluster();
if (elected) {
  expect(&full, sizeof tile);
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
               ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;"
               :: "r"(shared(tile + 32 * rank)), "l"(map0), "r"(0), "r"(blockIdx.x),
                  "r"(shared(&full)), "h"(u16(3)) : "memory");
}
wait(&full, 0);
out[32 * blockIdx.x + t] = tile[32 * (1 - rank) + t];
asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(shared(&seen)), "r"(1 - rank));
asm volatile("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];"
             :: "r"(remote) : "memory");
if (*in1 != 2) wait(&seen, 0);
"""
CLUSTERS = {"maps": [TensorMap(0, (1, 32))], "grid": 4, "cluster": 2}


def test_a_cluster_shares_tiles_and_barriers(hopper):
    x = numbered(4, 32)
    actual = handwritten.run(
        MULTICAST, [x, np.int32(0)], (x.shape, "int32"), device=hopper, **CLUSTERS
    )
    assert_array_equal(actual, x[[1, 0, 3, 2]])


@pytest.mark.parametrize(("mistake", "message"), [(1, "not initialised"), (2, "has exited")])
def test_a_peer_that_is_not_there(mistake, message):
    with pytest.raises(KernelFault, match=message):
        handwritten.run(
            MULTICAST, [numbered(4, 32), np.int32(mistake)], ((128,), "int32"), **CLUSTERS
        )


SEND = """
__shared__ u64 words[32], landed;
u32 to, barrier;
if (t == 0) init(&landed, 1), expect(&landed, sizeof words);
sync_cluster();
asm("mapa.shared::cluster.u32 %0, %1, %2;"
    : "=r"(to) : "r"(shared(words + t)), "r"(1 - blockIdx.x));
asm("mapa.shared::cluster.u32 %0, %1, %2;"
    : "=r"(barrier) : "r"(shared(&landed)), "r"(*in0 == 1 ? blockIdx.x : 1 - blockIdx.x));
asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];"
             :: "r"(to), "l"(u64(32 * blockIdx.x + t)), "r"(barrier) : "memory");
if (*in0 == 2) out[32 * blockIdx.x + t] = words[t];
wait(&landed, 0);
if (*in0 != 2) out[32 * blockIdx.x + t] = words[t];
"""


def send(mistake, **options):
    return handwritten.run(
        SEND, [np.int32(mistake)], ((2, 32), "int32"), grid=2, cluster=2, **options
    )


def test_a_word_is_sent_to_a_peer(hopper):
    assert_array_equal(send(0, device=hopper), numbered(2, 32)[::-1] - 1)


@pytest.mark.parametrize(("mistake", "message"), [(1, "different blocks"), (2, "shared")])
def test_a_word_that_is_sent_wrongly_or_read_early(mistake, message):
    with pytest.raises(KernelFault, match=message):
        send(mistake)


ROUND_TRIP = """
__shared__ __align__(128) int tile[64];
__shared__ u64 full;
const int mistake = *in1;
if (t) return;
init(&full, 1);
expect(&full, mistake == 1 ? 256 : 128);
load_tile(tile + 4 * (mistake == 2), map0, mistake == 3, 1, &full);
if (mistake != 4) wait(&full, 0);
tile[0] += 100;
if (mistake != 5) fence_async();
asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 128;"
             :: "l"(out + 4 * (mistake == 6)), "r"(shared(tile)) : "memory");
asm volatile("cp.async.bulk.commit_group;");
if (mistake == 7) tile[1] = 0;
if (mistake != 8) asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
"""


def round_trip(mistake, device="emulator", box=(1, 32), swizzle=0, width=32):
    inputs, maps = [numbered(2, width), np.int32(mistake)], [TensorMap(0, box, swizzle)]
    return handwritten.run(ROUND_TRIP, inputs, ((32,), "int32"), maps=maps, device=device)


def test_a_bulk_store(hopper):
    assert round_trip(0, hopper).tolist() == [133, *range(34, 65)]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (1, "(?s)deadlock.*128 bytes"),
        (2, "misaligned shared address of a tensor copy"),
        (3, "innermost coordinate"),
        (4, "copy to it is in flight"),
        (5, "no fence.proxy.async"),
        (6, "out-of-bounds write"),
        (7, "bulk store still reads it"),
        (8, "exits while a bulk store"),
    ],
)
def test_mistakes_with_bulk_copies(mistake, message):
    with pytest.raises(KernelFault, match=message):
        round_trip(mistake)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"width": 33}, "stride 1 is 132 bytes"),
        ({"box": (257, 32)}, "box extent 1 is 257"),
        ({"box": (1, 30)}, "no multiple of 16"),
        ({"swizzle": 64}, "more than the swizzle's 64"),
    ],
)
def test_tensor_maps_that_the_driver_refuses(options, message):
    with pytest.raises(KernelFault, match=f"cuTensorMapEncodeTiled: .*{message}"):
        round_trip(0, **options)
