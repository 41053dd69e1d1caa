// The blocks of a cluster: their barrier, and each other's shared memory.

#pragma once

#include "cuda/scalar.cuh"

namespace rf::ptx {

template <int Cluster> RF_INLINE void sync_cluster() {
  if constexpr (Cluster == 1) {
    __syncthreads();
  } else {
    asm volatile("barrier.cluster.arrive;" : : : "memory");
    asm volatile("barrier.cluster.wait;" : : : "memory");
  }
}

// The halves of that barrier, ordering nothing but `publish_barriers`.
RF_INLINE void arrive_at_cluster() { asm volatile("barrier.cluster.arrive.relaxed;" : : : "memory"); }
RF_INLINE void await_cluster() { asm volatile("barrier.cluster.wait;" : : : "memory"); }

// What `own` points to in this block's shared memory, in that of the cluster's block `block`.
template <int Cluster, class T> RF_INLINE const T* in_block(int block, const T* own) {
  u64 address = reinterpret_cast<u64>(own);
  if constexpr (Cluster > 1) asm("mapa.u64 %0, %0, %1;" : "+l"(address) : "r"(block));
  return Cluster > 1 ? reinterpret_cast<const T*>(address) : own;
}

}  // namespace rf::ptx
