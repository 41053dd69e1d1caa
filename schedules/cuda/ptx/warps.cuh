// Warps in roles of their own: their barriers, and their shares of the registers.

#pragma once

#include "cuda/scalar.cuh"

namespace rf::ptx {

constexpr int kWarpgroup = 128;

// A named barrier completes with Threads threads. Barrier 0 is that of __syncthreads.
template <int Threads> RF_INLINE void sync_at(int barrier) {
  asm volatile("bar.sync %0, %1;" : : "r"(barrier), "n"(Threads) : "memory");
}
template <int Threads> RF_INLINE void arrive_at(int barrier) {
  asm volatile("bar.arrive %0, %1;" : : "r"(barrier), "n"(Threads) : "memory");
}

// A whole warpgroup calls these. One that grows waits until others have shrunk.
template <int Registers> RF_INLINE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(Registers));
}
template <int Registers> RF_INLINE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(Registers));
}

}  // namespace rf::ptx
