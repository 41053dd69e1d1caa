// Products of one left operand as a single wide one: the columns of each start at a new tile.

#pragma once

#include "gemm/operands.cuh"

namespace rf::gemm {

// Two right operands that TMA loads. The first has `tiles` tiles.
template <class First, class Second> struct Beside {
  static constexpr int kRoutes = kMapped, kParts = First::kParts;
  static constexpr int kRows = First::kRows;
  static constexpr bool kKMajor = First::kKMajor;
  First first;
  int tiles;
  Second second;

  RF_INLINE int mapped_rows(int tile) const {
    return tile < tiles ? first.mapped_rows(tile) : second.mapped_rows(tile - tiles);
  }
  RF_INLINE void prefetch() const { first.prefetch(), second.prefetch(); }
  RF_INLINE auto open(int batch, int tile, int thread) const {
    const bool is_first = tile < tiles;
    const auto fetch_first = first.open(batch, tile, thread);
    const auto fetch_second = second.open(batch, tile - tiles, thread);
    return [=](int step) {
      return [=](auto sink) {
        if (is_first) fetch_first(step)(sink);
        else fetch_second(step)(sink);
      };
    };
  }
};
template <class First, class Second>
RF_INLINE Beside<First, Second> beside(First first, int tiles, Second second) {
  return {first, tiles, second};
}

// Their epilogues. The first has `vectors` vectors of columns. Both start their loads, so that
// these still run under the work ahead; a tile that is not its own reads its nearest columns.
template <class First, class Second>
RF_INLINE auto epilogues_beside(First first, int vectors, Second second) {
  return [=](int batch, int m, int n) {
    const bool is_first = n < vectors;
    const auto finish_first = first(batch, m, min(n, vectors - 1));
    const auto finish_second = second(batch, m, max(n - vectors, 0));
    return [=](const auto& sums) {
      if (is_first) finish_first(sums);
      else finish_second(sums);
    };
  };
}

}  // namespace rf::gemm
