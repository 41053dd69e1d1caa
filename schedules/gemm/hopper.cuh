// The main loop on wgmma and TMA: persistent, with one loading warpgroup and two multiplying ones,
// and a ring of stages between them.

#pragma once

#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/ordering.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/warps.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/ring.cuh"
#include "cuda/swizzle.cuh"
#include "gemm/fragments.cuh"
#include "gemm/hooks.cuh"
#include "gemm/hopper_sink.cuh"
#include "gemm/swapped.cuh"

namespace rf::gemm {

using ptx::kWarpgroup;

// The hook for fp8. `scales(batch, m, tile, quad)` returns `fetch(step)`, which gives the factors
// of one thread's fragments. Where a whole tile of columns shares one, Count is 1.
struct Unscaled {};
template <int Blocks, int Parts, int Count> struct Scales {
  f32 left[Blocks][2], right[Parts][Count];

  RF_INLINE f32 at(int block, int part, int fragment) const {
    return mul(left[block][fragment / 2 % 2],
               right[part][Count == 1 ? 0 : fragment / 4 * 2 + fragment % 2]);
  }
};

// With PingPong, each multiplying warpgroup has tiles of its own, and one's epilogue hides behind
// the other's main loop. Otherwise they split the rows of each tile, or its columns if the
// operands are Swapped, as swapped.cuh explains.
//
// The blocks of a Cluster take tiles one below the other, and share the right operand. Or a cluster
// of Slices blocks has one tile: each takes a slice of k, and each warp's sums meet in one of them.
template <class T, class Sum, int Stages, int Cluster, int Slices, bool PingPong, bool Swapped,
          int Ahead, class StepsOf, class A, class B>
struct Hopper {
  static_assert(Slices == 1 || (Cluster == 1 && !Swapped));
  using Total = Accumulator<T>;
  static constexpr int kRoutes = A::kRoutes | B::kRoutes;
  // With fewer than 64 rows loaded, wgmma reads on into the right operand, for sums that none uses.
  static constexpr int kTileRows = A::kRows < 64 ? 64 : A::kRows;
  static constexpr int kTileColumns = B::kRows / B::kParts;
  // One warpgroup's share, which is so many blocks of 64 with so many sums for each thread.
  static constexpr int kRows = kTileRows / (PingPong || Swapped ? 1 : 2);
  static constexpr int kColumns = kTileColumns / (PingPong || !Swapped ? 1 : 2);
  static constexpr int kBlocks = (Swapped ? B::kParts * kColumns : kRows) / 64;
  static constexpr int kSums = (Swapped ? kRows : B::kRows) / 2;
  using StageRing = Ring<Stages, (A::kRows + B::kRows) * kLineBytes, Cluster>;
  // Shared memory holds the stages, each multiplying warp's staging, the barriers, and the list of
  // a grouped product's tiles.
  static constexpr int kStagingAt = StageRing::kDataBytes;
  static constexpr int kBarriersAt = kStagingAt + 8 * kStagingBytes<Sum>;
  static constexpr int kListAt = kBarriersAt + StageRing::kBarrierBytes;
  // Registers come from one pool; the loaders give up what they can.
  static constexpr int kLoaderRegisters = kRoutes == kMapped ? 40 : 56;
  static constexpr int kMultiplierRegisters = (504 - kLoaderRegisters) / 2;
  u8* shared;
  StepsOf steps_of;
  int early_steps;  // Of a block's first weights, which it asks for before its inputs are there.
  int tail_blocks;  // The last of the grid, which have other work.

  RF_INLINE StageRing ring() const { return {shared, shared + kBarriersAt}; }
  RF_INLINE static int rank() { return blockIdx.x % Cluster; }
  RF_INLINE static int slice() { return blockIdx.x % Slices; }
  RF_INLINE static int first_tile() { return blockIdx.x / (Cluster * Slices); }
  RF_INLINE int tile_stride() const { return (gridDim.x - tail_blocks) / (Cluster * Slices); }

  RF_INLINE Steps own_steps(Tile tile) const {
    const Steps all = steps_of(tile);
    if constexpr (Slices == 1) return all;
    const auto start = [=](int slice) { return all.first + slice * all.count() / Slices; };
    return {start(slice()), start(slice() + 1)};
  }

  template <class Await, class Tiles, class Multiply, class Scaling, class Epilogue>
  RF_INLINE void run(Await await_previous, Tiles all, A a, B b, Multiply multiply, Scaling scales,
                     Epilogue epilogue) const {
    if (threadIdx.x == 32) a.prefetch(), b.prefetch();
    if (threadIdx.x == 0)
      ring().init(bool(kRoutes & kMapped) +
                      kWarpgroup * (bool(kRoutes & kCopied) + bool(kRoutes & kComputed)),
                  PingPong ? 4 : 8);
    if constexpr (B::kRoutes == kMapped && !is_grouped<Tiles>)
      if (early_steps > 0 && threadIdx.x == 64) prefetch_weights(all[first_tile()], b);
    ptx::sync_cluster<Cluster>();
    // Up to here the kernel may have run beside the one ahead of it.
    await_previous();
    const Tiles tiles = [&] {
      if constexpr (is_grouped<Tiles>)
        return all.compacted(reinterpret_cast<u16*>(shared + kListAt));
      else return all;
    }();
    // Read through a shuffle, it is known to be uniform, and so is all that follows from it.
    const int warpgroup = __shfl_sync(~0u, int(threadIdx.x / kWarpgroup), 0);
    if (warpgroup == 0) {
      if constexpr (!(kRoutes & kComputed)) ptx::shrink_registers<kLoaderRegisters>();
      if (kRoutes != kMapped || threadIdx.x == 0) load_tiles(tiles, a, b);
      else if constexpr (has_errand<A>) {
        if (threadIdx.x >= 32) a.errand();
      }
    } else {
      if constexpr (!(kRoutes & kComputed)) ptx::grow_registers<kMultiplierRegisters>();
      multiply_tiles(tiles, warpgroup - 1, multiply, scales, epilogue);
      if constexpr (is_grouped<Tiles>)
        tiles.template fill_unlisted<Sum, B::kParts>(threadIdx.x - kWarpgroup, 2 * kWarpgroup,
                                                     epilogue);
    }
    // Those who had no tile still count at the barrier of `add_slices`.
    if (Slices > 1 && (warpgroup == 0 || (PingPong && warpgroup == 2))) ptx::sync_cluster<Slices>();
    // No block may leave while another can still arrive on its barriers, or read its sums.
    if constexpr (Cluster * Slices > 1) ptx::sync_cluster<Cluster * Slices>();
  }

  RF_INLINE void prefetch_weights(Tile tile, B b) const {
    const Steps steps = own_steps(tile);
    const auto fetch = b.open(tile.batch, tile.n, 0);
    _Pragma("unroll 1")
    for (int step = steps.first; step < min(steps.first + early_steps, steps.end); ++step)
      fetch(step)(PrefetchingSink<T>{});
  }

  template <class Tiles> RF_INLINE void load_tiles(Tiles tiles, A a, B b) const {
    Cursor<Stages> at;
    const int thread = kRoutes == kMapped ? 0 : threadIdx.x;
    for (int index = first_tile(); index < tiles.count(); index += tile_stride()) {
      const Tile tile = tiles[index];
      const Steps steps = own_steps(tile);
      const int m = tile.m * Cluster + rank();
      const int bytes = (a.mapped_rows(m) + b.mapped_rows(tile.n)) * kLineBytes;
      const auto fetch_a = a.open(tile.batch, m, thread);
      const auto fetch_b = b.open(tile.batch, tile.n, thread);
      _Pragma("unroll 1")
      for (int step = steps.first; step < steps.end; step += Ahead)
        load_steps<Ahead>(at, step + Ahead - 1, steps.end, thread, bytes, fetch_a, fetch_b);
    }
  }

  // Fetches the Count steps that end at `step`, and only then delivers those below `end`.
  template <int Count, class FetchA, class FetchB>
  RF_INLINE void load_steps(Cursor<Stages>& at, int step, int end, int thread, int bytes,
                            const FetchA& fetch_a, const FetchB& fetch_b) const {
    const auto deliver_a = fetch_a(Ahead == 1 ? step : min(step, end - 1));
    const auto deliver_b = fetch_b(Ahead == 1 ? step : min(step, end - 1));
    if constexpr (Count > 1)
      load_steps<Count - 1>(at, step - 1, end, thread, bytes, fetch_a, fetch_b);
    if (Ahead > 1 && step >= end) return;

    const ptx::Barrier landed = ring().full(at.stage);
    ring().wait_until_empty(at);
    if ((kRoutes & kMapped) && thread == 0) landed.arrive_expecting(bytes);
    u8* stage = ring().pointer(at.stage);
    deliver_b(HopperSink<T, Cluster>{{stage + A::kRows * kLineBytes, thread}, landed, rank()});
    deliver_a(HopperSink<T, 1>{{stage, thread}, landed, 0});
    if constexpr (kRoutes & kCopied) landed.arrive_after_copies();
    if constexpr (kRoutes & kComputed) {
      ptx::fence_async_shared();
      landed.arrive();
    }
    at.next();
  }

  // The ring carries the steps of this block's tiles in order, so in ping-pong a warpgroup's cursor
  // skips just as many as the other's tile has. Past the last tile the answer is never used.
  template <class Tiles> RF_INLINE int steps_at(Tiles tiles, int index) const {
    if constexpr (is_same<StepsOf, AllSteps>) return steps_of.count;
    else return index < tiles.count() ? steps_of(tiles[index]).count() : 0;
  }

  template <class Tiles, class Multiply, class Scaling, class Epilogue>
  RF_INLINE void multiply_tiles(Tiles tiles, int group, Multiply multiply, Scaling scales,
                                Epilogue epilogue) const {
    const int stride = tile_stride(), warp = threadIdx.x / 32 % 4;
    // Its first row in a tile, or its first column.
    const int first = PingPong ? 0 : group * (Swapped ? kColumns : kRows);
    Cursor<Stages> at;
    if constexpr (PingPong) at.skip(group * steps_at(tiles, first_tile()));
    for (int index = first_tile() + PingPong * group * stride; index < tiles.count();
         index += (1 + PingPong) * stride) {
      const Tile tile = tiles[index];
      const Steps steps = own_steps(tile);
      // The ring forbids waiting for this tile's stages before the other warpgroup has had its own.
      // Each tile but the block's first syncs once, and each but its last arrives once.
      if (PingPong && index >= stride) ptx::sync_at<2 * kWarpgroup>(1 + group);

      const int row = (tile.m * Cluster + rank()) * A::kRows + (Swapped ? 0 : first + warp * 16);
      if constexpr (is_grouped<Tiles> && !PingPong) {
        if (tiles.is_unwanted(tile.batch, row - warp * 16, kRows)) {
          for (int step = 0; step < steps.count(); ++step, at.next())
            acquire(at), ring().release(at.stage);
          continue;
        }
      }
      Total sums[kBlocks][kSums];
      u32 unreleased = 0;
      if constexpr (is_same<Scaling, Unscaled>) {
        unreleased = accumulate(sums, at, steps, first, multiply);
      } else {
        const int lane = threadIdx.x % 32;
        accumulate_scaled(sums, at, steps, first, multiply,
                          scales(tile.batch, row + lane / 4, tile.n, lane % 4));
      }
      if (PingPong && index + stride < tiles.count()) ptx::arrive_at<2 * kWarpgroup>(2 - group);
      if constexpr (PingPong) at.skip(steps_at(tiles, index + stride));

      const int column = tile.n * kTileColumns + (Swapped ? first : 0);
      const auto drain = drain_at(group, tile.batch, row, column, epilogue);
      const auto first_piece = drain.start();
      if constexpr (is_same<Scaling, Unscaled>) {
        ptx::wait_for_products<0>(sums);
        ring().release(unreleased);
      }
      const bool is_own = (group * 4 + warp) % Slices == slice();
      if constexpr (Slices > 1) add_slices(sums, group * 4 + warp, row < tiles.m, is_own);
      if (is_own) drain.run(sums, first_piece);
    }
  }

  template <class Epilogue>
  RF_INLINE auto drain_at(int group, int batch, int row, int column, Epilogue epilogue) const {
    u8* staging = shared + kStagingAt + group * 4 * kStagingBytes<Sum>;
    if constexpr (Swapped)
      return SwappedDrain<Sum, B::kParts, kRows, kColumns, Epilogue>{epilogue, staging, 3 + group,
                                                                     batch,    row,     column};
    else
      return Drain<Sum, B::kParts, kBlocks, 64, kColumns, Epilogue>{
          epilogue, staging + threadIdx.x / 32 % 4 * kStagingBytes<Sum>, batch, row, column};
  }

  // The sums pass through the ring, which has carried its last stage.
  RF_INLINE void add_slices(Total (&sums)[kBlocks][kSums], int warp, bool has_rows,
                            bool is_own) const {
    constexpr int kVectors = kSums / 4, kWarps = PingPong ? 4 : 8;
    static_assert(kWarps * 32 * sizeof(sums) <= StageRing::kDataBytes);
    Total* own = reinterpret_cast<Total*>(shared) + (warp * 32 + threadIdx.x % 32) * 4;
    const auto at = [](int i, int j) { return (i * kVectors + j) * kWarps * 32 * 4; };
    ptx::sync_at<kWarps * 32>(1);
    if (has_rows && !is_own)
      RF_EACH(i, kBlocks)
        RF_EACH(j, kVectors) {
          // Stored as they are, the sums would be integers to the compiler even in the main loop,
          // where moving them between registers makes ptxas serialise the wgmmas.
          Total copy[4];
          RF_EACH(e, 4) copy[e] = sums[i][4 * j + e];
          store<4, 4>(own + at(i, j), copy);
        }
    ptx::sync_cluster<Slices>();
    if (has_rows && is_own)
      _Pragma("unroll 1")  // The loads of several slices at once would spill the widest tile.
      for (int other = 0; other < Slices - 1; ++other)
        RF_EACH(i, kBlocks)
          RF_EACH(j, kVectors) {
            Total theirs[4];
            const int block = (slice() + other + 1) % Slices;
            load<4, 4>(theirs, ptx::in_block<Slices>(block, own) + at(i, j));
            RF_EACH(e, 4) sums[i][4 * j + e] = add(sums[i][4 * j + e], theirs[e]);
          }
  }

  // Waits for a stage, and returns its address.
  RF_INLINE u32 acquire(Cursor<Stages> at) const {
    ring().wait_until_full(at);
    if constexpr (kRoutes & kCopied) ptx::fence_async_shared();
    return ring().address(at.stage);
  }

  template <int Blocks, class Multiply>
  RF_INLINE static void start_products(Total (&sums)[Blocks][kSums], u32 stage, int first,
                                       bool accumulates, Multiply multiply) {
    ptx::begin_products();
    RF_EACH(slice, 4)
      RF_EACH(i, Blocks) {
        const int row = Swapped ? 0 : first + 64 * i;
        const int part = 64 * i / kColumns;
        const int column = Swapped ? part * kTileColumns + first + 64 * i % kColumns : 0;
        const u64 left = describe<A::kKMajor>(stage + row * kLineBytes, slice);
        const u64 right = describe<B::kKMajor>(stage + (A::kRows + column) * kLineBytes, slice);
        multiply(sums[i], Swapped ? right : left, Swapped ? left : right, accumulates || slice > 0);
      }
    ptx::commit_products();
  }

  // Leaves the last step's products in flight, and returns the stage that they read.
  template <class Multiply>
  RF_INLINE u32 accumulate(Total (&sums)[kBlocks][kSums], Cursor<Stages>& at, Steps steps,
                           int first, Multiply multiply) const {
    u32 previous = 0;
    _Pragma("unroll 1")
    for (int step = 0; step < steps.count(); ++step, at.next()) {
      start_products(sums, acquire(at), first, step > 0, multiply);
      ptx::wait_for_products<1>(sums);
      if (step > 0) ring().release(previous);
      previous = at.stage;
    }
    return previous;
  }

  // Tensor cores sum fp8 to about 13 bits, so each step's sums move to float32, scaled on the way.
  template <class Multiply, class Fetch>
  RF_INLINE void accumulate_scaled(f32 (&sums)[kBlocks][kSums], Cursor<Stages>& at, Steps steps,
                                   int row, Multiply multiply, Fetch fetch) const {
    static_assert(!Swapped);
    RF_EACH(i, kBlocks)
      RF_EACH(j, kSums) sums[i][j] = 0;
    auto next = fetch(steps.first);
    _Pragma("unroll 1")
    for (int step = steps.first; step < steps.end; ++step, at.next()) {
      const auto scales = next;
      const u32 stage = acquire(at);
      RF_EACH(i, kBlocks) {
        f32 partial[1][kSums];
        start_products(partial, stage, row + 64 * i, false, multiply);
        // Behind the products, since the wait for a stage would queue behind these loads.
        if (i == 0) next = fetch(min(step + 1, steps.end - 1));
        ptx::wait_for_products<0>(partial);
        if (i + 1 == kBlocks) ring().release(at.stage);
        RF_EACH(j, kSums)
          sums[i][j] =
              fma(partial[0][j], scales.at(i, j / (kColumns / 2), j % (kColumns / 2)), sums[i][j]);
      }
    }
  }
};

template <class T, class Sum, int Stages, int Cluster, int Slices, bool PingPong, bool Swapped,
          int Ahead, int SharedBytes, class Await, class Tiles, class StepsOf, class A, class B,
          class Multiply, class Scaling, class Epilogue>
RF_INLINE void hopper(Await await_previous, Tiles tiles, StepsOf steps_of, A a, B b,
                      Epilogue epilogue, Multiply multiply, Scaling scales, int early_steps = 0,
                      int tail_blocks = 0) {
  using Loop = Hopper<T, Sum, Stages, Cluster, Slices, PingPong, Swapped, Ahead, StepsOf, A, B>;
  static_assert(SharedBytes == Loop::kListAt + (is_grouped<Tiles> ? kListBytes : 0),
                "hopper.py sizes shared memory otherwise");
  extern __shared__ __align__(1024) u8 shared[];
  Loop{shared, steps_of, early_steps, tail_blocks}
      .run(await_previous, tiles, a, b, multiply, scales, epilogue);
}

}  // namespace rf::gemm
