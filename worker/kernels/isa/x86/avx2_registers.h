// What math/ needs from AVX2, with FMA and F16C.
#pragma once

#include <immintrin.h>

#define PADDOCK_REG_BYTES 32
#include "isa/registers.h"

namespace paddock {
namespace {

// Twelve of the sixteen registers hold sums; the rest hold weights, an input and a mask.
constexpr int kAccumulators = 6;
constexpr int kTileRows = 6;

inline void settle(RegBits& value) { asm volatile("" : "+x"(value)); }
inline void add_product(Reg& sum, Reg a, Reg b) {
  // Given the intrinsic, GCC picks forms that overwrite an operand, and then copies and spills.
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
}

inline Reg scale_and_shift(Reg x, Reg scale, Reg shift) { return _mm256_fmadd_ps(x, scale, shift); }
inline RegBits widen_u16(const uint16_t* from) {
  return (RegBits)_mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}
inline RegInts widen_i8(const int8_t* from) {
  return (RegInts)_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from)));
}
inline RegBits look_up(RegBits table, RegBits indices) {
  return (RegBits)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
}
inline Reg widen_f16(const uint16_t* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}
inline void narrow_f16(uint16_t* to, Reg value) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                   _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace
}  // namespace paddock
