// One pass of a stable radix sort of long rows, from the lowest digit up, in two launches.
//
// The first counts each block's digits. From those counts the second knows where each block's
// entries go, so no block waits for another. Elements keep their bits: a key is made when needed.

#pragma once

#include "ordering/rows.cuh"
#include "ordering/scan.cuh"

namespace rf {

// Ranking is bound by integer instructions. Spelled in C++, these two take six where three will do.
RF_INLINE u32 bit_of(u32 word, int bit) {
  asm("and.b32 %0, %0, %1;" : "+r"(word) : "r"(1u << bit));
  return word;
}
RF_INLINE u32 inverted_unless(u32 condition, u32 bits) {
  asm("{ .reg .pred p; setp.eq.u32 p, %1, 0; @p not.b32 %0, %0; }" : "+r"(bits) : "r"(condition));
  return bits;
}
RF_INLINE u64 inverted_unless(u32 condition, u64 bits) { return condition ? bits : ~bits; }

template <class Order, int Shift, int Items, int Threads, int Warp> struct RadixPass {
  using T = typename Order::Value;
  using Lanes = typename Unsigned<Warp / 8>::type;
  static constexpr int kTile = Items * Threads, kWarps = Threads / Warp;
  static_assert(Threads >= kDigits && kTile < 1 << 16);
  int length, parts;

  RF_INLINE static u32 digit_of(T x) { return Order::key(x) >> Shift & (kDigits - 1); }

  // `table` is [rows][parts][kDigits].
  template <class Element> RF_INLINE void count(Element element, int* table) const {
    __shared__ int counts[kDigits];
    const Share<kTile> share(length, parts);
    if (threadIdx.x < kDigits) counts[threadIdx.x] = 0;
    __syncthreads();
    for (u32 first = share.first; first < share.end; first += kTile) {
      T values[Items];
      if (first + kTile <= share.end) {
        RF_EACH(i, Items) values[i] = element(share.row, first + threadIdx.x + i * Threads);
        RF_EACH(i, Items) atomicAdd(counts + digit_of(values[i]), 1);
      } else {
        _Pragma("unroll 4")
        for (u32 at = first + threadIdx.x; at < share.end; at += Threads)
          atomicAdd(counts + digit_of(element(share.row, at)), 1);
      }
    }
    __syncthreads();
    if (threadIdx.x < kDigits) table[i64(blockIdx.x) * kDigits + threadIdx.x] = counts[threadIdx.x];
  }

  // `origin(row, at)` is the place from which the element that is now there came.
  template <class Element, class Origin, class Sink>
  RF_INLINE void move(const int* table, Element element, Origin origin, Sink sink) const {
    __shared__ u16 slots[kWarps][kDigits];
    __shared__ int shifts[kDigits];
    __shared__ T staged_values[kTile];
    __shared__ int staged_places[kTile];
    __shared__ u8 staged_digits[kTile];
    const Share<kTile> share(length, parts);
    const int warp = threadIdx.x / Warp, lane = threadIdx.x % Warp;
    int next = first_rank(table + share.row * parts * kDigits, share.part);

    for (u32 first = share.first; first < share.end; first += kTile) {
      T values[Items];
      int places[Items], digits[Items], ranks[Items];
      const u32 own = first + warp * Items * Warp + lane;
      const auto read = [&](int i, u32 at) {
        values[i] = element(share.row, at), places[i] = origin(share.row, at);
      };
      if (first + kTile <= share.end) {
        RF_EACH(i, Items) read(i, own + i * Warp);
        RF_EACH(i, Items) digits[i] = digit_of(values[i]);
      } else {
        // Padding has the last digit and the last places, so it stays behind the tile's elements.
        RF_EACH(i, Items) read(i, min(own + i * Warp, share.end - 1));
        RF_EACH(i, Items)
          digits[i] = own + i * Warp < share.end ? digit_of(values[i]) : kDigits - 1;
      }
      RF_EACH(i, kDigits / Warp) slots[warp][i * Warp + lane] = 0;
      RF_EACH(i, Items) ranks[i] = rank_in_warp(digits[i], slots[warp]);
      __syncthreads();

      // Thread d turns the warps' counts of digit d into where their entries start in the tile.
      int count = 0, total;
      if (threadIdx.x < kDigits)
        RF_EACH(w, kWarps) count += slots[w][threadIdx.x];
      int slot = BlockSum<Threads, Warp>::before(count, total);
      if (threadIdx.x < kDigits) {
        shifts[threadIdx.x] = next - slot;
        next = add(next, count);
        RF_EACH(w, kWarps) {
          const int taken = slots[w][threadIdx.x];
          slots[w][threadIdx.x] = slot;
          slot += taken;
        }
      }
      __syncthreads();

      // The tile is put in order in shared memory first, so that neighbours store to neighbours.
      RF_EACH(i, Items) {
        const int to = slots[warp][digits[i]] + ranks[i];
        staged_values[to] = values[i], staged_places[to] = places[i], staged_digits[to] = digits[i];
      }
      __syncthreads();
      const int filled = share.end - first;
      RF_EACH(i, Items) {
        const int from = i * Threads + threadIdx.x;
        const int rank = shifts[staged_digits[from]] + from, place = staged_places[from];
        const T value = staged_values[from];
        if (from < filled) sink(share.row, rank, value, place);
      }
    }
  }

 private:
  // For thread d, the rank in the row of this part's first element with digit d.
  RF_INLINE int first_rank(const int* counts, int part) const {
    int earlier = 0, all = 0, total;
    if (threadIdx.x < kDigits) {
      _Pragma("unroll 16")
      for (int other = 0; other < parts; ++other) {
        const int count = counts[other * kDigits + threadIdx.x];
        all += count, earlier += other < part ? count : 0;
      }
    }
    return BlockSum<Threads, Warp>::before(all, total) + earlier;
  }

  // How many with this digit the warp has met before, in earlier calls or in lower lanes.
  RF_INLINE static int rank_in_warp(u32 digit, u16* counts) {
    Lanes alike = ~Lanes(0);
    RF_EACH(bit, kDigitBits) {
      const u32 masked = bit_of(digit, bit);
      alike &= inverted_unless(masked, Lanes(__ballot_sync(kWholeWarp, masked)));
    }
    const int lower = __popcll(alike & ((Lanes(1) << threadIdx.x % Warp) - 1));
    __syncwarp();
    const int earlier = counts[digit];
    __syncwarp();
    if (lower == 0) counts[digit] = earlier + __popcll(alike);
    return earlier + lower;
  }
};

}  // namespace rf
