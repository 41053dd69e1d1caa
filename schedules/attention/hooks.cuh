// What every pass over keys shares. The generated part of a kernel fills these hooks.
//
// Queries, keys and values are operands of two products, as in gemm/operands.cuh: the rows of the
// first two are positions and their k is features, and the values are the other way round.

#pragma once

#include "gemm/operands.cuh"
#include "gemm/tiles.cuh"

namespace rf::attention {

using gemm::Steps;

// One tile of queries, against one part of its keys.
struct Item {
  int batch, m, part;
};

// The last rows come first, since under most masks they have the most keys. Band tiles of one batch
// go together, and share their keys and values in L2.
template <int Band> struct Items {
  int batches, tiles, parts;

  RF_INLINE int count() const { return batches * tiles * parts; }
  RF_INLINE Item operator[](u32 index) const {
    const u32 whole = index / u32(parts);
    const gemm::Tile at = gemm::DenseTiles<1, 1, Band>{1, tiles, batches}[whole];
    return {at.n, tiles - 1 - at.m, int(index - whole * parts)};
  }
};

// What the masks leave of a tile of scores.
enum Cover { kNone, kSome, kAll };

// For a hook that a kernel has no use for.
struct Absent {};

template <class Range, class Covers, class IsUsed> struct Reach {
  // range(batch, m): the steps outside which no key is live. It may be empty.
  Range range;
  // covers(batch, m, step). A step that runs past the last key is never kAll.
  Covers covers;
  // is_used(batch, m, key): false for a key that is hidden from the whole tile. Its value may be
  // anything, NaN too, and must not be multiplied.
  IsUsed is_used;
  // How many steps hold keys.
  int steps;
};
template <class Range, class Covers, class IsUsed>
RF_INLINE Reach<Range, Covers, IsUsed> reach(Range range, Covers covers, IsUsed is_used, int steps) {
  return {range, covers, is_used, steps};
}

// A value for each row that a thread has in the epilogue.
struct Four {
  f32 of[4];
};

// A thread has the scores of rows `row` and `row + 8`, in the fragments of gemm/fragments.cuh.
template <class Open, class Finish, class Epilogue> struct Scoring {
  // open(batch, row, quad) returns score(is_partial, step, fragments, ready). That starts its own
  // loads, calls ready() to wait for the products, and turns them into scores in place.
  Open open;
  // finish(batch, row, peak, total, sums) does in place what needs only a row's states.
  Finish finish;
  // epilogue(part, peak, total), given those for its four rows, is the hook of gemm/hooks.cuh.
  Epilogue epilogue;
  // A positive factor that the scores still lack.
  f32 scale;
  // Where a mask is finite, skipping is right only for rows whose peak is within this of zero.
  f32 trusted;
};
template <class Open, class Finish, class Epilogue>
RF_INLINE Scoring<Open, Finish, Epilogue> scoring(Open open, Finish finish, Epilogue epilogue,
                                                  f32 scale, f32 trusted) {
  return {open, finish, epilogue, scale, trusted};
}

// The sizes of a kernel, and what kind of reduction it makes. Depth and Width are the features of
// a key and a value, rounded up to 16.
template <class Element, class Staged, int Rows, int Keys, int Depth, int Width, bool HasPeak,
          bool MayRedo, bool IsQuick>
struct Shape {
  using T = Element;
  using Sum = Staged;
  static constexpr int kRows = Rows, kKeys = Keys, kDepth = Depth, kWidth = Width;
  static constexpr bool kHasPeak = HasPeak, kMayRedo = MayRedo, kIsQuick = IsQuick;

  // An operand arrives in blocks that are one 128-byte line deep.
  static constexpr int kLine = 128 / sizeof(T), kColumns = (Width + 63) / 64 * 64;
  static constexpr int kDepthBlocks = (Depth + kLine - 1) / kLine, kKeyBlocks = Keys / kLine;
  static constexpr int kQueryBytes = kDepthBlocks * Rows * 128;
  static constexpr int kKeyBytes = kDepthBlocks * Keys * 128;
  static constexpr int kValueBytes = kKeyBlocks * kColumns * 128;
};

}  // namespace rf::attention
