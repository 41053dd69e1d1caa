// What TVM's host code calls: launches, each run twice and compared, and the errors they raise.
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>

#include <mutex>

#include "machine.h"

namespace emu {
namespace {

using RaiseError = void (*)(const char* kind, const char* message);
using Snapshot = std::vector<std::vector<u8>>;

constexpr const char* kFault = "relax_fuse.KernelFault";
constexpr const char* kUnsupported = "relax_fuse.UnsupportedInstruction";
constexpr size_t kPrintLimit = 1 << 20;

RaiseError raise_error;
std::mutex launch_mutex;
sigjmp_buf launch_exit;
const char* failure_kind;
std::string failure;
// Memory that other processes share, by the address of the buffer through which kernels find it.
std::multimap<u64, Buffer> shared_buffers;

// Each thread of the host may run a program of its own.
thread_local std::vector<Buffer> declared_buffers;
thread_local std::vector<std::pair<u64, u64>> program_inputs;
thread_local bool in_checked_call = false;
thread_local std::string launch_log;
thread_local bool launching = false;

std::string vformat(const char* pattern, va_list arguments) {
  char text[8192];
  vsnprintf(text, sizeof text, pattern, arguments);
  return text;
}

[[noreturn]] void abandon_launch(const char* kind) {
  std::string where = format("kernel %s", machine.kernel->name);
  if (const Thread* thread = machine.thread) {
    const Dim b = thread->block->index, t = thread->index;
    where += format(", block (%u, %u, %u), thread (%u, %u, %u)", b.x, b.y, b.z, t.x, t.y, t.z);
  }
  failure = where + ": " + failure;
  if (!machine.printed.empty())
    failure += "\nThe kernel printed:\n" + machine.printed.substr(0, 2000);
  failure_kind = kind;
  siglongjmp(launch_exit, 1);
}

// Turns a crash of the kernel, which the checks should have come before, into a fault.
class CrashGuard {
 public:
  CrashGuard() {
    static char handler_stack[1 << 17];
    stack_t stack{};
    stack.ss_sp = handler_stack;
    stack.ss_size = sizeof handler_stack;
    sigaltstack(&stack, &previous_stack_);
    struct sigaction action {};
    action.sa_handler = on_signal;
    action.sa_flags = SA_ONSTACK;
    for (int number : kSignals) sigaction(number, &action, &previous_[number]);
    launching = true;
  }

  ~CrashGuard() {
    launching = false;
    for (int number : kSignals) sigaction(number, &previous_[number], nullptr);
    sigaltstack(&previous_stack_, nullptr);
  }

 private:
  static void on_signal(int number) {
    if (launching) fault("crash: %s", strsignal(number));
    sigaction(number, &previous_[number],
              nullptr);  // Another thread's: it recurs, for its handler.
  }

  static constexpr int kSignals[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP};
  static inline struct sigaction previous_[NSIG];
  stack_t previous_stack_;
};

void check_limit(const char* what, u64 value, u64 limit) {
  if (value > limit) fault("cannot launch: %s is %lld, and the limit is %llu", what, value, limit);
}

void configure(int count) {
  const Kernel& kernel = *machine.kernel;
  const struct {
    char letter;
    const char* name;
    u32* value;
    u32 limit;
  } settings[] = {
      {'x', "gridDim.x", &machine.grid.x, 0x7fffffff},
      {'y', "gridDim.y", &machine.grid.y, 65535},
      {'z', "gridDim.z", &machine.grid.z, 65535},
      {'X', "blockDim.x", &machine.block.x, 1024},
      {'Y', "blockDim.y", &machine.block.y, 1024},
      {'Z', "blockDim.z", &machine.block.z, 64},
      {'a', "the cluster's x extent", &machine.cluster.x, kernel.cluster_limit},
      {'b', "the cluster's y extent", &machine.cluster.y, kernel.cluster_limit},
      {'c', "the cluster's z extent", &machine.cluster.z, kernel.cluster_limit},
      {'s', "dynamic shared memory", &machine.dynamic_shared_bytes, kernel.shared_limit},
  };
  const int expected = kernel.parameters + strlen(kernel.launch_arguments);
  if (count != expected) fault("cannot launch: %d arguments were given, not %d", count, expected);
  for (const auto& setting : settings) {
    const char* given = strchr(kernel.launch_arguments, setting.letter);
    if (!given) continue;
    const u64 value =
        machine.arguments[kernel.parameters + (given - kernel.launch_arguments)].value;
    check_limit(setting.name, value, setting.limit);
    if (value) *setting.value = value;  // TVM launches an extent of 0 as 1.
  }
  check_limit("the number of threads in a block", volume(machine.block), 1024);
  check_limit("the number of blocks in a cluster", volume(machine.cluster), kernel.cluster_limit);
  const Dim grid = machine.grid, cluster = machine.cluster;
  if (grid.x % cluster.x || grid.y % cluster.y || grid.z % cluster.z)
    fault("cannot launch: the grid (%u, %u, %u) is no multiple of the cluster (%u, %u, %u)", grid.x,
          grid.y, grid.z, cluster.x, cluster.y, cluster.z);
  machine.regions = {{nullptr, kSharedReserved, machine.dynamic_shared_bytes}};
}

u8* memory_of(const Buffer& buffer) { return reinterpret_cast<u8*>(buffer.begin); }

void save(Snapshot& snapshot) {
  for (const Buffer& buffer : machine.buffers)
    snapshot.emplace_back(memory_of(buffer),
                          memory_of(buffer) + (buffer.read_only ? 0 : buffer.bytes));
}

void run_twice(Snapshot& before, Snapshot& after) {
  save(before);
  run_grid();
  save(after);
  for (size_t i = 0; i < before.size(); ++i)
    std::copy(before[i].begin(), before[i].end(), memory_of(machine.buffers[i]));
  begin_second_run();
  run_grid();
  if (machine.used_atomics) return;  // Their order is the kernel's to leave open.
  for (size_t i = 0; i < after.size(); ++i) {
    const Buffer& buffer = machine.buffers[i];
    const auto first = std::mismatch(after[i].begin(), after[i].end(), memory_of(buffer)).first;
    if (first != after[i].end())
      fault("race: byte %td of %s depends on the order in which threads run",
            first - after[i].begin(), buffer.name.c_str());
  }
}

bool add_shared_buffers() {
  for (const Buffer& key : declared_buffers) {
    const auto [first, last] = shared_buffers.equal_range(key.begin);
    for (auto entry = first; entry != last; ++entry) machine.buffers.push_back(entry->second);
  }
  return machine.buffers.size() > declared_buffers.size();
}

// Such launches alternate between the two orders.
void run_among_peers() {
  static u32 launches = 0;
  machine.second_run = __builtin_parity(++launches);
  run_grid();
}

}  // namespace

std::string format(const char* pattern, ...) {
  va_list arguments;
  va_start(arguments, pattern);
  std::string text = vformat(pattern, arguments);
  va_end(arguments);
  return text;
}

int raise_fault(const std::string& message) {
  raise_error(kFault, message.c_str());
  return -1;
}

void fault(const char* pattern, ...) {
  va_list arguments;
  va_start(arguments, pattern);
  failure = vformat(pattern, arguments);
  va_end(arguments);
  abandon_launch(kFault);
}

void unsupported(const char* what) {
  failure = format("the emulator has no model of %s", what);
  abandon_launch(kUnsupported);
}

int print(const char* pattern, ...) {
  if ((machine.second_run && !machine.has_peers) || machine.printed.size() > kPrintLimit) return 0;
  va_list arguments;
  va_start(arguments, pattern);
  machine.printed += vformat(pattern, arguments);
  va_end(arguments);
  return 0;
}

u64 argument(int index) { return machine.arguments[index].value; }

void copy_argument(int index, void* to, u64 bytes) {
  memcpy(to, reinterpret_cast<const void*>(argument(index)), bytes);
}

int launch(const Kernel& kernel, const void* arguments, int count) {
  const std::lock_guard<std::mutex> lock(launch_mutex);
  static Snapshot before, after;  // Static, as a fault skips destructors.
  if (in_checked_call) (launch_log += kernel.name) += '\n';
  machine.kernel = &kernel;
  machine.arguments = static_cast<const Packed*>(arguments);
  machine.buffers = declared_buffers;
  machine.has_peers = add_shared_buffers();
  failure_kind = nullptr;
  begin_overlap();
  reset_fibers();
  {
    const CrashGuard guard;
    if (sigsetjmp(launch_exit, 1) == 0) {
      configure(count);
      if (machine.has_peers) run_among_peers();
      else run_twice(before, after);
      end_overlap();
    }
  }
  fputs(machine.printed.c_str(), stdout);
  fflush(stdout);
  before.clear();
  after.clear();
  machine = Machine();
  if (failure_kind) raise_error(failure_kind, failure.c_str());
  return failure_kind ? -1 : 0;
}

// Without arguments, a host function begins. Else (name, data, bytes, poison byte or -1): a buffer
// that its kernels may use.
int declare_buffer(const void* arguments, int count) {
  if (count == 0) {
    declared_buffers.clear();
    return 0;
  }
  const Packed* given = static_cast<const Packed*>(arguments);
  Buffer buffer{reinterpret_cast<const char*>(given[0].value), u64(given[1].value),
                u64(given[2].value), false};
  for (const auto& [begin, bytes] : program_inputs)
    buffer.read_only |= buffer.begin - begin < bytes;
  if (given[3].value >= 0) {
    // A workspace that overlaps an earlier one has outlived it.
    auto overlaps = [&](const Buffer& old) {
      return old.begin < buffer.begin + buffer.bytes && buffer.begin < old.begin + old.bytes;
    };
    declared_buffers.erase(
        std::remove_if(declared_buffers.begin(), declared_buffers.end(), overlaps),
        declared_buffers.end());
    std::fill_n(memory_of(buffer), buffer.bytes, u8(given[3].value));
  }
  declared_buffers.push_back(buffer);
  return 0;
}

int refuse_host_access(const void* arguments, int) {
  return raise_fault(reinterpret_cast<const char*>(static_cast<const Packed*>(arguments)->value));
}

// ---- For Python, through ctypes.
#pragma GCC visibility push(default)
extern "C" {

void emu_connect(RaiseError raise) {
  static std::once_flag connected;
  std::call_once(connected, [&] {
    raise_error = raise;
    // A fork waits for the launch under way, whose thread the child would lack.
    const auto release = [] { launch_mutex.unlock(); };
    pthread_atfork([] { launch_mutex.lock(); }, release, release);
  });
}

void emu_begin_call() { in_checked_call = true; }
void emu_protect_input(u64 begin, u64 bytes) { program_inputs.emplace_back(begin, bytes); }

void emu_share(u64 key, u64 begin, u64 bytes) {
  const std::lock_guard<std::mutex> lock(launch_mutex);
  shared_buffers.emplace(key, Buffer{"a buffer shared among ranks", begin, bytes, false});
}

void emu_unshare(u64 key) {
  const std::lock_guard<std::mutex> lock(launch_mutex);
  shared_buffers.erase(key);
}

// Ends a call of a program. Returns the kernels that it launched, one a line.
const char* emu_finish_call() {
  thread_local std::string launched;
  launched = std::move(launch_log);
  launch_log.clear();
  in_checked_call = false;
  program_inputs.clear();
  return launched.c_str();
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace emu
