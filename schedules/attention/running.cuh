// The states of a thread's two rows as tiles of scores go by, and the way from them to the results.

#pragma once

#include "attention/hooks.cuh"
#include "cuda/convert.cuh"
#include "gemm/fragments.cuh"

namespace rf::attention {

// Visits the fragments of row h, of which a quad of threads holds all.
#define RF_EACH_OF_ROW(i, h, count) \
  _Pragma("unroll") for (int i = 2 * (h); i < (count); i += i % 2 ? 3 : 1)

template <class Shape> struct Running {
  using T = typename Shape::T;
  static constexpr int kScores = Shape::kKeys / 2, kSums = Shape::kColumns / 2;
  // Up to this, rounding base * scale costs no more than rounding a score does.
  static constexpr f32 kModerate = 1024.0f;
  // Halves keep their base until a term would pass 2 to this power, so that most steps need no
  // shuffle and no repair. With much more, rounding a row's largest weight would double its error.
  static constexpr f32 kSlack = 3.0f;
  static constexpr bool kIsQuick = Shape::kIsQuick;

  // Terms are exp(score - base). Until `close`, the peak and the total are this thread's share.
  f32 peak[2], base[2], total[2] = {};
  f32 sums[1][kSums] = {};
  // -base * scale, or NaN if that is not moderate.
  f32 offset[2];

  RF_INLINE Running() {
    RF_EACH(h, 2) peak[h] = base[h] = from_bits<f32>(0xff800000), offset[h] = nan();
  }
  RF_INLINE static f32 nan() { return from_bits<f32>(0x7fffffff); }

  // The part of a step that can run while a product still adds to the sums.
  RF_INLINE void raise_peaks(const f32 (&scores)[kScores]) {
    if constexpr (Shape::kHasPeak)
      RF_EACH(h, 2) {
        f32 most[4];
        RF_EACH_OF_ROW(i, h, kScores) {
          f32& chain = most[i / 4 % 2 * 2 + i % 2];
          chain = i < 8 ? scores[i] : max(chain, scores[i]);
        }
        peak[h] = max(max(max(most[0], most[1]), max(most[2], most[3])), peak[h]);
      }
  }

  // The rest of it: turns scores into terms. At the first step there are no sums to repair.
  template <bool IsFirst = false> RF_INLINE void take(f32 (&scores)[kScores], f32 scale) {
    if constexpr (Shape::kHasPeak && kIsQuick) {
      exponentiate_quickly<IsFirst>(scores, scale * kLog2e);
    } else if constexpr (Shape::kHasPeak) {
      move_bases<IsFirst>({peak_of_row(0), peak_of_row(1)}, 1.0f);
      RF_EACH(i, kScores) scores[i] = exp(sub(scores[i], base[i / 2 % 2]));
    }
    RF_EACH(i, kScores) total[i / 2 % 2] = add(total[i / 2 % 2], scores[i]);
  }

  RF_INLINE f32 peak_of_row(int h) const {
    const f32 half = max(peak[h], __shfl_xor_sync(~0u, peak[h], 1));
    return max(half, __shfl_xor_sync(~0u, half, 2));
  }

  // A base is finite, so that a score of -inf gives a term of zero.
  template <bool IsFirst> RF_INLINE void move_bases(const f32 (&to)[2], f32 scale) {
    RF_EACH(h, 2) {
      const f32 from = base[h];
      base[h] = max(to[h], -3.4028234664e38f);
      if constexpr (!IsFirst) {
        const f32 fall = sub(from, base[h]);
        const f32 repair = kIsQuick ? exp2_normal(mul(fall, scale)) : exp(fall);
        total[h] = mul(total[h], repair);
        RF_EACH_OF_ROW(i, h, Shape::kWidth / 2) sums[0][i] = mul(sums[0][i], repair);
      }
    }
  }

  // One fused multiply-add and one exp2 a score. A huge base is subtracted first. Whether a row's
  // base moves depends on that row alone, and so do its bits.
  template <bool IsFirst> RF_INLINE void exponentiate_quickly(f32 (&scores)[kScores], f32 scale) {
    const auto fits = [&](int h, f32 score) { return le(fma(score, scale, offset[h]), kSlack); };
    f32 shift[2] = {offset[0], offset[1]};
    if (IsFirst || __any_sync(~0u, !(fits(0, peak[0]) & fits(1, peak[1])))) {
      f32 to[2] = {peak_of_row(0), peak_of_row(1)};
      RF_EACH(h, 2) to[h] = !IsFirst && fits(h, to[h]) ? base[h] : to[h];
      move_bases<IsFirst>(to, scale);
      RF_EACH(h, 2) shift[h] = offset[h] = mul(base[h], -scale);
      if (__builtin_expect(!le(max(abs(offset[0]), abs(offset[1])), kModerate), 0))
        RF_EACH(h, 2) {
          const bool is_huge = !le(abs(offset[h]), kModerate);
          RF_EACH_OF_ROW(i, h, kScores) scores[i] = sub(scores[i], is_huge ? base[h] : 0.0f);
          if (is_huge) shift[h] = 0.0f, offset[h] = nan();
        }
    }
    RF_EACH(i, kScores) scores[i] = exp2_normal(fma(scores[i], scale, shift[i / 2 % 2]));
  }

  // The fragments of a product's result are, two by two, those of the next one's left operand.
  RF_INLINE static void narrowed(const f32 (&terms)[kScores], u32 (&weights)[kScores / 2]) {
    RF_EACH(i, kScores / 2) weights[i] = narrow<T>(terms[2 * i], terms[2 * i + 1]).bits;
  }

  // Completes the states after the last step. `wait_for_sums` runs before they are touched.
  template <class Wait> RF_INLINE void close(f32 scale, Wait wait_for_sums) {
    if constexpr (Shape::kHasPeak) RF_EACH(h, 2) peak[h] = peak_of_row(h);
    RF_EACH(h, 2) {
      total[h] = add(total[h], __shfl_xor_sync(~0u, total[h], 1));
      total[h] = add(total[h], __shfl_xor_sync(~0u, total[h], 2));
    }
    wait_for_sums();
    if constexpr (Shape::kHasPeak && kIsQuick) move_bases<false>(peak, scale * kLog2e);
    RF_EACH(h, 2) peak[h] = mul(peak[h], scale);
  }

  // Whether keys that were skipped under a finite mask could have counted.
  RF_INLINE bool is_in_doubt(f32 trusted) const {
    return le(trusted, abs(peak[0])) || le(trusted, abs(peak[1]));
  }

  // `row` is the first of the warp's 16.
  template <class Scoring>
  RF_INLINE void store(const Scoring& scoring, Item item, int row, u8* staging) {
    const int lane = threadIdx.x % 32;
    scoring.finish(item.batch, row + lane / 4, peak, total, sums[0]);
    Four peaks, totals;
    RF_EACH(u, 4) {
      const int holder = (lane / 8 + u % 2 * 4) * 4;
      peaks.of[u] = __shfl_sync(~0u, peak[u / 2], holder);
      totals.of[u] = __shfl_sync(~0u, total[u / 2], holder);
    }
    auto epilogue = scoring.epilogue(item.part, peaks, totals);
    const gemm::Drain<typename Shape::Sum, 1, 1, 16, Shape::kColumns, decltype(epilogue)> drain{
        epilogue, staging, item.batch, row, 0};
    drain.run(sums, drain.start());
  }
};

}  // namespace rf::attention
