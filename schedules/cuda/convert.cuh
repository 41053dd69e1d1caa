// Casts, and arithmetic on halves two at a time.
//
// Floats round to nearest even. A finite value beyond fp8's range saturates. A float becomes an
// integer by truncating and saturating, and NaN becomes zero.

#pragma once

#include "cuda/scalar.cuh"

namespace rf {

// The bits of a float with the given field widths, for where no instruction converts to it.
template <int Exponent, int Mantissa> RF_INLINE u32 round_magnitude(f32 x) {
  constexpr int bias = (1 << (Exponent - 1)) - 1, dropped = 23 - Mantissa;
  const u32 bits = to_bits(abs(x));
  if (bits < u32(128 - bias) << 23) {
    // Adding a power of two whose last place is the least subnormal does the rounding.
    const f32 anchor = from_bits<f32>(u32(128 - bias + dropped) << 23);
    return to_bits(add(abs(x), anchor)) - to_bits(anchor);
  }
  const u32 half_to_even = (1 << (dropped - 1)) - 1 + (bits >> dropped & 1);
  return (bits + half_to_even - (u32(127 - bias) << 23)) >> dropped;
}

RF_INLINE f32 widen(f16 x) {
  f32 wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}
RF_INLINE f32 widen(bf16 x) { return from_bits<f32>(u32(x.bits) << 16); }
RF_INLINE f32 widen(e5m2 x) { return widen(f16{u16(x.bits << 8)}); }
RF_INLINE f32 widen(e4m3 x) {
#if __CUDA_ARCH__ >= 890
  u32 both;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(both) : "h"(u16(x.bits)));
  return widen(f16{u16(both)});
#else
  const u16 magnitude = (x.bits & 0x7f) == 0x7f ? 0x7fff : (x.bits & 0x7f) << 7;
  return mul(widen(f16{u16((x.bits & 0x80) << 8 | magnitude)}), 256.0f);
#endif
}

// Two narrow values in one register, the first in the low bits.
template <class T> struct Two {
  u32 bits;
  RF_INLINE T first() const { return T{Bits<T>(bits)}; }
  RF_INLINE T second() const { return T{Bits<T>(bits >> 8 * sizeof(T))}; }
};
template <class T> RF_INLINE Two<T> two(T first, T second) {
  return {u32(first.bits) | u32(second.bits) << 8 * sizeof(T)};
}
template <class T> RF_INLINE void split(Two<T> both, T& first, T& second) {
  first = both.first();
  second = both.second();
}

template <class T> RF_INLINE T narrow_in_software(f32 x) {
  const u32 sign = to_bits(x) >> 31 << (8 * sizeof(T) - 1);
  if constexpr (is_same<T, f16>) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return {bits};
  } else if constexpr (is_same<T, bf16>) {
    return {u16(ne(x, x) ? 0x7fff : sign | round_magnitude<8, 7>(x))};
  } else if constexpr (is_same<T, e4m3>) {
    return {u8(ne(x, x) ? 0x7f : sign | min(round_magnitude<4, 3>(x), 0x7eu))};
  } else {
    const u32 largest = to_bits(abs(x)) == 0x7f800000 ? 0x7c : 0x7b;
    return {u8(ne(x, x) ? 0x7f : sign | min(round_magnitude<5, 2>(x), largest))};
  }
}

template <class T> RF_INLINE Two<T> narrow(f32 first, f32 second) {
  Two<T> both;
  if constexpr (is_same<T, f16> && __CUDA_ARCH__ >= 800) {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(both.bits) : "f"(first), "f"(second));
  } else if constexpr (is_same<T, bf16> && __CUDA_ARCH__ >= 800) {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(both.bits) : "f"(first), "f"(second));
  } else if constexpr (is_same<T, e4m3> && __CUDA_ARCH__ >= 890) {
    u16 bits;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(bits) : "f"(first), "f"(second));
    both.bits = bits;
  } else {
    both = two(narrow_in_software<T>(first), narrow_in_software<T>(second));
  }
  return both;
}

template <class To, class From> RF_INLINE To cast(From x) {
  if constexpr (is_same<To, From>) {
    return x;
  } else if constexpr (is_narrow<From>) {
    return cast<To>(widen(x));
  } else if constexpr (is_narrow<To>) {
    return narrow<To>(cast<f32>(x), 0.0f).first();
  } else if constexpr (is_same<To, bool>) {
    return ne(x, From(0));
  } else if constexpr (is_same<To, f64> && is_same<From, f32>) {
    f64 wide;
    asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(x));
    return wide;
  } else if constexpr (is_same<To, f32> && is_same<From, f64>) {
    f32 rounded;
    asm("cvt.rn.f32.f64 %0, %1;" : "=f"(rounded) : "d"(x));
    return rounded;
  } else if constexpr (is_float<From>) {
    constexpr To highest = To(Bits<To>(-1) >> is_signed<To>), lowest = To(~highest);
    return x != x ? To(0) : x >= From(highest) ? highest : x <= From(lowest) ? lowest : To(x);
  } else {
    return To(x);
  }
}

template <class T> RF_INLINE Two<T> add(Two<T> a, Two<T> b) {
  if constexpr (is_same<T, f16> && __CUDA_ARCH__ >= 530)
    asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a.bits) : "r"(b.bits));
  else if constexpr (is_same<T, bf16> && __CUDA_ARCH__ >= 900)
    asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(a.bits) : "r"(b.bits));
  else
    a = narrow<T>(add(widen(a.first()), widen(b.first())),
                  add(widen(a.second()), widen(b.second())));
  return a;
}
template <class T> RF_INLINE Two<T> mul(Two<T> a, Two<T> b) {
  if constexpr (is_same<T, f16> && __CUDA_ARCH__ >= 530)
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a.bits) : "r"(b.bits));
  else if constexpr (is_same<T, bf16> && __CUDA_ARCH__ >= 900)
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a.bits) : "r"(b.bits));
  else
    a = narrow<T>(mul(widen(a.first()), widen(b.first())),
                  mul(widen(a.second()), widen(b.second())));
  return a;
}
template <class T> RF_INLINE Two<T> sub(Two<T> a, Two<T> b) {
  return add(a, Two<T>{b.bits ^ 0x80008000});
}

// Two integers below 128 as halves, less Bias.
// Put in a mantissa, they need no conversion instruction.
template <class T, int Bias> RF_INLINE Two<T> from_fields(u32 fields, u32 mask) {
  constexpr u32 kUnitLastPlace = is_same<T, f16> ? 0x64006400 : 0x43004300;
  return sub(Two<T>{blend(mask, fields, kUnitLastPlace)}, Two<T>{kUnitLastPlace + Bias * 0x10001});
}
template <class T, int Bias> RF_INLINE Two<T> from_small(u32 first, u32 second) {
  return from_fields<T, Bias>(first | second << 16, 0x007f007f);
}
RF_INLINE u32 word_of(u8 a, u8 b, u8 c, u8 d) { return a | b << 8 | c << 16 | u32(d) << 24; }
// The two nibbles of the byte at `shift`.
template <class T, int Bias, class Word> RF_INLINE Two<T> from_nibbles(Word word, int shift) {
  if constexpr (sizeof(Word) == 4)
    return from_fields<T, Bias>(__byte_perm(word, u32(word) >> 4, 0x0400 + shift / 8 * 0x0101),
                                0x000f000f);
  else return from_fields<T, Bias>(u8(word >> shift) * 0x1001, 0x000f000f);
}
// The two bytes of `word` from byte `first`, as halves.
template <class T, class Byte> RF_INLINE Two<T> from_bytes(u32 word, int first) {
  const u32 selector = 0x4140 + first * 0x0101, flip = 0x80808080;
  if constexpr (is_same<T, f16>) {
    const u32 biased = __byte_perm(is_signed<Byte> ? word ^ flip : word, 0x64, selector);
    return sub(Two<T>{biased}, Two<T>{is_signed<Byte> ? 0x64806480u : 0x64006400u});
  } else {
    // A mantissa holds only seven bits. The eighth turns a bias of 128 into one of 256.
    const u32 bytes = __byte_perm(is_signed<Byte> ? word : word ^ flip, 0, selector);
    const Two<T> centred = add(Two<T>{blend(0x007f007f, bytes, 0x43004300)},
                               Two<T>{blend(0x00800080, bytes, 0xc300c300)});
    return is_signed<Byte> ? centred : add(centred, Two<T>{0x43004300});
  }
}

#define RF_DEFINE_ONE_HALF(name)                                                  \
  RF_INLINE f16 name(f16 a, f16 b) { return name(two(a, a), two(b, b)).first(); } \
  RF_INLINE bf16 name(bf16 a, bf16 b) { return name(two(a, a), two(b, b)).first(); }
RF_DEFINE_ONE_HALF(add)
RF_DEFINE_ONE_HALF(sub)
RF_DEFINE_ONE_HALF(mul)

}  // namespace rf
