// A software model of the AVX-512 intrinsics that the kernels use. With this folder on the include
// path, the AVX-512 sources build and run on a CPU that lacks the instructions.
#pragma once

#include "number_formats.h"

using __m512 = float __attribute__((vector_size(64)));
using __m512bh = uint16_t __attribute__((vector_size(64)));
using __m256i = uint16_t __attribute__((vector_size(32)));

constexpr int _MM_FROUND_TO_NEAREST_INT = 0;

static inline __m256i _mm256_loadu_si256(const void* from) {
  __m256i value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

static inline void _mm256_storeu_si256(void* to, __m256i value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// Not inlined: the kernels' unrolled tiles would take minutes to compile.
#define MODELLED static __attribute__((noinline, unused))

MODELLED __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 sum) {
  for (int i = 0; i < 16; ++i) sum[i] = __builtin_fmaf(a[i], b[i], sum[i]);
  return sum;
}

MODELLED __m512 _mm512_cvtph_ps(__m256i halves) {
  __m512 wide = {};
  for (int i = 0; i < 16; ++i) wide[i] = paddock::from_f16(halves[i]);
  return wide;
}

MODELLED __m256i _mm512_cvtps_ph(__m512 wide, int) {
  __m256i halves = {};
  for (int i = 0; i < 16; ++i) halves[i] = paddock::to_f16(wide[i]);
  return halves;
}

// VDPBF16PS adds a lane's odd product first, then its even one, and rounds after each.
MODELLED __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  for (int i = 31; i >= 0; --i) {
    sum[i / 2] = __builtin_fmaf(paddock::from_bf16(a[i]), paddock::from_bf16(b[i]), sum[i / 2]);
  }
  return sum;
}
