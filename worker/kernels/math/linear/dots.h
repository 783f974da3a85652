// The ways to take the dot products of some quads, exactly, for a tile of rows and outputs.
//
// Each has Value, Layout, kCorrection, and dot<quads>(dots, operands, first quad).
#pragma once

#include "math/linear/quantized_inputs.h"
#include "math/linear/tiling.h"
#include "math/weights/levels.h"

namespace paddock {
namespace {

enum Mask { kEvenBytes, kWordsOfOne };
constexpr uint32_t kMasks[] = {0x00FF00FF, 0x00010001};

// One group's. With kArranged, the weights are as the Dot's arrange() has left them.
template <class Group, class Weights, bool kIsArranged>
struct Operands : Weights {
  static constexpr bool kArranged = kIsArranged;
  const std::byte* input;
  size_t input_stride;
  const std::byte* constants = reinterpret_cast<const std::byte*>(kMasks);

  PADDOCK_INLINE RegBits mask(Mask which) {
    if constexpr (!kFewRegisters) return RegBits{} + kMasks[which];
    return broadcast_bits(constants + 4 * which);
  }
  PADDOCK_INLINE const Group& row(int r) const {
    return *reinterpret_cast<const Group*>(input + r * input_stride);
  }
  PADDOCK_INLINE RegBits correction(int r, int first_quad) const {
    return broadcast_bits(&row(r).corrections[first_quad != 0]);
  }
  PADDOCK_INLINE RegBits inputs(int r, int first) const {
    return broadcast_bits(row(r).values + first);
  }
};

// One group's, for a lone row, whose inputs stay in registers while the weights go by.
template <class Weights, int kParts>
struct RowOperands : Weights {
  RegBits quads[kGroupQuads], corrections[kParts];
  const std::byte* constants = nullptr;

  static PADDOCK_INLINE RegBits mask(Mask which) { return RegBits{} + kMasks[which]; }
  PADDOCK_INLINE RegBits correction(int, int first_quad) const {
    return corrections[first_quad != 0];
  }
  PADDOCK_INLINE RegBits inputs(int, int first) const { return quads[first / 4]; }
};

// dots[r][reg] = step(dots[r][reg], weights(reg), inputs(r)), with the weights loaded once.
template <int kCount, int kWide, class Weights, class Inputs, class Step>
PADDOCK_INLINE void add_terms(RegBits (&dots)[kCount][kWide], Weights weights, Inputs inputs,
                              Step step) {
  outer_product<kCount, kWide>(
      inputs, weights, PADDOCK_LAMBDA(int r, int reg, RegBits x, RegBits w) {
        dots[r][reg] = step(dots[r][reg], w, x);
        settle(dots[r][reg]);
      });
}

template <int kCount, int kWide, class ValueOf>
PADDOCK_INLINE void assign(RegBits (&dots)[kCount][kWide], ValueOf value_of) {
  PADDOCK_UNROLL for (int r = 0; r < kCount; ++r) {
    PADDOCK_UNROLL for (int reg = 0; reg < kWide; ++reg) dots[r][reg] = value_of(r, reg);
  }
}

// What most ways have.
struct PlainDot {
  using Value = int8_t;
  using Layout = RowByRow;
  static constexpr bool kIsSigned = false;  // and so sees no zero point
  static constexpr bool kArranges = false;  // unpacked levels, with arrange(first quad, second)
  // From so many rows on, it pays to unpack the levels once for all of them.
  static constexpr int kRowsToUnpack = 48;
};

// For an instruction that adds four products of bytes to each lane.
template <RegBits (*kDot)(RegBits, RegBits, RegBits)>
struct ByteDot : PlainDot {
  static constexpr Correction kCorrection = Correction::as_float;

  template <int kQuads, int kCount, int kWide>
  static PADDOCK_INLINE void dot(RegBits (&dots)[kCount][kWide], auto& at, int first) {
    assign(dots, PADDOCK_LAMBDA(int r, int) { return at.correction(r, first); });
    PADDOCK_UNROLL for (int i = 0; i < kQuads; ++i) {
      add_terms(
          dots, PADDOCK_LAMBDA(int reg) { return at.quad(first + i, reg); },
          PADDOCK_LAMBDA(int r) { return at.inputs(r, 4 * (first + i)); }, kDot);
      at.forget_loads();
    }
  }
};

// For an instruction that multiplies 16-bit values and adds neighbours.
template <RegBits (*kMultiplyWords)(RegBits, RegBits)>
struct WordDot : PlainDot {
  using Value = int16_t;
  static constexpr Correction kCorrection = Correction::plain;
  // Kernels that read each format in place would gain little, and take long to compile.
  static constexpr int kRowsToUnpack = 1;

  template <int kQuads, int kCount, int kWide>
  static PADDOCK_INLINE void dot(RegBits (&dots)[kCount][kWide], auto& at, int first) {
    assign(dots, PADDOCK_LAMBDA(int r, int) { return at.correction(r, first); });
    PADDOCK_UNROLL for (int i = 0; i < 2 * kQuads; ++i) {
      const auto words = PADDOCK_LAMBDA(int reg) {
        const RegBits bytes = at.quad(first + i / 2, reg);
        return i % 2 ? (RegBits)((RegWords)bytes >> 8) : bytes & at.mask(kEvenBytes);
      };
      add_terms(
          dots, words, PADDOCK_LAMBDA(int r) { return at.inputs(r, 4 * first + 2 * i); },
          PADDOCK_LAMBDA(RegBits sum, RegBits w, RegBits x) { return sum + kMultiplyWords(w, x); });
      if (i % 2 || kCount * kWide > 8) at.forget_loads();
      forget(at.constants);
    }
  }
};

// For an instruction that multiplies bytes and adds neighbours to 16 bits. A part's products fit
// there once they are corrected, so the sums start from their corrections, and may wrap on the way.
// With levels of eight bits, quantize_inputs sees to it that they fit.
template <RegBits (*kMultiplyBytes)(RegBits, RegBits), RegBits (*kMultiplyWords)(RegBits, RegBits),
          bool kHasZero = true>
struct ShortDot : PlainDot {
  using WithoutZero = ShortDot<kMultiplyBytes, kMultiplyWords, false>;
  static constexpr Correction kCorrection = Correction::in_halves;
  static constexpr int kRowsToUnpack = 13;

  template <int kQuads, int kCount, int kWide>
  static PADDOCK_INLINE void dot(RegBits (&dots)[kCount][kWide], auto& at, int first) {
    assign(
        dots,
        PADDOCK_LAMBDA(int r, int) { return kHasZero ? at.correction(r, first) : RegBits{}; });
    PADDOCK_UNROLL for (int i = 0; i < kQuads; ++i) {
      add_terms(
          dots, PADDOCK_LAMBDA(int reg) { return at.quad(first + i, reg); },
          PADDOCK_LAMBDA(int r) { return at.inputs(r, 4 * (first + i)); },
          PADDOCK_LAMBDA(RegBits sum, RegBits w, RegBits x) {
            return (RegBits)((RegWords)sum + (RegWords)kMultiplyBytes(w, x));
          });
      at.forget_loads();
    }
    forget(at.constants);
    const RegBits ones = at.mask(kWordsOfOne);
    assign(dots, PADDOCK_LAMBDA(int r, int reg) { return kMultiplyWords(dots[r][reg], ones); });
  }
};

}  // namespace
}  // namespace paddock
