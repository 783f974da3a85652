// Operations across a vector's lanes. Their order is fixed, whatever the width of a register.
#pragma once

#include <utility>

#include "math/vec.h"

namespace paddock {
namespace {

PADDOCK_INLINE RegBits lane_numbers() {
  RegBits numbers;
  PADDOCK_UNROLL for (int i = 0; i < kRegLanes; ++i) numbers[i] = i;
  return numbers;
}

template <int kStride, int... kLane>
PADDOCK_INLINE Reg partners(Reg a, std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(a, a, (kLane ^ kStride)...);
}

// Lane i gets lane i ^ kStride.
template <int kStride>
PADDOCK_INLINE Vec partners(Vec a) {
  if constexpr (kStride >= kRegLanes) {
    PADDOCK_EACH_REG(a.reg[i ^ kStride / kRegLanes]);
  } else {
    PADDOCK_EACH_REG(partners<kStride>(a.reg[i], std::make_integer_sequence<int, kRegLanes>{}));
  }
}

template <class Combine>
PADDOCK_INLINE float fold(Vec a, Combine combine) {
  a = combine(a, partners<8>(a));
  a = combine(a, partners<4>(a));
  a = combine(a, partners<2>(a));
  return combine(a, partners<1>(a)).reg[0][0];
}
PADDOCK_INLINE float fold_sum(Vec a) {
  return fold(a, PADDOCK_LAMBDA(Vec x, Vec y) { return x + y; });
}
PADDOCK_INLINE float fold_max(Vec a) {
  return fold(a, PADDOCK_LAMBDA(Vec x, Vec y) { return max(x, y); });
}

// For floats without a sign. Unlike max, it keeps a NaN.
PADDOCK_INLINE Vec max_bits(Vec a, Vec b) {
  PADDOCK_EACH_REG(
      (Reg)((RegBits)a.reg[i] > (RegBits)b.reg[i] ? (RegBits)a.reg[i] : (RegBits)b.reg[i]));
}

template <int kStride>
PADDOCK_INLINE Vec butterfly(Vec a) {
  const Vec other = partners<kStride>(a);
  PADDOCK_EACH_REG(other.reg[i] +
                   ((lane_numbers() + i * kRegLanes) & kStride ? -a.reg[i] : a.reg[i]));
}

constexpr int hadamard_block(int padded_head) { return padded_head & -padded_head; }

// Multiplies each block by a Hadamard matrix. Twice over, that multiplies by the block's size.
inline void hadamard(float* head, int size) {
  for (int d = 0; d < size; d += kLanes) {
    store(head + d, butterfly<8>(butterfly<4>(butterfly<2>(butterfly<1>(load(head + d))))));
  }
  for (int stride = kLanes; stride < hadamard_block(size); stride *= 2) {
    for (int d = 0; d < size; d += kLanes) {
      if (d & stride) continue;
      const Vec a = load(head + d), b = load(head + d + stride);
      store(head + d, a + b);
      store(head + d + stride, a - b);
    }
  }
}

}  // namespace
}  // namespace paddock
