// From a checkpoint's blocks to the lines of ours, at load. No value changes.
#pragma once

#include "math/weights/levels.h"

namespace paddock {
namespace {

// Each of these gives a quad of a group of one stored block.

template <int kFirstWord>
PADDOCK_INLINE RegBits four_bits(Fields block, int group, int quad) {
  return block.nibbles(kFirstWord + 4 * group, quad);
}

// A word with each weight's fifth bit, and then nibbles.
template <int kFirstWord>
PADDOCK_INLINE RegBits five_bits(Fields block, int, int quad) {
  return block.nibbles(kFirstWord + 1, quad) |
         BitSpreader(4)(block.bits(4 * kFirstWord, 4 * quad, 4));
}

template <uint32_t kFlip>
PADDOCK_INLINE RegBits eight_bits(Fields block, int, int quad) {
  return block.word(quad) ^ kFlip * kOneInEachByte;
}

PADDOCK_INLINE RegBits q2_k_levels(Fields block, int group, int quad) {
  return block.two_bits(4, group, quad);
}

// 32 bytes of third bits, and then the low ones.
PADDOCK_INLINE RegBits q3_k_levels(Fields block, int group, int quad) {
  return block.two_bits(8, group, quad) | block.quad(quad, group, 1) << 2;
}

// Two groups share eight words, one in the low nibbles and one in the high.
template <int kFirstWord>
PADDOCK_INLINE RegBits shared_nibbles(Fields block, int group, int quad) {
  return block.quad(kFirstWord + group / 2 * 8 + quad, group % 2 * 4, 4);
}

// The fifth bits come before the nibbles: a byte for each input, a bit for each group.
PADDOCK_INLINE RegBits q5_k_levels(Fields block, int group, int quad) {
  return shared_nibbles<12>(block, group, quad) | block.quad(4 + quad, group, 1) << 4;
}

// 128 bytes of nibbles, and 64 of top bits.
PADDOCK_INLINE RegBits q6_k_levels(Fields block, int group, int quad) {
  return block.quad(group / 4 * 16 + group % 2 * 8 + quad, group % 4 / 2 * 4, 4) |
         block.two_bits(32, group, quad) << 4;
}

// A word of scales, and then two words for each sixteen weights.
PADDOCK_INLINE RegBits nvfp4_levels(Fields block, int group, int quad) {
  return block.quad(1 + 4 * group + quad / 4 * 2 + quad % 2, quad / 2 % 2 * 4, 4);
}

PADDOCK_INLINE RegBits nibbles_in_turn(Fields block, int, int quad) {
  const RegBits four = block.bits(2 * quad, 0, 16), pairs = (four | four << 8) & 0x00FF00FF;
  return (pairs | pairs << 4) & 15 * kOneInEachByte;
}

template <int kBits, RegBits (*kQuad)(Fields, int group, int quad)>
void repack(const BlockForm& form, const PanelWords& from, int groups, std::byte* lines) {
  const auto* block = reinterpret_cast<const std::byte*>(from.words);
  for (int group = 0, in_block = 0; group < groups; ++group, lines += kBits * kLineBytes) {
    PADDOCK_KEEP_LOOP for (int at = 0; at < kLineBytes; at += sizeof(Reg)) {
      write_levels<kBits>(
          lines + at, PADDOCK_LAMBDA(int quad) { return kQuad({block + at}, in_block & 7, quad); });
    }
    if (++in_block * kGroup == form.weights) {
      block += words_of(form.bytes) * kLineBytes, in_block = 0;
    }
  }
}

void repack_fp8(const PanelWords& from, int groups, std::byte* lines) {
  auto* __restrict pairs = reinterpret_cast<uint16_t*>(lines);
  for (int word = 0; word < groups * kGroupQuads; ++word, pairs += 2 * kLanes) {
    PADDOCK_KEEP_LOOP for (int lane = 0; lane < kLanes; ++lane) {
      pairs[lane] = from.words[word][lane];
      pairs[kLanes + lane] = from.words[word][lane] >> 16;
    }
  }
}

void pack_values(Encoding encoding, const PanelWords& from, int groups, std::byte* lines) {
  const auto with = PADDOCK_LAMBDA(auto* pack) { pack(form_of(encoding), from, groups, lines); };
  using enum Encoding;
  switch (encoding) {
    case q4_0:
    case iq4_nl:
    case mxfp4:
      return with(repack<4, four_bits<0>>);
    case q4_1:
      return with(repack<4, four_bits<1>>);
    case iq4_xs:
      return with(repack<4, four_bits<2>>);
    case q5_0:
      return with(repack<5, five_bits<0>>);
    case q5_1:
      return with(repack<5, five_bits<1>>);
    case q2_k:
      return with(repack<2, q2_k_levels>);
    case q3_k:
      return with(repack<3, q3_k_levels>);
    case q4_k:
      return with(repack<4, shared_nibbles<4>>);
    case q5_k:
      return with(repack<5, q5_k_levels>);
    case q6_k:
      return with(repack<6, q6_k_levels>);
    case nvfp4:
      return with(repack<4, nvfp4_levels>);
    case nibbles:
      return with(repack<4, nibbles_in_turn>);
    case q8_0:
    case signed_bytes:
      return with(repack<8, eight_bits<128>>);
    case bytes:
      return with(repack<8, eight_bits<0>>);
    case fp8:
      return repack_fp8(from, groups, lines);
    default:  // all in the header
      return;
  }
}

// words[i][lane] becomes the i-th 32 bits of the lane's row, four by four.
template <int kWords>
PADDOCK_INLINE void transpose_words(const std::byte* const* rows, void* words) {
  using Four = uint32_t __attribute__((vector_size(16), aligned(1), may_alias));
  for (int lane = 0; lane < kLanes; lane += 4) {
    PADDOCK_UNROLL for (int i = 0; i < kWords / 4; ++i) {
      const auto row = PADDOCK_LAMBDA(int r) {
        return reinterpret_cast<const Four*>(rows[lane + r])[i];
      };
      const Four pairs[] = {__builtin_shufflevector(row(0), row(1), 0, 4, 1, 5),
                            __builtin_shufflevector(row(2), row(3), 0, 4, 1, 5),
                            __builtin_shufflevector(row(0), row(1), 2, 6, 3, 7),
                            __builtin_shufflevector(row(2), row(3), 2, 6, 3, 7)};
      Four* to = static_cast<Four*>(words) + i * kLanes + lane / 4;
      PADDOCK_UNROLL for (int j = 0; j < 4; j += 2) {
        to[j * kLanes / 4] = __builtin_shufflevector(pairs[j], pairs[j + 1], 0, 1, 4, 5);
        to[(j + 1) * kLanes / 4] = __builtin_shufflevector(pairs[j], pairs[j + 1], 2, 3, 6, 7);
      }
    }
  }
}

void transpose_group(const std::byte* const* rows, Format format, float* lines) {
  if (format == Format::f32) return transpose_words<kGroup>(rows, lines);
  alignas(64) float wide[kLanes][kGroup];
  if (format == Format::bf16) {
    transpose_words<kGroup / 2>(rows, wide);
    for (int pair = 0; pair < kGroup / 2; ++pair) {
      const Vec both = load(wide[pair / 2] + pair % 2 * kLanes);
      store(lines + 2 * pair * kLanes, shift_bits_left(both, 16));
      store(lines + (2 * pair + 1) * kLanes, keep_bits(both, 0xFFFF0000u));
    }
    return;
  }
  const std::byte* wide_rows[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) {
    uint16_t halves[kGroup];
    __builtin_memcpy(halves, rows[lane], sizeof halves);
    for (int i = 0; i < kGroup; i += kLanes) store(wide[lane] + i, load_f16(halves + i));
    wide_rows[lane] = reinterpret_cast<const std::byte*>(wide[lane]);
  }
  transpose_words<kGroup>(wide_rows, lines);
}

}  // namespace
}  // namespace paddock
