// Turns a group of weights into the bf16 tile that AMX multiplies.
//
// Scales differ from group to group, so tiles of bytes could not go on adding: they would be stored
// and rescaled after half a product. Here each weight takes its scale with it.
#pragma once

#include "isa/x86/avx512_registers.h"
#include "math/linear/quantized_linear.h"

namespace paddock {
namespace {

// Weights are cut to bf16, since rounding would take a third more instructions. This factor first
// adds 3/8 to 3/4 of the last place, so the cut is nearly a rounding, and keeps what is exact.
constexpr float kNudge = 1 + 3 * 0x1p-10f;

// In each lane, the bytes of `into` that kMask picks become the bytes of `from` that kBytes names.
template <uint32_t kBytes, uint64_t kMask>
PADDOCK_INLINE RegBits insert_bytes(RegBits into, RegBits from) {
  constexpr RegBits kLaneStarts = RegBits{0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12};
  return (RegBits)_mm512_mask_shuffle_epi8((__m512i)into, kMask * 0x1111111111111111, (__m512i)from,
                                           (__m512i)(kLaneStarts * 0x01010101 + kBytes));
}

PADDOCK_INLINE RegBits cut_to_pairs(Reg even, Reg odd) {
  return insert_bytes<0x0302, 0b0011>((RegBits)odd, (RegBits)even);
}

// Reads the unsigned bytes of a quad as weights. A byte is set into the mantissa of a power of two,
// where it counts in ones, and one multiply-add takes that power out and puts the scale in.
template <Format kFormat>
class LevelScaler {
  static constexpr int kPlace = kFormat == Format::int8 ? 1 : 2;  // of the byte, in its float
  static constexpr float kPower = 1 << (23 - 8 * kPlace);

 public:
  PADDOCK_INLINE explicit LevelScaler(const uint16_t* scales) {
    // With fifteen bits the next product is exact, so a level of zero stays zero.
    scale_ = (Reg)((RegBits)(widen_f16(scales) * kNudge) & 0xFFFFFE00);
    start_ = scale_ * -(kPower + zero_point(kFormat));
    if constexpr (kFormat == Format::offset4) {
      add_product(start_, widen_f16(scales + kScaleBytes / 2), kNudge - Reg{});
    }
  }

  PADDOCK_INLINE void write_pairs(RegBits quad, RegBits* lines) const {
    lines[0] = cut_to_pairs(weight<0>(quad), weight<1>(quad));
    lines[1] = cut_to_pairs(weight<2>(quad), weight<3>(quad));
  }

 private:
  template <int kByte>
  PADDOCK_INLINE Reg weight(RegBits quad) const {
    const auto power = (RegBits)(kPower - Reg{});
    // Only one port shuffles, so the byte that is in place is masked instead.
    constexpr int kAndThenOr = 0xEA;
    const auto in_place = (RegBits)_mm512_ternarylogic_epi32(
        (__m512i)quad, _mm512_set1_epi32(0xFF << 8 * kPlace), (__m512i)power, kAndThenOr);
    const RegBits level =
        kByte == kPlace ? in_place : insert_bytes<kByte << 8 * kPlace, 1 << kPlace>(power, quad);
    return scale_and_shift((Reg)level, scale_, start_);
  }

  Reg scale_, start_;
};

template <Format kFormat>
PADDOCK_INLINE void unpack_group(const std::byte* panel, unsigned group, RegBits* lines) {
  const std::byte* slab = panel + size_t{group / 2} * slab_bytes(kFormat);
  const std::byte* values = slab + header_bytes(kFormat) + group % 2 * group_bytes(kFormat);
  if constexpr (kFormat == Format::f16) {
    const auto* halves = reinterpret_cast<const uint16_t*>(values);
    PADDOCK_UNROLL for (int pair = 0; pair < kGroup / 2; ++pair, halves += 2 * kLanes) {
      lines[pair] = cut_to_pairs(widen_f16(halves) * kNudge, widen_f16(halves + kLanes) * kNudge);
    }
  } else {
    const LevelScaler<kFormat> scaler(reinterpret_cast<const uint16_t*>(slab) + group % 2 * kLanes);
    const Operands<kFormat, int8_t> at{nullptr, 0, values, 0};
    PADDOCK_UNROLL for (int quad = 0; quad < kGroup / 4; ++quad) {
      scaler.write_pairs(at.quad(quad, 0), lines + 2 * quad);
    }
  }
}

}  // namespace
}  // namespace paddock
