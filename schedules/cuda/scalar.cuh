// Scalar types and operations. Each operation rounds once, to its own type.
//
// TVM compiles with --use_fast_math, which fuses a * b + c, flushes subnormals and swaps in rough
// sines and powers. So float32 arithmetic is spelled in PTX, which the flag cannot touch, and
// library functions are called by the libdevice names that it does not redirect.

#pragma once

#define RF_INLINE __device__ __forceinline__
// clang-format off
#define RF_EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)
#define RF_EACH_PAIR(i, count) _Pragma("unroll") for (int i = 0; i < (count); i += 2)

#define RF_LIBRARY_FUNCTIONS(unary, binary)                                              \
  unary(exp) unary(exp2) unary(exp10) unary(log) unary(log2) unary(log10) unary(log1p)   \
  unary(sin) unary(cos) unary(tan) unary(asin) unary(acos) unary(atan) unary(erf)        \
  unary(sinh) unary(cosh) unary(tanh) unary(asinh) unary(acosh) unary(atanh)             \
  unary(erfc) unary(lgamma) binary(pow) binary(atan2) binary(hypot) binary(fmod)
// clang-format on
#define RF_DECLARE_UNARY(name) extern "C" __device__ float __nv_##name##f(float);
#define RF_DECLARE_BINARY(name) extern "C" __device__ float __nv_##name##f(float, float);
RF_LIBRARY_FUNCTIONS(RF_DECLARE_UNARY, RF_DECLARE_BINARY)

namespace rf {

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;
struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};
struct e4m3 {
  u8 bits;
};
struct e5m2 {
  u8 bits;
};

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;
template <class T> constexpr bool is_float = is_same<T, f32> || is_same<T, f64>;
template <class T> constexpr bool is_signed = T(-1) < T(0);
template <class T>
constexpr bool is_narrow =
    is_same<T, f16> || is_same<T, bf16> || is_same<T, e4m3> || is_same<T, e5m2>;

// The type in which tensor cores add up products of T.
template <class T> struct SumOf {
  using type = f32;
};
template <> struct SumOf<i8> {
  using type = i32;
};
template <class T> using Accumulator = typename SumOf<T>::type;

template <int Bytes> struct Unsigned;
template <> struct Unsigned<1> {
  using type = u8;
};
template <> struct Unsigned<2> {
  using type = u16;
};
template <> struct Unsigned<4> {
  using type = u32;
};
template <> struct Unsigned<8> {
  using type = u64;
};
template <class T> using Bits = typename Unsigned<sizeof(T)>::type;

template <class T> RF_INLINE Bits<T> to_bits(T x) {
  if constexpr (is_narrow<T>) return x.bits;
  else if constexpr (is_same<T, f32>) return __float_as_uint(x);
  else if constexpr (is_same<T, f64>) return __double_as_longlong(x);
  else return x;
}
template <class T> RF_INLINE T from_bits(Bits<T> bits) {
  if constexpr (is_narrow<T>) return T{bits};
  else if constexpr (is_same<T, f32>) return __uint_as_float(bits);
  else if constexpr (is_same<T, f64>) return __longlong_as_double(bits);
  else return T(bits);
}
template <class From, class To> RF_INLINE To reinterpret(From x, To) {
  return from_bits<To>(to_bits(x));
}

// The bits of `ones` where `mask` is set, and of `zeros` elsewhere, in one instruction.
RF_INLINE u32 blend(u32 mask, u32 ones, u32 zeros) {
  asm("lop3.b32 %0, %0, %1, %2, 0xca;" : "+r"(mask) : "r"(ones), "r"(zeros));
  return mask;
}

// Integers. They wrap on overflow, and division by zero gives zero.

template <class T> using Wrapping = decltype(Bits<T>() + 0u);
template <class T> RF_INLINE T add(T a, T b) { return T(Wrapping<T>(a) + Wrapping<T>(b)); }
template <class T> RF_INLINE T sub(T a, T b) { return T(Wrapping<T>(a) - Wrapping<T>(b)); }
template <class T> RF_INLINE T mul(T a, T b) { return T(Wrapping<T>(a) * Wrapping<T>(b)); }
template <class T> RF_INLINE T div(T a, T b) {
  return b == 0 ? T(0) : is_signed<T> && b == T(-1) ? sub(T(0), a) : T(a / b);
}
template <class T> RF_INLINE T mod(T a, T b) {
  return b == 0 || (is_signed<T> && b == T(-1)) ? T(0) : T(a % b);
}
template <class T> RF_INLINE bool rounded_up(T a, T b) {
  return mod(a, b) != 0 && (a < T(0)) != (b < T(0));
}
template <class T> RF_INLINE T floor_div(T a, T b) { return sub(div(a, b), T(rounded_up(a, b))); }
template <class T> RF_INLINE T floor_mod(T a, T b) {
  return add(mod(a, b), rounded_up(a, b) ? b : T(0));
}
template <class T> RF_INLINE T pow(T base, T exponent) {
  if (exponent < T(0) && base != 1 && base != T(-1)) return 0;
  T power = 1;
  for (Bits<T> rest = exponent; rest; rest >>= 1, base = mul(base, base))
    if (rest & 1) power = mul(power, base);
  return power;
}
template <class T> RF_INLINE T abs(T a) { return a < T(0) ? sub(T(0), a) : a; }
template <class T> RF_INLINE T bit_and(T a, T b) { return a & b; }
template <class T> RF_INLINE T bit_or(T a, T b) { return a | b; }
template <class T> RF_INLINE T bit_xor(T a, T b) { return a ^ b; }
template <class T> RF_INLINE T bit_not(T a) { return ~a; }
template <class T> RF_INLINE T shift_left(T a, T by) {
  return Bits<T>(by) < 8 * sizeof(T) ? T(Wrapping<T>(a) << by) : T(0);
}
template <class T> RF_INLINE T shift_right(T a, T by) {
  return Bits<T>(by) < 8 * sizeof(T) ? T(a >> by) : a < T(0) ? T(-1) : T(0);
}

// Any type that C++ compares rightly. A NaN wins both the minimum and the maximum.

template <class T> RF_INLINE T min(T a, T b) { return a < b || a != a ? a : b; }
template <class T> RF_INLINE T max(T a, T b) { return a > b || a != a ? a : b; }
template <class T> RF_INLINE bool eq(T a, T b) { return a == b; }
template <class T> RF_INLINE bool ne(T a, T b) { return a != b; }
template <class T> RF_INLINE bool lt(T a, T b) { return a < b; }
template <class T> RF_INLINE bool le(T a, T b) { return a <= b; }
template <class T> RF_INLINE T select(bool condition, T a, T b) { return condition ? a : b; }
RF_INLINE bool logical_and(bool a, bool b) { return a & b; }
RF_INLINE bool logical_or(bool a, bool b) { return a | b; }
RF_INLINE bool logical_not(bool a) { return !a; }

// float32.

RF_INLINE f32 add(f32 a, f32 b) {
  asm("add.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
RF_INLINE f32 sub(f32 a, f32 b) {
  asm("sub.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
RF_INLINE f32 mul(f32 a, f32 b) {
  asm("mul.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
RF_INLINE f32 div(f32 a, f32 b) {
  asm("div.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
RF_INLINE f32 fma(f32 a, f32 b, f32 c) {
  asm("fma.rn.f32 %0, %1, %2, %0;" : "+f"(c) : "f"(a), "f"(b));
  return c;
}
RF_INLINE f32 sqrt(f32 a) {
  asm("sqrt.rn.f32 %0, %0;" : "+f"(a));
  return a;
}
RF_INLINE f32 rsqrt(f32 a) {
  asm("rsqrt.approx.f32 %0, %0;" : "+f"(a));
  return a;
}
RF_INLINE f32 abs(f32 a) {
  asm("abs.f32 %0, %0;" : "+f"(a));
  return a;
}
RF_INLINE f32 floor(f32 a) {
  asm("cvt.rmi.f32.f32 %0, %0;" : "+f"(a));
  return a;
}
RF_INLINE f32 ceil(f32 a) {
  asm("cvt.rpi.f32.f32 %0, %0;" : "+f"(a));
  return a;
}
RF_INLINE f32 trunc(f32 a) {
  asm("cvt.rzi.f32.f32 %0, %0;" : "+f"(a));
  return a;
}
RF_INLINE f32 nearbyint(f32 a) {
  asm("cvt.rni.f32.f32 %0, %0;" : "+f"(a));
  return a;
}
RF_INLINE f32 copysign(f32 a, f32 sign) {
  return from_bits<f32>(blend(0x80000000, to_bits(sign), to_bits(a)));
}
RF_INLINE bool eq(f32 a, f32 b) {
  u32 holds;
  asm("{ .reg .pred p; setp.eq.f32 p, %1, %2; selp.u32 %0, 1, 0, p; }"
      : "=r"(holds)
      : "f"(a), "f"(b));
  return holds;
}
RF_INLINE bool lt(f32 a, f32 b) {
  u32 holds;
  asm("{ .reg .pred p; setp.lt.f32 p, %1, %2; selp.u32 %0, 1, 0, p; }"
      : "=r"(holds)
      : "f"(a), "f"(b));
  return holds;
}
RF_INLINE bool le(f32 a, f32 b) {
  u32 holds;
  asm("{ .reg .pred p; setp.le.f32 p, %1, %2; selp.u32 %0, 1, 0, p; }"
      : "=r"(holds)
      : "f"(a), "f"(b));
  return holds;
}
RF_INLINE bool ne(f32 a, f32 b) { return !eq(a, b); }
#if __CUDA_ARCH__ >= 800
RF_INLINE f32 min(f32 a, f32 b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
RF_INLINE f32 max(f32 a, f32 b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

// float64, which fast math leaves alone but for fusing a * b + c.

RF_INLINE f64 add(f64 a, f64 b) { return __dadd_rn(a, b); }
RF_INLINE f64 sub(f64 a, f64 b) { return __dsub_rn(a, b); }
RF_INLINE f64 mul(f64 a, f64 b) { return __dmul_rn(a, b); }
RF_INLINE f64 div(f64 a, f64 b) { return a / b; }
RF_INLINE f64 fma(f64 a, f64 b, f64 c) { return ::fma(a, b, c); }
RF_INLINE f64 sqrt(f64 a) { return ::sqrt(a); }
RF_INLINE f64 rsqrt(f64 a) { return 1 / ::sqrt(a); }
RF_INLINE f64 abs(f64 a) { return ::fabs(a); }
RF_INLINE f64 floor(f64 a) { return ::floor(a); }
RF_INLINE f64 ceil(f64 a) { return ::ceil(a); }
RF_INLINE f64 trunc(f64 a) { return ::trunc(a); }
RF_INLINE f64 nearbyint(f64 a) { return ::nearbyint(a); }
RF_INLINE f64 copysign(f64 a, f64 sign) { return ::copysign(a, sign); }

#define RF_DEFINE_UNARY(name)                             \
  RF_INLINE f32 name(f32 a) { return __nv_##name##f(a); } \
  RF_INLINE f64 name(f64 a) { return ::name(a); }
#define RF_DEFINE_BINARY(name)                                      \
  RF_INLINE f32 name(f32 a, f32 b) { return __nv_##name##f(a, b); } \
  RF_INLINE f64 name(f64 a, f64 b) { return ::name(a, b); }
RF_LIBRARY_FUNCTIONS(RF_DEFINE_UNARY, RF_DEFINE_BINARY)

RF_INLINE f32 mod(f32 a, f32 b) { return fmod(a, b); }
RF_INLINE f64 mod(f64 a, f64 b) { return fmod(a, b); }

// NumPy's pair. Both start from the exact remainder, as a rounded quotient may be off by many.
template <class T> RF_INLINE bool is_past_floor(T rest, T b) {
  return ne(rest, T(0)) && lt(rest, T(0)) != lt(b, T(0));
}
template <class T> RF_INLINE T floored_remainder(T a, T b) {
  const T rest = mod(a, b);
  return eq(rest, T(0)) ? copysign(rest, b) : is_past_floor(rest, b) ? add(rest, b) : rest;
}
template <class T> RF_INLINE T floored_quotient(T a, T b) {
  const T rest = mod(a, b), plain = div(a, b);
  const T nearly = sub(div(sub(a, rest), b), T(is_past_floor(rest, b))), below = floor(nearly);
  const T whole = lt(T(0.5), sub(nearly, below)) ? add(below, T(1)) : below;
  return eq(b, T(0)) ? plain : copysign(whole, plain);
}
RF_INLINE f32 floor_mod(f32 a, f32 b) { return floored_remainder(a, b); }
RF_INLINE f64 floor_mod(f64 a, f64 b) { return floored_remainder(a, b); }
RF_INLINE f32 floor_div(f32 a, f32 b) { return floored_quotient(a, b); }
RF_INLINE f64 floor_div(f64 a, f64 b) { return floored_quotient(a, b); }

RF_INLINE f64 sigmoid(f64 x) { return 1 / (1 + ::exp(-x)); }
RF_INLINE f32 sigmoid(f32 x) {
  x = add(1.0f, exp(mul(x, -1.0f)));
  asm("rcp.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// For results that are rounded to a half or to fp8: all are within one unit in its last place.

constexpr f32 kLog2e = 1.4426950408889634f;
RF_INLINE f32 exp2_normal(f32 a) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(a));
  return a;
}
RF_INLINE f32 reciprocal_normal(f32 a) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(a));
  return a;
}
RF_INLINE f32 div_approx(f32 a, f32 b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
// Exact wherever the quotient is a float, so the mean of equal numbers is that number. div.rn would
// call a slow path, whose registers cost a row kernel a third of its warps.
RF_INLINE f32 div_by_count(f32 sum, f32 count) {
  const f32 share = reciprocal_normal(count), nearly = mul(sum, share);
  const f32 rest = fma(-nearly, count, sum);
  return eq(rest, rest) ? fma(rest, share, nearly) : nearly;
}
RF_INLINE f32 exp_approx(f32 x) {
  x = mul(x, kLog2e);
  asm("ex2.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
RF_INLINE f32 sigmoid_approx(f32 x) {
  // Scaled by 2^-10 throughout, so that results too small for a normal float survive.
  const f32 scale = 0.0009765625f;
  return mul(reciprocal_normal(add(exp2_normal(fma(x, -kLog2e, -10.0f)), scale)), scale);
}
// A summand is good to add a constant to. On its own it loses the digits of a result near zero.
RF_INLINE f32 tanh_summand(f32 x) {
  return fma(reciprocal_normal(add(exp2_normal(mul(x, 2 * kLog2e)), 1.0f)), -2.0f, 1.0f);
}
RF_INLINE f32 tanh_approx(f32 x) { return lt(abs(x), 0.0078125f) ? x : tanh_summand(x); }
RF_INLINE f32 erf_summand(f32 x) {
  // A minimax fit of log2(erfc(a)) / a, weighted so that both erf and 1 - erf keep 11 bits.
  const f32 a = abs(x);
  f32 fit = fma(a, -0.002128444379195571f, 0.025668587535619736f);
  fit = fma(fit, a, -0.14264702796936035f);
  fit = fma(fit, a, -0.9215273857116699f);
  fit = fma(fit, a, -1.627708911895752f);
  return copysign(sub(1.0f, exp2_normal(mul(fit, a))), x);
}
RF_INLINE f32 erf_approx(f32 x) {
  return lt(abs(x), 0.0078125f) ? mul(x, 1.1283791670955126f) : erf_summand(x);
}

}  // namespace rf
