// For any CPU: 128-bit vectors, as the compiler provides them.
#define PADDOCK_REG_BYTES 16
#include "isa/registers.h"
#include "math/number_formats.h"

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

namespace paddock {
namespace {

// A vector takes four registers, and baseline x86 has sixteen.
constexpr int kAccumulators = 3;
constexpr int kTileRows = 3;

inline void settle(RegBits&) {}
inline void add_product(Reg& sum, Reg a, Reg b) { sum = a * b + sum; }
inline Reg scale_and_shift(Reg x, Reg scale, Reg shift) { return x * scale + shift; }
inline RegBits widen_u16(const uint16_t* from) {
  return RegBits{from[0], from[1], from[2], from[3]};
}
inline RegInts widen_i8(const int8_t* from) { return RegInts{from[0], from[1], from[2], from[3]}; }

// from_f16, on four lanes at once.
inline Reg widen_f16(const uint16_t* from) {
  const RegBits halves = widen_u16(from);
  const RegInts size = (RegInts)(halves & 0x7FFF);
  const RegInts small = (RegInts)(__builtin_convertvector(size, Reg) * 0x1p-24f);
  const RegInts normal = (size << 13) + ((127 - 15) << 23);
  const RegInts wide = size < 0x400 ? small : size < 0x7C00 ? normal : normal | 0x7F800000;
  return (Reg)((RegBits)wide | (halves & 0x8000) << 16);
}

inline void narrow_f16(uint16_t* to, Reg value) {
  for (int i = 0; i < 4; ++i) to[i] = to_f16(value[i]);
}

inline RegBits look_up(RegBits table, RegBits indices) {
  using Bytes = uint8_t __attribute__((vector_size(16)));
  Bytes found;
  _Pragma("GCC unroll 1") for (int i = 0; i < 16; ++i) found[i] =
      ((Bytes)table)[((Bytes)indices)[i]];
  return (RegBits)found;
}

inline RegBits multiply_words(RegBits a, RegBits b) {
#if defined(__SSE2__)
  return (RegBits)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
  const auto high = [](RegBits words) { return (RegInts)words >> 16; };
  return (RegBits)(high(a) * high(b) + high(a << 16) * high(b << 16));
#endif
}

}  // namespace
}  // namespace paddock

#include "math/all.h"

namespace paddock {

constinit const KernelSet kPortable = with_attention<WordLevels<multiply_words>>(
    kKernelSet<WordDot<multiply_words>, WordDot<multiply_words>>);

}  // namespace paddock
