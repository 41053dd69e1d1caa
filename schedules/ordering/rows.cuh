// How rows are dealt to blocks, and the integers by which their elements are ordered.
//
// The kernels of this folder reach memory through hooks:
//   element(row, place)             computes an element of a row
//   sink(row, rank, value, place)   stores the element that has this rank, if that is wanted

#pragma once

#include "cuda/reduce.cuh"

namespace rf {

constexpr int kDigitBits = 8, kDigits = 1 << kDigitBits;

// A block's share of a row: each of `parts` blocks takes the same number of whole tiles.
template <int Tile> struct Share {
  i64 row;
  int part;
  u32 first, end;

  RF_INLINE Share(int length, int parts) : row(blockIdx.x / parts), part(blockIdx.x % parts) {
    const i64 span = ((length + (Tile - 1u)) / Tile + parts - 1) / parts * i64(Tile);
    first = min<i64>(part * span, length);
    end = min<i64>(first + span, length);
  }
};

// Keys are unsigned, and the element that comes first has the least.
// The zeros have one key. So have all NaNs, which count as the largest number.
template <class T, bool Descending> struct Order {
  using Value = T;
  using Key = typename Unsigned<sizeof(T) == 8 ? 8 : 4>::type;
  static constexpr int kBits = 8 * sizeof(T);
  static constexpr bool kIsFloat = is_float<T> || is_narrow<T>;
  static constexpr Key kSign = Key(1) << (kBits - 1), kAll = kSign - 1 + kSign;
  static constexpr Key kFlip = Descending ? kAll : 0;
  // The greatest magnitude that is no NaN.
  static constexpr u64 kGreatest = is_same<T, f64>    ? 0x7ffull << 52
                                   : is_same<T, f32>  ? 0x7f800000
                                   : is_same<T, bf16> ? 0x7f80
                                   : is_same<T, f16>  ? 0x7c00
                                   : is_same<T, e5m2> ? 0x7c
                                                      : 0x7e;

  RF_INLINE static Key key(T x) {
    const Key bits = to_bits(x), magnitude = bits & (kSign - 1);
    if constexpr (kIsFloat) {
      const Key number = bits & kSign ? kSign - magnitude : kSign + magnitude;
      return (magnitude > Key(kGreatest) ? kAll : number) ^ kFlip;
    } else {
      return bits ^ (is_signed<T> ? kSign : 0) ^ kFlip;
    }
  }

  // The element that has this key. Where several have, `fetch()` tells which it was.
  template <class Fetch> RF_INLINE static T value(Key key, Fetch fetch) {
    key ^= kFlip;
    if constexpr (kIsFloat) {
      if (key == kSign || key == kAll) return fetch();
      return from_bits<T>(key & kSign ? key - kSign : (kSign - key) | kSign);
    } else {
      return from_bits<T>(key ^ (is_signed<T> ? kSign : 0));
    }
  }
};

}  // namespace rf
