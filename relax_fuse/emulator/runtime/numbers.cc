// Floating-point formats and the scalar instructions that are too long to inline.
#include "machine.h"

namespace emu {
namespace {

struct Encoding {
  int exponent_bits, fraction_bits;
  u32 largest;
};

Encoding encoding_of(Format format) {
  switch (format) {
    case Format::f16: return {5, 10, 0x7bff};
    case Format::bf16: return {8, 7, 0x7f7f};
    case Format::e4m3: return {4, 3, 0x7e};
    case Format::e5m2: return {5, 2, 0x7b};
    case Format::tf32: return {8, 10, 0x3fbff};
    default: return {8, 23, 0x7f7fffff};
  }
}

u32 encode_magnitude(Encoding to, double magnitude, Rounding rounding, bool away, bool saturate) {
  if (std::isinf(magnitude)) return to.largest + !saturate;
  if (magnitude == 0) return 0;
  const u64 bits = bit_cast<u64>(magnitude);
  const int exponent = int(bits >> 52) - 1023, smallest = 2 - (1 << (to.exponent_bits - 1));
  const u64 significand = (bits & ((1ull << 52) - 1)) | 1ull << 52;
  const int dropped = std::min(63, 52 - to.fraction_bits + std::max(0, smallest - exponent));
  const u64 rest = significand & ((1ull << dropped) - 1), half = 1ull << (dropped - 1);
  u64 code = (u64(std::max(0, exponent - smallest)) << to.fraction_bits) + (significand >> dropped);
  const bool nearest = rounding == Rounding::rn || rounding == Rounding::rna;
  if (nearest) code += rest > half || (rest == half && (rounding == Rounding::rna || code & 1));
  else code += away && rest;
  return code <= to.largest ? code : to.largest + (!saturate && (nearest || away));
}

// The hardware scales the angle to turns in single precision, which ruins large arguments.
double reduced_angle(float x) {
  const double scaled = double(x) * 0.159154937f;
  const float turns = decode(Format::f32, encode(Format::f32, scaled, Rounding::rz));
  return (turns - std::rint(turns)) * 6.283185307179586;
}

}  // namespace

float decode(Format format, u32 bits) {
  switch (format) {
    case Format::f32: return bit_cast<float>(bits);
    case Format::s8: return static_cast<signed char>(bits);
    case Format::tf32: return bit_cast<float>(bits & ~0x1fffu);
    case Format::bf16: return bit_cast<float>(bits << 16);
    case Format::e5m2: return decode(Format::f16, bits << 8);
    case Format::e4m3:
      if ((bits & 0x7f) == 0x7f) return bit_cast<float>(0x7fffffffu);
      return 256 * decode(Format::f16, (bits & 0x80) << 8 | (bits & 0x7f) << 7);
    default: break;
  }
  const u32 magnitude = bits & 0x7fff;
  if (magnitude > 0x7c00) return bit_cast<float>(0x7fffffffu);
  const float value = magnitude == 0x7c00 ? INFINITY
                      : magnitude < 0x400 ? magnitude * 0x1p-24f
                                          : bit_cast<float>((magnitude << 13) + (112u << 23));
  return bit_cast<float>(bit_cast<u32>(value) | (bits & 0x8000) << 16);
}

u32 encode(Format format, double value, Rounding rounding, bool saturate) {
  const Encoding to = encoding_of(format);
  const u32 sign = 1u << (to.exponent_bits + to.fraction_bits);
  const bool negative = std::signbit(value);
  const bool away = rounding == (negative ? Rounding::rm : Rounding::rp);
  u32 code = sign - 1;
  if (!std::isnan(value))
    code = encode_magnitude(to, std::fabs(value), rounding, away, saturate) | (negative ? sign : 0);
  return format == Format::tf32 ? code << 13 : code;
}

double round_to_integral(double value, Rounding rounding) {
  switch (rounding) {
    case Rounding::rz: return std::trunc(value);
    case Rounding::rm: return std::floor(value);
    case Rounding::rp: return std::ceil(value);
    default: return std::rint(value);
  }
}

u64 to_integer(double value, int bits, bool is_signed) {
  if (std::isnan(value)) return bits == 64 ? 1ull << 63 : 0;
  const u64 largest = ~0ull >> (64 - bits + is_signed);
  const double limit = std::ldexp(1.0, bits - is_signed);
  if (value >= limit) return largest;
  if (!is_signed) return value > 0 ? u64(value) : 0;
  return value <= -limit ? ~largest : u64(s64(value));
}

double sticky_double(u64 value, bool is_signed) {
  if (is_signed && s64(value) < 0) return -sticky_double(-value, false);
  return value >> 53 && value & 0x7ff ? double((value & ~0x7ffull) | 0x800) : double(value);
}

double sticky_fma(float a, float b, float c) {
  const double product = double(a) * b, sum = product + c, from_c = sum - product;
  const double error = (product - (sum - from_c)) + (c - from_c);
  if (!std::isfinite(sum) || error == 0 || bit_cast<u64>(sum) & 1) return sum;
  return std::nextafter(sum, error * INFINITY);
}

double minimum(double a, double b, bool propagate_nan) {
  if (std::isnan(a)) return propagate_nan ? a : b;
  if (std::isnan(b)) return propagate_nan ? b : a;
  return a < b || (a == b && std::signbit(a)) ? a : b;
}

double maximum(double a, double b, bool propagate_nan) { return -minimum(-a, -b, propagate_nan); }

float fast_sin(float x) { return std::sin(reduced_angle(x)); }
float fast_cos(float x) { return std::cos(reduced_angle(x)); }

u32 permute_bytes(u32 a, u32 b, u32 selector) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const u8 byte = (u64(b) << 32 | a) >> 8 * (selector & 7);
    result |= u32(selector & 8 ? u8(s8(byte) >> 7) : byte) << 8 * i;
  }
  return result;
}

u32 logic3(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
  for (int row = 0; row < 8; ++row)
    if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  return result;
}

// libdevice's full-precision routines, which a kernel reaches by declaring them.
#define EMU_LIBDEVICE_1(name)                                     \
  double __nv_##name(double x) { return ::name(x); }              \
  float __nv_##name##f(float x) { return ::name(double(x)); }
#define EMU_LIBDEVICE_2(name)                                     \
  double __nv_##name(double x, double y) { return ::name(x, y); } \
  float __nv_##name##f(float x, float y) { return ::name(double(x), double(y)); }

#pragma GCC visibility push(default)
extern "C" {
EMU_LIBDEVICE_1(exp) EMU_LIBDEVICE_1(exp2) EMU_LIBDEVICE_1(exp10) EMU_LIBDEVICE_1(expm1)
EMU_LIBDEVICE_1(log) EMU_LIBDEVICE_1(log2) EMU_LIBDEVICE_1(log10) EMU_LIBDEVICE_1(log1p)
EMU_LIBDEVICE_1(sin) EMU_LIBDEVICE_1(cos) EMU_LIBDEVICE_1(tan)
EMU_LIBDEVICE_1(asin) EMU_LIBDEVICE_1(acos) EMU_LIBDEVICE_1(atan)
EMU_LIBDEVICE_1(sinh) EMU_LIBDEVICE_1(cosh) EMU_LIBDEVICE_1(tanh)
EMU_LIBDEVICE_1(asinh) EMU_LIBDEVICE_1(acosh) EMU_LIBDEVICE_1(atanh)
EMU_LIBDEVICE_1(sqrt) EMU_LIBDEVICE_1(cbrt) EMU_LIBDEVICE_1(erf) EMU_LIBDEVICE_1(erfc)
double __nv_lgamma(double x) { return ::lgamma(x); }
// On a GPU, under TVM's flags, it takes a subnormal for zero.
float __nv_lgammaf(float x) { return ::lgamma(::fabs(x) < 0x1p-126f ? 0.0 : double(x)); }
EMU_LIBDEVICE_2(pow) EMU_LIBDEVICE_2(atan2) EMU_LIBDEVICE_2(hypot) EMU_LIBDEVICE_2(fmod)
}
#pragma GCC visibility pop

}  // namespace emu
