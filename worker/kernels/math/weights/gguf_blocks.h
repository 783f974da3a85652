// Decodes GGUF's quantized types, but for those with a grid. Places are counted from a block's
// first whole word, so a scale that the file has before it comes last here.
#pragma once

#include "math/weights/block_reading.h"

namespace paddock {
namespace {

PADDOCK_INLINE void decode_q4_0(Block block, int, Levels to) {
  to.set_quads(PADDOCK_LAMBDA(int i) { return block.nibbles(0, i); });
  to.set_scale(block.f16(16));
}

// A step and a floor, and then as Q4_0.
PADDOCK_INLINE void decode_q4_1(Block block, int, Levels to) {
  to.set_quads(PADDOCK_LAMBDA(int i) { return block.nibbles(1, i); });
  to.set_scale(block.f16(0), block.f16(2) + 8 * block.f16(0));
}

// A word with each weight's fifth bit, and then nibbles.
PADDOCK_INLINE void set_five_bits(Block block, int first_word, Levels to) {
  to.set_quads(PADDOCK_LAMBDA(int i) {
    const RegBits fifth = spread_bits(block.bits(4 * first_word, 4 * i, 4));
    return block.nibbles(first_word + 1, i) | fifth << 4;
  });
}

PADDOCK_INLINE void decode_q5_0(Block block, int, Levels to) {
  set_five_bits(block, 0, to);
  to.set_scale(block.f16(20));
}

PADDOCK_INLINE void decode_q5_1(Block block, int, Levels to) {
  set_five_bits(block, 1, to);
  to.set_scale(block.f16(0), block.f16(2));
}

PADDOCK_INLINE void decode_q8_0(Block block, int, Levels to) {
  to.set_quads(PADDOCK_LAMBDA(int i) { return block.word(i) ^ 128 * kOneInEachByte; });
  to.set_scale(block.f16(32));
}

// Four groups share eight words, with two bits of each byte.
PADDOCK_INLINE RegBits two_bits(Block block, int first_word, int group, int quad) {
  return block.quad(first_word + group / 4 * 8 + quad, group % 4 * 2, 2);
}

// Sixteen bytes of a four-bit step and floor, 64 of levels, and the two f16 units.
PADDOCK_INLINE void decode_q2_k(Block block, int group, Levels to) {
  to.set_quads(PADDOCK_LAMBDA(int i) { return two_bits(block, 4, group, i); });
  for (int half = 0; half < 2; ++half) {
    const RegBits both = block.byte(2 * group + half);
    to.set_half(half, block.f16(80) * to_floats(both & 15), -block.f16(82) * to_floats(both >> 4));
  }
}

// 32 bytes of third bits, 64 of low bits, sixteen scales of six bits, and an f16 unit.
PADDOCK_INLINE void decode_q3_k(Block block, int group, Levels to) {
  to.set_quads(PADDOCK_LAMBDA(int i) {
    return two_bits(block, 8, group, i) | block.quad(i, group, 1) << 2;
  });
  for (int half = 0, i = 2 * group; half < 2; ++half, ++i) {
    const RegBits low = block.bits(96 + i % 8, i / 8 * 4, 4);
    const RegBits high = block.bits(104 + i % 4, i / 4 * 2, 2);
    to.set_half(half, block.f16(108) * to_floats((low | high << 4) - 32));
  }
}

// Q4_K and Q5_K start with two f16 units. Then come a step (0) and a floor (1) for each of eight
// groups, in six bits each; the last four groups keep their top two in the bytes of the first four.
PADDOCK_INLINE Reg rung(Block block, int group, int which) {
  const RegBits six_bits =
      group < 4 ? block.bits(4 + group + 4 * which, 0, 6)
                : block.bits(8 + group, 4 * which, 4) | block.bits(group + 4 * which, 6, 2) << 4;
  return block.f16(2 * which) * to_floats(six_bits);
}

// Two groups share eight words, one in the low nibbles and one in the high.
PADDOCK_INLINE RegBits shared_nibbles(Block block, int first_word, int group, int quad) {
  return block.quad(first_word + group / 2 * 8 + quad, group % 2 * 4, 4);
}

PADDOCK_INLINE void decode_q4_k(Block block, int group, Levels to) {
  to.set_quads(PADDOCK_LAMBDA(int i) { return shared_nibbles(block, 4, group, i); });
  const Reg step = rung(block, group, 0);
  to.set_scale(step, 8 * step - rung(block, group, 1));
}

// The fifth bits come before the nibbles: a byte for each input, a bit for each group.
PADDOCK_INLINE void decode_q5_k(Block block, int group, Levels to) {
  to.set_quads(PADDOCK_LAMBDA(int i) {
    return shared_nibbles(block, 12, group, i) | block.quad(4 + i, group, 1) << 4;
  });
  to.set_scale(rung(block, group, 0), -rung(block, group, 1));
}

// 128 bytes of nibbles, 64 of top bits, a signed scale for each sixteen weights, and an f16 unit.
PADDOCK_INLINE void decode_q6_k(Block block, int group, Levels to) {
  to.set_quads(PADDOCK_LAMBDA(int i) {
    const RegBits low = block.quad(group / 4 * 16 + group % 2 * 8 + i, group % 4 / 2 * 4, 4);
    return low | two_bits(block, 32, group, i) << 4;
  });
  for (int half = 0; half < 2; ++half) {
    const RegBits scale = (block.byte(192 + 2 * group + half) ^ 128) - 128;
    to.set_half(half, block.f16(208) * to_floats(scale));
  }
}

constexpr int8_t kIq4Levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                   1,    13,   25,  38,  53,  69,  89,  113};
constexpr LookUpTable kCentredIq4(kIq4Levels, 128);

PADDOCK_INLINE void decode_iq4_nl(Block block, int, Levels to) {
  to.set_quads(PADDOCK_LAMBDA(int i) { return kCentredIq4[block.nibbles(0, i)]; });
  to.set_scale(block.f16(16));
}

// An f16 unit, then the top two bits and the low four of each group's scale.
PADDOCK_INLINE void decode_iq4_xs(Block block, int group, Levels to) {
  to.set_quads(PADDOCK_LAMBDA(int i) { return kCentredIq4[block.nibbles(2 + 4 * group, i)]; });
  const RegBits scale = block.bits(4, 4 * group, 4) | block.bits(2, 2 * group, 2) << 4;
  to.set_scale(block.f16(0) * to_floats(scale - 32));
}

// A byte is a fraction of 256 with five digits in base three, or four in the last word. A run of
// words gives the first digit of all its bytes, then the second, and so on.
PADDOCK_INLINE void decode_tq1_0(Block block, int group, Levels to) {
  static constexpr uint16_t kPowers[] = {1, 3, 9, 27, 81};
  to.set_quads(PADDOCK_LAMBDA(int i) {
    const int quad = 8 * group + i;
    const int word = quad < 40 ? i : quad < 60 ? 8 + i % 4 : 12;
    const int digit = quad < 40 ? group : quad < 60 ? (quad - 40) / 4 : quad - 60;
    const auto tripled = PADDOCK_LAMBDA(RegWords low) { return (low * kPowers[digit] & 255) * 3; };
    const auto bytes = (RegWords)block.word(word);
    return (RegBits)(tripled(bytes) >> 8 | (tripled(bytes >> 8) & 0xFF00));
  });
  to.set_scale(block.f16(52));
}

PADDOCK_INLINE void decode_tq2_0(Block block, int group, Levels to) {
  to.set_quads(PADDOCK_LAMBDA(int i) { return two_bits(block, 0, group, i); });
  to.set_scale(block.f16(64));
}

// The scale is an exponent. Both four-bit floats halve theirs, since our levels are doubled.
PADDOCK_INLINE void decode_mxfp4(Block block, int, Levels to) {
  to.set_quads(PADDOCK_LAMBDA(int i) { return kCentredFp4[block.nibbles(0, i)]; });
  to.set_scale((Reg)(block.byte(16) << 23) * 0.5f);
}

// Four scales of eight bits, which are an f16's but for the bias, then two words for each.
PADDOCK_INLINE void decode_nvfp4(Block block, int group, Levels to) {
  to.set_quads(PADDOCK_LAMBDA(int i) {
    return kCentredFp4[block.quad(1 + 4 * group + i / 4 * 2 + i % 2, i / 2 % 2 * 4, 4)];
  });
  for (int half = 0; half < 2; ++half) {
    const RegBits scale = block.byte(2 * group + half);
    to.set_half(half, from_halves((scale & (RegBits)(scale != 127) & 127) << 7) * 128);
  }
}

}  // namespace
}  // namespace paddock
