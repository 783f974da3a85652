// Sixteen floats, over the registers of whichever instruction set includes this file.
//
// The includer first defines the types of isa/registers.h; the functions add_product, widen_f16,
// narrow_f16, widen_u16 and widen_i8; scale_and_shift, a multiply-add that may overwrite its first
// operand; look_up, which takes each byte as an index into a table of sixteen; settle, which makes
// the compiler finish a sum where it stands, so that a tile is not reordered until it spills; and
// the constants kAccumulators and kTileRows.
//
// All of math/ has internal linkage and calls no inline function of the standard library, so that
// no wide instruction can reach another instruction set's path through the linker.
#pragma once

#include "kernel_set.h"

#define PADDOCK_INLINE inline __attribute__((always_inline))
#define PADDOCK_UNROLL _Pragma("GCC unroll 64")
#define PADDOCK_LAMBDA(...) [&](__VA_ARGS__) __attribute__((always_inline))
#define PADDOCK_KEEP_LOOP _Pragma("GCC unroll 1")

namespace paddock {
namespace {

constexpr int kRegLanes = sizeof(Reg) / sizeof(float);
constexpr int kRegs = kLanes / kRegLanes;
constexpr float kInfinity = __builtin_inff();

constexpr int lesser(int a, int b) { return a < b ? a : b; }
constexpr int greater(int a, int b) { return a > b ? a : b; }
constexpr int divide_up(int a, int b) { return (a + b - 1) / b; }

struct Vec {
  Reg reg[kRegs];
};

#define PADDOCK_EACH_REG(expression)                                           \
  Vec result;                                                                  \
  PADDOCK_UNROLL for (int i = 0; i < kRegs; ++i) result.reg[i] = (expression); \
  return result

using UnalignedReg __attribute__((aligned(2), may_alias)) = Reg;

// Subtracting zero spreads a scalar over the lanes and keeps the sign of a zero.
PADDOCK_INLINE Vec broadcast(float value) { PADDOCK_EACH_REG(value - Reg{}); }
PADDOCK_INLINE RegBits broadcast_bits(const void* from) {
  uint32_t bits;
  __builtin_memcpy(&bits, from, sizeof bits);
  return RegBits{} + bits;
}
PADDOCK_INLINE Vec load(const void* from) {
  PADDOCK_EACH_REG(static_cast<const UnalignedReg*>(from)[i]);
}
PADDOCK_INLINE Vec load_f16(const uint16_t* from) {
  PADDOCK_EACH_REG(widen_f16(from + i * kRegLanes));
}
PADDOCK_INLINE void store(float* to, Vec value) {
  PADDOCK_UNROLL for (int i = 0; i < kRegs; ++i) {
    reinterpret_cast<UnalignedReg*>(to)[i] = value.reg[i];
  }
}

PADDOCK_INLINE Vec operator+(Vec a, Vec b) { PADDOCK_EACH_REG(a.reg[i] + b.reg[i]); }
PADDOCK_INLINE Vec operator-(Vec a, Vec b) { PADDOCK_EACH_REG(a.reg[i] - b.reg[i]); }
PADDOCK_INLINE Vec operator*(Vec a, Vec b) { PADDOCK_EACH_REG(a.reg[i] * b.reg[i]); }
PADDOCK_INLINE Vec operator/(Vec a, Vec b) { PADDOCK_EACH_REG(a.reg[i] / b.reg[i]); }
PADDOCK_INLINE Reg multiply_add(Reg a, Reg b, Reg sum) {
  add_product(sum, a, b);
  return sum;
}
PADDOCK_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
  PADDOCK_EACH_REG(multiply_add(a.reg[i], b.reg[i], sum.reg[i]));
}

// Both return b where either is NaN.
PADDOCK_INLINE Vec max(Vec a, Vec b) {
  PADDOCK_EACH_REG(a.reg[i] > b.reg[i] ? a.reg[i] : b.reg[i]);
}
PADDOCK_INLINE Vec min(Vec a, Vec b) {
  PADDOCK_EACH_REG(a.reg[i] < b.reg[i] ? a.reg[i] : b.reg[i]);
}

PADDOCK_INLINE Vec shift_bits_left(Vec a, int bits) {
  PADDOCK_EACH_REG((Reg)((RegBits)a.reg[i] << bits));
}
PADDOCK_INLINE Vec keep_bits(Vec a, uint32_t mask) {
  PADDOCK_EACH_REG((Reg)((RegBits)a.reg[i] & mask));
}

// Sixteen levels above a zero point, repeated to fill the widest register.
struct alignas(64) LookUpTable {
  uint8_t levels[64];
  constexpr LookUpTable(const int8_t* from, int zero_point) : levels() {
    for (int i = 0; i < 64; ++i) levels[i] = from[i % 16] + zero_point;
  }
  PADDOCK_INLINE RegBits operator[](RegBits nibbles) const {
    return look_up((RegBits) * reinterpret_cast<const UnalignedReg*>(levels), nibbles);
  }
};

// Saturates: one infinity in the cache would turn the rest of its sequence into NaN.
PADDOCK_INLINE void store_f16(uint16_t* to, Vec value) {
  value = min(broadcast(65504.0f), max(broadcast(-65504.0f), value));
  PADDOCK_UNROLL for (int i = 0; i < kRegs; ++i) narrow_f16(to + i * kRegLanes, value.reg[i]);
}

PADDOCK_INLINE Vec load_partial(const float* from, int count, float filler) {
  if (count >= kLanes) return load(from);
  float lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) lanes[i] = i < count ? from[i] : filler;
  return load(lanes);
}

PADDOCK_INLINE void store_partial(float* to, int count, Vec value) {
  if (count >= kLanes) return store(to, value);
  float lanes[kLanes];
  store(lanes, value);
  for (int i = 0; i < count; ++i) to[i] = lanes[i];
}

// A fixed tree over the sixteen lanes, whatever the width of a register.
template <class Combine>
PADDOCK_INLINE float reduce(Vec value, Combine combine) {
  float lanes[kLanes];
  store(lanes, value);
  PADDOCK_UNROLL for (int i = 0; i < 8; ++i) lanes[i] = combine(lanes[i], lanes[i + 8]);
  PADDOCK_UNROLL for (int i = 0; i < 4; ++i) lanes[i] = combine(lanes[i], lanes[i + 4]);
  return combine(combine(lanes[0], lanes[2]), combine(lanes[1], lanes[3]));
}
PADDOCK_INLINE float sum_lanes(Vec value) {
  return reduce(value, [](float a, float b) { return a + b; });
}
PADDOCK_INLINE float max_lane(Vec value) {
  return reduce(value, [](float a, float b) { return a > b ? a : b; });
}

// Makes the compiler load through this pointer again. To keep what it has loaded would cost
// registers that the sums need.
PADDOCK_INLINE void forget(const std::byte*& pointer) { asm volatile("" : "+r"(pointer)); }

// Turns a row count into a template argument: calls body.operator()<rows>().
template <int kMost = kTileRows, class Body>
PADDOCK_INLINE void with_rows(int rows, Body body) {
  if constexpr (kMost > 1) {
    if (rows < kMost) return with_rows<kMost - 1>(rows, body);
  }
  body.template operator()<kMost>();
}

// How many vectors wide a tile of so many rows can be with its sums in registers.
constexpr int tile_width(int rows) {
  return rows * 4 <= kAccumulators ? 4 : rows * 2 <= kAccumulators ? 2 : 1;
}

template <int kRows, int kWidth>
PADDOCK_INLINE void clear(Vec (&sums)[kRows][kWidth]) {
  PADDOCK_UNROLL for (int r = 0; r < kRows; ++r) {
    PADDOCK_UNROLL for (int v = 0; v < kWidth; ++v) sums[r][v] = broadcast(0.0f);
  }
}

// Calls step(r, i, left(r), right(i)) for every r and i. The shorter side is kept in registers,
// while the other goes by.
template <int kLeft, int kRight, class Left, class Right, class Step>
PADDOCK_INLINE void outer_product(Left left, Right right, Step step) {
  if constexpr (kLeft < kRight) {
    outer_product<kRight, kLeft>(
        right, left, PADDOCK_LAMBDA(int i, int r, auto b, auto a) { step(r, i, a, b); });
  } else {
    decltype(right(0)) kept[kRight];
    PADDOCK_UNROLL for (int i = 0; i < kRight; ++i) kept[i] = right(i);
    PADDOCK_UNROLL for (int r = 0; r < kLeft; ++r) {
      const auto passing = left(r);
      PADDOCK_UNROLL for (int i = 0; i < kRight; ++i) step(r, i, passing, kept[i]);
    }
  }
}

// One step of a matrix product: sums[r][v] += column[r * stride] * row(v).
template <int kRows, int kWidth, class Row>
PADDOCK_INLINE void accumulate(Vec (&sums)[kRows][kWidth], const float* column, size_t stride,
                               Row row) {
  outer_product<kRows, kWidth * kRegs>(
      PADDOCK_LAMBDA(int r) { return column[r * stride] - Reg{}; },
      PADDOCK_LAMBDA(int i) { return row(i / kRegs).reg[i % kRegs]; },
      PADDOCK_LAMBDA(int r, int i, Reg a, Reg b) {
        add_product(sums[r][i / kRegs].reg[i % kRegs], a, b);
      });
}

template <int kRows, int kWidth>
PADDOCK_INLINE void load_tile(Vec (&sums)[kRows][kWidth], const float* from, size_t stride) {
  PADDOCK_UNROLL for (int r = 0; r < kRows; ++r) {
    PADDOCK_UNROLL for (int v = 0; v < kWidth; ++v) sums[r][v] =
        load(from + r * stride + v * kLanes);
  }
}

template <int kRows, int kWidth>
PADDOCK_INLINE void store_tile(float* to, size_t stride, const Vec (&sums)[kRows][kWidth]) {
  PADDOCK_UNROLL for (int r = 0; r < kRows; ++r) {
    PADDOCK_UNROLL for (int v = 0; v < kWidth; ++v) store(to + r * stride + v * kLanes, sums[r][v]);
  }
}

}  // namespace
}  // namespace paddock
