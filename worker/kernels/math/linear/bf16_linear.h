// Linear layers for vector instructions that multiply bf16. Inputs are rounded to bf16 too.
#pragma once

#include "math/linear/chunks.h"
#include "math/number_formats.h"

namespace paddock {
namespace {

// A pair is two neighbouring bf16. A panel has one for each lane in each of its lines.
constexpr int kPairBytes = 2 * sizeof(uint16_t);

void round_to_bf16(const float* __restrict input, std::byte* output, int groups) {
  auto* __restrict rounded = reinterpret_cast<uint16_t*>(output);
  for (int i = 0; i < groups * kGroup; ++i) rounded[i] = to_bf16(input[i]);
}

// For an instruction that adds a pair's two products to each lane. Any such Dot has a Layout, and
// add(), which takes kPairs of each row, and as many lines from each `panel(v)`.
template <Reg (*kDot)(Reg sum, RegBits inputs, RegBits weights)>
struct PairDot {
  using Layout = RowByRow;
  static constexpr int kPairs = 1;

  template <bool kUnpacked = false, int kCount, int kWidth, class Panel>
  static PADDOCK_INLINE void add(Vec (&sums)[kCount][kWidth], const std::byte* input, size_t stride,
                                 Panel panel) {
    outer_product<kCount, kWidth * kRegs>(
        PADDOCK_LAMBDA(int r) { return broadcast_bits(input + r * stride); },
        PADDOCK_LAMBDA(int i) { return (RegBits)load(panel(i / kRegs)).reg[i % kRegs]; },
        PADDOCK_LAMBDA(int r, int i, RegBits inputs, RegBits weights) {
          Reg& sum = sums[r][i / kRegs].reg[i % kRegs];
          sum = kDot(sum, inputs, weights);
        });
  }
};

template <class Dot>
struct Bf16Linear : InRegisters<Bf16Linear<Dot>> {
  static constexpr Format kFormat = Format::bf16;
  static constexpr int kInputSlabBytes = kSlab * sizeof(uint16_t);
  static constexpr auto kPrepare = round_to_bf16;

  template <int kCount, int kWidth, bool kUnpacked = false>
  static __attribute__((noinline)) void multiply_tile(Tile tile, const std::byte* unpacked = {}) {
    const std::byte* panels = kUnpacked ? unpacked : tile.panels;
    const size_t panel_stride = kUnpacked ? kUnpackedStride : tile.panel_stride;
    Vec sums[kCount][kWidth];
    tile.resumes ? load_tile(sums, tile.sums, kSlab) : clear(sums);
    Dot::Layout::reorder(sums);
    for (size_t pair = 0; pair < size_t{kSlab / 2} * tile.slabs; pair += Dot::kPairs) {
      tile.prefetch<kWidth, Dot::kPairs * sizeof(Vec)>();
      Dot::template add<kUnpacked>(
          sums, tile.input + pair * kPairBytes, tile.input_stride,
          PADDOCK_LAMBDA(int v) { return panels + v * panel_stride + pair * sizeof(Vec); });
    }
    Dot::Layout::reorder(sums);
    store_tile(tile.sums, kSlab, sums);
  }

  // For UnpackedOnce, if the Dot has weights().
  static constexpr int kUnpackedSlabBytes = slab_bytes(kFormat);
  static void unpack_slab(const std::byte* slab, RegBits* __restrict to) {
    for (int pair = 0; pair < kSlab / 2; pair += Dot::kPairs) {
      PADDOCK_UNROLL for (int i = 0; i < Dot::kPairs * kRegs; ++i) {
        *to++ = Dot::weights(slab + pair * sizeof(Vec), i / kRegs, i % kRegs);
      }
    }
  }
};

}  // namespace
}  // namespace paddock
