// Top-k by radix select: count one digit, keep the bucket that holds the k-th entry, and repeat.
//
// A block streams tiles past a pool of candidates, and selects only when the pool overflows. That
// sets a cut, which few of the later entries make. Places count as the low digits of the keys, so
// what is chosen does not depend on the order in which atomics fill the pool.

#pragma once

#include "ordering/network.cuh"
#include "ordering/scan.cuh"

namespace rf {

// Finds the first Count entries. A tile has Items for each thread, and so has the pool Pooled.
//
// A selection stops at any cut that leaves from Count to Kept entries, which spares most digits.
// Kept is a power of two: the size of the network that sorts them at the end.
template <class Order, int Count, int Kept, int Items, int Pooled, int Threads, int Warp>
class Selection {
 public:
  using Key = typename Order::Key;
  static constexpr int kTile = Items * Threads;

  RF_INLINE explicit Selection(int length) : length_(length), shared_(storage()) {
    for (int digit = threadIdx.x; digit < kDigits; digit += Threads) shared_.counts[digit] = 0;
    if (threadIdx.x == 0) shared_.claimed = 0;
    __syncthreads();
  }

  // One launch, with a block for each row.
  template <class Element, class Sink> RF_INLINE void whole_row(Element element, Sink sink) {
    offer_elements(blockIdx.x, 0, length_, element);
    store_in_order(element, sink);
  }

  // The first of two launches. Each block leaves Kept entries for its share, unordered.
  template <class Element>
  RF_INLINE void nominate(int parts, Key* keys, u32* places, Element element) {
    const Share<kTile> share(length_, parts);
    offer_elements(share.row, share.first, share.end, element);
    settle();
    for (int at = threadIdx.x; at < Kept; at += Threads) {
      const Candidate candidate = pooled(at);
      keys[blockIdx.x * Kept + at] = candidate.key;
      places[blockIdx.x * Kept + at] = candidate.place;
    }
  }

  template <class Element, class Sink>
  RF_INLINE void elect(int parts, const Key* keys, const u32* places, Element element, Sink sink) {
    offer<true>(blockIdx.x * parts * Kept, (blockIdx.x + 1) * parts * Kept,
                [&](u32 at) { return Candidate{keys[at], places[at]}; });
    store_in_order(element, sink);
  }

 private:
  using E = Entry<Order::kBits, 32>;
  static constexpr int kPool = Pooled * Threads;
  static_assert(kPool >= Kept && Kept >= Count);
  static constexpr u32 kNowhere = ~0u;

  struct Candidate {
    Key key;
    u32 place;
  };
  struct Shared {
    Key keys[kPool];
    u32 places[kPool];
    int counts[kDigits], claimed;
    // The chosen bucket: its digit, the entries before it and those in it.
    int digit, before, size;
  };

  const int length_;
  Shared& shared_;
  int filled_ = 0;
  // The last entry that may still be among the first Count.
  Candidate cut_ = {Order::kAll, kNowhere - 1};

  RF_INLINE static Shared& storage() {
    __shared__ Shared shared;
    return shared;
  }
  RF_INLINE static Candidate padding() { return {Order::kAll, kNowhere}; }
  RF_INLINE Candidate pooled(int at) const {
    return at < filled_ ? Candidate{shared_.keys[at], shared_.places[at]} : padding();
  }
  RF_INLINE bool makes_cut(Candidate x) const {
    return !(E::of(cut_.key, cut_.place) < E::of(x.key, x.place));
  }

  template <class Element>
  RF_INLINE void offer_elements(i64 row, u32 first, u32 end, Element element) {
    offer<false>(first, end,
                 [&](u32 place) { return Candidate{Order::key(element(row, place)), place}; });
  }

  template <bool HasPadding, class Source> RF_INLINE void offer(u32 first, u32 end, Source source) {
    for (; first < end; first += kTile) {
      Candidate own[Items + Pooled];
      if (first + kTile <= end) {
        RF_EACH(i, Items) own[i] = source(first + i * Threads + threadIdx.x);
      } else {
        RF_EACH(i, Items) {
          const u32 at = first + i * Threads + threadIdx.x;
          own[i] = source(min(at, end - 1));
          if (at >= end) own[i] = padding();
        }
      }
      const bool must_overflow = !HasPadding && !filled_ && min<u32>(end - first, kTile) > kPool;
      if (must_overflow || !admit<Items>(own)) thin_out(own);
    }
  }

  // Adds to the pool those of the first N that make the cut, unless they are too many.
  template <int N> RF_INLINE bool admit(const Candidate* own) {
    RF_EACH(i, N)
      if (makes_cut(own[i]))
        if (const int at = atomicAdd(&shared_.claimed, 1); at < kPool)
          shared_.keys[at] = own[i].key, shared_.places[at] = own[i].place;
    __syncthreads();
    const int claimed = shared_.claimed;
    if (claimed > kPool) return false;
    filled_ = claimed;
    __syncthreads();
    return true;
  }

  // Leaves in the pool the first few of it and `own`, whose last Pooled are free for it.
  template <int N> RF_INLINE void thin_out(Candidate (&own)[N]) {
    RF_EACH(i, Pooled) own[N - Pooled + i] = pooled(i * Threads + threadIdx.x);
    int wanted = Count;
    cut_ = {narrow<Key, N>(Order::kBits, wanted, [&](int i) { return own[i].key; }), kNowhere - 1};
    if (wanted) {
      const auto place = [&](int i) { return own[i].key == cut_.key ? own[i].place : kNowhere; };
      cut_.place = narrow<u32, N>(32 - __clz(length_), wanted, place);
    }
    admit<N>(own);
  }
  RF_INLINE void settle() {
    Candidate own[Pooled];
    if (filled_ > Kept) thin_out(own);
  }

  // A bound on the least `wanted` of all threads' words, which have `bits` bits. If too many equal
  // it, `wanted` is left as how many of those are wanted, and else as zero.
  template <class Word, int N, class Of> RF_INLINE Word narrow(int bits, int& wanted, Of word) {
    Word prefix = 0;
    _Pragma("unroll 1")
    for (int shift = (bits - 1) / kDigitBits * kDigitBits; shift >= 0; shift -= kDigitBits) {
      RF_EACH(i, N)
        if (const Word digit = (word(i) ^ prefix) >> shift; digit < kDigits)
          atomicAdd(shared_.counts + u32(digit), 1);
      __syncthreads();
      if (threadIdx.x < Warp) choose_bucket(wanted);
      __syncthreads();
      prefix |= Word(shared_.digit) << shift;
      wanted -= shared_.before;
      if (shared_.size - wanted <= Kept - Count)
        return wanted = 0, prefix | ((Word(1) << shift) - 1);
    }
    return prefix;
  }

  // One warp's work. It also clears the counts, and empties the pool, which is in registers by now.
  RF_INLINE void choose_bucket(int wanted) {
    constexpr int kEach = kDigits / Warp;
    int sizes[kEach], own = 0, all;
    RF_EACH(i, kEach) {
      own += sizes[i] = shared_.counts[threadIdx.x * kEach + i];
      shared_.counts[threadIdx.x * kEach + i] = 0;
    }
    int before = TeamScan<Sum, Warp, 1, Threads, Warp>::before(own, all);
    RF_EACH(i, kEach) {
      if (before < wanted && wanted <= before + sizes[i]) {
        shared_.digit = threadIdx.x * kEach + i, shared_.before = before, shared_.size = sizes[i];
        shared_.claimed = 0;
      }
      before += sizes[i];
    }
  }

  template <class Element, class Sink> RF_INLINE void store_in_order(Element element, Sink sink) {
    constexpr int kEach = (Kept + Threads - 1) / Threads;
    settle();
    Network<E, Kept / kEach, kEach, Threads, Warp> network;
    RF_EACH(i, kEach) {
      const Candidate candidate = pooled(i * Threads + threadIdx.x);
      network.entries[i] = E::of(candidate.key, candidate.place);
    }
    network.sort();
    RF_EACH(i, kEach) {
      const int rank = i * Threads + threadIdx.x, place = network.entries[i].place();
      const auto fetch = [&] { return element(blockIdx.x, place); };
      if (rank < Count)
        sink(blockIdx.x, rank, Order::value(network.entries[i].key(), fetch), place);
    }
  }
};

}  // namespace rf
