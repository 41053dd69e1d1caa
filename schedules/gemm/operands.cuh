// The hooks that say how operands arrive.

#pragma once

#include "cuda/ptx/tma.cuh"

namespace rf::gemm {

// An operand tile is a list of 128-byte lines. A line runs along k if the operand is K-major, and
// otherwise along its rows, with the lines of one block of rows together. Loading thread t owns
// the 16-byte chunk t % 8 of the lines t / 8 + u * threads / 8.
//
// `open(batch, tile, thread)` does what is common to a tile's row, such as reading gather indices,
// and returns `fetch(step)`. That starts the loads of one step along k, and returns
// `deliver(sink)`, which hands the result over in one of three ways:
enum Route {
  kMapped = 1,    // sink.map(...): TMA loads the whole tile
  kCopied = 2,    // sink.copy(u, address, is_inside): a chunk is copied asynchronously
  kComputed = 4,  // sink.put(u, values): a chunk comes from registers
};

template <int Routes, bool KMajor, int Rows, class Open> struct Operand {
  static constexpr int kRoutes = Routes, kRows = Rows, kParts = 1;
  static constexpr bool kKMajor = KMajor;
  Open open;
  u64 map;

  RF_INLINE int mapped_rows(int) const { return Routes == kMapped ? Rows : 0; }
  RF_INLINE void prefetch() const {
    if constexpr (Routes == kMapped) ptx::prefetch_map(map);
  }
};
template <int Routes, bool KMajor, int Rows, class Open>
RF_INLINE Operand<Routes, KMajor, Rows, Open> operand(Open open, u64 map = 0) {
  return {open, map};
}

// Whether a left operand has an `errand()`, for warps that would idle beside TMA.
template <class A> constexpr bool has_errand = false;

// Where a matrix lies in its map. The map's two outer axes are the 30-bit digits of `start`, in
// units of 16 bytes. That reaches any batch, slice or gathered matrix and, as addresses wrap at
// 2^64, a negative start too.
struct Origin {
  int low, high;

  RF_INLINE Origin(i64 start = 0)
      : low(int(start & 0x3fffffff)), high(int(start >> 30 & 0x3fffffff)) {}
};

template <bool KMajor, int Rows, class Locate> RF_INLINE auto mapped(u64 map, Locate origin_of) {
  const auto open = [=](int batch, int tile, int) {
    const Origin at = origin_of(batch);
    return [=](int step) {
      return [=](auto sink) { sink.template map<KMajor, Rows>(map, tile * Rows, step, at); };
    };
  };
  return operand<kMapped, KMajor, Rows>(open, map);
}

// TMA takes several times longer to fill a row with zeros than to load it. So the last tile has a
// map whose box holds only its `rows`, and the rest of its stage gives sums that none uses.
struct LastTile {
  u64 map;
  int tile, rows;
};
template <class Whole> struct EndingIn : Whole {
  LastTile last;

  RF_INLINE int mapped_rows(int tile) const { return tile < last.tile ? Whole::kRows : last.rows; }
  RF_INLINE void prefetch() const { Whole::prefetch(), ptx::prefetch_map(last.map); }
};
// A cluster may reach one tile further, and then loads the last again.
template <int Rows, class Locate>
RF_INLINE auto mapped_up_to(u64 map, LastTile last, Locate origin_of) {
  const auto open = [=](int batch, int tile, int thread) {
    const auto own = mapped<true, Rows>(tile < last.tile ? map : last.map, origin_of);
    return own.open(batch, min(tile, last.tile), thread);
  };
  auto whole = operand<kMapped, true, Rows>(open, map);
  return EndingIn<decltype(whole)>{whole, last};
}

// Lines that are evenly spaced only within runs of Run, as a page's are. A thread loads each run,
// from `origin_of(batch, run)`. The map is one run long, so a run past the last reads zeros.
template <bool KMajor, int Rows, int Depth, int Run, class Locate>
RF_INLINE auto mapped_in_runs(u64 map, int runs, Locate origin_of) {
  constexpr int kRuns = (KMajor ? Rows : Depth) / Run;
  return operand<kMapped, KMajor, Rows>(
      [=](int batch, int tile, int thread) {
        return [=](int step) {
          const int run = (KMajor ? tile : step) * kRuns + thread % kRuns;
          const Origin at = origin_of(batch, min(run, runs - 1));
          return [=](auto sink) {
            if (thread >= kRuns) return;
            RF_EACH(i, KMajor ? 1 : Rows / Depth)
              sink.box(map, i * Depth + thread * Run, KMajor ? step * Depth : tile * Rows + i * Depth,
                       run < runs ? 0 : Run, at);
          };
        };
      },
      map);
}

// Two right operands as one, so that both products of a gated pair come from one instruction.
template <class First, class Second> struct Paired {
  static constexpr int kRoutes = First::kRoutes | Second::kRoutes, kParts = 2;
  static constexpr int kRows = 2 * First::kRows;
  static constexpr bool kKMajor = First::kKMajor;
  First first;
  Second second;

  RF_INLINE int mapped_rows(int tile) const {
    return first.mapped_rows(tile) + second.mapped_rows(tile);
  }
  RF_INLINE void prefetch() const { first.prefetch(), second.prefetch(); }
  RF_INLINE auto open(int batch, int tile, int thread) const {
    const auto fetch_first = first.open(batch, tile, thread);
    const auto fetch_second = second.open(batch, tile, thread);
    return [=](int step) {
      const auto deliver_first = fetch_first(step);
      const auto deliver_second = fetch_second(step);
      return [=](auto sink) {
        deliver_first(sink);
        deliver_second(sink.after(First::kRows));
      };
    };
  }
};
template <class First, class Second>
RF_INLINE Paired<First, Second> paired(First first, Second second) {
  return {first, second};
}

}  // namespace rf::gemm
