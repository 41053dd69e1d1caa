// A warp's fragments: the way to them from a tile, and from the accumulators to the epilogue.

#pragma once

#include "cuda/convert.cuh"
#include "cuda/memory.cuh"
#include "cuda/ptx/shared.cuh"
#include "cuda/swizzle.cuh"

namespace rf::gemm {

// Four 8 x 8 matrices of a tile: 16 rows by 16 of k, from `row` and the 16-deep slice `slice`.
// They come rows first for a left operand, and k first for a right one.
template <bool KMajor, bool IsLeft>
RF_INLINE void load_matrices(u32 (&r)[4], const u8* tile, int row, int slice) {
  const int lane = threadIdx.x % 32, first = lane / 8 % 2, second = lane / 16;
  const int row_half = IsLeft ? first : second, k_half = IsLeft ? second : first;
  const u8* from =
      KMajor ? tile + swizzled(row_half * 8 + lane % 8, slice * 2 + k_half) + row * kLineBytes
             : tile + swizzled(k_half * 8 + lane % 8, row % 64 / 8 + row_half) +
                   (row / 64 * 64 + slice * 16) * kLineBytes;
  ptx::load_matrices<!KMajor>(r, ptx::shared_address(from));
}

// A warp turns 16 x 64 accumulators at a time through this much shared memory of its own.
template <class Sum> constexpr int kStagingBytes = 16 * 64 * sizeof(Sum);

// From fragments, where fragment[4 * j + 2 * h + e] is row lane / 4 + 8 * h and column
// 8 * j + 2 * (lane % 4) + e, to rows lane / 8 + 4 * u and columns 8 * (lane % 8) + i.
template <class Sum> RF_INLINE void turn(const f32* fragment, u8* staging, Sum (&sums)[4][8]) {
  const int lane = threadIdx.x % 32;
  __syncwarp();
  if constexpr (sizeof(Sum) == 2) {
    RF_EACH_PAIR(j, 8) {
      u32 words[4];
      RF_EACH(i, 4)
        words[i] = narrow<Sum>(fragment[4 * j + 2 * i], fragment[4 * j + 2 * i + 1]).bits;
#if __CUDA_ARCH__ >= 900
      ptx::store_matrices(ptx::shared_address(staging + swizzled(lane % 16, j + lane / 16)), words);
#else
      RF_EACH(i, 4)
        reinterpret_cast<u32*>(staging + swizzled(lane / 4 + i % 2 * 8, j + i / 2))[lane % 4] =
            words[i];
#endif
    }
    __syncwarp();
    RF_EACH(u, 4)
      load<8, 8>(sums[u], reinterpret_cast<Sum*>(staging + swizzled(lane / 8 + 4 * u, lane % 8)));
  } else {
    const auto at = [=](int row, int chunk) {
      return reinterpret_cast<Sum*>(staging + row * 256 + (chunk ^ row % 4 * 2 ^ chunk / 8) * 16);
    };
    RF_EACH(j, 8)
      RF_EACH(h, 2)
        store<2, 2>(at(lane / 4 + 8 * h, 2 * j + lane % 4 / 2) + lane % 2 * 2,
                    fragment + 4 * j + 2 * h);
    __syncwarp();
    RF_EACH(u, 4)
      RF_EACH(half, 2) load<4, 4>(sums[u] + 4 * half, at(lane / 8 + 4 * u, lane % 8 * 2 + half));
  }
}

// Runs the epilogue over one warp's accumulators: Blocks blocks of 16 rows, RowStep apart, by
// Columns columns of each of Parts products.
template <class Sum, int Parts, int Blocks, int RowStep, int Columns, class Epilogue> struct Drain {
  static constexpr int kAcross = Columns / 64, kPieces = Blocks * kAcross;
  Epilogue epilogue;
  u8* staging;
  int batch, m, n;

  RF_INLINE auto start(int piece = 0) const {
    const int lane = threadIdx.x % 32;
    return epilogue(batch, m + piece / kAcross * RowStep + lane / 8,
                    n / 8 + piece % kAcross * 8 + lane % 8);
  }

  // Each piece's loads start before the piece ahead of it is computed.
  template <int Piece = 0, class Finish>
  RF_INLINE void run(const f32 (&fragments)[Blocks][Parts * Columns / 2],
                     const Finish& finish) const {
    Sum sums[Parts][4][8];
    RF_EACH(p, Parts)
      turn(fragments[Piece / kAcross] + (p * Columns + Piece % kAcross * 64) / 2, staging, sums[p]);
    if constexpr (Piece + 1 < kPieces) {
      const auto next = start(Piece + 1);
      finish(sums);
      run<Piece + 1>(fragments, next);
    } else {
      finish(sums);
    }
  }
};

}  // namespace rf::gemm
