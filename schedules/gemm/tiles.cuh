// The hooks that say which tiles exist, in what order, and which steps along k each of them takes.

#pragma once

#include "cuda/scalar.cuh"

namespace rf::gemm {

struct Tile {
  int batch, m, n;
};

// What `steps_of(tile)` returns. It is never empty, so a main loop always has a step to start its
// sums with. All threads, and all blocks of a cluster, get the same answer for one tile.
struct Steps {
  int first, end;

  RF_INLINE int count() const { return end - first; }
};
struct AllSteps {
  int count;

  RF_INLINE Steps operator()(Tile) const { return {0, count}; }
};

// Every tile of `batches` products. Tiles go down a band of Band rows before they go across, so
// those in flight together share their operands in L2.
template <int TileM, int TileN, int Band> struct DenseTiles {
  static constexpr int kTileM = TileM, kTileN = TileN;
  int batches, m, n;

  RF_INLINE u32 down() const { return (u32(m) + TileM - 1) / TileM; }
  RF_INLINE u32 across() const { return (u32(n) + TileN - 1) / TileN; }
  RF_INLINE int count() const { return batches * down() * across(); }
  RF_INLINE Tile operator[](u32 index) const {
    const u32 batch = batches == 1 ? 0 : index / (down() * across());
    return in_bands(batch, index - batch * down() * across(), down());
  }
  RF_INLINE Tile in_bands(u32 batch, u32 index, u32 rows) const {
    const u32 band = index / (Band * across()), within = index % (Band * across());
    const u32 height = rows % Band == 0 ? Band : min<u32>(Band, rows - band * Band);
    return {int(batch), int(band * Band + within % height), int(within / height)};
  }
};

// `number` of those tiles, from the one at `first`.
template <class Tiles> struct SomeTiles : Tiles {
  int first, number;

  RF_INLINE int count() const { return number; }
  RF_INLINE Tile operator[](u32 index) const { return Tiles::operator[](first + index); }
};
template <class Tiles> RF_INLINE SomeTiles<Tiles> some_of(Tiles all, int first, int number) {
  return {all, first, number};
}

// grouped.cuh has the other kind of tiles.
template <class Tiles> constexpr bool is_grouped = false;

}  // namespace rf::gemm
