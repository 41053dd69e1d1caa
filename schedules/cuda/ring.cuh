// A ring of stages in shared memory, between threads that load and warps that read.
//
// `full(s)` completes when stage s has landed, and `empty(s)` when every warp that reads it, in
// every block of the cluster, has released it. Both sides pass the same steps in the same order.
//
// A wait tells only two laps apart. So a reader that skips steps may not wait for its next before
// all of the skipped ones have landed.

#pragma once

#include "cuda/ptx/mbarrier.cuh"
#include "cuda/ptx/shared.cuh"

namespace rf {

// A place in the ring, and the parity of the lap that it is on.
template <int Stages> struct Cursor {
  u32 stage = 0, parity = 0;

  RF_INLINE void next() {
    if (++stage == Stages) stage = 0, parity ^= 1;
  }
  RF_INLINE void skip(u32 steps) {
    parity ^= (stage + steps) / Stages % 2;
    stage = (stage + steps) % Stages;
  }
};

template <int Stages, int StageBytes, int Cluster> struct Ring {
  static constexpr int kStageBytes = StageBytes, kDataBytes = Stages * StageBytes;
  static constexpr int kBarrierBytes = 2 * Stages * 8;
  u8* data;
  u8* barriers;

  RF_INLINE ptx::Barrier full(u32 stage) const {
    return {ptx::shared_address(barriers) + 8 * stage};
  }
  RF_INLINE ptx::Barrier empty(u32 stage) const { return full(Stages + stage); }

  // One thread calls this, and the cluster then syncs. A stage is full after `arrivals`, and is
  // read by `warps` warps of each block.
  RF_INLINE void init(int arrivals, int warps) const {
    RF_EACH(stage, Stages) {
      full(stage).init(arrivals);
      empty(stage).init(warps * Cluster);
    }
    ptx::publish_barriers();
  }

  // The loaders wait for the readers of the lap before; on the first lap, for nothing.
  RF_INLINE void wait_until_empty(Cursor<Stages> at) const { empty(at.stage).wait(at.parity ^ 1); }
  RF_INLINE void wait_until_full(Cursor<Stages> at) const { full(at.stage).wait(at.parity); }

  RF_INLINE u8* pointer(u32 stage) const { return data + stage * StageBytes; }
  RF_INLINE u32 address(u32 stage) const { return ptx::shared_address(data) + stage * StageBytes; }

  // Each reading warp calls this once for each step that is its own, used or not.
  RF_INLINE void release(u32 stage) const {
    const int lane = threadIdx.x % 32;
    if constexpr (Cluster == 1) {
      if (lane == 0) empty(stage).arrive();
    } else if (lane < Cluster) empty(stage).arrive_in(lane);
  }
};

}  // namespace rf
