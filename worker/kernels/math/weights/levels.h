// Where a group's values lie in its lines, at any width.
//
// Byte i of a lane has input i of some quads. As many levels as fit lie whole, from the low bits
// up, and go through the lines in turn. The top bits that are left make up the last quads. That
// takes fewer operations to read than planes of high bits do.
#pragma once

#include "math/weights/block_reading.h"

namespace paddock {
namespace {

// So many bits of a level, from its bit `to`, lie in a line's bytes from their bit `from`.
struct BitRun {
  int line, from, to, width;
};

template <int kBits>
struct BitRuns {
  BitRun of_quad[kGroupQuads][3] = {};

  constexpr BitRuns() {
    constexpr int kWhole = 8 / kBits * kBits;  // quads of a group, and bits of a byte
    int line = 0, from = kWhole;
    for (int quad = 0; quad < kGroupQuads; ++quad) {
      if (quad < kWhole) of_quad[quad][0] = {quad % kBits, quad / kBits * kBits, 0, kBits};
      for (int to = 0, run = 0; quad >= kWhole && to < kBits; ++run) {
        const int width = lesser(8 - from, kBits - to);
        of_quad[quad][run] = {line, from, to, width};
        to += width, from += width;
        if (from == 8) ++line, from = kWhole;
      }
    }
  }
};
template <int kBits>
constexpr BitRuns<kBits> kBitRuns;

template <int kBits, class QuadOf>
PADDOCK_INLINE void write_levels(std::byte* lines, QuadOf quad_of) {
  RegBits packed[kBits] = {};
  PADDOCK_UNROLL for (int quad = 0; quad < kGroupQuads; ++quad) {
    const RegBits levels = quad_of(quad);
    PADDOCK_UNROLL for (int i = 0; i < 3; ++i) {
      const BitRun run = kBitRuns<kBits>.of_quad[quad][i];
      packed[run.line] |= (levels >> run.to & ((1u << run.width) - 1) * kOneInEachByte) << run.from;
    }
  }
  PADDOCK_UNROLL for (int i = 0; i < kBits; ++i) store_bits(lines + i * kLineBytes, packed[i]);
}

// Each byte four times over, for kernels that have no register to spare for a mask.
constexpr struct ByteMasks {
  uint32_t words[256];
  constexpr ByteMasks() : words() {
    for (int i = 0; i < 256; ++i) words[i] = i * kOneInEachByte;
  }
} kByteMasks;

template <Format kFormat>
constexpr LookUpTable kLevelTable(info_of(kFormat).table, info_of(kFormat).zero);

// One group of some panels. `reg` counts registers of outputs across them.
template <Format kFormat, bool kSparesRegisters = false>
struct Levels {
  static constexpr int kBits = info_of(kFormat).bits;
  static constexpr bool kLooksUp = kFormat >= Format::iq4 && kFormat <= Format::nvfp4;

  const std::byte* lines;
  size_t panel_stride = 0;
  const std::byte* masks = reinterpret_cast<const std::byte*>(&kByteMasks);
  const std::byte* table = find_table();

  // Each lane has four neighbouring levels of one output, a byte apiece.
  PADDOCK_INLINE RegBits quad(int quad, int reg) const {
    const Fields fields{lines + reg / kRegs * panel_stride + reg % kRegs * sizeof(Reg)};
    if constexpr (kBits == 8) return fields.word(quad);
    RegBits levels = {};
    PADDOCK_UNROLL for (int i = 0; i < 3; ++i) {
      const BitRun run = kBitRuns<kBits>.of_quad[quad][i];
      const int mask = ((1 << run.width) - 1) << run.to;
      if (!mask) continue;
      levels |=
          fields.word(run.line) >> (run.from - run.to) &
          (kSparesRegisters ? broadcast_bits(masks + 4 * mask) : RegBits{} + mask * kOneInEachByte);
    }
    if constexpr (kLooksUp) return (*reinterpret_cast<const LookUpTable*>(table))[levels];
    return levels;
  }

  PADDOCK_INLINE void forget_loads() {
    if constexpr (!kSparesRegisters) return;
    forget(lines);
    if constexpr (kBits < 8) forget(masks);
    if constexpr (kLooksUp) forget(table);
  }

 private:
  static PADDOCK_INLINE const std::byte* find_table() {
    if constexpr (kLooksUp) return reinterpret_cast<const std::byte*>(&kLevelTable<kFormat>);
    return nullptr;
  }
};

// An E4M3 number, moved into an f16's bits, is this many times too small.
constexpr float kFp8Factor = 256;

// One input's weights, for the lanes from `lane` on, less that factor.
PADDOCK_INLINE Reg read_fp8(const std::byte* lines, int input, int lane) {
  using Pairs = int16_t __attribute__((vector_size(sizeof(Reg) / 2)));
  using Unsigned = uint16_t __attribute__((vector_size(sizeof(Reg) / 2)));
  Unsigned pairs;
  __builtin_memcpy(&pairs, lines + (input / 2 * kLanes + lane) * 2, sizeof pairs);
  const Unsigned moved = (Unsigned)((Pairs)(input % 2 ? pairs : pairs << 8) >> 1) & 0xBF80;
  uint16_t halves[kRegLanes];
  __builtin_memcpy(halves, &moved, sizeof halves);
  return widen_f16(halves);
}

}  // namespace
}  // namespace paddock
