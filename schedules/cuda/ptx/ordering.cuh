// The order in which memory accesses are seen, and what a loop that polls needs.

#pragma once

#include "cuda/scalar.cuh"

namespace rf::ptx {

RF_INLINE void fence_gpu() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }
RF_INLINE void fence_system() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

// TMA and wgmma access memory through the async proxy. These put ordinary writes ahead of them.
RF_INLINE void fence_async_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
RF_INLINE void fence_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

RF_INLINE u32 acquire_gpu(const u32* counter) {
  u32 count;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}
// Past `most`, the count starts again from zero.
RF_INLINE void release_increment(u32* counter, u32 most) {
  asm volatile("red.release.gpu.global.inc.u32 [%0], %1;" : : "l"(counter), "r"(most) : "memory");
}
RF_INLINE u64 acquire_system(u64 address) {
  u64 word;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(word) : "l"(address) : "memory");
  return word;
}
RF_INLINE void store_system(u64 address, u64 word) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(address), "l"(word) : "memory");
}

RF_INLINE void nap() { asm volatile("nanosleep.u32 64;" ::: "memory"); }
RF_INLINE u64 now() {
  u64 nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds;
}

}  // namespace rf::ptx
