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
  // Up to this, rounding peak * scale costs no more than rounding a score does.
  static constexpr f32 kModerate = 1024.0f;

  f32 peak[2], total[2] = {}, repair[2];
  f32 sums[1][kSums] = {};

  RF_INLINE Running() { peak[0] = peak[1] = from_bits<f32>(0xff800000); }

  // Turns scores into terms. The sums are left for `rescale`, as a product may be in flight.
  RF_INLINE void take(f32 (&scores)[kScores], f32 scale) {
    if constexpr (Shape::kHasPeak) {
      f32 base[2], fall[2];
      RF_EACH(h, 2) {
        f32 most[2] = {peak[h], scores[2 * h]};
        RF_EACH_OF_ROW(i, h, kScores)
          if (i != 2 * h) most[1 - i % 2] = max(most[1 - i % 2], scores[i]);
        f32 top = max(most[0], most[1]);
        top = max(top, __shfl_xor_sync(~0u, top, 1));
        top = max(top, __shfl_xor_sync(~0u, top, 2));
        base[h] = max(top, -3.4028234664e38f);
        fall[h] = sub(peak[h], base[h]);
        peak[h] = top;
      }
      if constexpr (sizeof(T) == 2) {
        exponentiate_quickly(scores, base, fall, scale * kLog2e);
      } else {
        RF_EACH(h, 2) repair[h] = exp(fall[h]);
        RF_EACH(i, kScores) scores[i] = exp(sub(scores[i], base[i / 2 % 2]));
      }
      RF_EACH(h, 2) total[h] = mul(total[h], repair[h]);
    }
    RF_EACH(i, kScores) total[i / 2 % 2] = add(total[i / 2 % 2], scores[i]);
  }

  // One fused multiply-add and one exp2 a score. A huge base is subtracted first.
  RF_INLINE void exponentiate_quickly(f32 (&scores)[kScores], const f32 (&base)[2],
                                      const f32 (&fall)[2], f32 scale) {
    f32 offset[2];
    RF_EACH(h, 2) {
      repair[h] = exp2_normal(mul(fall[h], scale));
      offset[h] = mul(base[h], -scale);
    }
    if (__builtin_expect(!le(max(abs(offset[0]), abs(offset[1])), kModerate), 0)) {
      RF_EACH(i, kScores) scores[i] = sub(scores[i], base[i / 2 % 2]);
      offset[0] = offset[1] = 0.0f;
    }
    RF_EACH(i, kScores) scores[i] = exp2_normal(fma(scores[i], scale, offset[i / 2 % 2]));
  }

  RF_INLINE void rescale() {
    if constexpr (Shape::kHasPeak)
      RF_EACH(i, Shape::kWidth / 2) sums[0][i] = mul(sums[0][i], repair[i / 2 % 2]);
  }

  // The fragments of a product's result are, two by two, those of the next one's left operand.
  RF_INLINE static void narrowed(const f32 (&terms)[kScores], u32 (&weights)[kScores / 2]) {
    RF_EACH(i, kScores / 2) weights[i] = narrow<T>(terms[2 * i], terms[2 * i + 1]).bits;
  }

  // Completes the states after the last step.
  RF_INLINE void close(f32 scale) {
    RF_EACH(h, 2) {
      peak[h] = mul(peak[h], scale);
      total[h] = add(total[h], __shfl_xor_sync(~0u, total[h], 1));
      total[h] = add(total[h], __shfl_xor_sync(~0u, total[h], 2));
    }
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
