// From a quantized checkpoint's blocks to levels, and from those to our formats or to floats.
// As in packing.h, every instruction set gives the same bits.
#pragma once

#include "math/weights/gguf_blocks.h"
#include "math/weights/gguf_grids.h"
#include "math/weights/packing.h"

namespace paddock {
namespace {

PADDOCK_INLINE void decode_nibbles(Block block, int, Levels to) {
  to.set_quads(PADDOCK_LAMBDA(int i) {
    const RegBits four = block.bits(2 * i, 0, 16), pairs = (four | four << 8) & 0x00FF00FF;
    return (pairs | pairs << 4) & 15 * kOneInEachByte;
  });
}

template <uint32_t kFlip>
PADDOCK_INLINE void decode_bytes(Block block, int, Levels to) {
  to.set_quads(PADDOCK_LAMBDA(int i) { return block.word(i) ^ kFlip * kOneInEachByte; });
}

template <void (*kDecode)(Block, int group, Levels)>
void decode_each(const BlockForm& form, const PanelWords& from, const uint32_t* grid, int count,
                 LevelGroup* groups) {
  int first_word = 0, in_block = 0;
  for (int group = 0; group < count; ++group) {
    PADDOCK_KEEP_LOOP for (int lane = 0; lane < kLanes; lane += kRegLanes) {
      kDecode({from.words[first_word] + lane, grid}, in_block & 7, {groups[group], lane});
    }
    if (++in_block * kGroup == form.weights) first_word += words_of(form), in_block = 0;
  }
}

// By Encoding, from q4_0.
constexpr decltype(&decode_each<decode_q4_0>) kDecoders[] = {
    decode_each<decode_q4_0>,     decode_each<decode_q4_1>,       decode_each<decode_q5_0>,
    decode_each<decode_q5_1>,     decode_each<decode_q8_0>,       decode_each<decode_q2_k>,
    decode_each<decode_q3_k>,     decode_each<decode_q4_k>,       decode_each<decode_q5_k>,
    decode_each<decode_q6_k>,     decode_each<decode_iq4_nl>,     decode_each<decode_iq4_xs>,
    decode_each<decode_tq1_0>,    decode_each<decode_tq2_0>,      decode_each<decode_mxfp4>,
    decode_each<decode_nvfp4>,    decode_each<decode_iq1_s>,      decode_each<decode_iq1_m>,
    decode_each<decode_iq2_xxs>,  decode_each<decode_iq2_xs>,     decode_each<decode_iq2_s>,
    decode_each<decode_iq3_xxs>,  decode_each<decode_iq3_s>,      decode_each<decode_nibbles>,
    decode_each<decode_bytes<0>>, decode_each<decode_bytes<128>>, decode_each<decode_nibbles>};

void decode_levels(Encoding encoding, const PanelWords& from, const uint32_t* grid, int count,
                   LevelGroup* groups) {
  const int index = static_cast<int>(encoding) - static_cast<int>(Encoding::q4_0);
  kDecoders[index](form_of(encoding), from, grid, count, groups);
}

PADDOCK_INLINE Reg load_reg(const float* from) {
  return *reinterpret_cast<const UnalignedReg*>(from);
}

// The arithmetic has eight bits after the point, in sixteen that may wrap on the way.
PADDOCK_INLINE void round_levels(const LevelGroup& group, const BlockForm& form, int lane,
                                 uint16_t* scales, std::byte* values) {
  Reg peak = {}, poison = {};
  PADDOCK_UNROLL for (int i = 0; i < 4; ++i) {
    const float level = i % 2 ? form.most : form.least;
    const Reg step = load_reg(group.steps[i / 2] + lane);
    const Reg size = magnitude(level * step + load_reg(group.offsets[i / 2] + lane));
    peak = size > peak ? size : peak;
    poison += size - size;
  }
  // It is NaN if a scale is not finite, and so the model's output will be.
  narrow_f16(scales, peak / 127 + poison);
  const Reg factor = peak > 1e-30f ? 127 * 256 / peak : Reg{};
  const auto in_both_words = PADDOCK_LAMBDA(const float* numbers) {
    const auto rounded = (RegBits)(load_reg(numbers + lane) * factor + kRoundingMagic);
    return (RegWords)((rounded & 0xFFFF) | rounded << 16);
  };
  for (int half = 0; half < 2; ++half) {
    const RegWords step = in_both_words(group.steps[half]);
    const RegWords start =
        in_both_words(group.offsets[half]) - step * static_cast<uint16_t>(form.zero) + 0x8080;
    PADDOCK_UNROLL for (int i = 0; i < 4; ++i) {
      const auto levels = (RegWords)load_bits(group.quads[4 * half + i] + lane);
      const RegWords even = (levels & 255) * step + start, odd = (levels >> 8) * step + start;
      store_bits(values + (4 * half + i) * sizeof(Vec), (RegBits)(even >> 8 | (odd & 0xFF00)));
    }
  }
}

void pack_levels(const LevelGroup& group, Encoding encoding, Format format, uint16_t* scales,
                 std::byte* values) {
  const BlockForm form = form_of(encoding);
  for (int lane = 0; lane < kLanes; lane += kRegLanes, scales += kRegLanes, values += sizeof(Reg)) {
    if (form.most) {
      round_levels(group, form, lane, scales, values);
      continue;
    }
    narrow_f16(scales, load_reg(group.steps[0] + lane));
    if (format == Format::offset4) {
      narrow_f16(scales + kScaleBytes / 2, load_reg(group.offsets[0] + lane));
    }
    const auto quad = PADDOCK_LAMBDA(int i) { return load_bits(group.quads[i] + lane); };
    if (format == Format::int8) {
      const uint32_t lift = (128 - form.zero) * kOneInEachByte;
      for (int i = 0; i < 8; ++i) store_bits(values + i * sizeof(Vec), quad(i) + lift);
    } else {
      for (int i = 0; i < 4; ++i) store_bits(values + i * sizeof(Vec), quad(i) | quad(i + 4) << 4);
    }
  }
}

void widen_levels(const LevelGroup& group, Encoding encoding, WeightGroup& weights) {
  const int zero = form_of(encoding).zero;
  PADDOCK_KEEP_LOOP for (int lane = 0; lane < kLanes; lane += kRegLanes) {
    PADDOCK_KEEP_LOOP for (int quad = 0; quad < kGroup / 4; ++quad) {
      const Reg step = load_reg(group.steps[quad / 4] + lane);
      const Reg offset = load_reg(group.offsets[quad / 4] + lane);
      RegBits levels = load_bits(group.quads[quad] + lane);
      if (encoding == Encoding::fp4) levels = kCentredFp4[levels];
      for (int i = 0; i < 4; ++i) {
        const Reg weight = to_floats((levels >> 8 * i & 255) - zero) * step + offset;
        store_bits(weights[4 * quad + i] + lane, (RegBits)weight);
      }
    }
  }
}

}  // namespace
}  // namespace paddock
