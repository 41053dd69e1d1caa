// Draws from rows of chances, without storing their running sums.
//
// A long row takes two launches. The first sums each tile, and the second finds the tile in which
// the sum passes the level, and then the place within that.

#pragma once

#include "ordering/scan.cuh"

namespace rf {

template <class T, int Items, int Threads, int Warp> struct Draw {
  static constexpr int kTile = Items * Threads;
  int length;

  // `totals` is [rows][tiles].
  template <class Element> RF_INLINE void sum_tiles(Element element, T* totals) const {
    const u32 first = blockIdx.x % tiles() * kTile + threadIdx.x;
    T chances[Items], total = 0;
    RF_EACH(i, Items)
      chances[i] = element(blockIdx.x / tiles(), min<u32>(first + i * Threads, length - 1));
    RF_EACH(i, Items)
      if (first + i * Threads < length && lt(T(0), chances[i])) total = add(total, chances[i]);
    all_reduce<Threads, 1, Threads, Warp>(total, [](T a, T b) { return add(a, b); });
    if (threadIdx.x == 0) totals[blockIdx.x] = total;
  }

  // `totals` is what `sum_tiles` wrote, or null.
  template <class Element, class Level, class Sink>
  RF_INLINE void pick(const T* totals, Element element, Level level_of, Sink sink) const {
    const i64 row = blockIdx.x;
    const T level = level_of(row);
    T sum = 0;
    u32 first = 0, end = length;
    if (totals) {
      first =
          kTile * find(0, tiles(), level, sum, [&](u32 at) { return totals[row * tiles() + at]; });
      end = min<u32>(first + kTile, length);
    }
    const int place = find(first, end, level, sum, [&](u32 at) { return element(row, at); });
    if (threadIdx.x == 0) sink(row, 0, T(0), place);
  }

 private:
  RF_INLINE u32 tiles() const { return (length + (kTile - 1u)) / kTile; }

  // The first place with a chance that takes `sum` past `level`; else the last with any chance;
  // else the last. So no rounding makes it one without a chance. Leaves `sum` as it was before it.
  template <class Chance>
  RF_INLINE static u32 find(u32 first, u32 end, T level, T& sum, Chance chance) {
    // Claims rank the places: those that pass in their order, and then the others from the end.
    constexpr u32 kNoClaim = ~0u;
    u32 claim = kNoClaim;
    T before_claim = 0;
    for (; first < end; first += kTile) {
      const u32 own = first + threadIdx.x * Items;
      T chances[Items], own_sum = 0, total;
      RF_EACH(i, Items) chances[i] = chance(min(own + i, end - 1));
      RF_EACH(i, Items) {
        if (own + i >= end || !lt(T(0), chances[i])) chances[i] = 0;
        own_sum = add(own_sum, chances[i]);
      }
      T before = add(sum, BlockSum<Threads, Warp>::before(own_sum, total));
      RF_EACH(i, Items) {
        const T after = add(before, chances[i]);
        const u32 here = lt(level, after) ? own + i : kNoClaim - 1 - (own + i);
        if (lt(T(0), chances[i]) && here < claim) claim = here, before_claim = before;
        before = after;
      }
      sum = add(sum, total);
    }

    __shared__ T before_best;
    u32 best = claim;
    all_reduce<Threads, 1, Threads, Warp>(best, [](u32 a, u32 b) { return min(a, b); });
    if (best == kNoClaim) return end - 1;
    if (claim == best) before_best = before_claim;
    __syncthreads();
    sum = before_best;
    return min(best, kNoClaim - 1 - best);
  }
};

}  // namespace rf
