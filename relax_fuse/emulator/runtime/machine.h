// The state of the emulated GPU. One launch runs at a time, on the thread that called it.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "../include/abi.h"

namespace emu {

struct Block;
struct Cluster;
struct Fiber;
struct Thread;
struct Warp;
struct Wgmma;

constexpr u8 kPoison = 0xff;  // NaN in every floating-point format.
constexpr u64 kStackBytes = 1 << 20;
constexpr u32 kSharedWindow = 1 << 18;
constexpr u32 kSharedReserved =
    1024;  // As on Hopper, a block's memory does not start at address 0.
constexpr u32 kRankShift = 24;         // A shared address holds its block's rank in the cluster.
constexpr u32 kWarpgroup = 128;

using Waiters = std::vector<Thread*>;
// Does a warp-wide instruction once all of `lanes` have reached it.
using Collective = void (*)(Warp& warp, u64 lanes);

// A thread's asynchronous operations, oldest first, in the groups that it committed.
struct CommitQueue {
  std::deque<std::function<void()>> operations;
  std::deque<u64> group_ends;
  u64 completed = 0;

  u64 issued() const { return completed + operations.size(); }
  void push(std::function<void()> operation);
  void commit() { group_ends.push_back(issued()); }
  void complete_up_to(u64 end);
  void wait(u32 groups_left);
};

// The registers of one thread that one wgmma writes.
struct Accumulators {
  std::vector<float*> registers;
  u64 low = 0, high = 0;

  bool overlap(u64 address, u64 bytes) const;
};

struct AsyncState {
  CommitQueue copies, bulk_stores, wgmmas;
  u32 proxy_fence_time = 0;
  std::deque<std::shared_ptr<const Accumulators>> accumulating;
  std::shared_ptr<const Accumulators> last_accumulators;
  bool wgmma_fenced = false;
};

struct Thread {
  Block* block;
  Warp* warp;
  Dim index;
  u32 rank, lane;
  Fiber* fiber;
  AsyncState* async;  // Made on first use.
  bool exited;
  bool has_waited;    // For the kernels before this one.
  bool wrote_shared;  // In lockstep: the other lanes may not have made that write yet.

  const char* waiting_at;
  Collective collective;
  u64 collective_mask;
  void* operands;
  u64 cluster_phase;  // One more than the phase of the cluster barrier at which it has arrived.

  u64 polled_address;
  u32 polls;
  u64 failed_wait;
  u32 same_failures, failures;
};

struct Warp {
  Thread* lanes;
  u64 live, waiting;
  u64 converging;  // Lanes in __activemask().
  u32 registers;
};

struct NamedBarrier {
  u32 expected = 0, warps = 0, true_predicates = 0;
  Waiters waiters;
};

struct MBarrier {
  u32 expected = 0, pending = 0;
  s64 bytes = 0;
  u64 phase = 0;
  Waiters waiters;
};

// What is known of four bytes of shared memory.
struct Cell {
  u16 async_reads, async_writes;
  u32 write_time;
  Thread* writer;  // The last ordinary store, which the async proxy sees only after a fence.
};

struct Warpgroup {
  std::deque<std::shared_ptr<Wgmma>> gathering;  // Issued by some of its threads, not yet by all.
  u64 gathered = 0;
};

struct alignas(1024) SharedWindow {
  u8 bytes[kSharedWindow];
};

struct Block {
  Cluster* cluster;
  Dim index;
  u32 rank;
  u32 live_warps;
  std::unique_ptr<SharedWindow> shared;
  std::vector<Cell> cells;  // Empty unless the kernel is asynchronous.
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  std::deque<AsyncState> async_states;
  NamedBarrier barriers[16];
  std::map<u32, MBarrier> mbarriers;
  Warpgroup warpgroups[8];
  s64 spare_registers;
  Waiters register_waiters;
  bool has_waited, launched_dependents_early;  // By any of its threads.
};

struct Cluster {
  std::vector<Block> blocks;
  u32 live_threads, arrived;
  u64 phase;
  Waiters waiters;
  Waiters awaiting_prerequisites;
  bool released;  // Whether those have been let go on.
};

// A copy that has been issued and will signal an mbarrier when it lands.
struct Transfer {
  Block* block;
  MBarrier* barrier;
  bool bulk;
  std::function<void()> land;
};

struct Buffer {
  std::string name;
  u64 begin, bytes;
  bool read_only;
};

// What one kernel did to each byte of one buffer.
struct Footprint {
  std::string who;
  u64 begin = 0;
  std::vector<u8> marks;
  bool may_still_read = false;
};

// How a launch stands to the kernels that may run beside it.
struct Overlap {
  std::vector<Footprint> running, own;  // `own` has one for each buffer.
  bool is_in_doubt = false;             // A thread that had not waited itself needed to have.
  bool holds_waits = false;
  bool launched_dependents = false;
  bool outlasts_others = false;  // Whether `running` have ended before the next kernel can start.
};

struct SharedRegion {
  const void* key;
  u32 begin, bytes;
};

struct SharedPlace {
  Block* block;
  u32 offset;
};

// A value of TVM's packed calling convention.
struct Packed {
  s32 type;
  u32 padding;
  s64 value;
};

struct Machine {
  const Kernel* kernel = nullptr;
  const Packed* arguments = nullptr;
  Dim grid{1, 1, 1}, block{1, 1, 1}, cluster{1, 1, 1};
  u32 dynamic_shared_bytes = 0;
  std::vector<Buffer> buffers;
  std::vector<SharedRegion> regions;  // The dynamic one first.
  u64 readable_page = 0;              // Of the module's own constants.

  // The second run goes backwards, and its copies land as late as the kernel's waits allow.
  bool second_run = false;
  bool used_atomics = false;
  bool has_peers = false;  // Whether other processes change some of its memory.
  std::string printed;
  Overlap overlap;

  Thread* thread = nullptr;
  u64 stack = 0;
  std::deque<Thread*> ready;
  Waiters stepping;  // Lanes of one warp that wait for its other lanes to catch up.
  Waiters spinning;
  Waiters napping;  // They wait for another process, and are trusted to give up in time.
  u64 fruitless_spins = 0;
  std::list<Cluster> resident, spare;
  std::list<Transfer> transfers;
  u32 time = 0;
};

inline Machine machine;

inline u64 volume(Dim d) { return u64(d.x) * d.y * d.z; }

template <class Visit>
void for_each_lane(u64 lanes, Visit visit) {
  for (; lanes; lanes &= lanes - 1) visit(u32(__builtin_ctzll(lanes)));
}

template <class T>
T& operands_of(Warp& warp, u32 lane) {
  return *static_cast<T*>(warp.lanes[lane].operands);
}

// launch.cc
__attribute__((format(printf, 1, 2))) std::string format(const char* pattern, ...);
int raise_fault(const std::string& message);

// fibers.cc
void reset_fibers();
void run_ready_threads();
void suspend(const char* waiting_at);

// scheduler.cc
void run_grid();
void retire_thread();
void wait_in(Waiters& waiters, const char* what);
void wake(Waiters& waiters, bool first);
void spin(const char* what);
AsyncState& async_state();

// sync.cc
void converge(u64 mask, const char* name, Collective collective, void* operands);
void resume_lanes(Warp& warp, u64 lanes);
void resolve_active_masks(Warp& warp);
void leave_barriers(Thread& thread);

// memory.cc
void check_global(u64 address, u64 bytes, bool write);
void check_aligned(u64 address, u64 alignment, const char* what);
void check_shared_bounds(u32 offset, u64 bytes, bool write);
SharedPlace locate(Space space, u32 address);
void begin_async_access(SharedPlace place, u32 bytes, bool write, bool async_proxy);
void end_async_access(SharedPlace place, u32 bytes, bool write);

// overlap.cc
void begin_overlap();
void begin_second_run();
void note_global_access(const Buffer& buffer, u64 address, u64 bytes, bool write);
bool release_waits();
void note_block_exit(const Block& block);
void end_overlap();

// mbarrier.cc
MBarrier& find_mbarrier(SharedPlace place);
void arrive(MBarrier& barrier, u32 count);
void complete_bytes(MBarrier& barrier, u32 bytes);

// copies.cc
void start_transfer(Transfer transfer);
u32 swizzled(u32 address, u32 span);

// tensor_cores.cc
void check_register_access(u64 address, u64 bytes, bool write);

}  // namespace emu
