// A bitonic sorting network over a team's registers, for rows that one block can hold.

#pragma once

#include "ordering/rows.cuh"

namespace rf {

// A key and its place. No two of a row are equal, so any sort of them is a stable sort of the row.
template <int KeyBits, int PlaceBits, bool = (KeyBits + PlaceBits <= 64)> struct Entry {
  using Word = typename Unsigned<KeyBits + PlaceBits <= 32 ? 4 : 8>::type;
  static constexpr int kShift = 4 * sizeof(Word);
  Word word;

  RF_INLINE static Entry of(u32 key, u32 place) { return {Word(key) << kShift | place}; }
  RF_INLINE static Entry padding() { return {~Word(0)}; }
  RF_INLINE u32 key() const { return word >> kShift; }
  RF_INLINE u32 place() const { return word << kShift >> kShift; }
  RF_INLINE bool operator<(Entry other) const { return word < other.word; }
  RF_INLINE Entry shuffled(int lanes) const { return {shuffle_xor(word, lanes)}; }
};
template <int KeyBits, int PlaceBits> struct Entry<KeyBits, PlaceBits, false> {
  u64 high;
  u32 low;

  RF_INLINE static Entry of(u64 key, u32 place) { return {key, place}; }
  RF_INLINE static Entry padding() { return {~0ull, ~0u}; }
  RF_INLINE u64 key() const { return high; }
  RF_INLINE u32 place() const { return low; }
  RF_INLINE bool operator<(Entry other) const {
    return (high < other.high) | ((high == other.high) & (low < other.low));
  }
  RF_INLINE Entry shuffled(int lanes) const {
    return {shuffle_xor(high, lanes), shuffle_xor(low, lanes)};
  }
};

// Each Team neighbouring threads sort Team * Items entries. All threads of the block take part.
template <class E, int Team, int Items, int Threads, int Warp> struct Network {
  E entries[Items];

  // Takes entries in any order, and leaves entry i of the block at i * Threads + threadIdx.x.
  RF_INLINE void sort() {
    // Each thread's run is padded by one entry, so that runs start in different banks.
    __shared__ E shared[Threads * (Items + 1)];
    _Pragma("unroll")
    for (int size = 2; size <= Items; size *= 2) {
      order_own(size - 1);
      finish_own(size / 4);
    }
    // A merge first meets the mirror image of its other half, so all of its steps sort upwards.
    _Pragma("unroll 1")
    for (int size = 2; size <= Team; size *= 2) {
      exchange<Items - 1>(size - 1, size / 2, shared);
      _Pragma("unroll 1")
      for (int distance = size / 4; distance > 0; distance /= 2)
        exchange<0>(distance, distance, shared);
      finish_own(Items / 2);
    }

    if constexpr (Items > 1) {
      RF_EACH(i, Items) shared[threadIdx.x * (Items + 1) + i] = entries[i];
      __syncthreads();
      RF_EACH(i, Items) {
        const u32 at = i * Threads + threadIdx.x;
        entries[i] = shared[at + at / Items];
      }
    }
  }

 private:
  RF_INLINE void order_own(int flip) {
    RF_EACH(i, Items)
      if (i < (i ^ flip)) {
        const E a = entries[i], b = entries[i ^ flip];
        const bool swaps = b < a;
        entries[i] = swaps ? b : a, entries[i ^ flip] = swaps ? a : b;
      }
  }
  RF_INLINE void finish_own(int from) {
    _Pragma("unroll")
    for (int distance = from; distance > 0; distance /= 2) order_own(distance);
  }

  // Entry i meets entry i ^ Flip of the thread `lanes` away. The one with `upper` set keeps the
  // larger.
  template <int Flip> RF_INLINE void exchange(int lanes, int upper, E* shared) {
    E others[Items];
    if (Team <= Warp || lanes < Warp) {
      RF_EACH(i, Items) others[i] = entries[i ^ Flip].shuffled(lanes);
    } else {
      RF_EACH(i, Items) shared[i * Threads + threadIdx.x] = entries[i ^ Flip];
      __syncthreads();
      RF_EACH(i, Items) others[i] = shared[i * Threads + (threadIdx.x ^ lanes)];
      __syncthreads();
    }
    const bool keeps_larger = threadIdx.x & upper;
    RF_EACH(i, Items)
      if ((entries[i] < others[i]) == keeps_larger) entries[i] = others[i];
  }
};

// Sorts Threads / Team rows of up to Team * Items elements.
template <class Order, int Team, int Items, int Threads, int Warp, class Element, class Sink>
RF_INLINE void sort_short_rows(i64 rows, int length, Element element, Sink sink) {
  using E = Entry<Order::kBits, 16>;
  const i64 first_row = i64(blockIdx.x) * (Threads / Team);
  const i64 own_row = min(first_row + threadIdx.x / Team, rows - 1);
  Network<E, Team, Items, Threads, Warp> network;
  RF_EACH(i, Items) {
    const int place = i * Team + threadIdx.x % Team;
    const E entry = E::of(Order::key(element(own_row, min(place, length - 1))), place);
    network.entries[i] = place < length ? entry : E::padding();
  }
  network.sort();
  RF_EACH(i, Items) {
    const u32 at = i * Threads + threadIdx.x;
    const i64 row = first_row + at / (Team * Items);
    const int rank = at % (Team * Items), place = network.entries[i].place();
    const auto fetch = [&] { return element(row, place); };
    if (row < rows && rank < length)
      sink(row, rank, Order::value(network.entries[i].key(), fetch), place);
  }
}

}  // namespace rf
