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

// An epilogue may ask for shorter runs of columns than 8, so that what a warp stores at once still
// lies side by side. Then `sums[p][u][i]` is at
//   row m + 4 * u, column 64 * (n / 8) + 4 * (n % 8) + 32 * (i / 4) + i % 4   in runs of 4,
//   row m + u,     column n + 32 * i                                          in runs of 1.
template <int Run, class Epilogue> struct InRuns : Epilogue {};
template <int Run, class Epilogue> RF_INLINE InRuns<Run, Epilogue> in_runs(Epilogue epilogue) {
  return {epilogue};
}
template <class Epilogue> constexpr int kRunOf = 8;
template <int Run, class Epilogue> constexpr int kRunOf<InRuns<Run, Epilogue>> = Run;

template <class Sum> RF_INLINE Sum* staged(u8* staging, int row, int chunk) {
  if constexpr (sizeof(Sum) == 2) return reinterpret_cast<Sum*>(staging + swizzled(row, chunk));
  else return reinterpret_cast<Sum*>(staging + row * 256 + (chunk ^ row % 4 * 2 ^ chunk / 8) * 16);
}

// fragment[4 * j + 2 * h + e] is row lane / 4 + 8 * h and column 8 * j + 2 * (lane % 4) + e.
template <class Sum, class Total> RF_INLINE void stage(const Total* fragment, u8* staging) {
  const int lane = threadIdx.x % 32;
  __syncwarp();
  if constexpr (sizeof(Sum) == 2) {
    RF_EACH_PAIR(j, 8) {
      u32 words[4];
      RF_EACH(i, 4)
        words[i] = narrow<Sum>(fragment[4 * j + 2 * i], fragment[4 * j + 2 * i + 1]).bits;
#if __CUDA_ARCH__ >= 900
      const Sum* row = staged<Sum>(staging, lane % 16, j + lane / 16);
      ptx::store_matrices<false>(ptx::shared_address(row), words);
#else
      RF_EACH(i, 4)
        reinterpret_cast<u32*>(staged<Sum>(staging, lane / 4 + i % 2 * 8, j + i / 2))[lane % 4] =
            words[i];
#endif
    }
  } else {
    RF_EACH(j, 8)
      RF_EACH(h, 2)
        store<2, 2>(staged<Sum>(staging, lane / 4 + 8 * h, 2 * j + lane % 4 / 2) + lane % 2 * 2,
                    fragment + 4 * j + 2 * h);
  }
  __syncwarp();
}

// Rows lane / 8 + 4 * u. Eight lanes take turns at runs of columns.
template <int Run, class Sum> RF_INLINE void unstage(u8* staging, Sum (&sums)[4][8]) {
  constexpr int kLanes = 16 / sizeof(Sum), kWidth = kLanes < Run ? kLanes : Run;
  const u32 lane = threadIdx.x % 32;
  RF_EACH(u, 4)
    RF_EACH(c, 8 / kWidth) {
      const u32 i = c * kWidth, column = (i / Run * 8 + lane % 8) * Run + i % Run;
      load<kWidth, kWidth>(sums[u] + i, staged<Sum>(staging, lane / 8 + 4 * u, column / kLanes) +
                                            column % kLanes);
    }
}
// Rows u and columns lane + 32 * i.
template <int Run, class Sum> RF_INLINE void unstage(u8* staging, Sum (&sums)[16][2]) {
  constexpr int kLanes = 16 / sizeof(Sum);
  RF_EACH(u, 16)
    RF_EACH(i, 2) {
      const int column = threadIdx.x % 32 + 32 * i;
      load<1, 1>(sums[u] + i, staged<Sum>(staging, u, column / kLanes) + column % kLanes);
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
    const int row = m + piece / kAcross * RowStep, column = piece % kAcross * 64;
    if constexpr (kRunOf<Epilogue> == 1) return epilogue(batch, row, n + column + lane);
    else return epilogue(batch, row + lane / 8, n / 8 + column / 8 + lane % 8);
  }

  // Each piece's loads start before the piece ahead of it is computed.
  template <int Piece = 0, class Total, class Finish>
  RF_INLINE void run(const Total (&fragments)[Blocks][Parts * Columns / 2],
                     const Finish& finish) const {
    constexpr int kRows = kRunOf<Epilogue> == 1 ? 16 : 4;
    Sum sums[Parts][kRows][32 / kRows];
    RF_EACH(p, Parts) {
      stage<Sum>(fragments[Piece / kAcross] + (p * Columns + Piece % kAcross * 64) / 2, staging);
      unstage<kRunOf<Epilogue>>(staging, sums[p]);
    }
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
