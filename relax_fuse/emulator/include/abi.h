// What a translated CUDA module may call in the emulator's runtime library.
#pragma once

// Results that are fixed for the life of a CUDA thread, so the compiler may reuse them.
#define EMU_CONST __attribute__((const))

#pragma GCC visibility push(default)
namespace emu {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using s8 = signed char;
using s16 = short;
using s32 = int;
using s64 = long long;

struct Dim {
  u32 x, y, z;
};

// ---- Launching. These take TVM's packed arguments and return 0, or -1 with an error raised.

struct Kernel {
  const char* name;
  void (*body)();
  int parameters;
  // One letter for each launch argument after the parameters. x y z: grid, X Y Z: block,
  // a b c: cluster, s: dynamic shared bytes, -: ignored.
  const char* launch_arguments;
  u32 warp_size;
  u32 shared_limit;
  u32 cluster_limit;
  bool asynchronous;  // Whether shared memory must be watched for copies in flight.
  bool lockstep;      // Whether a warp's lanes go through shared memory in step.
  bool starts_early;  // Whether it is a programmatic dependent launch.
};

int launch(const Kernel& kernel, const void* arguments, int count);
int declare_buffer(const void* arguments, int count);
int refuse_host_access(const void* arguments, int count);
int encode_tensor_map(const void* arguments, int count);
EMU_CONST u64 argument(int index);
void copy_argument(int index, void* to, u64 bytes);

[[noreturn]] void fault(const char* format, ...);
[[noreturn]] void unsupported(const char* what);
int print(const char* format, ...);

// ---- Who is running.

EMU_CONST Dim thread_index();
EMU_CONST Dim block_index();
EMU_CONST Dim block_extent();
EMU_CONST Dim grid_extent();
EMU_CONST Dim cluster_extent();
EMU_CONST u32 lane_id();
EMU_CONST u32 warp_id();
EMU_CONST u32 cluster_rank();

// ---- Memory.

enum class Space { generic, global, shared, cluster };

EMU_CONST void* dynamic_shared();
EMU_CONST void* static_shared(const void* key, u64 bytes, u64 alignment);
u32 shared_address(const void* pointer);
u32 map_to_rank(u32 address, u32 rank);
void* pointer_to(Space space, u64 address);
void load(Space space, u64 address, void* to, u32 bytes);
void store(Space space, u64 address, const void* from, u32 bytes);
void note_atomic();

// ---- Synchronisation.

enum class Shuffle { idx, up, down, bfly };

void barrier_sync(u32 id, u32 threads);  // threads == 0: the whole block.
void barrier_arrive(u32 id, u32 threads);
u32 barrier_count(bool predicate);
void cluster_arrive();
void cluster_wait();
void warp_sync(u64 mask);
u64 active_mask(int site);
u64 ballot(u64 mask, bool predicate);
u64 shuffle(Shuffle mode, u64 mask, u64 value, u32 lane, u32 width);
u32 elect(u64 mask);
void await_prerequisites();
void launch_dependents();
void nap();
u64 nanoseconds();
void set_register_limit(u32 registers, bool increase);

void mbarrier_init(u32 address, u32 count);
void mbarrier_invalidate(u32 address);
void mbarrier_expect(Space space, u32 address, u32 bytes);
u64 mbarrier_arrive(Space space, u32 address, u32 count);
bool mbarrier_test(u32 address, u32 parity);

// ---- Asynchronous copies.

void fence_async_proxy();
void copy_async(u32 to, u64 from, u32 bytes, u32 source_bytes);
void copy_async_commit();
void copy_async_wait(u32 groups_left);
void copy_async_arrive(u32 barrier, bool increment);
void store_async(u32 to, u64 word, u32 barrier);
// `blocks` is a multicast mask, or -1 for the one block that `to` is in.
void tensor_load(u32 to, u64 map, int rank, const s32* corner, u32 barrier, int blocks);
void tensor_store(u64 map, int rank, const s32* corner, u32 from);
void bulk_load(u32 to, u64 from, u32 bytes, u32 barrier, int blocks);
void bulk_store(u64 to, u32 from, u32 bytes);
void bulk_commit();
void bulk_wait(u32 groups_left);

// ---- Numbers.

enum class Format { f32, tf32, f16, bf16, e4m3, e5m2, s8 };
enum class Rounding { rn, rna, rz, rm, rp };

EMU_CONST float decode(Format format, u32 bits);
EMU_CONST u32 encode(Format format, double value, Rounding rounding = Rounding::rn,
                     bool saturate = false);
EMU_CONST double round_to_integral(double value, Rounding rounding);
EMU_CONST u64 to_integer(double value, int bits, bool is_signed);
// These two round to odd, so that narrowing the result rounds only once.
EMU_CONST double sticky_double(u64 value, bool is_signed);
EMU_CONST double sticky_fma(float a, float b, float c);
EMU_CONST double minimum(double a, double b, bool propagate_nan);
EMU_CONST double maximum(double a, double b, bool propagate_nan);
EMU_CONST float fast_sin(float x);
EMU_CONST float fast_cos(float x);
EMU_CONST u32 permute_bytes(u32 a, u32 b, u32 selector);
EMU_CONST u32 logic3(u32 a, u32 b, u32 c, u32 table);

// ---- Tensor cores.

struct WgmmaOperand {
  Format format;
  u64 descriptor;
  const u32* registers;  // Four of them, in place of a descriptor.
  s32 scale;
  bool transposed;
};

void load_matrices(u32 address, u32* registers, int count, bool transposed);
void store_matrices(u32 address, u32* registers, int count, bool transposed);
void mma(Format a_format, Format b_format, int k, const u32* a, const u32* b, float* accumulator);
void wgmma_fence();
// With s8 operands, an accumulator holds the bits of an integer.
// Takes a `float*` for each of the thread's n / 2 accumulators.
void wgmma(const WgmmaOperand& a, const WgmmaOperand& b, bool accumulate, int n, ...);
void wgmma_commit();
void wgmma_wait(u32 groups_left);

}  // namespace emu
#pragma GCC visibility pop

namespace emu {

template <class To, class From>
__attribute__((always_inline)) inline To bit_cast(From value) {
  return __builtin_bit_cast(To, value);
}

}  // namespace emu
