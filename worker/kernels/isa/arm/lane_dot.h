// Byte dot products that pick four inputs out of sixteen, so that one load serves four quads.
//
// The includer first defines load_sixteen, and dot_lane, which takes its result. The weights must
// be signed, as nibbles already are.
#pragma once

#include "math/linear/quantized_linear.h"

namespace paddock {
namespace {

template <Format kWeights>
struct LaneDot {
  using Value = int8_t;
  using Layout = RowByRow;
  static constexpr Format kFormat = kWeights;
  static constexpr uint32_t kFlip = kFormat == Format::int8 ? 0x80808080 : 0;
  static constexpr int kZeroPoint = kFlip ? 0 : zero_point(kFormat);
  static constexpr Correction kCorrection = Correction::as_float;

  static PADDOCK_INLINE RegBits weights(const Operands<kFormat, Value>& at, int quad, int reg) {
    return at.quad(quad, reg) ^ kFlip;
  }

  template <bool kUnpacked = false, int kCount, int kWide>
  static PADDOCK_INLINE void dot(RegBits (&dots)[kCount][kWide], auto at) {
    assign(dots, PADDOCK_LAMBDA(int r, int) { return at.correction(r); });
    PADDOCK_UNROLL for (int first = 0; first < kGroup / 4; first += 4) {
      decltype(load_sixteen(nullptr)) inputs[kCount];
      PADDOCK_UNROLL for (int r = 0; r < kCount; ++r) {
        inputs[r] = load_sixteen(at.row(r).values + 4 * first);
      }
      add_quad<0, kUnpacked>(dots, inputs, at, first);
      add_quad<1, kUnpacked>(dots, inputs, at, first);
      add_quad<2, kUnpacked>(dots, inputs, at, first);
      add_quad<3, kUnpacked>(dots, inputs, at, first);
    }
  }

  template <int kLane, bool kUnpacked, int kCount, int kWide>
  static PADDOCK_INLINE void add_quad(RegBits (&dots)[kCount][kWide], const auto* inputs, auto& at,
                                      int first) {
    PADDOCK_UNROLL for (int reg = 0; reg < kWide; ++reg) {
      const RegBits quad = at.quad(first + kLane, reg) ^ (kUnpacked ? 0 : kFlip);
      PADDOCK_UNROLL for (int r = 0; r < kCount; ++r) {
        dots[r][reg] = dot_lane<kLane>(dots[r][reg], quad, inputs[r]);
        settle(dots[r][reg]);
      }
    }
    at.forget_loads();
  }
};

template <class Dot>
using LaneProduct = UnpackedOnce<Quantized<Dot>>;

}  // namespace
}  // namespace paddock
