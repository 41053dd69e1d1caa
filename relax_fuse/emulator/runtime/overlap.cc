// Programmatic dependent launch. Kernels still run one at a time, but each leaves a footprint, and
// a kernel that may start early must keep off those of the kernels before it until it has waited.
//
// A thread that never waits may still come after one that did, by way of a barrier. If the first
// run sees such a thread on a footprint, the second holds every wait for as long as any thread of
// its cluster can move. What happens before that is ordered after no wait.
#include "machine.h"

namespace emu {
namespace {

constexpr u8 kRead = 1, kWritten = 2;

// Each thread of the host has a stream of its own. These may be running as its next kernel starts.
thread_local std::vector<Footprint> stream;

bool has_waited(const Thread& thread) {
  return machine.overlap.holds_waits ? thread.block->cluster->released : thread.has_waited;
}

void check_footprints(const Buffer& buffer, u64 address, u64 bytes, bool write) {
  Overlap& overlap = machine.overlap;
  for (const Footprint& other : overlap.running) {
    const u8 conflicts = kWritten | (write && other.may_still_read ? kRead : 0);
    const u64 end = std::min(address + bytes, other.begin + other.marks.size());
    for (u64 at = std::max(address, other.begin); at < end; ++at) {
      const u8 found = other.marks[at - other.begin] & conflicts;
      if (!found) continue;
      if (overlap.holds_waits)
        fault("%s of byte %llu of %s before griddepcontrol.wait, while %s may still %s it",
              write ? "write" : "read", at - buffer.begin, buffer.name.c_str(), other.who.c_str(),
              found & kWritten ? "write" : "read");
      overlap.is_in_doubt = true;
      return;
    }
  }
}

}  // namespace

void begin_overlap() {
  if (machine.kernel->starts_early) machine.overlap.running = std::move(stream);
  stream.clear();
  machine.overlap.own.resize(machine.buffers.size());
}

void begin_second_run() {
  machine.second_run = true;
  machine.overlap.holds_waits = machine.overlap.is_in_doubt;
  machine.overlap.outlasts_others = false;
}

void note_global_access(const Buffer& buffer, u64 address, u64 bytes, bool write) {
  Overlap& overlap = machine.overlap;
  if (!overlap.running.empty() && machine.thread && !has_waited(*machine.thread))
    check_footprints(buffer, address, bytes, write);
  // No later kernel can write a read-only tensor, and the second run repeats the first.
  if (buffer.read_only || (machine.second_run && !machine.has_peers)) return;
  Footprint& own = overlap.own[&buffer - machine.buffers.data()];
  if (own.marks.empty())
    own = {format("kernel %s", machine.kernel->name), buffer.begin, std::vector<u8>(buffer.bytes)};
  u8* marks = &own.marks[address - buffer.begin];
  for (u64 i = 0; i < bytes; ++i) marks[i] |= write ? kWritten : kRead;
}

void await_prerequisites() {
  Thread& thread = *machine.thread;
  Cluster& cluster = *thread.block->cluster;
  if (machine.overlap.holds_waits && !cluster.released)
    wait_in(cluster.awaiting_prerequisites, "griddepcontrol.wait");
  thread.has_waited = thread.block->has_waited = true;
}

void launch_dependents() {
  Overlap& overlap = machine.overlap;
  overlap.launched_dependents = true;
  if (overlap.running.empty() || has_waited(*machine.thread)) return;
  machine.thread->block->launched_dependents_early = overlap.is_in_doubt = true;
}

bool release_waits() {
  for (Cluster& cluster : machine.resident) {
    if (cluster.awaiting_prerequisites.empty()) continue;
    cluster.released = true;
    wake(cluster.awaiting_prerequisites, false);
  }
  return !machine.ready.empty();
}

// The next kernel starts once every block has let it or has exited, so one late block is enough.
void note_block_exit(const Block& block) {
  machine.overlap.outlasts_others |= block.has_waited && !block.launched_dependents_early;
}

void end_overlap() {
  Overlap& overlap = machine.overlap;
  if (!overlap.outlasts_others) stream = std::move(overlap.running);
  for (Footprint& own : overlap.own) {
    // A kernel that lets no other start has done its reads by then. Its writes need not show yet.
    own.may_still_read = overlap.launched_dependents;
    if (!own.marks.empty()) stream.push_back(std::move(own));
  }
}

#pragma GCC visibility push(default)
extern "C" {

void emu_synchronise() { stream.clear(); }

void emu_note_pending_write(u64 begin, u64 bytes) {
  stream.push_back({"the caller's last kernel", begin, std::vector<u8>(bytes, kWritten)});
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace emu
