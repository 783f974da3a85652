// What math/ needs from AVX-512, for both of its kernel sets.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace paddock {
namespace {

using Reg = float __attribute__((vector_size(64)));
using RegBits = uint32_t __attribute__((vector_size(64)));

// Six rows by four vectors leave eight of the 32 registers for weights and inputs.
constexpr int kAccumulators = 24;
constexpr int kTileRows = 6;
constexpr int kPanelGroup = 4;

inline Reg multiply_add(Reg a, Reg b, Reg sum) { return _mm512_fmadd_ps(a, b, sum); }

inline Reg widen_f16(const uint16_t* from) {
  return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
}

inline void narrow_f16(uint16_t* to, Reg value) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                      _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace
}  // namespace paddock
