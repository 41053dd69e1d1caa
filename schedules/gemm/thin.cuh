// The sums of a product with few rows. Weights go from memory straight to registers.
//
// A warp is Teams teams of threads. Each team has Own columns of the product, and its threads take
// different terms. A sum may run in any fixed order, so a thread's terms are simply those that lie
// together in memory, and no operand is ever rearranged.

#pragma once

#include "cuda/memory.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/reduce.cuh"

namespace rf::gemm {

// On tensor cores, with the weights as the instruction's 16 rows. A thread supplies the row
// `group * Teams + team` of the left operand for each of Groups groups.
//
// A team of 4 * Quads threads fills Quads rows of the instruction, and as many of its columns, each
// with other terms. Only the diagonal of such a square is of use, but in return a team reads whole
// cache lines.
template <class T, int Teams, int Own, int Groups> struct TensorCoreSums {
  static constexpr int kQuads = 8 / Teams;
  static constexpr int kPerWord = 4 / sizeof(T);
  using Sum = Accumulator<T>;
  Sum sums[Own / 2][Groups][4] = {};

  RF_INLINE static u32 word(const T* terms, int at) {
    return Packed<T, kPerWord>::of(terms + at * kPerWord).words[0];
  }

  template <int Terms>
  RF_INLINE void add(const T (&weights)[Own][Terms], const T (&left)[Groups][Terms]) {
    RF_EACH_PAIR(i, Terms / kPerWord)
      RF_EACH_PAIR(c, Own) {
        const T *first = weights[c], *second = weights[c + 1];
        const u32 a[4] = {word(first, i), word(second, i), word(first, i + 1), word(second, i + 1)};
        RF_EACH(group, Groups) {
          const u32 b[2] = {word(left[group], i), word(left[group], i + 1)};
          ptx::multiply_16x8<T>(sums[c / 2][group], a, b);
        }
      }
  }

  // Calls `put(row, c, sum)` once for each of the team's sums, from one of its threads.
  template <class Put> RF_INLINE void hand_over(Put put) const {
    const int quad = threadIdx.x % 32 / 4, first = threadIdx.x % 4 * 2;
    RF_EACH(c, Own)
      RF_EACH(group, Groups) {
        const Sum* held = sums[c / 2][group] + c % 2 * 2;
        if constexpr (kQuads == 1) {
          RF_EACH(e, 2) put(group * Teams + first + e, c, held[e]);
        } else {
          const bool is_diagonal = (first + quad % 2) % kQuads == quad % kQuads;
          Sum sum = !is_diagonal ? Sum(0) : quad % 2 ? held[1] : held[0];
          sum = rf::add(sum, shuffle_xor(sum, 4));
          // The next pair of the diagonal is two quads down and one thread along.
          if constexpr (kQuads == 4) sum = rf::add(sum, shuffle_xor(sum, 9));
          if (is_diagonal && quad % kQuads == 0) put(group * Teams + first / kQuads, c, sum);
        }
      }
  }
  static_assert(kQuads <= 4);
};

// In any type, one term at a time. Every thread has all Rows rows of the left operand.
template <class T, int Teams, int Own, int Rows> struct PlainSums {
  T sums[Own][Rows] = {};

  template <int Terms>
  RF_INLINE void add(const T (&weights)[Own][Terms], const T (&left)[Rows][Terms]) {
    RF_EACH(i, Terms)
      RF_EACH(c, Own)
        RF_EACH(row, Rows) {
          if constexpr (is_float<T>) sums[c][row] = fma(weights[c][i], left[row][i], sums[c][row]);
          else sums[c][row] = rf::add(mul(weights[c][i], left[row][i]), sums[c][row]);
        }
  }

  template <class Put> RF_INLINE void hand_over(Put put) {
    constexpr int kTeam = 32 / Teams;
    RF_EACH(c, Own) {
      all_reduce<kTeam, 1, 32, 32>(sums[c], [](T a, T b) { return rf::add(a, b); });
      RF_EACH(row, Rows)
        if (threadIdx.x % kTeam == row % kTeam) put(row, c, sums[c][row]);
    }
  }
};

// Where the Slices warps along k of each block of a cluster leave their sums for one tile.
template <class T, int Rows, int Parts, int Columns, int Slices, int Cluster, int Bytes>
struct SharedSums {
  static constexpr int kPitch = Parts * Columns + 1;
  static_assert(Bytes == Slices * Rows * kPitch * sizeof(T), "thin_tiles.py sizes them otherwise");
  u8* memory;

  RF_INLINE T* at(int slice, int row, int part, int column) const {
    return reinterpret_cast<T*>(memory) + (slice * Rows + row) * kPitch + part * Columns + column;
  }

  // All threads call this. A thread's own columns of each part start at `first`.
  template <int Own, class Sums> RF_INLINE void gather(Sums& sums, int slice, int first) const {
    sums.hand_over([=, *this](int row, int c, T sum) {
      *at(slice, row, c / Own, first + c % Own) = sum;
    });
    ptx::sync_cluster<Cluster>();
  }

  RF_INLINE T total(int row, int part, int column) const {
    T sum = 0;
    RF_EACH(block, Cluster) {
      const T* first = ptx::in_block<Cluster>(block, at(0, row, part, column));
      RF_EACH(slice, Slices) sum = add(sum, first[slice * Rows * kPitch]);
    }
    return sum;
  }

  // No block may leave while another can still read its memory.
  RF_INLINE void close() const {
    if constexpr (Cluster > 1) ptx::sync_cluster<Cluster>();
  }
};

}  // namespace rf::gemm
