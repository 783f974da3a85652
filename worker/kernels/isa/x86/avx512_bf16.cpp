// AVX-512 with its bf16 dot product.
#include "isa/x86/avx512_registers.h"
#include "math/attention/bf16_attention.h"

namespace paddock {
namespace {

inline Reg dot_bf16(Reg sum, RegBits inputs, RegBits weights) {
  return _mm512_dpbf16_ps(sum, (__m512bh)inputs, (__m512bh)weights);
}

}  // namespace

constinit const Upgrade kAvx512Bf16 = {
    .linear = {{kLinear<Bf16Linear<PairDot<dot_bf16>>>}},
    .attention = kBf16Attention<Bf16Multiplier<PairDot<dot_bf16>>>};

}  // namespace paddock
