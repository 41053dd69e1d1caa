// The order between a product's blocks and those, at the end of its grid, that run its tails.

#pragma once

#include "cuda/ptx/dependent_launch.cuh"
#include "cuda/ptx/ordering.cuh"
#include "cuda/reduce.cuh"

namespace rf::gemm {

// How many blocks of the grid have done their work. The last wraps the count around, so it is zero
// between kernels. All threads of a block call these, after the wait for the previous kernel.
struct Finished {
  const u32* count;

  RF_INLINE void add_this_block() const {
    __syncthreads();
    if (threadIdx.x == 0) ptx::release_increment(const_cast<u32*>(count), gridDim.x - 1);
  }

  // Waits for all but the grid's last `later` blocks, none of which may finish before those.
  RF_INLINE void await_all_but(u32 later) const {
    if (threadIdx.x == 0)
      while (ptx::acquire_gpu(count) < gridDim.x - later) {}
    __syncthreads();
  }
};

}  // namespace rf::gemm
