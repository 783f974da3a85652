// Quantizes weights at load. Nothing here is fused or summed across lanes, so every instruction set
// packs the same bits.
#pragma once

#include "math/number_formats.h"
#include "math/vec.h"

namespace paddock {
namespace {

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

void transpose_group(const std::byte* const* rows, Format format, WeightGroup& weights) {
  if (format == Format::f32) return transpose_words<kGroup>(rows, weights);
  alignas(64) float wide[kLanes][kGroup];
  if (format == Format::bf16) {
    transpose_words<kGroup / 2>(rows, wide);
    for (int pair = 0; pair < kGroup / 2; ++pair) {
      const Vec both = load(wide[pair / 2] + pair % 2 * kLanes);
      store(weights[2 * pair], shift_bits_left(both, 16));
      store(weights[2 * pair + 1], keep_bits(both, 0xFFFF0000u));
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
  transpose_words<kGroup>(wide_rows, weights);
}

// The weights of as many outputs as a register holds.
struct Columns {
  const float* first;
  PADDOCK_INLINE Reg operator[](int input) const {
    return *reinterpret_cast<const UnalignedReg*>(first + input * kLanes);
  }
};

PADDOCK_INLINE Reg magnitude(Reg value) { return (Reg)((RegBits)value & 0x7FFFFFFF); }

// Leaves the rounded value in the low bits. NaN becomes `low`.
PADDOCK_INLINE Reg round_within(Reg value, Reg low, Reg high) {
  const Reg above = value > low ? value : low;
  return (above < high ? above : high) + kRoundingMagic;
}

// Or the compiler would compare and blend, where it can use the minimum and maximum instructions.
PADDOCK_INLINE Reg opaque(float value) {
  RegBits bits = (RegBits)(value - Reg{});
  settle(bits);
  return (Reg)bits;
}

// The weight that is farthest from zero, with its sign; NaN if any is not finite.
PADDOCK_INLINE Reg find_extreme(Columns weights) {
  Reg extreme = {}, peak = {}, poison = {};
  PADDOCK_KEEP_LOOP for (int i = 0; i < kGroup; ++i) {
    const Reg size = magnitude(weights[i]);
    extreme = size > peak ? weights[i] : extreme;
    peak = size > peak ? size : peak;
    poison = (Reg)((RegBits)poison | (RegBits)(size - size));
  }
  return extreme + poison;
}

// Tries a few ways to stretch the group over -8 to 7, each with the scale that then fits best.
// Weighing errors by the size of the weight keeps a real model closer than equal or squared
// weights.
PADDOCK_INLINE Reg search_int4_scale(Columns weights, Reg extreme) {
  static constexpr float kReaches[] = {-8.0f, -7.0f, -7.35f, -7.7f, -8.3f, -8.6f, -9.0f};
  const Reg low = opaque(-8), high = opaque(7);
  Reg scale = extreme / -8, best_fit = {};
  PADDOCK_KEEP_LOOP for (const float reach : kReaches) {
    const Reg factor = reach / extreme;
    Reg products = {}, squares = {};
    _Pragma("GCC unroll 4") for (int i = 0; i < kGroup; ++i) {
      const Reg level = round_within(weights[i] * factor, low, high) - kRoundingMagic;
      const Reg weighed = magnitude(weights[i]) * level;
      products += weighed * weights[i];
      squares += weighed * level;
    }
    const Reg fitted = products / squares, fit = fitted * products;
    scale = fit > best_fit ? fitted : scale;
    best_fit = fit > best_fit ? fit : best_fit;
  }
  return scale;
}

template <int kBits>
void quantize_columns(Columns weights, uint16_t* scales, std::byte* values) {
  constexpr int kZero = 1 << (kBits - 1), kLines = kBits;
  const Reg extreme = find_extreme(weights);
  narrow_f16(scales, kBits == 4 ? search_int4_scale(weights, extreme) : extreme / -128);
  const Reg scale = widen_f16(scales), factor = scale != 0 ? 1 / scale : Reg{};
  const Reg low = opaque(-kZero), high = opaque(kZero - 1);
  PADDOCK_KEEP_LOOP for (int line = 0; line < kLines; ++line) {
    RegBits packed = {};
    PADDOCK_UNROLL for (int i = 0; i < kGroup / kLines; ++i) {
      const Reg level = round_within(weights[i / 4 * 16 + line * 4 + i % 4] * factor, low, high);
      packed |= (((RegBits)level + kZero) & (2 * kZero - 1)) << (i % 4 * 8 + i / 4 * 4);
    }
    *reinterpret_cast<UnalignedReg*>(values + line * sizeof(Vec)) = (Reg)packed;
  }
}

void quantize_group(const WeightGroup& weights, Format format, uint16_t* scales,
                    std::byte* values) {
  const auto quantize = format == Format::int4 ? quantize_columns<4> : quantize_columns<8>;
  for (int lane = 0; lane < kLanes; lane += kRegLanes) {
    quantize({&weights[0][0] + lane}, scales + lane, values + 4 * lane);
  }
}

}  // namespace
}  // namespace paddock
