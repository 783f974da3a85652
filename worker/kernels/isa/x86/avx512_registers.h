// What math/ needs from AVX-512.
#pragma once

#include <immintrin.h>

#define PADDOCK_REG_BYTES 64
#include "isa/registers.h"

namespace paddock {
namespace {

// Six rows by four vectors leave eight of the 32 registers for weights and inputs.
constexpr int kAccumulators = 24;
constexpr int kTileRows = 6;

inline void settle(RegBits& value) { asm volatile("" : "+v"(value)); }
inline void add_product(Reg& sum, Reg a, Reg b) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));  // as for AVX2
}

inline Reg scale_and_shift(Reg x, Reg scale, Reg shift) { return _mm512_fmadd_ps(x, scale, shift); }
inline RegBits widen_u16(const uint16_t* from) {
  return (RegBits)_mm512_cvtepu16_epi32(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
}
inline RegInts widen_i8(const int8_t* from) {
  return (RegInts)_mm512_cvtepi8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}
inline RegBits load_twice(const void* half) {
  return (RegBits)_mm512_broadcast_i64x4(_mm256_loadu_si256(static_cast<const __m256i*>(half)));
}
inline RegBits look_up(RegBits table, RegBits indices) {
  return (RegBits)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
}
// Takes each 16-bit index's low bits to one of kEntries, a power of two from 64 on.
template <int kEntries>
inline RegWords permute_words(const uint16_t* table, RegWords indices) {
  if constexpr (kEntries == 64) {
    return (RegWords)_mm512_permutex2var_epi16(_mm512_loadu_si512(table), (__m512i)indices,
                                               _mm512_loadu_si512(table + 32));
  } else {
    constexpr int kHalf = kEntries / 2;
    return (RegWords)_mm512_mask_blend_epi16(
        _mm512_test_epi16_mask((__m512i)indices, _mm512_set1_epi16(kHalf)),
        (__m512i)permute_words<kHalf>(table, indices),
        (__m512i)permute_words<kHalf>(table + kHalf, indices));
  }
}
inline Reg widen_f16(const uint16_t* from) {
  return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
}
inline void narrow_f16(uint16_t* to, Reg value) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                      _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace
}  // namespace paddock
