// Where an operand hook delivers to on Hopper: a stage that TMA or a loading warpgroup fills.

#pragma once

#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/warps.cuh"
#include "cuda/swizzle.cuh"
#include "gemm/operands.cuh"

namespace rf::gemm {

// With Sharers > 1, each block of the cluster loads its share of a tile for all of them.
template <class T, int Sharers> struct HopperSink : SwizzlingSink<ptx::kWarpgroup> {
  static constexpr int kDepth = kLineBytes / sizeof(T);
  ptx::Barrier full;
  int rank;

  RF_INLINE HopperSink after(int rows) const { return {SwizzlingSink::after(rows), full, rank}; }
  template <bool KMajor, int Rows> RF_INLINE void map(u64 map, int row, int step, Origin at) const {
    if (thread != 0) return;
    constexpr int kLines = (KMajor ? Rows : kDepth) / Sharers;
    const int line = Sharers == 1 ? 0 : rank * kLines;
    if constexpr (KMajor) box(map, line, step * kDepth, row + line, at);
    else
      RF_EACH(i, Rows / kDepth)
        box(map, i * kDepth + line, row + i * kDepth, step * kDepth + line, at);
  }
  RF_INLINE void box(u64 map, int line, int x, int y, Origin at) const {
    ptx::load_box<Sharers>(ptx::shared_address(tile + line * kLineBytes), map, full, x, y, at.low,
                           at.high);
  }
};

// Takes a mapped tile only as far as L2.
template <class T> struct PrefetchingSink {
  static constexpr int kDepth = kLineBytes / sizeof(T);

  RF_INLINE PrefetchingSink after(int) const { return {}; }
  template <bool KMajor, int Rows> RF_INLINE void map(u64 map, int row, int step, Origin at) const {
    if constexpr (KMajor) ptx::prefetch_box(map, step * kDepth, row, at.low, at.high);
    else
      RF_EACH(i, Rows / kDepth)
        ptx::prefetch_box(map, row + i * kDepth, step * kDepth, at.low, at.high);
  }
};

}  // namespace rf::gemm
