// Reductions across all the threads of a cluster.

#pragma once

#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/mbarrier.cuh"
#include "cuda/ptx/shared.cuh"
#include "cuda/reduce.cuh"

namespace rf {

// Each warp sends its total to every block. A cluster's barrier would also fence global memory, so
// the totals signal an mbarrier as they land. No block ends before all that is sent to it has.
//
// A kernel makes one of these, and every thread then makes its Count reductions in order.
template <int Blocks, int Threads, int Count> struct ClusterTeam {
  static constexpr int kWarp = 32, kTotals = Blocks * Threads / kWarp;
  struct Inbox {
    u64 landed, totals[kTotals];
  };
  Inbox* inboxes;

  RF_INLINE ClusterTeam() {
    __shared__ Inbox own[Count];
    inboxes = own;
    if (threadIdx.x == 0) {
      RF_EACH(number, Count) {
        landed(number).init(1);
        landed(number).arrive_expecting(sizeof(Inbox::totals));
      }
      ptx::publish_barriers();
    }
    ptx::arrive_at_cluster();
  }

  // As `all_reduce`.
  template <int Number, class T, class Combine>
  RF_INLINE void reduce(T& value, T identity, Combine combine) const {
    const int lane = threadIdx.x % kWarp;
    const int warp = blockIdx.x % Blocks * (Threads / kWarp) + threadIdx.x / kWarp;
    const u64* totals = inboxes[Number].totals;
    all_reduce<kWarp, 1, Threads, kWarp>(value, combine);
    if (Number == 0) ptx::await_cluster();
    if (lane < Blocks)
      landed(Number).send_to(lane, ptx::shared_address(totals + warp), to_bits(value));
    landed(Number).wait(0);
    value = identity;
    RF_EACH(i, (kTotals + kWarp - 1) / kWarp)
      if (const int at = i * kWarp + lane; at < kTotals)
        value = combine(value, from_bits<T>(Bits<T>(totals[at])));
    all_reduce<kWarp, 1, Threads, kWarp>(value, combine);
  }

  RF_INLINE ptx::Barrier landed(int number) const {
    return {ptx::shared_address(&inboxes[number].landed)};
  }
};

}  // namespace rf
