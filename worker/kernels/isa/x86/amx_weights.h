// Turns a group of weights into the bf16 tile that AMX multiplies.
//
// Scales differ from group to group, so tiles of bytes could not go on adding: they would be stored
// and rescaled after half a product. Here each weight takes its scale with it.
#pragma once

#include "isa/x86/avx512_registers.h"
#include "math/weights/levels.h"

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
  static constexpr FormatInfo kInfo = info_of(kFormat);
  static constexpr int kPlace = kInfo.zero == 128 ? 1 : 2;  // of the byte, in its float
  static constexpr float kPower = 1 << (23 - 8 * kPlace);

 public:
  PADDOCK_INLINE LevelScaler(const UnpackedBlock& block, int part) {
    // With fifteen bits the next product is exact, so a level of zero stays zero.
    scale_ = (Reg)((RegBits)(load_reg(block.steps[part]) * kNudge) & 0xFFFFFE00);
    start_ = scale_ * -(kPower + kInfo.zero);
    if constexpr (kInfo.has_offsets)
      add_product(start_, load_reg(block.offsets[part]), kNudge - Reg{});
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

// The group is counted within its block, of which `read` has the scales, or if it is coded, all.
template <Format kFormat>
PADDOCK_INLINE void unpack_group(const std::byte* values, const UnpackedBlock& read, int group,
                                 RegBits* lines) {
  if constexpr (kFormat == Format::f16 || kFormat == Format::fp8) {
    const Reg factor = kFormat == Format::f16 ? kNudge - Reg{}
                                              : load_reg(read.steps[group]) * (kFp8Factor * kNudge);
    const auto weights = PADDOCK_LAMBDA(int input) {
      if (kFormat == Format::fp8) return read_fp8(values, input, 0) * factor;
      return widen_f16(reinterpret_cast<const uint16_t*>(values) + input * kLanes) * factor;
    };
    PADDOCK_UNROLL for (int pair = 0; pair < kGroup / 2; ++pair) {
      lines[pair] = cut_to_pairs(weights(2 * pair), weights(2 * pair + 1));
    }
  } else {
    constexpr bool kIsCoded = kFormat >= Format::coded;
    constexpr int kParts = info_of(kFormat).parts, kQuads = kGroupQuads / kParts;
    const Levels<kIsCoded ? Format::int8 : kFormat> levels{
        kIsCoded ? reinterpret_cast<const std::byte*>(read.quads[group * kGroupQuads]) : values};
    PADDOCK_UNROLL for (int part = 0; part < kParts; ++part) {
      const LevelScaler<kFormat> scaler(read, group * kParts + part);
      PADDOCK_UNROLL for (int i = 0; i < kQuads; ++i) {
        const int quad = part * kQuads + i;
        scaler.write_pairs(levels.quad(quad, 0), lines + 2 * quad);
      }
    }
  }
}

}  // namespace
}  // namespace paddock
