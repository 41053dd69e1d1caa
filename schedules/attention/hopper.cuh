// The pass over keys on wgmma and TMA: persistent, with one loading warpgroup and Shape::kRows / 64
// multiplying ones. Queries, keys and values each have a ring of stages.
//
// Only the loader walks the masks. It leaves a note with each tile of keys, which the others follow.

#pragma once

#include "attention/running.cuh"
#include "attention/walk.cuh"
#include "cuda/ptx/ordering.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/ring.cuh"
#include "gemm/hopper_sink.cuh"

namespace rf::attention {

using gemm::kMapped;
using ptx::kWarpgroup;

template <class Shape, int QueryStages, int Stages, int LoaderRegisters, class Q, class K, class V>
struct Hopper {
  using T = typename Shape::T;
  static constexpr int kGroups = Shape::kRows / 64, kWarps = 4 * kGroups;
  static constexpr bool kIsAllMapped = (Q::kRoutes | K::kRoutes | V::kRoutes) == kMapped;
  static constexpr int kLoaders = kIsAllMapped ? 32 : kWarpgroup;
  // Registers come from one pool; the loaders give up what they can.
  static constexpr int kMultiplierRegisters = (512 - LoaderRegisters) / kGroups / 8 * 8;
  // Named barriers: one for each warpgroup's turn, and one between the two passes.
  static constexpr int kFirstTurn = 1, kBetweenPasses = kFirstTurn + kGroups;

  using QueryRing = Ring<QueryStages, Shape::kQueryBytes, 1>;
  using KeyRing = Ring<Stages, Shape::kKeyBytes, 1>;
  using ValueRing = Ring<Stages, Shape::kValueBytes, 1>;
  struct Board {
    u8 query_barriers[QueryRing::kBarrierBytes], key_barriers[KeyRing::kBarrierBytes],
        value_barriers[ValueRing::kBarrierBytes];
    u64 to_clear;
    u32 notes[Stages];
    // Bit r % 32 is set if the block's item r must be done again with nothing skipped.
    u32 doubts;
  };
  static constexpr int kKeysAt = QueryRing::kDataBytes, kValuesAt = kKeysAt + KeyRing::kDataBytes;
  static constexpr int kStagingAt = kValuesAt + ValueRing::kDataBytes;
  static constexpr int kStagingBytes = gemm::kStagingBytes<typename Shape::Sum>;
  static constexpr int kBoardAt = kStagingAt + kWarps * kStagingBytes, kBoardBytes = 512;
  static_assert(sizeof(Board) <= kBoardBytes);
  u8* shared;

  RF_INLINE Board& board() const { return *reinterpret_cast<Board*>(shared + kBoardAt); }
  RF_INLINE QueryRing queries() const { return {shared, board().query_barriers}; }
  RF_INLINE KeyRing keys() const { return {shared + kKeysAt, board().key_barriers}; }
  RF_INLINE ValueRing values() const { return {shared + kValuesAt, board().value_barriers}; }
  RF_INLINE ptx::Barrier to_clear() const { return {ptx::shared_address(&board().to_clear)}; }
  template <class Operand>
  static constexpr int kArrivals = Operand::kRoutes == kMapped ? 1 : 1 + kWarpgroup;

  RF_INLINE void init() const {
    to_clear().init(1);
    board().doubts = 0;
    queries().init(kArrivals<Q>, kWarps);
    keys().init(kArrivals<K>, kWarps);
    values().init(kArrivals<V>, kWarps);
  }

  // Both sides pass the same items in the same order. The blocks take turns at picking first.
  template <class Items, class Visit> RF_INLINE void each_item(Items items, Visit visit) const {
    u32 wanted = ~0u;
    _Pragma("unroll 1")
    for (int pass = 0; pass <= Shape::kMayRedo; ++pass) {
      _Pragma("unroll 1")
      for (int round = 0;; ++round) {
        const int index = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
        if (index >= items.count()) break;
        if (wanted >> round % 32 & 1) visit(items[index], 1u << round % 32, pass == 0);
      }
      if (Shape::kMayRedo && pass == 0) {
        ptx::sync_at<kLoaders + kGroups * kWarpgroup>(kBetweenPasses);
        wanted = __shfl_sync(~0u, board().doubts, 0);
      }
    }
  }

  // The loading side.

  // Blocks steps of an operand as one. Copies look up all of their addresses at once, since a load
  // that follows a copy waits for it. Computed blocks take too many registers for that.
  template <class Operand, int Blocks, class Fetch>
  RF_INLINE static auto fetched(const Fetch& fetch, int first) {
    if constexpr (Blocks == 1) {
      return fetch(first);
    } else {
      const auto head = fetch(first);
      const auto tail = [=] { return fetched<Operand, Blocks - 1>(fetch, first + 1); };
      if constexpr (Operand::kRoutes == gemm::kComputed)
        return [=](auto sink) { head(sink), tail()(sink.after(Operand::kRows)); };
      else return [head, rest = tail()](auto sink) { head(sink), rest(sink.after(Operand::kRows)); };
    }
  }

  // Fills the next stage of `ring`. `announce` runs in one thread, and whoever sees the stage full
  // sees what it wrote.
  template <class Operand, class Ring, class At, class Deliver, class Announce>
  RF_INLINE static void fill(Ring ring, At& at, const Deliver& deliver, Announce announce) {
    const ptx::Barrier full = ring.full(at.stage);
    if (Operand::kRoutes != kMapped || threadIdx.x < 32) {
      ring.wait_until_empty(at);
      if (threadIdx.x == 0) {
        announce();
        if constexpr (Operand::kRoutes == kMapped) full.arrive_expecting(Ring::kStageBytes);
        else full.arrive();
      }
      __syncwarp();
      deliver(gemm::HopperSink<T, 1>{{ring.pointer(at.stage), int(threadIdx.x)}, full, 0});
    }
    if constexpr (Operand::kRoutes == gemm::kCopied) full.arrive_after_copies();
    if constexpr (Operand::kRoutes == gemm::kComputed) ptx::fence_async_shared(), full.arrive();
    at.next();
  }

  // TMA cannot leave a key out. So a tile with unused keys lands unannounced, and the first warp
  // zeroes their values. Returns false, having done nothing, if all are used.
  template <class Deliver, class IsUsed>
  RF_INLINE bool fill_and_clear(Cursor<Stages>& at, u32& parity, const Deliver& deliver, int step,
                                IsUsed is_used) const {
    constexpr int kPerLane = Shape::kKeys / 32, kBlockBytes = Shape::kColumns * kLineBytes;
    const int lane = threadIdx.x;
    u32 unused = 0;
    RF_EACH(i, kPerLane) unused |= u32(!is_used(step * Shape::kKeys + i * 32 + lane)) << i;
    if (!__any_sync(~0u, unused)) return false;

    u8* stage = values().pointer(at.stage);
    values().wait_until_empty(at);
    if (lane == 0) to_clear().arrive_expecting(Shape::kValueBytes);
    __syncwarp();
    deliver(gemm::HopperSink<T, 1>{{stage, lane}, to_clear(), 0});
    to_clear().wait(parity);
    parity ^= 1;
    _Pragma("unroll 1")
    for (; unused; unused &= unused - 1) {
      const int key = (__ffs(unused) - 1) * 32 + lane;
      u8* line = stage + key / 64 * kBlockBytes + key % 64 * kLineBytes;
      _Pragma("unroll 1")
      for (int i = 0; i < Shape::kColumns / 8; ++i) {
        u8* chunk = line + i / 8 * 64 * kLineBytes + (i + lane) % 8 * 16;
        *reinterpret_cast<Packed<u32, 4>*>(chunk) = {};
      }
    }
    ptx::fence_async_shared();
    __syncwarp();
    if (lane == 0) values().full(at.stage).arrive();
    at.next();
    return true;
  }

  // Keys run one step ahead of values, as they are used.
  template <class Items, class Reach, class ValuesOf>
  RF_INLINE void load(Items items, const Reach& reach, Q q, K k, ValuesOf values_of) const {
    const int thread = threadIdx.x;
    Cursor<QueryStages> query_at;
    Cursor<Stages> key_at, value_at;
    u32 clearing = 0;
    each_item(items, [&](Item item, u32, bool skips) {
      Walk<Reach> walk(reach, item, items.parts, skips);
      const auto keys_at = [&](Step step) {
        return fetched<K, Shape::kDepthBlocks>(k.open(item.batch, step.index, thread), 0);
      };
      Step step = walk.next();
      const auto note = [&] {
        board().notes[key_at.stage] = step.index << 2 | step.is_partial << 1 | step.is_last;
      };
      fill<K>(keys(), key_at, keys_at(step), note);
      const auto query = fetched<Q, Shape::kDepthBlocks>(q.open(item.batch, item.m, thread), 0);
      fill<Q>(queries(), query_at, query, [] {});
      const auto fetch = values_of(item.m).open(item.batch, 0, thread);
      _Pragma("unroll 1")
      for (bool is_done = false; !is_done;) {
        const Step behind = step;
        is_done = behind.is_last, step = walk.next();
        const auto key = keys_at(step);
        const auto value = fetched<V, Shape::kKeyBlocks>(fetch, behind.index * Shape::kKeyBlocks);
        if (!is_done) fill<K>(keys(), key_at, key, note);
        if constexpr (V::kRoutes == kMapped && !is_same<decltype(reach.is_used), Absent>) {
          const auto is_used = [&](int key) { return reach.is_used(item.batch, item.m, key); };
          if (behind.is_partial && thread < 32 &&
              fill_and_clear(value_at, clearing, value, behind.index, is_used))
            continue;
        }
        fill<V>(values(), value_at, value, [] {});
      }
    });
  }

  // The multiplying side.

  template <class Operand, class Ring, class At> RF_INLINE static u32 acquire(Ring ring, At at) {
    ring.wait_until_full(at);
    if constexpr (Operand::kRoutes == gemm::kCopied) ptx::fence_async_shared();
    return ring.address(at.stage);
  }

  // The warpgroups take turns at issuing, so that one's exponentials run under another's products.
  RF_INLINE static void await_turn(int group) {
    if constexpr (kGroups > 1) ptx::sync_at<2 * kWarpgroup>(kFirstTurn + group);
  }
  RF_INLINE static void pass_turn(int group) {
    if constexpr (kGroups > 1) ptx::arrive_at<2 * kWarpgroup>(kFirstTurn + (group + 1) % kGroups);
  }

  // A step issues its own scores and the previous step's mixing, and finds its peaks while that
  // is in flight. The mixing is then done, so exponentials and their narrowing can interleave.
  template <class Items, class Scoring, class Score, class Mix>
  RF_INLINE void multiply(Items items, int group, const Scoring& scoring, Score multiply_keys,
                          Mix multiply_values) const {
    const int warp = threadIdx.x / 32 % 4, lane = threadIdx.x % 32;
    Cursor<QueryStages> query_at;
    Cursor<Stages> key_at, value_at;
    if (group == kGroups - 1) pass_turn(group);
    each_item(items, [&](Item item, u32 bit, bool skips) {
      const int row = item.m * Shape::kRows + group * 64 + warp * 16;
      const auto score = scoring.open(item.batch, row + lane / 4, lane % 4);
      const u32 query = acquire<Q>(queries(), query_at) + group * 64 * kLineBytes;
      Running<Shape> running;
      f32 scores[Shape::kKeys / 2];
      u32 weights[Shape::kKeys / 4];
      u32 key = acquire<K>(keys(), key_at);
      bool is_last;

      const auto start_scores = [&] {
        await_turn(group);
        ptx::begin_products();
        RF_EACH(slice, Shape::kDepth / 16)
          multiply_keys(scores, describe<Q::kKMajor, Q::kRows>(query, slice),
                        describe<K::kKMajor, K::kRows>(key, slice), slice > 0);
        ptx::commit_products();
      };
      const auto start_mixing = [&] {
        const u32 value = acquire<V>(values(), value_at);
        ptx::begin_products();
        RF_EACH(slice, Shape::kKeys / 16)
          multiply_values(running.sums[0], weights + 4 * slice,
                          describe<V::kKMajor, V::kRows>(value, slice), 1);
        ptx::commit_products();
      };
      const auto finish_scores = [&](auto wait_for_scores) {
        const u32 note = __shfl_sync(~0u, board().notes[key_at.stage], 0);
        is_last = note & 1;
        score(note & 2, note >> 2, scores, [&] {
          wait_for_scores();
          ptx::pin(scores);
          keys().release(key_at.stage);
          if (is_last) queries().release(query_at.stage);
        });
        key_at.next();
        running.raise_peaks(scores);
        ptx::pin(running.peak);
        // Here, its loop also keeps ptxas from moving the wait for the mixing above the peaks.
        if (!is_last) key = acquire<K>(keys(), key_at);
      };
      const auto finish_mixing = [&] {
        ptx::wait_for_products<0>(running.sums);
        values().release(value_at.stage);
        value_at.next();
      };
      const auto hand_over = [&] {
        running.narrowed(scores, weights);
        ptx::pin(weights), ptx::pin(running.sums[0]);
      };

      start_scores();
      pass_turn(group);
      finish_scores([] { ptx::wait_for_groups<0>(); });
      running.template take<true>(scores, scoring.scale);
      hand_over();
      _Pragma("unroll 1")
      while (!is_last) {
        start_scores();
        start_mixing();
        pass_turn(group);
        finish_scores([] { ptx::wait_for_groups<1>(); });
        finish_mixing();
        running.take(scores, scoring.scale);
        hand_over();
      }
      query_at.next();
      start_mixing();
      running.close(scoring.scale, finish_mixing);
      if (Shape::kMayRedo && skips && running.is_in_doubt(scoring.trusted))
        atomicOr(&board().doubts, bit);
      running.store(scoring, item, row, shared + kStagingAt + (group * 4 + warp) * kStagingBytes);
    });
    if (group == 0) await_turn(group);
  }
};

// `values_of(m)` is the operand for the tile m of queries, with zeros for its unused keys unless
// it is mapped.
template <class Shape, int QueryStages, int Stages, int LoaderRegisters, int SharedBytes,
          class Await, class Items, class Reach, class Q, class K, class ValuesOf, class Scoring,
          class Score, class Mix>
RF_INLINE void hopper(Await await_previous, Items items, Reach reach, Q q, K k, ValuesOf values_of,
                      Scoring scoring, Score multiply_keys, Mix multiply_values) {
  using Loop = Hopper<Shape, QueryStages, Stages, LoaderRegisters, Q, K, decltype(values_of(0))>;
  static_assert(SharedBytes == Loop::kBoardAt + Loop::kBoardBytes,
                "hopper.py sizes shared memory otherwise");
  extern __shared__ __align__(1024) u8 shared[];
  const Loop loop{shared};
  if (threadIdx.x == 32) q.prefetch(), k.prefetch(), values_of(0).prefetch();
  if (threadIdx.x == 0) loop.init();
  __syncthreads();
  // Up to here the kernel may have run beside the one ahead of it.
  await_previous();
  // Read through a shuffle, it is known to be uniform, and so is all that follows from it.
  const int warpgroup = __shfl_sync(~0u, int(threadIdx.x / kWarpgroup), 0);
  if (warpgroup == 0) {
    if constexpr (Loop::kGroups > 1) ptx::shrink_registers<LoaderRegisters>();
    if (threadIdx.x < Loop::kLoaders) loop.load(items, reach, q, k, values_of);
  } else {
    if constexpr (Loop::kGroups > 1) ptx::grow_registers<Loop::kMultiplierRegisters>();
    loop.multiply(items, warpgroup - 1, scoring, multiply_keys, multiply_values);
  }
}

}  // namespace rf::attention
