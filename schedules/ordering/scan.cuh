// Running totals across the threads of a block. The order is fixed, so runs agree to the bit.

#pragma once

#include "cuda/reduce.cuh"

namespace rf {

struct Sum {
  static constexpr int kIdentity = 0;
  template <class T> RF_INLINE static T of(T a, T b) { return add(a, b); }
};
struct Product {
  static constexpr int kIdentity = 1;
  template <class T> RF_INLINE static T of(T a, T b) { return mul(a, b); }
};

// A team is Team threads that lie Stride apart, as for `all_reduce`.
template <class Combine, int Team, int Stride, int Threads, int Warp> struct TeamScan {
  // Replaces each of `values` by the total of the members before this one, and gives every member
  // the whole team's in `totals`. All threads of the block must call this.
  template <class T, int Count>
  RF_INLINE static void before(T (&values)[Count], T (&totals)[Count]) {
    constexpr int kSpan = Team * Stride, kInWarp = kSpan < Warp ? kSpan : Warp;
    const T identity = Combine::kIdentity;
    const int lane = threadIdx.x % kInWarp;
    RF_EACH(i, Count) totals[i] = values[i], values[i] = identity;
    if constexpr (Stride < kInWarp) {
      _Pragma("unroll")
      for (int step = Stride; step < kInWarp; step *= 2)
        RF_EACH(i, Count)
          if (const T earlier = __shfl_up_sync(kWholeWarp, totals[i], step); lane >= step)
            totals[i] = Combine::of(earlier, totals[i]);
      RF_EACH(i, Count) {
        const T earlier = __shfl_up_sync(kWholeWarp, totals[i], Stride);
        values[i] = lane >= Stride ? earlier : identity;
        if constexpr (kSpan <= Warp)
          totals[i] = __shfl_sync(kWholeWarp, totals[i], kSpan - Stride + lane % Stride, kSpan);
      }
    }

    if constexpr (Team > 1 && kSpan > Warp) {
      static_assert(Stride <= Warp && kSpan == Threads, "every warp holds a member of each team");
      __shared__ T of_warp[Threads / Warp][Count][Stride];
      if (lane >= Warp - Stride)
        RF_EACH(i, Count) of_warp[threadIdx.x / Warp][i][lane % Stride] = totals[i];
      __syncthreads();
      RF_EACH(i, Count) {
        T earlier = totals[i] = identity;
        RF_EACH(warp, Threads / Warp) {
          if (warp == threadIdx.x / Warp) earlier = totals[i];
          totals[i] = Combine::of(totals[i], of_warp[warp][i][lane % Stride]);
        }
        values[i] = Combine::of(earlier, values[i]);
      }
      __syncthreads();  // The next scan uses the same memory.
    }
  }

  template <class T> RF_INLINE static T before(T value, T& total) {
    T values[1] = {value}, totals[1];
    before(values, totals);
    total = totals[0];
    return values[0];
  }

  // Scans the next tile of Rows rows in place, starting from `carries`, which it moves on.
  //
  // `terms` is [Rows][Runs][Run]. A run is consecutive, and each member's follows its neighbour's.
  template <int Runs, int Run, bool Exclusive, class T, int Rows>
  RF_INLINE static void tile(T (&terms)[Rows * Runs * Run], T (&carries)[Rows]) {
    T earlier[Rows * Runs], totals[Rows * Runs];
    RF_EACH(run, Rows * Runs) {
      T* own = terms + run * Run;
      RF_EACH(i, Run - 1) own[i + 1] = Combine::of(own[i], own[i + 1]);
      earlier[run] = own[Run - 1];
    }
    before(earlier, totals);
    RF_EACH(run, Rows * Runs) {
      T* own = terms + run * Run;
      const T start = Combine::of(carries[run / Runs], earlier[run]);
      RF_EACH(i, Run - Exclusive)
        own[Run - 1 - i] = Combine::of(start, own[Run - 1 - i - Exclusive]);
      if (Exclusive) own[0] = start;
      carries[run / Runs] = Combine::of(carries[run / Runs], totals[run]);
    }
  }
};

template <int Threads, int Warp> using BlockSum = TeamScan<Sum, Threads, 1, Threads, Warp>;

}  // namespace rf
