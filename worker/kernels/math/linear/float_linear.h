// Linear layers on f32, f16 and bf16 weights.
#pragma once

#include "math/number_formats.h"
#include "math/linear/tiling.h"

namespace paddock {
namespace {

// Walks the input two values at a time. `Self` has add_pair(), and the constants of a Product.
template <class Self>
struct ByPairs : InRegisters<ByPairs<Self>> {
  template <int kCount, int kWidth>
  static __attribute__((noinline)) void multiply_tile(Tile tile) {
    constexpr int kPairBytes = slab_bytes(Self::kFormat) / (kSlab / 2);
    const std::byte* pair = tile.panels;
    Vec sums[kCount][kWidth];
    tile.resumes ? load_tile(sums, tile.sums, kSlab) : clear(sums);
    const std::byte* end = tile.input + tile.slabs * Self::kInputSlabBytes;
    for (const std::byte* input = tile.input; input != end; pair += kPairBytes) {
      tile.prefetch<kWidth, kPairBytes>();
      Self::add_pair(sums, input, tile.input_stride, pair, tile.panel_stride);
      input += Self::kInputSlabBytes / (kSlab / 2);
    }
    store_tile(tile.sums, kSlab, sums);
  }
};

// Widens the weights, and computes in f32.
template <Format kWeights>
struct Widened : ByPairs<Widened<kWeights>> {
  static constexpr Format kFormat = kWeights;
  static constexpr int kInputSlabBytes = kSlab * sizeof(float);
  static constexpr auto kPrepare = nullptr;

  static PADDOCK_INLINE Vec widen(const std::byte* pair, int which) {
    if constexpr (kFormat == Format::bf16) {
      return which == 0 ? shift_bits_left(load(pair), 16) : keep_bits(load(pair), 0xFFFF0000u);
    } else if constexpr (kFormat == Format::f16) {
      return load_f16(reinterpret_cast<const uint16_t*>(pair) + which * kLanes);
    } else {
      return load(pair + which * sizeof(Vec));
    }
  }

  template <int kCount, int kWidth>
  static PADDOCK_INLINE void add_pair(Vec (&sums)[kCount][kWidth], const std::byte* input,
                                      size_t stride, const std::byte*& pair, size_t panel_stride) {
    PADDOCK_UNROLL for (int which = 0; which < 2; ++which) {
      accumulate(
          sums, reinterpret_cast<const float*>(input) + which, stride / sizeof(float),
          PADDOCK_LAMBDA(int v) { return widen(pair + v * panel_stride, which); });
      forget(pair);
    }
  }
};

[[maybe_unused]] void round_to_bf16(const float* __restrict input, std::byte* output, int groups) {
  auto* __restrict rounded = reinterpret_cast<uint16_t*>(output);
  for (int i = 0; i < groups * kGroup; ++i) rounded[i] = to_bf16(input[i]);
}

// For an instruction that adds two products of bf16 to each lane. Inputs are rounded to bf16 too.
template <Reg (*kDot)(Reg sum, RegBits inputs, RegBits weights)>
struct Bf16Dot : ByPairs<Bf16Dot<kDot>> {
  static constexpr Format kFormat = Format::bf16;
  static constexpr int kInputSlabBytes = kSlab * sizeof(uint16_t);
  static constexpr auto kPrepare = round_to_bf16;

  template <int kCount, int kWidth>
  static PADDOCK_INLINE void add_pair(Vec (&sums)[kCount][kWidth], const std::byte* input,
                                      size_t stride, const std::byte*& pair, size_t panel_stride) {
    Vec weights[kWidth];
    PADDOCK_UNROLL for (int v = 0; v < kWidth; ++v) weights[v] = load(pair + v * panel_stride);
    PADDOCK_UNROLL for (int r = 0; r < kCount; ++r) {
      const RegBits inputs = broadcast_bits(input + r * stride);
      PADDOCK_UNROLL for (int i = 0; i < kWidth * kRegs; ++i) {
        Reg& sum = sums[r][i / kRegs].reg[i % kRegs];
        sum = kDot(sum, inputs, (RegBits)weights[i / kRegs].reg[i % kRegs]);
      }
    }
  }
};

}  // namespace
}  // namespace paddock
