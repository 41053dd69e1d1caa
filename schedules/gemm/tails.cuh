// The order between a product and its tails, which the last blocks of its grid stay on to run.
//
// Tails come in Phases, each of which may read all that came before. Every block is counted once
// for the product, and each that stays once more for each phase. The last wraps the count around,
// so it is zero between kernels. All threads of a block make the same calls.

#pragma once

#include "cuda/ptx/dependent_launch.cuh"
#include "cuda/ptx/ordering.cuh"
#include "cuda/reduce.cuh"

namespace rf::gemm {

template <int Phases, int MostBlocks> struct Tails {
  u32* count;
  int phase = -1;
  bool has_waited = true;

  RF_INLINE static int blocks() { return min(int(gridDim.x), MostBlocks); }
  // Among those that stay, and negative for any other.
  RF_INLINE static int block() { return int(blockIdx.x) + blocks() - int(gridDim.x); }
  // The first share that is this block's, where `earlier` shares have been dealt out already.
  RF_INLINE static int first_share(int earlier) {
    return (block() + blocks() - earlier % blocks()) % blocks();
  }
  RF_INLINE static u32 total(int phases) { return gridDim.x + phases * blocks(); }

  RF_INLINE void begin_phase() {
    await();
    __syncthreads();
    if (threadIdx.x == 0) ptx::release_increment(count, total(Phases) - 1);
    ++phase, has_waited = false;
  }

  // Only the first call of a phase does anything, and there must be one.
  RF_INLINE void await() {
    if (has_waited) return;
    has_waited = true;
    if (threadIdx.x == 0)
      while (ptx::acquire_gpu(count) < total(phase)) {}
    __syncthreads();
    // None waits for the last phase, so it is counted at its start, where that delays nothing.
    if (threadIdx.x == 0 && phase + 1 == Phases) ptx::increment(count, total(Phases) - 1);
  }
};

}  // namespace rf::gemm
