// Integer products over an int8 or int4 cache. Their sums are exact.
#pragma once

#include "math/attention/butterflies.h"
#include "math/attention/multiplier.h"

namespace paddock {
namespace {

// A quad is four terms of each lane's sum, a byte each. A square has four quads, and these read
// one register of one.
struct ByteQuads {
  static constexpr KvFormat kFormat = KvFormat::int8;
  static PADDOCK_INLINE RegBits read(const std::byte* square, int quad, int reg) {
    return (RegBits)load(square + quad * kLineBytes).reg[reg];
  }
};

// Positions are stored by different threads, so a byte's two nibbles must be of one position. For
// keys, a line holds two quads.
struct KeyNibbleQuads {
  static constexpr KvFormat kFormat = KvFormat::int4;
  static PADDOCK_INLINE RegBits read(const std::byte* square, int quad, int reg) {
    return ByteQuads::read(square, quad / 2, reg) >> quad % 2 * 4 & 0x0F0F0F0F;
  }
};

// For values, half a line holds a quad, with the last eight lanes in the high nibbles. A set whose
// register is a whole line defines load_twice, which puts half a line in both its halves.
struct ValueNibbleQuads {
  static constexpr KvFormat kFormat = KvFormat::int4;
  static PADDOCK_INLINE RegBits read(const std::byte* square, int quad, int reg) {
    const std::byte* half = square + quad * kLineBytes / 2;
#if PADDOCK_REG_BYTES == 64
    static_cast<void>(reg);
    return load_twice(half) >> (lane_numbers() / 8 * 4) & 0x0F0F0F0F;
#else
    const Reg bytes = reinterpret_cast<const UnalignedReg*>(half)[reg % (kRegs / 2)];
    return (RegBits)bytes >> reg / (kRegs / 2) * 4 & 0x0F0F0F0F;
#endif
  }
};

// Each Dot takes a square at a time, and keeps its integer sums in the bits of floats.
template <class Quads, class Integer>
struct LevelDot {
  using Input = Integer;
  static constexpr KvFormat kFormat = Quads::kFormat;
  static constexpr int kDepth = kLanes;
  // Whether int8 levels are stored as they are, and not with 128 added.
  static constexpr bool kIsSigned = false;
  // Which of a lane's four bytes holds a term.
  static constexpr int byte_of(int term) { return term % 4; }
  static void reorder(auto&) {}

 protected:
  // Does sum = add(sum, levels(square, reg), word), with the word at `inputs` in each row.
  template <int kCount, int kWidth, class Panel, class Levels, class Add>
  static PADDOCK_INLINE void add_words(Vec (&sums)[kCount][kWidth], const Input* inputs,
                                       size_t stride, Panel panel, Levels levels, Add add) {
    outer_product<kCount, kWidth * kRegs>(
        PADDOCK_LAMBDA(int r) { return broadcast_bits(inputs + r * stride); },
        PADDOCK_LAMBDA(int i) { return levels(panel(i / kRegs), i % kRegs); },
        PADDOCK_LAMBDA(int r, int i, RegBits word, RegBits of_cache) {
          Reg& sum = sums[r][i / kRegs].reg[i % kRegs];
          RegBits total = add((RegBits)sum, of_cache, word);
          settle(total);
          sum = (Reg)total;
        });
    reload();
  }
};

// For an instruction that adds four products of bytes to each lane.
template <RegBits (*kDot)(RegBits sum, RegBits levels, RegBits inputs), bool kSigned = false>
struct ByteLevels {
  template <class Quads>
  struct Dot : LevelDot<Quads, int8_t> {
    static constexpr int kSums = kAccumulators;
    static constexpr bool kIsSigned = kSigned;

    static PADDOCK_INLINE void add(auto& sums, const int8_t* inputs, size_t stride, auto panel) {
      PADDOCK_UNROLL for (int quad = 0; quad < 4; ++quad) {
        Dot::add_words(
            sums, inputs + 4 * quad, stride, panel,
            PADDOCK_LAMBDA(const std::byte* square, int reg) {
              return Quads::read(square, quad, reg);
            },
            kDot);
      }
    }
  };
};

// For one that gives each lane the sum of two products of 16 bits.
template <RegBits (*kMultiplyWords)(RegBits, RegBits)>
struct WordLevels {
  template <class Quads>
  struct Dot : LevelDot<Quads, int16_t> {
    static constexpr int kSums = kAccumulators;
    // The even bytes are the first two terms, so that a mask or a shift widens a pair.
    static constexpr int byte_of(int term) { return term % 2 * 2 + term / 2 % 2; }

    static PADDOCK_INLINE void add(auto& sums, const int16_t* inputs, size_t stride, auto panel) {
      PADDOCK_UNROLL for (int pair = 0; pair < 8; ++pair) {
        Dot::add_words(
            sums, inputs + 2 * pair, stride, panel,
            PADDOCK_LAMBDA(const std::byte* square, int reg) {
              const RegWords quad = (RegWords)Quads::read(square, pair / 2, reg);
              return (RegBits)(pair % 2 ? quad >> 8 : quad & 0xFF);
            },
            PADDOCK_LAMBDA(RegBits sum, RegBits levels, RegBits words) {
              return sum + kMultiplyWords(levels, words);
            });
      }
    }
  };
};

// For one that gives 16 bits the sum of two products of bytes. With nibbles, a square's fit there.
template <RegBits (*kMultiplyBytes)(RegBits levels, RegBits inputs),
          RegBits (*kMultiplyWords)(RegBits, RegBits)>
struct NibbleLevels {
  template <class Quads>
  struct Dot : LevelDot<Quads, int8_t> {
    static constexpr int kSums = kAccumulators * 2 / 3;

    template <int kCount, int kWidth>
    static PADDOCK_INLINE void add(Vec (&sums)[kCount][kWidth], const int8_t* inputs, size_t stride,
                                   auto panel) {
      PADDOCK_UNROLL for (int i = 0; i < kWidth * kRegs; ++i) {
        RegBits quads[4];
        PADDOCK_UNROLL for (int quad = 0; quad < 4; ++quad) {
          quads[quad] = Quads::read(panel(i / kRegs), quad, i % kRegs);
        }
        PADDOCK_UNROLL for (int r = 0; r < kCount; ++r) {
          RegWords words{};
          PADDOCK_UNROLL for (int quad = 0; quad < 4; ++quad) {
            words += (RegWords)kMultiplyBytes(quads[quad],
                                              broadcast_bits(inputs + r * stride + 4 * quad));
          }
          Reg& sum = sums[r][i / kRegs].reg[i % kRegs];
          RegBits total = (RegBits)sum + kMultiplyWords((RegBits)words, RegBits{} + 0x00010001);
          settle(total);
          sum = (Reg)total;
        }
        reload();
      }
    }
  };
};

}  // namespace
}  // namespace paddock
