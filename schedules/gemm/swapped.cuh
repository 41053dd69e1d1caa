// The way to the epilogue from a product whose operands wgmma took the other way round.
//
// A tile's rows then lie along the instruction's free side, so there can be any multiple of 16 of
// them. A warp holds 16 columns of all rows, and trades them with the rest of its warpgroup.

#pragma once

#include "cuda/ptx/warps.cuh"
#include "gemm/fragments.cuh"

namespace rf::gemm {

// fragment[4 * j + 2 * h + e] is row 8 * j + 2 * (lane % 4) + e and column lane / 4 + 8 * h of this
// warp's 16. They land where `stage` would have put them.
template <class Sum, class Total> RF_INLINE void stage_swapped(const Total* fragment, u8* staging) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
  if constexpr (sizeof(Sum) == 2) {
    u32 words[4];
    RF_EACH(i, 4) words[i] = narrow<Sum>(fragment[2 * i], fragment[2 * i + 1]).bits;
    const Sum* row = staged<Sum>(staging, lane / 16 * 8 + lane % 8, warp * 2 + lane / 8 % 2);
    ptx::store_matrices<true>(ptx::shared_address(row), words);
  } else {
    RF_EACH(i, 8) {
      const int row = i / 4 * 8 + lane % 4 * 2 + i % 2;
      const int column = warp * 16 + i / 2 % 2 * 8 + lane / 4;
      staged<Sum>(staging, row, column / 4)[column % 4] = fragment[i];
    }
  }
}

// Runs the epilogue over a warpgroup's Rows by Columns of each of Parts products, 64 by 64 at a
// time. `staging` is that of its first warp, and `barrier` its own.
template <class Sum, int Parts, int Rows, int Columns, class Epilogue> struct SwappedDrain {
  static constexpr int kAcross = Columns / 64, kPieces = (Rows + 63) / 64 * kAcross;
  Epilogue epilogue;
  u8* staging;
  int barrier, batch, m, n;

  template <int Piece> static constexpr int kFirstRow = Piece / kAcross * 64;
  template <int Piece>
  static constexpr int kWarps = Rows - kFirstRow<Piece> < 64 ? (Rows - kFirstRow<Piece>) / 16 : 4;

  template <int Piece = 0> RF_INLINE auto start() const {
    const int warp = threadIdx.x / 32 % 4;
    const Drain<Sum, Parts, 1, 0, Columns, Epilogue> own{epilogue, nullptr, batch,
                                                         m + kFirstRow<Piece> + warp * 16, n};
    if constexpr (kWarps<Piece> == 4) return own.start(Piece % kAcross);
    else
      // Past the tile lie another's rows, which a warp may not even read if they change in place.
      return [=](const auto& sums) {
        if (warp < kWarps<Piece>) own.start(Piece % kAcross)(sums);
      };
  }

  template <int Piece = 0, class Total, class Finish>
  RF_INLINE void run(const Total (&fragments)[Parts * kAcross][Rows / 2],
                     const Finish& finish) const {
    constexpr int kRows = kRunOf<Epilogue> == 1 ? 16 : 4;
    Sum sums[Parts][kRows][32 / kRows];
    RF_EACH(p, Parts) {
      const Total* piece = fragments[p * kAcross + Piece % kAcross] + kFirstRow<Piece> / 2;
      ptx::sync_at<ptx::kWarpgroup>(barrier);
      RF_EACH(warp, kWarps<Piece>)
        stage_swapped<Sum>(piece + warp * 8, staging + warp * kStagingBytes<Sum>);
      ptx::sync_at<ptx::kWarpgroup>(barrier);
      unstage<kRunOf<Epilogue>>(staging + threadIdx.x / 32 % 4 * kStagingBytes<Sum>, sums[p]);
    }
    if constexpr (Piece + 1 < kPieces) {
      const auto next = start<Piece + 1>();
      finish(sums);
      run<Piece + 1>(fragments, next);
    } else {
      finish(sums);
    }
  }
};

}  // namespace rf::gemm
