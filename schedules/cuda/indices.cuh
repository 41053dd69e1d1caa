// Index arithmetic, and indices that come from data.

#pragma once

#include "cuda/scalar.cuh"

extern "C" __device__ void __assertfail(const char* message, const char* file, unsigned line,
                                        const char* function, unsigned long char_size);

namespace rf {

// Division of a non-negative index. A symbolic divisor may be zero where nothing is read.
template <class T> RF_INLINE T quotient(T a, T b) { return T(Bits<T>(a) / Bits<T>(max(b, T(1)))); }
template <class T> RF_INLINE T remainder(T a, T b) { return T(Bits<T>(a) % Bits<T>(max(b, T(1)))); }

// A negative index wraps once. Checked or not, it then clamps, so no access waits for its check.
template <class T> RF_INLINE T wrap_and_clamp(T index, T extent) {
  return max(min(index < 0 ? T(index + extent) : index, T(extent - 1)), T(0));
}

RF_INLINE char* append(char* end, const char* text) {
  while (*text) *end++ = *text++;
  return end;
}
RF_INLINE char* append(char* end, i64 number) {
  if (number < 0) *end++ = '-';
  const u64 size = number < 0 ? -u64(number) : number;
  for (u64 rest = size; rest >= 10; rest /= 10) ++end;
  char* digit = end;
  for (u64 rest = size; *digit = char('0' + rest % 10), rest >= 10; rest /= 10) --digit;
  return end + 1;
}

// A failed assertion, as in PyTorch: it prints to stderr and ends the CUDA context.
// It needs no stack frame, as printf would, and never returns, so callers save no registers.
[[noreturn]] __device__ __noinline__ inline void stop_at_index(const char* op, i64 index, i64 extent) {
  static char message[96];
#if defined(__NVCC__) || defined(__CUDACC_RTC__)  // The emulator stops at the first thread.
  static u32 is_reported;
  if (atomicExch(&is_reported, 1u)) asm volatile("exit;");
#endif
  char* end = append(append(message, "index "), index);
  *append(append(end, " is out of range for an axis of "), extent) = 0;
  __assertfail(message, "relax-fuse", 0, op, 1);
  __builtin_unreachable();
}

template <class T> RF_INLINE void check_index(const char* op, T index, T extent, bool is_used) {
  if (__builtin_expect(is_used && (index < -extent || index >= extent), 0))
    stop_at_index(op, index, extent);
}

// For TIR that is not lifted, and so has no emitter to put the check aside.
RF_INLINE i64 checked_index(const char* op, i64 index, i64 extent, bool is_checked) {
  check_index(op, index, extent, is_checked);
  return wrap_and_clamp(index, extent);
}

// `value` does not depend on `index`, which is computed only to be checked.
template <class T> RF_INLINE T after_lookup(i64 index, T value) { return value; }

// `value` is known to be zero wherever `condition` fails.
template <class T> RF_INLINE T zero_unless(bool condition, T value) { return value; }

}  // namespace rf
