// The layout of a tile in shared memory that TMA writes and tensor cores read: lines of 128 bytes.

#pragma once

#include "cuda/memory.cuh"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/shared.cuh"

namespace rf {

constexpr int kLineBytes = 128;

// TMA's 128-byte swizzle. Eight lines' worth of any one chunk covers all the banks.
RF_INLINE int swizzled(int line, int chunk) { return line * kLineBytes + (chunk ^ line % 8) * 16; }

// A swizzled tile as wgmma wants it described, at its 32-byte-deep slice `slice`. Each four slices
// are a block of BlockLines lines.
template <bool KMajor, int BlockLines = 0> RF_INLINE u64 describe(u32 tile, int slice) {
  constexpr u32 kSwizzle128 = 1u << 30, kLine = kLineBytes / 16, kEightLines = 8 * kLine;
  const u32 first = (tile & 0x3ffff) / 16 | (KMajor ? 1 : 64 * kLine) << 16;
  const u32 further = slice / 4 * BlockLines * kLine + slice % 4 * (KMajor ? 2 : 2 * kEightLines);
  return u64(kSwizzle128 | kEightLines) << 32 | (first + further);
}

// Lets Threads threads fill a tile, a 16-byte chunk at a time.
template <int Threads> struct SwizzlingSink {
  u8* tile;
  int thread;

  RF_INLINE u8* chunk(int u) const {
    return tile + swizzled(thread / 8, thread % 8) + u * (Threads / 8) * kLineBytes;
  }
  RF_INLINE SwizzlingSink after(int rows) const { return {tile + rows * kLineBytes, thread}; }
  template <class T> RF_INLINE void put(int u, const T* values) const {
    store<16 / sizeof(T), 16 / sizeof(T)>(reinterpret_cast<T*>(chunk(u)), values);
  }
  RF_INLINE void copy(int u, const void* from, bool is_inside) const {
    ptx::copy_async(ptx::shared_address(chunk(u)), from, is_inside);
  }
};

}  // namespace rf
