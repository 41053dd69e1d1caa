// TMA: one thread has a box of a tensor loaded into shared memory.

#pragma once

#include "cuda/ptx/mbarrier.cuh"

namespace rf::ptx {

// The box at (x, y, z, w) of `map` lands at `to` in each of Blocks blocks of the cluster, and its
// bytes are counted on `landed` in each.
template <int Blocks>
RF_INLINE void load_box(u32 to, u64 map, Barrier landed, int x, int y, int z, int w) {
  if constexpr (Blocks == 1)
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, %6}], [%2];"
        :
        : "r"(to), "l"(map), "r"(landed.address), "r"(x), "r"(y), "r"(z), "r"(w)
        : "memory");
  else
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%3, %4, %5, %6}], [%2], %7;"
        :
        : "r"(to), "l"(map), "r"(landed.address), "r"(x), "r"(y), "r"(z), "r"(w),
          "h"(u16((1 << Blocks) - 1))
        : "memory");
}

// As far as L2.
RF_INLINE void prefetch_box(u64 map, int x, int y, int z, int w) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];"
               :
               : "l"(map), "r"(x), "r"(y), "r"(z), "r"(w)
               : "memory");
}

RF_INLINE void prefetch_map(u64 map) {
  asm volatile("prefetch.tensormap [%0];" : : "l"(map) : "memory");
}

}  // namespace rf::ptx
