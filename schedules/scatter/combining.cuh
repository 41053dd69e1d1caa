// Combines updates into memory.

#pragma once

#include "cuda/memory.cuh"
#include "ordering/scan.cuh"

namespace rf {

struct Most {
  template <class T> RF_INLINE static T of(T a, T b) { return max(a, b); }
};
struct Least {
  template <class T> RF_INLINE static T of(T a, T b) { return min(a, b); }
};

// Atomically for each element, and by one instruction where the GPU has one.
template <class Combine, class T, int Lanes>
RF_INLINE void combine_run(T* to, const T (&run)[Lanes]) {
  constexpr bool kIsSum = is_same<Combine, Sum>;
  if constexpr (kIsSum && is_same<T, f32>) {
    add_to<Lanes, Lanes>(to, run);
  } else {
    RF_EACH(i, Lanes) {
      if constexpr (kIsSum && !is_float<T>) atomicAdd(reinterpret_cast<Bits<T>*>(to + i), run[i]);
      else if constexpr (is_same<Combine, Most> && !is_float<T>) atomicMax(to + i, run[i]);
      else if constexpr (is_same<Combine, Least> && !is_float<T>) atomicMin(to + i, run[i]);
      else combine_atomically(to + i, run[i], [](T a, T b) { return Combine::of(a, b); });
    }
  }
}

// Goes through entries [first, end), which are sorted by destination, and totals each stretch that
// has one. `apply(destination, total)` takes all of those but the first, which may have begun in an
// earlier piece, and goes to `defer`. So no two threads of a launch apply to one destination.
template <class Combine, class T, int Lanes, int Batch, class Where, class Fetch, class Apply,
          class Defer>
RF_INLINE void total_piece(i64 first, i64 end, Where where, Fetch fetch, Apply apply, Defer defer) {
  const auto opening = where(first);
  auto current = opening;
  T total[Lanes] = {};
  const auto close = [&] { current == opening ? defer(current, total) : apply(current, total); };
  for (i64 at = first; at < end; at += Batch) {
    decltype(current) destinations[Batch];
    T updates[Batch][Lanes];
    RF_EACH(i, Batch) destinations[i] = where(min(at + i, end - 1));
    RF_EACH(i, Batch) fetch(min(at + i, end - 1), updates[i]);
    RF_EACH(i, Batch)
      if (at + i < end) {
        const bool is_new = destinations[i] != current;
        if (is_new) close();
        current = destinations[i];
        RF_EACH(lane, Lanes)
          total[lane] = is_new || at + i == first ? updates[i][lane]
                                                  : Combine::of(total[lane], updates[i][lane]);
      }
  }
  close();
}

}  // namespace rf
