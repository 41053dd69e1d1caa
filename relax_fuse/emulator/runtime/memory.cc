// Checks each access that a kernel makes. Modules are compiled with the instrumentation of the
// thread and undefined-behaviour sanitizers, and this file stands in for those sanitizers'
// libraries.
#include <dlfcn.h>

#include "machine.h"

namespace emu {
namespace {

constexpr u32 kStaticSharedLimit = 48 << 10;
constexpr u32 kSharedGuardBytes = 128;
constexpr u32 kPollsPerSpin = 256;

const char* verb(bool write) { return write ? "write" : "read"; }

bool on_stack(u64 address) { return address - machine.stack < kStackBytes; }

// Constant tables and __device__ variables live in the module's own image.
bool in_module(u64 address) {
  if (address >> 12 == machine.readable_page && machine.readable_page) return true;
  Dl_info accessed, kernel;
  if (!dladdr(reinterpret_cast<void*>(address), &accessed) ||
      !dladdr(reinterpret_cast<void*>(machine.kernel->body), &kernel) ||
      accessed.dli_fbase != kernel.dli_fbase)
    return false;
  machine.readable_page = address >> 12;
  return true;
}

// Where an address is, in terms of the buffer nearest to it.
const char* describe(u64 address) {
  static std::string text;
  text = format("address 0x%llx, which is near no buffer", address);
  u64 nearest = 1 << 28;
  for (const Buffer& buffer : machine.buffers) {
    const s64 offset = address - buffer.begin;
    const u64 distance = offset < 0 ? -offset : offset - std::min<u64>(offset, buffer.bytes);
    if (distance >= nearest) continue;
    nearest = distance;
    text =
        format("byte %lld of %s, which has %llu bytes", offset, buffer.name.c_str(), buffer.bytes);
  }
  if (machine.thread) {
    const u64 offset = address - u64(machine.thread->block->shared->bytes);
    if (offset < kSharedWindow) text = format("shared address %llu", offset);
  }
  return text.c_str();
}

Block* block_holding(u64 address) {
  for (Block& block : machine.thread->block->cluster->blocks)
    if (address - u64(block.shared->bytes) < kSharedWindow) return &block;
  return nullptr;
}

void check_alive(const Block& block) {
  if (block.live_warps == 0)
    fault("access to the shared memory of the cluster's block %u, which has exited", block.rank);
}

void check_not_in_flight(const Cell& cell, u32 offset, bool write) {
  if (cell.async_writes)
    fault("%s of shared address %u while an asynchronous copy to it is in flight", verb(write),
          offset);
  if (write && cell.async_reads)
    fault("write of shared address %u while a wgmma or bulk store still reads it", offset);
}

void check_shared(Block& block, u32 offset, u64 bytes, bool write) {
  check_alive(block);
  check_shared_bounds(offset, bytes, write);
  if (block.cells.empty()) return;
  for (u32 i = offset / 4; i * 4 < offset + bytes; ++i) {
    Cell& cell = block.cells[i];
    check_not_in_flight(cell, i * 4, write);
    if (write) cell.writer = machine.thread, cell.write_time = machine.time;
  }
}

// Only reads give way to other threads, which keeps a read-modify-write atomic.
void watch_for_polling(Thread& thread, u64 address, bool write) {
  if (address != thread.polled_address) {
    thread.polled_address = address;
    thread.polls = 0;
    machine.fruitless_spins = 0;
  } else if (!write && ++thread.polls % kPollsPerSpin == 0) {
    spin("a loop that polls memory which nothing changes");
  }
}

// TVM's own reductions and scans pass values between lanes with no barrier. Yielding before
// and after each write gives them the order that a converged warp has.
void keep_in_step(Thread& thread, bool write) {
  if (machine.used_atomics) return;  // A yield must not split a read-modify-write.
  if (write || thread.wrote_shared) wait_in(machine.stepping, "the other lanes");
  thread.wrote_shared = write;
}

inline void check_access(const void* pointer, u64 bytes, bool write) {
  Thread* thread = machine.thread;
  const u64 address = u64(pointer);
  if (!thread || !bytes) return;
  if (on_stack(address)) {
    if (thread->async) check_register_access(address, bytes, write);
    return;
  }
  watch_for_polling(*thread, address, write);
  Block* block = block_holding(address);
  if (!block) return check_global(address, bytes, write);
  if (machine.kernel->lockstep) keep_in_step(*thread, write);
  check_shared(*block, address - u64(block->shared->bytes), bytes, write);
}

void* checked_pointer(Space space, u64 address, u32 bytes, bool write) {
  void* pointer = pointer_to(space, address);
  if (address % bytes)
    fault("misaligned %s of %u bytes at %s", verb(write), bytes, describe(u64(pointer)));
  if (space == Space::global && (on_stack(address) || block_holding(address)))
    fault("a global %s of an address that is in shared or local memory", verb(write));
  check_access(pointer, bytes, write);
  return pointer;
}

struct SourceLocation {
  const char* file;
  u32 line, column;
};

struct TypeMismatch {
  SourceLocation at;
  const void* type;
  u8 log_alignment;
};

}  // namespace

void check_global(u64 address, u64 bytes, bool write) {
  for (const Buffer& buffer : machine.buffers) {
    const u64 offset = address - buffer.begin;
    if (offset >= buffer.bytes || bytes > buffer.bytes - offset) continue;
    if (write && buffer.read_only)
      fault("write to an input of the program, at %s", describe(address));
    return note_global_access(buffer, address, bytes, write);
  }
  if (!in_module(address))
    fault("out-of-bounds %s of %llu bytes at %s", verb(write), bytes, describe(address));
}

void check_aligned(u64 address, u64 alignment, const char* what) {
  if (address % alignment)
    fault("misaligned %s: 0x%llx is no multiple of %llu", what, address, alignment);
}

void check_shared_bounds(u32 offset, u64 bytes, bool write) {
  const SharedRegion* before = &machine.regions.front();
  for (const SharedRegion& region : machine.regions) {
    if (offset < region.begin) break;
    if (offset - region.begin + bytes <= region.bytes) return;
    before = &region;
  }
  fault("out-of-bounds %s of %llu bytes at byte %d of %s, which has %u bytes", verb(write), bytes,
        int(offset - before->begin), before->key ? "a shared array" : "dynamic shared memory",
        before->bytes);
}

SharedPlace locate(Space space, u32 address) {
  Block* own = machine.thread->block;
  const u32 rank = address >> kRankShift, offset = address & ((1 << kRankShift) - 1);
  if (rank >= own->cluster->blocks.size() || offset >= kSharedWindow)
    fault("out-of-bounds shared address 0x%x", address);
  if (space == Space::shared && rank != own->rank)
    fault("a .shared::cta operand is in the cluster's block %u, not in this block", rank);
  check_alive(own->cluster->blocks[rank]);
  return {&own->cluster->blocks[rank], offset};
}

void begin_async_access(SharedPlace place, u32 bytes, bool write, bool async_proxy) {
  check_shared_bounds(place.offset, bytes, write);
  for (u32 offset = place.offset; offset < place.offset + bytes; offset += 4) {
    Cell& cell = place.block->cells[offset / 4];
    check_not_in_flight(cell, offset, write);
    if (write) {
      ++cell.async_writes;
      cell.writer = nullptr;
      continue;
    }
    ++cell.async_reads;
    auto fenced = [&](Thread* t) {
      return t->async && t->async->proxy_fence_time > cell.write_time;
    };
    if (async_proxy && cell.writer && !fenced(cell.writer) && !fenced(machine.thread))
      fault("a wgmma or bulk store reads shared address %u, which thread %u wrote with no "
            "fence.proxy.async since", offset, cell.writer->rank);
  }
}

void end_async_access(SharedPlace place, u32 bytes, bool write) {
  for (u32 offset = place.offset; offset < place.offset + bytes; offset += 4) {
    Cell& cell = place.block->cells[offset / 4];
    --(write ? cell.async_writes : cell.async_reads);
  }
}

void fence_async_proxy() { async_state().proxy_fence_time = ++machine.time; }

void* dynamic_shared() { return machine.thread->block->shared->bytes + kSharedReserved; }

// Static arrays are laid out as the kernel comes to them, each after guard bytes.
void* static_shared(const void* key, u64 bytes, u64 alignment) {
  u8* window = machine.thread->block->shared->bytes;
  u64 total = bytes;
  for (const SharedRegion& region : machine.regions) {
    if (region.key == key) return window + region.begin;
    if (region.key) total += region.bytes;
  }
  alignment = std::max(alignment, 16ull);
  const u64 free = machine.regions.back().begin + machine.regions.back().bytes + kSharedGuardBytes;
  const u64 begin = (free + alignment - 1) / alignment * alignment;
  if (total > kStaticSharedLimit)
    fault("%llu bytes of static shared memory exceed the limit of %u", total, kStaticSharedLimit);
  total += machine.dynamic_shared_bytes;
  if (total > machine.kernel->shared_limit || begin + bytes > kSharedWindow)
    fault("%llu bytes of shared memory exceed the limit of %u", total,
          machine.kernel->shared_limit);
  machine.regions.push_back({key, u32(begin), u32(bytes)});
  for (Cluster& cluster : machine.resident) {
    for (Block& block : cluster.blocks) {
      memset(block.shared->bytes + begin, kPoison, bytes);
      if (machine.kernel->asynchronous) block.cells.resize((begin + bytes + 3) / 4);
    }
  }
  return window + begin;
}

u32 shared_address(const void* pointer) {
  Block* block = block_holding(u64(pointer));
  if (!block) fault("a pointer to %s is used as one to shared memory", describe(u64(pointer)));
  return block->rank << kRankShift | u32(u64(pointer) - u64(block->shared->bytes));
}

u32 map_to_rank(u32 address, u32 rank) {
  if (rank >= volume(machine.cluster)) fault("mapa to block %u, which the cluster lacks", rank);
  return rank << kRankShift | (address & ((1 << kRankShift) - 1));
}

void* pointer_to(Space space, u64 address) {
  if (space == Space::generic || space == Space::global) return reinterpret_cast<void*>(address);
  const SharedPlace place = locate(space, address);
  return place.block->shared->bytes + place.offset;
}

void load(Space space, u64 address, void* to, u32 bytes) {
  memcpy(to, checked_pointer(space, address, bytes, false), bytes);
}

void store(Space space, u64 address, const void* from, u32 bytes) {
  memcpy(checked_pointer(space, address, bytes, true), from, bytes);
}

void note_atomic() { machine.used_atomics = true; }

#pragma GCC visibility push(default)
extern "C" {

#define EMU_ACCESS_HOOKS(bytes)                                                     \
  void __tsan_read##bytes(void* p) { check_access(p, bytes, false); }               \
  void __tsan_write##bytes(void* p) { check_access(p, bytes, true); }               \
  void __tsan_unaligned_read##bytes(void* p) { check_access(p, bytes, false); }     \
  void __tsan_unaligned_write##bytes(void* p) { check_access(p, bytes, true); }
EMU_ACCESS_HOOKS(1) EMU_ACCESS_HOOKS(2) EMU_ACCESS_HOOKS(4)
EMU_ACCESS_HOOKS(8) EMU_ACCESS_HOOKS(16)

void __tsan_init() {}
void __tsan_read_range(void* p, size_t bytes) { check_access(p, bytes, false); }
void __tsan_write_range(void* p, size_t bytes) { check_access(p, bytes, true); }

// Some compilers call the C library for these, and the linker then redirects them to __wrap_*.
#define EMU_BLOCK_HOOKS(prefix)                                           \
  void* prefix##memmove(void* to, const void* from, size_t bytes) {       \
    check_access(from, bytes, false);                                     \
    check_access(to, bytes, true);                                        \
    return memmove(to, from, bytes);                                      \
  }                                                                       \
  void* prefix##memcpy(void* to, const void* from, size_t bytes) {        \
    return prefix##memmove(to, from, bytes);                              \
  }                                                                       \
  void* prefix##memset(void* to, int value, size_t bytes) {               \
    check_access(to, bytes, true);                                        \
    return memset(to, value, bytes);                                      \
  }
EMU_BLOCK_HOOKS(__tsan_) EMU_BLOCK_HOOKS(__wrap_)

void __ubsan_handle_type_mismatch_v1(const TypeMismatch* data, u64 address) {
  if (on_stack(address)) return;  // Local arrays are registers on the GPU, and have no alignment.
  fault("misaligned access, which needs %u bytes, at %s (line %u of the CUDA source)",
        1u << data->log_alignment, describe(address), data->at.line);
}

void __ubsan_handle_out_of_bounds(const SourceLocation* at, s64) {
  fault("out-of-bounds index into a local or shared array (line %u of the CUDA source)", at->line);
}

void __ubsan_handle_divrem_overflow(const SourceLocation* at, u64, u64) {
  fault("integer division by zero, whose result CUDA leaves undefined (line %u of the CUDA source)",
        at->line);
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace emu
