// AVX2 with FMA and F16C.
#include <immintrin.h>

#include <cstdint>

namespace paddock {
namespace {

using Reg = float __attribute__((vector_size(32)));
using RegBits = uint32_t __attribute__((vector_size(32)));

// Twelve of the sixteen registers hold sums; the rest hold weights, an input and a mask.
constexpr int kAccumulators = 6;
constexpr int kTileRows = 6;
constexpr int kPanelGroup = 2;

inline Reg multiply_add(Reg a, Reg b, Reg sum) { return _mm256_fmadd_ps(a, b, sum); }

inline Reg widen_f16(const uint16_t* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

inline void narrow_f16(uint16_t* to, Reg value) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                   _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace
}  // namespace paddock

#include "math/all.h"

constinit const paddock::KernelSet paddock::kAvx2Kernels = make_kernel_set("avx2");
