// Runs a grid, one cluster at a time unless a cluster waits for a later one, and finds deadlocks.
#include <chrono>
#include <thread>

#include "machine.h"

namespace emu {
namespace {

constexpr u64 kResidentThreads = 1 << 16;
constexpr u64 kSpinsBeforeDeadlock = 1 << 18;

Dim unflatten(u64 i, Dim extent) {
  return {u32(i % extent.x), u32(i / extent.x % extent.y), u32(i / extent.x / extent.y)};
}

Dim clusters_in_grid() {
  const Dim grid = machine.grid, cluster = machine.cluster;
  return {grid.x / cluster.x, grid.y / cluster.y, grid.z / cluster.z};
}

void start_threads(Block& block) {
  const u32 count = volume(machine.block), warp_size = machine.kernel->warp_size;
  // ptxas may give a thread fewer registers, never more.
  const u32 registers = std::min(255u, 65536 / count) & ~7u;
  block.threads.resize(count);
  block.live_warps = (count + warp_size - 1) / warp_size;
  block.warps.resize(block.live_warps);
  Dim index{0, 0, 0};
  for (u32 rank = 0; rank < count; ++rank) {
    Thread& thread = block.threads[rank];
    Warp& warp = block.warps[rank >> __builtin_ctz(warp_size)];
    thread = {&block, &warp, index, rank, rank & (warp_size - 1)};
    if (thread.lane == 0) warp = {&thread, 0, 0, 0, registers};
    warp.live |= 1ull << thread.lane;
    if (machine.second_run) machine.ready.push_front(&thread);
    else machine.ready.push_back(&thread);
    if (++index.x == machine.block.x) {
      index.x = 0;
      if (++index.y == machine.block.y) index.y = 0, ++index.z;
    }
  }
}

void start_block(Block& block) {
  if (!block.shared) block.shared.reset(new SharedWindow);
  const u32 used = machine.regions.back().begin + machine.regions.back().bytes;
  memset(block.shared->bytes, kPoison, used);
  if (machine.kernel->asynchronous) block.cells.assign((used + 3) / 4, Cell{});
  block.async_states.clear();
  block.mbarriers.clear();
  for (NamedBarrier& barrier : block.barriers) barrier.warps = barrier.true_predicates = 0;
  for (Warpgroup& group : block.warpgroups) group.gathering.clear(), group.gathered = 0;
  block.spare_registers = 0;
  block.has_waited = block.launched_dependents_early = false;
  start_threads(block);
}

void start_cluster(u64 number) {
  if (machine.spare.empty()) machine.spare.emplace_back().blocks.resize(volume(machine.cluster));
  machine.resident.splice(machine.resident.end(), machine.spare, machine.spare.begin());
  Cluster& cluster = machine.resident.back();
  cluster.live_threads = volume(machine.cluster) * volume(machine.block);
  cluster.arrived = 0;
  cluster.phase = 0;
  cluster.released = false;
  const Dim at = unflatten(number, clusters_in_grid()), extent = machine.cluster;
  for (u32 rank = 0; rank < cluster.blocks.size(); ++rank) {
    Block& block = cluster.blocks[rank];
    const Dim inner = unflatten(rank, extent);
    block.cluster = &cluster;
    block.rank = rank;
    block.index = {at.x * extent.x + inner.x, at.y * extent.y + inner.y, at.z * extent.z + inner.z};
    start_block(block);
  }
}

void retire_block(Block& block) {
  note_block_exit(block);
  for (AsyncState& state : block.async_states) {
    if (!state.bulk_stores.operations.empty())
      fault("the block exits while a bulk store still reads its shared memory "
            "(cp.async.bulk.wait_group is missing)");
  }
  machine.transfers.remove_if([&](const Transfer& transfer) {
    if (transfer.block == &block && transfer.bulk)
      fault("the block exits while a bulk copy into its shared memory is in flight");
    return transfer.block == &block;
  });
}

void free_finished_clusters() {
  for (auto next = machine.resident.begin(); next != machine.resident.end();) {
    auto cluster = next++;
    if (cluster->live_threads == 0)
      machine.spare.splice(machine.spare.begin(), machine.resident, cluster);
  }
}

bool resolve_diverged_warps() {
  for (Cluster& cluster : machine.resident)
    for (Block& block : cluster.blocks)
      for (Warp& warp : block.warps)
        if (warp.converging) resolve_active_masks(warp);
  return !machine.ready.empty();
}

// Lands one copy: the oldest that some thread waits for, so that the others stay in flight.
bool land_transfer() {
  auto& transfers = machine.transfers;
  if (transfers.empty()) return false;
  auto chosen = std::find_if(transfers.begin(), transfers.end(),
                             [](const Transfer& t) { return !t.barrier->waiters.empty(); });
  if (chosen == transfers.end()) chosen = transfers.begin();
  chosen->land();
  transfers.erase(chosen);
  return true;
}

std::string describe_wait(const Thread& thread) {
  for (auto& [offset, barrier] : thread.block->mbarriers) {
    if (std::count(barrier.waiters.begin(), barrier.waiters.end(), &thread))
      return format("the mbarrier at shared address %u, whose phase %llu lacks %u of %u arrivals "
                    "and %lld bytes", offset, barrier.phase, barrier.pending, barrier.expected,
                    barrier.bytes);
  }
  return thread.waiting_at;
}

[[noreturn]] void report_deadlock() {
  static std::string report;
  report = "deadlock";
  for (Block& block : machine.resident.front().blocks) {
    std::map<std::string, Waiters> groups;
    for (Thread& thread : block.threads)
      if (!thread.exited) groups[describe_wait(thread)].push_back(&thread);
    for (auto& [what, threads] : groups)
      report += format("\n  block (%u, %u, %u): %zu thread(s) from %u to %u wait at %s",
                       block.index.x, block.index.y, block.index.z, threads.size(),
                       threads.front()->rank, threads.back()->rank, what.c_str());
  }
  fault("%s", report.c_str());
}

}  // namespace

void run_grid() {
  const u64 clusters = volume(clusters_in_grid());
  const u64 cluster_threads = volume(machine.cluster) * volume(machine.block);
  for (u64 started = 0; started < clusters || !machine.resident.empty();) {
    if (machine.ready.empty() && !resolve_diverged_warps() && !land_transfer() &&
        !release_waits()) {
      const bool stuck = machine.fruitless_spins > 2 * machine.spinning.size();
      const bool room = (machine.resident.size() + 1) * cluster_threads <= kResidentThreads;
      if (started < clusters && (machine.resident.empty() || (stuck && room))) {
        start_cluster(machine.second_run ? clusters - 1 - started : started);
        ++started;
      } else if (!machine.napping.empty()) {
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
        machine.fruitless_spins = 0;
        wake(machine.napping, false);
        wake(machine.spinning, false);
      } else if (machine.spinning.empty() ||
                 machine.fruitless_spins > kSpinsBeforeDeadlock + 2 * machine.spinning.size()) {
        report_deadlock();
      } else {
        wake(machine.spinning, false);
      }
    }
    run_ready_threads();
    free_finished_clusters();
  }
}

void retire_thread() {
  Thread& thread = *machine.thread;
  if (thread.async && !thread.async->wgmmas.operations.empty())
    fault("the thread exits with a wgmma in flight (wgmma.wait_group is missing)");
  thread.exited = true;
  leave_barriers(thread);
  if (thread.block->live_warps == 0) retire_block(*thread.block);
}

void wait_in(Waiters& waiters, const char* what) {
  waiters.push_back(machine.thread);
  suspend(what);
}

// Waiters resume in the order of this run, before the threads that are ready or after them.
void wake(Waiters& waiters, bool first) {
  auto precedes = [](const Thread* a, const Thread* b) {
    if (machine.second_run) std::swap(a, b);
    return a->block == b->block ? a->rank < b->rank : a->block->rank < b->block->rank;
  };
  if (!std::is_sorted(waiters.begin(), waiters.end(), precedes))
    std::stable_sort(waiters.begin(), waiters.end(), precedes);
  machine.ready.insert(first ? machine.ready.begin() : machine.ready.end(), waiters.begin(),
                       waiters.end());
  waiters.clear();
}

// Lets everything else run, for a thread that keeps looking at something that does not change.
void spin(const char* what) {
  ++machine.fruitless_spins;
  wait_in(machine.spinning, what);
}

// Later blocks do not start meanwhile, so a kernel that counts on them to be resident times out.
void nap() {
  if (!machine.has_peers) return;
  machine.thread->polls = 0;
  wait_in(machine.napping, "a nap");
}

u64 nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

AsyncState& async_state() {
  Thread& thread = *machine.thread;
  if (!thread.async) thread.async = &thread.block->async_states.emplace_back();
  return *thread.async;
}

Dim thread_index() { return machine.thread->index; }
Dim block_index() { return machine.thread->block->index; }
Dim block_extent() { return machine.block; }
Dim grid_extent() { return machine.grid; }
Dim cluster_extent() { return machine.cluster; }
u32 lane_id() { return machine.thread->lane; }
u32 warp_id() { return machine.thread->rank / machine.kernel->warp_size; }
u32 cluster_rank() { return machine.thread->block->rank; }

}  // namespace emu
