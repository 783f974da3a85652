// Attention with bf16 products: queries, keys, weights and values are rounded, and sums are f32.
#pragma once

#include "math/attention/float_attention.h"
#include "math/linear/bf16_linear.h"

namespace paddock {
namespace {

struct Bf16Numbers : FloatNumbers<KvFormat::bf16> {
  using Input = uint16_t;

  static void set_query(int, const float* query, int head, uint16_t* __restrict to) {
    for (int d = 0; d < head; ++d) to[d] = to_bf16(query[d]);
    __builtin_memset(to + head, 0, kLanes * sizeof *to);  // AMX takes 32 at a time
  }

  // The sum is of the rounded weights, so that the values' shares add up to 1.
  static PADDOCK_INLINE float weigh(int, const float* scores, float peak, Visible slots,
                                    uint16_t* weights, uint16_t*) {
    using RegHalves = uint16_t __attribute__((vector_size(sizeof(Reg) / 2), may_alias));
    Vec sum = broadcast(0.0f);
    for (int slot = slots.begin; slot < slots.end; slot += kLanes) {
      const Vec exact = decay<true>(load(scores + slot) - broadcast(peak));
      PADDOCK_UNROLL for (int i = 0; i < kRegs; ++i) {
        const RegBits rounded = (RegBits)exact.reg[i] + 0x8000;
        reinterpret_cast<RegHalves*>(weights + slot)[i] =
            __builtin_convertvector(rounded >> 16, RegHalves);
        sum.reg[i] += (Reg)(rounded & 0xFFFF0000);
      }
    }
    return fold_sum(sum);
  }
};

// From the Dot of a bf16 linear layer.
template <class Pairs>
struct Bf16Dot {
  using Input = uint16_t;
  static constexpr KvFormat kFormat = KvFormat::bf16;
  static constexpr int kDepth = 2 * Pairs::kPairs, kSums = kAccumulators;

  static PADDOCK_INLINE void add(auto& sums, const uint16_t* inputs, size_t stride, auto panel) {
    Pairs::add(sums, reinterpret_cast<const std::byte*>(inputs), stride * sizeof *inputs, panel);
  }
  static PADDOCK_INLINE void reorder(auto& sums) { Pairs::Layout::reorder(sums); }
};

template <class Pairs>
using Bf16Multiplier = RegisterMultiplier<Bf16Dot<Pairs>>;

// For both 16-bit caches. It multiplies in bf16, so it would gain nothing by keeping f16.
template <class Multiplier>
constexpr AttentionKernels kBf16Attention = {
    {kAttention<Bf16Numbers, Multiplier>, kAttention<Bf16Numbers, Multiplier>}};

}  // namespace
}  // namespace paddock
