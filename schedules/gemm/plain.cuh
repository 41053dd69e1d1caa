// The main loop without tensor cores: any type, any architecture, exact in float32.

#pragma once

#include "cuda/convert.cuh"
#include "cuda/memory.cuh"
#include "gemm/hooks.cuh"

namespace rf::gemm {

// A tile as [k][row], which is what an outer product reads. What a warp reads at once lies side by
// side, and each chunk of k shifts the rows by four, so that what it writes spreads over the banks.
template <class T, int Rows, bool IsLeft> struct PlainTile {
  static constexpr int kLanes = 16 / sizeof(T), kDepth = 8 * kLanes;
  static constexpr int kElements = kDepth * Rows + 8 * 4;
  static constexpr bool kIsLeft = IsLeft;
  T* data;

  // A thread's rows lie 4 apart, and here become neighbours. Its 8 columns become two fours.
  RF_INLINE static u32 place(u32 row) {
    return IsLeft ? row / 16 * 16 + row % 4 * 4 + row / 4 % 4
                  : row / 64 * 64 + row / 4 % 2 * 32 + row / 8 % 8 * 4 + row % 4;
  }
  RF_INLINE T* at(u32 k, u32 place) const { return data + (k * Rows + k / kLanes * 4) + place; }
  RF_INLINE void read(T* four, u32 k, u32 place) const {
    load<4, (kLanes < 4 ? kLanes : 4)>(four, at(k, place));
  }
};

template <class Tile, bool KMajor, int Threads> struct TransposingSink {
  Tile tile;
  u32 thread, first_row = 0;

  RF_INLINE TransposingSink after(int rows) const { return {tile, thread, first_row + rows}; }
  template <class T> RF_INLINE void put(int u, const T* values) const {
    constexpr int kLanes = Tile::kLanes, kDepth = Tile::kDepth;
    constexpr int kRun = KMajor || Tile::kIsLeft ? 1 : kLanes;
    const u32 line = thread / 8 + u * (Threads / 8), chunk = thread % 8;
    RF_EACH(run, kLanes / kRun) {
      const u32 k = KMajor ? chunk * kLanes + run : line % kDepth;
      const u32 row = KMajor ? line : line / kDepth * kDepth + chunk * kLanes + run;
      store<kRun, kRun>(tile.at(k, Tile::place(first_row + row)), values + run);
    }
  }
};

template <class T> RF_INLINE T multiply_add(T a, T b, T sum) {
  if constexpr (is_float<T>) return fma(a, b, sum);
  else return add(mul(a, b), sum);
}

// A thread holds Groups x 4 rows by 8 columns of each product. With two Stages, one is written
// while the other is read.
template <class T, class Sum, int Threads, int Stages, int SharedBytes, class Tiles, class StepsOf,
          class A, class B, class Epilogue>
RF_INLINE void plain(Tiles tiles, StepsOf steps_of, A a, B b, Epilogue epilogue) {
  using TileA = PlainTile<T, A::kRows, true>;
  using TileB = PlainTile<T, B::kRows, false>;
  constexpr int kColumns = B::kRows / B::kParts, kAcross = kColumns / 8;
  constexpr int kGroupRows = Threads / kAcross * 4, kGroups = A::kRows / kGroupRows;
  constexpr int kStageElements = TileA::kElements + TileB::kElements;
  static_assert(SharedBytes == Stages * kStageElements * sizeof(T), "plain.py sizes it otherwise");
  extern __shared__ __align__(1024) u8 shared[];
  const auto tile_a = [](int stage) {
    return TileA{reinterpret_cast<T*>(shared) + stage * kStageElements};
  };
  const auto tile_b = [=](int stage) { return TileB{tile_a(stage).data + TileA::kElements}; };
  const u32 thread = threadIdx.x, across = thread % kAcross, down = thread / kAcross;
  // A warp then loads four lines of the left operand whose stores meet in no bank.
  const u32 loader = TileA::place(thread / 8) * 8 + thread % 8;

  T sums[kGroups][B::kParts][4][8] = {};
  const auto multiply = [&](int stage) {
    RF_EACH(k, TileA::kDepth) {
      T left[kGroups][4], right[B::kParts][8];
      RF_EACH(g, kGroups) tile_a(stage).read(left[g], k, g * kGroupRows + down * 4);
      RF_EACH(p, B::kParts)
        RF_EACH(half, 2)
          tile_b(stage).read(right[p] + 4 * half, k,
                             p * kColumns + TileB::place(across * 8 + 4 * half));
      // Back and forth, each product keeps an operand of the last, which spares a register bank.
      RF_EACH(p, B::kParts)
        RF_EACH(i, 8)
          RF_EACH(turn, 4 * kGroups) {
            const int row = i % 2 ? 4 * kGroups - 1 - turn : turn, g = row / 4, u = row % 4;
            sums[g][p][u][i] = multiply_add(left[g][u], right[p][i], sums[g][p][u][i]);
          }
    }
  };

  const Tile tile = tiles[blockIdx.x];
  if constexpr (is_grouped<Tiles>)
    if (!tiles.is_live(tile))
      return tiles.template fill<Sum, B::kParts>(tile, threadIdx.x, Threads, epilogue);
  const Steps steps = steps_of(tile);
  const auto fetch_a = a.open(tile.batch, tile.m, loader);
  const auto fetch_b = b.open(tile.batch, tile.n, thread);
  _Pragma("unroll 1")
  for (int step = steps.first, stage = 0; step <= steps.end; ++step) {
    // These loads are in flight while the step before is multiplied.
    const auto deliver_a = fetch_a(min(step, steps.end - 1));
    const auto deliver_b = fetch_b(min(step, steps.end - 1));
    if (step > steps.first) multiply(stage);
    stage = (stage + 1) % Stages;
    if constexpr (Stages == 1) __syncthreads();
    deliver_a(TransposingSink<TileA, A::kKMajor, Threads>{tile_a(stage), loader});
    deliver_b(TransposingSink<TileB, B::kKMajor, Threads>{tile_b(stage), thread});
    __syncthreads();
  }

  RF_EACH(g, kGroups) {
    Sum rounded[B::kParts][4][8];
    RF_EACH(p, B::kParts)
      RF_EACH(u, 4)
        RF_EACH(i, 8) rounded[p][u][i] = cast<Sum>(sums[g][p][u][i]);
    const int m = tile.m * A::kRows + g * kGroupRows + down / 4 * 16 + down % 4;
    epilogue(tile.batch, m, tile.n * kAcross + across)(rounded);
  }
}

}  // namespace rf::gemm
