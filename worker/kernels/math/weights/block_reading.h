// What the decoders of quantized blocks share. Each lane holds another row's block, so one pass
// decodes as many rows as a register has lanes.
#pragma once

#include "math/vec.h"
#include "weights/encodings.h"

namespace paddock {
namespace {

constexpr uint32_t kOneInEachByte = 0x01010101;

PADDOCK_INLINE RegBits load_bits(const uint32_t* from) {
  return (RegBits) * reinterpret_cast<const UnalignedReg*>(from);
}
PADDOCK_INLINE void store_bits(void* to, RegBits value) {
  *static_cast<UnalignedReg*>(to) = (Reg)value;
}
PADDOCK_INLINE Reg to_floats(RegBits integers) {
  return __builtin_convertvector((RegInts)integers, Reg);
}

// From the low sixteen bits.
PADDOCK_INLINE Reg from_halves(RegBits bits) {
  using Halves = uint16_t __attribute__((vector_size(sizeof(Reg) / 2)));
  const Halves narrow = __builtin_convertvector(bits, Halves);
  uint16_t halves[kRegLanes];
  __builtin_memcpy(halves, &narrow, sizeof halves);
  return widen_f16(halves);
}

// Each of four bits becomes the lowest of a byte.
PADDOCK_INLINE RegBits spread_bits(RegBits four) { return four * 0x204081 & kOneInEachByte; }

struct Block {
  const uint32_t* words;
  const uint32_t* grid;

  PADDOCK_INLINE RegBits word(int index) const { return load_bits(words + index * kLanes); }
  // A field that starts so many bits into a byte, and ends in the same word.
  PADDOCK_INLINE RegBits bits(int byte, int skipped, int width) const {
    const unsigned first = 8 * byte + skipped;
    return word(first / 32) >> first % 32 & ((1u << width) - 1);
  }
  PADDOCK_INLINE RegBits byte(int index) const { return bits(index, 0, 8); }
  PADDOCK_INLINE Reg f16(int byte) const { return from_halves(bits(byte, 0, 16)); }
  // The same field of each of a word's bytes.
  PADDOCK_INLINE RegBits quad(int index, int skipped, int width) const {
    return word(index) >> skipped & ((1u << width) - 1) * kOneInEachByte;
  }
  // From four words that have a group's first half in their low nibbles.
  PADDOCK_INLINE RegBits nibbles(int first_word, int quad_index) const {
    return quad(first_word + quad_index % 4, quad_index / 4 * 4, 4);
  }
};

// Where a decoder leaves one group.
struct Levels {
  LevelGroup& group;
  int lane;

  PADDOCK_INLINE void set_quad(int index, RegBits levels) const {
    store_bits(group.quads[index] + lane, levels);
  }
  template <class QuadOf>
  PADDOCK_INLINE void set_quads(QuadOf quad_of) const {
    PADDOCK_UNROLL for (int i = 0; i < kGroup / 4; ++i) set_quad(i, quad_of(i));
  }
  PADDOCK_INLINE void set_half(int half, Reg step, Reg offset = Reg{}) const {
    store_bits(group.steps[half] + lane, (RegBits)step);
    store_bits(group.offsets[half] + lane, (RegBits)offset);
  }
  PADDOCK_INLINE void set_scale(Reg step, Reg offset = Reg{}) const {
    set_half(0, step, offset);
    set_half(1, step, offset);
  }
};

constexpr LookUpTable kCentredFp4(kFp4Levels, 128);

}  // namespace
}  // namespace paddock
