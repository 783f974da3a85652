// AVX-VNNI: the byte dot product without AVX-512.
#include "isa/x86/avx2_registers.h"
#include "math/attention/kernels.h"
#include "math/linear/quantized_linear.h"

namespace paddock {
namespace {

inline RegBits dot_bytes(RegBits sum, RegBits weights, RegBits inputs) {
  return (RegBits)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)weights, (__m256i)inputs);
}

}  // namespace

constinit const Upgrade kAvx2Vnni = with_attention<ByteLevels<dot_bytes>>(
    Upgrade{.linear = with_integers<ByteDot<dot_bytes>, ByteDot<dot_bytes>>()});

}  // namespace paddock
