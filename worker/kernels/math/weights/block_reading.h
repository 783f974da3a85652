// Bit fields of quantized blocks. Each lane holds another row's block, so one pass reads as many
// rows as a register has lanes.
#pragma once

#include "math/vec.h"

namespace paddock {
namespace {

constexpr uint32_t kOneInEachByte = 0x01010101;

PADDOCK_INLINE Reg load_reg(const void* from) { return *static_cast<const UnalignedReg*>(from); }
PADDOCK_INLINE RegBits load_bits(const void* from) { return (RegBits)load_reg(from); }
PADDOCK_INLINE void store_reg(void* to, Reg value) { *static_cast<UnalignedReg*>(to) = value; }
PADDOCK_INLINE void store_bits(void* to, RegBits value) { store_reg(to, (Reg)value); }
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

// Each of four bits becomes bit `at` of a byte.
struct BitSpreader {
  // Given the constant, the compiler would multiply with five shifts and additions.
  PADDOCK_INLINE explicit BitSpreader(int at) : at(at), factor(RegBits{} + (0x204081u << at)) {
    settle(factor);
  }
  PADDOCK_INLINE RegBits operator()(RegBits four) const {
    return four * factor & kOneInEachByte << at;
  }
  const int at;
  RegBits factor;
};

struct Fields {
  const std::byte* lines;  // at the register's first lane

  PADDOCK_INLINE RegBits word(int index) const { return load_bits(lines + index * kLineBytes); }
  // A field that starts so many bits after a byte, and ends in the word in which it starts.
  PADDOCK_INLINE RegBits bits(int byte, int skipped, int width) const {
    const unsigned first = 8 * byte + skipped;
    return word(first / 32) >> first % 32 & ((1u << width) - 1);
  }
  PADDOCK_INLINE RegBits signed_bits(int byte, int skipped, int width) const {
    const unsigned first = 8 * byte + skipped;
    return (RegBits)((RegInts)(word(first / 32) << (32 - width - first % 32)) >> (32 - width));
  }
  PADDOCK_INLINE RegBits byte(int index) const { return bits(index, 0, 8); }
  PADDOCK_INLINE Reg f16(int byte) const { return from_halves(word(byte / 4) >> byte % 4 * 8); }
  // The same field of each of a word's bytes.
  PADDOCK_INLINE RegBits quad(int index, int skipped, int width) const {
    return word(index) >> skipped & ((1u << width) - 1) * kOneInEachByte;
  }
  // From four words that have a group's first half in their low nibbles.
  PADDOCK_INLINE RegBits nibbles(int first_word, int quad_index) const {
    return quad(first_word + quad_index % 4, quad_index / 4 * 4, 4);
  }
  // Four groups share eight words, with two bits of each byte.
  PADDOCK_INLINE RegBits two_bits(int first_word, int group, int quad_index) const {
    return quad(first_word + group / 4 * 8 + quad_index, group % 4 * 2, 2);
  }
};

// A register's lanes of a block that is being unpacked.
struct Unpacking {
  UnpackedBlock& block;
  int lane;

  PADDOCK_INLINE void set_quad(int index, RegBits levels) const {
    store_bits(block.quads[index] + lane, levels);
  }
  PADDOCK_INLINE void set_step(int part, Reg step) const {
    store_reg(block.steps[part] + lane, step);
  }
  PADDOCK_INLINE void set_offset(int part, Reg offset) const {
    store_reg(block.offsets[part] + lane, offset);
  }
};

template <void (*kRead)(const Layout&, Fields, Unpacking)>
void in_each_lane(const Layout& layout, const std::byte* block, size_t stride, int panels,
                  UnpackedBlock* to) {
  for (int panel = 0; panel < panels; ++panel, block += stride) {
    PADDOCK_KEEP_LOOP for (int lane = 0; lane < kLanes; lane += kRegLanes) {
      kRead(layout, {block + 4 * lane}, {to[panel], lane});
    }
  }
}

}  // namespace
}  // namespace paddock
