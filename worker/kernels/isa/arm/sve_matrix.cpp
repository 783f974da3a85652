// SVE with the bf16 and i8mm extensions, as on Graviton 3 and 4.
#include "isa/arm/sve_registers.h"
#include "math/linear/float_linear.h"
#include "math/linear/quantized_linear.h"

namespace paddock {
namespace {

inline Reg dot_bf16(Reg sum, RegBits inputs, RegBits weights) {
  return svbfdot(floats(sum), svreinterpret_bf16(lanes(inputs)),
                 svreinterpret_bf16(lanes(weights)));
}

// In each 128 bits, the even or the odd lanes of a and b, in turn.
inline RegBits evens(RegBits a, RegBits b) { return svtrn1(lanes(a), lanes(b)); }
inline RegBits odds(RegBits a, RegBits b) { return svtrn2(lanes(a), lanes(b)); }

inline svuint64_t spread_eight(const int8_t* values) {
  uint64_t eight;
  __builtin_memcpy(&eight, values, sizeof eight);
  return svdup_u64(eight);
}

// USMMLA multiplies two outputs by two rows over eight inputs, twice the work of a dot product.
// Interleaving two quads gives its weights, and the same step at the end sorts its sums back into
// rows. An odd last row takes dot products, which give the same integers.
template <Format kWeights>
struct MatrixDot {
  using Value = int8_t;
  static constexpr Format kFormat = kWeights;
  static constexpr int kZeroPoint = zero_point(kFormat);

  template <int kCount, int kWide>
  static PADDOCK_INLINE void dot(RegBits (&dots)[kCount][kWide], Operands<kFormat, Value> at) {
    constexpr int kPaired = kCount / 2 * 2;
    const auto bytes = [](RegBits weights) { return svreinterpret_u8(lanes(weights)); };
    assign(dots, PADDOCK_LAMBDA(int, int) { return RegBits{}; });
    PADDOCK_UNROLL for (int quad = 0; quad < kGroup / 4; quad += 2) {
      PADDOCK_UNROLL for (int reg = 0; reg < kWide; ++reg) {
        const RegBits quads[] = {at.quad(quad, reg), at.quad(quad + 1, reg)};
        const RegBits outputs[] = {evens(quads[0], quads[1]), odds(quads[0], quads[1])};
        PADDOCK_UNROLL for (int r = 0; r < kPaired; ++r) {
          const svuint64_t two_rows = svtrn1(spread_eight(at.row(r / 2 * 2).values + 4 * quad),
                                             spread_eight(at.row(r / 2 * 2 + 1).values + 4 * quad));
          dots[r][reg] = bits(svusmmla(signed_lanes(dots[r][reg]), bytes(outputs[r % 2]),
                                       svreinterpret_s8(two_rows)));
        }
        PADDOCK_UNROLL for (int i = 0; i < 2 * (kCount - kPaired); ++i) {
          RegBits& last = dots[kCount - 1][reg];
          last = bits(svusdot(signed_lanes(last), bytes(quads[i]),
                              signed_bytes(at.inputs(kCount - 1, 4 * (quad + i)))));
        }
      }
      at.forget_loads();
    }
    PADDOCK_UNROLL for (int r = 0; r < kPaired; r += 2) {
      PADDOCK_UNROLL for (int reg = 0; reg < kWide; ++reg) {
        const RegBits even_outputs = dots[r][reg], odd_outputs = dots[r + 1][reg];
        dots[r][reg] = evens(even_outputs, odd_outputs);
        dots[r + 1][reg] = odds(even_outputs, odd_outputs);
      }
    }
    assign(dots, PADDOCK_LAMBDA(int r, int reg) { return dots[r][reg] + at.correction(r); });
  }
};

}  // namespace

constinit const LinearUpgrade PADDOCK_WITH_SVE_BITS(kSveMatrix) = {
    .bf16 = kLinear<Bf16Dot<dot_bf16>>,
    .int8 = kLinear<Quantized<MatrixDot<Format::int8>>>,
    .int4 = kLinear<Quantized<MatrixDot<Format::int4>>>,
    .offset4 = kLinear<Quantized<MatrixDot<Format::offset4>>>,
    .fp4 = kLinear<Quantized<MatrixDot<Format::fp4>>>};

}  // namespace paddock
