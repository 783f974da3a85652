// Linear layers that widen f32, f16 or bf16 weights, and compute in f32.
#pragma once

#include "math/linear/tiling.h"

namespace paddock {
namespace {

template <Format kWeights>
struct Widened : InRegisters<Widened<kWeights>> {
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

  // Walks the input two values at a time.
  template <int kCount, int kWidth>
  static __attribute__((noinline)) void multiply_tile(Tile tile) {
    constexpr int kPairBytes = slab_bytes(kFormat) / (kSlab / 2);
    const std::byte* pair = tile.panels;
    Vec sums[kCount][kWidth];
    tile.resumes ? load_tile(sums, tile.sums, kSlab) : clear(sums);
    const std::byte* end = tile.input + tile.slabs * kInputSlabBytes;
    for (const std::byte* input = tile.input; input != end; pair += kPairBytes) {
      tile.prefetch<kWidth, kPairBytes>();
      add_pair(sums, input, tile.input_stride, pair, tile.panel_stride);
      input += kInputSlabBytes / (kSlab / 2);
    }
    store_tile(tile.sums, kSlab, sums);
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

}  // namespace
}  // namespace paddock
