// The steps that one item takes through its keys, from the last to the first.

#pragma once

#include "attention/hooks.cuh"

namespace rf::attention {

struct Step {
  int index;
  bool is_partial, is_last;
};

// A whole warp walks together: its lanes judge 32 steps at a time.
//
// There is always a step. With no live key it is the one past the end, whose keys do not exist.
template <class Reach> struct Walk {
  const Reach& reach;
  const Item item;
  const bool skips;
  // Lane i judges the step top - i. Before the first look, `top` is a whole window too high.
  int first, top;
  u32 live = 0, partial = 0;

  RF_INLINE Walk(const Reach& reach, Item item, int parts, bool skips)
      : reach(reach), item(item), skips(skips) {
    const Steps steps = skips ? reach.range(item.batch, item.m) : Steps{0, reach.steps};
    const u32 count = max(steps.count(), 0);
    first = steps.first + count * item.part / parts;
    top = steps.first + count * (item.part + 1) / parts + 31;
    find_live();
  }

  RF_INLINE void find_live() {
    while (!live && top - 32 >= first) {
      top -= 32;
      const int step = top - int(threadIdx.x % 32);
      const int cover = reach.covers(item.batch, item.m, max(step, first));
      live = __ballot_sync(~0u, step >= first && (cover != kNone || !skips));
      partial = __ballot_sync(~0u, cover != kAll);
    }
  }

  RF_INLINE Step next() {
    if (!live) return {reach.steps, true, true};
    const int lane = __ffs(live) - 1, index = top - lane;
    const bool is_partial = partial >> lane & 1;
    live &= live - 1;
    find_live();
    return {index, is_partial, !live};
  }
};

}  // namespace rf::attention
