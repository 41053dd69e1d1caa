// The pass over keys on cp.async, with one block for each item and 16 rows for each warp. Halves
// are multiplied by mma.sync. float32 is multiplied exactly, by each thread for its own fragments.

#pragma once

#include "attention/running.cuh"
#include "attention/walk.cuh"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/swizzle.cuh"

namespace rf::attention {

template <class Shape, class Q, class K, class V> struct OnTensorCores {
  using T = typename Shape::T;

  template <class Right, int Columns>
  RF_INLINE static void multiply(f32* sums, const u32 (&left)[4], const u8* stage, int slice) {
    RF_EACH(j, Columns / 16) {
      u32 right[4];
      gemm::load_matrices<Right::kKMajor, false>(
          right, stage + slice / 4 * Right::kRows * kLineBytes, 16 * j, slice % 4);
      RF_EACH(h, 2) ptx::multiply_16x8<T>(sums + j * 8 + h * 4, left, right + 2 * h);
    }
  }
  RF_INLINE static void score(f32 (&scores)[Shape::kKeys / 2], const u8* queries, const u8* keys) {
    RF_EACH(slice, Shape::kDepth / 16) {
      u32 left[4];
      gemm::load_matrices<Q::kKMajor, true>(left, queries + slice / 4 * Q::kRows * kLineBytes,
                                            threadIdx.x / 32 * 16, slice % 4);
      multiply<K, Shape::kKeys>(scores, left, keys, slice);
    }
  }
  RF_INLINE static void mix(f32* sums, const f32 (&terms)[Shape::kKeys / 2], const u8* values) {
    u32 weights[Shape::kKeys / 4];
    Running<Shape>::narrowed(terms, weights);
    RF_EACH(slice, Shape::kKeys / 16) {
      const u32* at = weights + 4 * slice;
      multiply<V, Shape::kWidth>(sums, {at[0], at[1], at[2], at[3]}, values, slice);
    }
  }
};

// The lines of every operand run along its features.
template <class Shape, class Q, class K, class V> struct InFloat32 {
  static_assert(Q::kKMajor && K::kKMajor && !V::kKMajor);

  RF_INLINE static const f32* chunk(const u8* block, int line, int number) {
    return reinterpret_cast<const f32*>(block + swizzled(line, number));
  }
  RF_INLINE static void score(f32 (&scores)[Shape::kKeys / 2], const u8* queries, const u8* keys) {
    const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, quad = threadIdx.x % 4;
    _Pragma("unroll 2")
    for (int four = 0; four < Shape::kDepth / 4; ++four) {
      f32 query[2][4], key[4];
      RF_EACH(h, 2)
        load<4, 4>(query[h], chunk(queries + four / 8 * Q::kRows * kLineBytes, row + 8 * h, four % 8));
      RF_EACH(j, Shape::kKeys / 4) {
        const int line = j / 2 * 8 + quad * 2 + j % 2;
        load<4, 4>(key, chunk(keys + four / 8 * K::kRows * kLineBytes, line, four % 8));
        RF_EACH(h, 2) {
          f32& sum = scores[j / 2 * 4 + 2 * h + j % 2];
          RF_EACH(i, 4) sum = fma(query[h][i], key[i], sum);
        }
      }
    }
  }
  RF_INLINE static void mix(f32* sums, const f32 (&terms)[Shape::kKeys / 2], const u8* values) {
    const int quad = threadIdx.x % 4;
    _Pragma("unroll 1")
    for (int holder = 0; holder < 4; ++holder)
      RF_EACH(j, Shape::kKeys / 4) {
        const int key = j / 2 * 8 + holder * 2 + j % 2;
        const u8* block = values + j / 8 * V::kRows * kLineBytes;
        f32 weight[2], value[2];
        RF_EACH(h, 2) weight[h] = __shfl_sync(~0u, terms[j / 2 * 4 + 2 * h + j % 2], holder, 4);
        RF_EACH(n, Shape::kWidth / 8) {
          load<2, 2>(value, chunk(block, n / 4 * 32 + key % 32, n % 4 * 2 + quad / 2) + quad % 2 * 2);
          RF_EACH(i, 4) sums[4 * n + i] = fma(weight[i / 2], value[i % 2], sums[4 * n + i]);
        }
      }
  }
};

// Each operand has one buffer. Values load under the scores, and the next keys under the mixing.
template <class Shape, template <class...> class Products, int SharedBytes, class Items,
          class Reach, class Q, class K, class ValuesOf, class Scoring>
RF_INLINE void ampere(Items items, Reach reach, Q q, K k, ValuesOf values_of, Scoring scoring) {
  using V = decltype(values_of(0));
  using Multiply = Products<Shape, Q, K, V>;
  constexpr int kThreads = 2 * Shape::kRows, kStaging = gemm::kStagingBytes<typename Shape::Sum>;
  static_assert(SharedBytes == Shape::kQueryBytes + Shape::kKeyBytes + Shape::kValueBytes,
                "ampere.py sizes shared memory otherwise");
  static_assert(SharedBytes >= kThreads / 32 * kStaging, "staging reuses the operands' memory");
  extern __shared__ __align__(1024) u8 shared[];
  u8* const keys = shared + Shape::kQueryBytes;
  u8* const values = keys + Shape::kKeyBytes;
  const int thread = threadIdx.x, warp = thread / 32, lane = thread % 32;

  const auto fill = [&](u8* to, const auto& fetch, int first, int blocks, int rows) {
    _Pragma("unroll 2")
    for (int block = 0; block < blocks; ++block)
      fetch(first + block)(SwizzlingSink<kThreads>{to + block * rows * kLineBytes, thread});
    ptx::commit_copies();
  };
  // Past this, what was being loaded has landed, and no warp still reads the other buffer.
  const auto swap = [] { ptx::wait_for_copies<0>(), __syncthreads(); };

  const Item item = items[blockIdx.x];
  const int row = item.m * Shape::kRows + warp * 16;
  fill(shared, q.open(item.batch, item.m, thread), 0, Shape::kDepthBlocks, Q::kRows);
  const auto fetch_values = values_of(item.m).open(item.batch, 0, thread);
  const auto score = scoring.open(item.batch, row + lane / 4, lane % 4);
  Running<Shape> running;
  for (bool skips = true;; skips = false, running = {}) {
    Walk<Reach> walk(reach, item, items.parts, skips);
    Step step = walk.next();
    fill(keys, k.open(item.batch, step.index, thread), 0, Shape::kDepthBlocks, K::kRows);
    for (bool is_done = false; !is_done;) {
      swap();
      fill(values, fetch_values, step.index * Shape::kKeyBlocks, Shape::kKeyBlocks, V::kRows);
      f32 scores[Shape::kKeys / 2] = {};
      Multiply::score(scores, shared, keys);
      score(step.is_partial, step.index, scores, [] {});
      running.raise_peaks(scores);
      running.take(scores, scoring.scale);
      swap();
      if (!(is_done = step.is_last)) {
        step = walk.next();
        fill(keys, k.open(item.batch, step.index, thread), 0, Shape::kDepthBlocks, K::kRows);
      }
      Multiply::mix(running.sums[0], scores, values);
    }
    running.close(scoring.scale, [] {});
    const bool is_in_doubt = Shape::kMayRedo && skips && running.is_in_doubt(scoring.trusted);
    if (!__syncthreads_or(is_in_doubt) || !Shape::kMayRedo) break;
  }
  running.store(scoring, item, row, shared + warp * kStaging);
}

}  // namespace rf::attention
