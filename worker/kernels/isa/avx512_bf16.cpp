// AVX-512 with its bf16 dot product, which takes the inputs of a linear layer in bf16 too.
#include "isa/avx512_registers.h"
#include "math/all.h"
#include "number_formats.h"

namespace paddock {
namespace {

struct Bf16DotProduct {
  using Input = uint16_t;
  static constexpr int kPairBytes = 2 * kLanes * sizeof(uint16_t);

  template <int kRows, int kWidth>
  static PADDOCK_INLINE void add_pair(Vec (&sums)[kRows][kWidth], const Input* input, size_t stride,
                                      const std::byte* pair, size_t panel_bytes) {
    Reg weights[kWidth];
    PADDOCK_UNROLL for (int v = 0; v < kWidth; ++v) {
      weights[v] = load(pair + v * panel_bytes).reg[0];
    }
    PADDOCK_UNROLL for (int r = 0; r < kRows; ++r) {
      uint32_t two_inputs;
      __builtin_memcpy(&two_inputs, input + r * stride, sizeof two_inputs);
      const RegBits inputs = RegBits{} + two_inputs;
      PADDOCK_UNROLL for (int v = 0; v < kWidth; ++v) {
        Reg& sum = sums[r][v].reg[0];
        sum = _mm512_dpbf16_ps(sum, (__m512bh)inputs, (__m512bh)weights[v]);
      }
    }
  }
};

void round_to_bf16(const float* __restrict input, uint16_t* __restrict output, int count) {
  for (int i = 0; i < count; ++i) output[i] = to_bf16(input[i]);
}

}  // namespace

constinit const KernelSet kAvx512Bf16Kernels =
    make_kernel_set<Bf16DotProduct>("avx512-bf16", round_to_bf16);

}  // namespace paddock
