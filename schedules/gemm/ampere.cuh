// The main loop on mma.sync and cp.async, for every GPU with tensor cores but Hopper.

#pragma once

#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/shared.cuh"
#include "cuda/swizzle.cuh"
#include "gemm/fragments.cuh"
#include "gemm/hooks.cuh"

namespace rf::gemm {

// A warp holds 64 columns of each product, and as many rows as that leaves it.
template <class T, class Sum, int Threads, int Stages, int SharedBytes, class Tiles, class StepsOf,
          class A, class B, class Epilogue>
RF_INLINE void ampere(Tiles tiles, StepsOf steps_of, A a, B b, Epilogue epilogue) {
  constexpr int kColumns = B::kRows / B::kParts, kWarpsAcross = kColumns / 64;
  constexpr int kWarpRows = A::kRows / (Threads / 32 / kWarpsAcross), kBlocks = kWarpRows / 16;
  constexpr int kStageBytes = (A::kRows + B::kRows) * kLineBytes;
  constexpr bool kComputes = (A::kRoutes | B::kRoutes) & kComputed;
  static_assert(SharedBytes == Stages * kStageBytes, "ampere.py sizes shared memory otherwise");
  static_assert(SharedBytes >= Threads / 32 * kStagingBytes<Sum>, "staging reuses the stages");
  extern __shared__ __align__(1024) u8 shared[];
  const int warp = threadIdx.x / 32;
  const int warp_row = warp / kWarpsAcross * kWarpRows, warp_column = warp % kWarpsAcross * 64;

  const Tile tile = tiles[blockIdx.x];
  if constexpr (is_grouped<Tiles>)
    if (!tiles.is_live(tile))
      return tiles.template fill<Sum, B::kParts>(tile, threadIdx.x, Threads, epilogue);
  const Steps steps = steps_of(tile);
  const auto fetch_a = a.open(tile.batch, tile.m, threadIdx.x);
  const auto fetch_b = b.open(tile.batch, tile.n, threadIdx.x);
  // Loads `step`, if there is one, with `meanwhile` in the shadow of its latency.
  const auto load_step = [&](int step, int stage, auto meanwhile) {
    const auto deliver_a = fetch_a(min(step, steps.end - 1));
    const auto deliver_b = fetch_b(min(step, steps.end - 1));
    if constexpr (kComputes) meanwhile();
    if (step < steps.end) {
      const SwizzlingSink<Threads> sink{shared + stage * kStageBytes, int(threadIdx.x)};
      deliver_a(sink);
      deliver_b(sink.after(A::kRows));
    }
    ptx::commit_copies();
    if constexpr (!kComputes) meanwhile();
  };

  Accumulator<T> sums[kBlocks][B::kParts * 32] = {};
  RF_EACH(stage, Stages - 1) load_step(steps.first + stage, stage, [] {});
  for (int step = steps.first, stage = 0; step < steps.end;
       ++step, stage = stage + 1 == Stages ? 0 : stage + 1) {
    // Past this barrier `stage` has landed, and no warp still reads the stage before it.
    ptx::wait_for_copies<Stages - 2>();
    __syncthreads();
    load_step(step + Stages - 1, stage == 0 ? Stages - 1 : stage - 1, [&] {
      const u8* tile_a = shared + stage * kStageBytes;
      const u8* tile_b = tile_a + A::kRows * kLineBytes;
      RF_EACH(slice, 4) {
        u32 left[kBlocks][4];
        RF_EACH(i, kBlocks)
          load_matrices<A::kKMajor, true>(left[i], tile_a, warp_row + 16 * i, slice);
        RF_EACH(p, B::kParts)
          RF_EACH(j, 4) {
            u32 right[4];
            load_matrices<B::kKMajor, false>(right, tile_b, p * kColumns + warp_column + 16 * j,
                                             slice);
            RF_EACH(i, kBlocks)
              RF_EACH(h, 2)
                ptx::multiply_16x8<T>(sums[i] + p * 32 + j * 8 + h * 4, left[i], right + 2 * h);
          }
      }
    });
  }

  const Drain<Sum, B::kParts, kBlocks, 16, 64, Epilogue> drain{
      epilogue, shared + warp * kStagingBytes<Sum>, tile.batch, tile.m * A::kRows + warp_row,
      tile.n * kColumns + warp_column};
  const auto first = drain.start();
  __syncthreads();  // Staging reuses the stages.
  drain.run(sums, first);
}

}  // namespace rf::gemm
