// Decodes the GGUF types that stay as the file has them, each time that they are used. All but
// IQ1_M have an f16 unit, which comes last here.
#pragma once

#include "math/weights/block_reading.h"

namespace paddock {
namespace {

// A byte is a fraction of 256 with five digits in base three, or four in the last word. A run of
// words gives the first digit of all its bytes, then the second, and so on.
PADDOCK_INLINE void decode_tq1_0(const Layout&, Fields block, Unpacking to) {
  const auto digits = PADDOCK_LAMBDA(int word, int count, int first_quad, int quads_apart) {
    const auto bytes = (RegWords)block.word(word);
    RegWords even = bytes, odd = bytes >> 8;
    PADDOCK_UNROLL for (int digit = 0; digit < count; ++digit) {
      even = (even & 255) * 3, odd = (odd & 255) * 3;
      to.set_quad(first_quad + digit * quads_apart,
                  (RegBits)(even >> 8 | (odd & 0xFF00)) + 127 * kOneInEachByte);
    }
  };
  PADDOCK_KEEP_LOOP for (int word = 0; word < 12; ++word) {
    digits(word, 5, word < 8 ? word : 32 + word, word < 8 ? 8 : 4);
  }
  digits(12, 4, 60, 1);
  const Reg unit = block.f16(52);
  for (int group = 0; group < kBlockGroups; ++group) to.set_step(group, unit);
}

PADDOCK_INLINE void decode_tq2_0(const Layout&, Fields block, Unpacking to) {
  const Reg unit = block.f16(64);
  PADDOCK_KEEP_LOOP for (int group = 0; group < kBlockGroups; ++group) {
    PADDOCK_UNROLL for (int i = 0; i < kGroupQuads; ++i) {
      to.set_quad(group * kGroupQuads + i, block.two_bits(0, group, i) + 127 * kOneInEachByte);
    }
    to.set_step(group, unit);
  }
}

// Replaces each index with its entry.
template <int kEntries, int kCount>
PADDOCK_INLINE void look_up_entries(const uint16_t* __restrict grid, RegWords (&indices)[kCount]) {
#if defined(__AVX512BW__)
  // Each permute serves 64 entries, so a large grid is quicker to read one by one.
  if constexpr (kEntries <= 1024) {
    PADDOCK_KEEP_LOOP for (RegWords& index : indices) index = permute_words<kEntries>(grid, index);
    return;
  }
#endif
  using Word __attribute__((may_alias)) = uint16_t;
  Word* words = reinterpret_cast<Word*>(indices);
  _Pragma("GCC unroll 8") for (int i = 0; i < 2 * kRegLanes * kCount; ++i) {
    unsigned entry = grid[words[i]];
    asm("" : "+r"(entry));  // or the compiler would fill a vector lane by lane, which is slower
    words[i] = entry;
  }
}

// The other types index a grid. An entry has a nibble for each input of a quad, in the order 0, 2,
// 1, 3. It holds three bits for one quad, or two for each of two. With the weight's sign above
// them, those are an index into the type's kLevels.
//
// A Code also has kEncoding, kQuads for an entry, and these functions:
// indices(block, group, pair of entries), signs(block, group), unit(block), scale(block, part).
template <class Code>
PADDOCK_INLINE void decode_grid(const Layout& layout, Fields block, Unpacking to) {
  static constexpr LookUpTable kTable(Code::kLevels, 128);
  constexpr int kPairs = kGroupQuads / Code::kQuads / 2;
  constexpr int kParts = info_of(form_of(Code::kEncoding).format).parts;
  RegWords entries[kBlockGroups * kPairs];
  const Reg unit = Code::unit(block);
  PADDOCK_KEEP_LOOP for (unsigned group = 0; group < kBlockGroups; ++group) {
    PADDOCK_UNROLL for (int i = 0; i < kPairs; ++i) {
      entries[group * kPairs + i] = (RegWords)Code::indices(block, group, i);
    }
    PADDOCK_UNROLL for (int i = 0; i < kParts; ++i) {
      const int part = group * kParts + i;
      to.set_step(part, unit * to_floats(2 * Code::scale(block, part) + 1));
    }
  }
  look_up_entries<form_of(Code::kEncoding).grid_entries>(layout.grid, entries);
  const BitSpreader spread(3);
  PADDOCK_KEEP_LOOP for (unsigned group = 0; group < kBlockGroups; ++group) {
    const RegBits signs = Code::signs(block, group);
    PADDOCK_UNROLL for (int at = 0; at < 2 * kPairs; ++at) {
      const auto pair = (RegBits)entries[group * kPairs + at / 2];
      const RegBits entry = at % 2 ? pair >> 16 : pair & 0xFFFF, nibbles = entry | entry << 12;
      PADDOCK_UNROLL for (int i = 0; i < Code::kQuads; ++i) {
        const int quad = at * Code::kQuads + i;
        const RegBits sizes = nibbles >> 2 * i & (Code::kQuads == 1 ? 7 : 3) * kOneInEachByte;
        to.set_quad(group * kGroupQuads + quad, kTable[sizes | spread(signs >> 4 * quad & 15)]);
      }
    }
  }
}

// The first two bytes of a word or the second two, each in 16 bits, under its share of `tops`.
PADDOCK_INLINE RegBits two_indices(RegBits bytes, int which, RegBits tops = RegBits{},
                                   int width = 0) {
  const RegBits two = which ? bytes >> 16 : bytes & 0xFFFF;
  return ((two | two << 8) & 0x00FF00FF) |
         ((tops << 8 | tops << (24 - width)) & ((1 << width) - 1) * 0x01000100);
}

// Of eight signs, an even number is negative, so a byte's last is not stored.
PADDOCK_INLINE RegBits with_last_signs(RegBits sevens) {
  static constexpr int8_t kParities[16] = {0, 1, 1, 0, 1, 0, 0, 1, 1, 0, 0, 1, 0, 1, 1, 0};
  static constexpr LookUpTable kTable(kParities, 0);
  return sevens | kTable[(sevens ^ sevens >> 4) & 15 * kOneInEachByte] << 7;
}

// From four runs of seven that lie side by side.
PADDOCK_INLINE RegBits unpack_signs(RegBits word) {
  const RegBits pairs = (word & 0x3FFF) | (word << 2 & 0x3FFF0000);
  return with_last_signs((pairs & 0x007F007F) | (pairs << 1 & 0x7F007F00));
}

// IQ1's weights lie an eighth above or below -1, 0 and 1, so we count eighths. Eight share a side.
struct Iq1 {
  static constexpr int kQuads = 2;
  static constexpr int8_t kLevels[16] = {-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7};
};

// 32 bytes of indices. A group's two more have three bits for each index, its scale and its side.
struct Iq1S : Iq1 {
  static constexpr Encoding kEncoding = Encoding::iq1_s;
  static PADDOCK_INLINE RegBits indices(Fields block, int group, int i) {
    return two_indices(block.word(group), i, block.bits(32 + 2 * group, 6 * i, 6), 3);
  }
  static PADDOCK_INLINE RegBits signs(Fields block, int group) {
    return block.signed_bits(32 + 2 * group, 15, 1);
  }
  static PADDOCK_INLINE Reg unit(Fields block) { return block.f16(48) * 0.125f; }
  static PADDOCK_INLINE RegBits scale(Fields block, int i) { return block.bits(32 + 2 * i, 12, 3); }
};

// 32 bytes of indices, and a nibble for each with three more bits and its side. Each of the last
// four pairs of bytes has four scales of three bits, and a nibble of the unit.
struct Iq1M : Iq1 {
  static constexpr Encoding kEncoding = Encoding::iq1_m;
  static PADDOCK_INLINE RegBits indices(Fields block, int group, int i) {
    return two_indices(block.word(group), i, block.byte(32 + 2 * group + i), 4) & 0x07FF07FF;
  }
  static PADDOCK_INLINE RegBits signs(Fields block, int group) {
    const RegBits four = block.bits(32 + 2 * group, 0, 16), pairs = (four | four << 8) & 0x00880088;
    const RegBits ones = (pairs >> 3 | pairs << 1) & kOneInEachByte;
    return (ones << 8) - ones;
  }
  static PADDOCK_INLINE Reg unit(Fields block) {
    RegBits nibbles = {};
    PADDOCK_UNROLL for (int i = 0; i < 4; ++i) nibbles |= block.bits(49 + 2 * i, 4, 4) << 4 * i;
    return from_halves(nibbles) * 0.125f;
  }
  static PADDOCK_INLINE RegBits scale(Fields block, int i) {
    return block.bits(48 + i / 4 * 2, i % 4 * 3, 3);
  }
};

template <Encoding kType>
struct Iq2 {
  static constexpr Encoding kEncoding = kType;
  static constexpr int kQuads = 2;
  static constexpr int8_t kLevels[16] = {8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43};
  static PADDOCK_INLINE Reg unit(Fields block) {
    return block.f16(form_of(kType).bytes - 2) * 0.125f;
  }
};

// A group has a word of four indices, and a word of their signs and its scale.
struct Iq2Xxs : Iq2<Encoding::iq2_xxs> {
  static PADDOCK_INLINE RegBits indices(Fields block, int group, int i) {
    return two_indices(block.word(2 * group), i);
  }
  static PADDOCK_INLINE RegBits signs(Fields block, int group) {
    return unpack_signs(block.word(2 * group + 1));
  }
  static PADDOCK_INLINE RegBits scale(Fields block, int i) { return block.bits(8 * i + 7, 4, 4); }
};

// An index of nine bits shares two bytes with its signs. Then comes a scale for each half.
struct Iq2Xs : Iq2<Encoding::iq2_xs> {
  static PADDOCK_INLINE RegBits indices(Fields block, int group, int i) {
    return block.word(2 * group + i) & 0x01FF01FF;
  }
  static PADDOCK_INLINE RegBits signs(Fields block, int group) {
    const auto two = PADDOCK_LAMBDA(RegBits word) {
      return (word >> 9 & 0x7F) | (word >> 17 & 0x7F00);
    };
    return with_last_signs(two(block.word(2 * group)) | two(block.word(2 * group + 1)) << 16);
  }
  static PADDOCK_INLINE RegBits scale(Fields block, int i) { return block.bits(64, 4 * i, 4); }
};

// 32 bytes of indices, 32 of signs, two more bits for each index, and a scale for each half.
struct Iq2S : Iq2<Encoding::iq2_s> {
  static PADDOCK_INLINE RegBits indices(Fields block, int group, int i) {
    return two_indices(block.word(group), i, block.bits(64 + group, 4 * i, 4), 2);
  }
  static PADDOCK_INLINE RegBits signs(Fields block, int group) { return block.word(8 + group); }
  static PADDOCK_INLINE RegBits scale(Fields block, int i) { return block.bits(72, 4 * i, 4); }
};

// 64 bytes of indices, and then each group's signs and scale as in IQ2_XXS.
struct Iq3Xxs {
  static constexpr Encoding kEncoding = Encoding::iq3_xxs;
  static constexpr int kQuads = 1;
  static constexpr int8_t kLevels[16] = {4,  12,  20,  28,  36,  44,  52,  62,
                                         -4, -12, -20, -28, -36, -44, -52, -62};
  static PADDOCK_INLINE RegBits indices(Fields block, int group, int i) {
    return two_indices(block.word(2 * group + i / 2), i % 2);
  }
  static PADDOCK_INLINE RegBits signs(Fields block, int group) {
    return unpack_signs(block.word(16 + group));
  }
  static PADDOCK_INLINE Reg unit(Fields block) { return block.f16(96) * 0.25f; }
  static PADDOCK_INLINE RegBits scale(Fields block, int i) { return block.bits(67 + 4 * i, 4, 4); }
};

// 64 bytes of indices, a ninth bit for each, 32 bytes of signs, and a scale for each group.
struct Iq3S {
  static constexpr Encoding kEncoding = Encoding::iq3_s;
  static constexpr int kQuads = 1;
  static constexpr int8_t kLevels[16] = {1,  3,  5,  7,  9,  11,  13,  15,
                                         -1, -3, -5, -7, -9, -11, -13, -15};
  static PADDOCK_INLINE RegBits indices(Fields block, int group, int i) {
    return two_indices(block.word(2 * group + i / 2), i % 2, block.bits(64 + group, 2 * i, 2), 1);
  }
  static PADDOCK_INLINE RegBits signs(Fields block, int group) { return block.word(18 + group); }
  static PADDOCK_INLINE Reg unit(Fields block) { return block.f16(108); }
  static PADDOCK_INLINE RegBits scale(Fields block, int i) { return block.bits(104, 4 * i, 4); }
};

// By Encoding, from tq1_0.
constexpr decltype(BlockReader::read_scales) kDecoders[] = {
    in_each_lane<decode_tq1_0>,        in_each_lane<decode_tq2_0>,
    in_each_lane<decode_grid<Iq1S>>,   in_each_lane<decode_grid<Iq1M>>,
    in_each_lane<decode_grid<Iq2Xxs>>, in_each_lane<decode_grid<Iq2Xs>>,
    in_each_lane<decode_grid<Iq2S>>,   in_each_lane<decode_grid<Iq3Xxs>>,
    in_each_lane<decode_grid<Iq3S>>};

}  // namespace
}  // namespace paddock
