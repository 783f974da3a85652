// Byte dot products that pick four inputs out of sixteen, so that one load serves four quads.
//
// The includer first defines load_sixteen, and dot_lane, which takes its result. The weights must
// be signed, as narrow levels already are.
#pragma once

#include "math/linear/dots.h"

namespace paddock {
namespace {

template <bool kIsWide>
struct LaneDot : PlainDot {
  static constexpr Correction kCorrection = Correction::as_float;
  static constexpr bool kIsSigned = kIsWide, kArranges = kIsWide;
  static constexpr uint32_t kFlip = 0x80808080;

  static PADDOCK_INLINE void arrange(RegBits& first, RegBits& second) {
    first ^= kFlip, second ^= kFlip;
  }

  template <int kQuads, int kCount, int kWide>
  static PADDOCK_INLINE void dot(RegBits (&dots)[kCount][kWide], auto& at, int start) {
    assign(dots, PADDOCK_LAMBDA(int r, int) { return at.correction(r, start); });
    PADDOCK_UNROLL for (int i = 0; i < kQuads; i += 4) {
      const int first = start + i;
      decltype(load_sixteen(nullptr)) inputs[kCount];
      PADDOCK_UNROLL for (int r = 0; r < kCount; ++r) {
        inputs[r] = load_sixteen(at.row(r).values + 4 * first);
      }
      add_quad<0>(dots, inputs, at, first);
      add_quad<1>(dots, inputs, at, first);
      add_quad<2>(dots, inputs, at, first);
      add_quad<3>(dots, inputs, at, first);
    }
  }

  template <int kLane, int kCount, int kWide, class At>
  static PADDOCK_INLINE void add_quad(RegBits (&dots)[kCount][kWide], const auto* inputs, At& at,
                                      int first) {
    PADDOCK_UNROLL for (int reg = 0; reg < kWide; ++reg) {
      const RegBits quad = at.quad(first + kLane, reg) ^ (kIsWide && !At::kArranged ? kFlip : 0);
      PADDOCK_UNROLL for (int r = 0; r < kCount; ++r) {
        dots[r][reg] = dot_lane<kLane>(dots[r][reg], quad, inputs[r]);
        settle(dots[r][reg]);
      }
    }
    at.forget_loads();
  }
};

}  // namespace
}  // namespace paddock
