// wgmma: a warpgroup's asynchronous products. The instruction itself names every accumulator,
// which no template can do, so a kernel's generated part spells it.

#pragma once

#include "cuda/scalar.cuh"

#if !defined(__CUDA_ARCH_FEAT_SM90_ALL)
#error \
    "relax-fuse's Hopper kernels need sm_90a: compile outside a `with` of an sm_90 target, or name sm_90a"
#endif

namespace rf::ptx {

// Before the first product that uses registers which other instructions have touched.
RF_INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" : : : "memory"); }
RF_INLINE void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory");
}

template <int Pending> RF_INLINE void wait_for_groups() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(Pending) : "memory");
}

// Keeps what writes these registers above this point, and what reads them below it.
template <int Count> RF_INLINE void pin(f32 (&values)[Count]) {
  RF_EACH(i, Count) asm volatile("" : "+f"(values[i]) : : "memory");
}
template <class Word, int Count> RF_INLINE void pin(Word (&values)[Count]) {
  RF_EACH(i, Count) asm volatile("" : "+r"(values[i]) : : "memory");
}

// Waits until at most Pending committed groups are in flight.
template <int Pending, class T, int Blocks, int Count>
RF_INLINE void wait_for_products(T (&sums)[Blocks][Count]) {
  wait_for_groups<Pending>();
  // The compiler does not know that the wait is what writes them.
  if constexpr (Pending == 0)
    RF_EACH(i, Blocks) pin(sums[i]);
}

}  // namespace rf::ptx
