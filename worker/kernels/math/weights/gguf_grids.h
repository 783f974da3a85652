// Decodes the GGUF types that store indices into a grid. An entry has eight levels plus 128 in IQ2,
// and four in IQ3. All but IQ1_M have an f16 unit, which comes last here.
#pragma once

#include "math/weights/block_reading.h"

namespace paddock {
namespace {

PADDOCK_INLINE RegBits gather(const uint32_t* grid, RegBits indices) {
  RegBits found = {};
  PADDOCK_UNROLL for (int lane = 0; lane < kRegLanes; ++lane) found[lane] = grid[indices[lane]];
  return found;
}

// Mirrors about 128 the levels whose bit is set, among the low four.
PADDOCK_INLINE RegBits with_signs(RegBits levels, RegBits signs) {
  const RegBits ones = spread_bits(signs & 15);
  return (levels ^ ((ones << 8) - ones)) + ones;
}

// Of eight signs, an even number is negative, so the last is not stored.
PADDOCK_INLINE RegBits eight_signs(RegBits seven) {
  RegBits parity = seven ^ seven >> 4;
  parity ^= parity >> 2;
  return seven | (parity ^ parity >> 1) << 7;
}

PADDOCK_INLINE void set_eight(Block block, int eighth, RegBits index, RegBits signs, Levels to) {
  PADDOCK_KEEP_LOOP for (int i = 0; i < 2; ++i) {
    to.set_quad(2 * eighth + i, with_signs(gather(block.grid + i, 2 * index), signs >> 4 * i));
  }
}

PADDOCK_INLINE Reg odd_multiple(Reg unit, RegBits scale) { return unit * to_floats(2 * scale + 1); }

// A group has a word of four indices, and a word of their signs and its scale.
PADDOCK_INLINE void decode_iq2_xxs(Block block, int group, Levels to) {
  PADDOCK_KEEP_LOOP for (int i = 0; i < 4; ++i) {
    const RegBits signs = eight_signs(block.bits(8 * group + 4, 7 * i, 7));
    set_eight(block, i, block.byte(8 * group + i), signs, to);
  }
  to.set_scale(odd_multiple(block.f16(64) * 0.125f, block.bits(8 * group + 7, 4, 4)));
}

// An index of nine bits shares two bytes with its signs. Then comes a scale for each half.
PADDOCK_INLINE void decode_iq2_xs(Block block, int group, Levels to) {
  PADDOCK_KEEP_LOOP for (int i = 0; i < 4; ++i) {
    const RegBits both = block.bits(8 * group + 2 * i, 0, 16);
    set_eight(block, i, both & 511, eight_signs(both >> 9), to);
  }
  for (int half = 0; half < 2; ++half) {
    to.set_half(half, odd_multiple(block.f16(72) * 0.125f, block.bits(64 + group, 4 * half, 4)));
  }
}

// 32 bytes of indices, 32 of signs, two more bits for each index, and a scale for each half.
PADDOCK_INLINE void decode_iq2_s(Block block, int group, Levels to) {
  PADDOCK_KEEP_LOOP for (int i = 0; i < 4; ++i) {
    const RegBits index = block.byte(4 * group + i) | block.bits(64 + group, 2 * i, 2) << 8;
    set_eight(block, i, index, block.byte(32 + 4 * group + i), to);
  }
  for (int half = 0; half < 2; ++half) {
    to.set_half(half, odd_multiple(block.f16(80) * 0.125f, block.bits(72 + group, 4 * half, 4)));
  }
}

// 64 bytes of indices, and then each group's signs and scale as in IQ2_XXS.
PADDOCK_INLINE void decode_iq3_xxs(Block block, int group, Levels to) {
  PADDOCK_KEEP_LOOP for (int i = 0; i < 8; ++i) {
    const RegBits signs = eight_signs(block.bits(64 + 4 * group, i / 2 * 7, 7)) >> i % 2 * 4;
    to.set_quad(i, with_signs(gather(block.grid, block.byte(8 * group + i)), signs));
  }
  to.set_scale(odd_multiple(block.f16(96) * 0.25f, block.bits(67 + 4 * group, 4, 4)));
}

// 64 bytes of indices, a ninth bit for each, 32 bytes of signs, and a scale for each group.
PADDOCK_INLINE void decode_iq3_s(Block block, int group, Levels to) {
  PADDOCK_KEEP_LOOP for (int i = 0; i < 8; ++i) {
    const RegBits index = block.byte(8 * group + i) | block.bits(64 + group, i, 1) << 8;
    to.set_quad(i, with_signs(gather(block.grid, index), block.bits(72 + 4 * group, 4 * i, 4)));
  }
  to.set_scale(odd_multiple(block.f16(108), block.bits(104, 4 * group, 4)));
}

// An entry of IQ1's grid is one word, which halves the look-ups: each nibble is a level of -1, 0 or
// 1, plus 1, and the low ones come first. A weight lies an eighth above or below, so we count
// those.
PADDOCK_INLINE void set_eighths(Block block, int eighth, RegBits index, RegBits is_below,
                                Levels to) {
  constexpr uint32_t kLow = 15 * kOneInEachByte;
  const RegBits lowest = (128 - 8 + 1) * kOneInEachByte - (-is_below & 2 * kOneInEachByte);
  const RegBits entry = gather(block.grid, index);
  to.set_quad(2 * eighth, 8 * (entry & kLow) + lowest);
  to.set_quad(2 * eighth + 1, 8 * (entry >> 4 & kLow) + lowest);
}

// 32 bytes of indices. A group's two more have three bits for each index, its scale and its side.
PADDOCK_INLINE void decode_iq1_s(Block block, int group, Levels to) {
  const RegBits rest = block.bits(32 + 2 * group, 0, 16);
  PADDOCK_KEEP_LOOP for (int i = 0; i < 4; ++i) {
    set_eighths(block, i, block.byte(4 * group + i) | (rest >> 3 * i & 7) << 8, rest >> 15, to);
  }
  to.set_scale(odd_multiple(block.f16(48) * 0.125f, rest >> 12 & 7));
}

// 32 bytes of indices, and a nibble for each with three more bits and its side. Each of the last
// four pairs of bytes has four scales of three bits, and a nibble of the f16 unit.
PADDOCK_INLINE void decode_iq1_m(Block block, int group, Levels to) {
  RegBits unit = {};
  PADDOCK_KEEP_LOOP for (int i = 0; i < 4; ++i) {
    const RegBits rest = block.bits(32 + 2 * group, 4 * i, 4);
    set_eighths(block, i, block.byte(4 * group + i) | (rest & 7) << 8, rest >> 3, to);
    unit |= block.bits(49 + 2 * i, 4, 4) << 4 * i;
  }
  for (int half = 0, i = 2 * group; half < 2; ++half, ++i) {
    const RegBits scale = block.bits(48 + i / 4 * 2, i % 4 * 3, 3);
    to.set_half(half, odd_multiple(from_halves(unit) * 0.125f, scale));
  }
}

}  // namespace
}  // namespace paddock
